"""Who is shown a held message's key by `why`, also when a broker stands in for the caller. Needs ZooKeeper and openssl."""

from contextlib import ExitStack, closing

import pytest
from harness import IS_PULSAR, eventually
from test_cluster import zookeeper
from test_security import Keys, SecuredBroker, login
from test_security_operation import version_1
from wire import SHARED, Connection, Consumer, Producer

pytestmark = pytest.mark.skipif(IS_PULSAR, reason="`why` is Geminga's own")

TOPIC = "persistent://public/default/orders"
PARTITION = f"{TOPIC}-partition-0"
KEY = "customer-4711"


@pytest.fixture(scope="module")
def brokers(tmp_path_factory):
    """Two brokers, which show each other a super-user's certificate of X.509 version 1."""
    folder = tmp_path_factory.mktemp("why")
    (folder / "store").mkdir()
    keys = Keys(folder)
    certificate, key = version_1(keys, "root")
    with ExitStack() as cleanup:
        coordinator = zookeeper(folder)
        cleanup.callback(coordinator.kill)
        coordinator.start()
        settings = {
            "metadataStoreUrl": f"zk:127.0.0.1:{coordinator.port}",
            "objectStoreUrl": f"file://{folder}/store",
            "tokenSecretKey": f"file://{keys['secret']}",
            "slowConsumerSeconds": 1,
        }
        brokers = [SecuredBroker(folder / name, keys, keys.token("root"), mode="broker", **settings) for name in "ab"]
        for broker in brokers:
            broker.settings["brokerClientAuthenticationParameters"] = f"tlsCertFile:{certificate},tlsKeyFile:{key}"
            cleanup.enter_context(broker)
        yield brokers


def test_only_a_role_that_may_consume_a_held_message_is_shown_its_key(brokers):
    first = brokers[0]
    keys = first.keys
    first.admin("PUT", f"{TOPIC}/partitions", 1)
    for role, action in [("writer", "produce"), ("reader", "consume"), ("other-reader", "consume")]:
        first.admin("POST", f"namespaces/public/default/permissions/{role}", [action])
    first.admin("POST", "namespaces/public/default/permissions/subscription/s", ["reader"])
    first.http.rebuild_auth = lambda *_: None  # Keeps the token through a redirect.
    lookup = first.http.get(f"{first.web}/lookup/v2/topic/{PARTITION.replace('://', '/')}", timeout=60).json()
    (owner,) = (broker for broker in brokers if broker.url == lookup["brokerUrl"])

    def why(broker, token, cert=None, query=""):
        reply = broker.call(token, "GET", f"{TOPIC}/why{query}", cert=cert)
        assert reply.ok, reply.text
        return reply.text

    with closing(Connection(owner.port, login(keys.token("root")))) as connection:
        hung = Consumer(connection, PARTITION, SHARED, name="hung")
        hung.flow(10)
        Producer(connection, PARTITION, None).send("held", key=KEY)
        hung.take(1)
        for broker in brokers:
            eventually(lambda broker=broker: KEY in why(broker, keys.token("reader")))
        for role in ("writer", "other-reader", "reader"):
            cert = keys.certificate(role)
            for broker in brokers:
                answers = [why(broker, keys.token(role)), why(broker, None, cert), why(broker, None, cert, "?onBehalfOf=reader")]
                assert all("hung" in answer for answer in answers)
                assert [KEY in answer for answer in answers] == [role == "reader"] * 3, (role, broker is owner)
