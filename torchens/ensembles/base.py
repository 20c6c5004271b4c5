"""What every ensemble offers: its members, their own predictions, and its growth in stages."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor

from torchens.core import settings
from torchens.core.estimator import Classifier, Estimator
from torchens.core.metrics import top_class
from torchens.core.model import Array, like_input
from torchens.data.table import Table
from torchens.ensembles.staging import StageScorer, staged_medians
from torchens.members.copying import rebuilt
from torchens.members.fitted import Members, TreeMembers
from torchens.monitor.run import Callback

_MEMBER_CELLS = 1 << 20


class Ensemble(Estimator):
    """A weighted sum over members. A subclass says what the weights are and what the sum means."""

    members_: Members
    n_estimators: Any
    warm_start: bool

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        eval_set: Any = None,
        callbacks: Sequence[Callback] | None = None,
    ) -> Self:
        """Fit to an array, tensor, sparse matrix or dataframe. A weight of zero drops its row.

        `eval_set=(X, y)` is scored after each member, into `history_` and TensorBoard. Each of
        `callbacks` is called as `f(n_members, metrics)`, and ends the fit by returning true.
        """
        return self._read_and_fit(X, y, sample_weight, eval_set, callbacks)

    @property
    def estimators_(self) -> Sequence[Any]:
        """The fitted members. Trees are views, made on request."""
        self._schema()
        return MemberList(self, self.members_.size)

    @property
    def feature_importances_(self) -> Array:
        """Each column's share of the fall in impurity, as a weighted mean over the members."""
        self._schema()
        return self.members_.importances(self._member_weights()).numpy(force=True)

    def predict_members(self, X: Any, proba: bool = False) -> Any:
        """Each member's labels or values, (members, rows); or (members, rows, classes)."""
        if proba and not isinstance(self, Classifier):
            raise ValueError("proba=True needs a classifier.")
        if isinstance(self, Classifier) and not proba:
            return self._labels_for(self._by_member(X, top_class), self.classes_, X)
        return like_input(self._by_member(X, self._squeeze), X)

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """Yield what `predict` would give with one member, with two, and so on."""
        return (self._answer(scores, X) for scores in self._staged_scores(self._table(X)))

    def staged_score(self, X: Any, y: Any, sample_weight: Any = None) -> Iterator[float]:
        """Yield what `score` would give with one member, with two, and so on."""
        data = self._read(X, y, sample_weight, self._fitted_like(), unseen_ok=True)
        data, members = data.to(self._device()), self.members_
        with self._threads():
            scorer, rule = StageScorer(data), self._stage_rule()
            if rule is None or data.n_classes == 1 or not isinstance(members, TreeMembers):
                return map(scorer, self._staged_scores(data.table))
            weights = self._member_weights()
            return iter(scorer.of_sums(members.packed, weights, self._sums_votes, rule == "mean"))

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        return self.members_.size > 0

    def __sklearn_clone__(self) -> Self:
        try:
            return super().__sklearn_clone__()
        except RuntimeError:  # It holds a member that `clone` refuses.
            return rebuilt(self)

    def _estimator_at(self, index: int) -> Any:
        return self.members_.estimator(index, self)

    def _trees(self) -> TreeMembers:
        assert isinstance(self.members_, TreeMembers)
        return self.members_

    @property
    def _sums_votes(self) -> bool:
        return False

    def _member_weights(self) -> Tensor:
        return torch.ones(self.members_.size, dtype=torch.float64, device=self._device())

    def check_members_are_alternatives(self) -> None:
        if self._is_boosted():
            raise ValueError(
                f"In this {type(self).__name__} each member corrects the others, so their "
                "disagreement is no measure of uncertainty."
            )

    def _is_boosted(self) -> bool:
        return False

    def _ranked(self, outputs: Tensor, table: Table) -> Tensor:
        """What `predict` goes by."""
        return outputs

    def _scores(self, table: Table) -> Tensor:
        return self._ranked(self._outputs(table), table)

    def _staged_scores(self, table: Table) -> Iterator[Tensor]:
        return (self._ranked(outputs, table) for outputs in self._staged_outputs(table))

    def _by_member(self, X: Any, keep: Callable[[Tensor], Tensor]) -> Tensor:
        """What `keep` makes of the members' outputs, as (members, rows, ...), in bounded memory."""

        def by_row(table: Table) -> Tensor:
            return self._combine_members(table, lambda own: keep(own).transpose(0, 1))

        return self._by_rows(X, by_row).transpose(0, 1)

    def _combine_members(self, table: Table, combine: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a rule that needs every member's outputs at once, in bounded memory."""
        if not isinstance(self.members_, TreeMembers):  # Others may need the caller's own rows.
            return combine(self.members_.outputs(table))

        def combine_rows(_: slice, x: Tensor) -> Tensor:
            return combine(self.members_.outputs(Table((x,), table.levels, table.device)))

        widest = max(self.members_.size * self._width(), table.n_columns)
        return table.map_rows(combine_rows, _MEMBER_CELLS * table.n_columns // widest)

    def _staged_members(self, table: Table) -> Iterator[Tensor]:
        """The outputs of the first member, of the first two, and so on."""
        with self._threads():
            outputs = self.members_.outputs(table)
        return (outputs[:size] for size in range(1, len(outputs) + 1))

    def _staged_medians(self, table: Table, weights: Tensor | None) -> Iterator[Tensor]:
        with self._threads():
            return staged_medians(self.members_.outputs(table), weights)

    def _stage_rule(self) -> Literal["sum", "mean"] | None:
        """What of the members `predict` goes by, if it is no more than one of these."""
        return None

    def _finish(self, sums: Tensor, size: int) -> Tensor:
        """Outputs from the weighted sum over the first `size` members."""
        raise NotImplementedError

    def _sum(self, table: Table, span: slice = slice(None)) -> Tensor:
        return self.members_.total(table, self._member_weights(), self._sums_votes, span)

    def _outputs(self, table: Table) -> Tensor:
        return self._finish(self._sum(table), self.members_.size)

    def _staged_outputs(self, table: Table) -> Iterator[Tensor]:
        return (self._finish(sums, size) for size, sums in enumerate(self._staged_sums(table), 1))

    def _staged_sums(self, table: Table) -> Iterator[Tensor]:
        table = table.for_rereading() if isinstance(self.members_, TreeMembers) else table
        sums = None
        for index in range(self.members_.size):
            with self._threads():
                share = self._sum(table, slice(index, index + 1))
            sums = share if sums is None else sums + share
            yield sums

    def _resumes(self) -> bool:
        return settings.flag("warm_start", self.warm_start) and self.__sklearn_is_fitted__()

    def _new_members(self, n_estimators: object) -> range:
        """The places that this fit is to fill."""
        present = self.members_.size if hasattr(self, "members_") else 0
        wanted = settings.n_estimators(n_estimators)
        if wanted < present:
            settings.refuse("n_estimators", wanted, f"at least {present} for this warm_start")
        return range(present, wanted)


class EnsembleClassifier(Classifier, Ensemble):
    def staged_predict_proba(self, X: Any) -> Iterator[Any]:
        """Yield what `predict_proba` would give with one member, with two, and so on."""
        return (like_input(outputs, X) for outputs in self._staged_outputs(self._table(X)))


class MemberList(Sequence[Any]):
    """Members that their owner's `_estimator_at` makes on request."""

    def __init__(self, owner: Any, size: int) -> None:
        self._owner, self._places = owner, range(size)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._owner._estimator_at, self._places[index]))
        return self._owner._estimator_at(self._places[index])

    def __repr__(self) -> str:
        return f"<{len(self)} members of a {type(self._owner).__name__}>"
