"""What every fit shares: the common settings, reading the rows, and the device, seed and log."""

import inspect
import math
import os
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from torch import Tensor

from torchens import ranks
from torchens.core import docstrings, settings, threads
from torchens.core.component import Component
from torchens.core.joint_fit import check_data, check_models
from torchens.core.other_names import refuse_unknown
from torchens.data import limits
from torchens.data.agreement import as_shared, shared_classes, shared_schema
from torchens.data.containers import keep_on_disk, read_from_disk
from torchens.data.dataset import Dataset, read_dataset
from torchens.data.samples import is_loader, is_samples
from torchens.data.schema import SAMPLES, Schema
from torchens.data.table import CPU, Table
from torchens.monitor.run import Callback, Run


@dataclass(eq=False, repr=False, kw_only=True)  # Without eq, because modules must be hashable.
class Fitting(BaseEstimator, Component):  # type: ignore[misc]
    """
    Parameters
    ----------
    categorical_features : names, indices or a mask of columns, optional
        Columns to take as categories whatever their type. Text is always taken so.
    device : "auto", or a torch device
        Where to fit. "auto" is the input tensor's device; for other input it is CUDA if there is
        one and the job is large enough to gain. Afterwards, `.to()` moves the model.
    random_state : int, NumPy generator or None
        A seed repeats the model. Global generators are left alone.
    n_jobs : int, optional
        Threads. None is PyTorch's number, and -1 is one for each core. The model is the same.
    log_dir : path, optional
        Each fit streams to a new TensorBoard run under it. Without it nothing is written.
    verbose : "auto" or bool
        "auto" shows a progress bar on long fits in a terminal or notebook.

    Attributes
    ----------
    history_ : dict
        Each curve's value at every step, as TensorBoard is sent them.
    log_path_ : path or None
        The folder of the fit's TensorBoard run.
    """

    categorical_features: Any = None
    device: str | torch.device = "auto"
    random_state: int | np.random.RandomState | np.random.Generator | None = None
    n_jobs: int | None = None
    log_dir: str | os.PathLike[str] | None = None
    verbose: str | bool | int = "auto"

    _cuda_cells: ClassVar[float] = math.inf  # The size of table from which "auto" picks CUDA.

    _modes: ClassVar[tuple[str, ...]] = ()  # Those of `distributed` in which it can fit.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        refuse_unknown(cls.__name__, kwargs, cls._setting_names(), TypeError)
        return super().__new__(cls)

    def set_params(self, **params: Any) -> Self:
        own = [name for name in params if "__" not in name]
        refuse_unknown(type(self).__name__, own, self._setting_names(), ValueError)
        return super().set_params(**params)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.__doc__ = docstrings.inherited(cls)

    def __sklearn_is_fitted__(self) -> bool:
        return "schema_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def fit_dataset(
        self,
        data: Dataset,
        validation: Dataset | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> Self:
        """Fit to rows that are already read, as an ensemble's members do. All or nothing."""
        before, resumes = self._fitted_state(), self._resumes()
        try:
            if resumes:
                self.to(data.table.device)
            else:
                self._replace_fitted_state(
                    {"seed_": ranks.agreed(settings.seed(self.random_state))}
                )
            self.describe_data(data)
            history = self.history_ if resumes else None
            with Run(type(self).__name__, self.log_dir, self.verbose, callbacks, history) as run:
                self._fit(data, run, validation)
                with ranks.alone():
                    run.report(self.eval(), data, validation)
        except BaseException:
            self._replace_fitted_state(before)
            raise
        self.history_: dict[str, list[float]] = run.history
        self.log_path_ = run.log_path
        if run.interruption is not None:
            raise run.interruption
        return self

    def describe_data(self, data: Dataset) -> None:
        self.schema_, self.target_name_ = data.schema, data.target_name
        if data.classes is None:
            self.n_outputs_ = data.target.shape[1]
        else:
            self.classes_, self.n_classes_ = data.classes, data.n_classes

    def _takes_samples(self) -> bool:
        """Whether it reads images, dict batches and loaders as they are, and not as a table."""
        return False

    def _fits_stored(self) -> bool:
        """Whether a fit leaves a large table in its files, and holds only bins."""
        return False

    def _fit(self, data: Dataset, run: Run, validation: Dataset | None) -> None:
        raise NotImplementedError

    def _read_and_fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        eval_set: Any = None,
        callbacks: Any = None,
        groups: Any = None,
    ) -> Self:
        mode = ranks.fitting(type(self).__name__, self._modes)
        with mode, torch.inference_mode(False), ExitStack() as stack:
            with ranks.together():
                self._check_common_settings()
                stack.enter_context(self._threads())
                callbacks = _checked_callbacks(callbacks)
                X = keep_on_disk(X) if self._fits_stored() else read_from_disk(X)
                like = self._fitted_like() if self._resumes() else None
                data = self._read(X, y, sample_weight, like)
            check_models(self)
            if ranks.shares_rows():
                like = like or (shared_schema(data), shared_classes(data), None)
                with ranks.together():
                    data = self._read(X, y, sample_weight, like)
                data = as_shared(data)
                limits.check_rows(ranks.total(data.table.n_rows))
            device = self._choose_device(X, data.table)
            with ranks.together():
                data = (data if groups is None else data.with_groups(groups)).to(device)
                held = None if eval_set is None else self._read_eval_set(eval_set, data, device)
            check_data(data, held)
            stack.enter_context(limits.explaining_lack_of_memory(_job(self, data)))
            with threads.using(None if device == CPU else 1):  # One thread feeds a GPU.
                self.fit_dataset(data, held, callbacks)
        return self

    def _read(
        self, X: Any, y: Any, sample_weight: Any, like: "_Like | None", unseen_ok: bool = False
    ) -> Dataset:
        schema, classes, n_outputs = like or (None, None, None)
        if schema is None and is_samples(X) and self._takes_samples():
            schema = SAMPLES
        data = read_dataset(
            X,
            y,
            sample_weight,
            classification=self._takes_classes(y),
            owner=type(self).__name__,
            categorical_features=self.categorical_features,
            schema=schema,
            classes=classes,
            unseen_labels_ok=unseen_ok,
        )
        if n_outputs and data.target.shape[1] != n_outputs:
            raise ValueError(
                f"y has {data.target.shape[1]} columns, but the model has {n_outputs}."
            )
        return data

    def _takes_classes(self, y: Any) -> bool | None:
        """Whether the target is classes or values; None if there is no target."""
        return isinstance(self, ClassifierMixin)

    def _read_eval_set(self, eval_set: Any, data: Dataset, device: torch.device) -> Dataset:
        if isinstance(eval_set, list) and len(eval_set) == 1:  # As XGBoost and LightGBM take it.
            eval_set = eval_set[0]
        if is_loader(eval_set):
            eval_set = eval_set, None
        is_pair = isinstance(eval_set, tuple | list) and len(eval_set) == 2
        if not is_pair or all(type(part) is tuple and _is_xy(part) for part in eval_set):
            raise ValueError("eval_set must be one pair, (X, y), or a loader with labels.")
        like = data.schema, data.classes, None if data.n_classes else data.target.shape[1]
        try:
            X = read_from_disk(eval_set[0])  # It is predicted at every step.
            rows = self._read(X, eval_set[1], None, like, unseen_ok=True).to(device)
        except (TypeError, ValueError) as error:
            raise ValueError(f"In eval_set: {error}") from error
        return replace(rows, table=rows.table.for_rereading())

    def _fitted_like(self) -> "_Like":
        return self._schema(), getattr(self, "classes_", None), getattr(self, "n_outputs_", None)

    def _resumes(self) -> bool:
        return False

    def _check_common_settings(self) -> None:
        if not (self.log_dir is None or isinstance(self.log_dir, str | os.PathLike)):
            settings.refuse("log_dir", self.log_dir, "a path or None")
        if not (isinstance(self.verbose, int | np.integer | np.bool_) or self.verbose == "auto"):
            settings.refuse("verbose", self.verbose, "'auto', True or False")

    def _threads(self) -> Any:
        n_jobs, most = self.n_jobs, limits.MOST_THREADS
        if not (n_jobs is None or (settings.is_whole(n_jobs) and 0 != n_jobs <= most)):
            settings.refuse("n_jobs", n_jobs, f"None, up to {most:,} threads, or -1 for all cores")
        return threads.using(n_jobs)

    def _choose_device(self, X: Any, table: Table) -> torch.device:
        if self.device != "auto":
            return settings.device(self.device)
        if isinstance(X, Tensor) and not (ranks.mode() and X.is_cpu):
            return settings.device(X.device)
        if ranks.mode():
            return ranks.device()
        is_large = table.n_rows * table.n_columns >= self._cuda_cells or not table.n_columns
        return settings.device("cuda") if is_large and torch.cuda.is_available() else CPU

    def _schema(self) -> Schema:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call `fit` first.")
        return self.schema_

    @classmethod
    @cache
    def _setting_names(cls) -> Collection[str]:
        return frozenset(list(inspect.signature(cls.__init__).parameters)[1:])


type _Like = tuple[Schema, np.ndarray | None, int | None]  # With classes, or a target's width.


def _job(model: Fitting, data: Dataset) -> str:
    sizes = f"{data.table.n_rows:,} rows and {data.table.n_columns:,} columns"
    classes = f" in {data.n_classes:,} classes" if data.n_classes else ""
    return f"this {type(model).__name__} on {sizes}{classes}"


def _is_xy(part: tuple[Any, ...]) -> bool:
    return len(part) == 2 and len(getattr(part[0], "shape", ())) >= 2


def _checked_callbacks(callbacks: Any) -> list[Callback]:
    callbacks = [callbacks] if callable(callbacks) else callbacks or []
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        settings.refuse("callbacks", callbacks, "a list of functions f(step, metrics)")
    return [partial(_call_released, callback) for callback in callbacks]


def _call_released(callback: Callback, step: int, metrics: dict[str, float]) -> object:
    with threads.released():
        return callback(step, metrics)
