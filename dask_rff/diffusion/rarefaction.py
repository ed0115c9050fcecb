"""Thinning reads to one depth, for classes that were sequenced unequally.

Shallow counts are noisier, and lack more of their rare features. No transform of a row undoes that,
so deeper rows must be made as shallow.
"""

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.stats

from dask_rff.utils.arrays import Array, Matrix

# Classes differ in depth if their typical feature does so by this factor, and their totals at this
# level of a rank test. Among fewer features, a disease alone could do that.
_UNEQUAL, _LEVEL, _FEWEST_FEATURES = 1.3, 1e-3, 20
# The common depth is this quantile of the shallowest class, unless that has too few reads to thin.
_QUANTILE, _FEWEST_READS = 0.1, 100


def common_reads(rows: Array, labels: Array) -> Array | None:
    """Return each feature's mean reads at the common depth, if depth tells the classes apart."""
    totals, codes = rows.sum(axis=1, dtype=float), pd.factorize(labels)[0]
    classes = sorted((codes == c for c in np.unique(codes)), key=lambda c: np.median(totals[c]))
    shallow, deep = (rows[own].mean(axis=0) for own in (classes[0], classes[-1]))
    depth, is_counted = np.quantile(totals[classes[0]], _QUANTILE), deep >= 1
    if is_counted.sum() < _FEWEST_FEATURES or depth < _FEWEST_READS or (rows % 1).any():
        return None
    if np.median(shallow[is_counted] / deep[is_counted]) > 1 / _UNEQUAL:
        return None
    shares = (rows / np.maximum(totals, 1)[:, None]).mean(axis=0)
    is_sure = scipy.stats.kruskal(*(totals[own] for own in classes)).pvalue < _LEVEL
    return depth * shares if is_sure else None


def thinned(X: Matrix, reads: Array | None) -> Matrix:
    """Return the rows with about as many reads in all as these, or fewer if they had fewer.

    Each read is kept by chance. A row's own counts seed that, so it always comes out the same,
    in any order of the columns. A row that has been thinned stays as it is.
    """
    if reads is None:
        return X
    depth, order = reads.sum(), np.argsort(reads, kind="stable")
    rows = scipy.sparse.csr_array(X[:, order], dtype=np.float64, copy=True)
    rows.sum_duplicates()
    rows.eliminate_zeros()
    for counts in np.split(rows.data, rows.indptr[1:-1]):
        if depth + 6 * np.sqrt(depth) < (total := counts.sum()) < 2**62:
            whole, share = counts.astype(np.int64), depth / total
            rng = np.random.RandomState([int(total) % 2**32, *whole[-8:] % 2**32])
            counts[:] = rng.binomial(whole, share) + share * (counts - whole)
    rows = rows[:, order.argsort()]
    return rows if scipy.sparse.issparse(X) else rows.toarray()
