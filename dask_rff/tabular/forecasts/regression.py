"""Ridge regressions of one-step errors on those of other columns, validated on runs of periods.

`effects.py` fits one to all series together, and one to each series by itself. There are n
observations, k columns and G groups.
"""

import numpy as np

from dask_rff.numerics.paired_test import is_improvement
from dask_rff.utils.arrays import Array

_N_FOLDS = 4
# Neighbouring periods err alike, so the folds take turns at this many runs of them.
_N_RUNS = 20
# The penalties that are tried, for columns whose errors have a mean square of 1.
_PENALTIES = 1e-3, 0.01, 0.1, 0.3, 1.0
# What is left of a column that never changes within a series is rounding error.
_MIN_RELATIVE_VARIANCE = 1e-6


def validated_ridge(
    Z: Array, y: Array, weights: Array, periods: Array, groups: Array
) -> Array | None:
    """Return each group's coefficients (G×k), or None if held-out periods show no clear gain.

    The groups are numbered from 0, and share the penalty.
    """
    _, period_numbers = np.unique(periods, return_inverse=True)
    n_periods = period_numbers.max() + 1
    folds = period_numbers * min(_N_RUNS, n_periods) // n_periods % _N_FOLDS
    n_columns = Z.shape[1]
    fold_S = np.zeros((_N_FOLDS, groups.max() + 1, n_columns, n_columns))
    fold_G = np.zeros(fold_S.shape[:-1])
    cells = groups * _N_FOLDS + folds
    order = np.argsort(cells, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(cells[order])) + 1):
        weighted = Z[rows].T * weights[rows]
        fold_S[folds[rows[0]], groups[rows[0]]] = weighted @ Z[rows]
        fold_G[folds[rows[0]], groups[rows[0]]] = weighted @ y[rows]
    S = fold_S.sum(axis=0)
    G = fold_G.sum(axis=0)
    # Smoothing leaves little of a slow column, so each is penalised in proportion to what is left.
    variances = S.diagonal(axis1=1, axis2=2)
    ridge = (variances + _MIN_RELATIVE_VARIANCE * variances.max() + 1e-12)[..., None] * np.eye(
        n_columns
    )

    def held_out_losses(penalty: float) -> Array:
        coef = np.linalg.solve(S - fold_S + penalty * ridge, (G - fold_G)[..., None])[..., 0]
        return weights * np.square(y - np.vecdot(Z, coef[folds, groups]))

    penalty = min(_PENALTIES, key=lambda penalty: held_out_losses(penalty).sum())
    # The series of one period err together, so each period counts once.
    baseline = np.bincount(period_numbers, weights * y**2)
    if not is_improvement(baseline, np.bincount(period_numbers, held_out_losses(penalty))):
        return None
    return np.linalg.solve(S + penalty * ridge, G[..., None])[..., 0]
