"""Gathers the evidence: the ledger's public views, the journals, and what each receiver got."""

import json
import re

from tests.chaos import app
from tests.chaos.records import Arrival, Call, Evidence, Job, Run, Write

_JOBS = """
select id, task, (args ->> 'n')::bigint, state, result, error, date_part('epoch', accepted_at),
    date_part('epoch', settled_at), event_id
from jobledger.jobs"""
_RUNS = """
select job_id, generation, outcome, date_part('epoch', r.started_at), date_part('epoch', r.ended_at),
    case when i.ended_by = 'lease_expired' then date_part('epoch', i.ended_at) end
from jobledger.runs r left join jobledger.incarnations i on i.id = r.incarnation"""


def gather(rig, orders):
    return Evidence(
        orders=orders,
        jobs=list(map(Job._make, rig.query(_JOBS))),
        runs=list(map(Run._make, rig.query(_RUNS))),
        calls=_calls(rig),
        writes=list(map(Write._make, rig.query("select n, label, generation from writes"))),
        arrivals={name: list(_arrivals(rig, name)) for name in ("task", *rig.destinations)},
        incidents=rig.incidents,
    )


def logged_errors(folder):
    """Faults call for warnings. An error means that the relay met something it did not expect."""
    for log in sorted(folder.glob("relay-*.log")):
        for line in re.findall(r"^\S+ \S+ (?:ERROR|CRITICAL) .*", log.read_text(), re.MULTILINE):
            yield f"{log.name}: {line}"


def _calls(rig):
    began, ended = [], {}
    for what, job_id, generation, n, _, at in rig.journal_lines():
        call = (int(job_id), int(generation), int(n))
        if what == "began":
            began.append((call, float(at)))
        else:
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
