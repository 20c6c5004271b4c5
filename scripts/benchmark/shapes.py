"""Generated inputs of awkward shapes, in each container that can hold them."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from tables import Split


class Shape(NamedTuple):
    make: Callable[[np.random.Generator, int], Any]  # A table of so many rows.
    n_rows: int  # As many again are predicted.
    n_classes: int = 2
    containers: tuple[str, ...] = ("numpy", "tensor", "pandas", "polars")


def _numbers(n_columns: int) -> Callable[[np.random.Generator, int], np.ndarray]:
    return lambda rng, n_rows: rng.standard_normal((n_rows, n_columns), np.float32)


def _words(rng: np.random.Generator, n_rows: int) -> sparse.csr_array:
    """Counts of 40 words from 20,000, of which a few are common."""
    words = (20_000 ** rng.random(n_rows * 40)).astype(np.int32)
    rows = np.repeat(np.arange(n_rows, dtype=np.int32), 40)
    return sparse.csr_array((np.ones(len(words), np.float32), (rows, words)), (n_rows, 20_000))


def _text(rng: np.random.Generator, n_rows: int) -> pd.DataFrame:
    """Four columns of numbers, and six of text with from 5 to 3,000 levels."""
    frame = pd.DataFrame(rng.normal(size=(n_rows, 4))).add_prefix("x")
    for n_levels in (5, 30, 200, 1000, 2000, 3000):
        frame[f"of {n_levels}"] = np.char.add("v", rng.integers(n_levels, size=n_rows).astype(str))
    return frame


SHAPES = {
    "small": Shape(_numbers(12), 300),
    "tall": Shape(_numbers(16), 40_000),
    "wide": Shape(_numbers(10_000), 300),
    "sparse": Shape(_words, 4000, containers=("scipy",)),
    "classes": Shape(_numbers(16), 4000, n_classes=200),
    "categories": Shape(_text, 8000, containers=("pandas", "polars")),
}


@cache
def generated(name: str, is_regression: bool, scale: float = 1) -> Split:
    """The target is a noisy, curved function of the first columns."""
    shape, rng = SHAPES[name], np.random.default_rng(0)
    n_rows = int(shape.n_rows * scale)
    X = shape.make(rng, 2 * n_rows)
    if isinstance(X, pd.DataFrame):
        codes = (pd.factorize(X[column])[0] for column in X.columns[4:8])
        x = np.column_stack([X.iloc[:, :4], *(rng.normal(size=c.max() + 1)[c] for c in codes)])
    else:
        x = X[:, 1:9].toarray() if sparse.issparse(X) else X[:, :8]
    scores = np.tanh(x @ rng.normal(size=(8, 8)) / 2) @ rng.normal(size=(8, shape.n_classes))
    scores = (scores - scores.mean(0)) / scores.std(0) + rng.normal(0, 0.3, scores.shape)
    y = scores[:, 0] if is_regression else scores.argmax(1)
    if not is_regression:  # Five folds need five rows of every class.
        y[: 5 * shape.n_classes] = np.arange(shape.n_classes).repeat(5)
    return Split(X[:n_rows], X[n_rows:], y[:n_rows], y[n_rows:])


def held_in(container: str, X: Any) -> Any:
    if container in ("pandas", "polars") and isinstance(X, np.ndarray):
        X = pd.DataFrame(X).add_prefix("x")
    if container == "polars":
        return import_module("polars").from_pandas(X)
    return torch.from_numpy(X) if container == "tensor" else X
