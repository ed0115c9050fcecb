"""A pass over the rows: a partial result for each span, merged up a fixed binary tree."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from operator import add
from typing import Any, Generic, Protocol, TypeVar

from dask.base import get_scheduler
from dask.task_spec import Task, TaskRef

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.rows import UnknownRowNumbers
from dask_rff.engine.runner import Runner
from dask_rff.engine.spans import TaskSize
from dask_rff.engine.threads import one_blas_thread
from dask_rff.utils.keys import task_name

T = TypeVar("T")

# A long pass keeps only the results of this many spans or more, so that writing costs little.
_SPANS_PER_PART = 4


class PartStore(Protocol):
    """Lasting storage for the result of each run of spans that is a node of the tree."""

    def finished(self) -> set[tuple[int, int]]: ...

    def read(self, start: int, stop: int) -> Any: ...

    def write(self, start: int, stop: int, result: Any, /) -> None: ...


@dataclass(frozen=True, eq=False)
class Pass(Generic[T]):
    """The plan of one pass. `merge` must leave its arguments untouched."""

    name: str
    # A `Dataset`, or the `Cache` of what an earlier pass derived from one.
    rows: Any
    summarise: Callable[[Any], T]
    merge: Callable[[T, T], T]
    size: TaskSize
    runner: Runner = field(default_factory=Runner)
    # The same merge, but free to overwrite its first argument.
    absorb: Callable[[T, T], T] | None = None


def run_pass(plan: Pass[T], parts: PartStore | None = None) -> T:
    """Summarise every span and merge the results, resuming from any `parts` that are finished."""
    # Dask's default threads run each task once, where another scheduler may use a result again.
    merge = plan.absorb if plan.absorb and get_scheduler() is None else plan.merge

    def run(rows: Any) -> T:
        graph, leaves, steps = rows.leaves(plan.summarise, plan.size, plan.name)
        tasks = merge_tree(leaves, merge, parts)
        needed = {task.key for task in tasks}
        steps = {key: n_rows for key, n_rows in steps.items() if key in needed}
        return plan.runner.run(graph.with_tasks(tasks), tasks[-1].key, plan.name.title(), steps)

    if plan.rows.can_be_walked:
        with suppress(UnknownRowNumbers):
            return run(plan.rows)
    return run(counted(plan.rows, plan.runner))


def counted(dataset: Dataset, runner: Runner) -> Dataset:
    """Return the same rows with the length of every chunk known, reading them if need be."""
    if (dataset := dataset.with_stored_lengths()).is_counted:
        return dataset
    name = task_name("count")
    unknown = {label: s for label, s in dataset.sources.items() if math.isnan(s.shape[0])}
    # Chunk by chunk, so that the columns of one table are counted in the same read.
    chunks = sorted((i, label) for label, s in unknown.items() for i in range(s.numblocks[0]))
    keys = ((unknown[label].name, i, 0)[: unknown[label].ndim + 1] for i, label in chunks)
    leaves = [Task((name, number), _length, TaskRef(key)) for number, key in enumerate(keys)]
    tasks, steps = merge_tree(leaves, add), {leaf.key: None for leaf in leaves}
    found = runner.run(dataset.graph(tasks), tasks[-1].key, "Counting rows", steps)
    lengths: dict[str, list[int]] = {label: [] for label in unknown}
    for (_, label), length in zip(chunks, found, strict=True):
        lengths[label].append(length)
    return dataset.with_lengths(lengths)


def _length(chunk: Any) -> tuple[int]:
    return (chunk.shape[0],)


def merge_tree(
    leaves: list[Task], merge: Callable[[T, T], T], parts: PartStore | None = None
) -> list[Task]:
    """Return the leaves that are still needed and the tasks above them, with the root last."""
    merge_name, read_name, write_name = map(task_name, ("merge", "resume", "checkpoint"))
    finished = set() if parts is None else parts.finished()
    shortest_kept = min(_SPANS_PER_PART, len(leaves) // 8)
    tasks: list[Task] = []

    def subtree(start: int, stop: int) -> TaskRef:
        if parts is not None and (start, stop) in finished:
            tasks.append(Task((read_name, start), parts.read, start, stop))
            return TaskRef(tasks[-1].key)
        if stop - start == 1:
            tasks.append(leaves[start])
        else:
            middle = (start + stop + 1) // 2
            halves = subtree(start, middle), subtree(middle, stop)
            tasks.append(Task((merge_name, middle), with_one_thread, merge, *halves))
        if parts is not None and stop - start >= shortest_kept:
            tasks.append(
                Task((write_name, start, stop), _kept, parts, start, stop, tasks[-1].ref())
            )
        return TaskRef(tasks[-1].key)

    subtree(0, len(leaves))
    return tasks


def _kept(parts: PartStore, start: int, stop: int, result: T) -> T:
    parts.write(start, stop, result)
    return result


def with_one_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Call the function with BLAS held to one thread, as it is in every task."""
    with one_blas_thread:
        return function(*arguments)
