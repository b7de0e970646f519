//! Consumers that join, leave and park between selections.

use std::hash::{Hash, Hasher};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use selector::Selector;

use crate::model::Model;
use crate::{Counted, select, selector_of};

/// Enough to fill more than two words of the set of those awake.
const IDS: usize = 160;

#[derive(Clone, Copy, Debug)]
enum Step {
    Insert(i32),
    Remove,
    RemoveEvery(usize),
    Park(bool),
    ParkAllBut(usize),
    SelectEvery(usize),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => (-2..3).prop_map(Step::Insert),
        6 => Just(Step::Remove),
        1 => (1..9_usize).prop_map(Step::RemoveEvery),
        6 => any::<bool>().prop_map(Step::Park),
        1 => (1..100_usize).prop_map(Step::ParkAllBut),
        12 => (1..200_usize).prop_map(Step::SelectEvery),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_history_matches_the_model(
        priorities in (1..4).prop_flat_map(|levels| prop::collection::vec(0..levels, 0..IDS)),
        steps in prop::collection::vec((0..IDS, step()), 0..80),
    ) {
        let mut selector = selector_of(priorities.clone());
        let mut model = Model::default();
        for (id, &priority) in priorities.iter().enumerate() {
            model.insert(id, priority);
        }
        for (id, step) in steps {
            let every = |stride: usize| move |other: usize| other % stride == id % stride;
            match step {
                Step::Insert(priority) => prop_assert_eq!(selector.insert(id, Counted(priority)), model.insert(id, priority)),
                Step::Remove => {
                    prop_assert_eq!(selector.remove(&id), model.contains(id));
                    model.retain(|other| other != id);
                }
                Step::RemoveEvery(stride) => {
                    selector.retain(|&other| !every(stride)(other));
                    model.retain(|other| !every(stride)(other));
                }
                Step::Park(parked) => {
                    prop_assert_eq!(selector.set_parked(&id, parked), model.contains(id));
                    model.parked.retain(|&other| other != id);
                    model.parked.extend((parked && model.contains(id)).then_some(id));
                }
                Step::ParkAllBut(stride) => {
                    model.parked = (0..IDS).filter(|&other| model.contains(other) && !every(stride)(other)).collect();
                    for other in 0..IDS {
                        selector.set_parked(&other, !every(stride)(other));
                    }
                }
                Step::SelectEvery(stride) => prop_assert_eq!(select(&mut selector, every(stride)), model.select(every(stride))),
            }
            let members = model.members();
            prop_assert_eq!(&selector.iter().map(|(id, priority)| (*id, priority.0)).collect::<Vec<_>>(), &members);
            prop_assert_eq!((selector.len(), selector.is_empty()), (members.len(), members.is_empty()));
            prop_assert_eq!(selector.any_awake(), members.len() > model.parked.len());
            prop_assert_eq!(select(&mut selector, |_| false), model.select(|_| false));
        }
    }
}

/// Equal by name, whatever the connection.
#[derive(Clone, Debug, Eq)]
struct Consumer {
    name: &'static str,
    connection: u32,
}

impl PartialEq for Consumer {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Hash for Consumer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

#[test]
fn an_equal_identity_is_the_same_member() {
    let on = |connection| Consumer { name: "a", connection };
    let mut selector = Selector::new();
    assert!(selector.insert(on(1), 5));
    assert!(!selector.insert(on(2), 0));
    assert_eq!(
        selector.iter().map(|(consumer, priority)| (consumer.connection, *priority)).collect::<Vec<_>>(),
        [(1, 5)]
    );
    assert!(selector.remove(&on(2)));
    assert!(selector.is_empty() && !selector.remove(&on(1)));
}

#[test]
fn bulk_removal_keeps_the_turn_and_leaves_it_usable() {
    let mut selector = selector_of([0, 0, 0, 0, 1, 1]);
    select(&mut selector, |id| id == 1);
    selector.retain(|id| [0, 3].contains(id));
    assert_eq!(select(&mut selector, |_| false), (None, vec![3, 0]));
    selector.retain(|_| false);
    assert_eq!(select(&mut selector, |_| true), (None, vec![]));
    selector.insert(9, Counted(7));
    assert_eq!(select(&mut selector, |_| true), (Some(9), vec![9]));
}
