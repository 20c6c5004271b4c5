"""Our own thread pool, for kernels that release the GIL.

OpenMP does not survive a fork, and its idle threads spin on the cores that our kernels need. So
work is shared out here, and torch keeps to the thread that calls it. That also fixes the order
of torch's float sums, which makes a model the same for any number of threads.
"""

import ctypes
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial
from itertools import batched, pairwise
from typing import Any

import joblib
import torch
from threadpoolctl import ThreadpoolController

from torchens.data.limits import MOST_THREADS

_count: ContextVar[int | None] = ContextVar("threads", default=None)


def count() -> int:
    """How many threads the running call may use."""
    return _count.get() or torch.get_num_threads()


@contextmanager
def using(n_jobs: int | None) -> Iterator[None]:
    """Allow `n_jobs` threads: None keeps the present number, and -1 is one for each core."""
    if n_jobs is not None and n_jobs < 0:
        n_jobs = max(1, joblib.cpu_count() + 1 + n_jobs)
    token = _count.set(n_jobs or count())
    try:
        with _openmp_threads(1):
            yield
    finally:
        _count.reset(token)


def released() -> AbstractContextManager[None]:
    """Lend the threads to OpenMP again, while code that is not ours runs."""
    return _openmp_threads(count())


def run[T, R](task: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Call `task` on every item at once. Pass at most `count()` items."""
    if len(items) == 1:
        return [task(items[0])]

    with beside(task, items[1:]) as others:
        return [_alone(task, items[0]), *(other.result() for other in others)]


@contextmanager
def beside[T, R](task: Callable[[T], R], items: Sequence[T]) -> Iterator[list[Future[R]]]:
    """Run `task` on each item in a thread of its own, while the block runs in this one."""
    others = [_pool().submit(copy_context().run, partial(_alone, task, item)) for item in items]
    try:
        yield others
    finally:
        wait(others)  # No kernel may outlive the call that owns its arrays.


def stream[T, R](task: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield the result for each item in order, working on `count()` of them at a time."""
    for wave in batched(items, count()):
        yield from run(task, wave)


def batches(items: range, most: int) -> list[range]:
    """Even batches of at most `most` items. If there are several, every thread gets as many."""
    n_batches = math.ceil(len(items) / most)
    if n_batches > 1:
        n_batches = min(len(items), math.ceil(n_batches / count()) * count())
    return [items[part] for part in _divide(len(items), n_batches)] if items else []


def shares(n_items: int, work: int, least_work: int) -> list[slice]:
    """Divide items evenly among as many threads as can each be given `least_work`."""
    return _divide(n_items, max(1, min(count(), n_items, work // least_work)))


@contextmanager
def _openmp_threads(n_threads: int) -> Iterator[None]:
    torch.get_num_threads()  # Torch sets OpenMP up on its first call in a thread, undoing a limit.
    before = [(runtime, runtime.get_num_threads()) for runtime in _openmp_runtimes()]
    mkl_before = _mkl_setter()(n_threads)
    try:
        for runtime, _ in before:
            runtime.set_num_threads(n_threads)  # This holds for the calling thread only.
        yield
    finally:
        for runtime, threads in before:
            runtime.set_num_threads(threads)
        _mkl_setter()(mkl_before)


def _alone[T, R](task: Callable[[T], R], item: T) -> R:
    with using(1):
        return task(item)


def _divide(n_items: int, parts: int) -> list[slice]:
    return [slice(*pair) for pair in pairwise(n_items * i // parts for i in range(parts + 1))]


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_THREADS, "torchens")  # Threads start only as they are needed.


@cache
def _openmp_runtimes() -> list[Any]:
    return list(ThreadpoolController().select(user_api="openmp").lib_controllers)


@cache
def _mkl_setter() -> Callable[[int], int]:
    """Sets the calling thread's limit for torch's matrix products, and returns the last one.

    Once `torch.set_num_threads` has been called, MKL no longer follows OpenMP's limit.
    """
    with suppress(AttributeError, OSError):
        return ctypes.CDLL(torch._C.__file__).MKL_Set_Num_Threads_Local
    return lambda n_threads: 0


def _recover_from_fork() -> None:
    _pool.cache_clear()  # Its threads stayed in the parent, as did OpenMP's.
    torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_recover_from_fork)
