//! Why a topic refused or failed an operation.

use protocol::ServerError;

/// Why an operation on a topic failed. The texts have the words that Pulsar's have, since scripts match on them.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The topic was unloaded, deleted or failed. Look it up again.
    #[error("Topic is closed or being unloaded; look it up again")]
    Closed,
    /// There is no subscription of this name.
    #[error("Subscription {0:?} not found")]
    SubscriptionNotFound(String),
    /// There is a subscription of this name already.
    #[error("Subscription already exists for topic")]
    SubscriptionExists,
    /// Clients are connected, and the operation was not forced.
    #[error("{0}")]
    InUse(String),
    /// The topic does not hold that message.
    #[error("Message not found")]
    MessageNotFound,
    /// A policy, a limit or the kind of topic forbids it.
    #[error("{0}")]
    NotAllowed(String),
    /// Another compaction has not finished.
    #[error("Compaction already in progress")]
    CompactionRunning,
    /// The disk or the object store failed.
    #[error("{0}")]
    Storage(String),
    /// The subscription has no connected consumer of this name.
    #[error("Consumer {0:?} not found")]
    ConsumerNotFound(String),
}

impl Error {
    pub(crate) fn code(&self) -> ServerError {
        match self {
            Self::Closed => ServerError::ServiceNotReady,
            Self::SubscriptionNotFound(_) => ServerError::SubscriptionNotFound,
            Self::SubscriptionExists | Self::InUse(_) => ServerError::ConsumerBusy,
            Self::MessageNotFound | Self::NotAllowed(_) | Self::CompactionRunning => ServerError::NotAllowedError,
            Self::ConsumerNotFound(_) => ServerError::ConsumerNotFound,
            Self::Storage(_) => ServerError::PersistenceError,
        }
    }
}

impl From<storage::Error> for Error {
    fn from(error: storage::Error) -> Self {
        Self::Storage(error.to_string())
    }
}

/// What a client is told when its request is turned down.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub(crate) code: ServerError,
    pub(crate) text: String,
}

impl Refusal {
    pub(crate) fn new(code: ServerError, text: impl Into<String>) -> Self {
        Self { code, text: text.into() }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::new(error.code(), error.to_string())
    }
}
