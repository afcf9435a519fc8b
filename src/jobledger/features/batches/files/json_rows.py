"""The objects in JSON Lines, in JSON arrays, or one after another with any indentation."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from pydantic_core import from_json

from jobledger.errors import InvalidRequest
from jobledger.features.batches.files.options import Problems

_parse = partial(from_json, allow_inf_nan=False, cache_strings="keys")
# This only finds where a value ends, so it need not convert numbers.
_find_end = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode
# What may come between objects. Joined files leave a BOM, and pasted text a code fence.
_BETWEEN = re.compile(r"(?:[\s,\ufeff\x1e]+|```.*\n|```\Z)*")
_INDENT = re.compile(r"\n\s*")


class Objects(NamedTuple):
    lines: Sequence[int]
    # As they were written, each on one line.
    texts: list[str]
    values: list[dict[str, Any]]


class JsonReader:
    def __init__(self, max_size: int, problems: Problems) -> None:
        self._max_size, self._problems = max_size, problems
        # What has not been read yet, and where that starts.
        self._text, self._line, self._column = "", 1, 0
        self._array_line: int | None = None
        self._is_skipping = False

    def read(self, blocks: Iterator[str]) -> Iterator[Objects]:
        for block in blocks:
            self._text += block.replace("\r\n", "\n").replace("\r", "\n")
            yield self._read_lines() or self._scan(is_last=False)
            # Indentation may take more room than the row itself.
            if len(self._text) > self._max_size * (4 if "\n" in self._text else 1) + 1:
                raise InvalidRequest(
                    f"line {self._line} is over {self._max_size:,} bytes; write an object for each "
                    "job, alone or in one array, and store large data elsewhere"
                )
        yield self._scan(is_last=True)
        if self._array_line is not None:
            raise InvalidRequest(
                f"line {self._array_line} opens an array that never ends: the input is cut short"
            )

    def _read_lines(self) -> Objects | None:
        """The fast path. None unless each line is one object."""
        if self._array_line is not None or self._is_skipping:
            return None
        *texts, rest = self._text.split("\n")
        try:
            values = list(map(_parse, texts))
        except ValueError:
            return None
        if set(map(type, values)) != {dict}:
            return None
        first = self._line
        self._text, self._line, self._column = rest, first + len(texts), 0
        return Objects(range(first, self._line), list(map(str.strip, texts)), values)

    def _scan(self, is_last: bool) -> Objects:
        text, lines = self._text, list[int]()
        found = Objects(lines, [], [])
        at = counted = 0
        while True:
            if self._is_skipping:
                # After a bad row, go on at the next line that starts an object.
                if (start := text.find("\n{", at)) < 0:
                    at = max(at, len(text) - 1)
                    break
                at, self._is_skipping = start, False
            at = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
            if at == len(text):
                break
            self._line, counted = self._line + text.count("\n", counted, at), at
            if text[at] == ("[" if self._array_line is None else "]"):
                self._array_line, at = self._line if self._array_line is None else None, at + 1
                continue
            try:
                end = _find_end(text, at)[1]
            except json.JSONDecodeError as error:
                if not is_last and text.find("\n", error.pos) < 0:
                    break  # The rest of it may be in the next block.
                self._refuse(error.msg.removesuffix(" at"), text, at, error.pos)
            except RecursionError:
                self._refuse("it is nested too deeply", text, at, at)
            else:
                if self._take(text[at:end], found):
                    lines.append(self._line)
                at = end
        self._line += text.count("\n", counted, at)
        self._column, self._text = self._column_of(text, at), text[at:]
        return found

    def _take(self, text: str, found: Objects) -> bool:
        if not text.startswith("{"):
            cause = 'is not an object; write the arguments by name, as in {"id": 1}'
        else:
            try:
                found.values.append(_parse(text))
            except ValueError as error:
                why = "NaN or Infinity" if "expected value" in str(error) else error
                cause = f"is not JSON: {str(why).partition(' at line')[0]}"
            else:
                found.texts.append(_INDENT.sub("", text))
                return True
        self._problems.add(self._line, None, cause)
        return False

    def _refuse(self, why: str, text: str, start: int, at: int) -> None:
        line = self._line + text.count("\n", start, at)
        place = f"{f'line {line}, ' * (line != self._line)}column {self._column_of(text, at) + 1}"
        if at >= len(text.rstrip()):
            why, place = "the input is cut short", "its end"
        elif text.startswith(("//", "/*", "#"), at):
            why = "a comment"
        elif text[at] in "}]" and text[start:at].rstrip().endswith(","):
            why = "a trailing comma"
        cause = f"is not JSON: {why[0].lower()}{why[1:]} at {place}"
        if self._array_line is not None:
            raise InvalidRequest(f"line {self._line} {cause}")
        self._problems.add(self._line, None, cause)
        self._is_skipping = True

    def _column_of(self, text: str, at: int) -> int:
        newline = text.rfind("\n", 0, at)
        return self._column + at if newline < 0 else at - newline - 1
