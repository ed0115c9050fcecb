"""Rarefaction: subsampling reads to a common depth, for classes that were sequenced unequally.

A row holds one specimen's read counts, and its *depth* is their total. Shallow counts are noisier,
and lack more of their rare features, so a classifier could learn the depth in place of the biology.
No transform of a row undoes that, so deeper rows must be made as shallow.

`DiffusionClassifier` calls `rarefaction_target` once, on its landmarks. If that finds a target,
every row is rarefied to it, in fitting and in scoring.
"""

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.stats

from dask_rff.utils.arrays import Array, Matrix

# Classes differ in depth if their median feature does so by this factor. A heuristic.
_MIN_DEPTH_RATIO = 1.3
# Their totals must also differ at this level of the Kruskal-Wallis test. A heuristic.
_SIGNIFICANCE_LEVEL = 1e-3
# Among fewer features, a disease alone could move the median feature that far. A heuristic.
_MIN_FEATURES = 20
# The common depth is this quantile of the depths in the shallowest class. A heuristic.
_DEPTH_QUANTILE = 0.1
# Rarefying to fewer reads would leave too little to classify. A heuristic.
_MIN_DEPTH = 100
# A rarefied row's total has a standard deviation of at most √depth. A row within this many of
# them is left alone, so rarefying twice changes nothing, except about once in 1e9 rows.
_N_STANDARD_DEVIATIONS = 6
# Counts are drawn as int64, so larger totals are left alone.
_MAX_TOTAL = 2**62
# A row's seed is its total and this many of its counts. Saved models' scores depend on the number.
_N_SEED_COUNTS = 8


def rarefaction_target(counts: Array, labels: Array) -> Array | None:
    """Return each feature's expected reads (p) at a common depth, or None if none is needed.

    One is needed if the rows of `counts` (n×p) are whole numbers, and their depth differs clearly
    between the shallowest and the deepest class. The result sums to the common depth.
    """
    depths = counts.sum(axis=1, dtype=float)
    class_codes, _ = pd.factorize(labels)
    class_masks = [class_codes == code for code in np.unique(class_codes)]
    class_masks.sort(key=lambda mask: np.median(depths[mask]))
    shallow_means = counts[class_masks[0]].mean(axis=0)
    deep_means = counts[class_masks[-1]].mean(axis=0)
    common_depth = np.quantile(depths[class_masks[0]], _DEPTH_QUANTILE)

    # The ratio of the two means is too noisy for a feature with under one read in a deep row.
    is_comparable = deep_means >= 1
    if is_comparable.sum() < _MIN_FEATURES or common_depth < _MIN_DEPTH or (counts % 1).any():
        return None
    median_ratio = np.median(shallow_means[is_comparable] / deep_means[is_comparable])
    if median_ratio > 1 / _MIN_DEPTH_RATIO:
        return None
    p_value = scipy.stats.kruskal(*(depths[mask] for mask in class_masks)).pvalue
    if not p_value < _SIGNIFICANCE_LEVEL:
        return None
    mean_proportions = (counts / np.maximum(depths, 1)[:, None]).mean(axis=0)
    return common_depth * mean_proportions


def rarefy(X: Matrix, target_reads: Array | None) -> Matrix:
    """Return the rows of X (n×p) subsampled to a depth of about `target_reads.sum()`.

    This is binomial thinning: each read is kept with probability depth / total. Rows that are no
    deeper than the target stay as they are, and so does all of X if there is no target.

    A row's own counts seed its draws, so it always comes out the same, among any other rows and
    in any order of the columns.
    """
    if target_reads is None:
        return X
    depth = target_reads.sum()
    max_unchanged_total = depth + _N_STANDARD_DEVIATIONS * np.sqrt(depth)
    # Sorting the features by their expected reads gives an order that does not depend on X's.
    column_order = np.argsort(target_reads, kind="stable")
    rarefied = scipy.sparse.csr_array(X[:, column_order], dtype=np.float64, copy=True)
    rarefied.sum_duplicates()
    rarefied.eliminate_zeros()

    # Each item is a view of one row's nonzero counts.
    for counts in np.split(rarefied.data, rarefied.indptr[1:-1]):
        total = counts.sum()
        if not max_unchanged_total < total < _MAX_TOTAL:
            continue
        keep_probability = depth / total
        whole_counts = counts.astype(np.int64)
        seed = [int(total) % 2**32, *whole_counts[-_N_SEED_COUNTS:] % 2**32]
        surviving_reads = np.random.RandomState(seed).binomial(whole_counts, keep_probability)
        # Any fractional part is scaled by the same factor.
        counts[:] = surviving_reads + keep_probability * (counts - whole_counts)

    rarefied = rarefied[:, column_order.argsort()]
    return rarefied if scipy.sparse.issparse(X) else rarefied.toarray()
