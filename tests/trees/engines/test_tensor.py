"""The tensor engine's readiness for a GPU. Each check is also shown to catch a planted fault."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.base import clone, is_classifier
from torch._subclasses import fake_tensor
from torch.utils._pytree import tree_map_only

from tests.trees.engines.modes import CARD, LargestTensor, PretendCard, RejectMeta
from tests.trees.support import (
    CATEGORIES,
    assert_same_trees,
    awkward_table,
    dataset,
    target_for,
    trees_of,
)
from torchens import (
    AdaBoostClassifier,
    DecisionStumpClassifier,
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
    use_engine,
)
from torchens.trees.engines import Engine
from torchens.trees.engines.tensor import splits, walk
from torchens.trees.stump_search import StumpSearch

MODELS = {
    "stump": DecisionStumpClassifier(),
    "tree": DecisionTreeClassifier(criterion="entropy", max_depth=3, max_bins=16),
    "regression tree": DecisionTreeRegressor(max_depth=3),
    "forest": RandomForestClassifier(3, max_depth=3, oob_score=True),
    "regression forest": RandomForestRegressor(2, max_depth=2, oob_score=True),
    "stumps": AdaBoostClassifier(n_estimators=6),
    "resampled trees": AdaBoostClassifier(
        DecisionTreeClassifier(max_depth=2), n_estimators=2, resample=True
    ),
}
needs_cuda_build = pytest.mark.skipif(
    torch.version.cuda is None, reason="Fake CUDA tensors need a CUDA build of torch."
)


@pytest.fixture(autouse=True)
def tensor_engine():
    with use_engine("tensor"):
        yield


def fit_and_use(name, form="dense", device="cpu"):
    """Fit on one thread, as modes see no other, and call each method that reads the trees."""
    model, X = clone(MODELS[name]), np.c_[awkward_table(121), np.arange(121) % 40]
    y = target_for(X, (2 if form == "sparse" else 3) * is_classifier(model))
    if form == "sparse":
        X, weights = sparse.csr_array(X), None
    else:
        X, weights = torch.from_numpy(X).to(device), np.linspace(0, 2, 121)
        model.set_params(categorical_features=[*CATEGORIES, 9])
    is_ensemble = hasattr(model, "n_estimators")
    model.set_params(random_state=0, n_jobs=1, device=device)
    model.fit(X, y, weights, **({"eval_set": (X, y)} if is_ensemble else {}))
    results = [model.predict(X), model(model.encode(X)), model.score(X, y, weights)]
    results.append(model.feature_importances_)
    if is_ensemble:
        results += [model.predict_members(X), *model.staged_predict(X)]
        results.append(model.estimators_[1].predict_leaves(X))
    return model, results


@contextmanager
def no_default_device():
    with torch.device("meta"), RejectMeta():
        yield


def plant(monkeypatch, fault):
    """Apply `fault` to the leaves that every walk finds."""
    find_leaves = walk.find_leaves
    monkeypatch.setattr(walk, "find_leaves", lambda *args: fault(find_leaves(*args)))


@pytest.mark.parametrize("form", ["dense", "sparse"])
@pytest.mark.parametrize("name", MODELS)
def test_no_tensor_is_made_on_the_default_device(name, form):
    _, expected = fit_and_use(name, form)
    with no_default_device():
        _, results = fit_and_use(name, form)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_a_tensor_without_a_device_is_caught(monkeypatch):
    plant(monkeypatch, lambda leaves: leaves.add_(torch.zeros(1, dtype=leaves.dtype)))
    with pytest.raises(RuntimeError, match="default device"), no_default_device():
        fit_and_use("tree")


@pytest.mark.parametrize("form", ["dense", "sparse"])
@pytest.mark.parametrize("name", MODELS)
def test_host_and_device_tensors_are_never_mixed(name, form):
    on_host, expected = fit_and_use(name, form)
    with PretendCard():
        model, results = fit_and_use(name, form, device="cuda")
        assert {buffer.device for buffer in model.buffers()} == {CARD}
        results = tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), results)
        model.to("cpu")
    assert_same_trees(trees_of(model), trees_of(on_host))
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "fault",
    [
        lambda leaves: leaves + torch.from_numpy(np.zeros(1, int)),
        lambda leaves: torch.arange(999)[leaves],
        lambda leaves: leaves.numpy(),
    ],
    ids=["operand", "lookup", "numpy"],
)
def test_mixing_is_caught(monkeypatch, fault):
    plant(monkeypatch, fault)
    with pytest.raises(RuntimeError, match="on the card"), PretendCard():
        fit_and_use("tree", device="cuda")


@contextmanager
def without_values(*things):
    """Yield `things` with fake CUDA tensors, which raise if anything waits to read them."""

    def fake(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CARD)

    with fake_tensor.FakeTensorMode():
        yield tree_map_only(torch.Tensor, fake, things)


def forward_without_values(model):
    with without_values(dict(model.named_buffers())) as (buffers,):
        x = torch.empty(17, model.n_features_in_, device=CARD)
        return torch.func.functional_call(model, buffers, x)


@needs_cuda_build
@pytest.mark.parametrize("name", MODELS)
def test_forward_never_waits(name):
    outputs = forward_without_values(fit_and_use(name)[0])
    assert (outputs.device, outputs.shape) == (CARD, (17,) if "regression" in name else (17, 3))


@needs_cuda_build
def test_scoring_stumps_never_waits():
    X = awkward_table(121)
    data, weights = dataset(X, target_for(X, 3), None, CATEGORIES), torch.ones(5, 121).long()
    search = StumpSearch(data, seed=0)
    with without_values(search.sorted, search.codes, data.target, weights) as fakes:
        columns, codes, *rows = fakes
        sides = Engine().best_cuts(columns, *rows, n_classes=3, slack=0).sides
        sums = Engine().sum_levels(codes, *rows, n_classes=3)
    assert (sides.device, sides.shape) == (CARD, (5, 3, 3))
    assert (sums.device, sums.shape) == (CARD, (5, 2, 54, 3))


@needs_cuda_build
@pytest.mark.parametrize(
    "fault", [lambda x: x + int(x.min()), lambda x: x[x >= 0]], ids=["int", "mask"]
)
def test_a_wait_is_caught(monkeypatch, fault):
    model, _ = fit_and_use("tree")
    plant(monkeypatch, fault)
    waits = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
    with pytest.raises(waits):
        forward_without_values(model)


def calls_and_waits(model, n_rows, n_columns):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(n_rows, n_columns)), rng.integers(2, size=n_rows)
    with PretendCard() as card:
        clone(model).set_params(device="cuda", random_state=0).fit(X, y)
    return np.array([card.calls, card.waits])


def cost_of_level(depth, n_rows=300, n_columns=3, n_trees=1):
    forests = (RandomForestClassifier(n_trees, max_depth=d) for d in (depth, depth - 1))
    deeper, shallower = (calls_and_waits(forest, n_rows, n_columns) for forest in forests)
    return (deeper - shallower).tolist()


@pytest.mark.parametrize(
    "more", [{"depth": 6}, {"n_rows": 3000}, {"n_columns": 40}, {"n_trees": 9}], ids=str
)
def test_calls_and_waits_of_a_level_do_not_grow(more):
    assert cost_of_level(**{"depth": 2, **more}) == cost_of_level(depth=2)


def test_a_loop_over_nodes_is_caught(monkeypatch):
    best_splits = splits.TensorSplitter.best_splits

    def one_at_a_time(self, frontier, may_split):
        return torch.cat([best_splits(self, node, may_split) for node in frontier.split(1)])

    monkeypatch.setattr(splits.TensorSplitter, "best_splits", one_at_a_time)
    assert np.greater(cost_of_level(depth=3), cost_of_level(depth=2)).all()


def test_calls_and_waits_of_a_stump_do_not_grow():
    small, large = (calls_and_waits(MODELS["stump"], *shape) for shape in [(99, 2), (2000, 50)])
    assert large.tolist() == small.tolist()


@pytest.mark.parametrize(("chunk_cells", "is_bounded"), [(5000, True), (1 << 22, False)])
def test_chunks_bound_the_temporaries_of_a_batch_of_stumps(monkeypatch, chunk_cells, is_bounded):
    monkeypatch.setattr(Engine, "chunk_cells", chunk_cells)
    X = np.random.default_rng(0).normal(size=(500, 20))
    data, weights = dataset(X, target_for(X, 3)), torch.ones(12, 500).long()
    columns = StumpSearch(data, seed=0).sorted
    with LargestTensor() as largest:
        Engine().best_cuts(columns, data.target, weights, n_classes=3, slack=0)
    assert (largest.cells <= 2 * 5000) == is_bounded


@pytest.mark.parametrize(
    ("name", "n_rows", "n_columns", "n_classes"),
    [("tree", 2000, 10, 50), ("stump", 2000, 10, 2), ("stump", 63, 300, 2)],
)
def test_no_temporary_of_a_fit_dwarfs_a_chunk(monkeypatch, name, n_rows, n_columns, n_classes):
    monkeypatch.setattr(Engine, "chunk_cells", 20_000)
    X = np.random.default_rng(0).normal(size=(n_rows, n_columns))
    with LargestTensor() as largest:
        clone(MODELS[name]).set_params(n_jobs=1).fit(X, target_for(X, n_classes))
    assert largest.cells <= 4 * 20_000
