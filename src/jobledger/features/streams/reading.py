"""Reading a job's stream, a page at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json

from jobledger.checks import MAX_ID, check_count
from jobledger.db.operation import Query, array, call
from jobledger.db.watch.waits import Kind, Wait, as_ranges
from jobledger.engine.results.results import AwaitedJob


class Chunk(NamedTuple):
    """One value that a job emitted, as `job.stream()` gives it.

    Pass `cursor` as `after` to resume behind this chunk. `generation` is the number of the run that
    emitted it. `step` is the step that did, or None outside steps. `repeat` counts the earlier
    tries of that step which emitted in the same run.

    If `(generation, repeat)` is higher than in the last chunk of the same `step`, that step has
    started over, so drop its earlier chunks.
    """

    cursor: int
    generation: int
    value: Any
    step: str | None = None
    repeat: int = 0


def _find_changes(questions: Sequence[tuple[int, str, int]]) -> Query:
    job_ids, _, cursors = zip(*questions, strict=True)
    return call("_watch_streams", *as_ranges(job_ids), array(cursors))


_STREAMS = Kind("_read_streams", _find_changes)


def next_page(job: AwaitedJob, after: int | None) -> Wait[str | None]:
    """A wait that gives the next page for `chunks_of`, or None at the end of the stream."""
    cursor = 0 if after is None else check_count("after", after, 0, MAX_ID)

    def judge(facts: list[Any], page: str | None) -> str | None:
        if not job.is_settled(*facts) and page is None:
            raise job.not_yet()
        return page

    return Wait(_STREAMS, (*job.question, cursor), judge)


def chunks_of(page: str) -> list[Chunk]:
    return [Chunk(*chunk) for chunk in from_json(page)]
