"""What a relay must be able to do to run a job."""

from enum import IntFlag


class Needs(IntFlag):
    """Bits that a job carries. A relay claims a job only if it knows all of them.

    Add a bit for a new feature whose jobs a relay of the last release would run wrongly.
    """

    ISOLATION = 1
    SEPARATION = 2
    GROUP = 4


ALL_NEEDS = sum(Needs)
