"""The robust centred log-ratio of abundances, each row by itself."""

from collections.abc import Callable
from functools import cache

import numpy as np
import scipy.sparse

from dask_rff.arrays import Array, Labels, Matrix, RowError, column_name, locate


def require_abundances(X: Matrix, labels: Labels, warn: Callable[[str], None]) -> None:
    """Refuse a negative value, and call `warn` if a row has no positive one."""
    stored = X.data if scipy.sparse.issparse(X) else X
    if stored.size and stored.min() < 0:
        value, row, column = locate(X, stored < 0)
        raise RowError(
            f"Negative values in data: X contains {value} at column {column_name(column, labels)}",
            row,
            "rCLR needs abundances; for data that is already transformed, pass preprocess=None.",
        )
    if X.shape[1] and not X.sum(axis=1, dtype=np.float64).all():
        warn(
            "X has a specimen whose abundances are all zero. It is treated like one with all "
            "abundances equal, so its result says nothing about it. Drop such rows."
        )


def rclr(X: Matrix) -> Matrix:
    """Positive entries as their log less the row's mean log over them; zeros stay 0."""
    if not scipy.sparse.issparse(X):
        positive = X > 0
        return recentre(_logs(X, positive), positive)
    logs = scipy.sparse.csr_array(X, dtype=np.float64, copy=True)
    logs.sum_duplicates()
    logs.eliminate_zeros()
    np.log(logs.data, out=logs.data)
    counts = np.diff(logs.indptr)
    logs.data -= np.repeat(logs.sum(axis=1) / np.maximum(counts, 1), counts)
    return logs


def recentre(logs: Array, positive: Array) -> Array:
    """In place, give each row's `positive` entries a mean of zero. The others must be zero."""
    logs -= (logs.sum(axis=1) / np.maximum(positive.sum(axis=1, dtype=np.int32), 1))[:, None]
    logs *= positive
    return logs


def _logs(X: Array, positive: Array) -> Array:
    """In float64, with 0 for a zero."""
    # Counts are often stored as floats, and looking a log up is several times faster.
    if X.size and not (X[0] % 1).any() and X.max() < len(_count_logs()):
        counts = X.astype(np.uint16)
        if X.dtype.kind != "f" or np.array_equal(counts, X):
            return _count_logs().take(counts, mode="clip")
    values = X.astype(np.float64, order="C")
    values += ~positive
    return np.log(values, out=values)


@cache
def _count_logs() -> Array:
    return np.log(np.maximum(np.arange(2.0**16), 1))
