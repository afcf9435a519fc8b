"""What an agent's run stores while it goes on: chunks, progress and steps."""

from collections.abc import Sequence

from jobledger.db.operation import SEPARATOR, Operation, call
from jobledger.features.agents.operations import no_run, replaced


def append_chunks(
    incarnation: str,
    sequence: int,
    offset: int | None,
    chunks: Sequence[str],
    step: str | None,
    repeat: int,
) -> Operation[tuple[int, bool]]:
    """Gives the count of the run's chunks, and whether it is asked to stop."""
    joined = SEPARATOR.join(chunks)
    for count, stop in (
        yield call("_append_agent_chunks", incarnation, sequence, offset, joined, step, repeat)
    ):
        if stop is None:
            raise replaced(sequence)
        return count, stop
    raise no_run(incarnation, sequence)


def record_progress(
    incarnation: str, sequence: int, done: int, total: int | None
) -> Operation[bool]:
    """Gives whether the run is asked to stop."""
    ((job_id, stop),) = yield call("_record_agent_progress", incarnation, sequence, done, total)
    return _check_live(incarnation, sequence, job_id, stop)


def record_step(
    incarnation: str, sequence: int, name: str, result: str | None
) -> Operation[tuple[str | None, bool]]:
    """With no `result` it only reads. Gives the stored result, and whether to stop."""
    ((job_id, stop, stored),) = yield call(
        "_record_agent_step", incarnation, sequence, name, result
    )
    return stored, _check_live(incarnation, sequence, job_id, stop)


def _check_live(incarnation: str, sequence: int, job_id: int | None, stop: bool | None) -> bool:
    if job_id is None:
        raise no_run(incarnation, sequence)
    if stop is None:
        raise replaced(sequence)
    return stop
