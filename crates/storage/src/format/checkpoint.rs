//! A checkpoint: a topic as it was after one commit. Its two parts are stored apart, since the sweeper reads only
//! the manifest and cursors can be large.

use std::collections::BTreeMap;

use cursor::Cursor;
use entry::Record;
use rustc_hash::FxHashMap;

use super::block::{decode_record, encode_record};
use super::codec::{Input, Put, put_option};
use super::file::FileId;
use super::piece::Piece;
use crate::CompactedInfo;

/// The shape of a topic's log, and the pieces that hold it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Manifest {
    /// The number of the last commit that is included.
    pub(crate) sequence: u64,
    pub(crate) first: u64,
    /// The payload bytes of all entries before `first`.
    pub(crate) bytes_before: u64,
    /// Entries from here on are still in the journal. It is never below `first`.
    pub(crate) moved: u64,
    pub(crate) end: u64,
    pub(crate) bytes_end: u64,
    pub(crate) last: Option<Record>,
    pub(crate) ledgers: Vec<u64>,
    pub(crate) pieces: Vec<Piece>,
    pub(crate) compacted: Option<CompactedCopy>,
}

impl Manifest {
    pub(crate) fn new(incarnation: u64) -> Self {
        Self { ledgers: vec![incarnation], ..Self::default() }
    }

    /// The segments that it refers to, with about how many bytes of each are wanted.
    pub(crate) fn segments(&self) -> FxHashMap<FileId, u64> {
        let mut files = FxHashMap::default();
        for piece in &self.pieces {
            let trimmed = self.bytes_before.saturating_sub(piece.bytes_before);
            *files.entry(piece.file()).or_default() += piece.len().saturating_sub(trimmed);
        }
        for piece in self.compacted.iter().flat_map(|copy| &copy.pieces) {
            *files.entry(piece.file()).or_default() += piece.len();
        }
        files
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        for number in [self.sequence, self.first, self.bytes_before, self.moved, self.end, self.bytes_end] {
            out.number(number);
        }
        put_option(&mut out, self.last.as_ref(), encode_record);
        out.count(self.ledgers.len());
        self.ledgers.iter().for_each(|ledger| out.number(*ledger));
        put_pieces(&self.pieces, &mut out);
        put_option(&mut out, self.compacted.as_ref(), CompactedCopy::encode);
        out
    }

    pub(crate) fn decode(mut input: Input) -> Option<Self> {
        let manifest = Self {
            sequence: input.amount()?,
            first: input.amount()?,
            bytes_before: input.amount()?,
            moved: input.amount()?,
            end: input.amount()?,
            bytes_end: input.amount()?,
            last: input.option(decode_record)?,
            ledgers: input.list(Input::number)?,
            pieces: input.list(Piece::decode)?,
            compacted: input.option(CompactedCopy::decode)?,
        };
        let sound = manifest.first <= manifest.moved && manifest.moved <= manifest.end && !manifest.ledgers.is_empty();
        input.end(manifest).filter(|_| sound)
    }
}

fn put_pieces(pieces: &[Piece], out: &mut Vec<u8>) {
    out.count(pieces.len());
    pieces.iter().for_each(|piece| piece.encode(out));
}

/// What compaction kept of the entries below a horizon.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct CompactedCopy {
    pub(crate) horizon: u64,
    pub(crate) entries: u64,
    pub(crate) pieces: Vec<Piece>,
}

impl CompactedCopy {
    pub(crate) fn info(&self) -> CompactedInfo {
        let last = self.pieces.last();
        let bytes = last.map_or(0, |piece| piece.bytes_end);
        CompactedInfo { horizon: self.horizon, entries: self.entries, bytes, last: last.map(|piece| piece.end - 1) }
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.number(self.horizon);
        out.number(self.entries);
        put_pieces(&self.pieces, out);
    }

    pub(crate) fn decode(input: &mut Input) -> Option<Self> {
        Some(Self { horizon: input.amount()?, entries: input.amount()?, pieces: input.list(Piece::decode)? })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Subscription {
    pub(crate) name: String,
    pub(crate) cursor: Cursor,
    pub(crate) properties: Vec<u8>,
}

/// A topic's cursors and values.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Notes {
    /// They are boxed, since the tree's smallest node has room for eleven values.
    pub(crate) cursors: BTreeMap<u64, Box<Subscription>>,
    pub(crate) values: BTreeMap<String, Vec<u8>>,
}

impl Notes {
    /// About how much memory they hold.
    pub(crate) fn memory_bytes(&self) -> usize {
        let of_cursor = |one: &Subscription| one.name.len() + one.cursor.memory_bytes() + one.properties.len();
        let cursors = self.cursors.values().map(|subscription| of_cursor(subscription));
        let values =
            self.values.iter().map(|(key, value)| 2 * size_of::<(String, Vec<u8>)>() + key.len() + value.len());
        cursors.chain(values).sum()
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        let mut cursor = Vec::new();
        out.count(self.cursors.len());
        for (id, subscription) in &self.cursors {
            cursor.clear();
            subscription.cursor.encode(&mut cursor);
            out.number(*id);
            [subscription.name.as_bytes(), &cursor, &subscription.properties].iter().for_each(|blob| out.blob(blob));
        }
        out.count(self.values.len());
        for (key, value) in &self.values {
            out.blob(key.as_bytes());
            out.blob(value);
        }
        out
    }

    pub(crate) fn decode(mut input: Input) -> Option<Self> {
        let cursors = input.list(|input| {
            let id = input.amount()?;
            let name = input.text()?.into();
            let cursor = Cursor::decode(input.blob()?).ok()?;
            Some((id, Box::new(Subscription { name, cursor, properties: input.blob()?.into() })))
        })?;
        let values = input.list(|input| Some((input.text()?.into(), input.blob()?.into())))?;
        input.end(Self { cursors: cursors.into_iter().collect(), values: values.into_iter().collect() })
    }
}
