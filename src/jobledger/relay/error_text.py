"""Errors as text that can be stored. An error's own methods may raise anything."""

import re
import traceback
from contextlib import suppress

from jobledger.core.outcomes import members_of
from jobledger.errors import DeliveryError, Fail, Retry

MAX_ERROR_LENGTH = 8000
_HALF = MAX_ERROR_LENGTH // 2
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def describe_error(error: BaseException) -> str:
    """The error's summary, a blank line, and its traceback."""
    try:
        summary = _summary(error)
        if isinstance(error, Fail | DeliveryError | Retry) and error.__cause__ is None:
            return printable(summary)
        trace = "".join(traceback.format_exception(error)).strip()
    except BaseException as problem:
        summary = f"{type(error).__name__}, whose formatting raised {type(problem).__name__}"
        trace = ""
        with suppress(BaseException):
            trace = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    return printable(f"{summary[:_HALF].strip()}\n\n{trace[-_HALF:]}")


def _summary(error: BaseException) -> str:
    """For an exception group, summarises its members: its own message names no cause."""
    lines = ("".join(traceback.format_exception_only(each)) for each in members_of(error)[:5])
    return "".join(line.removeprefix("jobledger.errors.") for line in lines).strip()


def printable(text: str) -> str:
    """Cuts the text to length, and escapes what Postgres or a terminal cannot take."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text[:MAX_ERROR_LENGTH])


def drop_tracebacks(error: BaseException) -> None:
    """Frees the frames' locals now. They are often in a cycle, which is only rarely collected."""
    waiting: list[BaseException | None] = [error]
    seen = set()
    while waiting:
        if (each := waiting.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            BaseException.with_traceback(each, None)
            with suppress(BaseException):
                waiting += each.__cause__, each.__context__
                waiting += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
