"""The few collective operations of a distributed fit, on `torch.distributed`.

Outside such a fit each does nothing, so an algorithm is written once, for one process or many.
"""

import io
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor

MODES = "rows", "members"
_SAMPLED_ROWS = 100_000

_asked: ContextVar[str | None] = ContextVar("asked", default=None)
_mode: ContextVar[str | None] = ContextVar("mode", default=None)  # Only while a fit runs.
_traffic = [0]


class RankError(RuntimeError):
    """Another rank has failed, or cannot be reached."""


@contextmanager
def distributed(mode: str) -> Iterator[None]:
    """Share the fits within this block among the ranks of the default process group.

    With `mode="rows"` each rank gives its own rows. With "members" all give the same rows, and
    share out the members and folds. Every rank ends with the whole model.
    """
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, but it is {mode!r}.")
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "There is no process group. Start the program with torchrun, and call "
            "torch.distributed.init_process_group() first."
        )
    with _setting(_asked, mode):
        yield


@contextmanager
def fitting(owner: str, modes: Collection[str]) -> Iterator[None]:
    """A fit of an estimator that can work in these modes."""
    asked = _asked.get()
    if asked is not None and asked not in modes:
        other = (
            f"It takes distributed({next(iter(modes))!r})" if modes else "Fit it outside the block"
        )
        raise ValueError(f"{owner} cannot fit with distributed({asked!r}). {other}.")
    with _setting(_mode, asked), _setting(_asked, None):
        yield


@contextmanager
def alone() -> Iterator[None]:
    """Work that this rank does by itself, in the middle of a fit."""
    with _setting(_mode, None):
        yield


@contextmanager
def together() -> Iterator[None]:
    """Work that each rank does alone, such that if one fails they all raise an error."""
    try:
        with alone():
            yield
    except Exception as error:
        gather(f"{type(error).__name__}: {error}")
        raise
    for place, problem in enumerate(gather(None)):
        if problem is not None:
            raise RankError(f"Rank {place} failed. {problem}")


def mode() -> str | None:
    return _mode.get()


def shares_rows() -> bool:
    return not torch.compiler.is_compiling() and mode() == "rows"


def refuse(what: str, advice: str = "") -> None:
    """Raise an error if the rows are shared out."""
    if shares_rows():
        raise ValueError(f"{what} cannot work with distributed('rows'). {advice}".strip())


def rank() -> int:
    return dist.get_rank() if mode() else 0


def size() -> int:
    return dist.get_world_size() if mode() else 1


def device() -> torch.device:
    """Where the backend wants its tensors."""
    is_for_cards = "nccl" in dist.get_backend_config() and torch.cuda.is_available()
    return (
        torch.device("cuda", torch.cuda.current_device()) if is_for_cards else torch.device("cpu")
    )


def traffic() -> int:
    """The bytes of all the tensors that this process has reduced."""
    return _traffic[0]


def add_up(tensor: Tensor) -> Tensor:
    """Replace a rank's sums over its rows by the sums over all rows."""
    return _reduce(tensor, dist.ReduceOp.SUM) if shares_rows() else tensor


def total[N: (Tensor, float, int)](value: N) -> N:
    return _reduced(value, dist.ReduceOp.SUM) if shares_rows() else value


def least[N: (Tensor, float, int)](value: N) -> N:
    return _reduced(value, dist.ReduceOp.MIN) if shares_rows() else value


def most[N: (Tensor, float, int)](value: N) -> N:
    return _reduced(value, dist.ReduceOp.MAX) if shares_rows() else value


def anyone(flag: object) -> bool:
    """Whether it is true on any rank, in either mode."""
    return bool(_reduced(int(bool(flag)), dist.ReduceOp.MAX) if mode() else flag)


def joined(rows: Tensor) -> Tensor:
    """Every rank's rows, in the order of the ranks."""
    return torch.cat(gather(rows.detach().clone())) if shares_rows() else rows


def sampled(rows: Tensor) -> Tensor:
    """All the rows; or if they are shared out, evenly spaced ones of every rank's."""
    return joined(rows[:: 1 + total(len(rows)) // _SAMPLED_ROWS]) if shares_rows() else rows


def first_row(n_rows: int) -> int:
    """The number of this rank's first row, among all."""
    return sum(gather(n_rows)[: rank()]) if shares_rows() else 0


def gather[T](value: T) -> list[T]:
    """Every rank's value. Tensors from another's card arrive on this one's."""
    if not mode():
        return [value]
    sent, received = io.BytesIO(), list[Any]([None] * size())
    torch.save(value, sent, pickle_module=cloudpickle)  # Settings may hold a user's lambdas.
    with reaching():
        dist.all_gather_object(received, sent.getvalue())

    def place(storage: Any, location: str) -> Any:
        return storage.cuda() if location.startswith("cuda") else storage

    return [
        value if other == rank() else torch.load(io.BytesIO(part), place, weights_only=False)
        for other, part in enumerate(received)
    ]


def agreed[T](value: T) -> T:
    """Rank 0's."""
    return gather(value if rank() == 0 else None)[0]  # type: ignore[return-value]


def share_out[T, R](task: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Each item's result, from the rank whose turn it was."""
    mine = items[rank() :: size()]
    with together():
        results = list(map(task, mine))
    return in_turns(results)


def in_turns[T](own: list[T]) -> list[T]:
    """All the items, of which each rank has every `size()`th from its own number on."""
    parts = gather(own)
    return [parts[place % size()][place // size()] for place in range(sum(map(len, parts)))]


def _reduced(value: Any, operation: Any) -> Any:
    if isinstance(value, Tensor):
        return _reduce(value.detach().clone(), operation)
    dtype = torch.int64 if isinstance(value, int) else torch.float64
    return _reduce(torch.tensor(value, dtype=dtype, device="cpu"), operation).item()


def _reduce(tensor: Tensor, operation: Any) -> Tensor:
    sent = tensor.to(device()).contiguous()
    _traffic[0] += sent.nbytes
    with reaching():
        dist.all_reduce(sent, operation)
    return tensor if sent is tensor else tensor.copy_(sent)


@contextmanager
def reaching() -> Iterator[None]:
    """Say what a backend's error means."""
    try:
        yield
    except RuntimeError as error:
        if not (mode() and re.search("gloo|nccl", str(error), re.I)):
            raise
        raise RankError(
            f"Rank {rank()} lost touch with the others: one has ended, failed or timed out. "
            "The fit is abandoned."
        ) from error


@contextmanager
def _setting(variable: ContextVar[str | None], value: str | None) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
