//! What can go wrong.

/// Why a compaction failed. The topic is left as it was.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The topic could not be read, or the copy could not be written.
    #[error(transparent)]
    Storage(#[from] storage::Error),
    /// The keys did not fit in memory, and the temporary file for them failed.
    #[error("cannot sort the topic's keys in a temporary file in {dir}: {cause}")]
    Scratch {
        /// The folder for temporary files.
        dir: String,
        /// What the system said.
        cause: String,
    },
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
