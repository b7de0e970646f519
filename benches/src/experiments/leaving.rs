//! Consumers that leave together, each with unacked messages, must cost the same each however many they are.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use client::{Client, Connection};
use protocol::command::SubType;
use protocol::{Command, Kind, request};
use tokio::time::{sleep, timeout};

use super::figures::Figures;
use super::probe::Probe;
use super::rig::{Rig, STALL_MAX, Target};
use super::traffic::{Publisher, subscription, topic};
use crate::usage;

const UNACKED_EACH: u64 = 100;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// How many consumers leave in the larger run. The smaller has a tenth of them
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u64).range(10..=100_000))]
    count: u64,
    #[command(flatten)]
    target: Target,
}

/// The settings under which any number of consumers can hold their messages.
pub(super) const SETTINGS: [&str; 1] = ["maxUnackedMessagesPerSubscription=0"];

pub(super) async fn run(options: Options, figures: &Figures) -> Result<()> {
    for kind in [SubType::Shared, SubType::KeyShared] {
        for count in [options.count / 10, options.count] {
            let rig = Rig::start(&options.target, 256, &SETTINGS, None).await?;
            let topic = topic("leaving");
            let crowd = Crowd::gather(&rig.client, &topic, kind, count).await?;
            let probe = Probe::start(&rig.client, &topic, 100).await?;
            let cpu_before = usage::cpu_seconds(rig.pid()?)?;
            let time = crowd.leave(&rig).await?;
            let cpu_ms = 1000.0 * (usage::cpu_seconds(rig.pid()?)? - cpu_before);
            let name = format!("{count} {kind:?} consumers leave");
            let each = cpu_ms / count as f64;
            figures.show(&name, format_args!("in {time:.2?}, with {cpu_ms:.0} ms of CPU, which is {each:.2} ms each"));
            figures.latency(&format!("{name}: the topic's other traffic"), &probe.finish().await?.times);
        }
    }
    Ok(())
}

/// Consumers on one connection that hold a hundred unacked messages each, on average.
pub(super) struct Crowd {
    connection: Connection,
    topic: String,
}

impl Crowd {
    pub(super) async fn gather(client: &Client, topic: &str, kind: SubType, count: u64) -> Result<Self> {
        let mut connection = client.connect_to_owner(topic).await?;
        connection.call_all((0..count).map(|id| Command::Subscribe(subscription(topic, "crowd", kind, id)))).await?;
        let messages = count * UNACKED_EACH;
        let prepare = |publisher: &mut Publisher, number: u64| {
            publisher.set_key(format_args!("{number}"));
            publisher.set_words([number]);
        };
        Publisher::open(client, topic).await?.send_all(messages, prepare).await?;
        // Keys are not spread evenly, so a Key_Shared consumer needs permits for more than its share.
        let permits = if kind == SubType::KeyShared { messages } else { UNACKED_EACH };
        (0..count).for_each(|id| request::flow(connection.output(), id, permits as u32));
        let mut received = 0;
        while received < messages {
            timeout(STALL_MAX, connection.exchange()).await.context("the crowd is not served")??;
            while let Some(frame) = connection.next_frame()? {
                received += u64::from(frame.kind() == Some(Kind::Message));
            }
        }
        Ok(Self { connection, topic: topic.into() })
    }

    /// Closes the connection, and gives the time until the subscription has no consumer.
    pub(super) async fn leave(self, rig: &Rig) -> Result<Duration> {
        let started = Instant::now();
        drop(self.connection);
        loop {
            // Stats that list the whole crowd cost CPU too, so they are not asked for often.
            sleep(Duration::from_millis(50).max(started.elapsed() / 4)).await;
            let stats = rig.get(&self.topic, "stats").await?;
            if stats["subscriptions"]["crowd"]["consumers"].as_array().context("the subscription is gone")?.is_empty() {
                return Ok(started.elapsed());
            }
            ensure!(started.elapsed() < STALL_MAX, "the consumers are still there after {STALL_MAX:?}");
        }
    }
}
