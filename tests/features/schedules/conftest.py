import pytest

YEARLY, HOURLY = "0 0 1 1 *", "0 * * * *"
YEARS = 3 * 366 * 86400


@pytest.fixture
def skip(sql):
    """Moves the clock by so many seconds. Unlike `advance`, it fires no slot."""
    return lambda seconds: sql("select _shift_clock(%s)", seconds)


@pytest.fixture
def fired(sql):
    return lambda: [row.args["version"] for row in sql("select args from jobs order by id")]
