//! The schedule of waits, and what ends one early.

use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use read_backoff::{ReadBackoff, Time};

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn waits(mut backoff: ReadBackoff, count: usize) -> Vec<u64> {
    (0..count).map(|_| backoff.back_off(1000) - 1000).collect()
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Pass(u64),
    BackOff,
    Wake,
    Reset,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => (0..3000_u64).prop_map(Step::Pass),
        6 => Just(Step::BackOff),
        2 => Just(Step::Wake),
        1 => Just(Step::Reset),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// The wait depends only on how many reads have dispatched nothing since the last dispatch.
    #[test]
    fn waits_follow_the_count_of_empty_reads(
        initial in 1..500_u64,
        max in 1..20_000_u64,
        steps in prop::collection::vec(step(), 0..100),
    ) {
        let mut backoff = ReadBackoff::new(ms(initial), ms(max));
        let wait = |empty_reads: u32| (initial << (empty_reads - 1).min(32)).min(max);
        let mut now = 0;
        let mut empty_reads = 0;
        let mut deadline = None;
        for step in steps {
            match step {
                Step::Pass(time) => now += time,
                Step::BackOff => {
                    empty_reads += 1;
                    deadline = Some(now + wait(empty_reads));
                    prop_assert_eq!(Some(backoff.back_off(now)), deadline);
                }
                Step::Wake => {
                    deadline = None;
                    backoff.wake();
                }
                Step::Reset => {
                    empty_reads = 0;
                    deadline = None;
                    backoff.reset();
                }
            }
            prop_assert_eq!(backoff.deadline(), deadline);
            prop_assert_eq!(backoff.is_ready(now), deadline.is_none_or(|deadline| deadline <= now));
            prop_assert_eq!(backoff.delay(), (empty_reads > 0).then(|| ms(wait(empty_reads))));
        }
    }

    /// Whatever the limits and the time, a wait is never empty, and its deadline ends it.
    #[test]
    fn no_limits_make_it_spin_or_stick(initial: Duration, max: Duration, now in 0..u64::MAX, reads in 1..80) {
        let mut backoff = ReadBackoff::new(initial, max);
        for _ in 0..reads {
            let deadline = backoff.back_off(now);
            prop_assert!(deadline > now && !backoff.is_ready(now) && backoff.is_ready(deadline));
        }
    }
}

#[test]
fn the_default_doubles_from_a_tenth_of_a_second_to_five() {
    assert_eq!(waits(ReadBackoff::default(), 8), [100, 200, 400, 800, 1600, 3200, 5000, 5000]);
}

#[test]
fn odd_limits_are_made_sane() {
    assert_eq!(waits(ReadBackoff::new(Duration::ZERO, ms(4)), 4), [1, 2, 4, 4]);
    assert_eq!(waits(ReadBackoff::new(Duration::ZERO, Duration::ZERO), 2), [1, 1]);
    assert_eq!(waits(ReadBackoff::new(ms(900), ms(300)), 2), [300, 300]);
}

#[test]
fn new_limits_cut_a_running_wait_and_never_lengthen_it() {
    let mut backoff = ReadBackoff::new(ms(4000), ms(5000));
    backoff.back_off(0_u64);
    backoff.set_limits(ms(10), ms(50));
    assert_eq!(backoff.deadline(), Some(50));
    backoff.set_limits(ms(1000), ms(9000));
    assert_eq!(backoff.deadline(), Some(50));
    assert_eq!(waits(backoff, 2), [1000, 2000]);
}

#[test]
fn a_clock_that_steps_back_ends_the_wait() {
    let mut backoff = ReadBackoff::default();
    backoff.back_off(3_600_000_u64);
    assert!(backoff.is_ready(3_599_999));
}

#[test]
fn every_kind_of_clock_gives_the_same_waits() {
    fn check<T: Time + std::fmt::Debug>(now: T, later: T) {
        let mut backoff = ReadBackoff::default();
        backoff.back_off(now);
        assert_eq!(backoff.back_off(now), later);
        assert!(!backoff.is_ready(now) && backoff.is_ready(later));
    }
    check(5_u64, 205);
    check(ms(5), ms(205));
    let now = Instant::now();
    check(now, now + ms(200));
}
