//! Permits, allowances and limits on unacked messages.

use dispatch::{Actions, Allowance, Kind, Reason};

use crate::rig::{LOW, Rig, START};

/// A batch of 10 comes back with 4 acked, to a consumer with 200 permits. It is the last entry of the log.
fn check_partly_acked_batch(kind: Kind, chunks: &[(u64, u32)]) {
    let mut rig = Rig::new();
    let first = rig.add(kind, 100);
    rig.publish_chunks(chunks);
    let batch = rig.publish_with(|record| record.messages = 10);
    assert_eq!(rig.take(first).len(), chunks.len() + 1);
    rig.ack_part(batch, &[0b11_1111_0000]);
    assert_eq!(rig.unacked(), chunks.len() as u64 + 6);

    rig.add(kind, 200 + chunks.len() as u32);
    rig.leave(first);
    let status = rig.settle();
    assert_eq!(rig.actions.deliveries.last().map(|delivery| (delivery.offset, delivery.cost)), Some((batch, 6)));
    assert_eq!((status.permits, status.consumers[0].permits), (194, 194));
}

#[test]
fn a_partly_acked_batch_costs_only_the_rest_in_shared() {
    check_partly_acked_batch(Kind::Shared, &[]);
}

#[test]
fn a_partly_acked_batch_costs_only_the_rest_among_chunks() {
    check_partly_acked_batch(Kind::Shared, &[(7, 0), (7, 1), (7, 2)]);
}

#[test]
fn a_partly_acked_batch_costs_only_the_rest_in_key_shared() {
    check_partly_acked_batch(Kind::KeyShared, &[]);
}

#[test]
fn one_consumers_debt_takes_nothing_from_another() {
    let mut rig = Rig::new();
    let overdrawn = rig.add(Kind::Shared, 1);
    let other = rig.add(Kind::Shared, 0);
    rig.publish_with(|record| record.messages = 1000);
    rig.publish([LOW; 5]);
    assert_eq!(rig.take(overdrawn), [0]);
    rig.flow(other, 3);
    assert_eq!((rig.take(other), rig.settle().permits), (vec![1, 2, 3], -999));
}

#[test]
fn the_largest_entries_keep_their_size_and_cost_while_they_wait() {
    let mut rig = Rig::new();
    rig.add_sticky(1..=1, 1);
    let late = rig.add_sticky(0..=0, 0);
    let weights = [((1 << 28) - 1, 1), (0, 1 << 20), (5 << 20, 65_537)];
    weights.into_iter().for_each(|weight| _ = rig.publish_with(|record| (record.size, record.messages) = weight));
    assert_eq!(rig.settle().waiting, 3);
    rig.set_config({
        let mut unlimited = dispatch::Config::default();
        unlimited.unacked_per_consumer_max = 0;
        unlimited.unacked_per_subscription_max = 0;
        unlimited
    });
    rig.flow(late, u32::MAX);
    rig.settle();
    assert_eq!(rig.actions.deliveries.iter().map(|one| (one.size, one.cost)).collect::<Vec<_>>(), weights);
}

#[test]
fn only_the_last_delivery_overdraws_the_allowance() {
    let mut rig = Rig::new();
    let consumer = rig.add(Kind::Shared, 100);
    (0..5).for_each(|_| _ = rig.publish_with(|record| record.size = 10));
    let all = rig.take(consumer);
    rig.redeliver(consumer, &all);
    let mut poll = |messages, bytes| {
        let mut actions = Actions::default();
        (rig.poll(START, Allowance { messages, bytes }, &mut actions), actions.deliveries.len())
    };
    assert_eq!([poll(0, 99), poll(99, 11), poll(1, 99), poll(2, 99)], [(true, 0), (true, 2), (true, 1), (false, 2)]);
}

#[test]
fn a_consumer_at_its_unacked_limit_waits_for_its_next_ack() {
    let mut rig = Rig::with(|config| config.unacked_per_consumer_max = 2);
    let consumer = rig.add(Kind::Shared, 100);
    rig.publish([LOW; 5]);
    assert_eq!(rig.take(consumer), [0, 1]);
    rig.now += 500;
    let blocked = rig.settle().consumers[0].blocked.unwrap();
    assert_eq!((blocked.reason, blocked.since), (Reason::UnackedLimit, START));
    rig.ack(1);
    assert_eq!(rig.take(consumer), [2]);
    rig.redeliver(consumer, &[0]);
    assert_eq!(rig.take(consumer), [0]);
}

#[test]
fn the_subscriptions_limit_counts_all_consumers() {
    let mut rig = Rig::with(|config| config.unacked_per_subscription_max = 3);
    let a = rig.add(Kind::Shared, 100);
    let b = rig.add(Kind::Shared, 100);
    rig.publish([LOW; 9]);
    assert_eq!((rig.take(a), rig.take(b), rig.settle().unacked_limit_since), (vec![0, 2], vec![1], Some(START)));
    rig.skip_before(2);
    assert_eq!((rig.take(a), rig.take(b)), (vec![4], vec![3]));
}
