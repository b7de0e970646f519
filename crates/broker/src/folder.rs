//! What lies where in a standalone broker's data folder.

use std::path::{Path, PathBuf};

use metadata::{Embedded, Memory, OpenError};

use crate::Error;

/// The parts of a standalone broker's data folder.
#[derive(Clone, Debug)]
pub struct DataFolder(PathBuf);

impl DataFolder {
    /// Names the folder. Nothing is read or made.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self(path.as_ref().into())
    }

    /// The file of tenants, namespaces, policies, schemas and topic heads. Whoever has it open holds the folder.
    pub fn metadata(&self) -> PathBuf {
        self.0.join("metadata.redb")
    }

    /// The folder of journals and segments.
    pub fn storage(&self) -> PathBuf {
        self.0.join("storage")
    }

    /// Opens the metadata for writing, and so holds the folder. Blocks meanwhile.
    pub fn hold(&self) -> Result<Embedded, Error> {
        // Before anything is opened, so that a later release's folder is left untouched.
        storage::check_format(&self.storage()).map_err(|error| Error::other("cannot open the data folder", error))?;
        // The metadata is made first, so no crash leaves this. Starting afresh would sweep every message away.
        let has_messages = self.storage().read_dir().is_ok_and(|mut files| files.next().is_some());
        let file = self.metadata();
        if has_messages && !file.metadata().is_ok_and(|found| found.len() > 0) {
            let cause = format!("{} is missing or empty, but there are messages; restore a backup", file.display());
            return Err(Error::other("cannot open the data folder", cause));
        }
        Embedded::open(file).map_err(|error| self.refusal(error))
    }

    /// A verified copy of the metadata of a broker that is not running. Blocks meanwhile.
    pub fn inspect(&self) -> Result<Memory, Error> {
        storage::check_format(&self.storage()).map_err(|error| Error::other("cannot open the data folder", error))?;
        Memory::load(self.metadata()).map_err(|error| self.refusal(error))
    }

    fn refusal(&self, error: OpenError) -> Error {
        match error {
            OpenError::Locked { .. } => Error::FolderInUse(self.0.clone()),
            error => Error::other("cannot open the data folder", error),
        }
    }
}
