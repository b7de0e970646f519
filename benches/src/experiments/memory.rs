//! Every known way to make the broker grow, all at once, beside a well-behaved client.
//!
//! The data that the abuses need is stored first, and the broker is restarted. Then they all start together.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use client::Consumer;
use futures::FutureExt;
use futures::future::{LocalBoxFuture, join_all, try_join_all};
use protocol::command::SubType;
use protocol::{Command, command};
use rustix::process::{Resource, getrlimit};

use super::backlogs::Backlogs;
use super::compaction::{compact, publish_keys};
use super::delays::DAY;
use super::figures::Figures;
use super::floods::{MessageFlood, check_alive, exhaust_files, open_idle};
use super::leaving::{self, Crowd};
use super::oversized::{schema_topic, send_bodies, send_schema};
use super::probe::Probe;
use super::rig::{Rig, Target};
use super::traffic::{Publisher, consumer, next_delivery, subscription, topic, words};
use crate::load::since_epoch;
use crate::usage;

const DOOMED_NAMESPACE: &str = "public/doomed";
const PARTITIONS: u32 = 8;
const DELAY_SUBSCRIPTIONS: u32 = 8;
/// The broker's limit on open files is the idle connections, a quarter as many again, and this many.
const SPARE_FILES: u64 = 2000;
/// The flood of connections starts this late, so that the other abuses have made their first calls.
const CONNECTION_FLOOD_DELAY: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The broker's memory budget
    #[arg(long, default_value_t = 256)]
    budget_mb: u64,
    /// The backlog that the flooding producers make, in budgets
    #[arg(long, default_value_t = 20.0)]
    backlog_times: f64,
    /// How many idle connections there are
    #[arg(long, default_value_t = 5000)]
    idle: u64,
    /// Shrinks every abuse to this percentage of its size, for a short run
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..=100))]
    percent: u64,
    /// Settings for the broker, as with --set
    #[arg(value_name = "SETTING=VALUE")]
    more_settings: Vec<String>,
    #[command(flatten)]
    target: Target,
}

pub(super) async fn run(mut options: Options, figures: &Figures) -> Result<()> {
    options.target.settings.append(&mut options.more_settings);
    let scaled = |full: u64| (full * options.percent).div_ceil(100);
    let scale = options.percent as f64 / 100.0;
    let idle_count = scaled(options.idle);
    let files_max = idle_count + idle_count / 4 + SPARE_FILES;
    let own_files_max = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    ensure!(own_files_max > files_max + 1000, "this needs {} open files; lower --idle", files_max + 1000);
    // With keep-alive on, the broker would soon be rid of the idle and the deaf.
    let settings = [
        "keepAliveIntervalSeconds=0",
        "brokerDeleteInactiveTopicsEnabled=false",
        "forceDeleteNamespaceAllowed=true",
        leaving::SETTINGS[0],
    ];
    let mut rig = Rig::start(&options.target, options.budget_mb, &settings, Some(files_max)).await?;
    let client = rig.client.clone();

    let started = Instant::now();
    let keys = topic("keys");
    let partitioned = topic("partitioned-keys");
    publish_keys(&client, &keys, scaled(2_000_000)).await?;
    rig.admin("PUT", &partitioned, "partitions", &PARTITIONS.to_string()).await?;
    for index in 0..PARTITIONS {
        publish_keys(&client, &format!("{partitioned}-partition-{index}"), scaled(400_000)).await?;
    }
    let backlogs = Backlogs::fill(&client, "backlog", scaled(1000)).await?;
    let bystanders = Backlogs::fill(&client, "bystander", 5).await?;
    fill_namespace(&rig, scaled(20_000)).await?;
    figures.time("storing the keys, backlogs and topics", started.elapsed());
    rig.check_peak(figures, "peak memory while storing them")?;
    rig.broker.terminate().await?;
    rig.broker.restart().await?;

    let mut idle = open_idle(&client, idle_count).await;
    ensure!(idle.len() as u64 == idle_count, "the broker took only {} idle connections", idle.len());
    let resident = usage::resident_mib(rig.pid()?)?;
    figures.show(&format!("memory with {idle_count} idle connections"), format_args!("{resident:.1} MiB"));
    // Whatever needs a connection for long gets it now, before the broker is out of files.
    let delays = Delays::connect(&rig).await?;
    let drain = backlogs.subscribe(&client).await?;
    let bystanders = bystanders.subscribe(&client).await?;
    let mut schema_connection = client.connect_to_owner(&schema_topic()).await?;
    let shared = Crowd::gather(&client, &topic("shared-crowd"), SubType::Shared, scaled(1000)).await?;
    let key_shared = Crowd::gather(&client, &topic("key-shared-crowd"), SubType::KeyShared, scaled(1000)).await?;
    let mut flood = MessageFlood::connect(&client).await?;
    let flood_bytes = (options.backlog_times * scale * (options.budget_mb << 20) as f64) as u64;
    let probe = Probe::start(&client, &topic("probe"), 100).await?;

    let delays = async {
        let (_consumers, wait) = delays.run(scaled(4_200_000)).await?;
        let drained = bystanders.run().await?;
        Ok(format!("an ordinary message then took {wait:.2?}, and 5 MB of other topics {drained:.2?}"))
    };
    let connections = async {
        tokio::time::sleep(CONNECTION_FLOOD_DELAY).await;
        Ok(format!("{} more were taken", exhaust_files(&client, files_max).await?))
    };
    let deletion = format!("namespaces/{DOOMED_NAMESPACE}?force=true");
    let abuses: [(&str, LocalBoxFuture<Result<String>>); _] = [
        ("delayed messages on eight subscriptions", delays.boxed_local()),
        ("compacting one topic", done(compact(&rig, &keys))),
        ("compacting eight partitions", done(compact(&rig, &partitioned))),
        ("a nested Avro schema", send_schema(&mut schema_connection, scale).boxed_local()),
        ("large admin bodies", send_bodies(&rig, scale).boxed_local()),
        ("Shared consumers that leave together", done(shared.leave(&rig))),
        ("Key_Shared consumers that leave together", done(key_shared.leave(&rig))),
        ("connections past the limit on files", connections.boxed_local()),
        ("backlogs that drain together", done(drain.run())),
        ("force-deleting a namespace", done(rig.broker.admin("DELETE", &deletion, ""))),
        ("flooding producers and deaf consumers", done(flood.run(flood_bytes))),
    ];
    let started = Instant::now();
    join_all(abuses.map(async |(name, abuse)| match abuse.await {
        Ok(outcome) => figures.show(name, format_args!("{outcome}, after {:.1?}", started.elapsed())),
        Err(error) => figures.failure(name, &error),
    }))
    .await;

    rig.broker.check_running()?;
    rig.check_peak(figures, "peak memory")?;
    figures.latency("the well-behaved client", &probe.finish().await?.times);
    check_alive(&mut idle).await
}

fn done<'a, T>(abuse: impl Future<Output = Result<T>> + 'a) -> LocalBoxFuture<'a, Result<String>> {
    abuse.map(|outcome| outcome.map(|_| "done".into())).boxed_local()
}

/// Makes the namespace that is to be deleted, with `count` topics.
async fn fill_namespace(rig: &Rig, count: u64) -> Result<()> {
    rig.broker.admin("PUT", &format!("namespaces/{DOOMED_NAMESPACE}"), "").await?;
    let topics = Vec::from_iter((0..count).map(|index| format!("persistent://{DOOMED_NAMESPACE}/t-{index}")));
    rig.client.look_up(&topics).await?;
    let create = |(topic, id)| {
        Command::Producer(command::Producer { topic, producer_id: id, request_id: id, ..Default::default() })
    };
    rig.client.connect().await?.call_all(topics.into_iter().zip(0..).map(create)).await?;
    Ok(())
}

/// A topic whose subscriptions must pass over many delayed messages to reach an ordinary one.
struct Delays {
    publisher: Publisher,
    consumers: Vec<Consumer>,
}

impl Delays {
    async fn connect(rig: &Rig) -> Result<Self> {
        let topic = topic("delays");
        let request = |index| subscription(&topic, &format!("s{index}"), SubType::Shared, 0);
        let consumers =
            try_join_all((0..DELAY_SUBSCRIPTIONS).map(|index| consumer(&rig.client, request(index)))).await?;
        Ok(Self { publisher: Publisher::open(&rig.client, &topic).await?, consumers })
    }

    /// Gives the time that the ordinary message took, and the consumers, which keep the subscriptions at work.
    async fn run(mut self, count: u64) -> Result<(Vec<Consumer>, Duration)> {
        let publisher = &mut self.publisher;
        publisher.metadata.deliver_at_time = Some((since_epoch() + DAY).as_millis() as i64);
        tokio::select! {
            sent = publisher.send_all(count, |publisher, number| publisher.set_words([number])) => sent?,
            // This sends the consumers' permits.
            _ = join_all(self.consumers.iter_mut().map(Consumer::keep_alive)) => {}
        }
        let started = Instant::now();
        publisher.metadata.deliver_at_time = None;
        publisher.send_all(1, |publisher, _| publisher.set_words([count])).await?;
        for consumer in &mut self.consumers {
            let delivery = next_delivery(consumer).await.context("the ordinary message is held up")?;
            ensure!(words(&delivery)? == [count], "a delayed message came early");
        }
        Ok((self.consumers, started.elapsed()))
    }
}
