//! A temporary file. It has no name, so it is gone once it is closed, even after a crash.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tokio::runtime::Handle;

use crate::error::{Error, Result};

/// The file is synced this often. Otherwise the system would write gigabytes at once, and hold up the journal's syncs.
const SYNC_BYTES: u64 = 16 << 20;

pub(crate) struct ScratchFile {
    /// It is taken out only when this is dropped.
    file: Option<File>,
    dir: PathBuf,
    runtime: Handle,
}

impl ScratchFile {
    pub(crate) fn create(dir: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(dir).map_err(|cause| error(dir, &cause))?;
        Ok(Self { file: Some(file), dir: dir.into(), runtime: Handle::current() })
    }

    pub(crate) fn write(&self, at: u64, bytes: &[u8]) -> Result<()> {
        let is_sync_due = (at + bytes.len() as u64) / SYNC_BYTES > at / SYNC_BYTES;
        self.call(|file| file.write_all_at(bytes, at))?;
        if is_sync_due { self.call(File::sync_data) } else { Ok(()) }
    }

    pub(crate) fn read(&self, at: u64, buffer: &mut [u8]) -> Result<()> {
        self.call(|file| file.read_exact_at(buffer, at))
    }

    fn call(&self, call: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        call(self.file.as_ref().expect("the file is open until it is dropped"))
            .map_err(|cause| error(&self.dir, &cause))
    }
}

impl Drop for ScratchFile {
    /// Freeing a large file can take a second, which must not pass on one of the runtime's threads.
    fn drop(&mut self) {
        let file = self.file.take();
        self.runtime.spawn_blocking(move || drop(file));
    }
}

fn error(dir: &Path, cause: &io::Error) -> Error {
    Error::Scratch { dir: dir.display().to_string(), cause: cause.to_string() }
}
