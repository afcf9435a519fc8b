"""The pytest plugin. It does nothing, and imports nothing, until a test asks for a fixture."""

import pkgutil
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
    """The application's Ledger, from the setting of this name. Or override it."""
    from jobledger.ledger import Ledger

    target = pytestconfig.getini("jobledger_app")
    ledger = pkgutil.resolve_name(target) if target else None
    if not isinstance(ledger, Ledger):
        pytest.fail(
            f"jobledger_app is {target!r}, which names no Ledger; set it in pytest's "
            'configuration, as in jobledger_app = "shop:ledger", or override the fixture',
            pytrace=False,
        )
    return ledger


@pytest.fixture
def jobledger_ledger(jobledger_app: "Ledger", jobledger_url: str) -> Iterator["Ledger"]:
    """The application's Ledger, on an empty schema that is dropped after the test."""
    from jobledger.testing.ledgers import temporary_ledger

    with temporary_ledger(jobledger_app, jobledger_url) as ledger:
        yield ledger
