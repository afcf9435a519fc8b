"""The operations of outside agents. routes.py says how they are called."""

import asyncio
import uuid
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import AfterValidator, GetPydanticSchema
from pydantic_core import from_json, to_json

from jobledger.checks import check_name, check_optional_text, check_text
from jobledger.core.decisions import Ended
from jobledger.core.outcomes import Outcome, outcome_of
from jobledger.engine.settle.writing import Change
from jobledger.errors import DeliveryError, Fail, Retry
from jobledger.features.agents import operations as agents
from jobledger.features.agents import records
from jobledger.features.agents.claims import Poll
from jobledger.features.agents.leases import DEFAULT_LEASE
from jobledger.registry import Registry
from jobledger.relay.error_text import printable
from jobledger.web.api import models
from jobledger.web.api.access import check_tasks, takes
from jobledger.web.api.routes import OPTIONAL_BODY, Id, ServerArg, TokenArg, new_router

_AGENT = "/incarnations/{incarnation}"
_RUN = _AGENT + "/runs/{sequence}"

Uuid = Annotated[str, GetPydanticSchema(lambda _, schema: schema(uuid.UUID)), AfterValidator(str)]

router = new_router()


@router.post(
    "/incarnations",
    response_model=models.Incarnation,
    openapi_extra=takes("agent", **OPTIONAL_BODY),
)
async def open_incarnation(server: ServerArg, token: TokenArg, body: models.NewIncarnation) -> Any:
    """Begin one life of an agent."""
    leases = server.leases.declared
    # Its tasks are not known yet, so store the longest lease but tell the agent the shortest.
    lease = max(DEFAULT_LEASE, *leases)
    tasks = None if token.tasks is None else sorted(token.tasks)
    id_ = await server.database.arun(agents.open_agent(body.host, body.pid, lease, tasks))
    return {"id": id_, "lease": min(leases)}


@router.delete(_AGENT, response_model=models.Answer, openapi_extra=takes("agent"))
async def end_incarnation(server: ServerArg, incarnation: Uuid) -> Any:
    """Leave. Runs that are not finished are handed back, so stop their work first."""
    await server.leases.keep_if_idle(incarnation)
    await server.database.arun(agents.end_agent(incarnation))
    return {"answer": "left"}


@router.post(f"{_AGENT}/claim", response_model=models.ClaimReply, openapi_extra=takes("agent"))
async def claim_runs(
    server: ServerArg, token: TokenArg, request: Request, incarnation: Uuid, body: models.Claim
) -> Response:
    """Claim ready jobs, or wait for some. Renews the lease."""
    claims, ledger_id = server.claims, server.database.ledger_id
    check_tasks(token, body.tasks)
    queues = body.queues and [check_name("a queue name", queue) for queue in body.queues]
    poll = Poll(incarnation, claims.specs(body.tasks), body.limit or 1, queues, body.claim_id)
    # The body has been read, so the next message says that the client has gone.
    ends: list[asyncio.Future[Any]] = [asyncio.ensure_future(request.receive())]
    if body.wait and token.name:
        ends.append(asyncio.create_task(server.tokens.wait_until_revoked(token)))
    for end in ends:
        end.add_done_callback(lambda _: poll.abandon())
    try:
        taken = await claims.claim(poll, body.wait or 0)
    finally:
        for end in ends:
            end.cancel()
    runs = []
    for task, run in taken:
        named = ("job_id", "sequence", "generation", "attempt", "queue", "key", "wake")
        head = {name: getattr(run, name) for name in named}
        head["idempotency_key"] = run.idempotency_key(ledger_id)
        head |= {"seq": 0, "task": task, "context": from_json(run.context or "{}")}
        head["group_name"] = run.group
        # A repeat may name other tasks than the first request did.
        check_tasks(token, [task])
        (spec,) = claims.specs([task])
        head["is_last_attempt"] = run.attempt >= spec.rules.policy.max_attempts
        runs.append(_with_stored(head, "args", run.args))
    reply = b'{"runs":[%b],"lease":%b}' % (b",".join(runs), to_json(poll.lease))
    return Response(reply, media_type="application/json")


@router.post(
    f"{_AGENT}/heartbeat",
    response_model=models.HeartbeatReply,
    openapi_extra=takes("agent", **OPTIONAL_BODY),
)
async def send_heartbeat(server: ServerArg, incarnation: Uuid, body: models.Heartbeat) -> Any:
    """Renew the lease, list the agent's runs, and learn which of them to stop."""
    stop, lease = await server.leases.beat(incarnation, body.runs)
    return {"stop": stop, "lease": lease}


@router.post(f"{_RUN}/events", response_model=models.EventsReply, openapi_extra=takes("agent"))
async def report_events(
    server: ServerArg, incarnation: Uuid, sequence: Id, body: models.Events
) -> Any:
    """Report lifecycle events. They are judged in order and stored together."""
    events = [event.for_core() for event in body.events]
    reporting = agents.report_events(incarnation, sequence, events)
    verdicts, made_ready = await server.database.arun(reporting)
    if made_ready:
        server.announce_jobs()
    return {"verdicts": [{"kind": kind, "reason": reason} for kind, reason in verdicts]}


@router.post(f"{_RUN}/chunks", response_model=models.ChunksReply, openapi_extra=takes("agent"))
async def append_chunks(
    server: ServerArg, incarnation: Uuid, sequence: Id, body: models.Chunks
) -> Any:
    """Add JSON values to the job's stream."""
    bodies = [server.registry.any_json.encode(chunk) for chunk in body.chunks]
    origin = check_optional_text("a step's name", body.step), body.repeat or 0
    appending = records.append_chunks(incarnation, sequence, body.offset, bodies, *origin)
    offset, stop = await server.database.arun(appending)
    return {"offset": offset, "stop": stop}


@router.post(f"{_RUN}/progress", response_model=models.ProgressReply, openapi_extra=takes("agent"))
async def report_progress(
    server: ServerArg, incarnation: Uuid, sequence: Id, body: models.Progress
) -> Any:
    """Say how far the job has come."""
    recording = records.record_progress(incarnation, sequence, body.done, body.total)
    return {"stop": await server.database.arun(recording)}


@router.post(f"{_RUN}/steps", response_model=models.StepReply, openapi_extra=takes("agent"))
async def record_step(
    server: ServerArg, incarnation: Uuid, sequence: Id, body: models.Step
) -> Response:
    """Record a step's result for the job's later runs, or ask whether one is recorded."""
    name, has_result = check_text("a step's name", body.name), "result" in body.model_fields_set
    result = server.registry.any_json.encode(body.result) if has_result else None
    recording = records.record_step(incarnation, sequence, name, result)
    stored, stop = await server.database.arun(recording)
    head = {"recorded": stored is not None, "stop": stop}
    return Response(_with_stored(head, "result", stored or "null"), media_type="application/json")


@router.post(f"{_RUN}/finish", response_model=models.FinishReply, openapi_extra=takes("agent"))
async def finish_run(
    server: ServerArg, incarnation: Uuid, sequence: Id, body: models.Finish
) -> Any:
    """End the run. A replay gets the same reply, and a run that was replaced gets 409."""
    change = _change_for(body, server.registry)
    finished = await server.database.arun(agents.finish_run(incarnation, sequence, change))
    server.announce_jobs()
    return finished._asdict()


def _change_for(body: models.Finish, registry: Registry) -> Change:
    """Convert the agent's report to the outcome that a handler would get for the same end."""
    if body.hand_back:
        return Change(Ended(Outcome.RELEASED if body.started is False else Outcome.STOPPED))
    error: Exception
    if body.asks_to_retry:
        error = Retry(body.retry_after)
    elif body.error is not None:
        error = Fail() if body.fatal else DeliveryError("", body.retry_after)
    else:
        return Change(Ended(Outcome.DONE), registry.any_json.encode(body.result))
    outcome, min_wait, own_wait = outcome_of(error)
    ended = Ended(outcome, own_wait=own_wait)
    return Change(ended, error=printable(body.error or ""), min_wait=min_wait)


def _with_stored(head: dict[str, Any], name: str, stored: str) -> bytes:
    """Add a field whose value is stored JSON, without parsing that."""
    return b"%b,%b:%b}" % (to_json(head)[:-1], to_json(name), stored.encode())
