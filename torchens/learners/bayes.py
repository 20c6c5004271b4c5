"""Naive Bayes: normal distributions for numbers, and counts for categories."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchens.core import settings
from torchens.core.estimator import Classifier
from torchens.core.model import Array, like_input
from torchens.data.dataset import Dataset
from torchens.data.table import Table
from torchens.features.matrix import as_sparse, combine_columns, is_readable
from torchens.features.summary import summarise
from torchens.learners.prepared_model import PreparedModel
from torchens.monitor.run import Run

_MANY_CLASSES = 16
_LARGEST = 1e140  # Squares must fit.


@dataclass(eq=False, repr=False, kw_only=True)
class GaussianNB(Classifier, PreparedModel):
    """Columns are independent within a class. Numbers are normal, and a gap is left out.

    Categories, and whether a number is a gap or infinite, are counted with add-one smoothing.

    Parameters
    ----------
    priors : a probability for each class, optional
        By default, each class's share of the weight.
    var_smoothing : float
        This share of the largest variance of a column is added to every variance.
    """

    priors: Any = None
    var_smoothing: float = 1e-9

    @property
    def theta_(self) -> Array:
        """(classes, numbers): means, in the columns' own units."""
        preparation = self._preparation()
        means = self.means_ + preparation.stand_ins[0]
        return (means * preparation.spread + preparation.shift).numpy(force=True)

    @property
    def var_(self) -> Array:
        """(classes, numbers): variances, in the columns' own units."""
        return (self._preparation().spread.square() * self.variances_).numpy(force=True)

    def predict_joint_log_proba(self, X: Any) -> Any:
        """(rows, classes): the log prior plus the log likelihood, before they are normalised."""
        return like_input(self._by_rows(X, self._scores), X)

    def predict_log_proba(self, X: Any) -> Any:
        return like_input(self._by_rows(X, self._scores).log_softmax(1), X)

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        n_numbers, width = self.preparation_.n_numbers, self.preparation_.width
        return (
            self.means_.shape == self.variances_.shape == (n_outputs, n_numbers)
            and self.flag_scores_.shape == (n_outputs, width - n_numbers)
            and self.base_scores_.shape == (n_outputs,)
        )

    def check_settings(self, data: Dataset) -> None:
        settings.number("var_smoothing", self.var_smoothing, 0, 1e30)
        if self.priors is None:
            return
        try:
            priors = np.asarray(self.priors, np.float64)
        except (TypeError, ValueError):
            priors = np.zeros(0)
        if priors.shape != (data.n_classes,) or priors.min() < 0 or not np.isclose(priors.sum(), 1):
            settings.refuse("priors", self.priors, f"{data.n_classes} probabilities that sum to 1")

    def _learn(self, table: Table, data: Dataset, run: Run) -> None:
        n_numbers = self.preparation_.n_numbers
        counts, sizes, means, variances = self._moments(table, data)
        flagged = counts * means[:, n_numbers:]
        sizes, means, variances = (part[:, :n_numbers] for part in (sizes, means, variances))
        means = (means - self.preparation_.stand_ins[0]).where(sizes > 0, 0)
        shares = sizes / sizes.sum(0).clamp(min=1e-300)
        overall = (shares * (variances + (means - (shares * means).sum(0)).square())).sum(0)
        largest = float(overall.max()) if n_numbers else 0.0
        self.epsilon_ = self.var_smoothing * largest
        variances = variances.where(sizes > 0, overall) + self.epsilon_
        self.means_ = means
        self.variances_ = variances.where(variances > 0, 1e-12 * largest or 1.0)
        self.class_count_: Array = counts[:, 0].numpy(force=True)
        priors = self.class_count_ / self.class_count_.sum() if self.priors is None else self.priors
        self.class_prior_ = np.array(priors, np.float64)
        self.flag_scores_, unflagged = self._score_flags(flagged, counts)
        self.base_scores_ = counts.new_tensor(self.class_prior_).log() + unflagged

    def _moments(self, table: Table, data: Dataset) -> tuple[Tensor, ...]:
        """Each class's weight; and by feature, its weight without gaps, mean and variance."""
        x = self.preparation_.matrix(table, is_training=True, keep_gaps=True)
        weights, levels = data.row_weights(), (0,) * x.shape[1]
        counts = weights.new_zeros(data.n_classes, 1)
        moments = weights.new_zeros(3, data.n_classes, len(levels))
        if data.n_classes > _MANY_CLASSES and isinstance(x, Tensor) and x.is_cpu:
            from torchens.learners.bayes_kernels import add_moments

            add_moments(*(part.numpy() for part in (x, data.target, weights, moments)))
            counts[:, 0], (sizes, means, squares) = (
                data.target.bincount(weights, len(counts)),
                moments,
            )
            return counts, sizes, means, squares / sizes.clamp(min=1e-300)
        for label in range(data.n_classes):
            rows = (data.target == label).nonzero()[:, 0]
            own = weights.index_select(0, rows)
            counts[label] = own.sum()
            if len(rows) and levels:
                block = x.index_select(0, rows) if isinstance(x, Tensor) else x[rows.cpu().numpy()]
                found = summarise(Table((block,), levels, table.device), own)
                moments[:, label] = torch.stack([found.known, found.mean, found.spread.square()])
        return counts, counts * moments[0], moments[1], moments[2]

    def _score_flags(self, flagged: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """What each flag adds to a class's score, and the score of a row without flags.

        A column raises one of its flags or none. If none never happened, it is no evidence.
        """
        source = self.preparation_.flag_source
        siblings = (source[:, None] == source.unique()).double()  # (flags, columns)
        rest = (counts - flagged @ siblings).clamp(min=0)
        happens = rest.sum(0) > 1e-9 * counts.sum()
        totals = (counts + siblings.sum(0) + happens).log()
        unflagged = (rest.log1p() - totals) * happens
        return flagged.log1p() - (totals + unflagged) @ siblings.T, unflagged.sum(1)

    def _split(self, features: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """Centred numbers with 0 for gaps; 1 where they are known, or None if all are; flags."""
        n_numbers = self.preparation_.n_numbers
        numbers = features[:, :n_numbers] - self.preparation_.stand_ins[0]
        if is_readable(numbers.device) and math.isfinite(numbers.sum()):
            return numbers, None, features[:, n_numbers:]
        return numbers.nan_to_num(0), (~numbers.isnan()).double(), features[:, n_numbers:]

    def _scores(self, table: Table) -> Tensor:
        slopes, bends = self.means_ / self.variances_, -0.5 / self.variances_
        levels = -0.5 * (self.means_ * slopes + (2 * math.pi * self.variances_).log())

        def score(features: Tensor) -> Tensor:
            numbers, known, flags = self._split(features)
            numbers = numbers.clamp_(-_LARGEST, _LARGEST)
            scores = numbers @ slopes.T + numbers.square() @ bends.T + flags @ self.flag_scores_.T
            return scores + (levels.sum(1) if known is None else known @ levels.T)

        stored = as_sparse(table) if self.preparation_.is_plain else None
        if stored is not None and np.abs(stored.data).max(initial=0) < _LARGEST:
            # Each stored cell changes the score of a row of zeros.
            own_slopes = slopes - 2 * bends * self.preparation_.stand_ins[0]
            changes = combine_columns(own_slopes, stored) + combine_columns(bends, stored.power(2))
            return changes.T + score(slopes.new_zeros(1, table.n_columns)) + self.base_scores_
        return self.preparation_.map_rows(table, score, keep_gaps=True) + self.base_scores_

    def _outputs(self, table: Table) -> Tensor:
        return self._scores(table).softmax(1)
