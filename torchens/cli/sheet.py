"""A table file's cells, before any text among them is given a type."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from torchens.cli.delimited import find_header, read_rows
from torchens.cli.dialect import Dialect
from torchens.cli.output import listing, note


@dataclass(frozen=True)
class Sheet:
    path: Path
    cells: pl.DataFrame
    dialect: Dialect
    separator: str | None = None  # None for Parquet, whose columns have their types already.
    lines: Sequence[int] = ()

    def column(self, name: str) -> pl.Series:
        """The column of this name, or else the only one that differs just in case or spaces."""
        exact: pl.Series | None = self.cells.get_column(name, default=None)
        if exact is not None:
            return exact
        key = name.strip().casefold()
        match [other for other in self.cells.columns if other.strip().casefold() == key]:
            case [only]:
                return self.cells[only]
        raise ValueError(
            f"{self.path} has no column {name!r}. Its columns are {listing(self.cells.columns)}."
        )

    def fault(self, cells: pl.Series, wrong: pl.Series, cause: str) -> ValueError:
        """An error that points at the first of `cells` where `wrong` is true."""
        row: int = wrong.arg_true()[0]
        place = f"line {self.lines[row]}" if self.lines else f"row {row + 1}"
        return ValueError(f"{self.path}: {place}, column {cells.name!r}: {cells[row]!r} {cause}")


def read_sheet(path: Path, expected: Collection[str], dialect: Dialect) -> Sheet:
    """Read Parquet or delimited text. Column names that are `expected` help to find the header."""
    content = path.read_bytes()
    try:
        if content.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
            sheet = Sheet(path, _parquet_cells(content), dialect)
        else:
            text = _decode(content, dialect.encoding)
            header = find_header(text, expected)
            if "" in header.names:
                note(f"Left out column {header.names.index('') + 1} of {path}, which has no name.")
            cells, lines = read_rows(text, header)
            sheet = Sheet(path, cells, dialect, header.separator, lines)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if sheet.cells.is_empty():
        raise ValueError(f"{path}: the table has no rows.")
    return sheet


def _parquet_cells(content: bytes) -> pl.DataFrame:
    try:
        return pl.read_parquet(content)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise ValueError(f"the file is damaged, or is not Parquet ({error}).") from error


def _decode(content: bytes, encoding: str) -> str:
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError("workbooks and archives cannot be read. Save the table as CSV.")
    advice = "Save the table as CSV in UTF-8, or pass --encoding, such as cp1252 or utf-16."
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {encoding} text. {advice}") from error
    except LookupError as error:
        raise ValueError(f"there is no text encoding called {encoding!r}.") from error
    if "\0" in text:
        raise ValueError(f"the file is not {encoding} text. {advice}")
    return text.removeprefix("\ufeff")
