//! Chooses the one consumer that an Exclusive or Failover subscription sends to.

use std::collections::{BTreeMap, BTreeSet};

use crate::consumers::{Consumer, Slot};
use crate::{ConsumerId, Dispatcher, Kind};

#[derive(Debug, Default)]
pub(crate) struct Failover {
    /// The consumers of each priority, sorted by name and then by when they joined.
    by_name: BTreeMap<i32, BTreeSet<(String, u64, Slot)>>,
    /// The consumers that may have to be told whether they are active.
    to_tell: Vec<Slot>,
}

impl Failover {
    pub(crate) fn insert(&mut self, slot: Slot, consumer: &Consumer) {
        self.by_name.entry(consumer.priority).or_default().insert((consumer.name.clone(), consumer.joined, slot));
        self.to_tell.push(slot);
    }

    pub(crate) fn remove(&mut self, slot: Slot, consumer: &Consumer) {
        let Some(equals) = self.by_name.get_mut(&consumer.priority) else { return };
        equals.remove(&(consumer.name.clone(), consumer.joined, slot));
        if equals.is_empty() {
            self.by_name.remove(&consumer.priority);
        }
    }

    fn choose(&self, partition: u32) -> Option<Slot> {
        let best = self.by_name.values().next()?;
        best.iter().nth(partition as usize % best.len()).map(|(.., slot)| *slot)
    }
}

impl Dispatcher {
    /// Picks the active consumer among those of the best priority. That is the first to have joined. For a partition it
    /// is, as in Pulsar, the one at the partition's number when they are sorted by name.
    pub(crate) fn elect(&mut self) {
        if self.is_shared() {
            return;
        }
        let by_name = self.config.partition.and_then(|partition| self.failover.choose(partition));
        let Some(chosen) = by_name.or_else(|| self.consumers.selector.iter().next().map(|(slot, _)| *slot)) else {
            return;
        };
        let before = self.consumers.active.replace(chosen);
        if before == Some(chosen) {
            return;
        }
        for slot in before.into_iter().chain([chosen]) {
            self.refresh(slot);
            self.failover.to_tell.extend((self.kind == Some(Kind::Failover)).then_some(slot));
        }
        self.reader.rewind(self.cursor.first_unacked());
    }

    /// Tells each Failover consumer whether it is active, unless it knows that already.
    #[inline]
    pub(crate) fn give_notices(&mut self, notices: &mut Vec<(ConsumerId, bool)>) {
        if self.failover.to_tell.is_empty() {
            return;
        }
        let mut slots = std::mem::take(&mut self.failover.to_tell);
        slots.retain(|slot| self.consumers.contains(*slot));
        slots.sort_by_key(|slot| (self.consumers[*slot].priority, self.consumers[*slot].joined));
        for slot in slots {
            let active = self.consumers.active == Some(slot);
            let consumer = &mut self.consumers[slot];
            if consumer.told_active.replace(active) != Some(active) {
                notices.push((consumer.id, active));
            }
        }
    }
}
