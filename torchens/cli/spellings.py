"""How gaps, booleans and words are spelled."""

import re
import unicodedata
from collections import Counter
from decimal import Decimal, InvalidOperation

import polars as pl

# Spreadsheet errors come in the user's language: #VALUE!, #WERT!, #N/A, #NV.
_ERRORS = r"#[\p{Lu}\xa1\xbf][\p{Lu}/0_. ]+[!?]|#\p{Lu}/\p{Lu}|#NV|Err:\d{3}"
_MARKS = rf"|\?|(?i:#?n/a|<na>)|\\N|{_ERRORS}"
# These may be real categories (NA is Namibia), so they are gaps only among numbers and the like.
_WORDS = r"(?i:n\.?a\.?|-?nan|nat|null|none|nil|missing|unknown)|[-\u2013\u2014.#]+"
GAPS = f"{_MARKS}|{_WORDS}"
_CASELESS = re.compile(r"[^\W\d_]{3}|(?i:^no$)")  # In a short code, such as Aa, case may matter.


def without_gaps(cells: pl.Series, *, words: bool) -> pl.Series:
    """Null in place of marks such as `?` and `n/a`, and with `words`, of `NA` or `None` too."""
    is_gap = cells.str.contains(f"^(?:{GAPS if words else _MARKS})$")
    return cells.set(is_gap.fill_null(False), None) if is_gap.any() else cells


def parse_booleans(cells: pl.Series) -> pl.Series:
    """Null where a cell is neither."""
    words = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
    return cells.str.to_lowercase().replace_strict(words, default=None, return_dtype=pl.Boolean)


def name_key(name: str) -> str:
    """A key under which the ways to type a column's name meet."""
    return _regular(name).casefold()


def word_key(text: str) -> str:
    """A key under which the ways to type a category meet: "New York" and "new  york."."""
    return name_key(text).removesuffix(".") if _CASELESS.search(text) else _regular(text)


def value_key(value: object) -> object:
    """The same for any value: 7, 7.0 and 007 meet, and so do TRUE and 1."""
    text = word_key(str(value))
    try:
        number = Decimal({"true": "1", "false": "0"}.get(text, text.replace(",", ".")))
    except InvalidOperation:
        return text
    return number if number.is_finite() else text


def rarer_spellings(cells: pl.Series) -> dict[str, str]:
    """Each text that has the `word_key` of a commoner one, and that one."""
    distinct = [*filter(None, cells.unique().to_list())]
    if len(set(map(word_key, distinct))) == len(distinct):
        return {}
    texts = [text for text, _ in Counter(cells.drop_nulls().to_list()).most_common()]
    usual = {word_key(text): text for text in reversed(texts)}
    return {text: other for text in texts if (other := usual[word_key(text)]) != text}


def _regular(text: str) -> str:
    """With single spaces, and one code for letters that Unicode has in several forms."""
    return " ".join(unicodedata.normalize("NFKC", text).split())
