//! Background work that no client asks for. It runs a moment after something has changed, and never on an idle broker.
//!
//! Every stored topic is kept loaded somewhere, so that expiry, retention and idle clean-up run: the leader finds an
//! owner for each bundle that holds topics, and each owner loads its topics.

pub(crate) mod leader;
pub(crate) mod preloader;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::error::Error;
use crate::members::Members;
use crate::reconciler::leader::{BundleAssigner, Recovery};
use crate::reconciler::preloader::Preloader;
use crate::tasks::Wakers;

/// This lets changes gather, and lets clients, who are in more of a hurry, go first.
const PAUSE: Duration = Duration::from_secs(1);
const RETRY_DELAY_MAX: Duration = Duration::from_secs(60);
/// Brokers that start together should all have joined before the bundles are dealt out.
const CLUSTER_START_PAUSE: Duration = Duration::from_secs(3);

pub(crate) struct Reconciler {
    members: Arc<Members>,
    assigner: BundleAssigner,
    preloader: Preloader,
    recovery: Recovery,
    wakers: Wakers,
}

impl Reconciler {
    pub(crate) fn new(
        members: Arc<Members>,
        assigner: BundleAssigner,
        preloader: Preloader,
        recovery: Recovery,
        wakers: Wakers,
    ) -> Self {
        Self { members, assigner, preloader, recovery, wakers }
    }

    pub(crate) async fn run(mut self) {
        if self.members.is_clustered() {
            sleep(CLUSTER_START_PAUSE).await;
        }
        let mut retry_delay = PAUSE;
        let mut last_error = None;
        loop {
            // This round covers all the changes so far, so their wake-up is used up here.
            std::pin::pin!(self.wakers.reconciler.notified()).enable();
            let error = self.round().await.err();
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::warn!(%error, "background work failed, and will be tried again");
            }
            retry_delay = match &error {
                Some(error) => (retry_delay * 2).min(if error.is_transient() { PAUSE * 2 } else { RETRY_DELAY_MAX }),
                None => PAUSE / 2,
            };
            tokio::select! {
                () = self.wakers.reconciler.notified() => {}
                () = sleep(retry_delay), if error.is_some() => {}
                Ok(()) = self.assigner.owners_changed(), if self.members.is_leader() => {}
            }
            last_error = error;
            sleep(PAUSE).await;
        }
    }

    /// A step that fails does not keep the later ones from being tried.
    async fn round(&mut self) -> Result<(), Error> {
        if !self.members.is_leader() {
            return self.preloader.load_owned_topics().await;
        }
        let assigned = self.assigner.assign_unowned().await;
        let loaded = self.preloader.load_owned_topics().await;
        let finished = self.recovery.finish_interrupted_work().await;
        let tidied = if self.members.is_clustered() { self.recovery.forget_departed_members().await } else { Ok(()) };
        assigned.and(loaded).and(finished).and(tidied)
    }
}
