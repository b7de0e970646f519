"""Delayed messages in numbers that the broker leaves on storage, and reads again when they are due."""

import random
import re
import signal
import time
from contextlib import closing
from pathlib import Path

import pytest
from harness import IS_PULSAR, Broker, eventually
from wire import EXCLUSIVE, KEY_SHARED, SHARED, Connection, numbers

pytestmark = pytest.mark.skipif(IS_PULSAR, reason="Pulsar may deliver a second early, and has no memory budget")

HOUR = 3600
TOPIC = "persistent://public/default/t"


def stats(broker, topic, name="s"):
    return broker.admin("GET", f"{topic}/stats")["subscriptions"][name]


def send_at(producer, times, key=lambda number: None):
    """Sends the number of each time, due at that time."""
    producer.connection.write(b"".join(producer.frame(n, key=key(n), deliver_at=due) for n, due in enumerate(times)))
    return [producer.receipt() for _ in times]


def send_far_off(producer, thousands):
    """Sends messages that are due in one to two hours, in any order."""
    seeded = random.Random(1)
    frames = b"".join(producer.frame(-1, deliver_at=time.time() + HOUR * (1 + seeded.random())) for _ in range(1000))
    for _ in range(thousands):
        producer.connection.write(frames)
        for _ in range(1000):
            producer.inbox.get(timeout=30)


def bytes_read(broker):
    return int(re.search(r"rchar: (\d+)", Path(f"/proc/{broker.process.pid}/io").read_text())[1])


def test_delays_that_would_fill_the_budget_hold_up_no_ordinary_message(tmp_path):
    with Broker(tmp_path, memoryBudgetMB=32) as broker, closing(Connection(broker.port)) as connection:
        consumers = [connection.subscribe(TOPIC, SHARED, permits=10, subscription=f"s{n}") for n in range(24)]
        producer = connection.producer(TOPIC)
        send_far_off(producer, 70)
        producer.send(1)
        producer.send(2, deliver_at=time.time() + 0.5)
        assert [numbers(consumer.take(2)) for consumer in consumers] == [[1, 2]] * 24
        assert stats(broker, TOPIC, "s0")["msgDelayed"] == 70_000


@pytest.mark.parametrize("is_watched", [False, True], ids=["no consumer", "a consumer, and ordinary messages between"])
def test_a_restart_does_not_read_the_delays_again(tmp_path, is_watched):
    with Broker(tmp_path) as broker:
        with closing(Connection(broker.port)) as connection:
            consumer = connection.subscribe(TOPIC, SHARED, permits=100)
            if not is_watched:
                consumer.close()
            producer = connection.producer(TOPIC)
            for _ in range(40):
                send_far_off(producer, 1)
                if is_watched:
                    producer.send(0)
                    consumer.ack(consumer.take(1))
            producer.send(1)
            broker.restart(signal.SIGTERM)
        with closing(Connection(broker.port)) as connection:
            consumer = connection.subscribe(TOPIC, SHARED)
            before = bytes_read(broker)
            consumer.flow(10)
            assert numbers(consumer.take(1)) == [1]
            # A delayed message's index record takes at least 8 bytes.
            assert bytes_read(broker) - before < 40_000 * 8 / 2
        with closing(Connection(broker.port)) as connection:
            connection.subscribe(TOPIC, SHARED, permits=10)
            eventually(lambda: stats(broker, TOPIC)["msgDelayed"] == 40_000)


@pytest.mark.parametrize("kind", [SHARED, KEY_SHARED])
def test_due_times_in_any_order_survive_a_kill_and_none_comes_early(broker, connect, topic, kind):
    connect().subscribe(topic, kind).close()
    seeded = random.Random(2)
    start = time.time() + 1
    due = [start + (3 * seeded.random() if n % 3 else HOUR) for n in range(6300)]
    send_at(connect().producer(topic), due, key=lambda number: f"k{number % 7}")
    consumer = connect().subscribe(topic, kind, permits=1000)
    got = consumer.take(1000)
    consumer.ack(got)
    broker.restart()
    consumer = connect().subscribe(topic, kind, permits=10_000)
    got += consumer.take(3200)
    assert sorted(numbers(got)) == [n for n in range(6300) if n % 3]
    assert all(delivery.received > due[delivery.number] - 0.002 for delivery in got)
    assert stats(broker, topic)["msgDelayed"] == 2100


def test_thousands_that_fall_due_without_permits_keep_their_keys_order(broker, connect, topic):
    consumer = connect().subscribe(topic, KEY_SHARED, permits=1)
    producer = connect().producer(topic)
    due = time.time() + 2
    send_at(producer, [due] * 5000, key=lambda _: "key")
    eventually(lambda: time.time() > due and stats(broker, topic)["msgDelayed"] == 0)
    producer.send(5000, key="key")
    consumer.flow(5000)
    assert numbers(consumer.take(5001)) == list(range(5001))


def test_a_seek_brings_back_what_was_acked_among_the_delays(broker, connect, topic):
    consumer = connect().subscribe(topic, SHARED, permits=100)
    send_at(connect().producer(topic), [time.time() + HOUR if n % 1000 != 500 else None for n in range(4500)])
    ordinary = consumer.take(4)
    consumer.ack(ordinary)
    consumer.close()
    broker.admin("POST", f"{topic}/subscription/s/resetcursor/0")
    assert numbers(connect().subscribe(topic, SHARED, permits=100).take(4)) == numbers(ordinary)


def test_stored_delays_can_be_skipped_ignored_and_switched_off(broker, connect, topic):
    consumer = connect().subscribe(topic, SHARED, permits=10_000)
    send_at(connect().producer(topic), [time.time() + HOUR] * 4500)
    eventually(lambda: stats(broker, topic)["msgDelayed"] == 4500)
    assert numbers(connect().subscribe(topic, EXCLUSIVE, permits=4500, subscription="all").take(4500)) == list(range(4500))
    broker.admin("POST", f"{topic}/subscription/s/skip/2100")
    assert stats(broker, topic)["msgDelayed"] == 2400
    broker.admin("POST", f"{topic}/delayedDelivery", {"active": False})
    assert numbers(consumer.take(2400)) == list(range(2100, 4500))


def test_a_delayed_batch_and_a_delayed_chunked_message_come_whole_among_stored_delays(connect, topic):
    consumer = connect().subscribe(topic, SHARED, permits=10)
    producer = connect().producer(topic)
    send_far_off(producer, 2)
    due = time.time() + 2
    producer.send([1, 2, 3], deliver_at=due)
    for index in range(2):
        producer.send(b"part", deliver_at=due, metadata={26: "uuid", 27: 2, 28: 8, 29: index}, send={7: True})
        send_far_off(producer, 3)
    got = consumer.take(3)
    assert [(delivery.metadata[11], delivery.metadata[29]) for delivery in got] == [([3], []), ([], [0]), ([], [1])]
    assert min(delivery.received for delivery in got) > due - 0.002
