"""Files as people, Windows and spreadsheets save them. No database is needed."""

import enum
import gzip
import io
import json
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field

from jobledger import InvalidRequest
from jobledger.features.batches.files import text
from jobledger.features.batches.files.reader import Reader
from jobledger.signatures import Signature
from jobledger.values import Limits


def bill(customer_id: int, zip: str, amount: float, due: date, note: str | None = None): ...


def read(content, task=None, **options):
    codec = task and Signature("t", task, Limits()).arguments
    reader = Reader("t", codec, Limits(size=20_000), options, "")
    while True:
        source = io.BytesIO(content if isinstance(content, bytes) else content.encode())
        rows = [json.loads(row) for block in reader.read(source) for row in block.arguments]
        if not reader.must_repeat:
            return rows


def column(annotation, *cells, separator=",", **options):
    def task(n: int, value: annotation): ...

    rows = "".join(f'{n}{separator}"{cell}"\n' for n, cell in enumerate(cells))
    return [row["value"] for row in read(f"n{separator}value\n{rows}", task, **options)]


@pytest.fixture(params=[5, 100_000], autouse=True)
def block_bytes(request, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", request.param)


HEADER = "customer_id,zip,amount,due,note\n"
BODY = '1,01234,1234.5,2027-03-04,"é, ""so""\nmore"\n2,00501,-20.25,2027-01-25,\n'
CLEAN = HEADER + BODY
ROWS = [
    {"customer_id": 1, "zip": "01234", "amount": 1234.5, "due": "2027-03-04"},
    {"customer_id": 2, "zip": "00501", "amount": -20.25, "due": "2027-01-25"},
]
ROWS[0]["note"] = 'é, "so"\nmore'
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def separated(separator):
    return CLEAN.replace(",", separator).replace(f"é{separator}", "é,")


LAYOUTS = {
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN[:-1],
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": separated("\t").encode("utf-16"),
    "UTF-16 with no BOM": CLEAN.encode("utf-16-be"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "semicolons": separated(";"),
    "bars": separated("|"),
    "padding": separated(" , ").replace('more"', 'more" '),
    "sep=": "sep=;\n" + separated(";"),
    "header in words": "Customer ID, ZIP ,Amount,DUE,Note\n" + BODY,
    "title": "Bills for March,,,,\n,,,,\n" + CLEAN,
    "details": "# Exported, by us\nDate:,2027-01-01\n\n" + CLEAN,
    "groups": "Who,,What,,\n" + CLEAN,
    "units": HEADER + ",,$,,\n" + BODY,
    "empty rows": HEADER + "\n \n" + BODY + ",,,,\n\n",
    "empty columns": HEADER + BODY.replace('"\n2', '",,\n2'),
    "header again": HEADER + BODY.replace('"\n2', f'"\n{HEADER}2'),
    "row numbers": f",{HEADER}0,{BODY}".replace('"\n2', '"\n1,2'),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_gives_the_rows_of_a_clean_table(name):
    assert read(LAYOUTS[name], bill) == ROWS
    as_text = [{"note": ""} | {k: str(v) for k, v in row.items()} for row in ROWS]
    assert read(LAYOUTS[name]) == as_text


@pytest.mark.parametrize(
    "content",
    [
        LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
        gzip.compress(LINES.encode()) + gzip.compress(b"\n"),
        json.dumps(ROWS),
        json.dumps(ROWS, indent="\t"),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        f"```json\n[{LINES.replace('}', '},')}]\n```",
    ],
    ids=range(6),
)
def test_any_layout_of_json(content):
    assert read(content) == read(content, bill) == ROWS


def test_json_is_converted_as_cells_are():
    row = '{"Customer ID": "2", "zip": "00501", "amount": "-20,25", "due": "25/01/2027", "x": 1}'
    assert read(row, bill) == ROWS[1:]


class Plan(enum.Enum):
    FREE = "free"


@pytest.mark.parametrize(
    ("annotation", "cells", "values"),
    [
        (float, ["1.234", "1,5", "(2.000,25)", "3 000"], [1234, 1.5, -2000.25, 3000]),
        (float, ["1,234", "$1.5", "−2", "3-", "1.5E+3", "１２"], [1234, 1.5, -2, -3, 1500, 12]),
        (float, ["1.234", "2.500"], [1.234, 2.5]),
        (int, ["1,234", "12.0", "007", str(2**70)], [1234, 12, 7, 2**70]),
        (Decimal, ["1'234.50", "0.10"], ["1234.50", "0.10"]),
        (int | None, ["", "1"], [None, 1]),
        (int | str, ["007"], ["007"]),
        (bool, ["TRUE", "no"], [True, False]),
        (Plan, [" Free"], ["free"]),
        (list[int], ["[1, 2]"], [[1, 2]]),
        (date, ["03/04/2027", "25/04/2027"], ["2027-04-03", "2027-04-25"]),
        (date, ["3/4/2027", "4/25/2027 0:00"], ["2027-03-04", "2027-04-25"]),
        (date, ["3.4.2027", "2027/4/3", "3-Apr-2027", "Sat, April 3rd, 2027"], ["2027-04-03"] * 4),
        (date, ["20270403"], ["2027-04-03"]),
        (datetime, ["1/31/2027 3:05 PM"], ["2027-01-31T15:05:00"]),
        (datetime, ["2027-01-31 12:00:00+00", "1801396800"], ["2027-01-31T12:00:00Z"] * 2),
        (time, ["12:05 am"], ["00:05:00"]),
    ],
)
def test_spellings(annotation, cells, values):
    assert column(annotation, *cells) == values


@pytest.mark.parametrize(
    ("annotation", "cells", "cause", "options", "value"),
    [
        (date, ["03/04/2027"], "day-first or month", {"date_format": "month-first"}, "2027-03-04"),
        (date, ["03/04/2027", "13/04/2027", "04/13/2027"], "in both ways", None, None),
        (date, ["3/4/27"], "century", {"date_format": "%d/%m/%y"}, "2027-04-03"),
        (date, ["46450"], "spreadsheet", None, None),
        (date, ["31/02/2027"], "no such date", None, None),
        (float, ["1,234"], "pass --decimal '.' or ','", {"decimal": ","}, 1.234),
        (float, ["NaN"], "no NaN", None, None),
        (float, ["1,23,4"], "valid number", None, None),
        (int, ["1.234"], "whole number", {"decimal": ","}, 1234),
        (int, ["5.000"], "two ways", {"decimal": ","}, 5000),
        (int, ["1.23457E+11"], "lost its last digits", None, None),
        (int, [""], "needs a value", None, None),
    ],
)
def test_what_is_ambiguous_or_lost_is_refused(annotation, cells, cause, options, value):
    with pytest.raises(InvalidRequest, match=f"^line 2, column 'value': .*{cause}"):
        column(annotation, *cells)
    if options:
        assert column(annotation, *cells, **options) == [value]


def test_without_commas_a_point_may_group_thousands_and_another_column_shows_it():
    for separator in ";\t|":
        with pytest.raises(InvalidRequest, match="--decimal"):
            column(float, "1.234", "950", separator=separator)

    def task(a: float, b: float): ...

    assert read("a;b\n1.234;0,5\n", task) == [{"a": 1234, "b": 0.5}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("cp1252"), "line 2 is not UTF-8 .*--encoding cp1252"),
        (gzip.compress(CLEAN.encode())[:-9], "cut short"),
        (b"PK\x03\x04....", "save the sheet as CSV"),
        (BODY, "looks like data"),
        (CLEAN + '3,1,1,2027-01-01,"open\n4,1,1,2027-01-01,\n', "line 5 has a quote"),
        (CLEAN + "3,1,1,5,2027-01-01,x\n", "line 5 has 6 cells"),
        (CLEAN + "3,1", "line 5 has 2 cells.*cut short"),
        (CLEAN + "3,Total,5,,\n".replace("3", ""), "line 5 .*--total-row"),
        (CLEAN.replace("note", "Zip"), "columns 2 and 5"),
        (CLEAN + "3,1,1,2027-01-01,\0\n", "line 5 holds a NUL"),
        (LINES + "[1]\n", "line 3 is not an object"),
        (LINES + '{"n": NaN}\n', "line 3 is not JSON: NaN"),
        (LINES + '{"n": "\\ud800"}\n', "line 3 is not JSON"),
        (LINES + '{"n": 1\n{"n": 2}\n// no\n', "line 3 is not JSON.*\n.*line 5 .*comment"),
        (LINES + '{"n": ' + "[" * 70 + "]" * 70 + "}", "line 3 is nested"),
        (LINES + '{"n": "' + "x" * 21_000 + '"}\n', "line 3 .* 20,000"),
        (json.dumps(ROWS)[:-1], "never ends"),
    ],
    ids=range(17),
)
def test_a_bad_file_is_refused_with_its_cause(content, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read(content)


def test_options_settle_the_rest():
    assert read(CLEAN.encode("cp1252"), bill, encoding="cp1252") == ROWS
    assert read(CLEAN + "Total,,5,,\n", bill, total_row="skip") == ROWS
    assert read("x\n2027:y\n1:2\n", separator=":", header_line=2, ignore_columns=["Y"]) == [
        {"2027": "1"}
    ]


def test_columns_that_the_task_lacks_or_needs():
    assert read(CLEAN.replace("note", "remarks"), bill)[1] == ROWS[1]
    with pytest.raises(InvalidRequest, match="takes no 'notes'; did you mean 'note'"):
        read(CLEAN.replace("note", "notes"), bill)
    with pytest.raises(InvalidRequest, match="line 1 has no column for 'due'"):
        read(CLEAN.replace("due", "when"), bill)


@pytest.mark.parametrize("name", ["Qty", "quant.", "Quantity (pcs)", "Quantity [kg]", "quantitiy"])
def test_a_column_that_may_mean_a_parameter_does_not_leave_it_to_its_default(name):
    def order(item: str, quantity: int = 1): ...

    with pytest.raises(InvalidRequest, match="did you mean 'quantity'"):
        read(f"item,{name}\nbolt,5\n", order)
    assert read(f"item,{name},quantity,Quality\nbolt,5,6,7\n", order) == [
        {"item": "bolt", "quantity": 6}
    ]


def test_the_first_bad_rows_are_listed_without_their_values():
    with pytest.raises(InvalidRequest) as raised:
        read(HEADER + "secret,1,1,2027-01-01,\n" * 50, bill)
    _, *causes, more = str(raised.value).split("\n  ")
    assert [cause.partition(":")[0] for cause in causes] == [
        f"line {n}, column 'customer_id'" for n in range(2, 22)
    ]
    assert more == "and more" and "secret" not in str(raised.value)


def test_the_fields_of_models_are_columns():
    @dataclass
    class Address:
        city: str

    class Order(BaseModel):
        id: int = Field(alias="orderId", gt=0)
        address: Address | None = None

    def task(order: Order, dry: bool = False): ...

    assert read("Order ID,order.address.city,dry\n1,Rome,\n2,,y\n", task) == [
        {"order": {"orderId": 1, "address": {"city": "Rome"}}},
        {"order": {"orderId": 2}, "dry": True},
    ]
    with pytest.raises(InvalidRequest, match="line 2, column 'Order ID': .*greater than 0"):
        read("Order ID\n0\n", task)


def test_notes_that_are_left_out_are_mentioned():
    def task(n: int): ...

    reader = Reader("t", Signature("t", task, Limits()).arguments, Limits(), {}, "")
    header = ",".join(["n", *(f"other{place}" for place in range(25))])
    list(reader.read(io.BytesIO(f"{header}\n1\n".encode())))
    assert reader.notes[20:] == ["There are more notes than these 20."]
