"""Control of BLAS's threads and the driver's, which no other module changes.

BLAS gets one thread in everything that a fit does, except in a large factorisation on the driver
(the process that calls `fit`). Dask already runs a task on every core. On small matrices BLAS's
threads gain nothing, and on a busy machine they spin while they wait for each other.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol, TypeVar

import joblib
import psutil

# This loads SciPy's own BLAS, which must be there before its threads are counted or limited.
import scipy.linalg  # noqa: F401
from threadpoolctl import OpenBLASController, ThreadpoolController

from dask_rff.utils.caching import cached_property

T = TypeVar("T")
Item = TypeVar("Item")

# The cores that this process may use, within any limit of its container.
N_CORES: int = joblib.cpu_count()
# The threads for work on the driver that is bound by memory bandwidth, and gains nothing from more.
# A heuristic.
N_DRIVER_THREADS = min(N_CORES, 4)
# The order of matrix from which a factorisation gains from BLAS's threads. A heuristic.
_MIN_ORDER_FOR_BLAS_THREADS = 1024
# The environment variables that limit the threads of BLAS.
_THREAD_LIMIT_VARIABLES = {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"}
# Dask's names for the scheduler that runs one task at a time.
_SERIAL_SCHEDULERS = ("sync", "synchronous", "single-threaded")


def _is_limited_by_local_cluster() -> bool:
    """Whether a local cluster, rather than the user, may have limited this process's BLAS.

    A local cluster sets the limit variables to 1 in its parent process too. A BLAS that is loaded
    after the cluster has started then has one thread, although the user set no limit. psutil gives
    the environment with which the process started, so it shows only the user's limits.
    """
    if "distributed" not in sys.modules:
        return False
    from distributed import Nanny

    if not Nanny._instances:
        return False
    return _THREAD_LIMIT_VARIABLES.isdisjoint(psutil.Process().environ())


# Decided on import, because a cluster that starts later cannot limit a BLAS that is already loaded.
_LIMITED_BY_CLUSTER = _is_limited_by_local_cluster()


class _ThreadLimit(Protocol):
    """What `ThreadpoolController.limit` returns."""

    def restore_original_limits(self) -> None: ...


class _OneBlasThread:
    """A re-entrant context manager, shared by all threads, that limits BLAS to one thread.

    OpenBLAS has a single limit for the whole process. So the first thread to enter remembers the
    original limit, and the last thread to leave restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # For each thread that is inside, how many times it has entered and not yet left.
        self._depths: dict[int, int] = {}
        # The limit that the first thread set, which remembers the user's own.
        self._first_limit: _ThreadLimit | None = None

    def __enter__(self) -> None:
        self._change_depth(1)

    def __exit__(self, *exception: object) -> None:
        self._change_depth(-1)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Leave the limit for a while. BLAS gets its threads back if no other thread is inside."""
        depth = self._depths.get(threading.get_ident(), 0)
        self._change_depth(-depth)
        try:
            yield
        finally:
            self._change_depth(depth)

    def forget_other_threads(self) -> None:
        """Reset the state in a forked child, where only the current thread exists."""
        self._lock = threading.Lock()
        current = threading.get_ident()
        self._depths = {
            thread: depth for thread, depth in self._depths.items() if thread == current
        }
        self._change_depth(0)

    @cached_property
    def _blas_libraries(self) -> ThreadpoolController:
        return ThreadpoolController().select(user_api="blas")

    def _change_depth(self, change: int) -> None:
        """Add `change` to this thread's depth, and set or restore the limit if that is due."""
        with self._lock:
            # threadpoolctl ignores every thread but the first that set a limit, until that one is
            # cleared. Tasks come and go on any thread, and the user's own must work afterwards.
            OpenBLASController.clear_controlling_thread(force=True)

            thread = threading.get_ident()
            old_depth = self._depths.pop(thread, 0)
            new_depth = old_depth + change
            if new_depth:
                self._depths[thread] = new_depth

            if new_depth and not old_depth:
                # Every thread sets the limit as it enters, since some libraries keep one for each.
                limit = self._blas_libraries.limit(limits=1)
                if self._first_limit is None:
                    self._first_limit = limit
            elif self._first_limit is not None and not self._depths:
                self._first_limit.restore_original_limits()
                self._first_limit = None

            OpenBLASController.clear_controlling_thread()


one_blas_thread = _OneBlasThread()
_settings_lock = threading.RLock()
# In a thread of `map_in_threads`, its attribute `interrupted` is an event that Ctrl-C sets.
_pool_thread = threading.local()


def call_with_one_blas_thread(function: Callable[..., T], *arguments: object) -> T:
    """Call the function with BLAS limited to one thread, as it is in every task."""
    with one_blas_thread:
        return function(*arguments)


@contextmanager
def driver_threads(order: int) -> Iterator[None]:
    """Give BLAS the number of threads that suits work on `order`×`order` matrices on the driver.

    That is one thread for small matrices, and for large ones as many as the user allows.
    """
    if order < _MIN_ORDER_FOR_BLAS_THREADS:
        with one_blas_thread:
            yield
    elif _LIMITED_BY_CLUSTER:
        with (
            one_blas_thread.lifted(),
            ThreadpoolController().select(user_api="blas").limit(limits=N_CORES),
        ):
            yield
    else:
        with one_blas_thread.lifted():
            yield


def n_task_threads() -> int:
    """Return the threads that run tasks without a cluster: Dask's `num_workers`, or every core."""
    if "dask" not in sys.modules and "DASK_NUM_WORKERS" not in os.environ:
        return N_CORES
    import dask

    if dask.config.get("scheduler", None) in _SERIAL_SCHEDULERS:
        return 1
    return dask.config.get("num_workers", None) or N_CORES


def map_in_threads(
    function: Callable[[Item], T], items: Iterable[Item], n_threads: int = N_DRIVER_THREADS
) -> list[T]:
    """Return `[function(item) for item in items]`, computed by threads of this process.

    Each call has one BLAS thread. Python delivers Ctrl-C only to the main thread, so a function
    that runs for long should call `raise_if_interrupted` now and then.
    """
    # A nested call shares the event of the outermost one, which is the one that sees the interrupt.
    interrupted = getattr(_pool_thread, "interrupted", None) or threading.Event()

    def run_item(item: Item) -> T:
        _pool_thread.interrupted = interrupted
        raise_if_interrupted()
        with one_blas_thread:
            return function(item)

    with ThreadPoolExecutor(n_threads) as pool:
        try:
            return list(pool.map(run_item, items))
        except KeyboardInterrupt:
            interrupted.set()
            raise


def raise_if_interrupted() -> None:
    """Raise KeyboardInterrupt in a thread of `map_in_threads` whose caller was interrupted."""
    if hasattr(_pool_thread, "interrupted") and _pool_thread.interrupted.is_set():
        raise KeyboardInterrupt


@contextmanager
def dask_settings(settings: Mapping[str, object]) -> Iterator[None]:
    """Change Dask's global configuration until exit.

    Only one thread does so at a time, since two would each restore the other's temporary values.
    """
    import dask

    with _settings_lock, dask.config.set(settings):
        yield


def _reset_after_fork() -> None:
    """Drop the parent's thread pools and locks, on which a forked child would wait for ever."""
    global _settings_lock
    if "dask.threaded" in sys.modules:
        import dask.threaded

        dask.threaded.default_pool = None
        dask.threaded.pools_lock = threading.Lock()
        dask.threaded.pools.clear()
    one_blas_thread.forget_other_threads()
    _settings_lock = threading.RLock()


# Windows cannot fork.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
