import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import sparse

from tests.optional import pl, polars_case
from torchens import ForestSelector, RandomForestRegressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 4))
FRAME = pd.DataFrame(X, columns=[*"abcd"]).assign(
    code=RNG.integers(150, size=600).astype(str), city=RNG.choice(["Bern", "Lima"], 600)
)
VALUES = X[:, 1] + 0.7 * X[:, 3] + (FRAME["city"] == "Lima") + RNG.normal(0, 0.3, 600)


@pytest.mark.parametrize(
    "y",
    [VALUES, (VALUES * 1000).astype(int), VALUES > 0, np.where(VALUES > 0, "up", "down")],
    ids=["fractions", "whole values", "flags", "text"],
)
def test_planted_columns_beat_noise_with_many_levels(y):
    model = ForestSelector(3, random_state=0).fit(FRAME, y)
    assert list(model.get_feature_names_out()) == ["b", "d", "city"]
    assert_frame_equal(model.transform(FRAME.iloc[:, ::-1]), FRAME[["b", "d", "city"]])


@pytest.mark.parametrize(
    "convert", [np.float32, sparse.coo_array, torch.tensor, polars_case(lambda: pl.DataFrame)]
)
def test_the_scores_are_the_forests_and_the_container_is_kept(convert):
    given, forest = convert(X), RandomForestRegressor(10, random_state=1)
    model = ForestSelector(0.5, estimator=forest).fit(given, VALUES)
    expected = forest.set_params(oob_score=True).fit(given, VALUES).oob_permutation_importances_
    assert_array_equal(model.scores_, expected)
    assert_array_equal(model.get_support(indices=True), [1, 3])
    kept = model.transform(given)
    assert sparse.issparse(kept) if sparse.issparse(given) else type(kept) is type(given)
    assert_array_equal(
        kept.toarray() if sparse.issparse(kept) else kept,
        np.asarray(given.toarray() if sparse.issparse(given) else given)[:, [1, 3]],
    )
