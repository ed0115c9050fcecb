"""Counting the rows of a dataset and drawing among them, in one read of its chunks."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from dask.task_spec import Task

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import counted, merge_tree
from dask_rff.engine.rows import UnknownRowNumbers, checked_weights, missing_targets
from dask_rff.engine.runner import Runner
from dask_rff.inputs.opening import is_lazy, join
from dask_rff.numerics.draws import draw_limits, draw_rows
from dask_rff.utils.arrays import Array, Matrix, RowError, dense, on_host
from dask_rff.utils.keys import task_name


class Wish(NamedTuple):
    """The size of each seed's draw, any census, and what is to be done about y."""

    sizes: dict[int, int]
    census: Callable[[Matrix], Any] | None
    # Whether rows without a y are left out, and how many first rows of each class are kept.
    may_lack_y: bool
    per_class: int


class Met(NamedTuple):
    """The rows of some consecutive chunks that may yet be drawn."""

    lengths: tuple[int, ...]
    n_without_y: int
    # The rows that count, in these chunks and in all before them.
    n_used: int
    # Each kept row's rank among the rows that count, and its number among all rows.
    ranks: Array
    numbers: Array
    # The most rows that the table may have, for each of them to be drawn.
    limits: Array
    values: dict[str, Matrix]
    census: Any


def drawn_numbers(
    dataset: Dataset, wish: Wish, runner: Runner
) -> tuple[Dataset, dict[int, Array], Met | None]:
    """Return the counted dataset, each seed's row numbers, and any rows that were read for them."""
    sources, met = dataset.sources, None
    needed = {
        "sample_weight",
        *["X"] * bool(wish.census),
        *["y"] * bool(wish.may_lack_y or wish.per_class),
    } & sources.keys()
    unknown = {name: source for name, source in sources.items() if math.isnan(source.shape[0])}
    if needed <= unknown.keys() and len({source.numblocks[0] for source in unknown.values()}) == 1:
        with suppress(UnknownRowNumbers):
            met = _walk(Dataset(unknown), wish, runner)
            dataset = dataset.with_lengths(dict.fromkeys(unknown, met.lengths))
    dataset = counted(dataset, runner)
    if met is None and wish.sizes and needed:
        # Columns of one table are read together, so there is no saving in leaving any out.
        reads_table = "X" in needed or ("y" in needed and is_lazy(sources["y"]))
        names = [name for name in sources if reads_table or name in needed]
        met = _walk(Dataset({name: dataset.sources[name] for name in names}), wish, runner)
    if met is None or met.n_used == 0:
        n_rows = dataset.X.shape[0]
        return dataset, {seed: draw_rows(n_rows, n, seed) for seed, n in wish.sizes.items()}, None
    ranks = {seed: draw_rows(met.n_used, size, seed) for seed, size in wish.sizes.items()}
    assert all(np.isin(own, met.ranks).all() for own in ranks.values())
    return dataset, {s: met.numbers[np.searchsorted(met.ranks, r)] for s, r in ranks.items()}, met


def _walk(dataset: Dataset, wish: Wish, runner: Runner) -> Met:
    """Count the rows and draw among them in one read.

    A chain of tiny tasks tells each chunk how many rows lie before it. The chunk keeps the rows
    that would be drawn if the table ended with it, since no other can be drawn from a longer one.
    """
    read, count, pick = map(task_name, ("read", "count", "sample"))
    names, stops = tuple(dataset.sources), np.cumsum(dataset.lengths).tolist()
    tasks, picks, before = list[Task](), list[Task](), tuple[Any, ...]([0, 0])
    for i, (length, stop) in enumerate(zip(dataset.lengths, stops, strict=True)):
        if length == 0:
            continue
        span = slice(stop - length, stop) if dataset.is_counted else i
        chunk = Task((read, i), _chunk, names, dataset.read(span))
        picks.append(Task((pick, i), _meet, wish, chunk.ref(), before))
        tasks += [chunk, picks[-1], Task((count, i), _after, wish, chunk.ref(), before)]
        before = tasks[-1].ref()
    own = {task.key for task in picks}
    merges = [task for task in merge_tree(picks, partial(_merge, wish)) if task.key not in own]
    root = (merges or picks)[-1].key
    return runner.run(dataset.graph([*tasks, *merges]), root, "Sampling", dict.fromkeys(own))


def _chunk(names: tuple[str, ...], values: list[Matrix]) -> dict[str, Matrix]:
    if len({part.shape[0] for part in values}) > 1:
        raise UnknownRowNumbers("The chunks of the inputs differ in length.")
    return dict(zip(names, values, strict=True))


def firsts_of_classes(y: Matrix, count: int) -> Array:
    """Return which rows are among the first so many of their class."""
    codes = pd.Series(pd.factorize(dense(y).ravel())[0])
    return codes.groupby(codes).cumcount().to_numpy() < count


def _used(wish: Wish, chunk: dict[str, Matrix], start: int) -> tuple[Array, int]:
    """Return which rows of the chunk count, and how many lack a target."""
    has_y = np.ones(next(iter(chunk.values())).shape[0], bool)
    if wish.may_lack_y:
        has_y = ~missing_targets(chunk["y"])
    try:
        weights = checked_weights(np.where(has_y, on_host(chunk.get("sample_weight", 1.0)), 0))
    except RowError as error:
        raise error.at(f"row {start + error.row}") from None
    return weights > 0, int(np.count_nonzero(~has_y))


def _after(wish: Wish, chunk: dict[str, Matrix], before: tuple[int, int]) -> tuple[int, int]:
    is_used = _used(wish, chunk, before[0])[0]
    return before[0] + len(is_used), before[1] + int(is_used.sum())


def _meet(wish: Wish, chunk: dict[str, Matrix], before: tuple[int, int]) -> Met:
    is_used, n_without_y = _used(wish, chunk, before[0])
    used = np.flatnonzero(is_used)
    n_used = before[1] + len(used)
    limits = np.max(
        [draw_limits(before[1], n_used, n, seed) for seed, n in wish.sizes.items()], axis=0
    )
    is_kept = limits >= n_used
    if wish.per_class:
        is_kept |= firsts_of_classes(chunk["y"][used], wish.per_class)
    places, ranks = used[is_kept], before[1] + np.flatnonzero(is_kept)
    values, census = {name: on_host(part[places]) for name, part in chunk.items()}, None
    if wish.census and len(used):
        census = wish.census(on_host(chunk["X"] if is_used.all() else chunk["X"][used]))
    return Met(
        (len(is_used),),
        n_without_y,
        n_used,
        ranks,
        before[0] + places,
        limits[is_kept],
        values,
        census,
    )


def _merge(wish: Wish, first: Met, second: Met) -> Met:
    is_kept, values = first.limits >= second.n_used, {}
    if wish.per_class:
        is_kept |= firsts_of_classes(first.values["y"], wish.per_class)
    kept = np.flatnonzero(is_kept)
    for name, own in first.values.items():
        # An empty chunk may have lost its type.
        parts = [part for part in (own[kept], second.values[name]) if part.shape[0]]
        values[name] = join(parts or [own[:0]])
    censuses = [met.census for met in (first, second) if met.census]
    return Met(
        first.lengths + second.lengths,
        first.n_without_y + second.n_without_y,
        second.n_used,
        np.append(first.ranks[kept], second.ranks),
        np.append(first.numbers[kept], second.numbers),
        np.append(first.limits[kept], second.limits),
        values,
        reduce(add, censuses) if censuses else None,
    )
