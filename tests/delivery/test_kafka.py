"""With KAFKA_TEST_SERVERS, the tests that take `cluster` run on those brokers too."""

import json
import os
import sys
import threading
from contextlib import closing

import pytest
from confluent_kafka import KafkaError
from opentelemetry import trace

from jobledger import InvalidRequest
from jobledger.delivery import Kafka
from tests.delivery.kafka_cluster import BROKERS, MockCluster, RealCluster
from tests.delivery.sending import (
    AWKWARD_JSON,
    AWKWARD_KEY,
    LARGEST_JSON,
    assert_keeps_secrets,
    message,
)
from tests.delivery.servers import PASSWORD
from tests.waiting import wait_until

REAL = os.environ.get("KAFKA_TEST_SERVERS")
QUICK = {"reconnect.backoff.max.ms": 100, "retry.backoff.ms": 10, "retry.backoff.max.ms": 100}
QUICK |= {"reconnect.backoff.ms": 10, "topic.metadata.refresh.interval.ms": 100}


@pytest.fixture(scope="module")
def brokers():
    """Shared, since one can take a second to close."""
    with closing(MockCluster()) as cluster:
        yield cluster


@pytest.fixture
def mock(brokers, name):
    brokers.create(name)
    return brokers


@pytest.fixture(params=["mock", "real"] if REAL else ["mock"])
def cluster(request, name):
    if request.param == "mock":
        yield request.getfixturevalue("mock")
        return
    with closing(RealCluster(REAL)) as cluster:
        cluster.create(name)
        yield cluster


def ids_in(cluster, topic):
    return [dict(record.headers())["jobledger-id"].decode() for record in cluster.read(topic)]


def test_the_parts_of_a_record(cluster, sender, name):
    keyed, bare = message(key=AWKWARD_KEY, json=AWKWARD_JSON), message(name)
    sender.send(Kafka(cluster.servers, name), keyed)
    sender.send(Kafka(cluster.servers.split(",")), bare)
    records = {record.key(): record for record in cluster.read(name)}
    assert records[None].value() == b"{}"
    record = records[AWKWARD_KEY.encode()]
    assert record.value() == AWKWARD_JSON.encode()
    assert dict(record.headers()) == {
        "content-type": b"application/json",
        "jobledger-id": keyed.id.encode(),
        "jobledger-topic": b"order.paid",
        "jobledger-timestamp": b"2026-03-04T05:06:07.890000+00:00",
    }


def test_through_a_relay_keys_keep_their_order_and_the_trace(cluster, ledger, drain, name):
    ledger.subscribe("s", "t", Kafka(cluster.servers, name))
    with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(7, 8, True))):
        for number in range(30):
            ledger.publish("t", number, key=f"k{number % 5}")
    drain()
    records = cluster.read(name)
    for key in range(5):
        own = [record for record in records if record.key() == f"k{key}".encode()]
        assert [json.loads(record.value()) for record in own] == list(range(key, 30, 5))
        assert len({record.partition() for record in own}) == 1
    assert dict(records[0].headers())["traceparent"].startswith(f"00-{7:032x}-".encode())
    wait_until(lambda: "jobledger-kafka" not in [each.name for each in threading.enumerate()])


def test_the_producer_is_idempotent(cluster, sender, name):
    """The client allows that only with acks=all."""
    reports = []
    config = {"statistics.interval.ms": 20, "stats_cb": reports.append}
    sender.send(Kafka(cluster.servers, name, config=config), message())
    wait_until(lambda: reports and json.loads(reports[-1])["eos"]["idemp_state"] == "Assigned")


def test_many_at_once_and_the_largest(mock, sender, name):
    sent = [message(json=LARGEST_JSON), *(message(json=str(n)) for n in range(200))]
    with sender.full_executor():
        sender.send(Kafka(mock.servers, name), *sent)
    assert sorted(ids_in(mock, name)) == sorted(each.id for each in sent)


def test_a_leader_that_goes_down_costs_no_attempt_and_no_copy(mock, sender, name):
    destination, sent = Kafka(mock.servers, name, config=QUICK), []
    for leader, following in (1, 2), (2, 3):
        mock.lead(name, leader)
        sender.send(destination, *(before := [message() for _ in range(20)]))
        with mock.down(leader):
            mock.lead(name, following)
            mock.refuse_writes(KafkaError.NOT_ENOUGH_REPLICAS)
            sender.send(destination, *(during := [message() for _ in range(20)]))
        sent += before + during
    assert sorted(ids_in(mock, name)) == sorted(each.id for each in sent)


def test_a_relay_outlasts_the_whole_cluster(mock, ledger, sql, name):
    ledger.subscribe("s", "t", Kafka(mock.servers, name, config=QUICK, timeout=1, backoff=0))
    done = "select id from jobs where task = 'deliver:s' and state = 'done'"
    with ledger.relay():
        ledger.publish("t", 0, key="k")
        wait_until(lambda: sql(done))
        with mock.down(*BROKERS):
            for number in (1, 2, 3):
                ledger.publish("t", number, key="k")
            wait_until(lambda: sql("select id from jobs where failures > 0 and state = 'pending'"))
            assert len(sql(done)) == 1
        wait_until(lambda: len(sql(done)) == 4)
    arrived = [int(record.value()) for record in mock.read(name)]
    assert (arrived, set(arrived)) == (sorted(arrived), {0, 1, 2, 3})


def test_a_timeout_says_why_and_leaves_no_copy(mock, sender, name):
    destination = Kafka(mock.servers, name, config=QUICK, timeout=0.2)
    with mock.down(*BROKERS):
        error = str(sender.failure(destination))
    assert "timed out" in error
    assert "Connection refused" in error
    assert ids_in(mock, name) == []


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (KafkaError.MSG_SIZE_TOO_LARGE, "too large"),
        (KafkaError.TOPIC_AUTHORIZATION_FAILED, "authorization failed"),
        # This one ends an idempotent producer for good.
        (KafkaError.CLUSTER_AUTHORIZATION_FAILED, "authorization failed"),
    ],
)
def test_a_refusal_fails_one_attempt(mock, sender, name, code, words):
    destination = Kafka(mock.servers, name, config=QUICK)
    first, second = message(key="k"), message(key="k")
    sender.send(destination, first)
    mock.refuse_writes(code)
    assert words in str(sender.failure(destination, second))
    wait_until(lambda: sender.outcomes(destination, second) == [None])
    assert ids_in(mock, name) == [first.id, second.id]


def test_credentials_are_checked_at_the_first_message_and_never_shown(mock, sender, tmp_path):
    config = {
        "security.protocol": "ssl",
        "ssl.key.location": str(tmp_path / PASSWORD),
        "ssl.key.password": PASSWORD,
    }
    destination = Kafka(mock.servers, config=config)
    for _ in range(2):
        assert "ssl.key.location" in str(sender.failure(destination))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"servers": f"kafka://me:{PASSWORD}@127.0.0.1"}, "host:port"),
        ({"servers": "127.0.0.1:99999"}, "host:port"),
        ({"servers": []}, "host:port"),
        ({"servers": None}, "host:port"),
        ({"topic": "a b"}, "topic"),
        ({"topic": ".."}, "topic"),
        ({"config": "acks=1"}, "dict"),
        ({"config": {"acks": 1}}, "leave acks out"),
        ({"config": {"topic.request.required.acks": 0}}, "acknowledged"),
        ({"config": {"enable.idempotence": False}}, "idempotent"),
        ({"config": {"colour": "red", "sasl.password": PASSWORD}}, "colour"),
        ({"config": {"max.in.flight": 6}}, "max.in.flight"),
    ],
)
def test_a_bad_argument_is_named(mock, arguments, cause):
    with pytest.raises(InvalidRequest, match=cause) as caught:
        Kafka(**{"servers": mock.servers} | arguments)
    assert_keeps_secrets(caught.value)


def test_a_missing_client_names_its_extra(mock, monkeypatch):
    monkeypatch.setitem(sys.modules, "confluent_kafka", None)
    with pytest.raises(InvalidRequest, match=r"jobledger\[kafka\]"):
        Kafka(mock.servers)
