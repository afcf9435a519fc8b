"""When a child process is replaced: after a number of jobs, or above a size."""

import resource
import sys
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import ByteSize, TypeAdapter

from jobledger.checks import check_count
from jobledger.errors import InvalidRequest

MEGABYTE = 1_000_000


class ChildLimits(NamedTuple):
    jobs: int | None = None
    # In bytes.
    memory: int | None = None

    @classmethod
    def checked(cls, jobs: int | None, memory: int | str | None) -> Self:
        return cls(
            None if jobs is None else check_count("max_jobs_per_child", jobs),
            None if memory is None else _check_size(memory),
        )

    def passed_by(self, jobs: int, size: int) -> str | None:
        """Why a child that has run this many jobs, and has this size, must be replaced."""
        if self.memory is not None and size > self.memory:
            return f"it holds {size / MEGABYTE:.0f} MB after {jobs} jobs"
        if self.jobs is not None and jobs >= self.jobs:
            return f"it has run {jobs} jobs"
        return None


def _check_size(given: int | str) -> int:
    try:
        size = int(TypeAdapter(ByteSize).validate_python(given))
    except ValueError:
        size = 0
    # A smaller size is surely a number without its unit.
    if size < MEGABYTE:
        raise InvalidRequest(
            f"max_memory_per_child is a size of at least 1MB, such as 500MB or 2GiB, not {given!r}"
        )
    return size


def resident_bytes() -> int:
    """This process's memory: the present size on Linux, and the peak elsewhere."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize()
    except OSError:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024
