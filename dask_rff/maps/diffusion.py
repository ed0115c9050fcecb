"""Diffusion coordinates (Coifman and Lafon 2006) on landmarks, extended to any row.

A row's affinities to the landmarks, scaled to sum to 1, weigh a value at each landmark (Bengio et
al. 2004). So any affine function of the coordinates, a score included, is one more set of values.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy.sparse

from dask_rff import lapack, warning
from dask_rff.arrays import Array, Labels, Matrix, dense, row_slices
from dask_rff.maps.landmarks import LandmarkKernel
from dask_rff.maps.rclr import rclr, recentre, require_abundances

# Squared norms, in length scales, up to which products give affinities to about 1e-9.
_LARGEST_NORM = 1e6
_BLOCK_ENTRIES = 2**17


@dataclass(frozen=True)
class Settings:
    n_components: int
    diffusion_time: float
    eig_floor: float
    eps: float
    rclr: bool


@dataclass(frozen=True, eq=False)
class Extension:
    """Rows to p(x)·values, for `values` of m×k. `labels` name the columns in errors."""

    kernel: LandmarkKernel
    values: Array
    rclr: bool
    labels: Labels = None
    warn: Callable[[str], None] = warning.warn

    def __call__(self, X: Matrix) -> Array:
        (n_rows, p), (m, k) = X.shape, self.values.shape
        if self.rclr:
            require_abundances(X, self.labels, self.warn)
        step = max(128, _BLOCK_ENTRIES // (m if scipy.sparse.issparse(X) else max(m, p)))
        result, buffer = np.empty((n_rows, k)), np.empty((min(step, n_rows), m))
        for rows in row_slices(n_rows, step):
            weights = buffer[: rows.stop - rows.start]
            with np.errstate(over="ignore", invalid="ignore"):
                self.kernel.exponents(rclr(X[rows]) if self.rclr else X[rows], weights)
            _relative_affinities(weights)
            result[rows] = weights @ self.values / weights.sum(axis=1, keepdims=True)
        return result


@dataclass(frozen=True, eq=False)
class Geometry:
    """The landmarks after preprocessing (m×p), and the modes of their diffusion."""

    settings: Settings
    landmarks: Array
    # Where the landmarks' abundances were above zero.
    positive: Array
    gamma: float
    eigenvalues: Array
    modes: Array  # ψ, m×k

    @classmethod
    def of(cls, rows: Matrix, gamma: float | None, settings: Settings) -> Self:
        rows = dense(rows)
        landmarks = rclr(rows) if settings.rclr else rows.astype(np.float64)
        if gamma is None:
            squared = -_exponents(landmarks, 1.0)[np.triu_indices(len(rows), 1)]
            gamma = 1 / (2 * max(float(np.median(squared)), settings.eps))
        if not gamma > 0:
            raise ValueError("The distances between rows of X overflow float64. Rescale X.")
        spectrum = _spectrum(landmarks, gamma, settings.n_components, settings)
        return cls(settings, landmarks, rows > 0, gamma, *spectrum)

    def extension(self, columns: Array | None = None) -> Extension:
        """Ψ for rows that have every feature, in the order of `columns`."""
        landmarks = self.landmarks if columns is None else self.landmarks[:, columns]
        values = self.modes * self.eigenvalues ** (self.settings.diffusion_time - 1)
        return Extension(
            LandmarkKernel(landmarks, self.gamma, None, _LARGEST_NORM), values, self.settings.rclr
        )

    def constant(self, columns: Array, coordinates: Array) -> Extension:
        """The same coordinates for every row of these columns."""
        return replace(self.extension(columns), values=np.tile(coordinates, (len(self.modes), 1)))

    def rederived(self, columns: Array, fill: Array) -> Extension:
        """Ψ of the geometry of these columns as they are; a mode that it lacks takes `fill`."""
        reduced = self._reduced(self.landmarks[:, columns], len(fill)).extension()
        values = np.tile(fill, (len(self.landmarks), 1))
        values[:, : reduced.values.shape[1]] = reduced.values
        return replace(reduced, values=values)

    def aligned(self, columns: Array) -> Extension:
        """The affine function of these columns' own coordinates that is closest to Ψ."""
        landmarks = self.landmarks[:, columns]
        if self.settings.rclr:
            recentre(landmarks, self.positive[:, columns])
        reduced = self._reduced(landmarks, 2 * self.settings.n_components)
        # At the landmarks the extension of ψ/λ is ψ, whose scales do not shrink with time.
        ones = np.ones((len(landmarks), 1))
        known = self.modes * self.eigenvalues**self.settings.diffusion_time
        affine = np.linalg.lstsq(np.hstack([ones, reduced.modes]), known)[0]
        values = np.hstack([ones, reduced.modes / reduced.eigenvalues]) @ affine
        return replace(reduced.extension(), values=values)

    def _reduced(self, landmarks: Array, n_modes: int) -> Self:
        eigenvalues, modes = _spectrum(landmarks, self.gamma, n_modes, self.settings)
        return replace(self, landmarks=landmarks, eigenvalues=eigenvalues, modes=modes)


def _exponents(landmarks: Array, gamma: float) -> Array:
    exponents = np.empty((len(landmarks),) * 2)
    LandmarkKernel(landmarks, gamma, None, _LARGEST_NORM).exponents(landmarks, exponents)
    np.fill_diagonal(exponents, 0)
    return np.minimum(exponents, 0)


def _spectrum(landmarks: Array, gamma: float, most: int, settings: Settings) -> tuple[Array, Array]:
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
