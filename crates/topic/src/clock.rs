//! The broker's two clocks, in milliseconds.
//!
//! The monotonic clock starts at the wall-clock time of its first use, so the two agree until the wall clock is set.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use topic_core::Now;

static START: LazyLock<(Instant, Duration)> = LazyLock::new(|| (Instant::now(), since_epoch()));

fn since_epoch() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

fn since_monotonic_epoch() -> Duration {
    let (instant, wall) = *START;
    wall + instant.elapsed()
}

pub(crate) fn monotonic() -> u64 {
    millis(since_monotonic_epoch())
}

#[inline]
pub(crate) fn now() -> Now {
    let wall = since_epoch();
    let monotonic = since_monotonic_epoch();
    // The difference is rounded on its own, so that it does not flicker as the two clocks pass a millisecond in turn.
    let offset = (wall.as_micros() as i64 - monotonic.as_micros() as i64 + 500).div_euclid(1000);
    Now { monotonic: millis(monotonic), wall: millis(monotonic).saturating_add_signed(offset) }
}

pub(crate) fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// A wall-clock time, as in `2026-01-31T09:30:00.25Z`.
pub(crate) fn text(time: u64) -> String {
    let time = i64::try_from(time).ok().and_then(|time| jiff::Timestamp::from_millisecond(time).ok());
    time.unwrap_or(jiff::Timestamp::MAX).to_string()
}
