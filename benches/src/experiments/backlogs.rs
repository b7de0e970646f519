//! The backlogs of many topics must drain together within a small budget.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use client::{Client, Connection};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use protocol::command::SubType;
use protocol::{Command, request, view};
use tokio::time::timeout;

use super::figures::Figures;
use super::rig::{Rig, STALL_MAX, Target};
use super::traffic::{Publisher, subscription, topic};
use crate::usage;

const MESSAGES_EACH: u64 = 1000;
const MESSAGE_BYTES: usize = 1024;
const CONNECTIONS: usize = 8;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// How many topics there are, each with a backlog of 1,000 messages of 1 KiB
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u64).range(1..=100_000))]
    count: u64,
    /// The broker's memory budget
    #[arg(long, default_value_t = 32)]
    budget_mb: u64,
    #[command(flatten)]
    target: Target,
}

pub(super) async fn run(options: Options, figures: &Figures) -> Result<()> {
    let mut rig = Rig::start(&options.target, options.budget_mb, &[], None).await?;
    let backlogs = Backlogs::fill(&rig.client, "backlog", options.count).await?;
    rig.check_peak(figures, "peak memory while filling")?;
    rig.broker.terminate().await?;
    rig.broker.restart().await?;
    let drain = backlogs.subscribe(&rig.client).await?;
    figures.show("memory with every topic loaded", format_args!("{:.1} MiB", usage::resident_mib(rig.pid()?)?));
    figures.time(&format!("draining {} backlogs", options.count), drain.run().await?);
    rig.check_peak(figures, "peak memory while draining")
}

/// Topics that each have a subscription with a backlog.
pub(super) struct Backlogs(Vec<String>);

/// Connections that have subscribed and granted no permits yet, each with its number of consumers.
pub(super) struct Drain(Vec<(Connection, usize)>);

impl Backlogs {
    pub(super) async fn fill(client: &Client, name: &str, count: u64) -> Result<Self> {
        let backlogs = Self((0..count).map(|index| topic(&format!("{name}-{index}"))).collect());
        // The consumers go, and their subscriptions stay.
        backlogs.subscribe(client).await?;
        let fill = async |topic: &String| {
            let mut publisher = Publisher::open(client, topic).await?;
            publisher.value = vec![b'x'; MESSAGE_BYTES];
            publisher.send_all(MESSAGES_EACH, |_, _| ()).await
        };
        stream::iter(&backlogs.0).map(fill).buffer_unordered(CONNECTIONS).try_collect::<()>().await?;
        Ok(backlogs)
    }

    pub(super) async fn subscribe(&self, client: &Client) -> Result<Drain> {
        client.look_up(&self.0).await?;
        let mut connections = Vec::new();
        for topics in self.0.chunks(self.0.len().div_ceil(CONNECTIONS)) {
            let mut connection = client.connect().await?;
            let requests = topics.iter().zip(0..).map(|(topic, id)| subscription(topic, "s", SubType::Shared, id));
            connection.call_all(requests.map(Command::Subscribe)).await?;
            connections.push((connection, topics.len()));
        }
        Ok(Drain(connections))
    }
}

impl Drain {
    /// Grants permits for all the backlogs at once, and gives the time until every message has come.
    pub(super) async fn run(self) -> Result<Duration> {
        let started = Instant::now();
        try_join_all(self.0.into_iter().map(|(connection, consumers)| drain(connection, consumers))).await?;
        Ok(started.elapsed())
    }
}

async fn drain(mut connection: Connection, consumers: usize) -> Result<()> {
    (0..consumers as u64).for_each(|id| request::flow(connection.output(), id, MESSAGES_EACH as u32));
    let mut received = vec![0; consumers];
    while received.iter().any(|&count| count < MESSAGES_EACH) {
        timeout(STALL_MAX, connection.exchange()).await.context("the backlogs do not drain")??;
        while let Some(frame) = connection.next_frame()? {
            let message = view::Message::read(frame.body)?;
            let sequence_id = view::Metadata::read(protocol::entry::split(frame.entry)?.0)?.sequence_id;
            let count = received.get_mut(message.consumer_id as usize).context("a message for an unknown consumer")?;
            ensure!(sequence_id == *count, "message {sequence_id} of a backlog came in place of {count}");
            *count += 1;
            request::ack(connection.output(), message.consumer_id, &[message.id], None);
        }
    }
    Ok(())
}
