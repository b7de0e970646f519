//! A cache whose store and listener can be stopped at each step.
//!
//! The tests run on paused time, where a sleep ends only once nothing else can move.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use lock_store::{Error, Holder, InProcess, Lock, LockStore, Token};
use ownership_cache::{BoxError, Listener, Options, OwnershipCache, Reason};
use parking_lot::Mutex;
use tokio::sync::watch;

pub(crate) type Generation = ownership_cache::Generation<&'static str>;
pub(crate) const KEY: &&str = &"bundle";
pub(crate) const LOCK: &str = "owners/bundle";

/// Lets every task run as far as it can.
pub(crate) async fn settle() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

#[derive(Debug, Default)]
pub(crate) struct Gate {
    shut: watch::Sender<bool>,
    arrivals: AtomicUsize,
}

impl Gate {
    pub(crate) fn shut(&self) {
        self.shut.send_replace(true);
    }

    pub(crate) fn open(&self) {
        self.shut.send_replace(false);
    }

    pub(crate) fn arrivals(&self) -> usize {
        self.arrivals.load(Ordering::SeqCst)
    }

    async fn pass(&self) {
        self.arrivals.fetch_add(1, Ordering::SeqCst);
        self.shut.subscribe().wait_for(|shut| !shut).await.unwrap();
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    RefuseAdmission,
    ExpireInOwned,
    FailUnload,
    PanicInUnload,
}

#[derive(Debug)]
pub(crate) struct World {
    pub(crate) store: InProcess,
    /// The store has answered an acquire.
    pub(crate) acquired: Gate,
    pub(crate) admit: Gate,
    pub(crate) unload: Gate,
    pub(crate) release: Gate,
    /// A lock has expired, and the cache is about to hear of it.
    pub(crate) expiry: Gate,
    pub(crate) fault: Mutex<Option<Fault>>,
    events: Mutex<Vec<String>>,
}

impl World {
    pub(crate) fn new() -> Arc<Self> {
        let [acquired, admit, unload, release, expiry]: [Gate; 5] = Default::default();
        let store = InProcess::new(0);
        let fault = Mutex::default();
        let events = Mutex::default();
        Arc::new(Self { store, acquired, admit, unload, release, expiry, fault, events })
    }

    pub(crate) fn cache(self: &Arc<Self>) -> OwnershipCache<&'static str> {
        OwnershipCache::new(Arc::new(GatedStore(self.clone())), self.clone(), Options::new("owners", "us"))
    }

    pub(crate) fn events(&self) -> String {
        self.events.lock().join(", ")
    }

    pub(crate) fn note(&self, event: impl Into<String>) {
        self.events.lock().push(event.into());
    }

    pub(crate) async fn holder(&self) -> Option<Token> {
        self.store.holder(LOCK).await.unwrap().map(|holder| holder.token)
    }

    fn has_fault(&self, fault: Fault) -> bool {
        *self.fault.lock() == Some(fault)
    }
}

pub(crate) fn rig() -> (Arc<World>, OwnershipCache<&'static str>) {
    let world = World::new();
    (world.clone(), world.cache())
}

pub(crate) async fn assert_owns(world: &World, cache: &OwnershipCache<&'static str>, generation: &Generation) {
    settle().await;
    assert_eq!(cache.get(KEY).await.as_ref(), Some(generation));
    assert_eq!(world.holder().await, Some(generation.token()));
}

pub(crate) async fn assert_no_trace(world: &World, cache: &OwnershipCache<&'static str>) {
    settle().await;
    assert_eq!((cache.get(KEY).await, world.holder().await, cache.busy_keys()), (None, None, 0));
}

#[async_trait]
impl Listener<&'static str> for World {
    async fn admit(&self, _: &&'static str) -> Result<(), BoxError> {
        self.admit.pass().await;
        if self.has_fault(Fault::RefuseAdmission) { Err("no longer in the map".into()) } else { Ok(()) }
    }

    fn owned(&self, generation: &Generation) {
        if self.has_fault(Fault::ExpireInOwned) {
            self.store.revoke(LOCK);
        }
        self.note(format!("owned {}", generation.token().0));
    }

    async fn unload(&self, _: &Generation, _: Reason) -> Result<(), BoxError> {
        self.unload.pass().await;
        assert!(!self.has_fault(Fault::PanicInUnload), "this panic is part of a test");
        if self.has_fault(Fault::FailUnload) { Err("a topic would not close".into()) } else { Ok(()) }
    }

    fn unloaded(&self, generation: &Generation, reason: Reason) {
        self.note(format!("unloaded {} {reason:?}", generation.token().0));
    }
}

struct GatedStore(Arc<World>);

#[async_trait]
impl LockStore for GatedStore {
    async fn acquire(&self, key: &str, value: &[u8]) -> Result<Arc<dyn Lock>, Error> {
        let outcome = self.0.store.acquire(key, value).await;
        self.0.acquired.pass().await;
        Ok(Arc::new(GatedLock(self.0.clone(), outcome?)))
    }

    async fn holder(&self, key: &str) -> Result<Option<Holder>, Error> {
        self.0.store.holder(key).await
    }

    async fn list(&self, folder: &str) -> Result<Vec<(String, Holder)>, Error> {
        self.0.store.list(folder).await
    }

    async fn watch(&self, folder: &str) -> Result<watch::Receiver<()>, Error> {
        self.0.store.watch(folder).await
    }
}

#[derive(Debug)]
struct GatedLock(Arc<World>, Arc<dyn Lock>);

#[async_trait]
impl Lock for GatedLock {
    fn token(&self) -> Token {
        self.1.token()
    }

    fn is_held(&self) -> bool {
        self.1.is_held()
    }

    async fn expired(&self) {
        self.1.expired().await;
        self.0.expiry.pass().await;
    }

    async fn release(&self) -> Result<(), Error> {
        self.0.release.pass().await;
        self.1.release().await
    }
}
