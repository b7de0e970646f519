//! One ownership of one key.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use lock_store::{Lock, Token};

/// A generation only ever moves down this list.
#[derive(Clone, Copy)]
pub(crate) enum Stage {
    Active,
    Unloading,
    Ended,
}

/// One ownership of one key, bound to the lock that was acquired for it. Clones are equal, and nothing else is.
pub struct Generation<K, S = ()>(Arc<Shared<K, S>>);

struct Shared<K, S> {
    key: K,
    state: S,
    lock: Arc<dyn Lock>,
    stage: AtomicU8,
    /// The identity of the cache that made it.
    cache: Arc<()>,
}

impl<K, S> Generation<K, S> {
    pub(crate) fn new(key: K, state: S, lock: Arc<dyn Lock>, cache: Arc<()>) -> Self {
        Self(Arc::new(Shared { key, state, lock, stage: AtomicU8::new(Stage::Active as u8), cache }))
    }

    /// What is owned.
    pub fn key(&self) -> &K {
        &self.0.key
    }

    /// What [`Listener::admit`](crate::Listener::admit) made for it.
    pub fn state(&self) -> &S {
        &self.0.state
    }

    /// The fencing token of its lock.
    pub fn token(&self) -> Token {
        self.0.lock.token()
    }

    /// The [id](Lock::id) of its lock, by which a store can refuse the writes of a generation that has ended.
    pub fn lock_id(&self) -> Option<u128> {
        self.0.lock.id()
    }

    /// Whether it takes on new work: no unload has been asked for, and the lock is held.
    pub fn is_active(&self) -> bool {
        !self.has_reached(Stage::Unloading) && self.has_lock()
    }

    /// Whether work already begun may go on, which it may during an unload. Check this before serving.
    pub fn may_serve(&self) -> bool {
        !self.has_reached(Stage::Ended) && self.has_lock()
    }

    /// Whether no rival can have the key yet. Once false, it stays false.
    pub fn has_lock(&self) -> bool {
        self.0.lock.is_held()
    }

    pub(crate) fn lock(&self) -> &Arc<dyn Lock> {
        &self.0.lock
    }

    pub(crate) fn belongs_to(&self, cache: &Arc<()>) -> bool {
        Arc::ptr_eq(&self.0.cache, cache)
    }

    pub(crate) fn advance(&self, stage: Stage) {
        self.0.stage.fetch_max(stage as u8, Ordering::SeqCst);
    }

    pub(crate) fn has_reached(&self, stage: Stage) -> bool {
        self.0.stage.load(Ordering::SeqCst) >= stage as u8
    }
}

impl<K, S> Clone for Generation<K, S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K, S> PartialEq for Generation<K, S> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<K, S> Eq for Generation<K, S> {}

impl<K: fmt::Display, S> fmt::Debug for Generation<K, S> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "generation {} of {:?}", self.token().0, self.key().to_string())
    }
}
