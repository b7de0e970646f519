//! Any sequence of commands, cut into reads anywhere, against a real broker: each request is answered exactly once,
//! every delivery has a sound checksum, and the connection ends when its client leaves.

#![no_main]

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use cluster::{Addresses, Cluster, Parts};
use libfuzzer_sys::arbitrary::{self, Arbitrary};
use protocol::{Command, Frame, Kind, MessageIdData, MessageMetadata, command, request};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::runtime::Runtime;

const TOPICS: [&str; 3] = ["a", "b", "non-persistent://public/default/c"];
const REPLY_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Arbitrary, Debug)]
enum Step {
    Producer {
        topic: u8,
        id: bool,
        named: bool,
        mode: u8,
        epoch: Option<u8>,
    },
    Subscribe {
        topic: u8,
        id: u8,
        name: bool,
        kind: u8,
        durable: bool,
        compacted: bool,
        start: Option<Id>,
    },
    Send {
        id: bool,
        key: Option<u8>,
        batch: Option<i8>,
        chunk: Option<(bool, i8, i8)>,
        deliver_at: Option<i64>,
    },
    Ack {
        id: u8,
        cumulative: bool,
        receipt: bool,
        ids: [Option<Id>; 2],
    },
    Flow {
        id: u8,
        permits: u32,
    },
    Redeliver {
        id: u8,
        ids: [Option<Id>; 2],
        epoch: Option<u64>,
    },
    Seek {
        id: u8,
        to: Option<Id>,
        time: Option<u64>,
    },
    Unsubscribe {
        id: u8,
        force: bool,
    },
    LastId(u8),
    Stats(u8),
    CloseProducer(bool),
    CloseConsumer(u8),
    Lookup([u8; 8]),
    Watch(bool, [u8; 8]),
    /// Sends what is gathered, in reads of this size, and waits for the answers.
    Flush(u8),
}

#[derive(Arbitrary, Debug)]
enum Id {
    /// In the ledger of the last receipt.
    Near(i8, Option<u64>),
    Any(i64, i64),
}

struct Client {
    socket: DuplexStream,
    unsent: Vec<u8>,
    unread: Vec<u8>,
    next_id: u64,
    /// The requests that have no answer yet, and whether each may have two.
    owed: BTreeMap<u64, bool>,
    answered_once: Vec<u64>,
    receipted: [u64; 2],
    ledger: i64,
}

impl Client {
    fn id(&self, id: &Id) -> MessageIdData {
        let (ledger_id, entry_id, ack_set) = match id {
            Id::Near(entry, bits) => (self.ledger, i64::from(*entry % 16), Vec::from_iter(*bits)),
            Id::Any(ledger, entry) => (*ledger, *entry, Vec::new()),
        };
        MessageIdData { ledger_id, entry_id, ack_set, ..Default::default() }
    }

    /// The step's command, and whether it is owed an answer.
    fn command(&self, step: Step, request_id: u64) -> (Command, bool) {
        let topic = |index: u8| TOPICS[usize::from(index) % TOPICS.len()].to_string();
        let text = |bytes: [u8; 8]| bytes.iter().map(|byte| char::from(byte % 128)).collect();
        let consumer = |id: u8| u64::from(id % 3);
        let ids = |ids: [Option<Id>; 2]| ids.iter().flatten().map(|id| self.id(id)).collect();
        let request = match step {
            Step::Producer { topic: index, id, named, mode, epoch } => Command::Producer(command::Producer {
                topic: topic(index),
                producer_id: id.into(),
                request_id,
                producer_name: named.then(|| "p".into()),
                producer_access_mode: Some(i32::from(mode % 5)),
                topic_epoch: epoch.map(u64::from),
                ..Default::default()
            }),
            Step::Subscribe { topic: index, id, name, kind, durable, compacted, start } => {
                Command::Subscribe(command::Subscribe {
                    topic: topic(index),
                    subscription: name.to_string(),
                    sub_type: i32::from(kind % 4),
                    initial_position: Some(i32::from(kind / 4 % 2)),
                    consumer_id: consumer(id),
                    request_id,
                    durable: Some(durable),
                    read_compacted: Some(compacted),
                    start_message_id: start.map(|id| self.id(&id)),
                    ..Default::default()
                })
            }
            Step::Ack { id, cumulative, receipt, ids: acked } => {
                let consumer_id = consumer(id);
                let ack_type = cumulative.into();
                let request_id = receipt.then_some(request_id);
                let ack =
                    command::Ack { consumer_id, ack_type, request_id, message_id: ids(acked), ..Default::default() };
                return (Command::Ack(ack), receipt);
            }
            Step::Flow { id, permits } => {
                return (Command::Flow(command::Flow { consumer_id: consumer(id), message_permits: permits }), false);
            }
            Step::Redeliver { id, ids: again, epoch } => {
                let body =
                    command::Redeliver { consumer_id: consumer(id), message_ids: ids(again), consumer_epoch: epoch };
                return (Command::Redeliver(body), false);
            }
            Step::Seek { id, to, time } => {
                let consumer_id = consumer(id);
                let message_id = to.map(|id| self.id(&id));
                Command::Seek(command::Seek { consumer_id, request_id, message_id, message_publish_time: time })
            }
            Step::Unsubscribe { id, force } => {
                Command::Unsubscribe(command::Unsubscribe { consumer_id: consumer(id), request_id, force: Some(force) })
            }
            Step::LastId(id) => {
                Command::GetLastMessageId(command::GetLastMessageId { consumer_id: consumer(id), request_id })
            }
            Step::Stats(id) => Command::ConsumerStats(command::ConsumerStats { consumer_id: consumer(id), request_id }),
            Step::CloseProducer(id) => {
                Command::CloseProducer(command::CloseProducer { producer_id: id.into(), request_id })
            }
            Step::CloseConsumer(id) => {
                Command::CloseConsumer(command::CloseConsumer { consumer_id: consumer(id), request_id })
            }
            Step::Lookup(name) => {
                Command::Lookup(command::Lookup { topic: text(name), request_id, ..Default::default() })
            }
            Step::Watch(id, pattern) => {
                let topics_pattern = text(pattern);
                let watcher_id = id.into();
                let namespace = "public/default".into();
                let body =
                    command::WatchTopicList { request_id, watcher_id, namespace, topics_pattern, topics_hash: None };
                Command::WatchTopicList(body)
            }
            Step::Send { .. } | Step::Flush(_) => unreachable!("`play` handles these"),
        };
        (request, true)
    }

    async fn play(&mut self, step: Step) {
        self.next_id += 1;
        match step {
            Step::Flush(size) => self.flush(usize::from(size) + 1).await,
            Step::Send { id, key, batch, chunk, deliver_at } => {
                let metadata = MessageMetadata {
                    sequence_id: self.next_id,
                    partition_key: key.map(|key| key.to_string()),
                    num_messages_in_batch: batch.map(i32::from),
                    uuid: chunk.map(|(uuid, ..)| uuid.to_string()),
                    chunk_id: chunk.map(|(_, index, _)| i32::from(index % 4)),
                    num_chunks_from_msg: chunk.map(|(.., count)| i32::from(count % 4)),
                    deliver_at_time: deliver_at,
                    ..Default::default()
                };
                request::send(&mut self.unsent, id.into(), &metadata, &[0; 500]);
            }
            step => {
                let (command, is_answered) = self.command(step, self.next_id);
                command.write(&mut self.unsent);
                if is_answered {
                    self.owed.insert(self.next_id, command.kind() == Kind::Producer);
                }
            }
        }
    }

    async fn flush(&mut self, size: usize) {
        for piece in std::mem::take(&mut self.unsent).chunks(size * 16 - 15) {
            self.socket.write_all(piece).await.expect("the connection is open");
            tokio::task::yield_now().await;
        }
        while !self.owed.is_empty() {
            let Some((frame, size)) = Frame::next(&self.unread, usize::MAX).unwrap() else {
                let read = tokio::time::timeout(REPLY_TIMEOUT, self.socket.read_buf(&mut self.unread)).await;
                assert!(matches!(read, Ok(Ok(1..))), "no answer to {:?}: {read:?}", self.owed);
                continue;
            };
            assert!(frame.entry.is_empty() || protocol::entry::verify(frame.entry) == Ok(true));
            let command = frame.command().unwrap();
            self.unread.drain(..size);
            self.check(command);
        }
    }

    fn check(&mut self, command: Command) {
        let request_id = match &command {
            Command::Success(body) => body.request_id,
            Command::Error(body) => body.request_id,
            Command::ProducerSuccess(body) => body.request_id,
            Command::AckResponse(body) => body.request_id(),
            Command::LookupResponse(body) => body.request_id,
            Command::GetLastMessageIdResponse(body) => body.request_id,
            Command::ConsumerStatsResponse(body) => body.request_id,
            Command::WatchTopicListSuccess(body) => body.request_id,
            Command::SendReceipt(receipt) => {
                self.ledger = receipt.message_id.as_ref().expect("a receipt has an id").ledger_id;
                // An id that is used again may be on another topic, whose receipts can overtake the old one's.
                let last = std::mem::replace(&mut self.receipted[receipt.producer_id as usize], receipt.sequence_id);
                return assert_ne!(last, receipt.sequence_id);
            }
            _ => return,
        };
        match (self.owed.remove(&request_id), &command) {
            // A producer that waits for exclusive access is answered again when it gets it.
            (Some(true), Command::ProducerSuccess(body)) if !body.producer_ready() => {
                self.answered_once.push(request_id)
            }
            (Some(_), _) => {}
            (None, _) => {
                let waiting = self.answered_once.iter().position(|id| *id == request_id);
                self.answered_once.swap_remove(waiting.unwrap_or_else(|| panic!("nobody asked for {command:?}")));
            }
        }
    }
}

struct Broker {
    runtime: Runtime,
    cluster: Cluster,
    server: server::Server,
    _folder: tempfile::TempDir,
}

static BROKER: LazyLock<Broker> = LazyLock::new(|| {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let budget = budget::Budget::new(64 << 20);
    let cluster = runtime.block_on(async {
        let metadata = Arc::new(metadata::Memory::new());
        let locks = Arc::new(lock_store::InProcess::new(1));
        let options = storage::Options::new(budget.clone());
        let storage = storage::Storage::on_disk(folder.path(), metadata.clone(), options).await.unwrap();
        let mut addresses = Addresses::default();
        addresses.broker_url = Some("pulsar://127.0.0.1:6650".into());
        Cluster::start(Parts::new(Default::default(), metadata, locks, storage, budget, addresses)).await.unwrap()
    });
    Broker { server: server::Server::new(cluster.clone(), Default::default()), runtime, cluster, _folder: folder }
});

async fn converse(steps: Vec<Step>) {
    let (socket, theirs) = tokio::io::duplex(64 << 20);
    let mut unsent = Vec::new();
    Command::Connect(command::Connect { protocol_version: Some(21), ..Default::default() }).write(&mut unsent);
    let (unread, owed, answered_once) = Default::default();
    let mut client = Client { socket, unsent, unread, next_id: 0, owed, answered_once, receipted: [0; 2], ledger: 0 };
    let playing = async move {
        // Most commands do little until something is attached and delivered.
        let kind = steps.len() as u8;
        let send = || Step::Send { id: false, key: None, batch: Some(3), chunk: None, deliver_at: None };
        let opening = [
            Step::Producer { topic: 0, id: false, named: false, mode: 0, epoch: None },
            Step::Subscribe { topic: 0, id: 0, name: false, kind, durable: true, compacted: false, start: None },
            Step::Flush(255),
            Step::Flow { id: 0, permits: 10 },
            send(),
            send(),
            Step::LastId(0),
            Step::Flush(255),
        ];
        for step in opening.into_iter().chain(steps).take(200) {
            client.play(step).await;
        }
        client.flush(256).await;
    };
    let serving = BROKER.server.serve_stream(theirs, ([127, 0, 0, 1], 1).into());
    tokio::time::timeout(3 * REPLY_TIMEOUT, async { tokio::join!(playing, serving) })
        .await
        .expect("the connection ends");
    for topic in TOPICS {
        let _ = BROKER.cluster.delete_topic(&topic.parse().unwrap(), true).await;
    }
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| BROKER.runtime.block_on(converse(steps)));
