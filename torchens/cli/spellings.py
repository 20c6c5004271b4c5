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
# Case may matter in a short code, such as Aa, and in one that mixes the cases, such as mPa.
_CASELESS = re.compile(r"[^\W\d_]{3}|(?i:^no$)")
_MIXED_CASE = re.compile(r"(?!.*[a-z]{4}).*([a-z][A-Z]|[A-Z]{2}[a-z]{2}\b)")


def without_gaps(cells: pl.Series, *, words: bool) -> pl.Series:
    """Null in place of marks such as `?` and `n/a`, and with `words`, of `NA` or `None` too."""
    is_gap = cells.str.contains(f"^(?:{GAPS if words else _MARKS})$")
    return cells.set(is_gap.fill_null(False), None) if is_gap.any() else cells


def without_null_labels(labels: pl.Series) -> pl.Series:
    """Null for what R and databases write for a gap. Beside codes such as EU, NA is a place."""
    has_codes = labels.filter(~labels.is_in(["NA", "NULL", "YES", "NO"])).str.contains(
        "^[A-Z]{2,4}$"
    )
    gaps = ["NaN", "nan", "NULL", "null", *([] if has_codes.any() else ["NA"])]
    return labels.set(labels.is_in(gaps).fill_null(False), None)


def parse_booleans(cells: pl.Series) -> pl.Series:
    """Null where a cell is neither."""
    words = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
    return cells.str.to_lowercase().replace_strict(words, default=None, return_dtype=pl.Boolean)


def name_key(name: str) -> str:
    """A key under which the ways to type a column's name meet."""
    return _regular(name).casefold()


def word_key(text: str) -> str:
    """A key under which the ways to type a category meet: "New York" and "new  york."."""
    is_word = _CASELESS.search(text) and not _MIXED_CASE.match(text)
    return _folded(text) if is_word else _regular(text)


def value_key(value: object) -> object:
    """The same for any value: 7, 7.0 and 007 meet, and so do TRUE and 1."""
    text = word_key(str(value))
    try:
        number = Decimal({"true": "1", "false": "0"}.get(text, text.replace(",", ".")))
    except InvalidOperation:
        return text
    return number if number.is_finite() else text


def rarer_spellings(cells: pl.Series) -> dict[str, str]:
    """Each text that is only another way to type a commoner one, and that one."""
    distinct = [*filter(None, cells.unique().to_list())]
    if (n_folded := len(set(map(_folded, distinct)))) == len(distinct):
        return {}
    # If case tells some codes apart, as AaBb from aabb, it does so for AABB as well.
    key = word_key if len(set(map(word_key, distinct))) == n_folded else _regular
    texts = [text for text, _ in Counter(cells.drop_nulls().to_list()).most_common()]
    usual = {key(text): text for text in reversed(texts)}
    return {text: other for text in texts if (other := usual[key(text)]) != text}


def _folded(text: str) -> str:
    return name_key(text).removesuffix(".")


def _regular(text: str) -> str:
    """With single spaces, and one code for letters that Unicode has in several forms."""
    return " ".join(unicodedata.normalize("NFKC", text).split())
