"""Looking at what the code under test has submitted."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict, Unpack

from pydantic_core import from_json, to_jsonable_python

from jobledger.db.greenlets import in_greenlet
from jobledger.db.operation import Query, rows_of
from jobledger.errors import InvalidRequest
from jobledger.ledger import Ledger
from jobledger.task import TaskRef
from jobledger.testing.ledgers import use_transaction

_MAX_LISTED = 20
Named = TaskRef[..., Any] | str


class Submitted(NamedTuple):
    """A job as it stands. `args` and `result` are plain JSON values."""

    id: int
    task: str
    queue: str
    key: str | None
    event_id: str | None
    state: str
    args: Any
    result: Any
    error: str | None


_LIST_JOBS = Query("""
select id, task, queue, key, event_id, state, args::text, result::text, error
from {schema}.jobs order by id""")


class Facts(TypedDict, total=False):
    queue: str
    key: str | None
    event_id: str | None
    state: str


def submitted(ledger: Ledger, task: Named | None = None, *, tx: Any = None) -> list[Submitted]:
    """Return all jobs, or those of one task or task name, oldest first and in any state.

    Each has `id`, `task`, `queue`, `key`, `event_id`, `state`, `args`, `result` and `error`. Pass
    `tx` to see jobs that are not committed. A message's task is "topic:" and its topic.
    """
    return _only_task(task, _list(ledger, tx, can_await=False))


async def asubmitted(
    ledger: Ledger, task: Named | None = None, *, tx: Any = None
) -> list[Submitted]:
    """Return all jobs, or those of one task. The async twin of `submitted`."""
    return _only_task(task, await in_greenlet(_list, ledger, tx, can_await=True))


def assert_submitted(
    ledger: Ledger,
    task: Named,
    args: Mapping[str, Any] | None = None,
    *,
    times: int = 1,
    tx: Any = None,
    **facts: Unpack[Facts],
) -> list[Submitted]:
    """Raise AssertionError unless exactly `times` jobs of the task match. Return those jobs.

        assert_submitted(ledger, charge, {"order_id": 42}, key="account:7", tx=db)

    A job matches if it has at least these `args`, and the `queue`, `key`, `event_id` and `state`
    that you give. Pass `tx` to see jobs that are not committed.
    """
    __tracebackhide__ = True
    return _check(submitted(ledger, tx=tx), task, args, times, facts)


async def aassert_submitted(
    ledger: Ledger,
    task: Named,
    args: Mapping[str, Any] | None = None,
    *,
    times: int = 1,
    tx: Any = None,
    **facts: Unpack[Facts],
) -> list[Submitted]:
    """Check that exactly `times` jobs of the task match. The async twin of `assert_submitted`."""
    __tracebackhide__ = True
    return _check(await asubmitted(ledger, tx=tx), task, args, times, facts)


def _list(ledger: Ledger, tx: Any, can_await: bool) -> list[Submitted]:
    with use_transaction(ledger, tx, can_await):
        return [
            Submitted._make((*facts, from_json(args), from_json(result or "null"), error))
            for *facts, args, result, error in ledger._database.run(rows_of(_LIST_JOBS))
        ]


def _name(task: Named) -> str:
    return task if isinstance(task, str) else task.name


def _only_task(task: Named | None, jobs: list[Submitted]) -> list[Submitted]:
    return [job for job in jobs if task is None or job.task == _name(task)]


def _check(
    jobs: list[Submitted], task: Named, args: Mapping[str, Any] | None, times: int, facts: Facts
) -> list[Submitted]:
    __tracebackhide__ = True
    if unknown := facts.keys() - Facts.__annotations__.keys():
        raise InvalidRequest(f"a job has no {min(unknown)!r}; pass its arguments as a dict")
    wanted = to_jsonable_python(dict(args or {}))
    matching = [
        job
        for job in _only_task(task, jobs)
        if wanted.items() <= (job.args if isinstance(job.args, dict) else {}).items()
        and facts.items() <= job._asdict().items()
    ]
    if len(matching) == times:
        return matching
    nearest_first = sorted(jobs, key=lambda job: (job not in matching, job.task != _name(task)))
    lines = [
        f"  job {job.id}: {job.task} {job.args!r:.300} "
        + " ".join(f"{name}={getattr(job, name)!r}" for name in Facts.__annotations__)
        for job in nearest_first[:_MAX_LISTED]
    ]
    described = " ".join([repr(wanted), *(f"{name}={value!r}" for name, value in facts.items())])
    held = "\n".join([f"{len(jobs)}:", *lines])
    raise AssertionError(
        f"expected {times} of {_name(task)} {described}, found {len(matching)}; the ledger holds "
        + (held if jobs else "no job (if it is uncommitted, pass tx=)")
    )
