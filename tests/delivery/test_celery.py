import importlib

import celery
import pytest

from jobledger.delivery import Celery
from jobledger.errors import InvalidRequest
from jobledger.testing.postgres import free_port
from tests.delivery.sending import AWKWARD_JSON, AWKWARD_KEY, message
from tests.delivery.servers import HOST, CeleryWorker
from tests.waiting import wait_until


def new_app(**settings):
    return celery.Celery(set_as_current=False, changes=settings)


@pytest.mark.parametrize("broker", ["rabbit_server", "redis_server"])
def test_a_worker_runs_the_task(request, sender, redis_server, tmp_path, name, broker):
    url = request.getfixturevalue(broker).url
    app = new_app(
        broker_url=url, result_backend=redis_server.url, task_routes={"record": {"queue": name}}
    )
    first, second = message(key=AWKWARD_KEY, json=AWKWARD_JSON), message(json='{"order": 7}')
    sender.send(Celery(app, "record"), first)
    sender.send(Celery(url, "record", queue=name, as_kwargs=True), second)
    with CeleryWorker(tmp_path, url, name, redis_server.url) as worker, redis_server.client() as db:
        wait_until(lambda: db.exists(f"celery-task-meta-{second.id}"))
        assert db.exists(f"celery-task-meta-{first.id}")
    common = {"topic": "order.paid", "args": [], "kwargs": {}}
    assert worker.calls == [
        common | {"id": first.id, "key": AWKWARD_KEY, "args": [first.payload]},
        common | {"id": second.id, "key": None, "kwargs": {"order": 7}},
    ]


def test_as_kwargs_needs_an_object(sender, redis_server):
    destination = Celery(redis_server.url, "record", as_kwargs=True)
    assert "JSON object" in str(sender.failure(destination, message(json="[1]")))


def test_a_nack_is_a_failure_though_the_app_asks_for_no_confirms(sender, rabbit_server, name):
    full = {"x-max-length": 0, "x-overflow": "reject-publish"}
    app = new_app(broker_url=rabbit_server.url, task_default_queue=name)
    app.amqp.queues[name].queue_arguments = full
    assert "Nacked" in str(sender.failure(Celery(app, "record")))


def test_a_deleted_queue_is_a_failure_and_is_declared_again(sender, rabbit_server, name):
    destination = Celery(rabbit_server.url, "record", queue=name)
    sender.send(destination, message())
    with rabbit_server.channel() as channel:
        channel.queue_delete(name)
    assert "NO_ROUTE" in str(sender.failure(destination))
    sender.send(destination, message())
    assert len(rabbit_server.take(name)) == 1


@pytest.mark.filterwarnings("ignore:(?s).*task attribute is deprecated")
@pytest.mark.parametrize("how", ["app.task", "include"])
def test_a_task_is_routed_as_delay_routes_it(
    sender, rabbit_server, name, tmp_path, monkeypatch, how
):
    app = new_app(broker_url=rabbit_server.url, include=[name])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(celery, name, app, raising=False)
    (tmp_path / f"{name}.py").write_text(
        f"from celery import {name} as app\n"
        f"@app.task(name='mail', queue='{name}', priority=7, time_limit=9, shared=False)\n"
        "def mail(order): ...\n"
    )
    if how == "app.task":
        importlib.import_module(name)
    sender.send(Celery(app, "mail"), sent := message())
    app.tasks["mail"].delay({})
    app.close()
    wait_until(lambda: rabbit_server.count(name) == 2)
    ours, theirs = rabbit_server.take(name)
    assert (ours.headers["id"], ours.priority, ours.body) == (sent.id, 7, theirs.body)
    assert ours.headers["timelimit"] == theirs.headers["timelimit"] == [9, None]


@pytest.mark.parametrize("arguments", [{"x-queue-type": "quorum"}, {"x-max-priority": 9}])
def test_by_url_a_queue_is_taken_as_it_is(sender, rabbit_server, name, arguments):
    rabbit_server.declare(name, arguments=arguments)
    sender.send(Celery(rabbit_server.url, "record", queue=name), sent := message())
    assert [each.headers["id"] for each in rabbit_server.take(name)] == [sent.id]


def test_an_alarm_is_waited_out_with_no_copies(sender, rabbit_server, name, caplog, monkeypatch):
    destination = Celery(rabbit_server.url, "record", queue=name, connections=3, timeout=2)
    connections, connect = [], destination._new_connection
    monkeypatch.setattr(destination, "_new_connection", lambda: connections.append(1) or connect())
    sent = [message() for _ in range(10)]
    with rabbit_server.alarm():
        for timeout in (2, 0.3, 0.3):
            outcomes = sender.outcomes(destination, *sent, timeout=timeout)
            assert {type(each) for each in outcomes} == {TimeoutError}
    sender.send(destination, *sent)
    arrived = [each.headers["id"] for each in rabbit_server.take(name)]
    assert (sorted(arrived), len(connections)) == (sorted(each.id for each in sent), 3)
    assert "short of memory or disk" in caplog.text


def test_failover_urls_are_tried(sender, rabbit_server, name):
    app = new_app(broker_url=[f"amqp://{HOST}:{free_port()}", rabbit_server.url])
    sender.send(Celery(app, "record", queue=name), message())
    assert len(rabbit_server.take(name)) == 1


def test_a_transport_that_does_not_acknowledge_is_refused():
    with pytest.raises(InvalidRequest, match="acknowledgement"):
        Celery(new_app(broker_url="memory://"), "record")
