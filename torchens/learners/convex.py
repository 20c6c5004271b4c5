"""Minimising a smooth convex `Problem`.

The method is L-BFGS that starts from the inverse Hessian. That is renewed at every step of a small
problem, which makes it Newton's method, and on a large one once the steps have cost as much as
renewing does. So columns' units and correlations hardly slow it, and never change its answer.
"""

from collections import deque
from collections.abc import Iterator

from torch import Tensor

from torchens.learners.linear_losses import Softmax, Squared
from torchens.learners.linear_problem import Inverse, Problem

_MEMORY = 10


def descend(problem: Problem) -> Iterator[tuple[Tensor, float]]:
    """Yield the parameters and their objective for each step, and end once converged.

    That is when a step promises to lower the objective by a share below `tol` squared.
    """
    loss, tol, period = problem.loss, problem.tol, problem.renewal_period()
    parameters = loss.weights.new_zeros(loss.width, problem.x.shape[1] + 1)
    scores = parameters.new_zeros(loss.target.shape)
    value, slopes = loss(scores)
    gradient, least_value = problem.loss_gradient(slopes), 1e-6 * value
    inverse = problem.inverse_hessian(scores, is_start=True)
    if (start := problem.better_start()) is not None:
        own_scores, pull = problem.scores(start), problem.penalty_gradient(start)
        own_value, slopes = loss(own_scores)
        if (own_value := own_value + _dot(pull, start) / 2) < value:
            parameters, scores, value = start, own_scores, own_value
            gradient = problem.loss_gradient(slopes) + pull
    # With exact steps on a quadratic, one pair makes it the conjugate gradient method.
    is_quadratic = isinstance(loss, Squared)
    pairs: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=1 if is_quadratic else _MEMORY)
    age = 0
    while True:
        direction = -_quasi_newton(gradient, inverse, pairs)
        if isinstance(loss, Softmax):  # A shift of all scores changes nothing, and is not made.
            direction -= direction.mean(0)
        promise = -_dot(gradient, direction)
        is_last = not promise > tol * tol * max(value, least_value)
        change, length = problem.scores(direction), 1.0
        if is_quadratic and not is_last:
            bend = _dot(change * loss.weights, change)
            length = promise / (bend + _dot(problem.penalty_gradient(direction), direction))
        while True:
            moved, moved_scores = parameters + length * direction, scores.add(change, alpha=length)
            pull = problem.penalty_gradient(moved)
            moved_value, slopes = loss(moved_scores)
            moved_value += _dot(pull, moved) / 2
            if moved_value <= value - 1e-4 * length * promise:
                break
            if is_last or length < 1e-20:  # Rounding hides what is left to gain.
                yield parameters, value
                return
            excess = moved_value - value + length * promise  # Over the tangent: fit a parabola.
            length *= min(0.5, max(0.1, length * promise / (2 * excess)))
        yield moved, moved_value
        if is_last or moved_value >= value:
            return

        moved_gradient = problem.loss_gradient(slopes) + pull
        step, turn = moved - parameters, moved_gradient - gradient
        if (bend := _dot(step, turn)) > 0:
            pairs.append((step, turn, bend))
        parameters, scores, value, gradient = moved, moved_scores, moved_value, moved_gradient
        if (age := age + 1) % period == 0 and not is_quadratic:
            inverse = problem.inverse_hessian(scores)
            if problem.is_coupled or not isinstance(loss, Softmax):  # It knows all that they do.
                pairs.clear()


def _quasi_newton(
    gradient: Tensor,
    inverse: Inverse,
    pairs: deque[tuple[Tensor, Tensor, float]],
) -> Tensor:
    """The two-loop recursion, over pairs of a step and the turn of the gradient along it."""
    amounts = []
    for step, turn, bend in reversed(pairs):
        amounts.append(_dot(step, gradient) / bend)
        gradient = gradient.sub(turn, alpha=amounts[-1])
    result = inverse(gradient)
    if pairs:
        _, turn, bend = pairs[-1]
        result *= bend / max(_dot(turn, inverse(turn)), 1e-300)
    for (step, turn, bend), amount in zip(pairs, reversed(amounts), strict=True):
        result.add_(step, alpha=amount - _dot(turn, result) / bend)
    return result


def _dot(first: Tensor, second: Tensor) -> float:
    return float(first.reshape(-1) @ second.reshape(-1))
