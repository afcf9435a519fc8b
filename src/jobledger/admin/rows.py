"""The rows that `Admin` returns. Fields are named as the views' columns, and times are in UTC."""

from datetime import datetime, timedelta
from typing import Any, NamedTuple


class QueueRow(NamedTuple):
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
    name: str
    patterns: list[str]
    queue: str
    paused: bool
    slowed_until: datetime | None


class TotalRow(NamedTuple):
    queue: str
    task: str
    state: str
    jobs: int
    kept: int


class HistoryRow(NamedTuple):
    minute: datetime
    done: int
    failed: int
    cancelled: int
    pending: int | None


class FaultRow(NamedTuple):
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
    incarnation: str
    kind: str
    host: str | None
    pid: int | None
    service: str | None
    error: str | None
    since: datetime | None


class KeyRow(NamedTuple):
    key: str
    phase: str
    job_id: int
    incarnation: str | None
    sequence: int | None
    started_at: datetime | None
    held_at: datetime | None
    waiting: int


class AuditRow(NamedTuple):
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


class Status(NamedTuple):
    now: datetime
    queues: list[QueueRow]
    incarnations: list[IncarnationRow]
    fault_counts: dict[str, int]
    faults: list[FaultRow]
    errors: "list[ErrorRow]"


class JobSummary(NamedTuple):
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
    jobs: list[JobSummary]
    next: str | None
    # The share of all jobs that the search has passed, from 0 to 1.
    searched: float


class Match(NamedTuple):
    """`filter` is "id", or the name of the filter that takes `value`."""

    filter: str
    value: Any


class Preview(NamedTuple):
    jobs: int
    last_id: int


class JobRow(NamedTuple):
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
    kind: str
    job_id: int
    stage: str
    task: str | None
    queue: str | None
    key: str | None
    due_at: datetime


class StepRow(NamedTuple):
    job_id: int
    name: str
    generation: int
    recorded_at: datetime
    result: Any


class ProgressRow(NamedTuple):
    job_id: int
    done: int | None
    total: int | None
    generation: int | None
    chunks: int
    bytes: int


class DiagnosticRow(NamedTuple):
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


class ErrorRow(NamedTuple):
    fingerprint: str
    task: str
    queue: str
    summary: str
    retrying: int
    failed: int
    first_at: datetime
    last_at: datetime
    sample_job_id: int


class TaskRow(NamedTuple):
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
    task: str
    queue: str
    # "wait", or else the outcome of the runs whose times these are.
    measure: str
    runs: int
    seconds: float
    # Each bucket that has runs: its upper bound in seconds, and their number.
    buckets: list[tuple[float, int]]
