//! Transactions, and the limits that every store puts on them.

use std::collections::HashSet;

use bytes::Bytes;

use crate::{Error, Version};

/// The longest key, in bytes.
pub const KEY_BYTES_MAX: usize = 4096;

/// The most that [`Transaction::bytes`] may be. It keeps a commit within ZooKeeper's request limit.
pub const TRANSACTION_BYTES_MAX: usize = 1_000_000;

/// One step of a [`Transaction`]. An expected version of `None` means that the record must be absent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields mean the same throughout")]
pub enum Operation {
    /// Changes nothing, but must hold for the others to apply.
    Check { key: String, expected: Option<Version> },
    /// Makes or replaces a record.
    Put { key: String, value: Bytes, expected: Option<Version> },
    /// Deletes a record.
    Delete { key: String, expected: Version },
}

impl Operation {
    /// The record that it acts on.
    pub fn key(&self) -> &str {
        match self {
            Self::Check { key, .. } | Self::Put { key, .. } | Self::Delete { key, .. } => key,
        }
    }

    /// The version that the record must have.
    pub fn expected(&self) -> Option<Version> {
        match self {
            Self::Check { expected, .. } | Self::Put { expected, .. } => *expected,
            Self::Delete { expected, .. } => Some(*expected),
        }
    }
}

/// Operations on different records that apply together or not at all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Transaction {
    operations: Vec<Operation>,
    bytes: usize,
    lock_id: Option<u128>,
}

impl Transaction {
    /// An empty transaction.
    pub fn new() -> Self {
        Self::default()
    }

    /// Requires a record to have the `expected` version (`None`: to be absent).
    pub fn check(&mut self, key: impl Into<String>, expected: Option<Version>) -> &mut Self {
        self.push(Operation::Check { key: key.into(), expected })
    }

    /// Writes a record that has the `expected` version (`None`: that is absent).
    pub fn put(&mut self, key: impl Into<String>, value: impl Into<Bytes>, expected: Option<Version>) -> &mut Self {
        self.push(Operation::Put { key: key.into(), value: value.into(), expected })
    }

    /// Deletes a record that has the `expected` version.
    pub fn delete(&mut self, key: impl Into<String>, expected: Version) -> &mut Self {
        self.push(Operation::Delete { key: key.into(), expected })
    }

    /// Requires the lock with this id to be still held, or else the commit fails with [`Error::LockLost`].
    ///
    /// Only the store that gave out the lock can check it. Any other store ignores it.
    pub fn require_lock(&mut self, id: u128) -> &mut Self {
        self.lock_id = Some(id);
        self
    }

    /// The id of the lock that it [requires](Self::require_lock).
    pub fn required_lock(&self) -> Option<u128> {
        self.lock_id
    }

    fn push(&mut self, operation: Operation) -> &mut Self {
        let value = if let Operation::Put { value, .. } = &operation { value.len() } else { 0 };
        self.bytes += value + 6 * operation.key().len() + 512;
        self.operations.push(operation);
        self
    }

    /// The operations, in the order in which they were added.
    pub fn operations(&self) -> &[Operation] {
        &self.operations
    }

    /// Its size with room for any store's encoding: for each operation the value, six times the key, and 512.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Checks the size, the keys, and that no key comes twice. Every store does so before a commit.
    pub fn validate(&self) -> Result<(), Error> {
        if self.bytes > TRANSACTION_BYTES_MAX {
            let bytes = self.bytes;
            return Err(Error::Invalid(format!(
                "a write of {bytes} bytes is over the limit of {TRANSACTION_BYTES_MAX}"
            )));
        }
        let mut seen = HashSet::with_capacity(self.operations.len());
        for key in self.operations.iter().map(Operation::key) {
            check_key(key)?;
            if !seen.insert(key) {
                return Err(Error::Invalid(format!("the key {key:?} comes twice in one transaction")));
            }
        }
        Ok(())
    }
}

/// Refuses a key that is too long or has an empty segment.
pub fn check_key(key: &str) -> Result<(), Error> {
    if key.len() > KEY_BYTES_MAX {
        return Err(Error::Invalid(format!("a key of {} bytes is over the limit of {KEY_BYTES_MAX}", key.len())));
    }
    if key.split('/').any(str::is_empty) {
        return Err(Error::Invalid(format!("the key {key:?} has an empty segment")));
    }
    Ok(())
}

/// Like [`check_key`], but allows the empty folder.
pub fn check_folder(folder: &str) -> Result<(), Error> {
    if folder.is_empty() { Ok(()) } else { check_key(folder) }
}
