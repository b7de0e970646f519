//! What a topic should hold, kept in plain collections beside its log.

use std::collections::BTreeMap;

use cursor::Cursor;
use entry::{Chunk, Flags, Record, Run, RunBuilder};
use rand::RngExt;
use rand::rngs::StdRng;

use super::{payload, read_all};
use crate::error::Result;
use crate::{CursorId, Log};

pub(super) type Entries = Vec<(Record, Vec<u8>)>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Model {
    pub(super) first: u64,
    pub(super) end: u64,
    pub(super) last: Option<Record>,
    pub(super) entries: Entries,
    pub(super) cursors: BTreeMap<CursorId, (String, Cursor, Vec<u8>)>,
    pub(super) values: BTreeMap<String, Vec<u8>>,
    pub(super) compacted: Option<(u64, Entries)>,
}

/// How many kinds of change [`Model::change`] can make.
pub(super) const CHANGES: u32 = 11;

impl Model {
    /// Reads all of a log that was just opened.
    pub(super) async fn of(log: &mut Log) -> Result<Self> {
        let recovered = log.take_recovered();
        let cursors = recovered.cursors.into_iter().map(|c| (c.id, (c.name, c.cursor, c.properties.to_vec())));
        let compacted = match log.compacted().zip(log.compacted_reader()) {
            Some((info, reader)) => {
                let entries = read_all(&reader).await?;
                let bytes = entries.iter().map(|(_, data)| data.len() as u64).sum();
                let last = entries.last().map(|(record, _)| record.offset);
                assert_eq!((info.entries, info.bytes, info.last), (entries.len() as u64, bytes, last));
                Some((info.horizon, entries))
            }
            None => None,
        };
        Ok(Self {
            first: log.first(),
            end: log.end(),
            last: log.last(),
            entries: read_all(&log.reader()).await?,
            cursors: cursors.collect(),
            values: recovered.values.into_iter().map(|(key, value)| (key, value.to_vec())).collect(),
            compacted,
        })
    }

    /// Stages entries with every field of the index in use.
    pub(super) fn append(&mut self, log: &mut Log, random: &mut StdRng, size_max: usize) -> Result<()> {
        let mut entries = RunBuilder::default();
        for _ in 0..random.random_range(1..6) {
            let mut record = Record::new(0);
            record.max_publish_time = 1000 + self.end + random.random_range(0..20);
            if random.random_bool(0.5) {
                record.messages = random.random_range(1..300);
                record.key_hash = random.random();
                record.flags = Flags::from_bits(random.random());
                record.deliver_at = random.random();
                record.chunk = random.random_bool(0.5).then(|| Chunk { message: random.random(), index: 1, count: 3 });
            }
            entries.push(record, &payload(random.random(), random.random_range(0..=size_max)));
        }
        let run = log.append(entries, 5000 + self.end)?;
        self.entries.extend(run.iter().map(|(record, data)| (*record, data.to_vec())));
        self.end += run.records().len() as u64;
        self.last = run.records().last().copied();
        Ok(())
    }

    /// Stages one change of this kind, and makes it here too.
    pub(super) fn change(&mut self, log: &mut Log, kind: u32, random: &mut StdRng) {
        let offset = random.random_range(self.first..=self.end);
        let mut offsets: Vec<_> = (0..3).map(|_| random.random_range(self.first..=self.end)).collect();
        offsets.extend(offset..offset + random.random_range(0..7));
        let end = self.end;
        let bytes = payload(random.random(), random.random_range(0..12));
        let known = offsets.iter().copied().filter(|&offset| offset < end);
        let skip = random.random_range(0..self.cursors.len().max(1));
        match (kind, self.cursors.iter_mut().nth(skip)) {
            (0, _) => {
                self.first = (self.first + offset) / 2;
                self.entries.retain(|(record, _)| record.offset >= self.first);
                log.trim(self.first);
            }
            (1, _) => {
                let key = format!("producer {}", offset % 3);
                log.set_value(&key, Some(&bytes));
                self.values.insert(key, bytes);
            }
            (2, _) => log.set_value(&self.values.pop_first().unwrap_or_default().0, None),
            (3, _) | (_, None) => {
                let name = format!("../\"s\"\n{offset}");
                let cursor = Cursor::new(self.first);
                self.cursors.insert(log.create_cursor(&name, &cursor, &bytes), (name, cursor, bytes));
            }
            (4, Some((&id, (_, cursor, _)))) => {
                *cursor = Cursor::new(offset / 2);
                log.reset_cursor(id, cursor);
            }
            (5, Some((&id, (.., properties)))) => {
                log.set_cursor_properties(id, &bytes);
                *properties = bytes;
            }
            (6, Some((&id, (_, cursor, _)))) => {
                known.for_each(|offset| _ = cursor.ack(offset));
                log.ack(id, &offsets);
            }
            (7, Some((&id, (_, cursor, _)))) => {
                cursor.ack_before(offset / 2);
                log.ack_before(id, offset / 2);
            }
            (8, Some((&id, (_, cursor, _)))) => {
                let bits = [random.random(), 5];
                known.for_each(|offset| _ = cursor.ack_part(offset, &bits));
                offsets.iter().for_each(|&offset| log.ack_part(id, offset, &bits));
            }
            (9, Some((&id, (_, cursor, _)))) => {
                known.for_each(|offset| cursor.count_redelivery(offset));
                log.count_redeliveries(id, &offsets);
            }
            (_, Some((&id, _))) => {
                self.cursors.remove(&id);
                log.delete_cursor(id);
            }
        }
    }

    /// Writes a copy that keeps every other entry, and stages it.
    pub(super) async fn compact(&mut self, log: &mut Log) -> Result<()> {
        let mut compaction = log.start_compaction();
        let kept: Entries = self.entries.iter().step_by(2).cloned().collect();
        for (record, data) in &kept {
            compaction.push(Run::new(vec![*record], data.clone().into()).unwrap()).await?;
        }
        log.set_compacted(Some(compaction.finish(self.end).await?));
        self.compacted = Some((self.end, kept));
        Ok(())
    }
}
