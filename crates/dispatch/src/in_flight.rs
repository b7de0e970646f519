//! Which consumer has each unacked entry of a Shared or Key_Shared subscription.
//!
//! Entries are mostly sent, and acked, nearly in order. Those lie in a ring that is indexed by offset. Stragglers move
//! to a hash map, so that the ring stays dense.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::consumers::Slot;
use crate::send_times::SentAt;
use crate::waiting::{Entry, Weight};

/// The most places that one insertion may leave empty. After a longer leap the ring starts again.
const LEAP_MAX: u64 = 32;
/// Above the default limit on unacked messages. Many old holes would otherwise keep eight places each.
const RING_MAX: usize = 1 << 18;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Held {
    pub(crate) slot: Slot,
    /// What it adds to its consumer's unacked messages.
    pub(crate) unacked: u32,
    pub(crate) hash: u16,
    pub(crate) weight: Weight,
    pub(crate) sent: SentAt,
}

impl Held {
    pub(crate) fn entry(&self, offset: u64) -> Entry {
        Entry { offset, hash: self.hash, item: self.weight }
    }
}

#[derive(Debug, Default)]
pub(crate) struct InFlight {
    /// The offset of the ring's first place, which is not empty.
    base: u64,
    ring: VecDeque<Option<Held>>,
    in_ring: usize,
    stragglers: FxHashMap<u64, Held>,
}

impl InFlight {
    #[inline]
    pub(crate) fn insert(&mut self, offset: u64, held: Held) {
        if offset > self.base + self.ring.len() as u64 + LEAP_MAX {
            while !self.ring.is_empty() {
                self.evict_first();
            }
        }
        if self.ring.is_empty() {
            self.base = offset;
        }
        let Some(index) = offset.checked_sub(self.base) else {
            self.stragglers.insert(offset, held);
            return;
        };
        self.in_ring += 1;
        if let Some(place) = self.ring.get_mut(index as usize) {
            *place = Some(held);
        } else {
            while self.ring.len() < index as usize {
                self.ring.push_back(None);
            }
            self.ring.push_back(Some(held));
            self.keep_dense();
        }
    }

    #[inline]
    fn index(&self, offset: u64) -> usize {
        usize::try_from(offset.wrapping_sub(self.base)).unwrap_or(usize::MAX)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, offset: u64) -> Option<&mut Held> {
        let index = self.index(offset);
        self.ring.get_mut(index).and_then(Option::as_mut).or_else(|| self.stragglers.get_mut(&offset))
    }

    #[inline]
    pub(crate) fn remove(&mut self, offset: u64) -> Option<Held> {
        let index = self.index(offset);
        let Some(held) = self.ring.get_mut(index).and_then(Option::take) else {
            let held = self.stragglers.remove(&offset)?;
            if self.stragglers.len() < self.stragglers.capacity() / 16 {
                self.stragglers.shrink_to(self.stragglers.len() * 2);
            }
            return Some(held);
        };
        self.in_ring -= 1;
        self.keep_dense();
        if self.ring.capacity() > 16 * self.ring.len().max(2) {
            self.ring.shrink_to(2 * self.ring.len().max(8));
        }
        Some(held)
    }

    #[inline]
    fn keep_dense(&mut self) {
        while self.ring.front().is_some_and(Option::is_none) || self.ring.len() > RING_MAX.min(8 * self.in_ring + 64) {
            self.evict_first();
        }
    }

    #[inline]
    fn evict_first(&mut self) {
        if let Some(Some(held)) = self.ring.pop_front() {
            self.stragglers.insert(self.base, held);
            self.in_ring -= 1;
        }
        self.base += 1;
    }

    /// In no particular order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (u64, &Held)> {
        let ring = self.ring.iter().zip(self.base..).filter_map(|(held, offset)| Some((offset, held.as_ref()?)));
        ring.chain(self.stragglers.iter().map(|(offset, held)| (*offset, held)))
    }

    /// The offsets that `wanted` picks, in order.
    pub(crate) fn offsets(&self, wanted: impl Fn(u64, &Held) -> bool) -> Vec<u64> {
        let mut offsets: Vec<u64> =
            self.iter().filter(|(offset, held)| wanted(*offset, held)).map(|(offset, _)| offset).collect();
        offsets.sort_unstable();
        offsets
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.ring.capacity() * size_of::<Option<Held>>() + self.stragglers.capacity() * size_of::<(u64, Held)>() * 5 / 4
    }
}
