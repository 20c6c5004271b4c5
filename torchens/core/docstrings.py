"""Each argument is described once, in the class that declares it, and shown in every subclass."""

import inspect
import re
from functools import cache
from typing import NamedTuple

SECTIONS = "Parameters", "Attributes"

_HEADING = re.compile(rf"^({'|'.join(SECTIONS)})\n-+\n", re.MULTILINE)
_ENTRY = re.compile(r"^(\S.*?)(?: : (.*))?$((?:\n .*)*)", re.MULTILINE)


class Entry(NamedTuple):
    kind: str
    meaning: str  # Its indented lines.


class Docstring(NamedTuple):
    text: str
    sections: dict[str, dict[str, Entry]]


def parse(docstring: str | None) -> Docstring:
    """The opening text of a docstring in NumPy's style, and each section's entries by name."""
    text, *parts = _HEADING.split(inspect.cleandoc(docstring or ""))
    sections: dict[str, dict[str, Entry]] = {title: {} for title in SECTIONS}
    for title, body in zip(parts[::2], parts[1::2], strict=True):
        for names, kind, meaning in _ENTRY.findall(body):
            sections[title] |= dict.fromkeys(names.split(", "), Entry(kind, meaning))
    return Docstring(text.strip(), sections)


def inherited(cls: type) -> str:
    """The class's docstring with its bases' entries added, so that `help` shows every argument."""
    paragraphs = [_as_written(cls).text]
    for title in SECTIONS:
        entries: dict[str, Entry] = {}
        for base in cls.__mro__:
            for name, entry in _as_written(base).sections[title].items():
                entries.setdefault(name, entry)
        lines = [f"{name} : {kind}{meaning}" for name, (kind, meaning) in entries.items()]
        paragraphs.append("\n".join([title, "-" * len(title), *lines]) if lines else "")
    return "\n\n".join(filter(None, paragraphs))


@cache  # It is first asked before the class's docstring is replaced.
def _as_written(cls: type) -> Docstring:
    return parse(cls.__doc__)
