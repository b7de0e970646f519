//! The second pass: the entries that hold the chosen messages, with the other messages of their batches emptied.

use entry::{Flags, Record, Run};

use crate::error::Result;
use crate::select::Place;
use crate::sorter::Sorted;
use crate::source::Slice;

pub(crate) struct Copier {
    kept: Sorted<2>,
    batch_bytes_max: usize,
    /// How many of the messages that the first pass could look into have been copied.
    pub(crate) messages: u64,
    /// Where the last of them stands in its batch.
    pub(crate) last_batch_index: Option<u32>,
}

impl Copier {
    pub(crate) fn new(kept: Sorted<2>, batch_bytes_max: usize) -> Self {
        Self { kept, batch_bytes_max, messages: 0, last_batch_index: None }
    }

    /// The offset of the next entry that is wanted.
    pub(crate) fn next_offset(&self) -> Option<u64> {
        self.kept.peek().map(|row| Place::from_row(row).offset)
    }

    pub(crate) fn copy(&mut self, slice: &Slice) -> Result<Run> {
        let mut records = Vec::new();
        let mut data = Vec::new();
        let mut keep = Vec::new();
        for (record, entry) in slice.entries() {
            let Some((last, count)) = self.take_places(record, &mut keep)? else { continue };
            // A batch that cannot be thinned is kept whole.
            let thinned = (count < last.live).then(|| protocol::entry::compact(entry, &keep, self.batch_bytes_max));
            let thinned = thinned.and_then(Result::ok);
            let entry = thinned.as_deref().unwrap_or(entry);
            let mut record = *record;
            record.size = entry.len() as u32;
            records.push(record);
            data.extend_from_slice(entry);

            let is_opaque = last.live == 0;
            self.messages += if is_opaque { 0 } else { count.into() };
            let last_index = if is_opaque { record.messages.saturating_sub(1) } else { last.index };
            self.last_batch_index = record.flags.contains(Flags::BATCH).then_some(last_index);
        }
        Ok(Run::new(records, data.into()).expect("entries come in order"))
    }

    /// Marks in `keep` the messages of this entry that are kept. Gives the last of them and their number, if there are any.
    fn take_places(&mut self, record: &Record, keep: &mut Vec<bool>) -> Result<Option<(Place, u32)>> {
        keep.clear();
        let mut last = None;
        let mut count = 0;
        while let Some(place) = self.kept.peek().map(Place::from_row).filter(|place| place.offset <= record.offset) {
            self.kept.next()?;
            // An earlier entry is missing only if it was damaged after the first pass, and has been skipped.
            if place.offset == record.offset {
                keep.resize(place.index as usize, false);
                keep.push(true);
                last = Some(place);
                count += 1;
            }
        }
        Ok(last.map(|last| {
            keep.resize(record.messages as usize, false);
            (last, count)
        }))
    }
}
