"""How large a job may be. One that is larger is refused before it takes time or memory."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from numbers import Real
from pathlib import Path

import numpy as np
import torch

MOST_ROWS = 1_000_000_000  # Kernels keep twice a row's number, and sums of weights, in int32.
MOST_COLUMNS = 1 << 24
MOST_CLASSES = 100_000
MOST_MEMBERS = 1_000_000
MOST_THREADS = 1024

_SOME_CLASSES, _MANY_CLASSES = 100, 1000
_LONE_SHARE = 0.03
_SURELY_THERE = 1 << 26


def check_rows(n_rows: int) -> None:
    if n_rows > MOST_ROWS:
        raise ValueError(
            f"X has {n_rows:,} rows, and a fit takes at most {MOST_ROWS:,}. Fit to a sample."
        )


def check_columns(n_columns: int) -> None:
    if n_columns > MOST_COLUMNS:
        raise ValueError(
            f"X has {n_columns:,} columns, and a model takes at most {MOST_COLUMNS:,}. "
            "Drop the empty ones, or hash them into fewer."
        )


def check_classes(classes: np.ndarray, codes: torch.Tensor, *, are_declared: bool) -> None:
    """Refuse too many, and amounts or identifiers that no dtype declares to be classes."""
    count, n_rows = len(classes), len(codes)
    if count <= _SOME_CLASSES:
        return
    found = f"The target y has {count:,} different values in {n_rows:,} rows"
    is_doubtful = not are_declared and (count > _MANY_CLASSES or n_rows < 3 * count)
    if is_doubtful and _are_amounts(classes, codes):
        raise ValueError(
            f"{found}, from {classes[0]} to {classes[-1]}: they look like amounts, and not like "
            "classes. Use a regressor, or give true classes as text or in a categorical dtype."
        )
    if is_doubtful and count > _MANY_CLASSES and n_rows < 2 * count:
        raise ValueError(
            f"{found}, so most rows would be a class of their own. Check that y is no identifier; "
            "use a regressor for amounts, or give true classes in a categorical dtype."
        )
    if count > MOST_CLASSES:
        raise ValueError(
            f"{found}, and a classifier takes at most {MOST_CLASSES:,} classes. "
            "Merge rare ones, or use a regressor."
        )


def check_room(n_bytes: int, device: torch.device, contents: str) -> None:
    """The system would grant such memory piece by piece, and then kill the process for using it."""
    if device.type == "cpu" and n_bytes > _SURELY_THERE and n_bytes > (room := _memory()):
        raise MemoryError(
            f"This fit needs at least {n_bytes / 1e9:,.1f} GB for {contents}, "
            f"but this process may use only {room / 1e9:,.1f} GB."
        )


def check_room_for_bins(n_rows: int, n_columns: int, device: torch.device) -> None:
    """For trees that hold every cell's bin, by row and by column."""
    cells = f"two bytes for each cell of {n_rows:,} rows and {n_columns:,} columns, even zeros"
    check_room(2 * n_rows * n_columns, device, cells)


def check_room_for_scores(n_rows: int, width: int, n_bytes: int, device: torch.device) -> None:
    """For a fit that holds so many bytes for each row and each class or output."""
    contents = f"the scores of {n_rows:,} rows in {width:,} classes or outputs"
    check_room(n_rows * width * n_bytes, device, contents)


@contextmanager
def explaining_lack_of_memory(job: str) -> Iterator[None]:
    """Torch reports a full host as a plain RuntimeError, in terms of its own source."""
    try:
        yield
    except RuntimeError as error:
        if "DefaultCPUAllocator" not in str(error):
            raise
        raise MemoryError(f"There is not enough memory for {job}.") from error


def _are_amounts(classes: np.ndarray, codes: torch.Tensor) -> bool:
    """Amounts thin out into values that occur once, however many rows there are."""
    least, most = classes[[0, -1]].tolist()
    is_number = isinstance(least, Real | Decimal) and classes.dtype.kind not in "mM"
    # Codes count from 0 or 1, though a sample of the rows may lack a fifth of them.
    if not is_number or -1 <= least <= most <= 1.25 * len(classes):
        return False
    return int((codes.cpu().bincount() == 1).sum()) > _LONE_SHARE * len(classes)


def _memory(root: Path = Path("/")) -> float:
    """The most that this process could hold, by the limits that can be read. Swap counts."""
    resident, addressed, swap = [*_group_limits(root)], math.inf, 0
    with suppress(ImportError):
        import resource

        resident.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            addressed = cap
    with suppress(OSError, IndexError):
        swap = 1024 * int((root / "proc/meminfo").read_text().split("SwapTotal:")[1].split()[0])
    return min(min(resident, default=math.inf) + swap, addressed)


def _group_limits(root: Path) -> Iterator[int]:
    """Those of its cgroup and of all above it, as a container, Slurm or systemd sets them."""
    try:
        groups = [
            line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()
        ]
    except OSError:
        return
    for _, controller, path in groups:
        if controller in ("", "memory"):  # Version 2 has one unnamed hierarchy.
            name, own = "memory.limit_in_bytes" if controller else "memory.max", Path(path[1:])
            for group in own, *own.parents:
                with suppress(OSError, ValueError):  # Without a limit, it may say "max".
                    yield int((root / "sys/fs/cgroup" / controller / group / name).read_text())
