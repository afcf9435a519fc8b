"""Which of two ways a column is written in: 1.234 and 03/04/2027 can each be read in both.

Other cells usually show which. Until one does, the reading goes on with a guess, and it is done
again if that proves wrong.
"""

from collections.abc import Iterable

from jobledger.features.batches.files.options import BadCell, Problems


class Convention:
    """What one column shows of its decimal mark, or of its order of day and month.

    `option` is the command's option that chooses between the two `ways`, and `told` is its value.
    """

    def __init__(self, column: str, option: str, ways: tuple[str, str], told: str | None) -> None:
        self.column, self.option, self.ways, self._told = column, option, ways, told
        # The ways that cells have shown, and what an earlier reading of the file concluded.
        self.shown: set[str] = set()
        self.concluded: str | None = None
        self.guesses: set[str] = set()
        # The first cell that has two readings, and the first of those that has no usual one.
        self.doubt: tuple[int, str] | None = None
        self.tie: tuple[int, str] | None = None

    def show(self, way: str) -> None:
        """Note a cell that can be read only in this way."""
        if self._told not in (None, way):
            raise BadCell(f"it is not written as {self.option} {self._told!r} says")
        self.shown.add(way)

    def choose(self, line: int, cell: str, usual: str | None = None) -> str:
        """The way to read a cell that fits both. `usual` is the way to prefer, if there is one."""
        if known := self._told or self.concluded:
            return known
        self.doubt = self.doubt or (line, cell)
        if usual is None:
            self.tie = self.tie or (line, cell)
        guess = min(self.shown) if self.shown else usual or self.ways[0]
        self.guesses.add(guess)
        return guess


def conclude(conventions: Iterable[Convention], problems: Problems) -> bool:
    """Judge the guesses, now that every cell has been seen. True if the file must be read again."""
    conventions, again = list(conventions), False
    for each in conventions:
        alike = (other.shown for other in conventions if other.option == each.option)
        shown = each.shown or set[str]().union(*alike)
        if len(shown) == 1:
            (each.concluded,) = shown
            again |= not each.guesses <= shown
        elif place := each.doubt if each.shown else each.tie:
            why = "other cells are written in both ways" if shown else "no other cell shows which"
            first, second = (way if len(way) > 1 else repr(way) for way in each.ways)
            cause = f"{place[1]!r} can be read in two ways, and {why}"
            problems.add(place[0], each.column, f"{cause}; pass {each.option} {first} or {second}")
    return again
