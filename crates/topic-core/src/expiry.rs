//! Expiring entries, for TTL or for an operator.
//!
//! A delayed entry ages from when it is due, so an expiry reads the index a page at a time, and spares those.

use std::ops::Range;

use entry::Record;
use rustc_hash::FxHashMap;

use crate::context::Context;
use crate::subscriptions::Subscriptions;
use crate::time::Deadline;
use crate::{Host, Job, ReadError, Refusal, SubscriptionId};

/// Who waits for an expiry.
pub(crate) enum Origin<H: Host> {
    /// TTL, in this round of [`Aging`](crate::aging::Aging).
    Ttl(u64),
    Caller(H::Reply),
}

pub(crate) struct Expiry<H: Host> {
    pub(crate) origin: Origin<H>,
    pub(crate) subscriptions: Vec<SubscriptionId>,
    /// The entries that are old enough, and have not been looked at.
    pub(crate) range: Range<u64>,
    /// An entry that is delayed until this wall-clock time or later is spared.
    pub(crate) due_before: u64,
    /// The wall-clock time at which the first entry that was spared is due.
    pub(crate) spared_due: Deadline,
}

/// An expiry that has ended, and how.
pub(crate) type Ended<H> = (Expiry<H>, Result<(), Refusal>);

/// The expiries that wait for a page.
pub(crate) struct Expiries<H: Host> {
    running: FxHashMap<u64, Expiry<H>>,
    next_id: u64,
}

impl<H: Host> Expiries<H> {
    pub(crate) fn new() -> Self {
        Self { running: FxHashMap::default(), next_id: 0 }
    }

    /// Reads an expiry's next page, or gives the expiry back if it has nothing more to look at.
    pub(crate) fn run(
        &mut self,
        context: &mut Context<H>,
        subscriptions: &Subscriptions<H>,
        mut expiry: Expiry<H>,
    ) -> Option<Ended<H>> {
        let oldest = subscriptions.first_unacked(expiry.subscriptions.iter().copied()).unwrap_or(u64::MAX);
        expiry.range = expiry.range.start.max(oldest)..expiry.range.end.min(context.end());
        // A stretch in which every entry would be spared need not be read.
        let all_spared = |offset| subscriptions.summaries().first_due(offset).filter(|due| *due >= expiry.due_before);
        while !expiry.range.is_empty()
            && let Some(due) = all_spared(expiry.range.start)
        {
            expiry.spared_due.include(due);
            expiry.range.start = (expiry.range.start + 1).next_multiple_of(delays::STRETCH);
        }
        if expiry.range.is_empty() {
            return Some((expiry, Ok(())));
        }
        self.next_id += 1;
        context.start_job(Job::Scan { id: self.next_id, from: expiry.range.start });
        self.running.insert(self.next_id, expiry);
        None
    }

    pub(crate) fn finish_scan(
        &mut self,
        context: &mut Context<H>,
        subscriptions: &mut Subscriptions<H>,
        id: u64,
        result: Result<Vec<Record>, ReadError>,
    ) -> Option<Ended<H>> {
        let mut expiry = self.running.remove(&id)?;
        let Range { start, end } = expiry.range;
        let (records, through) = match result {
            Ok(records) => {
                let through = records.last().map_or(end, |last| last.offset + 1);
                (records, through)
            }
            // Entries that are old enough, and can never be read, expire with the others.
            Err(error) => match error.damaged.iter().find(|damaged| damaged.end > start) {
                Some(damaged) => (Vec::new(), damaged.end),
                None => return Some((expiry, Err(Refusal::Storage(error.cause)))),
            },
        };
        let through = through.min(end);
        let mut ranges = Vec::new();
        let mut from = start;
        for spared in records.iter().filter(|record| record.offset < through && record.deliver_at >= expiry.due_before)
        {
            expiry.spared_due.include(spared.deliver_at);
            ranges.push(from..spared.offset);
            from = spared.offset + 1;
        }
        ranges.push(from..through);
        ranges.retain(|range| !range.is_empty());
        expiry.subscriptions.iter().for_each(|&id| subscriptions.skip(context, id, &ranges, true));
        expiry.range.start = through;
        self.run(context, subscriptions, expiry)
    }

    /// Gives up all expiries, and gives the requests that are owed an answer.
    pub(crate) fn abandon(&mut self) -> impl Iterator<Item = H::Reply> {
        self.running.drain().filter_map(|(_, expiry)| match expiry.origin {
            Origin::Caller(reply) => Some(reply),
            Origin::Ttl(_) => None,
        })
    }
}
