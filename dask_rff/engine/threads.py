"""BLAS threads: one for each task, since Dask runs a task on every core, and all for a solve."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import dask.threaded
import psutil
from dask.system import CPU_COUNT
from distributed import Nanny
from threadpoolctl import OpenBLASController, ThreadpoolController


class _OneThread:
    """OpenBLAS has one limit for the whole process, so only the last task to leave restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._original: Any = None

    @cached_property
    def _libraries(self) -> Any:
        return ThreadpoolController().select(user_api="blas")

    @contextmanager
    def _control(self) -> Iterator[None]:
        # threadpoolctl ignores every thread but the first that set a limit, until that one is
        # cleared. Tasks come and go on any thread, and the user's own must work afterwards.
        with self._lock:
            OpenBLASController.clear_controlling_thread(force=True)
            yield
            OpenBLASController.clear_controlling_thread()

    def __enter__(self) -> None:
        with self._control():
            # Every task sets the limit, as some libraries keep one for each thread.
            limit = self._libraries.limit(limits=1)
            if self._inside == 0:
                self._original = limit
            self._inside += 1

    def __exit__(self, *exception: object) -> None:
        with self._control():
            self._inside -= 1
            if self._inside == 0:
                self._original.restore_original_limits()


one_blas_thread = _OneThread()


def _forget_threads() -> None:
    """A forked child has none of its parent's threads, and would wait for them for ever."""
    dask.threaded.default_pool, dask.threaded.pools_lock = None, threading.Lock()
    dask.threaded.pools.clear()
    one_blas_thread._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)

# Threads for work on the driver that is bound by memory, and gains nothing from more.
FEW_THREADS = min(CPU_COUNT, 4)

# A local cluster sets OMP_NUM_THREADS=1 and its kin in its parent process too. A BLAS that is
# loaded after the cluster has started then has one thread, although the user set no limit.
_LIMITS = {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"}
_LIMITED_BY_CLUSTER = bool(Nanny._instances) and not _LIMITS & psutil.Process().environ().keys()


@contextmanager
def driver_threads() -> Iterator[None]:
    """Give a solve every core for its duration, where a local cluster has taken them away."""
    if not _LIMITED_BY_CLUSTER:
        yield
        return
    with ThreadpoolController().select(user_api="blas").limit(limits=CPU_COUNT):
        yield
