//! The delayed entries of one stretch. Each is either loaded, which means that it is in memory, or stored.

use std::ops::Range;

use crate::{Bits, Delayed, DueTimes, STRETCH};

/// A delayed entry that is in memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Loaded<T> {
    pub(crate) due: u64,
    /// Its offset within the stretch.
    pub(crate) place: u16,
    /// The log's record alone would not be enough to make this entry again.
    pub(crate) pinned: bool,
    pub(crate) item: T,
}

impl<T> Loaded<T> {
    pub(crate) fn new(entry: Delayed<T>, pinned: bool) -> Self {
        Self { due: entry.due, place: place(entry.offset), pinned, item: entry.item }
    }
}

#[derive(Debug)]
pub(crate) struct Stretch<T> {
    pub(crate) loaded: Vec<Loaded<T>>,
    /// Which entries are stored. It is left out if none is, or if every unacked entry that is not loaded is.
    bits: Option<Box<Bits>>,
    pub(crate) stored: u16,
    /// No stored entry is due outside these times.
    pub(crate) stored_times: DueTimes,
}

pub(crate) fn place(offset: u64) -> u16 {
    (offset % STRETCH) as u16
}

fn word_and_bit(place: u16) -> (usize, u64) {
    (usize::from(place / 64), 1 << (place % 64))
}

pub(crate) fn count(bits: &Bits) -> u16 {
    bits.iter().map(|word| word.count_ones() as u16).sum()
}

pub(crate) fn clear_before(bits: &mut Bits, place: u16) {
    let (word, bit) = word_and_bit(place);
    bits[..word].fill(0);
    bits[word] &= !(bit - 1);
}

impl<T> Stretch<T> {
    pub(crate) fn new() -> Self {
        Self { loaded: Vec::new(), bits: None, stored: 0, stored_times: DueTimes::NONE }
    }

    pub(crate) fn len(&self) -> u64 {
        self.loaded.len() as u64 + u64::from(self.stored)
    }

    /// The due times of all its entries.
    pub(crate) fn times(&self) -> DueTimes {
        let mut times = self.stored_times;
        self.loaded.iter().for_each(|entry| times.include(DueTimes::at(entry.due)));
        times
    }

    /// Adds an entry. If `kept` are loaded already, it stores whichever is due last, and gives that one's due time.
    pub(crate) fn keep_earliest(&mut self, mut entry: Loaded<T>, kept: usize) -> Option<u64> {
        if self.loaded.len() < kept {
            self.loaded.push(entry);
            return None;
        }
        // An entry that is due after a stored one would save no read.
        if entry.due < self.stored_times.first {
            let later = self.loaded.iter_mut().filter(|loaded| !loaded.pinned && loaded.due > entry.due);
            if let Some(latest) = later.max_by_key(|loaded| loaded.due) {
                std::mem::swap(latest, &mut entry);
            }
        }
        self.store(entry.place, entry.due);
        Some(entry.due)
    }

    /// Adds a stored entry.
    fn store(&mut self, place: u16, due: u64) {
        assert!(self.stored == 0 || self.bits.is_some(), "no entry is added to a stretch that has been passed");
        let (word, bit) = word_and_bit(place);
        self.bits.get_or_insert_default()[word] |= bit;
        self.stored += 1;
        self.stored_times.include(DueTimes::at(due));
    }

    /// Adds many stored entries.
    pub(crate) fn store_all(&mut self, added: &Bits, times: DueTimes) {
        self.bits.get_or_insert_default().iter_mut().zip(added).for_each(|(word, added)| *word |= added);
        self.stored += count(added);
        self.stored_times.include(times);
    }

    /// Whether the unacked entry at `place`, which is not loaded, is stored.
    pub(crate) fn is_stored(&self, place: u16) -> bool {
        let (word, bit) = word_and_bit(place);
        self.bits.as_ref().map_or(self.stored > 0, |bits| bits[word] & bit != 0)
    }

    /// Removes an entry that [is stored](Self::is_stored).
    pub(crate) fn unstore(&mut self, place: u16) {
        let (word, bit) = word_and_bit(place);
        self.bits.iter_mut().for_each(|bits| bits[word] &= !bit);
        self.set_stored(self.stored - 1);
    }

    fn set_stored(&mut self, stored: u16) {
        self.stored = stored;
        if stored == 0 {
            self.bits = None;
            self.stored_times = DueTimes::NONE;
        }
    }

    /// Removes the entries before `place`, which have been acked.
    pub(crate) fn remove_before(&mut self, place: u16, unacked: impl FnOnce() -> Bits) {
        self.loaded.retain(|entry| entry.place >= place);
        self.make_bits(unacked);
        if let Some(bits) = &mut self.bits {
            clear_before(bits, place);
            let stored = count(bits);
            self.set_stored(stored);
        }
    }

    /// Writes down which entries are stored. This must be done before any entry is released, since that entry is then
    /// unacked and no longer here.
    pub(crate) fn make_bits(&mut self, unacked: impl FnOnce() -> Bits) {
        if self.bits.is_none() && self.stored > 0 {
            let mut bits = unacked();
            for (word, bit) in self.loaded.iter().map(|entry| word_and_bit(entry.place)) {
                bits[word] &= !bit;
            }
            self.bits = Some(Box::new(bits));
        }
    }

    /// Drops the bits if the stretch has every unacked entry, and says whether it has.
    pub(crate) fn drop_bits(&mut self, unacked: &Bits) -> bool {
        let has_all = self.len() == u64::from(count(unacked));
        if has_all {
            self.bits = None;
        }
        has_all
    }

    /// The places from the first stored entry to the last. [`make_bits`](Self::make_bits) must have been called.
    pub(crate) fn stored_places(&self) -> Range<u16> {
        let words = || self.bits.iter().flat_map(|bits| bits.iter().enumerate()).filter(|(_, word)| **word != 0);
        let start = words().next().map_or(0, |(index, word)| index as u16 * 64 + word.trailing_zeros() as u16);
        let end = words().next_back().map_or(0, |(index, word)| index as u16 * 64 + word.ilog2() as u16 + 1);
        start..end
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        self.loaded.capacity() * size_of::<Loaded<T>>() + self.bits.as_ref().map_or(0, |_| size_of::<Bits>())
    }
}
