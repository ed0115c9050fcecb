"""A kernel's bandwidth and column scales, from a sample of rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy.sparse
from scipy.linalg.blas import dsyrk
from scipy.spatial.distance import pdist, squareform

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import RowDraw, draw_sample
from dask_rff.inputs.opening import open_input
from dask_rff.maps.features import SAMPLE_SIZE
from dask_rff.maps.spectra import KERNELS
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Matrix, dense, row_slices
from dask_rff.utils.warning import warn

# All pairs of a sample are compared, which at this size takes 1.2 GB.
_LARGEST_SAMPLE = 10_000
# A column this many times wider than most leaves them a ten-thousandth of its share of a distance.
_WIDEST_COLUMN = 100


RULES = ("median", "narrow", "nearest", "scale")
# The squared length scale of "median" over that of "narrow".
_NARROWING = 10

# Squared distances below this share of the rows' squared norms are rounding error.
_RESOLUTION = 1e-13
# Up to this share of zero distances barely moves a median; more would drag it towards zero.
_TOLERATED_DUPLICATES = 0.05


@dataclass(frozen=True)
class Scaling:
    """The checked `gamma`, `standardize`, `kernel` and `length_scales` of a map."""

    gamma: float | str
    standardize: bool
    kernel: str
    lengths: Array | None = None

    @classmethod
    def checked(cls, gamma: Any, standardize: Any, kernel: Any = "rbf") -> Self:
        if isinstance(gamma, str):
            arguments.choice("gamma, unless a number,", gamma, RULES)
        else:
            gamma = arguments.number("gamma", gamma, positive=True)
        kernel = arguments.choice("kernel", kernel, KERNELS)
        return cls(gamma, arguments.flag("standardize", standardize), kernel)

    def with_lengths(self, length_scales: Any, n_inputs: int) -> Self:
        if length_scales is None:
            return self
        name = "length_scales (one for each column, after any encoding)"
        lengths = arguments.finite_array(name, length_scales, (n_inputs,))
        if (lengths <= 0).any():
            raise ValueError(
                f"length_scales must be above 0, got {lengths.min()} for column {lengths.argmin()}."
            )
        return replace(self, lengths=lengths)

    @property
    def sample_size(self) -> int:
        return SAMPLE_SIZE if self.standardize or isinstance(self.gamma, str) else 0

    def draw(self, seed: int, n_rows: int = 0) -> RowDraw | None:
        """Return the rows for `fit` and for a map that needs `n_rows` besides, if there are any."""
        return RowDraw(size, seed) if (size := max(n_rows, self.sample_size)) else None

    def fit(self, sample: Matrix) -> tuple[float, Array | None, Array | None]:
        """Return gamma, and what is subtracted from each column and what divides it, if any."""
        sample = sample[:SAMPLE_SIZE] if self.sample_size else None
        mean, scale = column_scales(sample) if self.standardize else (None, None)
        if self.lengths is not None:
            scale = self.lengths if scale is None else scale * self.lengths
        if isinstance(self.gamma, str):
            return _by_rule(sample, self.gamma, self.kernel, scale), mean, scale
        return self.gamma, mean, scale


@dataclass(frozen=True, eq=False)
class Bandwidth:
    """A rule's `gamma`, and seven `candidates` around it, from 100 times it down to a hundredth."""

    gamma: float
    candidates: Array


def bandwidth(
    X: Data,
    rule: str = "median",
    *,
    kernel: str = "rbf",
    standardize: bool = False,
    sample_size: int = SAMPLE_SIZE,
    random_state: Any = 0,
    sample_weight: Data = None,
) -> Bandwidth:
    """Choose a kernel's gamma, from one sampling read of X (N×p).

    The result has `gamma`, and `candidates` for a search: seven values, from 100 times it (a narrow
    kernel) down to a hundredth (a broad one).

    Parameters
    ----------
    X : table, path or array of N×p
    rule : "median", "narrow", "nearest" or "scale"
        1 / (2 · median squared distance between rows); ten times that; 1 / (2 d²), with d the
        median distance to the nearest other row; or 1 / (p · variance of all entries). Where
        duplicate rows are common, their zero distances are left out.
    kernel : "rbf", "laplacian" or "matern"
        For "laplacian", "median" and "nearest" are 1 over the median L1 distance, and
        "narrow" is √10 times "median".
    standardize : bool
        Measure distances as a map with `standardize=True` does.
    sample_size : int
        Rows to draw, at most 10,000. Time and memory grow with its square.
    random_state : int
        The same seed draws the same rows for any chunking.
    sample_weight : N, optional
        Rows of weight zero are left out. The others count alike.

    Returns
    -------
    Bandwidth
        With the attributes `gamma` and `candidates`.

    Examples
    --------
    >>> from dask_rff import bandwidth
    >>> bandwidth([[0.0], [1.0], [3.0]]).gamma
    0.125
    """
    scaling = Scaling.checked(arguments.choice("rule", rule, RULES), standardize, kernel)
    size, seed = arguments.integer("sample_size", sample_size, 2), arguments.seed(random_state)
    dataset = Dataset.of(open_input(X), sample_weight)
    if min(size, dataset.n_rows or size) > _LARGEST_SAMPLE:
        raise ValueError(f"sample_size must be at most {_LARGEST_SAMPLE:,}, got {size:,}.")
    sample = draw_sample(dataset, [draw := RowDraw(size, seed)], Runner()).rows(draw)
    scale = column_scales(sample.X)[1] if scaling.standardize else None
    gamma = _by_rule(sample.X, rule, kernel, scale)
    return Bandwidth(gamma, gamma * 10 ** (-2 * np.linspace(-1, 1, 7)))


def _by_rule(sample: Matrix, rule: str, kernel: str, scale: Array | None) -> float:
    if scale is None and (ratio := scale_ratio(sample)) > _WIDEST_COLUMN:
        warn(
            f"One column of X varies {ratio:,.0f} times as much as half of them, which the kernel "
            "will all but ignore. If their units differ, pass standardize=True to the feature map; "
            "if this is meant, pass gamma as a number."
        )
    return choose_gamma(sample, rule, kernel, scale)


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


def choose_gamma(sample: Matrix, rule: str, kernel: str, scale: Array | None) -> float:
    """The rule's gamma for these rows; with `scale`, for the standardised rows."""
    absolute = kernel == "laplacian"
    distances = _absolute_distances if absolute else _squared_distances
    if rule == "scale":
        mean, variance = _column_moments(sample)
        spread = variance + (mean - mean[0]).var() if scale is None else variance / scale**2
        length = spread.sum()
    elif rule in ("median", "narrow"):
        pairs = np.concatenate([row[:i] for i, row in enumerate(distances(sample, scale))])
        length = _median(pairs[pairs > 0] if _often(pairs == 0) else pairs) * (1 if absolute else 2)
        length /= _NARROWING ** (0.5 if absolute else 1) if rule == "narrow" else 1
    else:
        nearest = _nearest(distances(sample, scale))
        length = _median(nearest) if absolute else 2 * _median(np.sqrt(nearest)) ** 2
    if not 0 < length < np.inf:
        raise ValueError(
            f"gamma={rule!r} needs rows that differ by a finite distance, and a sample of "
            f"n_samples={sample.shape[0]} has none. Pass gamma as a number."
        )
    return float(1 / length)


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
