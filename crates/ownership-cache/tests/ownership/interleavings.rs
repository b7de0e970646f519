//! Three brokers acquire, release, lose and split bundles in seeded order. No hash may ever have two that serve it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;
use lock_store::{Error, Holder, InProcess, Lock, LockStore, Token};
use ownership_cache::{BoxError, Generation, Listener, Options, OwnershipCache, Reason};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;

const SEEDS: u64 = 100;
const STEPS: usize = 250;
const TIMEOUT: Duration = Duration::from_millis(20);

/// The hashes from the first number up to the second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Bundle(u32, u32);

impl fmt::Display for Bundle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}_{}", self.0, self.1)
    }
}

#[derive(Debug)]
struct World {
    store: InProcess,
    rng: Mutex<StdRng>,
    /// The bundles, each with the token of the generation that has announced a split of it.
    map: Mutex<BTreeMap<Bundle, Option<Token>>>,
    /// What has been `owned` and not yet `unloaded`, by broker.
    open: Mutex<BTreeMap<(usize, Bundle), Generation<Bundle>>>,
    /// Listeners' panics are caught, so they report here.
    violations: Mutex<BTreeSet<String>>,
}

impl World {
    fn below(&self, end: u64) -> u64 {
        self.rng.lock().random_range(0..end)
    }

    fn pick<T>(&self, items: impl IntoIterator<Item = T>) -> Option<T> {
        items.into_iter().choose(&mut *self.rng.lock())
    }

    /// Lets others run for a while, now and then past the timeouts.
    async fn dawdle(&self) {
        match self.below(10) {
            0..3 => {}
            3..6 => tokio::task::yield_now().await,
            6..9 => sleep(Duration::from_millis(self.below(4))).await,
            _ => sleep(2 * TIMEOUT).await,
        }
    }

    fn require(&self, holds: bool, what: fmt::Arguments<'_>) {
        if !holds {
            self.violations.lock().insert(what.to_string());
        }
    }

    fn check(&self) {
        let mut serving: Vec<_> =
            self.open.lock().values().filter(|open| open.may_serve()).map(|open| *open.key()).collect();
        serving.sort();
        self.require(serving.is_sorted_by(|left, right| left.1 <= right.0), format_args!("overlap in {serving:?}"));
    }

    /// The step of a split. Admission wipes the announcement, which fences a splitter that lost its lock.
    async fn swap(self: Arc<Self>, parent: Generation<Bundle>) {
        let bundle @ Bundle(start, end) = *parent.key();
        let mark = Some(parent.token());
        self.dawdle().await;
        self.map.lock().entry(bundle).and_modify(|announced| *announced = mark);
        self.dawdle().await;
        let had_lock = parent.has_lock();
        self.dawdle().await;
        let mut map = self.map.lock();
        if had_lock && map.get(&bundle) == Some(&mark) && end - start > 1 {
            map.remove(&bundle);
            map.extend([(Bundle(start, start.midpoint(end)), None), (Bundle(start.midpoint(end), end), None)]);
        }
    }
}

struct Broker(Arc<World>, usize);

#[async_trait]
impl Listener<Bundle> for Broker {
    async fn admit(&self, bundle: &Bundle) -> Result<(), BoxError> {
        self.0.dawdle().await;
        *self.0.map.lock().get_mut(bundle).ok_or("split")? = None;
        self.0.dawdle().await;
        Ok(())
    }

    fn owned(&self, generation: &Generation<Bundle>) {
        let earlier = self.0.open.lock().insert((self.1, *generation.key()), generation.clone());
        self.0.require(earlier.is_none(), format_args!("{generation:?} owned before {earlier:?} was unloaded"));
        self.0.check();
    }

    async fn unload(&self, generation: &Generation<Bundle>, _: Reason) -> Result<(), BoxError> {
        self.0.require(!generation.is_active(), format_args!("{generation:?} unloads while active"));
        self.0.dawdle().await;
        if self.0.below(10) == 0 { Err("failed".into()) } else { Ok(()) }
    }

    fn unloaded(&self, generation: &Generation<Bundle>, _: Reason) {
        let in_order = self.0.open.lock().remove(&(self.1, *generation.key())).as_ref() == Some(generation);
        self.0.require(in_order && !generation.may_serve(), format_args!("{generation:?} unloaded out of order"));
    }
}

#[async_trait]
impl LockStore for Broker {
    async fn acquire(&self, key: &str, value: &[u8]) -> Result<Arc<dyn Lock>, Error> {
        self.0.dawdle().await;
        let outcome = self.0.store.acquire(key, value).await;
        self.0.dawdle().await;
        Ok(Arc::new(SlowLock(self.0.clone(), outcome?)))
    }

    async fn holder(&self, key: &str) -> Result<Option<Holder>, Error> {
        self.0.store.holder(key).await
    }

    async fn list(&self, folder: &str) -> Result<Vec<(String, Holder)>, Error> {
        self.0.store.list(folder).await
    }

    async fn watch(&self, folder: &str) -> Result<tokio::sync::watch::Receiver<()>, Error> {
        self.0.store.watch(folder).await
    }
}

#[derive(Debug)]
struct SlowLock(Arc<World>, Arc<dyn Lock>);

#[async_trait]
impl Lock for SlowLock {
    fn token(&self) -> Token {
        self.1.token()
    }

    fn is_held(&self) -> bool {
        self.1.is_held()
    }

    async fn expired(&self) {
        self.1.expired().await;
        self.0.dawdle().await;
    }

    async fn release(&self) -> Result<(), Error> {
        self.0.dawdle().await;
        self.1.release().await
    }
}

fn call<T>(operation: impl Future<Output = T> + Send + 'static) -> BoxFuture<'static, ()> {
    Box::pin(async { drop(operation.await) })
}

/// Gives the number of splits.
async fn explore(seed: u64) -> usize {
    let world = Arc::new(World {
        store: InProcess::new(0),
        rng: Mutex::new(StdRng::seed_from_u64(seed)),
        map: Mutex::new([(Bundle(0, 8), None)].into()),
        open: Mutex::default(),
        violations: Mutex::default(),
    });
    let caches = [0, 1, 2].map(|index| {
        let broker = Arc::new(Broker(world.clone(), index));
        let mut options = Options::new("owners", index.to_string());
        options.unload_timeout = TIMEOUT;
        options.release_timeout = TIMEOUT;
        OwnershipCache::new(broker.clone(), broker, options)
    });
    // Both lists keep what is stale, as a slow caller would.
    let mut bundles = BTreeSet::new();
    let mut generations = BTreeMap::new();
    let mut callers = Vec::new();
    for _ in 0..STEPS {
        bundles.extend(world.map.lock().keys().copied());
        generations.extend(world.open.lock().iter().map(|(&(index, _), open)| (open.token(), (index, open.clone()))));
        let cache = world.pick(&caches).unwrap();
        let bundle = world.pick(&bundles).unwrap();
        let operation = match (world.below(12), world.pick(generations.values().rev().take(3))) {
            (0, _) => call(cache.release(bundle)),
            (1, Some((index, generation))) => call(caches[*index].unload(generation)),
            (2, Some((index, parent))) => call(caches[*index].unload_then(parent, world.clone().swap(parent.clone()))),
            (3 | 4, _) => call(std::future::ready(world.store.revoke(&format!("owners/{bundle}")))),
            _ => call(cache.acquire(bundle)),
        };
        callers.push(tokio::spawn(operation));
        if world.below(4) == 0 {
            world.pick(callers.iter().rev().take(4)).unwrap().abort();
        }
        world.dawdle().await;
        world.check();
    }

    sleep(Duration::from_secs(600)).await;
    assert!(callers.iter().all(|caller| caller.is_finished()), "seed {seed}: a caller is stuck");
    let locks = async || world.store.list("owners").await.unwrap().into_iter().map(|(_, holder)| holder.token);
    let owned: BTreeSet<_> =
        caches.iter().flat_map(OwnershipCache::owned).map(|generation| generation.token()).collect();
    assert_eq!(locks().await.collect::<BTreeSet<_>>(), owned, "seed {seed}: a zombie");
    for cache in &caches {
        assert_eq!(cache.busy_keys(), 0, "seed {seed}");
        assert!(matches!(cache.close().await, Ok(()) | Err(ownership_cache::Error::Releasing)));
    }
    sleep(Duration::from_secs(1)).await;
    assert_eq!((locks().await.count(), world.open.lock().len()), (0, 0), "seed {seed}");
    assert_eq!(*world.violations.lock(), BTreeSet::new(), "seed {seed}");
    world.map.lock().len() - 1
}

#[test]
fn no_hash_ever_has_two_owners() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let splits: usize = (0..SEEDS).map(|seed| runtime().block_on(explore(seed))).sum();
    assert!(splits as u64 > SEEDS, "only {splits} splits were explored");
}
