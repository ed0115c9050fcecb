"""The precisions in which Z'Z can be summed, and the rules for whether one is accurate enough.

A ridge model solves C (S + penalty·I) = G0, where S = Z'Z is the cross-product matrix of the
features and G0 = Y'Z. Its fitted values should be within 0.1% of those of exact arithmetic.

The rounding error of S is modelled as a diagonal matrix, called its `noise`. It moves the fitted
values by about its size relative to the smallest eigenvalue of S + penalty·I. The linear models
apply these rules twice: to a sample, to choose a precision, and after the solve, to decide whether
to warn, to refine or to sum again in float64. `linear/gram/`, `linear/ridge/`, `linear/search/` and
`factors/from_gram/` call them.

The last two functions serve the L-BFGS fits of `linear/glm/`, which never sum S over all rows. They
say whether float32 is accurate enough for the gradients, and for the preconditioner.

There are D features and P outputs. A *summary* is the means and cross-products of some rows, held
as `Moments`. A *mixing matrix* is the last linear step of a feature map, such as the whitening of
Nyström features, and the *raw* features are those before it.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import LinAlgWarning

from dask_rff.numerics import packed
from dask_rff.numerics.equations import Equations
from dask_rff.numerics.moments import Moments
from dask_rff.utils.arrays import Array, Precision
from dask_rff.utils.warning import warn

_FLOAT64_EPSILON = np.finfo(np.float64).eps
# The relative error of fitted values, and of sums of squared errors, that the docs promise.
_TOLERANCE = 1e-3

# With noise at this share of the smallest eigenvalue, predictions move by about 1e-4 for the worst
# targets, which are pure noise. That leaves a margin below `_TOLERANCE`.
TOLERATED_NOISE = 5e-3
# With noise at this share, each pass of iterative refinement gains a digit.
REFINABLE_NOISE = 0.1
# The error from quantisation was at most 1.3 times its estimate in 99 of 100 random fits.
QUANTISATION_MARGIN = 1.3
# The random vectors that estimate that error, as in Hutchinson's trace estimator. A heuristic.
_N_PROBES = 16

# The relative error that weighting and deflating add to centred features: a few epsilons.
_FLOAT32_CENTRED_ERROR = 3e-7
# An error that was measured on a few rows is overstated by this factor. A heuristic.
_MEASURED_ERROR_MARGIN = 1.25
# The relative error of a float64 mean, in epsilons. A heuristic.
_MEAN_EPSILONS = 8
# The relative error of a floating-point sum of products, in epsilons. A heuristic.
_PRODUCT_EPSILONS = 4
# What the rounding of the features adds to that, relative to their uncentred squares. A heuristic.
_FEATURE_EPSILONS = 0.01
# The share of its bound that floating-point noise adds to a sum of squared errors. This is twice
# the largest that was measured, on fits with and without noise in y.
_REALISED_NOISE_SHARE = 0.15
# The relative error that a subtraction may leave in a sum of squares: a tenth of `_TOLERANCE`.
_MAX_CANCELLATION_ERROR = 1e-4

# The tightest tolerance of an iterative solver for which float32 gradients are tried. A heuristic.
_MIN_FLOAT32_TOL = 1e-5
# What a preconditioner adds to the penalty makes a solver seem nearer convergence than it is, by up
# to the square root of their ratio. So it adds at most this multiple of the penalty.
MAX_PENALTY_INFLATION = 100
# What a preconditioner adds to its diagonal to outweigh the rounding error of its Cholesky factor,
# in epsilons of each diagonal entry itself. A heuristic.
JITTER_EPSILONS = 30


@dataclass(frozen=True)
class Rounding:
    """The properties of one precision."""

    # The floating-point type in which the features are computed.
    real: Precision
    # The error above which users are warned, as a multiple of the usual 0.1%.
    tolerance_factor: float = 1
    # The precision that "auto" moves to if this one proves too coarse.
    fallback: Precision | None = None
    # The size of the integers to which the features are quantised, or 0 if they are not.
    bits: int = 0

    @property
    def epsilon(self) -> float:
        return float(np.finfo(self.real).eps)

    @property
    def tolerance(self) -> str:
        """The tolerated error as text for messages, such as "0.1%"."""
        return f"{100 * _TOLERANCE * self.tolerance_factor:g}%"


# The coarsest comes first. Users ask for int8 as an approximation, so it may err by 2%.
ROUNDINGS: dict[Precision, Rounding] = {
    "int8": Rounding("float32", tolerance_factor=20, bits=8),
    "int16": Rounding("float32", fallback="float64", bits=16),
    "float32": Rounding("float32", fallback="float64"),
    "float64": Rounding("float64"),
}


def rounding_noise(
    squares: Array, raw_squares: Array, precision: Precision, rounded: bool, feature_error: float
) -> Array:
    """Estimate the rounding error of Z'Z along each feature, apart from that of quantisation.

    `squares` and `raw_squares` are each feature's centred and uncentred sums of squares. The
    products err in proportion to the first. If the features are themselves `rounded`, and not exact
    copies of the input, they also err in proportion to the second, which matters only when they
    hardly vary. For integers, `feature_error` is `FeatureMap.float32_error`.
    """
    rounding = ROUNDINGS[precision]
    rounded_squares = raw_squares if rounded else 0.0
    # Even an exactly constant feature keeps the error of its float64 mean.
    mean_noise = (_MEAN_EPSILONS * _FLOAT64_EPSILON) ** 2 * raw_squares
    if rounding.bits:
        # Integer products are exact, and the quantisation noise is counted as it is made.
        feature_noise = (_MEASURED_ERROR_MARGIN * feature_error) ** 2 * rounded_squares
        return _FLOAT32_CENTRED_ERROR**2 * squares + feature_noise + mean_noise
    in_epsilons = _PRODUCT_EPSILONS * squares + _FEATURE_EPSILONS * rounded_squares
    return rounding.epsilon * in_epsilons + mean_noise


def coef_is_inexact(
    moments: Moments,
    equations: Equations,
    coef: Array,
    penalty: float,
    precision: Precision,
    truncated: bool,
    tolerance_factor: float = 1,
) -> bool:
    """Whether rounding may have moved the fitted values by over `tolerance_factor` tolerances.

    `coef` (P×D) solves `equations` at this penalty. The solve was `truncated` if it left out
    eigenvectors of S whose eigenvalues were lost in the rounding error.
    """
    # Without a penalty, truncation is what gives the minimum-norm solution.
    if precision == "float64" and penalty == 0:
        return False
    if not equations.varying.any():
        return False
    if truncated:
        return True
    rounding = ROUNDINGS[precision]
    tolerance_factor *= rounding.tolerance_factor
    if not equations.exceeds(penalty, floor=equations.noise / TOLERATED_NOISE / tolerance_factor):
        return True
    if not rounding.bits:
        return False
    return not _quantisation_is_tolerable(
        moments, equations, coef, penalty, _TOLERANCE * tolerance_factor
    )


def _quantisation_is_tolerable(
    moments: Moments, equations: Equations, coef: Array, penalty: float, tolerance: float
) -> bool:
    """Whether quantising the features moves the fitted values by under this relative tolerance.

    It has three effects. On average it adds its noise to the penalty. By chance it also correlates
    with the residuals, and with the features.
    """
    noise = equations.noise
    fitted_squares = np.vdot(coef @ equations.S, coef)
    sse = max(equations.y_squares.sum() - 2 * np.vdot(coef, equations.G0) + fitted_squares, 0)
    # Chance correlations have a variance of one over Kish's effective sample size, which is small
    # when few rows carry most of the weight.
    chance_variance = max(moments.weight_squares / moments.weight**2, 1 / moments.n_weighted)

    allowed_squares = (tolerance / QUANTISATION_MARGIN) ** 2 * fitted_squares
    # The correlation with the features is charged in full. The other two effects perturb G0.
    allowed_squares -= chance_variance * len(noise) * (np.square(coef) @ noise).sum()
    from_added_penalty = noise * coef
    from_residuals = random_perturbations(noise, chance_variance * sse)
    perturbations = np.vstack([from_added_penalty, from_residuals])
    return perturbation_is_tolerable(equations, penalty, perturbations, allowed_squares)


def random_perturbations(noise: Array, size: float) -> Array:
    """Return random rows V of D entries with E[V'V] = size · diag(noise), the same at each call."""
    signs = np.random.RandomState(0).choice([-1.0, 1.0], (_N_PROBES, len(noise)))
    return signs * np.sqrt(size * noise / _N_PROBES)


def perturbation_is_tolerable(
    equations: Equations, penalty: float, perturbations: Array, allowed_squares: float
) -> bool:
    """Whether adding `perturbations` to G0 changes the fitted values little enough.

    For A = S + penalty·I, a row v (of D entries) moves them by the sum of squares v A⁻¹ S A⁻¹ v'.
    The total over the rows must be at most `allowed_squares`.
    """
    # An eigenvalue s of S contributes s / (s + penalty)², which is at most 1 / (4 penalty).
    if np.square(perturbations).sum() <= 4 * penalty * allowed_squares:
        return True
    # A⁻¹ S A⁻¹ = A⁻¹ - penalty · A⁻².
    whitening = replace(equations, G0=perturbations, has_many_penalties=False).whiten(penalty)
    coef_change = whitening.restore(whitening.target)
    fitted_change = np.square(whitening.target).sum() - penalty * np.square(coef_change).sum()
    return bool(fitted_change <= allowed_squares)


def warn_if_cancelled(moments: Moments, precision: Precision, penalty: float | None = None) -> None:
    """Warn of catastrophic cancellation: subtracted rows whose rounding error swamps the rest.

    A feature's error is compared with its sum of squares plus the penalty. Without a penalty, the
    median of the features' sums of squares stands in for it.
    """
    if moments.n_weighted <= 1:
        return
    z_squares = packed.diagonal(moments.zz, len(moments.z_mean))
    z_scale = z_squares + (np.median(z_squares) if penalty is None else penalty)
    for name, scale, cancelled in (
        ("X", z_scale, moments.z_cancelled),
        ("y", moments.yy, moments.y_cancelled),
    ):
        error = ROUNDINGS[precision].epsilon * cancelled
        if (error > _MAX_CANCELLATION_ERROR * np.maximum(scale, 0)).any():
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
    """For each output, whether rounding may exceed the tolerance of its sum of squared `errors`.

    That sum is computed as ‖y‖² - 2 c·g + c S c', for the output's rows c of `coef` and g of G0. It
    loses its digits when the fit is close.
    """
    rounding = ROUNDINGS[precision]
    quadratic_error = np.square(coef) @ moments.noise
    linear_error = np.sqrt(quadratic_error * moments.yy * rounding.epsilon)
    cancellation_error = _FLOAT64_EPSILON * moments.y_cancelled
    # Quantisation noise is an average and not a bound, so the squared errors gain all of it.
    realised_share = 1 if rounding.bits else _REALISED_NOISE_SHARE
    rounding_error = realised_share * (quadratic_error + linear_error) + cancellation_error
    return rounding_error > _TOLERANCE * rounding.tolerance_factor * errors


def safe_penalty(moments: Moments, precision: Precision) -> float:
    """Return twice a penalty that outweighs the rounding error even if S is singular."""
    for_sums = moments.noise.max() / (TOLERATED_NOISE * ROUNDINGS[precision].tolerance_factor)
    n_features = len(moments.noise)
    for_factorisation = n_features * _FLOAT64_EPSILON * moments.feature_squares().max()
    return float(2 * (for_sums + for_factorisation))


def float32_gradient_suffices(penalty: float, tol: float, gain: float, diagonal: float) -> bool:
    """Whether an iterative solver can reach `tol` with gradients that are summed in float32.

    The penalty must outweigh the rounding error of the gradient, and that of the Hessian, whose
    typical diagonal entry is `diagonal`. `gain` is the sum of squares by which the final features
    move if each raw feature errs by 1, which is large after an ill-conditioned mixing matrix.
    """
    relative_error = _PRODUCT_EPSILONS * ROUNDINGS["float32"].epsilon
    if tol < _MIN_FLOAT32_TOL:
        return False
    for_gradient = gain * (relative_error / tol) ** 2
    for_hessian = relative_error * diagonal
    return penalty >= max(for_gradient, for_hessian)


def float32_factor_suffices(penalty: float, diagonal: float) -> bool:
    """Whether a float32 preconditioner's jitter is harmless, given a Hessian's `diagonal` entry."""
    jitter = JITTER_EPSILONS * ROUNDINGS["float32"].epsilon * diagonal
    return jitter <= MAX_PENALTY_INFLATION * penalty
