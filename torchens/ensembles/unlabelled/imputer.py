"""Filling gaps with a forest for each column, which predicts it from the others (as MissForest)."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils import Tags
from torch import Tensor

from torchens.core import settings
from torchens.core.estimator import Classifier
from torchens.core.unlabelled import Transformer, Unlabelled
from torchens.data.dataset import Dataset
from torchens.data.filling import fill_gaps
from torchens.data.table import CPU, Table
from torchens.ensembles.forest import RandomForestClassifier, RandomForestRegressor
from torchens.learners.tree import features_per_split
from torchens.members.fitted import ModuleMembers
from torchens.monitor.run import Run
from torchens.trees.rules import LOW_32, draw, draw_below

_MOST_CLASSES = 256  # A mixed leaf holds a number for every class, so rarer ones are never filled.
_NUMBERS_IN_LEAF = 5
_EXPECTED_GAPS = 0.1
_CHUNK_ROWS = 1 << 15  # Each forest is called once for a chunk.


@dataclass(eq=False, repr=False)
class ForestImputer(OneToOneFeatureMixin, Transformer, Unlabelled):  # type: ignore[misc]
    """Fills the gaps in numbers, dates and categories. It returns the kind of table it is given.

    Parameters
    ----------
    n_estimators : int
        Trees for each column, in each round.
    max_iter : int
        Rounds. The first reads the other columns with their gaps, and later ones as they were
        last filled. Every round's forests are kept, to treat new rows alike.
    max_features : int, share, "sqrt", "log2" or None for all
        How many of the other columns each split chooses among.
    max_depth : int, optional
        The most splits on the way to a leaf.
    min_samples_leaf : int, or a share of the rows, optional
        By default 5 for numbers and 1 for categories.
    skip_complete : bool
        Grow no forest for a column without gaps. New gaps there get its mean or mode.
    """

    n_estimators: int = 50
    _: KW_ONLY
    max_iter: int = 1
    max_features: int | float | str | None = 0.5
    max_depth: int | None = None
    min_samples_leaf: int | float | None = None
    skip_complete: bool = False

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def check_loaded(self) -> None:
        columns, forests = [column for _, column in self._steps()], self.forests_.members
        width = self.n_features_in_
        if not (
            self.usual_.shape == (width,)
            and len(columns) == len(forests)
            and set(columns) <= set(range(width))
            and all(forest.n_features_in_ == width - 1 for forest in forests)
        ):
            raise ValueError("its forests do not suit its columns")
        for forest in forests:
            forest.check_loaded()

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        max_iter = self._check_settings(data.table)
        given = data.table.dense()
        known = [_known_cells(data, given, column) for column in range(given.shape[1])]
        self.usual_ = given.new_tensor(list(map(_usual_value, known)))

        has_gaps = given.isnan().any(0).tolist()
        learnable = [c for c, cells in enumerate(known) if cells is not None and len(known) > 1]
        gappy = [column for column in learnable if has_gaps[column]]
        self.rounds_ = [gappy if self.skip_complete else learnable]
        self.rounds_ += [gappy] * (max_iter - 1 if gappy else 0)
        self.n_iter_ = len(self.rounds_)

        steps = self._steps()
        run.expect(len(steps))
        forests, filled, columns = [], given.clone(), data.schema.columns
        for place, (number, column) in enumerate(steps):
            cells, x = known[column], filled if number else given
            assert cells is not None
            rows = x[cells.kept]
            if number == 0:
                rows = _with_gaps_to_come(rows, given, column, draw(self.seed_, ~column))
            schema = replace(data.schema, columns=(*columns[:column], *columns[column + 1 :]))
            task = replace(cells, table=_others(rows, data.table.levels, column), schema=schema)
            forests.append(self._forest(cells, place).fit_dataset(task))
            if self.n_iter_ > 1:
                self._predict_gaps(forests[-1], x, column, given, filled)
            run.log({"round": number + 1, "column": column})
        self.forests_ = ModuleMembers.of(forests)

    def _check_settings(self, table: Table) -> int:
        """Returns `max_iter`. The forests' own settings are checked even if none is needed."""
        settings.n_estimators(self.n_estimators)
        settings.flag("skip_complete", self.skip_complete)
        features_per_split(self.max_features, max(1, table.n_columns - 1))
        if self.max_depth is not None:
            settings.whole("max_depth", self.max_depth, 1)
        if self.min_samples_leaf is not None:
            settings.count_or_share("min_samples_leaf", self.min_samples_leaf, table.n_rows)
        return settings.whole("max_iter", self.max_iter, 1)

    def _forest(self, cells: Dataset, place: int) -> Any:
        return (RandomForestClassifier if cells.n_classes else RandomForestRegressor)(
            self.n_estimators,
            max_features=self.max_features,
            max_depth=self.max_depth,
            min_samples_leaf=self.min_samples_leaf or (1 if cells.n_classes else _NUMBERS_IN_LEAF),
            random_state=draw(self.seed_, place),
            verbose=False,
        )

    def _steps(self) -> list[tuple[int, int]]:
        """The round and the column of each forest."""
        return [(number, c) for number, columns in enumerate(self.rounds_) for c in columns]

    def _predict_gaps(
        self, forest: Any, x: Tensor, column: int, given: Tensor, filled: Tensor
    ) -> None:
        """Write into `filled` what the rest of `x` says of the gaps in a column of `given`."""
        is_gap, levels = given[:, column].isnan(), self.schema_.levels
        if torch.compiler.is_compiling() or given.is_meta:  # The gaps cannot be counted.
            guesses = _guesses(forest, _others(x, levels, column))
            filled[:, column] = torch.where(is_gap, guesses, given[:, column])
        elif len(rows := is_gap.nonzero()[:, 0]):
            filled[rows, column] = _guesses(forest, _others(x[rows], levels, column))

    def _outputs(self, table: Table) -> Tensor:
        cells = _CHUNK_ROWS * table.n_columns
        return table.map_rows(lambda _, x: self._filled(x.double()), cells)

    def _filled(self, given: Tensor) -> Tensor:
        filled = given.clone()
        for (number, column), forest in zip(self._steps(), self.forests_.members, strict=True):
            self._predict_gaps(forest, filled if number else given, column, given, filled)
        return torch.where(filled.isnan(), self.usual_, filled)

    def _transformed(self, table: Table) -> Any:
        return fill_gaps(table.source, self.schema_, self._outputs(table))


def _known_cells(data: Dataset, given: Tensor, column: int) -> Dataset | None:
    """One column as a target, on the rows `kept` where it is known. Its table is not yet set."""
    values, classes = given[:, column], None
    rows = values.isfinite().nonzero()[:, 0]
    if len(rows) == 0:
        return None
    if data.schema.columns[column].kind in ("category", "boolean"):
        codes, counts = values[rows].unique(return_counts=True)
        common = codes[counts.argsort(descending=True, stable=True)[:_MOST_CLASSES]].sort().values
        rows = torch.isin(values, common).nonzero()[:, 0]
        target, classes = torch.searchsorted(common, values[rows]), common.numpy(force=True)
    else:
        target = values[rows, None]
    weights = None if data.weights is None else data.weights[rows]
    return Dataset(data.table, target, weights, data.schema, classes, rows.to(CPU), len(given))


def _with_gaps_to_come(x: Tensor, given: Tensor, column: int, key: int) -> Tensor:
    """Blank some training cells, or a forest would rely on columns that it will not be given.

    Where columns go missing together, up to half of the rows copy the gaps of a row to be filled.
    If there is no such row, every column is brought up to a share of gaps at random.
    """
    rows, own = torch.arange(len(x), device=x.device), x.isnan().double().mean(0)
    patterns = given[given[:, column].isnan()].isnan()
    patterns[:, column] = False
    if len(patterns) == 0:
        chances = draw(draw(key, rows)[:, None], torch.arange(x.shape[1], device=x.device))
        return x.masked_fill(chances < (_EXPECTED_GAPS - own) * LOW_32, torch.nan)
    copies = draw(key, rows) < (patterns.double().mean(0) - own).max() / 2 * LOW_32
    copied = patterns[draw_below(key, ~rows, len(patterns))]
    return x.masked_fill(copied & copies[:, None], torch.nan)


def _usual_value(cells: Dataset | None) -> float:
    """The mode or the mean, summed on the host, where the order is fixed."""
    if cells is None:
        return torch.nan
    target, weights = cells.target.to(CPU), cells.row_weights().to(CPU)
    if cells.classes is not None:
        return float(cells.classes[int(target.bincount(weights).argmax())])
    return float((target[:, 0] * (weights / weights.sum())).sum())


def _others(x: Tensor, levels: tuple[int, ...], column: int) -> Table:
    block = torch.cat([x[:, :column], x[:, column + 1 :]], dim=1)
    return Table((block,), levels[:column] + levels[column + 1 :], x.device)


def _guesses(forest: Any, table: Table) -> Tensor:
    if isinstance(forest, Classifier):
        return torch.tensor(forest.classes_, device=table.device)[forest.class_codes(table)]
    return forest._outputs(table)[:, 0]
