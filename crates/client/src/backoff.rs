//! When to try again after a failure, and when to give up.

use std::time::Duration;

use tokio::time::Instant;

use crate::{Error, Options, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const PAUSE_MAX: Duration = Duration::from_secs(2);

/// A series of failures with no progress between them.
#[derive(Default)]
pub(crate) struct Backoff {
    failing_since: Option<Instant>,
    pause: Duration,
}

impl Backoff {
    /// How long to pause before the next attempt, or the error to give up with.
    pub(crate) fn pause_after(&mut self, error: Error, options: &Options) -> Result<Duration> {
        if !error.is_temporary() || options.retry_for.is_zero() {
            return Err(error);
        }
        let since = *self.failing_since.get_or_insert_with(|| {
            (options.on_retry)(&error);
            Instant::now()
        });
        if since.elapsed() >= options.retry_for {
            return Err(Error::GaveUp { after: options.retry_for, last: Box::new(error) });
        }
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, PAUSE_MAX);
        Ok(self.pause)
    }
}
