//! The `client` crate against a real broker. The crate lies below the broker, so its tests are here.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use broker::{Broker, Mode};
use client::{Client, Consumer, Delivery, Error, Event, Login, Options, Producer};
use protocol::command::{self, InitialPosition};
use protocol::{Command, MessageId, MessageMetadata, ServerError, SingleMessageMetadata, entry};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::time::timeout;

const TOPIC: &str = "persistent://public/default/orders";
const LIMIT: Duration = Duration::from_secs(60);

/// A broker that can come back on the same port and data.
struct Rig {
    broker: Option<Broker>,
    settings: broker::Settings,
    folder: TempDir,
    url: String,
}

impl Rig {
    async fn start(changes: &[(&str, &str)]) -> Self {
        let mut settings = broker::on_free_ports();
        changes.iter().for_each(|(key, value)| settings.set(key, value).unwrap());
        let mut rig = Self { broker: None, settings, folder: tempfile::tempdir().unwrap(), url: String::new() };
        rig.restart().await;
        rig.settings.set("brokerServicePort", rig.url.rsplit(':').next().unwrap()).unwrap();
        rig
    }

    async fn stop(&mut self) {
        if let Some(broker) = self.broker.take() {
            broker.stop().await.unwrap();
        }
    }

    async fn restart(&mut self) {
        self.stop().await;
        let broker = Broker::start(self.settings.clone(), Mode::Standalone(self.folder.path().into())).await.unwrap();
        self.url = broker.url().into();
        self.broker = Some(broker);
    }

    fn client(&self) -> Client {
        Client::new(&self.url, Options::default()).unwrap()
    }
}

fn subscription(name: &str) -> command::Subscribe {
    command::Subscribe {
        topic: TOPIC.into(),
        subscription: name.into(),
        initial_position: Some(InitialPosition::Earliest.into()),
        ..Default::default()
    }
}

async fn consumer(client: &Client, request: command::Subscribe, permits: u32) -> Consumer {
    let mut consumer = Consumer::open(client, request).await.unwrap();
    consumer.keep_permits(permits);
    consumer
}

async fn producer(client: &Client) -> Producer {
    Producer::open(client, command::Producer { topic: TOPIC.into(), ..Default::default() }).await.unwrap()
}

fn send(producer: &mut Producer, numbers: std::ops::Range<u64>) {
    for sequence_id in numbers {
        let metadata = MessageMetadata { producer_name: producer.name().into(), sequence_id, ..Default::default() };
        producer.send(&metadata, b"value").unwrap();
    }
}

/// The sequence ids in the receipts of all that is pending.
async fn receipts(producer: &mut Producer) -> Vec<u64> {
    let mut numbers = Vec::new();
    while producer.pending() > 0 {
        numbers.push(timeout(LIMIT, producer.receipt()).await.unwrap().unwrap().sequence_id);
    }
    numbers
}

async fn take(consumer: &mut Consumer, count: usize) -> Vec<Delivery> {
    let mut deliveries = Vec::new();
    while deliveries.len() < count {
        if let Event::Delivery(delivery) = timeout(LIMIT, consumer.receive()).await.unwrap().unwrap() {
            deliveries.push(delivery);
        }
    }
    deliveries
}

fn numbers(deliveries: &[Delivery]) -> Vec<u64> {
    deliveries.iter().map(|delivery| entry::parse(&delivery.entry).unwrap().0.sequence_id).collect()
}

#[tokio::test]
async fn messages_arrive_in_order_and_a_close_confirms_the_acks() {
    let mut rig = Rig::start(&[]).await;
    let mut first = consumer(&rig.client(), subscription("s"), 100).await;
    let mut producer = producer(&rig.client()).await;
    send(&mut producer, 0..3000);
    assert_eq!(receipts(&mut producer).await, Vec::from_iter(0..3000));
    assert_eq!(producer.pending_bytes(), 0);
    let deliveries = take(&mut first, 3000).await;
    assert_eq!(numbers(&deliveries), Vec::from_iter(0..3000));
    first.ack(deliveries[..2998].iter().map(|delivery| delivery.id.into()));
    first.close().await.unwrap();
    rig.restart().await;
    let mut second = consumer(&rig.client(), subscription("s"), 100).await;
    assert_eq!(numbers(&take(&mut second, 2).await), [2998, 2999]);
}

#[tokio::test]
async fn a_batch_spends_a_permit_for_each_message() {
    let rig = Rig::start(&[]).await;
    let mut consumer = consumer(&rig.client(), subscription("s"), 10).await;
    let mut producer = producer(&rig.client()).await;
    let mut single = Vec::new();
    entry::write_single(&mut single, &SingleMessageMetadata { payload_size: 1, ..Default::default() }, b"x");
    for sequence_id in [0, 50, 100] {
        let metadata = MessageMetadata { sequence_id, num_messages_in_batch: Some(50), ..Default::default() };
        producer.send(&metadata, &single.repeat(50)).unwrap();
    }
    receipts(&mut producer).await;
    assert_eq!(numbers(&take(&mut consumer, 3).await), [0, 50, 100]);
}

#[tokio::test]
async fn all_three_go_on_after_a_restart() {
    let mut rig = Rig::start(&[("brokerDeduplicationEnabled", "true")]).await;
    let client = rig.client();
    let mut durable = consumer(&client, subscription("s"), 100).await;
    let start_message_id = Some(MessageId::EARLIEST.into());
    let reading = command::Subscribe { durable: Some(false), start_message_id, ..subscription("reader") };
    let mut reader = consumer(&client, reading, 100).await;
    let mut producer = producer(&client).await;
    let name = producer.name().to_owned();
    send(&mut producer, 0..3);
    receipts(&mut producer).await;
    assert_eq!(numbers(&take(&mut durable, 3).await), [0, 1, 2]);
    assert_eq!(numbers(&take(&mut reader, 3).await), [0, 1, 2]);

    rig.restart().await;
    send(&mut producer, 3..5);
    // Each wait is cancelled sooner than the first pause ends, which must not keep the producer from attaching.
    let mut confirmed = Vec::new();
    let impatient = async {
        while producer.pending() > 0 {
            if let Ok(receipt) = timeout(Duration::from_millis(5), producer.receipt()).await {
                confirmed.push(receipt.unwrap().sequence_id);
            }
        }
    };
    timeout(LIMIT, impatient).await.unwrap();
    assert_eq!(confirmed, [3, 4]);
    assert_eq!((producer.name(), producer.last_sequence_id()), (&*name, 2));
    assert_eq!(numbers(&take(&mut reader, 2).await), [3, 4]);
    assert!(matches!(durable.receive().await, Ok(Event::Reattached)));
    assert_eq!(numbers(&take(&mut durable, 5).await), [0, 1, 2, 3, 4]);
}

#[tokio::test]
async fn it_gives_up_on_a_broker_that_stays_away() {
    let mut rig = Rig::start(&[]).await;
    let notices = Arc::new(AtomicUsize::new(0));
    let counter = notices.clone();
    let mut options = Options::default();
    options.retry_for = Duration::from_millis(200);
    options.on_retry = Arc::new(move |_| _ = counter.fetch_add(1, Ordering::SeqCst));
    let mut producer = producer(&Client::new(&rig.url, options).unwrap()).await;
    rig.stop().await;
    send(&mut producer, 0..1);
    for _ in 0..2 {
        assert!(matches!(producer.receipt().await, Err(Error::GaveUp { .. })));
    }
    assert_eq!((producer.pending(), notices.load(Ordering::SeqCst)), (1, 1));
}

#[tokio::test]
async fn a_refusal_is_final_and_names_its_cause() {
    let rig = Rig::start(&[("maxMessageSize", "100000")]).await;
    let client = rig.client();
    let _holder = consumer(&client, subscription("s"), 1).await;
    let second = Consumer::open(&client, subscription("s")).await;
    assert!(matches!(second, Err(Error::Refused { code: ServerError::ConsumerBusy, .. })));

    let mut producer = producer(&client).await;
    let error = producer.send(&MessageMetadata::default(), &[0; 100_001]).unwrap_err();
    assert_eq!(error.to_string(), "it has 100001 bytes, and maxMessageSize is 100000");
    send(&mut producer, 0..1);
    assert_eq!(receipts(&mut producer).await, [0]);

    let mut options = Options::default();
    options.login = Arc::new(|| Err::<Option<Login>, _>("the token file is gone".into()));
    let error = Client::new(&rig.url, options).unwrap().connect().await.err().unwrap();
    assert_eq!((error.to_string().as_str(), error.is_temporary()), ("the token file is gone", false));
}

#[tokio::test]
async fn many_topics_are_looked_up_and_attached_together_past_a_silent_host() {
    let rig = Rig::start(&[("allowAutoTopicCreationType", "partitioned"), ("defaultNumPartitions", "3")]).await;
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = rig.url.trim_start_matches("pulsar://");
    let mut options = Options::default();
    options.connect_timeout = Duration::from_secs(2);
    let client = Client::new(&format!("pulsar://{},{address}", silent.local_addr().unwrap()), options).unwrap();
    assert_eq!(rig.client().partitions(TOPIC).await.unwrap(), 3);

    let topics = Vec::from_iter((0..1200).map(|number| format!("{TOPIC}-partition-{}", number % 3)));
    let owners = client.look_up(&topics).await.unwrap();
    assert_eq!(owners, vec![owners[0].clone(); 1200]);
    let mut connection = rig.client().connect_to(&owners[0]).await.unwrap();
    assert_eq!(connection.address(), address);
    let create = |(topic, id)| {
        Command::Producer(command::Producer { topic, producer_id: id, request_id: id, ..Default::default() })
    };
    let replies = connection.call_all(topics.into_iter().zip(0..).map(create)).await.unwrap();
    assert_eq!(replies.iter().filter(|reply| matches!(reply, Command::ProducerSuccess(_))).count(), 1200);
}

#[test]
fn a_malformed_url_is_refused_without_showing_a_password() {
    for url in ["", "http://host", "pulsar://", "pulsar://a,,b", "pulsar://a:port", "pulsar+ssl://a", "u:hunter2@a"] {
        let error = Client::new(url, Options::default()).err().unwrap_or_else(|| panic!("{url:?} was accepted"));
        assert!(matches!(&error, Error::Invalid(text) if !text.contains("hunter2")), "{error}");
    }
    for url in ["host", "pulsar://a:1,b/", "pulsar://[::1]", "[::1]:6650"] {
        assert!(Client::new(url, Options::default()).is_ok(), "{url}");
    }
}
