"""The features that the tensor learners are given, and what those learners share."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.datasets import load_wine
from sklearn.preprocessing import StandardScaler

import torchens
from tests.supervised import CLASSES
from tests.trees.engines.modes import PretendCard, RejectMeta
from torchens import GaussianNB, KNeighborsClassifier, LogisticRegression, Perceptron, Ridge
from torchens.data.dataset import read_dataset
from torchens.learners.prepared_model import PreparedModel

LEARNERS = [cls for cls in CLASSES if isinstance(cls(), PreparedModel)]
WINE, Y = load_wine(return_X_y=True, as_frame=True)
X = WINE.to_numpy()
RAW = WINE.iloc[:, :3].assign(ash=WINE["ash"].mask(WINE["hue"] > 1.2), lot=["a", "b"] * 89)


def features(model, table):
    return model.preparation_(model.encode(table)).numpy(force=True)


@pytest.mark.parametrize(
    ("table", "is_scaled"),
    [
        (X, False),
        (torch.tensor(X), False),
        (WINE, True),
        (WINE / WINE.std(), False),
        (X * 1e-12, True),
        (X * 1e12, True),
        (np.where(X > 1600, np.nan, X), True),
        (RAW, True),
    ],
    ids=["array", "tensor", "frame", "frame in one unit", "tiny", "huge", "gaps", "text"],
)
def test_only_clean_numbers_are_left_as_they_are(table, is_scaled):
    assert Ridge().fit(table, Y).scaled_ is is_scaled
    assert Ridge(scale=not is_scaled).fit(table, Y).scaled_ is not is_scaled


def test_scaling_is_standardising_by_weight():
    weights = np.arange(len(Y)) % 3 + 0.5
    expected = StandardScaler().fit(X, sample_weight=weights).transform(X)
    assert_allclose(features(Ridge().fit(WINE, Y, weights), WINE), expected, atol=1e-12)


@pytest.mark.parametrize("keep_gaps", [False, True])
def test_a_sparse_tables_stored_cells_give_its_dense_twins_features(keep_gaps):
    x = sparse.random_array((1100, 1000), density=0.02, rng=0).toarray()
    x[::3, 4] = x[1::3, 4] = 1e9 + np.arange(367)  # It is shifted, zeros and all.
    x[::50, 4:6], x[1::70, 5], x[2, 9] = np.nan, -np.inf, np.inf
    stored, dense = (GaussianNB().fit(t, x[:, 1] > 0) for t in (sparse.csr_array(x), x))
    x[5, 20:23] = np.nan, np.inf, -np.inf  # These have no flags.
    found = stored.preparation_.matrix(stored._table(sparse.csr_array(x)), keep_gaps=keep_gaps)
    assert_allclose(found.toarray(), dense.preparation_(dense.encode(x), keep_gaps), atol=1e-12)


def test_a_large_sparse_table_is_summarised_as_its_dense_twin():
    x = sparse.random_array((1100, 1000), density=0.02, rng=0).toarray()
    x[:, :3] = np.column_stack([np.full(1100, 0.3), np.linspace(2, 3, 1100), -x[:, 2]])
    ours, dense = (GaussianNB(scale=True).fit(t, x[:, 1] > 2.3) for t in (sparse.csr_array(x), x))
    assert_allclose(
        ours.preparation_.stand_ins.cpu(), dense.preparation_.stand_ins.cpu(), atol=1e-9
    )
    assert_allclose([ours.theta_, ours.var_], [dense.theta_, dense.var_], atol=1e-12)


def test_gaps_infinities_and_categories_become_stand_ins_and_flags():
    frame = pd.DataFrame({"x": [1, 5, np.nan, np.inf], "city": ["Lima", "Bern", None, "Lima"]})
    model = Ridge(scale=False).fit(frame, [0, 1, 2, 3])
    names = ["x", "x=nan", "x=inf", "city=Bern", "city=Lima", "city=nan"]
    assert_array_equal(model.prepared_names_, names)
    new = pd.DataFrame({"x": [9, np.nan, np.inf, -np.inf], "city": ["Bern", "Lima", None, "Oslo"]})
    expected = [[9, 0, 0, 1, 0, 0], [3, 1, 0, 0, 1, 0], [5, 0, 1, 0, 0, 1], [1, 0, 0, 0, 0, 1]]
    assert_allclose(features(model, new), expected)


def test_coefficients_are_in_the_columns_own_units():
    model = LogisticRegression().fit(WINE, Y)
    assert_allclose(X @ model.coef_.T + model.intercept_, model.decision_function(WINE))


@pytest.mark.parametrize("cls", LEARNERS)
def test_many_categories_become_one_number_and_identifiers_none(cls):
    shop = np.random.default_rng(0).integers(100, size=1500)
    frame = pd.DataFrame({"shop": shop.astype(str), "id": np.arange(1500).astype(str)})
    model = cls().fit(frame[:1000], shop[:1000] % 2)
    assert model.prepared_names_.tolist() == ["shop (target 0)"]
    assert np.mean(model.predict(frame[1000:]).round() == shop[1000:] % 2) > 0.97


@pytest.mark.parametrize("cls", LEARNERS)
def test_a_table_without_any_usable_column_still_predicts(cls):
    frame = pd.DataFrame({"id": np.arange(40).astype(str)})
    model = cls().fit(frame, np.arange(40) > 1)
    assert len(set(model.predict(frame).tolist())) == 1


@pytest.mark.parametrize("cls", [cls for cls in LEARNERS if is_classifier(cls())])
@pytest.mark.parametrize(("n_classes", "present"), [(2, [0]), (2, [1]), (3, [0, 2]), (3, [1])])
def test_a_class_that_a_sample_lacks_is_never_predicted(cls, n_classes, present):
    y = np.minimum(Y, n_classes - 1)
    data = read_dataset(WINE, y, classification=True, owner="test")
    rows = np.flatnonzero(np.isin(y, present))
    model = cls().fit_dataset(data.take(torch.from_numpy(rows)))
    assert_allclose(model.predict_proba(WINE)[:, present].sum(1), 1)
    assert model.score(WINE.iloc[rows], y[rows]) > 0.95


@pytest.mark.parametrize("cls", LEARNERS)
@pytest.mark.cpu_only("The card is pretended.")
def test_no_tensor_is_on_the_wrong_device(cls):
    expected = cls().fit(RAW, Y, Y + 1).predict(RAW)
    with PretendCard():
        assert_allclose(cls(device="cuda:0").fit(RAW, Y, Y + 1).predict(RAW), expected)
    with torch.device("meta"), RejectMeta():
        assert_allclose(cls().fit(RAW, Y, Y + 1).predict(RAW), expected)


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (Ridge, "scale", "yes"),
        (Ridge, "alpha", -1),
        (Ridge, "fit_intercept", None),
        (LogisticRegression, "C", 0),
        (LogisticRegression, "tol", np.nan),
        (LogisticRegression, "max_iter", 0),
        (LogisticRegression, "class_weight", "even"),
        (Perceptron, "eta0", 0),
        (Perceptron, "shuffle", 2),
        (GaussianNB, "priors", [0.5, 0.5]),
        (GaussianNB, "priors", "flat"),
        (GaussianNB, "var_smoothing", -1),
        (KNeighborsClassifier, "n_neighbors", 0),
        (KNeighborsClassifier, "n_neighbors", 179),
        (KNeighborsClassifier, "weights", "far"),
    ],
)
def test_impossible_settings_are_refused_by_name(cls, name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        cls(**{name: value}).fit(X, Y)


@pytest.mark.parametrize("cls", LEARNERS)
def test_an_ensemble_of_them_saves_and_loads(cls, device, tmp_path):
    ensemble = torchens.AdaBoostClassifier if is_classifier(cls()) else torchens.AdaBoostRegressor
    model = ensemble(cls(), n_estimators=2, random_state=0).fit(RAW, Y > 0)
    model.save(tmp_path / "model")
    assert_array_equal(torchens.load(tmp_path / "model", device).predict(RAW), model.predict(RAW))


@pytest.mark.parametrize("cls", LEARNERS)
def test_a_file_whose_parts_do_not_fit_is_refused(cls, tmp_path):
    model = cls().fit(RAW, Y)
    model.preparation_ = cls().fit(RAW.assign(lot=1), Y).preparation_
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="does not suit"):
        torchens.load(tmp_path / "model")
