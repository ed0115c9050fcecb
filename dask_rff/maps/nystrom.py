"""Nyström features (Williams and Seeger 2001)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_rff.maps.bandwidth import Scaling
from dask_rff.maps.base import FeatureMap
from dask_rff.maps.features import Features, MapSpec, map_of
from dask_rff.maps.landmarks import LandmarkKernel, kmeans
from dask_rff.maths import lapack
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Matrix, dense
from dask_rff.utils.saved import saved_as

# Weaker modes of K, as a share of the strongest, would amplify the rounding error of the sums.
_WEAKEST_MODE = 1e-8


_KMEANS_ROWS_PER_LANDMARK = 8


@saved_as("nystrom_map", "kernel inverse_root")
@dataclass(frozen=True, eq=False)
class NystromMap(FeatureMap):
    """k(x, L) T, where T T' is the inverse of the landmarks' kernel matrix K on its kept modes."""

    kernel: LandmarkKernel
    inverse_root: Array

    @classmethod
    def of(cls, kernel: LandmarkKernel) -> "NystromMap":
        return cls(kernel, _inverse_root(kernel.transform(kernel.landmarks)))

    @property
    def n_components(self) -> int:
        return self.inverse_root.shape[1]

    @property
    def raw(self) -> FeatureMap:
        return self.kernel

    @property
    def mixing(self) -> Array:
        return self.inverse_root

    def fill(self, X: Matrix, out: Array, shift: Array | None = None) -> None:
        Z = self.kernel.transform(X) @ self.inverse_root
        np.subtract(Z, 0 if shift is None else shift, out=out)

    def definition(self) -> tuple[Any, ...]:
        return *self.kernel.definition(), self.inverse_root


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
    """z(x) = k(x, L) K^(-1/2), for landmarks L with Gaussian kernel matrix K.

    The method of Williams and Seeger (2001). It follows the data, so it usually needs fewer
    features than a Fourier map, but its sums need float64. The root K^(-1/2) is taken up to a
    rotation, and modes of K below 1e-8 of the largest are dropped. Fitting is one sampling read
    and O(m³) work on the driver for m landmarks. The map holds 8·m·(m + p) bytes.

    Parameters
    ----------
    n_components : int
        m, the number of landmarks; all rows if there are fewer.
    gamma : float, "median", "nearest" or "scale"
        The bandwidth in exp(-gamma ‖x - x'‖²), or a rule of `bandwidth`.
    landmarks : "random", "kmeans" or an array of m×p
        Rows drawn uniformly; centres after ten k-means steps on 8·m rows; or these very points.
    standardize : bool
        Scale each column by its standard deviation in the sample.
    random_state : int
        Seeds the sample.

    Attributes
    ----------
    n_components_ : int
        D, the number of modes kept.
    gamma_ : float
    landmarks_ : array of m×p, in the units of X
    scale_ : array of p, or None without `standardize`

    Examples
    --------
    >>> from dask_rff import NystromFeatures
    >>> Z = NystromFeatures(gamma=0.5).fit_transform([[0.0], [1.0]])
    >>> round(float(Z[0] @ Z[1]), 6)  # exp(-0.5)
    0.606531
    """

    _mixes = True

    def __init__(
        self,
        n_components: int = 1024,
        *,
        gamma: float | str = "median",
        landmarks: Any = "random",
        standardize: bool = False,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.gamma = gamma
        self.landmarks = landmarks
        self.standardize = standardize
        self.random_state = random_state

    def _spec(self, n_inputs: int) -> MapSpec:
        scaling, given = Scaling.checked(self.gamma, self.standardize), None
        if isinstance(self.landmarks, str):
            method = arguments.choice("landmarks", self.landmarks, ("random", "kmeans"))
            m = arguments.integer("n_components", self.n_components)
            n_rows = m * _KMEANS_ROWS_PER_LANDMARK if method == "kmeans" else m
        else:
            given = arguments.finite_array("landmarks", dense(self.landmarks), (None, n_inputs))
            m, n_rows = len(given), 0

        def build(sample: Matrix) -> NystromMap:
            gamma, _, scale = scaling.fit(sample)
            if given is not None:
                points = given
            elif n_rows > m:
                points = kmeans(sample, m, gamma, scale)
            else:
                points = dense(sample[:m]).astype(np.float64)
            points.flags.writeable = False
            return NystromMap.of(LandmarkKernel(points, gamma, scale))

        seed = arguments.seed(self.random_state)
        return MapSpec(m, build, max(n_rows, scaling.sample_size), seed)

    def _tunable(self) -> tuple[str, ...]:
        return ("gamma", "n_components") if isinstance(self.landmarks, str) else ("gamma",)

    @property
    def gamma_(self) -> float:
        return map_of(self).kernel.gamma

    @property
    def landmarks_(self) -> Array:
        return map_of(self).kernel.landmarks

    @property
    def scale_(self) -> Array | None:
        return map_of(self).kernel.scale
