"""How unsure an ensemble is of each row, and whether more data could help."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchens.core.estimator import Classifier
from torchens.core.model import like_input
from torchens.data.table import Table
from torchens.ensembles.base import Ensemble


class Uncertainty(NamedTuple):
    """For each row: entropies in nats for classes, and variances for values.

    `total` is `aleatoric`, what each member sees as noise, plus `epistemic`, how far they disagree.
    """

    total: Any
    aleatoric: Any
    epistemic: Any


def uncertainty(model: Any, X: Any) -> Uncertainty:
    """Split each row's uncertainty into noise and the members' disagreement.

    It takes an ensemble whose members each predict the target, such as a deep one or a forest.
    For values, members without variances of their own leave `aleatoric` and `total` NaN.
    """
    if not isinstance(model, Ensemble):
        raise TypeError(f"uncertainty compares an ensemble's members, but {model!r} has none.")
    model._schema()
    model.check_members_are_alternatives()

    def measure(table: Table) -> Tensor:
        shares = model._member_weights() / model._member_weights().sum()

        def mean(values: Tensor) -> Tensor:
            return torch.tensordot(shares, values, 1)

        def of_classes(outputs: Tensor) -> Tensor:
            total, own = (torch.special.entr(p).sum(-1) for p in (mean(outputs), outputs))
            return torch.stack([mean(own), (total - mean(own)).clamp(min=0)], 1)

        def of_values(means: Tensor, variances: Tensor | None = None) -> Tensor:
            spread = mean((means - mean(means)).square())
            noise = torch.full_like(spread, torch.nan) if variances is None else mean(variances)
            return torch.stack([noise, spread], 1).squeeze(2)

        if hasattr(model, "moments"):
            return of_values(*model.moments(table))
        return model._combine_members(
            table, of_classes if isinstance(model, Classifier) else of_values
        )

    aleatoric, epistemic = model._call(X, measure).unbind(1)
    return Uncertainty(*(like_input(v, X) for v in (aleatoric + epistemic, aleatoric, epistemic)))
