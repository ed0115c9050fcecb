"""gamma="auto": the bandwidth, and whether to standardise, by trials on the sample."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse

from dask_rff.engine.threads import in_threads
from dask_rff.features.base import FeatureMap
from dask_rff.features.distances import column_scales, rule_lengths
from dask_rff.numerics.flaws import clipped, originals
from dask_rff.numerics.trials import Trial
from dask_rff.utils.arrays import Array, Matrix, dense

TRIAL_ROWS, TRIAL_COMPONENTS = 3000, 384
_RULE_ROWS = 700
# Trials go from so many half decades below the median rule's gamma to at most so many above.
_BROADEST, _NARROWEST = -3, 6
# A trial must beat the median rule on standardised columns by this factor, to be taken instead.
_MARGIN = 0.98
# So many columns, whose ranges are within this factor of the typical one, may be pixels.
_MANY_COLUMNS, _ALIKE = 32, 4
# Outliers swamp a column if its deviation without them is below this share of that with them.
_SWAMPED = 0.3


@dataclass(frozen=True, eq=False)
class Evidence:
    """The responses and weights of the sample's rows, and how a model would be judged on them."""

    Y: Array
    weights: Array
    # The share of all rows that are in the sample.
    share: float
    trial: Trial


class Way(NamedTuple):
    """How the columns are scaled: a map's arguments of these names."""

    standardize: bool
    length_scales: Array | None


def chosen_scaling(
    X: Matrix,
    evidence: Evidence | None,
    small_map: Callable[[float, Way], FeatureMap],
    kernel: str,
    ways: list[Way],
) -> tuple[float, Way]:
    """Return gamma, and one of these ways to scale the columns.

    `small_map` makes a map of few components for such a pair. With no evidence, or none that is
    clear, the pair is the median rule in the first way.
    """
    candidates = [(gamma, way) for way in ways for gamma in _gammas(X, kernel, *way)]
    if evidence is None or len(evidence.Y) < 8 or not np.ptp(evidence.Y, axis=0).any():
        return candidates[0]
    # A copy of a row that is left out would reward a kernel for learning the noise.
    kept = originals(X, evidence.Y)
    X, Y, weights = X[kept], evidence.Y[kept], evidence.weights[kept]

    def error(candidate: tuple[float, Way]) -> float:
        return evidence.trial(small_map(*candidate).transform(X), Y, weights, evidence.share)

    errors = np.array(in_threads(error, candidates))
    if errors.min() >= _MARGIN * errors[0]:
        return candidates[0]
    way = candidates[errors.argmin()][1]
    tried = sorted((own[0], e) for own, e in zip(candidates, errors, strict=True) if own[1] is way)
    return _vertex(*np.log(np.maximum(tried, 1e-300)).T), way


def ways_for(X: Matrix, standardize: bool) -> list[Way]:
    """Return the ways worth trying for columns that nothing has scaled yet."""
    ways = [Way(own, None) for own in ([True] if standardize else _standardizings(X))]
    if scipy.sparse.issparse(X) or X.shape[1] == 1 or len(ways) > 1:
        return ways
    # A few fill values, or a long tail, blow a deviation up and so hide the bulk of a column.
    ratios = column_scales(clipped(X.astype(float), 0.1))[1] / column_scales(X)[1]
    is_swamped = ratios < _SWAMPED
    return [*ways, Way(True, np.where(is_swamped, ratios, 1.0))] if is_swamped.any() else ways


def _vertex(log_gammas: Array, log_errors: Array) -> float:
    """Return the gamma at the bottom of a parabola through the best trial and its neighbours."""
    best, shift = int(log_errors.argmin()), 0.0
    if 0 < best < len(log_errors) - 1:
        left, right = log_errors[[best - 1, best + 1]] - log_errors[best]
        shift = (left - right) / (left + right) * (log_gammas[best + 1] - log_gammas[best]) / 2
    return float(np.exp(log_gammas[best] + shift))


def _gammas(X: Matrix, kernel: str, standardize: bool, lengths: Array | None) -> list[float]:
    """Return the median rule's gamma, and then others for which neighbours still see each other."""
    scale = column_scales(X)[1] if standardize else None
    scale = scale if lengths is None else lengths * (1 if scale is None else scale)
    median, nearest = rule_lengths(X[:_RULE_ROWS], ("median", "nearest"), kernel, scale)
    if not 0 < median < np.inf:
        # Where all rows are alike, any bandwidth gives the same model.
        return [1.0]
    steps = (10 ** (step / 2) for step in range(_BROADEST, _NARROWEST + 1) if step)
    return [1 / median, *(step / median for step in steps if step < 3 * median / nearest)]


def _standardizings(X: Matrix) -> list[bool]:
    """Return whether to standardise, or both if the columns look like pixels or words."""
    if X.shape[1] < _MANY_COLUMNS:
        # The scale of a lone column is part of gamma.
        return [X.shape[1] > 1]
    if scipy.sparse.issparse(X):
        return [True, False]
    ranges = np.ptp(dense(X).astype(float), axis=0)
    are_alike = ranges.any() and ranges.max() <= _ALIKE * np.median(ranges[ranges > 0])
    return [True, False] if are_alike else [True]
