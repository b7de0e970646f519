//! Ways to run work: in the background, detached from its caller, or on many items at once.

use std::sync::Arc;

use futures::future::BoxFuture;
use futures::{StreamExt, stream};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::error::Error;

/// Wakes the background tasks that have to act on a change. Clones wake the same tasks.
#[derive(Clone, Default)]
pub(crate) struct Wakers {
    /// The catalog, the members, the owned bundles or the loaded topics have changed.
    pub(crate) reconciler: Arc<Notify>,
    /// This broker's load may have changed.
    pub(crate) load_report: Arc<Notify>,
}

/// Runs a background task until `stop` is cancelled.
pub(crate) fn spawn_until(stop: &CancellationToken, task: impl Future<Output = ()> + Send + 'static) {
    let stop = stop.clone();
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = stop.cancelled() => {}
            () = task => {}
        }
    });
}

/// Runs work that a cancelled caller must not interrupt.
pub(crate) async fn detach<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    tokio::spawn(work).await?
}

/// Runs `job` for every item, `at_once` at a time, and gives the results in no order.
///
/// A failure stops no other job. The first error is returned once all of them have ended.
pub(crate) fn run_all<'a, I, T, F>(
    items: I,
    at_once: usize,
    job: impl FnMut(I::Item) -> F + Send + 'a,
) -> BoxFuture<'a, Result<Vec<T>, Error>>
where
    I: IntoIterator<IntoIter: Send + 'a>,
    T: Send + 'a,
    F: Future<Output = Result<T, Error>> + Send + 'a,
{
    let mut outcomes = stream::iter(items).map(job).buffer_unordered(at_once).boxed();
    Box::pin(async move {
        let mut results = Vec::new();
        let mut first_error = None;
        while let Some(outcome) = outcomes.next().await {
            match outcome {
                Ok(result) => results.push(result),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        first_error.map_or(Ok(results), Err)
    })
}
