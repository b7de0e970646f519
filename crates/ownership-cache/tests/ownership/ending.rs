//! Unloads, expiries and splits.

use std::sync::Arc;
use std::time::Duration;

use ownership_cache::Error;
use tokio::time::Instant;

use crate::rig::*;

/// Upstream: `testStaleUnloadDoesNotReleaseReacquiredOwnership`. Only an unload past its timeout can be overtaken.
#[tokio::test(start_paused = true)]
async fn a_stale_unload_spares_the_next_generation() {
    let (world, cache) = rig();
    let old = cache.acquire(KEY).await.unwrap();
    world.unload.shut();
    world.store.revoke(LOCK);
    let new = cache.acquire(KEY).await.unwrap();

    world.unload.open();
    cache.unload(&old).await.unwrap();
    assert!(matches!(cache.unload_then(&old, async { panic!("a stale split ran") }).await, Err(Error::Ended)));
    assert_owns(&world, &cache, &new).await;
    assert_eq!((world.events().as_str(), world.unload.arrivals()), ("owned 1, unloaded 1 Expired, owned 2", 1));
}

/// Upstream: `testExpiredLockIsRemovedFromLocallyAcquiredLocks`.
#[tokio::test(start_paused = true)]
async fn an_expired_lock_is_forgotten_with_one_event() {
    let (world, cache) = rig();
    let references = Arc::strong_count(&world);
    cache.acquire(KEY).await.unwrap();
    world.store.revoke(LOCK);
    assert_eq!((cache.get(KEY).await, cache.owned()), (None, vec![]));
    assert_no_trace(&world, &cache).await;
    assert_eq!(world.events(), "owned 1, unloaded 1 Expired");
    // Each lock refers to the world. moka frees removed values only after some later writes.
    for _ in 0..1000 {
        cache.acquire(KEY).await.unwrap();
        world.store.revoke(LOCK);
        settle().await;
    }
    assert!(Arc::strong_count(&world) < references + 500, "{}", Arc::strong_count(&world));
}

/// Upstream: `testDelayedExpiryListenerOfOldGenerationLeavesReacquiredOwnershipUntouched`.
#[tokio::test(start_paused = true)]
async fn a_late_expiry_spares_the_next_generation() {
    let (world, cache) = rig();
    cache.acquire(KEY).await.unwrap();
    world.expiry.shut();
    world.store.revoke(LOCK);
    let new = cache.acquire(KEY).await.unwrap();
    settle().await;
    assert_eq!(world.expiry.arrivals(), 1);

    world.expiry.open();
    assert_owns(&world, &cache, &new).await;
    assert_eq!(world.events(), "owned 1, unloaded 1 Expired, owned 2");
}

/// Upstream: `testUnloadRequestStillReleasesOwnershipWhenTopicUnloadThrowsSynchronously`.
#[tokio::test(start_paused = true)]
async fn an_unload_that_fails_or_panics_still_releases() {
    for fault in [Fault::FailUnload, Fault::PanicInUnload] {
        let (world, cache) = rig();
        *world.fault.lock() = Some(fault);
        cache.unload(&cache.acquire(KEY).await.unwrap()).await.unwrap();
        assert_no_trace(&world, &cache).await;
        assert_eq!(world.events(), "owned 1, unloaded 1 Requested");
    }
}

/// Upstream: `testRemoveOwnershipOfDetachedOwnedBundleDoesNotReleaseCurrentOwnership`.
#[tokio::test(start_paused = true)]
async fn a_generation_of_another_cache_releases_nothing() {
    let (world, cache) = rig();
    let (other_world, other) = rig();
    let ours = cache.acquire(KEY).await.unwrap();
    let foreign = other.acquire(KEY).await.unwrap();
    assert_eq!(ours.token(), foreign.token());
    cache.unload(&foreign).await.unwrap();
    assert_owns(&world, &cache, &ours).await;
    assert_owns(&other_world, &other, &foreign).await;
}

/// Upstream: `testSplitCompletesWhenReleasingTheOldBundleStalls`.
#[tokio::test(start_paused = true)]
async fn a_split_completes_when_the_release_stalls() {
    let (world, cache) = rig();
    let parent = cache.acquire(KEY).await.unwrap();
    world.release.shut();
    let start = Instant::now();
    assert_eq!(cache.unload_then(&parent, async { "swapped" }).await.unwrap(), "swapped");
    assert_eq!(start.elapsed().as_secs(), 30);
    assert!(parent.has_lock() && !parent.may_serve());

    world.release.open();
    assert_no_trace(&world, &cache).await;
}

#[tokio::test(start_paused = true)]
async fn a_split_swaps_between_the_unload_and_the_release() {
    let (world, cache) = rig();
    let parent = cache.acquire(KEY).await.unwrap();
    world.unload.shut();
    let noted = world.clone();
    let seen = parent.clone();
    let split =
        cache.unload_then(&parent, async move { noted.note(format!("{} {}", seen.may_serve(), seen.has_lock())) });
    settle().await;
    assert!(parent.may_serve() && !parent.is_active());
    world.unload.open();
    split.await.unwrap();
    assert_eq!(world.events(), "owned 1, unloaded 1 Requested, false true");
}

#[tokio::test(start_paused = true)]
async fn a_split_that_lost_its_lock_swaps_nothing() {
    let (world, cache) = rig();
    world.unload.shut();
    let split = cache.unload_then(&cache.acquire(KEY).await.unwrap(), async {});
    settle().await;
    world.store.revoke(LOCK);
    world.unload.open();
    assert!(matches!(split.await, Err(Error::Ended)));
}

#[tokio::test(start_paused = true)]
async fn stalls_hold_a_caller_no_longer_than_the_timeouts() {
    let (world, cache) = rig();
    let generation = cache.acquire(KEY).await.unwrap();
    world.unload.shut();
    world.release.shut();
    let outcome = tokio::time::timeout(Duration::from_secs(61), cache.unload(&generation)).await;
    assert!(matches!(outcome, Ok(Err(Error::Releasing))) && !generation.may_serve());
}
