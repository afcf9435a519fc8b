"""A job's stream as server-sent events."""

import asyncio
import logging
import re
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from jobledger.checks import MAX_ID
from jobledger.errors import InvalidRequest, ResultTimeout
from jobledger.job import Job

log = logging.getLogger("jobledger.api")

# Proxies cut a connection that stays silent.
KEEP_ALIVE_SECONDS = 15.0

# The stream breaks off when one of these returns.
Ends = Iterable[Callable[[], Coroutine[Any, Any, object]]]


async def stream_response(job: Job[Any], last_id: str | None, ends: Ends) -> Response:
    if last_id and not re.fullmatch("[0-9]{1,18}", last_id):
        raise InvalidRequest("Last-Event-ID must be the id of an event of this stream")
    # Raise for an unknown job while the HTTP status can still say so. Reading past the stream's
    # end is cheaper than a snapshot, since all clients' reads share one statement.
    with suppress(ResultTimeout):
        await anext(job.astream(MAX_ID, timeout=0), None)
    return _EventStream(job, int(last_id) if last_id else None, ends)


class _EventStream(StreamingResponse):
    """A stream that breaks off has no `end` event, so its client comes back for the rest."""

    def __init__(self, job: Job[Any], after: int | None, ends: Ends) -> None:
        headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
        super().__init__((), headers=headers, media_type="text/event-stream")
        self._job, self._after, self._ends = job, after, ends

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(body: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def send_events() -> None:
            try:
                async for cursor, generation, value, step, repeat in self._job.astream(self._after):
                    origin = {} if step is None else {"step": step, "repeat": repeat}
                    data = to_json({"generation": generation, "value": value, **origin})
                    await write(b"id: %d\ndata: %b\n\n" % (cursor, data))
                # The job is pending again if it has just been retried.
                with suppress(ResultTimeout):
                    end = await self._job._await_end(timeout=0)
                    result = from_json(end.result or "null")
                    data = to_json({"state": end.state, "result": result, "error": end.error})
                    await write(b"event: end\ndata: %b\n\n" % data)
            except Exception as error:
                log.warning("the stream of job %s broke off: %r", self._job.id, error)

        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        waits = send_events(), wait_for_disconnect(), *(end() for end in self._ends)
        tasks = [asyncio.create_task(each) for each in waits]
        try:
            with suppress(OSError):
                while not any(task.done() for task in tasks):
                    await write(b":\n\n")
                    await asyncio.wait(
                        tasks, timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED
                    )
        finally:
            for task in tasks:
                task.cancel()
        with suppress(OSError):
            await write(b"", more=False)
