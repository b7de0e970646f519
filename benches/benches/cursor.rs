//! What an ack costs, in order and among holes, and what it costs to store a cursor.

use std::hint::black_box;

use criterion::{BatchSize, BenchmarkId, Criterion, Throughput};
use cursor::Cursor;

const COUNT: u64 = 1024;

/// Every other offset below twice `holes` is acked.
fn with_holes(holes: u64) -> Cursor {
    let mut cursor = Cursor::new(0);
    (0..holes).for_each(|hole| _ = cursor.ack(2 * hole + 1));
    cursor
}

fn acks(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("cursor");
    group.throughput(Throughput::Elements(COUNT));
    for holes in [0, 100_000, 1_000_000] {
        for (name, scramble) in [("ack in order", 0), ("ack out of order", 0x2b5)] {
            let mut cursor = with_holes(holes);
            let mut next = 2 * holes;
            group.bench_function(BenchmarkId::new(name, format!("{holes} holes")), |bencher| {
                bencher.iter(|| {
                    (0..COUNT).for_each(|index| assert!(cursor.ack(next + (index ^ scramble))));
                    next += COUNT;
                });
            });
        }
    }
    for holes in [100_000, 1_000_000] {
        let cursor = with_holes(holes);
        let mut bytes = Vec::new();
        cursor.encode(&mut bytes);
        group.throughput(Throughput::Elements(holes));
        group.bench_function(BenchmarkId::new("fill holes", holes), |bencher| {
            let fill = |cursor: &mut Cursor| (0..holes).for_each(|hole| assert!(cursor.ack(2 * hole)));
            bencher.iter_batched_ref(|| cursor.clone(), fill, BatchSize::LargeInput);
        });
        group.bench_function(BenchmarkId::new("encode", holes), |bencher| {
            bencher.iter_batched_ref(Vec::new, |out| cursor.encode(out), BatchSize::LargeInput);
        });
        group.bench_function(BenchmarkId::new("decode", holes), |bencher| {
            bencher.iter(|| Cursor::decode(black_box(&bytes)).unwrap());
        });
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    acks(&mut criterion);
    criterion.final_summary();
}
