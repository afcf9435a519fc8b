"""What a run leaves behind, as plain values. Times are seconds on this host's clock."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

# The limits of the tasks `few_at_once` and `few_a_second`.
CONCURRENCY = 3
RATE = (10, 1.0)
# Those of `few_in_a_group` and `few_a_second_in_a_group`, and how many groups each has.
GROUP_CONCURRENCY = 2
GROUP_RATE = (3, 1.0)
GROUPS = 4
# How many the task `streams` emits.
CHUNKS = 3
# The steps and waits of a workflow, in each release. A relay has another release at each start.
RELEASES = (
    ("reserve", "parts", "first", "second", "nap", "ship"),
    ("audit", "first", "reserve", "parts", "second", "ship"),
    ("parts", "nap", "first", "second", "ship", "reserve"),
)
PARTS = 2
# A fault must heal or be reported within this many seconds.
REPORT_WITHIN = 30


@dataclass(slots=True)
class Order:
    """A job or a message, as the submitter remembers it."""

    n: int
    task: str
    key: str | None = None
    on_busy: str = "queue"
    delay: float | None = None
    wake: str | None = None
    batch: str | None = None
    seconds: float = 0.0
    depends_on: list[int] | None = None
    # accepted, refused, rolled back, or lost in an asynchronous failover
    fate: str = "accepted"
    job_id: int | None = None
    acknowledged_at: float | None = None
    # The answer to its cancel, or "unknown" if the first answer was lost.
    cancel: str | None = None
    group: str | None = None
    # It was submitted after all else had settled, with enough others to fill its group's slots.
    fills_group: bool = False


class Job(NamedTuple):
    id: int
    task: str
    n: int | None
    state: str
    result: Any
    error: str | None
    accepted_at: float
    settled_at: float | None
    # The instant that a schedule submitted it for.
    slot: float | None = None


class Run(NamedTuple):
    """`lapsed_at` is when its relay's lease ran out, if it did."""

    job_id: int
    generation: int
    outcome: str | None
    started_at: float
    ended_at: float | None
    lapsed_at: float | None = None
    relay: str | None = None
    task: str | None = None


class Call(NamedTuple):
    """A handler at work, from its journal. One that was killed has no end."""

    job_id: int
    generation: int
    n: int
    began_at: float
    ended_at: float | None


class Answer(NamedTuple):
    """What one run of a workflow got from a step or a wait, from its journal."""

    job_id: int
    name: str
    value: str


class Write(NamedTuple):
    n: int
    label: str
    generation: int


class Chunk(NamedTuple):
    generation: int
    value: Any


class Record(NamedTuple):
    """A checkpoint or, with no time, a job's last report of its progress."""

    job_id: int
    generation: int
    at: float | None


class Arrival(NamedTuple):
    n: int
    key: str | None
    id: str


class Injection(NamedTuple):
    """A fault that took place. By `deadline` it must have healed or been reported."""

    kind: str
    began_at: float
    ended_at: float
    deadline: float
    # The relay that it hit and the task that it stopped, if not all.
    relay: str | None = None
    task: str | None = None
    # What a report of it must say.
    cause: str = ""


class Report(NamedTuple):
    # A relay's name for a line of its log, or "doctor".
    source: str
    at: float
    text: str


@dataclass
class Evidence:
    orders: list[Order] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    # For each subscription, in the order of arrival.
    arrivals: dict[str, list[Arrival]] = field(default_factory=dict)
    # For each job that streams.
    chunks: dict[int, list[Chunk]] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)
    injections: list[Injection] = field(default_factory=list)
    reports: list[Report] = field(default_factory=list)
    # What was seen to go wrong as it happened.
    incidents: list[str] = field(default_factory=list)

    @cached_property
    def accepted(self):
        """Each accepted order that the ledger has, with its job, in the order of submission."""
        return [
            (order, self.job[order.job_id])
            for order in self.orders
            if order.fate == "accepted" and order.job_id in self.job
        ]

    @cached_property
    def job(self):
        return {job.id: job for job in self.jobs}

    @cached_property
    def run(self):
        return {(run.job_id, run.generation): run for run in self.runs}

    @cached_property
    def calls_of(self):
        return grouped(self.calls, lambda call: call.job_id)


def grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
