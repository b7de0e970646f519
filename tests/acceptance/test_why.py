"""`geminga why` for a worker that hangs, and for each wait of a producer."""

import threading

import pytest
from harness import Broker, eventually
from test_admin_more import samples
from test_cli import output
from test_features import refusal
from wire import EXCLUSIVE, KEY_SHARED, SHARED

WAIT_FOR_EXCLUSIVE = {10: 2}
NOT_DURABLE = {8: 0}


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("why"), slowConsumerSeconds=2) as running:
        yield running


@pytest.fixture
def topic(namespace):
    return namespace.replace("namespaces/", "persistent://") + "/t"


def why(broker, topic):
    return broker.admin("GET", f"{topic}/why")


def producer_waits(broker, topic):
    return {(wait["reason"], wait.get("producer")) for wait in why(broker, topic)["producers"]["waits"]}


@pytest.mark.parametrize("kind", [EXCLUSIVE, SHARED, KEY_SHARED])
def test_a_hung_worker_is_named_with_its_last_ack_and_its_oldest_message(broker, connect, topic, kind):
    hung = connect().subscribe(topic, kind, permits=1000, name="hung")
    healthy = None if kind == EXCLUSIVE else connect().subscribe(topic, kind, permits=1000, name="healthy")
    connect().producer(topic).send_all(range(400), key=lambda n: f"order-{n}")
    done, stuck = hung.take(2)
    hung.ack([done])
    if healthy:
        healthy.ack(healthy.drain(0.3))

    def blocked():
        (answer,) = why(broker, topic)["subscriptions"]
        return answer["blocked"] and answer

    answer = eventually(blocked)
    assert [(wait["reason"], wait["consumer"]) for wait in answer["waits"]] == [("slow_consumer", "hung")]
    held, message_id = answer["consumers"][0]["oldestUnacked"], "{}:{}".format(*stuck.id)
    assert (held["id"], held["key"]) == (message_id, stuck.key) and held["ageMs"] >= 2000
    assert answer["consumers"][0]["lastAck"] >= held["since"]
    words = output("why", topic, "--url", broker.web)
    assert f'has held message {message_id} with key "{stuck.key}" unacked for' in words and "Its last ack was at" in words
    assert samples(broker, "geminga_subscription_oldest_unacked_age_seconds", topic=topic)[0] >= 2


def test_a_message_that_keeps_coming_back_is_named(broker, connect, topic):
    consumer = connect().subscribe(topic, SHARED, permits=1000)
    connect().producer(topic).send_all(range(3))
    first, poison, last = consumer.take(3)
    consumer.ack([first, last])
    for _ in range(4):
        consumer.redeliver([poison])
        consumer.take(1)
    named = "Message {}:{}, the oldest that is unacked, has been redelivered 4 times.".format(*poison.id)
    assert named in output("why", topic, "--url", broker.web)


def test_expired_messages_are_counted_and_no_longer_held(broker, connect, topic):
    consumer = connect().subscribe(topic, KEY_SHARED, permits=1000)
    connect().producer(topic).send_all(range(5), key=str)
    consumer.take(5)
    broker.admin("POST", f"{topic}/messageTTL", messageTTL=1)
    eventually(lambda: "5 entries expired before they were acked." in why(broker, topic)["subscriptions"][0]["lines"])
    assert not why(broker, topic)["subscriptions"][0]["consumers"][0].get("oldestUnacked")


def test_a_reader_that_has_all_messages_is_not_said_to_be_stuck(broker, connect, topic):
    reader = connect().subscribe(topic, EXCLUSIVE, permits=1000, extra=NOT_DURABLE)
    connect().producer(topic).send_all(range(1))
    reader.take(1)
    (answer,) = why(broker, topic)["subscriptions"]
    assert answer["lines"][0] == "This reader has been sent every message."
    assert not answer["consumers"][0].get("oldestUnacked")


@pytest.mark.parametrize("policy", ["producer_request_hold", "producer_exception"])
def test_a_quota_names_the_subscription_that_is_over_it(broker, connect, namespace, topic, policy):
    broker.admin("POST", f"{namespace}/backlogQuota", {"limitSize": 1000, "policy": policy})
    consumer = connect().subscribe(topic, SHARED, permits=10, subscription="billing")
    assert not why(broker, topic)["producers"]["blocked"]
    connect().producer(topic).send(bytes(2000))
    assert refusal(connect().producer, topic, "held") is not None
    assert producer_waits(broker, topic) == {("backlog_quota", None)}
    words = output("why", topic, "--url", broker.web)
    assert 'subscription "billing" has' in words and policy in words and 'Producer "held" was refused' in words
    assert len(samples(broker, "geminga_producer_blocked_seconds", topic=topic, reason="backlog_quota")) == 1
    consumer.ack(consumer.take(1))
    assert producer_waits(broker, topic) == set()


def test_a_producer_in_line_is_told_who_has_the_topic(broker, connect, topic):
    connect().producer(topic, "holder")
    connect().producer(topic, "second", extra=WAIT_FOR_EXCLUSIVE)
    assert producer_waits(broker, topic) == {("access_mode", "second")}
    assert 'waits for exclusive access while "holder" is connected' in output("why", topic, "--url", broker.web)


def test_a_publish_rate_is_a_reason_until_it_is_lifted(broker, connect, namespace, topic):
    broker.admin("POST", f"{namespace}/publishRate", {"publishThrottlingRateInMsg": 1, "publishThrottlingRateInByte": -1})
    sender = threading.Thread(target=connect().producer(topic).send_all, args=(range(100),))
    sender.start()
    eventually(lambda: producer_waits(broker, topic) == {("publish_rate", None)})
    broker.admin("DELETE", f"{namespace}/publishRate")
    sender.join()
    assert producer_waits(broker, topic) == set()
