"""Time every estimator and function beside its best peer on one thread, and list the worst first.

Each side of a case runs in a forked process, so that it can be stopped at the cap. Needs Linux.
"""

import argparse
import gc
import multiprocessing
import os
import pickle
import re
import resource
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from harness import describe_machine, least_time, peak_memory, print_row
from pairs import FUNCTIONS, Pair, estimators, with_encoder
from shapes import SHAPES, generated, held_in
from sklearn.base import is_classifier
from tables import Split
from threadpoolctl import threadpool_limits

import torchens

type Steps = Iterator[tuple[str, Callable[[], object]]]

_PATIENCE = 15
_TIES = {"fit": 5e-3, "save": 5e-3, "load": 5e-3}  # Seconds; for other steps a tenth of 1 ms.


class Timing(NamedTuple):
    case: str
    shape: str
    container: str
    step: str
    ours: float  # Seconds of CPU time; the cap if it was stopped there.
    peer: float
    our_mb: float
    peer_mb: float

    @property
    def ratio(self) -> float:
        if np.isnan(self.our_mb) and np.isnan(self.peer_mb):  # Neither finished.
            return np.nan
        is_tie = 0 < self.ours - self.peer <= _TIES.get(self.step, 1e-4)
        return 1.0 if is_tie else self.peer / max(self.ours, 1e-6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="?", default="", help="a pattern for the names to run")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--containers", nargs="+", help="by default, the first for each shape")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of rows")
    parser.add_argument("--cap", type=float, default=5, help="seconds of CPU time for one step")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    arguments = parser.parse_args()
    os.environ["POLARS_MAX_THREADS"] = "1"
    warnings.simplefilter("ignore")
    print(describe_machine())
    with threadpool_limits(1):
        found = list(_timings(arguments))
    print_row([*Timing._fields, "peer / ours"])
    print_row(["---"] * (len(Timing._fields) + 1))
    for timing in sorted(found, key=lambda timing: np.nan_to_num(timing.ratio, nan=np.inf)):
        print_row([*timing, timing.ratio])


def _timings(arguments: argparse.Namespace) -> Iterator[Timing]:
    for name in filter(re.compile(arguments.cases).search, [*estimators(2), *FUNCTIONS]):
        for shape in arguments.shapes:
            possible = SHAPES[shape].containers
            _warm_up(name, shape)
            for container in filter(possible.__contains__, arguments.containers or possible[:1]):
                sides = _sides(name, shape, container, arguments.scale)
                label = f"{name}, {shape}, {container}"
                print(label, file=sys.stderr)
                chosen = sides[:1] if arguments.alone else sides
                ours, *peers = [_run(side, arguments.cap) for side in chosen] or [{}]
                for step, (seconds, memory) in ours.items():
                    theirs = [peer[step] for peer in peers if step in peer]
                    best, its_memory = min(theirs, default=(np.nan, np.nan))
                    yield Timing(name, shape, container, step, seconds, best, memory, its_memory)


def _warm_up(name: str, shape: str) -> None:
    """Compile or load our kernels here, where no cap cuts that short, for the forks to inherit."""
    shape = "small" if shape in ("tall", "wide", "classes") else shape
    for side in _sides(name, shape, SHAPES[shape].containers[0], 300 / SHAPES[shape].n_rows)[:1]:
        for _, call in islice(side(), 2):
            call()
    gc.freeze()


def _sides(name: str, shape: str, container: str, scale: float) -> list[Callable[[], Steps]]:
    """Ours, then the peers; or none, where the case means nothing."""
    if name in FUNCTIONS:
        split = generated(shape, False, scale)
        return [partial(_function_steps, name, split, container, own) for own in (True, False)]
    pair = estimators(SHAPES[shape].n_classes)[name]
    is_regression = not (is_classifier(pair.ours()) or name == "ForestSelector")
    split = generated(shape, is_regression, scale)
    if (is_regression and shape == "classes") or (name == "ForestImputer" and shape == "sparse"):
        return []
    if name == "ForestImputer":
        split = split._replace(X=_with_gaps(split.X), X_test=_with_gaps(split.X_test))
    return [
        partial(_model_steps, make, pair, split, container) for make in (pair.ours, *pair.peers)
    ]


def _with_gaps(X: Any) -> Any:
    X = X.copy()
    for column in range(3):
        (X.iloc if isinstance(X, pd.DataFrame) else X)[column::7, column] = np.nan
    return X


def _function_steps(name: str, split: Split, container: str, is_ours: bool) -> Steps:
    X, X_test = split.X, split.X_test
    if isinstance(X, pd.DataFrame) and not is_ours:
        encoder = with_encoder("passthrough", _text_columns(X), adds_columns=False).fit(X)
        X, X_test, container = encoder.transform(X), encoder.transform(X_test), "numpy"
    X, X_test = (_held_for(is_ours, container, table) for table in (X, X_test))
    yield "call", FUNCTIONS[name](split._replace(X=X, X_test=X_test), is_ours)


def _model_steps(make: Callable[[], Any], pair: Pair, split: Split, container: str) -> Steps:
    model, is_ours = make(), make is pair.ours
    if not is_ours and isinstance(split.X, pd.DataFrame):
        model = with_encoder(model, _text_columns(split.X), pair.adds_columns)
    X, X_test = (_held_for(is_ours, container, table) for table in (split.X, split.X_test))
    yield "fit", partial(model.fit, X, split.y)
    predict = next(getattr(model, name) for name in pair.methods if hasattr(model, name))
    yield "predict", partial(predict, X_test)
    yield "one row", partial(predict, X_test[:1])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model"
        if is_ours:
            yield "save", partial(model.save, path)
            module = getattr(model, "module", None)
            yield "load", partial(torchens.load, path, modules=module)
        else:
            yield "save", lambda: path.write_bytes(pickle.dumps(model))
            yield "load", lambda: pickle.loads(path.read_bytes())


def _text_columns(frame: pd.DataFrame) -> list[str]:
    return list(frame.select_dtypes(exclude="number"))


def _held_for(is_ours: bool, container: str, X: Any) -> Any:
    return X if container == "tensor" and not is_ours else held_in(container, X)


def _cpu_time() -> float:
    """`time.process_time` moves only in ticks while a timer is set."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime


def _run(steps: Callable[[], Steps], cap: float) -> dict[str, tuple[float, float]]:
    """Each step's seconds and MB, up to one that fails or is stopped."""

    def report() -> None:
        try:
            for step, call in steps():
                sender.send((step, (cap, np.nan)))
                signal.setitimer(signal.ITIMER_PROF, cap)  # Its signal ends the process.
                first = least_time(call, 1, clock=_cpu_time)
                signal.setitimer(signal.ITIMER_PROF, 0)
                with peak_memory() as memory:  # By now, libraries have been paged in.
                    later = least_time(call, 20, 0.1, _cpu_time)
                sender.send((step, (min(first, later), memory[0])))
        except Exception as error:
            sender.send(("", f"{type(error).__name__}: {error}"))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=report)
    process.start()
    sender.close()
    found = {}
    with suppress(EOFError):
        while receiver.poll(_PATIENCE * cap):  # A child that hangs uses no CPU time.
            step, result = receiver.recv()
            found[step] = result
        found[""] = "It stopped answering."
        process.kill()
    process.join()
    if failure := found.pop("", None):
        print(f"  failed: {failure:.150}", file=sys.stderr)
        return {step: result for step, result in found.items() if not np.isnan(result[1])}
    return found


if __name__ == "__main__":
    main()
