"""gamma="auto": choose a kernel's bandwidth, and how to scale the columns, by validation.

`Features`, the base of `RandomFourierFeatures` and `NystromFeatures`, calls this when it fits a
kernel map on a sample of rows. Each candidate is a value of gamma with a `ColumnScaling`. It is
scored by a *trial*: a quick fit of the sample's targets on a small version of the map, which
estimates the error on new rows (see `numerics/trials.py`). The median heuristic is the default, and
is kept unless another candidate is clearly better.

P is the number of outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse

from dask_rff.engine.rows import Rows
from dask_rff.engine.threads import map_in_threads
from dask_rff.features.base import FeatureMap
from dask_rff.features.distances import column_scales, inverse_gammas_by_rule
from dask_rff.inputs.opening import holds_text
from dask_rff.numerics.cleaning import clip_outliers, deduplicated_rows
from dask_rff.numerics.targets import Targets
from dask_rff.numerics.trials import Trial, trial_responses
from dask_rff.utils.arrays import Array, Matrix, dense

# Every constant of this module is a heuristic.

# The most rows on which a trial is fitted.
MAX_TRIAL_ROWS = 3000
# The most features in the small map of a trial.
MAX_TRIAL_COMPONENTS = 384
# With fewer rows than this, no trial is run.
_MIN_TRIAL_ROWS = 8
# The rows whose pairwise distances give the median heuristic, around which the candidates lie.
_N_DISTANCE_ROWS = 700
# The candidates are the median heuristic's gamma times 10^(k/2), for k between these, inclusive.
_MIN_HALF_DECADES = -3
_MAX_HALF_DECADES = 6
# A candidate is below this many times the gamma of the rule "nearest". With a narrower kernel, even
# neighbouring rows would be all but unrelated.
_MAX_GAMMA_OVER_NEAREST = 3
# A candidate replaces the default only if its error is below this share of the default's.
_MAX_ERROR_RATIO = 0.98
# Columns may share one unit, like pixels, if there are at least this many of them...
_MIN_PIXEL_COLUMNS = 32
# ...and no range exceeds this many times the median range.
_MAX_PIXEL_RANGE_RATIO = 4
# A column's robust deviation is measured after clipping well beyond this quantile at each end.
_OUTLIER_TAIL = 0.1
# Outliers dominate a column whose robust deviation is below this share of its standard deviation.
_MIN_ROBUST_DEVIATION_SHARE = 0.3


@dataclass(frozen=True, eq=False)
class TrialTargets:
    """The targets of the sample's rows, and the trial by which features are scored on them."""

    # n×P numeric responses, which are indicator columns for class labels.
    Y: Array
    # The n sample weights.
    weights: Array
    # n over the number of rows in the whole dataset, by which a trial scales its penalty.
    sampled_share: float
    trial: Trial

    @classmethod
    def from_rows(
        cls, rows: Rows, n_total_rows: int, targets: Targets | None, trial: Trial
    ) -> "TrialTargets | None":
        """Return the targets of the first sampled rows, or None if they have no y or no weight.

        `targets` says whether y holds labels or numbers. Without it, only text counts as labels.
        """
        if rows.y is None:
            return None
        y = rows.y[:MAX_TRIAL_ROWS]
        weights = rows.weights_or_ones()[:MAX_TRIAL_ROWS]
        Y = trial_responses(y, targets or Targets(labels=holds_text(y)))
        if not weights.any():
            return None
        return cls(Y, weights, sampled_share=len(Y) / n_total_rows, trial=trial)

    @property
    def are_informative(self) -> bool:
        """Whether there are enough rows for a trial, and some response varies among them."""
        return len(self.Y) >= _MIN_TRIAL_ROWS and bool(np.ptp(self.Y, axis=0).any())


class ColumnScaling(NamedTuple):
    """How the columns are scaled, as the arguments of a kernel map that have these names."""

    standardize: bool
    length_scales: Array | None


class Candidate(NamedTuple):
    """A bandwidth, and the scaling of the columns to which it applies."""

    gamma: float
    scaling: ColumnScaling


def select_bandwidth(
    X: Matrix,
    targets: TrialTargets | None,
    build_trial_map: Callable[[Candidate], FeatureMap],
    kernel: str,
    scalings: list[ColumnScaling],
) -> Candidate:
    """Return the best of these scalings for the sample X (n×p), with its best gamma.

    The default is the first scaling with the median heuristic's gamma. It is returned if there are
    no usable targets, or if no candidate is clearly better. Otherwise gamma is interpolated between
    the best candidate and its neighbours. `build_trial_map` makes a small map for a candidate.
    """
    candidates = [
        Candidate(gamma, scaling)
        for scaling in scalings
        for gamma in _candidate_gammas(X, kernel, scaling)
    ]
    default = candidates[0]
    if targets is None or not targets.are_informative:
        return default

    # A duplicate of a held-out row would reward a kernel for fitting the noise.
    distinct_rows = deduplicated_rows(X, targets.Y)
    X = X[distinct_rows]
    Y = targets.Y[distinct_rows]
    weights = targets.weights[distinct_rows]

    def validation_error(candidate: Candidate) -> float:
        # The features are not given a name, so that the trial can free them early.
        return targets.trial(
            build_trial_map(candidate).transform(X), Y, weights, targets.sampled_share
        )

    errors = np.array(map_in_threads(validation_error, candidates))
    if errors.min() >= _MAX_ERROR_RATIO * errors[0]:
        return default

    best_scaling = candidates[errors.argmin()].scaling
    error_curve = sorted(
        (candidate.gamma, error)
        for candidate, error in zip(candidates, errors, strict=True)
        if candidate.scaling is best_scaling
    )
    # The floor keeps the logarithm of a perfect fit finite.
    log_gammas, log_errors = np.log(np.maximum(error_curve, 1e-300)).T
    return Candidate(_interpolate_best_gamma(log_gammas, log_errors), best_scaling)


def candidate_scalings(X: Matrix, standardize: bool) -> list[ColumnScaling]:
    """Return the scalings worth trying for columns in their original units, the default first.

    With `standardize`, the user has asked for standardisation, and every scaling includes it.
    """
    choices = [True] if standardize else _standardize_choices(X)
    scalings = [ColumnScaling(standardize=choice, length_scales=None) for choice in choices]
    if scipy.sparse.issparse(X) or X.shape[1] == 1 or len(scalings) > 1:
        return scalings

    # A long tail, or a few fill values such as -9999, inflate a standard deviation. Dividing by it
    # then squeezes the bulk of the column to nothing, so a robust deviation is tried as well.
    _, robust_deviations = column_scales(clip_outliers(X.astype(float), _OUTLIER_TAIL))
    _, deviations = column_scales(X)
    robust_shares = robust_deviations / deviations
    has_outliers = robust_shares < _MIN_ROBUST_DEVIATION_SHARE
    if has_outliers.any():
        length_scales = np.where(has_outliers, robust_shares, 1.0)
        scalings.append(ColumnScaling(standardize=True, length_scales=length_scales))
    return scalings


def _standardize_choices(X: Matrix) -> list[bool]:
    """Return the values of `standardize` to try: both if the columns look like pixels or words."""
    n_columns = X.shape[1]
    if n_columns == 1:
        # The scale of a single column is absorbed by gamma.
        return [False]
    if n_columns < _MIN_PIXEL_COLUMNS:
        return [True]
    if scipy.sparse.issparse(X):
        return [True, False]
    ranges = np.ptp(dense(X).astype(float), axis=0)
    if ranges.any() and ranges.max() <= _MAX_PIXEL_RANGE_RATIO * np.median(ranges[ranges > 0]):
        return [True, False]
    return [True]


def _candidate_gammas(X: Matrix, kernel: str, scaling: ColumnScaling) -> list[float]:
    """Return the median heuristic's gamma, and then the others to try, half a decade apart."""
    scale = column_scales(X)[1] if scaling.standardize else None
    if scaling.length_scales is not None:
        scale = scaling.length_scales if scale is None else scaling.length_scales * scale
    inverse_median_gamma, inverse_nearest_gamma = inverse_gammas_by_rule(
        X[:_N_DISTANCE_ROWS], ("median", "nearest"), kernel, scale
    )
    if not 0 < inverse_median_gamma < np.inf:
        # Where all rows are equal, any bandwidth gives the same model.
        return [1.0]

    max_factor = _MAX_GAMMA_OVER_NEAREST * inverse_median_gamma / inverse_nearest_gamma
    gammas = [1 / inverse_median_gamma]
    for half_decades in range(_MIN_HALF_DECADES, _MAX_HALF_DECADES + 1):
        factor = 10 ** (half_decades / 2)
        if half_decades != 0 and factor < max_factor:
            gammas.append(factor / inverse_median_gamma)
    return gammas


def _interpolate_best_gamma(log_gammas: Array, log_errors: Array) -> float:
    """Return the gamma at the vertex of a parabola through the least error and its two neighbours.

    `log_gammas` is ascending and evenly spaced. A minimum at either end is returned as it is.
    """
    best = int(log_errors.argmin())
    log_gamma = log_gammas[best]
    if 0 < best < len(log_errors) - 1:
        left_rise = log_errors[best - 1] - log_errors[best]
        right_rise = log_errors[best + 1] - log_errors[best]
        spacing = log_gammas[best + 1] - log_gammas[best]
        log_gamma += (left_rise - right_rise) / (left_rise + right_rise) * spacing / 2
    return float(np.exp(log_gamma))
