"""Choosing the rows of a random sample while the rows are counted, in one read of the chunks.

`sampling.py` calls `choose_rows`. If the number of rows is known and every row is eligible, the row
numbers follow from the seed alone. Otherwise the chunks must be scanned. A row is *eligible* if it
has a positive weight and, where targets may be missing, a target. Its *rank* is its position among
the eligible rows, and it is ranks that are drawn.

The scan is a form of reservoir sampling. `draw_rows` has the property that a row which is drawn
from a table is also drawn from any prefix of the table that contains it. So each chunk keeps as
*candidates* only the rows that might be drawn if the table ended with that chunk, and each merge of
neighbouring chunks discards those that the greater length rules out.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from operator import add
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from dask_rff.engine.dataset import Dataset, has_known_length
from dask_rff.engine.passes import count_rows, merge_tree
from dask_rff.engine.rows import UnknownRowNumbers, checked_weights, missing_targets
from dask_rff.engine.runner import Runner
from dask_rff.engine.spans import Span
from dask_rff.inputs.opening import is_lazy, join
from dask_rff.numerics.draws import draw_limits, draw_rows
from dask_rff.utils.arrays import Array, Matrix, RowError, chunk_slices, dense, on_host
from dask_rff.utils.keys import task_name

if TYPE_CHECKING:
    from dask.task_spec import Task, TaskRef


class ScanRequest(NamedTuple):
    """What the scan is to collect."""

    # The number of rows to draw with each seed.
    sizes_by_seed: dict[int, int]
    # Optionally a statistic of all eligible rows of X. Its values for the chunks are joined by `+`.
    census: Callable[[Matrix], Any] | None
    # Whether rows with a missing target are ineligible.
    skips_missing_y: bool
    # The first this many rows of each class of y are candidates too, whether drawn or not.
    rows_per_class: int


class Candidates(NamedTuple):
    """The scan of some consecutive chunks: their counts, and the m rows that may yet be drawn."""

    chunk_lengths: tuple[int, ...]
    n_missing_y: int
    # The number of eligible rows in these chunks and in all chunks before them.
    n_eligible: int
    # For each candidate, its rank among the eligible rows. Shape (m,), ascending.
    ranks: Array
    # For each candidate, its number among all rows. Shape (m,), ascending.
    row_numbers: Array
    # For each candidate, the most eligible rows that a table can have and still draw it.
    max_table_sizes: Array
    # The candidates' m rows of each input that was scanned.
    values: dict[str, Matrix]
    # The census of these chunks, or None if there is none.
    census: Any


class ChosenRows(NamedTuple):
    """The result of `choose_rows`."""

    # The dataset, with the length of every chunk known.
    dataset: Dataset
    # The row numbers that each seed draws, in the order of the draw.
    rows_by_seed: dict[int, Array]
    # If the chunks were scanned, what the scan kept. It includes every drawn row.
    candidates: Candidates | None


class _Offset(NamedTuple):
    """How many rows, and how many eligible rows, come before a chunk."""

    n_rows: int
    n_eligible: int


def choose_rows(dataset: Dataset, request: ScanRequest, runner: Runner) -> ChosenRows:
    """Count the dataset's rows and draw among the eligible ones, with as few reads as possible."""
    needed_inputs = _inputs_to_scan(dataset, request)
    uncounted = {
        name: source for name, source in dataset.sources.items() if not has_known_length(source)
    }
    chunk_counts = {source.numblocks[0] for source in uncounted.values()}

    candidates = None
    if needed_inputs <= uncounted.keys() and len(chunk_counts) == 1:
        # These inputs must be read anyway to count them, so try to draw in the same read. That
        # fails if their chunks turn out not to line up.
        with suppress(UnknownRowNumbers):
            candidates = _scan(Dataset(uncounted), request, runner)
            dataset = dataset.with_lengths(dict.fromkeys(uncounted, candidates.chunk_lengths))
    dataset = count_rows(dataset, runner)
    if candidates is None and request.sizes_by_seed and needed_inputs:
        candidates = _scan(_dataset_to_scan(dataset, needed_inputs), request, runner)

    if candidates is None or candidates.n_eligible == 0:
        n_rows = dataset.X.shape[0]
        rows_by_seed = {
            seed: draw_rows(n_rows, size, seed) for seed, size in request.sizes_by_seed.items()
        }
        return ChosenRows(dataset, rows_by_seed, candidates=None)

    rows_by_seed = {
        seed: _draw_from_candidates(candidates, size, seed)
        for seed, size in request.sizes_by_seed.items()
    }
    return ChosenRows(dataset, rows_by_seed, candidates)


def is_among_first_of_class(y: Matrix, rows_per_class: int) -> Array:
    """Return a boolean mask of the first `rows_per_class` rows of each class in y."""
    class_codes = pd.Series(pd.factorize(dense(y).ravel())[0])
    position_in_class = class_codes.groupby(class_codes).cumcount().to_numpy()
    return position_in_class < rows_per_class


def _inputs_to_scan(dataset: Dataset, request: ScanRequest) -> set[str]:
    """Return the names of the inputs in which every row must be looked at."""
    names = {"sample_weight"}
    if request.census:
        names.add("X")
    if request.skips_missing_y or request.rows_per_class:
        names.add("y")
    return names & dataset.sources.keys()


def _dataset_to_scan(dataset: Dataset, needed_inputs: set[str]) -> Dataset:
    """Return the needed inputs, or all of them if the scan is likely to read the table anyway.

    The columns of one table are read together, so leaving some out would save nothing.
    """
    reads_table = "X" in needed_inputs or ("y" in needed_inputs and is_lazy(dataset.sources["y"]))
    sources = {
        name: source
        for name, source in dataset.sources.items()
        if reads_table or name in needed_inputs
    }
    return Dataset(sources)


def _draw_from_candidates(candidates: Candidates, size: int, seed: int) -> Array:
    """Return the row numbers of a draw among all eligible rows, in the order of the draw."""
    ranks = draw_rows(candidates.n_eligible, size, seed)
    # The bound in `draw_limits` is probabilistic, though it practically never fails.
    assert np.isin(ranks, candidates.ranks).all()
    return candidates.row_numbers[np.searchsorted(candidates.ranks, ranks)]


def _scan(dataset: Dataset, request: ScanRequest, runner: Runner) -> Candidates:
    """Read every chunk once, and return the counts and candidates of the whole dataset.

    Each chunk has three tasks. One reads it, one selects its candidates, and one adds its counts to
    a running total. That chain of totals tells each chunk the number and rank of its first row.
    """
    from dask.task_spec import Task, TaskRef

    read_name = task_name("read")
    count_name = task_name("count")
    select_name = task_name("sample")
    input_names = tuple(dataset.sources)

    tasks: list[Task] = []
    selections: list[Task] = []
    offset: _Offset | TaskRef = _Offset(n_rows=0, n_eligible=0)
    for index, span in _non_empty_chunks(dataset).items():
        read = Task((read_name, index), _name_inputs, input_names, dataset.read(span))
        select = Task((select_name, index), _select_candidates, request, read.ref(), offset)
        count = Task((count_name, index), _offset_after, request, read.ref(), offset)
        tasks += [read, select, count]
        selections.append(select)
        offset = TaskRef(count.key)

    steps = {task.key: None for task in selections}
    tree = merge_tree(selections, partial(_merge_candidates, request))
    tasks += [task for task in tree if task.key not in steps]
    return runner.run(dataset.graph(tasks), tree[-1].key, "Sampling", steps)


def _non_empty_chunks(dataset: Dataset) -> dict[int, Span]:
    """Return the span of each chunk by its index, leaving out chunks that are known to be empty."""
    lengths = dataset.lengths
    spans = chunk_slices(lengths) if dataset.is_counted else range(len(lengths))
    return {index: spans[index] for index, length in enumerate(lengths) if length != 0}


def _name_inputs(input_names: tuple[str, ...], values: list[Matrix]) -> dict[str, Matrix]:
    """Return one chunk of each input by name, after checking that they have the same length."""
    if len({input_values.shape[0] for input_values in values}) > 1:
        raise UnknownRowNumbers("The chunks of the inputs differ in length.")
    return dict(zip(input_names, values, strict=True))


def _eligible_rows(
    request: ScanRequest, chunk: dict[str, Matrix], first_row: int
) -> tuple[Array, int]:
    """Return a boolean mask of the chunk's eligible rows, and the number that lack a target."""
    if request.skips_missing_y:
        has_target = ~missing_targets(chunk["y"])
    else:
        n_rows = next(iter(chunk.values())).shape[0]
        has_target = np.ones(n_rows, bool)

    # The weight of a row without a target may be missing too, so it is replaced before the check.
    weights = np.where(has_target, on_host(chunk.get("sample_weight", 1.0)), 0)
    try:
        weights = checked_weights(weights)
    except RowError as error:
        raise error.at(f"row {first_row + error.row}") from None
    return weights > 0, int(np.count_nonzero(~has_target))


def _offset_after(request: ScanRequest, chunk: dict[str, Matrix], offset: _Offset) -> _Offset:
    """Return the offset of the next chunk, given this chunk and its own offset."""
    is_eligible, _ = _eligible_rows(request, chunk, offset.n_rows)
    return _Offset(
        n_rows=offset.n_rows + len(is_eligible),
        n_eligible=offset.n_eligible + int(is_eligible.sum()),
    )


def _select_candidates(
    request: ScanRequest, chunk: dict[str, Matrix], offset: _Offset
) -> Candidates:
    """Return the rows of one chunk that might be drawn if the table ended with it."""
    is_eligible, n_missing_y = _eligible_rows(request, chunk, offset.n_rows)
    eligible_positions = np.flatnonzero(is_eligible)
    first_rank = offset.n_eligible
    n_eligible = first_rank + len(eligible_positions)

    # A row stays a candidate for as long as any of the seeds might draw it.
    max_table_sizes = np.max(
        [
            draw_limits(first_rank, n_eligible, size, seed)
            for seed, size in request.sizes_by_seed.items()
        ],
        axis=0,
    )
    is_candidate = max_table_sizes >= n_eligible
    if request.rows_per_class:
        is_candidate |= is_among_first_of_class(
            chunk["y"][eligible_positions], request.rows_per_class
        )
    positions = eligible_positions[is_candidate]

    census = None
    if request.census and len(eligible_positions):
        X = chunk["X"]
        census = request.census(on_host(X if is_eligible.all() else X[eligible_positions]))

    return Candidates(
        chunk_lengths=(len(is_eligible),),
        n_missing_y=n_missing_y,
        n_eligible=n_eligible,
        ranks=first_rank + np.flatnonzero(is_candidate),
        row_numbers=offset.n_rows + positions,
        max_table_sizes=max_table_sizes[is_candidate],
        values={name: on_host(values[positions]) for name, values in chunk.items()},
        census=census,
    )


def _merge_candidates(request: ScanRequest, earlier: Candidates, later: Candidates) -> Candidates:
    """Join two neighbouring scans, dropping the earlier rows that the longer table rules out."""
    is_still_candidate = earlier.max_table_sizes >= later.n_eligible
    if request.rows_per_class:
        is_still_candidate |= is_among_first_of_class(earlier.values["y"], request.rows_per_class)
    survivors = np.flatnonzero(is_still_candidate)

    values = {}
    for name, earlier_values in earlier.values.items():
        # An empty chunk may have the wrong dtype, so it is left out of the join.
        parts = [part for part in (earlier_values[survivors], later.values[name]) if part.shape[0]]
        values[name] = join(parts or [earlier_values[:0]])

    censuses = [scan.census for scan in (earlier, later) if scan.census]
    return Candidates(
        chunk_lengths=earlier.chunk_lengths + later.chunk_lengths,
        n_missing_y=earlier.n_missing_y + later.n_missing_y,
        n_eligible=later.n_eligible,
        ranks=np.append(earlier.ranks[survivors], later.ranks),
        row_numbers=np.append(earlier.row_numbers[survivors], later.row_numbers),
        max_table_sizes=np.append(earlier.max_table_sizes[survivors], later.max_table_sizes),
        values=values,
        census=reduce(add, censuses) if censuses else None,
    )
