"""The scales of the columns of a sample, and the typical distances between its rows."""

from collections.abc import Iterator, Sequence

import numpy as np
import scipy.sparse
from scipy.linalg.blas import dsyrk
from scipy.spatial.distance import pdist, squareform

from dask_rff.utils.arrays import Array, Matrix, dense, row_slices

# The squared length scale of "median" over that of "narrow".
_NARROWING = 10

# Squared distances below this share of the rows' squared norms are rounding error.
_RESOLUTION = 1e-13
# Up to this share of zero distances barely moves a median; more would drag it towards zero.
_TOLERATED_DUPLICATES = 0.05


def column_scales(sample: Matrix) -> tuple[Array, Array]:
    """Each column's mean and standard deviation, with 1 for a column that does not vary."""
    mean, variance = _column_moments(sample)
    deviation = np.sqrt(variance)
    return mean, np.where(deviation > 4 * np.spacing(np.abs(mean)), deviation, 1.0)


def scale_ratio(sample: Matrix) -> float:
    """The largest deviation of a column over the median, among those that are seldom zero."""
    filled = np.flatnonzero(2 * (sample != 0).sum(axis=0) > sample.shape[0])
    variance = _column_moments(sample[:, filled])[1]
    varying = np.sort(variance[variance > 0])
    return float(np.sqrt(varying[-1] / varying[(len(varying) - 1) // 2])) if len(varying) else 1.0


def rule_lengths(
    sample: Matrix, rules: Sequence[str], kernel: str, scale: Array | None
) -> list[float]:
    """Return 1 / gamma by each rule, for the rows divided by `scale`. It is 0 if none differ."""
    if list(rules) == ["scale"]:
        mean, variance = _column_moments(sample)
        spread = variance + (mean - mean[0]).var() if scale is None else variance / scale**2
        return [float(spread.sum())]
    absolute = kernel == "laplacian"
    distances, lengths = (
        (_absolute_distances if absolute else _squared_distances)(sample, scale),
        [],
    )
    for rule in rules:
        if rule == "nearest":
            nearest = _nearest(distances)
            lengths.append(_median(nearest) if absolute else 2 * _median(np.sqrt(nearest)) ** 2)
            continue
        pairs = np.concatenate([row[:i] for i, row in enumerate(distances)])
        length = _median(pairs[pairs > 0] if _often(pairs == 0) else pairs) * (1 if absolute else 2)
        lengths.append(length / (_NARROWING ** (0.5 if absolute else 1) if rule == "narrow" else 1))
    return lengths


def _column_strips(sample: Matrix) -> Iterator[tuple[slice, Array]]:
    """Dense float64 copies of a few columns at a time, so that a wide sparse sample stays small."""
    for columns in row_slices(sample.shape[1], 512):
        yield columns, dense(sample[:, columns]).astype(np.float64, order="C")


def _column_moments(sample: Matrix) -> tuple[Array, Array]:
    mean, variance = np.empty((2, sample.shape[1]))
    for columns, strip in _column_strips(sample):
        # Measured from the first row, a constant column has a variance of exactly zero.
        first = strip[0].copy()
        strip -= first
        mean[columns], variance[columns] = first + strip.mean(axis=0), strip.var(axis=0)
    return mean, variance


def _squared_distances(sample: Matrix, scale: Array | None) -> Array:
    """Squared distances below the diagonal, zero for duplicates; zeros elsewhere."""
    n_rows = sample.shape[0]
    products = np.zeros((n_rows, n_rows), order="F")
    if scipy.sparse.issparse(sample):
        # Mostly empty columns have no offset to remove, and stay sparse.
        thin = np.bincount(sample.indices, minlength=sample.shape[1]) < n_rows / 10
        part = sample[:, thin].astype(np.float64)
        part = part if scale is None else part.multiply(1 / scale[thin])
        products += np.triu((part @ part.T).toarray())
        sample, scale = sample[:, ~thin], None if scale is None else scale[~thin]
    for columns, strip in _column_strips(sample):
        # Norms measured from the bulk of the rows cancel least, whatever the offset or outliers.
        strip -= np.median(strip[:: max(1, n_rows // 64)], axis=0)
        if scale is not None:
            strip /= scale[columns]
        products = dsyrk(1.0, strip.T, beta=1.0, c=products, trans=1, overwrite_c=1)
    squared, norms = products.T, products.diagonal().copy()
    for index, row in enumerate(squared):
        size = norms[: index + 1] + norms[index]
        distance = size - 2 * row[: index + 1]
        row[: index + 1] = np.where(distance > _RESOLUTION * size, distance, 0)
    return squared


def _absolute_distances(sample: Matrix, scale: Array | None) -> Array:
    """L1 distances below the diagonal; zeros elsewhere."""
    pairs = sum(
        pdist(strip if scale is None else strip / scale[columns], "cityblock")
        for columns, strip in _column_strips(sample)
    )
    return np.tril(squareform(pairs))


def _nearest(lower: Array) -> Array:
    full = lower + lower.T
    np.fill_diagonal(full, np.inf)
    if _often(full.min(axis=1) == 0):
        full[full == 0] = np.inf
    return full.min(axis=1)


def _often(duplicate: Array) -> bool:
    return int(np.count_nonzero(duplicate)) > _TOLERATED_DUPLICATES * len(duplicate)


def _median(values: Array) -> float:
    return float(np.median(values, overwrite_input=True)) if len(values) else 0.0
