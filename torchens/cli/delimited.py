"""CSV and its relatives as cells of text, with the line that each row came from.

The standard library's reader does the splitting, because polars' pads short rows in silence and
cannot say on which line a fault lies.
"""

import csv
import io
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import chain, islice

import polars as pl
import webencodings

from torchens.cli.header import HEADER_WITHIN_ROWS, Header, find_header
from torchens.cli.options import Dialect
from torchens.cli.output import quoted
from torchens.cli.sheet import PADDING, Sheet

_SEPARATORS = ",;\t|"
_BLOCK_BYTES = 1 << 16
_BATCH_CELLS = 1 << 21
_OTHER_ENCODING = "Save the table as UTF-8, or name its encoding, as in --encoding cp1252."

csv.field_size_limit(2**31 - 1)


def text_sheets(
    source: str, file: io.BufferedReader, expected: Collection[str], dialect: Dialect
) -> Iterator[Sheet]:
    """The file in batches of rows. `expected` names help to find the header."""
    lines = chain.from_iterable(_blocks_of_lines(file, dialect.encoding))
    head = list(islice(lines, HEADER_WITHIN_ROWS))
    header, separator = _header_and_separator(head, expected)
    body = islice(chain(head, lines), header.number, None)
    names, width, places = header.names, len(header.names), None
    for texts, places in _batches(body, header, separator):
        cells = pl.Series(texts, dtype=pl.String).str.strip_chars(PADDING)
        cells = cells.set(cells == "", None)
        columns = [cells.gather_every(width, j).alias(n or str(j + 1)) for j, n in enumerate(names)]
        named = pl.DataFrame([own for own, name in zip(columns, names, strict=True) if name])
        nameless = [own for own, name in zip(columns, names, strict=True) if not name]
        yield Sheet(source, named, dialect, places, separator, nameless=nameless)
    if places is None:
        raise ValueError("the table has no rows.")


def _blocks_of_lines(file: io.BufferedReader, encoding: str) -> Iterator[list[str]]:
    if webencodings.lookup(encoding) is None:
        raise ValueError(f"there is no text encoding called {encoding!r}. Try one such as cp1252.")
    blocks, rest, n_done = iter(partial(file.read1, _BLOCK_BYTES), b""), "", 0
    try:
        for text in webencodings.iter_decode(blocks, encoding, errors="strict")[0]:
            *lines, rest = _lines(rest + text)  # The last line may go on in the next block.
            n_done += len(lines)
            yield lines
    except UnicodeDecodeError as error:
        good = error.object[: error.start].decode(error.encoding, "replace")
        *lines, last = _lines(f"{rest}{good}\ufffd")
        raise ValueError(
            f"line {n_done + len(lines) + 1}, character {len(last)}: {quoted(last[-20:])} is not "
            f"{encoding} text. {_OTHER_ENCODING}"
        ) from error
    yield [rest]


def _lines(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def _header_and_separator(head: list[str], expected: Collection[str]) -> tuple[Header, str]:
    candidates = []
    for separator in _SEPARATORS:
        reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
        if header := find_header(((reader.line_num, row) for row in reader), expected):
            candidates.append((header, separator))
    if not candidates:
        raise ValueError("the file is empty.")
    header, separator = max(candidates, key=lambda candidate: candidate[0][:3])
    if any("\0" in name for name in header.names):
        raise ValueError(f"line {header.number} holds zero bytes, not text. {_OTHER_ENCODING}")
    header.check("line")
    return header, separator


def _batches(
    body: Iterable[str], header: Header, separator: str
) -> Iterator[tuple[list[str], list[int]]]:
    """The cells of the rows that are not empty, one row after another, and each row's line."""
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    width, first_line = len(header.names), header.number + 1
    cells: list[str] = []
    lines: list[int] = []
    line = first_line
    try:
        for row in reader:
            if (row and row[0].strip()) or any(map(str.strip, row)):
                if len(row) != width:
                    if len(row) < width or any(map(str.strip, row[width:])):
                        raise ValueError(
                            f"line {line} has {len(row)} cell(s), but the header on line "
                            f"{header.number} has {width}. Give each row one cell for each column, "
                            f"with quotes around text that contains {separator!r}."
                        )
                    del row[width:]
                cells += row
                lines.append(line)
                if len(cells) >= _BATCH_CELLS:
                    yield cells, lines
                    cells, lines = [], []
            line = first_line + reader.line_num
    except csv.Error as error:
        raise ValueError(f"line {line} has a misplaced or unclosed quote ({error}).") from error
    if lines:
        yield cells, lines
