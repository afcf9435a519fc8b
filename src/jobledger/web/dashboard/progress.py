"""Work that may be long. Its page is sent piece by piece, and so shows how far it has come."""

import logging
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, wait
from contextvars import copy_context
from threading import Event, Thread
from typing import Any

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from jobledger.errors import LedgerError
from jobledger.web.dashboard.rendering import HEADERS

log = logging.getLogger("jobledger.api")

STEP_SECONDS = 0.5
# A host that cannot stream through ASGI puts a list in the scope under this name. It then finds the
# ProgressResponse there, unsent.
UNSENT = "jobledger.unsent"


class _Abandoned(Exception):
    pass


class Work:
    """Calls the function with this object, in a thread that acts for the same operator.

    Work that `is_long` starts only once its first step is shown, so that it cannot delay the page.
    """

    def __init__(
        self, function: Callable[["Work"], Any], doing: str = "Searching", is_long: bool = False
    ) -> None:
        self.abandoned = Event()
        self._doing, self._progress = doing, (doing, 0.0)
        self._outcome: Future[Any] = Future()
        self._thread = Thread(target=copy_context().run, args=(self._run, function), daemon=True)
        self._is_put_off = is_long
        if not is_long:
            self._thread.start()

    def _run(self, function: Callable[["Work"], Any]) -> None:
        try:
            self._outcome.set_result(function(self))
        except Exception as error:
            if self.abandoned.is_set() and not isinstance(error, _Abandoned):
                log.error("the dashboard's work failed after its page was closed: %r", error)
            self._outcome.set_exception(error)

    def on_search(self, share: float) -> None:
        """Note the progress, or stop the search if the operator has left the page."""
        if self.abandoned.is_set():
            raise _Abandoned
        self._progress = self._doing, share

    def on_progress(self, done: int, total: int) -> None:
        """Note the progress. A repair goes on even if the operator has left the page."""
        self._progress = f"{done:,} of {total:,} jobs", done / max(total, 1)

    def ends_within(self, seconds: float) -> bool:
        return not self._is_put_off and bool(wait([self._outcome], seconds).done)

    def steps(self) -> Iterator[tuple[str, float]]:
        """Yield what it is doing and the share that is done, until it ends."""
        while not self._outcome.done():
            yield self._progress
            if self._is_put_off:
                self._is_put_off = False
                self._thread.start()
            self.ends_within(STEP_SECONDS)

    def result(self) -> Any:
        return self._outcome.result()

    def error(self) -> str | None:
        error = self._outcome.exception()
        return str(error) if isinstance(error, LedgerError) else None


class ProgressResponse(StreamingResponse):
    def __init__(self, work: Work, pieces: Iterator[str]) -> None:
        # Without this header, nginx buffers the whole page.
        super().__init__(pieces, 200, HEADERS | {"X-Accel-Buffering": "no"}, "text/html")
        self._work, self._pieces = work, pieces

    def pieces(self) -> Iterator[str]:
        try:
            yield from self._pieces
        finally:
            self._work.abandoned.set()

    async def apieces(self) -> AsyncIterator[Any]:
        try:
            async for piece in self.body_iterator:
                yield piece
        finally:
            self._work.abandoned.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if UNSENT in scope:
            scope[UNSENT].append(self)
            return
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._work.abandoned.set()
