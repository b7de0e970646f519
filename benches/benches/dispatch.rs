//! What a delivery and its ack cost, as consumers, ack holes, delays and another consumer's backlog grow.

use criterion::{BenchmarkId, Criterion, Throughput};
use cursor::Cursor;
use dispatch::{Actions, Allowance, Config, ConsumerId, Dispatcher, Join, Kind};
use entry::Record;

const COUNT: u64 = 1024;
const NOW: u64 = 1_000_000;

struct Topic {
    dispatcher: Dispatcher,
    end: u64,
    records: Vec<Record>,
    actions: Actions,
}

impl Topic {
    /// With `stalled`, consumers have sticky ranges, and the hash 0 has no owner.
    fn new(kind: Kind, consumers: u64, stalled: bool) -> Self {
        let mut config = Config::default();
        config.unacked_per_consumer_max = u32::MAX;
        config.unacked_per_subscription_max = u32::MAX;
        let mut dispatcher = Dispatcher::new(Cursor::new(0), 0, config);
        for id in 0..consumers {
            let mut join = Join::new(ConsumerId(id), kind, "consumer");
            let range = (id * 65536 / consumers).max(1) as u16..=((id + 1) * 65536 / consumers - 1) as u16;
            join.sticky = stalled.then(|| vec![range]);
            dispatcher.join(join).unwrap();
            dispatcher.flow(ConsumerId(id), u32::MAX);
        }
        Self { dispatcher, end: 0, records: Vec::new(), actions: Actions::default() }
    }

    /// Publishes entries, and leaves their deliveries in `actions`.
    fn publish(&mut self, count: u64, edit: impl Fn(&mut Record)) {
        self.end += count;
        self.dispatcher.set_end(self.end);
        loop {
            while self.dispatcher.poll(NOW, Allowance::UNLIMITED, &mut self.actions) {}
            let Some(read) = self.actions.read.take() else { return };
            let through = read.from + read.count as u64;
            self.records.clear();
            self.records.extend((read.from..through).map(|offset| {
                let mut record = Record::new(offset);
                record.size = 128;
                record.key_hash = offset.wrapping_mul(40_503) as u16 | 1;
                edit(&mut record);
                record
            }));
            self.dispatcher.read_done(read.tag, &self.records, through);
        }
    }

    fn deliver_and_ack(&mut self) {
        self.publish(COUNT, |_| {});
        assert_eq!(self.actions.deliveries.len() as u64, COUNT);
        let first = self.actions.deliveries[0].consumer;
        self.actions.deliveries.drain(..).for_each(|delivery| assert!(self.dispatcher.ack(delivery.offset)));
        self.dispatcher.flow(first, COUNT as u32);
    }
}

fn deliveries(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("dispatch");
    group.throughput(Throughput::Elements(COUNT));
    let mut bench = |kind: Kind, case: String, mut topic: Topic| {
        group.bench_function(BenchmarkId::new(kind.to_string(), case), |bencher| {
            bencher.iter(|| topic.deliver_and_ack())
        });
    };
    bench(Kind::Exclusive, "1 consumer".into(), Topic::new(Kind::Exclusive, 1, false));
    for kind in [Kind::Shared, Kind::KeyShared] {
        for consumers in [4, 100, 1000] {
            bench(kind, format!("{consumers} consumers"), Topic::new(kind, consumers, false));
        }
        for count in [100_000, 1_000_000] {
            let mut topic = Topic::new(kind, 4, false);
            topic.publish(2 * count, |_| {});
            topic
                .actions
                .deliveries
                .drain(..)
                .step_by(2)
                .for_each(|delivery| _ = topic.dispatcher.ack(delivery.offset));
            bench(kind, format!("{count} holes"), topic);

            let mut topic = Topic::new(kind, 4, false);
            topic.publish(count, |record| record.deliver_at = NOW + 1 + record.offset);
            bench(kind, format!("{count} delayed"), topic);
        }
    }
    let mut topic = Topic::new(Kind::KeyShared, 4, true);
    topic.publish(5_000_000, |record| record.key_hash = 0);
    bench(Kind::KeyShared, "5000000 waiting".into(), topic);
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    deliveries(&mut criterion);
    criterion.final_summary();
}
