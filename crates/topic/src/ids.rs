//! Offsets to and from the ids that clients see.

use protocol::MessageId;
use storage::LEDGER_ENTRIES;
use topic_core::Start;

use crate::Position;

/// A topic's ledger ids, rising. Each stands for the next [`LEDGER_ENTRIES`] offsets.
#[derive(Clone, Copy)]
pub(crate) struct Ids<'a>(pub(crate) &'a [u64]);

/// The id before every other, which clients also read as "no message".
pub(crate) const NO_MESSAGE: MessageId = MessageId { ledger: -1, entry: -1 };

impl Ids<'_> {
    #[inline]
    pub(crate) fn of(self, offset: u64) -> MessageId {
        let index = ((offset / LEDGER_ENTRIES) as usize).min(self.0.len().saturating_sub(1));
        let ledger = self.0.get(index).copied().unwrap_or(0);
        MessageId { ledger: ledger as i64, entry: (offset - index as u64 * LEDGER_ENTRIES) as i64 }
    }

    /// The id before that of `offset`, which for the first is entry -1.
    pub(crate) fn before(self, offset: u64) -> MessageId {
        offset.checked_sub(1).map_or(MessageId { entry: -1, ..self.of(0) }, |previous| self.of(previous))
    }

    /// `None` for an id that this incarnation of the topic never gives.
    #[inline]
    pub(crate) fn offset(self, id: MessageId) -> Option<u64> {
        let entry = u64::try_from(id.entry).ok().filter(|&entry| entry < LEDGER_ENTRIES)?;
        let index = self.0.iter().rposition(|&ledger| ledger as i64 == id.ledger)?;
        Some(index as u64 * LEDGER_ENTRIES + entry)
    }

    /// The first offset whose id is `id` or later. It may lie past the topic's end.
    pub(crate) fn first_from(self, id: MessageId) -> u64 {
        let index = self.0.partition_point(|&ledger| (ledger as i64) < id.ledger);
        let within = match self.0.get(index) {
            Some(&ledger) if ledger as i64 == id.ledger => id.entry.clamp(0, LEDGER_ENTRIES as i64) as u64,
            _ => 0,
        };
        index as u64 * LEDGER_ENTRIES + within
    }

    /// The place of a position, or the time that has to be searched for.
    pub(crate) fn start(self, position: Position) -> Result<Start, u64> {
        Ok(match position {
            Position::Earliest => Start::EARLIEST,
            Position::Latest => Start::LATEST,
            Position::At(id) => Start::at(self.first_from(id)),
            Position::After(id) => Start::at(self.offset(id).map_or_else(|| self.first_from(id), |offset| offset + 1)),
            Position::Within(id, unacked_bits) => match self.offset(id) {
                Some(offset) => Start { offset, unacked_bits },
                None => Start::at(self.first_from(id)),
            },
            Position::Time(time) => return Err(time),
        })
    }

    /// As `ledger:entry`.
    pub(crate) fn text(id: MessageId) -> String {
        format!("{}:{}", id.ledger, id.entry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDS: Ids<'_> = Ids(&[5, 9]);

    fn id(ledger: i64, entry: i64) -> MessageId {
        MessageId { ledger, entry }
    }

    #[test]
    fn offsets_come_back_from_their_ids_across_ledgers() {
        for offset in [0, 7, LEDGER_ENTRIES - 1, LEDGER_ENTRIES, LEDGER_ENTRIES + 3] {
            assert_eq!(IDS.offset(IDS.of(offset)), Some(offset));
        }
        assert_eq!(IDS.of(LEDGER_ENTRIES + 3), id(9, 3));
        assert_eq!([IDS.before(0), IDS.before(LEDGER_ENTRIES)], [id(5, -1), id(5, LEDGER_ENTRIES as i64 - 1)]);
    }

    #[test]
    fn foreign_ids_have_no_offset() {
        for foreign in [id(4, 0), id(7, 0), id(5, -1), id(5, LEDGER_ENTRIES as i64), id(-1, -1), id(i64::MAX, i64::MAX)]
        {
            assert_eq!(IDS.offset(foreign), None, "{foreign:?}");
        }
    }

    #[test]
    fn any_id_has_a_place() {
        let places = [id(-1, -1), id(5, -1), id(5, 4), id(5, i64::MAX), id(7, 3), id(9, 1), id(i64::MAX, i64::MAX)];
        let expected = [0, 0, 4, LEDGER_ENTRIES, LEDGER_ENTRIES, LEDGER_ENTRIES + 1, 2 * LEDGER_ENTRIES];
        assert_eq!(places.map(|id| IDS.first_from(id)), expected);
    }
}
