"""Numbers as people write them: 1,234.5 and 1.234,5 and (12) and $5."""

import math
import re
from decimal import Decimal
from typing import Any

from jobledger.features.batches.files.conventions import Convention
from jobledger.features.batches.files.options import BadCell

# Full-width characters, and the other ways to write a minus, a space or an apostrophe.
TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {
    ord(other): ord(plain) for other, plain in zip("−–\xa0\u202f\u2009’", "--   '", strict=True)
}

_SIGNED = re.compile(r"(\(?)[$€£¥₹ ]*([-+]?)[$€£¥₹ ]*([\d.,].*?)[$€£¥₹ ]*(-?)(\)?)", re.A)
_GROUPED = r"(\d*|[1-9]\d{0,2}(?:[X ']\d{3})+|[1-9]\d?(?:X\d\d)+X\d{3})"
# For each decimal mark: the whole part, the fraction and the exponent.
_WRITTEN = {
    mark: re.compile(
        _GROUPED.replace("X", re.escape(other)) + rf"(?:[{mark}](\d*))?(?:[eE]([-+]?\d{{1,3}}))?",
        re.A,
    )
    for mark, other in (".,", ",.")
}
_ALL_WHOLE = re.compile(r"(?:-?(?:0|[1-9]\d{0,17})\n)*+", re.A).fullmatch
_ALL_PLAIN = {
    mark: re.compile(rf"(?:-?(?:0|[1-9]\d{{0,17}})(?:[{mark}]\d+)?\n)*+", re.A).fullmatch
    for mark in ".,"
}


class Numbers:
    """Reads the cells of a column of this `kind`."""

    def __init__(self, kind: str, convention: Convention, separator: str) -> None:
        self._kind, self._convention = kind, convention
        # Spreadsheets separate by semicolons where the decimal mark is a comma. Tabs show nothing,
        # but a wrong guess about a whole number is noticed.
        self._expects_point = separator == "," or (kind == "integer" and separator != ";")

    def read_plain(self, cells: list[str]) -> list[Any] | None:
        """The fast path. None unless the cells have only digits, a minus and a decimal mark."""
        text = "\n".join(cells) + "\n"
        if text.count("\n") != len(cells):
            return None
        if _ALL_WHOLE(text) and self._kind != "decimal":
            return list(map(float if self._kind == "number" else int, cells))
        mark = "," if "," in text else "."
        is_clear = mark not in text or self._convention.shown == {mark}
        if self._kind in ("number", "decimal") and is_clear and _ALL_PLAIN[mark](text):
            cells = text[:-1].replace(",", ".").split("\n")
            return list(map(float, cells)) if self._kind == "number" else cells
        return None

    def read(self, line: int, cell: str) -> Any:
        """A cell that is not a number is returned as it is, for the task's validators to judge."""
        signed = _SIGNED.fullmatch(cell.translate(TO_ASCII))
        opened, sign, digits, minus, closed = signed.groups() if signed else [""] * 5
        readings = {mark: n for mark in _WRITTEN if (n := _read_digits(digits, mark)) is not None}
        if not readings or len(opened) != len(closed) or len(opened + sign + minus) > 1:
            if cell.lower().lstrip("+-") in ("nan", "inf", "infinity"):
                raise BadCell("JSON has no NaN or infinity; leave the cell empty")
            return cell
        if len(readings) == 1:
            self._convention.show(mark := next(iter(readings)))
        elif readings["."] == readings[","]:
            mark = "."
        else:
            mark = self._convention.choose(line, cell, self._usual_mark(digits))
        number = readings[mark]
        if number and (opened or minus or sign == "-"):
            number = number.copy_negate()
        return self._convert(number, "e" in digits.lower())

    def _usual_mark(self, digits: str) -> str | None:
        is_integer = self._kind == "integer"
        if is_integer and "." in digits and digits.endswith("000"):
            return None  # 1.000 is a whole number either way.
        if self._expects_point:
            return "." if "." in digits or is_integer else None
        return "," if is_integer and "." in digits else None

    def _convert(self, number: Decimal, has_exponent: bool) -> Any:
        if self._kind == "decimal":
            return format(number, "f")
        if self._kind != "number" and number == number.to_integral_value():
            if has_exponent and number.adjusted() >= max(11, len(number.as_tuple().digits)):
                raise BadCell(
                    "a spreadsheet has shortened this long number and lost its last digits; "
                    "format the column as text there, and fill it again"
                )
            return int(number)
        if self._kind == "integer":
            raise BadCell("it is not a whole number")
        if not math.isfinite(value := float(number)):
            raise BadCell("it is too large for a float")
        return value


def _read_digits(digits: str, mark: str) -> Decimal | None:
    if len(digits) > 1000 or not (parts := _WRITTEN[mark].fullmatch(digits)):
        return None
    whole, fraction, exponent = parts.groups("")
    if not (whole or fraction):
        return None
    return Decimal(f"{re.sub('[^0-9]', '', whole) or 0}.{fraction}e{exponent or 0}")
