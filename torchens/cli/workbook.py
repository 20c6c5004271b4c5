"""The table in an Excel or OpenDocument workbook."""

import io
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import polars as pl
import python_calamine as calamine

from torchens.cli.formulas import uncalculated_cells
from torchens.cli.header import HEADER_WITHIN_ROWS, Header, find_header
from torchens.cli.options import Dialect
from torchens.cli.output import listing
from torchens.cli.sheet import PADDING, Sheet, filled_rows

type Range = tuple[tuple[int, int], tuple[int, int]]  # First and last (row, column), from 0.

XLS, ZIP = b"\xd0\xcf\x11\xe0", b"PK\x03\x04"  # How the files begin.

_MOST_EXACT = 2**53


class Worksheet(NamedTuple):
    name: str
    rows: list[list[Any]]  # From cell A1, with None for empty cells and errors.
    merged: list[Range]
    header: Header
    uncalculated: Sequence[tuple[str, int]] = ()  # Each such formula's column letters and row.


def choose_worksheet(content: bytes, expected: Collection[str], name: str | None) -> Worksheet:
    """The sheet of this name, or else the only visible one with most of the `expected` columns."""
    with _reading():
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        names = _candidates(book, name)
        filled = [sheet for own in names if (sheet := _worksheet(book, own, expected))]
    if not filled:
        raise ValueError(f"the sheet {name!r} is empty." if name else "the workbook is empty.")
    most = max(sheet.header.n_expected for sheet in filled)
    best = [sheet for sheet in filled if sheet.header.n_expected == most]
    if len(best) > 1:
        columns = listing([*map(repr, expected)], limit=3)
        problem = "several sheets have" if most else "no sheet has"
        options = listing([repr(sheet.name) for sheet in best])
        raise ValueError(f"{problem} {columns} in the header. Pass --sheet with one of {options}.")
    chosen = best[0]
    with _reading():
        if content.startswith(XLS):
            return chosen._replace(uncalculated=_blank_results(chosen))
        return chosen._replace(uncalculated=uncalculated_cells(content, chosen.name))


def worksheet_table(source: str, worksheet: Worksheet, dialect: Dialect) -> Sheet:
    """The rows below the header that are not empty."""
    header = worksheet.header
    header.check("row")
    last_above = _last_of_header(worksheet)
    if not (body := worksheet.rows[last_above:]):
        raise ValueError("the table has no rows.")
    names = {_letters(index): name for index, name in enumerate(header.names)}
    uncalculated = {
        names[letters]: row
        for letters, row in reversed(worksheet.uncalculated)
        if row > last_above and letters in names
    }
    named, nameless, numbers = [], [], []
    for index, cells in enumerate(zip(*body, strict=True)):
        name = header.names[index] if index < len(header.names) else ""
        column, stored = _column(name or _letters(index), cells)
        if name:
            named.append(column)
            numbers += [] if stored is None else [stored]
        elif column.count():
            nameless.append(column)
    table = pl.DataFrame(named)
    rows = filled_rows(table).arg_true()
    if rows.is_empty():
        raise ValueError("the table has no rows.")
    return Sheet(
        source,
        table[rows],
        dialect,
        (rows + last_above + 1).to_list(),
        nameless=[column[rows] for column in nameless],
        stored_numbers={column.name: column[rows] for column in numbers},
        uncalculated=uncalculated,
    )


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except calamine.PasswordError as error:
        raise ValueError("the workbook has a password. Save a copy without one.") from error
    except (calamine.CalamineError, OSError, BadZipFile, ParseError) as error:
        raise ValueError(
            f"the file cannot be read as a workbook ({error}). Unpack it if it is an archive."
        ) from error


def _candidates(book: calamine.CalamineWorkbook, name: str | None) -> list[str]:
    sheets = [own for own in book.sheets_metadata if own.typ == calamine.SheetTypeEnum.WorkSheet]
    if name is None:
        return [own.name for own in sheets if own.visible == calamine.SheetVisibleEnum.Visible]
    if named := [own.name for own in sheets if own.name.casefold() == name.casefold()]:
        return named
    raise ValueError(f"there is no sheet {name!r}, only {listing([repr(s.name) for s in sheets])}.")


def _worksheet(
    book: calamine.CalamineWorkbook, name: str, expected: Collection[str]
) -> Worksheet | None:
    merged: list[Range] = []
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        merged = sheet.merged_cell_ranges
    except calamine.MergedCellsNotSupported:
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
    rows = sheet.to_python(skip_empty_area=False, empty_as_none=True)
    for (top, left), (bottom, _) in merged:  # A value stands for every row that it spans.
        with suppress(IndexError):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    first = sheet.start[0] if sheet.start else 0
    top_rows = ([*map(_spelled, row)] for row in rows[first : first + HEADER_WITHIN_ROWS])
    header = find_header(enumerate(top_rows, first + 1), expected)
    return header and Worksheet(name, rows, merged, header)


def _blank_results(worksheet: Worksheet) -> list[tuple[str, int]]:
    """The first cell of each column of empty texts, which xlwt saves as its formulas' results."""
    above = worksheet.header.number
    return [
        (_letters(index), above + cells.index("") + 1)
        for index, cells in enumerate(zip(*worksheet.rows[above:], strict=True))
        if set(cells) - {None} == {""}
    ]


def _last_of_header(worksheet: Worksheet) -> int:
    """The number of the header's last row. No merged cell from there on may span two columns."""
    last, names = worksheet.header.number, worksheet.header.names
    for (top, left), (bottom, right) in sorted(worksheet.merged):
        spanned = list(filter(None, names[left : right + 1]))
        if top < worksheet.header.number <= bottom and spanned:
            last = max(last, bottom + 1)
        elif len(spanned) > 1 and last <= top < len(worksheet.rows) and worksheet.rows[top][left]:
            raise ValueError(
                f"row {top + 1}: one merged cell spans the columns {spanned[0]!r} to "
                f"{spanned[-1]!r}. Give each column its own cell, or delete the row."
            )
    return last


def _column(name: str, cells: Sequence[Any]) -> tuple[pl.Series, pl.Series | None]:
    """Numbers if all the cells are. Otherwise text, and beside it any cells that are numbers."""
    types = set(map(type, cells)) - {type(None)}
    if types <= {int, float}:
        numbers = pl.Series(name, cells, pl.Float64)
        is_whole = all(c is None or (abs(c) < _MOST_EXACT and c % 1 == 0) for c in cells)
        return numbers.cast(pl.Int64) if is_whole else numbers, None
    texts = pl.Series(name, [_spelled(cell) or None for cell in cells], pl.String)
    if types.isdisjoint({int, float}):
        return texts, None
    return texts, pl.Series(
        name, [c if type(c) in (int, float) else None for c in cells], pl.Float64
    )


def _spelled(cell: object) -> str:
    """The cell as a clean CSV file would have it."""
    match cell:
        case None:
            return ""
        case str():
            return cell.strip(PADDING)
        case float():
            return str(cell).removesuffix(".0")
        case bool():
            return "TRUE" if cell else "FALSE"
        case timedelta():
            minutes, seconds = divmod(abs(cell).total_seconds(), 60)
            sign = "-" if cell < timedelta() else ""
            return f"{sign}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
    return str(cell)


def _letters(index: int) -> str:
    """A column's name in a spreadsheet: A for 0, AA for 26."""
    return (_letters(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)
