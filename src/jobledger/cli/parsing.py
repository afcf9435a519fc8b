"""Reading durations, times, lists and values as people write them and commands print them."""

import functools
import json
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from jobledger import durations
from jobledger.errors import InvalidRequest

Parsed = TypeVar("Parsed")


def _for_click(parse: Callable[[str], Parsed]) -> Callable[[str], Parsed]:
    @functools.wraps(parse)
    def parse_option(text: str) -> Parsed:
        try:
            return parse(text)
        except InvalidRequest as error:
            raise click.BadParameter(str(error)) from None

    return parse_option


parse_age, parse_time = _for_click(durations.parse_age), _for_click(durations.parse_time)


def parse_seconds(text: str | float) -> float:
    """A duration, or a bare number of seconds."""
    try:
        return float(text)
    except ValueError:
        return parse_age(str(text))


def split_names(context: object, option: object, given: Iterable[str]) -> tuple[str, ...]:
    """The callback of an option that is repeated, or lists names. `\\,` is a comma in a name."""
    names = (name for text in given for name in re.split(r"(?<!\\), *", text))
    return tuple(name.replace("\\,", ",") for name in names)


def parse_pair(text: str) -> tuple[str, str]:
    name, found, value = text.partition("=")
    if not name or not found:
        raise click.BadParameter(f"{text!r} is not NAME=VALUE, such as customer=7")
    return name, value


def parse_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON: {error}") from None
    raise click.BadParameter("""it must be a JSON object, such as '{"id": 1}'""")
