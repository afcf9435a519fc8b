"""The API's operations. FastAPI writes the OpenAPI document from their signatures and docstrings.

`app.Api` calls them with only `server`, `token`, `request`, `body` and the path's parameters.
Each says in `takes` who may call it. `access.Guard` has checked the job or agent in its path.
"""

import asyncio
import uuid
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.security import HTTPBearer
from pydantic import AfterValidator, Field, GetPydanticSchema
from pydantic_core import from_json, to_json

from jobledger.checks import check_optional_text
from jobledger.core.decisions import Ended
from jobledger.core.outcomes import Outcome, outcome_of
from jobledger.engine.settle.writing import Change
from jobledger.errors import DeliveryError, Fail, InvalidRequest
from jobledger.features.agents import operations as agents
from jobledger.features.agents.claims import Poll
from jobledger.features.agents.leases import DEFAULT_LEASE
from jobledger.features.agents.server import AgentServer
from jobledger.ledger import Ledger
from jobledger.relay.error_text import printable
from jobledger.web.api import models
from jobledger.web.api.access import Guard, check_tasks, takes
from jobledger.web.api.streams import stream_response
from jobledger.web.tokens import Token, Tokens


class Server(AgentServer):
    def __init__(self, ledger: Ledger, tokens: Tokens) -> None:
        super().__init__(ledger._store)
        self.ledger, self.registry = ledger, ledger._registry
        self.tokens, self.guard = tokens, Guard(ledger)


_AGENT = "/incarnations/{incarnation}"
_RUN = _AGENT + "/runs/{sequence}"

# `Depends` keeps the parameter out of the OpenAPI document.
ServerArg = Annotated[Server, Depends(lambda: None)]
TokenArg = Annotated[Token, Depends(lambda: None)]
Id = Annotated[int, Field(ge=1, le=2**63 - 1)]
Uuid = Annotated[str, GetPydanticSchema(lambda _, schema: schema(uuid.UUID)), AfterValidator(str)]

_OPTIONAL_BODY = {"requestBody": {"required": False}}
_EVENT_STREAM = {
    "parameters": [{"name": "Last-Event-ID", "in": "header", "schema": {"type": "string"}}],
    "responses": {"200": {"content": {"text/event-stream": {}}}},
}
_PROBLEMS = {
    400: "The body is not JSON.",
    401: "The bearer token is missing, wrong or revoked.",
    403: "The token, or the server's database role, lacks the access or the task.",
    404: "There is no such job, incarnation or run.",
    409: "The run was replaced, the incarnation has ended, the key is busy or the event ID taken.",
    413: "The body is too large.",
    422: "The request is not valid.",
    429: "The queue is full.",
    503: "The database did not answer. Send the same request again.",
}

router = APIRouter(
    dependencies=[Depends(HTTPBearer(scheme_name="token"))],
    responses={
        code: {"description": text, "model": models.Problem} for code, text in _PROBLEMS.items()
    },
    generate_unique_id_function=lambda route: route.name,
)


@router.post("/jobs", response_model=models.SubmissionReply, openapi_extra=takes("submit"))
async def submit_job(server: ServerArg, token: TokenArg, body: models.Submission) -> Any:
    """Submit a job of any task that the server's ledger declares."""
    registry, options = server.registry, body.model_dump(exclude_none=True, exclude={"args"})
    args = body.args or {}
    check_tasks(token, [body.task])
    if spec := registry.tasks.get(task := options.pop("task")):
        spec.signature.arguments.decode(registry.any_json.encode(args))
    elif task not in registry.external:
        raise InvalidRequest(f"there is no task {task!r}; declare it on the ledger that is served")
    if "group_name" in options:
        options["group"] = options.pop("group_name")
    await server.guard.check_key(token, check_optional_text("a key", body.key))
    job = await server.ledger.ref(task).using(tx=None, **options).asubmit(**args)
    server.claims.look_now()
    return {"id": job.id, "duplicate": job.duplicate}


@router.get("/jobs/{job_id}", response_model=models.Job, openapi_extra=takes("submit", "read"))
async def read_job(server: ServerArg, job_id: Id) -> Any:
    """Read one committed revision of a job."""
    snapshot = await server.ledger.job(job_id).asnapshot()
    return {name: getattr(snapshot, name) for name in models.Job.model_fields}


@router.post(
    "/jobs/{job_id}/cancel",
    response_model=models.Answer,
    openapi_extra=takes("submit", "repair", **_OPTIONAL_BODY),
)
async def cancel_job(server: ServerArg, job_id: Id, body: models.Cancellation) -> Any:
    """Cancel a job. The answer is cancelled, stopping or already_settled."""
    return {"answer": await server.ledger.job(job_id).acancel(body.why)}


@router.get(
    "/jobs/{job_id}/stream",
    response_class=Response,
    openapi_extra=takes("submit", "repair", **_EVENT_STREAM),
)
async def stream_job(server: ServerArg, token: TokenArg, request: Request, job_id: Id) -> Response:
    """Follow a job's stream as server-sent events, from after Last-Event-ID until it settles."""
    job = server.ledger.job(job_id)
    ends = server.closing.wait, partial(server.tokens.wait_until_revoked, token)
    return await stream_response(job, request.headers.get("last-event-id"), ends)


@router.post(
    "/incarnations",
    response_model=models.Incarnation,
    openapi_extra=takes("agent", **_OPTIONAL_BODY),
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
    """Leave. Runs that are not finished count as crashed, without the wait for the lease."""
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
    poll = Poll(incarnation, claims.specs(body.tasks), body.limit or 1)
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
        named = ("job_id", "sequence", "generation", "attempt", "key", "wake")
        head = {name: getattr(run, name) for name in named}
        head["idempotency_key"] = run.idempotency_key(ledger_id)
        head |= {"seq": 0, "task": task, "context": from_json(run.context or "{}")}
        head["group_name"] = run.group
        # The arguments go out as the text that was stored.
        runs.append(b'%b,"args":%b}' % (to_json(head)[:-1], run.args.encode()))
    reply = b'{"runs":[%b],"lease":%b}' % (b",".join(runs), to_json(poll.lease))
    return Response(reply, media_type="application/json")


@router.post(
    f"{_AGENT}/heartbeat",
    response_model=models.HeartbeatReply,
    openapi_extra=takes("agent", **_OPTIONAL_BODY),
)
async def send_heartbeat(server: ServerArg, incarnation: Uuid, body: models.Heartbeat) -> Any:
    """Renew the lease, list the runs that the agent holds, and learn which of them to stop."""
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
    appending = agents.append_chunks(incarnation, sequence, body.offset, bodies)
    offset, stop = await server.database.arun(appending)
    return {"offset": offset, "stop": stop}


@router.post(f"{_RUN}/finish", response_model=models.FinishReply, openapi_extra=takes("agent"))
async def finish_run(
    server: ServerArg, incarnation: Uuid, sequence: Id, body: models.Finish
) -> Any:
    """End the run. A replay gets the same reply, and a run that was replaced gets 409."""
    if body.error is None:
        change = Change(Ended(Outcome.DONE), server.registry.any_json.encode(body.result))
    else:
        error = Fail() if body.fatal else DeliveryError("", body.retry_after)
        outcome, min_wait, _ = outcome_of(error)
        change = Change(Ended(outcome), error=printable(body.error), min_wait=min_wait)
    finished = await server.database.arun(agents.finish_run(incarnation, sequence, change))
    server.announce_jobs()
    return finished._asdict()
