//! Framing.
//!
//! ```text
//! u32 size of the rest | u32 size of the command | command | entry (SEND and MESSAGE only)
//! ```
//!
//! Sizes are big-endian. The command is a protobuf message whose field 1 is its kind, and whose body is the field with
//! that number.

use prost::encoding;

use crate::fields::{Fields, Value};
use crate::{Command, Kind};

/// Why bytes are not a frame. The stream cannot be read any further.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FrameError {
    /// The frame's own size is past the limit.
    #[error("a frame of {bytes} bytes is over the limit of {bytes_max}")]
    TooLarge {
        /// The size that it claims.
        bytes: usize,
        /// The limit.
        bytes_max: usize,
    },
    /// The sizes or the protobuf encoding are wrong.
    #[error("the frame is not a well-formed Pulsar command")]
    Malformed,
    /// The command's number is newer than this crate.
    #[error("command {0} is not known")]
    Unknown(u32),
}

/// One frame, borrowed from a buffer, with its command not yet decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Frame<'a> {
    /// The command's number on the wire.
    pub number: u32,
    /// The command's body, for [`view`](crate::view).
    pub body: &'a [u8],
    /// What follows the command, for [`entry`](crate::entry).
    pub entry: &'a [u8],
}

impl<'a> Frame<'a> {
    /// The whole size of the frame at the start of `buffer`, once four bytes are there.
    #[inline]
    pub fn size(buffer: &[u8], bytes_max: usize) -> Result<Option<usize>, FrameError> {
        let Some(head) = buffer.first_chunk() else { return Ok(None) };
        let bytes = (u32::from_be_bytes(*head) as usize).saturating_add(4);
        if bytes > bytes_max { Err(FrameError::TooLarge { bytes, bytes_max }) } else { Ok(Some(bytes)) }
    }

    /// The frame at the start of `buffer` and its size, or `None` until it is whole.
    #[inline]
    pub fn next(buffer: &'a [u8], bytes_max: usize) -> Result<Option<(Self, usize)>, FrameError> {
        let Some(frame) = Self::size(buffer, bytes_max)?.and_then(|size| buffer.get(4..size)) else { return Ok(None) };
        let (command, entry) = split_sized(frame).ok_or(FrameError::Malformed)?;
        // What every client writes for the frequent commands: the kind, and then a short body.
        if let [8, kind @ 2..16, key, length @ 0..0x80, body @ ..] = command
            && *key == kind << 3 | 2
            && body.len() == usize::from(*length)
        {
            return Ok(Some((Self { number: u32::from(*kind), body, entry }, frame.len() + 4)));
        }
        let (number, body) = find_body(command)?;
        Ok(Some((Self { number, body, entry }, frame.len() + 4)))
    }

    /// Which command this is, if it is known.
    #[inline]
    pub fn kind(&self) -> Option<Kind> {
        Kind::from_number(self.number)
    }

    /// Decodes the command.
    pub fn command(&self) -> Result<Command, FrameError> {
        Command::decode(self.kind().ok_or(FrameError::Unknown(self.number))?, self.body)
    }

    /// Counts the body's fields and those of the messages in it. A decoded field may take 24 times its size on the
    /// wire, so a server bounds this before it calls [`command`](Self::command).
    pub fn field_count(&self) -> usize {
        let nested = match self.kind() {
            Some(Kind::Producer) => [7, 7],
            Some(Kind::Subscribe) => [12, 17],
            Some(Kind::GetOrCreateSchema) => [3, 3],
            _ => [0, 0],
        };
        count_fields(self.body, &nested)
    }
}

pub(crate) fn count_fields(message: &[u8], nested: &[u64]) -> usize {
    let mut fields = Fields(message);
    let mut count = 0;
    while let Ok(Some((number, value))) = fields.next() {
        count += match value {
            Value::Bytes(inner) if nested.contains(&number) => 1 + count_fields(inner, &[]),
            _ => 1,
        };
    }
    count
}

/// Fields may come in any order, so the kind is found first.
fn find_body(command: &[u8]) -> Result<(u32, &[u8]), FrameError> {
    let mut fields = Fields(command);
    let mut kind = None;
    let mut body = &[][..];
    while let Some(field) = fields.next()? {
        if let (1, Value::Number(number)) = field {
            kind = u32::try_from(number).ok();
        }
    }
    let kind = kind.ok_or(FrameError::Malformed)?;
    fields = Fields(command);
    while let Some(field) = fields.next()? {
        if let (number, Value::Bytes(bytes)) = field
            && number == u64::from(kind)
        {
            body = bytes;
        }
    }
    Ok((kind, body))
}

/// Splits off what a leading big-endian `u32` measures.
#[inline]
pub(crate) fn split_sized(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (size, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u32::from_be_bytes(*size) as usize)
}

/// Appends a frame, less the `entry_bytes` that the caller adds.
pub(crate) fn write(out: &mut Vec<u8>, kind: Kind, body: &impl prost::Message, entry_bytes: usize) {
    let start = begin(out, kind);
    encoding::message::encode(kind as u32, body, out);
    end(out, start, entry_bytes);
}

/// Starts a frame, up to the key of its command's body.
pub(crate) fn begin(out: &mut Vec<u8>, kind: Kind) -> usize {
    let start = out.len();
    out.extend_from_slice(&[0, 0, 0, 0, 0, 0, 0, 0, 8, kind as u8]);
    start
}

/// Fills in the sizes of the frame that began at `start`.
pub(crate) fn end(out: &mut [u8], start: usize, entry_bytes: usize) {
    let command_bytes = out.len() - start - 8;
    out[start..][..4].copy_from_slice(&((4 + command_bytes + entry_bytes) as u32).to_be_bytes());
    out[start + 4..][..4].copy_from_slice(&(command_bytes as u32).to_be_bytes());
}
