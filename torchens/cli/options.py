"""What a user may have to say about a table, because the file itself cannot."""

from collections.abc import Collection
from typing import Literal, NamedTuple

type Task = Literal["classification", "regression"]

SERIAL = "serial"  # As a date format: a spreadsheet's count of days.


class Dialect(NamedTuple):
    """How the file is to be read."""

    encoding: str = "utf-8"
    decimal: str | None = None
    date_format: str | None = None
    sheet: str | None = None


class Roles(NamedTuple):
    """What its columns are to a fit."""

    target: str
    task: Task | None = None
    drop: Collection[str] = ()
    categories: Collection[str] = ()
    numbers: Collection[str] = ()
