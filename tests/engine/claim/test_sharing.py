import pytest

from jobledger.relay import claimer
from tests.waiting import wait_until


@pytest.mark.parametrize("options", [{"on_crash": "hold"}, {"global_concurrency": 5}])
def test_a_flood_of_short_jobs_starves_no_task_that_is_never_prefetched(
    ledger, connect, tune, options
):
    tune(max_survey_gap=0)
    order, tx = [], connect()

    @ledger.task
    async def flood() -> None:
        order.append("flood")
        if len(order) == 2000:
            tx.commit()  # It blocks, so the flood cannot run ahead of a slow submit.

    @ledger.task(**options)
    async def careful() -> None:
        order.append("careful")

    ledger.submit_many([flood.request()] * 40_000)
    careful.using(tx=tx).submit()
    ledger.relay().run(until_idle=True)
    assert order.index("careful") < 30_000


@pytest.mark.usefixtures("keep_claimed_jobs")
def test_queues_take_turns(ledger):
    order = []

    @ledger.task
    async def note(queue: str) -> None:
        order.append(queue)

    for queue, count in [("first", 200), ("second", 3)]:
        ledger.submit_many([note.using(queue=queue).request(queue)] * count)
    ledger.relay(concurrency=1).run(until_idle=True)
    assert order[:20].count("second") == 3


@pytest.mark.usefixtures("keep_claimed_jobs")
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


@pytest.mark.parametrize("survey_always_due", [False, True])
def test_a_task_at_its_limit_holds_up_no_lower_priority(ledger, tune, survey_always_due):
    if survey_always_due:  # As where one claim takes longer than the time between surveys.
        tune(idle_poll=0, busy_poll=0)
    tune(max_survey_gap=0)
    order = []

    @ledger.task(global_rate=(1, 3600))
    async def limited() -> None:
        order.append("limited")

    @ledger.task
    async def plain() -> None:
        order.append("plain")

    ledger.submit_many([limited.using(priority=5).request()] * 2 + [plain.request()] * 3)
    with ledger.relay():
        wait_until(lambda: len(order) == 4)
    assert order == ["limited", "plain", "plain", "plain"]


def test_a_locked_job_holds_up_no_lower_priority(ledger, connect, tune):
    tune(max_survey_gap=0)

    @ledger.task
    async def urgent() -> None: ...

    @ledger.task
    async def plain() -> str:
        return "ran"

    locked, behind = urgent.using(priority=5).submit(), plain.submit()
    operator = connect()
    with operator.transaction():
        operator.execute("select cancel(%s)", [locked.id])
        with ledger.relay():
            assert behind.result(timeout=20) == "ran"


def test_a_locked_job_that_has_no_queue_does_not_make_the_relay_spin(
    ledger, sql, connect, monkeypatch, tune
):
    surveys, survey = [], claimer.survey_outbox
    monkeypatch.setattr(claimer, "survey_outbox", lambda who: surveys.append(who) or survey(who))
    tune(max_survey_gap=0)
    ((locked,),) = sql("select submit('late')")

    @ledger.task(name="late")
    async def late() -> None: ...

    operator = connect()
    with operator.transaction():
        operator.execute("select cancel(%s)", [locked])
        with ledger.relay():
            late.using(delay=1).submit().result(timeout=20)
    assert len(surveys) < 150
