"""Stumps for a batch of weight vectors, as boosting and bagging ask for them."""

import numpy as np
import pytest
import torch
from scipy import sparse

from tests.trees.support import (
    CATEGORIES,
    assert_same_trees,
    awkward_table,
    dataset,
    on_each_engine,
    target_for,
    trees_of,
)
from torchens import DecisionStumpClassifier, use_engine
from torchens.trees.engines import Engine
from torchens.trees.packed import select, sum_trees
from torchens.trees.stump_search import StumpSearch


def weight_vectors(n_rows):
    """From no zeros to nearly all zeros, each on a scale of its own."""
    rng = np.random.default_rng(0)
    kept = rng.random((13, n_rows)) < np.geomspace(1, 0.01, 13)[:, None]
    kept[:, 0] = True
    return torch.tensor(rng.random((13, n_rows)) * kept * np.logspace(-9, 9, 13)[:, None])


def grow(data, weights):
    return StumpSearch(data, seed=0).grow(weights, torch.arange(len(weights)))


@on_each_engine
@pytest.mark.parametrize("container", [np.asarray, sparse.csc_array])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_a_batch_equals_separate_fits_to_the_weighted_rows(engine, container, n_classes):
    X = awkward_table(301)
    X, y, weights = container(X), target_for(X, n_classes), weight_vectors(301)
    with use_engine(engine):
        search = StumpSearch(dataset(X, y), seed=0)
        batch = search.grow(weights, torch.arange(13))
    for index, vector in enumerate(weights):
        alone = DecisionStumpClassifier().fit(X, y, vector)  # It drops rows of weight zero.
        member = select(batch, slice(index, index + 1))
        expected = trees_of(alone)
        assert (member.feature, member.threshold) == (expected.feature, expected.threshold)
        assert search.training_answers(member).tolist() == alone.predict(X).tolist()


@on_each_engine
def test_training_answers_equal_a_walk_for_subsets(engine):
    X = awkward_table(301)[:, CATEGORIES]
    with use_engine(engine):
        search = StumpSearch(dataset(X, target_for(X, 3), categories=[0, 1]), seed=0)
        for vector in weight_vectors(301):
            stump = search.grow(vector[None], torch.arange(1))
            walked = sum_trees(stump, search.table, vector.new_ones(1)).argmax(1)
            assert search.training_answers(stump).tolist() == walked.tolist()


@pytest.mark.parametrize("chunk_cells", [1, 2000, 1 << 22])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_the_tensor_engine_equals_numba_in_chunks_of_any_size(monkeypatch, chunk_cells, n_classes):
    X = awkward_table(301)
    data, weights = dataset(X, target_for(X, n_classes), None, CATEGORIES), weight_vectors(301)
    expected = grow(data, weights)
    monkeypatch.setattr(Engine, "chunk_cells", chunk_cells)
    with use_engine("tensor"):
        assert_same_trees(grow(data, weights), expected)
