"""Sending a subscription's messages, and pausing or slowing it when its destination asks."""

from collections import Counter
from typing import cast

from jobledger.core.outcomes import members_of, outcome_of
from jobledger.db.operation import run_call
from jobledger.delivery import Destination, Message
from jobledger.engine.store import Store, running
from jobledger.errors import DeliveryError, Retry
from jobledger.relay.execution import Execution


class Sender:
    """A pause in the database stops every relay's claims. This class also stops the deliveries that
    this process has claimed already."""

    def __init__(self, task: str, destination: Destination) -> None:
        self._task, self._destination = task, destination
        # For each database: how many pauses this process is storing now, and how many it has stored
        # since it last saw the subscription unpaused. While both are 0, a send needs no query.
        self._storing, self._stored = Counter[Store](), Counter[Store]()

    async def send(self, message: Message) -> None:
        execution = cast(Execution, running.get())
        store = execution.store
        if (self._storing[store] or self._stored[store]) and await self._is_paused(execution):
            raise Retry(after=0)  # This costs no attempt, and the job then waits with the rest.
        try:
            await self._destination.send(message)
        except Exception as error:
            asked = [each for each in members_of(error) if isinstance(each, DeliveryError)]
            if any(each.pause for each in asked):
                await self._pause(execution, None)
            elif any(each.slow_down for each in asked):
                wait = outcome_of(error).min_wait
                is_given = any(each.retry_after is not None for each in asked)
                await self._pause(execution, wait if is_given else self._destination.backoff.first)
            raise

    async def _is_paused(self, execution: Execution) -> bool:
        store = execution.store
        if self._storing[store]:
            return True
        seen = self._stored[store]
        if await execution.context.arun(run_call("_is_subscription_paused", self._task)):
            return True
        if self._storing[store] or self._stored[store] > seen:
            return True
        self._stored[store] = 0
        return False

    async def _pause(self, execution: Execution, seconds: float | None) -> None:
        store, job_id = execution.store, execution.claims[0].job_id
        self._storing[store] += 1
        try:
            await execution.context.arun(
                run_call("_pause_subscription", self._task, job_id, seconds)
            )
        finally:
            self._stored[store] += 1
            self._storing[store] -= 1
