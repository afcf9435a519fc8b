"""Reading the parameters of a page's path, query and form."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from starlette.datastructures import ImmutableMultiDict

from jobledger.admin import Admin
from jobledger.errors import InvalidRequest

# Parameters with an empty value are left out.
Params: TypeAlias = ImmutableMultiDict[str, Any]
Context: TypeAlias = dict[str, Any]
Page: TypeAlias = Callable[[Admin, Params], Context]

ROWS = 50


def one_of(what: str, text: str, choices: Collection[str]) -> str:
    if text not in choices:
        raise InvalidRequest(f"{what} must be one of {', '.join(choices)}, not {text!r}")
    return text


def parse_id(what: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,19}", text.strip()):
        raise InvalidRequest(f"{what} must be a whole number, not {text!r}")
    return int(text)


def optional_id(params: Params, name: str) -> int | None:
    return parse_id(name, params[name]) if name in params else None


def parse_object(what: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{what} must be JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequest(f'{what} must be a JSON object, such as {{"id": 1}}')
    return value


def page_after(rows: Sequence[object], field: str) -> Context:
    """For rows that were read with a limit of ROWS + 1, and that go on from a value of `field`."""
    after = getattr(rows[ROWS - 1], field) if len(rows) > ROWS else None
    return {"rows": rows[:ROWS], "next": after}


def page_of(read: Callable[..., Sequence[object]], params: Params) -> Context:
    """For a query that takes `skip` and `limit`."""
    skip = optional_id(params, "after") or 0
    rows = read(skip=skip, limit=ROWS + 1)
    return {"rows": rows[:ROWS], "skip": skip, "next": skip + ROWS if len(rows) > ROWS else None}
