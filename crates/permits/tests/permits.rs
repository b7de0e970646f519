//! The total always equals the sum over consumers.

use std::collections::BTreeMap;

use permits::{BALANCE_MAX, Cost, Permits};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[derive(Clone, Copy, Debug)]
enum Step {
    Join,
    Leave,
    Grant(u32),
    Deliver { messages: u32, acked: u32 },
}

/// Mostly small, so that balances cross zero often, and now and then enough to reach a bound.
fn amount() -> impl Strategy<Value = u32> {
    prop_oneof![20 => 0..50_u32, 1 => Just(u32::MAX), 1 => any::<u32>()]
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        2 => Just(Step::Join),
        1 => Just(Step::Leave),
        4 => amount().prop_map(Step::Grant),
        5 => (amount(), 0..20_u32).prop_map(|(messages, acked)| Step::Deliver { messages, acked }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_total_is_the_sum_after_every_step(steps in prop::collection::vec((0..6_u8, step()), 0..200)) {
        let mut permits = Permits::new();
        let mut model = BTreeMap::<u8, i64>::new();
        for (id, step) in steps {
            let mut add = |change: i64| {
                let balance = model.get_mut(&id)?;
                *balance = (*balance + change).clamp(-BALANCE_MAX, BALANCE_MAX);
                Some(*balance)
            };
            match step {
                Step::Grant(count) => prop_assert_eq!(permits.grant(&id, count), add(count.into())),
                Step::Deliver { messages, acked } => {
                    let cost = (i64::from(messages) - i64::from(acked)).max(0);
                    prop_assert_eq!(permits.debit(&id, Cost::of_batch(messages, acked)), add(-cost));
                }
                Step::Join => {
                    prop_assert_eq!(permits.join(id), !model.contains_key(&id));
                    model.entry(id).or_default();
                }
                Step::Leave => prop_assert_eq!(permits.leave(&id), model.remove(&id)),
            }
            prop_assert_eq!(&permits.iter().map(|(id, balance)| (*id, balance)).collect::<BTreeMap<_, _>>(), &model);
            prop_assert_eq!(permits.total(), model.values().sum::<i64>());
            prop_assert_eq!(permits.available(), model.values().map(|&balance| balance.max(0) as u64).sum::<u64>());
            prop_assert_eq!(permits.balance(&id), model.get(&id).copied());
            prop_assert_eq!(permits.has_credit(&id), model.get(&id).is_some_and(|&balance| balance > 0));
            prop_assert_eq!((permits.len(), permits.is_empty()), (model.len(), model.is_empty()));
        }
    }
}

fn with(grants: &[(&'static str, u32)]) -> Permits<&'static str> {
    let mut permits = Permits::new();
    for &(id, count) in grants {
        permits.join(id);
        permits.grant(&id, count);
    }
    permits
}

/// The connection may recycle a delivery's acked indexes the moment it has them. The cost was fixed before.
#[test]
fn a_redelivered_batch_costs_only_its_unacked_messages() {
    let mut permits = with(&[("a", 200)]);
    let mut acked_indexes = vec![0, 3, 6, 9];
    let cost = Cost::of_batch(10, acked_indexes.len() as u32);
    acked_indexes.clear();
    assert_eq!(permits.debit(&"a", cost), Some(194));
    assert_eq!((permits.total(), permits.available()), (194, 194));
}

#[test]
fn a_debt_takes_nothing_from_the_others_and_is_paid_first() {
    let mut permits = with(&[("a", 1), ("b", 5)]);
    permits.debit(&"a", Cost::of_batch(100, 0));
    assert_eq!((permits.total(), permits.available()), (-94, 5));
    permits.grant(&"a", 99);
    assert!(!permits.has_credit(&"a"));
    permits.grant(&"a", 1);
    assert_eq!((permits.total(), permits.available()), (6, 6));
}

#[test]
fn a_debt_leaves_with_its_consumer() {
    let mut permits = with(&[("a", 0), ("b", 5)]);
    permits.debit(&"a", Cost::ONE);
    assert_eq!(permits.leave(&"a"), Some(-1));
    assert!(permits.join("a"));
    assert_eq!((permits.balance(&"a"), permits.total()), (Some(0), 5));
}
