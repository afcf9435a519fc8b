"""The operations on jobs. FastAPI writes OpenAPI from their signatures and docstrings.

`app.Api` calls them with only `server`, `token`, `request`, `body` and the path's parameters.
Each says in `takes` who may call it. `access.Guard` has checked the job or agent in its path.
"""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.security import HTTPBearer
from pydantic import Field

from jobledger.checks import MAX_ID, check_optional_text
from jobledger.engine.submit.accept import refusal_error
from jobledger.errors import InvalidRequest, JobNotFound
from jobledger.features.agents.server import AgentServer
from jobledger.job import Job
from jobledger.ledger import Ledger
from jobledger.web.api import models
from jobledger.web.api.access import Guard, check_tasks, takes
from jobledger.web.api.streams import stream_response
from jobledger.web.tokens import Token, Tokens


class Server(AgentServer):
    def __init__(self, ledger: Ledger, tokens: Tokens) -> None:
        super().__init__(ledger._store)
        self.ledger, self.registry = ledger, ledger._registry
        self.tokens, self.guard = tokens, Guard(ledger)


# `Depends` keeps the parameter out of the OpenAPI document.
ServerArg = Annotated[Server, Depends(lambda: None)]
TokenArg = Annotated[Token, Depends(lambda: None)]
Id = Annotated[int, Field(ge=1, le=2**63 - 1)]

OPTIONAL_BODY = {"requestBody": {"required": False}}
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
    429: "The queue is full, or the job has too many unread signals.",
    503: "The database did not answer. Send the same request again.",
}


def new_router() -> APIRouter:
    return APIRouter(
        dependencies=[Depends(HTTPBearer(scheme_name="token"))],
        responses={
            code: {"description": text, "model": models.Problem} for code, text in _PROBLEMS.items()
        },
        generate_unique_id_function=lambda route: route.name,
    )


router = new_router()


@router.post("/jobs", response_model=models.SubmissionReply, openapi_extra=takes("submit"))
async def submit_job(server: ServerArg, token: TokenArg, body: models.Submission) -> Any:
    """Submit a job of any task that the server's ledger declares."""
    registry, options = server.registry, body.model_dump(exclude_none=True, exclude={"args"})
    args = body.args or {}
    check_tasks(token, [body.task])
    if (task := options.pop("task")) in registry.tasks:
        registry.check_arguments(task, registry.any_json.encode(args))
    elif task not in registry.external:
        raise InvalidRequest(f"there is no task {task!r}; declare it on the ledger that is served")
    if "group_name" in options:
        options["group"] = options.pop("group_name")
    await server.guard.check_key(token, check_optional_text("a key", body.key))
    if hidden := await server.guard.find_hidden(token, body.depends_on):
        # Depend on an ID that no job has, so that a hidden job is answered like an unknown one.
        options["depends_on"] = [MAX_ID]
    try:
        job = await server.ledger.ref(task).using(tx=None, **options).asubmit(**args)
    except JobNotFound as error:
        raise (refusal_error("unknown", str(min(hidden))) if hidden else error) from None
    server.claims.look_now()
    return {"id": job.id, "duplicate": job.duplicate}


@router.get("/jobs/{job_id}", response_model=models.Job, openapi_extra=takes("submit", "read"))
async def read_job(server: ServerArg, job_id: Id) -> Any:
    """Read one committed revision of a job."""
    snapshot = await server.ledger.job(job_id).asnapshot()
    return snapshot._asdict() | {"progress": snapshot.progress and snapshot.progress._asdict()}


@router.post(
    "/jobs/{job_id}/cancel",
    response_model=models.Answer,
    openapi_extra=takes("submit", "repair", **OPTIONAL_BODY),
)
async def cancel_job(server: ServerArg, job_id: Id, body: models.Cancellation) -> Any:
    """Cancel a job. The answer is cancelled, stopping or already_settled."""
    return {"answer": await server.ledger.job(job_id).acancel(body.why)}


@router.post("/jobs/{job_id}/signals", response_model=models.Answer, openapi_extra=takes("signal"))
async def send_signal(server: ServerArg, job_id: Id, body: models.Signal) -> Any:
    """Send a job a JSON value. The answer is sent or already_settled."""
    return await _send(server.ledger.job(job_id), body)


@router.post("/signals", response_model=models.Answer, openapi_extra=takes("signal"))
async def send_signal_by_event(
    server: ServerArg, token: TokenArg, body: models.AddressedSignal
) -> Any:
    """Send a JSON value to the task's job that was submitted with an event ID."""
    check_tasks(token, [body.task])
    task = server.ledger.ref(body.task).using(tx=None)
    return await _send(await task.afind(event_id=body.job_event_id), body)


async def _send(job: Job[Any], body: models.Signal) -> dict[str, str]:
    return {"answer": await job.asend(body.signal, body.value, event_id=body.event_id, tx=None)}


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
