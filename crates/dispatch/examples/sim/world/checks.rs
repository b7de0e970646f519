//! The guarantees.

use std::ops::RangeInclusive;

use cursor::Cursor;
use dispatch::{Actions, Allowance, ConsumerId, Delivery, Kind, Read, Status};
use entry::Flags;

use super::events::overlap;
use super::log::Message;
use super::{Dice, Holding, World};

impl<D: Dice> World<D> {
    /// `before` is the dispatcher's cursor from before the poll.
    pub(super) fn check_actions(&mut self, before: &Cursor, mut allowance: Allowance, mut actions: Actions) {
        actions.redelivered.iter().for_each(|offset| self.stored.count_redelivery(*offset));
        for offsets in [&mut actions.redelivered, &mut self.counts_due] {
            offsets.retain(|offset| !self.log.message(*offset).is_doomed(before, self.now));
            offsets.sort_unstable();
        }
        assert_eq!(actions.redelivered, std::mem::take(&mut self.counts_due), "each request counts once");

        for delivery in actions.deliveries {
            assert!(allowance.messages > 0 && allowance.bytes > 0, "only the last delivery overdraws the allowance");
            allowance.messages = allowance.messages.saturating_sub(delivery.cost.into());
            allowance.bytes = allowance.bytes.saturating_sub(delivery.size.into());
            assert!(!before.is_acked(delivery.offset), "{delivery:?} is acked");
            self.check_delivery(delivery);
        }
        for offset in actions.acked {
            let message = self.log.message(offset);
            let may_go = message.is_doomed(&self.stored, self.now) || self.cost(offset) == 0;
            assert!(may_go, "the dispatcher dropped entry {offset}");
            if message.count > 1 {
                let number = self.log.number(offset);
                let ended =
                    |held: &Holding| held.sent < message.count && message.offsets[..held.sent].contains(&offset);
                self.held.extract_if(number..=number, |_, held| ended(held)).for_each(drop);
                self.count("orphan chunks");
            }
            self.stored.ack(offset);
        }
        assert_eq!(self.dispatcher.cursor(), &self.stored, "every change to the cursor is reported");

        for (id, active) in actions.active {
            let told = self.clients.get_mut(&id).expect("a notice is for a member").told_active.replace(active);
            assert_ne!(told, Some(active), "a notice tells of a change");
        }
        let status = self.dispatcher.status(self.now);
        actions.read.into_iter().for_each(|read| self.check_read(read, &status));
        self.check_status(&status);
    }

    fn cost(&self, offset: u64) -> u32 {
        self.stored.unacked_messages(offset, self.log.record(offset).messages)
    }

    fn unacked(&self, client: Option<ConsumerId>) -> u64 {
        self.held.values().filter(|held| client.is_none_or(|id| id == held.client)).map(|held| held.unacked).sum()
    }

    fn has_permits(&self, id: ConsumerId) -> bool {
        self.clients[&id].permits > 0 && !self.clients[&id].paused
    }

    /// Whether a client can be sent a new message.
    fn is_open(&self, id: ConsumerId) -> bool {
        let within = |client, limit: u32| limit == 0 || self.unacked(client) < u64::from(limit);
        self.has_permits(id)
            && (self.is_shared() || self.active == Some(id))
            && within(Some(id), self.config.unacked_per_consumer_max)
            && within(None, self.config.unacked_per_subscription_max)
    }

    fn owner(&self, hash: u16) -> Option<ConsumerId> {
        self.clients
            .iter()
            .find(|(_, client)| client.ranges.iter().any(|range| range.contains(&hash)))
            .map(|(id, _)| *id)
    }

    fn is_draining(&self, hash: u16) -> bool {
        let owner = self.owner(hash);
        let elsewhere = |(number, held): (&usize, &Holding)| {
            self.log.messages[*number].head.key_hash == hash && Some(held.client) != owner
        };
        !self.out_of_order && self.held.iter().any(elsewhere)
    }

    fn is_due(&self, message: &Message) -> bool {
        message.head.deliver_at <= self.now || !self.config.delayed_delivery
    }

    /// Where a message stands in the order. In Key_Shared, a chunked one has no place until it is whole.
    fn place(&self, message: &Message) -> Option<u64> {
        message.offsets.get(if self.kind == Kind::KeyShared { message.count - 1 } else { 0 }).copied()
    }

    /// The messages before `end` that must yet be sent to someone, due or not.
    fn unsent(&self, end: u64) -> impl Iterator<Item = &Message> {
        (self.stored.first_unacked()..end.min(self.log.end())).filter_map(|offset| {
            let message = self.log.message(offset);
            let unsent = !self.stored.is_acked(offset)
                && self.place(message) == Some(offset)
                && !self.held.contains_key(&self.log.number(offset))
                && !message.is_doomed(&self.stored, self.now)
                && self.cost(offset) > 0;
            unsent.then_some(message)
        })
    }

    fn check_delivery(&mut self, delivery: Delivery) {
        let Delivery { consumer, offset, .. } = delivery;
        let record = *self.log.record(offset);
        let number = self.log.number(offset);
        let cost = self.cost(offset);
        let redeliveries = self.stored.redeliveries(offset);
        assert_eq!(
            (delivery.size, delivery.cost, delivery.redeliveries),
            (record.size, cost, redeliveries),
            "{delivery:?} costs what is unacked"
        );
        assert!(cost > 0 && !record.flags.contains(Flags::MARKER), "{delivery:?} has nothing for a consumer");
        assert!(self.has_permits(consumer), "{delivery:?} has no permit");

        let message = &self.log.messages[number];
        let count = message.count;
        if !self.is_shared() {
            assert_eq!(Some(consumer), self.active, "only the active consumer is sent anything");
            assert_eq!(self.next_in_order(), Some(offset), "a single consumer gets everything, in order");
            self.sent_until = offset + 1;
        } else if offset == message.offsets[0] {
            self.check_choice(consumer, message);
            let bits = self.stored.unacked_bits(offset).map_or(u64::MAX, |bits| bits[0]) & ((1 << record.messages) - 1);
            let holding =
                Holding { client: consumer, sent: 1, unacked: if count == 1 { cost.into() } else { 0 }, bits };
            assert!(self.held.insert(number, holding).is_none(), "{delivery:?} is with a consumer already");
            self.served.insert(self.clients[&consumer].priority, consumer);
        } else {
            let holding = self.held.get_mut(&number).expect("a chunk follows the first of its message");
            assert_eq!(
                (holding.client, message.offsets[holding.sent]),
                (consumer, offset),
                "chunks go whole, in order"
            );
            holding.sent += 1;
            holding.unacked = if holding.sent == count { count as u64 } else { 0 };
        }
        self.clients.entry(consumer).and_modify(|client| client.permits -= i64::from(cost));

        let notes = [
            (self.kind == Kind::Exclusive, "deliveries: Exclusive"),
            (self.kind == Kind::Failover, "deliveries: Failover"),
            (self.kind == Kind::Shared, "deliveries: Shared"),
            (self.kind == Kind::KeyShared, "deliveries: Key_Shared"),
            (count > 1, "deliveries of chunks"),
            (record.deliver_at > record.broker_time, "deliveries of delayed entries"),
            (cost < record.messages, "deliveries of partly acked batches"),
        ];
        notes.into_iter().filter(|(happened, _)| *happened).for_each(|(_, what)| self.count(what));
    }

    fn next_in_order(&self) -> Option<u64> {
        (self.sent_until.max(self.stored.first_unacked())..self.log.end()).find(|offset| {
            !self.stored.is_acked(*offset)
                && self.cost(*offset) > 0
                && !self.log.record(*offset).flags.contains(Flags::MARKER)
        })
    }

    /// A Shared or Key_Shared subscription has given `message` to `consumer`.
    fn check_choice(&self, consumer: ConsumerId, message: &Message) {
        let offset = message.head.offset;
        let hash = message.head.key_hash;
        assert!(self.is_open(consumer), "{offset} is past a limit on unacked messages");
        assert!(self.is_due(message), "{offset} is early");
        let rival = |other: &&Message| self.is_due(other) && (self.kind == Kind::Shared || other.head.key_hash == hash);
        let unsent = self.unsent(self.place(message).expect("only a whole message takes a key"));
        let earlier = unsent.filter(rival).find(|other| !self.may_overtake(message, other));
        assert_eq!(earlier.map(|other| other.head.offset), None, "{offset} has overtaken another message");
        if self.kind == Kind::KeyShared {
            assert_eq!(Some(consumer), self.owner(hash), "{offset} goes to its key's owner");
            assert!(!self.is_draining(hash), "two consumers hold the key of {offset}");
        } else {
            let rank = |id: &ConsumerId| {
                let priority = self.clients[id].priority;
                (priority, self.served.get(&priority) >= Some(id), *id)
            };
            let next = self.clients.keys().copied().filter(|id| self.is_open(*id)).min_by_key(rank);
            assert_eq!(Some(consumer), next, "{offset} goes to the best priority, in turn");
        }
    }

    /// Whether `message` may go before an earlier one that is due, but may be waiting to be read again.
    fn may_overtake(&self, message: &Message, earlier: &Message) -> bool {
        let due = |message: &Message| message.head.deliver_at.max(message.head.broker_time);
        self.pages_delays()
            && earlier.head.deliver_at > 0
            && (self.kind == Kind::Shared || earlier.head.deliver_at > due(message))
    }

    fn check_read(&mut self, read: Read, status: &Status) {
        assert_eq!(self.live_tag.replace(read.tag), None, "one read at a time");
        assert!(read.count > 0 && read.from + read.count as u64 <= self.log.end(), "{read:?} is out of range");
        if read.is_repeat {
            assert!(self.pages_delays(), "{read:?} asks for what is in memory");
            self.count("reads of delayed entries");
        } else if status.look_ahead_full {
            assert!(read.count <= 32, "{read:?} is too large for a read past the look-ahead");
            self.count("reads past the look-ahead");
        }
        self.reads.push(read);
    }

    fn check_status(&self, status: &Status) {
        let permits = self.clients.values().map(|client| client.permits);
        assert_eq!(status.permits, permits.sum::<i64>(), "the permit total is the sum over consumers");
        assert!(status.consumers.iter().map(|consumer| &consumer.id).eq(self.clients.keys()));
        assert_eq!(status.active, self.active);
        for (consumer, (id, client)) in status.consumers.iter().zip(&self.clients) {
            assert_eq!(consumer.permits, client.permits, "the permits of {id:?}");
            let expected = (self.kind == Kind::Failover).then_some(self.active == Some(*id));
            assert_eq!(client.told_active, expected, "what {id:?} knows of being active");
            if self.is_shared() {
                assert_eq!(consumer.unacked, self.unacked(Some(*id)), "the unacked messages of {id:?}");
            }
            if status.unacked_limit_since.is_none() {
                assert_eq!(consumer.blocked.is_none(), self.is_open(*id), "whether {id:?} is blocked");
            }
            for draining in &consumer.draining {
                let holder = self.held.get(&self.log.number(draining.behind)).map(|holding| holding.client);
                assert_eq!((holder, self.log.record(draining.behind).key_hash), (Some(*id), draining.hash));
                assert!(self.is_draining(draining.hash), "{draining:?} has nothing to wait for");
            }
        }
    }

    /// After a poll that has no more to do.
    pub(super) fn check_nothing_is_stuck(&mut self) {
        let status = self.dispatcher.status(self.now);
        let deadline = self.dispatcher.next_deadline();
        let open: Vec<ConsumerId> = self.clients.keys().copied().filter(|id| self.is_open(*id)).collect();
        assert!(deadline.is_none_or(|deadline| deadline > self.now), "a deadline in the past would spin");
        if !open.is_empty() && status.unread > 0 && self.live_tag.is_none() {
            let backoff = status.backoff.expect("with permits and unread entries, there is a read or a backoff");
            assert!(deadline.is_some_and(|deadline| deadline <= backoff.until), "a backoff sets a deadline");
            assert!(backoff.until <= self.now + self.config.backoff_max.as_millis() as u64);
            let full = self.kind == Kind::KeyShared && status.waiting >= self.config.look_ahead.max(1);
            assert!(full || self.read_failed || status.memory_tight, "{backoff:?} has no cause");
        }
        if self.is_shared() {
            self.check_what_waits(&status, &open, deadline);
        } else {
            assert!(self.next_in_order().is_none_or(|next| next >= status.read_position), "an entry was passed over");
        }
    }

    fn check_what_waits(&mut self, status: &Status, open: &[ConsumerId], deadline: Option<u64>) {
        let mut waiting = 0;
        let mut delayed = 0;
        let mut draining = false;
        // Delayed entries may wait for a read, which is made only when a consumer could take one.
        let may_await_read =
            self.pages_delays() && (open.is_empty() || self.live_tag.is_some() || status.backoff.is_some());
        for message in self.unsent(status.read_position) {
            let offset = message.head.offset;
            let hash = message.head.key_hash;
            if !self.is_due(message) {
                let is_timed = deadline.is_some_and(|deadline| deadline <= message.head.deliver_at);
                assert!(is_timed || may_await_read, "{offset} would be late");
                delayed += 1;
                continue;
            }
            waiting += 1;
            if may_await_read && message.head.deliver_at > 0 {
                continue;
            }
            if self.kind == Kind::Shared {
                assert!(open.is_empty(), "{offset} could be sent, but waits");
            } else if self.owner(hash).is_some_and(|owner| open.contains(&owner)) {
                assert!(self.is_draining(hash), "{offset} could be sent, but waits");
                draining = true;
            }
        }
        // The dispatcher may still keep what the model has written off.
        let looked_at = self.stored.first_unacked()..status.read_position.min(self.log.end());
        let doomed =
            |offset: &u64| self.log.message(*offset).is_doomed(&self.stored, self.now) || self.cost(*offset) == 0;
        let slack = looked_at.filter(|offset| !self.stored.is_acked(*offset)).filter(doomed).count() as u64;
        let parked = status.waiting + status.delayed;
        assert!((waiting + delayed..=waiting + delayed + slack).contains(&parked), "{parked} wait or are delayed");
        if !may_await_read {
            assert!((waiting..=waiting + slack).contains(&status.waiting), "{waiting} wait, not {}", status.waiting);
            assert!(
                (delayed..=delayed + slack).contains(&status.delayed),
                "{delayed} are delayed, not {}",
                status.delayed
            );
        }

        for (number, holding) in &self.held {
            let next = self.log.messages[*number].offsets.get(holding.sent);
            if let Some(next) = next.filter(|next| **next < status.read_position && !self.stored.is_acked(**next)) {
                assert!(!self.has_permits(holding.client), "the chunk {next} could be sent, but waits");
            }
        }
        if draining {
            self.count("waits for a draining hash");
        }
    }

    /// After `changed` has joined or left: shares are equal, and hashes moved only to it or from it.
    pub(super) fn check_assignment(&mut self, changed: ConsumerId) {
        let size = |ranges: &[RangeInclusive<u16>]| ranges.iter().map(ExactSizeIterator::len).sum::<usize>();
        let status = self.dispatcher.status(self.now);
        let members = self.clients.len();
        let Some(keys) = status.keys else { return };
        let joined = self.clients.contains_key(&changed);
        assert_eq!(size(&keys.unowned) + status.consumers.iter().map(|one| size(&one.ranges)).sum::<usize>(), 1 << 16);
        for (consumer, client) in status.consumers.into_iter().zip(self.clients.values_mut()) {
            let before = size(&client.ranges);
            let after = size(&consumer.ranges);
            let kept: usize = client.ranges.iter().flat_map(|a| consumer.ranges.iter().map(|b| overlap(a, b))).sum();
            if self.sticky {
                assert_eq!((kept, after), (before, before), "sticky ranges stay as they were asked for");
            } else {
                assert!(after == 65536 / members || after == 65536usize.div_ceil(members), "shares are equal");
                assert!(consumer.id == changed || kept == if joined { after } else { before }, "too many hashes moved");
            }
            client.ranges = consumer.ranges;
        }
    }
}
