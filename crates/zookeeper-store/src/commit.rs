//! A transaction as one ZooKeeper multi, repeated and read back when its reply is lost.

use std::collections::BTreeMap;

use metadata::{Error, Operation, Version};
use tokio::time::{sleep, timeout_at};
use zookeeper_client::{self as zk, Client, MultiWriteError};

use crate::records::{Stamp, decode, encode};
use crate::session::{RETRY_DELAY, is_lost};
use crate::tree::{Tree, parent};

pub(crate) struct Commit<'a> {
    tree: &'a Tree,
    operations: &'a [Operation],
    paths: Vec<String>,
    /// The token node of the lock that must still be held.
    token_node: Option<String>,
    /// Random. It is stored in every record written, and its low half is the incarnation of every record made.
    id: u64,
}

enum Attempt {
    Applied,
    Conflict(usize),
    LockLost,
    MadeFolders,
}

impl<'a> Commit<'a> {
    pub(crate) fn new(tree: &'a Tree, operations: &'a [Operation], token_node: Option<String>) -> Self {
        let paths = operations.iter().map(|operation| tree.path(operation.key())).collect();
        Self { tree, operations, paths, token_node, id: rand::random() }
    }

    pub(crate) async fn run(&self) -> Result<Vec<Option<Version>>, Error> {
        let session = &self.tree.session;
        let deadline = session.deadline();
        let mut maybe_applied = false;
        loop {
            let failure = if maybe_applied { Error::Unknown } else { Error::Unavailable };
            let client = session.connection(deadline).await.map_err(failure)?.client;
            match timeout_at(deadline, self.attempt(&client)).await.unwrap_or(Err(zk::Error::Timeout)) {
                Ok(Attempt::Applied) => break,
                Ok(Attempt::MadeFolders) => {}
                // An earlier attempt may have caused the conflict, or have applied before the lock was lost.
                Ok(Attempt::Conflict(_) | Attempt::LockLost) if maybe_applied && self.was_applied().await? => break,
                Ok(Attempt::LockLost) => return Err(Error::LockLost),
                Ok(Attempt::Conflict(index)) => {
                    return Err(Error::Conflict { index, key: self.operations[index].key().to_owned() });
                }
                Err(error) if is_lost(&error) => {
                    maybe_applied = true;
                    sleep(RETRY_DELAY).await;
                }
                // A reply that cannot be decoded says nothing of the outcome.
                Err(error @ (zk::Error::UnmarshalError { .. } | zk::Error::UnexpectedError(_))) => {
                    return Err(Error::Unknown(session.describe(&error)));
                }
                Err(error) => return Err(failure(session.describe(&error))),
            }
        }
        let versions: Vec<_> = self.operations.iter().map(|operation| self.version_after(operation)).collect();
        self.one_in_each_folder(|index| versions[index].is_none()).for_each(|path| self.tree.prune(path));
        Ok(versions)
    }

    fn one_in_each_folder(&self, wanted: impl Fn(usize) -> bool) -> impl Iterator<Item = &String> {
        let paths = self.paths.iter().enumerate().filter(|(index, _)| wanted(*index));
        paths.map(|(_, path)| (parent(path), path)).collect::<BTreeMap<_, _>>().into_values()
    }

    fn version_after(&self, operation: &Operation) -> Option<Version> {
        match operation {
            Operation::Check { expected, .. } => *expected,
            Operation::Delete { .. } => None,
            Operation::Put { expected: None, .. } => {
                Some(Stamp { incarnation: self.id as u32, node_version: 0 }.into())
            }
            Operation::Put { expected: Some(version), .. } => {
                let stamp = Stamp::from(*version);
                Some(Stamp { node_version: stamp.node_version.wrapping_add(1), ..stamp }.into())
            }
        }
    }

    /// Each operation takes two steps of the multi. The check of the lock, if there is one, comes last.
    async fn attempt(&self, client: &Client) -> Result<Attempt, zk::Error> {
        let mut multi = client.new_multi_writer();
        let persistent = self.tree.session.persistent();
        for (operation, path) in self.operations.iter().zip(&self.paths) {
            let stamp = operation.expected().map(Stamp::from);
            let incarnation = stamp.map_or(self.id as u32, |stamp| stamp.incarnation);
            let marker = format!("{path}/{incarnation:08x}");
            match (operation, stamp.map(|stamp| stamp.node_version)) {
                (Operation::Check { .. }, Some(version)) => {
                    multi.add_check_version(&marker, -1)?;
                    multi.add_check_version(path, version)?;
                }
                (Operation::Check { .. }, None) => {
                    multi.add_create(path, &[], &persistent)?;
                    multi.add_delete(path, None)?;
                }
                (Operation::Put { value, .. }, None) => {
                    multi.add_create(path, &encode(incarnation, self.id, value), &persistent)?;
                    multi.add_create(&marker, &[], &persistent)?;
                }
                (Operation::Put { value, .. }, version) => {
                    multi.add_check_version(&marker, -1)?;
                    multi.add_set_data(path, &encode(incarnation, self.id, value), version)?;
                }
                (Operation::Delete { .. }, version) => {
                    multi.add_delete(&marker, None)?;
                    multi.add_delete(path, version)?;
                }
            }
        }
        if let Some(token_node) = &self.token_node {
            multi.add_check_version(token_node, -1)?;
        }
        let creates = |index: usize| self.operations[index].expected().is_none();
        match multi.commit().await {
            Ok(_) => Ok(Attempt::Applied),
            Err(MultiWriteError::OperationFailed { index, source }) if index / 2 < self.operations.len() => {
                match source {
                    zk::Error::NoNode if creates(index / 2) => {
                        for path in self.one_in_each_folder(creates) {
                            self.tree.make_folders(client, path).await?;
                        }
                        Ok(Attempt::MadeFolders)
                    }
                    zk::Error::NoNode | zk::Error::NodeExists | zk::Error::BadVersion => {
                        Ok(Attempt::Conflict(index / 2))
                    }
                    source => Err(source),
                }
            }
            Err(MultiWriteError::OperationFailed { source: zk::Error::NoNode, .. }) => Ok(Attempt::LockLost),
            Err(error) => Err(error.into()),
        }
    }

    /// Looks for a record that tells whether an attempt whose reply was lost went through.
    async fn was_applied(&self) -> Result<bool, Error> {
        let is_write = |operation: &&Operation| !matches!(operation, Operation::Check { .. });
        let writes: Vec<_> = self.operations.iter().filter(is_write).collect();
        if writes.is_empty() {
            return Ok(false);
        }
        for operation in writes {
            let Some(node) = self.tree.get(operation.key()).await.map_err(Error::Unknown)? else { continue };
            let (record, commit) = decode(operation.key(), node).map_err(|error| Error::Unknown(error.to_string()))?;
            let version = Some(record.version);
            let made_by_us =
                operation.expected().is_none() && Stamp::from(record.version).incarnation == self.id as u32;
            if commit == self.id || made_by_us {
                return Ok(true);
            }
            if version == operation.expected() || version == self.version_after(operation) {
                return Ok(false);
            }
        }
        Err(Error::Unknown("ZooKeeper's reply was lost, and the records have changed since".into()))
    }
}
