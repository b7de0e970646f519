//! Turns state into actions.
//!
//! Each step takes the first of these that can move: a chunk of a message that is under way, a waiting entry, a record
//! that has not been looked at. Nothing depends on being woken: a poll looks at what is true now.

use std::ops::Range;

use entry::{Flags, Record};
use permits::Cost;

use crate::consumers::Slot;
use crate::in_flight::Held;
use crate::send_times::SentAt;
use crate::waiting::{Entry, Weight};
use crate::{Actions, Allowance, Delivery, Dispatcher};

/// The most entries that one poll handles, so that acks and other subscriptions get their turn.
const STEPS_MAX: u32 = 4096;

/// One poll.
pub(crate) struct Turn<'a> {
    pub(crate) now: u64,
    allowance: Allowance,
    deliveries: &'a mut Vec<Delivery>,
}

impl Turn<'_> {
    #[inline]
    fn is_spent(&self) -> bool {
        self.allowance.messages == 0 || self.allowance.bytes == 0
    }
}

enum Step {
    Chunk(Slot),
    Waiting,
    Record,
}

impl Dispatcher {
    /// Does a bounded amount of work, and adds to `actions` what the caller must do. Returns `true` if it stopped for the
    /// allowance or for that bound, and should be called again.
    pub fn poll(&mut self, now: u64, allowance: Allowance, actions: &mut Actions) -> bool {
        self.give_notices(&mut actions.active);
        let more = self.work(&mut Turn { now, allowance, deliveries: &mut actions.deliveries });
        if !more {
            if self.unread().is_empty() {
                self.expire_chunks(now);
            }
            self.plan_read(now, actions);
        }
        self.waiting.tidy(&self.cursor);
        self.consumers.stamp_newly_blocked(now);
        self.unacked_limit_since = self.at_subscription_limit().then(|| self.unacked_limit_since.unwrap_or(now));
        self.take_changes(actions);
        more
    }

    /// Adds to `actions` the acks and redelivery counts that have yet to be stored. A poll does this too.
    #[inline]
    pub fn take_changes(&mut self, actions: &mut Actions) {
        if !(self.acked.is_empty() && self.redelivered.is_empty()) {
            actions.acked.extend(std::mem::take(&mut self.acked));
            actions.redelivered.extend(std::mem::take(&mut self.redelivered));
        }
    }

    /// When to poll again if nothing else happens. Ask after a poll that returned `false`.
    pub fn next_deadline(&self) -> Option<u64> {
        let backoff = self.reader.backoff().filter(|_| self.wants_read()).map(|backoff| backoff.until);
        let expiry = self.chunks.next_expiry().filter(|_| self.unread().is_empty());
        [self.delays.next_due().map(|due| self.monotonic_time(due)), backoff, expiry].into_iter().flatten().min()
    }

    fn work(&mut self, turn: &mut Turn<'_>) -> bool {
        // All that is due joins the waiting before any of it is sent, so that it goes in publish order.
        let (due_by, mut steps) = (if self.config.delayed_delivery { self.wall_time(turn.now) } else { u64::MAX }, 0);
        while let Some(entry) = self.delays.pop_due(due_by) {
            self.waiting.push(entry);
            steps += 1;
            if steps == STEPS_MAX {
                return true;
            }
        }
        while let Some(step) = self.next_step() {
            if steps == STEPS_MAX || turn.is_spent() {
                return true;
            }
            steps += 1;
            match step {
                Step::Chunk(slot) => self.send_chunk(slot, turn),
                Step::Waiting => {
                    if let Some((slot, entry)) = self.waiting.pop(&self.cursor) {
                        self.assign(slot, entry, turn);
                    }
                }
                Step::Record => {
                    if let Some(record) = self.reader.next_record() {
                        self.look_at(&record, turn);
                    }
                }
            }
        }
        false
    }

    #[inline]
    fn next_step(&mut self) -> Option<Step> {
        if let Some(slot) = self.next_chunk_receiver() {
            return Some(Step::Chunk(slot));
        }
        if !self.can_send() {
            self.reader.note_stall();
            return None;
        }
        if self.waiting.can_pop() {
            return Some(Step::Waiting);
        }
        if self.look_ahead_left() == 0 {
            self.reader.stop_at_window();
        }
        self.reader.has_records().then_some(Step::Record)
    }

    #[inline]
    fn look_at(&mut self, record: &Record, turn: &mut Turn<'_>) {
        self.expire_chunks(self.monotonic_time(record.broker_time).min(turn.now));
        if self.cursor.is_acked(record.offset) {
            return;
        }
        let entry = Entry { offset: record.offset, hash: record.key_hash, item: Weight::of(record) };
        if record.flags.contains(Flags::MARKER) {
            self.discard(entry.offset);
        } else if let Some(slot) = self.consumers.active {
            if self.passes_filter(entry.hash)
                && let Some(cost) = self.cost(entry)
            {
                self.send_times.note(entry.offset, turn.now, self.cursor.first_unacked());
                self.send(slot, entry.offset, entry.item.size(), cost, turn);
            }
        } else if let Some(chunk) = record.chunk.filter(|chunk| chunk.count > 1) {
            self.look_at_chunk(record, chunk, turn);
        } else {
            self.route(entry, record.deliver_at, turn);
        }
    }

    /// Sends a new entry of a Shared or Key_Shared subscription, or parks it.
    #[inline]
    pub(crate) fn route(&mut self, entry: Entry, deliver_at: u64, turn: &mut Turn<'_>) {
        if deliver_at > self.wall_time(turn.now) && self.config.delayed_delivery {
            self.delays.insert(deliver_at, entry);
        } else if let Some(keys) = self.waiting.keys_mut() {
            if let Some(&slot) = keys.offer(entry) {
                self.assign(Some(slot), entry, turn);
            }
        } else {
            self.assign(None, entry, turn);
        }
    }

    /// Gives an entry to its key's consumer, or else to the next in turn.
    #[inline]
    fn assign(&mut self, slot: Option<Slot>, entry: Entry, turn: &mut Turn<'_>) {
        let Some(cost) = self.cost(entry) else { return self.waiting.release(entry.hash) };
        let Some(slot) = slot.or_else(|| self.consumers.selector.select(|_| true).copied()) else {
            return self.waiting.push(entry);
        };
        if let Some(first) = self.chunks.message_of(entry.offset) {
            return self.assign_chunks(slot, first);
        }
        let held =
            Held { slot, unacked: cost.get(), hash: entry.hash, weight: entry.item, sent: SentAt::new(turn.now) };
        self.in_flight.insert(entry.offset, held);
        self.consumers[slot].held += 1;
        self.add_unacked(slot, cost.get());
        self.send(slot, entry.offset, entry.item.size(), cost, turn);
    }

    /// What it costs to send an entry. One with no unacked message left is acked instead.
    #[inline]
    fn cost(&mut self, entry: Entry) -> Option<Cost> {
        let messages = entry.item.messages();
        let unacked = self.cursor.unacked_messages(entry.offset, messages);
        if unacked == 0 && self.chunks.message_of(entry.offset).is_none() {
            self.discard(entry.offset);
            return None;
        }
        Some(Cost::of_batch(messages, messages - unacked))
    }

    /// The only place where a delivery is made, and the only one where permits are spent.
    #[inline]
    pub(crate) fn send(&mut self, slot: Slot, offset: u64, size: u32, cost: Cost, turn: &mut Turn<'_>) {
        if self.consumers.permits.debit(&slot, cost).is_none_or(|balance| balance <= 0) {
            self.refresh(slot);
        }
        let (consumer, cost, redeliveries) = (self.consumers[slot].id, cost.get(), self.cursor.redeliveries(offset));
        turn.deliveries.push(Delivery { consumer, offset, size, cost, redeliveries });
        turn.allowance.messages = turn.allowance.messages.saturating_sub(cost.into());
        turn.allowance.bytes = turn.allowance.bytes.saturating_sub(size.into());
        self.counters.messages += u64::from(cost);
        self.counters.bytes += u64::from(size);
        self.reader.note_dispatch();
    }

    /// From the first unacked entry that has not been looked at, to the end.
    fn unread(&self) -> Range<u64> {
        let position = self.reader.position();
        (if position < self.end { self.cursor.next_unacked(position) } else { position })..self.end
    }

    pub(crate) fn wants_read(&self) -> bool {
        self.can_send() && !self.unread().is_empty()
    }

    fn plan_read(&mut self, now: u64, actions: &mut Actions) {
        let left = self.look_ahead_left();
        let wanted = self.wants_read().then(|| (self.unread(), self.consumers.permits.available().min(left)));
        if let Some(read) = self.reader.plan(now, left == 0, wanted) {
            self.counters.reads += 1;
            self.counters.backoffs += u64::from(self.reader.is_paced());
            actions.read = Some(read);
        }
    }
}
