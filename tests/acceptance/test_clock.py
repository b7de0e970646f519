"""A broker whose wall clock is set back and forth while it runs."""

import glob

import pytest
from harness import Broker, eventually
from test_damage import TOPIC
from test_features import backlog
from wire import SHARED, Connection, numbers


class Clock:
    """A broker whose wall clock can be set, by libfaketime."""

    def __init__(self, folder, **settings):
        (library,) = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
        self.file, self.broker = folder / "faketime", Broker(folder, **settings)
        self.set(0)
        variables = [f"LD_PRELOAD={library}", f"FAKETIME_TIMESTAMP_FILE={self.file}", "FAKETIME_NO_CACHE=1", "DONT_FAKE_MONOTONIC=1"]
        self.broker.wrapper = ["env", *variables, "FAKETIME_FORCE_MONOTONIC_FIX=0"]

    def set(self, seconds):
        (new := self.file.with_suffix(".new")).write_text(f"{seconds:+}\n")
        new.replace(self.file)


def test_a_dispatch_rate_goes_on_when_the_clock_is_set_back(tmp_path):
    clock = Clock(tmp_path, dispatchThrottlingRatePerSubscriptionInMsg=20)
    with clock.broker as own:
        connection = Connection(own.port)
        connection.producer(TOPIC).send_all(range(100))
        consumer = connection.subscribe(TOPIC, SHARED, permits=1000)
        got = consumer.take(25)
        clock.set(-3600)
        assert numbers(got + consumer.take(75)) == list(range(100))


@pytest.mark.parametrize("restart", [False, True])
def test_messages_expire_after_one_was_sent_while_the_clock_was_a_day_ahead(tmp_path, restart):
    clock = Clock(tmp_path, ttlDurationDefaultInSeconds=2)
    with clock.broker as own:
        own.admin("PUT", f"{TOPIC}/subscription/s")
        clock.set(86_400)
        Connection(own.port).producer(TOPIC).send(0)
        clock.set(0)
        if restart:
            own.restart()
        Connection(own.port).producer(TOPIC).send_all(range(5))
        eventually(lambda: backlog(own, TOPIC) == 0)
