//! Offsets that a subscription has read past and that hold no entry for it, as compaction and salvage leave them.
//!
//! No consumer acks them, so they would stay in the backlog for good. A gap may be millions wide, so it is acked in one
//! step, once all before it is.

use std::collections::VecDeque;
use std::ops::Range;

use entry::Record;

/// There is one gap for each unacked message at most. Past this many, narrow ones are acked at once instead.
const GAPS_MAX: usize = 1 << 16;
const NARROW: u64 = 4096;

#[derive(Default)]
pub(super) struct Gaps {
    /// Rising.
    ranges: VecDeque<Range<u64>>,
}

impl Gaps {
    /// Forgets what a read from this offset will find again.
    pub(super) fn forget_from(&mut self, from: u64) {
        while self.ranges.pop_back_if(|gap| gap.start >= from).is_some() {}
        if let Some(gap) = self.ranges.back_mut() {
            gap.end = gap.end.min(from);
        }
    }

    /// Takes the records that a read found in `range`, and gives the gaps that there is no room to remember.
    pub(super) fn add(&mut self, range: Range<u64>, records: &[Record]) -> Vec<Range<u64>> {
        let starts = [range.start].into_iter().chain(records.iter().map(|record| record.offset + 1));
        let ends = records.iter().map(|record| record.offset).chain([range.end]);
        let mut overflow = Vec::new();
        for gap in starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty()) {
            if self.ranges.len() >= GAPS_MAX && gap.end - gap.start <= NARROW {
                overflow.push(gap);
            } else {
                self.ranges.push_back(gap);
            }
        }
        overflow
    }

    /// Takes the first gap if nothing before it is unacked, and gives its end.
    #[inline]
    pub(super) fn pop_reached(&mut self, first_unacked: u64) -> Option<u64> {
        let gap = self.ranges.pop_front_if(|gap| gap.start <= first_unacked)?;
        if self.ranges.is_empty() {
            self.ranges.shrink_to_fit();
        }
        Some(gap.end)
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.ranges.capacity() * size_of::<Range<u64>>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_that_there_is_no_room_for_is_given_back_and_none_is_dropped() {
        let records: Vec<_> = (0..GAPS_MAX as u64 + 2).map(|index| Record::new(2 * index + 1)).collect();
        let end = records[records.len() - 1].offset + 1;
        let mut gaps = Gaps::default();
        let overflow = gaps.add(0..end + NARROW + 1, &records);
        assert_eq!(overflow, [end - 4..end - 3, end - 2..end - 1]);
        assert_eq!((gaps.ranges.len(), gaps.ranges.back()), (GAPS_MAX + 1, Some(&(end..end + NARROW + 1))));
    }
}
