//! Turns entries into messages: decompresses them, splits batches and joins chunks.

use std::collections::{HashMap, VecDeque};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use client::Delivery;
use names::TopicName;
use protocol::{KeyValue, MessageId, MessageIdData, MessageMetadata, entry};
use serde_json::{Map, Value, json};

/// The most that one entry is decompressed to, and the most that unfinished chunked messages may hold.
const BYTES_MAX: usize = 512 << 20;

pub(super) struct Message {
    id: MessageId,
    batch_index: Option<usize>,
    key: Option<String>,
    properties: Vec<KeyValue>,
    producer: String,
    publish_time: u64,
    event_time: Option<u64>,
    redeliveries: u32,
    /// None for a null value.
    pub(super) value: Option<Vec<u8>>,
}

impl Message {
    pub(super) fn json(&self, topic: &TopicName) -> Value {
        let properties: Map<_, _> = self.properties.iter().map(|pair| (pair.key.clone(), json!(pair.value))).collect();
        let mut json = json!({
            "topic": topic.as_str(),
            "id": self.batch_index.map_or_else(|| self.id.to_string(), |index| format!("{}:{index}", self.id)),
            "key": self.key,
            "properties": properties,
            "producer": self.producer,
            "publishTime": self.publish_time,
            "eventTime": self.event_time,
            "redeliveryCount": self.redeliveries,
        });
        match self.value.as_deref().map(|bytes| str::from_utf8(bytes).map_err(|_| bytes)).transpose() {
            Ok(text) => json["value"] = json!(text),
            Err(bytes) => json["valueBase64"] = json!(BASE64_STANDARD.encode(bytes)),
        }
        json
    }
}

/// Chunked messages that are not whole yet, by their `uuid`.
#[derive(Default)]
pub(super) struct Chunks {
    partial: HashMap<String, Partial>,
    bytes: usize,
}

#[derive(Default)]
struct Partial {
    payload: Vec<u8>,
    next: i32,
    ids: Vec<MessageId>,
}

impl Chunks {
    /// The whole message, once its last chunk has come. A chunk whose start was missed is left unacked.
    fn add(&mut self, id: MessageId, metadata: &MessageMetadata, payload: &[u8]) -> Result<Option<Partial>> {
        let partial = self.partial.entry(metadata.uuid().into()).or_default();
        partial.ids.push(id);
        if metadata.chunk_id() == partial.next {
            partial.payload.extend_from_slice(payload);
            partial.next += 1;
            self.bytes += payload.len();
            ensure!(self.bytes <= BYTES_MAX, "unfinished chunked messages hold more than {BYTES_MAX} bytes");
        }
        let whole = (partial.next == metadata.num_chunks_from_msg()).then(|| self.partial.remove(metadata.uuid()));
        Ok(whole.flatten().inspect(|whole| self.bytes -= whole.payload.len()))
    }
}

/// The messages of one delivery that are still to be printed.
pub(super) struct Entry {
    ids: Vec<MessageId>,
    batch_size: usize,
    pub(super) messages: VecDeque<Message>,
}

impl Entry {
    pub(super) fn unpack(delivery: &Delivery, chunks: &mut Chunks) -> Result<Self> {
        Self::read(delivery, chunks).with_context(|| format!("cannot read message {}", delivery.id))
    }

    fn read(delivery: &Delivery, chunks: &mut Chunks) -> Result<Self> {
        let id = delivery.id;
        let bytes = &delivery.entry;
        entry::verify(bytes)?;
        let (metadata, piece) = entry::parse(bytes)?;
        let mut unpacked = Self { ids: vec![id], batch_size: 0, messages: VecDeque::new() };
        let mut joined = Vec::new();
        if metadata.num_chunks_from_msg() > 1 {
            let Some(whole) = chunks.add(id, &metadata, piece)? else {
                return Ok(Self { ids: Vec::new(), ..unpacked });
            };
            entry::write(&mut joined, &metadata, &whole.payload);
            unpacked.ids = whole.ids;
        }
        let payload = entry::payload(if joined.is_empty() { bytes } else { &joined }, BYTES_MAX)?;
        let message = |batch_index, key, properties, event_time, value: Option<&[u8]>| Message {
            id,
            batch_index,
            key,
            properties,
            producer: metadata.producer_name.clone(),
            publish_time: metadata.publish_time,
            event_time,
            redeliveries: delivery.redeliveries,
            value: value.map(<[u8]>::to_vec),
        };
        let Some(count) = metadata.num_messages_in_batch else {
            let key = metadata.partition_key.clone();
            let properties = metadata.properties.clone();
            let value = (!metadata.null_value()).then_some(&payload[..]);
            unpacked.messages.push_back(message(None, key, properties, metadata.event_time, value));
            return Ok(unpacked);
        };
        for (index, single) in entry::singles(&payload, count).enumerate() {
            let (single, value) = single?;
            let bits = &delivery.ack_set;
            let is_unacked = bits.is_empty() || bits.get(index / 64).is_some_and(|word| word >> (index % 64) & 1 == 1);
            unpacked.batch_size += 1;
            if is_unacked && !single.compacted_out() {
                let value = (!single.null_value()).then_some(value);
                let message = message(Some(index), single.partition_key, single.properties, single.event_time, value);
                unpacked.messages.push_back(message);
            }
        }
        Ok(unpacked)
    }

    /// Acks for all but the messages that are still in it.
    pub(super) fn acks(self) -> Vec<MessageIdData> {
        if self.batch_size > 0 && self.messages.len() == self.batch_size {
            return Vec::new();
        }
        let mut ack_set = vec![0u64; if self.messages.is_empty() { 0 } else { self.batch_size.div_ceil(64) }];
        for message in &self.messages {
            let Some(index) = message.batch_index else { return Vec::new() };
            ack_set[index / 64] |= 1 << (index % 64);
        }
        let batch_size = (!ack_set.is_empty()).then_some(self.batch_size as i32);
        self.ids.into_iter().map(|id| MessageIdData { ack_set: ack_set.clone(), batch_size, ..id.into() }).collect()
    }
}
