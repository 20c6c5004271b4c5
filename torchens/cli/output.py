"""Everything the commands print, with users' text made harmless for terminals and spreadsheets."""

import re
import sys
from collections.abc import Iterable, Sequence

# Control characters, line separators, lone surrogates and the marks that reorder text.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Where a formula could begin: a spreadsheet in many countries also splits cells at semicolons.
_FORMULA = re.compile(r"""(?:^|(?<=;))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20].)""")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def printable(value: object) -> str:
    """The value as one line of text, with escapes such as \\x1b for control characters."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(value))


def csv_text(value: object) -> str:
    """Printable text, behind an apostrophe if a spreadsheet would run it as a formula."""
    text = printable(value)
    return text if _NUMBER.fullmatch(text) else _FORMULA.sub("'", text)


def say(line: str = "") -> None:
    """Print a result."""
    print(printable(line), flush=True)


def note(line: str) -> None:
    """Print progress, a warning or an error."""
    print(printable(line), file=sys.stderr, flush=True)


def say_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Print rows in aligned columns."""
    cells = [[printable(f"{v:.4f}" if isinstance(v, float) else v) for v in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def listing(values: Sequence[object], limit: int = 30) -> str:
    shown = ", ".join(map(str, values[:limit]))
    return f"{shown} and {len(values) - limit:,} more" if len(values) > limit else shown


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def quoted(text: str, limit: int = 60) -> str:
    return repr(text if len(text) <= limit else f"{text[:limit]}...")
