"""Models that predict a target: what classifiers and regressors answer, and how they score."""

from typing import Any, Self

import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from torch import Tensor

from torchens.core.metrics import score_outputs, top_class
from torchens.core.model import Array, Model, like_input
from torchens.data.containers import keep_on_disk, read_from_disk
from torchens.data.dataset import Dataset
from torchens.data.table import Table


class Estimator(Model):
    """A model that learns to predict a target."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to an array, tensor, sparse matrix or dataframe. A weight of zero drops its row."""
        return self._read_and_fit(X, y, sample_weight)

    def check_settings(self, data: Dataset) -> None:
        """Refuse those that cannot work on these rows, where that can be told without a fit."""

    def predict(self, X: Any) -> Any:
        """Labels as they were given, or predicted values. Tensors give tensors."""
        return self._by_rows(X, lambda table: self._answer(self._scores(table), X))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Accuracy for a classifier; R², averaged over the outputs, for a regressor."""
        with self._threads():
            like = self._fitted_like()
            X = keep_on_disk(X) if like[0].columns else read_from_disk(X)
            data = self._read(X, y, sample_weight, like, unseen_ok=True)
            if data.table.is_stored:
                outputs = self._by_rows(data.table.source, self._scores)
            else:
                outputs = self._scores(data.to(self._device()).table)
        return score_outputs(outputs, data.target, data.weights)


class Classifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    """
    Attributes
    ----------
    classes_ : array
        The labels, sorted.
    """

    score = Estimator.score

    def class_codes(self, table: Table) -> Tensor:
        """The index in `classes_` of each row's predicted label."""
        return top_class(self._scores(table))

    def predict_proba(self, X: Any) -> Any:
        """Probabilities (rows, classes), in the order of `classes_`."""
        return self._by_rows(X, lambda table: like_input(self._outputs(table), X))

    def predict_log_proba(self, X: Any) -> Any:
        """The logarithms of `predict_proba`."""
        return self._by_rows(X, lambda table: like_input(self._outputs(table).log(), X))

    def _answer(self, outputs: Tensor, X: Any) -> Any:
        return self._labels_for(top_class(outputs), self.classes_, X)

    @staticmethod
    def _labels_for(codes: Tensor, labels: Array, X: Any) -> Any:
        if isinstance(X, Tensor) and labels.dtype.kind in "biuf":
            return torch.tensor(labels, device=X.device)[codes.to(X.device)]
        return labels[codes.numpy(force=True)]


class Deciding(Classifier):
    def decision_function(self, X: Any) -> Any:
        """Raw scores: (rows,) for two classes, and else (rows, classes)."""
        return like_input(self._by_rows(X, self._decision), X)

    def _decision(self, table: Table) -> Tensor:
        raise NotImplementedError


class Regressor(RegressorMixin, Estimator):  # type: ignore[misc]
    score = Estimator.score

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _answer(self, outputs: Tensor, X: Any) -> Any:
        return like_input(self._squeeze(outputs), X)

    def _squeeze(self, outputs: Tensor) -> Tensor:
        return outputs[..., 0] if outputs.shape[-1] == 1 else outputs
