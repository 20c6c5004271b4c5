"""What a classifier predicts from its members' votes: ties are broken, and a majority may fail."""

from typing import Any

from torch import Tensor

from torchens.core import combining, settings
from torchens.core.metrics import top_class
from torchens.data.table import Table
from torchens.ensembles.base import EnsembleClassifier
from torchens.ensembles.ties import with_ties_broken


class Ballot(EnsembleClassifier):
    """
    Parameters
    ----------
    reject_label : optional
        What `voting="majority"` predicts if no class has over half. It must differ from them all.
    """

    voting: str
    reject_label: Any

    def class_codes(self, table: Table) -> Tensor:
        """A member cannot abstain."""
        return top_class(self._scores(table)[:, : self.n_classes_])

    def suits(self, n_columns: int, n_outputs: int) -> bool:
        return isinstance(self.seed_, int) and super().suits(n_columns, n_outputs)

    def _rule(self) -> str:
        return settings.choice("voting", self.voting, combining.CLASS_RULES)

    def _check_rule(self) -> None:
        if self._rule() == "majority" and self.reject_label in self.classes_.tolist():
            settings.refuse("reject_label", self.reject_label, "different from every class")

    def _marks(self, outputs: Tensor, table: Table) -> Table:
        """Numbers that tell rows apart, and that are the same for a row in any batch."""
        return table

    def _ranked(self, outputs: Tensor, table: Table) -> Tensor:
        if self._rule() == "hard":
            return with_ties_broken(outputs, self._marks(outputs, table), self.seed_)
        return combining.with_abstention(outputs) if self._rule() == "majority" else outputs

    def _answer(self, outputs: Tensor, X: Any) -> Any:
        if outputs.shape[-1] == self.n_classes_:
            return super()._answer(outputs, X)
        self._check_rule()  # Trained members need no fit, and settings may change after one.
        labels = combining.with_rejection(self.classes_, self.reject_label)
        return self._labels_for(top_class(outputs), labels, X)
