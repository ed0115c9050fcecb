"""The frozen forecast of a self-tuned model, which scores the rows after its training dates.

Neither a kernel nor a tree extrapolates, and no function of the date knows a series' latest level.
So a forecast is a smoothed *state* (`smoothing.py`), plus a model of the other columns:

| The table has                  | A state for    | The other columns count through             |
|--------------------------------|----------------|---------------------------------------------|
| One row for each series and time | Each series  | `Effects`, fitted to what the states leave  |
| Any other dated rows, or labels | All rows at once | The model's own scores at `reference` dates |

A row of an unknown series gets those scores alone. There are n rows and P outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from dask_rff.tabular.cells.predictor import Cells
from dask_rff.tabular.columns.missing import MISSING_CODE
from dask_rff.tabular.forecasts.clock import YEAR, Clock
from dask_rff.tabular.forecasts.compiled import LEVEL, MEAN_ERROR, PERIOD
from dask_rff.tabular.forecasts.decomposition import SeriesPrior
from dask_rff.tabular.forecasts.error_model import ErrorModel
from dask_rff.tabular.forecasts.keys import positions_among, series_keys
from dask_rff.tabular.forecasts.panel import Panel
from dask_rff.tabular.forecasts.smoothing import Rates, Scaling, States, without_single_values
from dask_rff.tabular.forecasts.special_days import effects_at
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as

# Takes encoded rows to their scores (n×P), with no forecast.
Scorer: TypeAlias = Callable[[Array], Array]

# Under a log link, a forecast of zero is scored as this share of the mean y.
_MIN_RELATIVE_MEAN = 1e-4


@saved_as("forecast_effects", "columns n_harmonics coef series_keys series_coef special_days cells")
@dataclass(frozen=True, eq=False)
class Effects:
    """What the other columns and the calendar add to a series' scaled value."""

    # The linear part has these encoded columns, and then this many pairs of yearly waves. A column
    # that is listed a second time enters as its square, so that a price may act on a curve.
    columns: Array
    n_harmonics: int
    coef: Array
    # The ascending keys of some series, and what each adds to the first harmonics' coefficients.
    series_keys: Array | None = None
    series_coef: Array | None = None
    # The table of `special_days.py`.
    special_days: Array | None = None
    cells: Cells | None = None

    def design_matrix(self, X: Array, times: Array) -> Array:
        angles = np.outer(2 * np.pi * times / YEAR, np.arange(1, self.n_harmonics + 1))
        waves = np.stack([np.cos(angles), np.sin(angles)], axis=2)
        powers = 1 + np.tril(self.columns[:, None] == self.columns, -1).any(axis=1)
        return np.hstack(
            [X[:, self.columns] ** powers, waves.reshape(len(X), 2 * self.n_harmonics)]
        )

    def __call__(self, X: Array, times: Array, keys: Array) -> Array:
        design = self.design_matrix(X, times)
        effects = design @ self.coef
        if self.series_keys is not None and self.series_coef is not None:
            series = positions_among(self.series_keys, keys)
            waves = design[:, len(self.columns) :][:, : self.series_coef.shape[1]]
            effects += np.vecdot(waves, self.series_coef[series]) * (series >= 0)
        if self.special_days is not None:
            effects += effects_at(self.special_days, times)
        if self.cells is not None:
            effects += self.cells(X)[:, 0]
        return effects


NO_EFFECTS = Effects(np.empty(0, np.int64), 0, np.empty(0))


@saved_as("output_forecast", "scaling common_unit rates prior effects errors states")
@dataclass(frozen=True, eq=False)
class OutputForecast:
    """All that forecasts one output."""

    scaling: Scaling
    # The mean absolute value of all series.
    common_unit: float
    rates: Rates
    prior: SeriesPrior
    effects: Effects
    errors: ErrorModel
    states: States

    def states_after(self, panel: Panel, y: Array, effects: Array, known: Array) -> States:
        """Return the states of the panel's series after its observations.

        `known` has each series' row among the present states, or -1 for one that is new.
        """
        is_new = known < 0
        y = np.where(is_new[panel.series], without_single_values(panel, y), y)
        start = States.blank(panel, y, self.scaling, self.common_unit)
        values = start.scaled(panel.series, y) - effects
        start = start.started(self.prior.decompose(panel, values), self.rates)
        start.table[~is_new] = self.states.table[known[~is_new]]
        start.seasons[~is_new] = self.states.seasons[known[~is_new]]
        return start.smoothed(panel, start.scaled(panel.series, y) - effects, self.rates)[0]


class SeriesRows(NamedTuple):
    """All that states need of n rows. Y and the effects are n×P."""

    keys: Array
    periods: Array
    weights: Array
    Y: Array
    effects: Array


class Advance(NamedTuple):
    """The ascending keys of some series, and their new states for each output."""

    keys: Array
    states: list[States]


@saved_as("reference_dates", "columns values")
@dataclass(frozen=True, eq=False)
class ReferenceDates:
    """A few late training dates, as values (dates × columns) of the encoded columns of time."""

    columns: Array
    values: Array

    def moved(self, X: Array, date: int) -> Array:
        X = X.copy()
        X[:, self.columns] = self.values[date]
        return X

    def scores(self, scorer: Scorer, X: Array) -> Array:
        """Return the rows' mean scores at these dates. They keep their weekdays and hours."""
        return np.mean([scorer(self.moved(X, date)) for date in range(len(self.values))], axis=0)


@saved_as(
    "series_forecast",
    "time_column last_time reference clock key_columns has_log_link keys fitted_until outputs",
)
@dataclass(frozen=True, eq=False)
class SeriesForecast:
    """The states of all series, and how encoded rows find theirs."""

    time_column: int
    last_time: float
    reference: ReferenceDates
    clock: Clock
    # The encoded columns that name the series, or None if all rows share one state.
    key_columns: tuple[int, ...] | None
    # Whether the model's scores are the logarithms of its predictions.
    has_log_link: bool
    # Each series' key, ascending, and the last period of it that the model itself was fitted on.
    keys: Array
    fitted_until: Array
    outputs: tuple[OutputForecast, ...]

    @property
    def is_shared(self) -> bool:
        return self.key_columns is None

    def times_of(self, X: Array) -> Array:
        return X[:, self.time_column]

    def keys_of(self, X: Array) -> Array:
        return series_keys(X[:, list(self.key_columns or ())])

    def has_series_state(self, X: Array) -> Array:
        """Return which encoded rows lie after the fitted periods of a series that is known."""
        if self.is_shared:
            return np.zeros(len(X), bool)
        times = self.times_of(X)
        series = positions_among(self.keys, self.keys_of(X))
        is_later = self.clock.periods(times) > self.fitted_until[series]
        return (series >= 0) & is_later & (times != MISSING_CODE)

    def is_future(self, X: Array) -> Array:
        """Return which encoded rows the forecast scores."""
        times = self.times_of(X)
        return ((times > self.last_time) & (times != MISSING_CODE)) | self.has_series_state(X)

    def __call__(self, scorer: Scorer, X: Array) -> Array:
        """Return the scores (n×P) of future rows."""
        if self.is_shared:
            scores = self.reference.scores(scorer, X)
            # Of two classes, only the second has a score of its own.
            scores[:, -len(self.outputs) :] += self._predictions(X)
            return scores
        has_state = self.has_series_state(X)
        scores = np.empty((len(X), len(self.outputs)))
        if has_state.any():
            scores[has_state] = self.as_scores(self._predictions(X[has_state]))
        if not has_state.all():
            scores[~has_state] = self.reference.scores(scorer, X[~has_state])
        return scores

    def as_scores(self, predictions: Array) -> Array:
        """Return the scores (n×P) that stand for these predictions of the series."""
        if not self.has_log_link:
            return predictions
        units = np.array([output.common_unit for output in self.outputs])
        return np.log(np.maximum(predictions, _MIN_RELATIVE_MEAN * units))

    def at_reference_dates(self, X: Array) -> Array:
        """Return a copy of the rows, with the future ones at the latest reference date."""
        return np.where(self.is_future(X)[:, None], self.reference.moved(X, -1), X)

    def quantiles(self, X: Array, output: int, levels: Array) -> Array:
        """Return one output's quantiles (n × levels), for rows that have a state."""
        model = self.outputs[output]
        series, periods, centres = self._scaled_forecasts(X, model)
        horizons = model.states.horizons(series, periods)
        scales = model.states.table[series, MEAN_ERROR] * model.errors.scales(horizons)
        values = centres[:, None] + np.outer(scales, model.errors.at(levels))
        return model.states.unscaled(series[:, None], values)

    def spread_of_series(self, output: int, levels: Array) -> Array:
        """Return these quantiles of the known series' latest levels, in the units of y."""
        states = self.outputs[output].states
        sizes = states.unscaled(np.arange(len(self.keys)), states.table[:, LEVEL])
        # These are the order statistics between which a further series lies with that probability.
        return np.quantile(sizes, levels, method="weibull")

    def is_overtaken(self, X: Array) -> Array:
        """Return which new rows lie before their series' latest period, and so are ignored."""
        if self.is_shared:
            return np.zeros(len(X), bool)
        series = positions_among(self.keys, self.keys_of(X))
        horizons = self.outputs[0].states.horizons(series, self.clock.periods(self.times_of(X)))
        return self.has_series_state(X) & (horizons < 0)

    def series_rows(self, X: Array, Y: Array, weights: Array) -> SeriesRows:
        """Reduce encoded rows, and the values (n×P) that states are to follow."""
        times = self.times_of(X)
        keys = self.keys_of(X)
        effects = np.transpose([output.effects(X, times, keys) for output in self.outputs])
        return SeriesRows(keys, self.clock.periods(times), weights, Y, effects)

    def advance(self, rows: SeriesRows) -> Advance | None:
        """Move the states of the rows' series on. Rows from before a state's period are ignored."""
        series = positions_among(self.keys, rows.keys)
        is_used = series < 0
        known = ~is_used
        states = self.outputs[0].states
        is_used[known] = states.is_later(series[known], rows.periods[known], rows.weights[known])
        if not is_used.any():
            return None
        keys, periods, weights, Y, effects = (array[is_used] for array in rows)
        panel = Panel.of(keys, periods, weights)
        known_series = positions_among(self.keys, panel.keys)
        new_states = [
            output.states_after(panel, panel.observed(y), panel.observed(effect), known_series)
            for output, y, effect in zip(self.outputs, Y.T, effects.T, strict=True)
        ]
        return Advance(panel.keys, new_states)

    def with_advances(self, advances: list[Advance | None], *, were_fitted: bool) -> Self:
        """Return the forecast with these states. `were_fitted` if the model has their rows too."""
        parts = [advance for advance in advances if advance is not None]
        if not parts:
            return self
        # Of equal keys the first is kept, so the present states come last.
        all_keys = np.concatenate([*(part.keys for part in parts), self.keys])
        keys, chosen = np.unique(all_keys, return_index=True)
        outputs = []
        for number, output in enumerate(self.outputs):
            states = States.concatenate([*(part.states[number] for part in parts), output.states])
            outputs.append(replace(output, states=states[chosen]))
        fitted_until = outputs[0].states.table[:, PERIOD].astype(np.int64)
        if not were_fitted:
            fitted_until[:] = np.iinfo(np.int64).min
            fitted_until[keys.searchsorted(self.keys)] = self.fitted_until
        return replace(self, keys=keys, fitted_until=fitted_until, outputs=tuple(outputs))

    def _scaled_forecasts(self, X: Array, model: OutputForecast) -> tuple[Array, Array, Array]:
        """Return the rows' series, their periods, and their forecasts in the series' scales."""
        times = self.times_of(X)
        keys = self.keys_of(X)
        series = positions_among(self.keys, keys)
        periods = self.clock.periods(times)
        centres = model.states.forecast(series, periods, model.rates) + model.effects(
            X, times, keys
        )
        return series, periods, centres

    def _predictions(self, X: Array) -> Array:
        predictions = []
        for model in self.outputs:
            series, _, centres = self._scaled_forecasts(X, model)
            predictions.append(model.states.unscaled(series, centres))
        return np.transpose(predictions)
