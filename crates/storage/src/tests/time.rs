//! Searches by time, when the broker's clock or a producer's is wrong.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::Search;

const NOW: u64 = 1_700_000_000_000;
const DAY: u64 = 86_400_000;

/// Appends an entry for each of these publish times.
async fn send(log: &mut Log, now: u64, publish_times: &[u64], size: usize) {
    let mut entries = RunBuilder::default();
    for &time in publish_times {
        let mut record = Record::new(0);
        record.max_publish_time = time;
        entries.push(record, &payload(time, size));
    }
    log.append(entries, now).unwrap();
    settle(log).await.unwrap();
}

async fn reopen(storage: &Storage, log: Log) -> Log {
    log.close().await.unwrap();
    let mut log = open(storage, "t").await;
    assert_eq!(log.take_recovered().values, []);
    log
}

async fn broker_times(log: &Log) -> Vec<u64> {
    read_all(&log.reader()).await.unwrap().iter().map(|(record, _)| record.broker_time).collect()
}

#[tokio::test]
async fn entries_age_from_the_moment_when_a_clock_that_was_ahead_is_set_right() {
    let storage = start(&Machine::roomy(), On::Disk).await;
    let mut log = open(&storage, "t").await;
    send(&mut log, NOW, &[0], 1).await;
    send(&mut log, NOW + DAY, &[0], 1).await;
    // No later entry is needed, and this is also how data looks whose stamps could never fall.
    log.set_clock(NOW + 10);
    assert_eq!(log.reader().find(Search::BrokerTime(NOW + 11)).await, Ok(2));
    log = reopen(&storage, log).await;
    send(&mut log, NOW + 20, &[0], 1).await;
    log = reopen(&storage, log).await;
    send(&mut log, NOW + 30, &[0], 1).await;
    assert_eq!(broker_times(&log).await, [NOW, NOW + 10, NOW + 20, NOW + 30]);
    assert_eq!(log.reader().find(Search::BrokerTime(NOW + 21)).await, Ok(3));
}

#[tokio::test]
async fn a_clock_that_was_behind_for_a_while_makes_no_entry_older() {
    let storage = start(&Machine::roomy(), On::Disk).await;
    let mut log = open(&storage, "t").await;
    send(&mut log, NOW, &[0], 1).await;
    send(&mut log, NOW - DAY, &[0], 1).await;
    log.set_clock(NOW + 10);
    assert_eq!(broker_times(&log).await, [NOW, NOW]);
    log = reopen(&storage, log).await;
    assert_eq!(log.reader().find(Search::BrokerTime(NOW)).await, Ok(0));
}

#[tokio::test]
async fn broker_times_never_fall_however_the_clock_jumps() {
    for seed in 0..4 {
        let mut random = StdRng::seed_from_u64(seed);
        let storage = start(&Machine::roomy(), MEDIA[seed as usize % 2]).await;
        let mut log = open(&storage, "t").await;
        for round in 0..150 {
            let now = NOW + round * 5000 + [0, DAY, 2 * DAY][random.random_range(0..3)];
            match random.random_range(0..10) {
                0 => log = reopen(&storage, log).await,
                1 => {}
                _ => send(&mut log, now, &[0, 0], 10).await,
            }
            log.set_clock(now);
            let times = broker_times(&log).await;
            assert!(times.is_sorted() && times.last().is_none_or(|&last| last <= now), "seed {seed}, round {round}");
            let time = times.get(random.random_range(0..=times.len())).map_or(now, |time| time + round % 2);
            let expected = times.partition_point(|&other| other < time) as u64;
            assert_eq!(log.reader().find(Search::BrokerTime(time)).await, Ok(expected), "seed {seed}, round {round}");
        }
    }
}

#[tokio::test]
async fn a_seek_by_publish_time_passes_over_outliers_and_over_no_ordinary_entry() {
    for seed in 0..8 {
        let mut random = StdRng::seed_from_u64(seed);
        let storage = start(&Machine::roomy(), MEDIA[seed as usize % 2]).await;
        let mut log = open(&storage, "t").await;
        let outlier_odds = [0.02, 0.3, 0.9, 0.98][seed as usize / 2];
        let mut all = Vec::new();
        for round in 0..60 {
            let now = NOW + round * 100;
            let count = random.random_range(1..20);
            let mut time = || match (random.random_bool(outlier_odds), random.random_range(0..5)) {
                (true, 0) => u64::MAX,
                (true, days) => now + days * DAY,
                (false, 0) => 0,
                (false, _) => now - random.random_range(0..150),
            };
            let times: Vec<u64> = (0..count).map(|_| time()).collect();
            send(&mut log, now, &times, 1500).await;
            all.extend(times);
            match random.random_range(0..12) {
                0 => log = reopen(&storage, log).await,
                1 => retire(&storage, EVERYTHING).await.unwrap(),
                _ => {}
            }
        }
        let mut compaction = log.start_compaction();
        let wanted: Vec<u64> = (0..log.end()).step_by(3).collect();
        for run in log.reader().read(&wanted).await.unwrap() {
            for (record, data) in run.iter().filter(|(record, _)| record.offset % 3 == 0) {
                compaction.push(entry::Run::new(vec![*record], data.to_vec().into()).unwrap()).await.unwrap();
            }
        }
        log.set_compacted(Some(compaction.finish(log.end()).await.unwrap()));
        settle(&mut log).await.unwrap();

        for time in (NOW - 200..NOW + 6100).step_by(37) {
            let is_ordinary = |published: u64| published < NOW + DAY;
            let first_fit = all.iter().position(|&published| is_ordinary(published) && published >= time);
            let first_fit = first_fit.unwrap_or(all.len());
            // Outliers just before that entry may be given too.
            let after_last_ordinary = |step: usize| {
                let last = (0..first_fit).step_by(step).rfind(|&offset| is_ordinary(all[offset]));
                last.map_or(0, |offset| (offset + step).min(all.len())) as u64
            };
            let search = Search::PublishTime(time);
            assert_eq!(log.reader().find(search).await, Ok(after_last_ordinary(1)), "seed {seed}, time {time}");
            let compacted = log.compacted_reader().unwrap().find(search).await;
            assert_eq!(compacted, Ok(after_last_ordinary(3)), "seed {seed}, time {time}");
        }
    }
}

#[tokio::test]
async fn producers_whose_clocks_are_always_ahead_are_searched_by_their_own_times() {
    let storage = start(&Machine::roomy(), On::Disk).await;
    let mut log = open(&storage, "t").await;
    let mut all = vec![NOW + 365 * DAY];
    all.extend((1..300).map(|number| NOW + DAY + number * 10 + [25, 0, 0][number as usize % 3]));
    for times in all.chunks(3) {
        send(&mut log, NOW, times, 10).await;
    }
    for time in (NOW + DAY + 30..NOW + DAY + 3100).step_by(7) {
        let expected = (1..all.len()).find(|&offset| all[offset] >= time).unwrap_or(all.len());
        assert_eq!(log.reader().find(Search::PublishTime(time)).await, Ok(expected as u64));
    }
}

#[tokio::test]
async fn ordinary_entries_are_found_behind_a_long_stretch_of_outliers() {
    let storage = start(&Machine::roomy(), On::Disk).await;
    let mut log = open(&storage, "t").await;
    for _ in 0..100 {
        send(&mut log, NOW, &[NOW + DAY], 10).await;
    }
    send(&mut log, NOW, &[NOW + 1, NOW + 2, NOW + 3], 10).await;
    assert_eq!(log.reader().find(Search::PublishTime(NOW + 3)).await, Ok(102));
    // The broker's clock and the producer's are a day ahead together, and are then set right.
    send(&mut log, NOW + DAY, &[NOW + DAY], 10).await;
    send(&mut log, NOW + 10, &[NOW + 10, NOW + 11, NOW + 12], 10).await;
    assert_eq!(log.reader().find(Search::PublishTime(NOW + 12)).await, Ok(106));
}

/// Checks that the entries count as taken at `time`, less the real time that has passed since `began`.
async fn assert_taken_at(log: &Log, offsets: std::ops::Range<usize>, time: u64, began: std::time::Instant) {
    let times = broker_times(log).await;
    let range = time - began.elapsed().as_millis() as u64 - 1..=time;
    assert!(times[offsets].iter().all(|time| range.contains(time)), "{times:?} is not in {range:?}");
}

#[tokio::test]
async fn a_clock_that_comes_back_from_1970_makes_no_entry_older() {
    for (right_time, is_reopened) in [(NOW, false), (NOW, true), (NOW + DAY, false), (NOW + DAY, true)] {
        let storage = start(&Machine::roomy(), On::Disk).await;
        let mut log = open(&storage, "t").await;
        let began = std::time::Instant::now();
        send(&mut log, NOW + 30_000, &[0], 1).await;
        send(&mut log, 5000, &[0], 1).await;
        send(&mut log, 5500, &[0], 1).await;
        if is_reopened {
            log = reopen(&storage, log).await;
        }
        log.set_clock(right_time);
        assert_taken_at(&log, 0..1, right_time.min(NOW + 30_000), began).await;
        assert_taken_at(&log, 1..3, right_time, began).await;
    }
}

#[tokio::test]
async fn a_second_step_that_is_undone_makes_no_entry_older() {
    let storage = start(&Machine::roomy(), On::Disk).await;
    let mut log = open(&storage, "t").await;
    let began = std::time::Instant::now();
    send(&mut log, NOW + DAY, &[0], 1).await;
    for now in [NOW, NOW - 3_600_000, NOW] {
        log.set_clock(now);
    }
    assert_taken_at(&log, 0..1, NOW, began).await;
}

#[tokio::test]
async fn an_old_message_hides_nothing_from_a_seek_when_the_broker_is_behind_all_producers() {
    const MINUTE: u64 = 60_000;
    for (lag, is_reopened) in [(10 * MINUTE, false), (10 * MINUTE, true), (60 * MINUTE, false)] {
        let storage = start(&Machine::roomy(), On::Disk).await;
        let mut log = open(&storage, "t").await;
        for minute in 0..10 {
            send(&mut log, NOW + minute * MINUTE - lag, &[NOW + minute * MINUTE], 1).await;
        }
        if is_reopened {
            log = reopen(&storage, log).await;
        }
        send(&mut log, NOW + 10 * MINUTE - lag, &[NOW - 10 * MINUTE, NOW + 10 * MINUTE], 1).await;
        for minute in 0..10 {
            assert_eq!(log.reader().find(Search::PublishTime(NOW + minute * MINUTE)).await, Ok(minute));
        }
    }
}
