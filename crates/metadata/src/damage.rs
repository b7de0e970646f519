//! Where a file is damaged. redb does not say, but its check stops at the first bad page, so that is the last one read.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fs, io};

use redb::backends::InMemoryBackend;
use redb::{BackendError, Builder, StorageBackend};

/// The start of the first page that fails its check, or the end of a file that is cut short. Otherwise it is 0, the header.
///
/// It works on a copy in memory, since redb writes to what it opens this way.
pub(crate) fn locate(path: &Path) -> u64 {
    let Ok(bytes) = copy_of(path) else { return 0 };
    let len = bytes.len().unwrap_or(0);
    let last_read = Arc::new(AtomicU64::new(0));
    let copy = Watched { bytes, last_read: last_read.clone() };
    match Builder::new().set_cache_size(0).set_check_integrity_on_open(true).create_with_backend(copy) {
        Ok(_) => 0,
        Err(error) if error.to_string().contains("truncated") => len,
        Err(_) => last_read.load(Relaxed).min(len),
    }
}

pub(crate) fn copy_of(path: &Path) -> io::Result<InMemoryBackend> {
    let bytes = fs::read(path)?;
    let copy = InMemoryBackend::new();
    let copied = copy.set_len(bytes.len() as u64).and_then(|()| copy.write(0, &bytes));
    copied.map(|()| copy).map_err(|error| io::Error::other(error.to_string()))
}

#[derive(Debug)]
struct Watched {
    bytes: InMemoryBackend,
    last_read: Arc<AtomicU64>,
}

impl StorageBackend for Watched {
    fn len(&self) -> Result<u64, BackendError> {
        self.bytes.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.last_read.store(offset, Relaxed);
        self.bytes.read(offset, out)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.bytes.set_len(len)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.bytes.write(offset, data)
    }
}
