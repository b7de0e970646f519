//! A fixed share of the memory budget, which requests lease by the byte.
//!
//! A lease is charged to the budget, so that caches and producers make room for it. It waits only for its own pool and never
//! for the budget, because the admin API must still answer when traffic has spent the budget.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use budget::{Budget, Reservation};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, sleep_until, timeout};

use crate::refusal::{Refusal, Result};

/// A lease of up to this size never waits. The limit on connections bounds how many there are.
pub(crate) const TINY_BYTES_MAX: usize = 8 * 1024;

/// Leases of up to this size have a queue of their own, so that they never wait behind large ones.
pub(crate) const SMALL_BYTES_MAX: usize = 128 * 1024;

/// The small leases of one pool may hold the budget divided by this.
const SMALL_DIVISOR: usize = 64;

const WAIT_TIMEOUT: Duration = Duration::from_secs(20);

/// A request that has waited this long for room has slow clients cut off.
const SHORT_WAIT: Duration = Duration::from_secs(1);

/// For how long in all a client may be waited for, to send a body or to read a reply, if others need its memory.
pub(crate) const CLIENT_TIME_MAX: Duration = Duration::from_secs(5);

/// A semaphore counts in `u32`, so each permit stands for this many bytes.
const PERMIT_BYTES: usize = 1024;

#[derive(Clone)]
pub(crate) struct Pool {
    budget: Budget,
    small: Queue,
    large: Queue,
    /// How many requests have waited for longer than [`SHORT_WAIT`].
    waiting: watch::Sender<usize>,
}

/// Counts as one of a pool's waiting requests until it is dropped.
struct Waiting<'a>(&'a watch::Sender<usize>);

impl<'a> Waiting<'a> {
    fn new(count: &'a watch::Sender<usize>) -> Self {
        count.send_modify(|count| *count += 1);
        Self(count)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

#[derive(Clone)]
struct Queue {
    semaphore: Arc<Semaphore>,
    bytes: usize,
}

/// Bytes that are held from a pool until this is dropped.
pub(crate) struct Lease {
    pool: Pool,
    permit: Option<OwnedSemaphorePermit>,
    charge: Reservation,
}

impl Queue {
    fn new(bytes: usize) -> Self {
        let bytes = bytes.clamp(SMALL_BYTES_MAX, (u32::MAX as usize).saturating_mul(PERMIT_BYTES / 2));
        Self { semaphore: Arc::new(Semaphore::new(bytes.div_ceil(PERMIT_BYTES))), bytes }
    }

    /// A lease that is larger than the whole queue takes all of it, and so runs alone.
    fn permits_for(&self, bytes: usize) -> u32 {
        bytes.min(self.bytes).div_ceil(PERMIT_BYTES) as u32
    }
}

impl Pool {
    /// A pool whose large leases may hold the budget divided by `divisor`.
    pub(crate) fn new(budget: &Budget, divisor: usize) -> Self {
        let small = Queue::new(budget.limit() / SMALL_DIVISOR);
        let large = Queue::new(budget.limit() / divisor);
        Self { budget: budget.clone(), small, large, waiting: watch::Sender::new(0) }
    }

    /// How many bytes its large leases may hold together.
    pub(crate) fn capacity(&self) -> usize {
        self.large.bytes
    }

    pub(crate) fn empty_lease(&self) -> Lease {
        Lease { pool: self.clone(), permit: None, charge: self.budget.charge(0) }
    }

    /// Waits for room, in order of arrival. The caller must hold no lease from the same queue, or two callers could deadlock.
    pub(crate) async fn lease(&self, bytes: usize) -> Result<Lease> {
        let mut permit = None;
        if let Some(queue) = self.queue_for(bytes) {
            let mut acquire = pin!(queue.semaphore.clone().acquire_many_owned(queue.permits_for(bytes)));
            let mut outcome = timeout(SHORT_WAIT, &mut acquire).await;
            if outcome.is_err() {
                let _waiting = Waiting::new(&self.waiting);
                outcome = timeout(WAIT_TIMEOUT - SHORT_WAIT, acquire).await;
            }
            permit = outcome.map_err(|_| exhausted())?.ok();
        }
        Ok(Lease { pool: self.clone(), permit, charge: self.budget.charge(bytes) })
    }

    /// Returns once `deadline` has passed and a request is waiting for room.
    pub(crate) async fn needed_after(&self, deadline: Instant) {
        sleep_until(deadline).await;
        // This cannot fail, since the pool holds the sender.
        let _ = self.waiting.subscribe().wait_for(|&count| count > 0).await;
    }

    fn queue_for(&self, bytes: usize) -> Option<&Queue> {
        (bytes > TINY_BYTES_MAX).then_some(if bytes > SMALL_BYTES_MAX { &self.large } else { &self.small })
    }
}

/// The refusal for a request that other requests have left no room for.
pub(crate) fn exhausted() -> Refusal {
    Refusal::unavailable("Other calls hold the admin API's share of memoryBudgetMB; try again")
}

impl Lease {
    pub(crate) fn pool(&self) -> &Pool {
        &self.pool
    }

    pub(crate) fn bytes(&self) -> usize {
        self.charge.bytes()
    }

    /// Grows to at least `bytes` if there is room now, and says whether there was.
    pub(crate) fn try_grow(&mut self, bytes: usize) -> bool {
        if bytes <= self.bytes() {
            return true;
        }
        if let Some(queue) = self.pool.queue_for(bytes) {
            let held = self.permit.as_mut().filter(|permit| Arc::ptr_eq(permit.semaphore(), &queue.semaphore));
            let missing = queue.permits_for(bytes) - held.as_ref().map_or(0, |permit| permit.num_permits() as u32);
            let Ok(more) = queue.semaphore.clone().try_acquire_many_owned(missing) else { return false };
            match held {
                Some(held) => held.merge(more),
                None => self.permit = Some(more),
            }
        }
        self.charge.resize(bytes);
        true
    }

    /// Gives back whatever is above `bytes`.
    pub(crate) fn shrink(&mut self, bytes: usize) {
        self.charge.resize(bytes.min(self.bytes()));
        let kept = self.bytes().div_ceil(PERMIT_BYTES);
        if let Some(permit) = &mut self.permit {
            drop(permit.split(permit.num_permits().saturating_sub(kept)));
        }
    }
}

#[cfg(test)]
mod tests {
    use axum::http::StatusCode;

    use super::*;

    const MIB: usize = 1 << 20;

    #[tokio::test(start_paused = true)]
    async fn a_large_lease_waits_for_its_share_and_smaller_ones_pass_it() {
        let budget = Budget::new(32 * MIB);
        let pool = Pool::new(&budget, 8);
        let mut first = pool.lease(3 * MIB).await.unwrap();
        let (second, small) = tokio::join!(pool.lease(2 * MIB), pool.lease(SMALL_BYTES_MAX));
        assert_eq!(second.err().unwrap().status, StatusCode::SERVICE_UNAVAILABLE);
        assert_eq!(budget.used(), 3 * MIB + SMALL_BYTES_MAX);
        first.shrink(2 * MIB);
        drop((pool.lease(2 * MIB).await.unwrap(), first, small.unwrap()));
        assert_eq!(budget.used(), 0);
    }

    #[tokio::test]
    async fn a_lease_outgrows_the_share_only_when_it_is_alone() {
        let pool = Pool::new(&Budget::new(32 * MIB), 8);
        let other = pool.lease(MIB).await.unwrap();
        let mut lease = pool.empty_lease();
        assert!([100, 100_000, MIB, 3 * MIB].into_iter().all(|bytes| lease.try_grow(bytes)));
        assert!(!lease.try_grow(3 * MIB + 1));
        drop(other);
        assert!(lease.try_grow(9 * MIB));
        assert!(!pool.empty_lease().try_grow(MIB));
    }
}
