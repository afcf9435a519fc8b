import re
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

from jobledger import Backoff, InvalidRequest, Ledger


def test_a_task_is_still_its_function():
    @Ledger().task
    def add(a: int, b: int = 2) -> int:
        """Adds."""
        return a + b

    assert (add(1), add.name, add.__doc__) == (3, "add", "Adds.")


def test_a_name_is_declared_once():
    ledger = Ledger()
    ledger.task(name="a")(lambda: 1)
    with pytest.raises(InvalidRequest, match="declared twice"):
        ledger.task(name="a")(lambda: 2)


@pytest.mark.parametrize(
    "options",
    [
        {"max_attempts": 0},
        {"timeout": 0},
        {"backoff": -1},
        {"backoff": Backoff(jitter=2)},
        {"queue": ""},
        {"on_crash": "ignore"},
        {"isolation": "thread"},
        {"global_rate": 0},
        {"name": "topic:a"},
        {"retries": 3},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(InvalidRequest, match=f"(?i){next(iter(options))}"):
        Ledger().task(**options)(lambda: None)


@pytest.mark.parametrize("function", [lambda *a: 1, lambda a, /: 1, lambda: (yield), "name"])
def test_what_cannot_be_a_task(function):
    with pytest.raises(InvalidRequest):
        Ledger().task(function)


TYPED = """\
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, assert_type
from jobledger import Job, JobCancelled, JobFailed, Ledger, current_run

ledger = Ledger()

@ledger.task
def plain(order_id: int) -> str: return ""

@ledger.task(max_attempts=3)
async def awaited(order_id: int) -> float: return 0

@dataclass
class Row:
    id: int

@ledger.bulk_task
def index(rows: list[Row]) -> None: ...

@ledger.bulk_task(size=5, max_attempts=3)
async def score(rows: list[Row]) -> list[float | ValueError]: return []

@ledger.bulk_task(linger=1)
def label(rows: list[Row]) -> list[str]: return []

@ledger.bulk_task
def check(rows: list[Row]) -> list[Exception | None]: return []

async def in_bulk() -> None:
    assert_type(index.submit(Row(id=7)), Job[None])
    assert_type(await score.using(key="k").asubmit(Row(7)), Job[float])
    assert_type(ledger.submit_many([label.request(Row(7))]), list[Job[str]])
    assert_type(check.submit(Row(7)), Job[None])
    await score([Row(7)])
    ledger.subscribe("s", "t", index)
    index.submit(7)  # wrong
    label.using(key="k").request([Row(7)])  # wrong
    label(Row(7))  # wrong

async def main() -> None:
    assert_type(plain.using(key="k").submit(order_id=1).result(), str)
    assert_type(await awaited.asubmit(1), Job[float])
    assert_type(await awaited(1), float)
    assert_type(ledger.submit_many([plain.request(1)]), list[Job[str]])
    ledger.ref("other").submit(anything=1)
    plain.submit(order_id="1")  # wrong
    plain.using(key="k").request()  # wrong
    await awaited.asubmit(1, extra=2)  # wrong
    plain.using(dealy=1)  # wrong

def waits() -> None:
    run = current_run()
    assert_type(run.call("a", plain.request(1)), str)
    assert_type(run.call("a", awaited.using(key="k").request(1)), float)
    assert_type(run.gather("a", (plain.request(n) for n in range(3))), list[str])
    assert_type(run.gather("a", [label.request(Row(1))]), list[str])
    ends = run.gather("a", [plain.request(1)], return_exceptions=True)
    assert_type(ends, list[str | JobFailed | JobCancelled])
    assert_type(run.receive("a", "b", timeout=timedelta(days=3), returns=Row), Row)
    assert_type(run.receive("a", timeout=datetime.max, returns=list[Row]), list[Row])
    assert_type(run.receive("a", timeout=None), Any)
    either: Row | None = run.receive("a", returns=Row | None)
    run.sleep("a", 1.5)
    job = plain.find(event_id="e")
    assert_type(job, Job[str])
    assert_type(job.send("a", Row(1), event_id="e"), str)
    assert_type(plain.using(depends_on=[job, awaited.submit(1), 7]).submit(1), Job[str])
    assert_type(next(job.stream()).step, str | None)
    run.call("a", plain)  # wrong
    run.call("a", plain.submit(1))  # wrong
    run.gather("a", plain.request(1))  # wrong
    run.sleep("a", "1 day")  # wrong
    run.receive("a", timeout="1 day")  # wrong
    plain.find(event_id=7)  # wrong
    job.send(Row(1))  # wrong
    plain.using(depends_on=job)  # wrong
    plain.using(depends_on=[plain.request(1)])  # wrong

async def awaits() -> None:
    run = current_run()
    assert_type(await run.acall("a", awaited.request(1)), float)
    assert_type(await run.agather("a", [plain.request(1)]), list[str])
    ends = await run.agather("a", [plain.request(1)], return_exceptions=True)
    assert_type(ends, list[str | JobFailed | JobCancelled])
    assert_type(await run.areceive("a", returns=Row), Row)
    assert_type(await (await awaited.afind(event_id="e")).asend("a"), str)
    await run.asleep("a", timedelta(days=1))
    run.asleep("a", 1)  # wrong
"""


def test_a_type_checker_sees_the_parameters_and_the_result(tmp_path):
    (tmp_path / "app.py").write_text(TYPED)
    # From the project's folder, whose cache `make check` has filled.
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", tmp_path / "app.py"],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    found = set(map(int, re.findall(r"app\.py:(\d+): error:", checked.stdout)))
    wrong = {n for n, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# wrong")}
    assert found == wrong, checked.stdout + checked.stderr


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")
def test_an_unquoted_annotation_may_name_what_comes_later():
    ledger = Ledger()

    @ledger.middleware
    def around(run: OnlyForMypy):  # noqa: F821
        yield

    @ledger.lifespan
    def clients() -> OnlyForMypy:  # noqa: F821
        yield

    @ledger.task
    def ship(parcel: Parcel): ...  # noqa: F821

    class Parcel(BaseModel):
        grams: int

    assert ship.request(Parcel(grams=1))
    with pytest.raises(InvalidRequest, match="parcel"):
        ship.request("tea")
