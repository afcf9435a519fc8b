"""What a kind of wait tells the watch.

A question is a value that JSON can hold, such as a tuple of a job's ID and a cursor. A kind has two
SQL functions, which take a list of questions and return rows of `(n integer, facts text, payload
text)`. `n` is the question's place in the list, from 1, and `facts` is JSON. Each may stop early,
after its first row, to bound its reply.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple

from pydantic_core import to_json

from jobledger.db.operation import Query, T, array, call


class NotYet(Exception):
    """Raised by a judge whose waiter must go on waiting. Its text explains a timeout."""


class Kind(NamedTuple):
    # The function that answers every question, in order. It takes them as a JSON array.
    read_function: str
    # Takes the sorted questions whose waits go on. Returns a call that answers only those that have
    # changed, which runs in every round. It may miss a change, which a later `read` then finds.
    find_changes: Callable[[Sequence[Any]], Query]

    def read(self, questions: Sequence[Any]) -> Query:
        return call(self.read_function, to_json(questions).decode())


class Wait(NamedTuple, Generic[T]):
    kind: Kind
    question: Any
    # Takes an answer's facts and payload. Returns the wait's value, or raises `NotYet` or an error.
    # It may run on the watch's thread, so it must be quick, and must not decode the payload.
    judge: Callable[[Any, Any], T]

    @property
    def subject(self) -> int | str:
        """The job's ID or the batch's name. It is the question, or the question's first item."""
        subject: int | str = self.question[0] if isinstance(self.question, tuple) else self.question
        return subject


def as_ranges(ids: Iterable[int]) -> tuple[str, str, str]:
    """Arrays of the first ID, the last ID and the first's place, for each consecutive stretch."""
    firsts: list[int] = []
    lasts: list[int] = []
    places: list[int] = []
    for place, each in enumerate(ids, 1):
        if lasts and each == lasts[-1] + 1:
            lasts[-1] = each
        else:
            firsts.append(each)
            lasts.append(each)
            places.append(place)
    return array(firsts), array(lasts), array(places)
