//! The two clocks, and the topic's deadlines.
//!
//! Every deadline, rate and age is on the monotonic clock. The wall clock is only data: it stamps entries, and TTL,
//! retention and delivery times are compared with it.

use std::time::Duration;

/// Upkeep runs about this often while a topic is busy.
pub(crate) const UPKEEP_PERIOD_MILLIS: u64 = 1000;

/// The time on both clocks, in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Now {
    /// It never falls, and is never 0, which stands for "never".
    pub monotonic: u64,
    /// Since the Unix epoch. It may be set to anything at any moment.
    pub wall: u64,
}

impl Now {
    /// What the wall clock, as it is now set, reads at a monotonic time. 0 stays 0.
    pub fn to_wall(self, monotonic: u64) -> u64 {
        if monotonic == 0 { 0 } else { monotonic.saturating_add_signed(self.offset()) }
    }

    /// When the wall clock will read `wall`, unless it is set before then.
    pub(crate) fn to_monotonic(self, wall: u64) -> u64 {
        wall.saturating_sub_signed(self.offset())
    }

    /// How far the wall clock is ahead.
    #[inline]
    pub(crate) fn offset(self) -> i64 {
        self.wall.wrapping_sub(self.monotonic).cast_signed()
    }
}

pub(crate) fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// The earliest of the times that it is given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Deadline(Option<u64>);

impl Deadline {
    #[inline]
    pub(crate) fn include(&mut self, time: impl Into<Option<u64>>) {
        if let Some(time) = time.into() {
            self.0 = Some(self.0.map_or(time, |earlier| earlier.min(time)));
        }
    }

    pub(crate) fn time(self) -> Option<u64> {
        self.0
    }

    /// Whether it has passed, in which case it is forgotten.
    #[inline]
    pub(crate) fn take_if_due(&mut self, now: u64) -> bool {
        self.0.take_if(|time| *time <= now).is_some()
    }
}

/// When the topic next has something to do. An idle topic has no deadline but its policies' next one.
#[derive(Debug, Default)]
pub(crate) struct Timers {
    /// No later than the deadline of any subscription.
    dispatch: Deadline,
    upkeep: Deadline,
}

impl Timers {
    pub(crate) fn dispatch_at(&mut self, time: impl Into<Option<u64>>) {
        self.dispatch.include(time);
    }

    pub(crate) fn upkeep_at(&mut self, time: u64) {
        self.upkeep.include(time);
    }

    pub(crate) fn take_dispatch(&mut self, now: u64) -> bool {
        self.dispatch.take_if_due(now)
    }

    pub(crate) fn take_upkeep(&mut self, now: u64) -> bool {
        self.upkeep.take_if_due(now)
    }

    pub(crate) fn next(&self) -> Option<u64> {
        let mut next = self.dispatch;
        next.include(self.upkeep.time());
        next.time()
    }
}
