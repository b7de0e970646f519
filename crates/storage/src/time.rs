//! Keeping a log's times searchable although clocks go wrong: the broker's own, and those of producers.

use std::time::Instant;

use entry::Record;

use crate::format::codec::{Input, Put};

/// The log's own values. The first holds a count, and four numbers for each [`Step`]. The second holds one number.
pub(crate) const CLOCK_STEPS_KEY: &str = "storage/clock-steps";
pub(crate) const PUBLISH_TIME_KEY: &str = "storage/publish-time";

/// While the clock is behind the last stamp by no more than this, stamps simply wait for it.
const STEP_MILLIS_MIN: u64 = 1000;
/// A log that is opened believes that up to this much time has passed since its last stamp. More may be a jump.
const DOWNTIME_MILLIS_MAX: u64 = 60_000;
/// Past this many steps, the oldest two become one.
const STEPS_MAX: usize = 32;
/// An entry whose publish time is further ahead of the broker's time than this is an outlier.
const OUTLIER_MILLIS: u64 = 10_000;

/// The broker's clock was set back, so that stamps fall at this place in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Step {
    /// The offset of the first entry after the step. The two differ only where several steps have become one.
    start: u64,
    end: u64,
    /// The latest stamp before the step, and the clock's time after it. A later jump forward raises them.
    from: u64,
    to: u64,
}

/// Turns the stamps of a log into broker times that never fall.
///
/// Nobody can tell whether the clock was wrong before a step or after it. While the clock is still behind the old
/// stamps, the entries before the step count as taken at the step, so they age from there. Once it has caught up, the
/// entries after the step count as no older than the old stamps. If it jumps forward before that, the step moves with
/// it and takes in the entries since, so that the jump makes none of them older.
#[derive(Clone, Debug, Default)]
pub(crate) struct BrokerClock {
    steps: Vec<Step>,
    now: u64,
    /// When `now` was read, by the monotonic clock.
    read_at: Option<Instant>,
}

impl BrokerClock {
    pub(crate) fn recover(stored: Option<&[u8]>) -> Self {
        let step = |input: &mut Input| {
            Some(Step { start: input.number()?, end: input.number()?, from: input.number()?, to: input.number()? })
        };
        // Until the time is known, the clock counts as having caught up, which makes entries younger.
        Self {
            steps: stored.and_then(|stored| Input(stored).list(step)).unwrap_or_default(),
            now: u64::MAX,
            read_at: None,
        }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.count(self.steps.len());
        let numbers = self.steps.iter().flat_map(|step| [step.start, step.end, step.from, step.to]);
        numbers.for_each(|number| out.number(number));
        out
    }

    pub(crate) fn has_steps(&self) -> bool {
        !self.steps.is_empty()
    }

    /// The time that the clock stepped to, if that happened when the log ended at `offset`.
    pub(crate) fn stepped_to_at(&self, offset: u64) -> Option<u64> {
        self.steps.last().filter(|step| step.end == offset).map(|step| step.to)
    }

    /// Takes in the time, for a log that ends at `offset`. If that changes the steps, it gives the new last stamp.
    pub(crate) fn advance(&mut self, now: u64, read_at: Instant, offset: u64, last_stamp: u64) -> Option<u64> {
        let previous = std::mem::replace(&mut self.now, now);
        let previous_read_at = self.read_at.replace(read_at);
        if last_stamp.saturating_sub(now) > STEP_MILLIS_MIN {
            self.steps.push(Step { start: offset, end: offset, from: last_stamp, to: now });
            if self.steps.len() > STEPS_MAX {
                self.join(0);
            }
            return Some(now);
        }
        let behind = self.steps.iter().position(|step| step.from > last_stamp)?;
        let (jump, tolerance) = match previous_read_at {
            Some(then) => (now.saturating_sub(previous).saturating_sub((read_at - then).as_millis() as u64), 0),
            // The log has just been opened. The nearer the clock is to the old stamps, the likelier it was set forward.
            None => (now.saturating_sub(last_stamp), self.steps[behind].from.saturating_sub(now)),
        };
        if jump <= tolerance.clamp(STEP_MILLIS_MIN, DOWNTIME_MILLIS_MAX) {
            return None;
        }
        while self.steps.len() > behind + 1 {
            self.join(behind);
        }
        let step = &mut self.steps[behind];
        step.end = offset;
        step.to = last_stamp.saturating_add(jump).min(now);
        if step.to.saturating_sub(step.from) > STEP_MILLIS_MIN {
            step.from = step.to;
        }
        Some(step.to)
    }

    /// Makes one step of the one at `index` and the next. The entries between them all get the same time.
    fn join(&mut self, index: usize) {
        let earlier = self.steps.remove(index);
        let later = &mut self.steps[index];
        later.start = earlier.start;
        later.from = later.from.max(earlier.from);
    }

    /// The broker time of the entry at `offset`.
    pub(crate) fn time_of(&self, offset: u64, stamp: u64) -> u64 {
        let mut floor = stamp;
        let mut ceiling = u64::MAX;
        for step in &self.steps {
            if self.now >= step.from {
                floor = floor.max(if offset >= step.start { step.from } else { 0 });
            } else if offset < step.end {
                floor = floor.max(if offset >= step.start { step.to } else { 0 });
                ceiling = ceiling.min(step.to);
            }
        }
        floor.min(ceiling)
    }

    /// Replaces the records' stamps with their broker times.
    pub(crate) fn correct(&self, records: &mut [Record]) {
        if self.has_steps() {
            records.iter_mut().for_each(|record| record.broker_time = self.time_of(record.offset, record.broker_time));
        }
    }
}

pub(crate) fn is_outlier(publish_time: u64, broker_time: u64) -> bool {
    publish_time > broker_time.saturating_add(OUTLIER_MILLIS)
}

/// Decides which publish time each record holds. It is the latest so far, except that an outlier does not count for
/// the entries after it that are dated well before it.
///
/// When all producers are ahead, it may be the broker's clock that is wrong. Then an entry that disagrees with the
/// broker too, such as one that is sent again, ignores only a sudden jump.
#[derive(Debug, Default)]
pub(crate) struct PublishTimes {
    latest_ordinary: u64,
    /// While all producers are ahead, the latest time that was not reached by a sudden jump.
    latest_steady: u64,
    /// The broker time at which the latest time last rose.
    raised_at: u64,
    stored: Option<u64>,
}

impl PublishTimes {
    pub(crate) fn recover(last: Option<Record>, stored: Option<&[u8]>) -> Self {
        let stored = stored.and_then(|stored| Input(stored).number());
        let latest_ordinary = match last {
            Some(last) if is_outlier(last.max_publish_time, last.broker_time) => stored.unwrap_or(last.broker_time),
            last => last.map_or(0, |last| last.max_publish_time),
        };
        let raised_at = last.map_or(0, |last| last.broker_time);
        let steady = last.filter(|_| is_outlier(raised_at, latest_ordinary));
        Self { latest_ordinary, latest_steady: steady.map_or(0, |last| last.max_publish_time), raised_at, stored }
    }

    /// The time for the record of an entry that is dated `own`, when the record before it holds `before`.
    #[inline]
    pub(crate) fn next(&mut self, before: u64, own: u64, broker_time: u64) -> u64 {
        if is_outlier(self.latest_ordinary, broker_time) {
            // The broker's clock has been set back since.
            self.latest_ordinary = broker_time;
        }
        // Small disagreements are evened out even after an outlier, since all producers may be ahead of the broker.
        let ignores_before = is_outlier(before, broker_time) && is_outlier(before, own);
        if own.abs_diff(broker_time) <= OUTLIER_MILLIS {
            self.latest_steady = 0;
        }
        let time = own.max(if ignores_before { self.latest_ordinary.max(self.latest_steady) } else { before });
        if time > before {
            let expected = before.saturating_add(broker_time.saturating_sub(self.raised_at));
            let is_jump = before == 0 || is_outlier(time, expected);
            let are_all_ahead = is_outlier(broker_time, self.latest_ordinary);
            if are_all_ahead && !is_jump {
                self.latest_steady = time;
            }
            self.raised_at = broker_time;
        }
        if !is_outlier(time, broker_time) {
            self.latest_ordinary = time;
        }
        time
    }

    /// What must be stored with a commit that ends with `last`, because recovery cannot learn it from that record.
    pub(crate) fn value_to_store(&mut self, last: &Record) -> Option<Vec<u8>> {
        if !is_outlier(last.max_publish_time, last.broker_time) || self.stored == Some(self.latest_ordinary) {
            return None;
        }
        self.stored = Some(self.latest_ordinary);
        let mut value = Vec::new();
        value.number(self.latest_ordinary);
        Some(value)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn entries_age_while_the_clock_runs_and_not_when_it_jumps() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let mut clock = BrokerClock::default();
        assert_eq!(clock.advance(100_000, start, 1, 900_000), Some(100_000));
        assert_eq!(clock.advance(150_000, after(50), 1, 100_000), None);
        assert_eq!(clock.time_of(0, 900_000), 100_000);
        assert_eq!(clock.advance(460_000, after(60), 1, 100_000), Some(400_000));
        assert_eq!(clock.time_of(0, 900_000), 400_000);
    }
}
