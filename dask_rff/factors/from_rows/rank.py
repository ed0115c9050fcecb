"""The rank of Y (n×P), by cross-validation of its truncated singular value decomposition.

The leading right singular vectors V come from the training rows. Each entry of a held-out row is
then predicted from that row's *other* entries, by least squares on V. This is the eigenvector
method of Bro et al. (2008). Noise that is independent between columns cannot be predicted so,
however large it is, and neither overdispersion nor normalisation passes for a part.

Leaving out entry j divides its residual by 1 - h, for its leverage h = ‖V[j]‖². So one
decomposition gives the error at every rank, from products that keep Y sparse.
"""

import math

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import aslinearoperator

from dask_rff.factors.basis import TINY
from dask_rff.factors.from_rows.observations import Observations, product_at
from dask_rff.factors.from_rows.spectral import TOTAL_SMOOTHING, randomised_svd
from dask_rff.utils.arrays import Array, Matrix

# The largest rank that is ever chosen.
MAX_AUTO_RANK = 30

# The remaining constants are heuristics.

# One row in this many is held out at a time.
_N_FOLDS = 5
# Folds are repeated until about this many non-zero entries have been read, within these bounds.
_ENTRY_BUDGET = 4 * 10**6
_N_SPLITS = (1, 30)
# The smallest rank is taken whose error is within this fraction of the least,
_TOLERANCE = 1e-3
# or within this much of it. That covers the rounding error of a Y without noise.
_ROUNDING_ERROR = 1e-7
# A column that is a direction by itself has the leverage 1.
_MIN_LEVERAGE_COMPLEMENT = 1e-3


def rank_curve(Y: Observations) -> Array:
    """Return the held-out squared error at ranks 1, 2 and so on, as a fraction of that at rank 0.

    The splits have a fixed seed, so the rank depends only on the rows.
    """
    n_rows = len(Y)
    n_training_rows = n_rows - math.ceil(n_rows / _N_FOLDS)
    n_used_columns = int(np.count_nonzero(Y.values.sum(axis=0)))
    max_rank = min(MAX_AUTO_RANK, n_used_columns - 1, n_training_rows)
    if max_rank < 1:
        return np.ones(1)

    matrix = _standardised(Y)
    n_entries = (matrix != 0).sum()
    n_splits = int(np.clip(_ENTRY_BUDGET // n_entries, *_N_SPLITS))
    rng = np.random.RandomState(0)
    errors = np.zeros(max_rank + 1)
    for split in range(n_splits):
        if split % _N_FOLDS == 0:
            folds = rng.permutation(n_rows) % _N_FOLDS
        is_held_out = folds == split % _N_FOLDS
        V = randomised_svd(aslinearoperator(matrix[~is_held_out]), max_rank, rng).V
        errors += _left_out_errors(matrix[is_held_out], V)
    return errors[1:] / max(errors[0], TINY)


def best_rank(curve: Array) -> int:
    """Return the smallest rank that predicts about as well as any."""
    threshold = curve.min() * (1 + _TOLERANCE) + _ROUNDING_ERROR
    return 1 + int(np.argmax(curve <= threshold))


def _standardised(Y: Observations) -> Matrix:
    """Divide each entry by the root of its row's and column's totals, which keeps the rank.

    A missing entry first gets the value that those totals imply.
    """
    mean_profile, depths = Y.mean_profile_and_depths()
    values = Y.values.astype(float)
    if Y.missing.nnz:
        values = values + product_at(Y.missing, depths[:, None], mean_profile[:, None])
    row_scales = (depths + TOTAL_SMOOTHING * depths.mean()) ** -0.5
    column_scales = (mean_profile + TOTAL_SMOOTHING / len(mean_profile)) ** -0.5
    return scipy.sparse.diags_array(row_scales) @ values @ scipy.sparse.diags_array(column_scales)


def _left_out_errors(rows: Matrix, V: Array) -> Array:
    """Return the sum of squared leave-one-entry-out errors with 0, 1, 2... columns of V."""
    scores = rows @ V
    cross_products = rows.T @ scores
    score_products = scores.T @ scores
    residual_squares = np.ones(rows.shape[0]) @ rows**2
    leverages = np.zeros(len(V))
    errors = [residual_squares.sum()]
    for k, direction in enumerate(V.T):
        # Each column's sum of this score times its residuals from the earlier directions.
        covariances = cross_products[:, k] - V[:, :k] @ score_products[:k, k]
        residual_squares += direction * (direction * score_products[k, k] - 2 * covariances)
        leverages += direction**2
        complements = np.maximum(1 - leverages, _MIN_LEVERAGE_COMPLEMENT)
        errors.append(np.sum(np.maximum(residual_squares, 0) / complements**2))
    return np.array(errors)
