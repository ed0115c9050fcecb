"""Affinities to frozen landmarks, and the placing of landmarks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
import scipy.special
from scipy.spatial.distance import cdist

from dask_rff.features.base import CompiledMap, Writer
from dask_rff.numerics.flaws import FEWEST_ORIGINALS, row_groups
from dask_rff.numerics.simd import functions, kernels
from dask_rff.utils.arrays import Array, Matrix, default_block_size, dense, row_slices
from dask_rff.utils.caching import cached_property
from dask_rff.utils.saved import saved_as

SMALLEST_EXPONENT = functions.SMALLEST_EXPONENT[64]
# The products of smaller shares would be slow subnormal numbers in float32.
SMALLEST_SHARE = 1e-18
# The `largest_norm` of float32, whose distances then err by about 1e-5 at most.
_LARGEST_FLOAT32_NORM = 30.0
_KMEANS_STEPS, _NEIGHBOURS, _MOST_COMMON = 10, 4, 42


@saved_as("landmark_kernel", "landmarks gamma scale largest_norm family nu is_normalised")
@dataclass(frozen=True, eq=False)
class LandmarkKernel(CompiledMap):
    """k(x / scale, l / scale) for each landmark l, a row of `landmarks` (m×p)."""

    landmarks: Array
    gamma: float
    scale: Array | None = None
    # ‖x‖² + ‖l‖² - 2x·l errs by a few epsilons of the norms. Beyond this many squared length
    # scales, differences are taken one by one. The default protects the weakest Nyström modes.
    largest_norm: float = 1e3
    family: str = "rbf"
    nu: float = 1.5
    # Whether each row's affinities are scaled to sum to 1.
    is_normalised: bool = False

    @property
    def n_components(self) -> int:
        return len(self.landmarks)

    @property
    def n_weights(self) -> int:
        return self.landmarks.size

    @property
    def signed(self) -> bool:
        return False

    @property
    def n_common(self) -> int:
        return min(_MOST_COMMON, self.n_components // 12)

    def definition(self) -> tuple[Any, ...]:
        shape = {"rbf": (), "laplacian": ("laplacian",), "matern": ("matern", self.nu)}
        return (
            self.gamma,
            self.scale,
            self.landmarks,
            *shape[self.family],
            *["normalised"] * self.is_normalised,
        )

    def writer(self, X: Matrix, dtype: Any) -> Writer:
        if not self.is_normalised:
            return self._plain_writer(X, dtype)
        # Far from every landmark, only float64 still tells which is the nearest.
        plain = self._plain_writer(X, np.float64)

        def normalised(rows: slice, out: Array, shift: Array | None) -> None:
            plain(rows, wide := np.empty(out.shape), None)
            wide *= 1 / wide.sum(axis=1, keepdims=True)
            out[...] = np.maximum(wide, SMALLEST_SHARE, out=wide) if shift is None else wide - shift

        return normalised

    def _plain_writer(self, X: Matrix, dtype: Any) -> Writer:
        if dtype != np.float64 and (self.family == "rbf" or self._function is None):
            # Whitening a Gaussian kernel would amplify the error of float32's distances.
            exact = self._plain_writer(X, np.float64)

            def rounded(rows: slice, out: Array, shift: Array | None) -> None:
                exact(rows, wide := np.empty(out.shape), shift)
                out[...] = wide

            return rounded
        sparse_product = scipy.sparse.issparse(X) and self._term(np.float64) == "product"
        if self._function is None or sparse_product:
            return lambda rows, out, shift: self._fill_from_exponents(X[rows], out, shift)
        return self._fused_writer(self._function, X, np.dtype(dtype))

    def _fused_writer(self, function: functions.Function, X: Matrix, dtype: np.dtype) -> Writer:
        """Take each distance to its affinity in registers."""
        (centre, unit, _, _), term = self.frame, self._term(dtype)
        points, offset = self._points32 if dtype == np.float32 else self._points64
        moved = (dense(X) - centre) * unit
        with np.errstate(over="ignore"):
            if term == "product":
                moved = np.column_stack([moved, np.vecdot(moved, moved)])
            moved = np.ascontiguousarray(moved, dtype)
        return lambda rows, out, shift: kernels.fill_features(
            function, term, moved[rows], points, offset, shift, out
        )

    def _fill_from_exponents(self, X: Matrix, out: Array, shift: Array | None) -> None:
        self.exponents(X, exponents := np.empty(out.shape))
        if self._function is None:
            np.subtract(_matern(self.nu, -exponents), 0 if shift is None else shift, out=out)
        else:
            np.negative(exponents, out=out)
            kernels.finish_features(self._function, np.zeros(out.shape[1], out.dtype), shift, out)

    @property
    def _function(self) -> functions.Function | None:
        """The kernel as a function of the distance in `frame`, unless it has no closed form."""
        return functions.MATERN.get(self.nu) if self.family == "matern" else functions.decay

    def _term(self, dtype: Any) -> kernels.Term:
        if self.family == "laplacian":
            return "absolute"
        too_far = dtype == np.float32 and self.frame[3].max() > _LARGEST_FLOAT32_NORM
        return "square" if too_far or self.needs_differences else "product"

    @cached_property
    def _points32(self) -> tuple[kernels.Panels, Array]:
        return self._points(np.float32)

    @cached_property
    def _points64(self) -> tuple[kernels.Panels, Array]:
        return self._points(np.float64)

    def _points(self, dtype: Any) -> tuple[kernels.Panels, Array]:
        """Return the landmarks as the kernels take them, and what each distance starts from."""
        _, _, points, norms = self.frame
        if self._term(dtype) != "product":
            return kernels.Panels.of(points.T, dtype), np.zeros(len(points), dtype)
        factors = np.vstack([-2 * points.T, np.ones(len(points))])
        return kernels.Panels.of(factors, dtype), norms.astype(dtype)

    def exponents(self, X: Matrix, out: Array) -> None:
        """Write minus the squared distances in `frame` to `out`, a C-ordered float64 array."""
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
        # A kernel with a cusp at zero takes the root of a distance's rounding error.
        has_cusp = self.family == "matern" and self.nu < 1
        return has_cusp or bool(self.frame[3].max() > self.largest_norm)

    @cached_property
    def _origin_products(self) -> Array:
        centre, unit, points, _ = self.frame
        return points @ (centre * unit)

    @cached_property
    def frame(self) -> tuple[Array, Array, Array, Array]:
        """A centre and unit in which distances are in length scales; the landmarks and norms."""
        centre = np.median(self.landmarks[:: max(1, len(self.landmarks) // 64)], axis=0)
        factor = self.gamma if self.family == "laplacian" else np.sqrt(self.gamma)
        unit = factor / (np.ones(len(centre)) if self.scale is None else self.scale)
        points = np.multiply(self.landmarks - centre, unit, order="F")
        return centre, unit, points, np.einsum("ij,ij->i", points, points)


def _matern(nu: float, squared: Array) -> Array:
    """Return the Matérn kernel of any smoothness, for gamma times the squared distances."""
    s = np.sqrt(4 * nu * np.clip(squared, 1e-300, 1e12))
    logs = (1 - nu) * np.log(2) - scipy.special.gammaln(nu) + nu * np.log(s) - s
    # The Bessel function overflows only where the kernel is 1.
    return np.exp(np.clip(logs + np.log(scipy.special.kve(nu, s)), SMALLEST_EXPONENT, 0))


def local_means(sample: Matrix, n_landmarks: int, gamma: float, scale: Array | None) -> Array:
    """Return the mean of each of the first rows with its nearest others. Rows are in random order.

    There are at most half as many means as rows, so that the rows cannot be solved for.
    """
    n_rows = (sample := _one_row_for_each_subject(sample)).shape[0]
    seeds, k = _first_rows(sample, n_landmarks), min(_NEIGHBOURS, n_rows)
    kernel = LandmarkKernel(seeds, gamma, scale)
    means = _means_of_nearest(sample, kernel)
    # In many dimensions means lie nearer the centre than rows do, so they are moved out again.
    offsets, unit = means - means.mean(axis=0), kernel.frame[1]
    spreads = [np.var((own - means[0]) * unit, axis=0).sum() for own in (seeds, means)]
    return means + offsets * (np.sqrt(np.clip(spreads[0] / (spreads[1] or np.inf), 1, k)) - 1)


def _first_rows(sample: Matrix, n_landmarks: int) -> Array:
    """Return a start for each landmark. There are at most half as many landmarks as rows."""
    return dense(sample[: max(1, min(n_landmarks, sample.shape[0] // 2))]).astype(np.float64)


def _means_of_nearest(sample: Matrix, kernel: LandmarkKernel) -> Array:
    """Return, for each landmark of the kernel, the mean of the few rows that are nearest to it."""
    k, candidates = min(_NEIGHBOURS, sample.shape[0]), []
    for rows in row_slices(sample.shape[0], 1024):
        block = np.empty((rows.stop - rows.start, kernel.n_components))
        kernel.exponents(sample[rows], block)
        block = block.T.copy()
        best = np.argpartition(block, -min(k, block.shape[1]))[:, -k:]
        candidates.append((np.take_along_axis(block, best, 1), best + rows.start))
    exponents, row_numbers = map(np.hstack, zip(*candidates, strict=True))
    nearest = np.sort(np.take_along_axis(row_numbers, np.argsort(exponents)[:, -k:], 1))
    return np.mean([dense(sample[rows]) for rows in nearest.T], axis=0, dtype=float)


def _one_row_for_each_subject(sample: Matrix) -> Matrix:
    """Drop the repeats of rows that measure a subject, since a mean of those would be that row.

    Other repeated rows are the cells of a design, which tell of no one and each need a landmark.
    """
    first = np.unique(row_groups(sample), return_index=True)[1]
    if not FEWEST_ORIGINALS <= len(first) < sample.shape[0] or scipy.sparse.issparse(sample):
        return sample
    n_values = 1 + np.count_nonzero(np.diff(np.sort(sample[first], axis=0), axis=0), axis=0)
    return sample[first] if np.sum(n_values**2 > 4 * len(first)) >= 2 else sample


def kmeans(sample: Matrix, n_landmarks: int, gamma: float, scale: Array | None) -> Array:
    """Centres after a few of Lloyd's steps from the first rows, which are in random order.

    The centre of a single row would be that row, so it becomes the mean of its nearest rows.
    scikit-learn's KMeans adds up its threads' sums as they finish, so its bits vary by run.
    """
    sample = _one_row_for_each_subject(sample)
    n_rows, centres = sample.shape[0], _first_rows(sample, n_landmarks)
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
    is_lone = counts < 2
    if is_lone.any():
        lone = LandmarkKernel(centres[is_lone], gamma, scale)
        centres[is_lone] = _means_of_nearest(sample, lone)
    return centres
