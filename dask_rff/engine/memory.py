"""What a reduction needs of memory, set against what the workers and the driver have."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import dask
import psutil
from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT

from dask_rff.engine.cluster import TaskMemory, active_client
from dask_rff.engine.dataset import Dataset, row_bytes
from dask_rff.engine.spans import Span, TaskSize
from dask_rff.inputs.opening import is_lazy

# Taken for a chunk of unknown length: the size that Dask recommends for a partition.
_ASSUMED_CHUNK_BYTES = 2**27
# What LLVM takes, once the first kernel has been compiled.
_COMPILER_BYTES = 80 * 10**6


@dataclass(frozen=True)
class MemoryNeeds:
    """Bytes for one partial result, for a task's buffers, and for the driver's work."""

    partial: float = 0.0
    buffers: float = 0.0
    driver: float = 0.0
    # What a task derives from each row of its span.
    per_row: float = 0.0
    # What every process holds once: the map.
    shared: float = 0.0


@dataclass(frozen=True)
class Budget:
    """What a pass will hold on the workers and the driver, and whether that fits."""

    load: TaskMemory
    # 0 without a cluster.
    workers: int
    # Tasks at once, and their bytes, in the process that runs fewest.
    threads: int
    worker: int
    driver: int
    # The calling process at its largest, with what it holds already.
    peak: int
    # Why the job cannot run, if it cannot.
    shortfall: str | None


def free_memory() -> int:
    """Return the machine's or the container's limit, less what this process holds."""
    return MEMORY_LIMIT - psutil.Process().memory_info().rss


def budget(dataset: Dataset, task_size: TaskSize, needs: MemoryNeeds) -> Budget:
    """Return the budget of a pass. As many tasks run at once as fit, and one must always fit."""
    spans, free, client = dataset.spans(task_size), free_memory(), active_client()
    load = TaskMemory(
        shared=needs.shared,
        waiting=needs.partial * math.ceil(math.log2(len(spans))),
        inputs=_input_bytes(dataset, spans, needs.per_row),
        work=needs.partial + needs.buffers,
    )
    if client is None:
        workers, least = [], load.held(1, 1)
        limit: float = free
        fit = int((free - load.held(0, 0)) // (load.inputs + load.work))
        cores = dask.config.get("num_workers", None) or CPU_COUNT
        running = threads = max(1, min(cores, len(spans), fit))
    else:
        found = client.scheduler_info(n_workers=-1)["workers"].values()
        workers, least = [(w["memory_limit"], w["nthreads"]) for w in found], load.least_limit
        limit = min((memory or math.inf for memory, _ in workers), default=math.inf)
        running, threads = min(((load.at_once(*w), w[1]) for w in workers), default=(1, 1))
    shortfall = None
    if needs.driver > free:
        shortfall = _shortfall(needs.driver, "the driver", free)
    elif least > limit:
        shortfall = _shortfall(least, "a worker", limit)
    worker = int(load.held(running, threads))
    peak = MEMORY_LIMIT - free + max(int(needs.driver), worker if client is None else 0)
    peak += _COMPILER_BYTES * (client is None and "llvmlite.binding" not in sys.modules)
    return Budget(load, len(workers), running, worker, int(needs.driver), peak, shortfall)


def require_driver_memory(name: str, order: float, matrices: float) -> None:
    """Refuse the argument `name` if so many square matrices of this order do not fit."""
    need, free = matrices * 8 * order**2, free_memory()
    if need > free:
        shortfall = _shortfall(need, "the driver", free)
        raise MemoryError(f"A map with {name}={order:,} {shortfall}. Lower {name}.")


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"


def _shortfall(need: float, place: str, limit: float) -> str:
    return f"needs {format_bytes(need)} on {place}, which has {format_bytes(limit)}"


def _input_bytes(dataset: Dataset, spans: Sequence[Span], per_row: float) -> float:
    """Return the bytes of the chunks that a task holds, and of its own copy of their rows."""
    if not dataset.is_counted:
        return _ASSUMED_CHUNK_BYTES
    longest = max(span.stop - span.start for span in spans if isinstance(span, slice))
    lazy = [source for source in dataset.sources.values() if is_lazy(source)]
    chunks = sum(row_bytes(source) * (max(source.chunks[0]) + longest) for source in lazy)
    return chunks + per_row * longest
