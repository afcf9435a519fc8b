"""The workflows that `workflows` times. Relays serve them beside the usual workload."""

import time

from benchmarks.workload import ledger
from jobledger import current_run


@ledger.task
def child(n: int, text: str) -> int:
    return n


@ledger.task
async def async_child(n: int, text: str) -> int:
    return n


@ledger.task
def parent(n: int, text: str) -> int:
    return sum(current_run().gather("children", [child.request(each, text) for each in range(n)]))


@ledger.task
async def async_parent(n: int, text: str) -> int:
    requests = [async_child.request(each, text) for each in range(n)]
    return sum(await current_run().agather("children", requests))


@ledger.task
async def suspend(n: int, text: str) -> None:
    await current_run().areceive("go", timeout=86400 if n % 2 else None)


@ledger.task
def receive(steps: int) -> tuple[float, float]:
    """Returns the time from the send to the line after the wait, and that of the steps."""
    run, began = current_run(), time.perf_counter()
    for n in range(steps):
        run.step(f"step {n}", len, "text")
    replayed = time.perf_counter() - began
    sent = run.receive("go")
    return time.time() - sent, replayed


@ledger.task
async def async_receive(steps: int) -> tuple[float, float]:
    run, began = current_run(), time.perf_counter()
    for n in range(steps):
        await run.astep(f"step {n}", len, "text")
    replayed = time.perf_counter() - began
    sent = await run.areceive("go")
    return time.time() - sent, replayed
