"""Features in pairs: each kind of task with each way to submit it, and those ways with each other.

JOBLEDGER_BENCH_ONLY names the rows to run, separated by commas.
"""

import os
from itertools import combinations

from benchmarks import bench, workload
from benchmarks import pairs_app as app
from benchmarks.workload import TEXT, Line, ledger, on_coroutine

# Each kind of task, how many jobs a drain has, and how many jobs are done for each of those.
TASKS = {
    "coroutine": (on_coroutine, 15_000, 1),
    "bulk task": (app.in_bulk, 15_000, 1),
    "global limit": (workload.limited, 10_000, 1),
    "isolated": (workload.in_child, 3000, 1),
    "five steps": (workload.five_async_steps, 3000, 1),
    "run.db": (workload.insert_row, 1000, 1),
    "wait": (app.call_child, 3000, 2),
    "isolated wait": (app.isolated_call_child, 1000, 2),
}
# The options of job number `n`. `first` is a job that was submitted before them all.
WAYS = {
    "plain": lambda n, first: {},
    "key": lambda n, first: {"key": f"customer-{n % 701}"},
    "group": lambda n, first: {"group": f"tenant-{n % 53}"},
    "batch": lambda n, first: {},
    "depends_on": lambda n, first: {"depends_on": [first]},
    "priority": lambda n, first: {"priority": n % 7},
}


def rates(kind: str, *ways: str) -> tuple[float, float]:
    """Of the submit, with the requests built, and of the drain."""
    task, count, jobs_each = TASKS[kind]
    bench.reset()
    first = on_coroutine.submit(0, TEXT).id

    def request(n: int):
        options = {name: value for way in ways for name, value in WAYS[way](n, first).items()}
        ref = task.using(**options) if options else task
        return ref.request(Line(n, TEXT)) if task is app.in_bulk else ref.request(n, TEXT)

    fill = ledger.batch("pairs").add if "batch" in ways else bench.fill
    submitted = bench.rate(count, lambda: fill(map(request, range(count))))
    return submitted, bench.drain(count * jobs_each + 1, app="pairs_app") / jobs_each


def print_row(name: str, cells: list[str]) -> None:
    print(f"{name:<24}" + "".join(f"{cell:>12}" for cell in cells), flush=True)


def main() -> None:
    only = os.environ.get("JOBLEDGER_BENCH_ONLY", ",".join([*TASKS, "ways"])).split(",")
    print_row("jobs/s", list(WAYS))
    for kind in filter(only.__contains__, TASKS):
        submitted, drained = zip(*(rates(kind, way) for way in WAYS), strict=True)
        print_row(f"{kind}, submitted", [f"{rate:,.0f}" for rate in submitted])
        print_row(f"{kind}, drained", [f"{rate:,.0f}" for rate in drained])
    if "ways" in only:
        print_row("coroutines with", ["submitted", "drained"])
        for ways in combinations(list(WAYS)[1:], 2):
            print_row(" and ".join(ways), [f"{rate:,.0f}" for rate in rates("coroutine", *ways)])
