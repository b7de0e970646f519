//! Deleting topics, from any broker.
//!
//! A topic that has several owners, or that goes with its namespace, is first marked in its record, so that none of its
//! logs can be loaded. Then the owners delete the logs, and then the record goes. Any broker can finish that work, and
//! several may do so at once: each step applies only to the marked version of the record.

use std::sync::Arc;

use names::TopicName;

use crate::catalog::Catalog;
use crate::catalog::cache::Stored;
use crate::catalog::conditions::Conditions;
use crate::eraser::shares_schemas;
use crate::error::Error;
use crate::records::{Namespace, TopicInfo};
use crate::requests::owners::Owners;
use crate::requests::request::Action;
use crate::tasks::{detach, run_all};

/// The topics of a namespace are deleted in batches of this many.
const BATCH_TOPICS: usize = 1024;
const RECORDS_AT_ONCE: usize = 256;

pub(crate) struct TopicDeletions {
    catalog: Arc<Catalog>,
    owners: Arc<Owners>,
}

impl TopicDeletions {
    pub(crate) fn new(catalog: Arc<Catalog>, owners: Arc<Owners>) -> Self {
        Self { catalog, owners }
    }

    pub(crate) async fn delete_topic(&self, name: &TopicName, force: bool) -> Result<(), Error> {
        if !self.catalog.topic(name).await?.holds(name) {
            let text = format!("{name} is a partitioned topic, please call delete-partitioned-topic");
            return Err(Error::conflict(text));
        }
        self.owners.ask_about_topics(vec![name.clone()], Action::Delete { force }).await.map(drop)
    }

    pub(crate) async fn delete_partitioned_topic(self: &Arc<Self>, name: &TopicName, force: bool) -> Result<(), Error> {
        loop {
            let record = self.catalog.topic(name).await?;
            if record.holds(name) {
                return Err(Error::conflict(format!("{name} is a non-partitioned topic, please call delete-topic")));
            }
            if !force && !record.deleting {
                self.owners.ask_about_topics(record.members(name).collect(), Action::CheckUnused).await?;
            }
            if self.mark(name, &record, Conditions::default()).await? {
                let this = self.clone();
                let names = vec![name.clone()];
                return detach(async move { this.finish(names).await }).await;
            }
        }
    }

    /// Deletes topics of a namespace that is being deleted. A topic is skipped if its record or the namespace's changes
    /// meanwhile, so the caller must look for those that are left.
    pub(crate) async fn delete_with_namespace(
        &self,
        names: Vec<TopicName>,
        namespace: &Stored<Namespace>,
    ) -> Result<(), Error> {
        let mut outcome = Ok(());
        for batch in names.chunks(BATCH_TOPICS) {
            let mark = |name: TopicName| async move {
                match self.catalog.cache().get(&name) {
                    Some(record) => self.mark(&name, &record, namespace.unchanged()).await,
                    None => Ok(false),
                }
            };
            run_all(batch.to_vec(), RECORDS_AT_ONCE, mark).await?;
            match self.finish(batch.to_vec()).await {
                Err(error) if error.is_transient() => return Err(error),
                // One topic that cannot be deleted does not keep the later batches from going.
                finished => outcome = outcome.and(finished),
            }
        }
        outcome
    }

    /// Gives false if the record or the conditions have changed.
    async fn mark(&self, name: &TopicName, record: &Stored<TopicInfo>, conditions: Conditions) -> Result<bool, Error> {
        if record.deleting {
            return Ok(true);
        }
        let marked = TopicInfo { deleting: true, ..TopicInfo::clone(record) };
        self.catalog.swap(name, Some(record), Some(&marked), conditions.ignoring_limits()).await
    }

    /// Completes the deletion of those of some topics of one namespace that are marked, whoever marked them.
    pub(crate) async fn finish(&self, names: Vec<TopicName>) -> Result<(), Error> {
        let mut marked = self.marked_among(names).await?;
        while !marked.is_empty() {
            let logs = marked.iter().flat_map(|(name, record)| record.members(name)).collect();
            if let Err(error) = self.owners.ask_about_topics(logs, Action::Purge).await {
                // Another broker may have finished first, and then have deleted the namespace under our requests.
                let left = self.marked_among(marked.into_iter().map(|(name, _)| name).collect()).await?;
                return if left.is_empty() { Ok(()) } else { Err(error) };
            }
            let remove = |(name, record): (TopicName, Stored<TopicInfo>)| async move {
                Ok((!self.remove_record(&name, &record).await?).then_some(name))
            };
            let changed = run_all(marked, RECORDS_AT_ONCE, remove).await?;
            marked = self.marked_among(changed.into_iter().flatten().collect()).await?;
        }
        Ok(())
    }

    async fn marked_among(&self, names: Vec<TopicName>) -> Result<Vec<(TopicName, Stored<TopicInfo>)>, Error> {
        let read = |name: TopicName| async move {
            Ok(self.catalog.fresh(&name).await?.filter(|record| record.deleting).map(|record| (name, record)))
        };
        Ok(run_all(names, RECORDS_AT_ONCE, read).await?.into_iter().flatten().collect())
    }

    /// Removes a topic's schemas and its record. It gives false, and removes nothing more, if the record has changed.
    async fn remove_record(&self, name: &TopicName, record: &Stored<TopicInfo>) -> Result<bool, Error> {
        if !shares_schemas(&self.catalog, name).await? {
            self.catalog.schemas_under(record.unchanged()).purge(name).await?;
        }
        self.catalog.swap(name, Some(record), None, Conditions::default()).await
    }
}
