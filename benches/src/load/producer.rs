//! One producer: its frames, and its window of entries that await a receipt.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use protocol::{MessageMetadata, SingleMessageMetadata, entry, request};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::shape::Shape;
use super::tally::Stamp;

const DELAY_MS: u64 = 24 * 60 * 60 * 1000;

/// What all producers' entries have in common. Each entry is made by changing the last one in place.
pub(super) struct Template {
    batch: u64,
    window: usize,
    keys: u64,
    metadata: MessageMetadata,
    payload: Vec<u8>,
    /// The size of one message's value, and of all that it takes up in the payload.
    value_bytes: usize,
    message_bytes: usize,
}

impl Template {
    pub(super) fn new(shape: &Shape) -> Self {
        let mut value = vec![0; shape.size];
        StdRng::seed_from_u64(0).fill_bytes(&mut value);
        let mut message = Vec::new();
        if shape.batch > 1 {
            let single = SingleMessageMetadata { payload_size: shape.size as i32, ..Default::default() };
            entry::write_single(&mut message, &single, &value);
        } else {
            message = value;
        }
        let payload = message.repeat(shape.batch);
        Self {
            batch: shape.batch as u64,
            window: shape.window / shape.batch,
            keys: shape.keys as u64,
            metadata: MessageMetadata {
                uncompressed_size: Some(payload.len() as u32),
                num_messages_in_batch: (shape.batch > 1).then_some(shape.batch as i32),
                partition_key: (shape.keys > 0).then(String::new),
                ..Default::default()
            },
            payload,
            value_bytes: shape.size,
            message_bytes: message.len(),
        }
    }

    pub(super) fn payload_bytes(&self) -> usize {
        self.payload.len()
    }

    /// Where each message's stamp lies in a payload.
    #[inline]
    pub(super) fn stamp_offsets(&self) -> impl Iterator<Item = usize> + use<> {
        let step = self.message_bytes;
        let first = step - self.value_bytes;
        (0..self.batch as usize).map(move |index| first + index * step)
    }
}

pub(super) struct Producer {
    pub(super) connection: usize,
    pub(super) name: String,
    /// Whether it is in its connection's queue of producers with room.
    pub(super) queued: bool,
    /// The sequence id of the next entry.
    sequence: u64,
    /// When each entry without a receipt was due.
    pending: VecDeque<u64>,
}

impl Producer {
    pub(super) fn new(name: String) -> Self {
        Self { connection: 0, name, queued: false, sequence: 0, pending: VecDeque::new() }
    }

    #[inline]
    pub(super) fn has_room(&self, template: &Template) -> bool {
        self.pending.len() < template.window
    }

    /// Appends one entry, whose first message is `stamp`.
    #[inline]
    pub(super) fn send(&mut self, out: &mut Vec<u8>, template: &mut Template, stamp: Stamp, epoch_ms: u64) {
        for (offset, index) in template.stamp_offsets().zip(0..) {
            Stamp { number: stamp.number.saturating_add(index), ..stamp }.write(&mut template.payload[offset..]);
        }
        let id = u64::from(stamp.producer);
        let metadata = &mut template.metadata;
        metadata.producer_name.clone_from(&self.name);
        metadata.sequence_id = self.sequence;
        metadata.publish_time = epoch_ms;
        metadata.deliver_at_time = (stamp.number == Stamp::DELAYED).then_some((epoch_ms + DELAY_MS) as i64);
        if let Some(text) = &mut metadata.partition_key {
            let key = id * template.keys + stamp.number / template.batch % template.keys;
            text.clear();
            text.extend((0..8).map(|digit| char::from(b'a' + (key >> (4 * digit) & 15) as u8)));
        }
        request::send(out, id, metadata, &template.payload);
        self.sequence += template.batch;
        self.pending.push_back(stamp.due);
    }

    /// Takes the receipt of the oldest entry, and returns when that was due.
    #[inline]
    pub(super) fn receipt(&mut self, sequence: u64, template: &Template) -> Result<u64> {
        let expected = self.sequence - self.pending.len() as u64 * template.batch;
        ensure!(
            sequence == expected,
            "{} got the receipt for {sequence}, and expected the one for {expected}",
            self.name
        );
        self.pending.pop_front().context("a receipt for a message that was never sent")
    }
}
