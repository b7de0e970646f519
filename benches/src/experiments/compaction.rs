//! Compacting a great many keys must stay within the budget, hold up no publishing, and keep each key's last value.
//!
//! Every key is written once. Then every tenth is written again, and every hundredth is deleted.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use client::Client;
use protocol::command::{self, SubType};
use protocol::{MessageId, entry, view};

use super::figures::Figures;
use super::probe::{MARK, Probe};
use super::rig::{Rig, Target};
use super::traffic::{Publisher, consumer, next_delivery, subscription, topic, words};

const REWRITTEN_EVERY: u64 = 10;
const DELETED_EVERY: u64 = 100;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// How many keys of 12 bytes the topic has
    #[arg(long, default_value_t = 50_000_000, value_parser = clap::value_parser!(u64).range(1..=10_000_000_000))]
    count: u64,
    /// Messages a second that are published to the topic while it is compacted
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    rate: u32,
    /// The broker's memory budget
    #[arg(long, default_value_t = 256)]
    budget_mb: u64,
    #[command(flatten)]
    target: Target,
}

pub(super) async fn run(options: Options, figures: &Figures) -> Result<()> {
    let count = options.count;
    let rig = Rig::start(&options.target, options.budget_mb, &[], None).await?;
    let topic = topic("compaction");
    let started = Instant::now();
    publish_keys(&rig.client, &topic, count).await?;
    figures.time(&format!("publishing {count} keys"), started.elapsed());
    rig.check_peak(figures, "peak memory before compacting")?;

    let probe = Probe::start(&rig.client, &topic, options.rate).await?;
    figures.time("compacting", compact(&rig, &topic).await?);
    let probed = probe.finish().await?;
    figures.latency("messages published meanwhile", &probed.times);
    rig.check_peak(figures, "peak memory after compacting")?;

    let started = Instant::now();
    check_view(&rig.client, &topic, count, probed.messages).await.context("the compacted topic is wrong")?;
    figures.time("reading it back, with each key's last value and nothing else", started.elapsed());
    rig.check_peak(figures, "peak memory after reading")
}

/// A key is this in twelve hex digits. Multiplying by an odd number shuffles the keys, and makes no two alike.
fn scramble(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4b) & 0xffff_ffff_ffff
}

/// A value is the key's number and how often it had been written before. A subscription keeps all the messages.
pub(super) async fn publish_keys(client: &Client, topic: &str, count: u64) -> Result<()> {
    client::Consumer::open(client, subscription(topic, "keep", SubType::Exclusive, 0)).await?.close().await?;
    let mut publisher = Publisher::open(client, topic).await?;
    for (step, version) in [(1, Some(0)), (REWRITTEN_EVERY, Some(1)), (DELETED_EVERY, None)] {
        let prepare = |publisher: &mut Publisher, index: u64| {
            publisher.set_key(format_args!("{:012x}", scramble(index * step)));
            match version {
                Some(version) => publisher.set_words([index * step, version]),
                None => publisher.value.clear(),
            }
        };
        publisher.send_all(count.div_ceil(step), prepare).await?;
    }
    Ok(())
}

/// Compacts a topic, or all its partitions, and gives the time that this took.
pub(super) async fn compact(rig: &Rig, topic: &str) -> Result<Duration> {
    let started = Instant::now();
    rig.admin("PUT", topic, "compaction", "").await?;
    loop {
        let status = rig.get(topic, "compaction").await?;
        match status["status"].as_str() {
            Some("SUCCESS") => return Ok(started.elapsed()),
            Some("RUNNING") => tokio::time::sleep(Duration::from_millis(50)).await,
            _ => bail!("the compaction ended with {status}"),
        }
    }
}

/// Reads the compacted topic. It must hold the keys that were written once, those written twice, and the probe's messages.
async fn check_view(client: &Client, topic: &str, count: u64, probe_messages: u64) -> Result<()> {
    let request = command::Subscribe {
        durable: Some(false),
        read_compacted: Some(true),
        start_message_id: Some(MessageId::EARLIEST.into()),
        ..subscription(topic, "check", SubType::Exclusive, 0)
    };
    let mut reader = consumer(client, request).await?;
    let once = (0..count).filter(|number| !number.is_multiple_of(REWRITTEN_EVERY)).map(|number| [number, 0]);
    let twice = (0..count).step_by(REWRITTEN_EVERY as usize).filter(|number| !number.is_multiple_of(DELETED_EVERY));
    let probed = (0..probe_messages).map(|number| [MARK, number]);
    for expected in once.chain(twice.map(|number| [number, 1])).chain(probed) {
        let delivery =
            next_delivery(&mut reader).await.with_context(|| format!("the value {expected:?} is missing"))?;
        let found = words(&delivery)?;
        ensure!(found == expected, "{} has the value {found:?}, in place of {expected:?}", delivery.id);
        if expected[0] != MARK {
            let key = view::Metadata::read(entry::split(&delivery.entry)?.0)?.partition_key.unwrap_or_default();
            ensure!(
                u64::from_str_radix(str::from_utf8(key)?, 16)? == scramble(expected[0]),
                "{} has another key",
                delivery.id
            );
        }
    }
    Ok(())
}
