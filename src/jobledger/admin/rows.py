"""The rows that `Admin` returns about the whole ledger. Fields are named as the views' columns."""

from datetime import datetime, timedelta
from typing import Any, NamedTuple


class QueueRow(NamedTuple):
    """How many jobs a queue has in each state: a row of the view `queues`.

    `done`, `failed` and `cancelled` count the jobs that have not been pruned. A paused task or
    subscription also has a row, named `task:NAME` or `deliver:NAME`.
    """

    name: str
    paused: bool
    pending: int
    ready: int
    running: int
    scheduled: int
    waiting: int
    held: int
    oldest_ready_at: datetime | None
    done: int
    failed: int
    cancelled: int
    max_pending: int | None
    paused_at: datetime | None
    backoff: int


class SubscriptionRow(NamedTuple):
    """A subscription and its patterns. `slowed_until` is set if its receiver asked to wait."""

    name: str
    patterns: list[str]
    queue: str
    paused: bool
    slowed_until: datetime | None


class TotalRow(NamedTuple):
    """How often a task's jobs have ever settled in a state (`jobs`), and how many are in that state
    now (`kept`).
    """

    queue: str
    task: str
    state: str
    jobs: int
    kept: int


class HistoryRow(NamedTuple):
    """The jobs that settled in one minute, and the backlog, if a relay sampled it then."""

    minute: datetime
    done: int
    failed: int
    cancelled: int
    pending: int | None


class FaultRow(NamedTuple):
    """Something that waits for an operator: a row of the view `faults`.

    `remedy` is SQL to paste. If `action` is set, `admin.repair(action, subject)` makes the repair.
    """

    kind: str
    job_id: int | None
    key: str | None
    since: datetime
    detail: str
    remedy: str
    action: str | None
    subject: str | None
    revision: int | None


class IncarnationRow(NamedTuple):
    """One life of a relay, server or outside agent: a row of the view `incarnations`.

    `status` is "alive", "expired" or "ended". It is `cleared` once it has ended and its runs have
    been recovered.
    """

    id: str
    kind: str
    host: str | None
    pid: int | None
    queues: list[str] | None
    lease: timedelta
    started_at: datetime
    renewed_at: datetime
    expires_at: datetime
    ended_at: datetime | None
    ended_by: str | None
    status: str
    tasks: list[str]
    runs: int
    cleared: bool


class HealthRow(NamedTuple):
    """A failing service of a live relay or server, or with no `service`, a healthy one."""

    incarnation: str
    kind: str
    host: str | None
    pid: int | None
    service: str | None
    error: str | None
    since: datetime | None


class KeyRow(NamedTuple):
    """A key, the job that has it, and how many due jobs wait for it. `held_at` is set while the key
    waits for an operator.
    """

    key: str
    phase: str
    job_id: int
    incarnation: str | None
    sequence: int | None
    started_at: datetime | None
    held_at: datetime | None
    waiting: int


class AuditRow(NamedTuple):
    """One repair: a row of the view `audit`.

    A repair of one job has its `job_id`. A repair of many has their number in `jobs`, and
    `admin.jobs(audit_id=row.id)` lists them.
    """

    id: int
    at: datetime
    action: str
    job_id: int | None
    subject: str | None
    who: str
    why: str | None
    role: str | None
    jobs: int | None
    old_values: dict[str, Any] | None


class ErrorRow(NamedTuple):
    """One cause of failures, with its `retrying` and `failed` jobs.
    `admin.jobs(fingerprint=row.fingerprint)` lists them.
    """

    fingerprint: str
    task: str
    queue: str
    summary: str
    retrying: int
    failed: int
    first_at: datetime
    last_at: datetime
    sample_job_id: int


class Status(NamedTuple):
    """What `jobledger status` shows."""

    now: datetime
    queues: list[QueueRow]
    incarnations: list[IncarnationRow]
    fault_counts: dict[str, int]
    faults: list[FaultRow]
    errors: list[ErrorRow]


class TaskRow(NamedTuple):
    """One task in one queue, with its recent runs. Times are in seconds, and the `earlier_` ones
    are for the 24 hours before.
    """

    name: str
    queue: str
    running: int
    oldest_running_at: datetime | None
    retrying: int
    failed: int
    runs: int
    failed_runs: int
    wait_p50: float | None
    wait_p95: float | None
    wait_p99: float | None
    run_p50: float | None
    run_p95: float | None
    run_p99: float | None
    earlier_wait_p95: float | None
    earlier_run_p95: float | None
    paused_at: datetime | None


class TaskStatsRow(NamedTuple):
    """A task's runs that ended in the period that starts at `minute`. Times are in seconds."""

    minute: datetime
    runs: int
    failed_runs: int
    outcomes: dict[str, int]
    wait_p50: float | None
    wait_p95: float | None
    wait_p99: float | None
    run_p50: float | None
    run_p95: float | None
    run_p99: float | None


class HistogramRow(NamedTuple):
    """The wait times of a task for all time, or its run times for one outcome."""

    task: str
    queue: str
    # "wait", or else the outcome of the runs whose times these are.
    measure: str
    runs: int
    seconds: float
    # Each bucket that has runs: its upper bound in seconds, and their number.
    buckets: list[tuple[float, int]]
