"""Permutation importance against its known value for a line, in every kind of table."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import LinearRegression

import torchens as te
from tests.optional import names_of, pl
from torchens.analysis import permutation_importance

X = np.random.default_rng(0).normal(size=(2000, 3))
Y, NAMES = X @ [2.0, 1.0, 0.0], ["a", "b", "c"]
CONTAINERS = {
    "array": np.array,
    "sparse": sparse.csr_array,
    "tensor": torch.tensor,
    "pandas": lambda X: pd.DataFrame(X, range(len(X), 0, -1), NAMES),
    "unnamed": pd.DataFrame,
    "polars": lambda X: pl.DataFrame(X, NAMES),
    "arrow": lambda X: pa.table(dict(zip(NAMES, X.T, strict=True))),
}


@pytest.mark.parametrize("container", names_of(CONTAINERS))
@pytest.mark.parametrize(
    "model",
    [te.Ridge(1e-9), LinearRegression(), te.BaggingRegressor(LinearRegression(), 2)],
    ids=str,
)
def test_shuffling_a_term_of_a_line_adds_twice_its_variance(model, container):
    rows, orders = CONTAINERS[container](X), np.random.default_rng(0)
    found = permutation_importance(
        model.fit(rows, Y), rows, Y, scoring="neg_mean_squared_error", n_repeats=2, random_state=0
    )
    expected = np.stack([((X - X[orders.permutation(2000)]) ** 2).mean(0) for _ in "ab"], 1) * [
        [4],
        [1],
        [0],
    ]
    assert_allclose(found.importances, expected, atol=1e-4)
    assert_allclose(found.importances_mean, [8, 2, 0], rtol=0.08, atol=1e-4)
    assert_allclose(found.importances_std, expected.std(1), atol=1e-4)
    assert_array_equal(rows.toarray() if container == "sparse" else np.asarray(rows), X)


def test_text_columns_are_matched_by_name_and_weights_count():
    frame = pd.DataFrame({"noise": X[:, 0], "town": np.where(X[:, 1] > 0, "Bern", None)})
    model = te.DecisionTreeClassifier().fit(frame, X[:, 1] > 0)
    found = permutation_importance(model, frame[["town", "noise"]], X[:, 1] > 0, random_state=0)
    assert found.feature_names == ["noise", "town"]
    assert_allclose(found.importances_mean, [0, 0.5], atol=0.03)
    in_bern = permutation_importance(model, frame, X[:, 1] > 0, sample_weight=X[:, 1] > 0)
    assert not in_bern.importances.any()


def test_a_bare_network_is_told_how_to_become_a_model():
    with pytest.raises(TypeError, match="prefit=True"):
        permutation_importance(torch.nn.Linear(3, 1), X, Y)
