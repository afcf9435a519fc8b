"""What a token may do in the API, and which jobs, keys and agents it reaches."""

from collections import OrderedDict
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from fastapi.routing import APIRoute

from jobledger.db.callers import acting_as
from jobledger.db.operation import Query, array, rows_of, run_call
from jobledger.engine.results.results import not_found
from jobledger.errors import AccessDenied
from jobledger.features.agents.operations import no_agent, read_agent_tasks
from jobledger.ledger import Ledger
from jobledger.web.tokens import FULL_ACCESS, Token

MAX_REMEMBERED_AGENTS = 100_000
_FIELD = "x-access"
_READ_TASKS = """select id, task from unnest(%s::bigint[]) as i (wanted),
    lateral (select id, task from {schema}.jobs where id = wanted offset 0) j"""


def takes(*access: str, **more: Any) -> dict[str, Any]:
    """Make a route's `openapi_extra`, which names the accesses that may call it.

    If it names none, only the server's own token may.
    """
    return {_FIELD: list(access), **more}


def accesses_of(route: APIRoute) -> list[str]:
    return list((route.openapi_extra or {}).get(_FIELD, ()))


def check_tasks(token: Token, tasks: Iterable[str]) -> None:
    for task in tasks:
        if not token.reaches([task]):
            raise AccessDenied(f"the token {token.name} is not for the task {task!r}")


def check_access(token: Token, accesses: list[str]) -> None:
    if token is not FULL_ACCESS and token.access.isdisjoint(accesses):
        needed = f"the access {' or '.join(accesses)}" if accesses else "the server's own token"
        raise AccessDenied(f"the token {token.name} may not do this, which takes {needed}")


class Guard:
    """Answers 404 for what a token may not reach, so that the token cannot learn what exists."""

    def __init__(self, ledger: Ledger) -> None:
        self._database, self._registry = ledger._database, ledger._registry
        # The tasks of the token that opened each incarnation, which never change.
        self._agents: OrderedDict[str, list[str] | None] = OrderedDict()

    async def admit(
        self, token: Token, accesses: list[str], path: dict[str, Any]
    ) -> AbstractContextManager[None]:
        """Check the job or agent in the path. Returns the context in which to run the route."""
        if token is FULL_ACCESS:
            return nullcontext()
        if "incarnation" in path:
            await self._check_agent(token, path["incarnation"])
            return nullcontext()
        sees_payloads = "repair" in token.access
        if "job_id" in path and not sees_payloads:
            granted = token.access.intersection(accesses)
            is_own = await self._is_own_job(token, granted, path["job_id"])
            if not is_own and "read" not in granted:
                raise not_found(path["job_id"])
            sees_payloads = is_own and "submit" in granted
        return acting_as(f"token {token.name}", sees_payloads, token.tasks, token.access)

    async def check_key(self, token: Token, key: str | None) -> None:
        """Refuse a key that other tasks use. If such a job comes later, admission protects it."""
        if key is not None and token.tasks is not None:
            query = run_call("_key_has_other_tasks", key, sorted(token.tasks))
            if await self._database.arun(query):
                raise AccessDenied(
                    f"the key {key!r} is in use by a task that the token {token.name} is not for"
                )

    async def find_hidden(self, token: Token, job_ids: list[int] | None) -> set[int]:
        """Return the jobs that the token may not read."""
        if not job_ids or "read" in token.access:
            return set()
        return set(job_ids) - await self._find_own_jobs(token, job_ids)

    async def _check_agent(self, token: Token, incarnation: str) -> None:
        if token.tasks is not None:
            if incarnation not in self._agents:
                tasks = await self._database.arun(read_agent_tasks(incarnation))
                if len(self._agents) >= MAX_REMEMBERED_AGENTS:
                    self._agents.popitem(last=False)
                self._agents[incarnation] = tasks
            self._agents.move_to_end(incarnation)
            if not token.reaches(self._agents[incarnation]):
                raise no_agent(incarnation)

    async def _is_own_job(self, token: Token, granted: frozenset[str], job_id: int) -> bool:
        """Whether the token may signal the job's task, or could have submitted the job."""
        if "signal" in granted and token.tasks is None:
            return True
        if granted.isdisjoint(("submit", "signal")):
            return False
        return job_id in await self._find_own_jobs(token, [job_id])

    async def _find_own_jobs(self, token: Token, job_ids: list[int]) -> set[int]:
        rows = await self._database.arun(rows_of(Query(_READ_TASKS, (array(job_ids),))))
        return {
            job_id
            for job_id, task in rows
            if token.reaches([task]) and (token.tasks or self._registry.find(task))
        }
