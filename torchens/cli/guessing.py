"""Which kind each column of a training table is, going by its cells.

A column that may hold quantities never passes for categories: it is numbers, or an error.
"""

import re

import polars as pl

from torchens.cli import numerals, quantities
from torchens.cli.columns import ColumnReader
from torchens.cli.dates import DATE_SHAPE, parse_layout
from torchens.cli.options import SERIAL
from torchens.cli.output import note
from torchens.cli.sheet import Sheet

IF_CATEGORIES = " Correct the cell or, if the column holds categories, name it with --category."

_SAMPLE_ROWS = 1000
_DATE_WORDS = re.compile(
    r"(?i)(?<!candi)(?<!man)(?<!to )date(?![a-z])|^date|datum|fecha|^(day|time)$"
    r"|\b(timestamp|dt|dob|born|birthday|created)\b|\b(at|on)$"
)
_NUMBER_WORDS = re.compile(
    r"(?i)salar|wage|income|price|cost|amount|revenue|sales|zip|post(al|code)"
    r"|\b(pay|total|count|id|no|number|code|plz|usd|eur)\b"
)
_SERIALS_1950_TO_2060, _SERIALS_2000_TO_2040 = (18_264, 58_441), (36_526, 51_136)
_FEWEST_UNNAMED_SERIALS = 20


def guess_kind(reader: ColumnReader, name: str) -> str | None:
    """The kind of most of the column's values. None if the file has given it a type already."""
    sheet = reader.sheet
    if sheet.column(name).dtype != pl.String:
        return None
    layout = None if sheet.dialect.date_format == SERIAL else sheet.dialect.date_format
    if not layout and (plain := reader.plain_numbers(name)) is not None:
        return "number" if plain.count() else "category"
    if not sheet.column(name).str.contains(r"(?i)\d|^(true|false)$").any():
        return "category"
    cells = sheet.values(name)
    values = cells.drop_nulls()
    if values.is_empty():
        return "category"
    sample = Sample(values)
    if not sample.mostly_matches(r"\d"):
        return "boolean" if values.str.contains(r"(?i)^(true|false)$").all() else "category"
    if layout and sample.mostly(parse_layout(sample.cells, layout)):
        return "date"
    if _are_labels(values, sample):
        return "category"
    if any(sample.mostly(numerals.parse_numbers(sample.cells, mark)) for mark in ".,"):
        return "category" if _are_codes(sheet, cells, sample) else "number"
    if sample.mostly_matches(numerals.CLOCK):
        return "number"
    if sample.mostly_matches(DATE_SHAPE):
        return "date"
    _refuse_quantities(sheet, cells, sample)
    return "category"


def guess_feature_kind(reader: ColumnReader, name: str) -> str | None:
    """As `guess_kind`, but numbers that may be a spreadsheet's dates need the user's word."""
    kind, sheet = guess_kind(reader, name), reader.sheet
    if sheet.is_parquet or kind not in ("number", None):
        return kind
    if not _may_be_serials(reader.numbers(name, IF_CATEGORIES)):
        return kind
    if sheet.dialect.date_format == SERIAL:
        return "date"
    cells = sheet.values(name)
    cause = (
        "may be a date that was saved as a spreadsheet's serial number. If so, pass "
        f"--date-format {SERIAL}. If not, name the column with --number."
    )
    raise sheet.fault(cells, cells.is_not_null(), cause)


class Sample:
    """Some of a column's values, from top to bottom."""

    def __init__(self, values: pl.Series) -> None:
        self.cells = values.gather_every(len(values) // _SAMPLE_ROWS + 1)
        self._is_first = self.cells.is_first_distinct()
        self.distinct = self.cells.filter(self._is_first)

    def mostly_matches(self, pattern: str) -> bool:
        return self.is_most(self.cells.str.contains(pattern))

    def mostly(self, parsed: pl.Series) -> bool:
        return self.is_most(parsed.is_not_null())

    def is_most(self, chosen: pl.Series) -> bool:
        """Half the rows, or half the distinct values, so that one common word cannot outvote."""
        n_distinct = (chosen & self._is_first).sum()
        return 2 * chosen.sum() >= len(self.cells) or 2 * n_distinct >= len(self.distinct)


def _are_labels(values: pl.Series, sample: Sample) -> bool:
    """Whether they are, though many of them would pass for numbers or dates."""
    has_few = len(sample.distinct) <= quantities.MOST_LEVELS
    are_bands = has_few and quantities.are_bands(values.unique())
    return are_bands or quantities.are_identifiers(sample.distinct)


def _are_codes(sheet: Sheet, cells: pl.Series, sample: Sample) -> bool:
    """Whether digits have leading zeros, as postcodes do. A few among others leave a doubt."""
    is_padded = cells.str.contains(numerals.PADDED)
    if not is_padded.any() or sample.cells.str.contains(r"\d[.,]\d").any():
        return False
    if sample.cells.str.len_chars().n_unique() > 1 and not sample.mostly_matches(numerals.PADDED):
        cause = "looks like a code, unlike most cells. Name the column with --category or --number."
        raise sheet.fault(cells, is_padded, cause)
    example = cells.filter(is_padded)[0]
    note(f"Column {cells.name!r} is taken as categories, as {example!r} looks like a code.")
    return True


def _refuse_quantities(sheet: Sheet, cells: pl.Series, sample: Sample) -> None:
    """A model keeps no units, so it could not tell 12 lb at prediction from 12 kg in training."""
    if len(sample.distinct) <= 2:  # Two values split the rows alike as categories.
        return
    if sample.is_most(quantities.are_amounts(sample.cells, sample.cells)):
        is_bare = numerals.parse_numbers(cells, ".").is_not_null()
        cause = (
            "is more than a number. Keep units and signs out of the cells or, if the column holds "
            "categories, name it with --category."
        )
        raise sheet.fault(cells, quantities.are_amounts(cells, sample.cells) & ~is_bare, cause)


def _may_be_serials(numbers: pl.Series) -> bool:
    """Whether they are days of our time, and either named like dates or all recent."""
    median = numbers.median()
    if not (isinstance(median, float) and median >= _SERIALS_1950_TO_2060[0]):
        return False
    words = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", numbers.name)
    if _DATE_WORDS.search(words):
        return median <= _SERIALS_1950_TO_2060[1] and numbers.is_between(1, 2 * median).all()
    if _NUMBER_WORDS.search(words) or not numbers.is_between(*_SERIALS_2000_TO_2040).all():
        return False
    return numbers.n_unique() >= _FEWEST_UNNAMED_SERIALS and (numbers % 10 != 0).any()
