"""Gathers the evidence: the ledger's public views, the journals, and what each receiver got."""

import json
import re

from jobledger.relay.workers.handler_loop import LEFT_OPEN
from tests.chaos import app
from tests.chaos.records import Answer, Arrival, Call, Chunk, Evidence, Job, Record, Run, Write

_JOBS = """
select id, task, (args ->> 'n')::bigint, state, result, error, date_part('epoch', accepted_at),
    date_part('epoch', settled_at),
    case when task = 'tick' then date_part('epoch', right(event_id, 20)::timestamptz) end
from jobledger.jobs where (task, state) <> ('tick', 'pending')"""
_RUNS = """
select job_id, r.generation, outcome, date_part('epoch', r.started_at),
    date_part('epoch', r.ended_at),
    case when i.ended_by = 'lease_expired' then date_part('epoch', i.ended_at) end, i.pid, j.task
from jobledger.runs r left join jobledger.incarnations i on i.id = r.incarnation
left join jobledger.jobs j on j.id = r.job_id
where r.started_at >= to_timestamp({since})"""

# A job's last failure is an error too, but the job's own.
_ERROR = re.compile(
    r"^\S+ \S+ (?:ERROR|CRITICAL) (?:jobledger|asyncio)"
    r"(?!.*(?:, attempt \d+: |last attempt|poison job)).*",
    re.MULTILINE,
)
_RECORDS = """
select job_id, generation, date_part('epoch', recorded_at) from jobledger.steps
union all
select job_id, generation, null from jobledger.progress where done is not null"""


def gather(rig, injections):
    orders, jobs = rig.submitter.orders, list(map(Job._make, rig.query(_JOBS)))
    is_whole = rig.cluster.synchronous
    # A batch does not tell the submitter the IDs of its jobs, and a lost job's ID may be reused.
    ids = {
        ("message" if job.task.startswith("topic:") else job.task, job.n): job.id for job in jobs
    }
    for order in orders:
        if order.batch or not is_whole:
            order.job_id = ids.get((order.task, order.n))
        if not is_whole and order.fate == "accepted" and order.job_id is None:
            order.fate = "lost"
    return Evidence(
        orders=orders,
        jobs=jobs,
        chunks={
            job.id: _chunks(job)
            for job in jobs
            if job.task in ("streams", "records_late") and job.state == "done"
        },
        runs=read_runs(rig),
        calls=_calls(rig),
        answers=[
            Answer(int(job_id), *what.split("="))
            for what, job_id, *_ in rig.journal_lines()
            if "=" in what
        ],
        writes=list(map(Write._make, rig.query("select n, label, generation from writes"))),
        arrivals={name: list(_arrivals(rig, name)) for name in ("task", *rig.destinations)},
        records=list(map(Record._make, rig.query(_RECORDS))),
        injections=injections,
        reports=rig.reports.all(),
        incidents=rig.incidents,
    )


def read_runs(rig, since=0):
    rows = rig.query(_RUNS.format(since=since))
    return [Run(*run, rig.relay_names.get(pid), task) for *run, pid, task in rows]


def logged_errors(folder):
    """Faults call for warnings. An error means that the relay met something it did not expect."""
    for log in sorted(folder.glob("relay-*.log")):
        running, _, exiting = log.read_text().partition(LEFT_OPEN)
        # Client libraries complain of what the relay has said that it could not close.
        errors = [line for line in _ERROR.findall(exiting) if "Unclosed" not in line]
        for line in _ERROR.findall(running) + errors:
            yield f"{log.name}: {line}"


def _chunks(job):
    return [Chunk(chunk.generation, chunk.value) for chunk in app.ledger.job(job.id).stream()]


def _calls(rig):
    began, ended = [], {}
    for what, job_id, generation, n, _, at in rig.journal_lines():
        call = (int(job_id), int(generation), int(n))
        if what == "began":
            began.append((call, float(at)))
        elif what == "ended":
            ended[call] = float(at)
    return [Call(*call, at, ended.get(call)) for call, at in began]


def _arrivals(rig, name):
    server = rig.destinations.get(name)
    match name:
        case "task":
            rows = "select n, key, message from writes where label = 'message' order by id"
            yield from map(Arrival._make, rig.query(rows))
        case "webhook":
            for _, headers, body, _ in server.requests:
                n = json.loads(body)["data"]["n"]
                yield Arrival(n, headers["jobledger-key"], headers["webhook-id"])
        case "redis":
            for entry in server.entries(app.STREAM):
                yield Arrival(json.loads(entry["data"])["n"], entry["key"], entry["id"])
        case "rabbitmq":
            for message in server.take(app.QUEUE):
                n = json.loads(message.body)["n"]
                yield Arrival(n, message.headers["jobledger-key"], message.message_id)
