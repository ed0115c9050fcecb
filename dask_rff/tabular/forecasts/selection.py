"""Choosing how one output is forecast: its scaling, season, rates, effects and error model.

The backtests of `backtest.py` decide. Effects and rates depend on each other, so they are fitted in
turn, as in backfitting.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_rff.tabular.forecasts.backtest import Backtest
from dask_rff.tabular.forecasts.clock import Clock
from dask_rff.tabular.forecasts.compiled import N_COLUMNS
from dask_rff.tabular.forecasts.decomposition import SeriesPrior
from dask_rff.tabular.forecasts.effects import EffectsFitter
from dask_rff.tabular.forecasts.error_model import ErrorModel
from dask_rff.tabular.forecasts.panel import Panel
from dask_rff.tabular.forecasts.predictor import NO_EFFECTS, Effects, OutputForecast
from dask_rff.tabular.forecasts.smoothing import Rates, Scaling, States
from dask_rff.utils.arrays import Array

# A season is tried if the usual series has it this often.
_MIN_SEASONS = 2
# Each longer season, and each scaling after the first, must lower the loss by this share.
_MIN_GAIN = 0.01
# The state soaks up a part of any large effect, so sharp ones are fitted again once it has been
# smoothed without them. That is done if they explain this share of the one-step errors' variance.
_SHARE_FOR_SECOND_ROUND = 0.1
# Intervals are calibrated at horizons up to this share of the usual series, or at the clock's.
_CALIBRATED_SHARE = 0.15


class _Candidate(NamedTuple):
    loss: float
    scaling: Scaling
    blank: States
    season_length: int
    rates: Rates
    effects: Effects


@dataclass(frozen=True, eq=False)
class OutputSelector:
    """A panel, and the rows that its effects are fitted on. A shared state has no effects."""

    panel: Panel
    clock: Clock
    effects_fitter: EffectsFitter | None

    @property
    def usual_length(self) -> float:
        """The number of observations in the series of a typical observation."""
        return float(np.median(self.panel.lengths[self.panel.series]))

    def select(self, row_y: Array) -> tuple[OutputForecast, Array]:
        """Return the forecast, with no states yet, and each row's effect from fits without it."""
        panel = self.panel
        y = panel.observed(row_y)
        common_unit = float(np.abs(y).mean()) or 1.0
        backtest = Backtest.of(panel, y, self.clock.horizon)
        best = self._best_candidate(backtest, common_unit)
        _, scaling, blank, season_length, rates, effects = best
        row_effects = np.zeros(len(row_y))
        if self.effects_fitter is not None:
            effects, row_effects = self._with_sharp_effects(self.effects_fitter, best, row_y)
            rates, _ = backtest.best_rates(blank, panel.observed(row_effects), season_length, rates)

        values = blank.scaled(panel.series, y) - panel.observed(row_effects)
        max_horizon = max(self.clock.horizon, int(_CALIBRATED_SHARE * self.usual_length))
        backtest = Backtest.of(panel, y, max_horizon)
        errors = backtest.run(blank, values, backtest.decomposed(values, season_length), rates)
        is_skewed = bool(blank.is_intermittent.mean() > 0.5)
        forecast = OutputForecast(
            scaling=scaling,
            common_unit=common_unit,
            rates=rates,
            prior=SeriesPrior.learn(panel, values, season_length),
            effects=effects,
            errors=ErrorModel.calibrate(errors, rates, self.usual_length, is_skewed=is_skewed),
            states=States(np.empty((0, N_COLUMNS)), np.empty((0, season_length))),
        )
        return forecast, row_effects

    def _best_candidate(self, backtest: Backtest, common_unit: float) -> _Candidate:
        """Choose the season under the first scaling, and then the scaling."""
        lengths = [m for m in self.clock.season_lengths if _MIN_SEASONS * m <= self.usual_length]
        first_scaling, *other_scalings = self._scalings(backtest.y)
        candidates = [
            self._candidate(backtest, first_scaling, common_unit, length, Rates())
            for length in lengths or [1]
        ]
        best = _simplest_good(candidates)
        others = [
            self._candidate(backtest, scaling, common_unit, best.season_length, best.rates)
            for scaling in other_scalings
        ]
        return _simplest_good([best, *others])

    def _scalings(self, y: Array) -> list[Scaling]:
        if self.effects_fitter is None:
            return ["absolute"]
        scalings: list[Scaling] = ["relative"]
        if (self.panel.series_means(y <= 0) == 0).any():
            scalings.insert(0, "log")
        return [*scalings, "absolute"] if self.panel.n_series > 1 else scalings

    def _candidate(
        self, backtest: Backtest, scaling: Scaling, common_unit: float, length: int, rates: Rates
    ) -> _Candidate:
        """Return the best rates for this scaling and season, with linear effects if they help."""
        blank = States.blank(self.panel, backtest.y, scaling, common_unit)
        rates, loss = backtest.best_rates(blank, 0.0, length, rates)
        best = _Candidate(loss, scaling, blank, length, rates, NO_EFFECTS)
        fitter = self.effects_fitter
        # Without their effects the series seemed to need faster rates, so the fit is repeated.
        for _ in range(0 if fitter is None else 2):
            assert fitter is not None
            effects = fitter.linear_effects(blank, backtest.y, best.rates, length)
            if len(effects.coef) == 0:
                break
            observed = self.panel.observed(fitter.values_of(effects))
            rates, loss = backtest.best_rates(blank, observed, length, best.rates)
            if loss < best.loss:
                best = best._replace(loss=loss, rates=rates, effects=effects)
        return best

    def _with_sharp_effects(
        self, fitter: EffectsFitter, candidate: _Candidate, row_y: Array
    ) -> tuple[Effects, Array]:
        """Return the effects with special days and cells, and each row's held-out effect."""
        panel = self.panel
        _, _, blank, season_length, rates, linear_effects = candidate
        linear = fitter.values_of(linear_effects)
        scaled = blank.scaled(panel.series, panel.observed(row_y))
        sharp = np.zeros(len(row_y))
        for _ in range(2):
            values = scaled - panel.observed(linear + sharp)
            decomposition = SeriesPrior.learn(panel, values, season_length).decompose(panel, values)
            _, history = blank.started(decomposition, rates).smoothed(panel, values, rates)
            effects, sharp = fitter.with_sharp_effects(linear_effects, blank, row_y, history, sharp)
            if sharp.var() <= _SHARE_FOR_SECOND_ROUND * history.errors[panel.positions > 0].var():
                break
        return effects, linear + sharp


def _simplest_good(candidates: list[_Candidate]) -> _Candidate:
    """Return the first candidate whose loss is nearly the least."""
    least = min(candidate.loss for candidate in candidates)
    return next(each for each in candidates if each.loss <= (1 + _MIN_GAIN) * least)
