//! Verifying a stopped broker's data, and keeping what is sound of it.

mod rebuild;
mod repair;
mod survey;

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use budget::Budget;
use metadata::Metadata;
use names::TopicName;

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::medium::Medium;
use crate::medium::disk::Folder;
use crate::medium::local::Local;
use crate::options::{Options, Tuning};

/// What [`check`] or [`salvage`] found. The data is sound if there are no problems.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// How many topics there are.
    pub topics: u64,
    /// How many sound entries they hold, compacted copies aside.
    pub entries: u64,
    /// How many files were verified.
    pub files: u64,
    /// Their size.
    pub bytes: u64,
    /// All damage, with what it costs.
    pub problems: Vec<Problem>,
    /// What is worth knowing but is no damage, such as where the journal ends after a crash.
    pub notes: Vec<String>,
}

/// One damaged place, and what it costs one topic. Displayed, it says both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// The file and the offset.
    pub(crate) cause: Error,
    /// The topic that is affected, if any one is.
    pub(crate) topic: Option<TopicName>,
    /// What cannot be read.
    pub(crate) loss: Loss,
}

/// What damage has cost.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Loss {
    /// The place holds nothing that is still needed.
    Nothing,
    /// The entries at these offsets.
    Entries(Range<u64>),
    /// What the compacted copy held of these offsets.
    CompactedEntries(Range<u64>),
    /// The list of the topic's pieces. [`salvage`] looks for them in the segments.
    Manifest,
    /// The topic's subscriptions and values. [`salvage`] adds a subscription named `salvaged` to hold its entries.
    Subscriptions,
    /// Commits of the journal: acks, changes to subscriptions, and perhaps a topic's newest entries.
    Commits,
    /// A whole topic.
    Topic,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.cause {
            Error::Damaged { file, offset, problem } => write!(f, "{file}, offset {offset}: {problem}; ")?,
            cause => write!(f, "{cause}; ")?,
        }
        if let Some(topic) = &self.topic {
            write!(f, "{:?} loses ", topic.as_str())?;
        }
        match &self.loss {
            Loss::Nothing => write!(f, "nothing is lost"),
            Loss::Entries(range) => write!(f, "entries {} to {}", range.start, range.end - 1),
            Loss::CompactedEntries(range) => write!(f, "compacted entries {} to {}", range.start, range.end - 1),
            Loss::Manifest => write!(f, "the list of its entries' places, which salvage rebuilds from the segments"),
            Loss::Subscriptions => {
                write!(f, "its subscriptions and deduplication state (salvage adds the subscription \"salvaged\")")
            }
            Loss::Commits if self.topic.is_some() => {
                write!(f, "some acks or changes to its subscriptions (salvage adds the subscription \"salvaged\")")
            }
            Loss::Commits => write!(f, "what was written there may be lost, for any topic that was loaded"),
            Loss::Topic => write!(f, "the topic is lost"),
        }
    }
}

/// Verifies every byte that a stopped broker needs in `dir`, and changes nothing.
///
/// `progress` is given the bytes done and the bytes in all. An error means that the check could not be made.
pub async fn check(
    dir: &Path,
    metadata: Arc<dyn Metadata>,
    mut progress: impl FnMut(u64, u64) + Send,
) -> Result<Report, Error> {
    check_with(&engine(dir, metadata), &mut progress).await
}

/// Like [`check`], and then rewrites what is affected, so that a broker starts and reads all that is sound.
///
/// Lost entries leave gaps, which count as acked. Damaged files are kept, with `.damaged` added to their names.
pub async fn salvage(
    dir: &Path,
    metadata: Arc<dyn Metadata>,
    mut progress: impl FnMut(u64, u64) + Send,
) -> Result<Report, Error> {
    salvage_with(&engine(dir, metadata), &mut progress).await
}

type Progress<'a> = &'a mut (dyn FnMut(u64, u64) + Send);

pub(crate) async fn check_with(engine: &Arc<Engine>, progress: Progress<'_>) -> Result<Report> {
    Ok(survey::survey(engine, progress).await?.report)
}

pub(crate) async fn salvage_with(engine: &Arc<Engine>, progress: Progress<'_>) -> Result<Report> {
    let mut survey = survey::survey(engine, progress).await?;
    if !survey.report.problems.is_empty() {
        repair::repair(engine, &mut survey).await?;
    }
    Ok(survey.report)
}

fn engine(dir: &Path, metadata: Arc<dyn Metadata>) -> Arc<Engine> {
    let local = Local::new(Arc::new(Folder(dir.into())));
    let options = Options::new(Budget::new(256 << 20));
    let tuning = Tuning::for_disk(&options, local.total_bytes);
    Engine::new(Medium::Local(local.into()), metadata, options.budget, tuning)
}
