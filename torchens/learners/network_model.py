"""An estimator that is one network, or the mean of one for each fold."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from sklearn.base import clone
from torch import Tensor

from torchens import ranks
from torchens.core import settings
from torchens.core.component import Component
from torchens.data.batches import spaced_rows
from torchens.data.dataset import Dataset
from torchens.data.randomness import seeded
from torchens.data.samples import Samples
from torchens.data.table import Table
from torchens.learners.network_fit import (
    NetworkFit,
    Part,
    Plan,
    VarianceRegressor,
    fit_together,
)
from torchens.monitor.run import Callback, Run
from torchens.monitor.scoring import scorer_for
from torchens.nets import calling
from torchens.nets.calibration import best_temperature, fit_noise
from torchens.nets.features import Features, Kind
from torchens.nets.head import Head
from torchens.nets.network import Network
from torchens.nets.recipe import OPTIMIZERS, SCHEDULERS, Recipe
from torchens.nets.trainee import Rows, Trainee
from torchens.nets.trial import try_out
from torchens.trees.rules import draw

_MOST_EPOCHS, _MOST_STEPS = 200, 5000  # When it stops early, whichever is longer.
_BLIND_STEPS = 600  # When there are too few rows to hold any out.
_PATIENCE_STEPS = 300
_NOISE_ROWS = 2048


class Prepared:
    """Features, which are made once for all the networks that read the same rows alike."""

    def __init__(self, seed: int) -> None:
        self._seed, self._made = seed, dict[Hashable, Any]()

    def features(self, data: Dataset, kind: Kind, scale: bool | None) -> Features:
        features, table = self.once((data, kind, scale), Features.of, data, kind, scale, self._seed)
        self._made[features, data] = table
        return features

    def samples(self, features: Features, data: Dataset, dtype: torch.dtype) -> Samples:
        table = self._made.get((features, data), data.table)
        return self.once((features, data, dtype), features.samples, table, dtype)

    def once(self, key: Hashable, make: Callable[..., Any], *arguments: Any) -> Any:
        if key not in self._made:
            self._made[key] = make(*arguments)
        return self._made[key]


class Networks(Component):
    @classmethod
    def of(cls, networks: list[Network]) -> Self:
        group = cls()
        group._replace_fitted_state({str(place): one for place, one in enumerate(networks)})
        return group

    @property
    def all(self) -> list[Network]:
        return list(self._modules.values())  # type: ignore[arg-type]


@dataclass(eq=False, repr=False, kw_only=True)
class NetworkModel(NetworkFit):
    _modes = ("rows",)

    def fit_many(
        self,
        datasets: Sequence[Dataset],
        seeds: Sequence[int],
        validations: Sequence[Dataset | None] | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> list[Self]:
        """A clone fitted to each dataset, in one loop, and in one batch where that is faster."""
        models = [clone(self).set_params(random_state=seed, log_dir=None) for seed in seeds]
        held = list(zip(datasets, validations or [None] * len(models), strict=True))
        if self.checkpoint_dir is not None or self._is_prefit():
            return [m.fit_dataset(*rows, callbacks) for m, rows in zip(models, held, strict=True)]
        plans = [model._begin(*rows) for model, rows in zip(models, held, strict=True)]
        with Run(type(self).__name__, callbacks=callbacks) as run:
            fit_together(models, plans, run, held[0][1] is not None)
        if run.interruption:
            raise run.interruption
        if validations and plans[0].calibrates:  # One for each fold would flatter its own rows.
            networks = [model.networks_.all[0] for model in models]
            _share_temperature(networks, [plan.parts[0] for plan in plans])
        for model in models:
            model.history_, model.log_path_ = run.history, None
        return [model.eval() for model in models]

    @property
    def n_epochs_(self) -> int:
        """The epoch whose weights were kept; with folds, the latest of theirs."""
        self._schema()
        return max(self.best_epochs_)

    def enrol(self, part: Part, name: str, key: int, stops: bool, prepared: Prepared) -> Trainee:
        """A new network, ready to train on these rows."""
        train, device = part.train, part.train.target.device
        network = self._network(train, name, key, prepared)
        dtype = calling.precision_of(network.module)
        samples = prepared.samples(network.features, train, dtype)
        n_rows = math.ceil(ranks.total(samples.n_rows) / ranks.size())  # Ranks take as many steps.
        n_steps = math.ceil(n_rows / ranks.least(self._batch_size(samples, n_rows)))
        network.batch_rows = max(2 * ranks.shares_rows(), math.ceil(samples.n_rows / n_steps))
        with nullcontext() if network.is_ours else seeded(key, device):
            loss = try_out(network, samples, train, self.loss)

        def rows_of(data: Dataset) -> Rows:
            goal, weights = network.head.goal(data.target), _relative_weights(data)
            precision = torch.promote_types(dtype, torch.float32)
            return Rows(
                prepared.samples(network.features, data, dtype),
                data.target,
                goal if data.n_classes else goal.clamp(-1e15, 1e15).to(precision),
                None if weights is None else weights.to(precision),
            )

        score = None if self.metric is None else scorer_for(self.metric, train.classes)
        recipe = self._recipe(network, n_steps, stops, device)
        held = None if part.held is None else rows_of(part.held)
        return Trainee(self, network, recipe, loss, key, rows_of(train), held, score)

    def check_settings(self, data: Dataset) -> None:
        for name in ("epochs", "batch_size", "n_iter_no_change"):
            if getattr(self, name) is not None:
                settings.whole(name, getattr(self, name), 1)
        for name in ("lr", "weight_decay"):
            if getattr(self, name) is not None:
                settings.number(name, getattr(self, name), 0, 1e30, above=name == "lr")
        for name, known in ("optimizer", OPTIMIZERS), ("scheduler", SCHEDULERS):
            value = getattr(self, name)
            is_named = isinstance(value, str) and value in known
            if not (is_named or callable(value) or (value is None and name == "scheduler")):
                settings.refuse(name, value, f"one of {[*known]}, or a function that makes one")
        settings.choice("scheduler_interval", self.scheduler_interval, ["auto", "epoch", "step"])
        if isinstance(self.loss, type):
            settings.refuse("loss", self.loss, f"an instance, such as {self.loss.__name__}()")
        if not (self.loss is None or callable(self.loss) or self._has_variance(data)):
            settings.refuse("loss", self.loss, "None, a function, or for values 'gaussian'")

    def _network(self, data: Dataset, name: str, key: int, prepared: Prepared) -> Network:
        raise NotImplementedError

    def _is_prefit(self) -> bool:
        return False

    def _auto_batch_size(self, n_rows: int) -> int:
        return min(128, max(16, n_rows // 16))

    def _begin(self, data: Dataset, validation: Dataset | None) -> Plan:
        self.seed_ = settings.seed(self.random_state)
        self.describe_data(data)
        return self._plan(data, validation)

    def _enrol(self, plan: Plan) -> list[Trainee]:
        self.check_settings(plan.parts[0].train)
        prepared, name = Prepared(self.seed_), f"The network {self._kind()}"
        return [
            self.enrol(part, name, draw(self.seed_, place), plan.stops, prepared)
            for place, part in enumerate(plan.parts)
        ]

    def _kind(self) -> str:
        """What errors call its network."""
        return type(self).__name__

    def _graduate(self, trainees: list[Trainee], plan: Plan) -> None:
        self.networks_ = Networks.of([trainee.network for trainee in trainees])
        self.best_epochs_ = [trainee.best_epoch for trainee in trainees]

    def _calibrate(self, plan: Plan) -> None:
        networks = self.networks_.all
        if not plan.parts[0].train.n_classes:
            for network, part in zip(networks, plan.parts, strict=True):
                calibrate_noise(network, part, plan.calibrates)
        elif plan.calibrates:
            _share_temperature(networks, plan.parts)

    def _outputs(self, table: Table) -> Tensor:
        first, *others = (one.head.predictions(one.raw(table)) for one in self.networks_.all)
        if not others:
            return first
        return first + sum(other - first for other in others) / (1 + len(others))

    def moments(self, table: Table) -> tuple[Tensor, Tensor]:
        raws = [(network.head, network.raw(table)) for network in self.networks_.all]
        means = torch.stack([head.predictions(raw) for head, raw in raws])
        return means, torch.stack([head.variances(raw) for head, raw in raws])

    def _head(self, data: Dataset) -> Head:
        n_outputs = 0 if data.n_classes else data.target.shape[1]
        return Head.of(data.n_classes, n_outputs, self._has_variance(data), data.target.device)

    def _has_variance(self, data: Dataset) -> bool:
        return isinstance(self.loss, str) and self.loss == "gaussian" and not data.n_classes

    def _batch_size(self, samples: Samples, n_rows: int) -> int:
        return self.batch_size or samples.batch_size or self._auto_batch_size(n_rows)

    def _recipe(self, network: Network, n_steps: int, stops: bool, device: torch.device) -> Recipe:
        longest = max(_MOST_EPOCHS, _MOST_STEPS // n_steps)
        patience = self.n_iter_no_change or min(max(_PATIENCE_STEPS // n_steps, 5), 30)
        gains = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        gains = gains and network.is_large(network.batch_rows) and not network.is_ours
        return Recipe(
            epochs=self.epochs or (longest if stops else max(10, _BLIND_STEPS // n_steps)),
            n_steps=n_steps,
            batch_rows=network.batch_rows,
            lr=self.lr,
            weight_decay=self.weight_decay,
            optimizer=self.optimizer,
            scheduler=self.scheduler,
            scheduler_interval=self.scheduler_interval,
            patience=patience if stops else None,
            is_mixed=settings.auto_flag("mixed_precision", self.mixed_precision, gains),
        )


class NetworkRegressor(VarianceRegressor):
    moments = NetworkModel.moments


def _share_temperature(networks: list[Network], parts: list[Part]) -> None:
    """The one that suits all of their held-out rows."""
    if parts[0].train.n_classes < 2:
        return
    held = [part.held for part in parts if part.held is not None]
    raw = torch.cat([one.raw(rows.table) for one, rows in zip(networks, held, strict=True)])
    temperature = best_temperature(
        lambda temperature: (raw.double() / temperature).softmax(1),
        torch.cat([rows.target for rows in held]),
        torch.cat([rows.row_weights() for rows in held]),
    )
    for network in networks:
        network.head.temperature.fill_(temperature)


def _relative_weights(data: Dataset) -> Tensor | None:
    """Such that the mean over the ranks, of each one's mean loss, is the weighted mean of all."""
    if data.weights is None and not ranks.shares_rows():
        return None
    weights = data.row_weights()
    return weights * (len(weights) * ranks.size() / ranks.total(weights.sum()))


def calibrate_noise(network: Network, part: Part, calibrates: bool) -> None:
    """A network without variances of its own gets one even if no rows are held out."""
    rows = part.held if calibrates else None
    if rows is None and not network.head.has_variance:
        rows = part.train.take(spaced_rows(part.train.table.n_rows, _NOISE_ROWS))
    if rows is not None:
        fit_noise(network.head, network.raw(rows.table), rows.target, rows.weights)
