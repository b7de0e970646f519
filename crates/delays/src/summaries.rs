//! The due times of stretches whose unacked entries are all delayed, and their stored form.
//!
//! They are stored in pages of 16 stretches, so that a change rewrites little. Numbers are little-endian.
//!
//! ```text
//! page: version (1), then its rows
//! row:  the stretch's place in the page (1 byte), first due time (8), last due time (8), checksum of the acks (4)
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::{Bits, DueTimes, STRETCH};

const VERSION: u8 = 1;
const PAGE: u64 = 16;
const ROW_BYTES: usize = 21;

/// Stands for a checksum in a row that is about all entries of its stretch, and so holds whatever is acked.
const ANY_ACKS: u32 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Row {
    times: DueTimes,
    /// Says which entries were unacked. Once others are, as after a seek, the row is not used.
    checksum: u32,
}

fn checksum(unacked: &Bits) -> u32 {
    crc32c::crc32c(unacked.map(u64::to_le_bytes).as_flattened()).max(ANY_ACKS + 1)
}

/// A table of stretches that a reader may pass over until their time. A log has one for the stretches in which every
/// entry is delayed, and each [`Delays`](crate::Delays) has one for those in which every unacked entry is.
#[derive(Debug, Default)]
pub struct Summaries {
    rows: BTreeMap<u64, Row>,
    changed_pages: BTreeSet<u64>,
    /// The next offset and the due times so far, if all entries of the log's last stretch are delayed.
    growing: Option<(u64, DueTimes)>,
}

impl Summaries {
    /// Notes a delayed entry that has been added to the log. An entry that is not noted counts as not delayed.
    pub fn observe(&mut self, offset: u64, due: u64) {
        let mut times = match self.growing.take() {
            _ if offset.is_multiple_of(STRETCH) => DueTimes::NONE,
            Some((next, times)) if next == offset => times,
            _ => return,
        };
        times.include(DueTimes::at(due));
        if (offset + 1).is_multiple_of(STRETCH) {
            self.set(offset / STRETCH, Row { times, checksum: ANY_ACKS });
        } else {
            self.growing = Some((offset + 1, times));
        }
    }

    /// If all entries of the stretch that has `offset` are known to be delayed, this gives their earliest due time.
    pub fn first_due(&self, offset: u64) -> Option<u64> {
        self.rows.get(&(offset / STRETCH)).filter(|row| row.checksum == ANY_ACKS).map(|row| row.times.first)
    }

    /// Drops the rows of the stretches that lie wholly before `offsets`, or reach past them.
    pub fn keep_within(&mut self, offsets: Range<u64>) {
        for outside in [0..offsets.start / STRETCH, offsets.end / STRETCH..u64::MAX] {
            self.changed_pages.extend(self.rows.extract_if(outside, |_, _| true).map(|(number, _)| number / PAGE));
        }
    }

    /// The number of each page that has changed since the last call, with its stored form, or `None` if it is empty.
    pub fn take_changes(&mut self) -> impl Iterator<Item = (u64, Option<Vec<u8>>)> + '_ {
        std::mem::take(&mut self.changed_pages).into_iter().map(|page| {
            let mut bytes = vec![VERSION];
            for (number, row) in self.rows.range(page * PAGE..(page + 1) * PAGE) {
                bytes.push((number % PAGE) as u8);
                bytes.extend(row.times.first.to_le_bytes());
                bytes.extend(row.times.last.to_le_bytes());
                bytes.extend(row.checksum.to_le_bytes());
            }
            (page, (bytes.len() > 1).then_some(bytes))
        })
    }

    /// Takes in a page that [`take_changes`](Self::take_changes) gave. Returns `false`, and changes nothing, if the
    /// bytes are not such a page.
    pub fn restore(&mut self, page: u64, bytes: &[u8]) -> bool {
        let decode = |row: &[u8]| {
            let (place, row) = row.split_first().filter(|(place, _)| u64::from(**place) < PAGE)?;
            let (first, row) = row.split_first_chunk()?;
            let (last, row) = row.split_first_chunk()?;
            let times = DueTimes { first: u64::from_le_bytes(*first), last: u64::from_le_bytes(*last) };
            Some((page * PAGE + u64::from(*place), Row { times, checksum: u32::from_le_bytes(*row.first_chunk()?) }))
        };
        let rows = bytes.strip_prefix(&[VERSION]).filter(|_| page < u64::MAX / STRETCH / PAGE);
        let rows: Option<Vec<_>> = rows.and_then(|rows| rows.chunks(ROW_BYTES).map(decode).collect());
        rows.map(|rows| self.rows.extend(rows)).is_some()
    }

    /// Whether there is no row.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// About how much heap memory it holds. Takes constant time.
    pub fn memory_bytes(&self) -> usize {
        self.rows.len() * 2 * size_of::<(u64, Row)>()
    }

    #[inline]
    pub(crate) fn has(&self, number: u64) -> bool {
        self.rows.contains_key(&number)
    }

    /// The due times of a stretch, if its row holds for these unacked entries.
    pub(crate) fn times(&self, number: u64, unacked: &Bits) -> Option<DueTimes> {
        let row = self.rows.get(&number)?;
        (row.checksum == ANY_ACKS || row.checksum == checksum(unacked)).then_some(row.times)
    }

    pub(crate) fn insert(&mut self, number: u64, times: DueTimes, unacked: &Bits) {
        self.set(number, Row { times, checksum: checksum(unacked) });
    }

    fn set(&mut self, number: u64, row: Row) {
        if self.rows.insert(number, row) != Some(row) {
            self.changed_pages.insert(number / PAGE);
        }
    }

    pub(crate) fn remove(&mut self, number: u64) {
        if self.rows.remove(&number).is_some() {
            self.changed_pages.insert(number / PAGE);
        }
    }
}
