//! A cache that is charged to the memory budget, and drops what was least recently used.

use std::hash::Hash;
use std::time::{Duration, Instant};

use budget::{Budget, Reservation};
use lru::LruCache;

/// What has not been used for this long is dropped.
const UNUSED_AGE: Duration = Duration::from_secs(30);
/// About what the cache itself needs for each value.
const OVERHEAD_BYTES: usize = 160;

struct Cached<V> {
    value: V,
    bytes: usize,
    last_used: Instant,
}

pub(crate) struct Cache<K, V> {
    entries: LruCache<K, Cached<V>>,
    bytes_max: usize,
    memory: Reservation,
    budget: Budget,
}

impl<K: Hash + Eq, V: Clone> Cache<K, V> {
    /// It holds up to `bytes_max`, or a quarter of that while the budget is spent.
    pub(crate) fn new(budget: &Budget, bytes_max: usize) -> Self {
        Self { entries: LruCache::unbounded(), bytes_max, memory: budget.charge(0), budget: budget.clone() }
    }

    /// Looks a value up without counting that as a use.
    pub(crate) fn peek(&self, key: &K) -> Option<&V> {
        self.entries.peek(key).map(|cached| &cached.value)
    }

    pub(crate) fn get(&mut self, key: &K) -> Option<V> {
        let cached = self.entries.get_mut(key)?;
        cached.last_used = Instant::now();
        Some(cached.value.clone())
    }

    /// Adds or replaces a value that holds `bytes`, and makes room for it.
    pub(crate) fn insert(&mut self, key: K, value: V, bytes: usize) {
        let bytes = bytes + OVERHEAD_BYTES;
        let replaced = self.entries.put(key, Cached { value, bytes, last_used: Instant::now() });
        self.memory.resize(self.memory.bytes() + bytes - replaced.map_or(0, |old| old.bytes));
        self.trim();
    }

    pub(crate) fn remove(&mut self, key: &K) {
        let removed = self.entries.pop(key);
        self.memory.resize(self.memory.bytes() - removed.map_or(0, |old| old.bytes));
    }

    /// Drops what is over the limit, and what has not been used for a while.
    pub(crate) fn trim(&mut self) {
        let is_spent = self.budget.is_contended() || self.budget.used() > self.budget.limit();
        let bytes_max = if is_spent { self.bytes_max / 4 } else { self.bytes_max };
        while let Some((_, oldest)) = self.entries.peek_lru()
            && (self.memory.bytes() > bytes_max || oldest.last_used.elapsed() >= UNUSED_AGE)
        {
            self.memory.resize(self.memory.bytes() - oldest.bytes);
            self.entries.pop_lru();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_goes_first_and_a_spent_budget_takes_most() {
        let budget = Budget::new(10_000);
        let mut cache = Cache::new(&budget, 4000);
        let kept = |cache: &Cache<u8, ()>| Vec::from_iter((0..5).filter(|key| cache.peek(key).is_some()));
        (0..4).for_each(|key| cache.insert(key, (), 1000 - OVERHEAD_BYTES));
        cache.get(&0);
        cache.insert(4, (), 1000 - OVERHEAD_BYTES);
        assert_eq!((kept(&cache), budget.used()), (vec![0, 2, 3, 4], 4000));

        let others = budget.charge(8000);
        cache.trim();
        assert_eq!(kept(&cache), [4]);
        drop(others);
        cache.remove(&4);
        assert_eq!(budget.used(), 0);
    }
}
