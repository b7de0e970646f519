//! Selecting, and accounting for a delivery, allocate nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use permits::{Cost, Permits};
use selector::Selector;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged, and the counter itself never allocates.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_delivery_allocates_nothing() {
    for priorities in [1, 4] {
        let mut selector = Selector::new();
        let mut permits = Permits::new();
        let at_first = ALLOCATIONS.get();
        for id in 0..200 {
            assert!(selector.insert(id, id % priorities) && permits.join(id));
            permits.grant(&id, 3);
        }
        let before = ALLOCATIONS.get();
        let mut deliveries = 0;
        assert!(before > at_first, "joining does allocate, so the counter is dead");
        while let Some(&id) = selector.select(|id| permits.has_credit(id)) {
            let spent = permits.debit(&id, Cost::ONE) == Some(0);
            selector.set_parked(&id, spent && id % 3 == 0);
            deliveries += 1;
        }
        assert_eq!((deliveries, ALLOCATIONS.get() - before), (600, 0));
    }
}
