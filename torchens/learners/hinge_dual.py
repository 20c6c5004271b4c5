"""A start for the support vector machine on a table with more columns than rows.

Most such tables can be separated, which leaves the objective little curvature but at its kinks.
Hsieh et al.'s descent on one row's multiplier at a time is not slowed by that.
"""

import numpy as np
import torch
from torch import Tensor

from torchens.features.matrix import Matrix
from torchens.learners.linear_losses import Loss
from torchens.trees.engines.compiling import Array, kernel, summing, u

_MOST_PASSES = 300


def dual_start(x: Matrix, one: float, loss: Loss, penalty: float, tol: float) -> Tensor:
    """Coefficients and intercepts, near the optimum unless the columns' units differ widely."""
    n_rows, width = x.shape
    if isinstance(x, Tensor):
        rows = x.contiguous().numpy().ravel(), None, np.arange(n_rows + 1) * width
        norms = torch.linalg.vector_norm(x, dim=1).double().square().numpy()
    else:
        rows, norms = (x.data, x.indices, x.indptr), x.power(2).sum(1)
    solutions, generator = np.zeros((loss.width, width + 1)), np.random.default_rng(0)
    stiffness = (penalty / 2 / loss.weights).expand_as(loss.target).numpy()
    for solution, signs, own in zip(solutions, loss.target.numpy(), stiffness, strict=True):
        state = signs, own, norms + one + own, np.zeros(n_rows), np.zeros(n_rows)
        every_row = active = np.flatnonzero(np.isfinite(own))
        for index in range(_MOST_PASSES):
            if _dual_pass(*rows, generator.permutation(active), one, state, solution) < tol / 10:
                if active is every_row:
                    break
                active = every_row
            else:  # Rows well outside the margin are looked at only now and then.
                active = active[state[-1][active] < 0.1] if index % 10 else every_row
    return torch.from_numpy(solutions)


@kernel
def _dual_pass(
    values: Array,
    columns: Array | None,
    starts: Array,
    order: Array,
    one: float,
    state: tuple[Array, ...],
    solution: Array,
) -> float:
    """Returns the steepest slope that any multiplier could follow."""
    signs, stiffness, curvatures, multipliers, slopes = state
    steepest = 0.0
    for row in order:
        cells, first = values[starts[row] : starts[row + 1]], starts[row]
        score = _product(cells, columns, first, solution) + one * solution[-1]
        slopes[row] = slope = signs[row] * score - 1 + stiffness[row] * multipliers[row]
        step = max(-slope / curvatures[row], -multipliers[row])
        if step != 0:
            steepest, change = max(steepest, abs(slope)), step * signs[row]
            multipliers[row] += step
            solution[-1] += one * change
            for i in range(len(cells)):
                solution[u(i if columns is None else columns[u(first + i)])] += change * cells[i]
    return steepest


@summing
def _product(cells: Array, columns: Array | None, first: int, solution: Array) -> float:
    total = 0.0
    for i in range(len(cells)):
        total += cells[i] * solution[u(i if columns is None else columns[u(first + i)])]
    return total
