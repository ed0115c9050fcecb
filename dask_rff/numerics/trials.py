"""Quick cross-validated fits on the features of a sample, by which bandwidths are compared.

A *trial* estimates the squared error on new rows of the kind of model that will be fitted. A
feature map whose bandwidth is left open calls its model's trial for each candidate, and takes the
one with the least error. Only the errors of one trial are comparable with each other.

There are D features and P outputs.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import scipy.linalg
import scipy.optimize

from dask_rff.numerics import lapack
from dask_rff.numerics.cleaning import clip_outliers
from dask_rff.numerics.draws import Stream, generator
from dask_rff.numerics.targets import Targets, mean_and_squares
from dask_rff.utils.arrays import Array, Matrix, dense

# Takes features (n×D), responses (n×P), weights (n), and the sample's share of all rows.
Trial: TypeAlias = Callable[[Array, Array, Array, float], float]

# The responses that a trial fits at most, to bound its cost. A heuristic.
_MAX_RESPONSES = 16
# The same for a non-negative fit, which needs a separate solve for each. A heuristic.
_MAX_NON_NEGATIVE_RESPONSES = 4
# The penalties that `ridge_trial` tries if it is given none, for weights of mean 1. A heuristic.
_PENALTY_GRID = np.logspace(-5, 3, 9)
# Eigenvalues below this share of the largest are treated as rounding error. A heuristic.
_MIN_RELATIVE_EIGENVALUE = 1e-11
# The least value of 1 - leverage, which keeps an interpolated row from dividing by zero.
_MIN_LEVERAGE_COMPLEMENT = 1e-9
# `non_negative_trial` validates on one row in this many. A heuristic.
_VALIDATION_PERIOD = 4
# What it adds to the diagonal so that a Cholesky factor exists, as a share of the diagonal's mean.
_RELATIVE_JITTER = 1e-8
# And what it adds in case all the features are zero.
_ABSOLUTE_JITTER = 1e-300
# The iterations that it allows NNLS for each feature, far above SciPy's default of 3.
_NNLS_ITERATIONS_PER_FEATURE = 100


def trial_responses(y: Matrix, targets: Targets, max_columns: int = _MAX_RESPONSES) -> Array:
    """Return at most `max_columns` dense columns that stand for y in trials, scaled into [-1, 1].

    They are the indicators of the commonest classes, or else the outputs of largest variance with
    their outliers clipped.
    """
    Y, classes = targets.responses(y)
    means, squares = mean_and_squares(Y, weights=np.ones(Y.shape[0]))
    importance = squares if classes is None else means
    Y = dense(Y[:, np.argsort(-importance, kind="stable")[:max_columns]])
    if classes is None:
        Y = clip_outliers(Y)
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
    """Return the mean of the `leave_one_out_errors`."""
    errors, _ = leave_one_out_errors(Z, Y, weights, share, penalty=penalty, centred=centred)
    return float(errors.mean())


def leave_one_out_errors(
    Z: Array,
    Y: Array,
    weights: Array,
    share: float = 1.0,
    *,
    penalty: float | None = None,
    centred: bool = True,
    grid: Array = _PENALTY_GRID,
) -> tuple[Array, float]:
    """Return each row's weighted squared leave-one-out error in ridge regression, and the penalty.

    A row's leave-one-out residual is its residual over 1 - its leverage, so one eigendecomposition
    serves every row and penalty. `penalty` is that of the fit to all rows, and is scaled down by
    the sample's `share` of them. For None, the best of the `grid` is taken. A `centred` fit has an
    unpenalised intercept.
    """
    n_rows = len(Y)
    mean_weight = weights.mean()
    root_weights = np.sqrt(weights / mean_weight)[:, None]
    if centred:
        Z = Z - np.average(Z, axis=0, weights=weights)
        Y = Y - np.average(Y, axis=0, weights=weights)
    Z = root_weights * Z
    Y = root_weights * Y
    penalties = grid if penalty is None else np.array([penalty * share / mean_weight])

    # For each penalty, the hat matrix is U diag(shrinkage) U', plus the intercept's part.
    eigenvalues, U = _left_singular_vectors(Z)
    shrinkages = eigenvalues / (eigenvalues + penalties[:, None])
    leverages = np.square(U) @ shrinkages.T
    if centred:
        leverages += np.square(root_weights) / n_rows

    # One product gives the fitted values for all penalties, as n×penalties×P.
    projections = U.T @ Y
    fitted = U @ np.hstack([shrinkage[:, None] * projections for shrinkage in shrinkages])
    fitted = fitted.reshape(n_rows, len(penalties), -1)
    squared_residuals = np.square(Y[:, None] - fitted).sum(axis=2)
    left_out_errors = squared_residuals / np.maximum(1 - leverages, _MIN_LEVERAGE_COMPLEMENT) ** 2
    best = left_out_errors.mean(axis=0).argmin()
    return left_out_errors[:, best], float(penalties[best])


def _left_singular_vectors(Z: Array) -> tuple[Array, Array]:
    """Return the squares of Z's non-negligible singular values, and their left vectors (n×k).

    They come from the eigendecomposition of the smaller of Z Z' and Z'Z.
    """
    is_wide = Z.shape[1] > Z.shape[0]
    cross_products = lapack.column_products(Z.T.copy() if is_wide else Z)
    eigenvalues, eigenvectors = lapack.eigenpairs(cross_products.T)
    # The eigenvectors have overwritten this matrix, and its name would keep all of them alive.
    del cross_products
    is_significant = eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
    eigenvalues = eigenvalues[is_significant]
    eigenvectors = eigenvectors[:, is_significant]
    if is_wide:
        return eigenvalues, eigenvectors
    return eigenvalues, Z @ (eigenvectors / np.sqrt(eigenvalues))


def non_negative_trial(Z: Array, Y: Array, weights: Array, share: float) -> float:
    """Return the weighted sum of squared validation errors of non-negative least squares (NNLS).

    The fit has no penalty, so `share` is not used.
    """
    n_responses = Y.shape[1]
    if n_responses > _MAX_NON_NEGATIVE_RESPONSES:
        # Sums of responses have non-negative coefficients too, so random groups can stand for them.
        groups = generator(0, Stream.STARTS).permutation(n_responses) % _MAX_NON_NEGATIVE_RESPONSES
        Y = Y @ (groups[:, None] == np.arange(_MAX_NON_NEGATIVE_RESPONSES))

    is_validation = np.arange(len(Y)) % _VALIDATION_PERIOD == _VALIDATION_PERIOD - 1
    is_training = ~is_validation
    weighted_Z = Z[is_training] * weights[is_training, None]
    S = weighted_Z.T @ Z[is_training]
    n_features = len(S)

    # With L L' = S, minimising ‖L'c - L⁻¹ Z'y‖ is the same problem, in D rows and not n.
    jitter = _RELATIVE_JITTER * S.trace() / n_features + _ABSOLUTE_JITTER
    L = np.linalg.cholesky(S + jitter * np.eye(n_features))
    reduced_Y = scipy.linalg.solve_triangular(L, weighted_Z.T @ Y[is_training], lower=True)
    max_iterations = _NNLS_ITERATIONS_PER_FEATURE * n_features
    coef = [scipy.optimize.nnls(L.T, column, maxiter=max_iterations)[0] for column in reduced_Y.T]

    residuals = Z[is_validation] @ np.transpose(coef) - Y[is_validation]
    return float(weights[is_validation] @ np.square(residuals).sum(axis=1))
