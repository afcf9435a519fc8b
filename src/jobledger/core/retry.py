"""What follows a run that gave no result: another run, a hold, or failure."""

from dataclasses import dataclass
from typing import NamedTuple

from jobledger.core.outcomes import Outcome

# A job that was running in this many relays as they died may be the cause, so it runs in a child
# process from then on.
ISOLATE_AFTER_CRASHES = 2
# A child process is no protection from a job that kills its whole container. So after the first of
# these counts a job runs apart from other suspects, whose crashes would count against it too. At
# the second it fails.
SEPARATE_AFTER_CRASHES, FAIL_AFTER_CRASHES = 4, 10
# A job fails once its own child process has died this often.
FAIL_AFTER_DEATHS = 3
# An outside agent cannot isolate a job. So its later crashes cost an attempt each, and their
# backoff separates it from the jobs that died beside it.
FREE_AGENT_CRASHES = 10
# A job may lose its connection this often at no cost. Each later loss costs an attempt, since the
# handler itself may be the cause.
FREE_INTERRUPTIONS = 10


class Backoff(NamedTuple):
    """How long a job waits before it runs again: `first` seconds, then `factor` times longer after
    each failure, up to `longest` seconds.

    Each wait is shortened by a random share of at most `jitter` (0 to 1), so that jobs that failed
    together do not return together. The defaults wait 1, 3, 9, ... seconds, up to an hour.

        @ledger.task(backoff=Backoff(first=10, factor=2))  # 10, 20, 40, ... seconds
        def fetch(url: str) -> None: ...
    """

    first: float = 1.0
    factor: float = 3.0
    longest: float = 3600.0
    jitter: float = 0.25

    def delay(self, failures: int, chance: float) -> float:
        """The wait in seconds after this many failures, counted from 1.

        `chance` is a number from 0 to 1: 0 gives the full wait, and 1 takes all of the jitter off.
        """
        try:
            wait = min(self.first * self.factor ** (failures - 1), self.longest)
        except OverflowError:
            wait = self.longest if self.first else 0.0
        return wait * (1 - self.jitter * chance)


class Policy(NamedTuple):
    """The options of a task that decide what follows each of its runs."""

    max_attempts: int = 10
    backoff: Backoff = Backoff()
    hold_on_crash: bool = False
    hold_on_failure: bool = False
    timeout: float | None = None
    # Crashes past this many cost an attempt each. None where the job can be isolated instead.
    free_crashes: int | None = None

    @property
    def timeout_error(self) -> str:
        return f"timed out after {self.timeout:g} s" if self.timeout else "timed out"


class FailureCounts(NamedTuple):
    """A job's unsuccessful runs, counted by cause. Only `failures` use up attempts."""

    failures: int = 0
    crashes: int = 0
    deaths: int = 0
    interruptions: int = 0
    # Runs that raised `Retry`.
    snoozes: int = 0


@dataclass(frozen=True, slots=True)
class Rerun:
    """Run the job again after a random delay within these bounds, in seconds."""

    earliest: float = 0.0
    latest: float = 0.0


@dataclass(frozen=True, slots=True)
class Hold:
    """The job waits for an operator."""


@dataclass(frozen=True, slots=True)
class GiveUp:
    """The job fails. `reason` is put before the run's error."""

    reason: str | None = None


def after_run(
    policy: Policy, past: FailureCounts, outcome: Outcome, own_wait: bool = False
) -> tuple[FailureCounts, Rerun | Hold | GiveUp]:
    """Count the run, and say what comes next. With `own_wait`, no backoff is added."""
    rerun = Hold() if policy.hold_on_crash else Rerun()
    match outcome:
        case Outcome.RELEASED:
            return past, Rerun()
        case Outcome.SNOOZED:
            past = past._replace(snoozes=past.snoozes + 1)
            return past, Rerun() if own_wait else _back_off(policy, past.failures + past.snoozes)
        case Outcome.STOPPED:
            return past, rerun
        case Outcome.CRASHED:
            past = past._replace(crashes=past.crashes + 1)
            if policy.hold_on_crash:
                return past, rerun
            if policy.free_crashes is None and past.crashes >= FAIL_AFTER_CRASHES:
                return past, GiveUp(f"poison job: {past.crashes} relays died while running it")
            if policy.free_crashes is None or past.crashes <= policy.free_crashes:
                return past, rerun
        case Outcome.DIED:
            past = past._replace(deaths=past.deaths + 1)
            if past.deaths >= FAIL_AFTER_DEATHS:
                return past, GiveUp(f"poison job: it died {past.deaths} times in isolation")
            return past, rerun
        case Outcome.INTERRUPTED if past.interruptions < FREE_INTERRUPTIONS:
            return past._replace(interruptions=past.interruptions + 1), rerun
    past = past._replace(failures=past.failures + 1)
    if outcome is Outcome.FATAL or past.failures >= policy.max_attempts:
        return past, GiveUp()
    return past, Rerun() if own_wait else _back_off(policy, past.failures)


def _back_off(policy: Policy, step: int) -> Rerun:
    return Rerun(*(policy.backoff.delay(step, chance) for chance in (1, 0)))
