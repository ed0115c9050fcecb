"""Quick fits on the features of a sample, by which one bandwidth is compared with another."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import scipy.optimize

from dask_rff.numerics import lapack
from dask_rff.numerics.draws import Stream, generator
from dask_rff.numerics.flaws import clipped
from dask_rff.numerics.targets import Targets, mean_and_squares
from dask_rff.utils.arrays import Array, Matrix, dense

# Takes features (n×D), responses (n×P), weights, and the share of all rows that these are, to an
# estimate of the squared error on new rows.
Trial: TypeAlias = Callable[[Array, Array, Array, float], float]

_MOST_RESPONSES, _MOST_NON_NEGATIVE = 16, 4


def trial_responses(y: Matrix, targets: Targets, most: int = _MOST_RESPONSES) -> Array:
    """Return at most a few columns that stand for y: its largest outputs or commonest classes."""
    Y, classes = targets.responses(y)
    sizes = mean_and_squares(Y, np.ones(Y.shape[0]))[classes is None]
    Y = dense(Y[:, np.argsort(-sizes, kind="stable")[:most]])
    Y = clipped(Y) if classes is None else Y
    return Y / (np.abs(Y).max() or 1.0)


def ridge_trial(
    Z: Array,
    Y: Array,
    weights: Array,
    share: float,
    *,
    penalty: float | None = None,
    centred: bool = True,
) -> float:
    """Return the error of leaving out one row at a time, at this penalty or else at the best."""
    n, unit = len(Y), weights.mean()
    roots = np.sqrt(weights / unit)[:, None]
    Z, Y = (roots * (A - centred * np.average(A, axis=0, weights=weights)) for A in (Z, Y))
    is_wide = Z.shape[1] > n
    values, vectors = lapack.eigenpairs(lapack.column_products(Z.T.copy() if is_wide else Z).T)
    is_kept = values > 1e-11 * values[-1]
    values, vectors = values[is_kept], vectors[:, is_kept]
    # The rows' coordinates along their principal directions.
    U = vectors if is_wide else Z @ (vectors / np.sqrt(values))
    penalties = np.logspace(-5, 3, 9) if penalty is None else np.array([penalty * share / unit])
    kept, along = values / (values + penalties[:, None]), U.T @ Y
    leverages = np.square(U) @ kept.T + centred * np.square(roots) / n
    fitted = U @ np.hstack([own[:, None] * along for own in kept])
    errors = np.square(Y[:, None] - fitted.reshape(n, len(kept), -1)).sum(axis=2)
    return float(np.min(np.mean(errors / np.maximum(1 - leverages, 1e-9) ** 2, axis=0)))


def non_negative_trial(Z: Array, Y: Array, weights: Array, share: float) -> float:
    """Return the held-out error of a fit whose coefficients are at least 0."""
    is_held = np.arange(len(Y)) % 4 == 3
    if Y.shape[1] > _MOST_NON_NEGATIVE:
        # Mixtures of the outputs are non-negative too, and cost a solve each.
        groups = generator(0, Stream.STARTS).permutation(Y.shape[1]) % _MOST_NON_NEGATIVE
        Y = Y @ (groups[:, None] == np.arange(_MOST_NON_NEGATIVE))
    weighted = Z[~is_held] * weights[~is_held, None]
    S = weighted.T @ Z[~is_held]
    factor = np.linalg.cholesky(S + (1e-8 * S.trace() / len(S) + 1e-300) * np.eye(len(S)))
    targets = scipy.linalg.solve_triangular(factor, weighted.T @ Y[~is_held], lower=True)
    coef = [scipy.optimize.nnls(factor.T, own, maxiter=100 * len(S))[0] for own in targets.T]
    return float(weights[is_held] @ np.square(Z[is_held] @ np.transpose(coef) - Y[is_held]).sum(1))
