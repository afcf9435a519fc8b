import io

import pytest

from tests.commands import invoke


class Pipe(io.BytesIO):
    def seekable(self):
        return False


@pytest.fixture
def where(ledger, postgres_url):
    return ["--url", postgres_url, "--schema", ledger.schema]


@pytest.fixture
def command(where):
    return lambda *words, **options: invoke([*map(str, words), *where], **options)
