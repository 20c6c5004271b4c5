"""Early stopping: when to give up."""

import math

from torchens import ranks

_WORTHWHILE = 5e-4  # A fall in the loss, as a share of it.


class Patience:
    """Follows a loss, and says when it has hardly fallen for some steps."""

    def __init__(self, steps: int, least_fall: float) -> None:
        self._least_fall = least_fall
        self._steps, self._step, self.best_step, self._marked_step = steps, 0, 1, 1
        self._least = self._mark = math.inf

    def start_from(self, loss: float) -> None:
        self._least = self._mark = loss
        self.best_step = self._marked_step = 0

    def is_best(self, loss: float) -> bool:
        self._step, loss = self._step + 1, ranks.most(loss)  # Cards may round differently.
        if loss < self._least:
            self._least, self.best_step = loss, self._step
        # A negated score, such as an AUC near 1, has no size to take a share of.
        if loss < self._mark - max(_WORTHWHILE * loss, self._least_fall):
            self._mark, self._marked_step = loss, self._step
        return self.best_step == self._step

    @property
    def is_spent(self) -> bool:
        return self._step - self._marked_step >= self._steps
