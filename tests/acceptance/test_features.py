"""Schemas, access modes, deduplication, patterns, compaction, and the policies that an operator sets.

Needs the openssl command.
"""

import json
import os
import re
import subprocess
import time

import pulsar
import pytest
from harness import Broker, eventually
from pulsar import CompressionType, ConsumerType, InitialPosition, MessageId, ProducerAccessMode
from pulsar.schema import AvroSchema, Integer, JsonSchema, Record, String, StringSchema
from wire import ACK, CLOSE_PRODUCER, EXCLUSIVE, SHARED, Refused, frame, numbers

REACHED_END_OF_TOPIC, GET_TOPICS_OF_NAMESPACE = 27, 32
CONSUMER_BUSY, QUOTA_HOLD, QUOTA_EXCEPTION, NO_SUBSCRIPTION, TERMINATED, PRODUCER_BUSY, NOT_ALLOWED, FENCED = 5, 7, 8, 12, 15, 16, 22, 25
ALONE, WAIT_TO_BE_ALONE, FENCE_OTHERS = 1, 2, 3  # Producer access modes.
KIB = 1024

PROMPT = {  # Pulsar enforces policies on timers, and frees whole ledgers only.
    "backlogQuotaCheckIntervalInSeconds": 1,
    "brokerDeleteInactiveTopicsFrequencySeconds": 2,
    "brokerDeleteInactiveTopicsMaxInactiveDurationSeconds": 3600,
    "brokerServiceCompactionMonitorIntervalInSeconds": 1,
    "managedLedgerMaxEntriesPerLedger": 10,
    "managedLedgerMinLedgerRolloverTimeMinutes": 0,
    "messageExpiryCheckIntervalInMinutes": 1,
    "retentionCheckIntervalInSeconds": 1,
}


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("features"), scalableTopicsEnabled="false", **PROMPT) as running:
        yield running


@pytest.fixture
def topic(namespace):
    return namespace.replace("namespaces/", "persistent://") + "/t"


@pytest.fixture
def schemas(topic):
    return topic.replace("persistent://", "schemas/")


def subscribe(client, topic, name="s", **options):
    return client.subscribe(topic, name, initial_position=InitialPosition.Earliest, **options)


def refusal(action, *arguments, **options):
    """The broker's error code, or None if the action went through."""
    try:
        action(*arguments, **options)
    except Refused as refused:
        return refused.args[0]
    return None


def backlog(broker, topic):
    return broker.admin("GET", f"{topic}/stats", getPreciseBacklog="true")["subscriptions"]["s"]["msgBacklog"]


def read_all(client, topic, **options):
    """(key, payload) of all that a new reader finds. It must never be promised a message that does not come."""
    reader, got = client.create_reader(topic, MessageId.earliest, **options), []
    while reader.has_message_available():
        message = reader.read_next(10_000)
        if message.partition_key():  # The Python client shows a compacted-out slot of a batch as a message with no key.
            got.append((message.partition_key(), message.data()))
    reader.close()
    return got


def compact(broker, topic):
    broker.admin("PUT", f"{topic}/compaction")
    eventually(lambda: broker.admin("GET", f"{topic}/compaction")["status"] == "SUCCESS", 60, "compaction")


ID, NOTE, OPTIONAL_NOTE = {"name": "id", "type": "int"}, {"name": "note", "type": "string"}, {"name": "note", "type": "string", "default": "-"}


def order(*fields):
    return {"type": "record", "name": "Order", "fields": list(fields)}


def avro(*fields):
    return AvroSchema(None, order(*fields))


def upload(broker, schemas, *fields, route="schema"):
    return broker.request("POST", f"{schemas}/{route}", json={"type": "AVRO", "schema": json.dumps(order(*fields)), "properties": {"by": "ci"}})


def test_old_and_new_avro_applications_read_each_other_after_a_kill(broker, client, topic):
    old, new = [ID, {"name": "gift", "type": "boolean", "default": False}], [OPTIONAL_NOTE, ID]
    for name in ("old", "new"):
        broker.admin("PUT", f"{topic}/subscription/{name}")
    for fields, value in [(old, {"id": 1, "gift": True}), (new, {"id": 2, "note": "rush"})]:
        producer = client.create_producer(topic, schema=avro(*fields))
        producer.send(value)
        producer.close()
    broker.restart()
    readers = [subscribe(client, topic, "old", schema=avro(*old)), subscribe(client, topic, "new", schema=avro(*new))]
    assert [[reader.receive(10_000).value() for _ in range(2)] for reader in readers] == [
        [{"id": 1, "gift": True}, {"id": 2, "gift": False}],
        [{"id": 1, "note": "-"}, {"id": 2, "note": "rush"}],
    ]


@pytest.mark.parametrize("wrong", [avro(ID, NOTE), avro(ID | {"type": "string"}), StringSchema()], ids=["new field", "new type", "other format"])
def test_an_incompatible_application_is_refused_and_registers_nothing(broker, client, topic, schemas, wrong):
    client.create_producer(topic, schema=avro(ID)).send({"id": 1})
    with pytest.raises(pulsar.IncompatibleSchema):
        client.create_producer(topic, schema=wrong)
    with pytest.raises(pulsar.IncompatibleSchema):
        subscribe(client, topic, schema=wrong)
    assert len(broker.admin("GET", f"{schemas}/schemas")["getSchemaResponses"]) == 1


def test_a_json_schema_may_gain_an_optional_field_but_not_change_a_type(client, topic):
    first, wider, retyped = (
        type("Order", (Record,), fields) for fields in [{"id": Integer()}, {"id": Integer(), "note": String(required_default=True)}, {"id": String()}]
    )
    consumer = subscribe(client, topic, schema=JsonSchema(first))
    client.create_producer(topic, schema=JsonSchema(wider)).send(wider(id=7, note="rush"))
    assert consumer.receive(10_000).value().id == 7
    with pytest.raises(pulsar.IncompatibleSchema):
        client.create_producer(topic, schema=JsonSchema(retyped))


HISTORIES = {  # The last version is the one on trial.
    "add optional": [[ID], [ID, OPTIONAL_NOTE]],
    "add required": [[ID], [ID, NOTE]],
    "drop required": [[ID, NOTE], [ID]],
    "widen": [[ID], [ID | {"type": "long"}]],
    "add in two steps": [[ID], [ID, OPTIONAL_NOTE], [ID, NOTE]],
    "drop in two steps": [[ID, NOTE], [ID, OPTIONAL_NOTE], [ID]],
}
ALLOWED = {
    "ALWAYS_COMPATIBLE": set(HISTORIES),
    "ALWAYS_INCOMPATIBLE": set(),
    "BACKWARD": set(HISTORIES) - {"add required"},
    "BACKWARD_TRANSITIVE": set(HISTORIES) - {"add required", "add in two steps"},
    "FORWARD": set(HISTORIES) - {"drop required", "widen"},
    "FORWARD_TRANSITIVE": set(HISTORIES) - {"drop required", "widen", "drop in two steps"},
    "FULL": {"add optional", "add in two steps", "drop in two steps"},
    "FULL_TRANSITIVE": {"add optional"},
}


@pytest.mark.parametrize("strategy", ALLOWED)
def test_each_compatibility_strategy_allows_its_own_changes(broker, namespace, schemas, strategy):
    broker.admin("PUT", f"{namespace}/schemaCompatibilityStrategy", strategy)
    statuses = {}
    for number, (change, versions) in enumerate(HISTORIES.items()):
        statuses[change] = [upload(broker, f"{schemas}{number}", *fields).status_code for fields in versions][-1]
    assert statuses == {change: 200 if change in ALLOWED[strategy] else 409 for change in HISTORIES}


def test_a_pipeline_uploads_reads_and_deletes_schemas(broker, client, topic, schemas):
    assert broker.request("GET", f"{schemas}/schema").status_code == 404
    assert [upload(broker, schemas, *fields).status_code for fields in ([ID], [ID], [ID, OPTIONAL_NOTE])] == [200] * 3
    latest, first = broker.admin("GET", f"{schemas}/schema"), broker.admin("GET", f"{schemas}/schema/0")
    assert (latest["version"], latest["type"], latest["properties"]) == (1, "AVRO", {"by": "ci"})
    assert [json.loads(reply["data"]) for reply in (first, latest)] == [order(ID), order(ID, OPTIONAL_NOTE)]
    assert [reply["version"] for reply in broker.admin("GET", f"{schemas}/schemas")["getSchemaResponses"]] == [0, 1]
    assert upload(broker, schemas, ID, route="version").json()["version"] == 0
    assert upload(broker, schemas, {"name": "id", "type": "no such type"}).status_code == 422
    broker.admin("DELETE", f"{schemas}/schema")
    assert broker.request("GET", f"{schemas}/schema").status_code == 404
    client.create_producer(topic, schema=StringSchema()).send("a fresh start")
    assert broker.admin("GET", f"{schemas}/schema")["type"] == "STRING"


def test_a_locked_namespace_takes_only_uploaded_schemas(broker, client, namespace, topic, schemas):
    broker.admin("POST", f"{namespace}/isAllowAutoUpdateSchema", False)
    broker.admin("POST", f"{namespace}/schemaValidationEnforced", True)
    assert upload(broker, schemas, ID).ok
    for options in ({}, {"schema": avro(ID, OPTIONAL_NOTE)}):
        with pytest.raises(pulsar.IncompatibleSchema):
            client.create_producer(topic, **options)
    assert upload(broker, schemas, ID, OPTIONAL_NOTE).ok
    client.create_producer(topic, schema=avro(ID, OPTIONAL_NOTE)).send({"id": 1, "note": "now allowed"})


def test_an_exclusive_producer_is_alone_and_a_standby_takes_over(client, connect, topic):
    consumer = connect().subscribe(topic, EXCLUSIVE, permits=10)
    leader = client.create_producer(topic, access_mode=ProducerAccessMode.Exclusive)
    assert refusal(connect().producer, topic) == PRODUCER_BUSY
    assert refusal(connect().producer, topic, extra={10: ALONE}) == FENCED
    standby = connect().producer(topic, extra={10: WAIT_TO_BE_ALONE})
    assert standby.reply[6] == [0]  # producer_ready
    leader.send(b"1")
    leader.close()
    assert standby.connection.replies.get(timeout=10)[1][6] != [0]
    standby.send(2)
    assert numbers(consumer.take(2)) == [1, 2]


def test_a_fenced_producer_stays_fenced_after_a_kill(broker, connect, topic):
    old = connect().producer(topic, "old", extra={10: ALONE})
    new = connect().producer(topic, "new", extra={10: FENCE_OTHERS})
    (old_epoch,), (new_epoch,) = old.reply[5], new.reply[5]
    assert new_epoch > old_epoch
    broker.restart()
    assert refusal(connect().producer, topic, "old", extra={10: ALONE, 11: old_epoch}) == FENCED
    assert connect().producer(topic, "new", extra={10: ALONE, 11: new_epoch}).reply[5] == [new_epoch]


def test_a_resent_message_is_stored_once_even_after_a_kill(broker, client, connect, namespace, topic):
    broker.admin("POST", f"{namespace}/deduplication", True)
    broker.admin("PUT", f"{topic}/subscription/s")
    producer = client.create_producer(topic, producer_name="outbox")
    for n in (10, 11, 11, 10, 12):
        producer.send(b"%d" % n, sequence_id=n)
    producer.close()
    broker.restart()
    producer = client.create_producer(topic, producer_name="outbox")
    assert producer.last_sequence_id() == 12
    for n in (12, 13):
        producer.send(b"%d" % n, sequence_id=n)
    client.create_producer(topic, producer_name="another").send(b"1", sequence_id=1)
    consumer = connect().subscribe(topic, EXCLUSIVE, permits=10)
    assert numbers(consumer.take(5) + consumer.drain()) == [10, 11, 12, 13, 1]


def test_a_pattern_subscribes_to_the_topics_that_match(broker, client, topic):
    broker.admin("PUT", f"{topic}-us/partitions", 2)
    producers = {suffix: client.create_producer(topic + suffix) for suffix in ("x", "-eu", "-us-partition-1")}
    consumer = subscribe(client, re.compile(f"{topic}-.*"))
    for suffix, producer in producers.items():
        producer.send(suffix.encode())
    assert {consumer.receive(10_000).data() for _ in range(2)} == {b"-eu", b"-us-partition-1"}
    assert broker.admin("GET", f"{topic}x/subscriptions") == []


def test_a_client_that_polls_for_topics_sees_them_come_and_go(broker, connect, namespace, topic):
    connection = connect()

    def poll():
        reply = connection.call(GET_TOPICS_OF_NAMESPACE, {1: next(connection.ids), 2: namespace.removeprefix("namespaces/"), 4: f"{topic}-.*"})
        return sorted(name.decode() for name in reply[2])

    assert poll() == []
    for name in ("eu", "us"):
        broker.admin("PUT", f"{topic}-{name}")
    assert poll() == [f"{topic}-eu", f"{topic}-us"]
    broker.admin("DELETE", f"{topic}-eu")
    assert poll() == [f"{topic}-us"]


def test_a_non_persistent_topic_reaches_only_those_who_listen(broker, client, topic):
    topic = f"non-{topic}"
    producer = client.create_producer(topic)
    producer.send(b"unheard")
    consumers = [subscribe(client, topic, name) for name in "ab"]
    eventually(lambda: all(s["consumers"][0]["availablePermits"] for s in broker.admin("GET", f"{topic}/stats")["subscriptions"].values()))
    producer.send(b"heard")
    assert [consumer.receive(10_000).data() for consumer in consumers] == [b"heard", b"heard"]
    assert topic in broker.admin("GET", topic.removesuffix("/t"))


@pytest.mark.parametrize(
    ("batching", "compression"), [(False, "NONE"), (True, "NONE"), (True, "LZ4"), (True, "ZLib"), (True, "ZSTD"), (True, "SNAPPY")]
)
def test_compaction_keeps_the_last_value_of_each_key(broker, client, topic, batching, compression):
    broker.admin("PUT", f"{topic}/subscription/s")
    options = {"batching_max_messages": 4, "batching_max_publish_delay_ms": 5000, "compression_type": getattr(CompressionType, compression)}
    producer = client.create_producer(topic, batching_enabled=batching, **options)
    history = [("a", b"1"), ("b", b"1"), ("c", b"1"), ("a", b"2"), ("b", b""), ("d", b"1"), ("c", b"2"), ("d", b"2")]
    for key, value in history:
        producer.send_async(value, None, partition_key=key)
    producer.flush()
    compact(broker, topic)
    for value in (b"3", b"4"):
        producer.send_async(value, None, partition_key="a")
    producer.flush()
    tail = [("a", b"3"), ("a", b"4")]
    assert read_all(client, topic, is_read_compacted=True) == [("a", b"2"), ("c", b"2"), ("d", b"2"), *tail]
    assert read_all(client, topic) == history + tail


@pytest.mark.parametrize("survivors", [[], [("kept", b"1")]], ids=["nothing left", "one key left"])
def test_a_compacted_reader_knows_the_end_when_the_last_message_is_a_tombstone(broker, client, topic, survivors):
    broker.admin("PUT", f"{topic}/subscription/s")
    producer = client.create_producer(topic)
    for key, value in [*survivors, ("gone", b"1"), ("gone", b"")]:
        producer.send(value, partition_key=key)
    compact(broker, topic)
    assert read_all(client, topic, is_read_compacted=True) == survivors


def test_a_table_view_loads_what_the_threshold_compacted_and_follows_changes(broker, client, namespace, topic):
    broker.admin("PUT", f"{namespace}/compactionThreshold", 1)
    producer = client.create_producer(topic)
    for n in range(30):
        producer.send(b"%d" % n, partition_key=f"k{n % 3}")
    latest = [("k0", b"27"), ("k1", b"28"), ("k2", b"29")]
    eventually(lambda: read_all(client, topic, is_read_compacted=True) == latest, 60, "compaction")
    producer.close()
    broker.restart()
    table = client.create_table_view(topic)
    assert [(key, table.get(key)) for key, _ in latest] == latest
    producer = client.create_producer(topic)
    producer.send(b"", partition_key="k0")
    producer.send(b"new", partition_key="k1")
    eventually(lambda: table.get("k1") == b"new")
    assert (len(table), table.get("k0")) == (2, None)


def test_a_terminated_topic_is_read_to_its_end_and_takes_no_more(broker, connect, topic):
    consumer = connect().subscribe(topic, EXCLUSIVE, permits=10)
    last = connect().producer(topic).send_all(range(3))[-1]
    end = broker.admin("POST", f"{topic}/terminate")
    assert (end["ledgerId"], end["entryId"]) == last
    assert refusal(connect().producer, topic) == TERMINATED
    assert numbers(consumer.take(3)) == [0, 1, 2]
    consumer.connection.write(frame(ACK, {1: consumer.id, 2: 1, 3: {1: last[0], 2: last[1]}}))
    assert consumer.connection.replies.get(timeout=10)[0] == REACHED_END_OF_TOPIC
    broker.admin("PUT", f"{topic}/unload")
    assert refusal(connect().producer, topic) == TERMINATED


def test_ttl_expires_a_backlog_unless_the_topic_opts_out(broker, connect, namespace, topic):
    broker.admin("POST", f"{namespace}/messageTTL", 2)
    exempt = f"{topic}-audit"
    for name in (exempt, topic):
        broker.admin("PUT", f"{name}/subscription/s")
    broker.admin("POST", f"{exempt}/messageTTL", messageTTL=0)
    for name in (exempt, topic):
        connect().producer(name).send_all(range(5))
    eventually(lambda: backlog(broker, topic) == 0, 90, "expiry")
    assert connect().subscribe(topic, SHARED, permits=10).drain() == []
    assert numbers(connect().subscribe(exempt, SHARED, permits=10).take(5)) == [0, 1, 2, 3, 4]


@pytest.mark.beyond_pulsar("Pulsar counts a delayed message's TTL from its publish time")
def test_ttl_never_drops_a_delayed_message_before_it_is_due(broker, connect, namespace, topic):
    plain = f"{topic}-plain"
    for name in (topic, plain):
        broker.admin("PUT", f"{name}/subscription/s")
    connect().producer(topic).send(1, deliver_at=time.time() + 3600)
    connect().producer(plain).send(1)
    time.sleep(2)
    broker.admin("POST", f"{namespace}/messageTTL", 1)
    eventually(lambda: backlog(broker, plain) == 0, 90, "expiry")
    time.sleep(2)
    assert backlog(broker, topic) == 1


def test_retention_trims_to_its_size_but_spares_the_unacked_and_a_topic_that_keeps_more(broker, client, connect, namespace, topic):
    unacked, archive = f"{topic}-unacked", f"{topic}-archive"
    broker.admin("POST", f"{namespace}/retention", {"retentionTimeInMinutes": -1, "retentionSizeInMB": 1})
    for name in (unacked, archive, topic):
        broker.admin("PUT", f"{name}/subscription/s")
    broker.admin("POST", f"{archive}/retention", {"retentionTimeInMinutes": 60, "retentionSizeInMB": -1})
    for name in (unacked, archive, topic):
        connect().producer(name).send_all([b"%03d" % n + os.urandom(50 * KIB) for n in range(100)], key=lambda value: value[:3])
    for name in (archive, topic):
        consumer = connect().subscribe(name, EXCLUSIVE, permits=100)
        consumer.ack(consumer.take(100)[-1:], cumulative=True)
    eventually(lambda: broker.admin("GET", f"{topic}/stats")["storageSize"] < 2500 * KIB, 90, "trimming")
    kept, *spared = ([int(key) for key, _ in read_all(client, name)] for name in (topic, unacked, archive))
    assert 19 <= len(kept) <= 50 and kept == list(range(100 - len(kept), 100))
    assert spared == [list(range(100))] * 2


def set_quota(broker, namespace, policy, size):
    broker.admin("POST", f"{namespace}/backlogQuota", {"limitSize": size, "limitTime": -1, "policy": policy})


@pytest.mark.parametrize(("policy", "code"), [("producer_request_hold", QUOTA_HOLD), ("producer_exception", QUOTA_EXCEPTION)])
def test_a_backlog_quota_stops_producers_until_the_backlog_is_acked(broker, connect, namespace, topic, policy, code):
    consumer, producer = connect().subscribe(topic, EXCLUSIVE), connect().producer(topic)
    producer.send_all([os.urandom(KIB) for _ in range(35)])
    set_quota(broker, namespace, policy, 10 * KIB)
    eventually(lambda: refusal(connect().producer, topic) == code)
    assert producer.connection.notices.get(timeout=20)[0] == CLOSE_PRODUCER
    consumer.flow(35)
    consumer.ack(consumer.take(35)[-1:], cumulative=True)
    eventually(lambda: refusal(lambda: connect().producer(topic).send(1)) is None)


def test_an_evicting_quota_drops_the_oldest_and_keeps_the_newest(broker, connect, namespace, topic):
    set_quota(broker, namespace, "consumer_backlog_eviction", 40 * KIB)
    broker.admin("PUT", f"{topic}/subscription/s")
    connect().producer(topic).send_all([b"%01024d" % n for n in range(100)])
    eventually(lambda: backlog(broker, topic) <= 40)
    consumer = connect().subscribe(topic, EXCLUSIVE, permits=100)
    kept = numbers(consumer.take(10) + consumer.drain())
    assert kept == list(range(100 - len(kept), 100))


@pytest.mark.parametrize(
    ("policy", "code", "attach"),
    [
        ("maxProducersPerTopic", PRODUCER_BUSY, lambda connection, topic, n: connection.producer(topic)),
        ("maxConsumersPerTopic", CONSUMER_BUSY, lambda connection, topic, n: connection.subscribe(topic, SHARED, subscription=f"s{n}")),
        ("maxConsumersPerSubscription", CONSUMER_BUSY, lambda connection, topic, n: connection.subscribe(topic, SHARED)),
        ("maxSubscriptionsPerTopic", NOT_ALLOWED, lambda connection, topic, n: connection.subscribe(topic, SHARED, subscription=f"s{n}")),
    ],
    ids=["producers", "consumers", "consumers of a subscription", "subscriptions"],
)
def test_a_limit_refuses_one_too_many_until_it_is_raised(broker, connect, namespace, topic, policy, code, attach):
    broker.admin("POST", f"{namespace}/{policy}", 2)
    assert [refusal(attach, connect(), topic, n) for n in range(3)] == [None, None, code]
    broker.admin("POST", f"{namespace}/{policy}", 3)
    eventually(lambda: refusal(attach, connect(), topic, 2) is None, 5)
    assert refusal(attach, connect(), topic, 3) == code


def test_a_topic_policy_overrides_the_namespace_until_it_is_removed(broker, connect, namespace, topic):
    broker.admin("POST", f"{namespace}/maxProducersPerTopic", 1)
    connect().producer(topic)
    broker.admin("POST", f"{topic}/maxProducers", 2)
    eventually(lambda: refusal(connect().producer, topic) is None, 5)
    broker.restart()
    assert [refusal(connect().producer, topic) for _ in range(3)] == [None, None, PRODUCER_BUSY]
    assert [refusal(connect().producer, f"{topic}-other") for _ in range(2)] == [None, PRODUCER_BUSY]
    assert broker.admin("GET", f"{topic}/maxProducers", applied="true") == 2
    broker.admin("DELETE", f"{topic}/maxProducers")
    eventually(lambda: broker.admin("GET", f"{topic}/maxProducers", applied="true") == 1, 5)
    assert broker.admin("GET", f"{topic}/maxProducers") is None


def test_a_topic_refuses_a_message_over_its_size_limit(broker, connect, topic):
    consumer = connect().subscribe(topic, EXCLUSIVE, permits=10)
    broker.admin("POST", f"{topic}/maxMessageSize", KIB)
    eventually(lambda: broker.admin("GET", f"{topic}/maxMessageSize") == KIB, 5)
    producer = connect().producer(topic)
    assert [refusal(producer.send, value) for value in (1, b"2" * 2 * KIB, 3)] == [None, NOT_ALLOWED, None]
    assert numbers(consumer.take(2)) == [1, 3]


def test_without_auto_creation_a_typo_creates_nothing(broker, client, connect, namespace, topic):
    broker.admin("POST", f"{namespace}/autoTopicCreation", {"allowAutoTopicCreation": False})
    broker.admin("POST", f"{namespace}/autoSubscriptionCreation", {"allowAutoSubscriptionCreation": False})
    broker.admin("PUT", topic)
    broker.admin("PUT", f"{topic}/subscription/s")
    with pytest.raises(pulsar.TopicNotFound):
        client.create_producer(f"{topic}-typo")
    assert refusal(connect().subscribe, topic, SHARED, subscription="typo") == NO_SUBSCRIPTION
    client.create_producer(topic).send(b"1")
    assert subscribe(client, topic).receive(10_000).data() == b"1"
    assert broker.admin("GET", topic.removesuffix("/t")) == [topic]
    assert broker.admin("GET", f"{topic}/subscriptions") == ["s"]


def test_auto_creation_can_make_partitioned_topics(broker, client, namespace, topic):
    broker.admin("POST", f"{namespace}/autoTopicCreation", {"allowAutoTopicCreation": True, "topicType": "partitioned", "defaultNumPartitions": 3})
    consumer, producer = subscribe(client, topic), client.create_producer(topic)
    for _ in range(3):
        producer.send(b"1")
    assert sorted(consumer.receive(10_000).topic_name() for _ in range(3)) == [f"{topic}-partition-{n}" for n in range(3)]


def test_an_inactive_topic_is_deleted_but_not_one_with_a_backlog_or_a_producer(broker, connect, namespace, topic):
    waiting, connected = f"{topic}-waiting", f"{topic}-connected"
    connect().producer(connected)
    broker.admin("PUT", f"{waiting}/subscription/s")
    producer = connect().producer(waiting)
    producer.send(1)
    producer.connection.close()
    broker.admin("PUT", f"{topic}/subscription/s")
    policy = {"inactiveTopicDeleteMode": "delete_when_subscriptions_caught_up", "maxInactiveDurationSeconds": 1, "deleteWhileInactive": True}
    broker.admin("POST", f"{namespace}/inactiveTopicPolicies", policy)
    eventually(lambda: topic not in broker.admin("GET", topic.removesuffix("/t")), 30, "deletion")
    assert sorted(broker.admin("GET", topic.removesuffix("/t"))) == [connected, waiting]


def test_a_dispatch_rate_slows_a_subscription_until_it_is_lifted(broker, connect, namespace, topic):
    rate = {"dispatchThrottlingRateInMsg": 20, "dispatchThrottlingRateInByte": -1, "ratePeriodInSecond": 1}
    broker.admin("POST", f"{namespace}/subscriptionDispatchRate", rate)
    consumer = connect().subscribe(topic, SHARED)
    connect().producer(topic).send_all(range(1000))
    consumer.flow(1000)
    slow = consumer.take(100)
    assert slow[-1].received - slow[0].received > 2.5
    broker.admin("DELETE", f"{namespace}/subscriptionDispatchRate")
    assert sorted(numbers(slow + consumer.take(900, 15))) == list(range(1000))


def test_a_publish_rate_slows_a_producer_and_refuses_nothing(broker, connect, namespace, topic):
    broker.admin("POST", f"{namespace}/publishRate", {"publishThrottlingRateInMsg": 20, "publishThrottlingRateInByte": -1})
    consumer, producer = connect().subscribe(topic, EXCLUSIVE, permits=100), connect().producer(topic)
    started = time.monotonic()
    for n in range(100):
        producer.send(n)
    assert time.monotonic() - started > 2.5
    assert numbers(consumer.take(100)) == list(range(100))


def test_an_encrypted_batch_is_read_only_with_the_key(client, connect, topic, tmp_path):
    private, public = tmp_path / "private.pem", tmp_path / "public.pem"
    subprocess.run(["openssl", "genrsa", "-traditional", "-out", private, "2048"], check=True)
    subprocess.run(["openssl", "rsa", "-in", private, "-pubout", "-out", public], check=True)
    keys = pulsar.CryptoKeyReader(str(public), str(private))
    consumer = subscribe(client, topic, crypto_key_reader=keys, consumer_type=ConsumerType.KeyShared)
    keyless = connect().subscribe(topic, EXCLUSIVE, permits=10, subscription="keyless")
    producer = client.create_producer(topic, encryption_key="app", crypto_key_reader=keys, batching_enabled=True, batching_max_publish_delay_ms=5000)
    sent = [b"card number %d" % n for n in range(5)]
    for payload in sent:
        producer.send_async(payload, None, partition_key="k")
    producer.flush()
    assert [consumer.receive(10_000).data() for _ in sent] == sent
    assert b"card number" not in keyless.take(1)[0].payload


def test_a_dead_letter_topic_keeps_its_messages_for_the_initial_subscription(broker, connect, topic):
    connect().producer(topic, extra={13: "s"}).send(1)
    assert broker.admin("GET", f"{topic}/subscriptions") == ["s"]
    assert backlog(broker, topic) == 1
