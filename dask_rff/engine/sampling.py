"""Gathering sampled rows on the driver (the process that calls `fit`).

Several steps of a fit need a sample: fitting the encoder, choosing a bandwidth or landmarks, and
testing the precision. Each describes the rows that it needs as a `RowDraw`. `draw_sample` reads the
union of all draws at once, and each step then takes its own rows from the resulting `Sample`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import count_rows, merge_tree
from dask_rff.engine.rows import Rows, checked_weights
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling_scan import (
    Candidates,
    ScanRequest,
    choose_rows,
    is_among_first_of_class,
)
from dask_rff.inputs.opening import is_lazy, join
from dask_rff.utils.arrays import Array, Matrix, RowError, finite_numbers, on_host
from dask_rff.utils.keys import task_name
from dask_rff.utils.warning import warn

if TYPE_CHECKING:
    from dask.task_spec import Task

# The `names` of a draw that needs the targets and the weights as well as X.
EVERY_INPUT = ("X", "y", "sample_weight")


@dataclass(frozen=True, eq=False)
class RowDraw:
    """A request for up to `size` rows, drawn uniformly without replacement, or for given rows.

    One seed draws the same rows for any chunking, and a smaller draw is a prefix of a larger one.
    Rows of weight zero, and rows without a target where those are allowed, are never drawn: the
    draw is the one that the table would give if they were deleted.
    """

    size: int
    seed: int = 0
    # The inputs to read, among "X", "y", "sample_weight" and "folds".
    names: tuple[str, ...] = ("X",)
    # Row numbers to take in place of a random draw.
    given: Array | None = None
    # A label by which a step finds its draw again, with `Sample.largest`.
    purpose: str = ""
    # A statistic to compute over all rows of X, if the draw leaves some out. It is called on each
    # chunk, and its results are combined with `+`.
    census: Callable[[Matrix], Any] | None = None
    # The first this many rows of each class of y are added to the draw, so that no class is missed.
    per_class: int = 0


def _no_rows() -> Array:
    return np.empty(0, int)


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows of several draws as they were read, neither encoded nor checked."""

    # The dataset that they came from. If there was any draw, its chunk lengths are now known.
    dataset: Dataset
    draws: Sequence[RowDraw]
    # The row numbers of each seed's largest draw, in the order of the draw.
    rows_by_seed: dict[int, Array]
    # The numbers of all rows that were read, ascending.
    row_numbers: Array
    # Each input's values in those rows.
    values: dict[str, Matrix]
    # The result of a draw's `census`, or None if none was taken.
    census: Any = None
    # The numbers of the first rows of each class, for the draws that have `per_class`.
    class_rows: Array = field(default_factory=_no_rows)

    def largest(self, purpose: str) -> RowDraw | None:
        """Return the largest draw with this purpose, or None if there is none."""
        matching = (draw for draw in self.draws if draw.purpose == purpose)
        return max(matching, key=lambda draw: draw.size, default=None)

    def row_numbers_of(self, draw: RowDraw) -> Array:
        """Return a draw's row numbers in the order of the draw, then any that `per_class` adds."""
        row_numbers = draw.given
        if row_numbers is None:
            row_numbers = self.rows_by_seed[draw.seed][: draw.size]
        if not draw.per_class:
            return row_numbers
        return np.append(row_numbers, np.setdiff1d(self.class_rows, row_numbers))

    def raw(self, numbers: Array, names: Sequence[str]) -> dict[str, Matrix]:
        """Return these rows of the named inputs, unchecked. Absent inputs are left out."""
        inputs = {name: values for name, values in self.values.items() if name in names}
        if np.array_equal(numbers, self.row_numbers):
            return inputs
        positions = np.searchsorted(self.row_numbers, numbers)
        return {name: values[positions] for name, values in inputs.items()}

    def rows(self, draw: RowDraw) -> Rows:
        """Return a draw's rows as a task would get them: encoded and checked."""
        row_numbers = self.row_numbers_of(draw)
        inputs = self.raw(row_numbers, draw.names)
        encoding = self.dataset.encoding
        with locating_row_errors(row_numbers):
            if encoding is None:
                X = finite_numbers(inputs["X"], "X", self.dataset.names)
            else:
                X = encoding(inputs["X"], row_numbers)
            weights = inputs.get("sample_weight")
            if weights is not None:
                weights = checked_weights(weights)
        return Rows(X, inputs.get("y"), weights)


def draw_sample(dataset: Dataset, draws: Sequence[RowDraw], runner: Runner) -> Sample:
    """Read the rows of all these draws at once.

    Unless there are no draws, the sample's dataset also knows the length of every chunk, and
    whether any targets are missing.
    """
    if not draws:
        return Sample(dataset, draws, {}, _no_rows(), {})

    request = _combine_draws(draws, dataset)
    given_rows = [draw.given for draw in draws if draw.given is not None]
    if given_rows:
        dataset = count_rows(dataset, runner)
    dataset, rows_by_seed, candidates = choose_rows(dataset, request, runner)
    dataset = _record_missing_targets(dataset, candidates)

    class_rows = _no_rows()
    if candidates is not None and request.rows_per_class:
        is_first = is_among_first_of_class(candidates.values["y"], request.rows_per_class)
        class_rows = candidates.row_numbers[is_first]
    row_numbers = np.unique(np.concatenate([*rows_by_seed.values(), *given_rows, class_rows]))

    input_names = {name for draw in draws for name in draw.names}
    # A scan keeps the rows that are drawn at random, but not those that are given.
    already_read = None if given_rows else candidates
    values = _read_values(dataset, input_names, row_numbers, already_read, runner)
    census = None if candidates is None else candidates.census
    return Sample(dataset, draws, rows_by_seed, row_numbers, values, census, class_rows)


def take_rows(dataset: Dataset, numbers: Array, runner: Runner) -> Rows:
    """Return the rows of X with these numbers, encoded and checked."""
    draw = RowDraw(len(numbers), given=numbers)
    return draw_sample(dataset, [draw], runner).rows(draw)


@contextmanager
def locating_row_errors(numbers: Array) -> Iterator[None]:
    """Turn a `RowError` in a sample into an error that gives the row's number in the whole input.

    `numbers` holds that number for each row of the sample.
    """
    try:
        yield
    except RowError as error:
        if error.row < len(numbers):
            raise error.at(f"row {numbers[error.row]}") from None
        raise error.at("a row beyond the sample") from None


def gather(dataset: Dataset, row_numbers: Array, runner: Runner) -> dict[str, Matrix]:
    """Return these rows of every input, reading only the chunks that hold them.

    The lengths of the dataset's chunks must be known. The numbers may be in any order.
    """
    lazy_sources = {name: source for name, source in dataset.sources.items() if is_lazy(source)}
    values = {
        name: source[row_numbers]
        for name, source in dataset.sources.items()
        if name not in lazy_sources
    }
    if len(row_numbers) == 0:
        for name, source in lazy_sources.items():
            values[name] = np.empty((0, *source.shape[1:]))
    elif lazy_sources:
        values |= _gather_lazy(Dataset(lazy_sources), row_numbers, runner)
    return values


def _combine_draws(draws: Sequence[RowDraw], dataset: Dataset) -> ScanRequest:
    """Return one request that covers all the draws."""
    # A smaller draw is a prefix of a larger one, so each seed needs only its largest.
    random_draws = [draw for draw in draws if draw.given is None]
    random_draws.sort(key=lambda draw: draw.size)
    sizes_by_seed = {draw.seed: draw.size for draw in random_draws}

    # A draw that takes every row can miss no value and no class, so it needs no help with either.
    partial_draws = [draw for draw in draws if draw.size < (dataset.n_rows or math.inf)]
    return ScanRequest(
        sizes_by_seed,
        census=next((draw.census for draw in partial_draws if draw.census), None),
        skips_missing_y=dataset.allows_missing_y,
        rows_per_class=max((draw.per_class for draw in partial_draws), default=0),
    )


def _record_missing_targets(dataset: Dataset, candidates: Candidates | None) -> Dataset:
    """Return the dataset marked with whether the scan found missing targets, and warn if it did."""
    if candidates is None or candidates.n_missing_y == 0:
        return replace(dataset, has_missing_y=False)
    n_rows = sum(candidates.chunk_lengths)
    warn(f"{candidates.n_missing_y:,} of {n_rows:,} rows have no target, and are left out.")
    return replace(dataset, has_missing_y=True)


def _read_values(
    dataset: Dataset,
    input_names: set[str],
    row_numbers: Array,
    candidates: Candidates | None,
    runner: Runner,
) -> dict[str, Matrix]:
    """Return these rows of the named inputs: from a scan's candidates if possible, or else read."""
    values = {}
    if candidates is not None:
        positions = np.searchsorted(candidates.row_numbers, row_numbers)
        for name in input_names & candidates.values.keys():
            values[name] = candidates.values[name][positions]

    unread_names = input_names - values.keys()
    unread = {name: source for name, source in dataset.sources.items() if name in unread_names}
    if unread:
        values |= gather(Dataset(unread), row_numbers, runner)
    return values


def _gather_lazy(dataset: Dataset, row_numbers: Array, runner: Runner) -> dict[str, Matrix]:
    """Return these rows of a dataset of Dask arrays, with a task for each chunk that has any."""
    from dask.task_spec import Task

    sorted_numbers, requested_order = np.unique(row_numbers, return_inverse=True)
    chunk_stops = np.cumsum(dataset.lengths)
    numbers_by_chunk = np.split(sorted_numbers, np.searchsorted(sorted_numbers, chunk_stops))

    name = task_name("sample")
    leaves: list[Task] = []
    for numbers in numbers_by_chunk:
        if len(numbers) == 0:
            continue
        span = slice(int(numbers[0]), int(numbers[-1]) + 1)
        positions = numbers - span.start
        leaves.append(Task((name, len(leaves)), _take_positions, dataset.read(span), positions))

    tasks = merge_tree(leaves, _concatenate_inputs)
    steps = {leaf.key: None for leaf in leaves}
    gathered = runner.run(dataset.graph(tasks), tasks[-1].key, "Sampling", steps)
    return {
        input_name: values[requested_order]
        for input_name, values in zip(dataset.sources, gathered, strict=True)
    }


def _take_positions(inputs: list[Matrix], positions: Array) -> list[Matrix]:
    return [on_host(values[positions]) for values in inputs]


def _concatenate_inputs(earlier: list[Matrix], later: list[Matrix]) -> list[Matrix]:
    return [join(list(pair)) for pair in zip(earlier, later, strict=True)]
