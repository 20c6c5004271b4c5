"""Fitting members that do not depend on one another, each to its own sample."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from torchens import ranks
from torchens.core import threads
from torchens.core.combining import as_votes
from torchens.data.dataset import Dataset
from torchens.data.narrowing import narrow
from torchens.data.table import Table
from torchens.learners.tree_model import TreeModel
from torchens.members.chance import ClassShares, NothingToBoostError
from torchens.members.fitted import Members, ModuleMembers, Narrowed, TreeMembers
from torchens.members.training import LoopTraining
from torchens.trees.derived import LevelMaps
from torchens.trees.layout import Trees
from torchens.trees.packed import join, select, sum_trees, window


class Variation(NamedTuple):
    """What sets one member apart, beside its rows."""

    template: Any
    columns: list[int] | None
    target: Tensor | None


type Draw = Callable[[range], tuple[Tensor, Tensor]]  # Some members' keys, and their row weights.
type Vary = Callable[[int], Variation]
type Outputs = Callable[[Table | None, bool, Tensor | None], Tensor]


class Fitted(NamedTuple):
    """A member, with its outputs or votes for a table, by default the training rows.

    They are zero for the rows that a last argument marks.
    """

    outputs: Outputs
    weights: Callable[[], Tensor]
    metrics: dict[str, float]


class Bag(Protocol):
    def fit(self, places: range, draw: Draw) -> Iterator[Fitted]:
        """Fit the members in these places, some perhaps ahead of those that are yielded."""

    def watch(self, rows: Tensor) -> None:
        """From now on, members' outputs are by default for these training rows only."""

    def earlier_outputs(self, earlier: Any, first: int) -> Iterator[Outputs]:
        """For the members of an earlier fit, from `first` on."""

    def pack(self, size: int, earlier: Any) -> Members:
        """The first `size` members as one module, after those of an earlier fit."""


class TreeBag:
    """Our stumps and trees, on rows that are sorted or binned once. Like ones grow in batches."""

    def __init__(self, template: TreeModel, data: Dataset, seed: int, vary: Vary | None) -> None:
        self.template, self.trainer, self._vary = template, template.trainer(data, seed), vary
        self._parts, self._templates = list[Trees](), list[TreeModel]()
        self._watched: Callable[[Table], Table] = lambda table: table
        self._own_rows: Table | None = None

    def watch(self, rows: Tensor) -> None:
        self._watched = lambda table: table.take(rows).for_rereading()
        self._own_rows = self._watched(self.trainer.table)

    def beside(self) -> Self:
        """An empty bag on the same prepared rows."""
        twin = copy(self)
        twin._parts, twin._templates = [], []
        return twin

    def fit(self, places: range, draw: Draw) -> Iterator[Fitted]:
        for trees, weights, templates in self.batches(places, draw):
            self._parts.append(trees)
            self._templates += templates
            for index, n_leaves in enumerate(trees.count_leaves().tolist()):
                outputs = self._outputs(trees, index, self.trainer.maps, self._own_rows)
                yield Fitted(
                    outputs, partial(weights.__getitem__, index), {"tree/leaves": n_leaves}
                )

    def batches(self, places: range, draw: Draw) -> Iterator[tuple[Trees, Any, list[TreeModel]]]:
        trainer, data = self.trainer, self.trainer.data

        def grow(batch: range) -> tuple[Trees, Tensor, list[TreeModel]]:
            keys, weights = draw(batch)
            if self._vary is None:
                return trainer.grow(weights, keys).to(keys.device), weights, []
            varied = list(map(self._vary, batch))
            trees = [
                own.template.retune(trainer).varied(own.columns, own.target).grow(*sample)
                for own, *sample in zip(varied, weights.split(1), keys.split(1), strict=True)
            ]
            return join(trees).to(keys.device), weights, [own.template for own in varied]

        # Threads take turns in Python between levels, which larger batches make rare. Trees of
        # classes have the memory to spare, as they hold far fewer nodes for their rows.
        room = 3 if data.n_classes and threads.count() > 1 else 1
        cost = 1 if data.n_classes else 1 + data.target.shape[1] // 8  # Leaves sum every output.
        most = max(1, room * trainer.engine.batch_samples // (cost * data.table.n_rows))
        if not ranks.mode():
            yield from threads.stream(grow, threads.batches(places, most))
            return

        def grow_share(share: range) -> list[tuple[range, Trees, list[TreeModel]]]:
            batches = threads.batches(share, most)
            grown = zip(batches, threads.stream(grow, batches), strict=True)
            return [(batch, trees, templates) for batch, (trees, _, templates) in grown]

        for wave in _waves(places):
            for batch, trees, templates in chain(*ranks.share_out(grow_share, wave)):
                yield trees, _Sample(draw, batch), templates

    def earlier_outputs(self, earlier: TreeMembers, first: int) -> Iterator[Outputs]:
        packed, rows = earlier.packed, None
        for index in range(first, earlier.size):
            rows = rows or self._watched(self.trainer.rows_for(packed))
            yield self._outputs(packed.trees, index, packed.maps, rows)

    def pack(self, size: int, earlier: TreeMembers | None) -> TreeMembers:
        parts = self._parts
        if surplus := sum(part.n_members for part in parts) - size:
            parts[-1] = select(parts[-1], slice(-surplus))
        packed = self.trainer.pack(parts, None if earlier is None else earlier.packed)
        return TreeMembers.of(packed, self._templates[:size] or [self.template], earlier)

    def _outputs(self, trees: Trees, index: int, maps: LevelMaps, rows: Table | None) -> Outputs:
        return TreeOutputs(trees, index, maps, lambda: rows or self.trainer.rows)


@dataclass(eq=False)
class TreeOutputs:
    """Those of one tree. Given (trees, rows) marks, the sum of so many trees from this one on."""

    trees: Trees
    first: int
    maps: LevelMaps
    own_rows: Callable[[], Table]

    def __call__(self, table: Table | None, vote: bool, skip: Tensor | None) -> Tensor:
        skip = None if skip is None else torch.atleast_2d(skip)
        ones = self.trees.values.new_ones(1 if skip is None else len(skip))
        trees = window(self.trees, slice(self.first, self.first + len(ones)))
        if table is None:
            return sum_trees(trees, self.own_rows(), ones, vote, skip)
        return sum_trees(trees, table, ones, vote, skip, self.maps)


class LoopBag:
    """Any other estimator, one clone after another."""

    def __init__(self, template: Any, data: Dataset, vary: Vary | None) -> None:
        self._data, self._members = data, list[Any]()
        self._vary = vary or (lambda _: Variation(template, None, None))
        self._watched = data

    def watch(self, rows: Tensor) -> None:
        self._watched = self._data.take(rows)

    def fit(self, places: range, draw: Draw) -> Iterator[Fitted]:
        for first in places[:: ranks.size()]:
            wave = range(first, min(first + ranks.size(), places.stop))
            samples = [_Sample(draw, range(place, place + 1)) for place in wave]
            for sample, member in zip(
                samples, ranks.share_out(self._fit_one, samples), strict=True
            ):
                self._members.append(member)
                yield Fitted(self._outputs(member), partial(sample.__getitem__, 0), {})

    def _fit_one(self, sample: "_Sample") -> Any:
        (key,), (weights,) = sample.drawn
        template, columns, target = self._vary(sample.places.start)
        data = self._data if target is None else replace(self._data, target=target)
        data = data if columns is None else narrow(data, columns)
        try:
            member = LoopTraining(template, data).fit_sample(weights, int(key))
        except NothingToBoostError:
            member = LoopTraining(ClassShares(), data).fit_sample(weights, int(key))
        except Exception as error:
            if columns is not None:
                error.add_note(f"By max_features, this member has only the columns {columns}.")
            raise
        n_columns = self._data.table.n_columns
        return member if columns is None else Narrowed.of(member, columns, n_columns)

    def earlier_outputs(self, earlier: ModuleMembers, first: int) -> Iterator[Outputs]:
        return map(self._outputs, earlier.members[first:])

    def pack(self, size: int, earlier: ModuleMembers | None) -> ModuleMembers:
        return ModuleMembers.of(([] if earlier is None else earlier.members) + self._members[:size])

    def _outputs(self, member: Any) -> Outputs:
        data = self._watched

        def answer(table: Table, vote: bool) -> Tensor:
            if not vote:
                return member._outputs(table)
            return as_votes(member.class_codes(table), data.n_classes)

        def outputs(table: Table | None, vote: bool, skip: Tensor | None) -> Tensor:
            if skip is None:
                return answer(table or data.table, vote)
            rows, width = (skip == 0).nonzero()[:, 0], data.n_classes or data.target.shape[1]
            result = skip.new_zeros(len(skip), width, dtype=torch.float64)
            return (
                result.index_copy_(0, rows, answer(data.take(rows).table, vote))
                if len(rows)
                else result
            )

        return outputs


class _Sample:
    """Members' keys and row weights, drawn at first use. That is cheaper than to send them."""

    def __init__(self, draw: Draw, places: range) -> None:
        self._draw, self.places = draw, places

    @cached_property
    def drawn(self) -> tuple[Tensor, Tensor]:
        return self._draw(self.places)

    def __getitem__(self, index: int) -> Tensor:
        return self.drawn[1][index]


def _waves(places: range) -> list[list[range]]:
    """A share for each rank, a few times over, so that progress can be seen."""
    n_waves, size = max(1, min(4, len(places) // (8 * ranks.size()))), ranks.size()
    ends = [len(places) * share // (n_waves * size) for share in range(n_waves * size + 1)]
    shares = [places[start:stop] for start, stop in pairwise(ends)]
    return [shares[wave * size : (wave + 1) * size] for wave in range(n_waves)]
