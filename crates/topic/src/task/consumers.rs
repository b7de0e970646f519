//! Consumers coming and going, and their requests.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;

use dispatch::{Allowance, ConsumerId, Delivery, Join, Kind};
use protocol::{ServerError, reply};

use super::durability::{Farewell, Promise};
use super::{SubscriptionId, Task};
use crate::client::{Attaching, Tether};
use crate::error::Refusal;
use crate::ids::NO_MESSAGE;
use crate::meter::{Meter, Traffic};
use crate::rate::Bucket;
use crate::reply::Reply;
use crate::{Client, ConsumerRequest, Error, LastMessage, Position, Properties, clock};

pub(super) struct ConsumerState {
    pub(super) link: Tether,
    /// Paid for with permits, and waiting for their payloads or for room in the outbox.
    pub(super) queued: VecDeque<Delivery>,
    /// Its outbox is full.
    pub(super) paused: bool,
    pub(super) epoch: Option<u64>,
    pub(super) read_compacted: bool,
    auto_consume: bool,
    pub(super) told_of_end: bool,
    pub(super) since: u64,
    pub(super) metadata: Properties,
    pub(super) sent: Traffic,
    pub(super) entries_sent: u64,
    pub(super) acked: Meter,
    pub(super) redelivered: Meter,
    pub(super) last_flow: u64,
}

/// How often each consumer has subscribed lately, and when it last did.
#[derive(Default)]
pub(super) struct SubscribeRates(HashMap<(IpAddr, String, u64), (Bucket, u64)>);

impl SubscribeRates {
    /// True while any is left.
    pub(super) fn forget_before(&mut self, time: u64) -> bool {
        self.0.retain(|_, (_, used_at)| *used_at >= time);
        !self.0.is_empty()
    }
}

impl Task {
    pub(crate) fn attach_consumer(&mut self, attaching: Attaching<ConsumerRequest>) {
        let request = &attaching.request;
        let start = match (request.rollback.filter(|rollback| !rollback.is_zero()), request.start_message_id) {
            (Some(rollback), _) => Position::Time(self.now.saturating_sub(clock::millis(rollback))),
            // A reader that asks for the latest message leaves the start to the initial position, as in Pulsar.
            (None, Some(id)) if !request.durable && self.ids().first_from(id) <= self.end => Position::At(id),
            _ => request.initial_position.clone(),
        };
        self.resolve(start, |task, start| {
            if !attaching.link.is_closed() {
                match start.map_err(Refusal::from).and_then(|start| task.join(&attaching, &start)) {
                    Ok(id) => task.welcome(id, attaching),
                    Err(refusal) => attaching.refuse(refusal),
                }
            }
        });
    }

    /// Calls `then` with a position that is not a time: at once, or when the log has been searched.
    fn resolve(&mut self, position: Position, then: impl FnOnce(&mut Task, Result<Position, Error>) + Send + 'static) {
        match self.handle.upgrade() {
            Some(topic) if matches!(position, Position::Time(_)) => {
                self.start_job(async move { topic.resolve(position).await }, then);
            }
            _ => then(self, Ok(position)),
        }
    }

    fn join(&mut self, attaching: &Attaching<ConsumerRequest>, start: &Position) -> Result<SubscriptionId, Refusal> {
        let request = &attaching.request;
        self.touch();
        self.admit_consumer(&attaching.link.client, request)?;
        let id = match self.find(&request.subscription) {
            Ok(id) => id,
            Err(missing) if request.durable && !self.policies.auto_subscription_creation => return Err(missing.into()),
            Err(_) => {
                let cursor = self.cursor_at(start, request.read_compacted);
                self.create_subscription(&request.subscription, cursor, Properties::new(), request.durable)?
            }
        };
        let mut join = Join::new(ConsumerId(attaching.link.id), request.kind, &request.name);
        (join.priority, join.sticky, join.out_of_order) =
            (request.priority, request.sticky.clone(), request.out_of_order);
        let subscription = self.subscriptions.get_mut(&id).ok_or(Error::Closed)?;
        if let Err(error) = subscription.dispatcher.join(join) {
            self.remove_if_abandoned(id);
            let code = if error.is_assignment() { ServerError::ConsumerAssignError } else { ServerError::ConsumerBusy };
            return Err(Refusal::new(code, error.to_string()));
        }
        (subscription.kind, subscription.kept_until) = (Some(request.kind), 0);
        if subscription.properties.is_empty() && !request.subscription_properties.is_empty() {
            self.set_properties(id, request.subscription_properties.clone());
        }
        Ok(id)
    }

    fn admit_consumer(&mut self, client: &Client, request: &ConsumerRequest) -> Result<(), Refusal> {
        let forbid = |text: &str| Err(Refusal::new(ServerError::NotAllowedError, text));
        let rate = self.policies.subscribe_rate;
        if rate.messages > 0 {
            let key = (client.address.ip(), request.name.clone(), request.consumer_id);
            let (bucket, used_at) = self.subscribe_rates.0.entry(key).or_insert_with(|| (Bucket::new(rate), 0));
            let mut allowance = Allowance::UNLIMITED;
            bucket.set_rate(rate);
            bucket.limit(self.now, &mut allowance);
            if allowance.messages == 0 {
                return forbid("Subscribe limited by subscribe rate limit per consumer.");
            }
            bucket.spend(1, 0);
            *used_at = self.now;
        }
        if request.read_compacted && !(self.is_persistent() && matches!(request.kind, Kind::Exclusive | Kind::Failover))
        {
            return forbid("readCompacted only allowed on failover or exclusive subscriptions of persistent topics");
        }
        let existing = self.subscription(&request.subscription).ok();
        match existing.filter(|_| self.is_persistent()).map(|subscription| subscription.stored.is_some()) {
            Some(true) if !request.durable => return forbid("Durable subscription with the same name already exists."),
            Some(false) if request.durable => {
                return forbid("NonDurable subscription with the same name already exists.");
            }
            _ => {}
        }
        let in_subscription = existing.map_or(0, |subscription| subscription.consumers.len());
        for (what, count, limit) in [
            ("Topic", self.consumers.len(), self.policies.consumers_max),
            ("Subscription", in_subscription, self.policies.consumers_per_subscription_max),
        ] {
            if limit > 0 && count >= limit as usize {
                return Err(Refusal::new(
                    ServerError::ConsumerBusy,
                    format!("{what} reached max consumers limit of {limit}"),
                ));
            }
        }
        Ok(())
    }

    fn welcome(&mut self, id: SubscriptionId, Attaching { link, reply, request }: Attaching<ConsumerRequest>) {
        let Some(subscription) = self.subscriptions.get_mut(&id) else { return };
        let consumer_id = ConsumerId(link.id);
        let consumer = ConsumerState {
            link,
            queued: VecDeque::new(),
            paused: false,
            epoch: request.epoch.filter(|_| subscription.is_single()),
            read_compacted: request.read_compacted,
            auto_consume: request.auto_consume,
            told_of_end: false,
            since: self.now,
            metadata: request.metadata,
            sent: Traffic::default(),
            entries_sent: 0,
            acked: Meter::default(),
            redelivered: Meter::default(),
            last_flow: 0,
        };
        subscription.consumers.insert(consumer_id, consumer);
        subscription.stir(id, &mut self.stirred);
        self.consumers.insert(consumer_id, id);
        self.succeed_when_durable(reply);
    }

    pub(crate) fn confirm_consumer(&mut self, consumer: ConsumerId, reply: Reply) {
        if self.consumers.contains_key(&consumer) {
            self.succeed_when_durable(reply);
        } else {
            reply.refuse(Refusal::new(ServerError::ServiceNotReady, "Consumer is not ready"));
        }
    }

    /// The client has closed it, or is gone.
    pub(crate) fn detach_consumer(&mut self, consumer: ConsumerId) {
        self.remove_consumer(consumer);
    }

    /// Disconnects the consumers for which `chosen` is true, given their connection and their subscription's name.
    pub(super) fn disconnect_consumers(&mut self, id: SubscriptionId, chosen: impl Fn(&Client, &str) -> bool) {
        let Some(subscription) = self.subscriptions.get(&id) else { return };
        let consumers = subscription.consumers.iter();
        let consumers = consumers.filter(|(_, consumer)| chosen(&consumer.link.client, &subscription.name));
        for consumer in consumers.map(|(&consumer, _)| consumer).collect::<Vec<_>>() {
            let Some(link) = self.remove_consumer(consumer) else { continue };
            let (outbox, wire_id) = (link.client.outbox.clone(), link.wire_id);
            self.promises.push(Promise::Farewell(Farewell { outbox, wire_id, write: reply::close_consumer }));
        }
    }

    pub(crate) fn is_unused(&self) -> bool {
        let mut consumers = self.subscriptions.values().flat_map(|subscription| subscription.consumers.values());
        self.log.first() == self.log.end() && self.producers.by_id.is_empty() && consumers.all(|each| each.auto_consume)
    }

    pub(crate) fn disconnect_named(
        &mut self,
        subscription: &str,
        name: &str,
        address: Option<&str>,
    ) -> Result<usize, Error> {
        let id = self.find(subscription)?;
        let subscription = &self.subscriptions[&id];
        let mut chosen = subscription.dispatcher.status(self.now).consumers;
        let address_of = |id| subscription.consumers[&id].link.client.address.to_string();
        chosen.retain(|each| each.name == name && address.is_none_or(|address| address_of(each.id) == address));
        if chosen.is_empty() {
            return Err(Error::ConsumerNotFound(name.into()));
        } else if chosen.len() > 1 && address.is_none() {
            return Err(Error::NotAllowed(format!("{} consumers are named {name:?}: give an address", chosen.len())));
        }
        for consumer in &chosen {
            let Some(link) = self.remove_consumer(consumer.id) else { continue };
            let (outbox, wire_id) = (link.client.outbox.clone(), link.wire_id);
            self.promises.push(Promise::Farewell(Farewell { outbox, wire_id, write: reply::close_consumer }));
        }
        Ok(chosen.len())
    }

    fn remove_consumer(&mut self, consumer: ConsumerId) -> Option<Tether> {
        let id = self.consumers.remove(&consumer)?;
        let subscription = self.subscriptions.get_mut(&id)?;
        let state = subscription.consumers.remove(&consumer)?;
        subscription.dispatcher.leave(consumer);
        subscription.idle_since = self.now;
        subscription.stir(id, &mut self.stirred);
        self.remove_if_abandoned(id);
        self.note_client_left();
        Some(state.link)
    }

    /// Removes a reader's subscription that nobody is coming back to.
    pub(super) fn remove_if_abandoned(&mut self, id: SubscriptionId) {
        if let Some(subscription) = self.subscriptions.get(&id)
            && subscription.stored.is_none()
            && subscription.consumers.is_empty()
            && subscription.kept_until <= self.now
        {
            self.remove_subscription(id);
        }
    }

    pub(crate) fn seek_for(&mut self, consumer: ConsumerId, position: Position, reply: Reply) {
        let Some(&id) = self.consumers.get(&consumer) else { return reply.refuse(consumer_not_found()) };
        if !self.is_persistent() {
            return reply.refuse(Error::NotAllowed("Seek is not allowed on a non-persistent topic".into()));
        }
        self.resolve(position, move |task, position| match position {
            Ok(position) => {
                task.seek(id, &position);
                task.succeed_when_durable(reply);
            }
            Err(error) => reply.refuse(error),
        });
    }

    pub(crate) fn unsubscribe(&mut self, consumer: ConsumerId, force: bool, reply: Reply) {
        let Some(&id) = self.consumers.get(&consumer) else { return reply.refuse(consumer_not_found()) };
        if !force && self.subscriptions[&id].consumers.len() > 1 {
            let text = "Unconnected or shared consumer attempting to unsubscribe";
            return reply.refuse(Refusal::new(ServerError::MetadataError, text));
        }
        self.remove_consumer(consumer);
        self.disconnect_consumers(id, |_, _| true);
        self.remove_subscription(id);
        self.succeed_when_durable(reply);
    }

    /// A client compares this with what it has read, and waits for more if it is later. So it is never an entry that
    /// this consumer cannot be sent.
    pub(crate) fn tell_last_message_id(&mut self, consumer: ConsumerId, reply: Reply) {
        let Some(id) = self.consumers.get(&consumer) else { return reply.refuse(consumer_not_found()) };
        let (subscription, ids) = (&self.subscriptions[id], self.ids());
        let compacted = self.log.compacted().filter(|_| subscription.consumers[&consumer].read_compacted);
        let kept_from = self.log.first().max(compacted.map_or(0, |compacted| compacted.horizon));
        let (last, batch_index) = match (self.last, compacted.and_then(|compacted| compacted.last)) {
            (Some(record), _) if record.offset >= kept_from => {
                (ids.of(record.offset), LastMessage::batch_index_of(&record))
            }
            (_, Some(offset)) => (ids.of(offset), self.compactor.last_batch_index),
            _ => (NO_MESSAGE, None),
        };
        let mark_delete = ids.before(subscription.dispatcher.cursor().first_unacked());
        let (partition, batch_index) = (self.partition(), batch_index.map_or(-1, |index| index as i32));
        reply
            .send(|out, request| reply::last_message_id(out, request, last, partition, batch_index, Some(mark_delete)));
    }

    pub(super) fn partition(&self) -> i32 {
        self.handle.name().partition_index().map_or(-1, |index| index as i32)
    }
}

pub(super) fn consumer_not_found() -> Refusal {
    Refusal::new(ServerError::ConsumerNotFound, "Consumer not found")
}
