"""A job beyond the limits is refused at once, and one within them is not."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import torchens as te
from tests.supervised import PUBLIC
from torchens.core.estimator import Classifier
from torchens.data import limits

_RNG = np.random.default_rng(0)
X = _RNG.normal(size=(6000, 2))
CLASSES = [cls for cls in PUBLIC if isinstance(cls, type)]
PRICES = np.exp(7 + X[:, 0] / 2).round().astype(int)
CODES = np.arange(6000) % 1500


def named(cls):
    return cls.__name__


@pytest.mark.parametrize("cls", [c for c in CLASSES if issubclass(c, Classifier)], ids=named)
def test_every_classifier_refuses_amounts(cls):
    for y in X[:, 0], PRICES:
        with pytest.raises(ValueError, match="Use a regressor"):
            cls().fit(X, y)


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (PRICES.astype(np.float32), "amounts"),
        (pd.Series(PRICES, dtype="Int64"), "amounts"),
        (PRICES.astype(object), "amounts"),
        (-PRICES, "amounts"),
        (PRICES[:200], "amounts"),
        (np.arange(6000), "identifier"),
        (np.char.add("customer ", np.arange(6000).astype(str)), "identifier"),
    ],
    ids=["float", "nullable", "object", "negative", "few rows", "row number", "text"],
)
def test_amounts_and_identifiers_are_no_classes(y, cause):
    with pytest.raises(ValueError, match=f"{len(set(y)):,} different values.*{cause}"):
        te.GaussianNB().fit(X[: len(y)], y)


@pytest.mark.parametrize(
    "y",
    [CODES, CODES + 1, (7 * CODES).astype(str), 1000 + 7 * (CODES % 300), CODES[:500].astype(str)],
    ids=["codes", "codes from 1", "text", "hundreds of numbers", "one row each"],
)
def test_many_true_classes_are_learned(y):
    rows = X[: len(y)]
    assert te.KNeighborsClassifier(1).fit(rows, y).score(rows, y) == 1


@pytest.mark.parametrize(("n_classes", "n_each"), [(120, 2), (1500, 4)])
def test_scattered_numbers_that_all_recur_are_classes(n_classes, n_each):
    y = np.tile(10_000 + np.random.default_rng(0).choice(90_000, n_classes, replace=False), n_each)
    assert te.KNeighborsClassifier(1).fit(X[: len(y)], y).score(X[: len(y)], y) == 1


def test_amounts_are_refused_however_many_rows_there_are():
    y = np.random.default_rng(0).normal(5000, 500, 300_000).round()
    with pytest.raises(ValueError, match="amounts"):
        te.GaussianNB().fit(y[:, None], y)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_a_categorical_dtype_declares_any_labels_to_be_classes(library):
    module, labels = pytest.importorskip(library), 7 * np.arange(1200)
    y = {
        "pandas": lambda: module.Categorical(labels),
        "polars": lambda: module.Series(labels.astype(str), dtype=module.Categorical),
        "pyarrow": lambda: module.array(labels).dictionary_encode(),
    }[library]()
    assert te.KNeighborsClassifier(1).fit(X[:1200], y).score(X[:1200], y) == 1


def test_too_many_classes_are_refused():
    with pytest.raises(ValueError, match="at most 100,000 classes"):
        limits.check_classes(np.arange(100_001), torch.arange(100_001), are_declared=True)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (np.broadcast_to(0.0, (2**31, 2)), "2,147,483,648 rows"),
        (sparse.coo_array((2**31, 2)), "2,147,483,648 rows"),
        (sparse.csr_array((2, 2**31)), "2,147,483,648 columns"),
    ],
    ids=["rows", "sparse rows", "columns"],
)
def test_a_table_that_is_too_large_is_refused_unread(table, cause):
    with pytest.raises(ValueError, match=f"{cause}.*at most"):
        te.IsolationForest().fit(table)


@pytest.mark.parametrize("cls", [c for c in CLASSES if hasattr(c(), "n_estimators")], ids=named)
def test_too_many_members_are_refused(cls):
    with pytest.raises(ValueError, match=r"n_estimators.*1,000,000"):
        cls(n_estimators=10**9).fit(X[:20], CODES[:20] % 2)


def test_too_many_threads_are_refused():
    with pytest.raises(ValueError, match=r"n_jobs.*1,024"):
        te.GaussianNB(n_jobs=1025).fit(X, CODES % 2)


@pytest.mark.cpu_only("It is the host's memory that the system grants without having it.")
@pytest.mark.parametrize(
    "cls",
    [
        te.GradientBoostingClassifier,
        te.AdaBoostClassifier,
        te.LogisticRegression,
        te.StackingClassifier,
        te.AutoEnsembleClassifier,
    ],
    ids=named,
)
def test_scores_that_cannot_fit_in_memory_are_refused(cls, monkeypatch):
    monkeypatch.setattr(limits, "_memory", lambda: 10**7)
    with pytest.raises(MemoryError, match="6,000 rows in 1,500 classes"):
        cls().fit(X, CODES)


@pytest.mark.cpu_only("It is the host's memory that the system grants without having it.")
def test_bins_that_cannot_fit_in_memory_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "_memory", lambda: 10**7)
    model, thin = te.RandomForestClassifier(1, max_depth=2), sparse.eye_array(6000)
    with pytest.raises(MemoryError, match="6,000 rows and 6,000 columns"):
        model.fit(np.broadcast_to(np.float32(0), thin.shape), CODES % 2)
    with pytest.raises(MemoryError, match="6,000 rows and 6,000 columns"), te.use_engine("tensor"):
        model.fit(thin, CODES % 2)
    with te.use_engine("numba"):  # It keeps only the stored cells.
        assert model.fit(thin, CODES % 2).n_features_in_ == 6000


@pytest.mark.cpu_only("It is the host's memory that the system grants without having it.")
def test_out_of_bag_scores_that_cannot_fit_in_memory_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "_memory", lambda: 10**7)
    with pytest.raises(MemoryError, match="6,000 rows in 1,500 classes"):
        te.RandomForestClassifier(oob_score=True).fit(X, CODES)


@pytest.mark.parametrize(
    ("groups", "files", "swap_kib"),
    [
        ("0::/", {"memory.max": 5000}, 0),
        ("0::/job/step", {"job/memory.max": 5000, "job/step/memory.max": "max"}, 0),
        ("4:memory:/job\n1:cpu:/\n0::/", {"memory/job/memory.limit_in_bytes": 5000}, 0),
        ("4:memory:/docker/1", {"memory/memory.limit_in_bytes": 5000}, 0),
        ("0::/", {"memory.max": 5000 - 2048}, 2),
    ],
    ids=["container", "inherited", "version 1", "container in version 1", "swap"],
)
def test_memory_is_that_of_the_tightest_cgroup_and_the_swap(groups, files, swap_kib, tmp_path):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in files.items()}
    files |= {"proc/self/cgroup": groups, "proc/meminfo": f"SwapTotal:   {swap_kib} kB"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert limits._memory(tmp_path) == 5000


@pytest.mark.cpu_only("A card has its own error.")
def test_an_allocation_that_fails_names_the_job():
    model = te.MLPClassifier(hidden_layer_sizes=2**30, n_heads=2**20)  # Beyond any address space.
    with pytest.raises(MemoryError, match="MLPClassifier on 20 rows and 2 columns in 2 classes"):
        model.fit(X[:20], CODES[:20] % 2)
    assert not hasattr(model, "classes_")
