//! What the wire format costs for each message: reading a send and an ack, and writing a receipt and a delivery.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use protocol::{Frame, MessageId, MessageMetadata, entry, reply, request, view};

const COUNT: u64 = 1000;

fn id(index: u64) -> MessageId {
    MessageId { ledger: 12, entry: (5_000_000 + index).cast_signed() }
}

fn each_frame(mut bytes: &[u8], mut serve: impl FnMut(Frame<'_>)) {
    while let Some((frame, size)) = Frame::next(bytes, usize::MAX).unwrap() {
        serve(frame);
        bytes = &bytes[size..];
    }
}

fn wire(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("protocol");
    group.throughput(Throughput::Elements(COUNT));
    for size in [128, 1024] {
        let mut sends = Vec::new();
        for sequence_id in 5_000_000..5_000_000 + COUNT {
            let producer_name = "standalone-1-1".into();
            let publish_time = 1_800_000_000_000;
            let metadata = MessageMetadata { producer_name, sequence_id, publish_time, ..Default::default() };
            request::send(&mut sends, 1, &metadata, &vec![7; size]);
        }
        let read = |frame: Frame<'_>| {
            let metadata = view::Metadata::read(entry::split(frame.entry).unwrap().0);
            black_box((view::Send::read(frame.body).unwrap(), entry::verify(frame.entry).unwrap(), metadata.unwrap()));
        };
        group.bench_function(format!("read send/{size}"), |bench| bench.iter(|| each_frame(&sends, read)));
    }

    let mut out = Vec::new();
    request::ack(&mut out, 1, &(0..COUNT).map(id).collect::<Vec<_>>(), None);
    let read = |frame: Frame<'_>| {
        black_box(view::Ack::read(frame.body).unwrap().ids.map(|id| id.unwrap().id.entry).sum::<i64>());
    };
    group.bench_function("read ack", |bench| bench.iter(|| each_frame(&out, read)));

    group.bench_function("write receipt", |bench| {
        bench.iter(|| {
            out.clear();
            (0..COUNT).for_each(|index| reply::send_receipt(black_box(&mut out), 1, index, 0, id(index)));
        });
    });
    group.bench_function("write delivery", |bench| {
        bench.iter(|| {
            out.clear();
            (0..COUNT)
                .for_each(|index| reply::message_head(black_box(&mut out), 1, id(index), -1, 0, &[], Some(0), 170));
        });
    });
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    wire(&mut criterion);
    criterion.final_summary();
}
