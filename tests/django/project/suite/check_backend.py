"""Follows Django's reference for tasks and their backends."""

import pickle
from contextlib import suppress
from datetime import datetime, timedelta

import django
import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.utils import timezone

from jobledger import JobCancelled
from jobledger.django import LedgerBackend, ledger
from jobledger.django.framework import InvalidTask, exceptions, signals
from jobledger.testing import advance, drain
from tests.django.project.notes.models import Note
from tests.django.project.notes.tasks import of_another_backend, task, write

pytestmark = pytest.mark.django_db


class Refused(Exception):
    pass


@task
def echo(*args, **kwargs):
    return args, kwargs


@task(takes_context=True)
def describe(context):
    result = context.task_result
    stored = describe.get_result(result.id)
    shown = result.task.priority, result.task.queue_name, result.backend
    return [context.attempt, result.status, stored.status, stored.attempts, *shown]


@task
def fails(kind):
    write("undone")
    raise {"own": Refused("no\n\nway"), "builtin": KeyError("k"), "bare": ValueError()}[kind]


@task
def returns_a_set():
    return {1}


@task(backend="patient", takes_context=True)
def third_time(context):
    write(f"attempt {context.attempt}")
    assert len(context.task_result.errors) == 2
    return context.attempt


@task
async def awaiting(fail):
    await Note.objects.acreate(text=f"fail={fail}")
    await echo.aenqueue("next")
    assert not fail
    return "awaited"


def refreshed(result):
    result.refresh()
    return result


def test_a_result_from_ready_to_successful():
    result = echo.enqueue((1, b"two"), {3: None}, task="t", args=2**70)
    assert (result.status, result.attempts, result.is_finished) == ("READY", 0, False)
    assert result.args == [[1, "two"], {"3": None}]
    assert refreshed(result).enqueued_at and result.started_at is None
    drain(ledger)
    for found in (refreshed(result), async_to_sync(echo.aget_result)(result.id)):
        assert found.return_value == [result.args, {"task": "t", "args": 2**70}]
        assert (found.status, found.attempts, found.errors) == ("SUCCESSFUL", 1, [])
        assert found.enqueued_at <= found.started_at == found.last_attempted_at <= found.finished_at
        assert (found.task, found.backend) == (echo, "default")


def test_it_joins_the_open_atomic():
    with suppress(KeyError), transaction.atomic():
        result = echo.enqueue()
        raise KeyError
    with pytest.raises(exceptions.TaskResultDoesNotExist):
        result.refresh()


def test_other_ids_are_refused():
    other = ledger.ref("elsewhere").submit()
    for result_id in ("", "x", "-1", "²", "9" * 19, "9" * 5000, str(other.id)):
        with pytest.raises(exceptions.TaskResultDoesNotExist):
            echo.get_result(result_id)
    with pytest.raises(exceptions.TaskResultMismatch):
        fails.get_result(echo.enqueue().id)


@pytest.mark.parametrize(
    ("kind", "error"), [("own", Refused), ("builtin", KeyError), ("bare", ValueError)]
)
def test_an_error_fails_it_at_once(kind, error, notes):
    result = fails.enqueue(kind)
    drain(ledger, raise_errors=False)
    (found,) = refreshed(result).errors
    assert (result.status, found.exception_class, notes()) == ("FAILED", error, [])
    assert found.traceback.startswith("Traceback") and "in fails" in found.traceback


def test_a_cancelled_job_has_failed():
    result = echo.enqueue()
    ledger.job(int(result.id)).cancel()
    assert refreshed(result).status == "FAILED"
    assert [error.exception_class for error in result.errors] == [JobCancelled]


def test_values_must_be_json():
    with pytest.raises(TypeError):
        echo.enqueue(timezone.now())
    result = returns_a_set.enqueue()
    drain(ledger, raise_errors=False)
    assert "not JSON" in refreshed(result).errors[0].traceback


def test_options_give_more_attempts(notes):
    result = third_time.enqueue()
    drain(ledger, raise_errors=False)
    assert (refreshed(result).return_value, result.attempts, len(result.errors)) == (3, 3, 2)
    assert result.started_at < result.last_attempted_at
    assert notes() == ["attempt 3"]


@pytest.mark.skipif(django.VERSION[:2] == (6, 0), reason="its @task takes no other options")
def test_a_task_takes_the_ledger_s_options():
    assert task(max_attempts=7)(write).max_attempts == 7
    assert ledger._registry.tasks[f"{write.__module__}.write"].rules.policy.max_attempts == 7
    with pytest.raises(InvalidTask, match="timeout"):
        task(timeout=-1)(refreshed)


def test_context_priority_and_queue():
    low = describe.using(priority=-100).enqueue()
    high = describe.using(priority=100, queue_name="mail").enqueue()
    assert [str(ran.job_id) for ran in drain(ledger)] == [high.id, low.id]
    assert refreshed(high).return_value == [1, "RUNNING", "RUNNING", 0, 100, "mail", "default"]
    for wrong in ({"priority": 101}, {"queue_name": "other"}, {"run_after": datetime(2030, 1, 1)}):
        with pytest.raises(InvalidTask):
            echo.using(**wrong)


@pytest.mark.parametrize("kind", ["aware", "naive", "timedelta"])
def test_run_after(kind, settings):
    if kind == "naive":
        settings.USE_TZ = False
    hour = timedelta(hours=1)
    result = echo.using(run_after=hour if kind == "timedelta" else timezone.now() + hour).enqueue()
    assert abs(echo.get_result(result.id).task.run_after - result.enqueued_at - hour) < hour / 60
    advance(ledger, 3500)
    assert drain(ledger) == []
    advance(ledger, 200)
    assert len(drain(ledger)) == 1


def test_an_async_task_s_writes_commit_with_it(notes):
    good, _ = async_to_sync(awaiting.aenqueue)(False), awaiting.enqueue(True)
    ran = drain(ledger, raise_errors=False)
    assert (refreshed(good).return_value, notes(), len(ran)) == ("awaited", ["fail=False"], 3)


def test_a_task_of_another_backend_can_be_sent_here():
    assert f"{of_another_backend.func.__module__}.of_another_backend" in ledger._registry.tasks
    result = of_another_backend.using(backend="default").enqueue()
    drain(ledger)
    assert (refreshed(result).return_value, result.backend) == ("ran", "default")


@pytest.mark.skipif(django.VERSION < (6, 1), reason="its tasks cannot be pickled")
def test_a_result_can_be_pickled():
    result = echo.using(priority=3).enqueue(1)
    assert pickle.loads(pickle.dumps(result)) == result


def test_signals():
    heard = []

    def hear(sender, task_result, signal, **_):
        assert sender is LedgerBackend
        heard.append((task_result.task.name, names[signal], task_result.status))

    names = {getattr(signals, f"task_{name}"): name for name in ("enqueued", "started", "finished")}
    for signal in names:
        signal.connect(hear)
    for enqueue in (third_time.enqueue, lambda: fails.enqueue("own")):
        enqueue()
        drain(ledger, raise_errors=False)
    assert heard == [
        ("third_time", "enqueued", "READY"),
        *[("third_time", "started", "RUNNING")] * 3,
        ("third_time", "finished", "SUCCESSFUL"),
        ("fails", "enqueued", "READY"),
        ("fails", "started", "RUNNING"),
        ("fails", "finished", "FAILED"),
    ]
