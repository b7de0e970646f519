//! Acquires, and the order of operations.

use futures::future::join_all;
use lock_store::LockStore;
use ownership_cache::Error;

use crate::rig::*;

/// Upstream: `testTryAcquiringOwnershipWaitsForInFlightOwnedBundleRelease`.
#[tokio::test(start_paused = true)]
async fn an_acquire_waits_for_a_release_in_flight() {
    let (world, cache) = rig();
    let old = cache.acquire(KEY).await.unwrap();
    world.release.shut();
    let unload = cache.unload(&old);
    let acquire = tokio::spawn(cache.acquire(KEY));
    settle().await;
    assert_eq!((world.release.arrivals(), world.acquired.arrivals(), acquire.is_finished()), (1, 1, false));

    world.release.open();
    unload.await.unwrap();
    let new = acquire.await.unwrap().unwrap();
    assert_ne!(new, old);
    assert_owns(&world, &cache, &new).await;
}

/// Upstream: `testRemoveOwnershipWithAcquisitionInFlight`.
#[tokio::test(start_paused = true)]
async fn a_release_waits_for_an_acquire_in_flight_and_leaves_no_zombie() {
    let (world, cache) = rig();
    world.acquired.shut();
    let acquire = cache.acquire(KEY);
    settle().await;
    let release = tokio::spawn(cache.release(KEY));
    settle().await;
    assert!(!release.is_finished());

    world.acquired.open();
    release.await.unwrap().unwrap();
    assert!(!acquire.await.unwrap().may_serve());
    assert_no_trace(&world, &cache).await;
}

/// Upstream: `testExpiryBeforePublicationDoesNotLeaveActiveZombieOwnership`.
#[tokio::test(start_paused = true)]
async fn a_lock_that_expires_before_publication_fails_the_acquire() {
    for in_admission in [false, true] {
        let (world, cache) = rig();
        let gate = if in_admission { &world.admit } else { &world.acquired };
        gate.shut();
        let acquire = cache.acquire(KEY);
        settle().await;
        assert!(world.store.revoke(LOCK));
        gate.open();
        assert!(matches!(acquire.await, Err(Error::Ended)));
        assert_no_trace(&world, &cache).await;
        assert_eq!(world.events(), "");
    }
}

/// Upstream: `testSerializedOperationsDrainDeepBacklogWithoutWedgingBundle`. Acquires alone would be merged into one.
#[tokio::test(start_paused = true)]
async fn a_queue_of_5000_operations_drains_in_order() {
    let (world, cache) = rig();
    world.acquired.shut();
    let queued: Vec<_> = (0..2500).map(|_| (cache.acquire(KEY), cache.release(KEY))).collect();
    settle().await;
    world.acquired.open();
    for (token, (acquire, release)) in (1..).zip(queued) {
        assert_eq!(acquire.await.unwrap().token().0, token);
        release.await.unwrap();
    }
    assert_no_trace(&world, &cache).await;
}

/// Upstream: `testSerializedOperationsStillDrainWhenExecutorRejectsTasks`.
#[test]
fn operations_drain_after_their_runtime_has_shut_down() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let dying = runtime();
    let world = World::new();
    world.acquired.shut();
    let cache = dying.block_on(async { world.cache() });
    let acquire = cache.acquire(KEY);
    let release = cache.release(KEY);
    dying.block_on(settle());
    assert_eq!(world.acquired.arrivals(), 1);
    drop(dying);

    world.acquired.open();
    runtime().block_on(async {
        release.await.unwrap();
        acquire.await.unwrap();
        cache.acquire(KEY).await.unwrap();
        cache.close().await.unwrap();
        assert_no_trace(&world, &cache).await;
    });
    assert_eq!(world.events(), "owned 1, unloaded 1 Requested, owned 2, unloaded 2 Requested");
}

/// Left open upstream.
#[tokio::test(start_paused = true)]
async fn concurrent_acquires_that_fail_share_one_write() {
    let (world, cache) = rig();
    let rival = world.store.acquire(LOCK, b"rival").await.unwrap();
    world.acquired.shut();
    let first = cache.acquire(KEY);
    settle().await;
    let all: Vec<_> = (1..5000).map(|_| cache.acquire(KEY)).chain([first]).collect();
    world.acquired.open();
    for outcome in join_all(all).await {
        assert!(matches!(outcome, Err(Error::Held(holder)) if holder.value == b"rival"));
    }
    assert_eq!(world.acquired.arrivals(), 1);
    assert_eq!(cache.owner(KEY).await.unwrap().unwrap().token, rival.token());

    rival.release().await.unwrap();
    cache.acquire(KEY).await.expect("a failure is not remembered");
}

/// Left open upstream.
#[tokio::test(start_paused = true)]
async fn an_expiry_during_publication_is_heard_after_owned_and_fails_the_acquire() {
    let (world, cache) = rig();
    *world.fault.lock() = Some(Fault::ExpireInOwned);
    assert!(matches!(cache.acquire(KEY).await, Err(Error::Ended)));
    assert_no_trace(&world, &cache).await;
    assert_eq!(world.events(), "owned 1, unloaded 1 Expired");
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_caller_interrupts_nothing() {
    let (world, cache) = rig();
    world.acquired.shut();
    let caller = tokio::spawn(cache.acquire(KEY));
    settle().await;
    caller.abort();
    world.acquired.open();
    settle().await;
    let generation = cache.get(KEY).await.unwrap();
    assert_eq!(cache.acquire(KEY).await.unwrap(), generation);

    drop(cache.unload(&generation));
    assert!(!generation.is_active());
    assert_no_trace(&world, &cache).await;
}

#[tokio::test(start_paused = true)]
async fn a_refused_admission_releases_the_lock_unseen() {
    let (world, cache) = rig();
    *world.fault.lock() = Some(Fault::RefuseAdmission);
    assert_eq!(cache.acquire(KEY).await.unwrap_err().to_string(), "no longer in the map");
    assert_no_trace(&world, &cache).await;
    assert_eq!(world.events(), "");
}

#[tokio::test(start_paused = true)]
async fn closing_releases_what_is_owned_or_on_its_way() {
    let (world, cache) = rig();
    cache.acquire(&"other").await.unwrap();
    world.admit.shut();
    drop(cache.acquire(KEY));
    settle().await;
    let (closed, ()) = tokio::join!(cache.close(), async { world.admit.open() });
    closed.unwrap();
    assert_eq!(world.store.list("owners").await.unwrap(), []);
    assert!(matches!(cache.acquire(KEY).await, Err(Error::Closed)));
}
