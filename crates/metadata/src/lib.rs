#![doc = include_str!("../README.md")]

mod damage;
mod embedded;
mod error;
mod file;
mod memory;
mod records;
mod transaction;
mod watch;

use async_trait::async_trait;
use bytes::Bytes;

pub use embedded::Embedded;
pub use error::{Error, OpenError};
pub use memory::Memory;
pub use transaction::{KEY_BYTES_MAX, Operation, TRANSACTION_BYTES_MAX, Transaction, check_folder, check_key};
pub use watch::{Change, Watch, WatchSender};

/// Names one state of one record. Versions are compared for equality only: they need not rise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Version(pub u64);

/// A stored value and its version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// What was stored.
    pub value: Bytes,
    /// What to expect in order to replace or delete exactly this value.
    pub version: Version,
}

/// A store of versioned records.
///
/// A folder is a key's leading segments, without a final `/`; the empty folder holds everything.
#[async_trait]
pub trait Metadata: Send + Sync + 'static {
    /// Reads one record.
    async fn get(&self, key: &str) -> Result<Option<Record>, Error>;

    /// The last segments of the records that lie directly in `folder`, sorted. Deeper records are left out.
    async fn list(&self, folder: &str) -> Result<Vec<String>, Error>;

    /// All records at any depth in `folder`, sorted by their whole keys.
    ///
    /// This is no snapshot: a record that changes meanwhile may show in either state. One that exists throughout is
    /// always there.
    async fn scan(&self, folder: &str) -> Result<Vec<(String, Record)>, Error>;

    /// The keys that [`Metadata::scan`] would give. A store that has to fetch values overrides this, and fetches none.
    async fn scan_keys(&self, folder: &str) -> Result<Vec<String>, Error> {
        Ok(self.scan(folder).await?.into_iter().map(|(key, _)| key).collect())
    }

    /// Applies all operations or none, durably, and gives each one's record's version afterwards (`None`: absent).
    ///
    /// Dropping the future leaves the outcome unknown.
    async fn commit(&self, transaction: Transaction) -> Result<Vec<Option<Version>>, Error>;

    /// Reports changes at any depth in `folder`, from now on. Watch first and then read, so as to miss nothing.
    async fn watch(&self, folder: &str) -> Result<Watch, Error>;

    /// Writes one record if it has the `expected` version (`None`: if it is absent).
    async fn put(&self, key: &str, value: Bytes, expected: Option<Version>) -> Result<Version, Error> {
        let mut transaction = Transaction::new();
        transaction.put(key, value, expected);
        let versions = self.commit(transaction).await?;
        versions.first().copied().flatten().ok_or_else(|| Error::Unknown("the store gave no version".into()))
    }

    /// Deletes one record if it has the `expected` version.
    async fn delete(&self, key: &str, expected: Version) -> Result<(), Error> {
        let mut transaction = Transaction::new();
        transaction.delete(key, expected);
        self.commit(transaction).await.map(drop)
    }

    /// Adds `count` to the counter at `key`, which starts at 0, and gives the new value.
    ///
    /// The `count` numbers up to and including it are given to no other caller. An error may skip numbers.
    async fn increment(&self, key: &str, count: u64) -> Result<u64, Error> {
        loop {
            let record = self.get(key).await?;
            let old = match &record {
                Some(record) => str::from_utf8(&record.value).ok().and_then(|text| text.parse::<u64>().ok()),
                None => Some(0),
            };
            let Some(new) = old.and_then(|old| old.checked_add(count)) else {
                return Err(Error::Invalid(format!("{key:?} does not hold a counter with room for {count} more")));
            };
            match self.put(key, new.to_string().into(), record.map(|record| record.version)).await {
                Err(Error::Conflict { .. }) => {}
                outcome => return outcome.map(|_| new),
            }
        }
    }
}
