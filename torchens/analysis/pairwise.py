"""How much each two classifiers differ: disagreement, correlation, Yule's Q and Cohen's kappa."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchens.core import threads
from torchens.core.model import Array, like_input
from torchens.data.cells import factorize, read_array
from torchens.data.table import CPU, as_tensor
from torchens.data.targets import to_numpy
from torchens.data.values import family, plain

MEASURES = "disagreement", "correlation", "q_statistic", "kappa"

_CHUNK_CELLS, _PROBES = 1 << 21, 1024
_MANY_CLASSES = 32  # Beyond this, a product for each costs more than comparing the labels.
_MOST_PRODUCTS = 1 << 36  # Beyond this many, comparing bytes repays its compilation.


@dataclass(frozen=True, eq=False)
class Diversity:
    """`disagreement`, `correlation`, `q_statistic` and `kappa` are each (members, members).

    A measure is NaN where its formula gives 0 / 0, and `mean()` averages each over the other pairs.
    `errors` is each member's share of wrong labels, and NaN without `y`.
    """

    disagreement: Any
    correlation: Any
    q_statistic: Any
    kappa: Any
    errors: Any

    def mean(self) -> dict[str, float]:
        """Each measure over the pairs of different members for which it is defined."""
        matrices = {name: torch.as_tensor(getattr(self, name)).clone() for name in MEASURES}
        return {k: float(v.fill_diagonal_(torch.nan).nanmean()) for k, v in matrices.items()}


def diversity(predictions: Any, y: Any = None) -> Diversity:
    """Compare `predictions`, (members, rows) labels, as `predict_members` gives them.

    With more than two classes, correlation and Q count right and wrong answers, so they need `y`
    and are NaN without it.
    """
    if isinstance(predictions, list | tuple) and predictions and isinstance(predictions[0], Tensor):
        predictions = torch.stack(list(predictions))
    labels = (
        predictions.detach()
        if isinstance(predictions, Tensor)
        else to_numpy(predictions, "predictions")
    )
    if labels.ndim != 2 or 0 in labels.shape:
        raise ValueError(
            f"predictions must be (members, rows) labels, not of shape {tuple(labels.shape)}."
        )
    coder, device = _Coder(), labels.device if isinstance(labels, Tensor) else CPU
    with threads.using(None):
        codes, target = coder.code_all(labels), None
        if y is not None:
            if (truth := to_numpy(y)).shape not in ((codes.shape[1],), (codes.shape[1], 1)):
                raise ValueError(
                    f"y has shape {truth.shape}, but predictions have {codes.shape[1]} rows."
                )
            target = coder.code(truth.ravel(), "y").to(device)
        found = compare_codes(codes, target)
    return Diversity(*(like_input(part, predictions) for part in vars(found).values()))


def compare_codes(codes: Tensor, target: Tensor | None) -> Diversity:
    """The same in tensors, for classes that are coded as small numbers."""
    n_rows = codes.shape[1]
    size = 1 + max(int(codes.max()), 0 if target is None else int(target.max()))
    counts = torch.stack([row.bincount(minlength=size) for row in codes]).double()
    is_present = (
        counts.any(0) if target is None else counts.any(0).index_fill_(0, target.long(), True)
    )
    classes = is_present.nonzero()[:, 0].tolist()
    errors = counts.new_full((len(codes),), torch.nan)
    if len(classes) <= 2:
        both = _count_both(codes, codes.new_full((n_rows,), classes[0]))
        agreed = n_rows + 2 * both - both.diag() - both.diag()[:, None]
    else:
        both = errors.repeat(len(codes), 1) if target is None else _count_both(codes, target)
        agreed = _count_agreements(codes, classes)
    if target is not None:
        target = target.to(torch.promote_types(codes.dtype, target.dtype))
        errors = torch.stack([(row != target).count_nonzero() for row in codes]).double() / n_rows

    a, own = both, both.diag()
    b, c = own[:, None] - a, own - a
    d, spread = n_rows - a - b - c, own * (n_rows - own)
    disagreement, kappa = _agreement(agreed, counts @ counts.T, n_rows)
    return Diversity(
        disagreement=disagreement,
        correlation=(a * d - b * c) / (spread * spread[:, None]).sqrt(),
        q_statistic=(a * d - b * c) / (a * d + b * c),
        kappa=kappa,
        errors=errors,
    )


def compare_within(codes: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor]:
    """Disagreement and kappa of a few members, each two on the rows that are `counted` for both."""
    if counted is None:
        found = compare_codes(codes, None)
        return found.disagreement, found.kappa
    shared = counted.double()
    agreed, by_chance = shared.new_zeros(2, len(codes), len(codes))
    for code in codes.unique().tolist():
        says = shared * (codes == code)
        counts = says @ shared.T
        agreed += says @ says.T
        by_chance += counts * counts.T
    return _agreement(agreed, by_chance, shared @ shared.T)


def _agreement(agreed: Tensor, by_chance: Tensor, n_rows: Tensor | int) -> tuple[Tensor, Tensor]:
    return (n_rows - agreed) / n_rows, (agreed * n_rows - by_chance) / (n_rows * n_rows - by_chance)


def _count_both(codes: Tensor, wanted: Tensor) -> Tensor:
    """On how many rows each two members both say what is `wanted`. Exact, as chunks are short."""
    step = max(1, (_CHUNK_CELLS if codes.device == CPU else 1 << 24) // len(codes))

    def count(first: int) -> Tensor:
        says = (codes[:, first : first + step] == wanted[first : first + step]).float()
        return says @ says.T

    total = codes.new_zeros(len(codes), len(codes), dtype=torch.float64)
    with torch.autocast(codes.device.type, enabled=False):
        for part in threads.stream(count, range(0, codes.shape[1], step)):
            total += part
    return total


def _count_agreements(codes: Tensor, classes: list[int]) -> Tensor:
    is_large = len(classes) * len(codes) * codes.numel() > _MOST_PRODUCTS
    if is_large and (codes.device, codes.dtype) == (CPU, torch.uint8):
        from torchens.analysis.pairwise_kernels import count_agreements

        return torch.from_numpy(count_agreements(codes.contiguous().numpy())).double()
    if len(classes) > min(len(codes), _MANY_CLASSES):
        return torch.stack([(codes == own).count_nonzero(1) for own in codes]).double()
    first, *others = (codes.new_full(codes.shape[1:], code) for code in classes)
    return sum((_count_both(codes, wanted) for wanted in others), _count_both(codes, first))


class _Coder:
    """Numbers labels as it meets them. A byte each is what makes comparing them quick."""

    def __init__(self) -> None:
        self._codes: dict[Any, int] = {}

    def code_all(self, labels: Array | Tensor) -> Tensor:
        if math.prod(labels.shape) <= _CHUNK_CELLS:
            return self.code(labels.reshape(-1), "predictions").view(labels.shape)
        found = threads.stream(lambda row: _factorized(row, "predictions"), labels)
        rows = [self._recoded(*own, "predictions") for own in found]
        return torch.stack([row.to(rows[-1].dtype) for row in rows])

    def code(self, labels: Array | Tensor, subject: str) -> Tensor:
        return self._recoded(*_factorized(labels, subject), subject)

    def _recoded(self, levels: Any, places: Tensor, subject: str) -> Tensor:
        values = [plain(level, subject) for level in levels]
        for value in values:
            if family(value) == "numbers" and not float(value).is_integer():
                raise ValueError(
                    f"Diversity compares class labels, but {value} is among {subject}."
                )
            if self._codes and family(value) != family(known := next(iter(self._codes))):
                raise ValueError(
                    f"Labels such as {known!r} cannot be compared with {value!r} in {subject}."
                )
        codes = [self._codes.setdefault(value, len(self._codes)) for value in values]
        dtype = torch.uint8 if len(self._codes) <= 256 else torch.int32
        return torch.tensor(codes, dtype=dtype, device=places.device).index_select(0, places)


def _factorized(labels: Array | Tensor, subject: str) -> tuple[Any, Tensor]:
    """Values among which are all the labels, and each label's place among them."""
    if isinstance(labels, Tensor) or (labels.dtype.kind in "biuf" and labels.itemsize <= 8):
        numbers = labels if isinstance(labels, Tensor) else as_tensor(labels)
        whole = numbers.long()
        least, most = torch.stack(whole.aminmax()).tolist()
        if most - least < 128 and not (numbers.is_floating_point() and (whole != numbers).any()):
            return range(least, most + 1), whole - least if least else whole
    elif labels.dtype.kind in "UO":  # Reading each cell would take far longer.
        firsts, places, missed = _guess_from_a_sample(labels)
        if len(firsts) + len(missed) < len(labels):
            levels, own = _read_cells(labels[np.concatenate([firsts, missed])], subject)
            places[missed] = len(firsts) + np.arange(len(missed))
            return levels, own[torch.from_numpy(places)]
    return _read_cells(labels, subject)


def _read_cells(labels: Array | Tensor, subject: str) -> tuple[Any, Tensor]:
    cells = factorize(read_array(to_numpy(labels, subject)))
    if cells.codes.min() < 0 or any(plain(level, subject) is None for level in cells.levels):
        raise ValueError(f"A label is missing from {subject}. Leave those rows out.")
    device = labels.device if isinstance(labels, Tensor) else CPU
    return cells.levels, torch.tensor(cells.codes, dtype=torch.int64, device=device)


def _guess_from_a_sample(labels: Array) -> tuple[Array, Array, Array]:
    """A row for each label in a sample, which of those each row copies, and the rows that don't.

    Rows are matched by their bytes: the letters of a text, or the address of an object.
    """
    words = np.frombuffer(labels.tobytes(), np.uint32).reshape(len(labels), -1)
    step = len(labels) // _PROBES + 1
    sums = words @ np.full(words.shape[1], 1_000_003, np.uint32).cumprod(dtype=np.uint32)
    known, firsts = np.unique(sums[::step], return_index=True)
    places = np.searchsorted(known[:-1], sums)
    differs = words[firsts * step].take(places, axis=0) != words
    return firsts * step, places, np.unique(np.flatnonzero(differs) // words.shape[1])
