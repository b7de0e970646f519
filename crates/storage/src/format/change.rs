//! The changes that make up a commit. Each is a kind and its fields.

use std::ops::Range;

use entry::Record;

use super::block::{Block, decode_record, encode_record};
use super::checkpoint::CompactedCopy;
use super::codec::{Input, Put, put_option};

/// A longer run of offsets is stored as several, so that the work of applying a commit is in proportion to its size.
const RUN_MAX: u64 = 1024;

#[derive(Debug)]
pub(crate) enum Change<'a> {
    /// The commit's next block.
    Append(Block),
    /// The record of the newest entry.
    Last(Record),
    Ledger(u64),
    Trim {
        first: u64,
        bytes_before: u64,
    },
    Value {
        key: &'a str,
        value: Option<&'a [u8]>,
    },
    CreateCursor {
        id: u64,
        name: &'a str,
        cursor: &'a [u8],
        properties: &'a [u8],
    },
    DeleteCursor {
        id: u64,
    },
    ResetCursor {
        id: u64,
        cursor: &'a [u8],
    },
    CursorProperties {
        id: u64,
        properties: &'a [u8],
    },
    Ack {
        id: u64,
        offsets: Offsets<'a>,
    },
    AckBefore {
        id: u64,
        offset: u64,
    },
    /// The bits are fixed64 words.
    AckPart {
        id: u64,
        offset: u64,
        bits: &'a [u8],
    },
    Redelivered {
        id: u64,
        offsets: Offsets<'a>,
    },
    Compacted(Option<CompactedCopy>),
}

impl<'a> Change<'a> {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        let mut start = |kind: u8, numbers: &[u64], blobs: &[&[u8]]| {
            out.push(kind);
            numbers.iter().for_each(|number| out.number(*number));
            blobs.iter().for_each(|blob| out.blob(blob));
        };
        match self {
            Self::Append(block) => {
                start(1, &[], &[]);
                block.encode(out);
            }
            Self::Last(record) => {
                start(2, &[], &[]);
                encode_record(record, out);
            }
            Self::Ledger(id) => start(3, &[*id], &[]),
            Self::Trim { first, bytes_before } => start(4, &[*first, *bytes_before], &[]),
            Self::Value { key, value } => {
                start(5, &[], &[key.as_bytes()]);
                put_option(out, *value, |value, out| out.blob(value));
            }
            Self::CreateCursor { id, name, cursor, properties } => {
                start(6, &[*id], &[name.as_bytes(), cursor, properties]);
            }
            Self::DeleteCursor { id } => start(7, &[*id], &[]),
            Self::ResetCursor { id, cursor } => start(8, &[*id], &[cursor]),
            Self::CursorProperties { id, properties } => start(9, &[*id], &[properties]),
            Self::Ack { id, offsets } => start(10, &[*id], &[offsets.0]),
            Self::AckBefore { id, offset } => start(11, &[*id, *offset], &[]),
            Self::AckPart { id, offset, bits } => start(12, &[*id, *offset], &[bits]),
            Self::Redelivered { id, offsets } => start(13, &[*id], &[offsets.0]),
            Self::Compacted(copy) => {
                start(14, &[], &[]);
                put_option(out, copy.as_ref(), CompactedCopy::encode);
            }
        }
    }

    pub(crate) fn decode(input: &mut Input<'a>) -> Option<Self> {
        Some(match input.byte()? {
            1 => Self::Append(Block::decode(input)?),
            2 => Self::Last(decode_record(input)?),
            3 => Self::Ledger(input.number()?),
            4 => Self::Trim { first: input.amount()?, bytes_before: input.amount()? },
            5 => Self::Value { key: input.text()?, value: input.option(Input::blob)? },
            6 => Self::CreateCursor {
                id: input.amount()?,
                name: input.text()?,
                cursor: input.blob()?,
                properties: input.blob()?,
            },
            7 => Self::DeleteCursor { id: input.number()? },
            8 => Self::ResetCursor { id: input.number()?, cursor: input.blob()? },
            9 => Self::CursorProperties { id: input.number()?, properties: input.blob()? },
            10 => Self::Ack { id: input.number()?, offsets: Offsets(input.blob()?) },
            11 => Self::AckBefore { id: input.number()?, offset: input.number()? },
            12 => Self::AckPart { id: input.number()?, offset: input.number()?, bits: input.blob()? },
            13 => Self::Redelivered { id: input.number()?, offsets: Offsets(input.blob()?) },
            14 => Self::Compacted(input.option(CompactedCopy::decode)?),
            _ => return None,
        })
    }
}

/// Offsets in any order, as runs: the zigzag distance from the end of the run before, and the length.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offsets<'a>(&'a [u8]);

impl<'a> Offsets<'a> {
    /// Keeps those below `end`. Gives `None` if there are none.
    pub(crate) fn new(offsets: &[u64], end: u64, scratch: &'a mut Vec<u8>) -> Option<Self> {
        scratch.clear();
        let mut offsets = offsets.iter().copied().filter(|&offset| offset < end).peekable();
        let mut before = 0;
        while let Some(start) = offsets.next() {
            let mut length = 1;
            while length < RUN_MAX && offsets.next_if_eq(&(start + length)).is_some() {
                length += 1;
            }
            let distance = start.wrapping_sub(before) as i64;
            scratch.number(((distance << 1) ^ (distance >> 63)) as u64);
            scratch.number(length);
            before = start + length;
        }
        (!scratch.is_empty()).then_some(Self(scratch))
    }

    pub(crate) fn each(self, mut visit: impl FnMut(Range<u64>)) -> Option<()> {
        let mut input = Input(self.0);
        let mut end = 0u64;
        while !input.is_empty() {
            let zigzag = input.number()?;
            let start = end.wrapping_add((zigzag >> 1) ^ (zigzag & 1).wrapping_neg());
            end = start.checked_add(input.number().filter(|&length| length <= RUN_MAX)?)?;
            visit(start..end);
        }
        Some(())
    }
}
