"""examples/agent_loop."""

import asyncio
from datetime import timedelta

import pytest
from click.testing import CliRunner

from jobledger import Retry
from jobledger.testing import advance, drain


@pytest.fixture
def assistant(load_example, postgres_url):
    return load_example("agent_loop/assistant.py", postgres_url)


def test_each_turn_is_shown_once_though_the_model_breaks_off(assistant, monkeypatch):
    model, turns = assistant.model, []

    async def flaky(messages):
        turns.append(len(messages))
        async for part in model(messages):
            yield part
            if len(turns) == 2:
                raise Retry(after=0)

    # It passes only if all three fares are looked up at once.
    together = asyncio.Barrier(3)

    @assistant.ledger.task(max_attempts=1, timeout=20)
    async def fare_together(city: str) -> str:
        await together.wait()
        return await assistant.fare(city)

    monkeypatch.setattr(assistant, "model", flaky)
    monkeypatch.setitem(assistant.TOOLS, "fare", fare_together)
    with assistant.ledger.relay():
        ran = CliRunner().invoke(assistant.main, ["Lisbon", "Oslo", "Atlantis"], "y\n", color=True)
    lines = [line.rpartition("\x1b[K")[2].strip() for line in ran.output.split("\n")]
    assert [line for line in lines if line] == [
        "Let me look.",
        "Oslo is cheapest.",
        "May I book Oslo? [y/N]: y",
        "The booking: a seat to Oslo.",
    ]
    assert (ran.exit_code, turns) == (0, [1, 5, 5, 7])


def test_nothing_is_booked_if_no_one_answers(assistant):
    job = assistant.answer.submit("Oslo")
    drain(assistant.ledger)
    assert job.snapshot().waiting_on.startswith("signal approval 2.0 until")
    advance(assistant.ledger, timedelta(days=1))
    assert [ran.result for ran in drain(assistant.ledger)] == ["The booking: not approved."]
