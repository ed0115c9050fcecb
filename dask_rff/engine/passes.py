"""One pass over the rows: a map-reduce on Dask, with a fixed order of merging.

Each *span* of consecutive rows is summarised by one task into a *partial* result. The partials are
merged up a balanced binary tree whose shape depends only on the number of spans. So floating-point
sums come out the same whichever workers run the tasks, and in whatever order.

Models reach this through `DaskReduction`. `checkpoints/tree.py` runs a `Pass` directly, in order to
store nodes of the tree.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from operator import add
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from dask_rff.engine.cache import Cache
from dask_rff.engine.dataset import Dataset, has_known_length
from dask_rff.engine.rows import UnknownRowNumbers
from dask_rff.engine.runner import Runner
from dask_rff.engine.spans import TaskSize
from dask_rff.engine.threads import call_with_one_blas_thread
from dask_rff.inputs.opening import Source
from dask_rff.utils.arrays import Matrix
from dask_rff.utils.keys import task_name

if TYPE_CHECKING:
    from dask.task_spec import Task, TaskRef
    from dask.typing import Key

T = TypeVar("T")

# A long pass checkpoints only the nodes that cover this many spans or more, so that writing them
# costs little. A heuristic.
_MIN_SPANS_PER_PART = 4
# A short pass checkpoints smaller nodes too, so that it has about this many parts. A heuristic.
_MIN_PARTS = 8


class PartStore(Protocol[T]):
    """Durable storage for nodes of the merge tree, from which an interrupted pass can resume.

    A *part* is the merged result of the spans from `start` up to, but not including, `stop`.
    """

    def finished(self) -> set[tuple[int, int]]:
        """Return `(start, stop)` of each part that can be read."""

    def read(self, start: int, stop: int) -> T:
        """Return a finished part. This runs in a task."""

    def write(self, start: int, stop: int, result: T, /) -> None:
        """Store a part. This runs in a task."""


@dataclass(frozen=True, eq=False)
class Pass(Generic[T]):
    """The description of one pass, whose partials have the type `T`."""

    # Labels the pass in progress bars and on the dashboard.
    name: str
    rows: Dataset | Cache
    # Computes one span's partial: from its `Rows`, or from the items that a `Cache` has for it.
    summarise: Callable[[Any], T]
    # Combines the partials of two neighbouring ranges of rows. It must not modify its arguments.
    merge: Callable[[T, T], T]
    size: TaskSize
    runner: Runner = field(default_factory=Runner)
    # Optionally the same merge in place: it may overwrite its first argument, to save a copy.
    absorb: Callable[[T, T], T] | None = None


def run_pass(plan: Pass[T], parts: PartStore[T] | None = None) -> T:
    """Summarise every span and return the merged result, resuming from any finished `parts`.

    Chunks of unknown length are first tried as they are, to save a read. If they do not line up,
    or a bad value needs its row number, the rows are counted and the pass starts again.
    """
    if isinstance(plan.rows, Cache):
        return _run_over(plan.rows, plan, parts)
    if plan.rows.can_skip_counting:
        with suppress(UnknownRowNumbers):
            return _run_over(plan.rows, plan, parts)
    return _run_over(count_rows(plan.rows, plan.runner), plan, parts)


def _run_over(rows: Dataset | Cache, plan: Pass[T], parts: PartStore[T] | None) -> T:
    """Build the graph of a pass over these rows, and compute the root of its tree."""
    from dask.base import get_scheduler

    # Merging in place is safe only on Dask's default threads, which run each task exactly once.
    # Another scheduler may use a result a second time.
    merge = plan.absorb if plan.absorb and get_scheduler() is None else plan.merge
    graph, leaves, steps = rows.span_tasks(plan.summarise, plan.size, plan.name)
    tasks = merge_tree(leaves, merge, parts)

    # The spans that a finished part covers are not run, so the progress bar leaves them out.
    task_keys = {task.key for task in tasks}
    remaining_steps = {key: n_rows for key, n_rows in steps.items() if key in task_keys}
    root = tasks[-1]
    return plan.runner.run(graph.with_tasks(tasks), root.key, plan.name.title(), remaining_steps)


def count_rows(dataset: Dataset, runner: Runner) -> Dataset:
    """Return the dataset with the length of every chunk known, reading the chunks if necessary."""
    dataset = dataset.with_stored_lengths()
    if dataset.is_counted:
        return dataset

    uncounted = {
        name: source for name, source in dataset.sources.items() if not has_known_length(source)
    }
    # Sorted by chunk index first, so that inputs from one table are counted in the same read.
    chunks = sorted(
        (index, name) for name, source in uncounted.items() for index in range(source.numblocks[0])
    )
    chunk_keys = [_first_chunk_key(uncounted[name], index) for index, name in chunks]
    chunk_lengths = _read_chunk_lengths(dataset, chunk_keys, runner)

    lengths_by_input: dict[str, list[int]] = {name: [] for name in uncounted}
    for (_, name), length in zip(chunks, chunk_lengths, strict=True):
        lengths_by_input[name].append(length)
    return dataset.with_lengths(lengths_by_input)


def _first_chunk_key(array: Source, index: int) -> Key:
    """Return the key of the leftmost chunk at this index along the rows of a vector or matrix."""
    return (array.name, index) if array.ndim == 1 else (array.name, index, 0)


def _read_chunk_lengths(dataset: Dataset, chunk_keys: list[Key], runner: Runner) -> tuple[int, ...]:
    """Compute these chunks, and return the number of rows in each."""
    from dask.task_spec import Task, TaskRef

    name = task_name("count")
    leaves = [
        Task((name, index), _length_as_tuple, TaskRef(key)) for index, key in enumerate(chunk_keys)
    ]
    # Adding tuples concatenates them.
    tasks = merge_tree(leaves, add)
    steps = {leaf.key: None for leaf in leaves}
    return runner.run(dataset.graph(tasks), tasks[-1].key, "Counting rows", steps)


def _length_as_tuple(chunk: Matrix) -> tuple[int]:
    return (chunk.shape[0],)


def merge_tree(
    leaves: list[Task], merge: Callable[[T, T], T], parts: PartStore[T] | None = None
) -> list[Task]:
    """Return the tasks of a balanced binary tree over the leaves, in post-order: the root is last.

    With `parts`, a subtree whose result is stored is replaced by a task that reads it, and every
    other subtree that is large enough is followed by a task that stores it.
    """
    from dask.task_spec import Task, TaskRef

    merge_name = task_name("merge")
    read_name = task_name("resume")
    write_name = task_name("checkpoint")
    finished = set() if parts is None else parts.finished()
    min_part_length = min(_MIN_SPANS_PER_PART, len(leaves) // _MIN_PARTS)
    tasks: list[Task] = []

    def append(task: Task) -> TaskRef:
        tasks.append(task)
        return TaskRef(task.key)

    def add_subtree(start: int, stop: int) -> TaskRef:
        """Append the tasks that merge `leaves[start:stop]`, and return a reference to the last."""
        if parts is not None and (start, stop) in finished:
            return append(Task((read_name, start), parts.read, start, stop))

        if stop - start == 1:
            result = append(leaves[start])
        else:
            middle = (start + stop + 1) // 2
            left = add_subtree(start, middle)
            right = add_subtree(middle, stop)
            result = append(
                Task((merge_name, middle), call_with_one_blas_thread, merge, left, right)
            )

        if parts is not None and stop - start >= min_part_length:
            key = (write_name, start, stop)
            result = append(Task(key, _write_part, parts, start, stop, result))
        return result

    add_subtree(0, len(leaves))
    return tasks


def _write_part(parts: PartStore[T], start: int, stop: int, result: T) -> T:
    """Store a node's result and pass it on, so that no merge can modify it before it is written."""
    parts.write(start, stop, result)
    return result
