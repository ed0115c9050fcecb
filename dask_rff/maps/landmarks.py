"""Gaussian affinities to frozen landmarks, and the placing of landmarks by k-means."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from scipy.spatial.distance import cdist

from dask_rff.maps.base import FeatureMap
from dask_rff.utils.arrays import Array, Matrix, default_block_size, dense, row_slices
from dask_rff.utils.saved import saved_as

# Products of affinities below this would be subnormal, which slows BLAS many times over.
SMALLEST_EXPONENT = -300.0
_KMEANS_STEPS = 10


@saved_as("landmark_kernel", "landmarks gamma scale")
@dataclass(frozen=True, eq=False)
class LandmarkKernel(FeatureMap):
    """exp(-gamma ‖(x - l) / scale‖²) for each landmark l, a row of `landmarks` (m×p)."""

    landmarks: Array
    gamma: float
    scale: Array | None = None
    # ‖x‖² + ‖l‖² - 2x·l errs by a few epsilons of the norms. Beyond this many squared length
    # scales, differences are taken one by one. The default protects the weakest Nyström modes.
    largest_norm: float = 1e3

    @property
    def n_components(self) -> int:
        return len(self.landmarks)

    def definition(self) -> tuple[Any, ...]:
        return self.gamma, self.scale, self.landmarks

    def fill(self, X: Matrix, out: Array, shift: Array | None = None) -> None:
        exact = out if out.dtype == np.float64 else np.empty(out.shape)
        self.exponents(X, exact)
        np.exp(np.clip(exact, SMALLEST_EXPONENT, 0, out=exact), out=exact)
        np.subtract(exact, 0 if shift is None else shift, out=out)

    def exponents(self, X: Matrix, out: Array) -> None:
        """Write -gamma times the squared distances to `out`, a C-ordered float64 array."""
        centre, unit, points, norms = self.frame
        if self.needs_differences:
            for rows in row_slices(len(out), 128):
                out[rows] = -cdist((dense(X[rows]) - centre) * unit, points, "sqeuclidean")
            return
        if scipy.sparse.issparse(X):
            scaled, origin = scipy.sparse.csr_array(X, dtype=np.float64, copy=True), centre * unit
            scaled.data *= unit[scaled.indices]
            np.subtract(scaled @ points.T, self._origin_products, out=out)
            own = scaled.multiply(scaled).sum(axis=1) - 2 * (scaled @ origin) + origin @ origin
        else:
            moved = np.subtract(X, centre, order="C")
            moved *= unit
            np.matmul(moved, points.T, out=out)
            own = np.vecdot(moved, moved)
        out *= 2
        out -= own[:, None]
        out -= norms

    @property
    def needs_differences(self) -> bool:
        return bool(self.frame[3].max() > self.largest_norm)

    @cached_property
    def _origin_products(self) -> Array:
        centre, unit, points, _ = self.frame
        return points @ (centre * unit)

    @cached_property
    def frame(self) -> tuple[Array, Array, Array, Array]:
        """A centre and unit in which distances are in length scales; the landmarks and norms."""
        centre = np.median(self.landmarks[:: max(1, len(self.landmarks) // 64)], axis=0)
        unit = np.sqrt(self.gamma) / (np.ones(len(centre)) if self.scale is None else self.scale)
        points = np.multiply(self.landmarks - centre, unit, order="F")
        return centre, unit, points, np.einsum("ij,ij->i", points, points)


def kmeans(sample: Matrix, n_landmarks: int, gamma: float, scale: Array | None) -> Array:
    """Centres after a few of Lloyd's steps from the first rows, which are in random order.

    scikit-learn's KMeans adds up its threads' sums as they finish, so its bits vary by run.
    """
    n_rows, centres = sample.shape[0], dense(sample[:n_landmarks]).astype(np.float64)
    nearest, step = np.zeros(n_rows, dtype=np.intp), default_block_size(len(centres))
    buffer = np.empty((step, len(centres)))
    for _ in range(_KMEANS_STEPS):
        kernel, before = LandmarkKernel(centres.copy(), gamma, scale), nearest.copy()
        for rows in row_slices(n_rows, step):
            exponents = buffer[: rows.stop - rows.start]
            kernel.exponents(sample[rows], exponents)
            nearest[rows] = exponents.argmax(axis=1)
        counts = np.bincount(nearest, minlength=len(centres))
        shares = 1 / counts[nearest], (nearest, np.arange(n_rows))
        means = scipy.sparse.csr_array(shares, shape=(len(centres), n_rows)) @ sample
        centres[counts > 0] = dense(means)[counts > 0]
        if np.array_equal(nearest, before):
            break
    return centres
