"""A task's options: as they are written, checked, and stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypedDict

from jobledger.checks import MAX_COUNT, Duration, check_count, check_name, check_seconds, check_word
from jobledger.core.retry import Backoff, Policy
from jobledger.errors import InvalidRequest


class TaskOptions(TypedDict, total=False):
    queue: str
    priority: int
    expires: Duration | None
    max_attempts: int
    backoff: Backoff | Duration
    retry_on: type[BaseException] | tuple[type[BaseException], ...] | None
    timeout: Duration | None
    stop_grace: Duration
    isolation: Literal["process"] | None
    on_crash: Literal["rerun", "hold"]
    on_failure: Literal["continue", "hold"]
    global_concurrency: int | None
    global_rate: float | tuple[int, Duration] | None
    group_concurrency: int | None
    group_rate: float | tuple[int, Duration] | None


class GroupLimits(NamedTuple):
    """The limits that apply to each group's jobs of one task."""

    concurrency: int | None = None
    rate: int | None = None
    period: float | None = None


@dataclass(frozen=True)
class Rules:
    """A task's options, checked and with their defaults filled in."""

    queue: str = "default"
    policy: Policy = Policy()  # noqa: RUF009
    stop_grace: float = 10.0
    isolated: bool = False
    concurrency: int | None = None
    # At most `rate` starts in any `period` seconds.
    rate: int | None = None
    period: float | None = None
    # The errors that are worth another attempt. None for all.
    retry_on: tuple[type[BaseException], ...] | None = None
    priority: int = 0
    expires: float | None = None
    group_limits: GroupLimits | None = None

    @property
    def limited(self) -> bool:
        return self.concurrency is not None or self.rate is not None

    @property
    def submit_options(self) -> dict[str, Any]:
        """What its jobs get unless their submit says otherwise."""
        optional = {"priority": self.priority, "expires": self.expires}
        return {"queue": self.queue} | {name: value for name, value in optional.items() if value}


def rules_from(options: TaskOptions) -> Rules:
    if unknown := options.keys() - TaskOptions.__annotations__.keys():
        known = ", ".join(TaskOptions.__annotations__)
        raise InvalidRequest(f"there is no task option {min(unknown)!r}; there are name, {known}")
    attempts = check_count("max_attempts", options.get("max_attempts", Policy().max_attempts))
    on_crash = options.get("on_crash", "hold" if attempts == 1 else "rerun")
    on_failure = options.get("on_failure", "continue")
    timeout, concurrency = options.get("timeout"), options.get("global_concurrency")
    isolation, expires = options.get("isolation"), options.get("expires")
    return Rules(
        check_name("a queue name", options.get("queue", Rules.queue)),
        Policy(
            attempts,
            check_backoff(options.get("backoff", Backoff())),
            check_word("on_crash", on_crash, "rerun", "hold") == "hold",
            check_word("on_failure", on_failure, "continue", "hold") == "hold",
            None if timeout is None else check_seconds("timeout", timeout, positive=True),
        ),
        check_seconds("stop_grace", options.get("stop_grace", Rules.stop_grace)),
        isolation is not None and bool(check_word("isolation", isolation, "process")),
        None if concurrency is None else check_count("global_concurrency", concurrency),
        *_rate("global_rate", options.get("global_rate")),
        retry_on=_error_types(options.get("retry_on")),
        priority=check_priority("priority", options.get("priority", 0)),
        expires=None if expires is None else check_seconds("expires", expires, positive=True),
        group_limits=check_group_limits(
            options.get("group_concurrency"), options.get("group_rate"), "group_"
        ),
    )


def check_group_limits(concurrency: Any, rate: Any, prefix: str = "") -> GroupLimits | None:
    limits = GroupLimits(
        None if concurrency is None else check_count(f"{prefix}concurrency", concurrency),
        *_rate(f"{prefix}rate", rate),
    )
    return limits if any(limits) else None


def check_priority(what: str, value: Any) -> int:
    return check_count(what, value, -MAX_COUNT)


def check_backoff(backoff: Any) -> Backoff:
    if not isinstance(backoff, Backoff):
        first = check_seconds("backoff", backoff)
        return Backoff(first, longest=max(first, Backoff().longest))
    first, factor, longest, jitter = (
        check_seconds(f"backoff.{name}", value) for name, value in backoff._asdict().items()
    )
    if factor < 1 or jitter > 1:
        raise InvalidRequest("a Backoff needs a factor of 1 or more and a jitter from 0 to 1")
    return Backoff(first, factor, longest, jitter)


def _error_types(given: Any) -> tuple[type[BaseException], ...] | None:
    if given is None:
        return None
    kinds = tuple(given) if isinstance(given, tuple | list | set) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise InvalidRequest(f"retry_on is an exception class or a tuple of them, not {given!r}")
    return kinds


def _rate(what: str, rate: Any) -> tuple[int | None, float | None]:
    if rate is None:
        return None, None
    if isinstance(rate, tuple) and len(rate) == 2:
        starts = check_count(f"{what}'s count", rate[0])
        return starts, check_seconds(f"{what}'s period", rate[1], positive=True)
    if isinstance(rate, bool) or not isinstance(rate, int | float) or not 1e-9 < rate < 1e9:
        raise InvalidRequest(f"{what} must be starts a second, or (starts, period), not {rate!r}")
    starts = max(1, int(rate))
    return starts, starts / rate


def stored_options(rules: Rules, **more: Any) -> dict[str, Any]:
    """The rules as the database keeps them, for recovery and for the views."""
    if limits := rules.group_limits:
        more |= {f"group_{name}": value for name, value in limits._asdict().items()}
    return {
        **rules.submit_options,
        **rules.policy._asdict(),
        "stop_grace": rules.stop_grace,
        "global_concurrency": rules.concurrency,
        "global_rate": rules.rate,
        "rate_period": rules.period,
        **more,
    }


def policy_from(stored: Mapping[str, Any]) -> Policy:
    """Reads by name and with defaults, since another release may have stored the options."""
    policy = Policy(**{name: stored[name] for name in Policy._fields if name in stored})
    return policy._replace(backoff=Backoff(*policy.backoff[: len(Backoff._fields)]))
