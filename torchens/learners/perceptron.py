"""Rosenblatt's perceptron."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from torchens.core import settings
from torchens.core.model import Array
from torchens.data.dataset import Dataset
from torchens.features.matrix import Matrix
from torchens.learners.linear_model import LinearClassifier, against_the_rest
from torchens.monitor.run import Run

_SEEDS = 2**31 - 1


@dataclass(eq=False, repr=False, kw_only=True)
class Perceptron(LinearClassifier):
    """Adds each row that it gets wrong to its coefficients, each class against the rest.

    Each update depends on the last, so the passes run on the host whatever the device. Its
    probabilities are not calibrated.

    Parameters
    ----------
    eta0 : float
        The size of an update.
    max_iter : int
        The most passes over the rows.
    tol : float or None
        The least fall in the mean loss that counts. With None, all `max_iter` passes are made.
    n_iter_no_change : int
        A score is finished after this many passes that lower its mean loss by less than `tol`.
    shuffle : bool
        A seed gives the orders that it gives in scikit-learn, and so the same model.
    """

    eta0: float = 1.0
    max_iter: int = 1000
    tol: float | None = 1e-3
    n_iter_no_change: int = 5
    shuffle: bool = True
    random_state: Any = 0

    def check_settings(self, data: Dataset) -> None:
        super().check_settings(data)
        settings.number("eta0", self.eta0, 0, 1e30, above=True)
        settings.whole("max_iter", self.max_iter, 1)
        settings.whole("n_iter_no_change", self.n_iter_no_change, 1)
        settings.flag("shuffle", self.shuffle)
        if self.tol is not None:
            settings.number("tol", self.tol, 0, 1e30)

    def _solve(
        self, x: Matrix, data: Dataset, is_member: Tensor, weights: Tensor, run: Run
    ) -> Tensor:
        signs, rates = (t.numpy(force=True) for t in against_the_rest(data, is_member, weights))
        rows = x.numpy(force=True) if isinstance(x, Tensor) else x
        solution, seeds = np.zeros((len(signs), x.shape[1] + 1)), [self.seed_]
        if len(signs) > 1:
            seeds = np.random.RandomState(self.seed_).randint(_SEEDS, size=len(signs)).tolist()
        scores = zip(signs, self.eta0 * rates, solution, seeds, strict=True)
        passes = [self._passes(rows, *score) for score in scores]
        for _ in range(self.max_iter):
            losses = [loss for score in passes if (loss := next(score, None)) is not None]
            if not losses or run.log({"train/loss": sum(losses) / len(losses)}):
                break
        return weights.new_tensor(solution)

    def _passes(
        self, x: Any, signs: Array, rates: Array, solution: Array, seed: int
    ) -> Iterator[float]:
        """Improve one score's `solution` in place, and yield each pass's mean loss."""
        from torchens.learners import perceptron_kernels as kernels

        order, shuffle = np.arange(len(signs)), np.arange(len(signs))
        if self.shuffle:
            generator = np.random.RandomState(seed)
            generator.randint(1, _SEEDS)  # scikit-learn spends its first draw on something else.
            kernels.shuffle(shuffle, generator.randint(_SEEDS))
        is_dense = isinstance(x, np.ndarray)
        run_pass = kernels.dense_pass if is_dense else kernels.sparse_pass
        rows = x if is_dense else (x.data, x.indices, x.indptr)
        best, stale = math.inf, 0
        while stale < self.n_iter_no_change:
            order = order[shuffle]
            loss = run_pass(rows, order, signs, rates, float(self.fit_intercept), solution)
            stale = stale + 1 if self.tol is not None and loss > best - self.tol else 0
            best = min(best, loss)
            yield loss
