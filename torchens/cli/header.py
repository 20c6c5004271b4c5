"""Which of a table's top rows is its header."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

HEADER_WITHIN_ROWS = 100
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")


class Header(NamedTuple):
    """Of two candidates, the greater is the likelier."""

    n_expected: int
    n_filled: int
    height: int  # Minus its number, so that the higher of two equals wins.
    names: list[str]

    @property
    def number(self) -> int:
        return -self.height

    def check(self, unit: str) -> None:
        """Refuse names that columns cannot have. `unit` is "line" or "row"."""
        for name, count in Counter(filter(None, self.names)).items():
            if count > 1:
                raise ValueError(f"{unit} {self.number} names the column {name!r} twice.")
            if re.fullmatch(r"\^.*\$", name):  # polars would take it for a regular expression.
                raise ValueError(
                    f"{unit} {self.number}: rename the column {name!r} without ^ or $."
                )


def find_header(rows: Iterable[tuple[int, list[str]]], expected: Collection[str]) -> Header | None:
    """Of some numbered rows, the one with most of the `expected` names. None if all are empty.

    Between equals, the row with more cells filled wins, which passes over titles and notes.
    """
    wanted = {name.strip().casefold() for name in expected}
    best: Header | None = None
    for number, row in rows:
        if best and best.n_expected == len(wanted) and len(row) <= best.n_filled + 1:
            continue  # It cannot win, and a wide row is slow to look at.
        names = list(map(str.strip, row))
        while names and not names[-1]:
            names.pop()
        if names:
            n_expected = len(wanted.intersection(map(str.casefold, names)))
            # The first cell does not count, as it is empty above a column of row numbers.
            header = Header(n_expected, sum(map(bool, names[1:])), -number, names)
            # A mistaken target may be one of the values, which must not make their row the header.
            if (
                not best
                or header.n_filled > best.n_filled
                or not any(map(_NUMBER.fullmatch, names))
            ):
                best = max(best or header, header)
    return best
