//! What can go wrong, sorted by what the caller may conclude.

use std::path::PathBuf;

/// A failed call. Nothing was changed, unless it is [`Error::Unknown`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A record was not at the expected version.
    #[error("the metadata record {key:?} was changed by someone else")]
    Conflict {
        /// The first operation of the transaction whose expectation failed.
        index: usize,
        /// That operation's key.
        key: String,
    },
    /// The commit may have been applied, and may yet be.
    ///
    /// Reading the new value back proves that it was. Reading the old one proves nothing until one of the expected
    /// versions is gone, so commit again: at most one of the two applies.
    #[error("the outcome of a metadata write is unknown: {0}")]
    Unknown(String),
    /// The store cannot be used now. Trying again later may help.
    #[error("the metadata store is unavailable: {0}")]
    Unavailable(String),
    /// A key is malformed, a limit is passed, or a stored value makes no sense. Trying again will not help.
    #[error("invalid metadata: {0}")]
    Invalid(String),
    /// The lock that the transaction [required](crate::Transaction::require_lock) is no longer held.
    #[error("the lock under which the metadata was to be written is lost")]
    LockLost,
}

/// Why a metadata file could not be opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// Another process has the file open.
    #[error("{} is in use by another process; stop that one, or choose a different data directory", .path.display())]
    Locked {
        /// The file.
        path: PathBuf,
    },
    /// The file fails its checksums.
    #[error("{} is damaged at offset {offset} ({reason}); restore the data directory from a backup", .path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// Where the part that fails its check begins.
        offset: u64,
        /// What is wrong with it.
        reason: String,
    },
    /// A later release wrote the file.
    #[error("{} has format version {format}, which is too new for this release; use a later one", .path.display())]
    Newer {
        /// The file.
        path: PathBuf,
        /// Its format version.
        format: u64,
    },
    /// The operating system refused.
    #[error("cannot open {}: {error}", .path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// The refusal.
        error: std::io::Error,
    },
}
