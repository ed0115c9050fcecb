"""Two flaws of real tables that would mislead what is learnt from a sample: copies and outliers."""

import numpy as np
import pandas as pd
import scipy.sparse

from dask_rff.utils.arrays import Array, Matrix

# Fewer distinct rows than this are levels, and not copies.
FEWEST_ORIGINALS = 20
# Rows that repeat more often than this on average are levels, even if their y never differs.
_MOST_COPIES = 20
# Below this chance that two rows agree in y, those that do are hardly a coincidence.
_RARE_AGREEMENT = 0.05


def are_copies(keys: Array, Y: Array) -> bool:
    """Whether rows with the same key are copies of one observation, as their y (n×P) shows.

    A few of them may have been edited. Rows that often differ in y are separate observations.
    """
    distinct, first, which = np.unique(keys, return_index=True, return_inverse=True)
    if (n_repeats := len(keys) - len(distinct)) == 0 or len(distinct) * _MOST_COPIES < len(keys):
        return False
    counts = np.unique(Y[first], axis=0, return_counts=True)[1]
    chance = counts @ (counts - 1) / max(len(first) * (len(first) - 1), 1)
    # Labels that are easy to predict agree often without being copies.
    allowed = 0.5 if chance < _RARE_AGREEMENT else 0.05 * (1 - chance)
    return bool((Y[first][which] != Y).any(axis=1).sum() <= allowed * n_repeats)


def row_groups(X: Matrix) -> Array:
    """Return a number for each row, which only equal rows share, counting up as they appear."""
    # Random multiples add up alike only for rows that are alike.
    factors = np.random.RandomState(0).random_sample(X.shape[1]) + 1
    if scipy.sparse.issparse(X):
        sums = X @ factors
    else:
        sums = np.einsum("ij,j->i", X, factors / (np.abs(X[:1000].astype(float)).max(axis=0) + 1))
    return pd.factorize(sums, use_na_sentinel=False)[0]


def originals(X: Matrix, Y: Array) -> Array | slice:
    """Return the first of each set of copies if the rows hold copies, and otherwise all rows."""
    first = np.unique(groups := row_groups(X), return_index=True)[1]
    return first if len(first) >= FEWEST_ORIGINALS and are_copies(groups, Y) else slice(None)


def clipped(Y: Array, tail: float = 0.25) -> Array:
    """Hold each column near its range without this share at each end, unless that is one value.

    For quartiles, the bounds are three interquartile ranges beyond them.
    """
    low, high = np.quantile(Y, [tail, 1 - tail], axis=0)
    reach = np.where(high > low, 12 * tail * (high - low), np.inf)
    return np.clip(Y, low - reach, high + reach)
