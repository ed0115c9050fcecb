"""Nyström features (Williams and Seeger 2001): whitened kernel values at m landmark points.

For landmarks L with the m×m kernel matrix K = k(L, L), the features are z(x) = k(x, L) T, where
T T' is the inverse of K. Then z(x)·z(x') = k(x, L) K⁻¹ k(L, x'), which approximates k(x, x').

`NystromFeatures` is the transformer that users configure. Fitting it gives a `NystromMap`, the
frozen function that models use. `landmarks.py` places the landmarks and evaluates k(x, L).

T is the map's *mixing*: a last linear step, which can be applied to sums instead of to each row. D
is the number of features.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dask_rff.encoding.estimator import TableEncoder
from dask_rff.features.bandwidth import FittedScaling, KernelSettings
from dask_rff.features.base import FeatureMap
from dask_rff.features.landmarks import LandmarkKernel, kmeans, local_means
from dask_rff.features.transformer import Features, MapSpec, map_of
from dask_rff.numerics import lapack
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Matrix, Precision, default_block_size, dense, row_slices
from dask_rff.utils.caching import cached_property
from dask_rff.utils.saved import saved_as

# The smallest eigenvalue of K that is inverted, as a share of the largest. Smaller ones would
# amplify the rounding error of the cross-product matrix. It is about the root of float64's epsilon.
_MIN_RELATIVE_EIGENVALUE = 1e-8
# Beyond this smoothness, the Bessel function of a Matérn kernel overflows for rows that are close.
_MAX_NU = 30
# The rows that are sampled for each landmark, by the method that places them. A heuristic.
_ROWS_PER_LANDMARK = {"means": 4, "random": 1, "kmeans": 8}


@saved_as("nystrom_map", "kernel inverse_root", inverse_root="root")
@dataclass(frozen=True, eq=False)
class NystromMap(FeatureMap):
    """z(x) = k(x, L) T, for a whitening matrix T (m×D) of the landmarks' kernel matrix.

    Tasks sum only k(x, L), the map's `raw` part. T is its `mixing`, and is applied once to the
    finished sums.
    """

    kernel: LandmarkKernel
    # T, or None for the damped T. That is then computed on first use, and is not saved.
    root: Array | None

    @cached_property
    def inverse_root(self) -> Array:
        """T, whether it is stored or has to be computed."""
        if self.root is not None:
            return self.root
        return _damped_inverse_root(self.kernel.transform(self.kernel.landmarks))

    @property
    def n_components(self) -> int:
        return self.kernel.n_components if self.root is None else self.root.shape[1]

    @property
    def raw(self) -> FeatureMap:
        return self.kernel

    @property
    def mixing(self) -> Array:
        return self.inverse_root

    @property
    def tries_float32(self) -> bool:
        # The Gaussian kernel's eigenvalues decay fastest, so its whitening amplifies errors most.
        return self.kernel.family != "rbf"

    def fill(self, X: Matrix, out: Array, shift: Array | None = None) -> None:
        Z = self.kernel.transform(X) @ self.inverse_root
        np.subtract(Z, 0 if shift is None else shift, out=out)

    def strips(
        self, X: Matrix, precision: Precision, block_size: int | None = None
    ) -> Iterator[tuple[slice, Array]]:
        # Each strip reads all of T, so the strips are as tall as the blocks of a matrix product.
        block_size = block_size or default_block_size(self.n_components)
        for rows in row_slices(X.shape[0], block_size):
            Z = np.empty((rows.stop - rows.start, self.n_components), dtype=precision)
            self.fill(X[rows], Z)
            yield rows, Z

    def definition(self) -> tuple[Any, ...]:
        return *self.kernel.definition(), self.inverse_root


def _eigenvalue_floor(K: Array) -> float:
    """Return the threshold for small eigenvalues of a kernel matrix, without computing any."""
    # No eigenvalue of a matrix of positive entries exceeds its largest row sum.
    return _MIN_RELATIVE_EIGENVALUE * K.sum(axis=1).max()


def _damped_inverse_root(K: Array) -> Array:
    """Return T (m×m) with T T' = (K + εI)⁻¹, for a small jitter ε. Overwrites K.

    T is the inverse of a Cholesky factor, which the jitter ensures there is.
    """
    K[np.diag_indices_from(K)] += _eigenvalue_floor(K)
    # K is symmetric, and its transpose has the Fortran order that LAPACK takes in place.
    if not lapack.cholesky(K.T):
        raise np.linalg.LinAlgError("The landmarks' kernel matrix is not positive definite.")
    return lapack.invert_lower(K.T).T


def _truncated_inverse_root(K: Array) -> Array:
    """Return T (m×D) such that T T' inverts K on its D eigenvalues above the floor. Overwrites K.

    If no eigenvalue has to be dropped, T is the inverse of a Cholesky factor, which is some twenty
    times faster to compute than an eigendecomposition.
    """
    if _eigenvalues_exceed(K, _eigenvalue_floor(K)):
        lapack.cholesky(K.T)
        return lapack.invert_lower(K.T).T

    eigenvalues, eigenvectors = lapack.eigenpairs(K.T)
    is_retained = eigenvalues >= _MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
    largest_first = np.flatnonzero(is_retained)[::-1]
    T = eigenvectors[:, largest_first]
    # An eigenvector's sign is arbitrary, so its largest entry is made positive. `tiny` breaks ties.
    signs = np.sign(T.max(axis=0) + T.min(axis=0) + np.finfo(float).tiny)
    T *= signs / np.sqrt(eigenvalues[largest_first])
    return T


def _eigenvalues_exceed(K: Array, floor: float) -> bool:
    """Return whether all eigenvalues of K exceed `floor`: whether K - floor·I can be factorised."""
    shifted = K.T.copy(order="F")
    shifted[np.diag_indices_from(K)] -= floor
    return lapack.cholesky(shifted)


# For each value of the argument `whiten`, the function from K to T, or None for no whitening.
_WHITENERS: dict[bool | str, Callable[[Array], Array] | None] = {
    True: _truncated_inverse_root,
    "damped": _damped_inverse_root,
    False: None,
    "shares": None,
}


def _place_landmarks(
    sample: Matrix, method: str, n_landmarks: int, scaling: FittedScaling
) -> Array:
    """Return up to `n_landmarks` points in float64, from a sample whose order is random."""
    rows = sample[: n_landmarks * _ROWS_PER_LANDMARK[method]]
    if method == "random":
        return dense(rows).astype(np.float64)
    if method == "kmeans":
        return kmeans(rows, n_landmarks, scaling.gamma, scaling.scale)
    return local_means(rows, n_landmarks, scaling.gamma, scaling.scale)


@saved_as("NystromFeatures")
class NystromFeatures(Features):
    """z(x) = k(x, L) K^(-1/2), for landmarks L with kernel matrix K.

    The method of Williams and Seeger (2001). It adapts to the data, so it usually needs fewer
    features than a Fourier map, but with the Gaussian kernel its sums need float64. The root
    K^(-1/2) is taken up to a rotation, and eigenvalues of K below 1e-8 of the largest are dropped.
    For m landmarks, fitting reads one sample of rows and does O(m³) work in the calling process.
    The map holds 8·m·(m + p) bytes.

    Parameters
    ----------
    n_components : int
        m, the number of landmarks. It is capped at half the number of rows, or for "random" at the
        number of rows.
    gamma : "auto", float, "median", "narrow", "nearest" or "scale"
        The bandwidth, or a rule of `bandwidth`. "auto" compares several values by their validation
        error on a sample. It uses standardised columns, and tries the original units too if the
        columns look like pixels. With no targets it is "median" on standardised columns.
    kernel : "rbf", "laplacian" or "matern"
        exp(-gamma ‖x - x'‖²); exp(-gamma ‖x - x'‖₁); or Matérn with the Euclidean length scale
        1/sqrt(2·gamma).
    nu : float
        The smoothness of the Matérn kernel. 0.5, 1.5 and 2.5 are about a hundred times faster
        than other values.
    landmarks : "auto", "means", "random", "kmeans" or an array of m×p
        "means" averages each of m random rows with its three nearest neighbours, so that the map
        holds no individual's record. "random" takes rows drawn uniformly. "kmeans" takes the
        centres after ten k-means iterations on 8·m rows. An array gives the points themselves.
        "auto" is "kmeans" for features that are never negative, since positive coefficients cannot
        make up for gaps between landmarks, and otherwise "means".
    standardize : bool
        Scale each column by its standard deviation in the sample.
    whiten : True, "damped", False or "shares"
        "damped" drops no eigenvalue, but adds 1e-8 of the largest to each. That gives nearly the
        same models, and is up to twenty times faster to fit. With False, z(x) is the plain k(x, L),
        which is never negative. "shares" normalises that to sum to 1 in each row.
    length_scales : array with an entry for each column after any encoding, optional
        Divide each column by its entry, after `standardize` and before a rule chooses gamma.
    encoder : TableEncoder, optional
        Converts text, dates and missing values to numbers first. It is fitted with the map.
    random_state : int
        Seeds the sample.

    Attributes
    ----------
    n_components_ : int
        D, which is m less the number of eigenvalues that were dropped.
    gamma_ : float
    landmarks_ : array of m×p, in the units of X
    scale_ : array of p that divides the columns, or None if nothing does

    Examples
    --------
    >>> from dask_rff import NystromFeatures
    >>> Z = NystromFeatures(gamma=0.5, landmarks="random").fit_transform([[0.0], [1.0]])
    >>> round(float(Z[0] @ Z[1]), 6)  # exp(-0.5)
    0.606531
    """

    def __init__(
        self,
        n_components: int = 1024,
        *,
        gamma: float | str = "auto",
        kernel: str = "rbf",
        nu: float = 1.5,
        landmarks: str | ArrayLike = "auto",
        standardize: bool = False,
        whiten: bool | str = True,
        length_scales: ArrayLike | None = None,
        encoder: TableEncoder | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.gamma = gamma
        self.kernel = kernel
        self.nu = nu
        self.landmarks = landmarks
        self.standardize = standardize
        self.whiten = whiten
        self.length_scales = length_scales
        self.encoder = encoder
        self.random_state = random_state

    def _spec(self, n_inputs: int) -> MapSpec:
        settings = KernelSettings.checked(self.gamma, self.standardize, self.kernel)
        settings = settings.with_length_scales(self.length_scales, n_inputs)
        nu = arguments.number("nu", self.nu, positive=True)
        if settings.kernel == "matern" and nu > _MAX_NU:
            raise ValueError(
                f"nu must be at most {_MAX_NU}, got {nu}. Use kernel='rbf', which is its limit."
            )
        whitener = _WHITENERS[arguments.choice("whiten", self.whiten, _WHITENERS)]
        is_whitened = whitener is not None

        given_landmarks = None
        if isinstance(self.landmarks, str):
            method = arguments.choice("landmarks", self.landmarks, ("auto", *_ROWS_PER_LANDMARK))
            if method == "auto":
                method = "means" if is_whitened else "kmeans"
            n_landmarks = arguments.integer("n_components", self.n_components)
            n_placement_rows = n_landmarks * _ROWS_PER_LANDMARK[method]
        else:
            shape = (None, n_inputs)
            given_landmarks = arguments.finite_array("landmarks", dense(self.landmarks), shape)
            n_landmarks = len(given_landmarks)
            n_placement_rows = 0

        def build(sample: Matrix) -> FeatureMap:
            scaling = settings.estimate(sample)
            landmarks = given_landmarks
            if landmarks is None:
                landmarks = _place_landmarks(sample, method, n_landmarks, scaling)
            landmarks.flags.writeable = False
            # Distances do not depend on the means of the columns, so those are not kept.
            kernel = LandmarkKernel(
                landmarks, scaling.gamma, scaling.scale, family=settings.kernel, nu=nu
            )
            if whitener is None:
                return replace(kernel, is_normalised=self.whiten == "shares")
            return NystromMap(kernel, whitener(kernel.transform(landmarks)))

        return MapSpec(
            n_components=n_landmarks,
            build=build,
            draw=settings.row_draw(arguments.seed(self.random_state), n_placement_rows),
            n_weights=n_landmarks * n_inputs,
            mixing_order=n_landmarks if is_whitened else 0,
            tries_float32=not is_whitened or settings.kernel != "rbf",
            signed=is_whitened,
        )

    def _tunable(self) -> tuple[str, ...]:
        if isinstance(self.landmarks, str):
            return ("gamma", "kernel", "n_components")
        return ("gamma", "kernel")

    @property
    def gamma_(self) -> float:
        return map_of(self).raw.gamma

    @property
    def landmarks_(self) -> Array:
        return map_of(self).raw.landmarks

    @property
    def scale_(self) -> Array | None:
        return map_of(self).raw.scale
