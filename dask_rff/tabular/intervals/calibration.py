"""Finding the `Noise` of one output, from held-out rows, held-out levels and held-out dates."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import scipy.optimize

from dask_rff.features.nystrom import NystromFeatures
from dask_rff.fit.losses import Poisson
from dask_rff.fit.predictor import Predictor
from dask_rff.numerics.microaggregation import quantile_knots
from dask_rff.numerics.targets import Targets
from dask_rff.tabular.backtests import Tried
from dask_rff.tabular.ensemble import Tuned
from dask_rff.tabular.examples import Examples
from dask_rff.tabular.intervals.predictor import (
    Later,
    Multiples,
    Noise,
    Quantiles,
    Unseen,
    noise_inputs,
)
from dask_rff.tabular.kernel.glm import features_of, fit_smooth
from dask_rff.utils.arrays import Array

_LANDMARKS, _KNOTS, _MOST_ROWS, _N_PERIODS, _N_FOLDS = 256, 64, 30_000, 32, 4
# Drift is measured on three paths, so its variance is that of Student's t with three degrees.
_DOUBT = 3.0
# The floor of a residual's size, as a share of the mean size.
_SMALLEST_SIZE = 0.01


@dataclass(frozen=True, eq=False)
class Calibration:
    tuned: Tuned
    examples: Examples
    backtests: list[Tried]
    # These take standardised responses, and scores, to the units of y.
    observed: Callable[[Array], Array]
    predicted: Callable[[Array], Array]

    def noise(self, output: int, bounds: tuple[float, float]) -> Noise:
        usual = self._usual(output, bounds)
        return replace(usual, strangers=tuple(self._strangers(usual, t) for t in self.backtests))

    def _usual(self, output: int, bounds: tuple[float, float]) -> Noise:
        some = slice(None, None, -(-len(self.tuned.held_out) // _MOST_ROWS))
        rows, predicted = (
            self.tuned.held_out[some],
            self.predicted(self.tuned.scores[some])[:, output],
        )
        factors = 1 / self.tuned.kernel.settings["length_scales"]
        # A few heavy rows must not decide a quantile.
        weights = np.minimum(rows.weights, np.quantile(rows.weights, 0.95))
        weights = weights / weights.mean()
        factors /= np.sqrt((rows.X[:, : len(factors)] * factors).var(axis=0).sum()) or 1.0
        knots = quantile_knots(predicted, _KNOTS)
        residuals = self.observed(rows.Y)[:, output] - predicted
        X = noise_inputs(rows.X, predicted, factors, knots)
        unit = np.average(np.abs(residuals), weights=weights) or 1.0
        # The floor keeps the Poisson loss from chasing zeros, and the cap from chasing outliers.
        sizes = np.abs(residuals[:, None]) / unit + _SMALLEST_SIZE
        sizes = np.minimum(sizes, np.quantile(sizes, 0.99))
        small = NystromFeatures(_LANDMARKS, gamma=0.25, kernel="matern", whiten="damped")
        feature_map = small._spec(X.shape[1]).build(X[np.random.RandomState(0).permutation(len(X))])
        fit = fit_smooth(Z := features_of(feature_map, X), sizes, weights, Poisson(), 1.0)
        left_out = fit.left_out[:, 0].copy()
        # The other rows of a group would give a row's residual away.
        folds = np.zeros(len(Z)) if rows.keys is None else pd.factorize(rows.keys)[0] % _N_FOLDS
        for own in (folds == fold for fold in np.unique(folds) if folds.any()):
            others = fit_smooth(Z[~own], sizes[~own], weights[~own], Poisson(), 1.0)
            left_out[own] = Z[own] @ others.coef[0]
        coef, intercept = fit.coef[:, :-1], fit.coef[:, -1] + np.log(unit)
        model = Predictor.of(
            None, feature_map, coef, intercept, Poisson(), Targets(False), "float64"
        )
        # A row of high leverage can get any left-out score, but no size is below the floor.
        expected = unit * np.maximum(Poisson().mean(left_out), _SMALLEST_SIZE)
        ratios = residuals / expected
        spreads = Multiples.of(ratios, weights), Quantiles.of(ratios, expected, weights)
        return Noise(model, factors, knots, spreads[0], bounds, (), output, spreads[1])

    def _strangers(self, usual: Noise, tried: Tried) -> Unseen | Later:
        (column, rows, scores, cuts, last), own = tried, usual.output
        predicted, values = self.predicted(scores)[:, own], self.examples.X[:, column]
        residuals, sizes = self.observed(rows.Y)[:, own] - predicted, usual.sizes(rows.X, predicted)
        if cuts is None:
            return Unseen(
                column, Unseen.repeated(values), Multiples.of(residuals / sizes, rows.weights)
            )
        ahead = rows.X[:, column] - cuts
        # A normal residual's square is on average π/2 times that of its mean size.
        excess = np.minimum(residuals**2, np.quantile(residuals**2, 0.99)) * 2 / np.pi - sizes**2
        powers, unit = (
            np.vander(ahead / ahead.max(), 3, increasing=True),
            np.abs(excess).max() or 1.0,
        )
        growth = unit * scipy.optimize.nnls(powers, excess / unit)[0]
        ratios = residuals / np.sqrt(sizes**2 + powers @ growth)
        # A few cuts cannot show which way the future will drift.
        multiples = Multiples.of(np.r_[ratios, -ratios], np.tile(rows.weights, 2))
        by_second = growth * [1, _DOUBT, _DOUBT] / ahead.max() ** np.arange(3)
        is_longest = cuts == cuts.min()
        by_second[1] = max(by_second[1], _wandering(ahead[is_longest], residuals[is_longest]))
        return Later(column, last, tuple(by_second.tolist()), multiples)


def _wandering(times: Array, residuals: Array) -> float:
    """Return the variance that the level of the residuals gains in a second, as a random walk.

    A backtest may have ended near its forecast by luck, but its short steps are many.
    """
    width = times.max() / _N_PERIODS
    periods = np.minimum(times // width, _N_PERIODS - 1)
    levels = pd.Series(residuals).groupby(periods).median().reindex(range(_N_PERIODS))
    return float(np.fmax((levels.diff(4).var() - levels.diff(1).var()) / (3 * width), 0))
