//! A great many delayed messages must hold up no ordinary one, come on time, and not be read again after a restart.
//!
//! Most are due in one to thirty days. One in a thousand is due within the run, at a random time after it was sent, so some
//! fall due while publishing goes on and some after the restart. An ordinary message leaves every 10 ms on the same topic.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use client::{Client, Delivery, Event};
use futures::future::try_join_all;
use protocol::command::SubType;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::interval;

use super::figures::{Figures, Times};
use super::on_own_thread;
use super::rig::{Rig, STALL_MAX, Target};
use super::traffic::{Publisher, consumer, subscription, topic, words};
use crate::load::since_epoch;
use crate::usage;

pub(super) const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const SECOND: Duration = Duration::from_secs(1);
const ORDINARY_INTERVAL: Duration = Duration::from_millis(10);
/// A value is its kind, its number and the time at which it is due, in microseconds since the Unix epoch.
const DELAYED: u64 = 0;
const ORDINARY: u64 = 1;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// How many delayed messages to publish
    #[arg(long, default_value_t = 100_000_000, value_parser = clap::value_parser!(u64).range(1..=10_000_000_000))]
    count: u64,
    /// How many Shared subscriptions the topic has, each with one consumer
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..))]
    subscriptions: u16,
    /// The longest delay of the messages that fall due within the run [default: 5, and 1 for each 2 million messages]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(2..=80_000))]
    soon: Option<u64>,
    /// One message in this many falls due within the run
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u64).range(1..))]
    one_in: u64,
    /// Restart the broker with SIGKILL, in place of SIGTERM
    #[arg(long)]
    kill: bool,
    /// The broker's memory budget
    #[arg(long, default_value_t = 256)]
    budget_mb: u64,
    #[command(flatten)]
    target: Target,
}

/// What one subscription has received over the whole run.
#[derive(Clone)]
struct Arrivals {
    ordinary: u64,
    /// Every message whose number is a multiple of this falls due within the run.
    one_in: u64,
    /// Whether each of the messages that fall due within the run has come.
    has_come: Vec<bool>,
    missing: usize,
}

/// The consumers and the ordinary producer, during one life of the broker.
struct Stage<'a> {
    client: &'a Client,
    topic: &'a str,
    arrivals: &'a RefCell<Vec<Arrivals>>,
    /// Nothing could be delivered before this time on the wall clock.
    began: Duration,
    ordinary: RefCell<Times>,
    lateness: RefCell<Times>,
    /// Whether each subscription has received all that it should in this stage.
    is_over: Cell<bool>,
}

pub(super) async fn run(options: Options, figures: &Figures) -> Result<()> {
    let Options { count, kill, one_in, .. } = options;
    let soon = Duration::from_secs(options.soon.unwrap_or(5 + count / 2_000_000));
    let mut rig = Rig::start(&options.target, options.budget_mb, &[], None).await?;
    let client = rig.client.clone();
    let topic = topic("delays");
    let missing = count.div_ceil(one_in) as usize;
    let none = Arrivals { ordinary: 0, one_in, has_come: vec![false; missing], missing };
    let arrivals = RefCell::new(vec![none; options.subscriptions.into()]);

    let stage = Stage::new(&client, &topic, &arrivals);
    let publishing = async {
        let started = Instant::now();
        let client = client.clone();
        let topic = topic.clone();
        on_own_thread(async move || publish(&client, &topic, count, one_in, soon).await).await?;
        figures.time(&format!("publishing {count} delayed messages"), started.elapsed());
        Ok(())
    };
    stage.run(publishing).await?;
    let last_due = Instant::now() + soon;
    stage.show(figures, "while publishing");
    rig.check_peak(figures, "peak memory while publishing")?;

    if kill {
        rig.broker.kill()?
    } else {
        rig.broker.terminate().await?
    }
    figures.show("on disk", format_args!("{:.1} MiB", usage::disk_mib(&rig.broker.data)));
    let restarted = Instant::now();
    rig.broker.restart().await?;
    let pid = rig.pid()?;
    let stage = Stage::new(&client, &topic, &arrivals);
    let waiting = async {
        let ordinary_before = arrivals.borrow()[0].ordinary;
        let first = stage.until(Instant::now(), |arrivals| arrivals.ordinary > ordinary_before);
        first.await.context("no ordinary message comes after the restart")?;
        figures.time("from the restart to an ordinary message on each subscription", restarted.elapsed());
        figures.show("read by then", format_args!("{:.1} MiB", usage::read_mib(pid)?));
        stage.until(last_due, |arrivals| arrivals.missing == 0).await.context("messages that are due do not come")
    };
    stage.run(waiting).await?;
    stage.show(figures, "after the restart");
    figures.show("read since the restart", format_args!("{:.1} MiB", usage::read_mib(pid)?));
    rig.check_peak(figures, "peak memory after the restart")
}

async fn publish(client: &Client, topic: &str, count: u64, one_in: u64, soon: Duration) -> Result<()> {
    let mut rng = StdRng::seed_from_u64(0);
    let mut publisher = Publisher::open(client, topic).await?;
    let prepare = |publisher: &mut Publisher, number: u64| {
        let delay = rng.random_range(if number.is_multiple_of(one_in) { SECOND..soon } else { DAY..30 * DAY });
        let due_ms = (since_epoch() + delay).as_millis() as u64;
        publisher.metadata.deliver_at_time = Some(due_ms as i64);
        publisher.set_words([DELAYED, number, due_ms * 1000]);
    };
    publisher.send_all(count, prepare).await
}

impl<'a> Stage<'a> {
    fn new(client: &'a Client, topic: &'a str, arrivals: &'a RefCell<Vec<Arrivals>>) -> Self {
        Self {
            client,
            topic,
            arrivals,
            began: since_epoch(),
            ordinary: RefCell::default(),
            lateness: RefCell::default(),
            is_over: Cell::new(false),
        }
    }

    /// Consumes and sends ordinary messages until `work` is done, and then waits for those messages.
    async fn run(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let subscriptions = self.arrivals.borrow().len();
        let request = |index| subscription(self.topic, &format!("s{index}"), SubType::Shared, 0);
        let consumers = try_join_all((0..subscriptions).map(|index| consumer(self.client, request(index)))).await?;
        let mut publisher = Publisher::open(self.client, self.topic).await?;
        let mut sent = self.arrivals.borrow()[0].ordinary;
        let sending = async {
            tokio::pin!(work);
            let mut beat = interval(ORDINARY_INTERVAL);
            let mut is_done = false;
            while !is_done || publisher.producer.pending() > 0 {
                tokio::select! {
                    due = beat.tick(), if !is_done => {
                        publisher.set_words([ORDINARY, sent, (since_epoch() - due.elapsed()).as_micros() as u64]);
                        publisher.send()?;
                        sent += 1;
                    }
                    receipt = publisher.producer.receipt() => receipt.map(drop)?,
                    outcome = &mut work, if !is_done => is_done = outcome.map(|()| true)?,
                }
            }
            let all_ordinary = self.until(Instant::now(), |arrivals| arrivals.ordinary >= sent);
            all_ordinary.await.context("ordinary messages are held up")?;
            self.is_over.set(true);
            anyhow::Ok(())
        };
        let consuming = consumers.into_iter().enumerate().map(|(index, consumer)| self.consume(index, consumer));
        tokio::try_join!(sending, try_join_all(consuming))?;
        Ok(())
    }

    /// Waits until something holds for every subscription, which must be within [`STALL_MAX`] of `expected`.
    async fn until(&self, expected: Instant, holds: impl Fn(&Arrivals) -> bool) -> Result<()> {
        while !self.arrivals.borrow().iter().all(&holds) {
            ensure!(expected.elapsed() < STALL_MAX, "waited for {STALL_MAX:?}");
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }

    async fn consume(&self, index: usize, mut consumer: client::Consumer) -> Result<()> {
        let mut check = interval(Duration::from_millis(100));
        while !self.is_over.get() {
            tokio::select! {
                event = consumer.receive() => {
                    let Event::Delivery(delivery) = event? else { continue };
                    self.record(index, &delivery)?;
                    consumer.ack([delivery.id.into()]);
                }
                _ = check.tick() => {}
            }
        }
        Ok(consumer.close().await?)
    }

    fn record(&self, index: usize, delivery: &Delivery) -> Result<()> {
        let [kind, number, due_micros] = words(delivery)?;
        let due = Duration::from_micros(due_micros);
        let now = since_epoch();
        let arrivals = &mut self.arrivals.borrow_mut()[index];
        if kind == ORDINARY {
            arrivals.ordinary += 1;
            self.ordinary.borrow_mut().record(now.saturating_sub(due));
            return Ok(());
        }
        ensure!(now >= due, "message {number} came {:?} early", due - now);
        let place = (number / arrivals.one_in) as usize;
        let has_come = &mut arrivals.has_come[place];
        ensure!(!std::mem::replace(has_come, true), "message {number} came twice");
        arrivals.missing -= 1;
        self.lateness.borrow_mut().record(now.saturating_sub(due.max(self.began)));
        Ok(())
    }

    fn show(&self, figures: &Figures, when: &str) {
        figures.latency(&format!("ordinary messages {when}"), &self.ordinary.borrow());
        let lateness = self.lateness.borrow();
        let name = format!("lateness of due messages {when}");
        figures.times(&name, &lateness);
        figures.at_most(&format!("{name}, longest"), lateness.summary().max_ms, 1000.0, "ms");
    }
}
