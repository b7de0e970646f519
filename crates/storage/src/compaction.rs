//! Writing a compacted copy. The caller chooses what to keep.

use std::path::PathBuf;
use std::sync::Arc;

use entry::Run;

use crate::error::Error;
use crate::format::checkpoint::CompactedCopy;
use crate::format::file::{FileBuilder, Kind};
use crate::format::piece::PieceBuilder;
use crate::session::Session;
use crate::state::Stream;
use crate::upkeep::files::Draft;

/// What a compaction left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CompactedInfo {
    /// The copy stands for the entries below this offset.
    pub horizon: u64,
    /// How many entries it kept.
    pub entries: u64,
    /// Their payload bytes.
    pub bytes: u64,
    /// The offset of the last of them.
    pub last: Option<u64>,
}

/// A compacted copy that is being written. Dropping it deletes its files.
pub struct Compaction {
    home: Option<(Arc<Stream>, Arc<Session>)>,
    builder: PieceBuilder,
    compacted: Compacted,
    end: u64,
    bytes: u64,
    failure: Option<Error>,
}

/// A finished copy, for [`Log::set_compacted`](crate::Log::set_compacted). Dropping it deletes its files.
#[derive(Debug)]
pub struct Compacted {
    pub(crate) copy: CompactedCopy,
    pub(crate) drafts: Vec<Draft>,
    /// The journal and the stream that it was made for.
    pub(crate) writer: (u64, u64),
}

impl Compaction {
    pub(crate) fn new(home: Option<(Arc<Stream>, Arc<Session>)>) -> Self {
        let writer = home.as_ref().map_or((0, 0), |(stream, _)| (stream.journal, stream.id));
        let compacted = Compacted { copy: CompactedCopy::default(), drafts: Vec::new(), writer };
        Self { home, builder: PieceBuilder::default(), compacted, end: 0, bytes: 0, failure: None }
    }

    /// The most memory that this holds, apart from the run that is being pushed.
    pub fn buffer_bytes(&self) -> usize {
        self.home.as_ref().map_or(0, |(_, session)| session.engine.tuning.segment_bytes as usize / 2)
    }

    /// Where the caller may make unnamed temporary files: the data folder if there is one, or else `$TMPDIR` or
    /// `/var/tmp`. It is not `/tmp`, which is often held in memory.
    pub fn scratch_dir(&self) -> PathBuf {
        match self.home.as_ref().and_then(|(_, session)| session.engine.medium.local()) {
            Some(local) => local.disk.path().into(),
            None => std::env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from),
        }
    }

    /// Fails while the disk is too full for a copy, or once the log has ended.
    pub fn check_room(&self) -> Result<(), Error> {
        let Some((stream, session)) = &self.home else { return Ok(()) };
        match stream.ended() {
            Some(error) => Err(error.clone()),
            None => session.engine.medium.check_room(),
        }
    }

    /// Adds entries, which keep their offsets. Runs must come in rising order.
    pub async fn push(&mut self, run: Run) -> Result<(), Error> {
        let Some(last) = run.records().last().filter(|_| self.home.is_some()) else { return Ok(()) };
        if run.records()[0].offset < self.end {
            return Err(Error::Refused("compacted entries must come in rising order"));
        }
        self.builder.push_entries(run.records(), run.data(), self.bytes);
        self.compacted.copy.entries += run.records().len() as u64;
        self.end = last.offset + 1;
        self.bytes += run.data().len() as u64;
        if self.builder.len() >= self.buffer_bytes() { self.write().await } else { Ok(()) }
    }

    /// Ends a copy that stands for the entries below `horizon`.
    pub async fn finish(mut self, horizon: u64) -> Result<Compacted, Error> {
        if horizon < self.end {
            return Err(Error::Refused("a compacted copy cannot reach past its horizon"));
        }
        self.write().await?;
        self.compacted.copy.horizon = horizon;
        Ok(self.compacted)
    }

    async fn write(&mut self) -> Result<(), Error> {
        let Some((stream, session)) = &self.home else { return Ok(()) };
        if let Some(error) = &self.failure {
            return Err(error.clone());
        }
        self.check_room()?;
        let draft = session.files.draft(Kind::Segment);
        let mut file = FileBuilder::new(draft.id);
        if let Some(piece) = std::mem::take(&mut self.builder).finish(&mut file, stream.incarnation, true) {
            // The entries have left the builder, so a write that fails or is cancelled spoils the copy.
            self.failure = Some(Error::Refused("an earlier write of this compaction did not finish"));
            draft.write(&session.engine.medium, file).await?;
            self.failure = None;
            self.compacted.copy.pieces.push(piece);
            self.compacted.drafts.push(draft);
        }
        Ok(())
    }
}

impl std::fmt::Debug for Compaction {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Compaction").field("end", &self.end).finish_non_exhaustive()
    }
}
