"""How topics come and go: creation on first use, idle clean-up, lists, and the deletion of many at once."""

import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from harness import Broker, eventually
from pulsar.schema import StringSchema
from wire import Connection

PARTITIONED_METADATA, GET_TOPICS_OF_NAMESPACE, WATCH_TOPIC_LIST, WATCH_TOPIC_UPDATE = 21, 32, 64, 66
DELETE_WHEN_IDLE = {"inactiveTopicDeleteMode": "delete_when_no_subscriptions", "maxInactiveDurationSeconds": 1, "deleteWhileInactive": True}
ENDLESS = {"retentionTimeInMinutes": -1, "retentionSizeInMB": -1}
SETTINGS = {"forceDeleteNamespaceAllowed": "true", "forceDeleteTenantAllowed": "true", "brokerDeleteInactiveTopicsEnabled": "false"}


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("lifecycle"), brokerDeleteInactiveTopicsFrequencySeconds=1, **SETTINGS) as running:
        yield running


@pytest.fixture
def namespace(broker):
    name = f"public/n{uuid.uuid4().hex}"
    broker.admin("PUT", f"namespaces/{name}")
    return name


def clean_up(broker, namespace):
    """Switches idle clean-up on, and waits until it has been over the topics that exist."""
    broker.admin("POST", f"namespaces/{namespace}/inactiveTopicPolicies", DELETE_WHEN_IDLE)
    last = f"persistent://{namespace}/last"
    broker.admin("PUT", last)
    eventually(lambda: last not in broker.admin("GET", f"persistent://{namespace}"), 30, "clean-up")


@pytest.mark.beyond_pulsar("Pulsar deletes an idle topic with all that was set on it")
def test_idle_clean_up_loses_nothing_that_was_set_on_a_topic(broker, connect, namespace):
    topic = f"persistent://{namespace}/{{}}".format
    for name in ["plain", "retained", "granted", "unset"]:
        broker.admin("PUT", topic(name))
    broker.admin("PUT", topic("noted"), {"owner": "billing"})
    broker.admin("PUT", topic("parted/partitions"), 1)
    for name in ["retained", "parted", "unset"]:
        broker.admin("POST", topic(f"{name}/retention"), ENDLESS)
    broker.admin("DELETE", topic("unset/retention"))
    broker.admin("POST", topic("granted/permissions/till"), ["produce"])
    with closing(connect()) as connection:
        connection.producer(topic("parted-partition-0"))

    clean_up(broker, namespace)

    kept = [topic(name) for name in ["granted", "noted", "parted-partition-0", "retained"]]
    eventually(lambda: sorted(broker.admin("GET", f"persistent://{namespace}")) == kept, 30, "only the set topics being left")
    assert broker.admin("GET", topic("retained/retention")) == broker.admin("GET", topic("parted/retention")) == ENDLESS
    assert broker.admin("GET", topic("granted/permissions")) == {"till": ["produce"]}
    assert broker.admin("GET", topic("noted/properties")) == {"owner": "billing"}


@pytest.mark.beyond_pulsar("Pulsar deletes an idle topic's schema, whoever added it")
def test_idle_clean_up_keeps_an_uploaded_schema_but_not_a_producers(broker, client, namespace):
    broker.admin("POST", f"schemas/{namespace}/uploaded/schema", {"type": "STRING", "schema": "", "properties": {}})
    for name in ["uploaded", "automatic"]:
        client.create_producer(f"persistent://{namespace}/{name}", schema=StringSchema()).close()
    clean_up(broker, namespace)
    eventually(lambda: broker.admin("GET", f"persistent://{namespace}") == [], 30, "clean-up")
    assert broker.admin("GET", f"schemas/{namespace}/uploaded/schema")["type"] == "STRING"
    assert broker.request("GET", f"schemas/{namespace}/automatic/schema").status_code == 404


def test_a_topic_can_ask_for_its_own_clean_up(broker, namespace):
    broker.admin("PUT", f"persistent://{namespace}/t")
    broker.admin("POST", f"persistent://{namespace}/t/inactiveTopicPolicies", DELETE_WHEN_IDLE)
    eventually(lambda: broker.admin("GET", f"persistent://{namespace}") == [], 30, "clean-up")


@pytest.mark.parametrize("name", ["t-partition-0-s-DLQ", "t-partition-0-s-RETRY", "t-s-DLQ", "t-s-RETRY"])
@pytest.mark.parametrize("route", ["metadata", "client", "wire", "subscription"])
def test_a_dead_letter_or_retry_topic_is_not_partitioned_on_first_use(broker, client, connect, namespace, name, route):
    policy = {"allowAutoTopicCreation": True, "topicType": "partitioned", "defaultNumPartitions": 2}
    broker.admin("POST", f"namespaces/{namespace}/autoTopicCreation", policy)
    topic = f"persistent://{namespace}/{name}"
    if route == "metadata":
        assert broker.admin("GET", f"{topic}/partitions", checkAllowAutoCreation="true")["partitions"] == 0
        connect().producer(topic)
    elif route == "client":
        client.create_producer(topic).send(b"1")
    elif route == "wire":
        connect().producer(topic).send(1)
    else:
        broker.admin("PUT", f"{topic}/subscription/s")
    assert broker.admin("GET", f"persistent://{namespace}") == [topic]
    assert broker.admin("GET", f"persistent://{namespace}/t/partitions", checkAllowAutoCreation="true")["partitions"] == 2


def test_a_missing_namespace_has_no_topics_for_clients_and_is_not_found_by_admins(broker, connect):
    connection = connect()
    for namespace in ["public/missing", "missing/missing"]:
        assert connection.call(GET_TOPICS_OF_NAMESPACE, {1: next(connection.ids), 2: namespace})[2] == []
        assert broker.request("GET", f"persistent/{namespace}").status_code == 404


def test_a_watcher_may_start_before_its_namespace_exists(broker, connect):
    namespace = f"public/n{uuid.uuid4().hex}"
    connection = connect()
    assert connection.call(WATCH_TOPIC_LIST, {1: next(connection.ids), 2: 1, 3: namespace, 4: f"persistent://{namespace}/.*"})[3] == []
    broker.admin("PUT", f"namespaces/{namespace}")
    broker.admin("PUT", f"persistent://{namespace}/t")
    kind, update = connection.replies.get(timeout=30)
    assert (kind, update[2]) == (WATCH_TOPIC_UPDATE, [f"persistent://{namespace}/t".encode()])


def create_topics(broker, names):
    """Creates topics as clients do, on several connections at once."""

    def create(share):
        with closing(Connection(broker.port)) as connection:
            for name in share:
                connection.call(PARTITIONED_METADATA, {1: name, 2: next(connection.ids)})

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(create, [names[start::16] for start in range(16)]))


@pytest.mark.parametrize("path", ["namespaces/big/many", "tenants/big"])
def test_many_topics_are_deleted_by_force_while_they_load_after_a_restart(tmp_path, path):
    with Broker(tmp_path, **SETTINGS) as broker:
        broker.admin("PUT", "tenants/big", {"allowedClusters": ["standalone"]})
        broker.admin("PUT", "namespaces/big/many")
        broker.admin("PUT", "persistent://big/many/parted/partitions", 500)
        create_topics(broker, [f"persistent://big/many/t{n}" for n in range(500)])
        broker.restart(signal.SIGKILL)
        # The second call stands for the broker's own background work, which joins a deletion that takes a while.
        with ThreadPoolExecutor(2) as pool:
            replies = list(pool.map(lambda _: broker.request("DELETE", path, params={"force": "true"}), range(2)))
        assert sorted(reply.status_code for reply in replies) in ([204, 204], [204, 404]), [reply.text for reply in replies]
        assert broker.request("GET", "namespaces/big/many").status_code == 404
