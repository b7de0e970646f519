//! Exclusive and Failover, and what all types share about joining and reading.

use cursor::Cursor;
use dispatch::{Actions, Allowance, ConsumerId, Join, JoinError, Kind};
use entry::Record;

use crate::rig::{HIGH, LOW, Rig, START};

#[test]
fn the_first_consumer_sets_the_type_until_the_last_leaves() {
    let mut rig = Rig::new();
    let first = rig.add(Kind::Exclusive, 0);
    let join = |kind| Join::new(ConsumerId(9), kind, "other");
    assert_eq!(rig.join(join(Kind::Exclusive)), Err(JoinError::Busy));
    assert_eq!(
        rig.join(join(Kind::Shared)),
        Err(JoinError::OtherKind { active: Kind::Exclusive, asked: Kind::Shared })
    );
    rig.leave(first);
    assert_eq!(rig.join(join(Kind::Shared)), Ok(()));
    assert_eq!(rig.join(join(Kind::Shared)), Err(JoinError::Duplicate));
}

#[test]
fn failover_tells_each_consumer_and_hands_over_what_is_unacked() {
    let mut rig = Rig::new();
    let first = rig.add(Kind::Failover, 10);
    let second = rig.add(Kind::Failover, 10);
    rig.publish([LOW; 4]);
    assert_eq!(rig.take(first), [0, 1, 2, 3]);
    rig.ack(0);
    rig.ack(2);
    let better = rig.add_with(Kind::Failover, 1, |join| join.priority = -1);
    assert_eq!(rig.take(better), [1]);
    rig.leave(first);
    rig.leave(better);
    assert_eq!(rig.take(second), [1, 3]);
    assert_eq!(rig.actions.active, [(first, true), (second, false), (better, true), (first, false), (second, true)]);
}

#[test]
fn partitions_spread_over_the_best_consumers_by_name() {
    let active = |partition| {
        let mut rig = Rig::with(|config| config.partition = Some(partition));
        for (name, priority) in [("z", 0), ("a", 1), ("x", 0), ("y", 0)] {
            rig.add_with(Kind::Failover, 0, |join| (join.name, join.priority) = (name.into(), priority));
        }
        let status = rig.settle();
        status.consumers.into_iter().find(|consumer| Some(consumer.id) == status.active).unwrap().name
    };
    assert_eq!([0, 1, 2, 3].map(active), ["x", "y", "z", "x"]);
}

#[test]
fn an_exclusive_consumer_with_ranges_gets_only_those_hashes() {
    let mut rig = Rig::new();
    let reader = rig.add_with(Kind::Exclusive, 10, |join| join.sticky = Some(vec![20..=30, 0..=LOW, HIGH..=HIGH]));
    rig.publish([LOW, LOW + 1, HIGH, HIGH + 1, 50]);
    assert_eq!((rig.take(reader), rig.cursor().backlog(5)), (vec![0, 2, 4], 5));
}

#[test]
fn missing_offsets_are_passed_over_and_a_reply_from_before_a_seek_is_dropped() {
    let mut rig = Rig::new();
    let mut actions = Actions::default();
    rig.set_end(10);
    let mut read = |rig: &mut Rig| {
        rig.poll(START, Allowance::UNLIMITED, &mut actions);
        (actions.read.take().unwrap(), actions.deliveries.drain(..).map(|one| one.offset).collect::<Vec<_>>())
    };
    rig.add(Kind::Exclusive, 10);
    let (stale, _) = read(&mut rig);
    rig.seek(Cursor::new(2));
    rig.add(Kind::Exclusive, 10);
    let (fresh, _) = read(&mut rig);
    rig.read_done(stale.tag, &[2, 3].map(Record::new), 4);
    rig.read_done(fresh.tag, &[4, 6].map(Record::new), 8);
    let (next, sent) = read(&mut rig);
    assert_eq!((sent, next.from, next.count), (vec![4, 6], 8, 2));
}
