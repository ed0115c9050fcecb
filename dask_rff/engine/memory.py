"""Predicting the memory of a pass over the rows, before any row is read.

A model states its `MemoryNeeds`, and `plan_budget` sets them against the memory of the workers and
of the driver (the process that calls `fit`). The resulting `Budget` says how many tasks may run at
once, or why the job must be refused. The public `plan` reports the same figures.

Each task processes one *span* of consecutive rows, and returns a *partial* result to be merged.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import psutil

from dask_rff.engine.cluster import TaskMemory, active_client
from dask_rff.engine.dataset import Dataset, row_bytes
from dask_rff.engine.spans import Span, TaskSize
from dask_rff.engine.threads import n_task_threads
from dask_rff.inputs.opening import is_lazy
from dask_rff.utils.arrays import FLOAT64_BYTES

if TYPE_CHECKING:
    from distributed import Client

# The size assumed for a chunk of unknown length, 128 MiB: what Dask recommends for a partition.
_ASSUMED_CHUNK_BYTES = 2**27
# The approximate memory that LLVM adds to a process once it has compiled the first kernel.
_COMPILER_BYTES = 80 * 10**6
# Messages give sizes in decimal units.
_MEGABYTE = 1e6
_GIGABYTE = 1e9


@dataclass(frozen=True)
class MemoryNeeds:
    """What a model needs for one pass, in bytes, apart from the input rows themselves."""

    # One partial result.
    partial: float = 0.0
    # The temporary arrays of one task.
    buffers: float = 0.0
    # The driver's work, such as the solve.
    driver: float = 0.0
    # What a task derives from each row of its span.
    per_row: float = 0.0
    # What every process holds once, which is mainly the feature map.
    shared: float = 0.0


@dataclass(frozen=True)
class Budget:
    """What a pass will hold on the workers and the driver, and whether that fits."""

    task_memory: TaskMemory
    # The number of workers, which is 0 without a cluster.
    n_workers: int
    # The number of tasks that run at once, in the process that runs fewest.
    n_threads: int
    # The bytes that the pass takes in that process.
    worker_bytes: int
    # The bytes of the driver's work.
    driver_bytes: int
    # The peak bytes of the driver, including what it holds already.
    peak_bytes: int
    # If the job cannot run, the reason, such as "needs 20.0 GB on the driver, which has 8.0 GB".
    shortfall: str | None


class _Capacity(NamedTuple):
    """What the processes that run tasks can offer a pass."""

    n_workers: int
    # In the process that runs fewest tasks at once: how many it runs, and its number of threads.
    n_running: int
    n_threads: int
    # The bytes that a process needs in order to run one task, and those that the smallest has.
    required_bytes: float
    available_bytes: float


def free_memory() -> int:
    """Return the machine's or the container's limit in bytes, less what this process holds."""
    from distributed.system import MEMORY_LIMIT

    return MEMORY_LIMIT - psutil.Process().memory_info().rss


def plan_budget(dataset: Dataset, task_size: TaskSize, needs: MemoryNeeds) -> Budget:
    """Return the budget of a pass. As many tasks run at once as fit, and at least one must fit."""
    from distributed.system import MEMORY_LIMIT

    spans = dataset.spans(task_size)
    free_bytes = free_memory()
    client = active_client()
    # At most one partial waits for its neighbour at each level of the binary tree of merges.
    tree_depth = math.ceil(math.log2(len(spans)))
    task_memory = TaskMemory(
        shared=needs.shared,
        waiting=needs.partial * tree_depth,
        inputs=_input_bytes(dataset, spans, needs.per_row),
        work=needs.partial + needs.buffers,
    )
    if client is None:
        capacity = _local_capacity(task_memory, free_bytes, n_spans=len(spans))
    else:
        capacity = _cluster_capacity(task_memory, client)

    shortfall = None
    if needs.driver > free_bytes:
        shortfall = _describe_shortfall(needs.driver, "the driver", free_bytes)
    elif capacity.required_bytes > capacity.available_bytes:
        shortfall = _describe_shortfall(
            capacity.required_bytes, "a worker", capacity.available_bytes
        )

    worker_bytes = int(task_memory.bytes_in_use(capacity.n_running, capacity.n_threads))
    driver_bytes = int(needs.driver)
    added_bytes = _local_peak(driver_bytes, worker_bytes) if client is None else driver_bytes
    return Budget(
        task_memory,
        n_workers=capacity.n_workers,
        n_threads=capacity.n_running,
        worker_bytes=worker_bytes,
        driver_bytes=driver_bytes,
        peak_bytes=MEMORY_LIMIT - free_bytes + added_bytes,
        shortfall=shortfall,
    )


def require_driver_memory(name: str, order: float, matrices: float) -> None:
    """Raise MemoryError unless `matrices` float64 matrices of `order`×`order` fit in this process.

    `name` is the user's argument that sets the order, which the error tells them to lower.
    """
    required_bytes = matrices * FLOAT64_BYTES * order**2
    free_bytes = free_memory()
    if required_bytes > free_bytes:
        shortfall = _describe_shortfall(required_bytes, "the driver", free_bytes)
        raise MemoryError(f"A map with {name}={order:,} {shortfall}. Lower {name}.")


def format_bytes(size: float) -> str:
    """Return a number of bytes as text, such as "375 MB" or "1.5 GB"."""
    if size >= _GIGABYTE:
        return f"{size / _GIGABYTE:,.1f} GB"
    return f"{size / _MEGABYTE:,.0f} MB"


def _local_capacity(task_memory: TaskMemory, free_bytes: int, n_spans: int) -> _Capacity:
    """Return the capacity of this process, which starts only as many threads as have memory."""
    fixed_bytes = task_memory.bytes_in_use(n_running=0, n_threads=0)
    n_that_fit = int((free_bytes - fixed_bytes) // (task_memory.inputs + task_memory.work))
    n_threads = max(1, min(n_task_threads(), n_spans, n_that_fit))
    return _Capacity(
        n_workers=0,
        n_running=n_threads,
        n_threads=n_threads,
        required_bytes=task_memory.bytes_in_use(n_running=1, n_threads=1),
        available_bytes=free_bytes,
    )


def _cluster_capacity(task_memory: TaskMemory, client: Client) -> _Capacity:
    """Return the capacity of the workers. A cluster that has none yet is assumed to be enough."""
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    memory_limits = []
    concurrencies = []
    for worker in workers:
        memory_limit = worker["memory_limit"] or math.inf
        n_threads = worker["nthreads"]
        memory_limits.append(memory_limit)
        concurrencies.append((task_memory.max_running(memory_limit, n_threads), n_threads))
    n_running, n_threads = min(concurrencies, default=(1, 1))
    return _Capacity(
        n_workers=len(workers),
        n_running=n_running,
        n_threads=n_threads,
        required_bytes=task_memory.min_worker_limit,
        available_bytes=min(memory_limits, default=math.inf),
    )


def _local_peak(driver_bytes: int, worker_bytes: int) -> int:
    """Return the most bytes that a job adds to a process which runs the pass and then solves."""
    added_bytes = max(driver_bytes, worker_bytes)
    if "llvmlite.binding" not in sys.modules:
        added_bytes += _COMPILER_BYTES
    return added_bytes


def _input_bytes(dataset: Dataset, spans: Sequence[Span], derived_bytes_per_row: float) -> float:
    """Return the bytes of one task's chunks, its copy of their rows, and what it derives."""
    if not dataset.is_counted:
        return _ASSUMED_CHUNK_BYTES
    longest_span = max(span.stop - span.start for span in spans if isinstance(span, slice))
    # A source in memory is there already, so only Dask arrays count.
    read_bytes = sum(
        row_bytes(source) * (max(source.chunks[0]) + longest_span)
        for source in dataset.sources.values()
        if is_lazy(source)
    )
    return read_bytes + derived_bytes_per_row * longest_span


def _describe_shortfall(required_bytes: float, process: str, available_bytes: float) -> str:
    required = format_bytes(required_bytes)
    return f"needs {required} on {process}, which has {format_bytes(available_bytes)}"
