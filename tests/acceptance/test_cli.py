"""The geminga command: starting and stopping, and the tools for people with no JVM at hand."""

import json
import os
import re
import resource
import signal
import socket
import subprocess
from contextlib import ExitStack

import pulsar
import pytest
from harness import EXECUTABLE, IS_PULSAR, Broker, eventually
from wire import EXCLUSIVE, SHARED, numbers

pytestmark = pytest.mark.skipif(IS_PULSAR, reason="these commands are Geminga's own")

FREE_PORTS = ["--set", "brokerServicePort=0", "--set", "webServicePort=0"]


def run(*arguments, stdin=b"", **options):
    done = subprocess.run([EXECUTABLE, *map(str, arguments)], input=stdin, capture_output=True, timeout=120, **options)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def output(*arguments, **options):
    status, out, err = run(*arguments, **options)
    assert status == 0, err
    return out


def failure(*arguments, **options):
    status, _, err = run(*arguments, **options)
    assert status == 1, err
    return err


def records(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def spawn():
    """Starts the command with pipes, and ends it after the test."""
    with ExitStack() as cleanup:

        def start(*arguments, **options):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = cleanup.enter_context(subprocess.Popen([EXECUTABLE, *map(str, arguments)], text=True, **pipes, **options))
            cleanup.callback(process.kill)
            return process

        yield start


@pytest.fixture
def url(broker, topic):
    """The option that leads to the broker. The topic has a subscription, so that it keeps what it is sent."""
    broker.admin("PUT", f"{topic}/subscription/s")
    return f"--url={broker.url}"


def backlog(broker, topic):
    return broker.admin("GET", f"{topic}/stats")["subscriptions"]["s"]["msgBacklog"]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_it_starts_with_no_file_says_where_it_is_and_stops_cleanly(spawn, tmp_path, how):
    process = spawn(*FREE_PORTS, cwd=tmp_path)
    line = process.stdout.readline()
    service, web = re.search(r"(pulsar://127\.0\.0\.1:\d+) (http://127\.0\.0\.1:\d+)", line).groups()
    assert str(tmp_path / "data") in line
    assert output("produce", "orders", "a", "--url", service) == "Sent 1 message to persistent://public/default/orders\n"
    assert "public/default/orders" in output("topics", "--url", web)
    process.send_signal(how)
    out, err = process.communicate(timeout=60)
    assert (process.returncode, out) == (0, "") and "WARN" not in err and "ERROR" not in err
    assert "data is sound" in output("check", cwd=tmp_path)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_it_raises_its_limit_on_open_files(spawn, tmp_path):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    process = spawn(*FREE_PORTS, cwd=tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard)))
    assert "ready" in process.stdout.readline()
    assert resource.prlimit(process.pid, resource.RLIMIT_NOFILE) == (hard, hard)


def test_a_port_in_use_or_a_held_folder_is_explained(broker, tmp_path):
    err = failure(*FREE_PORTS, "--set", f"webServicePort={broker.port}", cwd=tmp_path)
    assert f"127.0.0.1:{broker.port} is already in use" in err and "--set webServicePort=" in err
    assert list(tmp_path.iterdir()) == []
    err = failure("standalone", *FREE_PORTS, "--data-dir", broker.folder / "data")
    assert "in use by another broker" in err and "--data-dir" in err
    for options in ([], ["--salvage"]):
        assert "in use by a broker" in failure("check", broker.folder / "data", *options)


def test_settings_are_layered_and_can_be_checked_without_starting(tmp_path):
    (tmp_path / "b.conf").write_bytes(b"\xef\xbb\xbfmaxTenants=1\r\nmaxProducersPerTopic=1\r\nmaxConsumersPerTopic=1\r\nwebServicePrt=1\r\n")
    environment = os.environ | {"PULSAR_PREFIX_maxProducersPerTopic": "2", "PULSAR_PREFIX_maxConsumersPerTopic": "2"}
    given = ["--config", "b.conf", "--set", "maxConsumersPerTopic=3", "--set", "tokenSecretKey=hunter2"]
    shown = output(*given, "--show-settings", cwd=tmp_path, env=environment)
    assert {"maxTenants=1", "maxProducersPerTopic=2", "maxConsumersPerTopic=3"} <= set(shown.splitlines()) and "hunter2" not in shown
    status, _, err = run(*given, "--validate", cwd=tmp_path)
    assert status == 0 and "webServicePrt (did you mean webServicePort?)" in err
    assert [path.name for path in tmp_path.iterdir()] == ["b.conf"]


@pytest.mark.parametrize(
    ("setting", "words"), [("bindAddress=0.0.0.0", "no authentication"), ("defaultRetentionTimeInMinutes=60", "nothing is retained")]
)
def test_a_risky_setting_gets_a_warning_even_with_empty_variables(setting, words):
    status, _, err = run("--validate", "--set", setting, env=os.environ | {"GEMINGA_LOG": "", "GEMINGA_DATA_DIR": ""})
    assert status == 0 and words in err


def test_a_mistyped_log_level_is_refused():
    status, _, err = run("--validate", "--log", "warning")
    assert status == 2 and "expected off, error, warn" in err
    assert "WARN" in run("--validate", "--log", "WARN, storage=debug", "--set", "bindAddress=0.0.0.0")[2]


@pytest.mark.parametrize(
    ("mode", "lines", "words"),
    [
        ("standalone", "\nkeepAliveIntervalSeconds=30s", "b.conf:2: keepAliveIntervalSeconds: expected a whole number"),
        ("standalone", "clusterName=a/b", "b.conf:1: clusterName: "),
        ("standalone", "webServicePortTls=0\ntlsCertificateFilePath=no.pem\ntlsKeyFilePath=no.key", "b.conf:2: tlsCertificateFilePath: cannot read"),
        ("broker", "", "metadataStoreUrl: a cluster needs it"),
        ("broker", "metadataStoreUrl=zk:127.0.0.1:1\nobjectStoreUrl=bucket", "b.conf:2: objectStoreUrl: a cluster needs it"),
    ],
)
def test_a_bad_setting_stops_the_start_and_says_where_it_is(tmp_path, mode, lines, words):
    (tmp_path / "b.conf").write_text(lines)
    for options in (FREE_PORTS, ["--validate"]):
        assert words in failure(mode, "--config", "b.conf", *options, cwd=tmp_path)


def test_what_is_produced_reaches_apaches_client_whole(client, topic, url):
    output("produce", topic, "é", "--key", "k", "-p", "colour=red=ish", url)
    output("produce", topic, "--key-separator", "\t", url, stdin=b"\xef\xbb\xbfa\t1\t2\r\nb\t\xff\nc\t")
    consumer = client.subscribe(topic, "s")
    got = [(m.partition_key(), m.data(), m.properties()) for m in (consumer.receive(10_000) for _ in range(4))]
    assert got == [("k", "é".encode(), {"colour": "red=ish"}), ("a", b"1\t2", {}), ("b", b"\xff", {}), ("c", b"", {})]


def test_a_delay_is_passed_on(connect, topic, url):
    output("produce", topic, "later", "--delay", "2h", url)
    (delivery,) = connect().subscribe(topic, EXCLUSIVE, permits=1).take(1)
    assert delivery.metadata[19][0] - delivery.metadata[3][0] == 7_200_000


def test_many_lines_go_through_in_order_and_reading_leaves_no_trace(broker, topic, url):
    text = "".join(f"{n}\n" for n in range(10_000))
    assert "Sent 10000 messages" in output("produce", topic, url, stdin=text.encode())
    assert output("consume", topic, "-n", 10_000, url) == text
    assert output("consume", topic, "--from", "latest", "--idle", "200ms", url) == ""
    assert (broker.admin("GET", f"{topic}/subscriptions"), backlog(broker, topic)) == (["s"], 10_000)


def test_a_key_goes_to_the_partition_that_a_java_client_would_choose(broker, topic):
    broker.admin("PUT", f"{topic}/partitions", 3)
    broker.admin("PUT", f"{topic}/subscription/s")
    output("produce", topic, "a=1", "b=2", "c=3", "hello=4", "--key-separator", "=", "--url", broker.url)
    got = records(output("consume", topic, "-s", "s", "-n", 4, "--json", "--url", broker.url))
    assert {record["key"]: record["topic"] for record in got} == {
        key: f"{topic}-partition-{code % 3}" for key, code in {"a": 97, "b": 98, "c": 99, "hello": 99162322}.items()
    }
    assert output("why", topic, "--url", broker.web).count('Subscription "s"') == 3


@pytest.mark.parametrize("compression", ["NONE", "LZ4", "ZLib", "ZSTD", "SNAPPY"])
def test_a_batch_is_split_and_only_what_was_printed_is_acked(broker, client, topic, url, compression):
    options = {"batching_enabled": True, "batching_max_publish_delay_ms": 60_000, "compression_type": getattr(pulsar.CompressionType, compression)}
    producer = client.create_producer(topic, producer_name="shop", **options)
    for n in range(70):
        producer.send_async(b"%d" % n if n else b"\xff", None, partition_key=f"k{n}", properties={"n": str(n)})
    producer.flush()
    (first,) = records(output("consume", topic, "-s", "s", "-n", 1, "--json", url))
    assert [first[name] for name in ("key", "valueBase64", "properties", "producer")] == ["k0", "/w==", {"n": "0"}, "shop"]
    assert output("consume", topic, "-s", "s", "-t", "shared", "-n", 65, url).split() == [str(n) for n in range(1, 66)]
    assert output("consume", topic, "-s", "s", "-n", 4, url).split() == ["66", "67", "68", "69"]
    assert backlog(broker, topic) == 0


def test_chunks_are_joined_and_all_acked(broker, client, topic, url):
    value = os.urandom(6 << 20).hex()
    client.create_producer(topic, chunking_enabled=True, compression_type=pulsar.CompressionType.LZ4).send(value.encode())
    assert backlog(broker, topic) > 1
    assert output("consume", topic, "-s", "s", "-n", 1, url) == value + "\n"
    assert backlog(broker, topic) == 0


def test_both_tools_carry_on_through_an_unload_and_a_kill(spawn, tmp_path):
    with Broker(tmp_path) as broker:
        broker.admin("PUT", "persistent/public/default/t/subscription/keep")
        producer, consumer = (spawn(command, "t", "--url", broker.url) for command in ("produce", "consume"))
        for n, disturb in enumerate([lambda: None, lambda: broker.admin("PUT", "persistent/public/default/t/unload"), broker.restart]):
            disturb()
            print(n, file=producer.stdin, flush=True)
            assert consumer.stdout.readline() == f"{n}\n"
            eventually(lambda: broker.admin("GET", "persistent/public/default/t/stats")["msgInCounter"])
        assert producer.communicate(timeout=60)[0].startswith("Sent 3 messages")
        consumer.send_signal(signal.SIGINT)
        assert (consumer.communicate(timeout=60)[0], consumer.returncode) == ("", 0)


def test_nothing_is_acked_that_could_not_be_written_out(broker, connect, spawn, topic, url):
    consumer = spawn("consume", topic, "-s", "s", url)
    consumer.stdout.close()
    connect().producer(topic).send(1)
    assert consumer.wait(60) == 0
    assert numbers(connect().subscribe(topic, SHARED, permits=1).take(1)) == [1]


def test_a_mistake_gets_a_prompt_error_that_names_it(broker, connect, topic, url):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = "127.0.0.1:%d" % unheard.getsockname()[1]
        assert "is the broker running" in failure("produce", topic, "a", "--url", f"pulsar://{address}")
        assert "is the broker running" in failure("topics", "--url", f"http://{address}")
    assert "pulsar://" in failure("consume", topic, "--url", broker.web)
    assert "Pulsar's protocol" in failure("consume", topic, "--url", broker.web.replace("http", "pulsar"))
    assert "TopicNotFound" in failure("produce", "public/missing/t", "a", url)
    assert "404" in failure("why", f"{topic}-missing", "--url", broker.web)
    assert "maxMessageSize" in failure("produce", topic, url, stdin=b"x" * (6 << 20))
    assert "UTF-16" in failure("produce", topic, url, stdin="a\r\n".encode("utf-16"))
    err = failure("produce", topic, "a:1", "b", "--key-separator", ":", url)
    assert "stopped after 1 message" in err and 'message 2 has no ":"' in err
    connect().subscribe(topic, EXCLUSIVE)
    assert "ConsumerBusy" in failure("consume", topic, "-s", "s", url)


def test_topics_and_why_show_a_blocked_subscription(broker, connect):
    broker.admin("PUT", "namespaces/public/shown")
    stuck, idle = "persistent://public/shown/stuck %41+?", "non-persistent://public/shown/idle"
    connect().subscribe(stuck, SHARED, subscription="a&b", name="sleeper")
    connect().producer(stuck).send_all(range(3))
    connect().producer(idle)
    rows = records(output("topics", "public/shown", "--json", "--url", broker.web))
    assert [[row[name] for name in ("topic", "msgBacklog", "producers", "consumers", "blocked")] for row in rows] == [
        [idle, 0, 1, 0, {}],
        [stuck, 3, 1, 1, {"a&b": ["no_permits"]}],
    ]
    head, *lines = output("topics", "--url", broker.web).splitlines()
    (line,) = (line for line in lines if line.startswith("public/shown/stuck"))
    assert line[head.index("BLOCKED") :] == "a&b (no permits)"
    words = output("why", stuck, "a&b", "--url", broker.web)
    assert "sleeper" in words and "permits" in words
    assert json.loads(output("why", stuck, "--json", "--url", broker.web))["subscriptions"][0]["blocked"]


def test_disconnect_closes_only_the_consumer_that_it_names(broker, connect, topic):
    subscription, web = "a/b %41+", f"--url={broker.web}"
    twins = [connect().subscribe(topic, SHARED, subscription=subscription, name="w/1 %41+?") for _ in range(2)]
    connect().subscribe(topic, SHARED, subscription=subscription, name="other")
    first, second = ("127.0.0.1:%d" % twin.connection.socket.getsockname()[1] for twin in twins)

    def attached():
        consumers = broker.admin("GET", f"{topic}/stats")["subscriptions"][subscription]["consumers"]
        return sorted(one["address"].lstrip("/") if one["consumerName"] != "other" else "other" for one in consumers)

    assert "address" in failure("disconnect", topic, subscription, twins[0].name, web)
    assert "404" in failure("disconnect", topic, subscription, "nobody", web)
    for name in ("", ".", ".."):
        assert "cannot be put in a URL" in failure("disconnect", topic, subscription, name, web)
    assert len(attached()) == 3
    assert "Disconnected" in output("disconnect", topic, subscription, twins[0].name, "--address", first, web)
    eventually(lambda: attached() == [second, "other"])
    output("disconnect", topic, subscription, "other", web)
    eventually(lambda: attached() == [second])


def test_check_finds_damage_and_salvage_keeps_the_rest(tmp_path):
    broker, data = Broker(tmp_path).start(), tmp_path / "data"
    try:
        for name in ("hurt", "fine"):
            broker.admin("PUT", f"persistent/public/default/{name}/subscription/s")
            output("produce", name, f"the message of {name}", "--url", broker.url)
    finally:
        broker.kill(signal.SIGTERM)
    assert "is sound" in output("check", data)
    files = [path for path in data.rglob("*") if path.is_file() and b"message of hurt" in path.read_bytes()]
    for path in files:
        path.write_bytes(path.read_bytes().replace(b"message of hurt", b"massage of hurt"))
    status, out, err = run("check", data)
    assert status == 1 and "--salvage" in err and "public/default/hurt" in out and any(path.name in out for path in files)
    assert "public/default/hurt" in output("check", data, "--salvage")
    assert "is sound" in output("check", data)
    with broker:
        assert output("consume", "fine", "-n", 1, "--url", broker.url) == "the message of fine\n"
        assert output("consume", "hurt", "--idle", "200ms", "--url", broker.url) == ""

    (data / "metadata.redb").unlink()
    before = sorted(data.rglob("*"))
    assert "metadata.redb is missing" in failure(*FREE_PORTS, "--data-dir", data)
    assert "not a data folder" in failure("check", data)
    assert sorted(data.rglob("*")) == before
