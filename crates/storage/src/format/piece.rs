//! A piece: one topic's part of a segment.
//!
//! ```text
//! the payloads of all blocks, the indexes of all blocks, the table that describes the blocks
//! ```
//! So the index of a long stretch is one small read, and its payloads one sequential read.

use bytes::Bytes;
use entry::Record;

use super::block::{BLOCK_BYTES, BLOCK_ENTRIES, Block, fill};
use super::codec::{Input, Put};
use super::file::{FileBuilder, FileId, Kind, Rope, Sealed};

const WAYPOINTS_MAX: usize = 7;

/// What a manifest knows of a piece.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(crate) table: Sealed,
    /// Where the piece starts in its file.
    pub(crate) at: u32,
    pub(crate) data_len: u32,
    pub(crate) first: u64,
    pub(crate) end: u64,
    pub(crate) bytes_before: u64,
    pub(crate) bytes_end: u64,
    /// The times of the last entry.
    pub(crate) broker_time: u64,
    pub(crate) publish_time: u64,
    /// A few offsets within the piece, each with the bytes before it. They let a backlog's size be estimated without a read.
    pub(crate) waypoints: Box<[(u64, u64)]>,
}

impl Piece {
    pub(crate) fn file(&self) -> FileId {
        self.table.span.file
    }

    /// Its size in the file.
    pub(crate) fn len(&self) -> u64 {
        self.table.span.end() - u64::from(self.at)
    }

    /// The blocks that the table lists, or `None` if it is not this piece's table.
    pub(crate) fn blocks(&self, table: &[u8]) -> Option<Vec<Block>> {
        let mut input = self.table.open(table)?;
        let mut data_at = self.at;
        let mut index_at = self.at.checked_add(self.data_len)?;
        let mut end = self.first;
        let blocks = input.list(|input| {
            let block = Block { data_at, index_at, ..Block::decode(input).filter(|block| block.first >= end)? };
            data_at = data_at.checked_add(block.data_len)?;
            index_at = index_at.checked_add(block.index_len)?;
            end = block.end;
            Some(block)
        })?;
        let fits = data_at == self.at + self.data_len && index_at == self.table.span.at && end == self.end;
        input.end(blocks).filter(|_| fits)
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        self.table.encode(out);
        out.number(self.at);
        out.number(self.data_len);
        for number in [self.first, self.end, self.bytes_before, self.bytes_end, self.broker_time, self.publish_time] {
            out.number(number);
        }
        out.count(self.waypoints.len());
        for (offset, bytes) in &self.waypoints {
            out.number(offset - self.first);
            out.number(bytes - self.bytes_before);
        }
    }

    pub(crate) fn decode(input: &mut Input) -> Option<Self> {
        let table = Sealed::decode(input, Kind::Segment)?;
        let at = input.number32()?;
        let data_len = input.number32()?;
        let first = input.amount()?;
        let end = input.amount()?;
        let bytes_before = input.amount()?;
        let bytes_end = input.amount()?;
        let broker_time = input.number()?;
        let publish_time = input.number()?;
        let waypoints = input.list(|input| Some((first + input.amount()?, bytes_before + input.amount()?)))?.into();
        let piece =
            Self { table, at, data_len, first, end, bytes_before, bytes_end, broker_time, publish_time, waypoints };
        (first < end && bytes_before <= bytes_end && at <= table.span.at).then_some(piece)
    }
}

/// Collects blocks and entries in rising order.
#[derive(Debug, Default)]
pub(crate) struct PieceBuilder {
    blocks: Vec<Block>,
    data: Rope,
    indexes: Vec<u8>,
    /// The block being filled.
    open_records: Vec<Record>,
    open_data: Vec<u8>,
    open_bytes_before: u64,
}

impl PieceBuilder {
    pub(crate) fn len(&self) -> usize {
        self.data.len() + self.indexes.len() + self.open_data.len()
    }

    /// A large block is copied as it is, and small ones are joined. Damage is copied too: it shows when it is read.
    pub(crate) fn push_block(&mut self, block: &Block, index: &[u8], data: Bytes) {
        if data.len() < BLOCK_BYTES / 4 {
            let mut records = Vec::new();
            if block.is_sound(index, &data) && block.records(index, &mut records).is_some() {
                return self.push_entries(&records, &data, block.bytes_before);
            }
        }
        self.close_block();
        self.blocks.push(*block);
        self.indexes.extend_from_slice(index);
        self.data.push(data);
    }

    pub(crate) fn push_entries(&mut self, mut records: &[Record], mut data: &[u8], mut bytes_before: u64) {
        if bytes_before != self.open_bytes_before + self.open_data.len() as u64 {
            self.close_block();
        }
        while !records.is_empty() {
            if self.open_records.is_empty() {
                self.open_bytes_before = bytes_before;
            }
            let (count, size) = fill(records, self.open_records.len(), self.open_data.len());
            self.open_records.extend_from_slice(&records[..count]);
            self.open_data.extend_from_slice(&data[..size]);
            records = &records[count..];
            data = &data[size..];
            bytes_before += size as u64;
            if self.open_records.len() >= BLOCK_ENTRIES || self.open_data.len() >= BLOCK_BYTES {
                self.close_block();
            }
        }
    }

    fn close_block(&mut self) {
        if !self.open_records.is_empty() {
            let block = Block::build(&self.open_records, &self.open_data, self.open_bytes_before, &mut self.indexes);
            self.blocks.push(block);
            self.open_records.clear();
            self.open_data.shrink_to_fit();
            self.data.push(std::mem::take(&mut self.open_data).into());
        }
    }

    /// Adds the piece to a file. Gives `None` if it has no entries.
    pub(crate) fn finish(mut self, file: &mut FileBuilder, incarnation: u64, compacted: bool) -> Option<Piece> {
        self.close_block();
        let first = self.blocks.first()?;
        let last = self.blocks.last()?;
        let at = file.body.len() as u32;
        let data_len = self.data.len() as u32;
        self.data.finish().into_iter().for_each(|part| file.body.push(part));
        file.body.push(self.indexes.into());
        let mut table = Vec::new();
        table.count(self.blocks.len());
        self.blocks.iter().for_each(|block| block.encode(&mut table));
        let waypoints = self.blocks.iter().step_by(self.blocks.len().div_ceil(WAYPOINTS_MAX + 1)).skip(1);
        let piece = Piece {
            table: file.seal(table),
            at,
            data_len,
            first: first.first,
            end: last.end,
            bytes_before: first.bytes_before,
            bytes_end: last.bytes_end(),
            broker_time: last.broker_time,
            publish_time: last.publish_time,
            waypoints: waypoints.map(|block| (block.first, block.bytes_before.max(first.bytes_before))).collect(),
        };
        file.list_piece(incarnation, compacted, &piece);
        Some(piece)
    }
}
