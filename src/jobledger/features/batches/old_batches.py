"""Making the log of a batch that was begun on 0.1.0, which kept none.

That release stored each model with its defaults filled in, and did not record which values the
caller gave. So members and requests are compared without any value that equals today's default.
"""

from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from jobledger.db.operation import Operation, run_call
from jobledger.engine.submit.requests import Request
from jobledger.errors import InvalidRequest
from jobledger.features.batches.identity import (
    Generated,
    find_generated,
    has_defaults,
    identify,
    without_defaults,
)
from jobledger.registry import Registry


class OldBatch:
    """What one call knows of such a batch. `may_read` says whether its role can read arguments."""

    def __init__(
        self,
        registry: Registry,
        name: str,
        batch_id: str,
        *,
        lacks_log: bool,
        is_closed: bool,
        may_read: bool,
    ) -> None:
        self._registry, self._name, self._batch_id = registry, name, batch_id
        self._lacks_log, self._is_closed, self._may_read = lacks_log, is_closed, may_read
        # The fields that this call leaves to a factory. The first call will have done the same.
        self._generated: Generated | None = None
        # How many members this call has logged, and the ID of the last.
        self._logged = self._last_id = 0

    def prepare(self, requests: list[Request[Any]], is_import: bool) -> Operation[list[bytes]]:
        """Log the members that these requests will be compared with, and give their digests."""
        if self._generated is None:
            self._generated = find_generated(requests)
        digests = self._identify(requests)
        if is_import and not self._may_read:
            yield from self._log_repeated_members(requests, digests)
        else:
            is_in_order = not self._is_closed and has_defaults(self._registry, requests)
            yield from self.log_members(digests if is_in_order else ())
        return digests

    def check_any_order(self, requests: list[Request[Any]], is_import: bool) -> None:
        """Refuse to look these up one by one. After a change of a default, a repeated request
        would not be found, and would run twice."""
        may_add = is_import or not self._is_closed
        if may_add and has_defaults(self._registry, requests):
            raise self._not_repeated()

    def log_members(self, first: Sequence[bytes] = ()) -> Operation[None]:
        """Log them all. Their digests must start as `first` does, or nothing is logged: a log that
        was made under a changed default would still differ once the default is restored."""
        if self._lacks_log and not self._may_read:
            raise self._needs_follow()
        while self._lacks_log:
            page = yield from run_call("_read_old_members", self._batch_id, str(self._last_id))
            members = from_json(page)
            digests = self._identify([Request(options, args) for _, options, args in members])
            if not self._logged and any(a != b for a, b in zip(first, digests, strict=False)):
                raise self._not_repeated()
            yield from self._log(digests)
            if members:
                self._last_id = members[-1][0]

    def _log_repeated_members(
        self, requests: list[Request[Any]], digests: list[bytes]
    ) -> Operation[None]:
        """The role cannot read the members, so the database compares them with the requests."""
        while self._lacks_log and requests:
            rows = ",".join(f"[{each.options},{each.arguments}]" for each in requests)
            call = self._batch_id, str(self._last_id), f"[{rows}]"
            answer = yield from run_call("_match_old_members", *call)
            matched, self._last_id, has_more = from_json(answer)
            if matched:
                yield from self._log(digests[:matched])
            if not has_more:
                yield from self._log([])
            elif not matched:
                raise self._needs_follow()
            requests, digests = requests[matched:], digests[matched:]

    def _log(self, digests: list[bytes]) -> Operation[None]:
        """An empty list ends the log."""
        call = self._batch_id, str(self._logged), b"".join(digests).hex()
        yield from run_call("_log_old_members", *call)
        self._logged += len(digests)
        self._lacks_log = bool(digests)

    def _identify(self, requests: list[Request[Any]]) -> list[bytes]:
        generated = self._generated or set()
        return identify(without_defaults(self._registry, each, generated) for each in requests)

    def _needs_follow(self) -> InvalidRequest:
        return InvalidRequest(
            f"batch {self._name!r} was begun on 0.1.0, and this call does not repeat its members "
            "unchanged. It must read them to tell what is new, so make it once as a role that also "
            "has the access 'follow'"
        )

    def _not_repeated(self) -> InvalidRequest:
        return InvalidRequest(
            f"batch {self._name!r} was begun on 0.1.0, which did not record which fields were left "
            "to their defaults, so a new request cannot be told from an old one whose default has "
            "changed. Make one call that repeats all of its members first, in their order, and "
            "pass the old value of any default that has changed. Or put only the work that it "
            "lacks in a batch with another name"
        )
