"""A weighted mean of members, with a few numbers that calibrate it, and how both are learned."""

import math
from typing import Self

import numpy as np
import scipy
import torch
from torch import Tensor

from torchens.core.combining import weighted_mean
from torchens.core.component import Component
from torchens.core.metrics import root_mean_square
from torchens.core.model import Array
from torchens.data.dataset import Dataset
from torchens.data.table import Table
from torchens.trees.quantise import has_whole_weights

_TINY = 1e-15
_FIRST_FLOOR = 1e-3
_BIAS_STEPS = 5


class Blend(Component):
    """Calibration multiplies the mean by `slope` and adds `offsets`.

    For classes it does so to log(mean + floor): a temperature, and for two classes Platt's scaling.
    """

    shares: Tensor  # (members,), summing to 1
    offsets: Tensor | None  # (width,); None for a plain mean
    slope: float
    floor: float | None  # None for values

    @classmethod
    def of(
        cls,
        shares: Tensor,
        offsets: Tensor | None = None,
        slope: float = 1.0,
        floor: float | None = None,
    ) -> Self:
        blend = cls()
        blend.shares, blend.offsets, blend.slope, blend.floor = shares, offsets, slope, floor
        return blend

    def forward(self, outputs: Tensor, table: Table | None = None) -> Tensor:
        """(members, rows, width) to (rows, width)."""
        mean = weighted_mean(outputs, self.shares)
        if self.offsets is None:
            return mean
        if self.floor is None:
            return self.slope * mean + self.offsets
        return (self.slope * (mean + self.floor).log() + self.offsets).softmax(1)

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        return self.shares.dim() == 1 and (
            self.offsets is None or self.offsets.shape == (n_outputs,)
        )


def learn_blend(outputs: Tensor, data: Dataset, calibrates: bool, caution: float = 1.0) -> Blend:
    """The likeliest blend of (members, rows, width) outputs, under a prior worth a few rows.

    The prior draws the shares toward equal ones and, `caution` times as hard, the calibration
    toward none. This runs on the host with gradients in closed form: a stack learns six blends,
    and with autograd they would take longer than its members on a small table.
    """
    problem, n_members = (_Classes if data.n_classes else _Values)(outputs, data), len(outputs)
    precisions = caution * problem.precisions[: None if calibrates else 0]

    def objective(parameters: Array) -> tuple[float, Array]:
        log_shares, rest = scipy.special.log_softmax(parameters[:n_members]), parameters[n_members:]
        shares = np.exp(log_shares)
        loss, by_shares, by_rest = problem.mean_loss(shares, rest)
        by_logits = shares * (by_shares - shares @ by_shares)
        prior = precisions @ rest**2 / 2 - log_shares.sum()
        by_prior = np.r_[n_members * shares - 1, precisions * rest]
        return loss + prior / problem.n_rows, np.r_[by_logits, by_rest] + by_prior / problem.n_rows

    start = np.zeros(n_members + len(precisions))
    options, bounds = {"maxiter": 200, "ftol": 1e-7, "maxcor": 30}, [(-25, 25)] * len(start)
    found = scipy.optimize.minimize(
        objective, start, (), "L-BFGS-B", True, bounds=bounds, options=options
    ).x
    shares, rest = outputs.new_tensor(found[:n_members]).softmax(0), found[n_members:]
    if not calibrates:
        return Blend.of(shares)
    if isinstance(problem, _Values):
        rest = problem.with_best_biases(shares.numpy(force=True), rest, precisions)
    return problem.blend(shares, rest)


def row_shares(data: Dataset) -> tuple[Tensor, float]:
    """Weights that sum to 1, and how many rows they are worth. Whole weights count as repeats."""
    weights = data.row_weights()
    n_rows = float(weights.sum()) if has_whole_weights(weights) else len(weights)
    return weights / weights.sum(), n_rows


def standard_errors(outputs: Tensor, target: Tensor) -> Tensor:
    """In units of the members' typical error, so that their squares fit a float."""
    errors = outputs - target
    return errors / root_mean_square(errors).clamp(min=1e-300)


class _Classes:
    """The calibration's parameters are the logarithms of slope and floor, then the biases."""

    def __init__(self, outputs: Tensor, data: Dataset) -> None:
        weights, self.n_rows = row_shares(data)
        self.weights, labels = weights.numpy(force=True), data.target.numpy(force=True)
        self.outputs = outputs.mT.contiguous().numpy(force=True)  # Rows run fastest.
        self.truth = labels * len(labels) + np.arange(len(labels))  # Among a member's cells.
        self.given = self.outputs.reshape(len(outputs), -1).take(self.truth, 1)
        counts = np.bincount(labels, self.weights * self.n_rows, data.n_classes)
        self.log_prior = scipy.special.log_softmax(np.log(counts + 0.5))
        self.precisions = np.array([1, 1 / 25, *[4] * data.n_classes])

    def mean_loss(self, shares: Array, rest: Array) -> tuple[float, Array, Array]:
        """With its gradient in each argument. An empty `rest` is no calibration."""
        if not len(rest):
            given = np.einsum("m,mr", shares, self.given) + _TINY
            by_shares = -np.einsum("mr,r", self.given, self.weights / given)
            return -(self.weights * np.log(given)).sum(), by_shares, rest
        offsets, slope, floor = self._calibration(rest)
        mean = np.einsum("m,mcr", shares, self.outputs) + floor
        logs = np.log(mean)
        logits = slope * logs + offsets[:, None]
        logits -= logits.max(0)
        by_logits = np.exp(logits)
        totals = by_logits.sum(0)
        by_logits *= self.weights / totals
        by_logits.reshape(-1)[self.truth] -= self.weights
        by_offsets, by_mean = by_logits.sum(1), slope * by_logits / mean
        by_slope = np.einsum("cr,cr", by_logits, logs) - by_offsets @ self.log_prior
        return (
            (self.weights * (np.log(totals) - logits.take(self.truth))).sum(),
            np.einsum("mcr,cr", self.outputs, by_mean),
            np.r_[slope * by_slope, floor * by_mean.sum(), by_offsets],
        )

    def blend(self, shares: Tensor, rest: Array) -> Blend:
        offsets, slope, floor = self._calibration(rest)
        return Blend.of(shares, shares.new_tensor(offsets), slope, floor)

    def _calibration(self, rest: Array) -> tuple[Array, float, float]:
        slope = math.exp(rest[0])  # As it falls to 0, what is left is the classes' frequencies.
        floor = min(_FIRST_FLOOR, 1 / self.n_rows) * math.exp(rest[1])
        return (1 - slope) * self.log_prior + rest[2:], slope, floor


class _Values:
    """Errors are taken as Gaussian, of unknown size. The parameters: a log slope, then biases."""

    def __init__(self, outputs: Tensor, data: Dataset) -> None:
        weights, self.n_rows = row_shares(data)
        self.weights, self.centre = weights.numpy(force=True), weights @ data.target
        deviations = (data.target - self.centre).T * (weights * len(weights)).sqrt()
        spreads = torch.stack(list(map(root_mean_square, deviations)))
        self.unit = spreads.maximum(1e-12 * outputs.abs().amax((0, 1))) + 1e-300
        self.outputs, self.target = (
            ((values - self.centre) / self.unit).mT.contiguous().numpy(force=True)
            for values in (outputs, data.target)
        )
        self.precisions = np.array([1, *[100] * len(spreads)])

    def mean_loss(self, shares: Array, rest: Array) -> tuple[float, Array, Array]:
        slope, mean, errors, variances = self._errors(shares, rest)
        by_errors = errors * self.weights / (len(variances) * variances[:, None])
        return (
            np.log(variances).mean() / 2,
            slope * np.einsum("mcr,cr", self.outputs, by_errors),
            np.r_[np.einsum("cr,cr", by_errors, mean), by_errors.sum(1)][: len(rest)],
        )

    def with_best_biases(self, shares: Array, rest: Array, precisions: Array) -> Array:
        """Once one output is nearly exact, the search stalls wherever the others' biases are."""
        for _ in range(_BIAS_STEPS):  # Each is the optimum for the last one's variances.
            *_, errors, variances = self._errors(shares, rest)
            unshrunk = rest[1:] - errors @ self.weights
            doubts = precisions[1:] * len(variances) * variances / self.n_rows
            rest = np.r_[rest[0], unshrunk / (1 + doubts)]
        return rest

    def _errors(self, shares: Array, rest: Array) -> tuple[float, Array, Array, Array]:
        """The slope, the blend without its biases, its errors, and each output's variance."""
        slope, biases = (math.exp(rest[0]), rest[1:, None]) if len(rest) else (1.0, 0.0)
        mean = slope * np.einsum("m,mcr", shares, self.outputs)
        errors = mean + biases - self.target
        return slope, mean, errors, np.einsum("cr,cr,r->c", errors, errors, self.weights) + 1e-12

    def blend(self, shares: Tensor, rest: Array) -> Blend:
        slope, biases = math.exp(rest[0]), shares.new_tensor(rest[1:])
        return Blend.of(shares, (1 - slope) * self.centre + self.unit * biases, slope)
