"""The course of a fit: find the number of rounds on held-out rows if need be, then boost."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from torchens import ranks
from torchens.core import threads
from torchens.core.metrics import Metrics, eval_metrics, fetched
from torchens.data.dataset import Dataset
from torchens.data.table import CPU, Table
from torchens.ensembles.gradient_boosting.losses import Loss, Quantile, apply_link
from torchens.ensembles.gradient_boosting.model import BoostedModel, loss_target
from torchens.monitor.run import Run, Unseen
from torchens.monitor.scoring import scorer_for
from torchens.monitor.splitting import Fold
from torchens.monitor.stopping import Patience
from torchens.trees import newton
from torchens.trees.booster import BoostingRows
from torchens.trees.layout import NewtonRule
from torchens.trees.levels import crowded_columns
from torchens.trees.packed import PackedTrees, answers_of, join, select, sum_trees, window
from torchens.trees.quantise import has_whole_weights
from torchens.trees.rules import draw

_SMOOTHING_ROWS = 10
_LEAST_FALL = 5e-5
_LEAST_CELLS = 100_000  # In a round of all the folds that a thread is woken for.


@dataclass
class Course:
    data: Dataset
    run: Run
    loss: Loss
    rule: NewtonRule  # With constraints by column, and max_features of the columns.
    seed: int
    max_bins: int
    n_trees: int  # In a round.
    random_splits: float
    metric: Any
    patience: int
    oblique: bool

    def __post_init__(self) -> None:
        weights = self.data.row_weights()
        if self.data.weights is not None and not has_whole_weights(weights):
            # L2 should count typical rows, whatever the scale and however heavy a few are.
            weights = weights / ranks.sampled(weights).median().maximum(
                ranks.most(weights.max()) * 1e-20
            )
        is_even = self.data.weights is None  # Then one number in memory stands for every row's.
        self.weights = weights[:1].float().expand(len(weights)) if is_even else weights.float()
        self.shape = self.n_trees, self.loss.n_outputs
        # A log loss near zero goes on falling by large shares, to no purpose.
        self.least_fall = _LEAST_FALL if self.data.n_classes and self.metric is None else 0.0
        self.rows = self._binned(None)
        self.score = None if self.metric is None else scorer_for(self.metric, self.data.classes)

    def boost(
        self, rounds: range, earlier: PackedTrees | None, validation: Dataset | None, stops: bool
    ) -> PackedTrees:
        """Fit on all rows. If it `stops`, keep the round that was best on `validation`."""
        patience = Patience(self.patience, self.least_fall)
        raw: Any = None

        def advance(batch: Sequence[int]) -> list[Metrics]:
            nonlocal raw
            steps: list[Metrics] = [{"train/loss": self._step(model, index)[0]} for index in batch]
            if validation is not None:
                trees = model.latest()
                for place, metrics in enumerate(steps):
                    tree = window(trees, slice(place, place + 1))
                    raw = raw + answers_of(tree, validation.table, self.rows.maps)
                    metrics |= self._evaluate(raw, validation)
            return steps

        with self._model(self.rows, self.weights, None, earlier) as model:
            if validation is not None:
                raw = model.baseline if earlier is None else _scores(earlier, validation.table)
                if earlier is not None:  # New rounds must beat the model as it stands.
                    patience.start_from(
                        self._watched(fetched([self._evaluate(raw, validation)])[0], "eval")
                    )
            self.run.expect(rounds.stop)
            with self.run.keeping_progress():
                for metrics in self._in_batches(advance, rounds):
                    if validation is not None:
                        patience.is_best(self._watched(metrics, "eval"))
                    if self._log(metrics) or (stops and patience.is_spent):
                        break
        return self._pack(
            model, patience.best_step if stops else self.run.step - rounds.start, earlier
        )

    def boost_folds(
        self, max_rounds: int, folds: list[Fold], stops: bool, parts: Sequence[slice]
    ) -> list[PackedTrees]:
        """A model for each fold. If it `stops`, all end at the round of least mean loss."""
        models, best_round, *_ = self._boost_in_step(max_rounds, folds, stops, parts)
        if self.run.interruption:
            raise self.run.interruption
        return [self._pack(model, best_round if stops else self.run.step, None) for model in models]

    def search_and_refit(self, max_rounds: int, folds: list[Fold]) -> PackedTrees:
        """Boost every fold in step until their mean loss stops falling, then fit on all rows."""
        n_trained = ranks.total(_mean([len(train) for train, _ in folds]))
        share = n_trained / ranks.total(len(self.weights))
        held_rows = [rows for _, rows in folds]
        each = (folds.pop(0) for _ in held_rows)  # Their lists of training rows are then freed.
        with dividing_threads(self.data, self.loss, len(folds)) as parts:
            models, best_round, is_stopped, shift = self._boost_in_step(
                max_rounds, each, True, parts
            )
        if is_stopped or self.run.interruption:
            return self._pack(models[0], self.run.step, None)

        # More rows bear more rounds.
        n_rounds = min(max_rounds, round(best_round / math.sqrt(max(share, 0.5))))
        searched = self._pack(models[0], best_round, None)
        if self.run.is_logged:
            trees = [searched, *(self._pack(model, best_round, None) for model in models[1:])]
            held = (self.data.take(torch.as_tensor(rows)) for rows in held_rows)
            self.run.unseen = list(map(Unseen, held, trees))
        models.clear()

        def refit(batch: Sequence[int]) -> list[Metrics]:
            return [{"loss": self._step(model, index)[0]} for index in batch]

        with self._model(self.rows, self.weights, None, None) as model:
            self.run.expect(n_rounds)
            with self.run.keeping_progress():
                for metrics in self._in_batches(refit, range(n_rounds)):
                    self.run.log_aside("refit/loss", metrics["loss"] * self.loss.scale)
        if self.run.interruption:
            return searched
        return self._pack(model, n_rounds, None, shift)

    def _boost_in_step(
        self,
        max_rounds: int,
        folds: Iterable[Fold],
        stops: bool,
        parts: Sequence[slice],
    ) -> tuple[list[BoostedModel], int, bool, Tensor | float]:
        """The folds' models, their best round, whether a callback ended them, and a calibration."""
        patience, is_stopped, best_scores = Patience(self.patience, self.least_fall), False, []
        keeps_scores = stops and type(self.loss) is Quantile

        def step_folds(index: int) -> Metrics:
            losses = threads.run(lambda part: [self._step(m, index) for m in models[part]], parts)
            trained, held_out = zip(*chain(*losses), strict=True)
            metrics = {
                "train/loss": sum(trained) / len(models),
                "validation/loss": sum(held_out) / len(models),
            }
            if self.score and stops:
                metrics["validation/score"] = _mean(list(map(self._score_fold, models, held)))
            return metrics

        with ExitStack() as stack:
            models = [stack.enter_context(self._fold_model(*fold)) for fold in folds]
            held = [model.state.held_weights.nonzero()[:, 0] for model in models]
            self.run.expect(max_rounds)
            with self.run.keeping_progress():
                steps = self._in_batches(
                    lambda batch: list(map(step_folds, batch)), range(max_rounds), keeps_scores
                )
                for metrics in steps:
                    is_best = stops and patience.is_best(self._watched(metrics, "validation"))
                    if is_best and keeps_scores:
                        best_scores = [
                            m.state.raw[:, rows] for m, rows in zip(models, held, strict=True)
                        ]
                    if (is_stopped := self._log(metrics)) or patience.is_spent:
                        break
        shift = self._calibration(best_scores, torch.cat(held))
        return models, patience.best_step, is_stopped, shift

    def _in_batches(
        self,
        advance: Callable[[Sequence[int]], list[Metrics]],
        rounds: range,
        in_step: bool = False,
    ) -> Iterator[dict[str, float]]:
        """Each round's metrics. Unless `in_step`, a card boosts some rounds ahead of them."""
        size, most = 1, 1 if in_step else self.rows.engine.rounds_ahead
        while rounds:  # The first batches are short, so that a Ctrl-C finds something to keep.
            yield from fetched(advance(rounds[:size]))
            rounds, size = rounds[size:], min(4 * size, most)

    def _calibration(self, scores: list[Tensor], rows: Tensor) -> Tensor | float:
        """Quantiles drift inwards as they fit, so shift each to cover its share held out."""
        if not scores:
            return 0.0
        residuals = self.data.target[rows].T - torch.cat(scores, dim=1)
        return self.loss.baseline(residuals, self.weights[rows])

    def _watched(self, metrics: dict[str, float], rows: str) -> float:
        """What early stopping follows, as a loss."""
        if self.score and math.isnan(metrics[f"{rows}/score"]):
            raise ValueError(f"metric={self.metric!r} is not defined on the held-out rows.")
        return -metrics[f"{rows}/score"] if self.score else metrics[f"{rows}/loss"]

    def _log(self, metrics: dict[str, float]) -> bool:
        scale = self.loss.scale
        return self.run.log(
            {k: v * scale if k.endswith("/loss") else v for k, v in metrics.items()}
        )

    def _step(self, model: BoostedModel, index: int) -> tuple[Tensor | float, Tensor | float]:
        is_random = int((index + 1) * self.random_splits) > int(index * self.random_splits)
        return model.step(draw(self.seed, index), is_random)

    def _binned(self, known: Dataset | None) -> BoostingRows:
        return BoostingRows(self.data, self.seed, self.max_bins, self.shape, known, self.oblique)

    def _fold_model(self, train: Any, held: Any) -> BoostedModel:
        def only(rows: Any) -> Tensor:
            index = torch.as_tensor(rows, device=self.weights.device)
            return torch.zeros_like(self.weights).index_copy_(0, index, self.weights[index])

        weights, rows = only(train), self.rows
        if crowded_columns(self.data.table):  # Their statistics must not know the held-out labels.
            known = replace(self.data, weights=weights.double())
            rows = self._binned(known)
        return self._model(rows, weights, only(held), None)

    def _model(
        self, rows: BoostingRows, weights: Tensor, held: Tensor | None, earlier: PackedTrees | None
    ) -> BoostedModel:
        rule, columns = self.rule, rows.source_columns
        rule = rule._replace(
            max_features=max(
                1, round(rule.max_features * len(columns) / self.data.table.n_columns)
            ),
            smoothing=_SMOOTHING_ROWS / ranks.total(float(weights.sum(dtype=torch.float64))),
            monotone=rule.monotone[columns] if len(rule.monotone) else rule.monotone,
            groups=rule.groups[columns],
        )
        scores = None
        if earlier is not None:
            ones = earlier.values.new_ones(earlier.n_members)
            scores = sum_trees(earlier.trees, rows.rows_for(earlier), ones)
        return BoostedModel(rows, rule, self.loss, weights.contiguous(), held, scores)

    def _pack(
        self,
        model: BoostedModel,
        n_rounds: int,
        earlier: PackedTrees | None,
        shift: Tensor | float = 0.0,
    ) -> PackedTrees:
        if min(n_rounds, model.n_rounds) == 0:
            if earlier is None:
                raise self.run.interruption or RuntimeError("No round was fitted.")
            return earlier
        trees = select(join(model.take_trees()), slice(n_rounds))
        return model.rows.pack([model.with_baseline(trees, shift)], earlier)

    def _evaluate(self, raw: Tensor, rows: Dataset) -> Metrics:
        is_known = rows.target < rows.n_classes if rows.n_classes else rows.row_weights()
        y, outputs = loss_target(rows.target), self._outputs(raw)
        metrics = {"eval/loss": self.loss.mean(raw.T, y * is_known, is_known.double())}
        metrics |= eval_metrics(outputs, rows.target)
        if self.score:
            metrics["eval/score"] = self.score(outputs, rows.target, None)
        return metrics

    def _score_fold(self, model: BoostedModel, rows: Tensor) -> float:
        assert self.score is not None
        weights = None if self.data.weights is None else ranks.joined(self.weights[rows])
        outputs = ranks.joined(self._outputs(model.state.raw[:, rows].T))
        return self.score(outputs, ranks.joined(self.data.target[rows]), weights)

    def _outputs(self, raw: Tensor) -> Tensor:
        if type(self.loss) is Quantile:
            return central_quantile(raw, self.loss.shares)
        return apply_link(self.loss.link, raw)


@contextmanager
def dividing_threads(data: Dataset, loss: Loss, n_folds: int) -> Iterator[list[slice]]:
    """Yields the folds that each thread boosts, which shares less between cores than a tree does.

    Each model keeps helper threads on the watch, so the folds must divide those too.
    """
    is_serial = data.table.device != CPU or loss.kind == newton.GIVEN or ranks.shares_rows()
    cells = n_folds * data.table.n_rows * data.table.n_columns * loss.n_outputs
    parts = [slice(None)] if is_serial else threads.shares(n_folds, cells, _LEAST_CELLS)
    with threads.using(max(1, threads.count() // n_folds)):
        yield parts


def central_quantile(raw: Tensor, shares: Any) -> Tensor:
    """Of (rows, quantiles) scores, once they are in order, the one nearest to the median."""
    if len(set(shares)) == 1:
        return raw
    middle = min(range(len(shares)), key=lambda k: abs(shares[k] - 0.5))
    return raw.sort(dim=1).values[:, middle : middle + 1]


def _scores(packed: PackedTrees, table: Table) -> Tensor:
    return packed.total(table, packed.values.new_ones(packed.n_members), False, slice(None))


def _mean(values: Any) -> float:
    """Of those that are defined: a fold without some class has no AUC."""
    known = [value for value in values if not math.isnan(value)]
    return sum(known) / len(known) if known else math.nan
