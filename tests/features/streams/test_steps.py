"""Chunks name their step, so that a reader who follows the manual gets each turn's text once."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from jobledger import current_run
from jobledger.testing import drain
from tests.manual.pages import DOCS


@pytest.fixture(scope="module")
def read():
    rule = re.search(
        r"^def read\(.*?\n(?=\n\n|```)", (DOCS / "guides/streams.md").read_text(), re.S | re.M
    )
    exec(rule[0], names := {})
    return lambda job: "".join(names["read"](job.stream()))


@pytest.mark.parametrize("isolation", ["none", "process"])
def test_each_turn_comes_once(ledger, read, isolation):
    def say(text, breaks=False):
        for letter in text:
            current_run().emit(letter)
            if breaks:
                raise ConnectionError

    @ledger.task(backoff=0, **({} if isolation == "none" else {"isolation": isolation}))
    def talk():
        run = current_run()
        run.emit(">")
        run.step("turn 1", say, "ab")
        run.sleep("pause", 0.01)
        run.step("turn 2", say, "cd", run.attempt == 1)
        for text in "XY", "ZZ", "ef":
            with suppress(ConnectionError):
                run.step("turn 3", say, text, text.isupper())
                break
        run.receive("go on")
        run.step("turn 4", say, "gh")

    job = talk.submit()
    with ledger.relay():
        next(chunk for chunk in job.stream(timeout=30) if chunk.value == "f")
        job.send("go on")
        job.result(30)
    assert read(job) == ">abcdefgh"
    repeats = [chunk.repeat for chunk in job.stream() if chunk.step == "turn 3"]
    assert repeats == [0, 1, 2, 2]


def test_a_chunk_has_the_innermost_step_of_its_own_task(ledger):
    async def say(name):
        await asyncio.sleep(0)
        await current_run().aemit(name)

    async def outer():
        await current_run().astep("inner", say, "inner")
        await say("outer")

    @ledger.task
    async def talk():
        run = current_run()
        await asyncio.gather(run.astep("outer", outer), run.astep("b\x1e", say, "b\x1e"), say(None))

    job = talk.submit()
    drain(ledger)
    assert {chunk.value: chunk.step for chunk in job.stream()} == {
        name: name for name in ("inner", "outer", "b\x1e", None)
    }


def test_a_librarys_thread_emits_under_the_step_that_called_it(ledger):
    def call_back(emit):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(emit, range(8)))

    @ledger.task
    def talk():
        run = current_run()
        run.step("turn", call_back, run.emit)
        call_back(run.emit)

    job = talk.submit()
    ledger.relay().run(until_idle=True)
    chunks = list(job.stream())
    assert [chunk.step for chunk in chunks] == ["turn"] * 8 + [None] * 8
    assert {chunk.repeat for chunk in chunks} == {0}
