"""Ensembles of a user's networks, made by any of eight methods on one training loop."""

import warnings
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from sklearn.base import clone
from torch import Tensor, nn

from torchens import ranks
from torchens.core import settings
from torchens.core.estimator import Classifier
from torchens.core.model import like_input
from torchens.data.dataset import Dataset
from torchens.data.table import CPU, Table
from torchens.ensembles.base import Ensemble, EnsembleClassifier
from torchens.learners.mlp import MLPClassifier, MLPRegressor
from torchens.learners.network_fit import (
    NetworkFit,
    Plan,
    VarianceRegressor,
    fit_together,
)
from torchens.learners.network_model import NetworkModel, Prepared
from torchens.learners.neural import NeuralClassifier, NeuralRegressor
from torchens.members.fitted import ModuleMembers
from torchens.monitor.run import Run
from torchens.nets.calibration import best_temperature
from torchens.nets.methods import METHODS, Independent
from torchens.nets.trainee import Trainee
from torchens.trees.rules import draw

_USUAL_SIZE = 5
_RECIPE = "epochs", "batch_size", "lr", "weight_decay", "optimizer", "scheduler", "loss"
_INHERITED = (
    *_RECIPE,
    "scheduler_interval",
    "scale",
    "n_iter_no_change",
    "metric",
    "mixed_precision",
    "pretrained",
)


@dataclass(eq=False, repr=False)
class _DeepEnsemble(NetworkFit, Ensemble):
    """
    Parameters
    ----------
    module : a module, a function that makes one, a `Neural*` or `MLP*`, or a list of them
        Members take a list's entries in turn. An estimator brings its own training settings, and
        takes the ensemble's where it has its defaults. None is our network for tables.
    n_estimators : int, optional
        None is one for each entry of a list, and otherwise 5.
    method : str
        "independent", "bagging", "snapshot", "fast_geometric", "adversarial", "fusion",
        "boosting" or "soft_boosting".
    pretrained : "auto" or bool
        Whether members start from a module's weights. "auto" draws new ones only if they are as
        its layers made them.
    scale : "auto" or bool
        Whether to standardise a table's columns for a module of yours.
    batched : "auto" or bool
        Whether like members train as one batch. "auto" goes by their size and their layers.
    offload : bool
        Keep members on the CPU, and bring each to the device for a pass at a time.
    warm_start : bool
        Keep the members so far and add to them, if the method trains them apart.
    """

    module: Any = None
    n_estimators: int | None = None
    _: KW_ONLY
    method: str = "independent"
    pretrained: str | bool = "auto"
    scale: str | bool = "auto"
    batched: str | bool = "auto"
    offload: bool = False
    warm_start: bool = False

    _is_ensemble: ClassVar[bool] = True
    _modes = ranks.MODES

    @property
    def feature_importances_(self) -> Any:
        """Networks have none; see `analysis.permutation_importance`."""
        raise AttributeError("Networks have none. Use torchens.analysis.permutation_importance.")

    def _takes_samples(self) -> bool:
        entries = self._entries()
        return not any(m is None or isinstance(m, MLPClassifier | MLPRegressor) for m in entries)

    def _entries(self) -> list[Any]:
        return list(self.module) if isinstance(self.module, list | tuple) else [self.module]

    def _loop_settings(self) -> tuple[type[Independent], bool | None, bool]:
        batched = settings.auto_flag("batched", self.batched, None)
        method = METHODS[settings.choice("method", self.method, METHODS)]
        return method, batched, settings.flag("offload", self.offload)

    def _new_places(self) -> range:
        usual = len(self.module) if isinstance(self.module, list | tuple) else _USUAL_SIZE
        return self._new_members(usual if self.n_estimators is None else self.n_estimators)

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        method, entries = self._loop_settings()[0], self._entries()
        if not entries:
            settings.refuse("module", self.module, "one network or more")
        places = self._new_places()
        if len(entries) > places.stop:
            raise ValueError(f"module lists {len(entries)} networks for {places.stop} members.")
        if method.continues and len(entries) > 1:
            raise ValueError(f"method={self.method!r} follows one network, so give one module.")
        if places.start and not (_is_apart(method) and _is_apart(METHODS[self.method_])):
            raise ValueError(
                "warm_start needs members that train apart: 'independent', 'bagging' or "
                "'adversarial'."
            )
        self.method_: str = self.method
        self.place_ = data.target.new_empty(0)  # Where the model is, even if its members are away.
        if self.offload:
            ranks.refuse("offload=True")
        if places and ranks.mode() == "members" and self.checkpoint_dir is None:
            self._share_out(self._plan(data, validation), run, validation is not None)
        elif places:
            super()._fit(data, run, validation)

    def _share_out(self, plan: Plan, run: Run, has_eval_set: bool) -> None:
        if not _is_apart(METHODS[self.method]) or plan.refit is not None:
            raise ValueError(
                "distributed('members') needs members that train apart and once: the method "
                "'independent', 'bagging' or 'adversarial', and no time splitter."
            )
        kept = self._networks().members if plan.n_kept else []
        n_new, own = len(self._new_places()), list[Any]()
        share = slice(ranks.rank(), None, ranks.size())
        with ranks.together():
            if range(n_new)[share]:
                fit_together([self], [plan._replace(share=share)], run, has_eval_set)
                own = self._networks().members[plan.n_kept :]
        new, run.history = ranks.in_turns(own), ranks.agreed(run.history)
        self.members_ = ModuleMembers.of(kept + new, self.offload)
        with ranks.alone():
            self._calibrate(plan)

    def _plan(self, data: Dataset, validation: Dataset | None) -> Plan:
        return super()._plan(data, validation)._replace(n_kept=self._new_places().start)

    def _enrol(self, plan: Plan) -> list[Trainee]:
        (part,), prepared, entries = plan.parts, Prepared(self.seed_), self._entries()
        method, trainees = METHODS[self.method], list[Trainee]()
        for place in range(plan.n_kept, self._new_places().stop)[plan.share]:
            member = self._member(entries[place % len(entries)], part.train, method)
            member.seed_ = member.random_state = draw(self.seed_, place)
            member.describe_data(part.train)
            name = f"Member {place} ({member._kind()})"
            usual = plan.stops if member.epochs == self.epochs else member.epochs is None
            stops = settings.auto_flag("early_stopping", member.early_stopping, usual) and bool(
                part.held
            )
            trainee = member.enrol(part, name, member.seed_, stops, prepared)
            if method.pools != "predictions":
                _share_units(trainee, trainees)
            for module in (trainee.module, trainee.judged) if self.offload else ():
                module.to(CPU)
            trainees.append(trainee)
        for pair in zip(trainees, trainees[len(entries) :][: len(entries)], strict=False):
            if not method.continues:
                _warn_of_one_start(*pair)
        return trainees

    def _member(self, entry: Any, data: Dataset, method: type[Independent]) -> NetworkModel:
        is_classifier = isinstance(self, Classifier)
        if entry is None:
            entry = MLPClassifier() if is_classifier else MLPRegressor()
        elif not hasattr(entry, "get_params"):
            entry = (NeuralClassifier if is_classifier else NeuralRegressor)(entry)
        is_network = isinstance(entry, NetworkModel) and not entry._is_prefit()
        if not is_network or isinstance(entry, Classifier) != is_classifier:
            kind = "Classifier" if is_classifier else "Regressor"
            settings.refuse(
                "Each member", entry, f"a module, or a Neural{kind} or MLP{kind} to train"
            )
        member: NetworkModel = clone(entry)
        for field in (field for field in fields(member) if field.name in _INHERITED):
            own = getattr(member, field.name)
            if own is field.default or (isinstance(own, str) and own == field.default):
                setattr(member, field.name, getattr(self, field.name))
        if method.pools != "predictions" and (
            member.loss is not self.loss or self.loss == "gaussian"
        ):
            raise ValueError(
                f"method={self.method!r} adds its members' outputs up, so they share the "
                "ensemble's loss, which cannot be 'gaussian'."
            )
        member.check_settings(data)
        return member

    def _graduate(self, trainees: list[Trainee], plan: Plan) -> None:
        members = self._networks().members[: plan.n_kept] if plan.n_kept else []
        for trainee in trainees:
            trainee.owner._graduate([trainee], plan)
            trainee.owner.history_, trainee.owner.log_path_ = {}, None
            members.append(trainee.owner)
        self.members_ = ModuleMembers.of(members, self.offload)

    def _calibrate(self, plan: Plan) -> None:
        (part,), group = plan.parts, self._networks()
        if not isinstance(self, Classifier):
            for member in group.members[plan.n_kept :]:
                with group.visit(member, self._device()):
                    member._calibrate(plan)
            return
        heads = [member.networks_.all[0].head for member in group.members]
        for head in heads:
            head.temperature.fill_(1)
        if plan.calibrates and part.held is not None and self.n_classes_ > 1:
            logits = group.outputs(part.held.table).clamp(min=1e-300).log()
            temperature = best_temperature(
                lambda temperature: self._pool((logits / temperature).softmax(2)),
                part.held.target,
                part.held.weights,
            )
            for head in heads:
                head.temperature.fill_(temperature)

    def _networks(self) -> ModuleMembers:
        assert isinstance(self.members_, ModuleMembers)
        return self.members_

    def _pool(self, outputs: Tensor) -> Tensor:
        return METHODS[self.method_].pool(outputs, isinstance(self, Classifier))

    def _outputs(self, table: Table) -> Tensor:
        return self._pool(self.members_.outputs(table))

    def _staged_outputs(self, table: Table) -> Iterator[Tensor]:
        return map(self._pool, self._staged_members(table))

    def _is_boosted(self) -> bool:
        return METHODS[self.method_].pools == "sum"


@dataclass(eq=False, repr=False, kw_only=True)
class DeepEnsembleClassifier(EnsembleClassifier, _DeepEnsemble):
    """Networks that return logits, pooled and calibrated."""

    @property
    def temperature_(self) -> float:
        """What the logits are divided by."""
        return float(self.estimators_[0].networks_.all[0].head.temperature)


@dataclass(eq=False, repr=False, kw_only=True)
class DeepEnsembleRegressor(VarianceRegressor, _DeepEnsemble):
    """Networks that return values, and with `loss="gaussian"` their variances too."""

    def predict_member_variances(self, X: Any) -> Any:
        """(members, rows), beside the means that `predict_members` gives."""
        return like_input(self._call(X, lambda table: self._squeeze(self.moments(table)[1])), X)

    def moments(self, table: Table) -> tuple[Tensor, Tensor]:
        self.check_members_are_alternatives()
        group = self._networks()
        pairs = [group.ask(member, member.moments, table) for member in group.members]
        means, variances = map(torch.cat, zip(*pairs, strict=True))
        return means, variances


def _warn_of_one_start(first: Trainee, second: Trainee) -> None:
    member = first.owner
    if not isinstance(getattr(member, "module", None), nn.Module) or member.pretrained is True:
        return
    pairs = zip(first.module.parameters(), second.module.parameters(), strict=True)
    learned = [(one, other) for one, other in pairs if one.requires_grad]
    if sum(one.numel() * (1 if one.equal(other) else -1) for one, other in learned) > 0:
        is_kept = first.network.was_trained
        cause = "holds trained or custom weights" if is_kept else "cannot be drawn anew"
        warnings.warn(
            f"{member._kind()} {cause}, so its members all start from the same. Say that you mean "
            "it with pretrained=True, or pass a function that makes the module.",
            skip_file_prefixes=(str(Path(__file__).parents[1]),),
            stacklevel=2,
        )


def _is_apart(method: type[Independent]) -> bool:
    return not (method.is_sequential or method.is_joint)


def _share_units(trainee: Trainee, before: list[Trainee]) -> None:
    """Outputs that are added up must be in one unit, whatever each network was trained on."""
    if before:
        head, lead = trainee.network.head, before[0]
        head.centre, head.spread = lead.network.head.centre, lead.network.head.spread
        trainee.train = replace(trainee.train, goal=lead.train.goal)
        if trainee.held and lead.held:
            trainee.held = replace(trainee.held, goal=lead.held.goal)
