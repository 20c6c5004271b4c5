"""The combining rules as functions of saved predictions, with members on the first axis."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchens.core import combining, settings
from torchens.core.estimator import Classifier, Estimator, Regressor
from torchens.core.metrics import top_class
from torchens.core.model import Array, like_input
from torchens.data.dataset import Dataset
from torchens.data.table import Table, as_tensor
from torchens.data.targets import read_labels, to_numpy
from torchens.ensembles.mixed.leaderboard import Leaderboard
from torchens.ensembles.mixed.stacking import StackingClassifier, StackingRegressor
from torchens.ensembles.mixed.transforming import side_by_side
from torchens.ensembles.mixed.voting import VotingClassifier, VotingRegressor
from torchens.ensembles.ties import with_ties_broken
from torchens.features.matrix import chunk_cells
from torchens.monitor.run import Run


def average(predictions: Any, weights: Any = None) -> Any:
    """The mean of `predictions`, with `weights` for the members or else equal ones.

    They are (members, rows) values, or (members, rows, classes) probabilities.
    """
    outputs = _numbers(predictions)
    shares = combining.shares_of(weights, len(outputs)).to(outputs.device)
    return like_input(combining.weighted_mean(outputs, shares), _first(predictions))


def vote(
    predictions: Any,
    weights: Any = None,
    *,
    voting: str = "hard",
    reject_label: Any = None,
    random_state: Any = None,
) -> Any:
    """A label for each row. `weights`, `voting` and `reject_label` are as in `VotingClassifier`.

    `predictions` are (members, rows) labels, or (members, rows, classes) probabilities, whose
    classes are their column numbers.
    """
    rule, given = settings.choice("voting", voting, combining.CLASS_RULES), _stacked(predictions)
    if given.ndim == 3:
        outputs, labels = _numbers(given), np.arange(given.shape[2])
        outputs = outputs if rule == "soft" else top_class(outputs)
    elif rule == "soft":
        raise ValueError("voting='soft' needs probabilities, as (members, rows, classes).")
    else:
        codes, labels = read_labels(given.reshape(-1))
        outputs = codes.view(given.shape)
    says = combining.shares_of(weights, len(outputs)).to(outputs.device)
    if rule == "soft":
        shares = combining.weighted_mean(outputs, says)
    else:
        shares = combining.vote_shares(outputs, says, len(labels))
    if rule == "hard":
        places = torch.arange(len(shares), device=shares.device).double()[:, None]
        rows = Table((places,), (0,), shares.device)
        shares = with_ties_broken(shares, rows, settings.seed(random_state))
    elif rule == "majority":
        if reject_label in labels.tolist():
            settings.refuse("reject_label", reject_label, "different from every class")
        shares, labels = (
            combining.with_abstention(shares),
            combining.with_rejection(labels, reject_label),
        )
    return Classifier._labels_for(top_class(shares), labels, _first(predictions))


def learn_weights(
    predictions: Any, y: Any, sample_weight: Any = None, *, metric: Any = None
) -> Array:
    """What `weights="learn"` finds, from `predictions` that were made out of fold.

    They are (members, rows) values, or (members, rows, classes) probabilities of the sorted labels.
    Rows with NaN are left out. `metric` is a scikit-learn scorer or its name.
    """
    kinds = VotingClassifier, VotingRegressor
    own = {"weights": "learn", "prefit": True, "metric": metric, "random_state": 0}
    own["cv"] = []  # Nothing reads the leaderboard, for which they would be learned again by fold.
    return _fit_to_saved(kinds, predictions, y, sample_weight, None, own).weights_


def stack_predictions(
    predictions: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    final_estimator: Any = None,
    groups: Any = None,
    metric: Any = None,
    random_state: Any = None,
) -> "SavedStack":
    """Fit the top of a stack to `predictions` as for `learn_weights`, or to a mapping of them.

    `final_estimator`, `groups` and `metric` are as in `StackingClassifier`. The result has
    `predict` and `predict_proba` for the same members' later predictions, and `leaderboard`.
    """
    own = {"final_estimator": final_estimator, "metric": metric, "random_state": random_state}
    kinds = StackingClassifier, StackingRegressor
    return SavedStack(
        _fit_to_saved(kinds, predictions, y, sample_weight, groups, own | {"cv": "prefit"})
    )


@dataclass(frozen=True)
class SavedStack:
    """Combines the same members' predictions for new rows. `model` reads them side by side."""

    model: Any

    def predict(self, predictions: Any) -> Any:
        return self.model.predict(self._columns(predictions))

    def predict_proba(self, predictions: Any) -> Any:
        return self.model.predict_proba(self._columns(predictions))

    def leaderboard(self) -> Leaderboard:
        return self.model.leaderboard()

    def _columns(self, predictions: Any) -> Any:
        if isinstance(predictions, Mapping):
            if missing := [name for name in self.model.names_ if name not in predictions]:
                raise ValueError(f"predictions lacks the members {missing}.")
            predictions = [predictions[name] for name in self.model.names_]
        return like_input(side_by_side(_numbers(predictions)), _first(predictions))


class _Saved(Estimator):
    """A member whose predictions are some columns of the table."""

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        self.first_column_ = data.target.new_zeros(1, dtype=torch.int64)

    def _outputs(self, table: Table) -> Tensor:
        own = self.first_column_ + torch.arange(self._width(), device=table.device)
        return table.map_rows(lambda _, x: x[:, own].double(), chunk_cells(table.device) << 4)


class SavedProbabilities(Classifier, _Saved):
    pass


class SavedValues(Regressor, _Saved):
    pass


def _fit_to_saved(
    kinds: tuple[type, type],
    predictions: Any,
    y: Any,
    weights: Any,
    groups: Any,
    own: dict[str, Any],
) -> Any:
    outputs = _numbers(predictions)
    has_classes, x = outputs.dim() == 3, side_by_side(outputs)
    is_known = x.isfinite().all(1).numpy(force=True)
    if not is_known.any():
        raise ValueError("No row has a prediction from every member.")
    reader = (SavedProbabilities if has_classes else SavedValues)().fit(x, y)
    width = outputs.shape[2] if has_classes else 1
    if reader._width() != width:
        raise ValueError(
            f"Each member has {width} columns of predictions, but y needs {reader._width()}."
        )
    if has_classes and (outputs < 0).any():
        raise ValueError("predictions must be probabilities, but some are negative.")
    names = predictions if isinstance(predictions, Mapping) else map(str, range(len(outputs)))
    members = [(name, type(reader)()) for name in names]
    for place, (_, member) in enumerate(members):
        member._replace_fitted_state({**reader._fitted_state()})
        member.first_column_ = reader.first_column_ + place * width
    weights = is_known * (1.0 if weights is None else to_numpy(weights, "sample_weight"))
    return kinds[not has_classes](members, **own).fit(x, y, weights, groups=groups)


def _first(predictions: Any) -> Any:
    return next(iter(predictions.values() if isinstance(predictions, Mapping) else predictions))


def _stacked(predictions: Any) -> Any:
    each = list(predictions.values() if isinstance(predictions, Mapping) else predictions)
    each = [own if isinstance(own, Tensor) else to_numpy(own, "predictions") for own in each]
    shapes = {tuple(own.shape) for own in each}
    if len(shapes) != 1 or each[0].ndim not in (1, 2) or 0 in each[0].shape:
        raise ValueError(
            "predictions must be (members, rows) or (members, rows, classes), "
            f"but the members' shapes are {sorted(shapes)}."
        )
    if type(predictions) in (np.ndarray, Tensor):
        return predictions
    are_tensors = all(isinstance(own, Tensor) for own in each)
    return torch.stack(each) if are_tensors else np.stack(list(map(to_numpy, each)))


def _numbers(predictions: Any) -> Tensor:
    given = _stacked(predictions)
    if not isinstance(given, Tensor) and given.dtype.kind not in "biuf":
        raise TypeError(
            f"predictions must be numbers, but they are {given.dtype}. Labels can vote."
        )
    return (given if isinstance(given, Tensor) else as_tensor(given)).double()
