"""Counts in messages."""


def count_of(number: int, noun: str) -> str:
    """As in "1 job" and "2,000 jobs"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"
