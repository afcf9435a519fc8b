"""How long a failed job waits before its next try."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Backoff:
    """Waits of `first`, `first * factor`, ... seconds, up to `longest`.

    Each wait is shortened by a random share of at most `jitter`, so that jobs that failed together
    do not return together.
    """

    first: float = 1.0
    factor: float = 3.0
    longest: float = 3600.0
    jitter: float = 0.25

    def delay(self, failures: int, chance: float) -> float:
        """The wait after this many failures. `chance` is a random number from 0 to 1."""
        try:
            wait = min(self.first * self.factor ** (failures - 1), self.longest)
        except OverflowError:
            wait = self.longest
        return wait * (1 - self.jitter * chance)
