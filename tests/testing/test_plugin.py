import asyncio
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from jobledger import InvalidRequest, LedgerError, current_run
from jobledger.testing import StandInRun, assert_submitted, asubmitted
from tests.fixtures.hosts import engine_at

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
PLUGIN = PROJECT["entry-points"]["pytest11"]["jobledger"]

SHOP = """
from jobledger import Ledger
ledger = Ledger()

@ledger.task(isolation="process")
def double(n: int) -> int:
    return 2 * n
"""
TESTS = """
import sys
import pytest

def test_the_plugin_alone_imports_nothing():
    assert not {"psycopg", "sqlalchemy", "pydantic", "jobledger.ledger"} & set(sys.modules)

@pytest.mark.parametrize("relay", [False, True])
def test_each_starts_empty(jobledger_ledger, relay):
    from jobledger.testing import drain
    import shop
    job = shop.double.submit(2)
    shop.ledger.relay().run(until_idle=True) if relay else drain(shop.ledger)
    assert (job.id, job.result(0)) == (1, 4)
    print("\\nschema", shop.ledger.schema)

def test_the_ledger_is_given_back():
    import shop
    assert shop.ledger.schema == "jobledger"
    with pytest.raises(Exception, match="no database is configured"):
        shop.double.submit(2)
"""
FROZEN_SHOP = """
from __future__ import annotations
import dataclasses
from datetime import UTC, date, datetime
from sqlalchemy import text
from jobledger import Ledger, current_run
ledger = Ledger()

@dataclasses.dataclass
class Trip:
    days: list[date]

# These annotations are read at the first submit, under freezegun. The next holds the real class.
def age(since: datetime, trip: Trip, until=None) -> datetime:
    echo = text("select cast(:at as timestamptz)")
    return current_run().db.scalar(echo, {"at": datetime.now(UTC)})
age.__annotations__["until"] = datetime | None
age = ledger.task(age)
"""
FROZEN_TESTS = """
import datetime as dt
import freezegun, pytest, time_machine

@pytest.fixture(params=["freezegun 2020", None, "freezegun 2040", "time-machine 2020", None])
def now(request, jobledger_app):
    if request.param is None:
        yield None
        return
    tool, year = request.param.split()
    now = dt.datetime(int(year), 1, 1, tzinfo=dt.UTC)
    freeze = freezegun.freeze_time if tool == "freezegun" else time_machine.travel
    with freeze(now, tick=False):
        yield now

def test_a_job(now, jobledger_ledger):
    from jobledger.testing import advance, drain
    from shop import Trip, age, ledger
    arguments = dt.datetime.now(dt.UTC), Trip([dt.date.today()]), dt.datetime.now(dt.UTC)
    job = age.using(delay=60).submit(*arguments)
    with pytest.raises(TimeoutError):
        job.result(0.01)
    advance(ledger, 60)
    drain(ledger)
    with ledger.relay():
        results = {job.result(0), age.submit(*arguments).result(20)}
    assert now is None or results == {now}
"""


@pytest.fixture
def run_suite(tmp_path, postgres_url):
    def run_suite(files):
        for name, content in files.items():
            (tmp_path / name).write_text(content)
        settings = {"JOBLEDGER_TEST_URL": postgres_url, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(
            [sys.executable, "-m", "pytest", "-qs", "-p", PLUGIN],
            cwd=tmp_path,
            env=os.environ | settings | {"JOBLEDGER_URL": "", "PYTEST_ADDOPTS": ""},
            capture_output=True,
            text=True,
            timeout=80,
        )

    return run_suite


def test_frozen_time_and_the_manuals_setting_beside_pytests_own(run_suite):
    manual = (Path(__file__).parents[2] / "docs/guides/testing.md").read_text()
    setting = manual.split("```toml")[1].split("```")[0]
    project = f'[tool.pytest.ini_options]\naddopts = "-ra"\n{setting}'
    done = run_suite(
        {"shop.py": FROZEN_SHOP, "test_shop.py": FROZEN_TESTS, "pyproject.toml": project}
    )
    assert "5 passed" in done.stdout, done.stdout + done.stderr


def test_a_users_suite(run_suite, sql):
    ini = "[pytest]\njobledger_app = shop:ledger\n"
    done = run_suite({"shop.py": SHOP, "test_shop.py": TESTS, "pytest.ini": ini})
    assert "4 passed" in done.stdout, done.stdout + done.stderr
    schemas = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("schema ")]
    assert len(set(schemas)) == 2
    assert sql("select 1 from pg_namespace where nspname = any(%s)", schemas) == []


def test_a_failed_assertion_lists_what_it_found(ledger):
    with pytest.raises(AssertionError, match="holds no job"):
        assert_submitted(ledger, "charge")
    ledger.ref("charge").using(key="a").submit(order=1, cents=5)
    ledger.ref("mail").submit(to="x")
    assert assert_submitted(ledger, "charge", {"order": 1}, key="a")[0].args["cents"] == 5
    assert_submitted(ledger, "charge", key="b", times=0)
    with pytest.raises(AssertionError) as failure:
        assert_submitted(ledger, "charge", {"order": 2})
    assert "charge {'order': 1, 'cents': 5}" in str(failure.value)
    assert "mail {'to': 'x'}" in str(failure.value)
    with pytest.raises(InvalidRequest, match="as a dict"):
        assert_submitted(ledger, "charge", order=1)


def test_a_stand_in_run(ledger, postgres_url):
    @ledger.task
    def handler():
        run = current_run()
        run.emit(run.step("paid", lambda: 1 / 0) + run.step("sent", lambda: run.attempt))
        run.progress(1, 2)
        ledger.ref("next").submit()

    @ledger.task
    async def awaited():
        await ledger.ref("later").asubmit(n=await current_run().astep("n", lambda: 3))

    with Session(engine_at(postgres_url)) as db:
        with StandInRun(session=db, attempt=3, steps={"paid": 10}) as run:
            handler()
        assert (run.emitted, run.progressed, run.steps["sent"]) == ([13], [(1, 2)], 3)
        assert_submitted(ledger, "next", tx=db)
    with StandInRun(steps={"paid": 0}), pytest.raises(LedgerError, match="session="):
        handler()

    async def main():
        async with AsyncSession(engine_at(postgres_url, "asyncpg", True)) as db:
            with StandInRun(session=db):
                await awaited()
            return await asubmitted(ledger, tx=db)

    assert [job.args for job in asyncio.run(main())] == [{"n": 3}]
    with pytest.raises(LedgerError, match="only in a handler"):
        current_run()
