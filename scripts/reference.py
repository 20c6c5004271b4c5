"""Write docs/api.md from the docstrings of every public name."""

import inspect
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torchens
from torchens.core.docstrings import Entry, parse
from torchens.core.estimator import Classifier
from torchens.core.model import Model

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
OPENING = """\
# API reference

`python scripts/reference.py` writes this page from the docstrings, which `help` also shows. Every
name is imported from `torchens`, or from the module in its heading. A *share* is a float above 0
and up to 1. "For classes" means in classification, and "for values" in regression.

These arguments mean the same in every method and function:

| Argument | Meaning |
| --- | --- |"""
USUAL = {
    "X": "The rows, [in any container](estimators.md#input)",
    "y": "Their labels or target values",
    "sample_weight": "A weight for each row",
    "model": "A fitted estimator",
    "estimator": "An estimator, of which copies are fitted",
    "path": "The name of a file",
    "random_state": "A seed or a NumPy generator",
    "ax": "Matplotlib axes to draw on. By default they are those of a new figure.",
}
# A method for users takes X, or is one of these. The others are called by ensembles and by `load`.
_WITHOUT_X = {"forward", "save", "leaderboard", "get_depth", "get_n_leaves"}

type Rows = dict[str, tuple[str, ...]]


def estimators() -> list[type]:
    return [getattr(torchens, name) for name in sorted(torchens.__all__) if name[0].isupper()]


def others() -> dict[str, list[Any]]:
    """The public functions and result classes, by module."""
    modules = torchens, torchens.analysis, torchens.plots
    found = {m.__name__: [getattr(m, name) for name in sorted(m.__all__)] for m in modules}
    return {name: [own for own in each if own not in estimators()] for name, each in found.items()}


def members(cls: type) -> dict[str, Any]:
    """The methods and properties that users call, without those of scikit-learn and torch."""
    found = {}
    for name in (name for name in dir(cls) if name[0] != "_"):
        member = inspect.getattr_static(cls, name)
        function = inspect.unwrap(member.fget if isinstance(member, property) else member)
        if not (inspect.isfunction(function) and function.__module__.startswith("torchens")):
            continue
        if name[-1] == "_" or name in _WITHOUT_X or "X" in inspect.signature(function).parameters:
            found[name] = function
    return found


def call(name: str, function: Any) -> str:
    """The signature without its types."""
    given = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in given if p.name != "self"]
    return f"`{name}{inspect.Signature(bare)}`".replace("'", '"')


def one_line(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", r"\|")


def described(entry: Entry) -> str:
    return one_line(f"*{entry.kind}*. {entry.meaning}")


def table(header: str, rows: Iterable[Iterable[str]]) -> list[str]:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    rule = "|" + " --- |" * len(header.split("|"))
    return ["\n".join([f"| {header} |", rule, *lines])] if lines else []


def argument_rows(cls: type) -> Rows:
    entries = parse(cls.__doc__).sections["Parameters"]
    return {
        f"`{name}`": (f"`{own.default!r}`".replace("'", '"'), described(entries[name]))
        for name, own in inspect.signature(cls.__init__).parameters.items()
        if name != "self"
    }


def member_rows(cls: type) -> Rows:
    rows: Rows = {
        f"`{name}`" if name[-1] == "_" else call(name, member): (one_line(inspect.getdoc(member)),)
        for name, member in sorted(members(cls).items(), key=lambda pair: pair[0][-1] == "_")
    }
    attributes = parse(cls.__doc__).sections["Attributes"]
    return rows | {f"`{name}`": (described(entry),) for name, entry in attributes.items()}


def tables(classes: list[type], shared: list[type]) -> Iterator[str]:
    """What the classes have beyond the `shared` ones. A row that only one of two has says which."""
    kinds = {
        "Argument | Default | Meaning": argument_rows,
        "Method or result | Meaning": member_rows,
    }
    for header, rows_of in kinds.items():
        known = {row for cls in shared for row in rows_of(cls).items()}
        owners: dict[tuple[str, tuple[str, ...]], list[type]] = {}
        for cls in classes:
            for row in rows_of(cls).items():
                owners.setdefault(row, []).append(cls)
        rows = [
            (name + ("" if own == classes else f" ({task(own[0]).lower()})"), *cells)
            for (name, cells), own in owners.items()
            if (name, cells) not in known
        ]
        yield from table(header, rows)


def task(cls: type) -> str:
    return "".join(re.findall("Classifier$|Regressor$", cls.__name__))


def sections() -> Iterator[str]:
    from torchens.ensembles.base import EnsembleClassifier

    yield "\n".join([OPENING, *(f"| `{name}` | {meaning} |" for name, meaning in USUAL.items())])
    bases = {
        "Every estimator": Model,
        "Classifiers and regressors": Classifier,
        "Ensembles of them": EnsembleClassifier,
    }
    for place, (title, base) in enumerate(bases.items()):
        yield f"## {title}"
        yield from tables([base], list(bases.values())[:place])
    yield "Only classifiers have `classes_` and probabilities."
    yield "## Estimators"
    yield "Each table lists what a class adds to those above, or does differently."
    for _, family in groupby(estimators(), lambda cls: cls.__name__.removesuffix(task(cls))):
        classes = list(family)
        yield "### " + ", ".join(f"`{cls.__name__}`" for cls in classes)
        yield from dict.fromkeys(parse(cls.__doc__).text for cls in classes)
        yield from tables(classes, list(bases.values()))
    for module, each in others().items():
        yield f"## Functions in `{module}`"
        for own in sorted(each, key=inspect.isclass):
            text, entries = parse(own.__doc__)
            yield f"### `{own.__name__}`"
            yield from [text] if inspect.isclass(own) else [call(own.__name__, own), text]
            for title, header in ("Parameters", "Argument"), ("Attributes", "Field"):
                rows = ((f"`{name}`", described(entry)) for name, entry in entries[title].items())
                yield from table(f"{header} | Meaning", rows)


def page() -> str:
    return "\n\n".join(sections()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
