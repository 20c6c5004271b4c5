"""Labels and regression targets from any container."""

import warnings
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.exceptions import DataConversionWarning
from torch import Tensor

from torchens.data.cells import factorize, read_array
from torchens.data.containers import as_array, materialize, shape_of, take_rows
from torchens.data.frames import library_of
from torchens.data.values import family, plain, sort_key

_TARGET = "the target y"
_SHORT_TARGET = 1000
_CARD_TYPES = {torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64}


def to_numpy(y: Any, subject: str = _TARGET) -> np.ndarray:
    """Labels, targets or weights as an array of their own shape and, where NumPy has it, dtype."""
    y = materialize(y)
    if sparse.issparse(y):
        raise TypeError(f"Sparse data is not supported for {subject}. Pass it through .toarray().")
    if library := library_of(y):
        if len(shape_of(y)) == 1:
            return library.to_numpy(y)
        columns = [library.to_numpy(series) for series in library(y).series]
        return np.stack(columns, axis=1) if columns else np.empty(y.shape)
    array = as_array(y, subject)
    if isinstance(y, list | tuple) and set(map(type, y)) in ({str}, {np.str_}):
        return array.astype(str)
    if isinstance(array, np.ma.MaskedArray):
        return np.where(array.mask, np.array(None), array.data)
    return array


def to_floats(array: np.ndarray, subject: str) -> np.ndarray:
    """A contiguous float64 copy, with NaN for gaps."""
    if array.dtype.kind in "biuf":
        return np.array(array, np.float64, order="C")
    cells = factorize(read_array(array.ravel()))
    values = [plain(level, subject) for level in cells.levels]
    for value in values:
        if family(value) != "numbers":
            raise ValueError(f"Expected numbers for {subject}, but found {value!r}. Convert it.")
    return np.array([*values, None], np.float64).take(cells.codes).reshape(array.shape)


def open_target(y: Any, n_rows: int, *, classification: bool, owner: str) -> Any:
    """`y` as an array, series or frame of the right shape, whose rows can be taken."""
    if y is None:
        raise ValueError(f"{owner} requires y to be passed, but the target y is None.")
    y = materialize(y)
    library = library_of(y)
    y = y if library else y.detach() if _is_on_card(y) else to_numpy(y)
    shape = shape_of(y)
    if len(shape) not in (1, 2) or shape[0] != n_rows or 0 in shape:
        raise ValueError(
            f"X and y have inconsistent numbers of samples: X has {n_rows} rows, but the target y "
            f"has shape {shape}. Give one target for each row."
        )
    if not classification or len(shape) == 1:
        return y
    if shape[1] > 1:
        raise ValueError(
            f"The target y should be a 1d array of labels, but it has {shape[1]} columns. "
            f"Fit one {owner} for each, or turn one-hot columns into labels."
        )
    warnings.warn(
        "A column-vector y was passed when a 1d array was expected. "
        "Change the shape of y to (n_samples,), for example with ravel().",
        DataConversionWarning,
        stacklevel=4,
    )
    return library(y).series[0] if library else y[:, 0]


def is_categorical(y: Any) -> bool:
    """Whether it has such a dtype in pandas, polars or Arrow."""
    kind = getattr(y, "dtype", getattr(y, "type", None))
    name = type(getattr(kind, "pyarrow_dtype", kind)).__name__
    return name in ("CategoricalDtype", "Categorical", "Enum", "DictionaryType")


def read_values(y: Any) -> Tensor:
    """A regression target as float64 (rows, outputs)."""
    if isinstance(y, Tensor):
        values = y.to(torch.float64, memory_format=torch.contiguous_format)
    else:
        values = torch.from_numpy(to_floats(to_numpy(y), _TARGET))
    if not values.abs().max() < torch.inf:
        raise _not_finite(missing=bool(values.isnan().any()))
    return values.reshape(len(values), -1)


def read_labels(
    y: Any, classes: np.ndarray | None = None, *, unseen_ok: bool = False
) -> tuple[Tensor, np.ndarray]:
    """Each row's index into the classes, and those classes: the given ones, or else y's, sorted."""
    if isinstance(y, Tensor):  # Only its distinct labels leave the card.
        labels, places = y.unique(return_inverse=True)
        codes, classes = _code_labels(to_numpy(labels), classes, unseen_ok)
        return codes.to(y.device)[places], classes
    if _is_counted_from_zero(y):
        present = np.bincount(y).nonzero()[0]
        codes, classes = _code_labels(present.astype(y.dtype), classes, unseen_ok)
        by_label = np.zeros(present[-1] + 1, np.int64)
        by_label[present] = codes.numpy()
        is_same = (by_label[present] == present).all()
        return torch.from_numpy(y.astype(np.int64) if is_same else by_label.take(y)), classes
    return _code_labels(y, classes, unseen_ok)


def _is_on_card(y: Any) -> bool:
    return (
        isinstance(y, Tensor) and y.is_cuda and y.layout == torch.strided and y.dtype in _CARD_TYPES
    )


def _is_counted_from_zero(y: Any) -> bool:
    """Such labels, the usual ones in a long table, need no sorting."""
    is_whole = type(y) is np.ndarray and np.can_cast(y.dtype, np.intp)
    return is_whole and len(y) > _SHORT_TARGET and y.min() >= 0 and y.max() < len(y)


def _code_labels(y: Any, classes: np.ndarray | None, unseen_ok: bool) -> tuple[Tensor, np.ndarray]:
    library = library_of(y)
    cells = factorize(library.read(y) if library else read_array(y))
    labels = [plain(level, _TARGET) for level in cells.levels]
    if cells.codes.min() < 0 or any(label is None for label in labels):
        raise _not_finite(missing=True)
    _check_discrete(labels)
    if classes is None:
        # One row for each class, taken from y itself, keeps the labels' own dtype.
        example_rows = np.empty(len(labels), np.int64)
        example_rows[cells.codes] = np.arange(len(cells.codes))
        row_of = dict(zip(labels, example_rows, strict=True))
        known = sorted(row_of, key=sort_key)
        classes = to_numpy(take_rows(y, np.array([row_of[label] for label in known]))).copy()
    else:
        known = [plain(label, "classes") for label in classes]
        if family(labels[0]) != family(known[0]):
            raise ValueError(
                f"The target y holds {family(labels[0])}, such as {labels[0]!r}, but the model's "
                f"labels are {family(known[0])}, such as {known[0]!r}. Convert them."
            )
    code_of = {label: code for code, label in enumerate(known)}
    if not unseen_ok and (unseen := [label for label in labels if label not in code_of]):
        raise ValueError(
            f"The target y holds labels that are not among the model's classes: {unseen[:20]}. "
            "Drop those rows, or fit a new model on all the classes."
        )
    codes = np.array([code_of.get(label, len(known)) for label in labels], np.int64)
    return torch.from_numpy(codes.take(cells.codes)), classes


def _check_discrete(labels: list[Any]) -> None:
    examples = {family(label): label for label in labels}
    if len(examples) > 1:
        raise ValueError(
            f"Unknown label type: the target y mixes {' and '.join(examples)}, as in "
            f"{list(examples.values())}. Convert the labels to one type."
        )
    for label in labels if "numbers" in examples else ():
        if abs(label) == np.inf:
            raise _not_finite(missing=False)
        if label != int(label):
            raise ValueError(
                f"Unknown label type: continuous. The target y holds {label}, but a classifier "
                "needs classes. Use a regressor, or give the labels as integers or text."
            )


def _not_finite(*, missing: bool) -> ValueError:
    problem = "NaN or another missing value" if missing else "infinity"
    return ValueError(f"The target y contains {problem}. Drop those rows, or fill them in.")
