"""Who counts as a user of a topic when a consumer brings its first schema."""

import pulsar
import pytest
from wire import SHARED, SUBSCRIBE, Refused

STRING, AUTO_CONSUME = 1, 21


def subscribe(connection, topic, subscription, schema_type=None):
    connection.lookup(topic)
    schema = None if schema_type is None else {1: "", 3: b"", 4: schema_type}
    connection.call(SUBSCRIBE, {1: topic, 2: subscription, 3: SHARED, 4: next(connection.ids), 5: next(connection.ids), 12: schema})


@pytest.mark.parametrize("partitions", [0, 3])
def test_an_auto_consume_consumer_leaves_the_first_schema_to_the_next(broker, client, connect, topic, partitions):
    broker.admin("PUT", f"{topic}/partitions", partitions) if partitions else broker.admin("PUT", topic)
    for name in [f"{topic}-partition-{n}" for n in range(partitions)] or [topic]:
        subscribe(connect(), name, "auto", AUTO_CONSUME)
    consumer = client.subscribe(topic, "typed", schema=pulsar.schema.StringSchema())
    assert broker.admin("GET", f"schemas/{topic.removeprefix('persistent://')}/schema")["type"] == "STRING"
    client.create_producer(topic, schema=pulsar.schema.StringSchema()).send("first")
    assert consumer.receive(20_000).value() == "first"


def test_a_consumer_of_plain_bytes_does_not(connect, topic):
    subscribe(connect(), topic, "auto", AUTO_CONSUME)
    subscribe(connect(), topic, "plain")
    with pytest.raises(Refused, match="active topic"):
        subscribe(connect(), topic, "typed", STRING)
