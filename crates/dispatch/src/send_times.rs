//! When unacked entries were sent, so that a consumer that hangs can be named.

use std::collections::VecDeque;

/// Times are rounded down to this many milliseconds.
const STEP_MILLIS: u64 = 64;

/// When there are this many marks, every second one is dropped.
const MARKS_MAX: usize = 128;

/// The time of one delivery in four bytes. It can be read back for eight years.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SentAt(u32);

impl SentAt {
    #[inline]
    pub(crate) fn new(now: u64) -> Self {
        Self((now / STEP_MILLIS) as u32)
    }

    pub(crate) fn time(self, now: u64) -> u64 {
        let steps_ago = u64::from(Self::new(now).0.wrapping_sub(self.0));
        (now / STEP_MILLIS).saturating_sub(steps_ago) * STEP_MILLIS
    }
}

/// For subscriptions that send in order and keep nothing for each entry. A mark is the offset and the time of one
/// delivery, and stands for the deliveries up to the next mark.
#[derive(Debug, Default)]
pub(crate) struct SendTimes {
    marks: VecDeque<(u64, u64)>,
    last_offset: u64,
}

impl SendTimes {
    #[inline]
    pub(crate) fn note(&mut self, offset: u64, now: u64, first_unacked: u64) {
        let went_back = offset <= std::mem::replace(&mut self.last_offset, offset);
        if went_back || self.marks.back().is_none_or(|&(_, time)| time + STEP_MILLIS <= now) {
            self.add_mark(offset, now, first_unacked);
        }
    }

    #[cold]
    fn add_mark(&mut self, offset: u64, now: u64, first_unacked: u64) {
        while self.marks.pop_back_if(|(marked, _)| *marked >= offset).is_some() {}
        self.marks.push_back((offset, now));
        while self.marks.get(1).is_some_and(|&(next, _)| next <= first_unacked) {
            self.marks.pop_front();
        }
        if self.marks.len() > MARKS_MAX {
            self.marks = self.marks.iter().copied().step_by(2).collect();
        }
    }

    /// About when the entry at `offset` was sent, unless nothing from there on was.
    pub(crate) fn of(&self, offset: u64) -> Option<u64> {
        let after = self.marks.partition_point(|&(marked, _)| marked <= offset);
        self.marks.get(after.saturating_sub(1)).filter(|_| offset <= self.last_offset).map(|&(_, time)| time)
    }
}
