"""A large graph cut into batches, so that workers start on the first while the rest are built.

A scheduler runs no task of a graph until it has taken in all of it, at about four thousand tasks
a second. Batches hold the same tasks as the whole graph, so they change no bit of the result.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import dask.array as da
from dask.blockwise import optimize_blockwise
from dask.core import istask
from dask.highlevelgraph import HighLevelGraph

from dask_rff.engine.graph import Graph

# The size of a batch, in tasks and their dependencies. A scheduler takes it in within a second.
_BATCH_SIZE = 2048
# Picking a batch's reads takes a sweep over all of them, so very large graphs get larger batches.
_MOST_BATCHES = 64


@dataclass(frozen=True)
class Batch:
    """Some tasks of a graph, together with the reads that no earlier batch has."""

    tasks: dict[Any, Any]
    # The keys, of this batch or an earlier one, on which later batches depend.
    needed_later: set[Any]


def in_batches(graph: Graph) -> Iterator[Batch] | None:
    """Return the batches, each built when it is asked for, or None if the graph must stay whole.

    It stays whole if it is small, or if distant rows share work, as they do after a shuffle or
    the subtraction of a mean. Each batch would do that work again.
    """
    groups = _groups(graph.tasks)
    if len(groups) == 1:
        return None
    own = {task.key for task in graph.tasks}
    inputs = graph.inputs or HighLevelGraph({}, {})
    reads = [[task.dependencies - own for task in group] for group in groups]
    inputs = optimize_blockwise(inputs, keys=[key for r in reads for keys in r for key in keys])
    probes = (first for group in reads if (first := next(filter(None, group), None)))
    if any(not a.isdisjoint(b) for a, b in pairwise(_work(inputs, keys) for keys in probes)):
        return None
    return _built(groups, inputs, own)


def _groups(tasks: Sequence[Any]) -> list[list[Any]]:
    """Cut the tasks into consecutive runs of about equal size."""
    sizes = [1 + len(task.dependencies) for task in tasks]
    most = max(_BATCH_SIZE, sum(sizes) // _MOST_BATCHES)
    groups: list[list[Any]] = [[]]
    filled = 0
    for task, size in zip(tasks, sizes, strict=True):
        if filled >= most:
            groups.append([])
            filled = 0
        groups[-1].append(task)
        filled += size
    return groups


def _work(inputs: HighLevelGraph, keys: Collection[Any]) -> set[Any]:
    """Return the keys of all that must be computed for these chunks, leaving out plain values."""
    return {key for key, node in inputs.cull(keys).to_dict().items() if istask(node)}


def _built(groups: list[list[Any]], inputs: HighLevelGraph, own: set[Any]) -> Iterator[Batch]:
    """Build each batch in turn. A chunk that two batches need is read by the first."""
    last_use = {key: n for n, group in enumerate(groups) for t in group for key in t.dependencies}
    needed_later: set[Any] = set()
    for number, group in enumerate(groups):
        reads = list({key for task in group for key in task.dependencies} - own - needed_later)
        tasks = {task.key: task for task in group}
        if culled := reads and inputs.cull(reads).to_dict():
            tasks = {**da.optimize(culled, reads), **tasks}
        needed_later = {key for key in (*needed_later, *tasks) if last_use.get(key, 0) > number}
        yield Batch(tasks, needed_later)
