//! Chunked messages.

use dispatch::Kind;

use crate::rig::{HIGH, Rig};

const WHOLE: [(u64, u32); 3] = [(1, 0), (1, 1), (1, 2)];
const BOTH: [Kind; 2] = [Kind::Shared, Kind::KeyShared];

#[test]
fn interleaved_messages_go_to_one_consumer_each_a_permit_at_a_time() {
    let mut rig = Rig::new();
    let a = rig.add(Kind::Shared, 1);
    let b = rig.add(Kind::Shared, 10);
    rig.publish_chunks(&[(1, 0), (2, 0), (1, 1), (2, 1), (2, 2), (1, 2)]);
    assert_eq!((rig.take(a), rig.take(b)), (vec![0], vec![1, 3, 4]));
    rig.flow(a, 5);
    assert_eq!(rig.take(a), [2, 5]);
}

#[test]
fn a_request_for_one_chunk_brings_back_all_and_an_ack_of_the_last_ends_all() {
    for kind in BOTH {
        let mut rig = Rig::new();
        let consumer = rig.add(kind, 10);
        rig.publish_chunks(&WHOLE);
        assert_eq!(rig.take(consumer), [0, 1, 2]);
        rig.redeliver(consumer, &[2, 1]);
        assert_eq!((rig.take(consumer), rig.cursor().redeliveries(2)), (vec![0, 1, 2], 1));
        rig.ack(2);
        assert_eq!((rig.settle().unacked, &rig.actions.acked[..]), (0, &[0, 1][..]));
    }
}

#[test]
fn a_limit_on_unacked_messages_does_not_stop_a_message_halfway() {
    for kind in BOTH {
        let mut rig =
            Rig::with(|config| (config.unacked_per_consumer_max, config.unacked_per_subscription_max) = (1, 1));
        let consumer = rig.add(kind, 10);
        rig.publish_chunks(&WHOLE);
        rig.publish([HIGH]);
        assert_eq!(rig.take(consumer), [0, 1, 2]);
    }
}

#[test]
fn headless_and_repeated_chunks_are_acked_and_not_sent() {
    for kind in BOTH {
        let mut rig = Rig::new();
        let consumer = rig.add(kind, 10);
        rig.publish_chunks(&[(9, 1), (9, 2), (1, 0), (1, 1), (1, 1), (1, 2), (1, 2)]);
        assert_eq!(rig.take(consumer), [2, 3, 5]);
        assert_eq!((rig.settle().counters.orphan_chunks, &rig.actions.acked[..]), (4, &[0, 1, 4, 6][..]));
    }
}

#[test]
fn a_message_that_is_begun_again_replaces_its_first_attempt() {
    let mut rig = Rig::new();
    let consumer = rig.add(Kind::KeyShared, 10);
    rig.publish_chunks(&[(1, 0), (1, 1), (1, 0), (1, 1), (1, 2)]);
    assert_eq!((rig.take(consumer), &rig.actions.acked[..]), (vec![2, 3, 4], &[0, 1][..]));
}

#[test]
fn an_unfinished_message_holds_no_key_and_is_given_up_after_ten_minutes() {
    let mut rig = Rig::new();
    rig.add(Kind::KeyShared, 10);
    rig.publish_chunks(&WHOLE[..2]);
    assert_eq!(rig.settle().incomplete_messages, 1);
    let new = rig.add(Kind::KeyShared, 10);
    rig.publish([HIGH]);
    assert_eq!(rig.take(new), [2]);
    assert_eq!((rig.sleep(), &rig.actions.acked[..], rig.next_deadline()), (600_000, &[0, 1][..], None));
}

#[test]
fn a_slow_consumer_does_not_make_a_finished_message_expire() {
    let mut rig = Rig::new();
    let consumer = rig.add(Kind::Shared, 1);
    rig.publish_chunks(&WHOLE);
    assert_eq!(rig.take(consumer), [0]);
    rig.now += 3_600_000;
    rig.settle();
    rig.flow(consumer, 2);
    assert_eq!(rig.take(consumer), [1, 2]);
}
