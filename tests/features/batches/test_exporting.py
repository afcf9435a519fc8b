import csv
import gzip
import io
import json
import re
from typing import Literal

import pytest

from jobledger import Fail, InvalidRequest, JobNotFound

TEXTS = ["=1+1", "+1", "-x", "@a", "\t=1", " lead and trail ", "'quoted", "a;=1", 'é,"\r\n', "007"]
TEXTS += ["a\r\n=1", "a\t=1", "a\n'=1"]


@pytest.fixture
def check(ledger):
    @ledger.task
    def check(n: int, state: str, extra: list[int] | None = None) -> str:
        if n < 0:
            raise Fail(f"=number {n} is negative")
        return state

    return check


def test_json_lines_have_every_member_in_order(ledger, sql, check, command, drain, tmp_path):
    batch = ledger.batch("b")
    batch.add([check.using(key="k", event_id="e", group="g").request(-1, "x")])
    drain()
    batch.add(check.request(n, "x" * (3_000_000 if n == 5 else 1)) for n in range(2100))
    sql("update _job set args = %s where id = 2", '{"n":\r\n 0}')
    check.submit(0, "no member")
    assert batch.export(tmp_path / "out.jsonl.gz") == 2101
    written = gzip.decompress((tmp_path / "out.jsonl.gz").read_bytes()).decode()
    first, *rest = map(json.loads, written.splitlines())
    assert "negative" in first.pop("error")
    assert first == {
        "job_id": 1,
        "task": "check",
        "state": "failed",
        "args": {"n": -1, "state": "x"},
        "result": None,
        "key": "k",
        "event_id": "e",
        "group": "g",
    }
    assert [row["args"]["n"] for row in rest] == list(range(2100))
    assert command("export", "--batch", "b").stdout == written
    assert command("export", "--task", "check").stdout.count("\n") == 2102
    assert batch.export(io.BytesIO(), state="failed") == 1
    listed = command("jobs", "--batch", "b", "--json")
    assert len(json.loads(listed.stdout)) == 50 and "There are more" in listed.stderr
    assert "jobledger export" in listed.stderr


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.jsonl"])
def test_failed_rows_can_be_submitted_again(ledger, sql, check, command, drain, tmp_path, name):
    rows = [{"n": -n, "state": text} for n, text in enumerate(["fine", *TEXTS])]
    rows[-1]["extra"] = [1]
    ledger.batch("b").add(
        check.using(key="=k", event_id=str(row["n"]), group="g").request(**row) for row in rows
    )
    drain()
    done = command("export", "--batch", "b", "--state", "failed", "--to", tmp_path / name)
    assert done.stdout.startswith(f"{len(TEXTS)} jobs written")
    assert ledger.batch("again").add_file(check, tmp_path / name).added == len(TEXTS)
    again = sql("select args, key, event_id, group_name from jobs where batch_id = 2 order by id")
    assert again == [(row, "=k", None, "g") for row in rows[1:]]


def test_no_cell_is_a_formula_and_late_arguments_get_a_column(ledger, check, drain):
    batch = ledger.batch("b")
    batch.add(check.request(n - 1, text) for n, text in enumerate(TEXTS))
    drain()
    batch.add(
        ledger.ref("check").request(n=n, **{"=late": 1} if n > 2000 else {}) for n in range(2002)
    )
    batch.export(out := io.BytesIO(), "csv")
    text = out.getvalue().decode("utf-8-sig")
    header, *rows = csv.reader(io.StringIO(text, newline=""))
    assert header[:7] == ["job_id", "task", "state", "n", "args.state", "'=late", "result"]
    assert (rows[0][3:6], rows[-1][3:6]) == (["-1", "'=1+1", ""], ["2001", "", "1"])
    assert {len(row) for row in rows} == {len(header)} and not re.search("[;\t\r\n]=", text)
    assert {cell for row in rows for cell in row if cell.startswith(tuple("=+-@\t\r"))} == {"-1"}


@pytest.mark.parametrize("format", ["csv", "tsv", "jsonl"])
def test_null_empty_and_absent_arguments_come_back_as_they_were(ledger, format):
    @ledger.task
    def note(text: str | None = "x", n: int | None = 1, mode: Literal["", " a", "a"] = "a"): ...

    rows = [{"text": text} for text in (None, "", "null", "'null", "'", " ")]
    rows += [{}, {"n": None}, {"mode": ""}, {"mode": " a"}]
    ledger.batch("b").add(note.request(**row) for row in rows)
    ledger.batch("b").export(out := io.BytesIO(), format)
    for name, task in {"checked": note, "unchecked": "other"}.items():
        batch = ledger.batch(name)
        batch.add_file(task, io.BytesIO(out.getvalue()), new_task=True)
        assert [member.args for member in batch.outcomes()] == rows


@pytest.mark.parametrize("format", ["csv", "tsv"])
def test_an_exported_fraction_is_not_ambiguous(ledger, format):
    @ledger.task
    def weigh(kilos: float): ...

    ledger.batch("b").add([weigh.request(1.234)])
    ledger.batch("b").export(out := io.BytesIO(), format)
    ledger.batch("c").add_file(weigh, io.BytesIO(out.getvalue()))
    assert [member.args for member in ledger.batch("c").outcomes()] == [{"kilos": 1.234}]


def test_an_exported_argument_can_be_the_key(ledger, sql):
    texts = [None, "", "null", "=1"]
    ledger.batch("b").add(ledger.ref("t").request(text=text) for text in texts)
    ledger.batch("b").export(out := io.BytesIO(), "csv")
    ledger.batch("c").add_file("t", io.BytesIO(out.getvalue()), key_column="text")
    keys = sql("select key from jobs where batch_id = 2 order by id")
    assert [row.key for row in keys] == [None, None, "null", "=1"]


def test_a_table_says_when_an_exported_number_becomes_text(ledger):
    @ledger.task
    def find(code: int | str, zip: str, name): ...

    ledger.batch("b").add([find.request(1, "2", "x")])
    ledger.batch("b").export(out := io.BytesIO(), "csv")
    ledger.batch("c").add_file(find, io.BytesIO(out.getvalue()), on_note=(notes := []).append)
    assert [note.partition(" is read")[0] for note in notes] == ["The column 'code'"]


def test_a_failed_export_leaves_the_file_as_it_was(ledger, check, command, drain, tmp_path):
    batch, path = ledger.batch("b"), tmp_path / "out.csv"
    batch.add([check.request(1, "x"), check.request(-1, "x")])
    batch.seal()
    drain()
    assert command("prune", "--older-than", "0s").exit_code == 0
    path.write_text("before")
    with pytest.raises(JobNotFound, match="pruned"):
        batch.export(path)
    assert "pruned" in command("export", "--batch", "b", "--to", path).stderr
    with pytest.raises(InvalidRequest, match="format"):
        batch.export(path, "xlsx")
    assert "No such file" in command("export", "--to", tmp_path / "no" / "out").stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == ["before"]
