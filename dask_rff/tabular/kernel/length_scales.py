"""A length scale for each column, by the marginal likelihood of a Gaussian process on landmarks.

This is automatic relevance determination (MacKay 1994; Neal 1996) with the Matérn 3/2 kernel
k = (1 + s) exp(-s), s = √3 ‖(x - l) / lengths‖. For Nyström features Z, S = Z'Z and G0 = Y'Z, and
with the signal's variance profiled out, minus the log likelihood of n rows and P outputs is

    (nP/2) log(‖Y‖² - tr G0 (S + aI)⁻¹ G0') + (P/2) log det(I + S/a).
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.optimize

from dask_rff.utils.arrays import Array

_JITTER = 1e-7
# The prior deviation of each log length scale about their mean. It tells only where rows are few.
_SPREAD = 2.0
# Bounds on the natural logarithms of a length scale, beside the first guess, and of the penalty.
_LENGTH_RANGE, _PENALTY_RANGE = (-5.0, 7.0), (-14.0, 7.0)


@dataclass(frozen=True, eq=False)
class Relevance:
    lengths: Array
    # The ratio of the noise's variance to the signal's, for weights that average 1.
    penalty: float


def learn_relevance(
    X: Array, Y: Array, weights: Array, landmarks: Array, n_steps: int
) -> Relevance:
    """Maximise the likelihood of Y (n×P) by L-BFGS, from the same length scale for all columns."""
    # A weight is a share of an observation, and together they count as (Σw)² / Σw² of those.
    weights = weights / weights.mean()
    unit = np.square(weights).mean()
    roots = np.sqrt(weights / unit)[:, None]
    Y = roots * (Y - np.average(Y, axis=0, weights=weights))
    start = np.full(X.shape[1] + 1, np.log(max(2 * X.var(axis=0).sum(), 1e-12)) / 2)
    start[-1] = 0.0
    if Y.any():
        bounds = [np.add(start[0], _LENGTH_RANGE)] * X.shape[1] + [_PENALTY_RANGE]
        options = {"maxfun": n_steps, "maxiter": n_steps, "maxcor": 30, "ftol": 1e-8}
        data = X, Y / np.abs(Y).max(), roots, landmarks
        start = scipy.optimize.minimize(
            _posterior, start, data, "L-BFGS-B", jac=True, bounds=bounds, options=options
        ).x
    return Relevance(np.exp(start[:-1]), float(unit * np.exp(start[-1])))


def _posterior(logs: Array, X: Array, Y: Array, roots: Array, L: Array) -> tuple[float, Array]:
    value, gradient = negative_log_likelihood(logs, X, Y, roots, L)
    apart = (logs[:-1] - logs[:-1].mean()) / _SPREAD
    gradient[:-1] += apart / _SPREAD
    # L-BFGS-B's first step is the gradient itself, so this is put at a size of about 1.
    size = np.vdot(roots, roots) * Y.shape[1] / 20 + 1
    return (value + apart @ apart / 2) / size, gradient / size


def negative_log_likelihood(
    logs: Array, X: Array, Y: Array, roots: Array, landmarks: Array
) -> tuple[float, Array]:
    """Return it and its gradient, for the logarithms of the length scales and then the penalty.

    The rows of Y have been multiplied by `roots`, the square roots of their weights (n×1).
    A row counts as often as its weight says.
    """
    n, P, penalty, eye = np.vdot(roots, roots), Y.shape[1], np.exp(logs[-1]), np.eye(len(landmarks))
    U, V = (np.sqrt(3) * np.exp(-logs[:-1]) * points for points in (X, landmarks))
    (cross, cross_decay), (own, own_decay) = _matern(U, V), _matern(V, V)
    factor = np.linalg.cholesky(own + _JITTER * len(eye) ** 0.5 * eye)
    T = scipy.linalg.solve_triangular(factor, eye, lower=True).T
    cross *= roots
    Z = cross @ T
    factor = np.linalg.cholesky(Z.T @ Z + penalty * eye)
    inverse = scipy.linalg.cho_solve((factor, True), eye)
    coef = inverse @ (Z.T @ Y)
    residuals = Y - Z @ coef
    unexplained = np.vdot(residuals, residuals) + penalty * np.vdot(coef, coef)
    log_det = 2 * np.log(factor.diagonal()).sum() - len(eye) * logs[-1]
    value = n * P / 2 * np.log(unexplained) + P / 2 * log_det

    # The derivatives by each entry of the two kernel matrices, and from them by the length scales.
    precision, raw = n * P / unexplained, T @ coef
    by_cross = Z @ (P * inverse @ T.T)
    by_cross -= precision * residuals @ raw.T
    by_cross *= roots
    by_own = (penalty * precision * raw @ raw.T + P * T @ (penalty * inverse - eye) @ T.T) / 2
    by_lengths = _spread(by_cross * cross_decay, U, V) + _spread(by_own * own_decay, V, V)
    by_penalty = penalty * (precision * np.vdot(coef, coef) + P * inverse.trace()) - P * len(eye)
    return float(value), np.append(by_lengths, by_penalty / 2)


def _matern(U: Array, V: Array) -> tuple[Array, Array]:
    """Return (1 + s) exp(-s) and exp(-s), for the distances s between the rows of U and of V."""
    s = np.column_stack([U, np.vecdot(U, U), np.ones(len(U))]) @ np.vstack(
        [-2 * V.T, np.ones(len(V)), np.vecdot(V, V)]
    )
    # Beyond this distance, products of the kernel would be subnormal and slow.
    np.sqrt(np.clip(s, 0, 100.0**2, out=s), out=s)
    decay = np.negative(s)
    np.exp(decay, out=decay)
    s += 1
    s *= decay
    return s, decay


def _spread(weights: Array, U: Array, V: Array) -> Array:
    """Return, for each column, Σ weights[i, j] (U[i] - V[j])²."""
    products = np.einsum("ik,ik->k", U, weights @ V)
    return weights.sum(axis=1) @ U**2 + weights.sum(axis=0) @ V**2 - 2 * products
