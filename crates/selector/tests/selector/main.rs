//! The selector against a plain model, and the work that it must not do.

mod exhaustive;
mod membership;
mod model;

use std::cell::Cell;
use std::cmp::Ordering;

use selector::Selector;

thread_local! {
    static PRIORITY_READS: Cell<usize> = const { Cell::new(0) };
}

/// A priority that counts each look at it. A selector can learn nothing of one but by comparing it.
#[derive(Clone, Copy, Debug)]
struct Counted(i32);

impl Ord for Counted {
    fn cmp(&self, other: &Self) -> Ordering {
        PRIORITY_READS.set(PRIORITY_READS.get() + 1);
        self.0.cmp(&other.0)
    }
}

impl PartialOrd for Counted {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Counted {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Counted {}

/// The choice, and everybody who was asked, in order. Fails if a priority was read.
fn select(selector: &mut Selector<usize, Counted>, available: impl Fn(usize) -> bool) -> (Option<usize>, Vec<usize>) {
    let reads = PRIORITY_READS.get();
    let mut asked = Vec::new();
    let chosen = selector.select(|&id| {
        asked.push(id);
        available(id)
    });
    assert_eq!(PRIORITY_READS.get(), reads, "a selection read a priority");
    (chosen.copied(), asked)
}

/// Ids are positions in `priorities`.
fn selector_of(priorities: impl IntoIterator<Item = i32>) -> Selector<usize, Counted> {
    let mut selector = Selector::new();
    for (id, priority) in priorities.into_iter().enumerate() {
        assert!(selector.insert(id, Counted(priority)));
    }
    selector
}

#[test]
fn fifty_consumers_take_turns_run_dry_and_recover() {
    for priority in [0, 3] {
        let mut selector = selector_of([priority; 50]);
        let mut permits = [3; 50];
        for turn in (0..50).cycle().take(150) {
            assert_eq!(select(&mut selector, |id| permits[id] > 0), (Some(turn), vec![turn]));
            permits[turn] -= 1;
        }
        for _ in 0..2 {
            assert_eq!(select(&mut selector, |id| permits[id] > 0), (None, (0..50).collect()));
        }
        assert_eq!(select(&mut selector, |id| id == 17), (Some(17), (0..=17).collect()));
        for turn in (18..50).chain(0..18) {
            assert_eq!(select(&mut selector, |_| true), (Some(turn), vec![turn]));
        }
    }
}

#[test]
fn wrapping_around_asks_nobody_twice() {
    let mut selector = selector_of([0, 0, 1, 1, 1]);
    select(&mut selector, |id| id == 3);
    assert_eq!(select(&mut selector, |id| id == 2), (Some(2), vec![0, 1, 4, 2]));
}

#[test]
fn serving_a_better_priority_does_not_cost_a_worse_one_its_turn() {
    let mut selector = selector_of([0, 1, 1, 1]);
    let served = [false, true, false, true, false].map(|best| select(&mut selector, |id| id > 0 || best).0.unwrap());
    assert_eq!(served, [1, 0, 2, 0, 3]);
}

#[test]
fn the_count_of_priority_reads_is_live() {
    selector_of([0, 1]);
    assert!(PRIORITY_READS.get() > 0);
}
