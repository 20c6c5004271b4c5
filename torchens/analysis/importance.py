"""Permutation importance: how far any model's score falls when one column is shuffled."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import narwhals as nw
import numpy as np
import sklearn
import torch
from scipy import sparse
from torch import Tensor

from torchens.analysis.reading import column_names, read_rows
from torchens.core import settings
from torchens.core.estimator import Estimator
from torchens.core.metrics import score_outputs
from torchens.core.model import Array, like_input
from torchens.data.containers import as_array, materialize, shape_of
from torchens.data.dataset import Dataset
from torchens.data.frames import library_of
from torchens.data.table import CPU, Table
from torchens.members.fitted import Foreign
from torchens.monitor.scoring import scorer_for

type Scored = Callable[[int, Array], float]  # The score with a column's rows in this order.


@dataclass(frozen=True, eq=False)
class PermutationImportance:
    """`importances` is (columns, repeats): the fall in the score.

    `importances_mean` and `importances_std` are over the repeats, in the order of `feature_names`.
    """

    importances: Any
    importances_mean: Any
    importances_std: Any
    feature_names: list[str]


def permutation_importance(
    model: Any,
    X: Any,
    y: Any,
    *,
    scoring: Any = None,
    n_repeats: int = 5,
    sample_weight: Any = None,
    random_state: Any = None,
) -> PermutationImportance:
    """Shuffle each column `n_repeats` times, on rows that the model has best not seen.

    The model is ours or any fitted scikit-learn-style estimator. `scoring` is a scorer or its
    name, and by default the model's own `score`.
    """
    n_repeats, X = settings.whole("n_repeats", n_repeats, 1), materialize(X)
    generator = np.random.default_rng(settings.seed(random_state))
    if not (hasattr(model, "fit") and hasattr(model, "predict")):
        raise TypeError(
            f"model must be a fitted estimator, but it is a {type(model).__name__}. Wrap a network "
            "as NeuralClassifier(module, prefit=True) or NeuralRegressor(module, prefit=True)."
        )
    names = column_names(model, X)

    def falls(n_rows: int, scored: Scored) -> Tensor:
        orders = [generator.permutation(n_rows) for _ in range(n_repeats)]
        scores = [[scored(column, order) for order in orders] for column in range(len(names))]
        return scored(0, np.arange(n_rows)) - torch.tensor(scores, dtype=torch.float64, device=CPU)

    if isinstance(model, Estimator):
        if not names:
            raise ValueError("The model was fitted to something other than a table of columns.")
        data = read_rows(model, X, y, sample_weight)
        with model._threads():
            found = falls(data.table.n_rows, _own_scorer(model, data, scoring))
    else:
        extra = {} if sample_weight is None else {"sample_weight": sample_weight}
        score = partial(sklearn.metrics.check_scoring(model, scoring), **extra)
        found = falls(shape_of(X)[0], lambda *how: score(model, _shuffled(X, *how), y))
    parts = found, found.mean(1), found.std(1, correction=0)
    return PermutationImportance(*(like_input(part, X) for part in parts), feature_names=names)  # type: ignore[misc]


def _own_scorer(model: Estimator, data: Dataset, scoring: Any) -> Scored:
    """Cells are shuffled in one encoded copy, unless members need the caller's own table."""
    table, measure = (
        data.table,
        score_outputs if scoring is None else scorer_for(scoring, data.classes),
    )
    predict = model._scores if scoring is None else model._outputs

    def score(rows: Table) -> float:
        return measure(predict(rows), data.target, data.weights)

    if table.sparse_columns().any() or any(isinstance(part, Foreign) for part in model.modules()):
        return lambda *how: score(model._table(_shuffled(table.source, *how)))
    x = next(table.row_chunks(table.n_rows * table.n_columns))[1].clone()
    table = replace(table, blocks=(x,), source=None)

    def scored(column: int, order: Array) -> float:
        kept = x[:, column].clone()
        x[:, column] = kept[torch.from_numpy(order).to(x.device)]
        result = score(table)
        x[:, column] = kept
        return result

    return scored


def _shuffled(X: Any, column: int, order: Array) -> Any:
    """A copy of the caller's table, of its own kind, with one column's rows in this order."""
    if library_of(X):
        frame = nw.from_native(X, eager_only=True)
        return frame.with_columns(frame[:, column][order]).to_native()
    if sparse.issparse(X):
        copy = X.tocsc(copy=True)
        cells = slice(*copy.indptr[column : column + 2])
        copy.indices[cells], copy.has_sorted_indices = order.argsort()[copy.indices[cells]], False
        return copy.sorted_indices().asformat(X.format)
    copy = X.detach().to_dense().clone() if isinstance(X, Tensor) else as_array(X, "X").copy()
    copy[:, column] = copy[order, column]
    return copy
