//! Prints an experiment's figures as they come, and remembers the goals that were missed.

use std::cell::RefCell;
use std::fmt::Display;
use std::time::Duration;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;

use crate::load::Latency;

/// What a well-behaved client's 99th percentile must stay under, whatever else the broker is doing.
pub(super) const P99_MS_MAX: f64 = 100.0;

/// Times of up to an hour.
pub(super) struct Times(Histogram<u64>);

impl Default for Times {
    fn default() -> Self {
        Self(Histogram::new_with_max(3_600_000_000, 3).expect("the bounds are valid"))
    }
}

impl Times {
    pub(super) fn record(&mut self, time: Duration) {
        self.0.saturating_record(time.as_micros() as u64);
    }

    pub(super) fn summary(&self) -> Latency {
        Latency::of(&self.0)
    }
}

#[derive(Default)]
pub(super) struct Figures {
    missed: RefCell<Vec<String>>,
}

impl Figures {
    pub(super) fn show(&self, name: &str, value: impl Display) {
        println!("{name}: {value}");
    }

    pub(super) fn time(&self, name: &str, time: Duration) {
        self.show(name, format_args!("{:.2} s", time.as_secs_f64()));
    }

    pub(super) fn at_most(&self, name: &str, value: f64, goal: f64, unit: &str) {
        let is_met = value <= goal;
        let verdict = if is_met { "met" } else { "MISSED" };
        self.show(name, format_args!("{value:.1} {unit} (goal: at most {goal:.0}; {verdict})"));
        if !is_met {
            self.missed.borrow_mut().push(name.into());
        }
    }

    pub(super) fn times(&self, name: &str, times: &Times) {
        let Latency { p50_ms, p99_ms, max_ms } = times.summary();
        let count = times.0.len();
        self.show(name, format_args!("median {p50_ms:.1} ms, p99 {p99_ms:.1} ms, longest {max_ms:.1} ms, of {count}"));
    }

    /// Shows the times, and holds their 99th percentile to [`P99_MS_MAX`].
    pub(super) fn latency(&self, name: &str, times: &Times) {
        self.times(name, times);
        self.at_most(&format!("{name}, p99"), times.summary().p99_ms, P99_MS_MAX, "ms");
    }

    /// Shows a part of an experiment that failed, while the others go on.
    pub(super) fn failure(&self, name: &str, error: &anyhow::Error) {
        self.show(name, format_args!("FAILED: {error:#}"));
        self.missed.borrow_mut().push(name.into());
    }

    pub(super) fn verdict(self) -> Result<()> {
        let missed = self.missed.into_inner();
        ensure!(missed.is_empty(), "missed: {}", missed.join("; "));
        Ok(())
    }
}
