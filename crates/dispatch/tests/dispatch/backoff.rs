//! The look-ahead, and the waits between reads.

use dispatch::{ConsumerId, Kind};

use crate::rig::{HIGH, LOW, Rig};

/// A healthy consumer, and a stalled one with a backlog of its keys.
fn stalled(look_ahead: u64) -> (Rig, ConsumerId, ConsumerId) {
    let mut rig = Rig::with(|config| config.look_ahead = look_ahead);
    let healthy = rig.add_sticky(0..=LOW, 1000);
    let stalled = rig.add_sticky(HIGH..=HIGH, 0);
    rig.publish([HIGH; 1000]);
    (rig, healthy, stalled)
}

#[test]
fn a_read_stops_at_the_entry_that_fills_the_window() {
    for (look_ahead, waiting) in [(0, 1), (1, 1), (70, 70)] {
        let status = stalled(look_ahead).0.settle();
        assert_eq!((status.waiting, status.read_position, status.look_ahead_full), (waiting, waiting, true));
    }
}

#[test]
fn reads_past_the_window_are_small_and_ever_rarer_and_a_flow_is_served_at_once() {
    let (mut rig, _, stalled) = stalled(0);
    assert_eq!([(); 8].map(|()| rig.sleep()), [100, 200, 400, 800, 1600, 3200, 5000, 5000]);
    let status = rig.settle();
    assert_eq!((status.waiting, status.counters.backoffs), (1 + 8 * 32, 8));
    rig.flow(stalled, 1000);
    assert!(rig.take(stalled).into_iter().eq(0..1000));
    assert_eq!(rig.next_deadline(), None);
}

#[test]
fn a_dispatch_starts_the_delays_again() {
    let (mut rig, _, stalled) = stalled(0);
    assert_eq!([(); 4].map(|()| rig.sleep()), [100, 200, 400, 800]);
    rig.flow(stalled, 1);
    assert_eq!([(); 2].map(|()| rig.sleep()), [100, 200]);
}

#[test]
fn a_stream_of_dispatches_neither_puts_off_the_next_read_nor_brings_it_forward() {
    let (mut rig, _, stalled) = stalled(0);
    assert_eq!([(); 3].map(|()| rig.sleep()), [100, 200, 400]);
    rig.flow(stalled, 1);
    let before = rig.settle().counters.reads;
    for _ in 0..25 {
        rig.now += 10;
        rig.flow(stalled, 1);
        rig.settle();
    }
    assert_eq!(rig.settle().counters.reads - before, 2);
}

#[test]
fn a_new_consumer_ends_a_long_wait() {
    let (mut rig, ..) = stalled(0);
    assert_eq!([(); 3].map(|()| rig.sleep()), [100, 200, 400]);
    let before = rig.reads.len();
    rig.add_sticky(500..=600, 0);
    rig.settle();
    assert_eq!(rig.reads.len(), before + 1);
}

#[test]
fn with_no_permits_anywhere_nothing_is_read_and_no_timer_runs() {
    let mut rig = Rig::new();
    rig.add(Kind::KeyShared, 0);
    rig.publish([LOW; 10]);
    assert_eq!((rig.settle().counters.reads, rig.next_deadline()), (0, None));
}

#[test]
fn a_failed_read_is_tried_again_after_the_backoff() {
    let mut rig = Rig::new();
    let consumer = rig.add(Kind::Exclusive, 10);
    rig.publish([LOW]);
    rig.reads_fail = true;
    assert_eq!([(); 3].map(|()| rig.sleep()), [100, 200, 400]);
    assert!(rig.settle().backoff.unwrap().read_failed);
    rig.reads_fail = false;
    assert_eq!((rig.sleep(), rig.take(consumer), rig.next_deadline()), (800, vec![0], None));
}

#[test]
fn tight_memory_closes_the_window_but_does_not_slow_consumers_that_keep_up() {
    let (mut rig, healthy, _) = stalled(1_000_000);
    rig.settle();
    rig.set_memory_tight(true);
    rig.publish([LOW; 100].into_iter().chain([HIGH; 100]).chain([LOW]));
    assert_eq!((rig.take(healthy).len(), rig.settle().waiting), (100, 1001));
    rig.set_memory_tight(false);
    assert_eq!(rig.take(healthy), [1200]);
}
