//! Locks among the tasks of one process.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::{Error, Holder, Lock, LockStore, Token, check};

/// Locks that last no longer than the process. Clones share them.
#[derive(Clone, Debug)]
pub struct InProcess(Arc<Mutex<State>>);

#[derive(Debug)]
struct State {
    last_token: u64,
    locks: BTreeMap<String, Arc<Acquisition>>,
    watchers: Vec<(String, watch::Sender<()>)>,
}

#[derive(Debug)]
struct Acquisition {
    store: Weak<Mutex<State>>,
    key: String,
    holder: Holder,
    held: AtomicBool,
    ended: Notify,
}

impl InProcess {
    /// An empty store whose tokens are higher than those of any store with a lower `boot`.
    ///
    /// Count the starts of the process somewhere durable, and tokens rise across restarts.
    pub fn new(boot: u32) -> Self {
        let state = State { last_token: u64::from(boot) << 32, locks: BTreeMap::new(), watchers: Vec::new() };
        Self(Arc::new(Mutex::new(state)))
    }

    /// Takes a lock from its holder, as a lost session would. Tells whether it was held.
    pub fn revoke(&self, key: &str) -> bool {
        self.0.lock().end(key)
    }
}

impl State {
    fn end(&mut self, key: &str) -> bool {
        let Some(lock) = self.locks.remove(key) else { return false };
        lock.held.store(false, Ordering::SeqCst);
        lock.ended.notify_waiters();
        self.changed(key);
        true
    }

    fn changed(&mut self, key: &str) {
        self.watchers.retain(|(prefix, signal)| !key.starts_with(prefix) || signal.send(()).is_ok());
    }
}

#[async_trait]
impl LockStore for InProcess {
    async fn acquire(&self, key: &str, value: &[u8]) -> Result<Arc<dyn Lock>, Error> {
        check(key, value)?;
        let mut state = self.0.lock();
        if let Some(lock) = state.locks.get(key) {
            return Err(Error::Held(lock.holder.clone()));
        }
        state.last_token += 1;
        let lock = Arc::new(Acquisition {
            store: Arc::downgrade(&self.0),
            key: key.to_owned(),
            holder: Holder { value: value.to_vec(), token: Token(state.last_token) },
            held: AtomicBool::new(true),
            ended: Notify::new(),
        });
        state.locks.insert(key.to_owned(), lock.clone());
        state.changed(key);
        Ok(lock)
    }

    async fn holder(&self, key: &str) -> Result<Option<Holder>, Error> {
        check(key, &[])?;
        Ok(self.0.lock().locks.get(key).map(|lock| lock.holder.clone()))
    }

    async fn list(&self, folder: &str) -> Result<Vec<(String, Holder)>, Error> {
        check(folder, &[])?;
        let prefix = format!("{folder}/");
        let state = self.0.lock();
        let inside = state.locks.range(prefix.clone()..).take_while(|(key, _)| key.starts_with(&prefix));
        Ok(inside.map(|(key, lock)| (key.clone(), lock.holder.clone())).collect())
    }

    async fn watch(&self, folder: &str) -> Result<watch::Receiver<()>, Error> {
        check(folder, &[])?;
        let (signal, receiver) = watch::channel(());
        let mut state = self.0.lock();
        state.watchers.retain(|(_, signal)| !signal.is_closed());
        state.watchers.push((format!("{folder}/"), signal));
        Ok(receiver)
    }
}

#[async_trait]
impl Lock for Acquisition {
    fn token(&self) -> Token {
        self.holder.token
    }

    fn is_held(&self) -> bool {
        self.held.load(Ordering::SeqCst)
    }

    async fn expired(&self) {
        let ended = self.ended.notified();
        if self.is_held() {
            ended.await;
        }
    }

    async fn release(&self) -> Result<(), Error> {
        if let Some(store) = self.store.upgrade() {
            let mut state = store.lock();
            if self.is_held() {
                state.end(&self.key);
            }
        }
        self.held.store(false, Ordering::SeqCst);
        self.ended.notify_waiters();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn tokens_rise_across_boots() {
        let before = InProcess::new(1);
        before.acquire("a", b"").await.unwrap();
        let last = before.acquire("b", b"").await.unwrap().token();
        assert!(InProcess::new(2).acquire("a", b"").await.unwrap().token() > last);
    }
}
