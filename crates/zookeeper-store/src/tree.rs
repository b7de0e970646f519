//! Keys as nodes. A folder is a node of its own name and a key's last segment is marked with `=`, so a key can be both.

use std::fmt::Write;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;
use zookeeper_client::{self as zk, AddWatchMode, Client, EventType, MultiReadResult, PersistentWatcher, Stat};

use crate::session::{RETRY_DELAY, Session};

const READS_PER_REQUEST: usize = 64;
const REQUESTS_IN_FLIGHT: usize = 8;

pub(crate) struct Node {
    pub(crate) data: Vec<u8>,
    pub(crate) stat: Stat,
}

#[derive(Clone)]
pub(crate) struct Tree {
    pub(crate) session: Arc<Session>,
    base: String,
}

fn escape(segment: &str, path: &mut String) {
    for (index, byte) in segment.bytes().enumerate() {
        if byte.is_ascii_alphanumeric() || b"-_%:".contains(&byte) || (byte == b'.' && index > 0) {
            path.push(byte.into());
        } else {
            let _ = write!(path, "~{byte:02X}");
        }
    }
}

fn unescape(name: &str) -> Option<String> {
    let mut parts = name.split('~');
    let mut bytes = parts.next()?.as_bytes().to_vec();
    for part in parts {
        let (code, rest) = part.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(code, 16).ok()?);
        bytes.extend(rest.as_bytes());
    }
    String::from_utf8(bytes).ok()
}

pub(crate) fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

pub(crate) fn unless_missing<T>(result: Result<T, zk::Error>) -> Result<Option<T>, zk::Error> {
    match result {
        Err(zk::Error::NoNode) => Ok(None),
        result => result.map(Some),
    }
}

/// Reads a node. A follower may lag, so the read goes out right behind a sync.
pub(crate) async fn read(client: &Client, path: &str) -> Result<Option<Node>, zk::Error> {
    let synced = client.sync("/");
    let node = client.get_data(path);
    synced.await?;
    Ok(unless_missing(node.await)?.map(|(data, stat)| Node { data, stat }))
}

impl Tree {
    pub(crate) fn new(session: &Arc<Session>, name: &str) -> Self {
        Self { session: session.clone(), base: format!("{}/{name}", session.options.root) }
    }

    fn folder_path(&self, folder: &str) -> String {
        let mut path = self.base.clone();
        for segment in folder.split('/').filter(|segment| !segment.is_empty()) {
            path.push('/');
            escape(segment, &mut path);
        }
        path
    }

    pub(crate) fn path(&self, key: &str) -> String {
        let (folder, name) = key.rsplit_once('/').unwrap_or(("", key));
        let mut path = self.folder_path(folder) + "/=";
        escape(name, &mut path);
        path
    }

    /// The key whose node this is. Folders, incarnations and strangers' nodes have none.
    fn key(&self, path: &str) -> Option<String> {
        let (folder, name) = path.strip_prefix(&self.base)?.rsplit_once("/=")?;
        let segments: Option<Vec<_>> = folder.split('/').skip(1).chain([name]).map(unescape).collect();
        Some(segments?.join("/")).filter(|key| self.path(key) == path)
    }

    pub(crate) async fn get(&self, key: &str) -> Result<Option<Node>, String> {
        let path = &self.path(key);
        self.session.retry(|connection| async move { read(&connection.client, path).await }).await
    }

    async fn children(&self, path: String) -> Result<Vec<String>, String> {
        let path = &path;
        let names = self.session.retry(|connection| async move {
            let synced = connection.client.sync("/");
            let names = connection.client.list_children(path);
            synced.await?;
            unless_missing(names.await)
        });
        Ok(names.await?.into_iter().flatten().map(|name| format!("{path}/{name}")).collect())
    }

    /// The keys directly in the folder.
    pub(crate) async fn keys(&self, folder: &str) -> Result<Vec<String>, String> {
        Ok(self.children(self.folder_path(folder)).await?.iter().filter_map(|path| self.key(path)).collect())
    }

    /// The keys at any depth in the folder, sorted.
    pub(crate) async fn scan_keys(&self, folder: &str) -> Result<Vec<String>, String> {
        let mut folders = vec![self.folder_path(folder)];
        let mut keys = Vec::new();
        while !folders.is_empty() {
            let level = stream::iter(std::mem::take(&mut folders)).map(|path| self.children(path));
            for path in level.buffered(REQUESTS_IN_FLIGHT).try_concat().await? {
                match self.key(&path) {
                    Some(key) => keys.push(key),
                    None => folders.push(path),
                }
            }
        }
        keys.sort();
        Ok(keys)
    }

    /// The nodes at any depth in the folder, sorted by key.
    pub(crate) async fn scan(&self, folder: &str) -> Result<Vec<(String, Node)>, String> {
        let keys = self.scan_keys(folder).await?;
        let reads: Vec<_> = keys.chunks(READS_PER_REQUEST).map(|keys| self.get_all(keys)).collect();
        stream::iter(reads).buffered(REQUESTS_IN_FLIGHT).try_concat().await
    }

    async fn get_all(&self, keys: &[String]) -> Result<Vec<(String, Node)>, String> {
        let nodes = self.session.retry(|connection| async move {
            let mut reader = connection.client.new_multi_reader();
            for key in keys {
                reader.add_get_data(&self.path(key))?;
            }
            let mut nodes = Vec::new();
            for (key, result) in keys.iter().zip(reader.commit().await?) {
                match result {
                    MultiReadResult::Data { data, stat } => nodes.push((key.clone(), Node { data, stat })),
                    MultiReadResult::Error { err } if err != zk::Error::NoNode => return Err(err),
                    _ => {}
                }
            }
            Ok(nodes)
        });
        nodes.await
    }

    /// Makes the folders above a node. The caller must still expect [`prune`](Self::prune) to take them away again.
    pub(crate) async fn make_folders(&self, client: &Client, path: &str) -> Result<(), zk::Error> {
        unless_missing(client.mkdir(parent(path), &self.session.persistent()).await).map(drop)
    }

    /// Deletes the folders above a node that are empty, up to the top ones, in the background. Failing is harmless.
    pub(crate) fn prune(&self, path: &str) {
        let base = self.base.clone();
        let mut folder = parent(path).to_owned();
        let Ok(connection) = self.session.current() else { return };
        tokio::spawn(async move {
            while parent(&folder).len() > base.len()
                && let Ok(Some(Stat { num_children: 0, .. })) = connection.client.check_stat(&folder).await
                && connection.client.delete(&folder, None).await.is_ok()
            {
                folder.truncate(parent(&folder).len());
            }
        });
    }

    pub(crate) async fn watch(&self, folder: &str) -> Result<PersistentWatcher, String> {
        let path = &self.folder_path(folder);
        let mode = AddWatchMode::PersistentRecursive;
        self.session.retry(|connection| async move { connection.client.watch(path, mode).await }).await
    }

    /// Reports each changed key until the store closes, and `None` whenever changes may have been missed.
    pub(crate) async fn follow(&self, folder: &str, mut watcher: PersistentWatcher, report: impl Fn(Option<String>)) {
        let following = async {
            loop {
                let event = watcher.changed().await;
                if event.event_type != EventType::Session {
                    self.key(&event.path).into_iter().for_each(|key| report(Some(key)));
                    continue;
                }
                // The client restores persistent watches wrongly after a reconnection, and they go deaf.
                watcher = loop {
                    match self.watch(folder).await {
                        Ok(watcher) => break watcher,
                        Err(_) => sleep(RETRY_DELAY).await,
                    }
                };
                report(None);
            }
        };
        self.session.unless_stopping(following).await;
    }
}
