"""Any `nn.Module` as an estimator: one to train, or one that is trained already."""

import warnings
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import clone
from torch import nn
from torch.nn.parameter import is_lazy

from torchens import ranks
from torchens.core import settings
from torchens.core.estimator import Classifier
from torchens.core.supplied import Supplied, required_arguments
from torchens.data.batches import tensors_of
from torchens.data.dataset import Dataset
from torchens.data.randomness import seeded
from torchens.data.schema import SAMPLES
from torchens.data.table import CPU, Table
from torchens.data.targets import read_labels, to_numpy
from torchens.learners.network_fit import Part, Plan
from torchens.learners.network_model import NetworkModel, NetworkRegressor, Networks, Prepared
from torchens.monitor.run import Run
from torchens.nets import calling, fresh
from torchens.nets.features import Features, Kind, holds_whole_numbers, needs_scaling
from torchens.nets.head import Head
from torchens.nets.network import Network
from torchens.nets.recipe import Recipe

_FINE_TUNING_RATE, _LEAST_RATE, _MOST_RATE = 1e-4, 1e-3, 1e-2
_UNIT_STEP = 0.64
_BACKBONE_WEIGHTS = 10**6


class _AbsentIfNone:
    """scikit-learn takes whatever has an attribute called `transform` for a transformer."""

    def __get__(self, model: Any, owner: type) -> Any:
        if model is not None and model._transform is None:
            raise AttributeError(f"This {owner.__name__} has no transform.")
        return None if model is None else model._transform

    def __set__(self, model: Any, value: Any) -> None:
        vars(model)["transform"] = value


@dataclass(eq=False, repr=False)
class Neural(NetworkModel):
    """
    Parameters
    ----------
    module : a module, or a function that makes one
        It returns logits or predictions, and is copied before training. A function may take no
        arguments, or the numbers of inputs and of outputs.
    pretrained : "auto" or bool
        Whether to start from the module's weights. "auto" draws new ones only if they are as its
        layers made them. True also lowers the default `lr` to 0.0001.
    prefit : bool
        Use the module itself, as it is. It then predicts without `fit`.
    transform : a function or module, optional
        Applied to each batch of inputs, in training and in prediction.
    scale : "auto" or bool
        Whether to standardise a table's columns. "auto" leaves finite numbers of sizes near 1,
        and the input of a module whose weights are kept.
    """

    module: Any = None
    _: KW_ONLY
    pretrained: str | bool = "auto"
    prefit: bool = False
    transform: Any = _AbsentIfNone()
    scale: str | bool = "auto"

    def __post_init__(self) -> None:
        if self._is_prefit() and isinstance(self.module, nn.Module):
            self._adopt(None)

    @property
    def _transform(self) -> Any:
        return vars(self)["transform"]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: vars(self)[name] for name in sorted(self._setting_names())}

    def set_params(self, **params: Any) -> Self:
        was_prefit = self._is_prefit()
        super().set_params(**params)
        changed = params.keys() & {"module", "prefit", "classes", "transform"}
        if changed and (was_prefit or self._is_prefit()):
            self._replace_fitted_state({})
            self.__post_init__()
        return self

    def __sklearn_clone__(self) -> Self:
        """The module is shared, since nothing here changes it."""
        given = self.get_params(deep=False)
        kept = {name: given.pop(name) for name in ("module", "transform")}
        if self._is_prefit() and self.__sklearn_is_fitted__():  # After load, settings are names.
            network = self.networks_.all[0]
            kept = {"module": network.module, "transform": getattr(network.transform, "part", None)}
        return type(self)(**{k: clone(v, safe=False) for k, v in given.items()}, **kept)

    @property
    def module_(self) -> nn.Module:
        """The trained copy; with folds, the first fold's. It reads and gives scaled values."""
        self._schema()
        return self.networks_.all[0].module

    def keeps(self, prepared: Prepared) -> bool:
        """Whether it starts from the module's own weights."""
        is_judged = isinstance(self.pretrained, str) and isinstance(self.module, nn.Module)
        is_trained = is_judged and not prepared.once(self.module, fresh.is_as_made, self.module)
        return settings.auto_flag("pretrained", self.pretrained, is_trained)

    def _is_prefit(self) -> bool:
        return isinstance(self.prefit, bool | np.bool_) and bool(self.prefit)

    def _takes_samples(self) -> bool:
        return True

    def _kind(self) -> str:
        return getattr(self.module, "__name__", type(self.module).__name__)

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        if not settings.flag("prefit", self.prefit):
            return super()._fit(data, run, validation)
        if not isinstance(self.module, nn.Module):
            settings.refuse("module", self.module, "a trained nn.Module when prefit=True")
        self._adopt(data)
        self.to(data.target.device)
        if data.classes is not None:
            codes = read_labels(data.classes, self.classes_)[0].to(data.target.device)
            data = replace(data, target=codes[data.target], classes=self.classes_)
        calibrates = settings.auto_flag("calibrate", self.calibrate, False)
        return self._calibrate(Plan([Part(data, data)], calibrates=calibrates))

    def _network(self, data: Dataset, name: str, key: int, prepared: Prepared) -> Network:
        head, module, sizes = self._head(data), self.module, None
        is_module = isinstance(module, nn.Module)
        if not (is_module or (callable(module) and required_arguments(module) in (0, 2))):
            expected = "an nn.Module, or a function of nothing or of (n_inputs, n_outputs)"
            again = " (after load, set it again to fit)" * isinstance(module, str)
            settings.refuse("module", module, expected + again)
        if not (self._transform is None or callable(self._transform)):
            settings.refuse("transform", self._transform, "a function, a module or None")
        keeps = self.keeps(prepared)

        def features(kind: Kind) -> Features:
            if kind == "ids" or not data.table.n_columns or self._transform is not None:
                return prepared.features(data, kind if kind == "ids" else "raw", False)
            return prepared.features(data, kind, self._scales(data, keeps, prepared))

        if is_module:
            module = fresh.copy_of(module)
            if not keeps:
                fresh.redraw(module, key)
        else:
            if required_arguments(module):
                is_table = data.table.n_columns > 0
                sizes = features("all").width if is_table else _count_cells(data.table), head.width
            with seeded(key):
                module = module(*sizes or ())
            if not isinstance(module, nn.Module):
                raise TypeError(f"module must make an nn.Module, but it made {module!r}.")
            module = fresh.copy_of(module)  # A function may hand out the same one each time.
        kind = "all" if sizes else _kind_for(module, data.table, lambda: features("all").width)
        transform = self._transform
        transform = fresh.copy_of(transform) if isinstance(transform, nn.Module) else transform
        network = Network.of(name, Supplied.of(module, sizes), features(kind), head, transform)
        if network.transform is not None:
            network.transform.to(data.target.device).eval().requires_grad_(False)
        network.was_trained = keeps
        return network

    def _scales(self, data: Dataset, keeps: bool, prepared: Prepared) -> bool | None:
        """None leaves clean columns, and scales any others."""
        is_due = prepared.once((needs_scaling, data), needs_scaling, data)
        scales = settings.auto_flag("scale", self.scale, is_due and not keeps)
        if not isinstance(self.scale, str) or scales:
            return scales
        if is_due and self.pretrained == "auto":
            warnings.warn(
                f"{self._kind()} holds trained or custom weights, so it gets its columns unscaled, "
                "though their sizes differ or are far from 1. Pass scale=True or scale=False.",
                stacklevel=2,
            )
        return False if keeps else None

    def _choose_device(self, X: Any, table: Table) -> torch.device:
        if self._is_prefit() and self.device == "auto" and self.__sklearn_is_fitted__():
            return self._device()  # The user's own module stays where it is.
        return super()._choose_device(X, table)

    def _recipe(self, network: Network, n_steps: int, stops: bool, device: torch.device) -> Recipe:
        recipe = super()._recipe(network, n_steps, stops, device)
        if self.lr is not None or not isinstance(self.optimizer, str):
            return recipe
        weights = [part for part in network.module.parameters() if part.dim() > 1]
        is_large = sum(part.numel() for part in weights) > _BACKBONE_WEIGHTS
        if self.pretrained is True or (network.was_trained and is_large):
            return replace(recipe, lr=_FINE_TUNING_RATE)
        if network.was_trained or self.optimizer not in ("adam", "adamw"):
            return recipe
        # Adam moves every weight alike, so a unit moves in proportion to its number of inputs.
        widest = max((part[0].numel() for part in weights), default=1)
        return replace(recipe, lr=min(max(_UNIT_STEP / max(1, widest), _LEAST_RATE), _MOST_RATE))

    def _adopt(self, data: Dataset | None) -> None:
        """Make the module this model's network."""
        module, width = self.module.eval(), _count_outputs(self.module)
        device = next((part.device for part in calling.state_of(module).values()), CPU)
        columns = None
        if data is None:
            self.schema_, self.target_name_, self.history_ = SAMPLES, None, {}
        if isinstance(self, Classifier):
            codes, self.classes_ = read_labels(self._labels_of_outputs(width, data))
            if len(codes) != len(self.classes_):
                settings.refuse("classes", self.classes, "distinct labels, one for each output")
            self.n_classes_, columns = len(codes), codes.argsort().tolist()
            head = Head.of(len(codes), 0, False, device)
        else:
            has_variance = isinstance(self.loss, str) and self.loss == "gaussian"
            if data is None:
                self.n_outputs_ = max(1, (width or 1) // (1 + has_variance))
            head = Head.of(0, self.n_outputs_, has_variance, device)
        features, is_guessed = Features.plain("raw", 0), columns and self.classes is None
        name = f"The network {self._kind()}" + " (given no classes=)" * bool(is_guessed)
        network = Network.of(name, Supplied.of(module), features, head, self._transform)
        network.columns, network.batch_rows = columns, self.batch_size or network.batch_rows
        self.networks_, self.best_epochs_ = Networks.of([network]), [0]
        self.eval()

    def _labels_of_outputs(self, width: int | None, data: Dataset | None) -> Any:
        if self.classes is not None:
            return to_numpy(self.classes, "classes")
        if data is not None and (width is None or data.n_classes == max(width, 2)):
            return data.classes
        if width is None:
            raise ValueError(f"{self._kind()} does not say how many classes it has. Pass classes=.")
        return np.arange(max(width, 2))


@dataclass(eq=False, repr=False, kw_only=True)
class NeuralClassifier(Classifier, Neural):
    """A network that returns a logit for each class, or one for two classes.

    Parameters
    ----------
    classes : labels, optional
        With `prefit`, what each output stands for. The default is 0, 1, 2 and so on.
    """

    classes: Any = None


@dataclass(eq=False, repr=False, kw_only=True)
class NeuralRegressor(NetworkRegressor, Neural):
    """A network that returns a value for each target."""


def _kind_for(module: nn.Module, table: Table, full_width: Any) -> Kind:
    """Flags for categories and gaps, if the first layer has room for them."""
    if calling.has_embedding(module) and not ranks.anyone(not holds_whole_numbers(table)):
        return "ids"
    first = next((layer for layer in module.modules() if list(layer.parameters(False))), None)
    if first is not None and any(map(is_lazy, first.parameters(False))):
        return "all" if isinstance(first, nn.Linear) else "columns"
    width = getattr(first, "in_features", table.n_columns)
    return "all" if width != table.n_columns and width == full_width() else "columns"


def _count_cells(table: Table) -> int:
    """In one sample's first tensor."""
    with seeded(0):
        return tensors_of(next(table.source.in_order(1)))[0].numel()


def _count_outputs(module: nn.Module) -> int | None:
    """As timm and Hugging Face say it, or else by its last linear layer."""
    said = getattr(module, "num_classes", getattr(getattr(module, "config", None), "num_labels", 0))
    widths = [layer.out_features for layer in module.modules() if isinstance(layer, nn.Linear)]
    return said if isinstance(said, int) and said else widths[-1] if widths else None
