"""The one sampling read, which gathers on the driver the rows that any step asks for."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import List, Task

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import counted, merge_tree
from dask_rff.engine.rows import Rows, UnknownRowNumbers, checked_weights
from dask_rff.engine.runner import Runner
from dask_rff.inputs.opening import is_lazy, join
from dask_rff.maths.draws import draw_rows
from dask_rff.utils.arrays import Array, Matrix, RowError, finite_numbers, on_host
from dask_rff.utils.keys import task_name

EVERY_INPUT = ("X", "y", "sample_weight")


@dataclass(frozen=True, eq=False)
class RowDraw:
    """Up to `size` random rows of the inputs in `names`, or else the rows that are `given`.

    A seed draws the same rows for any chunking, and a smaller draw is the start of a larger one.
    They are the rows that the table would give without those of weight zero.
    """

    size: int
    seed: int = 0
    names: tuple[str, ...] = ("X",)
    given: Array | None = None
    # The name by which a step finds its draw again in the sample.
    purpose: str = ""


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows of several draws as they were read, and the dataset that they came from."""

    dataset: Dataset
    draws: Sequence[RowDraw]
    # The row numbers of each seed's largest draw, in the order of the draw.
    drawn: dict[int, Array]
    # The numbers of all rows that were read, ascending, and each input's values in them.
    numbers: Array
    values: dict[str, Matrix]

    def largest(self, purpose: str) -> RowDraw | None:
        own = (draw for draw in self.draws if draw.purpose == purpose)
        return max(own, key=lambda draw: draw.size, default=None)

    def numbers_of(self, draw: RowDraw) -> Array:
        return self.drawn[draw.seed][: draw.size] if draw.given is None else draw.given

    def raw(self, numbers: Array, names: Sequence[str]) -> dict[str, Matrix]:
        """Return these rows of those of these inputs that there are, unchecked."""
        wanted = {name: values for name, values in self.values.items() if name in names}
        if np.array_equal(numbers, self.numbers):
            return wanted
        places = np.searchsorted(self.numbers, numbers)
        return {name: values[places] for name, values in wanted.items()}

    def rows(self, draw: RowDraw) -> Rows:
        """Return a draw's rows as a task would get them: encoded and checked."""
        taken, encode = (
            self.raw(numbers := self.numbers_of(draw), draw.names),
            self.dataset.encoding,
        )
        with placing_errors(numbers):
            X, weights = taken["X"], taken.get("sample_weight")
            X = finite_numbers(X, "X", self.dataset.names) if encode is None else encode(X, numbers)
            return Rows(X, taken.get("y"), None if weights is None else checked_weights(weights))


def draw_sample(dataset: Dataset, draws: Sequence[RowDraw], runner: Runner) -> Sample:
    """Read the rows of all these draws at once. If there are any, the dataset comes out counted."""
    if not draws:
        return Sample(dataset, draws, {}, np.empty(0, int), {})
    random = sorted((draw for draw in draws if draw.given is None), key=lambda draw: draw.size)
    sizes, given = {d.seed: d.size for d in random}, [d.given for d in draws if d.given is not None]
    dataset, drawn, met = _draw(counted(dataset, runner) if given else dataset, sizes, runner)
    numbers = np.unique(np.concatenate([*drawn.values(), *given]))
    names = {name for draw in draws for name in draw.names} & dataset.sources.keys()
    values = {}
    if met is not None and not given:
        places = np.searchsorted(met.numbers, numbers)
        values = {name: met.values[name][places] for name in names & met.values.keys()}
    if others := {name: s for name, s in dataset.sources.items() if name in names - values.keys()}:
        values |= gather(Dataset(others), numbers, runner)
    return Sample(dataset, draws, drawn, numbers, values)


def take_rows(dataset: Dataset, numbers: Array, runner: Runner) -> Rows:
    """Return these rows of X, encoded and checked."""
    draw = RowDraw(len(numbers), given=numbers)
    return draw_sample(dataset, [draw], runner).rows(draw)


@contextmanager
def placing_errors(numbers: Array) -> Iterator[None]:
    """Report a bad value among some rows, which have these numbers, at its place in the input."""
    try:
        yield
    except RowError as error:
        raise error.at(f"row {numbers[error.row]}") from None


def gather(dataset: Dataset, numbers: Array, runner: Runner) -> dict[str, Matrix]:
    """Return these rows of every source of a counted dataset, reading only their chunks."""
    lazy = {name: source for name, source in dataset.sources.items() if is_lazy(source)}
    taken = {name: source[numbers] for name, source in dataset.sources.items() if name not in lazy}
    if not lazy or len(numbers) == 0:
        return taken | {name: np.empty((0, *source.shape[1:])) for name, source in lazy.items()}
    name, (wanted, order) = task_name("sample"), np.unique(numbers, return_inverse=True)
    dataset, tasks = Dataset(lazy), list[Task]()
    for part in np.split(wanted, np.searchsorted(wanted, np.cumsum(dataset.lengths))):
        if len(part):
            span = slice(int(part[0]), int(part[-1]) + 1)
            tasks.append(Task((name, len(tasks)), _pick, dataset.read(span), part - span.start))
    graph = dataset.graph([*tasks, Task(name, _stack, List(*(task.ref() for task in tasks)))])
    gathered = runner.run(graph, name, "Sampling", {task.key: None for task in tasks})
    return taken | {label: values[order] for label, values in zip(lazy, gathered, strict=True)}


def _pick(values: list[Matrix], rows: Array) -> list[Matrix]:
    return [on_host(part[rows]) for part in values]


def _stack(picks: list[list[Matrix]]) -> list[Matrix]:
    return [join(list(parts)) for parts in zip(*picks, strict=True)]


class _Met(NamedTuple):
    """The rows of some consecutive chunks that may yet be drawn."""

    lengths: tuple[int, ...]
    # The rows of weight above zero in these chunks and in all before them.
    n_weighted: int
    # Each kept row's rank among the rows of weight above zero, and its number among all rows.
    ranks: Array
    numbers: Array
    values: dict[str, Matrix]


def _draw(
    dataset: Dataset, sizes: dict[int, int], runner: Runner
) -> tuple[Dataset, dict[int, Array], _Met | None]:
    """Return the counted dataset, each seed's row numbers, and any rows that were read for them."""
    unknown = {name: s for name, s in dataset.sources.items() if math.isnan(s.shape[0])}
    weights = dataset.sources.get("sample_weight")
    is_weighed = weights is None or "sample_weight" in unknown
    if unknown and is_weighed and len({source.numblocks[0] for source in unknown.values()}) == 1:
        with suppress(UnknownRowNumbers):
            met = _walk(Dataset(unknown), sizes, runner)
            dataset = dataset.with_lengths(dict.fromkeys(unknown, met.lengths))
            if met.n_weighted:
                return dataset, _numbers(met, sizes), met
    dataset = counted(dataset, runner)
    if sizes and weights is not None:
        alone = Dataset({"sample_weight": dataset.sources["sample_weight"]})
        if (met := _walk(alone, sizes, runner.quieter())).n_weighted:
            return dataset, _numbers(met, sizes), met
    n_rows = dataset.X.shape[0]
    return dataset, {seed: draw_rows(n_rows, size, seed) for seed, size in sizes.items()}, None


def _numbers(met: _Met, sizes: dict[int, int]) -> dict[int, Array]:
    ranks = {seed: draw_rows(met.n_weighted, size, seed) for seed, size in sizes.items()}
    return {seed: met.numbers[np.searchsorted(met.ranks, own)] for seed, own in ranks.items()}


def _walk(dataset: Dataset, sizes: dict[int, int], runner: Runner) -> _Met:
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
        picks.append(Task((pick, i), _meet, sizes, chunk.ref(), before))
        tasks += [chunk, picks[-1], Task((count, i), _after, chunk.ref(), before)]
        before = tasks[-1].ref()
    own = {task.key for task in picks}
    merges = [task for task in merge_tree(picks, partial(_merge, sizes)) if task.key not in own]
    root = (merges or picks)[-1].key
    return runner.run(dataset.graph([*tasks, *merges]), root, "Sampling", dict.fromkeys(own))


def _chunk(names: tuple[str, ...], values: list[Matrix]) -> dict[str, Matrix]:
    if len({part.shape[0] for part in values}) > 1:
        raise UnknownRowNumbers("The chunks of the inputs differ in length.")
    return dict(zip(names, values, strict=True))


def _weighted(chunk: dict[str, Matrix], start: int) -> tuple[int, Array]:
    """Return the chunk's length, and the places of its rows whose weight is above zero."""
    length = next(iter(chunk.values())).shape[0]
    if "sample_weight" not in chunk:
        return length, np.arange(length)
    try:
        return length, np.flatnonzero(checked_weights(on_host(chunk["sample_weight"])))
    except RowError as error:
        raise error.at(f"row {start + error.row}") from None


def _after(chunk: dict[str, Matrix], before: tuple[int, int]) -> tuple[int, int]:
    length, weighted = _weighted(chunk, before[0])
    return before[0] + length, before[1] + len(weighted)


def _meet(sizes: dict[int, int], chunk: dict[str, Matrix], before: tuple[int, int]) -> _Met:
    length, weighted = _weighted(chunk, before[0])
    ranks = _drawn_ranks(n_weighted := before[1] + len(weighted), sizes)
    places = weighted[(ranks := ranks[ranks >= before[1]]) - before[1]]
    values = {name: on_host(part[places]) for name, part in chunk.items()}
    return _Met((length,), n_weighted, ranks, before[0] + places, values)


def _merge(sizes: dict[int, int], first: _Met, second: _Met) -> _Met:
    kept = np.flatnonzero(np.isin(first.ranks, _drawn_ranks(second.n_weighted, sizes)))
    # An empty chunk may have lost its type.
    parts = {
        name: [part for part in (values[kept], second.values[name]) if part.shape[0]]
        or [values[:0]]
        for name, values in first.values.items()
    }
    return _Met(
        first.lengths + second.lengths,
        second.n_weighted,
        np.append(first.ranks[kept], second.ranks),
        np.append(first.numbers[kept], second.numbers),
        {name: join(own) for name, own in parts.items()},
    )


def _drawn_ranks(n_rows: int, sizes: dict[int, int]) -> Array:
    return np.unique(np.concatenate([draw_rows(n_rows, n, seed) for seed, n in sizes.items()]))
