//! `geminga check`: verifies a stopped broker's data folder, and salvages a damaged one.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use broker::DataFolder;
use indicatif::{ProgressBar, ProgressStyle};

use crate::units;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The data folder
    #[arg(value_name = "DIR", default_value = "data", env = "GEMINGA_DATA_DIR")]
    folder: PathBuf,
    /// Keep all that is sound, drop what is damaged, and list what was lost. This changes the folder: copy it first
    #[arg(long)]
    salvage: bool,
}

impl Options {
    pub(crate) async fn run(self) -> Result<()> {
        let folder = DataFolder::new(&self.folder);
        let name = self.folder.display();
        ensure!(folder.metadata().exists(), "{name} is not a data folder: there is no {}", folder.metadata().display());
        let explain = |error| match error {
            broker::Error::FolderInUse(_) => anyhow!("{name} is in use by a broker; stop that first"),
            error => error.into(),
        };
        // It draws only on a terminal.
        let bar = ProgressBar::no_length();
        bar.set_style(ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?);
        let progress = |done, total| {
            bar.set_length(total);
            bar.set_position(done);
        };
        let report = if self.salvage {
            let metadata = Arc::new(folder.hold().map_err(explain)?);
            let report = storage::salvage(&folder.storage(), metadata.clone(), progress).await;
            metadata.close();
            report
        } else {
            storage::check(&folder.storage(), Arc::new(folder.inspect().map_err(explain)?), progress).await
        };
        bar.finish_and_clear();

        let storage::Report { topics, entries, files, bytes, problems, notes, .. } = report?;
        let mut lines: Vec<_> = notes.iter().map(|note| format!("note: {note}")).collect();
        lines.extend(
            problems.iter().map(|problem| format!("{}: {problem}", if self.salvage { "lost" } else { "damaged" })),
        );
        lines.push(format!("Topics: {topics}. Entries: {entries}. Files: {files}, of {}.", units::size(bytes as f64)));
        if problems.is_empty() {
            lines.push(format!("{name} is sound."));
        } else if self.salvage {
            lines.push(format!("{name} is salvaged, and a broker can start on it."));
        }
        // The verdict counts even if nobody reads the output.
        let written = lines.iter().try_for_each(|line| writeln!(io::stdout(), "{}", units::printable(line)));
        ensure!(
            problems.is_empty() || self.salvage,
            "{name} is damaged; restore a backup, or keep what is sound with `geminga check --salvage {name}`"
        );
        Ok(written?)
    }
}
