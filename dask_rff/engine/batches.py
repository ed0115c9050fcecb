"""Splitting a large task graph into batches, which `cluster.py` submits one after another.

A `distributed` scheduler runs no task of a graph until it has ingested all of it, at about four
thousand tasks a second. With batches, the workers start on the first while the rest are built.
The batches hold the same tasks as the whole graph, so the result is bit-for-bit the same.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from dask_rff.engine.graph import Graph, Node, NodesByKey

if TYPE_CHECKING:
    from dask.highlevelgraph import HighLevelGraph
    from dask.typing import Key

# The size of a batch, counting its tasks and their dependencies. A scheduler ingests this many
# within a second.
_BATCH_SIZE = 2048
# Selecting one batch's reads takes a sweep over all reads, so a very large graph gets larger
# batches rather than more of them. A heuristic.
_MAX_BATCHES = 64


@dataclass(frozen=True)
class Batch:
    """Consecutive tasks of a graph, with those of their reads that no earlier batch has."""

    tasks: NodesByKey
    # The keys, of this batch or an earlier one, on which later batches depend.
    needed_later: set[Key]


def in_batches(graph: Graph) -> Iterator[Batch] | None:
    """Return the batches, each built when it is asked for, or None if the graph must stay whole.

    A graph stays whole if it is small, or if distant rows share work, as they do after a shuffle or
    the subtraction of a mean. Each batch would repeat that work.
    """
    from dask.blockwise import optimize_blockwise
    from dask.highlevelgraph import HighLevelGraph

    groups = _split_tasks(graph.tasks)
    if len(groups) == 1:
        return None

    task_keys = {task.key for task in graph.tasks}
    chunk_keys = [key for task in graph.tasks for key in task.dependencies - task_keys]
    # Fusing the reads here saves fusing them again for every batch.
    inputs = optimize_blockwise(graph.inputs or HighLevelGraph({}, {}), keys=chunk_keys)
    if _groups_share_work(groups, inputs, task_keys):
        return None
    return _build_batches(groups, inputs, task_keys)


def _split_tasks(tasks: Sequence[Node]) -> list[list[Node]]:
    """Split the tasks into consecutive groups of about equal size."""
    sizes = [1 + len(task.dependencies) for task in tasks]
    target_size = max(_BATCH_SIZE, sum(sizes) // _MAX_BATCHES)
    groups: list[list[Node]] = [[]]
    group_size = 0
    for task, size in zip(tasks, sizes, strict=True):
        if group_size >= target_size:
            groups.append([])
            group_size = 0
        groups[-1].append(task)
        group_size += size
    return groups


def _groups_share_work(
    groups: list[list[Node]], inputs: HighLevelGraph, task_keys: set[Key]
) -> bool:
    """Whether neighbouring groups depend on a common task of the inputs.

    Each group is represented by its first task that reads any chunk. Those tasks are a whole batch
    apart, so whatever they have in common is shared by distant rows.
    """
    first_reads = []
    for group in groups:
        for task in group:
            chunk_keys = task.dependencies - task_keys
            if chunk_keys:
                first_reads.append(chunk_keys)
                break
    upstream_tasks = (_upstream_task_keys(inputs, chunk_keys) for chunk_keys in first_reads)
    return any(not earlier.isdisjoint(later) for earlier, later in pairwise(upstream_tasks))


def _upstream_task_keys(inputs: HighLevelGraph, chunk_keys: Collection[Key]) -> set[Key]:
    """Return the keys of everything that must be computed for these chunks, without constants."""
    from dask.core import istask

    upstream = inputs.cull(chunk_keys).to_dict()
    return {key for key, node in upstream.items() if istask(node)}


def _build_batches(
    groups: list[list[Node]], inputs: HighLevelGraph, task_keys: set[Key]
) -> Iterator[Batch]:
    """Yield a batch for each group. A chunk that two batches need is read by the first."""
    last_batch_to_use: dict[Key, int] = {}
    for batch_index, group in enumerate(groups):
        for task in group:
            last_batch_to_use.update(dict.fromkeys(task.dependencies, batch_index))

    needed_later: set[Key] = set()
    for batch_index, group in enumerate(groups):
        dependencies = {key for task in group for key in task.dependencies}
        new_chunk_keys = list(dependencies - task_keys - needed_later)
        tasks = _optimised_reads(inputs, new_chunk_keys)
        tasks.update((task.key, task) for task in group)

        available = (*needed_later, *tasks)
        needed_later = {key for key in available if last_batch_to_use.get(key, 0) > batch_index}
        yield Batch(tasks, needed_later)


def _optimised_reads(inputs: HighLevelGraph, chunk_keys: list[Key]) -> NodesByKey:
    """Return the tasks that compute these chunks, fused as Dask would for an array."""
    import dask.array as da

    if not chunk_keys:
        return {}
    reads = inputs.cull(chunk_keys).to_dict()
    return dict(da.optimize(reads, chunk_keys)) if reads else {}
