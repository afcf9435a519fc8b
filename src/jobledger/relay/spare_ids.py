"""Job IDs that are reserved ahead while follow-ups come quickly, so that a submit need not wait."""

from collections import deque

from jobledger.clock import monotonic

# An older ID would put its job ahead of too many that were submitted before it.
FRESH_FOR = 0.05
MAX_SPARE_IDS = 1000


class SpareIds:
    """For any thread. A race costs at most some IDs that go unused."""

    def __init__(self) -> None:
        self._ids: deque[str] = deque()
        self._fresh_until = 0.0
        self._size = 0
        self._is_refilling = False

    def take(self) -> str | None:
        try:
            return self._ids.popleft() if monotonic() < self._fresh_until else None
        except IndexError:
            return None

    def wanted(self) -> int:
        """How many spare IDs a submit should reserve. Unless that is 0, it must call `refill`."""
        if self._is_refilling:
            return 0
        now = monotonic()
        if now < self._fresh_until:
            self._size = min(2 * self._size + 1, MAX_SPARE_IDS)
        else:
            # Reserve as many as were used last time, unless that was long ago.
            used = self._size - len(self._ids)
            self._size = used if now < self._fresh_until + FRESH_FOR else 0
        self._ids, self._fresh_until = deque(), now + FRESH_FOR
        self._is_refilling = self._size > 0
        return self._size

    def refill(self, ids: list[str]) -> None:
        self._ids, self._is_refilling = deque(ids), False
