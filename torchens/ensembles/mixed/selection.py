"""Greedy selection with replacement (Caruana and others, 2004), which works for any metric."""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from torchens.data.dataset import Dataset
from torchens.ensembles.mixed.blending import Blend, learn_blend, row_shares, standard_errors
from torchens.monitor.scoring import Scorer
from torchens.trees.rules import draw

STEPS, SCORED_STEPS = 40, 20  # A scorer takes far longer than a loss.
_LEAST_GAIN = 2e-4
_CAUTION = 30  # The mix is nearly calibrated already, and a few hundred rows would mislead.
_LEAST_ROWS, _MOST_CELLS = 20_000, 500_000


def choose(outputs: Tensor, data: Dataset, score: Scorer | None) -> Blend:
    """A blend of the members that are selected. Without a `score` to follow, it is calibrated."""
    if (rows := _some_rows(data, len(outputs))) is not None:
        outputs, data = outputs[:, rows], data.take(rows)
    shares = select_greedily(outputs, data, score)
    if score is not None:
        return Blend.of(shares)
    terms, losses = _terms(outputs, data)
    for member in shares.argsort().tolist()[:-1]:  # Each costs time and space, so it must help.
        fewer = shares.clone()
        fewer[member] = 0
        both = torch.stack([shares, fewer / fewer.sum().clamp(min=1e-300)])
        loss, loss_without = losses(torch.tensordot(both, terms, 1))
        shares = both[1] if loss_without <= loss * (1 + _LEAST_GAIN) else shares
    blend = learn_blend(torch.tensordot(shares, outputs, 1)[None], data, True, _CAUTION)
    blend.shares = shares
    return blend


def select_greedily(outputs: Tensor, data: Dataset, score: Scorer | None, start: int = 0) -> Tensor:
    """Shares for (members, rows, width) outputs. Each member begins with `start` places.

    Each step adds the member that most raises the `score`, and among equals lowers the loss.
    """
    (terms, losses), n_members = _terms(outputs, data), len(outputs)

    @cache
    def score_of(shares: tuple[float, ...]) -> float:
        if score is None:
            return 0.0
        mean = torch.tensordot(outputs.new_tensor(shares), outputs, 1)
        value = score(mean, data.target, data.weights)
        return value if value == value else -torch.inf

    counts, total = [start] * n_members, start * terms.sum(0)
    for _ in range(1 if n_members == 1 else STEPS if score is None else SCORED_STEPS):
        size = sum(counts) + 1
        ranks = [
            (-score_of(tuple((c + (k == index)) / size for k, c in enumerate(counts))), loss)
            for index, loss in enumerate(losses((total + terms) / size))
        ]
        best = ranks.index(min(ranks))
        counts[best] += 1
        total = total + terms[best]
    return outputs.new_tensor(counts) / sum(counts)


def seconds_to_choose(data: Dataset, n_members: int, score: Scorer | None) -> float:
    """About how long `choose` takes, going by one step's work on made-up outputs."""
    data = data if (rows := _some_rows(data, n_members)) is None else data.take(rows)
    width = data.n_classes or data.target.shape[1]
    ramp = torch.arange(len(data.target) * width, device=data.target.device).double()
    start = time.perf_counter()
    outputs = ramp.sin().view(-1, width).softmax(1)
    if score is not None:
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):
            score(outputs if data.n_classes else data.target, data.target, data.weights)
    return (time.perf_counter() - start) * (STEPS if score is None else n_members * SCORED_STEPS)


def _terms(outputs: Tensor, data: Dataset) -> tuple[Tensor, Callable[[Tensor], list[float]]]:
    """All that the loss reads of each member, and what gives the loss of some means of that."""
    weights = row_shares(data)[0]
    if not data.n_classes:
        errors = standard_errors(outputs, data.target)
        return errors, lambda means: (means.square().sum(2) @ weights).sqrt().tolist()
    given = outputs.gather(2, data.target.expand(len(outputs), -1)[..., None])[..., 0]
    return given, lambda means: (-means.clamp(min=1e-15).log() @ weights).tolist()


def _some_rows(data: Dataset, n_members: int) -> Tensor | None:
    """A few weights need no more than these. None is all of them."""
    n_rows = len(data.target)
    enough = max(_LEAST_ROWS, _MOST_CELLS // (n_members * max(2, data.n_classes)))
    if n_rows <= enough:
        return None
    return draw(0, torch.arange(n_rows, device=data.target.device)).argsort()[:enough].sort().values
