//! One consumer's queued deliveries, paired with their payloads as its sink takes them.

use std::collections::VecDeque;

use cursor::Cursor;
use dispatch::Delivery;
use entry::Run;

use super::reads::Fetched;
use crate::Message;
use crate::tail::Tail;

/// The messages for a [`Sink`](crate::Sink). Each one that it takes counts as sent.
pub struct Outgoing<'a> {
    pub(super) queued: &'a mut VecDeque<Delivery>,
    pub(super) cursor: &'a Cursor,
    pub(super) epoch: Option<u64>,
    pub(super) tail: &'a Tail,
    pub(super) fetched: Option<&'a Fetched>,
    /// Entries below this must come from the compacted copy, and not from the tail.
    pub(super) horizon: u64,
    /// The run of the last message, which most likely has the next one too.
    pub(super) current: Option<&'a Run>,
    pub(super) outcome: Outcome,
}

/// What a sink took.
#[derive(Default)]
pub(super) struct Outcome {
    pub(super) entries: u64,
    pub(super) messages: u64,
    pub(super) bytes: u64,
    /// Entries that were acked, or compacted away, while they were queued. The consumer will never see them.
    pub(super) withdrawn: Vec<u64>,
    /// The permits that were debited for what was not sent after all.
    pub(super) refund: u32,
}

impl<'a> Outgoing<'a> {
    /// Whether nothing more is queued.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queued.is_empty()
    }

    /// The sizes of the entries that are queued, for a sink that makes room for them first.
    pub fn sizes(&self) -> impl Iterator<Item = usize> {
        self.queued.iter().map(|delivery| delivery.size as usize)
    }

    #[inline]
    fn locate(&self, offset: u64) -> Option<(&'a Run, usize)> {
        let within = |run: &'a Run| Some((run, run.position(offset)?));
        self.current.and_then(within).or_else(|| {
            let cached = self.tail.runs_from(offset).next().filter(|_| offset >= self.horizon);
            cached.or_else(|| self.fetched?.run_of(offset)).and_then(within)
        })
    }
}

impl<'a> Iterator for Outgoing<'a> {
    type Item = Message<'a>;

    /// It ends early at a delivery whose payload has to be read.
    #[inline]
    fn next(&mut self) -> Option<Message<'a>> {
        loop {
            let delivery = *self.queued.front()?;
            let offset = delivery.offset;
            let is_acked = self.cursor.is_acked(offset);
            let Some((run, position)) = self.locate(offset).filter(|_| !is_acked) else {
                if !is_acked && !self.fetched.is_some_and(|fetched| fetched.was_asked(offset)) {
                    return None;
                }
                self.queued.pop_front();
                self.outcome.withdrawn.push(offset);
                self.outcome.refund = self.outcome.refund.saturating_add(delivery.cost);
                continue;
            };
            self.queued.pop_front();
            self.current = Some(run);
            let entry = run.payload(position);
            let (cost, unacked_bits) = delivery.settle(self.cursor, &run.records()[position]);
            self.outcome.refund = self.outcome.refund.saturating_add(delivery.cost - cost);
            self.outcome.entries += 1;
            self.outcome.messages += u64::from(cost);
            self.outcome.bytes += entry.len() as u64;
            let redeliveries = delivery.redeliveries;
            return Some(Message { offset, entry, buffer: run.data(), unacked_bits, redeliveries, epoch: self.epoch });
        }
    }
}
