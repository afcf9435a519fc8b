import asyncio
import io
import json
import re
import subprocess
import sys
from datetime import date

import pytest

from jobledger import EventConflict, InvalidRequest, QueueFull
from jobledger.features.batches.importing import CHUNK_ROWS
from tests.features.batches.conftest import Pipe
from tests.waiting import wait_until


def lines(numbers):
    return b"".join(b'{"n": %d}\n' % n for n in numbers)


@pytest.fixture
def submit(command, tmp_path):
    def submit(content, *words, task="t"):
        (tmp_path / "in.jsonl").write_bytes(content)
        return command("submit", task, "--from", tmp_path / "in.jsonl", "--batch", "b", *words)

    return submit


@pytest.fixture
def load(ledger):
    return lambda source, task="t", **options: ledger.batch("b").add_file(task, source, **options)


@pytest.fixture
def numbers(stored):
    return lambda: [args["n"] for args in stored() if "n" in args]


def test_another_layout_of_the_same_rows_adds_nothing(ledger, submit, numbers):
    result = submit('\ufeff{"n": "é"}\r\n\r\n {"n": 1e22} \r\n{"n": "é"}'.encode(), "--json")
    assert json.loads(result.stdout) == {"batch": "b", "task": "t", "lines": 3, "added": 3}
    again = submit(json.dumps([{"n": n} for n in numbers()], indent=2).encode(), "--json")
    assert json.loads(again.stdout)["added"] == 0
    assert (numbers(), ledger.batch("b").snapshot().state) == (["é", 1e22, "é"], "sealed")


def test_a_bad_line_is_named_and_the_file_adds_nothing(submit, sql):
    result = submit(lines(range(20_000)) + b'\n{"n": 1,}\n')
    assert result.exit_code == 2
    # Python 3.13 and later point at the comma, and earlier ones at the brace.
    assert re.search("line 20002 is not JSON: .*trailing comma.* at column [89]", result.stderr)
    assert sql("select id from jobs") == sql("select id from batches") == []


def test_killed_and_run_again_it_adds_what_is_missing(where, submit, numbers):
    everything = range(CHUNK_ROWS + 50)
    program = [sys.executable, "-m", "jobledger", "submit", "t", "--batch", "b", "--from", "-"]
    with subprocess.Popen([*program, *where], stdin=subprocess.PIPE) as process:
        try:
            process.stdin.write(lines(everything))
            process.stdin.flush()
            wait_until(numbers, 60)
        finally:
            process.kill()
    assert json.loads(submit(lines(everything), "--json").stdout)["added"] == 50
    assert numbers() == list(everything)


@pytest.mark.parametrize("kind", [io.BytesIO, Pipe])
def test_longer_input_adds_the_rest_and_the_final_job_follows_it(ledger, sql, load, drain, kind):
    @ledger.task
    def count(name: str) -> int:
        return ledger.batch(name).snapshot().total

    assert load(kind(lines(range(30))), then="count", new_task=True) == (30, 30)
    ledger.task(name="t")(lambda n: None)
    drain()
    assert load(kind(lines(range(50)))) == (50, 20)
    drain()
    assert load(kind(lines(range(50))), then="count") == (50, 0)
    drain()
    assert sql("select result from jobs where task = 'count' order by id") == [(30,), (50,)]
    assert [member.args["n"] for member in ledger.batch("b").outcomes()] == list(range(50))


@pytest.mark.parametrize("kind", [io.BytesIO, Pipe])
def test_other_input_is_a_conflict_unless_its_order_may_differ(load, numbers, kind):
    n = CHUNK_ROWS + 10
    load(kind(lines(range(n))))
    for other, cause in [
        (range(n - 1), f"ends after {n - 1:,} rows"),
        ([], "ends after 0 rows"),
        (range(1, n + 5), "row 1 of"),
        ([*range(n - 1), 0, n], f"row {n:,} of"),
    ]:
        with pytest.raises(EventConflict, match=f"holds {n:,} jobs, and .*{cause}"):
            load(kind(lines(other)))
    with pytest.raises(EventConflict):
        load(kind(lines(range(n))), "other")
    assert load(kind(lines(range(n, -1, -1))), add_missing=True) == (n + 1, 1)
    with pytest.raises(EventConflict):
        load(kind(lines(range(n + 1))))
    assert numbers() == list(range(n + 1))


def test_a_pipe_that_breaks_off_in_a_row_goes_on_and_a_cancel_ends_it(ledger, load, numbers):
    n = CHUNK_ROWS + 2
    with pytest.raises(InvalidRequest, match=f"line {n} .*cut short"):
        load(Pipe(lines(range(n))[:-3]))
    assert ledger.batch("b").snapshot()[2:4] == ("open", CHUNK_ROWS)
    assert load(Pipe(lines(range(n)))) == (n, 2)
    assert ledger.batch("b").cancel() == n
    with pytest.raises(InvalidRequest, match="cancelled"):
        load(Pipe(lines(range(n + 1))))
    assert numbers() == list(range(n))


@pytest.mark.parametrize("is_checked", [True, False])
def test_a_piped_table_that_is_cut_in_its_last_cell_stores_no_wrong_value(
    ledger, load, numbers, is_checked
):
    if is_checked:
        ledger.task(name="t")(lambda m, n: None)
    with pytest.raises(InvalidRequest, match="line 3 has no line break.*--allow-unended"):
        load(Pipe(b"m,n\n1,100\n2,2"))
    load(Pipe(b"m,n\n1,100\n2,200"), allow_unended=True)
    assert load(io.BytesIO(b"m,n\n1,100\n2,200\n3,300")) == (3, 1)
    assert numbers() == ["100", "200", "300"]


def test_a_batch_that_is_half_pruned_does_not_grow(ledger, load, drain, sql):
    ledger.task(name="t")(lambda n: None)
    load(Pipe(lines(range(3))))
    drain()
    ledger.admin.prune(0)
    assert sql("select _prune_batch('infinity', 1)") == [(True,)]
    with pytest.raises(InvalidRequest, match="sealed"):
        load(Pipe(lines(range(3))))


def test_a_full_queue_cuts_it_short_unless_it_waits(ledger, load, numbers):
    @ledger.task
    async def t(n: int): ...

    ledger.queue("default", max_pending=20)
    with pytest.raises(QueueFull):
        load(io.BytesIO(lines(range(50))))
    added = len(numbers())
    with ledger.relay():
        assert load(Pipe(lines(range(50))), wait_for_room=True) == (50, 50 - added)
    assert (added > 0, numbers()) == (True, list(range(50)))


def test_python_and_files_resume_each_other_but_only_an_import_grows(ledger, load, tmp_path):
    @ledger.task
    def t(n: int, due: date): ...

    batch = ledger.batch("b")
    batch.add([t.request(1, date(2027, 1, 31))])
    (tmp_path / "in.csv").write_text("N;Due\n1;31.01.2027\n2;01.02.2027\n")
    assert asyncio.run(batch.aadd_file(t, tmp_path / "in.csv")) == (2, 1)
    assert batch.add([t.request(2, date(2027, 2, 1))]) == 0
    with pytest.raises(InvalidRequest, match="sealed"):
        batch.add([t.request(3, date(2027, 2, 1))])
    ledger.batch("closed").seal()
    with pytest.raises(InvalidRequest, match="sealed"):
        ledger.batch("closed").add_file(t, tmp_path / "in.csv")


def test_empty_input_a_dry_run_and_a_mistyped_task_leave_the_name_free(ledger, submit, sql, drain):
    ledger.task(name="square")(lambda n: None)
    drain()
    assert "no rows" in submit(b"\n", task="square").stdout
    assert "Read 1 row," in submit(lines([0]), "--dry-run", task="square").stdout
    for refused in submit(lines([0]), task="sqare"), submit(b"{}", "--then", "sq", task="square"):
        assert refused.exit_code == 2 and "did you mean 'square'?" in refused.stderr
    assert sql("select id from batches") == []
    assert submit(lines([0]), "--new-task", task="sqare").exit_code == 0


def test_columns_supply_options_and_the_app_checks_every_row(
    ledger, command, sql, tmp_path, monkeypatch
):
    (tmp_path / "importing_app.py").write_text(
        "from jobledger import Ledger\n"
        f"ledger = Ledger(schema={ledger.schema!r})\n"
        "@ledger.task(priority=2)\n"
        "def bill(account: int, zip: str): ...\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    words = "submit bill --from - --batch b --app importing_app:ledger --queue q --key-column"
    words += " account --event-id-column ref --group-column tenant"
    rows = "Account,ZIP,Ref,Tenant\n" + "".join(f"{n},0{n},e{n},acme\n" for n in range(2500))
    refused = command(*words.split(), input=rows + "x,1,e,\n7,1,e7,\n")
    assert "line 2502, column 'Account': input should be a valid integer" in refused.stderr
    refused = command(*words.split(), input=rows + "7,1,e7,\n")
    assert "line 2502, column 'ref': line 9 has this ID, with other values" in refused.stderr
    assert sql("select id from batches") == []

    (tmp_path / "in.csv").write_text("Account,ZIP,Ref,Tenant\n7,007,e7,acme\n8,008,e8,\n")
    assert command(*words.replace("- --batch b", "in.csv").split()).exit_code == 0
    assert sql("select args, key, event_id, group_name, queue, priority from jobs order by id") == [
        ({"account": 7, "zip": "007"}, "7", "e7", "acme", "q", 2),
        ({"account": 8, "zip": "008"}, "8", "e8", None, "q", 2),
    ]
    assert sql("select name from batches") == [("bill:in.csv",)]
