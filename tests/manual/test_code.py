"""Runs each page's Python and SQL blocks, in order, as a reader would paste them."""

import base64
import re
import subprocess
import sys
import uuid
from types import ModuleType

import psycopg
import pytest
from sqlalchemy import Engine, make_url

from jobledger import Ledger
from tests.manual.pages import PAGES, README, TUTORIAL, blocks

# tests/manual/test_runbook.py runs their SQL, on a ledger that has the troubles in question.
SQL_RUN_ELSEWHERE = {"operating.md", "runbook.md"}


def code_of(page):
    if page.name == "django.md":  # tests/manual/test_django_page.py makes a project of it.
        return []
    languages = ["python"] if page.name in SQL_RUN_ELSEWHERE else ["python", "sql"]
    return [block for block in blocks(page) if block.language in languages]


def promised_output(page):
    return re.findall(r"# prints: (.+)", page.read_text())


@pytest.fixture(scope="module")
def database_url(postgres_url):
    """A database of its own, since the pages use the default schema."""
    name = f"manual_{uuid.uuid4().hex[:12]}"
    with psycopg.connect(postgres_url, autocommit=True) as server:
        server.execute(f"create database {name}")
        yield make_url(postgres_url).set(database=name).render_as_string(hide_password=False)
        server.execute(f"drop database {name} with (force)")


@pytest.fixture
def database(database_url, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JOBLEDGER_URL", database_url)
    monkeypatch.setenv("JOBLEDGER_TOKEN", uuid.uuid4().hex)
    monkeypatch.setenv("WEBHOOK_SECRET", "whsec_" + base64.b64encode(bytes(32)).decode())
    with psycopg.connect(database_url, autocommit=True) as connection:
        connection.execute("drop schema if exists jobledger, public cascade; create schema public")
        yield connection


@pytest.fixture
def reader(database, monkeypatch):
    """The module that a page's blocks are pasted into."""
    module = ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    yield vars(module)
    for value in vars(module).values():
        if isinstance(value, Ledger):
            value.close()
        elif isinstance(value, Engine):
            value.dispose()


def test_the_readme_s_program(database, tmp_path):
    (program,) = code_of(README)
    (tmp_path / "shop.py").write_text(program.code)
    ran = subprocess.run([sys.executable, "shop.py"], capture_output=True, text=True, timeout=60)
    assert (ran.returncode, ran.stderr, ran.stdout.splitlines()) == (0, "", promised_output(README))
    assert database.execute("select * from orders").fetchall() == [(1, True)]


# test_tutorial.py follows the tutorial, whose blocks are several files.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page) and page != TUTORIAL], ids=lambda p: p.name
)
def test_a_page_s_code(page, database, reader, capsys, monkeypatch, new_database):
    if page.name == "databases.md":
        url = new_database().replace("postgresql:", "postgresql+psycopg:")
        monkeypatch.setenv("EU_DATABASE_URL", url)
    for block in code_of(page):
        if block.language == "sql":
            database.execute(block.code)
            continue
        # Padded, so that a traceback points into the page.
        code = compile("\n" * block.line + block.code, page, "exec")
        if not block.code.startswith("# Fragment: "):
            exec(code, reader)

    if database.execute("select from jobledger.jobs where state = 'pending'").rowcount:
        reader["ledger"].relay().run(until_idle=True)
    errors = database.execute("select error from jobledger.runs where error is not null")
    assert errors.fetchall() == []
    printed = capsys.readouterr().out.splitlines()
    assert [line for line in promised_output(page) if line not in printed] == []
