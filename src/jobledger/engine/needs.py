"""What a relay must be able to do to run a job."""

from enum import IntFlag


class Needs(IntFlag):
    """A release that adds a feature which an older relay would get wrong adds a bit here, and sets
    it on the jobs that use it."""

    ISOLATION = 1
    SEPARATION = 2
    GROUP = 4


ALL_NEEDS = sum(Needs)
