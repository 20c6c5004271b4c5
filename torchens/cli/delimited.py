"""CSV and its relatives as cells of text, with the line that each row came from.

polars reads the batches that have no quotes and no faults. The standard library's reader takes the
others, because polars pads short rows in silence and cannot say on which line a fault lies.
"""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain, islice

import numpy as np
import polars as pl
import webencodings

from torchens.cli.header import HEADER_WITHIN_ROWS, Header, find_header
from torchens.cli.options import Dialect
from torchens.cli.output import quoted
from torchens.cli.sheet import PADDING, Sheet, filled_rows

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
    names, places = header.names, None
    for cells, places in _batches(body, header, separator):
        columns = [own.alias(names[j] or str(j + 1)) for j, own in enumerate(cells)]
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
        name = error.encoding if error.encoding.startswith("utf") else encoding  # A mark overrules.
        *lines, last = _lines(f"{rest}{good}\ufffd")
        raise ValueError(
            f"line {n_done + len(lines) + 1}, character {len(last)}: {quoted(last[-20:])} is not "
            f"{name} text. {_OTHER_ENCODING}"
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
    body: Iterator[str], header: Header, separator: str
) -> Iterator[tuple[list[pl.Series], Sequence[int]]]:
    """The rows that are not empty, as columns with null for empty cells, and each one's line."""
    width, start = len(header.names), header.number + 1
    while lines := list(islice(body, _BATCH_CELLS // width + 1)):
        if (cells := _split_if_plain(lines, separator, width)) is not None:
            yield cells, range(start, start + len(lines))
            start += len(lines)
            continue
        # The last row may have a line break between quotes, and go on below these lines.
        tidy = _without_spaces_after_quotes(chain(lines, body), separator)
        reader = csv.reader(tidy, delimiter=separator, skipinitialspace=True, strict=True)
        texts, places, line = [], [], start
        try:
            for row in reader:
                if (row and row[0].strip()) or any(map(str.strip, row)):
                    texts += row if len(row) == width else _trimmed(row, line, header, separator)
                    places.append(line)
                if (line := start + reader.line_num) >= start + len(lines):
                    break
        except csv.Error as error:
            raise ValueError(f"line {line} has a misplaced or unclosed quote ({error}).") from error
        if places:
            yield _columns(texts, len(places)), places
        start = line


def _split_if_plain(lines: list[str], separator: str, width: int) -> list[pl.Series] | None:
    """The columns, if no line has quotes or a fault or is empty."""
    text = "".join(lines)
    # polars refuses a long row, so with this many separators no row is short either.
    if '"' in text or text.count(separator) != (width - 1) * len(lines):
        return None
    schema = dict.fromkeys(map(str, range(width)), pl.String)
    try:
        table = pl.read_csv(text.encode(), has_header=False, separator=separator, schema=schema)
    except pl.exceptions.PolarsError:
        return None
    if any(mark in text for mark in PADDING if mark not in f"{separator}\r\n"):
        table = table.select(pl.all().str.strip_chars(PADDING).replace("", None))
    columns = table.get_columns()
    is_filled = any(not own.has_nulls() for own in columns) or filled_rows(table).all()
    return columns if is_filled and len(table) == len(lines) else None


def _without_spaces_after_quotes(lines: Iterator[str], separator: str) -> Iterator[str]:
    """The strict reader would take them for a fault. A doubled quote does not end a cell."""
    mark = re.escape(separator)
    spaced = re.compile(rf'((?<!")(?:"")*"|(?:^|{mark}) *"") +(?={mark}|\r|$)')
    return (spaced.sub(r"\1", line) if '" ' in line else line for line in lines)


def _trimmed(row: list[str], line: int, header: Header, separator: str) -> list[str]:
    """Without the empty cells of trailing separators."""
    width = len(header.names)
    if len(row) < width or any(map(str.strip, row[width:])):
        raise ValueError(
            f"line {line} has {len(row)} cell(s), but the header on line {header.number} has "
            f"{width}. Give each row one cell for each column, with quotes around text that "
            f"contains {separator!r}."
        )
    return row[:width]


def _columns(texts: list[str], n_rows: int) -> list[pl.Series]:
    """From one row after another, with null for empty cells. A slice costs next to nothing."""
    cells = pl.Series(texts, dtype=pl.String).str.strip_chars(PADDING)
    order = np.arange(len(cells), dtype=np.uint32).reshape(n_rows, -1).T.ravel()
    cells = cells.set(cells == "", None).rechunk().gather(order).rechunk()
    return [cells.slice(start, n_rows) for start in range(0, len(cells), n_rows)]
