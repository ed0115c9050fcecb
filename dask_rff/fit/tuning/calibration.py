"""Finding the `Noise` of a tuned model, from held-out rows, held-out levels and held-out dates."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import scipy.optimize

from dask_rff.engine.threads import in_threads
from dask_rff.fit.tuning.examples import Examples
from dask_rff.fit.tuning.intervals import Later, Multiples, Noise, Unseen, noise_inputs
from dask_rff.fit.tuning.recipe import Recipe, Tuned
from dask_rff.maps.nystrom import NystromFeatures
from dask_rff.maths.targets import Targets
from dask_rff.predictor import Predictor
from dask_rff.solvers.losses import Poisson
from dask_rff.solvers.smooth import features_of, fit_smooth
from dask_rff.utils.arrays import Array

_LANDMARKS, _KNOTS, _MOST_ROWS = 128, 64, 20_000
# A column of so many levels is likely to have new ones. So many such columns, and dates, are tried.
_MANY_LEVELS, _MOST_COLUMNS = 15, 2
# Models are fitted up to these quantiles of a date, and tried on all that follows.
_CUTS = (0.5, 0.65, 0.8)
# Past the dates that its encoder saw, an encoded time moves at about this share of its pace.
_PACE_BEYOND = 0.25
_FEWEST_ROWS, _N_FOLDS = 60, 3


@dataclass(frozen=True, eq=False)
class Calibration:
    recipe: Recipe
    tuned: Tuned
    examples: Examples
    # These take standardised responses, and scores, to the units of y.
    observed: Callable[[Array], Array]
    predicted: Callable[[Array], Array]

    def noise(self, bounds: tuple[float, float]) -> Noise:
        usual, n_plain = self._usual(bounds), self.recipe.encoding.plain.width
        if len(self.examples) < _FEWEST_ROWS:
            return usual
        parts = {n_plain + i: part for i, (_, part) in enumerate(self.recipe.encoding.codes)}
        counts = {j: len(pd.unique(self.examples.X[:, j])) for j in parts if parts[j] == "level"}
        many = sorted((j for j in counts if counts[j] >= _MANY_LEVELS), key=lambda j: -counts[j])
        dates = [j for j in parts if parts[j] == "time"][:_MOST_COLUMNS]
        found = [self._unseen(usual, j) for j in many[:_MOST_COLUMNS]]
        return replace(
            usual, strangers=(*found, *filter(None, (self._later(usual, j) for j in dates)))
        )

    def _usual(self, bounds: tuple[float, float]) -> Noise:
        some = slice(None, None, -(-len(self.tuned.held_out) // _MOST_ROWS))
        rows, predicted = self.tuned.held_out[some], self.predicted(self.tuned.scores[some])
        factors, weights = (
            1 / self.tuned.kernel.settings["length_scales"],
            rows.weights / rows.weights.mean(),
        )
        factors = factors / (
            np.sqrt((rows.X[:, : len(factors)] * factors).var(axis=0).sum()) or 1.0
        )
        knots = np.unique(np.quantile(predicted, np.linspace(0, 1, _KNOTS)))
        residuals, X = (
            self.observed(rows.Y) - predicted,
            noise_inputs(rows.X, predicted, factors, knots),
        )
        unit = np.average(np.abs(residuals), weights=weights) or 1.0
        # The floor keeps the Poisson loss from chasing zeros, and the cap from chasing outliers.
        sizes = np.abs(residuals[:, None]) / unit + 0.01
        sizes = np.minimum(sizes, np.quantile(sizes, 0.99))
        small = NystromFeatures(_LANDMARKS, gamma=0.25, kernel="matern", whiten="damped")
        feature_map = small._spec(X.shape[1]).build(X[np.random.RandomState(0).permutation(len(X))])
        fit = fit_smooth(features_of(feature_map, X), sizes, weights, Poisson(), 1.0)
        coef, intercept = fit.coef[:, :-1], fit.coef[:, -1] + np.log(unit)
        model = Predictor.of(
            None, feature_map, coef, intercept, Poisson(), Targets(False), "float64"
        )
        multiples = Multiples.of(residuals / unit / Poisson().mean(fit.left_out[:, 0]), weights)
        return Noise(model, factors, knots, multiples, bounds, ())

    def _tried(self, usual: Noise, pairs: list[tuple[Array, Examples]]) -> list[Array]:
        """Return the residuals, usual sizes and weights of some rows, each from a fit to others."""

        def tried(pair: tuple[Array, Examples]) -> Array:
            training, rows = pair
            predicted = self.predicted(
                self.recipe.quick(self.examples[training], self.tuned)(rows.X)
            )
            residuals = self.observed(rows.Y) - predicted
            return np.array([residuals, usual.sizes(rows.X, predicted), rows.weights])

        return list(np.hstack(in_threads(tried, pairs)))

    def _unseen(self, usual: Noise, column: int) -> Unseen:
        codes, sources, pairs = self.examples.X[:, column], self.recipe.encoding.sources, []
        own = [j for j, (source, _) in enumerate(sources) if source == sources[column][0]]
        for fold in range(_N_FOLDS):
            is_held = pd.factorize(codes)[0] % _N_FOLDS == fold
            rows = self.examples[_spaced(is_held)]
            # This is how a level that the encoder never saw comes out.
            rows.X[:, own] = 0
            pairs.append((_spaced(~is_held), rows))
        residuals, sizes, weights = self._tried(usual, pairs)
        levels, counts = np.unique(codes, return_counts=True)
        known = np.append(levels[counts > 1], np.inf)
        return Unseen(column, known, Multiples.of(residuals / sizes, weights))

    def _later(self, usual: Noise, column: int) -> Later | None:
        times, pairs, aheads = self.examples.X[:, column], [], []
        sources = self.recipe.encoding.sources
        own = [j for j, source in enumerate(sources) if source == (sources[column][0], "")]
        for cut in np.unique(np.quantile(times, _CUTS, method="lower")):
            if len(rows := self.examples[_spaced(times > cut)]):
                last = self.examples.X[np.argmax(times == cut), own]
                rows.X[:, own] = last + _PACE_BEYOND * (rows.X[:, own] - last)
                pairs.append((_spaced(times <= cut), rows))
                aheads.append(rows.X[:, column] - cut)
        if not pairs:
            return None
        (residuals, sizes, weights), ahead = self._tried(usual, pairs), np.concatenate(aheads)
        # A normal residual's square is on average π/2 times that of its mean size.
        excess = np.minimum(residuals**2, np.quantile(residuals**2, 0.99)) * 2 / np.pi - sizes**2
        powers, unit = (
            np.vander(ahead / ahead.max(), 3, increasing=True),
            np.abs(excess).max() or 1.0,
        )
        growth = unit * scipy.optimize.nnls(powers, excess / unit)[0]
        ratios = residuals / np.sqrt(sizes**2 + powers @ growth)
        # A few cuts cannot show which way the future will drift.
        multiples = Multiples.of(np.r_[ratios, -ratios], np.r_[weights, weights])
        by_second = growth / ahead.max() ** np.arange(3)
        return Later(column, float(times.max()), tuple(by_second.tolist()), multiples)


def _spaced(is_wanted: Array) -> Array:
    """Return the places of the wanted rows, or of an even selection if they are many."""
    places = np.flatnonzero(is_wanted)
    return places[:: 1 + len(places) // _MOST_ROWS]
