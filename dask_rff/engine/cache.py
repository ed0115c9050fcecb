"""What one pass derives from each span, kept for further passes that do not read X again."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import dask
import dask.multiprocessing
import numpy as np
from dask.base import get_scheduler
from dask.task_spec import DataNode, List, Task, TaskRef

from dask_rff.engine.cluster import active_client, submitted, wait
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.graph import Graph, Steps
from dask_rff.engine.passes import with_one_thread
from dask_rff.engine.rows import Rows, call_shared
from dask_rff.engine.runner import Runner, bar
from dask_rff.engine.spans import TaskSize
from dask_rff.storage.scratch import SpilledArray, SpillFile, scratch_file
from dask_rff.utils.keys import task_name

T = TypeVar("T")

# Without a cluster, more than this goes to a temporary file.
MOST_BYTES_IN_MEMORY = 2**28


@dataclass(frozen=True)
class Cache:
    """A tuple for each span: in memory, with its arrays in a file, or as a future on a worker."""

    pieces: list[Any]
    can_be_walked = True

    def leaves(
        self, function: Callable[[Any], Any], size: TaskSize, step: str
    ) -> tuple[Graph, list[Task], Steps]:
        """Return a task that calls the function on each tuple, as `Dataset.leaves` does."""
        name, shared = task_name(step), DataNode(task_name("map"), partial(_call, function))
        tasks = [
            Task((name, index), call_shared, TaskRef(shared.key), piece)
            for index, piece in enumerate(self.pieces)
        ]
        return Graph([shared]), tasks, {task.key: None for task in tasks}


@contextmanager
def cached(
    dataset: Dataset,
    derive: Callable[[Rows], tuple[Any, ...]],
    row_bytes: int,
    size: TaskSize,
    runner: Runner,
    step: str,
) -> Iterator[Cache]:
    """Read a counted dataset once. On leaving, any file is freed and workers are released."""
    client = active_client()
    with ExitStack() as stack:
        if client is None and dataset.X.shape[0] * row_bytes > MOST_BYTES_IN_MEMORY:
            spill_file = SpillFile(stack.enter_context(scratch_file()))
            derive = partial(_spilled, derive, spill_file)
            if get_scheduler() is dask.multiprocessing.get:
                # Other processes cannot open a file that has no name.
                stack.enter_context(dask.config.set(scheduler="threads"))
        graph, leaves, steps = dataset.leaves(derive, size, step)
        if client is None:
            last = Task(task_name("keep"), list, List(*(leaf.ref() for leaf in leaves)))
            pieces = runner.run(graph.with_tasks([*leaves, last]), last.key, step.title(), steps)
            yield Cache([DataNode(None, piece) for piece in pieces])
            return
        with submitted(client, graph.with_tasks(leaves), list(steps), step, steps) as futures:
            with bar(runner.progress, step.title(), steps) as done:
                wait(client, futures, done, release=False)
            yield Cache(futures)


def _spilled(
    derive: Callable[[Rows], tuple[Any, ...]], spill_file: SpillFile, rows: Rows
) -> tuple[Any, ...]:
    return tuple(
        spill_file.write(item) if isinstance(item, np.ndarray) and item.size else item
        for item in derive(rows)
    )


def _call(function: Callable[[Any], T], piece: tuple[Any, ...]) -> T:
    items = [item.read() if isinstance(item, SpilledArray) else item for item in piece]
    return with_one_thread(function, items)
