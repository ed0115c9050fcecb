"""The precisions of products, and every rule for whether one is fine enough for a model.

Rounding perturbs S by about its `noise`, and so perturbs predictions by that much relative to
the smallest eigenvalue of S plus the penalty.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import LinAlgWarning

from dask_rff.numerics import packed
from dask_rff.numerics.equations import Equations
from dask_rff.numerics.moments import Moments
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
    # The size of the integers to which the features are rounded, if they are.
    bits: int = 0

    @property
    def epsilon(self) -> float:
        return float(np.finfo(self.real).eps)

    @property
    def tolerance(self) -> str:
        return f"{0.1 * self.slack:g}%"


# The coarsest comes first. int8 is asked for as an approximation.
ROUNDINGS: dict[Precision, Rounding] = {
    "int8": Rounding("float32", slack=20, bits=8),
    "int16": Rounding("float32", fallback="float64", bits=16),
    "float32": Rounding("float32", fallback="float64"),
    "float64": Rounding("float64"),
}

# With noise at this share of the smallest eigenvalue, predictions move by about 1e-4 for the
# worst targets, pure noise. That leaves a margin below the promised 1e-3.
TOLERATED_NOISE = 5e-3
# The error of integers was up to 1.3 times its estimate in 99 of 100 random fits.
INTEGER_MARGIN, _PROBES = 1.3, 16
# What float32 makes of a feature that is at most 1, before it is rounded to an integer.
_FEATURE_ERROR = 1e-6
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
    if ROUNDINGS[precision].bits:
        # Their products are exact, and the noise of their steps is counted as they are rounded.
        return _FEATURE_ERROR**2 * (squares + rounded * raw_squares) + residue
    return ROUNDINGS[precision].epsilon * (4 * squares + 0.01 * rounded * raw_squares) + residue


def coef_is_inexact(
    moments: Moments,
    equations: Equations,
    coef: Array,
    penalty: float,
    precision: Precision,
    truncated: bool,
    slack: float = 1,
) -> bool:
    """Whether to distrust a solve, which was `truncated` if it left out directions of S.

    It may be off by `slack` times the usual tolerance.
    """
    # Without a penalty, leaving them out is what gives the minimum-norm solution.
    if (precision == "float64" and penalty == 0) or not equations.varying.any():
        return False
    slack *= ROUNDINGS[precision].slack
    if truncated or not equations.exceeds(penalty, equations.noise / TOLERATED_NOISE / slack):
        return True
    if not ROUNDINGS[precision].bits:
        return False
    # Rounding each feature adds the noise to the penalty, on average. By chance it also correlates
    # with the residuals and with the features, the more so when few rows carry most of the weight.
    noise, fitted = equations.noise, np.vdot(coef @ equations.S, coef)
    residual = max(equations.y_squares.sum() - 2 * np.vdot(coef, equations.G0) + fitted, 0)
    share = max(moments.weight_squares / moments.weight**2, 1 / moments.n_weighted)
    room = (1e-3 * slack / INTEGER_MARGIN) ** 2 * fitted
    room -= share * len(noise) * (np.square(coef) @ noise).sum()
    pushes = np.vstack([noise * coef, chance_pushes(noise, share * residual)])
    return not moves_little(equations, penalty, pushes, room)


def chance_pushes(noise: Array, size: float) -> Array:
    """Return rows whose products are on average `size` times the diagonal matrix of the noise."""
    signs = np.random.RandomState(0).choice([-1.0, 1.0], (_PROBES, len(noise)))
    return signs * np.sqrt(size * noise / _PROBES)


def moves_little(equations: Equations, penalty: float, pushes: Array, room: float) -> bool:
    """Whether these changes to G0 move the fitted values by a sum of squares under `room`."""
    # A direction with the eigenvalue s passes on s / (s + penalty)², which has this bound.
    if np.square(pushes).sum() <= 4 * penalty * room:
        return True
    whitening = replace(equations, G0=pushes, shared=False).whiten(penalty)
    shrunk = penalty * np.square(whitening.restore(whitening.target)).sum()
    return bool(np.square(whitening.target).sum() - shrunk <= room)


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
    # The noise of integers is no bound but an average, which their squared errors gain in full.
    share = 1 if ROUNDINGS[precision].bits else 0.15
    return share * (quadratic + linear) + cancelled > 1e-3 * ROUNDINGS[precision].slack * errors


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
