"""How each member did, and how the ensemble did, on rows that they had not seen."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchens.core.metrics import root_mean_square, score_outputs
from torchens.data.dataset import Dataset
from torchens.monitor.scoring import Scorer

ENSEMBLE = "ensemble"
OUT_OF_FOLD, AS_GIVEN = "out of fold", "on the rows given to fit"
PARTLY_FROZEN = "out of fold, except that frozen members may have seen these rows"


class Row(NamedTuple):
    """What was not measured is NaN."""

    name: str
    score: float = math.nan  # Higher is better: the `metric`, or else accuracy or R².
    loss: float = math.nan  # Log loss or RMSE.
    rows: int = 0  # How many those were measured on.
    weight: float = math.nan
    fit_time: float = math.nan  # Seconds, for all of its folds.
    note: str = ""  # Why a member is absent, or how far it got.


class Leaderboard(Sequence[Row]):
    """The members from best to worst, and then the ensemble. A row is found by place or by name.

    `pandas.DataFrame(board.rows)` makes a frame of it.
    """

    def __init__(self, rows: Sequence[Row], score: str, loss: str, measured: str, by: str) -> None:
        def rank(row: Row) -> float:
            value = -row.score if by == "score" else row.loss
            return math.inf if math.isnan(value) else value

        self.members, self.ensemble = sorted(rows[:-1], key=rank), rows[-1]
        self.score_name, self.loss_name, self.measured = score, loss, measured

    @property
    def rows(self) -> list[Row]:
        return [*self.members, self.ensemble]

    @property
    def is_out_of_fold(self) -> bool:
        """Whether the ensemble has a score, on rows that its members were kept from."""
        return self.measured == OUT_OF_FOLD and not math.isnan(self.ensemble.score)

    def __len__(self) -> int:
        return len(self.members) + 1

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return {row.name: row for row in reversed(self.rows)}[key]
        return self.rows[key]

    def __repr__(self) -> str:
        header = "model", self.score_name, self.loss_name, "rows", "weight", "seconds", ""
        cells = [header, *map(_cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), note]).rstrip()
            for name, *numbers, note in cells
        ]
        return "\n".join([f"Scored {self.measured}", *lines])


def scored_row(name: str, outputs: Tensor | None, data: Dataset, score: Scorer | None) -> Row:
    """Rows whose outputs are NaN are left out."""
    if outputs is None or not (known := ~outputs[:, 0].isnan()).any():
        return Row(name)
    outputs, target, weights = outputs[known], data.target[known], data.row_weights()[known]
    shares = weights / weights.sum()
    if data.n_classes:
        loss = -outputs.gather(1, target[:, None])[:, 0].clamp(min=2.0**-52).log() @ shares
    else:
        loss = root_mean_square((outputs - target) * (shares * len(shares)).sqrt()[:, None])
    if score is not None:
        value = score(outputs, target, None if data.weights is None else weights)
    elif data.n_classes or len(target) > 1:
        value = score_outputs(outputs, target, weights)
    else:
        value = math.nan
    return Row(name, value, float(loss) + 0.0, len(target))


def _cells(row: Row) -> tuple[str, ...]:
    def number(value: float, form: str) -> str:
        return "-" if math.isnan(value) else format(value, form)

    scores = (number(v, ",.1f" if 1e3 <= abs(v) < 1e9 else "#.4g") for v in (row.score, row.loss))
    others = f"{row.rows:,}", number(row.weight, ".3f"), number(row.fit_time, ".2f")
    return one_line(row.name), *scores, *others, one_line(row.note)


def one_line(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
