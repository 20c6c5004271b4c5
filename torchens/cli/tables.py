"""Opening a table file in any of the formats, which its first bytes tell apart."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

import polars as pl

from torchens.cli.delimited import text_sheets
from torchens.cli.options import Dialect
from torchens.cli.sheet import Sheet
from torchens.cli.workbook import XLS, ZIP, choose_worksheet, worksheet_table
from torchens.data.parquet import SUFFIXES, ParquetStore, Part
from torchens.data.stored import Stored

_PARQUET, _WORKBOOKS = b"PAR1", (XLS, ZIP)


def read_sheet(path: Path, expected: Collection[str], dialect: Dialect) -> Sheet:
    """The whole table at once."""
    sheets = list(read_sheets(path, expected, dialect))
    return replace(
        sheets[0],
        cells=pl.concat([sheet.cells for sheet in sheets]),
        places=list(chain.from_iterable(sheet.places for sheet in sheets)),
        nameless=[pl.concat(own) for own in zip(*(s.nameless for s in sheets), strict=True)],
    )


def read_sheets(path: Path, expected: Collection[str], dialect: Dialect) -> Iterator[Sheet]:
    """The table in batches of rows; a workbook's is one. `expected` names help to find it."""
    if (stored := open_parquet(path)) is not None:
        yield from parquet_sheets(path, stored, dialect)
        return
    with path.open("rb") as file:
        if file.peek(4).startswith(_PARQUET):  # In a pipe, which cannot be read from its end.
            store = ParquetStore([Part(str(path), pl.scan_parquet(file.read()))])
            yield from parquet_sheets(path, _with_rows(path, Stored.of(store)), dialect)
        elif file.peek(4).startswith(_WORKBOOKS):
            with _naming(path):
                worksheet = choose_worksheet(file.read(), expected, dialect.sheet)
            with _naming(source := f"{path}, sheet {worksheet.name!r}"):
                yield worksheet_table(source, worksheet, dialect)
        else:
            with _naming(path):
                yield from text_sheets(str(path), file, expected, dialect)


def open_parquet(path: Path) -> Stored | None:
    """A Parquet file or a folder of them, as yet unread. None for any other file."""
    if path.is_file():
        with path.open("rb") as file:
            is_parquet = path.suffix.lower() in SUFFIXES or file.read(4) == _PARQUET
    else:
        is_parquet = path.is_dir()
    return _with_rows(path, Stored.of(ParquetStore.of(path))) if is_parquet else None


def parquet_sheets(path: Path, stored: Stored, dialect: Dialect) -> Iterator[Sheet]:
    done = 0
    for cells in stored.batches():
        yield parquet_sheet(path, cells, dialect, done)
        done += len(cells)


def parquet_sheet(path: Path, cells: pl.DataFrame, dialect: Dialect, n_above: int = 0) -> Sheet:
    places = range(n_above + 1, n_above + len(cells) + 1)
    return Sheet(str(path), cells, dialect, places, is_parquet=True)


def _with_rows(path: Path, stored: Stored) -> Stored:
    if 0 in stored.shape:
        raise ValueError(f"{path}: the table has no rows.")
    return stored


@contextmanager
def _naming(source: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error
