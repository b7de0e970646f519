//! A durable store for one process: reads come from memory, and one thread writes whatever has queued as one commit.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot};

use crate::file::RecordFile;
use crate::records::{Records, Staged, prefix};
use crate::{Error, Metadata, OpenError, Record, Transaction, Version, Watch, check_folder, check_key};

/// Further callers wait for room.
const QUEUED_COMMITS_MAX: usize = 1024;

type Request = (Transaction, oneshot::Sender<Result<Vec<Option<Version>>, Error>>);

#[derive(Debug)]
struct State {
    /// Only what is durable.
    records: Records,
    /// Keys that a failed commit may have changed on disk. The next commit writes them back as they are in memory.
    doubtful: BTreeSet<String>,
}

/// Records in one file. A commit is synced before it returns or can be read.
#[derive(Debug)]
pub struct Embedded {
    state: Arc<Mutex<State>>,
    writer: Mutex<Option<(mpsc::UnboundedSender<Request>, JoinHandle<()>)>>,
    /// Bounds the queue. A bounded sender would let a waiting caller hold up `close`.
    room: Semaphore,
}

impl Embedded {
    /// Opens the file at `path`, verifying its checksums, or makes it and its folder. Blocks meanwhile.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, OpenError> {
        let path = path.as_ref();
        let (mut file, records) = RecordFile::open(path)?;
        let state = Arc::new(Mutex::new(State { records, doubtful: BTreeSet::new() }));
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let shared = state.clone();
        let thread = thread::Builder::new().name("metadata".into()).spawn(move || {
            let mut group = Vec::new();
            while receiver.blocking_recv_many(&mut group, QUEUED_COMMITS_MAX) > 0 {
                commit_group(&mut file, &shared, std::mem::take(&mut group));
            }
        });
        let thread = thread.map_err(|error| OpenError::Io { path: path.into(), error })?;
        Ok(Self { state, writer: Mutex::new(Some((sender, thread))), room: Semaphore::new(QUEUED_COMMITS_MAX) })
    }

    /// Finishes the queued commits and closes the file, as dropping does. Blocks meanwhile; later commits fail.
    pub fn close(&self) {
        let writer = self.writer.lock().take();
        if let Some((sender, thread)) = writer {
            drop(sender);
            let _ = thread.join();
        }
    }

    /// Keeps a caller from taking a failed commit for undone while a crash could still bring it back.
    async fn settle(&self, is_read: impl Fn(&String) -> bool) -> Result<(), Error> {
        if self.state.lock().doubtful.iter().any(is_read) {
            self.commit(Transaction::new()).await.map_err(|error| match error {
                Error::Unknown(reason) => Error::Unavailable(reason),
                error => error,
            })?;
        }
        Ok(())
    }

    async fn settle_folder(&self, folder: &str) -> Result<(), Error> {
        check_folder(folder)?;
        let prefix = prefix(folder);
        self.settle(|key| key.starts_with(&prefix)).await
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.close();
    }
}

fn commit_group(file: &mut RecordFile, shared: &Mutex<State>, group: Vec<Request>) {
    let mut state = shared.lock();
    let mut staged: Staged = state.doubtful.iter().map(|key| (key.clone(), state.records.get(key))).collect();
    let outcomes: Vec<_> = group.iter().map(|(transaction, _)| state.records.stage(transaction, &mut staged)).collect();
    let last_version = state.records.last_version;
    drop(state);

    let written = if staged.is_empty() { Ok(()) } else { file.write(&staged, last_version) };
    let mut state = shared.lock();
    match &written {
        Ok(()) => {
            state.doubtful.clear();
            state.records.publish(staged);
        }
        Err(error) => {
            tracing::error!("{error}");
            if matches!(error, Error::Unknown(_)) {
                state.doubtful.extend(staged.into_keys());
            }
        }
    }
    drop(state);
    for ((_, reply), outcome) in group.into_iter().zip(outcomes) {
        // A conflict counts only if the write that it may have met became durable.
        let _ = reply.send(written.clone().and(outcome));
    }
}

#[async_trait]
impl Metadata for Embedded {
    async fn get(&self, key: &str) -> Result<Option<Record>, Error> {
        check_key(key)?;
        self.settle(|doubtful| doubtful == key).await?;
        Ok(self.state.lock().records.get(key))
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>, Error> {
        self.settle_folder(folder).await?;
        Ok(self.state.lock().records.list(folder))
    }

    async fn scan(&self, folder: &str) -> Result<Vec<(String, Record)>, Error> {
        self.settle_folder(folder).await?;
        Ok(self.state.lock().records.scan(folder))
    }

    async fn commit(&self, transaction: Transaction) -> Result<Vec<Option<Version>>, Error> {
        transaction.validate()?;
        let closed = || Error::Unavailable("it is closed".into());
        let _room = self.room.acquire().await.map_err(|_| closed())?;
        let (reply, outcome) = oneshot::channel();
        self.writer.lock().as_ref().ok_or_else(closed)?.0.send((transaction, reply)).map_err(|_| closed())?;
        outcome.await.unwrap_or_else(|_| Err(Error::Unknown("the writer stopped".into())))
    }

    async fn watch(&self, folder: &str) -> Result<Watch, Error> {
        check_folder(folder)?;
        Ok(self.state.lock().records.watch(folder))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::Memory;

    fn create_all(file: &mut RecordFile, state: &Mutex<State>, keys: &[&str]) -> Vec<Result<(), Error>> {
        let (group, outcomes): (Vec<_>, Vec<_>) = (keys.iter())
            .map(|&key| {
                let (reply, outcome) = oneshot::channel();
                ((Transaction::new().put(key, "", None).clone(), reply), outcome)
            })
            .unzip();
        commit_group(file, state, group);
        outcomes.into_iter().map(|mut outcome| outcome.try_recv().unwrap().map(drop)).collect()
    }

    #[test]
    fn a_group_commits_in_order_and_a_failure_is_survived() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let away = folder.path().join("away");
        let (mut file, records) = RecordFile::open(&path).unwrap();
        let state = Mutex::new(State { records, doubtful: BTreeSet::new() });
        let conflict = Err(Error::Conflict { index: 0, key: "a".into() });
        assert_eq!(create_all(&mut file, &state, &["a", "a", "b"]), [Ok(()), conflict, Ok(())]);

        file.fail();
        fs::rename(&path, &away).unwrap();
        let outcomes = create_all(&mut file, &state, &["c", "c"]);
        assert!(matches!(outcomes[..], [Err(Error::Unavailable(_)), Err(Error::Unavailable(_))]), "{outcomes:?}");
        assert_eq!(state.lock().records.list(""), ["a", "b"]);
        fs::rename(&away, &path).unwrap();
        assert_eq!(create_all(&mut file, &state, &["c"]), [Ok(())]);
    }

    #[tokio::test]
    async fn a_failed_commit_is_undone_on_disk_before_it_reads_as_undone() {
        let folder = tempfile::tempdir().unwrap();
        let store = Embedded::open(folder.path().join("file")).unwrap();
        store.put("a", "".into(), None).await.unwrap();
        // As if that commit had reached the disk and then failed.
        *store.state.lock() = State { records: Records::new([].into(), 1), doubtful: ["a".into()].into() };
        assert_eq!(store.get("a").await, Ok(None));
        store.close();
        assert_eq!(Memory::load(folder.path().join("file")).unwrap().get("a").await, Ok(None));
    }
}
