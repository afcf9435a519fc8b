import pytest

from jobledger.testing import postgres


@pytest.fixture(scope="session")
def postgres_url():
    with postgres.postgres_url() as url:
        yield url
