//! Looks up the lane that owns a hash.

use std::ops::RangeInclusive;

pub(crate) const HASHES: u32 = 1 << 16;

/// Stands for a lane where there is none.
pub(crate) const NOBODY: u32 = u32::MAX;

/// With more spans than this, a flat table takes over from the binary search.
const SEARCHED_SPANS_MAX: usize = 128;

/// The owner of every hash.
#[derive(Clone, Debug)]
pub(crate) enum Owners {
    /// The last hash and the owner of each span, in order. Neighbours have different owners.
    Spans(Vec<(u16, u32)>),
    /// The owner of each hash. This is too large to keep for a few consumers.
    Table(Vec<u32>),
}

impl Owners {
    pub(crate) fn new() -> Self {
        Self::Spans(vec![(u16::MAX, NOBODY)])
    }

    #[inline]
    pub(crate) fn get(&self, hash: u16) -> u32 {
        match self {
            Self::Spans(spans) => spans[spans.partition_point(|(last, _)| *last < hash)].1,
            Self::Table(table) => table[usize::from(hash)],
        }
    }

    pub(crate) fn set(&mut self, range: &RangeInclusive<u16>, lane: u32) {
        match self {
            Self::Table(table) => table[usize::from(*range.start())..=usize::from(*range.end())].fill(lane),
            Self::Spans(spans) => {
                let first = spans.partition_point(|(last, _)| last < range.start());
                let after = spans.partition_point(|(last, _)| last <= range.end());
                let starts_within = *range.start() > first.checked_sub(1).map_or(0, |before| spans[before].0 + 1);
                let left_over = starts_within.then(|| (range.start() - 1, spans[first].1));
                spans.splice(first..after, left_over.into_iter().chain([(*range.end(), lane)]));
                spans.dedup_by(|next, kept| {
                    let same_owner = next.1 == kept.1;
                    if same_owner {
                        kept.0 = next.0;
                    }
                    same_owner
                });
                if spans.len() > SEARCHED_SPANS_MAX {
                    let mut table = Vec::with_capacity(HASHES as usize);
                    spans.iter().for_each(|(last, owner)| table.resize(usize::from(*last) + 1, *owner));
                    *self = Self::Table(table);
                }
            }
        }
    }

    /// Gives up the table if there are far fewer spans than called for it. `ranges` is the number of owned spans.
    pub(crate) fn shrink(&mut self, ranges: usize) {
        if matches!(self, Self::Table(_)) && ranges <= SEARCHED_SPANS_MAX / 4 {
            *self = Self::Spans(self.spans().map(|(range, owner)| (*range.end(), owner)).collect());
        }
    }

    /// The longest ranges that have one owner or none, in order.
    pub(crate) fn spans(&self) -> impl Iterator<Item = (RangeInclusive<u16>, u32)> + '_ {
        let mut next = Some(0);
        std::iter::from_fn(move || {
            let first = next?;
            let owner = self.get(first);
            let last = match self {
                Self::Spans(spans) => spans[spans.partition_point(|(last, _)| *last < first)].0,
                Self::Table(table) => {
                    let later = table[usize::from(first) + 1..].iter().take_while(|other| **other == owner);
                    first + later.count() as u16
                }
            };
            next = last.checked_add(1);
            Some((first..=last, owner))
        })
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        match self {
            Self::Spans(spans) => spans.capacity() * size_of::<(u16, u32)>(),
            Self::Table(table) => table.capacity() * size_of::<u32>(),
        }
    }
}
