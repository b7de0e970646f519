//! The metadata store, with a time limit on its calls.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use metadata::Metadata;

use crate::error::Error;

#[derive(Clone)]
pub(crate) struct Store {
    metadata: Arc<dyn Metadata>,
    timeout: Duration,
}

impl Store {
    pub(crate) fn new(metadata: Arc<dyn Metadata>, timeout: Duration) -> Self {
        Self { metadata, timeout }
    }

    /// The store itself, whose calls have no time limit unless they are passed to [`Self::timed`].
    pub(crate) fn metadata(&self) -> &Arc<dyn Metadata> {
        &self.metadata
    }

    /// How long one operation may take.
    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Fails a call that takes too long.
    pub(crate) async fn timed<T>(&self, call: impl Future<Output = Result<T, metadata::Error>>) -> Result<T, Error> {
        match tokio::time::timeout(self.timeout, call).await {
            Ok(outcome) => Ok(outcome?),
            Err(_) => Err(Error::unavailable(format!("the metadata store did not answer within {:?}", self.timeout))),
        }
    }

    /// The last segments of the keys in a folder.
    pub(crate) async fn list(&self, folder: &str) -> Result<Vec<String>, Error> {
        self.timed(self.metadata.list(folder)).await
    }

    /// Deletes a record, and gives its value unless someone else deleted it first.
    pub(crate) async fn take(&self, key: &str) -> Result<Option<Bytes>, Error> {
        let taken = async {
            let Some(record) = self.metadata.get(key).await? else { return Ok(None) };
            let mut in_doubt = false;
            loop {
                match self.metadata.delete(key, record.version).await {
                    Err(metadata::Error::Unknown(_)) if !in_doubt => in_doubt = true,
                    Err(metadata::Error::Conflict { .. }) => return Ok(in_doubt.then_some(record.value)),
                    outcome => return outcome.map(|()| Some(record.value)),
                }
            }
        };
        self.timed(taken).await
    }
}
