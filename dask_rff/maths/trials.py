"""Quick fits on the features of a sample, by which one bandwidth is compared with another."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import scipy.optimize

from dask_rff.maths import lapack
from dask_rff.maths.draws import Stream, generator
from dask_rff.maths.flaws import clipped
from dask_rff.maths.targets import Targets
from dask_rff.utils.arrays import Array, Matrix, dense

# Takes features (n×D), responses (n×P), weights, and the share of all rows that these are, to an
# estimate of the squared error on new rows.
Trial: TypeAlias = Callable[[Array, Array, Array, float], float]

_MOST_RESPONSES, _MOST_NON_NEGATIVE = 16, 4
# Generalised cross-validation overfits small samples unless each degree of freedom counts for this
# much (Kim and Gu 2004).
_CAUTION = 1.4


def trial_responses(y: Matrix, targets: Targets) -> Array:
    """Return at most a few columns that stand for y: its largest outputs or commonest classes."""
    Y, classes = targets.responses(y)
    sizes = Y.var(axis=0) if classes is None else Y.sum(axis=0)
    Y = dense(Y[:, np.argsort(-sizes, kind="stable")[:_MOST_RESPONSES]])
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
    """Return the error by generalised cross-validation, at this penalty or else at the best."""
    n, unit = len(Y), weights.mean()
    roots = np.sqrt(weights / unit)[:, None]
    Z, Y = (roots * (A - centred * np.average(A, axis=0, weights=weights)) for A in (Z, Y))
    is_wide = Z.shape[1] > n
    values, vectors = lapack.eigenpairs(lapack.column_products(Z.T.copy() if is_wide else Z).T)
    values = np.maximum(values, 1e-12 * values[-1] + 1e-300)
    # The squares of Y along each principal direction of the rows.
    along = vectors.T @ Y if is_wide else vectors.T @ (Z.T @ Y) / np.sqrt(values)[:, None]
    along, beyond = np.square(along).sum(axis=1), np.square(Y).sum()
    penalties = np.logspace(-5, 4, 19) if penalty is None else np.array([penalty * share / unit])
    kept = values / (values + penalties[:, None])
    errors = max(beyond - along.sum(), 1e-9 * beyond) + np.square(1 - kept) @ along
    spare = np.maximum(1 - (_CAUTION * kept.sum(axis=1) + centred) / n, 1e-3)
    return float(np.min(errors / n / spare**2))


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
