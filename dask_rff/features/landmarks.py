"""The kernel between rows and fixed points, called landmarks, and ways to place those points.

`LandmarkKernel` is the feature map x -> [k(x, l) for each landmark l]. `nystrom.py` whitens it into
Nyström features, and the diffusion map uses its distances. `local_means` and `kmeans` place
landmarks among the rows of a sample in such a way that no landmark reveals a single training row.

There are m landmarks and p inputs. A *writer* is a function that computes the features of a slice
of some rows (see `FeatureMap.writer`).

This serves `NystromFeatures` and `DiffusionMap`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.special
from numpy.typing import DTypeLike
from scipy.spatial.distance import cdist

from dask_rff.features.base import CompiledMap, Writer
from dask_rff.numerics.cleaning import MIN_DISTINCT_ROWS, row_groups
from dask_rff.numerics.simd import functions, kernels
from dask_rff.utils.arrays import Array, Matrix, default_block_size, dense, row_slices
from dask_rff.utils.caching import cached_property
from dask_rff.utils.saved import saved_as

# The floor of a kernel value's logarithm. Products of smaller values would be subnormal, and slow.
MIN_LOG_KERNEL = functions.MIN_EXPONENT[64]
# The floor of a normalised kernel value, for the same reason in float32.
MIN_NORMALISED_KERNEL = 1e-18
# `LandmarkKernel.largest_norm` for float32, whose squared distances then err by 1e-5 at most.
_MAX_FLOAT32_SQUARED_NORM = 30.0
# `n_dominant_directions` is one direction for this many landmarks. A heuristic.
_LANDMARKS_PER_COMMON_DIRECTION = 12
# The largest `n_dominant_directions`. A heuristic.
_MAX_COMMON_DIRECTIONS = 42
# About this many evenly spaced landmarks give the median on which all are centred. A heuristic.
_N_CENTRING_LANDMARKS = 64
# Rows that are made dense at once to take their differences from the landmarks. A heuristic.
_DIFFERENCE_BLOCK_ROWS = 128
# Rows whose distances are held at once in a search for nearest neighbours. A heuristic.
_SEARCH_BLOCK_ROWS = 1024
# The number of nearest rows that are averaged into one landmark. A heuristic.
_N_NEIGHBOURS = 4
# The most iterations of Lloyd's algorithm. A heuristic: landmarks need not be converged centres.
_MAX_KMEANS_ITERATIONS = 10


class ScaledLandmarks(NamedTuple):
    """The landmarks in the coordinates u = (x - centre) * multipliers, in which gamma is 1."""

    # The median landmark (p). Centring keeps the norms small, so that little cancels.
    centre: Array
    # sqrt(gamma) / scale, or gamma / scale for the Laplacian kernel (p).
    multipliers: Array
    # The landmarks in these coordinates (m×p).
    points: Array
    # Their squared Euclidean norms (m).
    squared_norms: Array


@saved_as("landmark_kernel", "landmarks gamma scale largest_norm family nu is_normalised")
@dataclass(frozen=True, eq=False)
class LandmarkKernel(CompiledMap):
    """The m features k(x / scale, l / scale), one for each row l of `landmarks` (m×p).

    Squared distances are normally computed as ‖x‖² + ‖l‖² - 2 x·l, which is a matrix product. Its
    error is a few epsilons of the norms, so where that would matter they are computed from the
    differences x - l instead.
    """

    landmarks: Array
    gamma: float
    # A divisor for each column, or None.
    scale: Array | None = None
    # The largest squared norm of a scaled landmark for which the matrix product is used. The
    # default keeps its error from spoiling the smallest eigenvalues that a Nyström map retains.
    largest_norm: float = 1e3
    # "rbf", "laplacian" or "matern".
    family: str = "rbf"
    # The smoothness, for the Matérn kernel only.
    nu: float = 1.5
    # Whether each row's features are scaled to sum to 1.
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
    def n_dominant_directions(self) -> int:
        return min(_MAX_COMMON_DIRECTIONS, self.n_components // _LANDMARKS_PER_COMMON_DIRECTION)

    def definition(self) -> tuple[Any, ...]:
        parts: list[object] = [self.gamma, self.scale, self.landmarks]
        if self.family != "rbf":
            parts.append(self.family)
        if self.family == "matern":
            parts.append(self.nu)
        if self.is_normalised:
            parts.append("normalised")
        return tuple(parts)

    @cached_property
    def scaled(self) -> ScaledLandmarks:
        """The coordinates in which distances are computed, and the landmarks in them."""
        spacing = max(1, len(self.landmarks) // _N_CENTRING_LANDMARKS)
        centre = np.median(self.landmarks[::spacing], axis=0)
        inverse_length = self.gamma if self.family == "laplacian" else np.sqrt(self.gamma)
        scale = np.ones(len(centre)) if self.scale is None else self.scale
        multipliers = inverse_length / scale
        points = np.multiply(self.landmarks - centre, multipliers, order="F")
        return ScaledLandmarks(centre, multipliers, points, np.einsum("ij,ij->i", points, points))

    @property
    def needs_differences(self) -> bool:
        """Whether float64 distances must come from differences, and not from a matrix product."""
        # A kernel with a cusp at zero takes the square root of a distance's rounding error.
        has_cusp = self.family == "matern" and self.nu < 1
        return has_cusp or bool(self.scaled.squared_norms.max() > self.largest_norm)

    def exponents(self, X: Matrix, out: Array) -> None:
        """Write -gamma ‖(x - l) / scale‖² for each row and landmark to `out` (n×m).

        These are the logarithms of the Gaussian kernel. `out` must be C-ordered float64.
        """
        centre, multipliers, points, landmark_norms = self.scaled
        if self.needs_differences:
            for rows in row_slices(len(out), _DIFFERENCE_BLOCK_ROWS):
                scaled_rows = (dense(X[rows]) - centre) * multipliers
                out[rows] = -cdist(scaled_rows, points, "sqeuclidean")
            return

        if scipy.sparse.issparse(X):
            # Centring would make X dense, so the centre's terms are expanded and added separately.
            scaled_X = scipy.sparse.csr_array(X, dtype=np.float64, copy=True)
            scaled_X.data *= multipliers[scaled_X.indices]
            scaled_centre = centre * multipliers
            np.subtract(scaled_X @ points.T, self._centre_products, out=out)
            row_norms = (
                scaled_X.multiply(scaled_X).sum(axis=1)
                - 2 * (scaled_X @ scaled_centre)
                + scaled_centre @ scaled_centre
            )
        else:
            scaled_rows = np.subtract(X, centre, order="C")
            scaled_rows *= multipliers
            np.matmul(scaled_rows, points.T, out=out)
            row_norms = np.vecdot(scaled_rows, scaled_rows)
        out *= 2
        out -= row_norms[:, None]
        out -= landmark_norms

    @cached_property
    def _centre_products(self) -> Array:
        """What centring subtracts from the product of a scaled row with each of the m landmarks."""
        return self.scaled.points @ (self.scaled.centre * self.scaled.multipliers)

    def writer(self, X: Matrix, dtype: DTypeLike) -> Writer:
        if not self.is_normalised:
            return self._kernel_writer(X, dtype)
        # Far from every landmark, only float64 still tells which is the nearest.
        write_kernel = self._kernel_writer(X, np.float64)

        def write_normalised(rows: slice, out: Array, shift: Array | None) -> None:
            values = np.empty(out.shape)
            write_kernel(rows, values, None)
            values *= 1 / values.sum(axis=1, keepdims=True)
            if shift is None:
                out[...] = np.maximum(values, MIN_NORMALISED_KERNEL, out=values)
            else:
                out[...] = values - shift

        return write_normalised

    def _kernel_writer(self, X: Matrix, dtype: DTypeLike) -> Writer:
        """Return a writer of the kernel values themselves, before any normalisation."""
        profile = self._compiled_profile
        # Whitening a Gaussian kernel would amplify the error of float32's distances.
        needs_float64 = self.family == "rbf" or profile is None
        if needs_float64 and dtype != np.float64:
            write_float64 = self._kernel_writer(X, np.float64)

            def write_rounded(rows: slice, out: Array, shift: Array | None) -> None:
                values = np.empty(out.shape)
                write_float64(rows, values, shift)
                out[...] = values

            return write_rounded

        stays_sparse = scipy.sparse.issparse(X) and self._distance_term(np.float64) == "product"
        if profile is None or stays_sparse:
            return lambda rows, out, shift: self._fill_from_exponents(X[rows], out, shift)
        return self._fused_writer(profile, X, np.dtype(dtype))

    def _fused_writer(self, profile: functions.Function, X: Matrix, dtype: np.dtype) -> Writer:
        """Return a writer that computes distances and kernel values in one compiled kernel."""
        term = self._distance_term(dtype)
        points, offsets = self._packed32 if dtype == np.float32 else self._packed64
        scaled_rows = (dense(X) - self.scaled.centre) * self.scaled.multipliers
        # A row that overflows is infinitely far away, which the compiled kernels allow for.
        with np.errstate(over="ignore"):
            if term == "product":
                scaled_rows = np.column_stack([scaled_rows, np.vecdot(scaled_rows, scaled_rows)])
            scaled_rows = np.ascontiguousarray(scaled_rows, dtype)

        def write(rows: slice, out: Array, shift: Array | None) -> None:
            kernels.fill_features(profile, term, scaled_rows[rows], points, offsets, shift, out)

        return write

    def _fill_from_exponents(self, X: Matrix, out: Array, shift: Array | None) -> None:
        """Do `fill` in two steps: all the squared distances in float64, and then the kernel."""
        exponents = np.empty(out.shape)
        self.exponents(X, exponents)
        profile = self._compiled_profile
        if profile is None:
            values = _general_matern(self.nu, -exponents)
            np.subtract(values, 0 if shift is None else shift, out=out)
        else:
            np.negative(exponents, out=out)
            kernels.finish_features(profile, np.zeros(out.shape[1], out.dtype), shift, out)

    @property
    def _compiled_profile(self) -> functions.Function | None:
        """The kernel as a function of the scaled L1 distance (Laplacian) or squared distance.

        It is None for a Matérn kernel that has no closed form.
        """
        return functions.MATERN.get(self.nu) if self.family == "matern" else functions.decay

    def _distance_term(self, dtype: DTypeLike) -> kernels.Term:
        """Return what the compiled kernel sums over the columns: |x - l|, (x - l)² or x·l."""
        if self.family == "laplacian":
            return "absolute"
        if dtype == np.float32 and self.scaled.squared_norms.max() > _MAX_FLOAT32_SQUARED_NORM:
            return "square"
        return "square" if self.needs_differences else "product"

    @cached_property
    def _packed32(self) -> tuple[kernels.Panels, Array]:
        return self._pack_landmarks(np.float32)

    @cached_property
    def _packed64(self) -> tuple[kernels.Panels, Array]:
        return self._pack_landmarks(np.float64)

    def _pack_landmarks(self, dtype: DTypeLike) -> tuple[kernels.Panels, Array]:
        """Return the landmarks as the compiled kernel takes them, and an offset for each sum."""
        points = self.scaled.points
        if self._distance_term(dtype) != "product":
            return kernels.Panels.of(points.T, dtype), np.zeros(len(points), dtype)
        # ‖x - l‖² = ‖l‖² + [x, ‖x‖²]·[-2l, 1].
        augmented = np.vstack([-2 * points.T, np.ones(len(points))])
        return kernels.Panels.of(augmented, dtype), self.scaled.squared_norms.astype(dtype)


def _general_matern(nu: float, squared_distances: Array) -> Array:
    """Return the Matérn kernel of any smoothness nu, given gamma times the squared distances.

    It is 2^(1 - nu) / Γ(nu) · s^nu · K_nu(s), where s = sqrt(4·nu·gamma·d²) and K_nu is the
    modified Bessel function of the second kind. It is computed through its logarithm.
    """
    # The clipping keeps the logarithms finite. The kernel is 1, or at its floor, well before it.
    s = np.sqrt(4 * nu * np.clip(squared_distances, 1e-300, 1e12))
    # SciPy's `kve` is K_nu(s)·exp(s), hence the last term.
    log_factor = (1 - nu) * np.log(2) - scipy.special.gammaln(nu) + nu * np.log(s) - s
    # The Bessel function overflows only where the kernel is 1.
    return np.exp(np.clip(log_factor + np.log(scipy.special.kve(nu, s)), MIN_LOG_KERNEL, 0))


def local_means(sample: Matrix, n_landmarks: int, gamma: float, scale: Array | None) -> Array:
    """Return landmarks (m×p) that are each the mean of a random row and its nearest neighbours.

    The sample's rows must be in random order, and the first m of them are used. m is at most
    `n_landmarks`, and at most half the number of rows, so that the rows cannot be solved for.
    """
    sample = _drop_repeated_subjects(sample)
    initial = _initial_landmarks(sample, n_landmarks)
    kernel = LandmarkKernel(initial, gamma, scale)
    means = _neighbourhood_means(sample, kernel)

    def total_variance(points: Array) -> float:
        return np.var((points - means[0]) * kernel.scaled.multipliers, axis=0).sum()

    # In many dimensions, means lie nearer the centre than rows do, so they are spread out again to
    # the variance of the rows. A mean of k independent rows has 1/k of it, which bounds the ratio.
    n_neighbours = min(_N_NEIGHBOURS, sample.shape[0])
    variance_ratio = total_variance(initial) / (total_variance(means) or np.inf)
    expansion = np.sqrt(np.clip(variance_ratio, 1, n_neighbours))
    return means + (means - means.mean(axis=0)) * (expansion - 1)


def kmeans(sample: Matrix, n_landmarks: int, gamma: float, scale: Array | None) -> Array:
    """Return landmarks (m×p) that are k-means centres, after a few of Lloyd's iterations.

    The centres start at the first rows of the sample, which must be in random order, and m is as in
    `local_means`. scikit-learn's KMeans is not used, since it adds up its threads' sums in the
    order in which they finish, and so its last bits vary from run to run.
    """
    sample = _drop_repeated_subjects(sample)
    n_rows = sample.shape[0]
    centres = _initial_landmarks(sample, n_landmarks)
    n_centres = len(centres)
    labels = np.zeros(n_rows, dtype=np.intp)
    for _ in range(_MAX_KMEANS_ITERATIONS):
        previous_labels = labels
        labels = _nearest_landmarks(sample, LandmarkKernel(centres.copy(), gamma, scale))

        cluster_sizes = np.bincount(labels, minlength=n_centres)
        averaging = scipy.sparse.csr_array(
            (1 / cluster_sizes[labels], (labels, np.arange(n_rows))), shape=(n_centres, n_rows)
        )
        has_rows = cluster_sizes > 0
        centres[has_rows] = dense(averaging @ sample)[has_rows]
        if np.array_equal(labels, previous_labels):
            break

    # The centre of a single row would be that row, so it becomes the mean of its nearest rows.
    is_too_small = cluster_sizes < 2
    if is_too_small.any():
        kernel = LandmarkKernel(centres[is_too_small], gamma, scale)
        centres[is_too_small] = _neighbourhood_means(sample, kernel)
    return centres


def _initial_landmarks(sample: Matrix, n_landmarks: int) -> Array:
    """Return a dense float64 copy of the first `n_landmarks` rows, or of half the rows if fewer."""
    n_initial = max(1, min(n_landmarks, sample.shape[0] // 2))
    return dense(sample[:n_initial]).astype(np.float64)


def _nearest_landmarks(sample: Matrix, kernel: LandmarkKernel) -> Array:
    """Return the index of the landmark that is nearest to each row."""
    n_rows = sample.shape[0]
    block_size = default_block_size(kernel.n_components)
    buffer = np.empty((block_size, kernel.n_components))
    nearest = np.empty(n_rows, dtype=np.intp)
    for rows in row_slices(n_rows, block_size):
        exponents = buffer[: rows.stop - rows.start]
        kernel.exponents(sample[rows], exponents)
        nearest[rows] = exponents.argmax(axis=1)
    return nearest


def _neighbourhood_means(sample: Matrix, kernel: LandmarkKernel) -> Array:
    """Return, for each landmark of the kernel, the mean of the few rows that are nearest to it."""
    n_rows = sample.shape[0]
    n_neighbours = min(_N_NEIGHBOURS, n_rows)

    # Each block of rows nominates its nearest to each landmark: those of the largest exponents.
    nominee_exponents = []
    nominee_rows = []
    for rows in row_slices(n_rows, _SEARCH_BLOCK_ROWS):
        n_block_rows = rows.stop - rows.start
        exponents = np.empty((n_block_rows, kernel.n_components))
        kernel.exponents(sample[rows], exponents)
        # With a row for each landmark, the partition runs along contiguous memory.
        exponents = exponents.T.copy()
        nominees = np.argpartition(exponents, -min(n_neighbours, n_block_rows))[:, -n_neighbours:]
        nominee_exponents.append(np.take_along_axis(exponents, nominees, axis=1))
        nominee_rows.append(nominees + rows.start)

    winners = np.argsort(np.hstack(nominee_exponents))[:, -n_neighbours:]
    # Sorted, the same neighbours are always added in the same order, and give the very same mean.
    neighbours = np.sort(np.take_along_axis(np.hstack(nominee_rows), winners, axis=1))
    return np.mean([dense(sample[indices]) for indices in neighbours.T], axis=0, dtype=float)


def _drop_repeated_subjects(sample: Matrix) -> Matrix:
    """Drop duplicate rows if they look like repeated measurements of individual subjects.

    The mean of a subject's duplicates would be that subject's row. Rows are taken to be subjects if
    at least two columns look continuous: they have more than 2√n values among the n distinct rows.
    Other duplicates are the cells of a designed experiment, which identify no one and each need a
    landmark, so they stay.
    """
    _, first_occurrences = np.unique(row_groups(sample), return_index=True)
    n_distinct = len(first_occurrences)
    if not MIN_DISTINCT_ROWS <= n_distinct < sample.shape[0] or scipy.sparse.issparse(sample):
        return sample
    distinct_rows = sample[first_occurrences]
    n_values = 1 + np.count_nonzero(np.diff(np.sort(distinct_rows, axis=0), axis=0), axis=0)
    n_continuous_columns = np.sum(n_values**2 > 4 * n_distinct)
    return distinct_rows if n_continuous_columns >= 2 else sample
