"""A loss of linear scores plus a penalty on squared coefficients, with its derivatives."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchens.features.matrix import Matrix, combine_columns, combine_rows, gram, grams, row_spans
from torchens.learners.linear_losses import Loss, Softmax, SquaredHinge

type Inverse = Callable[[Tensor], Tensor]

_MOST_COUPLED = 10  # Classes
_MOST_HESSIAN_WIDTH = 400  # Beyond it, only the diagonal is used.
_MOST_STARTING_WIDTH = 64  # Beyond it, an easy problem is solved in the time of one Hessian.
_CHEAP_HESSIAN = 1 << 21  # Multiplications
_SINGLE_CELLS, _SINGLE_TOL = 1 << 18, 1e-5  # From these on, float32 halves the time and is enough.


@dataclass
class Problem:
    """Parameters are (scores, features + 1): coefficients, then the score at the row `centre`."""

    x: Matrix  # Once made, less `centre`.
    centre: Tensor | None  # None for no intercept. It is ignored for a sparse matrix.
    loss: Loss
    penalty: float
    intercept_penalty: float
    tol: float
    fits_single: bool  # Whether float32 has the range for the features' squares

    def __post_init__(self) -> None:
        self._is_used = None
        if not isinstance(self.x, Tensor):  # The coefficients of empty columns stay zero.
            self._is_used = np.bincount(self.x.indices, minlength=self.x.shape[1]) > 0
            self.x = self.x[:, np.flatnonzero(self._is_used)]
        x, self._one = self.x, float(self.centre is not None)  # The intercept's feature
        centre = self.loss.weights.new_zeros(x.shape[1])
        if isinstance(x, Tensor):
            gains = x.is_cpu and x.numel() >= _SINGLE_CELLS and self.tol >= _SINGLE_TOL
            dtype = torch.float32 if gains and self.fits_single else torch.float64
            if self.centre is not None and self.centre.any():
                centre, self.x = self.centre, x.new_empty(x.shape, dtype=dtype)
                for rows in row_spans(x):
                    self.x[rows] = x[rows] - centre
            else:
                self.x = x.to(dtype)
        self._to_intercept = torch.cat([-centre, centre.new_ones(1)])
        self._penalties = torch.cat([torch.full_like(centre, self.penalty), centre.new_zeros(1)])

    def better_start(self) -> Tensor | None:
        """Parameters that may be nearer the optimum than zeros are."""
        n_rows, width = self.x.shape  # With a Hessian, Newton's steps need no help.
        is_wide = width > max(n_rows, _MOST_HESSIAN_WIDTH) and self.loss.weights.is_cpu
        is_plain = self.penalty > 0 and not self._to_intercept[:-1].any()
        if not (isinstance(self.loss, SquaredHinge) and is_wide and is_plain):
            return None
        from torchens.learners.hinge_dual import dual_start

        return dual_start(self.x, self._one, self.loss, self.penalty, self.tol)

    def solution(self, parameters: Tensor) -> Tensor:
        """The same model for all features, with the intercept in the last column."""
        solution = torch.cat([parameters[:, :-1], (parameters @ self._to_intercept)[:, None]], 1)
        if self._is_used is None:
            return solution
        places = torch.from_numpy(np.flatnonzero(np.r_[self._is_used, True])).to(solution.device)
        return solution.new_zeros(len(solution), len(self._is_used) + 1).index_copy_(
            1, places, solution
        )

    def scores(self, parameters: Tensor) -> Tensor:
        return combine_columns(parameters[:, :-1], self.x).add_(parameters[:, -1:])

    def loss_gradient(self, slopes: Tensor) -> Tensor:
        return torch.cat([combine_rows(slopes, self.x), self._one * slopes.sum(1, True)], 1)

    def penalty_gradient(self, parameters: Tensor) -> Tensor:
        gradient = parameters * self._penalties
        if self.intercept_penalty:
            intercepts = parameters @ self._to_intercept
            gradient.addr_(intercepts, self._to_intercept, alpha=self.intercept_penalty)
        return gradient

    @property
    def is_coupled(self) -> bool:
        """Whether its Hessians hold how the scores of a softmax interact."""
        size = self.loss.width * self.x.shape[1]
        is_small = self.loss.width <= _MOST_COUPLED and size <= _MOST_HESSIAN_WIDTH
        return isinstance(self.loss, Softmax) and isinstance(self.x, Tensor) and is_small

    def renewal_period(self) -> int:
        """After how many steps a new Hessian is worth its cost."""
        (n_rows, width), n_scores = self.x.shape, self.loss.width
        if not isinstance(self.x, Tensor) or width > _MOST_HESSIAN_WIDTH:
            return 50
        n_grams = math.comb(n_scores, 2) if self.is_coupled else n_scores
        if n_rows * width * width * n_grams <= _CHEAP_HESSIAN:
            return 1
        return 1 + width * n_grams // (12 + 4 * n_scores)

    def inverse_hessian(self, scores: Tensor, is_start: bool = False) -> Inverse:
        """Multiplication by it, or by something like it. At the start, all scores are alike."""
        x, loss = self.x, self.loss
        curvatures = loss.curvatures(scores)
        curvatures = curvatures.mean(0, keepdim=True) if is_start else curvatures
        widest = _MOST_STARTING_WIDTH if is_start else _MOST_HESSIAN_WIDTH
        if isinstance(x, Tensor) and x.shape[1] <= widest:
            lift, ones = self._to_intercept, scores.new_full((len(x), 1), self._one)
            penalty = self._penalties.diag().addr_(lift, lift, alpha=self.intercept_penalty)
            if isinstance(loss, Softmax) and self.is_coupled and not is_start:
                pairs = {pair: gram(x, row, beside=ones) for pair, row in loss.couplings(scores)}
                hessians = _coupled_hessian(pairs, penalty, loss.width)[None]
            else:
                hessians = grams(x, curvatures, ones) + penalty
            if inverse := _inverse(hessians):
                return inverse
        return self._inverse_diagonal(curvatures)

    def _inverse_diagonal(self, curvatures: Tensor) -> Inverse:
        """The diagonal is that for centred features, or they would all act as an intercept."""
        sums, squares = self.loss_gradient(curvatures), _sums_of_squares(self.x, curvatures)
        total = (sums[:, -1:] + self.intercept_penalty).clamp(min=1e-300)
        means = self._one * sums[:, :-1] / total
        diagonal = (squares - means * sums[:, :-1]).maximum(1e-6 * squares) + self.penalty
        diagonal = diagonal.where(diagonal > 0, 1)

        def inverse(gradient: Tensor) -> Tensor:
            steps = (gradient[:, :-1] - means * gradient[:, -1:]) / diagonal
            return torch.cat([steps, gradient[:, -1:] / total - (means * steps).sum(1, True)], 1)

        return inverse


def _coupled_hessian(pairs: dict[tuple[int, int], Tensor], penalty: Tensor, width: int) -> Tensor:
    """From the Hessian along the difference of each pair of `width` scores."""
    blocks = penalty.new_zeros(width, len(penalty), width, len(penalty))
    for (first, second), block in pairs.items():
        blocks[first, :, second] = blocks[second, :, first] = -block
    own = penalty - blocks.sum(2)
    blocks.diagonal(dim1=0, dim2=2).copy_(own.permute(1, 2, 0))
    # Nothing resists a shift of all scores, and no gradient asks for one: make it stiff.
    blocks += own.diagonal(dim1=1, dim2=2).amin(0).diag()[:, None]
    return blocks.flatten(2).flatten(0, 1)


def _inverse(hessians: Tensor) -> Inverse | None:
    """Of one matrix for each score, one that they share, or one for all their parameters."""
    diagonal = hessians.diagonal(dim1=1, dim2=2)
    diagonal.mul_(1 + 1e-11).masked_fill_(diagonal <= 0, 1)  # Columns may be collinear, or zeros.
    factors, failures = torch.linalg.cholesky_ex(hessians)
    if failures.any():
        return None
    shape = -1, factors.shape[1], 1
    return lambda gradient: gradient.reshape(shape).cholesky_solve(factors).reshape(gradient.shape)


def _sums_of_squares(x: Matrix, amounts: Tensor) -> Tensor:
    if isinstance(x, Tensor):
        parts = (combine_rows(amounts[:, rows], x[rows].square()) for rows in row_spans(x))
        return sum(parts, next(parts))
    return combine_rows(amounts, sparse.csr_array((x.data**2, x.indices, x.indptr), x.shape))
