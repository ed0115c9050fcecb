"""The feature maps of the Poisson `KernelNMF`: the candidates of its search, and its predictor."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dask_rff.factors.basis import MIN_ENTRY, row_shares
from dask_rff.features.base import FeatureMap
from dask_rff.features.distances import inverse_gammas_by_rule
from dask_rff.features.landmarks import LandmarkKernel
from dask_rff.features.transformer import map_of
from dask_rff.fit.predictor import Predictor
from dask_rff.utils.arrays import Array, Matrix, RowError, first_marked_entry
from dask_rff.utils.saved import saved_as

# All of the constants are heuristics.

# The ratio between neighbouring values of gamma on the grid. Place 0 has the gamma that the
# spacing of the landmarks suggests.
_GAMMA_RATIO = 2.5
# The landmarks from which that spacing is measured, at a cost of their number squared.
_MAX_LANDMARKS_FOR_SPACING = 2000
# Columns may be coordinates in one unit if their standard deviations differ by less than this.
_MAX_ASPECT_RATIO = 100


@dataclass(frozen=True, eq=False)
class MapGrid:
    """A geometric grid of gamma for each way to scale the columns."""

    # The map at place 0 of each grid. One scale for all columns comes first, if it is possible.
    first_guesses: list[FeatureMap]

    @classmethod
    def of(cls, features: Any, *, is_searched: bool) -> Self:
        """Return the grid around a fitted map. Without a search, it has that map alone."""
        fitted = map_of(features)
        if not is_searched:
            return cls([fitted])
        # No other built-in map both has a bandwidth and is never negative.
        assert isinstance(fitted, LandmarkKernel)
        scales = [fitted.scale]
        is_scale_free = not features.standardize and features.length_scales is None
        if is_scale_free and fitted.scale is not None:
            aspect_ratio = fitted.scale.max() / fitted.scale.min()
            if aspect_ratio < _MAX_ASPECT_RATIO:
                scales.insert(0, np.full_like(fitted.scale, fitted.scale.mean()))
        return cls([_with_first_gamma(replace(fitted, scale=scale)) for scale in scales])

    def at(self, bandwidth: int, scaling: int) -> FeatureMap:
        first_guess = self.first_guesses[scaling]
        if bandwidth == 0:
            return first_guess
        assert isinstance(first_guess, LandmarkKernel)
        return replace(first_guess, gamma=first_guess.gamma * _GAMMA_RATIO**bandwidth)


def _with_first_gamma(kernel: LandmarkKernel) -> LandmarkKernel:
    landmarks = kernel.landmarks[:_MAX_LANDMARKS_FOR_SPACING]
    [spacing] = inverse_gammas_by_rule(landmarks, ["nearest"], kernel.family, kernel.scale)
    return replace(kernel, gamma=float(1 / spacing) if 0 < spacing < np.inf else 1.0)


def checked_features(feature_map: FeatureMap, X: Matrix) -> Array:
    """Return Z in float32, and refuse a negative feature."""
    Z = feature_map.transform(X, "float32")
    if Z.min(initial=0) < 0:
        value, row, column = first_marked_entry(Z, Z < 0)
        remedy = "KernelNMF needs non-negative features."
        raise RowError(f"The feature {column} is negative ({value})", row, remedy)
    # Smaller numbers change nothing, and their products would be subnormal and slow.
    Z[Z < MIN_ENTRY] = 0
    return Z


@saved_as("share_predictor")
@dataclass(frozen=True, eq=False)
class SharePredictor(Predictor):
    """A predictor whose scores are scaled to sum to 1 in each row."""

    def scores(self, X: Matrix) -> Array:
        return row_shares(super().scores(X))
