"""Guards against duplicated rows and outliers, which would mislead what is learnt from a sample.

A duplicate among validation rows makes a model that memorises look accurate, and an outlier can
dominate a squared error. The encoder, the choice of bandwidths and landmarks, and the self-tuning
models call these functions on their samples.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import scipy.sparse

from dask_rff.utils.arrays import Array, Matrix

# With fewer distinct rows than this, repeats are categories and not duplicates. A heuristic.
MIN_DISTINCT_ROWS = 20
# So are rows that occur more often than this on average, even if y never differs. A heuristic.
_MAX_MEAN_OCCURRENCES = 20
# If two random rows agree in y less often than this, agreement is good evidence. A heuristic.
_RARE_AGREEMENT = 0.05
# In that case, this share of the duplicates may have an edited y. A heuristic.
_MAX_EDITED_SHARE = 0.5
# Otherwise they may disagree only this many times as often as random rows do. A heuristic.
_MAX_RELATIVE_DISAGREEMENT = 0.05
# Up to this multiple of the equal pairs that chance gives, most are no copies. A heuristic.
_MAX_EXCESS_REPEATS = 1.5
# The leading rows from which `row_groups` takes each column's scale. Only its order matters.
_N_SCALE_ROWS = 1000
# Times `tail`, the distance to the fences in ranges. At the quartiles it gives Tukey's 3.
_FENCE_FACTOR = 12


def are_duplicates(keys: Array, Y: Array) -> bool:
    """Whether rows that share a key are duplicates of one observation, judging by Y (n×P).

    Duplicates agree in y, apart from a few that were edited. Rows with the same key that often
    differ in y are separate observations.
    """
    _, first_rows, key_codes = np.unique(keys, return_index=True, return_inverse=True)
    n_distinct = len(first_rows)
    n_repeats = len(keys) - n_distinct
    if n_repeats == 0 or len(keys) > n_distinct * _MAX_MEAN_OCCURRENCES:
        return False

    # The chance that two rows with different keys have the same y.
    _, y_counts = np.unique(Y[first_rows], axis=0, return_counts=True)
    chance_agreement = y_counts @ (y_counts - 1) / max(n_distinct * (n_distinct - 1), 1)
    if chance_agreement < _RARE_AGREEMENT:
        max_disagreement = _MAX_EDITED_SHARE
    else:
        # Labels that are easy to predict agree often without being duplicates.
        max_disagreement = _MAX_RELATIVE_DISAGREEMENT * (1 - chance_agreement)

    differs_from_first = (Y[first_rows][key_codes] != Y).any(axis=1)
    return bool(differs_from_first.sum() <= max_disagreement * n_repeats)


def row_groups(X: Matrix) -> Array:
    """Return a code for each row that only equal rows share, numbered in order of appearance."""
    # A random projection serves as a hash: different rows almost surely project differently.
    direction = np.random.RandomState(0).random_sample(X.shape[1]) + 1
    if scipy.sparse.issparse(X):
        projections = X @ direction
    else:
        # Scaling keeps a column of large values from hiding the others in its rounding error.
        scales = np.abs(X[:_N_SCALE_ROWS].astype(float)).max(axis=0) + 1
        projections = np.einsum("ij,j->i", X, direction / scales)
    codes, _ = pd.factorize(projections, use_na_sentinel=False)
    return codes


def deduplicated_rows(X: Matrix, Y: Array) -> Array | slice:
    """Return an index of the rows without their duplicates.

    It takes the first of each set of equal rows of X if Y (n×P) shows them to be duplicates, and
    otherwise all rows.
    """
    groups = row_groups(X)
    _, first_rows = np.unique(groups, return_index=True)
    if len(first_rows) >= MIN_DISTINCT_ROWS and are_duplicates(groups, Y):
        return first_rows
    return slice(None)


def repeat_by_chance(groups: Array, column_codes: Iterable[Array]) -> bool:
    """Whether the columns have so few values that independent draws would repeat as these rows do.

    `groups` numbers the rows as `row_groups` does, and `column_codes` each column's values.
    """
    _, first_rows = np.unique(groups, return_index=True)
    # Copies would inflate a column's agreement, so each distinct row counts once.
    agreements = [_share_of_equal_pairs(codes[first_rows]) for codes in column_codes]
    return bool(_share_of_equal_pairs(groups) <= _MAX_EXCESS_REPEATS * np.prod(agreements))


def _share_of_equal_pairs(codes: Array) -> float:
    counts = np.bincount(codes)
    n_pairs = max(len(codes) * (len(codes) - 1), 1)
    return float(counts @ (counts - 1)) / n_pairs


def clip_outliers(Y: Array, tail: float = 0.25) -> Array:
    """Clip each column to fences beyond its quantiles `tail` and 1 - `tail`.

    The fences lie 12 · `tail` times the range between those quantiles outside it. For quartiles,
    these are Tukey's outer fences. A column whose two quantiles are equal is left as it is.
    """
    low, high = np.quantile(Y, [tail, 1 - tail], axis=0)
    margin = np.where(high > low, _FENCE_FACTOR * tail * (high - low), np.inf)
    return np.clip(Y, low - margin, high + margin)
