//! Loads and unloads held still by gates. Time is paused, so a sleep ends only once nothing else can move.

use std::future::ready;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use topic_cache::Error;

type Cache = topic_cache::TopicCache<&'static str, u32, &'static str>;
type Scope = topic_cache::Scope<&'static str, u32, &'static str>;
type Loading = JoinHandle<Result<u32, Error<&'static str>>>;

async fn settle() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

async fn load(scope: &Scope, key: &'static str, topic: u32) -> Result<u32, Error<&'static str>> {
    scope.load(&key, |_| ready(Ok(topic))).await
}

/// Starts a load whose loader, if it runs, gives what is sent.
async fn gated(scope: &Scope, key: &'static str) -> (oneshot::Sender<Result<u32, &'static str>>, Loading) {
    let scope = scope.clone();
    let (gate, result) = oneshot::channel();
    let loading = tokio::spawn(async move { scope.load(&key, |_| result.map(Result::unwrap)).await });
    settle().await;
    (gate, loading)
}

/// Upstream: `testCleanUnloadedTopicFromCacheRemovesMatchingSnapshot`.
#[tokio::test(start_paused = true)]
async fn a_snapshot_closes_and_removes_exactly_its_topics() {
    let cache = Cache::new();
    let scope = cache.scope();
    let neighbour = cache.scope();
    load(&scope, "loaded", 1).await.unwrap();
    load(&neighbour, "elsewhere", 9).await.unwrap();
    let (slow, slow_caller) = gated(&scope, "slow").await;
    let (failing, _) = gated(&scope, "failing").await;

    let snapshot = scope.close();
    assert_eq!((snapshot.topics().len(), cache.get("loaded")), (3, None));
    assert_eq!(load(&scope, "late", 4).await, Err(Error::Closed));
    let unload = tokio::spawn(snapshot.unload(ready));
    settle().await;
    assert!(!unload.is_finished());
    slow.send(Ok(2)).unwrap();
    failing.send(Err("no")).unwrap();

    let mut closed = unload.await.unwrap();
    closed.sort();
    assert_eq!((closed, slow_caller.await.unwrap()), (vec![1, 2], Err(Error::Closed)));
    assert_eq!((cache.loaded(), cache.len()), (vec![("elsewhere", 9)], 1));
}

/// Upstream: `testCleanUnloadedTopicFromCacheIsGenerationSafe`.
#[tokio::test(start_paused = true)]
async fn a_stale_snapshot_spares_a_reloaded_topic() {
    let cache = Cache::new();
    let old = cache.scope();
    load(&old, "t", 1).await.unwrap();
    let snapshot = old.close();
    let stale = cache.identity(&"t").unwrap();
    assert_eq!(load(&cache.scope(), "t", 2).await, Ok(2));
    assert_eq!(snapshot.unload(ready).await, [1]);
    assert!(!cache.remove(&stale));
    assert_eq!(cache.get("t"), Some(2));
}

/// Upstream: `testCleanUnloadedTopicFromCacheIsGenerationSafeForBookkeeping`.
#[tokio::test(start_paused = true)]
async fn a_stale_removal_spares_the_bookkeeping_of_a_reloaded_topic() {
    let cache = Cache::new();
    let scope = cache.scope();
    load(&scope, "t", 1).await.unwrap();
    let stale = cache.identity(&"t").unwrap();
    assert!(cache.remove(&stale));
    load(&scope, "t", 2).await.unwrap();

    assert!(!cache.remove(&stale));
    assert_eq!(cache.unload(&stale, ready).await, None);
    assert_eq!((scope.loaded(), cache.len()), (vec![("t", 2)], 1));
    assert_eq!(scope.close().unload(ready).await, [2]);
    assert!(cache.is_empty());
}

#[tokio::test(start_paused = true)]
async fn concurrent_loads_share_one_even_if_its_caller_is_cancelled() {
    for result in [Ok(1), Err("no")] {
        let cache = Cache::new();
        let scope = cache.scope();
        let (gate, first) = gated(&scope, "t").await;
        let (_unused, second) = gated(&scope, "t").await;
        first.abort();
        settle().await;
        gate.send(result).unwrap();
        assert_eq!(second.await.unwrap(), result.map_err(Error::Load));
        assert_eq!(cache.is_empty(), result.is_err());
        assert_eq!(load(&scope, "t", 2).await, Ok(result.unwrap_or(2)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_load_waits_for_the_topic_to_close_and_it_closes_once() {
    let cache = Cache::new();
    let scope = cache.scope();
    load(&scope, "t", 1).await.unwrap();
    let identity = cache.identity(&"t").unwrap();
    let (gate, closed) = oneshot::channel::<()>();
    drop(cache.unload(&identity, |_| closed));
    settle().await;
    let again = tokio::spawn(cache.unload(&identity, ready));
    let (loader, reload) = gated(&scope, "t").await;
    loader.send(Ok(2)).unwrap();
    assert!(!cache.remove(&identity));
    settle().await;
    assert!(!again.is_finished() && !reload.is_finished() && cache.get("t").is_none());

    gate.send(()).unwrap();
    assert_eq!((again.await.unwrap(), reload.await.unwrap()), (None, Ok(2)));
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_load_or_a_close_leaves_nothing_behind() {
    let cache = Cache::new();
    let scope = cache.scope();
    let (gate, loading) = gated(&scope, "t").await;
    drop(gate);
    assert_eq!(loading.await.unwrap(), Err(Error::Interrupted));
    load(&scope, "t", 1).await.unwrap();
    assert_eq!(scope.close().unload(|topic| async move { assert_eq!(topic, 0) }).await, []);
    assert!(cache.is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_earlier_scope_cannot_take_a_topic_back() {
    let cache = Cache::new();
    let parent = cache.scope();
    let child = cache.scope();
    load(&parent, "t", 1).await.unwrap();
    load(&child, "t", 2).await.unwrap();
    assert_eq!((load(&parent, "t", 3).await, cache.get("t")), (Err(Error::Closed), Some(2)));
}
