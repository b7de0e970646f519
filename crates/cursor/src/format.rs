//! A cursor's stored form. Every number is an unsigned LEB128 varint.
//!
//! ```text
//! version (1), first unacked offset
//! for each acked range:      unacked entries before it, its length;                  then 0
//! for each partly acked one: step from the one before, number of words, the words;   then 0
//! for each redelivered one:  step from the one before, its count;                    then 0
//! ```
//! The first step of a list counts from one before the first unacked offset, so no step is 0.
//!
//! A cursor with millions of holes has the version 66, the letter B, and a bitmap in place of the list of ranges:
//!
//! ```text
//! number of words, then each word in 8 bytes, little-endian
//! ```
//! The bitmap starts at the multiple of 64 at or below the first unacked offset. A set bit is an acked entry past that
//! offset.

use crate::page::{PAGE, place};
use crate::{ACK_SET_WORDS_MAX, Cursor, OFFSET_LIMIT};

const VERSION: u64 = 1;
const BITMAP_VERSION: u64 = b'B' as u64;

/// Up to this many holes are always stored as ranges, which every release can read.
const LISTED_HOLES_MAX: u64 = 5_000_000;

/// Why bytes are not a cursor.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// The bytes were written in a format that this version does not know.
    #[error("the cursor has format {0}, but only the formats {VERSION} and {BITMAP_VERSION} are known")]
    Version(u64),
    /// The bytes are cut short or damaged.
    #[error("the cursor is damaged at byte {0}")]
    Damaged(usize),
}

fn put(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl Reader<'_> {
    fn require(&self, sound: bool) -> Result<(), DecodeError> {
        if sound { Ok(()) } else { Err(DecodeError::Damaged(self.position)) }
    }

    fn number(&mut self) -> Result<u64, DecodeError> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = *self.bytes.get(self.position).ok_or(DecodeError::Damaged(self.position))?;
            self.require(shift < 63 || byte <= 1)?;
            self.position += 1;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                break;
            }
        }
        Ok(number)
    }

    /// Adds the next number to `offset`, and says whether it was other than 0.
    fn step(&mut self, offset: &mut u64) -> Result<bool, DecodeError> {
        let step = self.number()?;
        self.require(step <= OFFSET_LIMIT - *offset)?;
        *offset += step;
        Ok(step > 0)
    }
}

impl Cursor {
    /// Appends the cursor's stored form to `out`. It takes about two bytes for each hole. Past five million holes, it
    /// takes one bit for each entry if that is less.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let first = self.first_unacked();
        let span = self.acks.top() - first;
        let is_bitmap = span > 2 * LISTED_HOLES_MAX && self.holes() > LISTED_HOLES_MAX.max(span / 16);
        put(out, if is_bitmap { BITMAP_VERSION } else { VERSION });
        put(out, first);
        if is_bitmap {
            self.encode_bitmap(out);
        } else {
            self.encode_ranges(out);
        }

        let mut end = first;
        for (offset, bits) in &self.parts {
            put(out, offset + 1 - end);
            put(out, bits.len() as u64);
            bits.iter().for_each(|word| put(out, *word));
            end = offset + 1;
        }
        put(out, 0);

        let mut end = first;
        for (offset, count) in &self.redeliveries {
            put(out, offset + 1 - end);
            put(out, u64::from(*count));
            end = offset + 1;
        }
        put(out, 0);
    }

    fn encode_ranges(&self, out: &mut Vec<u8>) {
        let mut end = self.first_unacked();
        for range in self.acked_ranges() {
            put(out, range.start - end);
            put(out, range.end - range.start);
            end = range.end;
        }
        put(out, 0);
    }

    fn encode_bitmap(&self, out: &mut Vec<u8>) {
        let first = self.first_unacked();
        let count = (self.acks.top().div_ceil(64) - first / 64) as usize;
        put(out, count as u64);
        out.reserve(8 * count + 64);
        let words = (first / PAGE..).flat_map(|page| self.acks.page_bits(page)).skip(place(first).0);
        for (index, word) in words.take(count).enumerate() {
            let past_first = if index == 0 { u64::MAX << (first % 64) } else { u64::MAX };
            out.extend_from_slice(&(word & past_first).to_le_bytes());
        }
    }

    fn decode_ranges(&mut self, reader: &mut Reader) -> Result<(), DecodeError> {
        let mut end = self.first_unacked();
        while reader.step(&mut end)? {
            let start = end;
            let has_length = reader.step(&mut end)?;
            reader.require(has_length)?;
            self.acks.append(start..end);
        }
        Ok(())
    }

    fn decode_bitmap(&mut self, reader: &mut Reader) -> Result<(), DecodeError> {
        let first = self.first_unacked();
        let count = reader.number()?;
        let (words, _) = reader.bytes[reader.position..].as_chunks::<8>();
        reader.require(count <= words.len() as u64 && count <= OFFSET_LIMIT / 64 - first / 64)?;
        for (word, start) in words[..count as usize].iter().zip((first / 64 * 64..).step_by(64)) {
            let word = u64::from_le_bytes(*word);
            reader.require(start > first || word.trailing_zeros() > (first % 64) as u32)?;
            reader.position += 8;
            self.acks.append_word(start, word);
        }
        Ok(())
    }

    /// Reads exactly what [`encode`](Self::encode) wrote. Time and memory are in proportion to `bytes`.
    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let mut reader = Reader { bytes, position: 0 };
        let decode_acks = match reader.number()? {
            VERSION => Self::decode_ranges,
            BITMAP_VERSION => Self::decode_bitmap,
            other => return Err(DecodeError::Version(other)),
        };
        let mut first = 0;
        reader.step(&mut first)?;
        let mut cursor = Self::new(first);
        decode_acks(&mut cursor, &mut reader)?;

        let mut end = first;
        while reader.step(&mut end)? {
            let words = reader.number()?;
            reader.require(words <= ACK_SET_WORDS_MAX as u64 && !cursor.is_acked(end - 1))?;
            let bits = (0..words).map(|_| reader.number()).collect::<Result<Box<[u64]>, _>>()?;
            reader.require(bits.last().is_some_and(|word| *word != 0))?;
            cursor.set_part(end - 1, bits);
        }

        let mut end = first;
        while reader.step(&mut end)? {
            let count = u32::try_from(reader.number()?).unwrap_or(0);
            reader.require(count > 0 && !cursor.is_acked(end - 1))?;
            cursor.redeliveries.insert(end - 1, count);
        }
        reader.require(reader.position == bytes.len())?;
        Ok(cursor)
    }
}
