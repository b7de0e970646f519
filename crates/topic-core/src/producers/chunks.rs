//! Deduplication within a chunked message.
//!
//! A producer that reconnects sends its message's chunks again, and some clients drop a message whose chunks repeat. So
//! a chunk that is stored already is not stored twice. A producer that has restarted may use the same identity for other
//! bytes, so the chunks are compared by their digests.

use entry::Chunk;

/// After this long, a message that is begun again is stored anew. Consumers give up on its first chunks after a minute.
const REPEAT_WINDOW_MILLIS: u64 = 45_000;

/// The chunks that are stored of a message that is not yet whole.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Partial {
    message: u64,
    count: u64,
    stored: u64,
    /// The wall-clock time of the first chunk.
    began_at: u64,
    first_digest: u64,
    /// Of all stored chunks.
    digest: u64,
    /// While the producer sends them again: the next index, and the digest of those before it.
    replay: Option<(u64, u64)>,
    /// A repeat differed, so the rest must not be added to what is stored.
    is_spoiled: bool,
}

/// Whether a chunk has been stored before.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Repeat {
    No,
    Same,
    Different,
}

/// Judges a producer's next chunk, and brings `partial` up to date as if a new one were stored.
pub(super) fn judge(partial: &mut Option<Box<Partial>>, chunk: Chunk, digest: u32, wall_time: u64) -> Repeat {
    let index = u64::from(chunk.index);
    let count = u64::from(chunk.count);
    let digest = u64::from(digest);
    let known = partial.as_deref_mut().filter(|known| known.message == chunk.message && known.count == count);
    match known {
        Some(known) if index == 0 && known.can_replay(digest, wall_time) => {
            known.replay = Some((1, digest));
            Repeat::Same
        }
        _ if index == 0 => {
            *partial = Some(Box::new(Partial {
                message: chunk.message,
                count,
                stored: 1,
                began_at: wall_time,
                first_digest: digest,
                digest,
                replay: None,
                is_spoiled: false,
            }));
            Repeat::No
        }
        Some(known) if known.is_spoiled => Repeat::Different,
        Some(known) if index < known.stored => known.replay_chunk(index, digest),
        Some(known) if index == known.stored => {
            known.stored += 1;
            known.digest = chain(known.digest, digest);
            known.replay = None;
            partial.take_if(|known| known.stored == count);
            Repeat::No
        }
        _ => Repeat::No,
    }
}

fn chain(earlier: u64, digest: u64) -> u64 {
    earlier.wrapping_mul(0x100_0000_01b3) ^ digest
}

impl Partial {
    fn can_replay(&self, first_digest: u64, wall_time: u64) -> bool {
        !self.is_spoiled
            && first_digest == self.first_digest
            && wall_time.abs_diff(self.began_at) < REPEAT_WINDOW_MILLIS
    }

    fn replay_chunk(&mut self, index: u64, digest: u64) -> Repeat {
        if let Some((_, earlier)) = self.replay.filter(|(next, _)| *next == index) {
            let digest = chain(earlier, digest);
            self.replay = Some((index + 1, digest));
            self.is_spoiled = index + 1 == self.stored && digest != self.digest;
        }
        if self.is_spoiled { Repeat::Different } else { Repeat::Same }
    }

    /// Six numbers, each as eight big-endian bytes.
    pub(super) fn encode(&self) -> Vec<u8> {
        let numbers = [self.message, self.count, self.stored, self.began_at, self.first_digest, self.digest];
        numbers.map(u64::to_be_bytes).concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let numbers = bytes.as_chunks().0.first_chunk()?.map(u64::from_be_bytes);
        let [message, count, stored, began_at, first_digest, digest] = numbers;
        Some(Self { message, count, stored, began_at, first_digest, digest, replay: None, is_spoiled: false })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each chunk is its index, its digest and its time. The result has `+` for stored, `=` for a repeat, `!` for refused.
    fn check(chunks: &[(u32, u32, u64)], expected: &str) {
        let mut partial = None;
        let verdicts = chunks.iter().map(|&(index, digest, time)| {
            match judge(&mut partial, Chunk { message: 7, index, count: 4 }, digest, time) {
                Repeat::No => '+',
                Repeat::Same => '=',
                Repeat::Different => '!',
            }
        });
        assert_eq!(verdicts.collect::<String>(), expected, "{chunks:?}");
    }

    fn in_order(indexes: &[u32]) -> Vec<(u32, u32, u64)> {
        indexes.iter().map(|&index| (index, 100 + index, 0)).collect()
    }

    #[test]
    fn each_chunk_is_stored_once_however_it_is_repeated() {
        check(&in_order(&[0, 0, 1, 2, 3]), "+=+++");
        check(&in_order(&[0, 1, 1, 2, 3]), "++=++");
        check(&in_order(&[0, 1, 2, 0, 1, 2, 3]), "+++===+");
        check(&in_order(&[0, 1, 2, 1, 2, 3]), "+++==+");
    }

    #[test]
    fn other_bytes_under_the_same_identity_are_never_joined_to_the_stored_ones() {
        check(&[(0, 1, 0), (1, 2, 0), (0, 9, 0), (1, 8, 0), (2, 7, 0)], "+++++");
        check(&[(0, 1, 0), (1, 2, 0), (0, 1, 0), (1, 8, 0), (2, 7, 0), (0, 1, 0), (1, 8, 0)], "++=!!++");
    }

    #[test]
    fn a_message_that_is_begun_again_much_later_is_stored_anew() {
        check(&[(0, 1, 0), (1, 2, 0), (0, 1, 60_000), (1, 2, 60_000)], "++++");
    }
}
