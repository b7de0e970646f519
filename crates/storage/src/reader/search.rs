//! Searches by time and by size. They narrow down from pieces to blocks to records, by the figures of each part's last
//! entry. A search that meets damage gives the earliest offset that could be right, so that its caller loses nothing.

use super::{Search, Stored};
use crate::error::Result;
use crate::format::block::Block;
use crate::format::file::FileId;
use crate::format::piece::Piece;
use crate::time::is_outlier;

/// A search by publish time reads this many tables and indexes of parts that end with an outlier. After that it looks
/// only into parts that end with an ordinary entry, so a producer whose clock is always ahead does not cause a scan.
const OUTLIER_READS_MAX: u32 = 64;

impl Stored {
    pub(super) async fn find(&self, search: Search) -> Result<u64> {
        match search {
            Search::PublishTime(time) => self.find_published(time).await,
            Search::BrokerTime(time) => self.bisect(|broker_time, _| broker_time < time).await,
            Search::BytesToEnd(limit) => self.bisect(|_, bytes_left| bytes_left > limit).await,
        }
    }

    /// Finds the first entry for which `is_before` is false, given its broker time and the bytes from there to the end.
    async fn bisect(&self, is_before: impl Fn(u64, u64) -> bool) -> Result<u64> {
        let (layout, clock, visible, bytes_end) = {
            let state = self.stream.state.lock();
            let view = self.view(&state);
            (state.layout, state.clock.clone(), view.first..view.end, view.bytes_end)
        };
        let passes = |offset: u64, stamp: u64, bytes: u64| {
            offset < visible.start || is_before(clock.time_of(offset, stamp), bytes_end.saturating_sub(bytes))
        };
        let passes_block = |block: &Block| passes(block.end - 1, block.broker_time, block.bytes_end());
        let passes_piece = |piece: &Piece| passes(piece.end - 1, piece.broker_time, piece.bytes_end);
        let clamp = |offset: u64| offset.max(visible.start).min(visible.end);
        let (piece, mut placed) = {
            let state = self.stream.state.lock();
            let view = self.view(&state);
            let extent = view
                .extents
                .and_then(|extents| extents.get(extents.partition_point(|extent| passes_block(&extent.block))));
            (view.pieces.get(view.pieces.partition_point(passes_piece)).cloned(), extent.map(|one| self.place(one)))
        };
        if let Some(piece) = piece {
            let Some(table) = self.unless_damaged(layout, self.table(&piece).await)? else {
                return Ok(clamp(piece.first));
            };
            placed = table.get(table.partition_point(passes_block)).map(|block| (piece.file(), *block));
        }
        let Some(placed @ (_, block)) = placed else { return Ok(visible.end) };
        let Some(records) = self.unless_damaged(layout, self.read_index(&placed).await)? else {
            return Ok(clamp(block.first));
        };
        let mut bytes = block.bytes_before;
        let mut found = block.end;
        for record in records {
            if !passes(record.offset, record.broker_time, bytes) {
                found = record.offset;
                break;
            }
            bytes += u64::from(record.size);
        }
        if self.compacted.is_none() && found <= visible.end {
            self.stream.state.lock().found = Some((found, bytes));
        }
        Ok(clamp(found))
    }

    /// Finds the entry after the last one whose record is dated before `time`.
    ///
    /// A record that is dated before `time` proves that all ordinary entries up to it are too. An ordinary record that
    /// is not proves that no later one is. An outlier that is not proves nothing, so the search goes on past it.
    async fn find_published(&self, time: u64) -> Result<u64> {
        let (layout, mut answer) = {
            let state = self.stream.state.lock();
            let view = self.view(&state);
            let extents =
                view.extents.into_iter().flatten().map(|extent| (extent.block.end, extent.block.publish_time));
            let mut parts = view.pieces.iter().map(|piece| (piece.end, piece.publish_time)).chain(extents);
            let passed = parts.rfind(|(_, publish_time)| *publish_time < time);
            (state.layout, passed.map_or(0, |(end, _)| end).max(view.first))
        };
        let mut outlier_reads = 0;
        let mut is_worth_reading = |ends_with_outlier: bool| {
            outlier_reads += u32::from(ends_with_outlier);
            !ends_with_outlier || outlier_reads <= OUTLIER_READS_MAX
        };
        let mut next = answer;
        'parts: loop {
            let mut window = self.locate(next, u64::MAX);
            let clock = window.clock.clone();
            let ends_with_outlier = |end: u64, stamp, published| is_outlier(published, clock.time_of(end - 1, stamp));
            if let Some(piece) = window.pieces[0].clone() {
                let is_outlier = ends_with_outlier(piece.end, piece.broker_time, piece.publish_time);
                if is_worth_reading(is_outlier) {
                    self.unless_damaged(layout, self.fill(&mut window, next, u64::MAX).await)?;
                }
                if window.blocks.is_empty() && is_outlier {
                    next = piece.end;
                    continue;
                }
            }
            let Some((_, last)) = window.blocks.last() else { break };
            next = last.end;
            let mut blocks: &[(FileId, Block)] = &window.blocks;
            if let Some(passed) = blocks.iter().rposition(|(_, block)| block.publish_time < time) {
                answer = blocks[passed].1.end;
                blocks = &blocks[passed + 1..];
            }
            for placed @ (_, block) in blocks {
                let is_outlier = ends_with_outlier(block.end, block.broker_time, block.publish_time);
                if is_worth_reading(is_outlier) {
                    let records = self.unless_damaged(layout, self.read_index(placed).await)?.unwrap_or_default();
                    let passed = records.iter().rfind(|record| record.max_publish_time < time);
                    answer = answer.max(passed.map_or(0, |record| record.offset + 1));
                }
                if !is_outlier {
                    break 'parts;
                }
            }
        }
        self.first_entry_from(answer, layout).await
    }

    /// Steps over a gap, such as those of a compacted copy.
    async fn first_entry_from(&self, offset: u64, layout: u64) -> Result<u64> {
        let records = self.unless_damaged(layout, self.index(offset, 1).await)?;
        let end = self.view(&self.stream.state.lock()).end;
        Ok(match records.as_deref() {
            Some([record, ..]) => record.offset,
            Some([]) if self.compacted.is_some() => end,
            _ => offset.min(end),
        })
    }
}
