"""Column scales and typical distances between rows, measured on a sample that is in memory.

The bandwidth rules of `bandwidth.py` and the trials of `bandwidth_selection.py` are built on these.
So is the bandwidth of the Poisson `KernelNMF`, in `factors/from_rows/maps.py`.

A sample is n×p, dense or sparse. Distances are computed for all pairs of rows, in O(n²) memory.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import scipy.sparse
from scipy.linalg.blas import dsyrk
from scipy.spatial.distance import pdist, squareform

from dask_rff.utils.arrays import Array, Matrix, dense, row_slices

# The squared length scale of the rule "median" over that of "narrow". This defines "narrow".
_NARROWING_FACTOR = 10
# A squared distance below this share of the two rows' squared norms is rounding error, and counts
# as zero. It is a few hundred times float64's epsilon.
_MIN_RELATIVE_SQUARED_DISTANCE = 1e-13
# Up to this share of zero distances barely moves a median, and more would drag it towards zero. A
# heuristic.
_MAX_DUPLICATE_SHARE = 0.05
# A standard deviation of at most this many units in the last place of the mean is rounding error.
_MAX_CONSTANT_ULPS = 4
# Columns that are made dense at once, so that a wide sparse sample stays small. A heuristic.
_COLUMNS_PER_BLOCK = 512
# About this many evenly spaced rows give the median on which a column is centred. A heuristic.
_N_CENTRING_ROWS = 64
# A sparse column stays sparse if fewer than one row in this many has an entry. A heuristic.
_SPARSE_ROWS_PER_ENTRY = 10


def column_scales(sample: Matrix) -> tuple[Array, Array]:
    """Return each column's mean and standard deviation, with a deviation of 1 if it is constant."""
    mean, variance = _column_moments(sample)
    deviation = np.sqrt(variance)
    varies = deviation > _MAX_CONSTANT_ULPS * np.spacing(np.abs(mean))
    return mean, np.where(varies, deviation, 1.0)


def scale_ratio(sample: Matrix) -> float:
    """Return the largest standard deviation of a column over the (lower) median one.

    Constant columns are ignored, and so are those that are zero in half of the rows or more. The
    ratio is 1 if no column is left.
    """
    n_nonzero = (sample != 0).sum(axis=0)
    mostly_nonzero = np.flatnonzero(2 * n_nonzero > sample.shape[0])
    _, variances = _column_moments(sample[:, mostly_nonzero])
    variances = np.sort(variances[variances > 0])
    if len(variances) == 0:
        return 1.0
    median_variance = variances[(len(variances) - 1) // 2]
    return float(np.sqrt(variances[-1] / median_variance))


def inverse_gammas_by_rule(
    sample: Matrix, rules: Sequence[str], kernel: str, column_divisors: Array | None
) -> list[float]:
    """Return 1 / gamma by each of these bandwidth rules, after any scaling of the columns.

    `column_divisors` has a number for each of the p columns, or is None to leave them as they are.

    With d the Euclidean distance between two rows, or the L1 distance for the Laplacian kernel:

        rule       "rbf" and "matern"                   "laplacian"
        "median"   2 · median of d² over all pairs      median of d over all pairs
        "narrow"   that of "median" / 10                that of "median" / √10
        "nearest"  2 · (median d to the nearest row)²   median d to the nearest row
        "scale"    p · variance of all entries          the same

    The distances are computed once for all the rules. "scale" needs none, and must be the only rule
    asked for. If no two rows differ, a result is not a positive finite number.
    """
    if list(rules) == ["scale"]:
        return [_total_variance(sample, column_divisors)]
    is_l1 = kernel == "laplacian"
    distances = (
        _l1_distances(sample, column_divisors)
        if is_l1
        else _squared_distances(sample, column_divisors)
    )
    return [_inverse_gamma(distances, rule, is_l1=is_l1) for rule in rules]


def _total_variance(sample: Matrix, column_divisors: Array | None) -> float:
    """Return p times the variance of all entries. Scaled columns are taken to be centred too."""
    mean, variance = _column_moments(sample)
    if column_divisors is not None:
        return float((variance / column_divisors**2).sum())
    variance_between_columns = (mean - mean[0]).var()
    return float((variance + variance_between_columns).sum())


def _inverse_gamma(distances: Array, rule: str, *, is_l1: bool) -> float:
    """Apply one rule to a lower triangle of L1 distances, or else of squared Euclidean ones."""
    if rule == "nearest":
        nearest = _nearest_neighbour_distances(distances)
        return _median(nearest) if is_l1 else 2 * _median(np.sqrt(nearest)) ** 2

    pairs = np.concatenate([row[:index] for index, row in enumerate(distances)])
    if _has_many_zeros(pairs):
        pairs = pairs[pairs > 0]
    inverse_gamma = _median(pairs) if is_l1 else 2 * _median(pairs)
    if rule == "narrow":
        inverse_gamma /= _NARROWING_FACTOR**0.5 if is_l1 else _NARROWING_FACTOR
    return inverse_gamma


def _dense_column_blocks(sample: Matrix) -> Iterator[tuple[slice, Array]]:
    """Yield slices of the columns, each with a dense float64 copy that the caller may overwrite."""
    for columns in row_slices(sample.shape[1], _COLUMNS_PER_BLOCK):
        yield columns, dense(sample[:, columns]).astype(np.float64, order="C")


def _column_moments(sample: Matrix) -> tuple[Array, Array]:
    """Return each column's mean and variance, with n as the divisor."""
    mean = np.empty(sample.shape[1])
    variance = np.empty(sample.shape[1])
    for columns, block in _dense_column_blocks(sample):
        # Measured from the first row, a constant column has a variance of exactly zero.
        first_row = block[0].copy()
        block -= first_row
        mean[columns] = first_row + block.mean(axis=0)
        variance[columns] = block.var(axis=0)
    return mean, variance


def _squared_distances(sample: Matrix, column_divisors: Array | None) -> Array:
    """Return an n×n matrix with squared Euclidean distances below the diagonal, and else zeros.

    They are ‖x‖² + ‖x'‖² - 2 x·x', and are set to exactly zero where that is only rounding error.
    """
    # The inner products are replaced by the distances in place, a row at a time.
    lower = _inner_products(sample, column_divisors).T
    squared_norms = lower.diagonal().copy()
    for index, row in enumerate(lower):
        norm_sums = squared_norms[: index + 1] + squared_norms[index]
        distances = norm_sums - 2 * row[: index + 1]
        is_resolved = distances > _MIN_RELATIVE_SQUARED_DISTANCE * norm_sums
        row[: index + 1] = np.where(is_resolved, distances, 0)
    return lower


def _inner_products(sample: Matrix, column_divisors: Array | None) -> Array:
    """Return the upper triangle (n×n, Fortran order) of the products of centred, scaled rows."""
    n_rows, n_columns = sample.shape
    products = np.zeros((n_rows, n_rows), order="F")
    if scipy.sparse.issparse(sample):
        # Mostly empty columns have no offset to remove, and so can stay sparse.
        n_entries = np.bincount(sample.indices, minlength=n_columns)
        stays_sparse = n_entries < n_rows / _SPARSE_ROWS_PER_ENTRY
        sparse_part = sample[:, stays_sparse].astype(np.float64)
        if column_divisors is not None:
            sparse_part = sparse_part.multiply(1 / column_divisors[stays_sparse])
            column_divisors = column_divisors[~stays_sparse]
        products += np.triu((sparse_part @ sparse_part.T).toarray())
        sample = sample[:, ~stays_sparse]

    for columns, block in _dense_column_blocks(sample):
        # Norms measured from the median cancel least, whatever the offset or the outliers.
        block -= np.median(block[:: max(1, n_rows // _N_CENTRING_ROWS)], axis=0)
        if column_divisors is not None:
            block /= column_divisors[columns]
        products = dsyrk(1.0, block.T, beta=1.0, c=products, trans=1, overwrite_c=1)
    return products


def _l1_distances(sample: Matrix, column_divisors: Array | None) -> Array:
    """Return an n×n matrix with L1 distances below the diagonal, and zeros elsewhere."""
    condensed = sum(
        pdist(block if column_divisors is None else block / column_divisors[columns], "cityblock")
        for columns, block in _dense_column_blocks(sample)
    )
    return np.tril(squareform(condensed))


def _nearest_neighbour_distances(lower: Array) -> Array:
    """Return each row's distance to its nearest other row, from a lower triangle of distances.

    If duplicates are common, the distance is to the nearest row that differs.
    """
    distances = lower + lower.T
    np.fill_diagonal(distances, np.inf)
    if _has_many_zeros(distances.min(axis=1)):
        distances[distances == 0] = np.inf
    return distances.min(axis=1)


def _has_many_zeros(distances: Array) -> bool:
    """Return whether duplicate rows give enough zero distances to bias the median."""
    return int(np.count_nonzero(distances == 0)) > _MAX_DUPLICATE_SHARE * len(distances)


def _median(values: Array) -> float:
    """Return the median, or 0 if there are no values. The array is reordered."""
    return float(np.median(values, overwrite_input=True)) if len(values) else 0.0
