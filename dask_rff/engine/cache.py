"""Caching what one pass derives from the rows, so that later passes need not read X again.

A *pass* visits every row once, with a task for each *span* of consecutive rows. Iterative solvers
make many passes, and use `cached` to keep each span's encoded rows or features between them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from dask_rff.engine.cluster import active_client, submitted, wait
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.graph import Graph, SpanTasks
from dask_rff.engine.rows import Rows, call_shared
from dask_rff.engine.runner import Runner, progress_bar
from dask_rff.engine.spans import TaskSize
from dask_rff.engine.threads import call_with_one_blas_thread
from dask_rff.storage.scratch import SpilledArray, SpillFile, scratch_file
from dask_rff.utils.keys import task_name

if TYPE_CHECKING:
    from dask.task_spec import DataNode, List
    from distributed import Client, Future

T = TypeVar("T")
# What is cached for one span: a tuple of arrays, and of any other values that go with them.
Entry: TypeAlias = tuple[object, ...]

# Without a cluster, a cache larger than this (256 MiB) goes to a temporary file. A heuristic.
MAX_BYTES_IN_MEMORY = 2**28


@dataclass(frozen=True)
class Cache:
    """The cached entry of each span, in row order. A pass takes it in place of a `Dataset`."""

    # On a cluster, futures of the entries. Otherwise the entries themselves, whose arrays may have
    # been spilled to a file.
    entries: list[DataNode] | list[Future[Entry]]
    # Further items of each span, which `extended` has derived. They follow those of its entry.
    extensions: list[DataNode] | list[Future[Entry]] | None = None
    is_spilled: bool = False

    def span_entries(self) -> list[List]:
        """Return for each span the argument that a task hands to `call_on_entries`."""
        from dask.task_spec import List

        if self.extensions is None:
            return [List(entry) for entry in self.entries]
        return [List(*pair) for pair in zip(self.entries, self.extensions, strict=True)]

    def span_tasks(
        self, function: Callable[[Any], object], task_size: TaskSize | None, step: str
    ) -> SpanTasks:
        """Return a task for each entry, which calls the function on a list of the entry's items.

        This mirrors `Dataset.span_tasks`. `task_size` has no effect, as the spans are fixed.
        """
        from dask.task_spec import DataNode, Task, TaskRef

        name = task_name(step)
        shared_function = DataNode(task_name("map"), partial(call_on_entries, function))
        tasks = [
            Task((name, index), call_shared, TaskRef(shared_function.key), entries)
            for index, entries in enumerate(self.span_entries())
        ]
        return SpanTasks(Graph([shared_function]), tasks, steps={task.key: None for task in tasks})


@contextmanager
def cached(
    dataset: Dataset,
    derive: Callable[[Rows], Entry],
    row_bytes: int,
    size: TaskSize,
    runner: Runner,
    step: str,
) -> Iterator[Cache]:
    """Read the dataset once, and yield a cache of `derive(rows)` for each span.

    The lengths of the dataset's chunks must be known. `row_bytes` is the size of what `derive`
    returns for one row, and `step` names the pass in progress bars and on the dashboard. On exit,
    the temporary file or the workers' memory is freed.
    """
    import dask
    import dask.multiprocessing
    from dask.base import get_scheduler

    client = active_client()
    if client is not None:
        span_tasks = dataset.span_tasks(derive, size, step)
        with _cached_on_workers(client, span_tasks, runner, step) as cache:
            yield cache
        return

    is_spilled = dataset.X.shape[0] * row_bytes > MAX_BYTES_IN_MEMORY
    with ExitStack() as stack:
        if is_spilled:
            spill_file = SpillFile(stack.enter_context(scratch_file()))
            derive = partial(_derive_and_spill, derive, spill_file)
            if get_scheduler() is dask.multiprocessing.get:
                # The file has no name, so other processes cannot open it.
                stack.enter_context(dask.config.set(scheduler="threads"))
        cache = _cache_locally(dataset.span_tasks(derive, size, step), runner, step)
        yield replace(cache, is_spilled=is_spilled)


@contextmanager
def extended(
    cache: Cache, derive: Callable[[list[Any]], Entry], runner: Runner, step: str
) -> Iterator[Cache]:
    """Yield the cache with `derive(items)` as each span's extension, in place of any earlier one.

    `derive` sees that earlier extension. So a value for each row can change from pass to pass,
    while the entries are neither copied nor written again. On exit, the extension is freed.
    """
    client = active_client()
    with ExitStack() as stack:
        if cache.is_spilled:
            spill_file = SpillFile(stack.enter_context(scratch_file()))
            derive = partial(_derive_and_spill, derive, spill_file)
        span_tasks = cache.span_tasks(derive, None, step)
        if client is None:
            derived = _cache_locally(span_tasks, runner, step)
        else:
            derived = stack.enter_context(_cached_on_workers(client, span_tasks, runner, step))
        yield replace(cache, extensions=derived.entries)


@contextmanager
def _cached_on_workers(
    client: Client, span_tasks: SpanTasks, runner: Runner, step: str
) -> Iterator[Cache]:
    """Run the tasks on the cluster, and hold their results there until exit."""
    graph = span_tasks.graph.with_tasks(span_tasks.tasks)
    steps = span_tasks.steps
    with submitted(
        client, graph, keys=list(steps), label=step, steps=steps, shared_bytes=runner.shared_bytes
    ) as futures:
        with progress_bar(runner.progress, step.title(), steps) as on_finished:
            wait(client, futures, on_finished, release=False)
        yield Cache(futures)


def _cache_locally(span_tasks: SpanTasks, runner: Runner, step: str) -> Cache:
    """Run the tasks, and collect their results in this process."""
    from dask.task_spec import DataNode, List, Task

    results = List(*(task.ref() for task in span_tasks.tasks))
    collect = Task(task_name("keep"), list, results)
    graph = span_tasks.graph.with_tasks([*span_tasks.tasks, collect])
    entries = runner.run(graph, collect.key, step.title(), span_tasks.steps)
    return Cache([DataNode(None, entry) for entry in entries])


def _derive_and_spill(derive: Callable[[T], Entry], spill_file: SpillFile, rows: T) -> Entry:
    """Return `derive(rows)` with each non-empty array replaced by its place in the file."""
    return tuple(
        spill_file.write(item) if isinstance(item, np.ndarray) and item.size else item
        for item in derive(rows)
    )


def call_on_entries(function: Callable[[list[Any]], T], entries: list[Entry]) -> T:
    """Call the function on a span's items, after mapping any spilled arrays into memory."""
    stored = [item for entry in entries for item in entry]
    items = [item.read() if isinstance(item, SpilledArray) else item for item in stored]
    return call_with_one_blas_thread(function, items)
