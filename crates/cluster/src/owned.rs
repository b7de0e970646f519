//! What lasts only as long as one ownership of a bundle: its loaded topics and its traffic.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use names::{BundleName, TopicName};
use parking_lot::Mutex;
use settings::Effective;
use tokio::time::Instant;
use topic::Topic;
use topic_cache::{Identity, Scope};

use crate::catalog::conditions::Conditions;
use crate::error::Error;
use crate::policies::PolicyResolver;

/// One ownership of one bundle.
pub(crate) type Generation = ownership_cache::Generation<BundleName, BundleState>;

pub(crate) type TopicScope = Scope<TopicName, Arc<LoadedTopic>, Error>;

/// Adds the generation's lock to the conditions of a write, so that it cannot touch what a later owner serves.
pub(crate) fn fenced(generation: &Generation, conditions: Conditions) -> Result<Conditions, Error> {
    if !generation.has_lock() {
        return Err(ownership_cache::Error::Ended.into());
    }
    Ok(conditions.with_lock(generation.lock_id()))
}

pub(crate) struct BundleState {
    topics: TopicScope,
    /// Its smoothed traffic, in the unit of [`balance`](crate::balance).
    load: AtomicU64,
    /// When the balancer moved it here, if it did.
    moved_at: Mutex<Option<Instant>>,
    /// The partitions that were found to have no log. Only a load in this generation can give them one.
    without_log: Mutex<HashSet<TopicName>>,
}

impl BundleState {
    pub(crate) fn new(topics: TopicScope) -> Self {
        Self { topics, load: AtomicU64::new(0), moved_at: Mutex::default(), without_log: Mutex::default() }
    }

    pub(crate) fn topics(&self) -> &TopicScope {
        &self.topics
    }

    pub(crate) fn load(&self) -> u64 {
        self.load.load(Ordering::Relaxed)
    }

    /// Updates the load from the traffic since the last sample, which was taken `elapsed` ago.
    pub(crate) fn sample_load(&self, elapsed: Duration) {
        let traffic: u64 = self.topics.loaded().iter().map(|(_, loaded)| loaded.traffic_since_last_sample()).sum();
        let rate = (traffic as f64 / elapsed.as_secs_f64()) as u64;
        self.load.store(self.load().midpoint(rate), Ordering::Relaxed);
    }

    /// Notes that the balancer has moved the bundle here, with the load that its last owner measured.
    pub(crate) fn note_moved(&self, load: u64) {
        self.load.store(load, Ordering::Relaxed);
        *self.moved_at.lock() = Some(Instant::now());
    }

    pub(crate) fn was_moved_within(&self, period: Duration) -> bool {
        self.moved_at.lock().is_some_and(|at| at.elapsed() < period)
    }

    /// Notes that a partition has no log. It gives false if that was known already.
    pub(crate) fn note_without_log(&self, partition: &TopicName) -> bool {
        self.without_log.lock().insert(partition.clone())
    }

    pub(crate) fn forget_without_log(&self, partition: &TopicName) {
        self.without_log.lock().remove(partition);
    }
}

/// One load of a topic.
pub(crate) struct LoadedTopic {
    topic: Topic,
    generation: Generation,
    identity: Identity<TopicName>,
    /// The policies that the topic was last given. Holding the lock keeps two changes from overtaking each other.
    policies: Mutex<Arc<Effective>>,
    traffic_at_last_sample: AtomicU64,
}

impl LoadedTopic {
    pub(crate) fn new(
        topic: Topic,
        generation: Generation,
        identity: Identity<TopicName>,
        policies: Arc<Effective>,
    ) -> Self {
        Self { topic, generation, identity, policies: Mutex::new(policies), traffic_at_last_sample: AtomicU64::new(0) }
    }

    pub(crate) fn name(&self) -> &TopicName {
        self.topic.name()
    }

    pub(crate) fn topic(&self) -> &Topic {
        &self.topic
    }

    pub(crate) fn generation(&self) -> &Generation {
        &self.generation
    }

    pub(crate) fn identity(&self) -> &Identity<TopicName> {
        &self.identity
    }

    /// Gives the topic the policies that are in force now, if they have changed.
    pub(crate) fn refresh_policies(&self, resolver: &PolicyResolver) {
        let mut given = self.policies.lock();
        let policies = resolver.of_topic(self.name());
        if policies != *given {
            *given = policies.clone();
            self.topic.set_policies(policies);
        }
    }

    fn traffic_since_last_sample(&self) -> u64 {
        let (messages, bytes) = self.topic.traffic();
        let total = messages + bytes / 1024;
        total.saturating_sub(self.traffic_at_last_sample.swap(total, Ordering::Relaxed))
    }
}
