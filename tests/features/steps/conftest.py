import pytest

from jobledger import Fail, current_run, testing


@pytest.fixture
def run_all(ledger):
    """Runs what is due, and gives each run's task and outcome."""

    def run_all(**options):
        runs = testing.drain(ledger, raise_errors=False, **options)
        return [(ran.task, ran.outcome) for ran in runs]

    return run_all


@pytest.fixture
def double(ledger):
    """It fails for the numbers in `double.broken`."""

    @ledger.task
    def double(n: int) -> int:
        double.calls.append(n)
        if n in double.broken:
            raise Fail(f"cannot double {n}")
        return 2 * n

    double.calls, double.broken = [], set()
    return double


@pytest.fixture
def total(ledger, double):
    @ledger.task
    def total(numbers: list[int]) -> int:
        return sum(current_run().gather("doubles", map(double.request, numbers)))

    return total


@pytest.fixture
def states(sql):
    return lambda: [row.state for row in sql("select state from jobs order by id")]
