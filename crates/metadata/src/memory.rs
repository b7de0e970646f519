//! A store that lasts as long as the process.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

use crate::records::{Records, Staged};
use crate::{Error, Metadata, OpenError, Record, Transaction, Version, Watch, check_folder, check_key, file};

/// Records in memory. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Memory(Arc<Mutex<Records>>);

impl Memory {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// A copy of the records in the file of a stopped [`Embedded`](crate::Embedded), with all checksums verified.
    ///
    /// The file is written to only if a crash left it in need of recovery.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, OpenError> {
        Ok(Self(Arc::new(Mutex::new(file::read(path.as_ref())?))))
    }
}

#[async_trait]
impl Metadata for Memory {
    async fn get(&self, key: &str) -> Result<Option<Record>, Error> {
        check_key(key)?;
        Ok(self.0.lock().get(key))
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>, Error> {
        check_folder(folder)?;
        Ok(self.0.lock().list(folder))
    }

    async fn scan(&self, folder: &str) -> Result<Vec<(String, Record)>, Error> {
        check_folder(folder)?;
        Ok(self.0.lock().scan(folder))
    }

    async fn commit(&self, transaction: Transaction) -> Result<Vec<Option<Version>>, Error> {
        transaction.validate()?;
        let mut records = self.0.lock();
        let mut staged = Staged::new();
        let versions = records.stage(&transaction, &mut staged)?;
        records.publish(staged);
        Ok(versions)
    }

    async fn watch(&self, folder: &str) -> Result<Watch, Error> {
        check_folder(folder)?;
        Ok(self.0.lock().watch(folder))
    }
}
