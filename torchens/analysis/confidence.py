"""How sure a classifier is of the right class, and whether it is as often right as it is sure."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchens.analysis.reading import Probabilities, read_probabilities, read_rows
from torchens.core import settings
from torchens.core.metrics import top_class
from torchens.core.model import like_input
from torchens.data.table import Table
from torchens.ensembles.adaboost import AdaBoostClassifier


@dataclass(frozen=True, eq=False)
class Reliability:
    """A value for each bin of probability that holds any rows.

    `predicted` is the mean probability, `observed` how often it came true, and `counts` the rows.
    """

    predicted: Any
    observed: Any
    counts: Any

    @property
    def error(self) -> float:
        """The expected calibration error: the mean over rows of their bin's gap."""
        return float((abs(self.predicted - self.observed) * self.counts).sum() / self.counts.sum())


def margins(model: Any, X: Any, y: Any) -> Any:
    """Each row's support for its own class less that for the best other, from -1 to 1.

    Support is AdaBoost's share of the weighted vote, and any other classifier's probability. With
    one class there is no other, and margins are NaN.
    """
    if isinstance(model, AdaBoostClassifier):
        data = read_rows(model, X, y)
        return like_input(margins_of(vote_shares(model, data.table), data.target), X)
    given, target, _ = read_probabilities(model, X, y)
    return like_input(margins_of(given, target), X)


def vote_shares(model: AdaBoostClassifier, table: Table) -> Tensor:
    with model._threads():
        return model._sum(table) / model.alphas_.sum()


def margins_of(support: Tensor, target: Tensor) -> Tensor:
    if support.shape[1] == 1:
        return torch.full_like(support[:, 0], torch.nan)
    support, own = pad(support, (0, 1)), target[:, None]  # A label that the model lacks has none.
    return support.gather(1, own)[:, 0] - support.scatter(1, own, -1.0).amax(1)


def reliability(model: Any, X: Any, y: Any, n_bins: int = 10) -> Reliability:
    """How often probabilities came true, in `n_bins` bins of equal width.

    It is the probability of the second of two classes, or with more that of the predicted one.
    """
    found = reliability_of(read_probabilities(model, X, y), n_bins)
    return Reliability(*(like_input(part, X) for part in vars(found).values()))


def calibration_error(model: Any, X: Any, y: Any, n_bins: int = 10) -> float:
    """How far probabilities are from how often they come true, in `n_bins` bins of equal width."""
    return reliability(model, X, y, n_bins).error


def reliability_of(probabilities: Probabilities, n_bins: int = 10) -> Reliability:
    (given, target, _), n_bins = probabilities, settings.whole("n_bins", n_bins, 1, 1 << 20)
    claimed = torch.ones_like(target) if given.shape[1] == 2 else top_class(given)
    chances = given.gather(1, claimed[:, None])[:, 0]
    bins = torch.bucketize(chances, torch.arange(1, n_bins, device=given.device).double() / n_bins)
    amounts = torch.stack([chances, (claimed == target).double(), torch.ones_like(chances)], dim=1)
    sums = amounts.new_zeros(n_bins, 3).index_add_(0, bins, amounts)
    predicted, observed, counts = sums[sums[:, 2] > 0].T
    return Reliability(predicted / counts, observed / counts, counts.long())
