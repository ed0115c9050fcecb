"""A length scale for each column, by the marginal likelihood of a Gaussian process on landmarks.

This is automatic relevance determination (MacKay 1994; Neal 1996) with the Matérn 3/2 kernel
k = (1 + s) exp(-s), s = √3 ‖(x - l) / length scales‖. Let Z be the Nyström features, S = Z'Z,
G0 = Y'Z, and a the ratio of the noise's variance to the signal's. With the signal's variance
profiled out, the negative log likelihood of n rows and P outputs is

    (nP/2) log(‖Y‖² - tr G0 (S + aI)⁻¹ G0') + (P/2) log det(I + S/a).

Columns that show no effect by themselves (`screening.py`) are *doubtful*. Their length scales share
one more factor, so that hundreds of them can fade together, and yet any one can stand out.

`selection.py` calls it for the self-tuning models. X is n×p, and there are m landmarks.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize

from dask_rff.tabular.kernel.screening import has_marginal_effect
from dask_rff.utils.arrays import Array

# Added to the landmarks' kernel matrix, times the root of their number, so that it factorises.
_JITTER = 1e-7
# The prior standard deviation of each log length scale about their mean. It matters for few rows.
_PRIOR_DEVIATION = 2.0
# Bounds on the natural logarithms: of a length scale over the first guess, and of the penalty a.
_LOG_LENGTH_RANGE = (-5.0, 7.0)
_LOG_PENALTY_RANGE = (-14.0, 7.0)
_LOG_SHARED_FACTOR_RANGE = (0.0, 7.0)
# At first, all doubtful columns together add no more to a distance than the others, or this many.
_MIN_EQUIVALENT_COLUMNS = 8
# L-BFGS-B's first step is the gradient itself. Over nP / 20, that is about 1 in the logarithms.
_OBSERVATIONS_PER_UNIT_STEP = 20
# Beyond this distance, products of the kernel's values would be subnormal and slow.
_MAX_DISTANCE = 100.0


class LengthScales(NamedTuple):
    """The hyperparameters of the Gaussian process."""

    lengths: Array
    # The ratio of the noise's variance to the signal's, for weights that average 1.
    penalty: float


def learn_length_scales(
    X: Array,
    Y: Array,
    weights: Array,
    landmarks: Array,
    n_steps: int,
    is_out_of_time: Callable[[], bool] = lambda: False,
) -> LengthScales:
    """Maximise the posterior for X (n×p) and Y (n×P) by L-BFGS."""
    # The weights are rescaled to sum to Kish's effective sample size, (Σw)² / Σw².
    weights = weights / weights.mean()
    design_effect = np.square(weights).mean()
    root_weights = np.sqrt(weights / design_effect)[:, None]
    Y = root_weights * (Y - np.average(Y, axis=0, weights=weights))

    if not Y.any():
        return LengthScales(np.full(X.shape[1], _typical_distance(X.var(axis=0))), design_effect)

    Y /= np.abs(Y).max()
    is_doubtful = ~has_marginal_effect(X, Y, root_weights)
    n_equivalent = max(np.sum(~is_doubtful), _MIN_EQUIVALENT_COLUMNS)
    dilution = max(is_doubtful.sum() / n_equivalent, 1)
    first_guess = np.log(_typical_distance(X.var(axis=0) / np.where(is_doubtful, dilution, 1)))
    n_columns = X.shape[1]
    column_bounds = [np.add(first_guess, _LOG_LENGTH_RANGE)] * n_columns

    def stop_if_late(_: Array) -> None:
        if is_out_of_time():
            raise StopIteration

    parameters = scipy.optimize.minimize(
        _negative_log_posterior,
        np.r_[np.full(n_columns, first_guess), np.log(dilution) / 2, 0.0],
        args=(is_doubtful, X, Y, root_weights, landmarks),
        method="L-BFGS-B",
        jac=True,
        callback=stop_if_late,
        bounds=[*column_bounds, _LOG_SHARED_FACTOR_RANGE, _LOG_PENALTY_RANGE],
        options={"maxfun": n_steps, "maxiter": n_steps, "maxcor": 30, "ftol": 1e-8},
    ).x
    log_parameters = _with_shared_factor(parameters, is_doubtful)
    penalty = design_effect * np.exp(log_parameters[-1])
    return LengthScales(np.exp(log_parameters[:-1]), float(penalty))


def _typical_distance(column_variances: Array) -> float:
    """Return the root mean square distance between two rows."""
    return float(np.sqrt(max(2 * column_variances.sum(), 1e-12)))


def _with_shared_factor(parameters: Array, is_doubtful: Array) -> Array:
    """Fold the shared factor into the p length scales before it. All are logarithms, as is a."""
    return np.append(parameters[:-2] + parameters[-2] * is_doubtful, parameters[-1])


def _negative_log_posterior(
    parameters: Array, is_doubtful: Array, X: Array, Y: Array, root_weights: Array, landmarks: Array
) -> tuple[float, Array]:
    """Add the normal prior to `negative_log_likelihood`, and scale both results for L-BFGS-B."""
    log_parameters = _with_shared_factor(parameters, is_doubtful)
    value, gradient = negative_log_likelihood(log_parameters, X, Y, root_weights, landmarks)
    gradient = np.insert(gradient, -1, gradient[:-1] @ is_doubtful)
    log_lengths = parameters[:-2]
    z_scores = (log_lengths - log_lengths.mean()) / _PRIOR_DEVIATION
    gradient[:-2] += z_scores / _PRIOR_DEVIATION
    n_observations = np.vdot(root_weights, root_weights) * Y.shape[1]
    scale = n_observations / _OBSERVATIONS_PER_UNIT_STEP + 1
    return (value + z_scores @ z_scores / 2) / scale, gradient / scale


def negative_log_likelihood(
    log_parameters: Array, X: Array, Y: Array, root_weights: Array, landmarks: Array
) -> tuple[float, Array]:
    """Return the formula above, and its gradient by the p log length scales and by log a.

    Y has been centred, and multiplied by the square roots of the rows' weights (n×1).
    """
    n = np.vdot(root_weights, root_weights)
    P = Y.shape[1]
    m = len(landmarks)
    identity = np.eye(m)
    penalty = np.exp(log_parameters[-1])
    factors = np.sqrt(3) * np.exp(-log_parameters[:-1])
    scaled_rows = factors * X
    scaled_landmarks = factors * landmarks

    # Z = K_nm T, where T T' is the inverse of K_mm.
    K_nm, decay_nm = _matern(scaled_rows, scaled_landmarks)
    K_mm, decay_mm = _matern(scaled_landmarks, scaled_landmarks)
    landmark_factor = np.linalg.cholesky(K_mm + _JITTER * m**0.5 * identity)
    T = scipy.linalg.solve_triangular(landmark_factor, identity, lower=True).T
    K_nm *= root_weights
    Z = K_nm @ T

    # The ridge fit, whose penalised sum of squares is ‖Y‖² - tr G0 (S + aI)⁻¹ G0'.
    ridge_factor = np.linalg.cholesky(Z.T @ Z + penalty * identity)
    inverse = scipy.linalg.cho_solve((ridge_factor, True), identity)
    coef = inverse @ (Z.T @ Y)
    residuals = Y - Z @ coef
    sum_of_squares = np.vdot(residuals, residuals) + penalty * np.vdot(coef, coef)
    log_determinant = 2 * np.log(ridge_factor.diagonal()).sum() - m * log_parameters[-1]
    value = n * P / 2 * np.log(sum_of_squares) + P / 2 * log_determinant

    # The derivatives by each entry of the two kernel matrices.
    noise_precision = n * P / sum_of_squares
    dual_coef = T @ coef
    by_K_nm = Z @ (P * inverse @ T.T)
    by_K_nm -= noise_precision * residuals @ dual_coef.T
    by_K_nm *= root_weights
    fit_term = penalty * noise_precision * dual_coef @ dual_coef.T
    by_K_mm = (fit_term + P * T @ (penalty * inverse - identity) @ T.T) / 2

    # An entry's derivative by a log length scale is exp(-s) times that column's squared distance.
    by_lengths = _squared_differences(by_K_nm * decay_nm, scaled_rows, scaled_landmarks)
    by_lengths += _squared_differences(by_K_mm * decay_mm, scaled_landmarks, scaled_landmarks)
    by_penalty = penalty * (noise_precision * np.vdot(coef, coef) + P * inverse.trace()) - P * m
    return float(value), np.append(by_lengths, by_penalty / 2)


def _matern(U: Array, V: Array) -> tuple[Array, Array]:
    """Return (1 + s) exp(-s) and exp(-s), for the distances s between the rows of U and of V."""
    # One product gives ‖u‖² - 2 u·v + ‖v‖², and the steps after it work in place.
    left = np.column_stack([U, np.vecdot(U, U), np.ones(len(U))])
    right = np.vstack([-2 * V.T, np.ones(len(V)), np.vecdot(V, V)])
    s = left @ right
    np.clip(s, 0, _MAX_DISTANCE**2, out=s)
    np.sqrt(s, out=s)
    decay = np.negative(s)
    np.exp(decay, out=decay)
    s += 1
    s *= decay
    return s, decay


def _squared_differences(weights: Array, U: Array, V: Array) -> Array:
    """Return, for each column k, Σᵢⱼ weights[i, j] (U[i, k] - V[j, k])²."""
    cross_terms = np.einsum("ik,ik->k", U, weights @ V)
    return weights.sum(axis=1) @ U**2 + weights.sum(axis=0) @ V**2 - 2 * cross_terms
