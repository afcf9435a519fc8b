import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobledger import (
    InvalidRequest,
    JobFailed,
    JobNotFound,
    LedgerError,
    ResultTimeout,
    RunReplaced,
    current_run,
)


def test_chunks_show_at_once_and_resume_from_a_cursor(ledger):
    go_on = threading.Event()
    values = ["a\x1eb", {"z": 2**70, "a": 1e22}, None]

    @ledger.task
    def talk():
        run = current_run()
        run.progress(1, 3)
        run.emit(values[0])
        go_on.wait(20)
        for value in values[1:]:
            run.emit(value)
        run.progress(3)

    job = talk.submit()
    assert job.snapshot().progress is None
    with ledger.relay():
        first = next(job.stream())
        assert (job.snapshot().state, job.snapshot().progress) == ("pending", (1, 3, 1))
        go_on.set()
        rest = list(job.stream(after=first.cursor))
    assert repr([chunk.value for chunk in [first, *rest]]) == repr(values)
    assert job.snapshot().progress == (3, None, 1)
    assert list(job.stream(after=rest[-1].cursor)) == []


def test_a_rerun_has_a_higher_generation(ledger):
    @ledger.task(backoff=0, max_attempts=2)
    async def flaky():
        await current_run().aemit(current_run().attempt)
        raise ValueError

    async def read():
        job = await flaky.asubmit()
        async with ledger.relay():
            return [tuple(chunk) async for chunk in job.astream()]

    assert asyncio.run(read()) == [(1, 1, 1, None, 0), (2, 2, 2, None, 0)]


def test_a_live_reader_misses_nothing_of_racing_emits(ledger):
    @ledger.task
    def race():
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(current_run().emit, range(150)))

    job = race.submit()
    with ledger.relay():
        chunks = list(job.stream())
    assert [chunk.cursor for chunk in chunks] == list(range(1, 151))
    assert sorted(chunk.value for chunk in chunks) == list(range(150))


def test_a_stream_longer_than_a_page_is_read_whole(ledger):
    @ledger.task
    def large():
        for n in range(4):
            current_run().emit(str(n) * 3_000_000)

    job = large.submit()
    ledger.relay().run(until_idle=True)
    assert [chunk.value[0] for chunk in job.stream()] == list("0123")


def test_a_run_that_is_over_cannot_write(ledger):
    runs = []

    @ledger.task
    def leak():
        runs.append(current_run())

    job = leak.submit()
    ledger.relay().run(until_idle=True)
    with pytest.raises(RunReplaced):
        runs[0].emit(1)
    with pytest.raises(RunReplaced):
        runs[0].progress(1)
    assert (list(job.stream()), job.snapshot().progress) == ([], None)


@pytest.mark.parametrize("nearly_full", ["chunks = 999999", "bytes = 64 * 1024 * 1024 - 1"])
def test_a_full_stream_refuses_chunks_but_not_progress(ledger, sql, nearly_full):
    @ledger.task(max_attempts=1)
    def flood():
        run = current_run()
        run.progress(0)
        sql(f"update _stream set {nearly_full}")
        run.emit(1)
        run.progress(1)
        run.emit(2)

    job = flood.submit()
    ledger.relay().run(until_idle=True)
    with pytest.raises(JobFailed, match="is full"):
        job.result(0)
    assert [chunk.value for chunk in job.stream()] == [1]
    assert job.snapshot().progress.done == 1


def test_a_reader_never_waits_in_vain(ledger, connect):
    with pytest.raises(JobNotFound):
        next(ledger.job(99).stream())
    with pytest.raises(LedgerError, match="commit first"):
        next(ledger.ref("t").using(tx=connect()).submit().stream())
    job = ledger.ref("t").submit()
    with pytest.raises(ResultTimeout):
        next(job.stream(timeout=0))
    with pytest.raises(InvalidRequest, match="after"):
        next(job.stream(after="1"))
