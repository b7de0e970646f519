//! After any sequence of calls, the selector asks and chooses as the model of its tests does.

#![no_main]

#[path = "../../crates/selector/tests/selector/model.rs"]
mod model;

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use selector::Selector;

#[derive(Arbitrary, Debug)]
enum Step {
    Insert { id: u8, count: u8, priority: i8 },
    Remove(u8),
    Retain(u32),
    Park { id: u8, count: u8, parked: bool },
    Select(u32),
}

fn within(mask: u32) -> impl Fn(usize) -> bool {
    move |id| mask >> (id % 31) & 1 == 1
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let mut selector = Selector::new();
    let mut model = model::Model::default();
    let ids = |first: u8, count: u8| usize::from(first)..=usize::from(first.saturating_add(count % 16));
    for step in steps {
        match step {
            Step::Insert { id, count, priority } => {
                ids(id, count).for_each(|id| {
                    assert_eq!(selector.insert(id, i32::from(priority)), model.insert(id, priority.into()))
                });
            }
            Step::Remove(id) => {
                assert_eq!(selector.remove(&id.into()), model.contains(id.into()));
                model.retain(|other| other != id.into());
            }
            Step::Retain(mask) => {
                selector.retain(|&id| within(mask)(id));
                model.retain(within(mask));
            }
            Step::Park { id, count, parked } => {
                for id in ids(id, count) {
                    assert_eq!(selector.set_parked(&id, parked), model.contains(id));
                    model.parked.retain(|&other| other != id);
                    model.parked.extend((parked && model.contains(id)).then_some(id));
                }
            }
            Step::Select(mask) => {
                let mut asked = Vec::new();
                let chosen = selector.select(|&id| {
                    asked.push(id);
                    within(mask)(id)
                });
                assert_eq!((chosen.copied(), asked), model.select(within(mask)));
            }
        }
    }
    assert!(selector.iter().map(|(id, priority)| (*id, *priority)).eq(model.members()));
});
