"""What the linear learners share: their coefficients, their scores and the run of a solver."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from torch.nn.functional import pad

from torchens.core import settings
from torchens.core.class_weights import with_class_weights
from torchens.core.estimator import Deciding
from torchens.core.model import Array
from torchens.data.dataset import Dataset
from torchens.data.limits import check_room_for_scores
from torchens.data.table import Table
from torchens.features.matrix import (
    CHUNK_CELLS,
    Matrix,
    combine_columns,
    is_readable,
    row_products,
    stays_sparse,
)
from torchens.features.preparation import is_ordinary
from torchens.learners.convex import descend
from torchens.learners.linear_losses import Loss
from torchens.learners.linear_problem import Problem
from torchens.learners.prepared_model import PreparedModel
from torchens.monitor.run import Run


@dataclass(eq=False, repr=False, kw_only=True)
class LinearModel(PreparedModel):
    """`solution_` is (scores, features + 1): coefficients of prepared features, then intercepts.

    Parameters
    ----------
    fit_intercept : bool
        Add a learned constant to each score.
    """

    fit_intercept: bool = True

    def _is_differentiable(self) -> bool:
        return True

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        return self.solution_.shape == (n_outputs, self.preparation_.width + 1)

    def check_settings(self, data: Dataset) -> None:
        settings.flag("fit_intercept", self.fit_intercept)

    def _in_own_units(self) -> tuple[Array, Array]:
        """Coefficients and intercepts for columns that are not scaled."""
        preparation, solution = self._preparation(), self.solution_.clone()
        solution[:, : preparation.n_numbers] /= preparation.spread
        solution[:, -1] -= solution[:, : preparation.n_numbers] @ preparation.shift
        return solution[:, :-1].numpy(force=True), solution[:, -1].numpy(force=True)

    def _problem(
        self, x: Matrix, loss: Loss, penalty: float, intercept_penalty: float, tol: float
    ) -> Problem:
        mean, low, high = sizes = self.preparation_.stand_ins
        far = mean.where(mean.abs() > high - low, 0)  # Only these need centring, and so a copy.
        centre = pad(far, (0, x.shape[1] - len(far))) if self.fit_intercept else None
        fits_single = not len(far) or is_ordinary(float(sizes.abs().max()))
        return Problem(x, centre, loss, penalty, intercept_penalty, tol, fits_single)

    def _minimise(self, problem: Problem, max_iter: int, run: Run) -> Tensor:
        total_weight = float(problem.loss.weights.sum())
        for parameters, objective in descend(problem):
            if run.step == max_iter:
                name = type(self).__name__
                message = f"{name} has not converged after max_iter={max_iter} steps."
                warnings.warn(f"{message} Raise it, or the penalty.", ConvergenceWarning, 2)
                break
            result = parameters
            if run.log({"train/loss": objective / total_weight}):
                break
        return problem.solution(result)

    def _linear_scores(self, table: Table) -> Tensor:
        coefficients, intercepts = self.solution_[:, :-1], self.solution_[:, -1]
        if stays_sparse(table):
            return combine_columns(coefficients, self.preparation_.matrix(table)).T + intercepts
        is_simple = (
            self.preparation_.is_plain and len(intercepts) == 1 and not table.keeps_gradients
        )
        if is_simple and is_readable(table.device) and table.n_rows * table.n_columns > CHUNK_CELLS:
            scores = row_products(table, coefficients[0])[:, None]
            if math.isfinite(scores.sum()):  # Otherwise some cell needs a stand-in.
                return scores.add_(intercepts)
        return self.preparation_.map_rows(table, lambda x: x @ coefficients.T) + intercepts


@dataclass(eq=False, repr=False, kw_only=True)
class LinearClassifier(Deciding, LinearModel):
    """One score for two classes, and else one for each. Probabilities are their softmax.

    Parameters
    ----------
    class_weight : "balanced" or a mapping from labels to weights, optional
        Multiplies the weight of each class's rows. "balanced" gives every class the same total.
    """

    class_weight: Any = None

    @property
    def coef_(self) -> Array:
        """(scores, features), in the columns' own units and the order of `prepared_names_`."""
        return self._in_own_units()[0]

    @property
    def intercept_(self) -> Array:
        """The constant of each score."""
        return self._in_own_units()[1]

    def _decision(self, table: Table) -> Tensor:
        return self._linear_scores(table).squeeze(1)

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        return super().suits(n_columns, 1 if n_outputs == 2 else n_outputs)

    def _solve(
        self, x: Matrix, data: Dataset, is_member: Tensor, weights: Tensor, run: Run
    ) -> Tensor:
        """The solution for a (scores, rows) mask of each score's class, and final weights."""
        raise NotImplementedError

    def _learn(self, table: Table, data: Dataset, run: Run) -> None:
        check_room_for_scores(table.n_rows, data.n_classes, 8, table.device)
        weights = with_class_weights(data, self.class_weight).row_weights()
        present = data.target.bincount(minlength=data.n_classes).nonzero()[:, 0]
        solution = weights.new_zeros(data.n_classes, self.preparation_.width + 1)
        solution[:, -1] = -math.inf  # A sample of the rows may lack a class.
        solution[present, -1] = 0
        if len(present) > 1:
            scored = present[1:] if data.n_classes == 2 else present
            x, is_member = (
                self.preparation_.matrix(table, is_training=True),
                data.target == scored[:, None],
            )
            solution[scored] = self._solve(x, data, is_member, weights, run)
        self.solution_ = solution.diff(dim=0) if data.n_classes == 2 else solution
        self.n_iter_ = run.step

    def _scores(self, table: Table) -> Tensor:
        scores = self._linear_scores(table)
        return torch.cat([-scores, scores], 1) if self.n_classes_ == 2 else scores

    def _outputs(self, table: Table) -> Tensor:
        scores = self._scores(table)
        return scores.sigmoid() if self.n_classes_ == 2 else scores.nan_to_num().softmax(1)


def against_the_rest(data: Dataset, is_member: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Targets of -1 and 1, and weights.

    As in scikit-learn, with several scores a class's weight counts only in its own.
    """
    weights = weights[None] if len(is_member) == 1 else weights.where(is_member, data.row_weights())
    return is_member.double() * 2 - 1, weights
