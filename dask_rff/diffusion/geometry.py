"""Diffusion coordinates (Coifman and Lafon 2006) on landmarks, extended to any row.

A row's affinities to the landmarks, scaled to sum to 1, weigh a value at each landmark (Bengio et
al. 2004). So any affine function of the coordinates, a score included, is one more set of values.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
import scipy.sparse

from dask_rff.diffusion.rarefaction import thinned
from dask_rff.features.landmarks import LandmarkKernel
from dask_rff.numerics import lapack
from dask_rff.utils import warning
from dask_rff.utils.arrays import (
    Array,
    Matrix,
    Names,
    RowError,
    column_name,
    dense,
    locate,
    row_slices,
)
from dask_rff.utils.saved import saved_as

# Squared norms, in length scales, up to which products give affinities to about 1e-9.
_LARGEST_NORM = 1e6
_BLOCK_ENTRIES = 2**17
# A row is shallow if it detects less than this share of the features that a median landmark does.
_SHALLOW = 0.75
# A feature is well counted if most landmarks have this many reads of it. Counts are deep if at
# least so many features are, and hold this share of the reads.
_WELL_COUNTED, _FEWEST_WELL_COUNTED, _DEEP_SHARE = 10, 20, 0.9


@saved_as("diffusion_settings", "n_components diffusion_time eig_floor eps rclr")
@dataclass(frozen=True)
class DiffusionSettings:
    n_components: int
    diffusion_time: float
    eig_floor: float
    eps: float
    rclr: bool


@dataclass(frozen=True, eq=False)
class Extension:
    """Rows to p(x)·values, for `values` of m×k. `names` are those of the columns in errors."""

    kernel: LandmarkKernel
    values: Array
    rclr: bool
    names: Names = None
    warn: Callable[[str], None] = warning.warn
    # How many of these features each landmark detected, if rows are to be compared with that.
    detected: Array | None = None
    # Which features count, unless all do. The others are taken as zero.
    used: Array | None = None
    # The mean reads of each feature at the depth to which rows are thinned, if they are.
    reads: Array | None = None

    def __call__(self, X: Matrix) -> Array:
        (n_rows, p), (m, k) = X.shape, self.values.shape
        if self.rclr:
            require_abundances(X, self.names, self.warn)
        X = _only(thinned(X, self.reads), self.used)
        if self.detected is not None:
            _warn_if_shallow(X, self.detected, self.warn)
        step = max(128, _BLOCK_ENTRIES // (m if scipy.sparse.issparse(X) else max(m, p)))
        result, buffer = np.empty((n_rows, k)), np.empty((min(step, n_rows), m))
        for rows in row_slices(n_rows, step):
            weights = buffer[: rows.stop - rows.start]
            with np.errstate(over="ignore", invalid="ignore"):
                self.kernel.exponents(rclr(X[rows]) if self.rclr else X[rows], weights)
            result[rows] = self.of_exponents(weights)
        return result

    def of_exponents(self, exponents: Array) -> Array:
        """Return the result for rows with these logs of their affinities, which are overwritten."""
        _relative_affinities(exponents)
        return exponents @ self.values / exponents.sum(axis=1, keepdims=True)


class EditedRows:
    """An extension's results for some rows after one entry of each has been changed.

    The distances to the landmarks are updated, at O(m) a row where computing them takes O(mp).
    """

    def __init__(self, extension: Extension, X: Matrix) -> None:
        self._extension, landmarks = extension, extension.kernel.landmarks
        self._exponents, X = np.empty((X.shape[0], len(landmarks))), _only(X, extension.used)
        points = rclr(X) if extension.rclr else X
        extension.kernel.exponents(points, self._exponents)
        if extension.rclr:
            positive = (X > 0).astype(np.float64)
            self._counts, self._overlaps = positive.sum(axis=1), positive @ landmarks.T
            # Any positive entry's log, less its rCLR value, is the row's mean log.
            largest, centred = (dense(A.max(axis=1)) for A in (X, points))
            self._mean_logs = np.log(np.where(largest > 0, largest, 1)) - centred

    def __call__(self, rows: Array, columns: Array, old: Array, new: Array) -> Array:
        """Return the results for these rows, if their one column of `old` values held `new`."""
        kernel, added = self._extension.kernel, 0.0
        marks = kernel.landmarks[:, columns].T
        if (used := self._extension.used) is not None:
            old, new = old * used[columns], new * used[columns]
        if self._extension.rclr:
            gained = (new > 0).astype(np.float64) - (old > 0)
            mean = self._mean_logs[rows, None]
            old, new = ((_logs(v, v > 0) - mean) * (v > 0) for v in (old, new))
            # Centring the row again moves each of its positive entries by this much.
            shift = (new - old) / np.maximum(self._counts[rows, None] + gained, 1)
            added = shift * (2 * (self._overlaps[rows] + gained * marks) - (new - old))
        added = added + (new - old) * ((new - marks) + (old - marks))
        return self._extension.of_exponents(self._exponents[rows] - kernel.gamma * added)


@saved_as("geometry", "settings landmarks positive gamma eigenvalues modes used reads")
@dataclass(frozen=True, eq=False)
class Geometry:
    """The landmarks after preprocessing (m×p), and the modes of their diffusion."""

    settings: DiffusionSettings
    landmarks: Array
    # Where the landmarks' abundances were above zero.
    positive: Array
    gamma: float
    eigenvalues: Array
    modes: Array  # ψ, m×k
    # These two are as in `Extension`.
    used: Array | None
    reads: Array | None

    @classmethod
    def of(
        cls,
        rows: Array,
        gamma: float | None,
        settings: DiffusionSettings,
        filters: bool,
        reads: Array | None,
    ) -> Self:
        """If it `filters`, only the well-counted features of deep counts are used."""
        rows = thinned(rows, reads)
        rows = _only(rows, used := _well_counted(rows) if filters else None)
        landmarks = rclr(rows) if settings.rclr else rows.astype(np.float64)
        if gamma is None:
            squared = -_exponents(landmarks, 1.0)[np.triu_indices(len(rows), 1)]
            gamma = 1 / (2 * max(float(np.median(squared)), settings.eps))
        if not gamma > 0:
            raise ValueError("The distances between rows of X overflow float64. Rescale X.")
        spectrum = _spectrum(landmarks, gamma, settings.n_components, settings)
        return cls(settings, landmarks, rows > 0, gamma, *spectrum, used, reads)

    @property
    def degrees(self) -> Array:
        """Each landmark's total affinity to the landmarks, itself included."""
        return np.exp(_exponents(self.landmarks, self.gamma)).sum(axis=1)

    def extension(self, columns: Array | None = None) -> Extension:
        """Ψ for rows that have every feature, in the order of `columns`."""
        landmarks = self.landmarks if columns is None else self.landmarks[:, columns]
        values = self.modes * self.eigenvalues ** (self.settings.diffusion_time - 1)
        kernel = LandmarkKernel(landmarks, self.gamma, None, _LARGEST_NORM)
        return Extension(kernel, values, self.settings.rclr, **self._by_feature(columns))

    def n_used(self, columns: Array) -> int:
        return len(columns) if self.used is None else int(self.used[columns].sum())

    def _by_feature(self, columns: Array | None) -> dict[str, Any]:
        own = {"used": self.used, "reads": self.reads}
        return {k: v if v is None or columns is None else v[columns] for k, v in own.items()}

    def constant(self, columns: Array, coordinates: Array) -> Extension:
        """The same coordinates for every row of these columns."""
        return replace(self.extension(columns), values=np.tile(coordinates, (len(self.modes), 1)))

    def rederived(self, columns: Array, fill: Array) -> Extension:
        """Ψ of the geometry of these columns as they are; a mode that it lacks takes `fill`."""
        reduced = self._reduced(self.landmarks[:, columns], columns, len(fill)).extension()
        values = np.tile(fill, (len(self.landmarks), 1))
        values[:, : reduced.values.shape[1]] = reduced.values
        return replace(reduced, values=values)

    def aligned(self, columns: Array) -> Extension:
        """The affine function of these columns' own coordinates that is closest to Ψ."""
        landmarks = self.landmarks[:, columns]
        if self.settings.rclr:
            recentre(landmarks, self.positive[:, columns])
        reduced = self._reduced(landmarks, columns, 2 * self.settings.n_components)
        # At the landmarks the extension of ψ/λ is ψ, whose scales do not shrink with time.
        ones = np.ones((len(landmarks), 1))
        known = self.modes * self.eigenvalues**self.settings.diffusion_time
        affine = np.linalg.lstsq(np.hstack([ones, reduced.modes]), known)[0]
        values = np.hstack([ones, reduced.modes / reduced.eigenvalues]) @ affine
        return replace(reduced.extension(), values=values)

    def _reduced(self, landmarks: Array, columns: Array, n_modes: int) -> Self:
        eigenvalues, modes = _spectrum(landmarks, self.gamma, n_modes, self.settings)
        return replace(
            self,
            landmarks=landmarks,
            eigenvalues=eigenvalues,
            modes=modes,
            **self._by_feature(columns),
        )


def _well_counted(rows: Array) -> Array | None:
    """Return the features that any depth would detect, if these are deep counts.

    The rCLR leaves out zeros, so a deeper specimen would show more rare features and have another
    centre. That alone can tell two groups apart.
    """
    used = np.mean(rows >= _WELL_COUNTED, axis=0) > 0.5
    is_deep = used.sum() >= _FEWEST_WELL_COUNTED and rows[:, used].sum() >= _DEEP_SHARE * rows.sum()
    return used if is_deep and not (used.all() or (rows % 1).any()) else None


def _only(X: Matrix, used: Array | None) -> Matrix:
    if used is None:
        return X
    return scipy.sparse.csr_array(X.multiply(used)) if scipy.sparse.issparse(X) else X * used


def _exponents(landmarks: Array, gamma: float) -> Array:
    exponents = np.empty((len(landmarks),) * 2)
    LandmarkKernel(landmarks, gamma, None, _LARGEST_NORM).exponents(landmarks, exponents)
    np.fill_diagonal(exponents, 0)
    return np.minimum(exponents, 0)


def _spectrum(
    landmarks: Array, gamma: float, most: int, settings: DiffusionSettings
) -> tuple[Array, Array]:
    """The leading eigenvalues after the trivial one, and their ψ."""
    W = np.exp(_exponents(landmarks, gamma))
    roots = np.maximum(W.sum(axis=1), settings.eps) ** -0.5
    values, vectors = lapack.eigenpairs(np.asfortranarray(W * np.outer(roots, roots)))
    kept = np.flatnonzero(values[:-1] > settings.eig_floor)[::-1][:most]
    vectors = vectors[:, kept]
    signs = np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(len(kept))])
    return values[kept], roots[:, None] * vectors * signs


def _relative_affinities(exponents: Array) -> None:
    """In place, each row's affinities over its largest; all 1 where even that underflows."""
    largest = exponents.max(axis=1, keepdims=True)
    with np.errstate(under="ignore"):
        lost = ~(np.exp(np.minimum(largest[:, 0], 0)) > 0)
    exponents[lost] = largest[lost] = 0
    exponents -= largest
    # Affinities this small count for nothing, and smaller ones would be slow subnormals.
    np.exp(np.maximum(exponents, -300, out=exponents), out=exponents)


def require_abundances(X: Matrix, labels: Names, warn: Callable[[str], None]) -> None:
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


def _warn_if_shallow(X: Matrix, usual: Array, warn: Callable[[str], None]) -> None:
    """Call `warn` if most rows detect far fewer features than the landmarks' `usual` numbers."""
    # A comparison would merge the repeated entries of the user's sparse matrix in place.
    found = ((X.copy() if scipy.sparse.issparse(X) else X) > 0).sum(axis=1)
    typical = np.median(usual)
    # Empty rows have their own warning.
    found = found[found > 0]
    # A few rows may be unusual by chance, and so may a count among few features.
    rare = np.quantile(usual, 0.05 if len(found) >= 20 else 0)
    limit = min(rare, _SHALLOW * typical, typical - 3 * np.sqrt(typical))
    if 2 * np.count_nonzero(found < limit) > len(found):
        warn(
            f"Rows of X detect far fewer features than the training rows did: under {limit:.0f}, "
            f"against a median of {typical:.0f}. Results shift with sequencing depth, so fit on "
            "rows that are thinned to the depth of these."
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
