"""Telling amounts, such as 12 kg, from labels that have digits in them, such as 12B or 65+."""

import polars as pl

from torchens.cli.dates import DATE_SHAPE
from torchens.cli.numerals import parse_numbers

MOST_LEVELS = 12  # So few values lose little as categories.

_DIGITS = r"[-+\u2212]?((\d{1,3}([.,'\s]\d{3})+|\d+)([.,]\d+)?|[.,]\d+)"
_KNOWN_UNIT = (
    r"[BKLMVWdghklmstxy]|(?i:[kmgt](i?b|wh?|hz)|hz|[kmc]m|[km]gs?|[mcd]l|lbs?|oz|ft|in|mi|yd|ms"
    r"|min|sec|hrs?|yrs?|mo|cc|hp|px|pcs?|bn|mn|mph|kph|rpm|mah|ppm|db|eur|usd|gbp|chf|kr)"
)
_UNIT = rf"[^\d\s]{{1,12}}[23]?|[\p{{Ll}}. /]{{1,20}}| ({_KNOWN_UNIT})"
_CURRENCY = r"[A-Z]{3} |USD|EUR|GBP|CHF|\pL{0,3}\p{Sc} ?|\pL{1,6}\. |(kr|Rs|Rp|RM|z\u0142) ?"
# Numbers with something else: 12 kg, <5, EUR 3, ca. 1.5, $12K, ="12", 1.5 +- 0.2, 3h 20m.
_AMOUNT = (
    rf"^[<>~=\u2248\u2264\u2265'\x22\s]*{_DIGITS}({_UNIT})?$"
    rf"|^({_CURRENCY}){_DIGITS}( ?({_KNOWN_UNIT}))?$|^\d+ ?h ?\d+ ?m(in)?$"
    r"|^-?\d+[.,]\d+([\s\xb1]|[dD][+-]\d)|^\d+' ?[\d.]+\x22?$|^(\d+ )?\d{1,3}/\d{1,3}$"
    r"|^\pL{1,3} ?-?\d+,[\d,.]+$|^\pL{1,3} -?\d+\.\d+$"
)
_STREETS = "street|avenue|ave|road|rd|lane|ln|drive|dr|boulevard|blvd|way|place|court|rue|calle"
# Such as 2nd, "1. poor", "1-Low" and "12 Elm St".
_LABEL = (
    rf"(?i)^\d+(st|nd|rd|th)$|^\d\d?[-.):=] ?\pL{{3}}|^\d+ (.* )?({_STREETS})\b|^\d+ \pL+ st\.?$"
)
_BOUND = r"^[<>\u2264\u2265]"


def are_amounts(cells: pl.Series, sample: pl.Series) -> pl.Series:
    """Which of the cells are, going by what a `sample` of their column has in common."""
    amount, label, has_few = _AMOUNT, _LABEL, sample.n_unique() <= MOST_LEVELS
    tails = sample.filter(sample.str.contains(rf"^{_DIGITS} \D")).str.replace(f"^{_DIGITS}", "")
    if len(tails):  # However long it is, what follows most numbers alike is a unit.
        amount += rf"|^{_DIGITS}{pl.escape_regex(tails.mode().sort()[0])}$"
    if len(letters := sample.str.extract(r"^\d+([A-Za-z]{1,3})$").drop_nulls()):
        is_unit = letters.str.contains(f"^({_KNOWN_UNIT})$")
        if not has_few:
            is_unit |= letters == letters.mode().sort()[0]
        if 4 * is_unit.sum() < 3 * len(letters):  # They are seats, sizes or the like.
            label += r"|^\d+[a-z]{1,3}$"
    if has_few:
        label += f"|{_BOUND}"
    return cells.str.contains(amount) & ~cells.str.contains(label)


def are_bands(values: pl.Series) -> bool:
    """Whether some distinct values are a few whole steps up to an open one, as in 1, 2 and 3+."""
    is_open = values.str.contains(r"^\d+ ?(\+|(or )?more)")
    if len(values) > MOST_LEVELS or not is_open.any() or values.str.contains(r"\d[.,]\d").any():
        return False
    starts = values.str.extract("([0-9]+)").cast(pl.Float64)
    return starts.filter(is_open).min() == starts.max()


def are_identifiers(values: pl.Series) -> bool:
    """Whether some distinct values are versions, ZIP+4 codes or seasons such as 2012-13.

    Many of these pass for numbers or dates. Those that cannot must be too common to be slips.
    """
    shaped = values.filter(values.str.contains(r"^(\d+(\.\d+){2,3}|\d{5}-\d{4}|\d{4}-\d\d)$"))
    if len(shaped) < 2:
        return False
    is_other = shaped.str.contains(DATE_SHAPE) | parse_numbers(shaped, ",").is_not_null()
    return bool((~is_other).sum() >= max(2, len(values) / 10))
