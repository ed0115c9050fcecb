"""Fitting what the other columns and the calendar add to the series: offers, prices and holidays.

A state absorbs whatever changes slowly, so a regression on its errors alone would miss a lasting
price or the time of year. The linear part is therefore a regression with smoothed errors: every
column is smoothed as y is, and y's one-step errors are regressed on theirs (Harvey 1989, §3.4).
Special days (`special_days.py`), and then trees and grids, fit the errors that are left.
"""

from dataclasses import dataclass, replace

import numpy as np

from dask_rff.engine.threads import map_in_threads, raise_if_interrupted
from dask_rff.fit.losses import Huber, Loss
from dask_rff.tabular.blending import blend
from dask_rff.tabular.cells.axes import Axes, ColumnRoles
from dask_rff.tabular.cells.boosting import BinnedRows, Booster, BoostingParams
from dask_rff.tabular.cells.predictor import MAX_CELLS, Cells
from dask_rff.tabular.cells.refit import RefittedCells
from dask_rff.tabular.columns.codes import CALENDAR_PARTS, CodedEncoding
from dask_rff.tabular.forecasts.clock import DAY, MIN_YEARS, YEAR, Clock
from dask_rff.tabular.forecasts.compiled import UNIT
from dask_rff.tabular.forecasts.decomposition import SeriesPrior
from dask_rff.tabular.forecasts.panel import Panel
from dask_rff.tabular.forecasts.predictor import NO_EFFECTS, Effects
from dask_rff.tabular.forecasts.regression import validated_ridge
from dask_rff.tabular.forecasts.smoothing import NO_CLIP, History, Rates, States
from dask_rff.tabular.forecasts.special_days import effects_at, fit_special_days
from dask_rff.tabular.rows import EncodedRows
from dask_rff.tabular.split import Split
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.utils.arrays import Array

# The time of year has this many harmonics.
_N_HARMONICS = 6
_N_SERIES_HARMONICS = 2
# Each linear column is smoothed by itself, so a wider table leaves the others to the trees.
_MAX_LINEAR_COLUMNS = 60
_MAX_SQUARED_COLUMNS = 10
# A larger error than this many of its series' mean gets less weight, as by Huber's loss.
_HUBER_LIMIT = 2.0
# Every fold is held out once, so that each row has an effect that never saw its period.
_N_FOLDS = 4
_PARAMS = BoostingParams(
    learning_rate=0.15, max_rounds=200, depth=5, max_proposals=4, max_cells=MAX_CELLS // 16
)
_BOOSTING_TIME_SHARE = 0.3
# With fewer periods, folds cannot show that trees help.
_MIN_PERIODS = 12


@dataclass(frozen=True, eq=False)
class EffectsFitter:
    """Encoded rows, and the panel that they make up."""

    encoding: CodedEncoding
    X: Array
    time_column: int
    key_columns: tuple[int, ...]
    clock: Clock
    panel: Panel
    seed: int
    budget: TimeBudget

    @property
    def times(self) -> Array:
        return self.X[:, self.time_column]

    def values_of(self, effects: Effects) -> Array:
        """Return the effect of each row."""
        keys = self.panel.keys[self.panel.series[self.panel.observation_of_row]]
        return effects(self.X, self.times, keys)

    def linear_effects(self, blank: States, y: Array, rates: Rates, season_length: int) -> Effects:
        """Return the ridge regression with smoothed errors, or no effect if it does not help."""
        panel = self.panel
        n_harmonics = _N_HARMONICS if self._has_years and self.clock.period_length <= 7 * DAY else 0
        plain = self._linear_columns()
        squared = [j for j in plain if len(np.unique(self.X[:, j])) > 2][:_MAX_SQUARED_COLUMNS]
        effects = Effects(np.array([*plain, *squared], np.int64), n_harmonics, np.empty(0))
        design = effects.design_matrix(self.X, self.times)
        is_used = panel.positions > 0
        if design.shape[1] == 0 or len(np.unique(panel.periods)) < _MIN_PERIODS:
            return NO_EFFECTS

        linear_rates = replace(rates, clip=NO_CLIP)
        prior = SeriesPrior(0.0, np.zeros(season_length), 1.0)

        def one_step_errors(values: Array) -> Array:
            start = blank.started(prior.decompose(panel, values, is_linear=True), linear_rates)
            return start.smoothed(panel, values, linear_rates)[1].errors * is_used

        response = one_step_errors(blank.scaled(panel.series, y))
        Z = np.transpose([one_step_errors(panel.observed(column)) for column in design.T])
        mean_errors = _floored(panel.series_means(np.abs(response), is_used))[panel.series]
        limits = _HUBER_LIMIT * mean_errors
        weights = limits / np.maximum(np.abs(response), limits) / mean_errors**2
        weights /= weights.sum()
        # The time of year is tested apart, or a strong price would carry it into any model.
        coef = np.zeros(Z.shape[1])
        one_group = np.zeros(len(panel), int)
        for columns in np.split(np.arange(len(coef)), [len(effects.columns)]):
            if len(columns) == 0:
                continue
            residuals = response - Z @ coef
            found = validated_ridge(Z[:, columns], residuals, weights, panel.periods, one_group)
            coef[columns] = 0 if found is None else found[0]
        effects = replace(effects, coef=coef)
        if n_harmonics and panel.n_series > 1:
            # The first harmonics also differ between series, as the seasons do between places.
            waves = Z[:, len(effects.columns) :][:, : 2 * _N_SERIES_HARMONICS]
            series_coef = validated_ridge(
                waves, response - Z @ coef, weights, panel.periods, panel.series
            )
            if series_coef is not None:
                return replace(effects, series_keys=panel.keys, series_coef=series_coef)
        return effects if coef.any() else NO_EFFECTS

    def with_sharp_effects(
        self, linear: Effects, blank: States, y: Array, history: History, earlier: Array
    ) -> tuple[Effects, Array]:
        """Add special days and cells to the linear effects. Also return their held-out values.

        They are fitted to the errors of `history`, plus the `earlier` such effects that the
        smoothing had been spared. Those and `y` have an entry for each row.
        """
        panel = self.panel
        observations = panel.observation_of_row
        series = panel.series[observations]
        scaled = blank.scaled(series, y)
        errors = history.errors[observations] + scaled - panel.observed(scaled)[observations]
        is_used = panel.positions > 0
        mean_errors = _floored(panel.series_means(np.abs(history.errors), is_used))
        weights = panel.row_weights * is_used[observations] / mean_errors[series] ** 2
        periods = panel.periods[observations]
        held_out = np.zeros(len(y))
        if len(np.unique(periods)) < _MIN_PERIODS or not weights.any():
            return linear, held_out

        effects = linear
        targets = errors + earlier
        if self._has_years and self.clock.period_length <= DAY:
            special_days, held_out = fit_special_days(self.times, targets, weights)
            effects = replace(effects, special_days=special_days)
            targets = targets - effects_at(special_days, self.times)

        # Categories are ordered by the size of their series, which no held-out error can affect.
        sizes = np.log(blank.table[series, UNIT])[:, None]
        axes = Axes.learn(self.X, sizes, self._roles())
        if all(self.encoding.sources[axis.column][0] in self._key_inputs for axis in axes.axes):
            # A constant for each series is already its level.
            return effects, held_out
        weights /= weights.mean()
        rows = EncodedRows(self.X, targets[:, None], weights, False, periods, np.arange(len(y)))
        is_out_of_time = self.budget.deadline(_BOOSTING_TIME_SHARE, "the forecast's trees")
        params = _PARAMS._replace(is_out_of_time=is_out_of_time)
        loss = Huber(_HUBER_LIMIT * float(np.median(mean_errors)))
        cells, from_cells = _cross_validated_cells(
            Split.of("time", rows), axes, loss, params, self.seed
        )
        return replace(effects, cells=cells), held_out + from_cells

    @property
    def _has_years(self) -> bool:
        return bool(self.clock.is_calendar and np.ptp(self.times) > MIN_YEARS * YEAR)

    @property
    def _key_inputs(self) -> set[int]:
        return {self.encoding.sources[column][0] for column in self.key_columns}

    def _linear_columns(self) -> Array:
        """Return the encoder's columns, without those of the time and of the series' names."""
        sources = self.encoding.sources
        excluded = {sources[self.time_column][0], *self._key_inputs}
        columns = [j for j in self.encoding.linear_columns() if sources[j][0] not in excluded]
        return np.array(columns[:_MAX_LINEAR_COLUMNS], np.int64)

    def _roles(self) -> ColumnRoles:
        """Return the model's axes, with nothing of the time but its calendar."""
        position, _ = self.encoding.sources[self.time_column]
        recurring = {":weekday", *(f":{part}" for part in CALENDAR_PARTS)}
        if self.clock.in_months:
            recurring = set()
        elif not self._has_years:
            recurring.remove(":calendar day")

        def usable(columns: list[int]) -> list[int]:
            sources = self.encoding.sources
            return [j for j in columns if sources[j][0] != position or sources[j][1] in recurring]

        ranked, ordered, exact, n_kernel_columns = self.encoding.column_roles()
        return ColumnRoles(usable([*ranked]), ordered, usable([*exact]), n_kernel_columns)


def _cross_validated_cells(
    split: Split, axes: Axes, loss: Loss, params: BoostingParams, seed: int
) -> tuple[Cells | None, Array]:
    """Boost in each fold. Return the runs' average if it helps, and each row's held-out value."""
    rows = split.rows
    data = BinnedRows(
        axes, axes(rows.X), rows.Y, rows.weights, loss, split.blocks, raise_if_interrupted
    )
    blocks = range(len(split.blocks))
    folds = [split.held_out_by(list(blocks[first::_N_FOLDS])) for first in range(_N_FOLDS)]
    folds = [fold for fold in folds if fold.blocks]
    zeros = np.zeros_like(rows.Y)
    seeds = (seed + np.arange(len(folds))) % 2**32
    runs = map_in_threads(
        lambda i: Booster(data, zeros, folds[i], params, seeds[i]).advance(), range(len(folds))
    )

    positions = np.concatenate([fold.positions for fold in folds])
    by_chooser = zip(*(run.validation_scores for run in runs), strict=True)
    (_, share), scores = blend(
        [[zeros] * 3, [np.vstack(by_fold) for by_fold in by_chooser]],
        np.concatenate([fold.is_second_half for fold in folds]),
        rows.Y[positions],
        rows.weights[positions],
        loss,
    )
    assert rows.row_numbers is not None
    held_out = scores[rows.row_numbers[positions].argsort(), 0]
    if share == 0:
        return None, held_out
    parts = map_in_threads(
        lambda run: RefittedCells.of_run(data, run, zeros, share / len(runs)), runs
    )
    return RefittedCells.sum_of(data, parts).predictor(), held_out


def _floored(mean_errors: Array) -> Array:
    """Raise the smallest mean errors, so that a nearly constant series does not get all weight."""
    positive = mean_errors[mean_errors > 0]
    return np.maximum(mean_errors, np.median(positive) / 3 if len(positive) else 1.0)
