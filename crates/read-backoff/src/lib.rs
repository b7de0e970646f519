#![doc = include_str!("../README.md")]

use std::time::{Duration, Instant};

/// A point on the caller's clock.
pub trait Time: Copy + Ord {
    /// The time `delay` later.
    fn after(self, delay: Duration) -> Self;
}

/// Milliseconds since any fixed moment.
impl Time for u64 {
    fn after(self, delay: Duration) -> Self {
        self.saturating_add(u64::try_from(delay.as_millis()).unwrap_or(u64::MAX))
    }
}

/// The time since any fixed moment.
impl Time for Duration {
    fn after(self, delay: Duration) -> Self {
        self.saturating_add(delay)
    }
}

impl Time for Instant {
    fn after(self, delay: Duration) -> Self {
        self.checked_add(delay).unwrap_or(self)
    }
}

/// The shortest delay. With none at all, a blocked reader would spin.
const DELAY_MIN: Duration = Duration::from_millis(1);
/// The longest delay, which every clock can add to its present time.
const DELAY_MAX: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// The wait before the next read: it doubles while reads dispatch nothing, and a dispatch resets it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReadBackoff<T = u64> {
    initial: Duration,
    max: Duration,
    /// The latest delay since the last dispatch. It outlives the wait, so that the next one can double it.
    delay: Option<Duration>,
    /// When the running wait began.
    since: Option<T>,
}

/// The default delays double from 100 ms to 5 s.
impl<T: Time> Default for ReadBackoff<T> {
    fn default() -> Self {
        Self::new(Duration::from_millis(100), Duration::from_secs(5))
    }
}

impl<T: Time> ReadBackoff<T> {
    /// Delays that double from `initial` to `max`.
    ///
    /// Both are kept between a millisecond and a year. If `initial` is the larger, every delay is `max`.
    pub fn new(initial: Duration, max: Duration) -> Self {
        let max = max.clamp(DELAY_MIN, DELAY_MAX);
        Self { initial: initial.clamp(DELAY_MIN, max), max, delay: None, since: None }
    }

    /// Changes both ends, as in [`new`](Self::new). A running wait is cut to the new `max`, and never lengthened.
    pub fn set_limits(&mut self, initial: Duration, max: Duration) {
        let fresh = Self::new(initial, max);
        *self = Self { delay: self.delay.map(|delay| delay.min(fresh.max)), since: self.since, ..fresh };
    }

    /// A read failed or dispatched nothing. Starts the next, longer wait, and returns when it ends.
    pub fn back_off(&mut self, now: T) -> T {
        let delay = self.delay.map_or(self.initial, |last| (last * 2).clamp(self.initial, self.max));
        self.delay = Some(delay);
        self.since = Some(now);
        now.after(delay)
    }

    /// Something was dispatched. Ends the wait, and the next one is the shortest again.
    #[inline]
    pub fn reset(&mut self) {
        self.delay = None;
        self.since = None;
    }

    /// Something changed that makes a read worth trying now, such as new credit or a new consumer. Ends the wait;
    /// if that read dispatches nothing either, the doubling goes on from where it was.
    pub fn wake(&mut self) {
        self.since = None;
    }

    /// Whether a read may start. A clock that has stepped back past the start of the wait ends it too.
    pub fn is_ready(&self, now: T) -> bool {
        self.since.zip(self.deadline()).is_none_or(|(since, deadline)| now >= deadline || now < since)
    }

    /// When the wait ends. It stays set, though it may lie in the past, until a `wake`, `reset` or `back_off`.
    pub fn deadline(&self) -> Option<T> {
        Some(self.since?.after(self.delay?))
    }

    /// The length of the latest wait, or `None` if there has been none since the last dispatch.
    pub fn delay(&self) -> Option<Duration> {
        self.delay
    }
}
