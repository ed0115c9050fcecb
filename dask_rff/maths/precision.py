"""The precisions of products, and every rule for whether one is fine enough for a model.

Rounding perturbs S by about its `noise`, and so perturbs predictions by that much relative to
the smallest eigenvalue of S plus the penalty.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import LinAlgWarning

from dask_rff.maths import packed
from dask_rff.maths.equations import Equations
from dask_rff.maths.moments import Moments
from dask_rff.utils.arrays import Array, Precision
from dask_rff.utils.warning import warn


@dataclass(frozen=True)
class Rounding:
    """What follows from taking products in one precision."""

    # The type in which the features are computed.
    real: Precision
    # How many times 0.1% a prediction may be off, before users are warned.
    slack: float = 1
    # What "auto" takes if this turns out too coarse.
    fallback: Precision | None = None

    @property
    def epsilon(self) -> float:
        return float(np.finfo(self.real).eps)

    @property
    def tolerance(self) -> str:
        return f"{0.1 * self.slack:g}%"


# The coarsest comes first. int8 is asked for as an approximation.
ROUNDINGS: dict[Precision, Rounding] = {
    "int8": Rounding("float32", slack=20),
    "float32": Rounding("float32", fallback="float64"),
    "float64": Rounding("float64"),
}

# With noise at this share of the smallest eigenvalue, predictions move by about 1e-4 for the
# worst targets, pure noise. That leaves a margin below the promised 1e-3.
TOLERATED_NOISE = 5e-3
# The error of int8 was up to 1.3 times its estimate in 99 of 100 random fits.
_INT8_MARGIN, _INT8_PROBES = 1.3, 64
# What a preconditioner adds to the penalty makes a descent seem nearer its goal than it is, by up
# to the root of their ratio. So it adds no more than this many penalties.
MOST_PENALTIES = 100
# A share of the largest diagonal entry, in epsilons, that outweighs a factor's rounding error.
JITTER = 30


def rounding_noise(
    squares: Array, raw_squares: Array, precision: Precision, rounded: bool
) -> Array:
    """The size of the rounding error of Z'Z along each feature, from its sums of squares.

    The products err in proportion to the centred `squares`. Features that are `rounded` err in
    proportion to their uncentred size, which matters only when they hardly vary.
    """
    # Even an exact constant keeps the last bits of its float64 mean.
    residue = (8 * np.finfo(np.float64).eps) ** 2 * raw_squares
    return float(np.finfo(precision).eps) * (4 * squares + 0.01 * rounded * raw_squares) + residue


def coef_is_inexact(
    moments: Moments, equations: Equations, penalty: float, precision: Precision, truncated: bool
) -> bool:
    """Whether to distrust a solve, which was `truncated` if it left out directions of S."""
    # Without a penalty, leaving them out is what gives the minimum-norm solution.
    if (precision == "float64" and penalty == 0) or not equations.varying.any():
        return False
    floor = equations.noise / (TOLERATED_NOISE * ROUNDINGS[precision].slack)
    if truncated or not equations.exceeds(penalty, floor):
        return True
    return precision == "int8" and _int8_is_inexact(moments, equations, penalty)


def _int8_is_inexact(moments: Moments, equations: Equations, penalty: float) -> bool:
    """Estimate what rounding each feature does to the predictions, relative to their size.

    On average it adds the noise to the penalty. By chance it also correlates with the residuals
    and with the features, the more so when few rows carry most of the weight.
    """
    whitening, noise = equations.whiten(penalty), moments.noise.max()
    coef, rank = whitening.restore(whitening.target), whitening.target.shape[1]
    # These rows have the covariance (S + penalty·I)⁻¹.
    probes = whitening.restore(np.random.RandomState(0).standard_normal((_INT8_PROBES, rank)))
    trace, size = np.square(probes).sum() / _INT8_PROBES, np.square(coef).sum()
    fitted = np.square(whitening.target).sum() - penalty * size
    residual = max(equations.y_squares.sum() - fitted - 2 * penalty * size, 0)
    share = max(moments.weight_squares / moments.weight**2, 1 / moments.n_weighted)
    bias = noise**2 * np.square(coef @ probes.T).sum() / _INT8_PROBES
    chance = share * noise * (residual * trace + size * max(rank - penalty * trace, 0))
    return bool(_INT8_MARGIN**2 * (bias + chance) > (1e-3 * ROUNDINGS["int8"].slack) ** 2 * fitted)


def warn_if_cancelled(moments: Moments, precision: Precision, penalty: float | None = None) -> None:
    """Warn if subtracted rows were so large that their rounding error swamps the rest.

    Without a penalty, a feature's error is measured against a typical feature's squares too.
    """
    squares = packed.diagonal(moments.zz, len(moments.z_mean))
    sizes = {"X": squares + (np.median(squares) if penalty is None else penalty), "y": moments.yy}
    cancelled = {"X": moments.z_cancelled, "y": moments.y_cancelled}
    for name, size in sizes.items():
        error = ROUNDINGS[precision].epsilon * cancelled[name]
        if moments.n_weighted > 1 and (error > 1e-4 * np.maximum(size, 0)).any():
            warn(
                f"The rows that were subtracted from this summary had far larger weights or values "
                f"of {name} than the rest, as a fill value would. Their rounding error remains, so "
                "results may be wrong. Add up the summaries of the remaining rows instead.",
                LinAlgWarning,
            )
            return


def residuals_are_inexact(
    errors: Array, coef: Array, moments: Moments, precision: Precision
) -> Array:
    """For each output, whether rounding may exceed the `tolerance` of its squared errors."""
    # The factor below is twice the largest that was measured on fits with and without noise.
    quadratic = np.square(coef) @ moments.noise
    linear = np.sqrt(quadratic * moments.yy * ROUNDINGS[precision].epsilon)
    cancelled = np.finfo(np.float64).eps * moments.y_cancelled
    return 0.15 * (quadratic + linear) + cancelled > 1e-3 * ROUNDINGS[precision].slack * errors


def safe_penalty(moments: Moments, precision: Precision) -> float:
    """A penalty that outweighs the rounding error, whatever S is."""
    arithmetic = len(moments.noise) * np.finfo(np.float64).eps * moments.feature_squares().max()
    return float(
        2 * (moments.noise.max() / (TOLERATED_NOISE * ROUNDINGS[precision].slack) + arithmetic)
    )


def float32_gradient_suffices(penalty: float, tol: float, gain: float, diagonal: float) -> bool:
    """Whether the penalty outweighs the rounding of a gradient, and that of the curvature.

    `gain` is what the map makes of a unit error in each raw feature, as a sum of squares.
    `diagonal` is the curvature of one feature.
    """
    error = 4 * ROUNDINGS["float32"].epsilon
    return tol >= 1e-5 and penalty >= max(gain * (error / tol) ** 2, error * diagonal)


def float32_factor_suffices(penalty: float, diagonal: float) -> bool:
    """Whether a preconditioner's jitter is harmless, given the curvature of one feature."""
    return JITTER * ROUNDINGS["float32"].epsilon * diagonal <= MOST_PENALTIES * penalty
