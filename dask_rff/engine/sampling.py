"""Chosen rows, gathered on the driver in one read of the chunks that hold them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from operator import or_

import numpy as np
from dask.task_spec import List, Task

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import Pass, counted, run_pass
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.spans import TaskSize
from dask_rff.inputs.opening import is_lazy, join
from dask_rff.maths.draws import draw_rows
from dask_rff.utils.arrays import Array, Matrix, RowError, finite_numbers, on_host
from dask_rff.utils.keys import task_name


def draw_sample(
    dataset: Dataset, size: int, seed: int, runner: Runner, names: tuple[str, ...] = ("X",)
) -> tuple[Dataset, Rows | None]:
    """The table, counted if rows had to be drawn, and up to `size` of its rows.

    The draw is the one that the table would give without its rows of weight zero.
    """
    if size == 0:
        return dataset, None
    dataset = counted(dataset, runner)
    [rows] = draw_weighted(dataset, [(size, seed)], runner)
    return dataset, take_rows(dataset, rows, runner, names)


def draw_weighted(
    dataset: Dataset, draws: Sequence[tuple[int, int]], runner: Runner
) -> list[Array]:
    """Return the numbers of rows with a weight above zero, for each size and seed.

    The weights alone are read to count those rows, and again if there are others.
    """
    n_rows, weights = dataset.X.shape[0], dataset.sources.get("sample_weight")
    if weights is None:
        return [draw_rows(n_rows, *draw) for draw in draws]
    alone, task_size, runner = Dataset({"sample_weight": weights}), TaskSize.of(1), runner.quieter()
    counts = run_pass(Pass("weights", alone, _count_weighted, or_, task_size, runner))
    *before, total = accumulate(counts.values(), initial=0)
    if total in (0, n_rows):
        return [draw_rows(n_rows, *draw) for draw in draws]
    ranks = [draw_rows(total, *draw) for draw in draws]
    wanted = np.unique(np.concatenate(ranks))
    locate = partial(_locate_weighted, wanted, dict(zip(counts, before, strict=True)))
    rows = run_pass(Pass("weights", alone, locate, np.append, task_size, runner))
    return [rows[np.searchsorted(wanted, own)] for own in ranks]


def _count_weighted(rows: Rows) -> dict[int | None, int]:
    return {rows.start: int(np.count_nonzero(rows.weights_or_ones()))}


def _locate_weighted(ranks: Array, before: dict[int | None, int], rows: Rows) -> Array:
    """Return the numbers of this span's rows that have these ranks among the weighted rows."""
    weighted, own = np.flatnonzero(rows.weights_or_ones()), ranks - before[rows.start]
    return (rows.start or 0) + weighted[own[(own >= 0) & (own < len(weighted))]]


def take_rows(
    dataset: Dataset, rows: Array, runner: Runner, names: tuple[str, ...] = ("X",)
) -> Rows:
    """These rows of X, and of a numeric y if it is named, checked. The table must be counted."""
    taken = gather(Dataset({name: dataset.sources[name] for name in names}), rows, runner)
    return checked_rows(dataset, taken, rows)


def checked_rows(dataset: Dataset, taken: dict[str, Matrix], rows: Array) -> Rows:
    """Encode and check what `gather` took of these rows."""
    with placing_errors(rows):
        X, encode = taken["X"], dataset.encoding
        X = finite_numbers(X, "X", dataset.names) if encode is None else encode(X, rows)
        return Rows(X, finite_numbers(taken["y"], "y") if "y" in taken else None)


@contextmanager
def placing_errors(rows: Array) -> Iterator[None]:
    """Report a bad value among some rows, which have these numbers, at its place in the input."""
    try:
        yield
    except RowError as error:
        raise error.at(f"row {rows[error.row]}") from None


def gather(dataset: Dataset, rows: Array, runner: Runner) -> dict[str, Matrix]:
    """These rows of every source, as they are."""
    lazy = {name: source for name, source in dataset.sources.items() if is_lazy(source)}
    taken = {name: source[rows] for name, source in dataset.sources.items() if name not in lazy}
    return taken | (
        dict(zip(lazy, _read(Dataset(lazy), rows, runner), strict=True)) if lazy else {}
    )


def _read(dataset: Dataset, rows: Array, runner: Runner) -> list[Matrix]:
    if len(rows) == 0:
        return [np.empty((0, *source.shape[1:])) for source in dataset.sources.values()]
    name, (wanted, order) = task_name("sample"), np.unique(rows, return_inverse=True)
    tasks: list[Task] = []
    for part in np.split(wanted, np.searchsorted(wanted, np.cumsum(dataset.lengths))):
        if len(part):
            span = slice(int(part[0]), int(part[-1]) + 1)
            tasks.append(Task((name, len(tasks)), _pick, dataset.read(span), part - span.start))
    graph = dataset.graph([*tasks, Task(name, _stack, List(*(task.ref() for task in tasks)))])
    gathered = runner.run(graph, name, "Sampling", {task.key: None for task in tasks})
    return [values[order] for values in gathered]


def _pick(values: list[Matrix], rows: Array) -> list[Matrix]:
    return [on_host(part[rows]) for part in values]


def _stack(picks: list[list[Matrix]]) -> list[Matrix]:
    return [join(list(parts)) for parts in zip(*picks, strict=True)]
