//! A well-behaved client, which shows what the others' pressure costs it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use client::{Client, Event};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use protocol::command::{self, InitialPosition, SubType};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout};

use super::figures::Times;
use super::on_own_thread;
use super::rig::STALL_MAX;
use super::traffic::{Publisher, consumer, subscription, words};

/// The first word of a probe's value. The second is the message's number.
pub(super) const MARK: u64 = u64::MAX;

/// It publishes on a timetable, each message with a key of its own, and receives and acks what it has published.
pub(super) struct Probe {
    stop: oneshot::Sender<()>,
    outcome: LocalBoxFuture<'static, Result<Probed>>,
}

#[derive(Default)]
pub(super) struct Probed {
    pub(super) messages: u64,
    /// From the time on the timetable to the delivery, so a stall counts against every message that it delays.
    pub(super) times: Times,
}

impl Probe {
    /// Starts `rate` messages a second, on a topic that nobody else publishes to meanwhile.
    pub(super) async fn start(client: &Client, topic: &str, rate: u32) -> Result<Self> {
        let (stop, stopped) = oneshot::channel();
        let (attach, attached) = oneshot::channel();
        let client = client.clone();
        let topic = topic.to_owned();
        let mut outcome = on_own_thread(async move || run(&client, &topic, rate, attach, stopped).await).boxed_local();
        if attached.await.is_err() {
            (&mut outcome).await?;
        }
        Ok(Self { stop, outcome })
    }

    /// Stops publishing, and waits for the messages that are on their way.
    pub(super) async fn finish(self) -> Result<Probed> {
        drop(self.stop);
        let outcome = timeout(STALL_MAX, self.outcome).await.context("the well-behaved client is not served")?;
        outcome.context("the well-behaved client failed")
    }
}

async fn run(
    client: &Client,
    topic: &str,
    rate: u32,
    attached: oneshot::Sender<()>,
    mut stopped: oneshot::Receiver<()>,
) -> Result<Probed> {
    let initial_position = Some(InitialPosition::Latest.into());
    let request = command::Subscribe { initial_position, ..subscription(topic, "probe", SubType::Exclusive, 0) };
    let mut consumer = consumer(client, request).await?;
    let mut publisher = Publisher::open(client, topic).await?;
    let _ = attached.send(());
    let start = Instant::now();
    let due = |number: u64| start + Duration::from_secs(number) / rate;
    let mut probed = Probed::default();
    let mut sent = 0;
    let mut is_stopped = false;
    while !is_stopped || probed.messages < sent {
        tokio::select! {
            () = sleep_until(due(sent)), if !is_stopped => {
                publisher.set_key(format_args!("probe-{sent}"));
                publisher.set_words([MARK, sent]);
                publisher.send()?;
                sent += 1;
            }
            receipt = publisher.producer.receipt() => receipt.map(drop)?,
            event = consumer.receive() => {
                let Event::Delivery(delivery) = event? else { continue };
                ensure!(words(&delivery)? == [MARK, probed.messages], "{} came out of order", delivery.id);
                probed.times.record(due(probed.messages).elapsed());
                probed.messages += 1;
                consumer.ack([delivery.id.into()]);
            }
            _ = &mut stopped, if !is_stopped && sent > 0 => is_stopped = true,
        }
    }
    consumer.close().await?;
    Ok(probed)
}
