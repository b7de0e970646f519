//! Reads of a topic's durable entries, wherever they lie.
//!
//! A read holds nothing in place. If retirement moves or deletes a block under it, the checksum or the read fails,
//! and it looks again.

mod damage;
mod search;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use entry::{Record, Run};

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::format::block::{BLOCK_BYTES, Block, data_is_sound};
use crate::format::checkpoint::CompactedCopy;
use crate::format::file::{FileId, Span};
use crate::format::piece::Piece;
use crate::state::{Extent, State, Stream, piece_from};
use crate::time::BrokerClock;

/// One round of I/O covers at most this many blocks.
const BLOCKS_MAX: usize = 4096;
/// This close to the end of a piece, reading ahead goes on into the next.
const AHEAD_BYTES: u32 = 4 << 20;
const TRIES_MAX: u32 = 8;

pub(crate) const BAD_TABLE: &str = "a table of blocks fails its checksum";
pub(crate) const BAD_INDEX: &str = "an index fails its checksum";
pub(crate) const BAD_DATA: &str = "a block of entries fails its checksum";

/// What [`Reader::find`] looks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Search {
    /// The first entry that the broker took at or after this time.
    BrokerTime(u64),
    /// The first entry that was published at or after this time. An entry that is dated far ahead of the broker's clock
    /// is passed over if a later one was published before this time.
    PublishTime(u64),
    /// The first offset from which at most this many payload bytes remain.
    BytesToEnd(u64),
}

/// Reads a log's durable entries.
#[derive(Clone)]
pub struct Reader(Source);

#[derive(Clone)]
enum Source {
    Nothing { end: Arc<AtomicU64> },
    Stored(Stored),
}

#[derive(Clone)]
struct Stored {
    stream: Arc<Stream>,
    engine: Arc<Engine>,
    /// A reader of the compacted copy has the number of the commit that sets the copy, and the copy itself.
    compacted: Option<(u64, Arc<CompactedCopy>)>,
    keeps_stamps: bool,
}

impl Reader {
    pub(crate) fn new(stream: Arc<Stream>, engine: Arc<Engine>, compacted: Option<(u64, Arc<CompactedCopy>)>) -> Self {
        Self(Source::Stored(Stored { stream, engine, compacted, keeps_stamps: false }))
    }

    pub(crate) fn of_nothing(end: Arc<AtomicU64>) -> Self {
        Self(Source::Nothing { end })
    }

    /// Makes this reader give broker times as they were stamped, with no correction for steps of the clock. A
    /// [`Compaction`](crate::Compaction) must be given these, since corrections change and apply to its copy too.
    pub fn keep_stamps(&mut self) {
        if let Source::Stored(stored) = &mut self.0 {
            stored.keeps_stamps = true;
        }
    }

    /// Up to `count` records, starting with the first at or past `from`. It gives none only at the end.
    ///
    /// It stops before a damaged block, and fails only if that block comes first.
    pub async fn index(&self, from: u64, count: usize) -> Result<Vec<Record>, Error> {
        match &self.0 {
            Source::Stored(stored) if count > 0 => stored.retry(|| stored.index(from, count)).await,
            _ => Ok(Vec::new()),
        }
    }

    /// Reads the entries at `offsets`, which must rise. The runs come in order, lack the offsets that do not exist, and
    /// may hold neighbouring entries too.
    pub async fn read(&self, offsets: &[u64]) -> Result<Vec<Arc<Run>>, Error> {
        let Source::Stored(stored) = &self.0 else { return Ok(Vec::new()) };
        let mut runs = Vec::new();
        let mut offsets = offsets;
        while !offsets.is_empty() {
            let (found, through) = stored.retry(|| stored.read(offsets)).await?;
            runs.extend(found.into_iter().map(Arc::new));
            offsets = &offsets[offsets.partition_point(|&offset| offset < through).max(1)..];
        }
        Ok(runs)
    }

    /// The first offset that is not trimmed and fits the search, or else the durable end.
    ///
    /// If the answer lies in a damaged part, it gives the start of that part.
    pub async fn find(&self, search: Search) -> Result<u64, Error> {
        match &self.0 {
            Source::Nothing { end } => Ok(end.load(Relaxed)),
            Source::Stored(stored) => stored.retry(|| stored.find(search)).await,
        }
    }

    /// The offsets of the damaged blocks among `offsets`, in rising order. Call it after a read has met damage.
    ///
    /// Each block is read afresh, and a disk or a store that fails to answer is an error and not damage. Where a
    /// piece's table is damaged, the range is that of the whole piece. If `offsets` starts in a gap, the block after
    /// the gap is always checked, since [`index`](Self::index) reads it.
    pub async fn damage(&self, offsets: Range<u64>) -> Result<Vec<Range<u64>>, Error> {
        match &self.0 {
            Source::Nothing { .. } => Ok(Vec::new()),
            Source::Stored(stored) => stored.damage(offsets).await,
        }
    }
}

impl std::fmt::Debug for Reader {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Reader").finish_non_exhaustive()
    }
}

/// What a reader may see at one moment.
struct View<'a> {
    first: u64,
    end: u64,
    bytes_end: u64,
    pieces: &'a [Piece],
    extents: Option<&'a std::collections::VecDeque<Extent>>,
}

/// Blocks that follow one another.
#[derive(Default)]
struct Window {
    blocks: Vec<(FileId, Block)>,
    /// Only entries in this range may be shown.
    first: u64,
    end: u64,
    /// The piece that they are from, and the next.
    pieces: [Option<Piece>; 2],
    clock: BrokerClock,
}

fn index_span((file, block): &(FileId, Block)) -> Span {
    Span { file: *file, at: block.index_at, len: block.index_len }
}

/// The spans of a block's index and of its payloads.
pub(crate) fn block_spans(placed: &(FileId, Block)) -> [Span; 2] {
    [index_span(placed), Span { file: placed.0, at: placed.1.data_at, len: placed.1.data_len }]
}

/// The first of `blocks`, and those after it that start within `reach` offsets of it or of `from`.
fn within_reach(mut blocks: impl Iterator<Item = (FileId, Block)>, from: u64, reach: u64) -> Vec<(FileId, Block)> {
    let Some(first) = blocks.next() else { return Vec::new() };
    let until = first.1.first.max(from).saturating_add(reach);
    [first].into_iter().chain(blocks.take_while(|(_, block)| block.first < until)).take(BLOCKS_MAX).collect()
}

impl Stored {
    /// Runs one round of a read, once few enough others are running. It tries again if blocks have moved meanwhile.
    async fn retry<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        let _permit = self.engine.reads.acquire().await.map_err(|_| Error::Closed)?;
        let mut tries = 0;
        loop {
            let layout = self.layout();
            tries += 1;
            match attempt().await {
                Err(_) if tries < TRIES_MAX && self.layout() != layout => {}
                // The next owner may have deleted the file, which is no damage.
                Err(error) => return Err(self.stream.ended().cloned().unwrap_or(error)),
                found => return found,
            }
        }
    }

    /// The bytes are charged while they are on their way. What the caller keeps of them, it charges itself.
    async fn fetch(&self, spans: Vec<Span>) -> Result<Vec<Bytes>> {
        let _memory = self.engine.budget.charge(spans.iter().map(|span| span.len as usize).sum());
        self.engine.medium.read(spans).await
    }

    fn layout(&self) -> u64 {
        self.stream.state.lock().layout
    }

    /// Gives `None` for damage. If blocks have moved since `layout`, the failure proves nothing and stays an error.
    fn unless_damaged<T>(&self, layout: u64, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if error.is_damage() && self.layout() == layout && self.stream.ended().is_none() => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    fn place(&self, extent: &Extent) -> (FileId, Block) {
        (FileId::of_journal(self.stream.journal, extent.file), extent.block)
    }

    fn view<'a>(&'a self, state: &'a State) -> View<'a> {
        let manifest = &state.manifest;
        let Some((sequence, own)) = &self.compacted else {
            let first = manifest.first;
            let end = manifest.end;
            let bytes_end = manifest.bytes_end;
            return View { first, end, bytes_end, pieces: &manifest.pieces, extents: Some(&state.extents) };
        };
        // Once its commit is durable, the copy may be moved or replaced.
        let copy = if state.compacted_by >= *sequence { manifest.compacted.as_ref() } else { Some(&**own) };
        let pieces = copy.map_or(&[][..], |copy| &copy.pieces);
        View { first: 0, end: own.horizon, bytes_end: copy.map_or(0, |copy| copy.info().bytes), pieces, extents: None }
    }

    async fn table(&self, piece: &Piece) -> Result<Arc<[Block]>> {
        if let Some(blocks) = self.engine.tables.lock().get(&piece.table) {
            return Ok(blocks);
        }
        let bytes = self.fetch(vec![piece.table.span]).await?;
        let damage = || self.engine.medium.damage(piece.file(), piece.table.span.at, BAD_TABLE);
        let blocks: Arc<[Block]> = piece.blocks(&bytes[0]).ok_or_else(damage)?.into();
        self.engine.tables.lock().insert(piece.table, blocks.clone(), size_of_val(&*blocks));
        Ok(blocks)
    }

    /// The first block with an entry at or past `from`, and those after it that start within `reach` offsets.
    async fn window(&self, from: u64, reach: u64) -> Result<Window> {
        let mut window = self.locate(from, reach);
        self.fill(&mut window, from, reach).await?;
        Ok(window)
    }

    /// As much of a window as memory holds: its piece, or else its blocks in the journal.
    fn locate(&self, from: u64, reach: u64) -> Window {
        let state = self.stream.state.lock();
        let view = self.view(&state);
        let mut window = Window { first: view.first, end: view.end, clock: state.clock.clone(), ..Window::default() };
        let from = from.max(view.first);
        if from >= view.end {
            return window;
        }
        if let Some(piece) = piece_from(view.pieces, from) {
            window.pieces = [Some(piece.clone()), piece_from(view.pieces, piece.end).cloned()];
        } else if let Some(extents) = view.extents {
            let extents = extents.range(extents.partition_point(|extent| extent.block.end <= from)..);
            window.blocks = within_reach(extents.map(|extent| self.place(extent)), from, reach);
        }
        window
    }

    /// Takes the window's blocks from the table of its piece, if it has one.
    async fn fill(&self, window: &mut Window, from: u64, reach: u64) -> Result<()> {
        if let Some(piece) = &window.pieces[0] {
            let table = self.table(piece).await?;
            let from = from.max(window.first);
            let blocks = &table[table.partition_point(|block| block.end <= from)..];
            window.blocks = within_reach(blocks.iter().map(|block| (piece.file(), *block)), from, reach);
        }
        Ok(())
    }

    fn records(&self, (file, block): &(FileId, Block), index: &[u8], out: &mut Vec<Record>) -> Result<()> {
        block.records(index, out).ok_or_else(|| self.engine.medium.damage(*file, block.index_at, BAD_INDEX))
    }

    fn correct_times(&self, window: &Window, records: &mut [Record]) {
        if !self.keeps_stamps {
            window.clock.correct(records);
        }
    }

    async fn read_index(&self, placed: &(FileId, Block)) -> Result<Vec<Record>> {
        let mut records = Vec::new();
        self.records(placed, &self.fetch(vec![index_span(placed)]).await?[0], &mut records)?;
        Ok(records)
    }

    async fn index(&self, from: u64, count: usize) -> Result<Vec<Record>> {
        let window = self.window(from, count as u64).await?;
        let indexes = match self.fetch(window.blocks.iter().map(index_span).collect()).await {
            // The file that is missing or cut short may be that of a later block.
            Err(error) if error.is_damage() => self.fetch(vec![index_span(&window.blocks[0])]).await?,
            indexes => indexes?,
        };
        let mut records = Vec::with_capacity(count.min(indexes.iter().map(|index| index.len() / 2).sum()));
        for (placed, index) in window.blocks.iter().zip(&indexes) {
            let sound = records.len();
            match self.records(placed, index, &mut records) {
                Err(_) if sound > 0 => {
                    records.truncate(sound);
                    break;
                }
                outcome => outcome?,
            }
            let passed = records.partition_point(|record| record.offset < from.max(window.first));
            records.drain(..passed);
        }
        records.truncate(records.partition_point(|record| record.offset < window.end).min(count));
        // A few records must not keep the room for their whole block.
        if records.capacity() > 2 * records.len() {
            records = records.to_vec();
        }
        self.correct_times(&window, &mut records);
        Ok(records)
    }

    /// Reads the first of `offsets`, and gives the offset below which it has dealt with them all.
    async fn read(&self, offsets: &[u64]) -> Result<(Vec<Run>, u64)> {
        let from = offsets[0];
        let last = offsets[offsets.len() - 1];
        let reach = last.saturating_sub(from).saturating_add(1);
        let mut window = self.locate(from, reach);
        // An offset that does not exist must not lead to a piece that nobody asked for, which may be damaged.
        let start = window.pieces[0].as_ref().map_or(0, |piece| piece.first).max(window.first);
        if from < start {
            return Ok((Vec::new(), start));
        }
        self.fill(&mut window, from, reach).await?;
        let wanted = |block: &Block| {
            let below = |limit: u64| offsets.partition_point(|&offset| offset < limit);
            let start = below(block.first.max(window.first));
            &offsets[start..below(block.end.min(window.end)).max(start)]
        };
        let mut bytes = 0;
        let mut through = u64::MAX;
        window.blocks.retain(|(_, block)| {
            let has_room = bytes < self.engine.tuning.read_bytes;
            if has_room {
                through = block.end;
                bytes += if wanted(block).is_empty() { 0 } else { block.data_len as usize + block.index_len as usize };
            }
            has_room && !wanted(block).is_empty()
        });
        if offsets.len() > 1 {
            self.read_ahead(&window);
        }
        let parts = self.fetch(window.blocks.iter().flat_map(block_spans).collect()).await?;

        let mut runs = Vec::new();
        let mut picked = Vec::new();
        let mut picked_data = Vec::new();
        let mut finish = |mut records: Vec<Record>, data: Bytes| {
            if !records.is_empty() {
                records.shrink_to_fit();
                self.correct_times(&window, &mut records);
                runs.push(Run::new(records, data).expect("a sound index rises and adds up to its payloads"));
            }
        };
        for (placed @ (file, block), [index, data]) in window.blocks.iter().zip(parts.as_chunks().0) {
            let mut records = Vec::new();
            self.records(placed, index, &mut records)?;
            if !data_is_sound(index, data) {
                return Err(self.engine.medium.damage(*file, block.data_at, BAD_DATA));
            }
            let mut wanted = wanted(block);
            let mut at = 0;
            let visible = block.first >= window.first && block.end <= window.end;
            if visible && data.len() >= BLOCK_BYTES / 4 && 2 * wanted.len() > records.len() {
                picked_data.shrink_to_fit();
                finish(std::mem::take(&mut picked), std::mem::take(&mut picked_data).into());
                finish(records, data.clone());
                continue;
            }
            // A few entries are copied out, so that they do not keep their whole block in memory.
            for record in records {
                while wanted.first().is_some_and(|&offset| offset < record.offset) {
                    wanted = &wanted[1..];
                }
                if wanted.first() == Some(&record.offset) {
                    picked.push(record);
                    picked_data.extend_from_slice(&data[at..][..record.size as usize]);
                }
                at += record.size as usize;
            }
        }
        picked_data.shrink_to_fit();
        finish(picked, picked_data.into());
        Ok((runs, through))
    }

    fn read_ahead(&self, window: &Window) {
        let ([Some(piece), next], Some((_, block))) = (&window.pieces, window.blocks.first()) else { return };
        let payloads = |piece: &Piece, at: u32| Span { file: piece.file(), at, len: piece.at + piece.data_len - at };
        let rest = payloads(piece, block.data_at);
        self.engine.medium.read_ahead(rest);
        if let Some(next) = next.as_ref().filter(|_| rest.len < AHEAD_BYTES) {
            let at = next.at.saturating_add(next.data_len);
            self.engine.medium.read_ahead(Span {
                file: next.file(),
                at,
                len: next.table.span.end().saturating_sub(at.into()) as u32,
            });
            self.engine.medium.read_ahead(Span { file: next.file(), at: next.at, len: next.data_len.min(AHEAD_BYTES) });
        }
    }
}
