"""Linear models with a penalty on squared coefficients."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchens.core import settings
from torchens.core.estimator import Regressor
from torchens.core.model import Array
from torchens.data.dataset import Dataset
from torchens.data.table import Table
from torchens.features.matrix import Matrix, combine_rows, gram
from torchens.learners.linear_losses import Logistic, Loss, Softmax, Squared, SquaredHinge
from torchens.learners.linear_model import LinearClassifier, LinearModel, against_the_rest
from torchens.monitor.run import Run

_SPARSE_RIDGE_TOL, _SPARSE_RIDGE_STEPS = 1e-4, 10_000


@dataclass(eq=False, repr=False, kw_only=True)
class _PenalisedClassifier(LinearClassifier):
    """
    Parameters
    ----------
    C : float
        The weight of the loss against half the sum of squared coefficients. It may be infinite.
    tol : float
        The fit ends when a step promises to lower the objective by a share below its square.
    max_iter : int
        The most steps of the solver.
    """

    C: float = 1.0
    tol: float = 1e-4
    max_iter: int = 1000

    def check_settings(self, data: Dataset) -> None:
        super().check_settings(data)
        self._penalty()
        settings.number("tol", self.tol, 0, 1)
        settings.whole("max_iter", self.max_iter, 1)

    def _penalty(self) -> float:
        is_infinite = isinstance(self.C, float) and math.inf == self.C
        return 0 if is_infinite else 1 / settings.number("C", self.C, 0, 1e300, above=True)

    def _descend(self, x: Matrix, loss: Loss, holds_all: bool, run: Run) -> Tensor:
        """With `holds_all`, the penalty is on the intercept too."""
        penalty = self._penalty()
        problem = self._problem(x, loss, penalty, penalty * holds_all, self.tol)
        return self._minimise(problem, self.max_iter, run)


@dataclass(eq=False, repr=False, kw_only=True)
class LogisticRegression(_PenalisedClassifier):
    """Logistic regression, multinomial for more than two classes.

    Parameters
    ----------
    alpha : float
        Another way to give the penalty: 1 / `C`. Set one of the two.
    """

    alpha: float = 1.0
    max_iter: int = 100

    def _penalty(self) -> float:
        alpha, penalty = settings.number("alpha", self.alpha, 0, 1e300), super()._penalty()
        if alpha != 1 and penalty != 1:
            settings.refuse("alpha", self.alpha, "left at 1 when C is set")
        return alpha * penalty

    def _solve(
        self, x: Matrix, data: Dataset, is_member: Tensor, weights: Tensor, run: Run
    ) -> Tensor:
        loss: Loss
        if len(is_member) == 1:
            loss = Logistic(*against_the_rest(data, is_member, weights))
        else:
            loss = Softmax(is_member.double(), weights[None])
        return self._descend(x, loss, False, run)


@dataclass(eq=False, repr=False, kw_only=True)
class LinearSVC(_PenalisedClassifier):
    """A support vector machine with the squared hinge loss, each class against the rest.

    As in scikit-learn, the intercept is penalised too. Its probabilities are not calibrated.
    """

    def _solve(
        self, x: Matrix, data: Dataset, is_member: Tensor, weights: Tensor, run: Run
    ) -> Tensor:
        loss = SquaredHinge(*against_the_rest(data, is_member, weights))
        return self._descend(x, loss, True, run)


@dataclass(eq=False, repr=False)
class Ridge(Regressor, LinearModel):
    """Least squares, for one output or several.

    Parameters
    ----------
    alpha : float
        The weight of the sum of squared coefficients against the sum of squared errors.
    """

    alpha: float = 1.0

    @property
    def coef_(self) -> Array:
        """(features,), or (outputs, features), in the columns' own units."""
        coefficients = self._in_own_units()[0]
        return coefficients[0] if self.n_outputs_ == 1 else coefficients

    @property
    def intercept_(self) -> Array | float:
        """The constant of each output."""
        intercepts = self._in_own_units()[1]
        return intercepts[0] if self.n_outputs_ == 1 else intercepts

    def check_settings(self, data: Dataset) -> None:
        super().check_settings(data)
        settings.number("alpha", self.alpha, 0, 1e300)

    def _learn(self, table: Table, data: Dataset, run: Run) -> None:
        x, weights = self.preparation_.matrix(table, is_training=True), data.row_weights()
        offset = (weights / weights.sum()) @ data.target * self.fit_intercept
        y = (data.target - offset).T
        size = y.abs().amax(1, keepdim=True).clamp(min=1e-300)  # Squares must fit.
        if isinstance(x, Tensor):
            centre = self._means(x, weights) * self.fit_intercept
            coefficients = _least_squares(x, centre, y / size, weights, self.alpha)
            solution = torch.cat([coefficients, -(coefficients @ centre)[:, None]], 1)
        else:
            loss = Squared((y / size).contiguous(), weights[None])
            problem = self._problem(x, loss, self.alpha, 0, _SPARSE_RIDGE_TOL)
            solution = self._minimise(problem, _SPARSE_RIDGE_STEPS, run)
        self.solution_ = solution * size
        self.solution_[:, -1] += offset

    def _means(self, x: Tensor, weights: Tensor) -> Tensor:
        if self.preparation_.is_plain:
            return self.preparation_.stand_ins[0]
        return combine_rows(weights[None] / weights.sum(), x)[0]

    def _outputs(self, table: Table) -> Tensor:
        return self._linear_scores(table)


def _least_squares(x: Tensor, centre: Tensor, y: Tensor, weights: Tensor, alpha: float) -> Tensor:
    """Coefficients for (outputs, rows) targets, from the smaller of the two normal systems."""
    n_rows, width = x.shape
    if width > n_rows:
        x, roots = x.new_empty(x.shape, dtype=centre.dtype).copy_(x).sub_(centre), weights.sqrt()
        products = gram(x.T, torch.ones_like(centre)) * roots * roots[:, None]
        return (_solve_ridged(products, y * roots, alpha) * roots) @ x
    products = gram(x, weights, centre, y.T)
    return _solve_ridged(products[:width, :width], products[width:, :width], alpha)


def _solve_ridged(products: Tensor, sides: Tensor, alpha: float) -> Tensor:
    """If the system is singular, its shortest solution."""
    products.diagonal().add_(alpha)
    factor, failure = torch.linalg.cholesky_ex(products)
    if failure or (factor.diagonal().square() < 1e-13 * products.diagonal()).any():
        return sides @ torch.linalg.pinv(products, hermitian=True)
    return torch.cholesky_solve(sides.T, factor).T
