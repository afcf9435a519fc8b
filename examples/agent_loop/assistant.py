"""An agent that calls tools in parallel, asks a person before it spends money, and streams."""

import asyncio
from collections.abc import AsyncIterator
from datetime import timedelta

import click
from pydantic import BaseModel

from jobledger import Fail, Ledger, WaitTimeout, current_run

ledger = Ledger()

MAX_TURNS = 20


class ToolCall(BaseModel):
    tool: str
    argument: str


class Message(BaseModel):
    role: str
    text: str
    calls: list[ToolCall] = []


async def model(messages: list[Message]) -> AsyncIterator[str | ToolCall]:
    """Stands in for a language model: it looks up each city, books the cheapest, and reports."""
    cities = messages[0].text.split()
    turn = sum(message.role == "assistant" for message in messages)
    if turn == 0:
        text, calls = "Let me look.", [ToolCall(tool="fare", argument=city) for city in cities]
    elif turn == 1:
        fares = zip((message.text for message in messages[2:]), cities, strict=True)
        _, city = min((int(fare), city) for fare, city in fares if fare.isdigit())
        text, calls = f"{city} is cheapest.", [ToolCall(tool="book", argument=city)]
    else:
        text, calls = f"The booking: {messages[-1].text}.", []
    for word in text.split():
        await asyncio.sleep(0.01)
        yield f"{word} "
    for call in calls:
        yield call


@ledger.task
async def fare(city: str) -> str:
    if city == "Atlantis":
        raise Fail("no flights")
    return str(40 * len(city))


@ledger.task(on_crash="hold")
async def book(city: str) -> str:
    return f"a seat to {city}"


TOOLS = {"fare": fare, "book": book}
NEEDS_APPROVAL = {"book"}


async def take_turn(messages: list[Message]) -> Message:
    reply = Message(role="assistant", text="")
    # So that a rerun replaces the turn's text even if it then has none.
    await current_run().aemit("")
    async for part in model(messages):
        if isinstance(part, ToolCall):
            reply.calls.append(part)
        else:
            reply.text += part
            await current_run().aemit(part)
    return reply


async def is_approved(name: str, call: ToolCall) -> bool:
    """Each question has a signal of its own, so that no answer can count for another."""
    run = current_run()
    await run.astep(f"ask {name}", run.aemit, {"signal": name, **call.model_dump()})
    try:
        return await run.areceive(name, timeout=timedelta(days=1), returns=bool)
    except WaitTimeout:
        return False


@ledger.task(timeout=600)
async def answer(question: str) -> str:
    run = current_run()
    # Each run builds this again, from what the steps and waits have recorded.
    messages = [Message(role="user", text=question)]
    for turn in range(1, MAX_TURNS + 1):
        reply = await run.astep(f"turn {turn}", take_turn, messages)
        messages.append(reply)
        if not reply.calls:
            return reply.text.strip()
        allowed = {
            number: TOOLS[call.tool].request(call.argument)
            for number, call in enumerate(reply.calls)
            if call.tool not in NEEDS_APPROVAL
            or await is_approved(f"approval {turn}.{number}", call)
        }
        ends = await run.agather(f"tools {turn}", allowed.values(), return_exceptions=True)
        results = dict(zip(allowed, map(str, ends), strict=True))
        for number in range(len(reply.calls)):
            messages.append(Message(role="tool", text=results.get(number, "not approved")))
    raise Fail(f"no answer after {MAX_TURNS} turns")


@click.command()
@click.argument("cities", nargs=-1, required=True)
def main(cities: tuple[str, ...]) -> None:
    job = answer.submit(" ".join(cities))
    last = None
    for chunk in job.stream():
        if last and chunk.step != last.step:
            click.echo()
        elif last and (chunk.generation, chunk.repeat) != (last.generation, last.repeat):
            # The step has started over, so its line is wiped.
            click.echo("\r\x1b[K", nl=False)
        last, value = chunk, chunk.value
        if isinstance(value, str):
            click.echo(value, nl=False)
        else:
            job.send(value["signal"], click.confirm(f"May I {value['tool']} {value['argument']}?"))
    click.echo()
    job.result()


if __name__ == "__main__":
    main()
