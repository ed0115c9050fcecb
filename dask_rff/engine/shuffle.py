"""A shuffle: sending the rows of a cache to one task for each group that they belong to.

The regional layers of the self-tuning models (`tabular/regions/`) call `map_groups`. A *span* is
the consecutive rows of one entry of the cache.

    count ─► select ─► (on a cluster: regroup ─► piece) ─► the group's task

A first pass counts each group's rows in each span, so that a group with too many can be thinned
before any row moves. Each span then sorts the rows that it keeps by their group. Threads read their
slices of that directly, from a temporary file if the cache is in one. On a cluster each slice
becomes a result of its own, which Dask can move, spill and recompute. A group's rows always arrive
in the order of the table.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from operator import add, getitem
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from dask_rff.engine.cache import Cache, call_on_entries
from dask_rff.engine.cluster import active_client
from dask_rff.engine.graph import Graph
from dask_rff.engine.passes import merge_tree
from dask_rff.engine.runner import Runner
from dask_rff.engine.threads import call_with_one_blas_thread
from dask_rff.numerics.splitter import Splitter
from dask_rff.storage.scratch import SpilledArray, SpillFile, scratch_file
from dask_rff.utils.arrays import Array
from dask_rff.utils.keys import task_name

if TYPE_CHECKING:
    from dask.task_spec import DataNode, Task, TaskRef

T = TypeVar("T")
# Several arrays that each have an entry for every row, along their first axis.
Columns: TypeAlias = Sequence[Array]

# Groups are sorted as 16-bit integers, for which NumPy has a radix sort.
MAX_GROUPS = 2**15 - 1


@dataclass(frozen=True, eq=False)
class Shuffle(Generic[T]):
    """The description of one shuffle, whose tasks return a `T` for each group."""

    # Labels the groups' tasks in progress bars and on the dashboard.
    name: str
    n_groups: int
    # No task gets more rows than this. A larger group is thinned, as `seed` decides.
    max_rows: int
    seed: int
    # Both take the items of a span's entry. They return each row's group, and what is to be sent.
    assign: Callable[[list[Any]], Array]
    columns: Callable[[list[Any]], Columns]
    # Takes a group's number and its rows, of which there may be none.
    process: Callable[[int, Columns], T]


class _SortedSpan(NamedTuple):
    """The rows that a span keeps. Those of group k lie from `bounds[k]` to `bounds[k + 1]`."""

    columns: list[Array | SpilledArray]
    bounds: Array

    def rows_of(self, group: int) -> Columns:
        rows = slice(self.bounds[group], self.bounds[group + 1])
        arrays = (item.read() if isinstance(item, SpilledArray) else item for item in self.columns)
        # A view would keep the file mapped, with far more of its pages than these rows have.
        return [
            np.array(array[rows]) if isinstance(array, np.memmap) else array[rows]
            for array in arrays
        ]


def map_groups(cache: Cache, shuffle: Shuffle[T], runner: Runner) -> list[T]:
    """Return the result of `shuffle.process` for each group."""
    from dask.task_spec import DataNode, List, Task

    if shuffle.n_groups > MAX_GROUPS:
        raise ValueError(f"A shuffle has at most {MAX_GROUPS:,} groups, got {shuffle.n_groups:,}.")
    shared = DataNode(task_name("map"), shuffle)
    counts = _count(cache, shared, runner)
    # A group of too many rows is dealt into folds, of which one is kept.
    n_folds = np.maximum(-(-counts.sum(axis=0) // shuffle.max_rows), 1)
    earlier_counts = counts.cumsum(axis=0) - counts

    with ExitStack() as stack:
        spill_file = SpillFile(stack.enter_context(scratch_file())) if cache.is_spilled else None
        name = task_name("select")
        selections = [
            Task((name, span), _select, shared.ref(), earlier, n_folds, spill_file, entries)
            for span, (earlier, entries) in enumerate(
                zip(earlier_counts, cache.span_entries(), strict=True)
            )
        ]
        if active_client() is None:
            transfers: list[Task] = []
            spans = [task.ref() for task in selections]
            inputs = [Task(None, _gather, k, List(*spans)) for k in range(shuffle.n_groups)]
        else:
            kept_counts = (counts / n_folds).sum(axis=1)
            transfers, inputs = _transfers(selections, kept_counts, shuffle)

        name = task_name(shuffle.name)
        steps = [
            Task((name, group), _process, shared.ref(), group, rows)
            for group, rows in enumerate(inputs)
        ]
        merges = merge_tree(steps, add)
        graph = Graph([shared, *selections, *transfers, *merges])
        step_rows = dict.fromkeys(task.key for task in steps)
        return runner.run(graph, merges[-1].key, shuffle.name.title(), step_rows)


def _count(cache: Cache, shuffle: DataNode, runner: Runner) -> Array:
    """Return the number of rows of each span in each group (spans × groups)."""
    from dask.task_spec import Task

    name = task_name("tally")
    leaves = [
        Task((name, span), _count_span, shuffle.ref(), entries)
        for span, entries in enumerate(cache.span_entries())
    ]
    tasks = merge_tree(leaves, add)
    steps = dict.fromkeys(leaf.key for leaf in leaves)
    return np.array(runner.run(Graph([shuffle, *tasks]), tasks[-1].key, "Counting", steps))


def _transfers(
    selections: list[Task], kept_counts: Array, shuffle: Shuffle[T]
) -> tuple[list[Task], list[Task]]:
    """Return the tasks that cut the spans into pieces, and for each group one that joins its own.

    Neighbouring spans are first joined, up to `max_rows`. So the number of pieces follows from the
    rows that are kept, however many spans there are.
    """
    from dask.task_spec import List, Task

    bundles: list[list[TaskRef]] = []
    room = -1.0
    for task, n_rows in zip(selections, kept_counts, strict=True):
        if n_rows > room:
            bundles.append([])
            room = shuffle.max_rows
        bundles[-1].append(task.ref())
        room -= n_rows

    regroup_name = task_name("regroup")
    piece_name = task_name("piece")
    tasks = []
    pieces_by_group: list[list[TaskRef]] = [[] for _ in range(shuffle.n_groups)]
    for number, bundle in enumerate(bundles):
        regrouped = Task((regroup_name, number), _regroup, shuffle.n_groups, List(*bundle))
        tasks.append(regrouped)
        for group, pieces in enumerate(pieces_by_group):
            piece = Task((piece_name, number, group), getitem, regrouped.ref(), group)
            tasks.append(piece)
            pieces.append(piece.ref())
    return tasks, [Task(None, _concatenate, List(*pieces)) for pieces in pieces_by_group]


def _count_span(shuffle: Shuffle[T], entries: list[Any]) -> list[Array]:
    groups = call_on_entries(shuffle.assign, entries)
    return [np.bincount(groups, minlength=shuffle.n_groups)]


def _select(
    shuffle: Shuffle[T],
    earlier_counts: Array,
    n_folds: Array,
    spill_file: SpillFile | None,
    entries: list[Any],
) -> _SortedSpan:
    """Sort a span's rows by group, and thin each group to one of its `n_folds` folds."""
    groups = call_on_entries(shuffle.assign, entries).astype(np.int16)
    counts = np.bincount(groups, minlength=shuffle.n_groups)
    rows_by_group = np.split(np.argsort(groups, kind="stable"), counts.cumsum()[:-1])
    for group in np.flatnonzero(n_folds > 1):
        # A row's place in its group does not depend on the spans, so neither does the thinning.
        places = earlier_counts[group] + np.arange(counts[group])
        is_kept = Splitter(int(n_folds[group]), shuffle.seed).by_row(places) == 0
        rows_by_group[group] = rows_by_group[group][is_kept]

    kept = np.concatenate(rows_by_group)
    columns: list[Array | SpilledArray] = []
    for array in call_on_entries(shuffle.columns, entries):
        selected = np.asarray(array).take(kept, axis=0)
        columns.append(spill_file.write(selected) if spill_file and selected.size else selected)
    return _SortedSpan(columns, np.cumsum([0, *map(len, rows_by_group)]))


def _gather(group: int, spans: list[_SortedSpan]) -> Columns:
    return _concatenate([span.rows_of(group) for span in spans])


def _regroup(n_groups: int, spans: list[_SortedSpan]) -> list[Columns]:
    return list(map(partial(_gather, spans=spans), range(n_groups)))


def _concatenate(pieces: list[Columns]) -> Columns:
    return [np.concatenate(arrays) for arrays in zip(*pieces, strict=True)]


def _process(shuffle: Shuffle[T], group: int, rows: Columns) -> list[T]:
    return [call_with_one_blas_thread(shuffle.process, group, rows)]
