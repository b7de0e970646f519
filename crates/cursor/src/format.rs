//! A cursor's stored form. Every number is an unsigned LEB128 varint.
//!
//! ```text
//! version (1), first unacked offset
//! for each acked range:      unacked entries before it, its length;                  then 0
//! for each partly acked one: step from the one before, number of words, the words;   then 0
//! for each redelivered one:  step from the one before, its count;                    then 0
//! ```
//! The first step of a list counts from one before the first unacked offset, so no step is 0.

use crate::{ACK_SET_WORDS_MAX, Cursor, OFFSET_LIMIT};

const VERSION: u64 = 1;

/// Why bytes are not a cursor.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// The bytes were written in a format that this version does not know.
    #[error("the cursor has format {0}, but only format {VERSION} is known")]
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
    /// Appends the cursor's stored form to `out`: two bytes or so for each hole.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let first = self.first_unacked();
        put(out, VERSION);
        put(out, first);

        let mut end = first;
        for range in self.acked_ranges() {
            put(out, range.start - end);
            put(out, range.end - range.start);
            end = range.end;
        }
        put(out, 0);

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

    /// Reads exactly what [`encode`](Self::encode) wrote. Time and memory are in proportion to `bytes`.
    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let mut reader = Reader { bytes, position: 0 };
        match reader.number()? {
            VERSION => {}
            other => return Err(DecodeError::Version(other)),
        }
        let mut first = 0;
        reader.step(&mut first)?;
        let mut cursor = Self::new(first);

        let mut end = first;
        while reader.step(&mut end)? {
            let start = end;
            let has_length = reader.step(&mut end)?;
            reader.require(has_length)?;
            cursor.acks.append(start..end);
        }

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
