"""A chat backend: a new message replaces the running reply, and tokens stream to the client.

    jobledger migrate
    uvicorn chat:app --port 8000
    curl -N localhost:8000/chats/7 -d '{"id": "m1", "text": "tell me a long story"}'

The reply is a job, so it outlives the connection: sending the same message again, with the header
Last-Event-ID, gives the rest of the same reply. A real app checks here whose chat it is.
"""

import asyncio
import json
import os
from contextlib import asynccontextmanager

from pydantic import BaseModel, Field
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from jobledger import EventConflict, Ledger, current_run

ledger = Ledger(schema=os.environ.get("JOBLEDGER_SCHEMA", "jobledger"))


class Message(BaseModel):
    id: str = Field(min_length=1, max_length=100)
    text: str = Field(max_length=10_000)


async def generate(prompt):
    """Stands in for a language model."""
    for word in f"You said: {prompt}".split():
        await asyncio.sleep(0.05)
        yield f"{word} "


@ledger.task(timeout=600, max_attempts=3)
async def reply(text: str) -> str:
    tokens = []
    async for token in generate(text):
        tokens.append(token)
        await current_run().aemit(token)
    return "".join(tokens)


async def send_message(request):
    chat = request.path_params["chat"]
    try:
        message = Message.model_validate_json(await request.body())
        after = int(request.headers.get("last-event-id", 0))
        job = await reply.using(
            key=f"chat:{chat}", on_busy="replace", event_id=f"{chat}:{message.id}"
        ).asubmit(message.text)
    except (ValueError, EventConflict) as error:
        return JSONResponse({"error": str(error)}, 400)

    async def events():
        async for chunk in job.astream(after):
            # A higher generation means that the reply has started over, after a crash.
            data = {"generation": chunk.generation, "token": chunk.value}
            yield f"id: {chunk.cursor}\ndata: {json.dumps(data)}\n\n"
        yield f"event: end\ndata: {json.dumps({'state': (await job.asnapshot()).state})}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


@asynccontextmanager
async def lifespan(_):
    async with ledger.relay():
        yield


app = Starlette(
    routes=[Route("/chats/{chat:int}", send_message, methods=["POST"])], lifespan=lifespan
)
