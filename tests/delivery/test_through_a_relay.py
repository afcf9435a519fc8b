"""From `publish` to each real receiver."""

import json
import logging

import pytest
from standardwebhooks import Webhook as Verifier

from jobledger.delivery import Amqp, Celery, RedisStream, Webhook
from tests.delivery.servers import HOST, PASSWORD, CeleryWorker
from tests.waiting import wait_until

SECRET = "whsec_" + "QUJD" * 8
PAYLOADS = [{"n": n} for n in range(5)]


@pytest.fixture
def deliver(ledger, sql, caplog, name):
    """Delivers PAYLOADS on one key, and then looks for secrets in every table and in the log."""

    def deliver(**destinations):
        caplog.set_level(logging.DEBUG)
        for subscription, destination in destinations.items():
            ledger.subscribe(subscription, name, destination)
        for payload in PAYLOADS:
            ledger.publish(name, payload, key="k")
        ledger.relay().run(until_idle=True)
        tables = sql("select tablename from pg_tables where schemaname = %s", ledger.schema)
        stored = str([sql(f'select t::text from "{table}" t') for (table,) in tables])
        for secret in (PASSWORD, SECRET.removeprefix("whsec_")):
            assert secret not in stored + caplog.text

    return deliver


def test_a_webhook_is_retried_under_the_same_id(deliver, receiver):
    receiver.answer_with(503)
    refuse = receiver.answer
    receiver.answer_with(204)
    accept = receiver.answer
    receiver.answer = lambda request: (refuse if len(receiver.requests) == 2 else accept)(request)
    deliver(s=Webhook(f"{receiver.url}/{PASSWORD}", secret=SECRET, backoff=0))
    bodies = [Verifier(SECRET).verify(each.body, each.headers) for each in receiver.requests]
    assert [body["data"]["n"] for body in bodies] == [0, 1, 1, 2, 3, 4]
    ids = [each.headers["webhook-id"] for each in receiver.requests]
    assert (ids[1], len(set(ids))) == (ids[2], 5)


def test_redis(deliver, redis_server, name):
    deliver(s=RedisStream(redis_server.url, name))
    assert [json.loads(entry["data"]) for entry in redis_server.entries(name)] == PAYLOADS


def test_amqp(deliver, rabbit_server, name):
    rabbit_server.declare(name, name)
    deliver(s=Amqp(rabbit_server.url))
    assert [json.loads(each.body) for each in rabbit_server.take(name)] == PAYLOADS


def test_celery(deliver, redis_server, name, tmp_path):
    deliver(s=Celery(redis_server.url, "record", queue=name, as_kwargs=True))
    with CeleryWorker(tmp_path, redis_server.url, name) as worker:
        wait_until(lambda: len(worker.calls) == len(PAYLOADS))
    assert [call["kwargs"] for call in worker.calls] == PAYLOADS


def test_failures_store_no_secret(deliver, receiver, redis_server, rabbit_server, sql):
    receiver.answer_with(500, text=PASSWORD)
    stranger = f"stranger:{PASSWORD}@{HOST}"
    amqp_url, redis_url = (
        f"amqp://{stranger}:{rabbit_server.port}/",
        f"redis://{stranger}:{redis_server.port}",
    )
    deliver(
        webhook=Webhook(f"{receiver.url}/?token={PASSWORD}", secret=SECRET, max_attempts=1),
        redis=RedisStream(redis_url, "s", max_attempts=1),
        amqp=Amqp(amqp_url, max_attempts=1),
        celery=Celery(redis_url, "record", max_attempts=1),
    )
    assert len(sql("select * from jobs where state = 'failed' and error is not null")) == 4


def test_amqp_carries_the_trace(ledger, rabbit_server, name):
    from opentelemetry import trace

    rabbit_server.declare(name, name)
    ledger.subscribe("s", name, Amqp(rabbit_server.url))
    with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(7, 8, True))):
        ledger.publish(name, {})
    ledger.relay().run(until_idle=True)
    (message,) = rabbit_server.take(name)
    assert message.headers["traceparent"].startswith(f"00-{7:032x}-")
