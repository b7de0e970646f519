//! The set of acked offsets.
//!
//! Offsets are grouped in pages. The newest pages, where nearly all acks land, are a plain bitmap: the window. As it
//! slides forward, the pages that still have holes move to a tree, where a page that is absent is wholly acked.
//!
//! ```text
//!   acked | first ... older: only what has holes ... | base ... window ... | unacked
//! ```

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use crate::page::{ALL, Bits, NONE, PAGE, Packed, WORDS, place};

/// The window spans at most about a million entries, in 128 KiB.
const WINDOW_PAGES_MAX: u64 = (1 << 20) / PAGE;

#[derive(Clone, Debug)]
enum Older {
    /// This many pages with no ack.
    Unacked(u64),
    Mixed(Packed),
}

impl Older {
    fn pages(&self) -> u64 {
        match self {
            Self::Unacked(pages) => *pages,
            Self::Mixed(_) => 1,
        }
    }

    fn bits(&self) -> Bits {
        match self {
            Self::Unacked(_) => NONE,
            Self::Mixed(packed) => packed.bits(),
        }
    }

    fn contains(&self, offset: u64) -> bool {
        matches!(self, Self::Mixed(packed) if packed.contains(offset))
    }

    fn memory_bytes(&self) -> usize {
        match self {
            Self::Unacked(_) => 0,
            Self::Mixed(packed) => packed.memory_bytes(),
        }
    }
}

/// Bits below `first` mean nothing, and may be set or clear.
#[derive(Clone, Debug)]
pub(crate) struct Acks {
    first: u64,
    /// One past the highest acked offset, and at least `first`.
    top: u64,
    /// How many offsets past `first` are acked.
    count: u64,
    older: BTreeMap<u64, Older>,
    /// The heap memory of the mixed pages in `older`.
    packed_bytes: usize,
    /// The number of the window's first page.
    base: u64,
    window: VecDeque<Bits>,
}

/// The first offset of a page, at `from` or later, whose bit is `wanted`.
#[inline]
fn find(page: u64, bits: &Bits, from: u64, wanted: bool) -> Option<u64> {
    let skip = from.saturating_sub(page * PAGE);
    (skip / 64..WORDS as u64).find_map(|index| {
        let word = if wanted { bits[index as usize] } else { !bits[index as usize] };
        let word = if index == skip / 64 { word & (u64::MAX << (skip % 64)) } else { word };
        (word != 0).then(|| page * PAGE + index * 64 + u64::from(word.trailing_zeros()))
    })
}

/// The bits of the word that starts at offset `start` which lie in `range`.
fn mask(start: u64, range: &Range<u64>) -> u64 {
    let below = |offset: u64| if offset >= start + 64 { u64::MAX } else { (1 << offset.saturating_sub(start)) - 1 };
    below(range.end) & !below(range.start)
}

impl Acks {
    pub(crate) fn new(first: u64) -> Self {
        Self {
            first,
            top: first,
            count: 0,
            older: BTreeMap::new(),
            packed_bytes: 0,
            base: first / PAGE,
            window: VecDeque::new(),
        }
    }

    #[inline]
    pub(crate) fn first(&self) -> u64 {
        self.first
    }

    #[inline]
    pub(crate) fn contains(&self, offset: u64) -> bool {
        if offset >= self.top || offset < self.first {
            return offset < self.first;
        }
        let page = offset / PAGE;
        let (word, bit) = place(offset);
        match page.checked_sub(self.base) {
            Some(index) => self.window[index as usize][word] & bit != 0,
            None => self.older_at(page).is_none_or(|(_, older)| older.contains(offset)),
        }
    }

    fn older_at(&self, page: u64) -> Option<(u64, &Older)> {
        let (&start, older) = self.older.range(..=page).next_back()?;
        (page < start + older.pages()).then_some((start, older))
    }

    /// The stored pages from `page` on, as first page, number of pages and bits. What lies between them is acked.
    fn spans(&self, page: u64) -> impl Iterator<Item = (u64, u64, Bits)> {
        let start = if page < self.base { self.older_at(page).map_or(page, |(start, _)| start) } else { page };
        let older = self.older.range(start..).map(|(&start, older)| (start, older.pages(), older.bits()));
        let skip = page.saturating_sub(self.base).min(self.window.len() as u64);
        older.chain(self.window.range(skip as usize..).zip(self.base + skip..).map(|(bits, page)| (page, 1, *bits)))
    }

    #[inline]
    pub(crate) fn next_unacked(&self, from: u64) -> u64 {
        let from = from.max(self.first);
        if !self.contains(from) { from } else { self.search_unacked(from) }
    }

    fn search_unacked(&self, from: u64) -> u64 {
        if let Some(index) = (from / PAGE).checked_sub(self.base)
            && let Some(found) = self.window.get(index as usize).and_then(|bits| find(from / PAGE, bits, from, false))
        {
            return found;
        }
        let search = |(page, _, bits): (u64, u64, Bits)| find(page.max(from / PAGE), &bits, from, false);
        self.spans(from / PAGE).find_map(search).unwrap_or(self.top)
    }

    /// The acked bits of one page, in which the offsets below `first` count as acked.
    pub(crate) fn page_bits(&self, page: u64) -> Bits {
        let mut bits = match page.checked_sub(self.base) {
            Some(index) => {
                usize::try_from(index).ok().and_then(|index| self.window.get(index)).copied().unwrap_or(NONE)
            }
            None => self.older_at(page).map_or(ALL, |(_, older)| older.bits()),
        };
        if page * PAGE < self.first {
            for (word, start) in bits.iter_mut().zip((page * PAGE..).step_by(64)) {
                *word |= mask(start, &(0..self.first));
            }
        }
        bits
    }

    /// The runs of acked offsets past `first`, in order.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        let mut spans = self.spans(self.first / PAGE);
        let mut span = spans.next();
        // Gives the first offset at `from` or later that is acked, or the first that is not. `from` never falls.
        let mut search = move |mut from: u64, acked: bool| {
            while let Some((page, pages, bits)) = &span {
                if acked && from < page * PAGE {
                    return from;
                }
                if from < (page + pages) * PAGE {
                    match find((*page).max(from / PAGE), bits, from, acked) {
                        Some(found) => return found,
                        None => from = (page + pages) * PAGE,
                    }
                }
                span = spans.next();
            }
            if acked { from } else { self.top }
        };
        let mut from = self.first;
        std::iter::from_fn(move || {
            let start = (from < self.top).then(|| search(from, true))?;
            from = search(start, false);
            Some(start..from)
        })
    }

    #[inline]
    pub(crate) fn insert(&mut self, offset: u64) -> bool {
        if offset == self.first {
            if self.count == 0 {
                self.first += 1;
                self.top = self.first;
                self.base = self.first / PAGE;
            } else {
                let next = self.next_unacked(offset + 1);
                self.advance(next, next - offset - 1);
            }
            return true;
        }
        if offset < self.first {
            return false;
        }
        let page = offset / PAGE;
        let (word, bit) = place(offset);
        let news = if page < self.base {
            self.insert_older(offset)
        } else {
            let word = &mut self.window_page(page)[word];
            std::mem::replace(word, *word | bit) & bit == 0
        };
        self.count += u64::from(news);
        self.top = self.top.max(offset + 1);
        news
    }

    fn insert_older(&mut self, offset: u64) -> bool {
        let page = offset / PAGE;
        let Some((&start, older)) = self.older.range_mut(..=page).next_back() else { return false };
        match older {
            _ if page >= start + older.pages() || older.contains(offset) => return false,
            Older::Mixed(packed) => {
                self.packed_bytes -= packed.memory_bytes();
                packed.insert(offset);
                if packed.is_full() {
                    self.older.remove(&page);
                } else {
                    self.packed_bytes += packed.memory_bytes();
                }
            }
            Older::Unacked(pages) => {
                let after = start + *pages - (page + 1);
                *pages = page - start;
                let mut bits = NONE;
                let (word, bit) = place(offset);
                bits[word] = bit;
                self.store_mixed(page, &bits);
                if after > 0 {
                    self.older.insert(page + 1, Older::Unacked(after));
                }
            }
        }
        true
    }

    fn store_mixed(&mut self, page: u64, bits: &Bits) {
        let packed = Packed::new(bits);
        self.packed_bytes += packed.memory_bytes();
        self.older.insert(page, Older::Mixed(packed));
    }

    #[inline]
    fn window_page(&mut self, page: u64) -> &mut Bits {
        if page - self.base >= self.window.len() as u64 {
            if page - self.base >= WINDOW_PAGES_MAX {
                // After a leap there is nothing just behind `page` that is worth keeping in the window.
                let leap = page - self.base >= 2 * WINDOW_PAGES_MAX;
                self.slide(if leap { page } else { page + 1 - WINDOW_PAGES_MAX });
            }
            if self.window.capacity() == 0 {
                self.window.reserve_exact(1);
            }
            self.window.resize((page - self.base) as usize + 1, NONE);
        }
        &mut self.window[(page - self.base) as usize]
    }

    /// Moves the window's start up to `base`.
    fn slide(&mut self, base: u64) {
        while self.base < base {
            let bits = self.window.pop_front();
            let pages = if bits.is_some() { 1 } else { base - self.base };
            match (bits.unwrap_or(NONE), self.older.iter_mut().next_back()) {
                (ALL, _) => {}
                (NONE, Some((start, Older::Unacked(run)))) if start + *run == self.base => *run += pages,
                (NONE, _) => _ = self.older.insert(self.base, Older::Unacked(pages)),
                (bits, _) => self.store_mixed(self.base, &bits),
            }
            self.base += pages;
        }
    }

    /// Acks a range that is not empty, and lies past `first` and every earlier ack.
    pub(crate) fn append(&mut self, range: Range<u64>) {
        let first_page = range.start / PAGE;
        let last_page = (range.end - 1) / PAGE;
        let fill = |acks: &mut Self, page: u64| {
            for (word, start) in acks.window_page(page).iter_mut().zip((page * PAGE..).step_by(64)) {
                *word |= mask(start, &range);
            }
        };
        fill(self, first_page);
        if last_page > first_page + 1 {
            self.slide(first_page + 1);
            self.base = last_page;
        }
        if last_page > first_page {
            fill(self, last_page);
        }
        self.count += range.end - range.start;
        self.top = range.end;
    }

    /// Acks all below `offset`, and gives how many were unacked.
    pub(crate) fn insert_before(&mut self, offset: u64) -> u64 {
        let unacked = self.unacked_before(offset);
        if unacked > 0 {
            let next = self.next_unacked(offset);
            self.advance(next, next - self.first - unacked);
        }
        unacked
    }

    /// Moves `first` up to an unacked offset, past `passed` offsets that were counted as acked.
    #[inline]
    fn advance(&mut self, first: u64, passed: u64) {
        let same_page = first / PAGE == self.first / PAGE;
        self.first = first;
        self.count -= passed;
        if self.count == 0 || !same_page {
            self.drop_passed_pages();
        }
    }

    fn drop_passed_pages(&mut self) {
        let page = self.first / PAGE;
        if self.count == 0 {
            self.top = self.first;
            self.base = page;
            self.older.clear();
            self.packed_bytes = 0;
            self.window.clear();
            self.window.shrink_to(2);
            return;
        }
        while self.older.first_key_value().is_some_and(|(start, older)| start + older.pages() <= page) {
            self.packed_bytes -= self.older.pop_first().map_or(0, |(_, older)| older.memory_bytes());
        }
        if page > self.base {
            self.window.drain(..(page - self.base) as usize);
            self.base = page;
        }
    }

    pub(crate) fn unacked_before(&self, end: u64) -> u64 {
        if end >= self.top || end <= self.first {
            return end.saturating_sub(self.first + self.count);
        }
        let range = self.first..end;
        let unacked = |(page, pages, bits): (u64, u64, Bits)| match pages {
            1 => {
                let words = bits.iter().zip((page * PAGE..).step_by(64));
                words.map(|(word, start)| u64::from((!word & mask(start, &range)).count_ones())).sum()
            }
            _ => end.min((page + pages) * PAGE) - self.first.max(page * PAGE),
        };
        self.spans(self.first / PAGE).take_while(|(page, ..)| page * PAGE < end).map(unacked).sum()
    }

    /// Counts the runs of acked offsets, by counting the runs of unacked ones below `top`.
    pub(crate) fn range_count(&self) -> u64 {
        let range = self.first..self.top;
        let mut runs = 0;
        let mut carry = 0;
        let mut next_page = 0;
        for (page, pages, bits) in self.spans(self.first / PAGE) {
            if page != next_page {
                carry = 0;
            }
            // In a run of unacked pages, the last stands for all.
            for (word, start) in bits.iter().zip(((page + pages - 1) * PAGE..).step_by(64)) {
                let unacked = !word & mask(start, &range);
                runs += u64::from((unacked & !(unacked << 1 | carry)).count_ones());
                carry = unacked >> 63;
            }
            next_page = page + pages;
        }
        runs
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        // A tree that is filled in order has nodes that are about half full.
        self.window.capacity() * size_of::<Bits>()
            + self.older.len() * 2 * size_of::<(u64, Older)>()
            + self.packed_bytes
    }
}
