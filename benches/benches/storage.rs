//! Storage on a real folder, for each 128-byte entry: appending with a sync for every 10,000, and draining a backlog.

use std::future::poll_fn;
use std::sync::Arc;

use budget::Budget;
use criterion::{Criterion, Throughput};
use cursor::Cursor;
use entry::{Record, RunBuilder};
use metadata::Memory;
use names::TopicName;
use storage::{Log, Options, Storage};

const RUN: u64 = 500;
const RUNS: u64 = 20;

async fn publish(log: &mut Log) {
    for _ in 0..RUNS {
        let mut entries = RunBuilder::with_capacity(RUN as usize, RUN as usize * 128);
        (0..RUN).for_each(|_| entries.push(Record::new(0), &[7; 128]));
        log.append(entries, 1).unwrap();
    }
    let ticket = log.commit();
    while poll_fn(|cx| log.poll_durable(cx)).await.unwrap() < ticket {}
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let options = Options::new(Budget::new(256 << 20));
    let storage = runtime.block_on(Storage::on_disk(folder.path(), Arc::new(Memory::new()), options)).unwrap();
    let open = |name| runtime.block_on(storage.open(&TopicName::parse(name).unwrap(), 1, true)).unwrap().unwrap();
    let mut group = criterion.benchmark_group("storage");

    let mut log = open("tail");
    let cursor = log.create_cursor("s", &Cursor::new(0), b"");
    group.throughput(Throughput::Elements(RUN * RUNS)).bench_function("append, ack and trim", |bencher| {
        bencher.iter(|| {
            log.ack(cursor, &Vec::from_iter(log.first()..log.end()));
            log.trim(log.end());
            runtime.block_on(publish(&mut log));
        });
    });

    let mut log = open("backlog");
    runtime.block_on(async move {
        while log.end() < 500_000 {
            publish(&mut log).await;
        }
        log.close().await.unwrap();
    });
    let log = open("backlog");
    let reader = log.reader();
    let end = log.end();
    let drain = || async {
        for from in (0..end).step_by(2000) {
            let offsets = Vec::from_iter(reader.index(from, 2000).await.unwrap().iter().map(|record| record.offset));
            assert!(
                reader.read(&offsets).await.unwrap().iter().map(|run| run.records().len()).sum::<usize>()
                    >= offsets.len()
            );
        }
    };
    group.throughput(Throughput::Elements(end)).sample_size(10);
    group.bench_function("drain a backlog", |bencher| bencher.iter(|| runtime.block_on(drain())));
    runtime.block_on(storage.close()).unwrap();
}
