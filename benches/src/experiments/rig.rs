//! The broker of an experiment.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use client::Client;
use harness::{Broker, eventually};
use serde_json::Value;
use tempfile::TempDir;

use super::figures::Figures;
use crate::compare::absolute;
use crate::usage;

/// Whatever gets nowhere for this long is stuck.
pub(super) const STALL_MAX: Duration = Duration::from_secs(60);

/// What to start, and where.
#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Target {
    /// A setting for the broker
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub(super) settings: Vec<String>,
    /// Geminga's binary
    #[arg(long, env = "BROKER", default_value = "target/release/geminga", value_parser = absolute)]
    broker: PathBuf,
    /// The folder for the broker's data, on the disk that is to be measured
    #[arg(long, env = "BENCH_OUTPUT", default_value = "target/bench", value_parser = absolute)]
    output: PathBuf,
}

pub(super) struct Rig {
    pub(super) broker: Broker,
    /// It never reconnects, so a connection that the broker drops fails the experiment.
    pub(super) client: Client,
    pub(super) budget_mib: u64,
    _folder: TempDir,
}

impl Rig {
    /// Starts a broker with `settings` under the user's, and perhaps with a limit on its open files.
    pub(super) async fn start(
        target: &Target,
        budget_mib: u64,
        settings: &[&str],
        files_max: Option<u64>,
    ) -> Result<Self> {
        ensure!(target.broker.is_file(), "there is no {}: run `cargo build --release`", target.broker.display());
        let is_budget = |setting: &String| setting.starts_with("memoryBudgetMB");
        ensure!(!target.settings.iter().any(is_budget), "give the budget with --budget-mb, as the goals depend on it");
        fs::create_dir_all(&target.output)?;
        let folder = tempfile::Builder::new().prefix("run-").tempdir_in(&target.output)?;
        let mut program = target.broker.clone();
        if let Some(files_max) = files_max {
            program = folder.path().join("limited");
            fs::write(&program, format!("#!/bin/sh\nulimit -n {files_max} && exec \"$BROKER\" \"$@\"\n"))?;
            fs::set_permissions(&program, fs::Permissions::from_mode(0o755))?;
        }
        let mut lines = vec![format!("memoryBudgetMB={budget_mib}")];
        lines.extend(settings.iter().map(|&line| line.to_owned()).chain(target.settings.clone()));
        let environment = [("BROKER", target.broker.display().to_string())];
        let broker = Broker::start(&program, "standalone", folder.path(), &lines, &environment).await?;
        let mut options = client::Options::default();
        options.retry_for = Duration::ZERO;
        options.silence_max = 2 * STALL_MAX;
        let client = Client::new(&format!("pulsar://127.0.0.1:{}", broker.port), options)?;
        Ok(Self { broker, client, budget_mib, _folder: folder })
    }

    pub(super) fn pid(&self) -> Result<u32> {
        self.broker.pid().context("the broker is not running")
    }

    /// Holds the most resident memory that the broker has had since it started to one and a half times its budget.
    pub(super) fn check_peak(&self, figures: &Figures, name: &str) -> Result<()> {
        figures.at_most(name, usage::peak_mib(self.pid()?)?, 1.5 * self.budget_mib as f64, "MiB");
        Ok(())
    }

    /// Calls a route under a topic's path.
    pub(super) async fn admin(&self, method: &str, topic: &str, route: &str, body: &str) -> Result<String> {
        self.broker.admin(method, &format!("{}/{route}", topic.replace("://", "/")), body).await
    }

    /// Reads a route under a topic's path. It tries again, as a broker that is out of connections may refuse it.
    pub(super) async fn get(&self, topic: &str, route: &str) -> Result<Value> {
        Ok(serde_json::from_str(&eventually(STALL_MAX, || self.admin("GET", topic, route, "")).await?)?)
    }
}
