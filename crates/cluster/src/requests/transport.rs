//! Carries requests and replies between brokers, as short-lived records in the metadata store.
//!
//! They are rare, and this way brokers need no route to each other and no credentials but the store's. A message's key
//! is `mail/<to>.<from>.<number>`. Its reader deletes it before acting on it, and so does a sender who gives up. Only
//! one of them succeeds, so a request that was withdrawn is never carried out.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use metadata::{Change, Watch};
use names::BundleName;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::error::{Error, ErrorKind};
use crate::member::Member;
use crate::members::Members;
use crate::requests::handler::RequestHandler;
use crate::requests::request::{Outcome, Request};
use crate::store::Store;
use crate::tasks::run_all;

/// The folder of the messages.
pub(crate) const MESSAGES: &str = "mail";

const RETRY_DELAY: Duration = Duration::from_millis(500);
const DELETIONS_AT_ONCE: usize = 16;

/// The request or outcome inside is decoded separately, so that one from a later release fails at once with a reason.
#[derive(Serialize, Deserialize)]
enum Message {
    Request {
        bundle: BundleName,
        #[serde(rename = "errand")]
        request: Value,
    },
    Reply {
        /// The number of the request.
        to: u64,
        outcome: Value,
    },
}

/// The last segment of a message's key.
struct Header<'a> {
    to: &'a str,
    from: &'a str,
    number: u64,
}

impl<'a> Header<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let (to, rest) = name.split_once('.')?;
        let (from, number) = rest.split_once('.')?;
        Some(Self { to, from, number: number.parse().ok()? })
    }

    fn key(&self) -> String {
        format!("{MESSAGES}/{}.{}.{}", self.to, self.from, self.number)
    }
}

pub(crate) struct Transport {
    store: Store,
    members: Arc<Members>,
    handler: Arc<RequestHandler>,
    stop: CancellationToken,
    next_number: AtomicU64,
    awaited_replies: Mutex<HashMap<u64, oneshot::Sender<Outcome>>>,
}

impl Transport {
    pub(crate) fn new(
        store: Store,
        members: Arc<Members>,
        handler: Arc<RequestHandler>,
        stop: CancellationToken,
    ) -> Self {
        Self { store, members, handler, stop, next_number: AtomicU64::new(0), awaited_replies: Mutex::default() }
    }

    /// Sends a request to another broker, and waits for its reply. It must not be cancelled.
    pub(crate) async fn send(&self, member: &Member, bundle: BundleName, request: &Request) -> Outcome {
        let id = &member.broker().id;
        let header = self.next_header(member.instance());
        let (sender, reply) = oneshot::channel();
        self.awaited_replies.lock().insert(header.number, sender);
        let exchange = async {
            self.write(&header, &Message::Request { bundle, request: json!(request) }).await?;
            tokio::select! {
                Ok(outcome) = reply => Ok(outcome),
                () = self.members.departure_of(member) => {
                    Err(Error::unavailable(format!("Broker {id} has left the cluster")))
                }
                () = self.stop.cancelled() => Err(Error::stopping()),
                // The other broker may itself wait one timeout for the store.
                () = sleep(self.store.timeout() * 2) => {
                    Err(Error::unavailable(format!("Broker {id} did not answer in time")))
                }
            }
        };
        let answered = exchange.await;
        self.awaited_replies.lock().remove(&header.number);
        if answered.is_err() {
            self.store.take(&header.key()).await.ok();
        }
        answered?
    }

    /// Handles this broker's messages as they come.
    pub(crate) async fn receive(self: Arc<Self>, mut watch: Watch) {
        let is_for_me = |name: &String| Header::parse(name).is_some_and(|it| it.to == self.members.me().instance());
        while let Some(change) = watch.next().await {
            let names = match change {
                Change::Key(key) => key.rsplit('/').take(1).map(str::to_owned).collect(),
                Change::Missed => loop {
                    match self.store.list(MESSAGES).await {
                        Ok(names) => break names,
                        Err(_) => sleep(RETRY_DELAY).await,
                    }
                },
            };
            for name in names.into_iter().filter(is_for_me) {
                let this = self.clone();
                tokio::spawn(async move {
                    if let Err(error) = this.handle_message(&name).await {
                        tracing::warn!(key = name, %error, "cannot answer another broker");
                    }
                });
            }
        }
    }

    /// Deletes the messages to brokers that have left.
    pub(crate) async fn delete_orphaned_messages(&self) -> Result<(), Error> {
        // The messages are listed before the members, so that a broker that joins meanwhile is not taken for departed.
        let names = self.store.list(MESSAGES).await?;
        let members = self.members.refresh().await?;
        let is_orphaned = |header: &Header| members.iter().all(|member| member.instance() != header.to);
        let orphans = names.iter().filter_map(|name| Header::parse(name)).filter(is_orphaned);
        let keys: Vec<_> = orphans.map(|header| header.key()).collect();
        run_all(keys, DELETIONS_AT_ONCE, |key| async move { self.store.take(&key).await }).await.map(drop)
    }

    async fn handle_message(&self, name: &str) -> Result<(), Error> {
        let Some(header) = Header::parse(name) else { return Ok(()) };
        let Some(json) = self.store.take(&header.key()).await? else { return Ok(()) };
        // A message that cannot be read gets no answer: it may be a reply, and answering those would never end.
        match serde_json::from_slice(&json).map_err(not_understood)? {
            Message::Request { bundle, request } => {
                let outcome = match serde_json::from_value(request) {
                    Ok(request) => self.handler.accept(&bundle, request).await,
                    Err(error) => Err(not_understood(error)),
                };
                match self.reply(&header, outcome).await {
                    // The store will never take this reply, as it is too large. The sender is told so instead.
                    Err(error) if !error.is_transient() => self.reply(&header, Err(error)).await,
                    sent => sent,
                }
            }
            Message::Reply { to, outcome } => {
                if let Some(sender) = self.awaited_replies.lock().remove(&to) {
                    _ = sender.send(serde_json::from_value(outcome).unwrap_or_else(|error| Err(not_understood(error))));
                }
                Ok(())
            }
        }
    }

    /// A reply that comes twice does no harm, and a lost one keeps its sender waiting. So a failed write is repeated.
    async fn reply(&self, request: &Header<'_>, outcome: Outcome) -> Result<(), Error> {
        let reply = Message::Reply { to: request.number, outcome: json!(outcome) };
        let deadline = Instant::now() + self.store.timeout();
        loop {
            match self.write(&self.next_header(request.from), &reply).await {
                Err(error) if error.is_transient() && Instant::now() < deadline => sleep(RETRY_DELAY).await,
                written => return written,
            }
        }
    }

    fn next_header<'a>(&'a self, to: &'a str) -> Header<'a> {
        Header { to, from: self.members.me().instance(), number: self.next_number.fetch_add(1, Ordering::Relaxed) }
    }

    async fn write(&self, header: &Header<'_>, message: &Message) -> Result<(), Error> {
        let json = serde_json::to_vec(message).expect("a message is plain JSON");
        self.store.timed(self.store.metadata().put(&header.key(), json.into(), None)).await.map(drop)
    }
}

fn not_understood(error: serde_json::Error) -> Error {
    let text = format!("A message between two brokers was not understood; is one of a later release? {error}");
    Error::new(ErrorKind::Metadata, text)
}
