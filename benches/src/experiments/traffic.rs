//! Producers, consumers and fast publishing, for all the experiments.

use anyhow::{Context, Result};
use client::{Client, Consumer, Delivery, Event, Producer};
use protocol::MessageMetadata;
use protocol::command::{self, InitialPosition, SubType};
use tokio::time::timeout;

use super::rig::STALL_MAX;
use crate::load::since_epoch;

/// What a fast producer may have without receipts.
const PENDING_MAX: usize = 20_000;
const PENDING_BYTES_MAX: usize = 4 << 20;
const PERMITS: u32 = 20_000;

pub(super) fn topic(name: &str) -> String {
    format!("persistent://public/default/{name}")
}

/// A request for a durable subscription that starts at the earliest message. `id` tells the consumers of a connection apart.
pub(super) fn subscription(topic: &str, name: &str, kind: SubType, id: u64) -> command::Subscribe {
    command::Subscribe {
        topic: topic.into(),
        subscription: name.into(),
        sub_type: kind.into(),
        consumer_id: id,
        request_id: id,
        consumer_name: Some(format!("{name}-{id}")),
        initial_position: Some(InitialPosition::Earliest.into()),
        ..Default::default()
    }
}

pub(super) async fn consumer(client: &Client, request: command::Subscribe) -> Result<Consumer> {
    let mut consumer = Consumer::open(client, request).await?;
    consumer.keep_permits(PERMITS);
    Ok(consumer)
}

/// The next delivery, which must come within [`STALL_MAX`].
pub(super) async fn next_delivery(consumer: &mut Consumer) -> Result<Delivery> {
    loop {
        let event = match consumer.try_receive()? {
            Some(event) => event,
            None => timeout(STALL_MAX, consumer.receive()).await.context("nothing is delivered any more")??,
        };
        if let Event::Delivery(delivery) = event {
            return Ok(delivery);
        }
    }
}

/// A producer of unbatched messages. Change `metadata` and `value` in place, and send them.
pub(super) struct Publisher {
    pub(super) producer: Producer,
    pub(super) metadata: MessageMetadata,
    pub(super) value: Vec<u8>,
}

impl Publisher {
    pub(super) async fn open(client: &Client, topic: &str) -> Result<Self> {
        let producer = Producer::open(client, command::Producer { topic: topic.into(), ..Default::default() }).await?;
        let metadata = MessageMetadata { producer_name: producer.name().into(), ..Default::default() };
        Ok(Self { producer, metadata, value: Vec::new() })
    }

    /// Makes the value these numbers, which [`words`] reads back.
    pub(super) fn set_words<const N: usize>(&mut self, words: [u64; N]) {
        self.value.clear();
        self.value.extend_from_slice(words.map(u64::to_le_bytes).as_flattened());
    }

    pub(super) fn set_key(&mut self, key: std::fmt::Arguments) {
        let text = self.metadata.partition_key.get_or_insert_default();
        text.clear();
        std::fmt::write(text, key).expect("a string takes any text");
    }

    pub(super) fn send(&mut self) -> Result<()> {
        self.metadata.publish_time = since_epoch().as_millis() as u64;
        self.producer.send(&self.metadata, &self.value)?;
        self.metadata.sequence_id += 1;
        Ok(())
    }

    /// Sends `count` messages as fast as the broker takes them, each once `prepare` has made it, and awaits their receipts.
    pub(super) async fn send_all(&mut self, count: u64, mut prepare: impl FnMut(&mut Self, u64)) -> Result<()> {
        for number in 0..count {
            if self.producer.pending() >= PENDING_MAX || self.producer.pending_bytes() >= PENDING_BYTES_MAX {
                self.await_receipts(self.producer.pending().div_ceil(10)).await?;
            }
            prepare(self, number);
            self.send()?;
        }
        self.await_receipts(self.producer.pending()).await
    }

    async fn await_receipts(&mut self, count: usize) -> Result<()> {
        let receipts = async {
            for _ in 0..count {
                self.producer.receipt().await?;
            }
            Ok(())
        };
        timeout(STALL_MAX, receipts).await.context("no receipts come any more")?
    }
}

/// The numbers in a delivered value.
pub(super) fn words<const N: usize>(delivery: &Delivery) -> Result<[u64; N]> {
    protocol::entry::verify(&delivery.entry)?;
    let (_, value) = protocol::entry::split(&delivery.entry)?;
    let words = value.as_chunks().0.first_chunk().with_context(|| format!("{} has no proper value", delivery.id))?;
    Ok(words.map(u64::from_le_bytes))
}
