//! Runs the parsing and comparing of schemas off the async threads, a few at a time.

use std::sync::Arc;

use budget::Budget;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Error;

/// Work on at most this many bytes of schemas has workers of its own, so that it never waits behind large schemas.
const SMALL_BYTES_MAX: usize = 64 << 10;
const SMALL_WORKERS: usize = 2;
const LARGE_WORKERS: usize = 1;

/// The most memory that one byte of a schema takes while it is worked on.
const MEMORY_PER_BYTE: usize = 24;

/// The queues for work on schemas.
#[derive(Clone)]
pub(crate) struct Workers {
    small: Arc<Semaphore>,
    large: Arc<Semaphore>,
    pub(crate) budget: Budget,
}

/// The right to run one piece of work.
pub(crate) struct Worker {
    permit: OwnedSemaphorePermit,
    budget: Budget,
}

impl Workers {
    pub(crate) fn new() -> Self {
        Self {
            small: Semaphore::new(SMALL_WORKERS).into(),
            large: Semaphore::new(LARGE_WORKERS).into(),
            budget: Budget::new(usize::MAX),
        }
    }

    /// Waits for a worker for schemas of up to `bytes_max` in all.
    pub(crate) async fn wait(&self, bytes_max: usize) -> Worker {
        let queue = if bytes_max <= SMALL_BYTES_MAX { &self.small } else { &self.large };
        let permit = queue.clone().acquire_owned().await.expect("the queues are never closed");
        Worker { permit, budget: self.budget.clone() }
    }
}

impl Worker {
    /// Runs work on schemas of `bytes` in all. The worker stays taken until the work ends, even if the caller leaves.
    pub(crate) async fn run<T: Send + 'static>(
        self,
        bytes: usize,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        // The workers bound this memory. It is charged without waiting, because a consumer that waits here may be the
        // one whose acks would free the budget.
        let memory = self.budget.charge(bytes * MEMORY_PER_BYTE);
        let outcome = tokio::task::spawn_blocking(move || {
            let _held = (self.permit, memory);
            work()
        });
        outcome
            .await
            .map_err(|error| metadata::Error::Unavailable(format!("the schema check did not finish: {error}")))?
    }
}
