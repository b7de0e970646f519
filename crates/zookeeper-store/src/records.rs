//! The `Metadata` side of the store.
//!
//! A record's node holds a format byte, its incarnation (4 bytes), the id of the commit that last wrote it (8 bytes)
//! and the value. ZooKeeper's versions start again with each new node, so a [`Version`] is the incarnation as well.

use async_trait::async_trait;
use bytes::{BufMut, Bytes};
use metadata::{Change, Error, Metadata, Record, Transaction, Version, Watch, check_folder, check_key};

use crate::ZooKeeperStore;
use crate::commit::Commit;
use crate::tree::Node;

const FORMAT: u8 = 1;

/// The parts of a [`Version`].
#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    pub(crate) incarnation: u32,
    pub(crate) node_version: i32,
}

impl From<Version> for Stamp {
    fn from(version: Version) -> Self {
        Self { incarnation: (version.0 >> 32) as u32, node_version: version.0 as i32 }
    }
}

impl From<Stamp> for Version {
    fn from(stamp: Stamp) -> Self {
        Self(u64::from(stamp.incarnation) << 32 | u64::from(stamp.node_version as u32))
    }
}

pub(crate) fn encode(incarnation: u32, commit: u64, value: &[u8]) -> Vec<u8> {
    let mut data = Vec::with_capacity(13 + value.len());
    data.put_u8(FORMAT);
    data.put_u32(incarnation);
    data.put_u64(commit);
    data.put_slice(value);
    data
}

/// The record, and the id of the commit that wrote it.
pub(crate) fn decode(key: &str, node: Node) -> Result<(Record, u64), Error> {
    let Some(&[FORMAT, a, b, c, d, ref commit @ ..]) = node.data.first_chunk::<13>() else {
        return Err(Error::Invalid(format!(
            "the ZooKeeper node of {key:?} is not in a format that this release knows"
        )));
    };
    let version = Stamp { incarnation: u32::from_be_bytes([a, b, c, d]), node_version: node.stat.version }.into();
    let commit = u64::from_be_bytes(*commit);
    Ok((Record { value: Bytes::from(node.data).slice(13..), version }, commit))
}

#[async_trait]
impl Metadata for ZooKeeperStore {
    async fn get(&self, key: &str) -> Result<Option<Record>, Error> {
        check_key(key)?;
        let node = self.records.get(key).await.map_err(Error::Unavailable)?;
        node.map(|node| Ok(decode(key, node)?.0)).transpose()
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>, Error> {
        check_folder(folder)?;
        let keys = self.records.keys(folder).await.map_err(Error::Unavailable)?;
        let mut names: Vec<_> = keys.iter().filter_map(|key| key.rsplit('/').next()).map(str::to_owned).collect();
        names.sort();
        Ok(names)
    }

    async fn scan(&self, folder: &str) -> Result<Vec<(String, Record)>, Error> {
        check_folder(folder)?;
        let nodes = self.records.scan(folder).await.map_err(Error::Unavailable)?;
        nodes.into_iter().map(|(key, node)| decode(&key, node).map(|(record, _)| (key, record))).collect()
    }

    async fn scan_keys(&self, folder: &str) -> Result<Vec<String>, Error> {
        check_folder(folder)?;
        self.records.scan_keys(folder).await.map_err(Error::Unavailable)
    }

    async fn commit(&self, transaction: Transaction) -> Result<Vec<Option<Version>>, Error> {
        transaction.validate()?;
        let token_node = transaction.required_lock().and_then(|id| self.locks.token_node(id));
        Commit::new(&self.records, transaction.operations(), token_node).run().await
    }

    async fn watch(&self, folder: &str) -> Result<Watch, Error> {
        check_folder(folder)?;
        let watcher = self.records.watch(folder).await.map_err(Error::Unavailable)?;
        let tree = self.records.clone();
        let folder = folder.to_owned();
        let (sender, watch) = Watch::channel();
        tokio::spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                () = tree.follow(&folder, watcher, |key| sender.send(key.map_or(Change::Missed, Change::Key))) => {}
            }
        });
        Ok(watch)
    }
}
