"""Prediction intervals: a model of the residuals' size, and multiples of it that are calibrated.

Both come from rows that were held out. The multiples are those of conformal prediction (Vovk,
Gammerman and Shafer 2005), one for each tail. Rows of a level that the fit never saw, and rows
after its last date, have larger multiples of their own.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dask_rff.fit.predictor import Predictor
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as

_COVERAGES = np.r_[np.arange(1, 1000) / 1e3, np.arange(9991, 10_000) / 1e4]
_LEVELS = np.r_[0.0005, 0.002, np.arange(1, 200) / 200, 0.998, 0.9995]
_ROWS_PER_SIZE, _MOST_SIZES = 1500, 8
# A forecast counts as much as so many rows that come after it.
DOUBTING_ROWS = 5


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


@saved_as("quantiles", "levels sizes ratios")
@dataclass(frozen=True, eq=False)
class Quantiles:
    """Quantiles of a residual over its size, for a few sizes, since the skew may change with it."""

    levels: Array
    # Their logarithms, ascending.
    sizes: Array
    # Sizes × levels.
    ratios: Array

    @classmethod
    def of(cls, ratios: Array, sizes: Array, weights: Array) -> Self:
        count = int(np.clip(len(ratios) // _ROWS_PER_SIZE, 1, _MOST_SIZES))
        parts = np.array_split(np.argsort(sizes), count)
        table = [
            np.quantile(ratios[i], _LEVELS, weights=weights[i], method="inverted_cdf")
            for i in parts
        ]
        return cls(_LEVELS, np.array([np.log(sizes[own]).mean() for own in parts]), np.array(table))

    def at(self, levels: Array, sizes: Array) -> Array:
        """Return the residuals at these levels, for rows of these sizes."""
        table = np.array([np.interp(levels, self.levels, own) for own in self.ratios])
        ratios = [np.interp(np.log(sizes), self.sizes, own) for own in table.T]
        return sizes[:, None] * np.transpose(ratios)


@saved_as("unseen_levels", "column known multiples")
@dataclass(frozen=True, eq=False)
class Unseen:
    """The rows whose code or number in this encoded column is not among those that are `known`."""

    column: int
    known: Array
    multiples: Multiples

    @staticmethod
    def repeated(codes: Array) -> Array:
        """Return the codes that several rows have, followed by one that none can have."""
        levels, counts = np.unique(codes, return_counts=True)
        return np.append(levels[counts > 1], np.inf)

    def having_seen(self, X: Array, weights: Array) -> Self:
        return replace(self, known=np.union1d(self.known, self.repeated(X[:, self.column])))

    def sizes(self, X: Array, usual: Array) -> Array:
        # The last bits of an encoded number may differ by the machine.
        codes = X[:, self.column]
        return usual * (self.known[self.known.searchsorted(codes - 1e-9)] > codes + 1e-9)


@saved_as("later_dates", "column last growth multiples")
@dataclass(frozen=True, eq=False)
class Later:
    """The rows whose time in this encoded column is after the `last` of the fit."""

    column: int
    last: float
    # What the square of a residual's size gains at once, by the second, and by its square.
    growth: tuple[float, ...]
    multiples: Multiples

    def having_seen(self, X: Array, weights: Array) -> Self:
        if not (is_later := (times := X[:, self.column]) > self.last).any():
            return self
        # A stray date must not stand for the end of the batch.
        end, weight = np.quantile(times[is_later], 0.98, method="lower"), weights[is_later].sum()
        share = weight / (weight + DOUBTING_ROWS)
        return replace(self, last=float(self.last + share * (end - self.last)))

    def sizes(self, X: Array, usual: Array) -> Array:
        ahead = np.maximum(X[:, self.column] - self.last, 0)
        return np.sqrt(usual**2 + np.polynomial.polynomial.polyval(ahead, self.growth)) * (
            ahead > 0
        )


@saved_as("noise_model", "model factors knots multiples bounds strangers output quantiles")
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
    output: int
    # A model of format 2 has only its multiples.
    quantiles: Quantiles | None

    def having_seen(self, X: Array, weights: Array, bounds: tuple[float, float]) -> Self:
        strangers = tuple(own.having_seen(X, weights) for own in self.strangers)
        return replace(self, strangers=strangers, bounds=bounds)

    def sizes(self, X: Array, predicted: Array) -> Array:
        return self.model.single_output(noise_inputs(X, predicted, self.factors, self.knots))

    def require(self, coverage: float) -> None:
        if coverage - 1e-12 > (most := self.multiples.coverages.max(initial=0)):
            raise ValueError(
                f"coverage={coverage} cannot be calibrated on the rows that were held out, which "
                f"allow at most {np.floor(1e4 * most + 1e-9) / 1e4}."
            )

    def interval(self, X: Array, centres: Array, coverage: float) -> Array:
        """Return the lower and upper bounds of encoded rows with these predictions."""
        sizes = self.sizes(X, centres)
        usual = np.outer(sizes, self.multiples.at(coverage))
        reaches = np.maximum(usual, self._strange(X, sizes, coverage))
        return np.clip(centres[:, None] + reaches * [-1, 1], *self.bounds)

    def at_levels(self, X: Array, centres: Array, levels: Array) -> Array:
        """Return their quantiles, which for ascending levels never fall."""
        sizes, sides = self.sizes(X, centres), (levels > 0.5).astype(int)
        pairs = list(zip(np.abs(2 * levels - 1), sides, strict=True))
        if self.quantiles is None:
            offsets = np.outer(
                sizes, [self.multiples.at(own)[side] * (2 * side - 1) for own, side in pairs]
            )
        else:
            offsets = self.quantiles.at(levels, sizes)
        for own, (coverage, side) in zip(offsets.T, pairs, strict=True):
            is_strange = (reach := self._strange(X, sizes, coverage)[:, side]) > 0
            own[is_strange] = (np.maximum(own, reach) if side else np.minimum(own, -reach))[
                is_strange
            ]
        return np.clip(centres[:, None] + offsets, *self.bounds)

    def _strange(self, X: Array, sizes: Array, coverage: float) -> Array:
        """Return how far intervals reach for unseen levels and later dates, and 0 elsewhere."""
        each = [np.outer(own.sizes(X, sizes), own.multiples.at(coverage)) for own in self.strangers]
        return np.max([np.zeros((len(X), 2)), *each], axis=0)


def spread_of(
    noises: tuple[Noise, ...], predictor: Predictor, asked: float | Array, X: Array
) -> Array:
    """Return the bounds for a coverage, or the quantiles for an array of levels, of each output."""
    centres = predictor.outputs(X)
    if isinstance(asked, float):
        found = [own.interval(X, centres[:, own.output], asked) for own in noises]
    else:
        ranks = asked.argsort().argsort()
        found = [
            np.sort(own.at_levels(X, centres[:, own.output], asked))[:, ranks] for own in noises
        ]
    return found[0] if predictor.targets.flat else np.stack(found, axis=1)


def noise_inputs(X: Array, predicted: Array, factors: Array, knots: Array) -> Array:
    """Return the rows and the ranks of their predictions, each with a total variance of 1."""
    ranks = np.interp(predicted, knots, np.linspace(0, np.sqrt(12), len(knots)))
    return np.column_stack([X[:, : len(factors)] * factors, ranks])
