//! Finding out exactly which entries cannot be read.

use std::ops::Range;

use super::{BAD_DATA, Stored, block_spans};
use crate::error::Result;
use crate::format::block::{Block, data_is_sound};
use crate::format::file::FileId;

/// The verdict on one block, or on a whole piece whose table is damaged.
struct Checked {
    offsets: Range<u64>,
    is_damaged: bool,
}

impl Stored {
    pub(super) async fn damage(&self, offsets: Range<u64>) -> Result<Vec<Range<u64>>> {
        let mut damaged = Vec::new();
        let mut next = offsets.start;
        while next < offsets.end {
            let Some(mut checked) = self.retry(|| self.check_part(next, false)).await? else { break };
            if checked.offsets.start >= offsets.end && next > offsets.start {
                break;
            }
            if checked.is_damaged {
                let Some(again) = self.retry(|| self.check_part(next, true)).await? else { break };
                checked = again;
            }
            next = checked.offsets.end;
            damaged.extend(checked.is_damaged.then_some(checked.offsets));
        }
        Ok(damaged)
    }

    /// Checks the first block that has an entry at or past `from`. With `afresh`, no cached page is trusted.
    async fn check_part(&self, from: u64, afresh: bool) -> Result<Option<Checked>> {
        let layout = self.layout();
        let mut window = self.locate(from, 0);
        let visible = window.first..window.end;
        let verdict = |first: u64, end: u64, is_damaged| {
            let offsets = first.max(visible.start)..end.min(visible.end);
            (!offsets.is_empty()).then_some(Checked { offsets, is_damaged })
        };
        if let Some(piece) = window.pieces[0].clone() {
            if afresh {
                self.engine.medium.uncache(piece.table.span);
            }
            if self.unless_damaged(layout, self.fill(&mut window, from, 0).await)?.is_none() {
                return Ok(verdict(piece.first, piece.end, true));
            }
        }
        let Some(placed @ (_, block)) = window.blocks.first() else { return Ok(None) };
        if afresh {
            block_spans(placed).into_iter().for_each(|span| self.engine.medium.uncache(span));
        }
        let is_damaged = self.unless_damaged(layout, self.verify(placed).await)?.is_none();
        Ok(verdict(block.first, block.end, is_damaged))
    }

    async fn verify(&self, placed @ (file, block): &(FileId, Block)) -> Result<()> {
        let parts = self.fetch(block_spans(placed).into()).await?;
        self.records(placed, &parts[0], &mut Vec::new())?;
        if !data_is_sound(&parts[0], &parts[1]) {
            return Err(self.engine.medium.damage(*file, block.data_at, BAD_DATA));
        }
        Ok(())
    }
}
