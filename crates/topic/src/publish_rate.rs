//! A topic's publish rate. Connections spend it themselves, so that they can stop reading.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use settings::Rate;
use topic_core::Bucket;

use crate::clock;

/// Pauses that follow one another within this time count as one wait.
const WAIT_GAP_MILLIS: u64 = 1000;

/// With no limit, it takes no lock.
#[derive(Debug)]
pub(crate) struct PublishRate {
    is_limited: AtomicBool,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    bucket: Bucket,
    pauses: u64,
    /// The start of the last run of pauses, and its end.
    waited: std::ops::Range<u64>,
}

impl PublishRate {
    pub(crate) fn new(rate: Rate) -> Self {
        let state = State { bucket: Bucket::new(rate), pauses: 0, waited: 0..0 };
        Self { is_limited: rate.is_limited().into(), state: Mutex::new(state) }
    }

    pub(crate) fn set_rate(&self, rate: Rate) {
        self.state.lock().bucket.set_rate(rate);
        self.is_limited.store(rate.is_limited(), Relaxed);
    }

    /// Says how long to pause before the next send.
    #[inline]
    pub(crate) fn spend(&self, messages: u32, bytes: usize) -> Option<Duration> {
        if !self.is_limited.load(Relaxed) {
            return None;
        }
        let mut state = self.state.lock();
        let now = clock::monotonic();
        let wait = Some(state.bucket.take(now, messages.into(), bytes as u64)).filter(|&wait| wait > 0)?;
        let since = if now < state.waited.end + WAIT_GAP_MILLIS { state.waited.start } else { now };
        state.waited = since..now + wait;
        state.pauses += 1;
        Some(Duration::from_millis(wait))
    }

    pub(crate) fn pauses(&self) -> u64 {
        self.state.lock().pauses
    }

    /// Since when producers have been held back, if they are now.
    pub(crate) fn waiting_since(&self, now: u64) -> Option<u64> {
        let waited = self.state.lock().waited.clone();
        (self.is_limited.load(Relaxed) && now < waited.end + WAIT_GAP_MILLIS).then_some(waited.start)
    }
}
