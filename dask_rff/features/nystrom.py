"""Nyström features (Williams and Seeger 2001)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_rff.features.bandwidth import Scaling
from dask_rff.features.base import FeatureMap
from dask_rff.features.landmarks import LandmarkKernel, kmeans, local_means
from dask_rff.features.transformer import Features, MapSpec, map_of
from dask_rff.numerics import lapack
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Matrix, Precision, default_block_size, dense, row_slices
from dask_rff.utils.caching import cached_property
from dask_rff.utils.saved import saved_as

# Weaker modes of K, as a share of the strongest, would amplify the rounding error of the sums.
_WEAKEST_MODE = 1e-8
# Beyond this nu, the Bessel function of a Matérn kernel overflows for near rows.
_SMOOTHEST = 30
_ROWS_PER_LANDMARK = {"means": 4, "random": 1, "kmeans": 8}


@saved_as("nystrom_map", "kernel inverse_root", inverse_root="root")
@dataclass(frozen=True, eq=False)
class NystromMap(FeatureMap):
    """k(x, L) T, where T T' is the inverse of the landmarks' kernel matrix K on its kept modes."""

    kernel: LandmarkKernel
    # T, or None for the damped one, which is then found on first use and is not saved.
    root: Array | None

    @cached_property
    def inverse_root(self) -> Array:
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
        # Whitening amplifies rounding error most for the Gaussian kernel, whose modes fall fastest.
        return self.kernel.family != "rbf"

    def fill(self, X: Matrix, out: Array, shift: Array | None = None) -> None:
        Z = self.kernel.transform(X) @ self.inverse_root
        np.subtract(Z, 0 if shift is None else shift, out=out)

    def strips(
        self, X: Matrix, precision: Precision, block_size: int | None = None
    ) -> Iterator[tuple[slice, Array]]:
        # Each strip reads all of T, so these are whole blocks.
        for rows in row_slices(X.shape[0], block_size or default_block_size(self.n_components)):
            Z = np.empty((rows.stop - rows.start, self.n_components), dtype=precision)
            self.fill(X[rows], Z)
            yield rows, Z

    def definition(self) -> tuple[Any, ...]:
        return *self.kernel.definition(), self.inverse_root


def _damped_inverse_root(K: Array) -> Array:
    """Return T for K with its weak modes raised, which Cholesky always gives. Overwrites K."""
    K[np.diag_indices_from(K)] += _WEAKEST_MODE * K.sum(axis=1).max()
    if not lapack.cholesky(K.T):
        raise np.linalg.LinAlgError("The landmarks' kernel matrix is not positive definite.")
    return lapack.invert_lower(K.T).T


def _inverse_root(K: Array) -> Array:
    """T, by Cholesky where no mode has to go, which is some twenty times faster. Overwrites K."""
    # No eigenvalue of a positive matrix exceeds its largest row sum.
    lowered = K.T.copy(order="F")
    lowered[np.diag_indices_from(K)] -= _WEAKEST_MODE * K.sum(axis=1).max()
    all_kept = lapack.cholesky(lowered)
    del lowered
    if all_kept:
        lapack.cholesky(K.T)
        return lapack.invert_lower(K.T).T
    values, vectors = lapack.eigenpairs(K.T)
    kept = np.flatnonzero(values >= _WEAKEST_MODE * values[-1])[::-1]
    T = vectors[:, kept]
    T *= np.sign(T.max(axis=0) + T.min(axis=0) + np.finfo(float).tiny) / np.sqrt(values[kept])
    return T


@saved_as("NystromFeatures")
class NystromFeatures(Features):
    """z(x) = k(x, L) K^(-1/2), for landmarks L with kernel matrix K.

    The method of Williams and Seeger (2001). It follows the data, so it usually needs fewer
    features than a Fourier map, but its Gaussian sums need float64. The root K^(-1/2) is taken up
    to a rotation, and modes of K below 1e-8 of the largest are dropped. Fitting is one sampling
    read and O(m³) work on the driver for m landmarks. The map holds 8·m·(m + p) bytes.

    Parameters
    ----------
    n_components : int
        m, the number of landmarks. There are at most half as many as rows; for "random", as many.
    gamma : "auto", float, "median", "narrow", "nearest" or "scale"
        The bandwidth, or a rule of `bandwidth`. "auto" tries several on a sample with its targets,
        on standardised columns, and on their own units too if they look like pixels. With no
        targets it is "median" on standardised columns.
    kernel : "rbf", "laplacian" or "matern"
        exp(-gamma ‖x - x'‖²); exp(-gamma ‖x - x'‖₁); or Matérn with the Euclidean length scale
        1/sqrt(2·gamma).
    nu : float
        The smoothness of the Matérn kernel. 0.5, 1.5 and 2.5 are about a hundred times faster
        than other values.
    landmarks : "means", "random", "kmeans" or an array of m×p
        Means of a random row and its three nearest others, so that the map holds no one's record;
        rows drawn uniformly; centres after ten k-means steps on 8·m rows; or these very points.
    standardize : bool
        Scale each column by its standard deviation in the sample.
    whiten : True, "damped", False or "shares"
        "damped" adds 1e-8 of the largest mode to each in place of dropping any, which gives all
        but the same models and is up to twenty times faster to fit. With False, z(x) is the plain
        k(x, L), which is never negative. "shares" scales that to sum to 1 in each row.
    length_scales : array with an entry for each column after any encoding, optional
        Divide each column by its entry, after `standardize` and before a rule chooses gamma.
    encoder : TableEncoder, optional
        Turns a raw table of text, dates and gaps into numbers first. It is fitted with the map.
    random_state : int
        Seeds the sample.

    Attributes
    ----------
    n_components_ : int
        D, the number of modes kept.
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
        landmarks: Any = "means",
        standardize: bool = False,
        whiten: bool | str = True,
        length_scales: Any = None,
        encoder: Any = None,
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
        scaling, given = Scaling.checked(self.gamma, self.standardize, self.kernel), None
        scaling = scaling.with_lengths(self.length_scales, n_inputs)
        nu = arguments.number("nu", self.nu, positive=True)
        if scaling.kernel == "matern" and nu > _SMOOTHEST:
            raise ValueError(
                f"nu must be at most {_SMOOTHEST}, got {nu}. Use kernel='rbf', which is its limit."
            )
        roots = {True: _inverse_root, "damped": _damped_inverse_root, False: None, "shares": None}
        root = roots[arguments.choice("whiten", self.whiten, roots)]
        if isinstance(self.landmarks, str):
            method = arguments.choice("landmarks", self.landmarks, _ROWS_PER_LANDMARK)
            m = arguments.integer("n_components", self.n_components)
            n_rows = m * _ROWS_PER_LANDMARK[method]
        else:
            given = arguments.finite_array("landmarks", dense(self.landmarks), (None, n_inputs))
            m, n_rows = len(given), 0

        def build(sample: Matrix) -> FeatureMap:
            gamma, _, scale = scaling.fit(sample)
            if given is not None:
                points = given
            elif n_rows > m:
                place = kmeans if method == "kmeans" else local_means
                points = place(sample[:n_rows], m, gamma, scale)
            else:
                points = dense(sample[:m]).astype(np.float64)
            points.flags.writeable = False
            kernel = LandmarkKernel(points, gamma, scale, family=scaling.kernel, nu=nu)
            if root is None:
                return replace(kernel, is_normalised=self.whiten == "shares")
            return NystromMap(kernel, root(kernel.transform(points)))

        return MapSpec(
            m,
            build,
            scaling.draw(arguments.seed(self.random_state), n_rows),
            n_weights=m * n_inputs,
            mixing_order=m if root else 0,
            tries_float32=not root or scaling.kernel != "rbf",
            signed=root is not None,
        )

    def _tunable(self) -> tuple[str, ...]:
        return ("gamma", "kernel") + ("n_components",) * isinstance(self.landmarks, str)

    @property
    def gamma_(self) -> float:
        return map_of(self).raw.gamma

    @property
    def landmarks_(self) -> Array:
        return map_of(self).raw.landmarks

    @property
    def scale_(self) -> Array | None:
        return map_of(self).raw.scale
