"""Checks of arguments. They run before any SQL, whose errors would abort a caller's transaction."""

from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from jobledger.core.outcomes import MAX_SECONDS as MAX_SECONDS
from jobledger.errors import InvalidRequest

Duration = float | timedelta

MAX_KEY_BYTES = 512
MAX_NAME_BYTES = 200
MAX_COUNT = 2**31 - 1
MAX_ID = 2**63 - 1


def check_text(what: str, value: Any, most: int = MAX_KEY_BYTES) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(f"{what} must be a str, not {type(value).__name__}")
    try:
        size = len(value.encode())
    except UnicodeEncodeError:
        raise InvalidRequest(f"{what} holds a lone surrogate; pass valid Unicode") from None
    if not 0 < size <= most:
        raise InvalidRequest(f"{what} must be 1 to {most} bytes, not {size}")
    if "\0" in value:
        raise InvalidRequest(f"{what} holds a NUL character, which Postgres cannot store")
    return value


def check_name(what: str, value: Any) -> str:
    return check_text(what, value, MAX_NAME_BYTES)


def check_count(what: str, value: Any, least: int = 1, most: int = MAX_COUNT) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise InvalidRequest(f"{what} must be a whole number from {least} to {most}, not {value!r}")
    return value


def check_seconds(what: str, value: Any, positive: bool = False) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise InvalidRequest(f"{what} must be seconds or a timedelta, not {value!r}")
    if not 0 <= seconds <= MAX_SECONDS or (positive and seconds == 0):
        least = "above 0" if positive else "0 or more"
        raise InvalidRequest(f"{what} must be {least} and under 1,000 years, not {value!r}")
    return float(seconds)


def check_word(what: str, value: Any, *words: str) -> str:
    if value not in words:
        raise InvalidRequest(f"{what} must be one of {', '.join(words)}, not {value!r}")
    return str(value)


def check_id(what: str, value: object) -> int:
    return check_count(what, value, most=MAX_ID)


def check_incarnation(value: object) -> str:
    try:
        return str(UUID(str(value)))
    except ValueError:
        raise InvalidRequest(f"an incarnation's ID is a UUID, not {value!r}") from None


def check_time(what: str, value: object) -> datetime | None:
    if value is None or (isinstance(value, datetime) and value.tzinfo):
        return value
    raise InvalidRequest(f"{what} must be a datetime with a time zone, not {value!r}")


def check_moment(what: str, value: Any) -> str:
    """Returns the time as text that Postgres can read."""
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise InvalidRequest(f"{what} must be a datetime with a time zone, not {value!r}")
    if not 1000 <= value.year < 9000:
        raise InvalidRequest(f"{what} must be between the years 1000 and 9000, not {value!r}")
    # Python allows offsets that Postgres does not.
    return value.astimezone(UTC).isoformat()


def check_optional_text(what: str, value: object, most: int = MAX_KEY_BYTES) -> str | None:
    return None if value is None else check_text(what, value, most)


def check_why(why: Any) -> str | None:
    """The reason for a repair."""
    return check_optional_text("why", why, 4096)


def check_audit(why: object, who: object) -> tuple[str | None, str | None]:
    return check_why(why), check_optional_text("who", who)
