"""The tasks that only `pairs` runs. Relays serve them beside the usual workload."""

from benchmarks.workflow_app import async_child
from benchmarks.workload import Line, ledger
from jobledger import current_run


@ledger.bulk_task
def in_bulk(lines: list[Line]) -> None:
    pass


@ledger.task
async def call_child(n: int, text: str) -> int:
    return await current_run().acall("child", async_child.request(n, text))


@ledger.task(isolation="process")
def isolated_call_child(n: int, text: str) -> int:
    return current_run().call("child", async_child.request(n, text))
