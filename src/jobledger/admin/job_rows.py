"""The rows that `Admin` returns about jobs. Fields are named as the views' columns."""

from datetime import datetime
from typing import Any, NamedTuple

from jobledger.admin.rows import AuditRow, FaultRow


class JobSummary(NamedTuple):
    """A job in a list: without its arguments, result and context, and with 500 characters of its
    error.
    """

    id: int
    task: str
    queue: str
    key: str | None
    event_id: str | None
    state: str
    waiting_on: str | None
    error: str | None
    accepted_at: datetime
    settled_at: datetime | None
    batch_id: int | None
    generation: int
    failures: int
    crashes: int
    revision: int
    parent_id: int | None
    group_name: str | None
    fingerprint: str | None
    failed_at: datetime | None
    runs: int


class JobPage(NamedTuple):
    """A page of a search. Unless `next` is None, pass it to `job_page` as `after`."""

    jobs: list[JobSummary]
    next: str | None
    # The share of all jobs that the search has passed, from 0 to 1.
    searched: float


class Match(NamedTuple):
    """One thing that a text names. `filter` is "id", or the filter that takes `value`."""

    filter: str
    value: Any


class Preview(NamedTuple):
    """How many `jobs` a repair would take, and the highest job ID at that time."""

    jobs: int
    last_id: int


class JobRow(NamedTuple):
    """A job: a row of the view `jobs`. A role that only reads gets no `args`, `result` or
    `context`.
    """

    id: int
    task: str
    queue: str
    key: str | None
    event_id: str | None
    state: str
    waiting_on: str | None
    args: Any
    result: Any
    error: str | None
    accepted_at: datetime
    settled_at: datetime | None
    priority: int
    wake: str | None
    batch_id: int | None
    generation: int
    revision: int
    failures: int
    crashes: int
    merged_into: int | None
    due_at: datetime | None
    context: dict[str, Any] | None
    parent_id: int | None
    group_name: str | None
    fingerprint: str | None
    failed_at: datetime | None


class RunRow(NamedTuple):
    """One try at a job: a row of the view `runs`. `outcome` is None while it runs."""

    job_id: int
    generation: int
    incarnation: str
    sequence: int
    outcome: str | None
    error: str | None
    started_at: datetime
    ended_at: datetime | None
    # These three are its incarnation's, and None once that has been pruned.
    kind: str | None
    host: str | None
    pid: int | None


class SessionRow(NamedTuple):
    """The lifecycle of a job's latest run, as its worker or agent reported it: a row of the view
    `sessions`.
    """

    job_id: int
    incarnation: str
    sequence: int
    generation: int
    seq: int
    agent: str
    delivery: str
    resource: str
    recovery: str
    mismatches: int | None
    host: Any
    lifecycle: str


class EffectRow(NamedTuple):
    """Something that a relay has yet to do for a job: a row of the view `outbox`."""

    kind: str
    job_id: int
    stage: str
    task: str | None
    queue: str | None
    key: str | None
    due_at: datetime


class StepRow(NamedTuple):
    """A step or wait whose result is recorded: a row of the view `steps`."""

    job_id: int
    name: str
    generation: int
    recorded_at: datetime
    result: Any


class ProgressRow(NamedTuple):
    """A job's last reported progress, and the size of its stream."""

    job_id: int
    done: int | None
    total: int | None
    generation: int | None
    chunks: int
    bytes: int


class DiagnosticRow(NamedTuple):
    """An event from an outside agent that was ignored or rejected, and the reason."""

    job_id: int
    at: datetime
    generation: int
    seq: int
    event_id: str | None
    kind: str
    verdict: str
    reason: str
    incarnation: str
    sequence: int


class JobDetail(NamedTuple):
    """What `admin.job` returns. Its runs, steps, diagnostics and audit are the latest, oldest
    first.
    """

    job: JobRow
    runs: list[RunRow]
    sessions: list[SessionRow]
    effects: list[EffectRow]
    steps: list[StepRow]
    progress: list[ProgressRow]
    diagnostics: list[DiagnosticRow]
    audit: list[AuditRow]
    faults: list[FaultRow]
    children: list[JobSummary]
    # How many runs, steps, diagnostics and audit entries it has in all.
    counts: dict[str, int]
