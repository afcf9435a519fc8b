import pytest


@pytest.mark.parametrize("options", [{"on_crash": "hold"}, {"global_concurrency": 5}])
def test_a_flood_of_short_jobs_starves_no_task_that_is_never_prefetched(ledger, options):
    order = []

    @ledger.task
    async def flood() -> None:
        order.append("flood")
        if len(order) == 2000:
            await careful.using(tx=None).asubmit()

    @ledger.task(**options)
    async def careful() -> None:
        order.append("careful")

    ledger.submit_many([flood.request()] * 40_000)
    ledger.relay().run(until_idle=True)
    assert order.index("careful") < 30_000


def test_queues_take_turns(ledger):
    order = []

    @ledger.task
    async def note(queue: str) -> None:
        order.append(queue)

    for queue, count in [("first", 200), ("second", 3)]:
        ledger.submit_many([note.using(queue=queue).request(queue)] * count)
    ledger.relay(concurrency=1).run(until_idle=True)
    assert order[:20].count("second") == 3


def test_priorities_hold_across_tasks(ledger):
    order = []

    @ledger.task
    async def odd(priority: int) -> None:
        order.append(priority)

    @ledger.task
    async def even(priority: int) -> None:
        order.append(priority)

    jobs = [(odd if n % 2 else even, n) for n in range(-5, 6)] + [(odd, 6), (even, 6), (odd, -9)]
    ledger.submit_many(task.using(priority=n).request(n) for task, n in jobs)
    ledger.relay(concurrency=1).run(until_idle=True)
    assert order == sorted((n for _, n in jobs), reverse=True)
