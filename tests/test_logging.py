"""The job on log records, and failures in Sentry."""

import asyncio
import io
import json
import logging
import os
import subprocess
import sys

import pytest
import structlog

from jobledger import current_run, testing
from jobledger.core.retry import FAIL_AFTER_CRASHES
from jobledger.logging import JobFilter, JsonFormatter, add_job
from tests.delivery.servers import HttpReceiver

log = logging.getLogger("shop")


@pytest.fixture
def lines():
    handler = logging.StreamHandler(io.StringIO())
    handler.setFormatter(JsonFormatter())
    logging.root.addHandler(handler)
    yield lambda: [json.loads(line) for line in handler.stream.getvalue().splitlines()]
    logging.root.removeHandler(handler)


def test_each_record_of_a_run_carries_its_job(ledger, drain, lines):
    events = structlog.testing.CapturingLogger()
    structured = structlog.wrap_logger(events, processors=[add_job])

    @ledger.task(max_attempts=2, backoff=0)
    async def pay():
        await asyncio.to_thread(log.warning, "paying\n%d", 3, extra={"odd": float("nan")})
        structured.info("paying")
        raise ValueError(f"try {current_run().attempt}")

    job = pay.using(context={"tenant": "acme"}).submit()
    drain()
    log.warning("outside")
    structured.info("outside")
    *inside, outside = lines()
    fields = {"job_id": job.id, "task": "pay", "context": {"tenant": "acme"}}
    assert all(line.items() >= fields.items() for line in inside)
    assert [(line["logger"], line["level"], line["attempt"]) for line in inside] == [
        ("shop", "WARNING", 1),
        ("jobledger.run", "WARNING", 1),
        ("shop", "WARNING", 2),
        ("jobledger.run", "ERROR", 2),
    ]
    assert (inside[0]["message"], inside[0]["odd"]) == ("paying\n3", "nan")
    assert inside[3]["message"] == f"job {job.id} (pay), attempt 2: failed: ValueError: try 2"
    assert "in pay" in inside[3]["exception"] and "in pay" in inside[1]["message"]
    assert outside.keys() == {"time", "level", "logger", "message"}
    assert [call.kwargs for call in events.calls] == [
        *({"event": "paying", "attempt": attempt} | fields for attempt in (1, 2)),
        {"event": "outside"},
    ]


def test_the_filter_suits_a_format_string_and_keeps_a_records_own_fields(caplog, monkeypatch):
    monkeypatch.setattr(caplog.handler, "formatter", logging.Formatter("%(job_id)s %(task)s"))
    monkeypatch.setattr(caplog.handler, "filters", [JobFilter()])
    log.warning("outside")
    with testing.StandInRun(job_id=7):
        log.warning("inside", extra={"task": "mine"})
    assert caplog.text == "None None\n7 mine\n"


# In a process of its own, since the SDK patches the standard library for good.
WITH_SENTRY = """
import json, sys
import sentry_sdk
from jobledger import Fail, Ledger, current_run

class Recording(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            events.append(event)

sentry_sdk.init("http://key@127.0.0.1/1", transport=Recording)
ledger = Ledger(*sys.argv[1:3])

def work(user: str):
    if user:
        sentry_sdk.set_user({"id": user})
        sentry_sdk.add_breadcrumb(category="test", message=user)
    raise Fail("no") if user == "bob" else KeyError(user)

async def awaited(user: str):
    work(user)

def run():
    for function in (work, awaited):
        tasks.append(ledger.task(name=f"t{len(tasks)}", max_attempts=2, backoff=0)(function))
        for user in ("ada", "bob", ""):
            tasks[-1].submit(user)
    ledger.relay(concurrency=1).run(until_idle=True)

tasks, events = [], []
run()

@ledger.middleware
def report(run):
    with sentry_sdk.isolation_scope() as scope:
        scope.set_tag("enclosed", run.task)
        yield

run()
print(json.dumps(events, default=str))
"""


def test_sentry_gets_one_event_for_each_failed_job_and_nothing_of_another(
    ledger, postgres_url, sql
):
    command = [sys.executable, "-c", WITH_SENTRY, postgres_url, ledger.schema]
    output = subprocess.check_output(command, text=True, timeout=60)
    events = sorted(json.loads(output), key=lambda e: int(e["tags"]["job_id"]))
    jobs = sql("select id, task, args ->> 'user' as user from jobs order by id")
    assert len(events) == len(jobs) == 12
    for event, job in zip(events, jobs, strict=True):
        enclosed = {"enclosed": job.task} if job.id > jobs[5].id else {}
        assert event["tags"] == {"job_id": str(job.id), "task": job.task} | enclosed
        assert event.get("user", {}).get("id", "") == job.user
        crumbs = [c["message"] for c in event["breadcrumbs"]["values"] if c["category"] == "test"]
        assert crumbs == [job.user] * bool(job.user)
        error = event["exception"]["values"][-1]
        assert error["type"] == ("Fail" if job.user == "bob" else "KeyError")
        assert (event["level"], error["stacktrace"]["frames"][-1]["function"]) == ("error", "work")


def test_a_job_that_keeps_killing_its_child_process_ends_in_an_error(ledger, drain, caplog):
    job = ledger.task(name="dying", isolation="process")(lambda: os._exit(3)).submit()
    drain()
    records = [each for each in caplog.records if "exited with 3" in each.message]
    assert [(each.levelname, each.job_id) for each in records] == [
        (level, job.id) for level in ("WARNING", "WARNING", "ERROR")
    ]


SETUP = """
import os, sentry_sdk
sentry_sdk.init(os.environ["DSN"], auto_enabling_integrations=False)
os.environ["IS_SET_UP"] = str(os.getpid())
from failing import ledger
"""
FAILING = """
import os
from jobledger import Fail, Ledger

ledger = Ledger(schema=os.environ["SCHEMA"])

@ledger.task(isolation="process")
def fail():
    raise Fail(f"set up here: {os.environ.get('IS_SET_UP') == str(os.getpid())}")

@ledger.task
def end_relay():
    os._exit(0)
"""


@pytest.fixture
def sentry_events(ledger, postgres_url, tmp_path):
    """Runs Python until it exits, and gives the events that the SDK's own transport has sent."""

    def run(*words, code=0):
        with HttpReceiver() as receiver:
            dsn = receiver.url.replace("//", "//key@") + "/1"
            given = {"DSN": dsn, "JOBLEDGER_URL": postgres_url, "SCHEMA": ledger.schema}
            command = [sys.executable, *words]
            done = subprocess.run(command, env=os.environ | given, cwd=tmp_path, timeout=60)
            assert done.returncode == code
        items = [json.loads(line) for each in receiver.requests for line in each.body.splitlines()]
        return [item for item in items if "exception" in item]

    (tmp_path / "main.py").write_text(SETUP)
    (tmp_path / "failing.py").write_text(FAILING)
    return run


def test_a_child_process_is_set_up_by_the_module_that_its_relay_imports(ledger, sentry_events):
    ledger.ref("fail").submit()
    [event] = sentry_events("-m", "jobledger", "relay", "main:ledger", "--until-idle", code=1)
    assert event["exception"]["values"][-1]["value"] == "set up here: True"


def test_a_forked_child_sends_its_events_before_it_exits(ledger, sentry_events):
    job = ledger.ref("forked").submit()
    [event] = sentry_events(
        "-c",
        "from main import ledger\n"
        "ledger.task(name='forked', isolation='process', max_attempts=1)(lambda: 1 / 0)\n"
        "ledger.relay(max_jobs_per_child=1).run(until_idle=True)",
    )
    assert event["tags"] == {"task": "forked", "job_id": str(job.id)}


def test_a_job_that_recovery_fails_is_reported(ledger, sql, sentry_events, capfd):
    job = ledger.ref("end_relay").using(context={"tenant": "acme"}).submit()
    relay = "-m", "jobledger", "relay", "main:ledger", "--until-idle", "--log-format", "json"
    assert sentry_events(*relay) == []
    sql("update _live_run set crashes = %s", FAIL_AFTER_CRASHES - 1)
    [event] = sentry_events(*relay, code=1)
    assert event["tags"] == {"task": "end_relay", "job_id": str(job.id)}
    assert "10 relays died" in event["exception"]["values"][-1]["value"]
    logged = map(json.loads, capfd.readouterr().err.splitlines())
    [line] = [each for each in logged if each["level"] == "ERROR"]
    assert (line["job_id"], line["task"], line["attempt"]) == (job.id, "end_relay", 1)
    assert line["context"] == {"tenant": "acme"} and "10 relays died" in line["exception"]
