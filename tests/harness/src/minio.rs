//! A single MinIO server, standing in for S3.

use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::http;
use crate::process::{Process, free_port};

const CREDENTIAL: &str = "loopback";

/// A MinIO with one bucket: the program in `$GEMINGA_MINIO`, in `target/tools/bin`, or on the `PATH`.
pub struct Minio {
    /// Its S3 port.
    pub port: u16,
    _process: Process,
}

impl Minio {
    /// A broker's `objectStoreUrl`.
    pub const URL: &str = "s3://geminga/data";

    /// Starts one with its data and log in `folder`.
    pub async fn start(folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder.join("data/geminga"))?;
        let port = free_port()?;
        let mut command = Command::new(program()?);
        command
            .current_dir(folder)
            .env_clear()
            .env("HOME", folder)
            .env("MINIO_UPDATE", "off")
            .env("MINIO_BROWSER", "off");
        command.env("MINIO_ROOT_USER", CREDENTIAL).env("MINIO_ROOT_PASSWORD", CREDENTIAL);
        command.args(["server", "data", "--address", &format!("127.0.0.1:{port}")]);
        let mut process = Process::new(command, folder.join("minio.log"));
        process.start(|| async move { http::call(port, "GET", "/minio/health/cluster", "").await.is_ok() }).await?;
        Ok(Self { port, _process: process })
    }

    /// What a broker needs in its environment to reach it at `port`, which may be a proxy's.
    pub fn environment(port: u16) -> Vec<(&'static str, String)> {
        vec![
            ("AWS_ACCESS_KEY_ID", CREDENTIAL.into()),
            ("AWS_SECRET_ACCESS_KEY", CREDENTIAL.into()),
            ("AWS_ALLOW_HTTP", "true".into()),
            ("AWS_REGION", "us-east-1".into()),
            ("AWS_ENDPOINT", format!("http://127.0.0.1:{port}")),
        ]
    }
}

fn program() -> Result<PathBuf> {
    if let Some(path) = env::var_os("GEMINGA_MINIO") {
        return Ok(path::absolute(path)?);
    }
    let tools = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/tools/bin");
    let search_path = env::var_os("PATH").unwrap_or_default();
    let mut candidates = [tools].into_iter().chain(env::split_paths(&search_path)).map(|folder| folder.join("minio"));
    let found = candidates.find(|path| path.is_file());
    found.context("MinIO is missing: install conda-forge's minio-server, and put it on the PATH or in GEMINGA_MINIO")
}
