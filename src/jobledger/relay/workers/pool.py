"""What every pool of workers shares: its slots, and how far it may claim ahead of them."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from jobledger.clock import monotonic
from jobledger.relay.execution import Execution

# Claim ahead only what will start within about this many seconds.
HORIZON = 0.03
MAX_PREFETCH = 2000

OnFinished: TypeAlias = Callable[[list[Execution]], None]


class Pool(ABC):
    """Used from the relay's loop. `on_finished` is called there with runs that have ended."""

    def __init__(self, slots: int, on_finished: OnFinished) -> None:
        self.slots = slots
        self.waiting: deque[Execution] = deque()
        # Started runs that have a timeout, and when it falls.
        self.deadlines: dict[Execution, float] = {}
        # Runs that are waiting or running.
        self.unfinished = 0
        self._on_finished = on_finished
        self._recent = self._full_at = 0.0
        self._recent_at = self._moved_at = monotonic()
        self._duration = HORIZON

    @abstractmethod
    def _start_waiting(self) -> None:
        """Give free slots to waiting runs."""

    @property
    def is_blocked(self) -> bool:
        """Whether it can start nothing for now, even in a free slot."""
        return False

    def close(self) -> None:  # noqa: B027
        """Let the workers go."""

    def add(self, executions: list[Execution], urgent: bool = False) -> None:
        if not self.waiting:
            self._moved_at = monotonic()
        self.unfinished += len(executions)
        if self.unfinished >= self.slots:
            self._full_at = monotonic()
        if urgent:
            self.waiting.extendleft(reversed(executions))
        else:
            self.waiting.extend(executions)
        self._start_waiting()

    def had_room_since(self, since: float) -> bool:
        return self._full_at < since and self.unfinished < self.slots

    def prefetch(self, growth: int = 1) -> int:
        """How many jobs to claim beyond the free slots: about as many as will start very soon.

        That is judged by how many finished just now. If claims are slower than runs, that number
        stays low, so it is multiplied by `growth`.
        """
        recent = self._recent * math.exp((self._recent_at - monotonic()) / HORIZON)
        return int(min(MAX_PREFETCH, growth * recent, self.slots * HORIZON / self._duration))

    def take_back(self, only_if_stuck: bool = False) -> list[Execution]:
        """Remove the runs that have not started; if asked, only those that will not start soon."""
        if only_if_stuck := only_if_stuck and not self.is_blocked:
            slow = monotonic() - self._moved_at > 8 * HORIZON
            if not slow and len(self.waiting) <= 10 * self.prefetch() + 100:
                return []
        executions: list[Execution] = []
        kept: list[Execution] = []
        now = monotonic()
        with suppress(IndexError):
            while not only_if_stuck or self.unfinished - len(executions) - len(kept) > self.slots:
                last = self.waiting.pop()
                (kept if only_if_stuck and last.kept_until > now else executions).append(last)
        if kept:
            self.waiting.extend(reversed(kept))
            self._start_waiting()
        self.unfinished -= len(executions)
        return executions

    def _report(self, executions: list[Execution], seconds: float) -> None:
        """These runs have ended, having taken this long between them."""
        now = monotonic()
        self._recent = self._recent * math.exp((self._recent_at - now) / HORIZON) + len(executions)
        self._recent_at = self._moved_at = now
        self._duration += (seconds / len(executions) + 1e-7 - self._duration) / 2
        self.unfinished -= len(executions)
        self._on_finished(executions)
