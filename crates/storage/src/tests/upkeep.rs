//! Retirement, reclamation and a full disk.

use cursor::Cursor;
use futures::future::join_all;

use super::*;
use crate::Error;

/// Everything happens by the clock, and soon.
fn brisk(disk_bytes: u64) -> Tuning {
    let soon = Duration::from_millis(10);
    let usual = Tuning::for_disk(&Options::new(Budget::new(64 << 20)), disk_bytes);
    Tuning { retirement_age: soon, round_interval: soon, tick: soon, sparse_age: soon, sweep_interval: soon, ..usual }
}

async fn total(machine: &Machine, on: On, kind: Kind) -> u64 {
    sizes(machine, on, kind).await.iter().sum()
}

#[tokio::test]
async fn entries_that_are_trimmed_in_time_are_written_once() {
    let machine = Machine::roomy();
    let storage = start(&machine, On::Disk).await;
    let mut log = open(&storage, "t").await;
    for _ in 0..40 {
        publish(&mut log, 10, 1000).await;
        let before = position(&storage).await.unwrap();
        log.trim(log.end());
        publish(&mut log, 1, 10).await;
        retire(&storage, before).await.unwrap();
        assert_eq!(sizes(&machine, On::Disk, Kind::Segment).await.len(), 0);
    }
    assert!(position(&storage).await.unwrap().file > 20);
    assert!(sizes(&machine, On::Disk, Kind::Journal).await.len() <= 4);
    assert_eq!(sizes(&machine, On::Disk, Kind::Checkpoint).await.len(), 1);
}

#[tokio::test]
async fn a_slow_topic_does_not_pile_up_files() {
    let machine = Machine::roomy();
    let storage = start(&machine, On::Disk).await;
    let mut log = open(&storage, "t").await;
    for _ in 0..300 {
        publish(&mut log, 1, 100).await;
        retire(&storage, EVERYTHING).await.unwrap();
        assert!(sizes(&machine, On::Disk, Kind::Segment).await.len() <= 24);
    }
    assert_eq!(offsets(&log).await, Vec::from_iter(0..300));
}

#[tokio::test]
async fn room_comes_back_by_itself_even_from_files_shared_with_an_unloaded_topic() {
    for on in MEDIA {
        let machine = Machine::roomy();
        let storage = start(&machine, on).await;
        let mut logs = join_all(["big", "loaded", "unloaded"].map(|name| open(&storage, name))).await;
        for (log, count) in logs.iter_mut().zip([1000, 1, 1]) {
            publish(log, count, 100).await;
        }
        storage.close().await.unwrap();
        assert_eq!(sizes(&machine, on, Kind::Segment).await.len(), 1);

        let storage = Storage::start(engine_with(&machine, on, brisk(u64::MAX))).await.unwrap();
        let mut big = open(&storage, "big").await;
        let loaded = open(&storage, "loaded").await;
        publish(&mut big, 2000, 1000).await;
        eventually("retirement", async || total(&machine, on, Kind::Segment).await > 2_000_000).await;
        big.trim(big.end());
        settle(&mut big).await.unwrap();
        eventually("segments go", async || total(&machine, on, Kind::Segment).await < 1000).await;
        eventually("the journal goes", async || total(&machine, on, Kind::Journal).await == 0).await;
        assert_eq!((offsets(&loaded).await, offsets(&open(&storage, "unloaded").await).await), (vec![0], vec![0]));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn reads_never_see_retirement() {
    let tuning = Tuning {
        file_bytes: 32 << 10,
        tick: Duration::from_millis(1),
        retirement_age: Duration::ZERO,
        round_bytes: 1,
        ..brisk(u64::MAX)
    };
    let storage = Storage::start(engine_with(&Machine::roomy(), On::Disk, tuning)).await.unwrap();
    let mut log = open(&storage, "t").await;
    let reader = log.reader();
    let reading = tokio::spawn(async move {
        let mut seen = 0;
        while seen < 1200 {
            let all = read_all(&reader).await.unwrap();
            assert!(all.len() >= seen);
            assert!(
                all.iter()
                    .zip(0..)
                    .all(|((record, data), offset)| record.offset == offset && *data == payload(offset, 64))
            );
            seen = all.len();
        }
    });
    for _ in 0..400 {
        publish(&mut log, 3, 64).await;
    }
    reading.await.unwrap();
}

#[tokio::test]
async fn a_backlog_leaves_the_journal_before_its_time() {
    let tuning = Tuning { unacked_bytes_max: 100_000, round_bytes: 50_000, ..by_hand() };
    let machine = Machine::roomy();
    let storage = Storage::start(engine_with(&machine, On::Disk, tuning)).await.unwrap();
    let mut log = open(&storage, "t").await;
    log.create_cursor("s", &Cursor::new(0), b"");
    for _ in 0..40 {
        publish(&mut log, 30, 1000).await;
    }
    eventually("retirement", async || total(&machine, On::Disk, Kind::Segment).await > 1_000_000).await;
}

#[tokio::test]
async fn a_full_disk_refuses_publishes_serves_consumers_and_recovers_by_itself() {
    let machine = Machine::new(0);
    machine.state().capacity = 16 << 20;
    let storage = Storage::start(engine_with(&machine, On::Disk, brisk(16 << 20))).await.unwrap();
    let mut log = open(&storage, "t").await;
    let id = log.create_cursor("s", &Cursor::new(0), b"");
    // Retiring the journal gives some room back at first.
    let mut refusals = 0;
    let mut error = Error::Closed;
    while refusals < 20 || log.end() < 1000 {
        match log.append(entries(log.end(), 10, 10_000), 1) {
            Ok(_) => {
                settle(&mut log).await.unwrap();
                refusals = 0;
            }
            Err(refusal) => {
                tokio::time::sleep(Duration::from_millis(5)).await;
                refusals += 1;
                error = refusal;
            }
        }
    }
    assert_eq!(error.to_string(), "the disk that holds /data is full; publishing resumes by itself once there is room");

    // Something else takes what was left.
    eventually("the reserve is in place", async || machine.state().fill_around_reserve()).await;
    eventually("the disk is full", async || storage.health().is_err_and(|error| error.is_full())).await;
    assert_eq!(offsets(&log).await, Vec::from_iter(0..log.end()));
    for offset in (0..log.end()).step_by(10) {
        log.ack_before(id, offset);
        log.trim(offset);
        tokio::time::timeout(Duration::from_secs(60), settle(&mut log)).await.expect("acks have room").unwrap();
    }
    eventually("there is room", async || storage.health().is_ok()).await;
    publish(&mut log, 1, 10).await;
}

#[tokio::test]
async fn topics_share_their_writes() {
    for on in MEDIA {
        let machine = Machine::roomy();
        let storage = start(&machine, on).await;
        let names: Vec<_> = (0..1000).map(|index| format!("t{index}")).collect();
        let mut logs = join_all(names.iter().map(|name| open(&storage, name))).await;
        join_all(logs.iter_mut().map(|log| publish(log, 2, 20))).await;
        retire(&storage, EVERYTHING).await.unwrap();
        assert_eq!(sizes(&machine, on, Kind::Segment).await.len(), 2);
        join_all(logs.iter_mut().map(|log| publish(log, 1, 20))).await;
        assert!(join_all(logs.into_iter().map(Log::close)).await.iter().all(Result::is_ok));
        let (requests, commits) = {
            let state = machine.state();
            (state.requests, state.commits)
        };
        assert!(requests < 200 && commits < 200, "{on:?}: {requests} requests, {commits} commits");
        assert_eq!(offsets(&open(&storage, "t777").await).await, [0, 1, 2]);
    }
}

#[tokio::test]
async fn all_memory_goes_back_to_the_budget() {
    for on in MEDIA {
        let engine = engine(&Machine::roomy(), on);
        let budget = engine.budget.clone();
        let storage = Storage::start(engine).await.unwrap();
        let mut log = open(&storage, "t").await;
        publish(&mut log, 100, 1000).await;
        retire(&storage, EVERYTHING).await.unwrap();
        assert!(offsets(&log).await.len() == 100 && budget.used() > 0);
        drop((log, storage));
        eventually("the tasks end", async || budget.used() == 0).await;
    }
}

#[tokio::test]
async fn a_retirement_that_comes_first_does_not_thwart_a_deletion() {
    let storage = start(&Machine::roomy(), On::Disk).await;
    let mut log = open(&storage, "t").await;
    publish(&mut log, 1, 10).await;
    let until = position(&storage).await.unwrap();
    let retired = storage.session().await.unwrap().request(Task::Retire(until));
    assert_eq!((log.delete().await, retired.await), (Ok(()), Ok(())));
    assert_eq!(storage.exists(&name("t")).await, Ok(false));
}
