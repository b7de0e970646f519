//! Every way to group a few consumers by priority, with every availability and every place of the turn.

use selector::Selector;

use crate::model::Model;
use crate::{Counted, select, selector_of};

/// Bit `i` of `cuts` puts consumer `i + 1` at a worse priority than consumer `i`. `served` had the last turn.
fn arrange(count: usize, cuts: u32, served: usize) -> (Selector<usize, Counted>, Model) {
    let priority = |id: usize| (cuts % 2 * 3 + (cuts & ((1 << id) - 1)).count_ones()) as i32;
    let mut selector = selector_of((0..count).map(priority));
    let mut model = Model::default();
    for id in 0..count {
        model.insert(id, priority(id));
    }
    assert_eq!(select(&mut selector, |id| id == served), model.select(|id| id == served));
    (selector, model)
}

/// Checks one selection, and then where it left every turn: when nobody accepts, all are asked in their order.
fn check(mut selector: Selector<usize, Counted>, mut model: Model, available: u32, case: impl std::fmt::Debug) {
    for mask in [available, 0] {
        let has_bit = |id: usize| mask >> id & 1 == 1;
        assert_eq!(select(&mut selector, has_bit), model.select(has_bit), "{case:?}, available {available:#b}");
    }
}

#[test]
fn eight_consumers_in_all_262_144_combinations() {
    let mut combinations = 0;
    for (cuts, served) in (0..128).flat_map(|cuts| (0..8).map(move |served| (cuts, served))) {
        let (selector, model) = arrange(8, cuts, served);
        for available in 0..256 {
            check(selector.clone(), model.clone(), available, (cuts, served));
            combinations += 1;
        }
    }
    assert_eq!(combinations, 262_144);
}

#[test]
fn five_consumers_with_every_choice_of_parked_ones() {
    for (cuts, served) in (0..16).flat_map(|cuts| (0..5).map(move |served| (cuts, served))) {
        for parked in 1..32 {
            let (mut selector, mut model) = arrange(5, cuts, served);
            model.parked = (0..5).filter(|id| parked >> id & 1 == 1).collect();
            assert!(model.parked.iter().all(|id| selector.set_parked(id, true)));
            for available in 0..32 {
                check(selector.clone(), model.clone(), available, (cuts, served, parked));
            }
        }
    }
}
