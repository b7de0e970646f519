//! Keeps the series that are recorded through the `metrics` crate. Each is a few atomics, so none needs any upkeep.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use metrics::atomics::AtomicU64;
use metrics::{Counter, Gauge, GaugeFn, Histogram, HistogramFn, Key, KeyName, Metadata, SharedString, Unit};
use parking_lot::Mutex;

use super::text::{self, Kind};

/// The buckets of a histogram whose name ends in `_seconds`.
const SECONDS: &[f64] =
    &[0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];

/// The buckets of any other histogram.
const AMOUNTS: &[f64] = &[1.0, 10.0, 100.0, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9];

static RECORDER: OnceLock<Recorder> = OnceLock::new();

/// Installs the process's recorder for the `metrics` crate, whose series then show in `/metrics` with the label `cluster`.
///
/// Call it before anything records. It does nothing the second time, or if the program has a recorder of its own.
pub fn install_metrics(cluster_name: &str) {
    let _ = metrics::set_global_recorder(RECORDER.get_or_init(|| Recorder::new(cluster_name)));
}

/// Writes all that has been recorded.
pub(super) fn write(text: &mut String) {
    if let Some(recorder) = RECORDER.get() {
        recorder.write(text);
    }
}

/// Keys sort by name first, so the samples of a series lie together.
type Registry<T> = Mutex<BTreeMap<Key, Arc<T>>>;

#[derive(Default)]
struct Recorder {
    cluster_label: String,
    counters: Registry<AtomicU64>,
    /// Each holds the bits of an `f64`.
    gauges: Registry<AtomicU64>,
    histograms: Registry<Buckets>,
    descriptions: Mutex<BTreeMap<String, SharedString>>,
}

struct Buckets {
    bounds: &'static [f64],
    /// One count for each bound, and a last one for the values above them all.
    counts: Box<[AtomicU64]>,
    /// The bits of an `f64`.
    sum: AtomicU64,
}

impl Buckets {
    fn new(name: &str) -> Self {
        let bounds = if name.ends_with("_seconds") { SECONDS } else { AMOUNTS };
        Self { bounds, counts: (0..=bounds.len()).map(|_| AtomicU64::new(0)).collect(), sum: AtomicU64::new(0) }
    }
}

impl HistogramFn for Buckets {
    fn record(&self, value: f64) {
        self.counts[self.bounds.partition_point(|bound| *bound < value)].fetch_add(1, Relaxed);
        GaugeFn::increment(&self.sum, value);
    }
}

impl Recorder {
    fn new(cluster_name: &str) -> Self {
        Self { cluster_label: text::label("cluster", cluster_name), ..Self::default() }
    }

    fn write(&self, text: &mut String) {
        self.write_each(text, &self.counters, Kind::Counter, |text, name, labels, count| {
            text::write_sample(text, name, labels, count.load(Relaxed) as f64);
        });
        self.write_each(text, &self.gauges, Kind::Gauge, |text, name, labels, bits| {
            text::write_sample(text, name, labels, f64::from_bits(bits.load(Relaxed)));
        });
        self.write_each(text, &self.histograms, Kind::Histogram, |text, name, labels, buckets| {
            let counts: Vec<_> = buckets.counts.iter().map(|count| count.load(Relaxed)).collect();
            text::write_histogram(
                text,
                name,
                labels,
                buckets.bounds,
                &counts,
                f64::from_bits(buckets.sum.load(Relaxed)),
            );
        });
    }

    fn write_each<T>(
        &self,
        text: &mut String,
        registry: &Registry<T>,
        kind: Kind,
        write: fn(&mut String, &str, &str, &T),
    ) {
        let mut last_name = None;
        for (key, value) in registry.lock().iter() {
            let name = text::valid_name(key.name());
            if last_name.replace(key.name()) != Some(key.name()) {
                if let Some(description) = self.descriptions.lock().get(key.name()) {
                    text::write_help(text, &name, description);
                }
                text::write_type(text, &name, kind);
            }
            write(text, &name, &self.labels_of(key), value);
        }
    }

    /// A series' own `cluster` label replaces the broker's.
    fn labels_of(&self, key: &Key) -> String {
        let of_broker = key.labels().all(|label| label.key() != "cluster").then(|| self.cluster_label.clone());
        let own = key.labels().map(|label| text::label(&text::valid_name(label.key()), label.value()));
        of_broker.into_iter().chain(own).collect::<Vec<_>>().join(",")
    }

    fn describe(&self, name: &KeyName, description: SharedString) {
        self.descriptions.lock().insert(name.as_str().to_owned(), description);
    }
}

fn register<T>(registry: &Registry<T>, key: &Key, create: impl FnOnce() -> T) -> Arc<T> {
    registry.lock().entry(key.to_retained()).or_insert_with(|| Arc::new(create())).clone()
}

impl metrics::Recorder for Recorder {
    fn describe_counter(&self, name: KeyName, _: Option<Unit>, description: SharedString) {
        self.describe(&name, description);
    }

    fn describe_gauge(&self, name: KeyName, _: Option<Unit>, description: SharedString) {
        self.describe(&name, description);
    }

    fn describe_histogram(&self, name: KeyName, _: Option<Unit>, description: SharedString) {
        self.describe(&name, description);
    }

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(register::<AtomicU64>(&self.counters, key, AtomicU64::default))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(register::<AtomicU64>(&self.gauges, key, AtomicU64::default))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(register::<Buckets>(&self.histograms, key, || Buckets::new(key.name())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_series_is_written_as_prometheus_reads_it() {
        let recorder = Recorder::new("a\\\"b");
        metrics::with_local_recorder(&recorder, || {
            for change in ["lost", "acquired", "lost"] {
                metrics::counter!("changes_total", "change" => change).increment(1);
            }
            metrics::describe_gauge!("open.files", "Two\nlines");
            metrics::gauge!("open.files").decrement(1.5);
            for seconds in [0.25, 0.5, 60.0] {
                metrics::histogram!("sync_seconds").record(seconds);
            }
        });
        let mut text = String::new();
        recorder.write(&mut text);
        let text = text.replace(r#"cluster="a\\\"b""#, "C");
        let lines: Vec<_> = text.lines().filter(|line| !line.contains(r#"le="0.0"#)).collect();
        let expected = [
            "# TYPE changes_total counter",
            r#"changes_total{C,change="acquired"} 1"#,
            r#"changes_total{C,change="lost"} 2"#,
            r"# HELP open_files Two\nlines",
            "# TYPE open_files gauge",
            "open_files{C} -1.5",
            "# TYPE sync_seconds histogram",
            r#"sync_seconds_bucket{C,le="0.1"} 0"#,
            r#"sync_seconds_bucket{C,le="0.25"} 1"#,
            r#"sync_seconds_bucket{C,le="0.5"} 2"#,
            r#"sync_seconds_bucket{C,le="1"} 2"#,
            r#"sync_seconds_bucket{C,le="2.5"} 2"#,
            r#"sync_seconds_bucket{C,le="10"} 2"#,
            r#"sync_seconds_bucket{C,le="+Inf"} 3"#,
            "sync_seconds_sum{C} 60.75",
            "sync_seconds_count{C} 3",
        ];
        assert_eq!(lines, expected);
    }
}
