"""The geminga command when its output goes nowhere: a closed pipe, a full disk, a signal, or a message that cannot be read."""

import fcntl
import os
import resource
import signal
import struct
import subprocess
import termios

import pytest
from harness import EXECUTABLE, IS_PULSAR, Broker, eventually
from test_cli import failure, output
from wire import SEND, frame

pytestmark = pytest.mark.skipif(IS_PULSAR, reason="these commands are Geminga's own")


def fill(broker, topic, count, width=1):
    """Gives the subscription s that many messages, and returns their lines."""
    lines = [str(n).zfill(width) for n in range(count)]
    broker.admin("PUT", f"{topic}/subscription/s")
    output("produce", topic, "--url", broker.url, stdin="\n".join(lines).encode())
    return lines


def consume(broker, topic, *options):
    return [EXECUTABLE, "consume", topic, "-s", "s", "--url", broker.url, *map(str, options)]


def remaining(broker, topic):
    """Takes all that the subscription still has."""
    stats = eventually(lambda: (s := broker.admin("GET", f"{topic}/stats")["subscriptions"]["s"]) and not s["consumers"] and s)
    return output(*consume(broker, topic, "-n", stats["msgBacklog"])[1:]).split() if stats["msgBacklog"] else []


def unread_bytes(pipe):
    return struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))[0]


def pipeline(command, reader):
    done = subprocess.run(["bash", "-o", "pipefail", "-c", f'"$@" | {reader}', "-", *command], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.mark.parametrize(
    ("reader", "count", "options"),
    [("head -1", 1, []), ("head -1", 1, ["-n", 1000]), ("head -20", 20, ["-t", "shared"]), ("true", 0, []), ("head -1000", 1000, [])],
)
def test_a_reader_that_leaves_acks_only_what_it_took(broker, topic, reader, count, options):
    lines = fill(broker, topic, 1000)
    assert pipeline(consume(broker, topic, *options), reader) == lines[:count]
    assert remaining(broker, topic) == lines[count:]


def test_a_reader_that_leaves_within_a_group_loses_nothing(broker, topic):
    lines = fill(broker, topic, 3000)
    assert pipeline(consume(broker, topic), "head -2000") == lines[:2000]
    left = remaining(broker, topic)
    assert 1000 <= len(left) < 1100 and left == lines[-len(left) :]


def test_a_closed_pipe_loses_nothing_of_any_partition(broker, topic):
    broker.admin("PUT", f"{topic}/partitions", 4)
    lines = fill(broker, topic, 400)
    printed = pipeline(consume(broker, topic), "head -3")
    assert sorted(printed + output(*consume(broker, topic, "-n", 397)[1:]).split()) == sorted(lines)


def test_a_reader_that_leaves_ends_a_command_that_has_nothing_to_print(broker, topic):
    fill(broker, topic, 1)
    assert pipeline([EXECUTABLE, "consume", topic, "--url", broker.url], "head -1") == ["0"]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_acks_nothing_that_lies_unread_in_the_pipe(broker, topic, how):
    lines = fill(broker, topic, 200, width=1000)
    with subprocess.Popen(consume(broker, topic), stdout=subprocess.PIPE) as process:
        try:
            eventually(lambda: unread_bytes(process.stdout))
            process.send_signal(how)
            assert process.wait(30) == (-how if how == signal.SIGKILL else 0)
        finally:
            process.kill()
    assert remaining(broker, topic) == lines


def test_waiting_for_a_slow_reader_is_not_idle_time(broker, topic):
    lines = fill(broker, topic, 2500)
    assert pipeline(consume(broker, topic, "--idle", "2s"), "(sleep 3; cat)") == lines
    assert remaining(broker, topic) == []


def test_a_full_disk_is_an_error_and_what_did_not_fit_stays(broker, topic, tmp_path):
    lines = fill(broker, topic, 3000, width=99)

    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_050, 150_050))

    with (tmp_path / "out").open("wb") as file:
        done = subprocess.run(consume(broker, topic), stdout=file, stderr=subprocess.PIPE, text=True, preexec_fn=limit_files, timeout=120)
    assert done.returncode == 1 and "cannot write to standard output" in done.stderr
    left = remaining(broker, topic)
    assert len(left) >= 1500 and left == lines[-len(left) :]


def test_an_output_that_is_not_open_for_writing_takes_nothing(broker, topic):
    lines = fill(broker, topic, 3)
    with open(os.devnull, "rb") as file:
        assert subprocess.run(consume(broker, topic, "-n", 3), stdout=file, stderr=subprocess.DEVNULL, timeout=120).returncode == 1
    assert remaining(broker, topic) == lines


def test_a_message_that_cannot_be_read_stays_and_those_before_it_are_acked(broker, connect, topic):
    fill(broker, topic, 3)
    producer = connect().producer(topic)
    not_zstd = {1: "p", 2: 0, 3: 1, 8: 3, 9: 100}
    producer.connection.socket.sendall(frame(SEND, {1: producer.id, 2: 0}, not_zstd, b"junk"))
    eventually(lambda: broker.admin("GET", f"{topic}/stats")["subscriptions"]["s"]["msgBacklog"] == 4)
    for printed in (["0", "1", "2"], []):
        done = subprocess.run(consume(broker, topic), capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stdout.split()) == (1, printed) and "cannot read message" in done.stderr
        assert broker.admin("GET", f"{topic}/stats")["subscriptions"]["s"]["msgBacklog"] == 1


def commands(broker, topic):
    fill(broker, topic, 1)
    return [
        ["produce", topic, "a", "--url", broker.url],
        ["consume", topic, "--url", broker.url],
        ["topics", "--url", broker.web],
        ["why", topic, "--url", broker.web],
        ["why", topic, "--json", "--url", broker.web],
        ["token", "create-secret-key"],
        ["--show-settings"],
        ["--validate"],
    ]


def test_every_command_ends_quietly_on_a_closed_pipe_and_loudly_on_a_full_disk(broker, topic):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed, open("/dev/full", "wb") as full:
        for command in commands(broker, topic):
            done = subprocess.run([EXECUTABLE, *command], stdout=closed, stderr=subprocess.PIPE, text=True, timeout=120)
            assert (done.returncode, done.stderr) == (0, ""), command
            done = subprocess.run([EXECUTABLE, *command], stdout=full, stderr=subprocess.PIPE, text=True, timeout=120)
            assert done.returncode == 1 and "No space left" in done.stderr, command


def test_a_closed_standard_error_does_not_stop_a_reconnection(tmp_path):
    with Broker(tmp_path) as broker:
        broker.admin("PUT", "persistent/public/default/t/subscription/s")
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen([EXECUTABLE, "produce", "t", "--url", broker.url], text=True, **pipes) as process:
            process.stderr.close()
            eventually(lambda: broker.admin("GET", "persistent/public/default/t/stats")["publishers"])
            broker.admin("PUT", "persistent/public/default/t/unload")
            print("a", file=process.stdin)
            process.stdin.close()
            assert process.stdout.read().startswith("Sent 1 message")


def test_messages_before_one_that_is_too_large_are_confirmed(broker, topic):
    err = failure("produce", topic, "--url", broker.url, stdin=b"a\nb\n" + b"x" * (6 << 20))
    assert "stopped after 2 messages" in err and "message 3" in err
