//! How many compactions run at once, and how much memory each may use.

use std::time::Duration;

use budget::{Budget, Reservation};
use tokio::sync::{Semaphore, SemaphorePermit};

/// Small jobs have places of their own, so that they never wait for a large one.
static SMALL_JOBS: Semaphore = Semaphore::const_new(4);
static LARGE_JOBS: Semaphore = Semaphore::const_new(2);
/// Only one job at a time works on an entry that needs more than its allowance.
static LARGE_ENTRIES: Semaphore = Semaphore::const_new(1);

/// Whoever waits for the budget holds up all who come later, publishers included. So a job waits only this long, and
/// then overdraws. The limits above bound how far.
const BUDGET_WAIT_MAX: Duration = Duration::from_millis(50);

/// A job's place, and the memory that it has reserved.
pub(crate) struct Allowance {
    /// What the largest of the job's sorters may hold.
    pub(crate) sort_bytes: usize,
    /// How many stored bytes are read at a time, unless one entry is larger.
    pub(crate) page_bytes: usize,
    /// What decompressing and thinning one slice may take.
    pub(crate) work_bytes: usize,
    budget: Budget,
    page_excess: Reservation,
    _memory: Reservation,
    _place: SemaphorePermit<'static>,
}

impl Allowance {
    /// Waits for a place for a job that reads `source_bytes`, and whose writer holds at most `writer_bytes`.
    pub(crate) async fn acquire(budget: &Budget, source_bytes: u64, writer_bytes: usize) -> Self {
        let small_bytes = (budget.limit() / 128).clamp(64 << 10, 4 << 20);
        let is_small = source_bytes <= small_bytes as u64;
        let place = take(if is_small { &SMALL_JOBS } else { &LARGE_JOBS }).await;
        let sort_bytes = if is_small { small_bytes / 4 } else { (budget.limit() / 32).clamp(256 << 10, 32 << 20) };
        let page_bytes = (small_bytes / if is_small { 4 } else { 2 }).min(1 << 20);
        let writer_bytes = if is_small { small_bytes } else { writer_bytes };
        let work_bytes = 4 * page_bytes;
        // A page is held as payloads and as records. Two sorters are full at once, and the one for chunks is smaller.
        let bytes = 2 * page_bytes + work_bytes + writer_bytes + 2 * sort_bytes + sort_bytes / 4;
        Self {
            sort_bytes,
            page_bytes,
            work_bytes,
            budget: budget.clone(),
            page_excess: budget.charge(0),
            _memory: reserve(budget, bytes).await,
            _place: place,
        }
    }

    /// Makes room for the page that is about to be read, in place of the one before.
    pub(crate) async fn cover_page(&mut self, bytes: usize) {
        self.page_excess.resize(0);
        if bytes > self.page_bytes {
            self.page_excess = reserve(&self.budget, bytes - self.page_bytes).await;
        }
    }

    /// Makes room for the work on a slice, until the result is dropped.
    pub(crate) async fn cover(&self, work_bytes: usize) -> Option<(Reservation, SemaphorePermit<'static>)> {
        let excess = work_bytes.checked_sub(self.work_bytes).filter(|&excess| excess > 0)?;
        let place = take(&LARGE_ENTRIES).await;
        Some((reserve(&self.budget, excess).await, place))
    }
}

async fn take(places: &'static Semaphore) -> SemaphorePermit<'static> {
    places.acquire().await.expect("the semaphore is never closed")
}

async fn reserve(budget: &Budget, bytes: usize) -> Reservation {
    let reserved = tokio::time::timeout(BUDGET_WAIT_MAX, budget.reserve(bytes.min(budget.limit() / 4))).await;
    let mut reservation = reserved.unwrap_or_else(|_| budget.charge(0));
    reservation.resize(bytes);
    reservation
}
