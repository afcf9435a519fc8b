import sys
from contextlib import ExitStack
from importlib.util import module_from_spec, spec_from_file_location

import pytest

from jobledger.testing import temporary_ledger
from tests.fixtures.relays import ROOT


@pytest.fixture
def load_example(monkeypatch):
    """Imports a file of `examples`, and gives its ledger a new schema in that database."""

    def load_example(path, url):
        file = ROOT / "examples" / path
        module = module_from_spec(spec := spec_from_file_location(file.stem, file))
        monkeypatch.setitem(sys.modules, file.stem, module)
        spec.loader.exec_module(module)
        undo.enter_context(temporary_ledger(module.ledger, url))
        return module

    with ExitStack() as undo:
        yield load_example
