//! Keeps a long scrape from taking a whole core.

use std::time::{Duration, Instant};

/// Makes a long scrape sleep between short stretches of work. A mere yield would keep its thread, and its core, busy.
pub(super) struct Pace {
    working_since: Instant,
}

impl Pace {
    const WORK: Duration = Duration::from_millis(2);
    const REST: Duration = Duration::from_millis(1);

    pub(super) fn new() -> Self {
        Self { working_since: Instant::now() }
    }

    pub(super) fn rest(&mut self) -> impl Future<Output = ()> + use<> {
        let is_due = self.working_since.elapsed() >= Self::WORK;
        if is_due {
            self.working_since = Instant::now() + Self::REST;
        }
        async move {
            if is_due {
                tokio::time::sleep(Self::REST).await;
            }
        }
    }
}
