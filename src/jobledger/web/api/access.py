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
    """A route's `openapi_extra`: any one of these accesses may call it. With none, as for a route
    that does not say, only the server's own token may."""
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
    """What is out of a token's reach is not found, so the token cannot tell what exists."""

    def __init__(self, ledger: Ledger) -> None:
        self._database, self._registry = ledger._database, ledger._registry
        # The tasks of the token that opened each incarnation, which never change.
        self._agents: OrderedDict[str, list[str] | None] = OrderedDict()

    async def admit(
        self, token: Token, accesses: list[str], path: dict[str, Any]
    ) -> AbstractContextManager[None]:
        """Checks what the path names. The route then runs inside what this returns."""
        if token is FULL_ACCESS:
            return nullcontext()
        if "incarnation" in path:
            await self._check_agent(token, path["incarnation"])
            return nullcontext()
        sees_payloads = "repair" in token.access
        if "job_id" in path and not sees_payloads:
            held = token.access.intersection(accesses)
            is_own = await self._is_own_job(token, held, path["job_id"])
            if not is_own and "read" not in held:
                raise not_found(path["job_id"])
            sees_payloads = is_own and "submit" in held
        return acting_as(f"token {token.name}", sees_payloads, token.tasks, token.access)

    async def check_key(self, token: Token, key: str | None) -> None:
        """Should another task's job arrive after this check, admission still spares it."""
        if key is not None and token.tasks is not None:
            query = run_call("_key_has_other_tasks", key, sorted(token.tasks))
            if await self._database.arun(query):
                raise AccessDenied(
                    f"the key {key!r} is in use by a task that the token {token.name} is not for"
                )

    async def find_hidden(self, token: Token, job_ids: list[int] | None) -> set[int]:
        """Those of the jobs that a token with `submit` could not read."""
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

    async def _is_own_job(self, token: Token, held: frozenset[str], job_id: int) -> bool:
        """Whether it is of a task that the token may signal, or could have submitted."""
        if "signal" in held and token.tasks is None:
            return True
        if held.isdisjoint(("submit", "signal")):
            return False
        return job_id in await self._find_own_jobs(token, [job_id])

    async def _find_own_jobs(self, token: Token, job_ids: list[int]) -> set[int]:
        rows = await self._database.arun(rows_of(Query(_READ_TASKS, (array(job_ids),))))
        return {
            job_id
            for job_id, task in rows
            if token.reaches([task]) and (token.tasks or self._registry.find(task))
        }
