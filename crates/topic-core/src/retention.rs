//! Trimming the log to the lowest offset that anything holds, after a grace period in which a consumer can seek back.

use std::collections::VecDeque;

use crate::context::Context;
use crate::time::millis;
use crate::{Host, Log};

#[derive(Debug, Default)]
pub(crate) struct Retention {
    /// Each height that the lowest hold has reached within the grace period, with the time at which it did.
    heights: VecDeque<(u64, u64)>,
    /// Nothing has held the entries below this for the whole grace period.
    released: u64,
}

impl Retention {
    /// Drops the entries that have been below `lowest_hold` for the grace period, and are below `retained_from`.
    pub(crate) fn trim<H: Host>(&mut self, context: &mut Context<H>, lowest_hold: u64, retained_from: u64) {
        let now = context.time();
        let grace = millis(context.policies.retention_grace);
        self.released = self.released.min(lowest_hold);
        self.heights.iter_mut().for_each(|(_, height)| *height = lowest_hold.min(*height));
        if lowest_hold > self.heights.back().map_or(self.released, |&(_, height)| height) {
            self.heights.push_back((now, lowest_hold));
        }
        while let Some((_, height)) = self.heights.pop_front_if(|(time, _)| time.saturating_add(grace) <= now) {
            self.released = height;
        }
        if let Some(&(time, _)) = self.heights.front() {
            context.schedule_upkeep_at(time.saturating_add(grace));
        }
        let first = self.released.min(retained_from);
        assert!(first <= lowest_hold.min(context.end()), "a trim never passes a hold");
        if first > context.log.first() {
            context.log.trim(first);
        }
    }
}
