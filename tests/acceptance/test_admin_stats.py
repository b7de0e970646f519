"""Rates, ages and creation times in stats and /metrics, and disconnecting the consumer that they point to."""

import time
from urllib.parse import quote

import pytest
from harness import IS_PULSAR, eventually
from test_admin import call, check_rates, pick  # noqa: F401
from test_admin_more import samples, setting  # noqa: F401
from wire import CLOSE_CONSUMER, SHARED, numbers

pytestmark = pytest.mark.skipif(IS_PULSAR, reason="these use Geminga's own routes and series")


def test_every_rate_is_what_the_last_ten_seconds_brought(check_rates, broker, connect, topic, setting):  # noqa: F811
    for level in ("Consumer", "Producer"):
        setting(f"expose{level}LevelMetricsInPrometheus", "true")
    consumer = connect().subscribe(topic, SHARED, permits=30)
    ids = connect().producer(topic).send_all(range(70))
    taken = consumer.take(30)
    consumer.ack(taken[:20])
    consumer.redeliver(taken[20:27])
    eventually(lambda: broker.admin("GET", f"{topic}/stats")["subscriptions"]["s"]["unackedMessages"] == 3)
    broker.admin("POST", f"{topic}/subscription/s/expireMessages", {"ledgerId": ids[32][0], "entryId": ids[32][1]})

    stats = broker.admin("GET", f"{topic}/stats")
    subscription = stats["subscriptions"]["s"]
    bytes_in, bytes_out = pick(stats, "bytesInCounter bytesOutCounter")
    assert bytes_in > bytes_out > 0
    for record in (stats, stats["publishers"][0]):
        check_rates(pick(record, "msgRateIn msgThroughputIn"), [70, bytes_in])
    for record in (subscription, subscription["consumers"][0]):
        check_rates(pick(record, "msgRateOut msgThroughputOut messageAckRate msgRateRedeliver"), [30, bytes_out, 20, 7])
    check_rates([subscription["msgRateExpired"]], [13])

    totals = {"producer_msg_rate_in": 70, "producer_msg_throughput_in": bytes_in, "subscription_msg_rate_expired": 13}
    for level in ("subscription", "consumer"):
        totals |= {
            f"{level}_msg_{name}": total for name, total in [("rate_out", 30), ("throughput_out", bytes_out), ("ack_rate", 20), ("rate_redeliver", 7)]
        }
    for name, total in totals.items():
        check_rates(samples(broker, f"pulsar_{name}", topic=topic), [total])


def test_the_rates_of_partitions_add_up(check_rates, broker, connect, topic):  # noqa: F811
    broker.admin("PUT", f"{topic}/partitions", 2)
    for index, count in enumerate([10, 40]):
        connect().producer(f"{topic}-partition-{index}").send_all(range(count))
    stats = broker.admin("GET", f"{topic}/partitioned-stats")
    check_rates(pick(stats, "msgRateIn msgThroughputIn"), [50, stats["bytesInCounter"]])


def test_stats_say_when_a_topic_was_created_also_after_a_restart(broker, connect, topic):
    def times():
        whole = broker.admin("GET", f"{topic}-parted/partitioned-stats")
        records = [broker.admin("GET", f"{topic}/stats"), whole, *whole["partitions"].values()]
        return [record["topicCreationTimeStamp"] for record in records]

    before = int(time.time() * 1000)
    connect().producer(topic)
    broker.admin("PUT", f"{topic}-parted/partitions", 2)
    after = time.time() * 1000
    plain, whole, *of_partitions = created = times()
    assert before <= plain <= whole <= after and of_partitions == [whole, whole]
    bundles = broker.admin("GET", "broker-stats/topics")["public/default"].values()
    assert [each["persistent"][topic]["topicCreationTimeStamp"] for each in bundles if topic in each.get("persistent", {})] == [plain]
    broker.admin("POST", f"{topic}/maxProducers", 5)
    broker.restart()
    assert times() == created


def test_the_age_of_the_oldest_unacked_delivery_is_the_longest_of_any_partition(broker, connect, topic, setting):  # noqa: F811
    setting("exposeConsumerLevelMetricsInPrometheus", "true")
    broker.admin("PUT", f"{topic}/partitions", 2)
    partitions = [f"{topic}-partition-{index}" for index in range(2)]
    consumers = [connect().subscribe(name, SHARED, permits=1, name="worker") for name in partitions]
    began = time.monotonic()
    for name in partitions:
        connect().producer(name).send(1)
    held = [consumer.take(1) for consumer in consumers]
    time.sleep(0.3)

    stats = broker.admin("GET", f"{topic}/partitioned-stats")
    ages = [each["subscriptions"]["s"]["oldestUnackedAgeSeconds"] for each in stats["partitions"].values()]
    assert stats["subscriptions"]["s"]["oldestUnackedAgeSeconds"] == max(ages)
    series = [f"geminga_{level}_oldest_unacked_age_seconds" for level in ("subscription", "consumer")]
    ages += [samples(broker, name, topic=partitions[0], subscription="s")[0] for name in series]
    assert 0.25 < min(ages) <= max(ages) < time.monotonic() - began + 0.05
    consumers[0].ack(held[0])
    assert [samples(broker, name, topic=partitions[0]) for name in series] == [[0], [0]]


@pytest.mark.parametrize("partitions", [0, 3])
def test_one_consumer_is_disconnected_and_another_gets_its_messages(broker, connect, topic, partitions):
    if partitions:
        broker.admin("PUT", f"{topic}/partitions", partitions)
    name, route = f"{topic}-partition-1" if partitions else topic, f"{topic}/subscription/s/consumer"
    hung = connect().subscribe(name, SHARED, permits=2, name="a+b /é")
    connect().producer(name).send_all(range(2))
    hung.take(2)
    healthy = connect().subscribe(name, SHARED, permits=10, name="healthy")

    assert call(broker, "DELETE", f"{route}/nobody").status_code == 404
    assert call(broker, "DELETE", f"{topic}/subscription/other/consumer/healthy").status_code == 404
    assert call(broker, "DELETE", f"{route}/{quote(hung.name, safe='')}").status_code == 204
    assert hung.connection.notices.get(timeout=20)[0] == CLOSE_CONSUMER
    assert numbers(healthy.take(2)) == [0, 1]


def test_consumers_that_share_a_name_are_told_apart_by_address(broker, connect, topic):
    def addresses():
        return [consumer["address"] for consumer in broker.admin("GET", f"{topic}/stats")["subscriptions"]["s"]["consumers"]]

    for _ in range(2):
        connect().subscribe(topic, SHARED, name="twin")
    first, second = addresses()
    route = f"{topic}/subscription/s/consumer/twin"
    reply = call(broker, "DELETE", route)
    assert reply.status_code == 412 and "address" in reply.json()["reason"]
    assert call(broker, "DELETE", route, address="/127.0.0.1:1").status_code == 404
    assert addresses() == [first, second]
    broker.admin("DELETE", route, address=second)
    assert addresses() == [first]
