//! Key_Shared.

use dispatch::{ConsumerId, Join, Kind};

use crate::rig::{HIGH, LOW, Rig};

/// `old` holds entry 0, whose key has moved to `new`. Entry 1 has the same key.
fn moved_key(messages: u32) -> (Rig, ConsumerId, ConsumerId) {
    let mut rig = Rig::new();
    let old = rig.add(Kind::KeyShared, 100);
    rig.publish_with(|record| (record.key_hash, record.messages) = (HIGH, messages));
    assert_eq!(rig.take(old), [0]);
    let new = rig.add(Kind::KeyShared, 100);
    rig.publish([HIGH]);
    assert_eq!(rig.take(new), []);
    (rig, old, new)
}

#[test]
fn a_moved_key_waits_only_for_its_own_hash_and_the_status_says_so() {
    let (mut rig, _, new) = moved_key(1);
    rig.publish([HIGH + 1]);
    assert_eq!(rig.take(new), [2]);
    let draining = rig.settle().consumers[0].draining[0];
    assert_eq!(
        (draining.hash, draining.owner, draining.unacked, draining.behind, draining.waiting),
        (HIGH, Some(new), 1, 0, 1)
    );
    rig.ack(0);
    assert_eq!((rig.take(new), rig.settle().consumers[0].drained), (vec![1], 1));
}

#[test]
fn a_redelivery_goes_before_the_later_messages_of_its_key() {
    let (mut rig, old, new) = moved_key(1);
    rig.redeliver(old, &[0]);
    assert_eq!((rig.take(new), &rig.actions.redelivered[..]), (vec![0, 1], &[0][..]));
}

#[test]
fn a_skip_does_not_free_a_key_that_is_still_held() {
    let (mut rig, _, new) = moved_key(1);
    assert_eq!(rig.skip_before(1), 1);
    assert_eq!((rig.take(new), rig.unacked()), (vec![], 0));
    assert!(!rig.ack(0));
    assert_eq!(rig.take(new), [1]);
}

#[test]
fn a_consumer_that_leaves_everything_to_expiry_holds_only_so_much() {
    const STEP: u64 = 1 << 17;
    let mut rig = Rig::with(|config| (config.unacked_per_consumer_max, config.unacked_per_subscription_max) = (0, 0));
    let consumer = rig.add_sticky(0..=HIGH, u32::MAX / 2);
    let sizes = [1, 2, 3, 4, 5, 6, 7].map(|round| {
        rig.publish((0..STEP).map(|_| LOW));
        assert_eq!((rig.take(consumer).len() as u64, rig.skip_before(round * STEP)), (STEP, STEP));
        rig.memory_bytes()
    });
    assert!(sizes[6] <= sizes[3], "{sizes:?}");
}

#[test]
fn a_skipped_batch_frees_its_key_when_its_last_index_is_acked() {
    let (mut rig, _, new) = moved_key(3);
    rig.ack_part(0, &[0b110]);
    rig.skip(0);
    rig.ack_part(0, &[0b101]);
    assert_eq!(rig.take(new), []);
    rig.ack_part(0, &[0b011]);
    assert_eq!(rig.take(new), [1]);
}

#[test]
fn a_stalled_consumer_holds_up_nobody_and_then_gets_its_own_in_order() {
    let mut rig = Rig::with(|config| config.unacked_per_consumer_max = 0);
    let healthy = rig.add_sticky(0..=LOW, 60_000);
    let stalled = rig.add_sticky(HIGH..=HIGH, 0);
    rig.publish((0..100_000).map(|number| [LOW, HIGH][number % 2]));
    assert!(rig.take(healthy).into_iter().eq((0..100_000).step_by(2)));
    assert_eq!((rig.settle().consumers[1].waiting, rig.next_deadline()), (50_000, None));
    rig.flow(stalled, 50_000);
    assert!(rig.take(stalled).into_iter().eq((1..100_000).step_by(2)));
}

#[test]
fn entries_of_an_unowned_range_wait_for_its_owner() {
    let mut rig = Rig::new();
    rig.add_sticky(10..=LOW, 10);
    rig.publish([HIGH, 5, HIGH]);
    let keys = rig.settle().keys.unwrap();
    assert_eq!((keys.unowned, keys.unowned_waiting), (vec![0..=9, LOW + 1..=u16::MAX], 3));
    let owner = rig.add_sticky(HIGH..=HIGH, 10);
    assert_eq!(rig.take(owner), [0, 2]);
}

#[test]
fn a_refusal_names_its_cause_and_leaves_no_trace() {
    let mut rig = Rig::new();
    let refusal = |rig: &mut Rig, sticky, out_of_order| {
        let mut join = Join::new(ConsumerId(9), Kind::KeyShared, "late");
        join.sticky = sticky;
        join.out_of_order = out_of_order;
        let error = rig.join(join).unwrap_err();
        format!("{} {error}", error.is_assignment())
    };
    assert!(refusal(&mut rig, Some(vec![]), false).starts_with("true Invalid hash ranges: a sticky consumer needs"));
    assert_eq!(rig.kind(), None);
    rig.add_sticky(0..=LOW, 0);
    assert!(refusal(&mut rig, Some(vec![LOW..=HIGH]), false).starts_with("true Range conflict with consumer \"c1\""));
    assert!(refusal(&mut rig, None, false).contains("STICKY"));
    assert!(refusal(&mut rig, Some(vec![HIGH..=HIGH]), true).starts_with("false Subscription is of different type"));
    assert_eq!(rig.settle().consumers.len(), 1);
}
