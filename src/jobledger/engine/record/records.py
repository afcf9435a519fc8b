"""A record: something that a run stores while it goes on, such as a checkpoint or a chunk.

The records of many runs share a statement. Its SQL function takes the incarnation, the jobs, their
sequences and `wait_for_locks`, and then one text for each of a record's values.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from jobledger.db.operation import SEPARATOR, Operation, array, call


class Record(NamedTuple):
    function: str
    # Whether it is safe to write it again after a lost reply.
    is_repeatable: bool
    incarnation: str
    job_id: int
    sequence: int
    # No value may contain SEPARATOR.
    values: Sequence[str]


class NotWritten(Enum):
    REPLACED = auto()
    # Someone has locked its run's row.
    LOCKED = auto()


def write_records(records: Sequence[Record], wait_for_locks: bool) -> Operation[list[Any]]:
    """Write records that share a function and an incarnation. Returns an answer or a `NotWritten`
    for each."""
    functions, _, incarnations, job_ids, sequences, values = zip(*records, strict=True)
    ((missed, locked, answers),) = yield call(
        *(functions[0], incarnations[0], array(job_ids), array(sequences), wait_for_locks),
        *map(SEPARATOR.join, zip(*values, strict=True)),
    )
    answers = answers or [None] * len(records)
    for places, reason in ((missed, NotWritten.REPLACED), (locked, NotWritten.LOCKED)):
        for place in places:
            answers[place - 1] = reason
    return list(answers)
