//! Writing what a survey found sound, in the way that recovery does. It can be cut off and run again.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::survey::{Survey, examine, stream_of};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::format::file::{FileBuilder, FileId, Kind};
use crate::format::piece::{Piece, PieceBuilder};
use crate::format::records::JOURNALS;
use crate::journal::record;
use crate::log::LEDGER_ENTRIES;
use crate::session::{Running, Session};
use crate::storage::remove_journal;
use crate::upkeep::files::Draft;

pub(super) async fn repair(engine: &Arc<Engine>, survey: &mut Survey) -> Result<()> {
    if survey.bad_format {
        engine.write_format().await?;
    }
    for (key, version) in &survey.bad_heads {
        engine.metadata.delete(key, *version).await?;
    }
    let running = Running::start(engine.clone()).await?;
    let session = running.session.clone();
    let mut drafts = Vec::new();
    let mut releases = Vec::new();
    for (name, mut state) in std::mem::take(&mut survey.topics) {
        let incarnation = state.head.incarnation;
        let manifest = &mut state.manifest;
        let mut copier = Copier { session: &session, bad_files: &survey.bad_files, incarnation, drafts: &mut drafts };
        copier.replace_damaged(&mut manifest.pieces, false).await?;
        if let Some(copy) = &mut manifest.compacted {
            copy.entries = copier.replace_damaged(&mut copy.pieces, true).await?;
        }
        while manifest.ledgers.len() as u64 <= manifest.end / LEDGER_ENTRIES {
            manifest.ledgers.push(engine.next_ledger().await?);
        }
        // The damaged files are set aside below, not deleted.
        state.saved_files.clear();
        releases.push(session.release(&stream_of(name, state)));
    }
    for release in releases {
        release.await?;
    }
    running.stop().await;

    let mut set_aside = std::mem::take(&mut survey.bad_files);
    let journals = engine.journal_ids(JOURNALS).await?;
    let is_named = |file: &FileId| {
        let path = engine.medium.locate(&file.to_string());
        survey
            .report
            .problems
            .iter()
            .any(|problem| matches!(&problem.cause, Error::Damaged { file, .. } if *file == path))
    };
    let present = engine.medium.list().await?;
    set_aside.extend(present.iter().map(|(file, _)| *file).filter(|file| file.kind == Kind::Journal && is_named(file)));
    set_aside.retain(|file| present.iter().any(|(present, _)| present == file));
    for &id in &journals {
        record::remove(engine, id).await?;
    }
    if let Some(local) = engine.medium.local() {
        local.run(move |local| local.set_aside(&set_aside)).await?;
    }
    for id in journals {
        remove_journal(engine, id).await?;
    }
    Ok(())
}

struct Copier<'a> {
    session: &'a Session,
    bad_files: &'a BTreeSet<FileId>,
    incarnation: u64,
    drafts: &'a mut Vec<Draft>,
}

impl Copier<'_> {
    /// Copies the sound blocks of the pieces that lie in damaged files. For a compacted copy it counts the entries.
    async fn replace_damaged(&mut self, pieces: &mut Vec<Piece>, compacted: bool) -> Result<u64> {
        let engine = &self.session.engine;
        let mut entries = 0;
        for piece in std::mem::take(pieces) {
            let is_bad = self.bad_files.contains(&piece.file());
            let mut builder = PieceBuilder::default();
            if is_bad || compacted {
                let file = engine.medium.get(piece.file().to_string()).await?;
                for (block, index, data) in examine(engine, &piece, file.as_ref()).sound {
                    let mut records = Vec::new();
                    entries += block.records(&index, &mut records).map_or(0, |()| records.len() as u64);
                    builder.push_block(&block, &index, data);
                }
            }
            if !is_bad {
                pieces.push(piece);
                continue;
            }
            let draft = self.session.files.draft(Kind::Segment);
            let mut file = FileBuilder::new(draft.id);
            if let Some(piece) = builder.finish(&mut file, self.incarnation, compacted) {
                draft.write(&engine.medium, file).await?;
                pieces.push(piece);
                self.drafts.push(draft);
            }
        }
        Ok(entries)
    }
}
