"""Scaling a numeric column so that neither outliers nor skew dominate a kernel's distances.

The encoders of numbers and dates use `NumericScaler`. Target encoding uses `soft_clip`.

This is part of `TableEncoder`.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass
from typing import Self

import numpy as np

from dask_rff.numerics.microaggregation import quantile_knots
from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property
from dask_rff.utils.pickling import state_without_caches
from dask_rff.utils.saved import saved_as

# The bound of `soft_clip`, in standard deviations. A heuristic, on which saved models depend.
_SOFT_CLIP_LIMIT = 3.0
# z-scores are first clipped to this, so that their squares stay finite. By then `soft_clip` has
# reached its bound to within rounding.
_MAX_Z_SCORE = 1e9
# The number of quantiles through which the rank transform is interpolated. A heuristic.
_MAX_KNOTS = 256
# Rounding to this many decimals hides the rounding error of a change of units.
_N_RANGE_DECIMALS = 6


def soft_clip(z: Array) -> Array:
    """Return z / sqrt(1 + (z/3)²), which is close to z near zero and tends to ±3."""
    z = np.clip(z, -_MAX_Z_SCORE, _MAX_Z_SCORE)
    return z / np.sqrt(1 + np.square(z / _SOFT_CLIP_LIMIT))


@saved_as("number_scale", "mean", deviation="std", knots="knots")
@dataclass(frozen=True, eq=False)
class NumericScaler:
    """Maps x to (soft_clip((x - mean) / std) + rank(x)) / 2, and a missing value to 0.

    rank(x) is the mid-rank of x in the sample, standardised to mean 0 and variance 1. It is
    interpolated linearly between knots, and is constant beyond them. The rank spreads out a skewed
    column, while the z-score keeps some of the original spacing.
    """

    mean: float
    std: float
    # The ascending knots, and rank(x) at each. For privacy, no knot is the value of a single row.
    # They are tuples because a saved model has separate files for every array, and a table may
    # have thousands of columns.
    knots: tuple[tuple[float, ...], tuple[float, ...]]

    __getstate__ = state_without_caches

    @classmethod
    def fit(cls, values: Array) -> Self | None:
        """Fit to a sample, ignoring NaN. Return None if it has fewer than two distinct values."""
        sorted_values = np.sort(values[~np.isnan(values)])
        if len(sorted_values) == 0 or sorted_values[0] == sorted_values[-1]:
            return None

        # Rescale first: squares of numbers near the ends of float64's range overflow or underflow.
        magnitude = np.abs(sorted_values[[0, -1]]).max()
        mean = magnitude * np.mean(sorted_values / magnitude)
        std = magnitude * np.std(sorted_values / magnitude)

        knots, knot_ranks = _rank_knots(sorted_values)
        sample_ranks = np.interp(sorted_values, knots, knot_ranks)
        standardised_ranks = (knot_ranks - sample_ranks.mean()) / (sample_ranks.std() or 1.0)
        rank_table = (tuple(knots.tolist()), tuple(standardised_ranks.tolist()))
        return cls(float(mean), float(std), rank_table)

    def __call__(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            total = soft_clip((values - self.mean) / self.std)
        total += np.interp(values, *self._knot_array)
        total[np.isnan(values)] = 0
        return total / 2

    def of_value(self, value: float) -> float:
        """Scale one number. NumPy's overhead would be most of the time of predicting one row."""
        if math.isnan(value):
            return 0.0
        z = min(max((value - self.mean) / self.std, -_MAX_Z_SCORE), _MAX_Z_SCORE)
        relative_z = z / _SOFT_CLIP_LIMIT
        clipped_z = z / math.sqrt(1 + relative_z * relative_z)

        knots, ranks = self.knots
        right = bisect_right(knots, value)
        left = max(right - 1, 0)
        rank = ranks[left]
        if 0 < right < len(knots) and value > knots[left]:
            slope = (ranks[right] - ranks[left]) / (knots[right] - knots[left])
            rank += slope * (value - knots[left])
        return (clipped_z + rank) / 2

    @property
    def scaled_range(self) -> tuple[float, ...]:
        """The scaled values of the first and last knots. They do not depend on the units."""
        end_knots = np.array(self.knots[0])[[0, -1]]
        return tuple(self(end_knots).round(_N_RANGE_DECIMALS).tolist())

    @cached_property
    def _knot_array(self) -> Array:
        return np.array(self.knots)


def _rank_knots(sorted_values: Array) -> tuple[Array, Array]:
    """Return knots for a sorted sample of n values, and twice each one's mid-rank, in [0, 2n]."""
    knots = quantile_knots(sorted_values, _MAX_KNOTS)
    n_below = np.searchsorted(sorted_values, knots, "left")
    n_at_or_below = np.searchsorted(sorted_values, knots, "right")
    ranks = n_below + n_at_or_below
    if len(knots) < 2:
        return knots, ranks

    # Knots are means of several values, so the extreme rows lie beyond them. Extrapolating the end
    # segments to the ranks 0 and 2n keeps evenly spaced values, such as dates, evenly spaced.
    max_rank = 2 * len(sorted_values)
    with np.errstate(over="ignore", divide="ignore"):
        slopes = np.diff(knots) / np.diff(ranks)
        lowest_knot = knots[0] - slopes[0] * ranks[0]
        highest_knot = knots[-1] + slopes[-1] * (max_rank - ranks[-1])
    if sorted_values[0] < knots[0] and np.isfinite(lowest_knot):
        knots = np.r_[lowest_knot, knots]
        ranks = np.r_[0, ranks]
    if sorted_values[-1] > knots[-1] and np.isfinite(highest_knot):
        knots = np.r_[knots, highest_knot]
        ranks = np.r_[ranks, max_rank]
    return knots, ranks
