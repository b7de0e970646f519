//! The first pass: which messages a compaction keeps.
//!
//! A key keeps its last message, unless that is a tombstone. What cannot be looked into, such as an encrypted batch, is
//! kept whole, and so is a chunked message.
//!
//! Each keyed message becomes a row that starts with a hash of its key, so sorting the rows brings each key's last
//! message to the front of its group. Those are then sorted again, by their place in the topic.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use entry::{Chunk, Flags, Record};
use protocol::entry::{KeyRef, visit_keys};

use crate::error::Result;
use crate::repeat;
use crate::sorter::{STEP_ROWS, Sorted, Sorter};
use crate::source::Slice;

/// A chunked message that is still not whole after this long never will be.
const ORPHAN_MILLIS: u64 = 3_600_000;

/// The last word of a row in [`Selection::chunks`].
const WINNER: u64 = 0;
const LAST_CHUNK: u64 = 1;
const RECENT_CHUNK: u64 = 2;
const OLD_CHUNK: u64 = 3;
/// This bit is added to the kind of a message's first chunk.
const FIRST_BIT: u64 = 4;

pub(crate) struct Rules {
    pub(crate) batch_bytes_max: usize,
    pub(crate) retain_null_key: bool,
    pub(crate) now_millis: u64,
}

/// A message of the topic.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) offset: u64,
    /// Where it stands in its batch.
    pub(crate) index: u32,
    /// How many messages of its entry no earlier compaction has removed, or 0 if the entry cannot be looked into.
    pub(crate) live: u32,
}

impl Place {
    fn alone(offset: u64) -> Self {
        Self { offset, index: 0, live: 1 }
    }

    /// The last word uses 63 bits, since a batch has fewer than 2^31 messages.
    fn to_row(self) -> [u64; 2] {
        [self.offset, u64::from(self.index) << 32 | u64::from(self.live)]
    }

    pub(crate) fn from_row([offset, word]: [u64; 2]) -> Self {
        Self { offset, index: (word >> 32) as u32, live: word as u32 }
    }
}

/// What a message means for its key.
enum Update {
    Value(Place),
    Tombstone(Place),
    /// The last chunk of a message.
    Chunked {
        offset: u64,
        message: u64,
    },
}

impl Update {
    /// The bits are inverted, so that a later update sorts first.
    fn to_words(&self) -> [u64; 2] {
        match *self {
            Self::Value(place) => [!(place.offset << 1), !(place.to_row()[1] << 1)],
            Self::Tombstone(place) => [!(place.offset << 1), !(place.to_row()[1] << 1 | 1)],
            Self::Chunked { offset, message } => [!(offset << 1 | 1), !message],
        }
    }

    fn from_words(words: [u64; 2]) -> Self {
        let [first, second] = words.map(|word| !word);
        let place = Place::from_row([first >> 1, second >> 1]);
        match (first & 1, second & 1) {
            (0, 0) => Self::Value(place),
            (0, _) => Self::Tombstone(place),
            _ => Self::Chunked { offset: place.offset, message: second },
        }
    }
}

pub(crate) struct Selection {
    rules: Rules,
    /// Its secret is new for each job, so that nobody can choose keys that collide.
    hasher: RandomState,
    /// 128 bits of a key's hash, and an [`Update`].
    keys: Sorter<4>,
    /// A hash of a message's id and key, the inverted offset of a chunk, and what kind of chunk that is. A
    /// [`WINNER`] row sorts before the chunks of a message that is its key's last.
    chunks: Sorter<3>,
    /// The [`Place`] of each message that is kept.
    kept: Sorter<2>,
    /// How many messages there were to choose from.
    pub(crate) messages: u64,
}

impl Selection {
    pub(crate) fn new(rules: Rules, scratch_dir: &Path, sort_bytes: usize) -> Self {
        Self {
            rules,
            hasher: RandomState::new(),
            keys: Sorter::new(scratch_dir, sort_bytes, 2),
            chunks: Sorter::new(scratch_dir, sort_bytes / 4, 3),
            kept: Sorter::new(scratch_dir, sort_bytes, 2),
            messages: 0,
        }
    }

    pub(crate) fn learn(&mut self, slice: &Slice) -> Result<()> {
        for (record, entry) in slice.entries().filter(|(record, _)| !record.flags.contains(Flags::MARKER)) {
            let mut outcome = Ok(());
            let visited = visit_keys(entry, self.rules.batch_bytes_max, |message| {
                if outcome.is_ok() {
                    outcome = self.learn_message(record, &message);
                }
            });
            outcome?;
            if visited != Ok(true) {
                self.kept.push(Place { offset: record.offset, index: 0, live: 0 }.to_row())?;
            }
        }
        Ok(())
    }

    fn learn_message(&mut self, record: &Record, message: &KeyRef) -> Result<()> {
        let KeyRef { index, live, key, tombstone, .. } = *message;
        let place = Place { offset: record.offset, index, live };
        self.messages += 1;
        let Some(key) = key else {
            return if self.rules.retain_null_key { self.kept.push(place.to_row()) } else { Ok(()) };
        };
        let update = match record.chunk.filter(|_| !record.flags.contains(Flags::BATCH)) {
            Some(Chunk { message, index, count }) => {
                // A producer that restarts may use the same id again for another key.
                let message = self.hasher.hash_one((message, key));
                let first_bit = if index == 0 { FIRST_BIT } else { 0 };
                if index.saturating_add(1) < count {
                    let is_recent = record.broker_time.saturating_add(ORPHAN_MILLIS) > self.rules.now_millis;
                    let kind = if is_recent { RECENT_CHUNK } else { OLD_CHUNK };
                    return self.chunks.push([message, !place.offset, kind | first_bit]);
                }
                self.chunks.push([message, !place.offset, LAST_CHUNK | first_bit])?;
                if tombstone { Update::Tombstone(place) } else { Update::Chunked { offset: place.offset, message } }
            }
            None if tombstone => Update::Tombstone(place),
            None => Update::Value(place),
        };
        let [first, second] = update.to_words();
        self.keys.push([self.hasher.hash_one((0u8, key)), self.hasher.hash_one((1u8, key)), first, second])
    }

    /// Gives the rows of the places to keep, in the topic's order.
    pub(crate) async fn finish(self) -> Result<Sorted<2>> {
        let keys = LastUpdates { updates: self.keys.finish().await?, chunks: self.chunks, kept: self.kept };
        let LastUpdates { chunks, mut kept, .. } = repeat(keys, LastUpdates::step).await?;
        if !chunks.is_empty() {
            let chunks = ChunkedMessages { rows: chunks.finish().await?, kept, message: None };
            kept = repeat(chunks, ChunkedMessages::step).await?.kept;
        }
        kept.finish().await
    }
}

/// Acts on the last update of each key.
struct LastUpdates {
    updates: Sorted<4>,
    chunks: Sorter<3>,
    kept: Sorter<2>,
}

impl LastUpdates {
    fn step(&mut self) -> Result<bool> {
        for _ in 0..STEP_ROWS {
            let Some([_, _, first, second]) = self.updates.next()? else { return Ok(false) };
            match Update::from_words([first, second]) {
                Update::Value(place) => self.kept.push(place.to_row())?,
                Update::Tombstone(_) => {}
                Update::Chunked { message, .. } => self.chunks.push([message, 0, WINNER])?,
            }
        }
        Ok(true)
    }
}

/// Goes through each chunked message from its last chunk to its first.
struct ChunkedMessages {
    rows: Sorted<3>,
    kept: Sorter<2>,
    message: Option<ChunkedMessage>,
}

#[derive(Default)]
struct ChunkedMessage {
    id: u64,
    is_last_of_key: bool,
    /// Whether its last chunk has been met.
    is_whole: bool,
    /// Whether its first chunk has been met too.
    has_start: bool,
}

impl ChunkedMessages {
    fn step(&mut self) -> Result<bool> {
        for _ in 0..STEP_ROWS {
            let Some([id, inverted_offset, word]) = self.rows.next()? else { return Ok(false) };
            let kind = word & !FIRST_BIT;
            // A last chunk before the start of a message ends an older one with the same id and key. One that comes
            // after the start has only been sent twice.
            self.message.take_if(|message| message.id != id || (message.has_start && kind == LAST_CHUNK));
            let message = self.message.get_or_insert(ChunkedMessage { id, ..ChunkedMessage::default() });
            message.is_last_of_key |= kind == WINNER;
            message.is_whole |= kind == LAST_CHUNK;
            message.has_start |= message.is_whole && word & FIRST_BIT != 0;
            // The horizon may fall within a message, so the chunks of a recent one wait for the rest.
            let is_kept = if message.is_whole { message.is_last_of_key } else { kind == RECENT_CHUNK };
            if is_kept {
                self.kept.push(Place::alone(!inverted_offset).to_row())?;
            }
        }
        Ok(true)
    }
}
