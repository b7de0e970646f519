"""Compaction of more keys than fit in memory, of messages without a key, and of a damaged topic."""

import signal
import zlib
from contextlib import closing

import pulsar
import pytest
from harness import IS_PULSAR, Broker, eventually
from test_features import compact
from wire import SHARED, Connection, encode, sized

pytestmark = pytest.mark.skipif(IS_PULSAR, reason="these need Geminga's own settings and files")

TOPIC = "persistent://public/default/t"


def send_batch(producer, messages, compressed=False):
    """Sends pairs of a key and a value as one batch."""
    payload = b"".join(sized(encode({2: key, 3: len(value)})) + value for key, value in messages)
    metadata = {8: 2 if compressed else None, 9: len(payload), 11: len(messages)}
    producer.send(zlib.compress(payload) if compressed else payload, metadata=metadata, send={3: len(messages)})


def read_compacted(broker):
    client = pulsar.Client(broker.url, logger=pulsar.ConsoleLogger(pulsar.LoggerLevel.Error))
    try:
        reader = client.create_reader(TOPIC, pulsar.MessageId.earliest, is_read_compacted=True)
        messages = []
        while reader.has_message_available():
            message = reader.read_next(30_000)
            messages.append((message.partition_key(), message.data()))
        # This client also hands out the emptied places of a batch.
        return [message for message in messages if message != ("", b"")]
    finally:
        client.shutdown()


def test_keys_that_are_larger_than_the_memory_budget_are_compacted(tmp_path):
    # There are more rows than the sorter holds, and more bytes of keys than the whole budget.
    keys = [f"{number:0900}" for number in range(40_000)]
    with Broker(tmp_path, memoryBudgetMB=32) as broker, closing(Connection(broker.port)) as connection:
        connection.subscribe(TOPIC, SHARED)
        producer = connection.producer(TOPIC)
        for start in range(0, len(keys), 1000):
            send_batch(producer, [(key, b"old") for key in keys[start : start + 1000]])
        for start in range(0, len(keys), 1000):
            # One key in a thousand keeps its value, one gets a new one, and the others are deleted.
            send_batch(producer, [(key, b"") for key in keys[start + 2 : start + 1000]] + [(keys[start + 1], b"new")])
        compact(broker, TOPIC)
        assert read_compacted(broker) == [(key, b"old") for key in keys[::1000]] + [(key, b"new") for key in keys[1::1000]]


def test_a_batch_that_decompresses_to_most_of_the_budget_is_thinned(tmp_path):
    with Broker(tmp_path, memoryBudgetMB=32) as broker, closing(Connection(broker.port)) as connection:
        connection.subscribe(TOPIC, SHARED)
        send_batch(connection.producer(TOPIC), [("a", bytes(1 << 20))] * 24 + [("a", b"last")], compressed=True)
        compact(broker, TOPIC)
        assert read_compacted(broker) == [("a", b"last")]


@pytest.mark.parametrize("retained", [True, False])
def test_messages_without_a_key_are_kept_only_when_the_setting_says_so(tmp_path, retained):
    with Broker(tmp_path, topicCompactionRetainNullKey=str(retained).lower()) as broker, closing(Connection(broker.port)) as connection:
        connection.subscribe(TOPIC, SHARED)
        producer = connection.producer(TOPIC)
        producer.send(b"alone")
        send_batch(producer, [("a", b"old"), (None, b"batched"), ("a", b"new")])
        for _ in range(2):
            compact(broker, TOPIC)
            assert read_compacted(broker) == [("", b"alone"), ("", b"batched")] * retained + [("a", b"new")]


def test_damage_fails_a_compaction_unless_it_may_be_skipped(tmp_path):
    # Each of these values fills a block.
    messages = [(str(number), bytes([number]) * 70_000) for number in range(3)]
    with Broker(tmp_path) as broker:
        with closing(Connection(broker.port)) as connection:
            connection.subscribe(TOPIC, SHARED)
            producer = connection.producer(TOPIC)
            for key, value in messages:
                producer.send(value, key=key)
        broker.kill(signal.SIGTERM)
        [segment] = (tmp_path / "data").rglob("*.segment")
        content = bytearray(segment.read_bytes())
        content[100_000] ^= 1
        segment.write_bytes(content)
        broker.start()
        broker.admin("PUT", f"{TOPIC}/compaction")
        eventually(lambda: broker.admin("GET", f"{TOPIC}/compaction")["status"] == "ERROR")
        assert segment.name in broker.admin("GET", f"{TOPIC}/compaction")["lastError"]

    with Broker(tmp_path, autoSkipNonRecoverableData="true") as broker:
        compact(broker, TOPIC)
        assert read_compacted(broker) == [messages[0], messages[2]]
        assert "compaction skips the entries 1 to 1" in (tmp_path / "broker.log").read_text()
