"""Running models side by side, and reporting their ratios."""

import ctypes
import gc
import os
import pickle
import platform
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import date
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import accuracy_score, log_loss, r2_score, root_mean_squared_error
from tables import Split

type Maker = Callable[[Split, int], Any]  # An unfitted model for a split, on some threads.

_LIBRARIES = "torchens torch numba scikit-learn scikit-learn-intelex lightgbm xgboost-cpu catboost"
_REPEAT_SECONDS = 0.6


class Result(NamedTuple):
    fit: float  # Seconds.
    predict: float
    one_row: float
    score: float  # Accuracy or R², in points.
    loss: float  # Log loss or RMSE.
    memory: float  # MB at the peak of the fit, beyond what was in use before it.
    size: float  # MB on disk.


def measure(model: Any, split: Split, repeat: bool = True) -> Result:
    """Times are the least of up to five runs, as many as fit in about half a second."""
    predict = model.predict if split.is_regression else model.predict_proba
    with peak_memory() as memory:
        fit = least_time(lambda: model.fit(split.X, split.y), 1)
    if repeat and fit < _REPEAT_SECONDS:
        fit = min(fit, least_time(lambda: model.fit(split.X, split.y), 4))
    outputs, row = np.asarray(predict(split.X_test), float), split.X_test[:1]
    if split.is_regression:
        quality = r2_score(split.y_test, outputs), root_mean_squared_error(split.y_test, outputs)
    else:
        outputs /= outputs.sum(1, keepdims=True)
        loss = log_loss(split.y_test, outputs, labels=range(outputs.shape[1]))
        quality = accuracy_score(split.y_test, outputs.argmax(1)), loss
    batch = least_time(lambda: predict(split.X_test), 5 if repeat else 2)
    one_row = least_time(lambda: predict(row), 20 if repeat else 5)
    return Result(fit, batch, one_row, 100 * quality[0], quality[1], memory[0], _size(model))


def warm_up(model: Any, split: Split) -> None:
    """Load or compile every kernel, on a few rows of the same kind."""
    _, rows = np.unique(0 if split.is_regression else split.y, return_index=True)
    rows = np.union1d(rows, np.arange(min(200, len(split.y))))
    X = split.X.iloc[rows] if hasattr(split.X, "iloc") else split.X[rows]
    model.fit(X, split.y[rows]).predict(X)
    model.predict(X[:1])
    gc.freeze()  # Collecting over every loaded module would take longer than small fits.


def mean_result(results: list[Result]) -> Result:
    return Result(*np.mean(results, axis=0))


def describe_machine(libraries: str = _LIBRARIES) -> str:
    cpu, versions = platform.processor(), []
    with suppress(OSError, TypeError):
        info = Path("/proc/cpuinfo").read_text()
        cpu = re.search(r"model name\s*: (.*)", info)[1] + " (AVX-512)" * ("avx512f" in info)
    for name in libraries.split():
        with suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    system = f"{cpu}, {os.cpu_count()} cores, Python {platform.python_version()}"
    return f"{date.today()}: {system}; {', '.join(versions)}"


def format_row(cells: Iterable[object]) -> str:
    return "| " + " | ".join(f"{c:.4g}" if isinstance(c, float) else str(c) for c in cells) + " |"


def print_row(cells: Iterable[object]) -> None:
    print(format_row(cells))


def least_time(
    call: Callable[[], object],
    most_runs: int,
    seconds: float = _REPEAT_SECONDS,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """The shortest of up to `most_runs` calls. None starts once they have taken `seconds`."""
    times: list[float] = []
    while len(times) < most_runs and sum(times) < seconds:
        start = clock()
        call()
        times.append(clock() - start)
    return min(times)


@contextmanager
def peak_memory() -> Iterator[list[float]]:
    """A list that gets the block's peak in MB, beyond what was in use before it."""
    found: list[float] = []
    before = _reset_peak_memory()
    yield found
    found.append(_memory("VmHWM") - before)


def _reset_peak_memory() -> float:
    """Give freed memory back first, or a fit could reuse it unseen. Needs Linux with glibc."""
    gc.collect()
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return _memory("VmRSS")
    return float("nan")


def _memory(field: str) -> float:
    with suppress(OSError):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000
    return float("nan")


def _size(model: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model"
        if hasattr(model, "save"):
            model.save(path)
        else:
            path.write_bytes(pickle.dumps(model))
        return path.stat().st_size / 1e6
