"""The pytest plugin. It does nothing, and imports nothing, until a test asks for a fixture."""

import pkgutil
import sys
import tomllib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from jobledger.ledger import Ledger


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("jobledger_app", "the application's Ledger, as module:attribute")


@pytest.fixture(scope="session")
def jobledger_url() -> Iterator[str]:
    """The URL of a real Postgres. Override it to use your own test database."""
    from jobledger.testing.postgres import postgres_url

    with postgres_url() as url:
        yield url


@pytest.fixture
def jobledger_app(pytestconfig: pytest.Config) -> "Ledger":
    """The application's Ledger, which `app` in `[tool.jobledger]` names. Or override it."""
    from jobledger.ledger import Ledger

    target = pytestconfig.getini("jobledger_app") or _app_in_pyproject(pytestconfig)
    if not target and "jobledger.django.apps" in sys.modules:
        target = "jobledger.django:ledger"
    ledger = pkgutil.resolve_name(target) if target else None
    if not isinstance(ledger, Ledger):
        pytest.fail(
            f"the application is set to {target!r}, which names no Ledger; in pyproject.toml write "
            'app = "shop:ledger" under [tool.jobledger], or override the fixture jobledger_app',
            pytrace=False,
        )
    return ledger


def _app_in_pyproject(config: pytest.Config) -> str:
    # A table of our own, since pytest stops if a file has both of its two.
    for folder in (config.rootpath, *config.rootpath.parents):
        if (file := folder / "pyproject.toml").is_file():
            tools = tomllib.loads(file.read_text("utf-8")).get("tool", {})
            return str(tools.get("jobledger", {}).get("app", ""))
    return ""


@pytest.fixture
def jobledger_ledger(jobledger_app: "Ledger", request: pytest.FixtureRequest) -> Iterator["Ledger"]:
    """The application's Ledger, on an empty schema that is dropped after the test."""
    from jobledger.testing.ledgers import temporary_ledger

    if jobledger_app._store.host:
        # It is in Django's test database, which pytest-django rolls back or flushes.
        request.getfixturevalue("db")
        yield jobledger_app
        return
    with temporary_ledger(jobledger_app, request.getfixturevalue("jobledger_url")) as ledger:
        yield ledger
