"""What a topic does at the edges: clocks, readers, deduplication, expiry, compaction and reclaimed disk."""

import os
import time

import pulsar
import pytest
from harness import Broker, eventually
from test_features import backlog, compact, read_all, refusal
from wire import (
    ACTIVE_CONSUMER_CHANGE,
    CLOSE_CONSUMER,
    CLOSE_PRODUCER,
    EXCLUSIVE,
    FAILOVER,
    FLOW,
    KEY_SHARED,
    SEEK,
    SHARED,
    SUBSCRIBE,
    SUCCESS,
    UNSUBSCRIBE,
    Connection,
    frame,
    key_hash,
    numbers,
)

CHECKSUM_ERROR, NOT_ALLOWED, QUOTA_EXCEPTION = 9, 22, 8
NO_ID = (2**64 - 1, 2**64 - 1)
MIB = 1 << 20


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("topic"), retentionGraceSeconds=1) as running:
        yield running


@pytest.fixture
def topic(namespace):
    return namespace.replace("namespaces/", "persistent://") + "/t"


def stored_bytes(broker, topic):
    return broker.admin("GET", f"{topic}/stats")["storageSize"]


def test_a_seek_by_time_misses_nothing_when_clocks_disagree(connect, topic):
    consumer, producer = connect().subscribe(topic, EXCLUSIVE), connect().producer(topic)
    for n, published in enumerate([1000, 2000, 9000, 3000, 4000, 9500]):
        producer.send(n, metadata={3: published})
    consumer.connection.call(SEEK, {1: consumer.id, 2: 99, 4: 5000})
    assert consumer.connection.notices.get(timeout=10)[0] == CLOSE_CONSUMER
    assert numbers(connect().subscribe(topic, EXCLUSIVE, permits=10).take(4)) == [2, 3, 4, 5]


def test_a_seek_into_a_batch_keeps_its_earlier_messages_acked(connect, topic):
    consumer = connect().subscribe(topic, EXCLUSIVE)
    ledger, entry = connect().producer(topic).send([0, 1, 2, 3])
    consumer.connection.call(SEEK, {1: consumer.id, 2: 99, 3: {1: ledger, 2: entry, 5: 0b1100}})
    assert connect().subscribe(topic, EXCLUSIVE, permits=10).take(1)[0].ack_set == [0b1100]


def test_a_reader_seeks_by_time_and_leaves_no_subscription(broker, client, topic):
    producer = client.create_producer(topic)
    for n in range(4):
        producer.send(b"%d" % n)
        time.sleep(0.01)
    reader = client.create_reader(topic, pulsar.MessageId.earliest)
    times = [reader.read_next(10_000).publish_timestamp() for _ in range(4)]
    reader.seek(times[2])
    assert reader.read_next(10_000).data() == b"2"
    reader.close()
    eventually(lambda: broker.admin("GET", f"{topic}/subscriptions") == [])


def test_failover_consumers_are_told_who_is_active(connect, topic):
    def told(consumer):
        kind, fields = consumer.connection.notices.get(timeout=10)
        assert kind == ACTIVE_CONSUMER_CHANGE
        return bool(sum(fields[2]))

    first, second = (connect().subscribe(topic, FAILOVER, name=name) for name in "ab")
    assert (told(first), told(second)) == (True, False)
    first.close()
    assert told(second)


def test_unsubscribing_beside_others_takes_force(broker, connect, topic):
    leaver, other = (connect().subscribe(topic, SHARED) for _ in range(2))
    assert refusal(leaver.connection.call, UNSUBSCRIBE, {1: leaver.id, 2: 98}) is not None
    leaver.connection.call(UNSUBSCRIBE, {1: leaver.id, 2: 99, 3: True})
    assert other.connection.notices.get(timeout=10)[0] == CLOSE_CONSUMER
    assert broker.admin("GET", f"{topic}/subscriptions") == []


def test_a_cumulative_ack_on_a_shared_subscription_acks_nothing(broker, connect, topic):
    consumer = connect().subscribe(topic, SHARED, permits=5)
    connect().producer(topic).send_all(range(5))
    consumer.ack(consumer.take(5)[-1:], cumulative=True)
    assert backlog(broker, topic) == 5


def test_the_retry_of_a_damaged_send_is_not_taken_for_a_duplicate(broker, connect, namespace, topic):
    broker.admin("POST", f"{namespace}/deduplication", True)
    consumer, producer = connect().subscribe(topic, EXCLUSIVE, permits=10), connect().producer(topic, "p")
    producer.connection.write(producer.frame(0) + producer.frame(b"1")[:-1] + b"x" + producer.frame(2))
    assert [refusal(producer.receipt) for _ in range(2)] == [None, CHECKSUM_ERROR]
    assert producer.connection.notices.get(timeout=10)[0] == CLOSE_PRODUCER
    again = connect().producer(topic, "p")
    assert again.reply[3] == [0]
    assert [position == NO_ID for position in again.send_all(range(3))] == [True, False, False]
    assert numbers(consumer.take(3) + consumer.drain(0.3)) == [0, 1, 2]


def test_a_chunked_message_is_deduplicated_whole(broker, connect, namespace, topic):
    broker.admin("POST", f"{namespace}/deduplication", True)
    producer = connect().producer(topic, "p")
    for duplicate in (False, True):
        producer.sequence = 0
        assert [producer.send_chunk("m", index, 3, b"part") == NO_ID for index in range(3)] == [duplicate] * 3


def test_ttl_expires_around_a_delayed_message_and_then_that_too(broker, connect, namespace, topic):
    broker.admin("PUT", f"{topic}/subscription/s")
    producer, due = connect().producer(topic), time.time() + 6
    for n in range(5):
        producer.send(n, deliver_at=due if n == 2 else None)
    broker.admin("POST", f"{namespace}/messageTTL", 1)
    eventually(lambda: backlog(broker, topic) <= 1)
    eventually(lambda: backlog(broker, topic) == 0)
    assert time.time() > due + 1


def test_an_age_quota_blocks_only_while_the_old_message_is_unacked(broker, connect, namespace, topic):
    consumer = connect().subscribe(topic, EXCLUSIVE, permits=1)
    connect().producer(topic).send(1)
    quota = {"limitSize": -1, "limitTime": 1, "policy": "producer_exception"}
    broker.admin("POST", f"{namespace}/backlogQuota", quota, backlogQuotaType="message_age")
    eventually(lambda: refusal(connect().producer, topic) == QUOTA_EXCEPTION)
    consumer.ack(consumer.take(1))
    assert refusal(connect().producer, topic) is None


def test_acked_entries_go_only_once_every_subscription_has_acked_them(broker, connect, topic):
    fast, slow = (connect().subscribe(topic, EXCLUSIVE, permits=10, subscription=name) for name in "ab")
    connect().producer(topic).send_all([os.urandom(1000) for _ in range(10)])
    whole = stored_bytes(broker, topic)
    fast.ack(fast.take(10))
    slow.ack(slow.take(10)[:5])
    eventually(lambda: stored_bytes(broker, topic) < whole)
    assert stored_bytes(broker, topic) == pytest.approx(whole / 2, abs=20)


def test_a_topic_with_no_subscription_keeps_only_its_newest_entries(broker, connect, topic):
    connect().producer(topic).send_all([b"%02d" % n + bytes(MIB) for n in range(24)], key=lambda value: value[:2])
    eventually(lambda: stored_bytes(broker, topic) <= 16 * MIB)
    consumer = connect().subscribe(topic, EXCLUSIVE, permits=24)
    assert [int(delivery.key) for delivery in consumer.take(15)] == list(range(9, 24))


def test_a_compacted_topic_outlives_its_trimmed_entries_and_a_restart(broker, client, connect, topic):
    consumer, producer = connect().subscribe(topic, EXCLUSIVE, permits=100), connect().producer(topic)
    producer.send_all([1, 2, 3], key=lambda n: "ab"[n % 2])
    compact(broker, topic)
    producer.send(4, key="c")
    producer.send(5, key="b")
    consumer.ack(consumer.take(5))
    compact(broker, topic)
    eventually(lambda: stored_bytes(broker, topic) == 0)
    broker.restart()
    assert read_all(client, topic, is_read_compacted=True) == [("a", b"2"), ("c", b"4"), ("b", b"5")]
    assert read_all(client, topic) == []


def test_what_compaction_removed_leaves_the_backlog_with_the_acks_around_it(broker, client, connect, topic):
    connect().producer(topic).send_all(range(100), key=lambda n: f"k{n // 20}")
    compact(broker, topic)
    options = {"is_read_compacted": True, "initial_position": pulsar.InitialPosition.Earliest}
    consumer = client.subscribe(topic, "s", **options)
    messages = [consumer.receive(10_000) for _ in range(5)]
    for message in messages[:2] + messages[3:]:
        consumer.acknowledge(message)
    consumer.close()
    consumer = client.subscribe(topic, "s", **options)
    assert (unacked := consumer.receive(10_000)).data() == b"59"
    consumer.acknowledge(unacked)
    eventually(lambda: backlog(broker, topic) == 0, 10, "the backlog drains")


def test_subscriptions_share_a_topics_dispatch_rate(broker, connect, namespace, topic):
    connect().producer(topic).send_all([list(range(10))] * 1000)
    rate = {"dispatchThrottlingRateInMsg": 200, "dispatchThrottlingRateInByte": -1, "ratePeriodInSecond": 1}
    broker.admin("POST", f"{namespace}/dispatchRate", rate)
    first, second = (connect().subscribe(topic, SHARED, permits=100_000, subscription=name) for name in "ab")
    second.take(10)
    assert first.inbox.qsize() < 500


def test_a_consumer_is_never_closed_before_it_hears_that_it_is_open(connect, topic):
    seeker, joiner, heard = connect(), connect(), []
    producer, route = seeker.producer(topic), joiner._route
    joiner._route = lambda kind, fields, rest: (heard.append((kind, fields.get(1))), route(kind, fields, rest))
    for n in range(100):
        consumer = seeker.subscribe(topic, SHARED, subscription=f"s{n}")
        seeker.write(producer.frame(bytes(100_000)))  # Keeps the journal busy.
        joiner.write(frame(SUBSCRIBE, {1: topic, 2: f"s{n}", 3: SHARED, 4: n, 5: n}))
        time.sleep(n % 10 / 10_000)
        seeker.call(SEEK, {1: consumer.id, 2: next(seeker.ids), 3: dict(enumerate(NO_ID, 1))})
        joiner.replies.get(timeout=20)
        assert (CLOSE_CONSUMER, [n]) not in heard[: heard.index((SUCCESS, [n]))]


def test_compaction_keeps_a_chunked_message_whole(broker, client, topic):
    broker.admin("PUT", f"{topic}/subscription/s")
    producer = client.create_producer(topic, chunking_enabled=True)
    for fill in b"12":
        producer.send(bytes([fill]) * (6 * MIB), partition_key="k")
    compact(broker, topic)
    reader = client.create_reader(topic, pulsar.MessageId.earliest, is_read_compacted=True)
    assert reader.read_next(20_000).data() == b"2" * (6 * MIB)


def test_only_one_consumer_at_a_time_may_read_compacted(client, topic):
    with pytest.raises(pulsar.PulsarException):
        client.subscribe(topic, "s", consumer_type=pulsar.ConsumerType.Shared, is_read_compacted=True)


def test_a_non_persistent_topic_drops_what_has_no_permit(broker, connect, topic):
    topic = f"non-{topic}"
    consumer, producer = connect().subscribe(topic, SHARED, permits=2), connect().producer(topic)
    producer.send_all(range(5))
    assert numbers(consumer.take(2)) == [0, 1]
    consumer.flow(10)
    producer.send(5)
    assert numbers(consumer.take(1)) == [5]
    consumer.close()
    assert broker.admin("GET", f"{topic}/subscriptions") == []


def test_a_reader_with_hash_ranges_is_sent_only_their_keys(connect, topic):
    connection = connect()
    connection.producer(topic).send_all(range(6), key=lambda n: "ab"[n % 2])
    sticky = {1: 1, 3: {1: key_hash("b"), 2: key_hash("b")}}
    connection.call(SUBSCRIBE, {1: topic, 2: "r", 3: EXCLUSIVE, 4: 77, 5: 99, 8: False, 13: 1, 17: sticky})
    connection.write(frame(FLOW, {1: 77, 2: 10}))
    assert numbers(connection.inboxes["consumer", 77].get(timeout=10) for _ in range(3)) == [1, 3, 5]


def test_one_consumers_unreadable_message_does_not_stop_other_keys(tmp_path):
    topic, marked = "persistent://public/default/t", b"this payload gets damaged"

    def replace_on_disk(old, new):
        found = [(path, path.read_bytes().find(old)) for path in tmp_path.rglob("*") if path.is_file()]
        for path, at in (place for place in found if place[1] >= 0):
            with path.open("r+b") as file:
                file.seek(at)
                file.write(new)

    with Broker(tmp_path) as broker:
        connection = Connection(broker.port)
        stuck, other = (connection.subscribe(topic, KEY_SHARED, ranges=[(key_hash(key),) * 2]) for key in "ab")
        other.flow(10)
        producer = connection.producer(topic)
        producer.send(marked, key="a")
        time.sleep(3)  # The newest entries stay in memory for up to two seconds.
        replace_on_disk(marked, marked.upper())
        stuck.flow(10)
        eventually(lambda: "read_failed" in str(broker.admin("GET", f"{topic}/why")))
        producer.send_all(range(4), key=lambda n: "ab"[n % 2])
        assert numbers(other.take(2, seconds=5)) == [1, 3]
        replace_on_disk(marked.upper(), marked)
        assert [delivery.payload for delivery in stuck.take(3)] == [marked, b"0", b"2"]
        connection.close()
