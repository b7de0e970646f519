//! Knows how loaded each broker is, and chooses the broker for a bundle that has no owner.
//!
//! Each broker has one small report in the metadata store, which it writes only when its figures have moved.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use metadata::{Change, Record, Watch};
use names::BundleName;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::balance::{self, BrokerLoad};
use crate::error::Error;
use crate::member::Member;
use crate::members::Members;
use crate::owned::Generation;
use crate::ownership::Ownership;
use crate::store::Store;
use crate::tasks::Wakers;

/// The folder of the reports. Each is named after its broker's instance.
pub(crate) const REPORTS: &str = "loads";

/// The least time between two reports.
const REPORT_PAUSE: Duration = Duration::from_millis(200);
/// This is long enough for the chosen broker to take a bundle and report it.
const ASSIGNMENT_LIFETIME: Duration = Duration::from_secs(2);

pub(crate) struct Placement {
    store: Store,
    members: Arc<Members>,
    ownership: Arc<Ownership>,
    wakers: Wakers,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    reports_by_instance: HashMap<String, BrokerLoad>,
    assignments: HashMap<BundleName, Assignment>,
}

/// A bundle that was sent to a broker a moment ago. It counts as that broker's until a report includes it.
struct Assignment {
    instance: String,
    at: Instant,
    is_reported: bool,
}

impl Assignment {
    fn is_pending_at(&self, instance: &str) -> bool {
        !self.is_reported && self.instance == instance
    }
}

impl Placement {
    pub(crate) fn new(store: Store, members: Arc<Members>, ownership: Arc<Ownership>, wakers: Wakers) -> Self {
        Self { store, members, ownership, wakers, state: Mutex::default() }
    }

    /// The broker that should take a bundle that has no owner.
    pub(crate) async fn choose(&self, bundle: &BundleName) -> Result<Arc<Member>, Error> {
        let mut members = self.members.available().await;
        // They are sorted so that every broker breaks a tie alike.
        members.sort_unstable_by(|a, b| a.broker().id.cmp(&b.broker().id));
        let chosen = match &members[..] {
            [] if self.members.is_stopping() => return Err(Error::stopping()),
            [] => return Err(Error::unavailable("no broker can take it")),
            [only] => return Ok(only.clone()),
            _ => {
                let loads = self.loads(&members, &self.ownership.owned());
                let assigned = self.state.lock().assignments.get(bundle).and_then(|assignment| {
                    members.iter().position(|member| assignment.is_pending_at(member.instance()))
                });
                let salt = bundle.to_string().bytes().map(usize::from).sum();
                assigned.or_else(|| balance::least_loaded(&loads, salt)).unwrap_or_default()
            }
        };
        self.assign(bundle, &members[chosen]);
        Ok(members.swap_remove(chosen))
    }

    /// Notes that a bundle is on its way to a member.
    pub(crate) fn assign(&self, bundle: &BundleName, member: &Member) {
        let assignment = Assignment { instance: member.instance().into(), at: Instant::now(), is_reported: false };
        self.state.lock().assignments.insert(bundle.clone(), assignment);
    }

    /// The load of each member, with the bundles that are on their way to it. `owned` is what this broker has.
    pub(crate) fn loads(&self, members: &[Arc<Member>], owned: &[Generation]) -> Vec<BrokerLoad> {
        let mut state = self.state.lock();
        for generation in owned {
            state.assignments.remove(generation.key());
        }
        state.assignments.retain(|_, assignment| assignment.at.elapsed() < ASSIGNMENT_LIFETIME);
        let load = |member: &Arc<Member>| {
            let reported = state.reports_by_instance.get(member.instance()).copied().unwrap_or_default();
            let known = if self.members.is_me(member) { load_of(owned) } else { reported };
            let pending = state.assignments.values().filter(|assignment| assignment.is_pending_at(member.instance()));
            BrokerLoad { bundles: known.bundles + pending.count(), ..known }
        };
        members.iter().map(load).collect()
    }

    /// Writes this broker's report whenever it has fallen behind.
    pub(crate) async fn keep_reporting(self: Arc<Self>) {
        let instance = self.members.me().instance();
        let key = format!("{REPORTS}/{instance}");
        loop {
            self.wakers.load_report.notified().await;
            let now = load_of(&self.ownership.owned());
            // This is the report as others see it, since the leader deletes the report of a broker that is away.
            let reported = self.state.lock().reports_by_instance.get(instance).copied();
            if self.members.is_registered() && balance::differs(reported.unwrap_or_default(), now) {
                let write = async {
                    let version = self.store.metadata().get(&key).await?.map(|record| record.version);
                    let json = serde_json::to_vec(&now).expect("a report is plain numbers");
                    self.store.metadata().put(&key, json.into(), version).await
                };
                if self.store.timed(write).await.is_err() {
                    self.wakers.load_report.notify_one();
                }
                sleep(REPORT_PAUSE).await;
            }
        }
    }

    /// Reads the reports as they change.
    pub(crate) async fn follow_reports(self: Arc<Self>, mut watch: Watch) {
        let mut change = Change::Missed;
        loop {
            while self.read_reports(&change).await.is_err() {
                sleep(REPORT_PAUSE).await;
            }
            let Some(next) = watch.next().await else { return };
            change = next;
        }
    }

    async fn read_reports(&self, change: &Change) -> Result<(), metadata::Error> {
        match change {
            Change::Key(key) => self.note_report(instance_in(key), self.store.metadata().get(key).await?.as_ref()),
            Change::Missed => {
                let records = self.store.metadata().scan(REPORTS).await?;
                let found: HashMap<_, _> = records.iter().map(|(key, record)| (instance_in(key), record)).collect();
                self.state.lock().reports_by_instance.retain(|instance, _| found.contains_key(instance.as_str()));
                for (instance, record) in found {
                    self.note_report(instance, Some(record));
                }
            }
        }
        Ok(())
    }

    fn note_report(&self, instance: &str, record: Option<&Record>) {
        let mut state = self.state.lock();
        let Some(report) = record.and_then(|record| serde_json::from_slice::<BrokerLoad>(&record.value).ok()) else {
            state.reports_by_instance.remove(instance);
            return;
        };
        let before = state.reports_by_instance.insert(instance.into(), report).unwrap_or_default();
        // The bundles that the broker has gained are taken to be those that were sent to it first.
        let mut pending: Vec<_> = state.assignments.values_mut().filter(|it| it.is_pending_at(instance)).collect();
        pending.sort_unstable_by_key(|assignment| assignment.at);
        for assignment in pending.into_iter().take(report.bundles.saturating_sub(before.bundles)) {
            assignment.is_reported = true;
        }
    }

    /// Deletes the reports of brokers that have left.
    pub(crate) async fn delete_orphaned_reports(&self) -> Result<(), Error> {
        // The reports are listed before the members, so that a broker that joins meanwhile is not taken for departed.
        let instances = self.store.list(REPORTS).await?;
        let members = self.members.refresh().await?;
        for instance in instances {
            if members.iter().all(|member| member.instance() != instance) {
                self.store.take(&format!("{REPORTS}/{instance}")).await?;
            }
        }
        Ok(())
    }
}

fn instance_in(key: &str) -> &str {
    key.rsplit('/').next().unwrap_or(key)
}

pub(crate) fn load_of(owned: &[Generation]) -> BrokerLoad {
    let loads = owned.iter().map(|generation| generation.state().load());
    BrokerLoad { load: loads.fold(0, u64::saturating_add), bundles: owned.len() }
}
