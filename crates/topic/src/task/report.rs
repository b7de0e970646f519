//! Filling in a topic's figures.

use std::collections::BTreeMap;

use dispatch::{ConsumerId, ConsumerStatus, Kind};
use storage::LEDGER_ENTRIES;

use super::consumers::ConsumerState;
use super::{Subscription, Task};
use crate::ids::Ids;
use crate::stats::*;
use crate::{Client, LastMessage, Properties, clock};

const LISTED_RANGES_MAX: usize = 10_000;

impl Task {
    pub(crate) fn stats(&self) -> TopicStats {
        let (now, policies) = (self.now, &*self.policies);
        let mut producers: Vec<_> = self.producers.by_id.values().filter(|producer| !producer.waiting).collect();
        producers.sort_by_key(|producer| producer.link.id);
        let publishers = producers.iter().map(|producer| PublisherStats {
            producer_name: producer.name.to_string(),
            producer_id: producer.link.wire_id,
            access_mode: producer.request.access_mode,
            msg_rate_in: producer.traffic.messages.rate(now),
            msg_throughput_in: producer.traffic.bytes.rate(now),
            average_msg_size: producer.traffic.average_size(now),
            peer: peer(&producer.link.client, producer.since, &producer.request.metadata),
        });
        let subscriptions = self.subscriptions.values();
        let subscriptions: BTreeMap<_, _> =
            subscriptions.map(|each| (each.name.clone(), self.subscription_stats(each))).collect();
        TopicStats {
            msg_rate_in: self.traffic_in.messages.rate(now),
            msg_throughput_in: self.traffic_in.bytes.rate(now),
            msg_rate_out: self.traffic_out.messages.rate(now),
            msg_throughput_out: self.traffic_out.bytes.rate(now),
            bytes_in_counter: self.traffic_in.bytes.total,
            msg_in_counter: self.traffic_in.messages.total,
            bytes_out_counter: self.traffic_out.bytes.total,
            msg_out_counter: self.traffic_out.messages.total,
            average_msg_size: self.traffic_in.average_size(now),
            msg_chunk_published: self.chunks_seen,
            storage_size: self.log.bytes_from(self.log.first()),
            backlog_size: self.log.bytes_from(self.backlog_start()),
            backlog_quota_limit_size: policies.size_quota.as_ref().map_or(-1, |quota| quota.limit as i64),
            backlog_quota_limit_time: policies.age_quota.as_ref().map_or(-1, |quota| quota.limit.as_secs() as i64),
            oldest_backlog_message_age_seconds: -1,
            publish_rate_limited_times: self.handle.publish_rate().pauses(),
            last_publish_time_stamp: self.last.map_or(0, |record| record.max_publish_time),
            publishers: publishers.collect(),
            waiting_publishers: (self.producers.by_id.len() - producers.len()) as u64,
            deduplication_status: if policies.deduplication { "Enabled" } else { "Disabled" },
            topic_epoch: self.producers.epoch,
            non_contiguous_deleted_messages_ranges: subscriptions
                .values()
                .map(|each| each.non_contiguous_deleted_messages_ranges)
                .sum(),
            subscriptions,
            compaction: self.compactor.stats,
            ..TopicStats::default()
        }
    }

    fn subscription_stats(&self, subscription: &Subscription) -> SubscriptionStats {
        let (now, figures, cursor) = (self.now, &subscription.figures, subscription.dispatcher.cursor());
        let status = subscription.dispatcher.status(now);
        let consumers = status.consumers.iter();
        let consumers: Vec<_> = consumers
            .filter_map(|each| {
                Some(consumer_stats(subscription.consumers.get(&each.id)?, each, status.keys.is_some(), now))
            })
            .collect();
        let mut blocked_seconds = BTreeMap::new();
        for block in self.blocks(subscription, &status) {
            let longest: &mut f64 = blocked_seconds.entry(block.reason).or_default();
            *longest = longest.max(now.saturating_sub(block.since.unwrap_or(now)) as f64 / 1000.0);
        }
        let backlog = cursor.backlog(self.end);
        let active = status.consumers.iter().find(|consumer| Some(consumer.id) == status.active);
        SubscriptionStats {
            msg_rate_out: figures.sent.messages.rate(now),
            msg_throughput_out: figures.sent.bytes.rate(now),
            bytes_out_counter: figures.sent.bytes.total,
            msg_out_counter: figures.sent.messages.total,
            msg_rate_redeliver: figures.redelivered.rate(now),
            message_ack_rate: figures.acked.rate(now),
            msg_backlog: backlog,
            backlog_size: self.log.bytes_from(cursor.first_unacked().max(self.log.first())),
            earliest_msg_publish_time_in_backlog: 0,
            msg_backlog_no_delayed: backlog.saturating_sub(status.delayed),
            blocked_subscription_on_unacked_msgs: status.unacked_limit_since.is_some(),
            msg_delayed: status.delayed,
            msg_in_replay: status.waiting,
            unacked_messages: status.unacked,
            kind: subscription.kind.map_or("None", Kind::as_str),
            active_consumer_name: active.map(|consumer| consumer.name.clone()),
            msg_rate_expired: figures.expired.rate(now),
            total_msg_expired: figures.expired.total,
            msg_drop_rate: figures.dropped.rate(now),
            last_expire_timestamp: figures.expired.last,
            last_consumed_flow_timestamp: figures.last_flow,
            last_consumed_timestamp: figures.sent.messages.last,
            last_acked_timestamp: figures.acked.last,
            last_mark_delete_advanced_timestamp: figures.last_advance,
            is_durable: subscription.stored.is_some(),
            is_replicated: false,
            allow_out_of_order_delivery: status.keys.as_ref().is_some_and(|keys| keys.out_of_order),
            key_shared_mode: status.keys.as_ref().map(|keys| if keys.sticky { "STICKY" } else { "AUTO_SPLIT" }),
            draining_hashes_count: consumers.iter().map(|consumer| consumer.draining_hashes_count).sum(),
            draining_hashes_cleared_total: consumers
                .iter()
                .map(|consumer| consumer.draining_hashes_cleared_total)
                .sum(),
            draining_hashes_unacked_messages: consumers
                .iter()
                .map(|consumer| consumer.draining_hashes_unacked_messages)
                .sum(),
            oldest_unacked_age_seconds: consumers
                .iter()
                .map(|each| each.oldest_unacked_age_seconds)
                .fold(0.0, f64::max),
            consumers,
            non_contiguous_deleted_messages_ranges: cursor.holes(),
            subscription_properties: subscription.properties.clone(),
            read_backoffs_total: status.counters.backoffs,
            blocked_seconds,
        }
    }

    pub(crate) fn consumer_stats(&self, id: ConsumerId) -> Option<(ConsumerStats, Kind, u64)> {
        let subscription = self.subscriptions.get(self.consumers.get(&id)?)?;
        let status = subscription.dispatcher.status(self.now);
        let own = status.consumers.iter().find(|consumer| consumer.id == id)?;
        let stats = consumer_stats(subscription.consumers.get(&id)?, own, status.keys.is_some(), self.now);
        Some((stats, status.kind?, subscription.dispatcher.cursor().backlog(self.end)))
    }

    /// The name and the oldest unacked entry of each subscription that has a backlog.
    pub(crate) fn backlog_starts(&self) -> Vec<(String, u64)> {
        let starts =
            self.subscriptions.values().map(|each| (each.name.clone(), each.dispatcher.cursor().first_unacked()));
        starts.filter(|(_, offset)| *offset < self.end).collect()
    }

    pub(crate) fn last_message(&self) -> LastMessage {
        LastMessage {
            id: self.ids().before(self.end),
            batch_index: self.last.as_ref().and_then(LastMessage::batch_index_of),
        }
    }

    pub(crate) fn internal_stats(&self) -> InternalStats {
        let (ids, first) = (self.ids(), self.log.first().min(self.end));
        let ledgers: Vec<_> = (first / LEDGER_ENTRIES..=self.end / LEDGER_ENTRIES)
            .map(|index| {
                let (start, end) = (first.max(index * LEDGER_ENTRIES), self.end.min((index + 1) * LEDGER_ENTRIES));
                let size = self.log.bytes_from(start).saturating_sub(self.log.bytes_from(end));
                LedgerStats {
                    ledger_id: ids.of(start).ledger,
                    entries: (end - start) as i64,
                    size: size as i64,
                    offloaded: false,
                }
            })
            .collect();
        let compacted = self.log.compacted().map(|copy| (ids.of(0).ledger, copy.entries as i64, copy.bytes as i64));
        let (ledger_id, entries, size) = compacted.unwrap_or((-1, -1, -1));
        InternalStats {
            entries_added_counter: self.entries_in,
            number_of_entries: self.end - first,
            total_size: self.log.bytes_from(first),
            current_ledger_entries: ledgers.last().map_or(0, |ledger| ledger.entries as u64),
            current_ledger_size: ledgers.last().map_or(0, |ledger| ledger.size as u64),
            pending_add_entries_count: self.log.end() - self.end,
            last_confirmed_entry: Ids::text(ids.before(self.end)),
            state: if self.terminated { "Terminated" } else { "LedgerOpened" },
            ledgers,
            cursors: self.subscriptions.values().map(|each| (each.name.clone(), self.cursor_stats(each))).collect(),
            compacted_ledger: LedgerStats { ledger_id, entries, size, offloaded: false },
        }
    }

    fn cursor_stats(&self, subscription: &Subscription) -> CursorStats {
        let (ids, cursor, next) =
            (self.ids(), subscription.dispatcher.cursor(), subscription.dispatcher.read_position());
        let before = |offset| Ids::text(ids.before(offset));
        let ranges = cursor.acked_ranges().take(LISTED_RANGES_MAX);
        let ranges: Vec<_> = ranges.map(|range| format!("({}..{}]", before(range.start), before(range.end))).collect();
        CursorStats {
            mark_delete_position: before(cursor.first_unacked()),
            read_position: Ids::text(ids.of(next)),
            waiting_read_op: next >= self.end && !subscription.consumers.is_empty(),
            messages_consumed_counter: subscription.figures.acked.total,
            individually_deleted_messages: format!("[{}]", ranges.join(",")),
            state: "Open",
            active: !subscription.consumers.is_empty(),
            number_of_entries_since_first_not_acked_message: next.saturating_sub(cursor.first_unacked()) + 1,
            total_non_contiguous_deleted_messages_range: cursor.holes(),
            properties: Properties::new(),
        }
    }
}

fn consumer_stats(state: &ConsumerState, status: &ConsumerStatus, keyed: bool, now: u64) -> ConsumerStats {
    let draining = |hash: &dispatch::DrainingHash| DrainingHash {
        hash: hash.hash,
        unack_msgs: hash.unacked.into(),
        blocked_attempts: hash.waiting,
    };
    ConsumerStats {
        consumer_name: status.name.clone(),
        msg_rate_out: state.sent.messages.rate(now),
        msg_throughput_out: state.sent.bytes.rate(now),
        bytes_out_counter: state.sent.bytes.total,
        msg_out_counter: state.sent.messages.total,
        msg_rate_redeliver: state.redelivered.rate(now),
        message_ack_rate: state.acked.rate(now),
        available_permits: status.permits,
        unacked_messages: status.unacked,
        avg_messages_per_entry: state.sent.messages.total.checked_div(state.entries_sent).unwrap_or(0),
        blocked_consumer_on_unacked_msgs: status.at_unacked_limit,
        draining_hashes_count: status.draining.len() as u64,
        draining_hashes_cleared_total: status.drained,
        draining_hashes_unacked_messages: status.draining.iter().map(|hash| u64::from(hash.unacked)).sum(),
        draining_hashes: status.draining.iter().map(draining).collect(),
        key_hash_range_arrays: keyed
            .then(|| status.ranges.iter().map(|range| [*range.start(), *range.end()]).collect()),
        last_acked_timestamp: state.acked.last,
        last_consumed_timestamp: state.sent.messages.last,
        last_consumed_flow_timestamp: state.last_flow,
        oldest_unacked_age_seconds: status.oldest_unacked.map_or(0, |held| now.saturating_sub(held.since)) as f64
            / 1000.0,
        peer: peer(&state.link.client, state.since, &state.metadata),
    }
}

fn peer(client: &Client, since: u64, metadata: &Properties) -> PeerStats {
    PeerStats {
        // Java prints an address with a slash before it, and scripts expect that.
        address: format!("/{}", client.address),
        connected_since: clock::text(since),
        client_version: client.version.clone(),
        metadata: metadata.clone(),
    }
}
