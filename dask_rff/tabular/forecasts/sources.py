"""Where a forecast gets its rows: from memory, or by passes over a table that is longer.

Rates are chosen on a few whole series, which one pass collects. The states of all series then come
from a second, which shuffles the rows by their series. So no process holds more than a part.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Any, Self

import numpy as np

from dask_rff.engine.cache import cached
from dask_rff.engine.memory import MemoryNeeds, plan_budget
from dask_rff.engine.reduction import DaskReduction
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.shuffle import MAX_GROUPS, Columns, Shuffle, map_groups
from dask_rff.engine.spans import TaskSize
from dask_rff.fit.job import Job
from dask_rff.numerics.splitter import Splitter
from dask_rff.numerics.targets import Targets
from dask_rff.tabular.columns.missing import MISSING_CODE
from dask_rff.tabular.forecasts.clock import is_dated
from dask_rff.tabular.forecasts.keys import series_keys
from dask_rff.tabular.forecasts.predictor import Advance, SeriesForecast, SeriesRows
from dask_rff.tabular.rows import EncodedRows
from dask_rff.tabular.warm_start import WarmStartState
from dask_rff.utils.arrays import Array

# Those two passes each read the table.
N_SERIES_READS = 2
# The documented bounds on what chooses the rates: rows, and series if the table has as many.
_MAX_ROWS = 100_000
_MIN_SERIES = 20
_TASK_SIZE = TaskSize(block_size=1024, min_rows=2**14, max_rows=2**18, max_bytes=2**26)
# A task of the shuffle aims at the first number of rows, and is thinned beyond the second.
_ROWS_PER_GROUP = 2**18
_MAX_ROWS_PER_GROUP = 2**20
_BYTES_PER_GROUP_ROW = 250


@dataclass(frozen=True)
class Window:
    """The rows from the first to the last time, of the series whose key is at most `max_key`."""

    time_column: int
    key_columns: tuple[int, ...]
    first_time: float = -math.inf
    last_time: float = math.inf
    max_key: int = np.iinfo(np.int64).max

    def narrowed(self, sample: EncodedRows, n_rows: int) -> Self:
        """Return a window with few enough of a table's rows, and without its stray dates."""
        times = sample.X[:, self.time_column]
        keys = series_keys(sample.X[:, list(self.key_columns)])
        is_usable = is_dated(times)
        margin = np.ptp(times[is_usable])
        window = replace(self, first_time=times[is_usable].min() - margin / 2)
        window = replace(window, last_time=times[is_usable].max() + margin / 2)
        if n_rows <= _MAX_ROWS:
            return window
        # Keys are hashes, so the smallest are a random choice of the series.
        by_rows = np.quantile(keys, _MAX_ROWS / n_rows, method="lower")
        max_key = max(by_rows, np.unique(keys)[:_MIN_SERIES][-1])
        is_usable &= keys <= max_key
        window = replace(window, max_key=int(max_key))
        kept_share = _MAX_ROWS / (n_rows * max(is_usable.mean(), 1 / n_rows))
        if (max_key == by_rows and kept_share > 0.5) or kept_share >= 1:
            return window
        return replace(window, first_time=float(np.quantile(times[is_usable], 1 - kept_share)))

    def of_all_series(self) -> Self:
        return replace(self, max_key=np.iinfo(np.int64).max)

    def __call__(self, rows: EncodedRows) -> EncodedRows:
        times = rows.X[:, self.time_column]
        keys = series_keys(rows.X[:, list(self.key_columns)])
        is_within = (self.first_time <= times) & (times <= self.last_time) & (times != MISSING_CODE)
        return rows[is_within & (keys <= self.max_key) & (rows.weights > 0)]


@dataclass(frozen=True, eq=False)
class RowSource:
    """A sample of a job's rows, with their transformed targets, which may be all of them."""

    job: Job
    targets: Targets
    state: WarmStartState
    sample: EncodedRows
    has_other_rows: bool

    @property
    def n_rows(self) -> int:
        return int(self.job.dataset.X.shape[0]) if self.has_other_rows else len(self.sample)

    def rows_within(self, window: Window) -> EncodedRows:
        """Return all of the table's rows in this window."""
        if not self.has_other_rows:
            return window(self.sample)
        passes: DaskReduction[EncodedRows]
        passes = DaskReduction(self.job.dataset, _TASK_SIZE, self._runner(), self._reader(window))
        return EncodedRows.concatenate(passes.reduce("series", _listed, add))

    def advances(self, forecast: SeriesForecast, window: Window) -> list[Advance | None]:
        """Return the states of all series after their rows in this window."""
        reduce_rows = partial(
            _series_rows, forecast, self.state.scaling.unit, self.state.scaling.centre
        )
        if not self.has_other_rows:
            return [forecast.advance(reduce_rows(window(self.sample)))]
        n_groups = min(math.ceil(self.n_rows / _ROWS_PER_GROUP), MAX_GROUPS)
        shuffle = Shuffle(
            name="smooth",
            n_groups=n_groups,
            max_rows=_MAX_ROWS_PER_GROUP,
            seed=0,
            assign=partial(_group_of_rows, n_groups),
            columns=tuple,
            process=partial(_advance, forecast),
        )
        derive = partial(_compose, reduce_rows, self._reader(window))
        row_bytes = 8 * (3 + 2 * len(forecast.outputs))
        runner = self._runner()
        with cached(self.job.dataset, derive, row_bytes, _TASK_SIZE, runner, "series") as cache:
            return map_groups(cache, shuffle, runner)

    def _reader(self, window: Window) -> Callable[[Rows], EncodedRows]:
        return partial(_read, self.targets, self.state, window)

    def _runner(self) -> Runner:
        dataset = self.job.dataset
        buffers = _BYTES_PER_GROUP_ROW * min(self.n_rows, 2 * _ROWS_PER_GROUP)
        needs = MemoryNeeds(buffers=buffers, per_row=16 * dataset.width)
        return Runner(self.job.options.progress, plan_budget(dataset, _TASK_SIZE, needs)).quieter()


def _read(targets: Targets, state: WarmStartState, window: Window, span: Rows) -> EncodedRows:
    row_numbers = (span.start or 0) + np.flatnonzero(span.weights_or_ones())
    return window(replace(state.transform_rows(targets, span), row_numbers=row_numbers))


def _series_rows(
    forecast: SeriesForecast, unit: Array | float, centre: Array | float, rows: EncodedRows
) -> SeriesRows:
    return forecast.series_rows(rows.X, rows.Y * unit + centre, rows.weights)


def _compose(
    reduce_rows: Callable[[EncodedRows], SeriesRows],
    read: Callable[[Rows], EncodedRows],
    span: Rows,
) -> tuple[Array, ...]:
    return tuple(reduce_rows(read(span)))


def _listed(rows: EncodedRows) -> list[EncodedRows]:
    return [rows]


def _group_of_rows(n_groups: int, items: list[Any]) -> Array:
    return Splitter(n_groups).by_hash(SeriesRows(*items).keys)


def _advance(forecast: SeriesForecast, group: int, columns: Columns) -> Advance | None:
    return forecast.advance(SeriesRows(*columns))
