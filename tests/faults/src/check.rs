//! Finds the broken promises in the history of one topic, after it has been drained.

use std::collections::{HashMap, HashSet};

use crate::history::{Event, KEYS, Message, Subscription};

/// Describes each violation.
pub(crate) fn violations(events: &[Event]) -> Vec<String> {
    let mut found = Vec::new();
    let mut stored = HashMap::new();
    let mut holders = HashMap::new();
    for event in events {
        let Event::Delivery(Subscription::Audit, _, message, id) = *event else { continue };
        if let Some(other) = stored.insert(message, id).filter(|&other| other != id) {
            found.push(format!("{message} is stored twice, at {other} and {id}"));
        }
        if let Some(other) = holders.insert(id, message).filter(|&other| other != message) {
            found.push(format!("{other} and {message} share the id {id}"));
        }
    }

    let mut delivered = HashSet::new();
    let mut acked = HashMap::new();
    for (time, event) in events.iter().enumerate() {
        match *event {
            Event::Receipt(message, id) => match (stored.get(&message), id) {
                (None, _) => found.push(format!("{message} was receipted and is lost")),
                (Some(&at), Some(id)) if at != id => {
                    found.push(format!("{message} was receipted as {id} and is at {at}"))
                }
                (Some(at), _) => {
                    let earlier = before(message, 1).and_then(|earlier| stored.get(&earlier));
                    if earlier.is_some_and(|earlier| earlier > at) {
                        found.push(format!("{message} is stored before its predecessor"));
                    }
                }
            },
            Event::Resumed { producer, last_sequence, receipts } if last_sequence + 1 < receipts as i64 => {
                found.push(format!(
                    "producer {producer} had {receipts} receipts, and was told {last_sequence} is its last"
                ));
            }
            Event::Delivery(subscription, session, message, id) => {
                let name = subscription.name();
                if stored.get(&message) != Some(&id) {
                    found.push(format!("{name} got {message} as {id}, where it is not stored"));
                }
                let stride = match subscription {
                    Subscription::Exclusive | Subscription::Audit => Some(1),
                    Subscription::KeyShared => Some(KEYS),
                    Subscription::Shared => None,
                };
                let earlier = stride.and_then(|stride| before(message, stride));
                if let Some(earlier) = earlier.filter(|&earlier| !delivered.contains(&(subscription, earlier))) {
                    found.push(format!("{name} got {message} before {earlier}"));
                }
                // On an older connection, it may have been on its way before the ack.
                if acked.get(&(subscription, message)).is_some_and(|&(at, by)| by == session || at < session) {
                    found.push(format!("{name} got {message} ({id}) again after its ack was receipted"));
                }
                delivered.insert((subscription, message));
            }
            Event::AckReceipt(subscription, session, message) => {
                acked.entry((subscription, message)).or_insert((time, session));
            }
            Event::Corrupt(subscription, id) => {
                found.push(format!("{} got damaged bytes as {id}", subscription.name()))
            }
            Event::Resumed { .. } | Event::Opened => {}
        }
    }
    for subscription in Subscription::ALL {
        let missing = stored.keys().filter(|&&message| !delivered.contains(&(subscription, message)));
        if let (count, Some(first)) = (missing.clone().count(), missing.min_by_key(|message| stored[message])) {
            found.push(format!(
                "{} never got {count} messages, first {first} ({})",
                subscription.name(),
                stored[first]
            ));
        }
    }
    found
}

fn before(message: Message, stride: u64) -> Option<Message> {
    Some(Message { sequence: message.sequence.checked_sub(stride)?, ..message })
}

#[cfg(test)]
mod tests {
    use protocol::MessageId;

    use super::*;
    use crate::history::Event::*;
    use crate::history::Subscription::*;

    fn message(sequence: u64) -> Message {
        Message { producer: 0, sequence }
    }

    fn id(entry: u64) -> MessageId {
        MessageId { ledger: 1, entry: entry as i64 }
    }

    fn sound() -> Vec<Event> {
        let life = |n| {
            let consumed =
                Subscription::ALL.map(|to| [Delivery(to, 0, message(n), id(n)), AckReceipt(to, 0, message(n))]);
            [Receipt(message(n), Some(id(n)))].into_iter().chain(consumed.into_iter().flatten())
        };
        (0..20).flat_map(life).collect()
    }

    #[track_caller]
    fn check(change: impl FnOnce(&mut Vec<Event>), expected: &str) {
        let mut events = sound();
        change(&mut events);
        let found = violations(&events).join("\n");
        assert!(found.contains(expected) && found.is_empty() == expected.is_empty(), "{found}");
    }

    #[test]
    fn what_the_protocol_allows_passes() {
        check(|events| events.push(Receipt(message(3), None)), "");
        check(|events| events.insert(0, Delivery(Shared, 0, message(9), id(9))), "");
        check(|events| events.insert(0, Delivery(KeyShared, 0, message(9), id(9))), "");
        check(|events| events.push(Delivery(Shared, 1, message(9), id(9))), "");
        check(|events| events.push(Resumed { producer: 0, last_sequence: 19, receipts: 20 }), "");
    }

    #[test]
    fn each_broken_promise_is_found() {
        check(|events| events.push(Receipt(message(20), None)), "receipted and is lost");
        check(|events| events.push(Receipt(message(3), Some(id(4)))), "receipted as 1:4");
        check(|events| events.push(Delivery(Audit, 1, message(3), id(20))), "stored twice");
        check(|events| events.push(Delivery(Audit, 1, message(3), id(20))), "stored before its predecessor");
        check(|events| events.push(Delivery(Audit, 1, message(20), id(3))), "share the id");
        check(|events| events.push(Delivery(Shared, 1, message(20), id(20))), "where it is not stored");
        check(|events| events.insert(0, Delivery(Exclusive, 0, message(1), id(1))), "before message 0");
        check(|events| events.insert(0, Delivery(KeyShared, 0, message(17), id(17))), "before message 1");
        check(|events| events.push(Delivery(Shared, 0, message(9), id(9))), "again after its ack");
        check(|events| events.push(Delivery(Shared, events.len(), message(9), id(9))), "again after its ack");
        check(|events| events.retain(|event| !matches!(event, Delivery(Shared, ..))), "shared never got 20");
        check(|events| events.push(Resumed { producer: 0, last_sequence: 18, receipts: 20 }), "was told 18");
        check(|events| events.push(Corrupt(Shared, id(1))), "damaged bytes");
    }
}
