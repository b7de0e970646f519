//! Copying blocks into new segments, out of the journal or out of pieces that are small or in a mostly dead file.

use rustc_hash::FxHashSet;

use super::files::Draft;
use crate::error::Result;
use crate::format::block::Block;
use crate::format::file::{FileBuilder, FileId, Kind};
use crate::format::piece::{Piece, PieceBuilder};
use crate::reader::{BAD_TABLE, block_spans};
use crate::session::Session;

/// Small pieces are joined once there are this many of like size, so a slow topic's manifest stays short.
const JOINED_MIN: usize = 8;
/// What a block costs in memory while it is moved, besides its bytes.
const BLOCK_OVERHEAD: u64 = 256;

/// What one new piece is to be made of: old pieces first, then blocks of the journal.
#[derive(Default)]
struct Plan {
    incarnation: u64,
    compacted: bool,
    /// Blocks that end at or below this are trimmed.
    first: u64,
    pieces: Vec<Piece>,
    blocks: Vec<(FileId, Block)>,
    bytes: u64,
}

/// One piece of a list that is being planned.
pub(super) enum PlannedPiece {
    Kept(Piece),
    /// The number of a plan.
    New(usize),
}

/// Plans new pieces for any number of topics, and then writes them into shared files.
pub(super) struct Packer<'a> {
    session: &'a Session,
    plans: Vec<Plan>,
    /// How many more bytes may be joined. Topics fall due together, and the journal must not wait for them all.
    join_bytes: u64,
}

impl<'a> Packer<'a> {
    pub(super) fn new(session: &'a Session) -> Self {
        let is_full = session.engine.medium.local().is_some_and(|local| local.is_full());
        Self { session, plans: Vec::new(), join_bytes: if is_full { 0 } else { session.engine.tuning.segment_bytes } }
    }

    /// Plans a list that has `pieces` and then `blocks`. With `sparse`, pieces may be joined, and leave those files.
    pub(super) fn plan(
        &mut self,
        (incarnation, compacted, first): (u64, bool, u64),
        mut pieces: Vec<Piece>,
        blocks: Vec<(FileId, Block)>,
        sparse: Option<&FxHashSet<FileId>>,
    ) -> Vec<PlannedPiece> {
        let limit = self.session.engine.tuning.segment_bytes;
        let size = |(_, block): &(FileId, Block)| u64::from(block.data_len) + u64::from(block.index_len);
        let join_limit = if sparse.is_some() { self.join_bytes.min(limit / 2) } else { 0 };
        let tail = pieces.split_off(pieces.len() - small_tail(&pieces, blocks.iter().map(size).sum(), join_limit));
        self.join_bytes -= tail.iter().map(Piece::len).sum::<u64>();
        let plan = |pieces: Vec<Piece>| {
            let bytes = pieces.iter().map(Piece::len).sum();
            Plan { incarnation, compacted, first, pieces, blocks: Vec::new(), bytes }
        };
        let mut planned = Vec::with_capacity(pieces.len() + 1);
        for piece in pieces {
            let moves = sparse.is_some_and(|sparse| sparse.contains(&piece.file()));
            planned.push(if moves { self.add(plan(vec![piece])) } else { PlannedPiece::Kept(piece) });
        }
        let mut open = plan(tail);
        for placed in blocks {
            if open.bytes >= limit {
                planned.push(self.add(std::mem::replace(&mut open, plan(Vec::new()))));
            }
            open.bytes += size(&placed) + BLOCK_OVERHEAD;
            open.blocks.push(placed);
        }
        if open.bytes > 0 {
            planned.push(self.add(open));
        }
        planned
    }

    fn add(&mut self, plan: Plan) -> PlannedPiece {
        self.plans.push(plan);
        PlannedPiece::New(self.plans.len() - 1)
    }

    /// Writes the segments, one in memory at a time. Gives each plan's piece, or `None` if it was all trimmed.
    pub(super) async fn write(self, drafts: &mut Vec<Draft>) -> Result<Vec<Option<Piece>>> {
        let engine = &self.session.engine;
        let mut made = Vec::with_capacity(self.plans.len());
        let mut plans = self.plans.into_iter().peekable();
        while let Some(first) = plans.next() {
            let mut bytes = first.bytes;
            let mut batch = vec![first];
            while let Some(plan) = plans.next_if(|plan| bytes + plan.bytes <= engine.tuning.segment_bytes) {
                bytes += plan.bytes;
                batch.push(plan);
            }
            let _memory = engine.budget.charge(bytes as usize);
            let tables = batch.iter().flat_map(|plan| &plan.pieces).map(|piece| piece.table.span).collect();
            let mut tables = engine.medium.read(tables).await?.into_iter();
            for plan in &mut batch {
                let mut blocks = Vec::new();
                for (piece, table) in plan.pieces.iter().zip(&mut tables) {
                    let damage = || engine.medium.damage(piece.file(), piece.table.span.at, BAD_TABLE);
                    let wanted =
                        piece.blocks(&table).ok_or_else(damage)?.into_iter().filter(|block| block.end > plan.first);
                    blocks.extend(wanted.map(|block| (piece.file(), block)));
                }
                plan.blocks.splice(..0, blocks);
            }
            let spans = batch.iter().flat_map(|plan| &plan.blocks).flat_map(block_spans).collect();
            let mut parts = engine.medium.read(spans).await?.into_iter();

            let draft = self.session.files.draft(Kind::Segment);
            let mut file = FileBuilder::new(draft.id);
            let before = made.len();
            for plan in batch {
                let mut builder = PieceBuilder::default();
                for (_, block) in &plan.blocks {
                    builder.push_block(block, &parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
                    tokio::task::coop::consume_budget().await;
                }
                made.push(builder.finish(&mut file, plan.incarnation, plan.compacted));
            }
            if made[before..].iter().any(Option::is_some) {
                draft.write(&engine.medium, file).await?;
                drafts.push(draft);
            }
        }
        Ok(made)
    }
}

/// How many pieces at the end of a list to join with `new_bytes` more. None of them may be more than a quarter of the
/// result, so that a byte is copied only a few times in its life.
fn small_tail(pieces: &[Piece], new_bytes: u64, limit: u64) -> usize {
    let mut total = new_bytes;
    let mut largest = 0;
    let mut best = 0;
    for (count, piece) in (1..).zip(pieces.iter().rev()) {
        total += piece.len();
        largest = largest.max(piece.len());
        if total > limit {
            break;
        }
        if count >= JOINED_MIN && largest <= total / 4 {
            best = count;
        }
    }
    best
}

/// The list that `planned` stood for.
pub(super) fn resolve(planned: Vec<PlannedPiece>, made: &mut [Option<Piece>]) -> Vec<Piece> {
    let piece = |planned| match planned {
        PlannedPiece::Kept(piece) => Some(piece),
        PlannedPiece::New(plan) => made[plan].take(),
    };
    planned.into_iter().filter_map(piece).collect()
}
