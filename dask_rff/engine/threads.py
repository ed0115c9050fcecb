"""The one owner of threads. BLAS gets one in all that a fit does, except in a large solve.

Dask runs a task on every core. On small matrices BLAS's threads gain nothing, and on a busy machine
they spin while they wait for each other.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import dask
import dask.threaded
import psutil
from dask.system import CPU_COUNT
from distributed import Nanny
from threadpoolctl import OpenBLASController, ThreadpoolController

from dask_rff.utils.caching import cached_property

T = TypeVar("T")

# Threads for work on the driver that is bound by memory, and gains nothing from more.
FEW_THREADS = min(CPU_COUNT, 4)
# From this order on, a factorisation takes long enough to gain from BLAS's threads.
_LARGE_ORDER = 1024

# A local cluster sets OMP_NUM_THREADS=1 and its kin in its parent process too. A BLAS that is
# loaded after the cluster has started then has one thread, although the user set no limit.
_LIMITS = {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"}
_LIMITED_BY_CLUSTER = bool(Nanny._instances) and not _LIMITS & psutil.Process().environ().keys()

_work = threading.local()


class _OneThread:
    """OpenBLAS has one limit for the whole process, so the last thread to leave restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # How many times each thread has entered and not yet left.
        self._depths: dict[int, int] = {}
        self._original: Any = None

    def __enter__(self) -> None:
        self._move(1)

    def __exit__(self, *exception: object) -> None:
        self._move(-1)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Give up this thread's part in the limit for a while."""
        self._move(-(depth := self._depths.get(threading.get_ident(), 0)))
        try:
            yield
        finally:
            self._move(depth)

    def forget_other_threads(self) -> None:
        self._lock = threading.Lock()
        self._depths = {k: n for k, n in self._depths.items() if k == threading.get_ident()}
        self._move(0)

    @cached_property
    def _libraries(self) -> Any:
        return ThreadpoolController().select(user_api="blas")

    def _move(self, levels: int) -> None:
        with self._lock:
            # threadpoolctl ignores every thread but the first that set a limit, until that one is
            # cleared. Tasks come and go on any thread, and the user's own must work afterwards.
            OpenBLASController.clear_controlling_thread(force=True)
            if depth := self._depths.pop(thread := threading.get_ident(), 0) + levels:
                self._depths[thread] = depth
            if depth and depth == levels:
                # Every thread sets the limit, as some libraries keep one for each.
                limit = self._libraries.limit(limits=1)
                self._original = self._original or limit
            elif self._original and not self._depths:
                self._original.restore_original_limits()
                self._original = None
            OpenBLASController.clear_controlling_thread()


one_blas_thread = _OneThread()
_settings_lock = threading.RLock()


@contextmanager
def driver_threads(order: int) -> Iterator[None]:
    """Give work on the driver the threads that suit matrices of this order."""
    if order < _LARGE_ORDER:
        with one_blas_thread:
            yield
        return
    with one_blas_thread.lifted():
        if not _LIMITED_BY_CLUSTER:
            yield
            return
        with ThreadpoolController().select(user_api="blas").limit(limits=CPU_COUNT):
            yield


def in_threads(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Return the function of each item, worked out side by side on the driver."""

    unwanted = getattr(_work, "unwanted", None) or threading.Event()

    def limited(item: Any) -> T:
        _work.unwanted = unwanted
        stop_if_unwanted()
        with one_blas_thread:
            return function(item)

    with ThreadPoolExecutor(FEW_THREADS) as pool:
        try:
            return list(pool.map(limited, items))
        except KeyboardInterrupt:
            unwanted.set()
            raise


def stop_if_unwanted() -> None:
    """Raise in a thread of `in_threads` whose caller was interrupted. Long loops call this."""
    if hasattr(_work, "unwanted") and _work.unwanted.is_set():
        raise KeyboardInterrupt


@contextmanager
def dask_settings(settings: dict[str, Any]) -> Iterator[None]:
    """Change Dask's global settings for a while. Two threads at once would restore each other's."""
    with _settings_lock, dask.config.set(settings):
        yield


def _after_fork() -> None:
    """A forked child has none of its parent's threads, and would wait for them for ever."""
    global _settings_lock
    dask.threaded.default_pool, dask.threaded.pools_lock = None, threading.Lock()
    dask.threaded.pools.clear()
    one_blas_thread.forget_other_threads()
    _settings_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
