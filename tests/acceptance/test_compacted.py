"""A compacted topic whose log is trimmed: every call that finds a message finds it in the compacted copy."""

import time
import uuid

import pulsar
import pytest
from harness import Broker, eventually
from test_features import backlog, compact
from wire import ACK, CLOSE_CONSUMER, EXCLUSIVE, FAILOVER, SEEK, Connection, frame, numbers

READ_COMPACTED = {11: True}
SURVIVORS = list(range(10, 20))


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("compacted"), retentionGraceSeconds=0) as running:
        yield running


@pytest.fixture
def ids(broker, connect, topic):
    """Twenty messages of ten keys, published at 1000 + n, compacted and trimmed."""
    broker.admin("PUT", f"{topic}/subscription/keeper")
    producer = connect().producer(topic)
    ids = [producer.send(n, key=f"k{n % 10}", metadata={3: 1000 + n}) for n in range(20)]
    compact(broker, topic)
    broker.admin("POST", f"{topic}/subscription/keeper/skip_all")
    eventually(lambda: broker.admin("GET", f"{topic}/stats")["storageSize"] == 0)
    return ids


def table(connect, topic, permits=100, kind=EXCLUSIVE, **options):
    return connect().subscribe(topic, kind, permits=permits, extra=READ_COMPACTED, **options)


def fetch(broker, topic, path, **params):
    reply = broker.request("GET", f"{topic.replace('://', '/')}/{path}", params=params)
    return int(reply.content) if reply.ok else reply.status_code


@pytest.mark.parametrize("restart", [False, True])
def test_a_plain_consumer_that_takes_over_leaves_no_backlog_and_holds_no_trim(broker, connect, topic, ids, restart):
    first = table(connect, topic)
    first.ack(first.take(10)[:3])
    first.close()
    if restart:
        broker.restart()
    plain = connect().subscribe(topic, EXCLUSIVE, permits=100)
    connect().producer(topic).send(20, key="k")
    plain.ack(plain.take(1))
    eventually(lambda: backlog(broker, topic) == 0)
    compact(broker, topic)
    broker.admin("POST", f"{topic}/subscription/keeper/skip_all")
    eventually(lambda: broker.admin("GET", f"{topic}/stats")["storageSize"] == 0)


def test_a_plain_standby_that_becomes_active_leaves_no_backlog(broker, connect, topic, ids):
    first = table(connect, topic, kind=FAILOVER)
    connect().subscribe(topic, FAILOVER, permits=100)
    first.ack(first.take(10)[:3])
    assert backlog(broker, topic) == 7
    first.close()
    eventually(lambda: backlog(broker, topic) == 0)


def test_acks_that_come_together_with_a_close_leave_no_backlog(broker, connect, topic):
    connect().producer(topic).send_all(range(20), key=lambda n: f"k{n // 4}")
    compact(broker, topic)
    consumer = table(connect, topic)
    ack = {1: consumer.id, 2: 0, 3: [{1: each.id[0], 2: each.id[1]} for each in consumer.take(5)]}
    consumer.connection.write(frame(ACK, ack) + frame(CLOSE_CONSUMER, {1: consumer.id, 2: 999}))
    eventually(lambda: backlog(broker, topic) == 0)


def test_a_plain_standby_does_not_keep_a_seek_out_of_the_copy(connect, topic, ids):
    for _ in range(4):
        active = table(connect, topic, permits=0, kind=FAILOVER)
        for _ in range(3):
            connect().subscribe(topic, FAILOVER)
        active.connection.call(SEEK, {1: active.id, 2: 999, 4: 0})
        again = table(connect, topic)
        assert numbers(again.take(10)) == SURVIVORS
        again.close()


def test_what_compaction_takes_from_a_slow_consumers_queue_stays_acked_after_a_restart(broker, connect, topic):
    slow = connect()
    consumer = slow.subscribe(topic, EXCLUSIVE, extra=READ_COMPACTED)
    connect().producer(topic).send_all([bytes(20_000)] * 1500, key=lambda _: f"k{uuid.uuid4().int % 10}")
    with slow.not_reading():
        consumer.flow(100_000, settle=False)
        eventually(lambda: "socket_full" in str(broker.admin("GET", f"{topic}/why")))
        compact(broker, topic)

    def is_drained():
        consumer.ack(consumer.drain(0.2))
        return backlog(broker, topic) == 0

    eventually(is_drained, 60)
    connect().subscribe(topic, EXCLUSIVE, subscription="sync").close()
    broker.restart()
    assert backlog(broker, topic) == 0


def test_a_message_is_found_by_its_id_its_time_and_its_place(broker, topic, ids):
    by_id = [fetch(broker, topic, f"ledger/{ids[n][0]}/entry/{ids[n][1]}") for n in (3, 13)]
    assert by_id == [404, 13]
    assert [broker.admin("GET", f"{topic}/messageid/{at}")["entryId"] for at in (0, 1015)] == [10, 15]
    places = [("earliest", 1), ("earliest", 3), ("earliest", 99), ("latest", 1), ("latest", 3), ("latest", 99)]
    found = [fetch(broker, topic, "examinemessage", initialPosition=end, messagePosition=nth) for end, nth in places]
    assert found == [10, 12, 19, 19, 17, 10]


def test_a_compacted_subscription_is_peeked_counted_skipped_and_expired_by_its_messages(broker, connect, topic, ids):
    table(connect, topic, permits=0).close()
    connect().producer(topic).send(20, key="new")
    assert [fetch(broker, topic, f"subscription/s/position/{nth}") for nth in (1, 10, 11, 12)] == [10, 19, 20, 404]
    assert broker.admin("POST", f"{topic}/subscription/s/analyzeBacklog")["messages"] == 11
    stats = broker.admin("GET", f"{topic}/stats", getEarliestTimeInBacklog="true")
    assert stats["subscriptions"]["s"]["earliestMsgPublishTimeInBacklog"] == 1010
    broker.admin("POST", f"{topic}/subscription/s/skip/4")
    assert fetch(broker, topic, "subscription/s/position/1") == 14
    time.sleep(1.1)
    broker.admin("POST", f"{topic}/subscription/s/expireMessages/1")
    assert backlog(broker, topic) == 0


@pytest.mark.parametrize("restart", [False, True])
def test_a_compacted_subscription_is_reset_into_the_copy_while_nobody_is_connected(broker, connect, topic, ids, restart):
    consumer = table(connect, topic)
    consumer.ack(consumer.take(10))
    consumer.close()
    if restart:
        broker.restart()
    broker.admin("POST", f"{topic}/subscription/s/resetcursor/1016")
    assert numbers(table(connect, topic).take(4)) == SURVIVORS[6:]


def test_a_compacted_consumer_seeks_to_a_time_in_the_copy(connect, topic, ids):
    consumer = table(connect, topic, permits=0)
    consumer.connection.call(SEEK, {1: consumer.id, 2: 999, 4: 1014})
    assert numbers(table(connect, topic).take(6)) == SURVIVORS[4:]


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_setting_keeps_messages_that_have_no_key(tmp_path, is_kept):
    topic = "persistent://public/default/t"
    with Broker(tmp_path, topicCompactionRetainNullKey=is_kept) as broker:
        producer = Connection(broker.port).producer(topic)
        for n, key in enumerate(["a", None, "a", None, "b"]):
            producer.send(n, key=key)
        compact(broker, topic)
        client = pulsar.Client(broker.url, logger=pulsar.ConsoleLogger(pulsar.LoggerLevel.Error))
        reader = client.create_reader(topic, pulsar.MessageId.earliest, is_read_compacted=True)
        expected = [b"1", b"2", b"3", b"4"] if is_kept else [b"2", b"4"]
        assert [reader.read_next(10_000).data() for _ in expected] == expected
        client.shutdown()
