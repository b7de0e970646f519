"""The schema for plain bytes and a refused login, as Apache's Go client sees them. Needs what test_go.py needs."""

import pulsar
import pytest
import test_go
from harness import Broker
from test_cli import output

go = test_go.go
PLAIN = {"consumer": "plain", "tableView": "plain"}


def test_the_bytes_schema_is_version_0_and_other_clients_carry_on(broker, client, go, topic):
    assert go("bytes") == PLAIN
    stored = broker.admin("GET", f"schemas/{topic.removeprefix('persistent://')}/schema")
    assert (stored["type"], stored["version"]) == ("NONE", 0)
    client.create_producer(topic).send(b"other")
    reader = client.create_reader(topic, pulsar.MessageId.earliest)
    assert [reader.read_next(20_000).data() for _ in range(2)] == [b"plain", b"other"]


@pytest.mark.beyond_pulsar("Pulsar refuses plain bytes as a schema on a topic that has another")
def test_the_bytes_schema_works_on_a_topic_with_another_schema(broker, client, go, topic):
    client.create_producer(topic, schema=pulsar.schema.StringSchema())
    assert go("bytes") == PLAIN
    assert broker.admin("GET", f"schemas/{topic.removeprefix('persistent://')}/schema")["type"] == "STRING"


@pytest.mark.beyond_pulsar("Pulsar refuses the handshake, which the client repeats until it times out")
class TestWithTokensOnly:
    @pytest.fixture
    def broker(self, tmp_path):
        key = output("token", "create-secret-key").strip()
        running = Broker(tmp_path, authenticationEnabled="true", authenticationProviders="token", tokenSecretKey=key)
        running.http.headers["Authorization"] = f"Bearer {output('token', 'create', '--secret-key', key, '--subject', 'a').strip()}"
        with running:
            yield running

    def test_a_password_is_refused_by_name(self, go):
        assert "Authentication" in go("password")
