"""Prediction intervals: a model of the residuals' size, and multiples of it that are calibrated.

Both come from rows that were held out. The multiples are those of conformal prediction (Vovk,
Gammerman and Shafer 2005), one for each tail. Rows of a level that the fit never saw, and rows
after its last date, have larger multiples of their own.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dask_rff.predictor import Predictor
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as

_COVERAGES = np.r_[np.arange(1, 1000) / 1e3, np.arange(9991, 10_000) / 1e4]


@saved_as("multiples", "coverages below above")
@dataclass(frozen=True, eq=False)
class Multiples:
    """For each coverage, how many sizes an interval reaches below and above a prediction."""

    coverages: Array
    below: Array
    above: Array

    @classmethod
    def of(cls, ratios: Array, weights: Array) -> Self:
        """Calibrate on residuals over their sizes. A new row counts as one more among them."""
        order, tails, reaches = np.argsort(ratios), (1 - _COVERAGES) / 2 + 1e-12, []
        for sign, own in ((-1, order), (1, order[::-1])):
            shares = weights[own].cumsum() / weights.mean() / (len(own) + 1)
            beyond = np.searchsorted(shares, tails, "right") - 1
            reaches.append(np.where(beyond < 0, np.inf, np.maximum(sign * ratios[own[beyond]], 0)))
        is_known = np.isfinite(reaches).all(axis=0)
        return cls(_COVERAGES[is_known], reaches[0][is_known], reaches[1][is_known])

    def at(self, coverage: float) -> Array:
        """Return both multiples, which beyond the greatest coverage are those of that."""
        rank = min(int(np.searchsorted(self.coverages, coverage - 1e-12)), len(self.below) - 1)
        return np.array([self.below[rank], self.above[rank]]) if rank >= 0 else np.zeros(2)


@saved_as("unseen_levels", "column known multiples")
@dataclass(frozen=True, eq=False)
class Unseen:
    """The rows whose code in this encoded column is not among those that are `known`."""

    column: int
    known: Array
    multiples: Multiples

    def sizes(self, X: Array, usual: Array) -> Array:
        codes = X[:, self.column]
        return usual * (self.known.take(self.known.searchsorted(codes), mode="clip") != codes)


@saved_as("later_dates", "column last growth multiples")
@dataclass(frozen=True, eq=False)
class Later:
    """The rows whose time in this encoded column is after the `last` of the fit."""

    column: int
    last: float
    # What the square of a residual's size gains at once, by the second, and by its square.
    growth: tuple[float, ...]
    multiples: Multiples

    def sizes(self, X: Array, usual: Array) -> Array:
        ahead = np.maximum(X[:, self.column] - self.last, 0)
        return np.sqrt(usual**2 + np.polynomial.polynomial.polyval(ahead, self.growth)) * (
            ahead > 0
        )


@saved_as("noise_model", "model factors knots multiples bounds strangers")
@dataclass(frozen=True, eq=False)
class Noise:
    # Predicts the size of a residual, up to a factor, from a row and its prediction's rank.
    model: Predictor
    factors: Array
    knots: Array
    multiples: Multiples
    # The natural range of y, which no bound leaves.
    bounds: tuple[float, float]
    strangers: tuple[Unseen | Later, ...]

    def sizes(self, X: Array, predicted: Array) -> Array:
        return self.model.single_output(noise_inputs(X, predicted, self.factors, self.knots))

    def require(self, coverage: float) -> None:
        if coverage - 1e-12 > (most := self.multiples.coverages.max(initial=0)):
            raise ValueError(
                f"coverage={coverage} cannot be calibrated on the rows that were held out, which "
                f"allow at most {np.floor(1e4 * most + 1e-9) / 1e4}."
            )

    def intervals(self, predictor: Predictor, coverage: float, X: Array) -> Array:
        """Return each encoded row's prediction, and then its lower and upper bounds."""
        sizes = self.sizes(X, centres := predictor.single_output(X))
        reaches = np.outer(sizes, self.multiples.at(coverage))
        for rows in self.strangers:
            reaches = np.maximum(
                reaches, np.outer(rows.sizes(X, sizes), rows.multiples.at(coverage))
            )
        return np.column_stack(
            [centres, np.clip(centres[:, None] + reaches * [-1, 1], *self.bounds)]
        )

    def bounds_of(self, predictor: Predictor, coverage: float, X: Array) -> Array:
        return self.intervals(predictor, coverage, X)[:, 1:]


def noise_inputs(X: Array, predicted: Array, factors: Array, knots: Array) -> Array:
    """Return the rows and the ranks of their predictions, each with a total variance of 1."""
    ranks = np.interp(predicted, knots, np.linspace(0, np.sqrt(12), len(knots)))
    return np.column_stack([X[:, : len(factors)] * factors, ranks])
