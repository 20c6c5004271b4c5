"""`torchens predict`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import polars as pl

from torchens.cli.loading import load_predictor
from torchens.cli.matching import features_for, readers_for
from torchens.cli.options import Dialect
from torchens.cli.output import counted, csv_text, note
from torchens.core.files import atomic_path

_BATCH_ROWS = 10_000


def run_predict(
    model_path: Path, table: Path, dialect: Dialect, out: Path | None, *, proba: bool
) -> None:
    model = load_predictor(model_path)
    if proba and not hasattr(model, "classes_"):
        raise ValueError(f"--proba needs a classifier, and this is a {type(model).__name__}.")
    answer, n_rows = _probabilities if proba else _predictions, 0
    with _opened(out) as file:
        for reader in readers_for(model, table, dialect):
            names, values = answer(model, features_for(model, reader))
            # The header is a row of its own, since escaping can make two names equal.
            header = [] if n_rows else [pl.DataFrame([list(map(csv_text, names))], orient="row")]
            for part in (*header, *values.iter_slices(_BATCH_ROWS)):
                file.write(part.write_csv(include_header=False).encode())
            file.flush()
            n_rows += len(values)
    if out is not None:
        note(f"Wrote {counted(n_rows, 'row')} to {out}.")


@contextmanager
def _opened(out: Path | None) -> Iterator[BinaryIO]:
    if out is None:
        yield sys.stdout.buffer
        return
    with atomic_path(out) as temporary, temporary.open("wb") as file:
        yield file


def _probabilities(model: Any, features: pl.DataFrame) -> tuple[list[object], pl.DataFrame]:
    names = _labels(model.classes_).to_list()
    return names, pl.DataFrame(model.predict_proba(features), orient="row")


def _predictions(model: Any, features: pl.DataFrame) -> tuple[list[object], pl.DataFrame]:
    name, predictions = model.target_name_ or "prediction", model.predict(features)
    if hasattr(model, "classes_"):
        labels = _labels(predictions)
        return [name], labels.replace({text: csv_text(text) for text in labels.unique()}).to_frame()
    values = pl.DataFrame(predictions.reshape(len(features), -1), orient="row")
    return [name] if values.width == 1 else [f"{name}_{i}" for i in range(values.width)], values


def _labels(array: Any) -> pl.Series:
    return pl.Series(array.tolist(), strict=False).cast(pl.String)
