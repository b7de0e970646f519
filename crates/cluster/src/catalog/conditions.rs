//! What must hold for a write to apply, besides the written record being as it was read.

use std::sync::Arc;

use async_trait::async_trait;
use metadata::{Error, Metadata, Record, Transaction, Version, Watch};

use crate::catalog::key::Key;

/// The store checks these in the same transaction as the write, so they hold however late the write arrives.
#[derive(Clone, Default)]
pub(crate) struct Conditions {
    other: Option<OtherRecord>,
    lock_id: Option<u128>,
    ignores_limits: bool,
}

#[derive(Clone)]
struct OtherRecord {
    key: Key,
    record: Record,
    gets_new_version: bool,
}

impl Conditions {
    pub(super) fn on_record(key: Key, record: Record, gets_new_version: bool) -> Self {
        Self { other: Some(OtherRecord { key, record, gets_new_version }), ..Self::default() }
    }

    /// The write applies only while the lock with this [id](lock_store::Lock::id) is held.
    pub(crate) fn with_lock(self, lock_id: Option<u128>) -> Self {
        Self { lock_id, ..self }
    }

    /// The write applies even if the catalog or the record is full. That is for marks, without which a full record
    /// could never be deleted.
    pub(crate) fn ignoring_limits(self) -> Self {
        Self { ignores_limits: true, ..self }
    }

    pub(super) fn ignores_limits(&self) -> bool {
        self.ignores_limits
    }

    /// The other record, if the cache may be behind on it after a write that was or was not `applied`.
    pub(super) fn key_to_reload(&self, applied: bool) -> Option<&Key> {
        self.other.as_ref().filter(|other| other.gets_new_version || !applied).map(|other| &other.key)
    }

    pub(super) fn add_to(&self, transaction: &mut Transaction) {
        if let Some(OtherRecord { key, record, gets_new_version }) = &self.other {
            match gets_new_version {
                true => transaction.put(key.path(), record.value.clone(), Some(record.version)),
                false => transaction.check(key.path(), Some(record.version)),
            };
        }
        if let Some(id) = self.lock_id {
            transaction.require_lock(id);
        }
    }
}

/// A view of the store that puts the same conditions on every write.
pub(crate) struct ConditionalStore {
    store: Arc<dyn Metadata>,
    conditions: Conditions,
}

impl ConditionalStore {
    pub(super) fn new(store: Arc<dyn Metadata>, conditions: Conditions) -> Self {
        Self { store, conditions }
    }
}

#[async_trait]
impl Metadata for ConditionalStore {
    async fn get(&self, key: &str) -> Result<Option<Record>, Error> {
        self.store.get(key).await
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>, Error> {
        self.store.list(folder).await
    }

    async fn scan(&self, folder: &str) -> Result<Vec<(String, Record)>, Error> {
        self.store.scan(folder).await
    }

    async fn scan_keys(&self, folder: &str) -> Result<Vec<String>, Error> {
        self.store.scan_keys(folder).await
    }

    async fn commit(&self, mut transaction: Transaction) -> Result<Vec<Option<Version>>, Error> {
        let count = transaction.operations().len();
        self.conditions.add_to(&mut transaction);
        let mut versions = self.store.commit(transaction).await?;
        versions.truncate(count);
        Ok(versions)
    }

    async fn watch(&self, folder: &str) -> Result<Watch, Error> {
        self.store.watch(folder).await
    }
}
