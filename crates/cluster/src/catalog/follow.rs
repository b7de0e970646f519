//! Keeps the cache up to date with what other brokers write.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use metadata::{Change, Watch};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::catalog::Catalog;
use crate::catalog::key::Key;

const RETRY_DELAY: Duration = Duration::from_millis(500);

/// What has to be read again.
#[derive(Default)]
struct Stale {
    keys: HashSet<Key>,
    everything: bool,
}

/// Runs until the store closes.
pub(crate) async fn follow(catalog: Arc<Catalog>, mut watch: Watch) {
    let stale = Mutex::new(Stale::default());
    let wake = Notify::new();
    // The watch is drained while reads are under way: if it overflowed, everything would be read again.
    let collect = async {
        while let Some(change) = watch.next().await {
            match change {
                Change::Key(path) => stale.lock().keys.extend(Key::parse(&path)),
                Change::Missed => stale.lock().everything = true,
            }
            wake.notify_one();
        }
    };
    let read = async {
        loop {
            wake.notified().await;
            let due = std::mem::take(&mut *stale.lock());
            let outcome =
                if due.everything { catalog.reload_everything().await } else { catalog.reload_all(due.keys).await };
            if let Err(error) = outcome {
                tracing::debug!(%error, "cannot bring the catalog up to date; trying again");
                stale.lock().everything = true;
                tokio::time::sleep(RETRY_DELAY).await;
                wake.notify_one();
            }
        }
    };
    tokio::select! {
        () = collect => {}
        () = read => {}
    }
}
