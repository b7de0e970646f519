#![doc = include_str!("../README.md")]

use std::collections::HashMap;
use std::hash::Hash;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

/// A lock for each key `K`.
///
/// Each lock guards a value `V`, which a holder can leave for those who wait behind it. The value starts from its
/// default whenever nobody held the lock or waited for it.
pub struct KeyedLock<K, V = ()>(Mutex<HashMap<K, Entry<V>>>);

#[derive(Default)]
struct Entry<V> {
    lock: Arc<AsyncMutex<V>>,
    /// How many callers hold the lock or wait for it.
    users: usize,
}

/// Holds one key's lock until it is dropped.
#[must_use = "the lock is released when the guard is dropped"]
pub struct Guard<'a, K: Eq + Hash, V = ()> {
    value: OwnedMutexGuard<V>,
    _user: User<'a, K, V>,
}

/// Counts one caller among a key's users, from before its wait, so that a cancelled caller is counted out too.
struct User<'a, K: Eq + Hash, V> {
    locks: &'a KeyedLock<K, V>,
    key: K,
}

impl<K, V> Default for KeyedLock<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Clone + Eq + Hash, V: Default> KeyedLock<K, V> {
    /// Waits for all who asked for `key` earlier. Safe to cancel.
    pub async fn lock(&self, key: &K) -> Guard<'_, K, V> {
        let lock = {
            let mut entries = self.0.lock();
            let entry = entries.entry(key.clone()).or_default();
            entry.users += 1;
            entry.lock.clone()
        };
        let user = User { locks: self, key: key.clone() };
        Guard { value: lock.lock_owned().await, _user: user }
    }
}

impl<K: Eq + Hash, V> Deref for Guard<'_, K, V> {
    type Target = V;

    fn deref(&self) -> &V {
        &self.value
    }
}

impl<K: Eq + Hash, V> DerefMut for Guard<'_, K, V> {
    fn deref_mut(&mut self) -> &mut V {
        &mut self.value
    }
}

impl<K: Eq + Hash, V> Drop for User<'_, K, V> {
    fn drop(&mut self) {
        let mut entries = self.locks.0.lock();
        let entry = entries.get_mut(&self.key).expect("an entry stays while it has users");
        entry.users -= 1;
        if entry.users == 0 {
            entries.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn only_the_same_key_waits_and_nothing_is_left_behind() {
        let locks = KeyedLock::<u8>::default();
        let first = locks.lock(&1).await;
        assert!(locks.lock(&1).now_or_never().is_none());
        assert!(locks.lock(&2).now_or_never().is_some());
        drop(first);
        assert!(locks.lock(&1).now_or_never().is_some());
        assert!(locks.0.lock().is_empty());
    }

    #[tokio::test]
    async fn a_value_reaches_only_those_who_were_waiting() {
        let locks = KeyedLock::<u8, u64>::default();
        let mut first = locks.lock(&1).await;
        let mut waiter = Box::pin(locks.lock(&1));
        assert!((&mut waiter).now_or_never().is_none());
        *first = 7;
        drop(first);
        assert_eq!(*waiter.await, 7);
        assert_eq!(*locks.lock(&1).await, 0);
    }
}
