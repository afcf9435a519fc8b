"""Tools for testing code that uses jobledger."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jobledger.testing.draining import Ran, aadvance, adrain, advance, drain
    from jobledger.testing.ledgers import ainside, inside, temporary_ledger
    from jobledger.testing.stand_in import StandInRun
    from jobledger.testing.submissions import (
        aassert_submitted,
        assert_submitted,
        asubmitted,
        submitted,
    )

__all__ = [
    "Ran",
    "StandInRun",
    "aadvance",
    "aassert_submitted",
    "adrain",
    "advance",
    "ainside",
    "assert_submitted",
    "asubmitted",
    "drain",
    "inside",
    "submitted",
    "temporary_ledger",
]

if not TYPE_CHECKING:
    # At first use: pytest imports this package in every project that has jobledger installed.
    def __getattr__(name: str) -> Any:
        if name in __all__:
            for home in ("ledgers", "draining", "stand_in", "submissions"):
                if found := vars(import_module(f"{__name__}.{home}")).get(name):
                    return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
