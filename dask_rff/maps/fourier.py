"""Random Fourier features (Rahimi and Recht 2007)."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from dask_rff.maps.bandwidth import Scaling
from dask_rff.maps.base import FeatureMap
from dask_rff.maps.features import Features, MapSpec, map_of
from dask_rff.maps.spectra import Draw, draw_phases
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Matrix, row_slices, typical_row
from dask_rff.utils.saved import saved_as

# float32 holds an angle of this many radians to about 1e-5.
_LARGEST_FLOAT32_ANGLE = 256.0
# float64 holds one of this many to about 1e-12.
_LARGEST_FLOAT64_ANGLE = 1e4
_TURN = 8 * np.arctan(np.longdouble(1))
# Elementwise steps run on strips of this size, which stay in a core's own cache.
_STRIP_BYTES = 2**18


@saved_as("fourier_map", "frequencies phases mean scale gamma")
@dataclass(frozen=True, eq=False)
class FourierMap(FeatureMap):
    """sqrt(2/D) cos(uW + phases), or without phases sqrt(2/D) [cos(uW), sin(uW)].

    Here u = (x - mean) / scale, or x itself when those are None.
    """

    source: Draw | Array
    phases: Array | None
    mean: Array | None = None
    scale: Array | None = None
    # What the frequencies were drawn for, if they were drawn.
    gamma: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        # LAPACK's last bits vary by machine, so orthogonal frequencies travel as they are.
        travels = isinstance(self.source, Draw) and self.source.orthogonal
        return super().__getstate__() | ({"frequencies": self.frequencies} if travels else {})

    @property
    def is_paired(self) -> bool:
        return self.phases is None

    @property
    def n_components(self) -> int:
        return self.source.shape[1] * (1 + self.is_paired)

    @property
    def amplitude(self) -> float:
        return math.sqrt(2 / self.n_components)

    @cached_property
    def frequencies(self) -> Array:
        W = self.source.realise() if isinstance(self.source, Draw) else self.source
        W.flags.writeable = False
        return W

    @cached_property
    def weights(self) -> Array:
        """The frequencies for x itself."""
        return self.frequencies if self.scale is None else self.frequencies / self.scale[:, None]

    @cached_property
    def _weights32(self) -> Array:
        return self.weights.astype(np.float32)

    @cached_property
    def _reach(self) -> Array:
        """The largest squared frequency along each input."""
        return np.maximum(self.weights.max(axis=1), -self.weights.min(axis=1)) ** 2

    def definition(self) -> tuple[Any, ...]:
        return self.phases, self.mean, self.scale, self.frequencies

    def leading(self, n_components: int) -> tuple[Array, float]:
        """The columns, and their factor, that are the same draw with so many components."""
        columns = np.arange(self.n_components).reshape(1 + self.is_paired, -1)
        kept = columns[:, : n_components // len(columns)].ravel()
        return kept, math.sqrt(self.n_components / n_components)

    def suits_float32(self, X: Matrix) -> bool:
        if scipy.sparse.issparse(X):
            return True
        # The reach of the bulk, equal to the largest for a normal draw. The few huge frequencies
        # of a heavy-tailed one are met by projecting in float64.
        reach = (2.25 * np.quantile(np.abs(self.weights[:, :256]), 0.9, axis=1)) ** 2
        return _angles_are_small(_centred(X)[0], reach)

    def angles_are_small(self, centred: Array) -> bool:
        """Whether float32 holds the angles of these differences of rows."""
        return _angles_are_small(centred, self._reach)

    def exact_angles(self, point: Array) -> Array:
        """The angles of one point, in extended precision until whole turns are taken off."""
        moved = point.astype(np.longdouble) - (0 if self.mean is None else self.mean)
        angles = (moved @ self.weights % _TURN).astype(np.float64)
        return angles if self.phases is None else angles + self.phases

    def fill(self, X: Matrix, out: Array, shift: Array | None = None) -> None:
        n_frequencies = self.source.shape[1]
        offset = self._project(X, out[:, :n_frequencies])
        shift = None if shift is None else shift.astype(out.dtype)
        for rows in row_slices(len(out), max(1, _STRIP_BYTES // out.strides[0])):
            strip = out[rows]
            angles = strip[:, :n_frequencies]
            if offset is not None:
                angles += offset
            if self.is_paired:
                np.sin(angles, out=strip[:, n_frequencies:])
            np.cos(angles, out=angles)
            if shift is not None:
                strip -= shift

    def _project(self, X: Matrix, angles: Array) -> Array | None:
        """Write the angles up to whole turns. Return what is still to be added to each row."""
        single, sparse = angles.dtype == np.float32, scipy.sparse.issparse(X)
        if single and not sparse:
            near, centre = _centred(X)
            if self.angles_are_small(near):
                return self._project_float32(near, self._offset(centre), angles)
        centre = np.zeros(X.shape[1]) if sparse or self.mean is None else self.mean
        # Not about the rows' own mean, where one outlier would cost the others their digits.
        if not sparse and len(X) and self._is_far(X[0] - centre):
            centre = typical_row(X)
        if sparse or single:
            exact = (X if sparse else X - centre) @ self.weights
            angles[...] = _wrapped(exact) if single else exact
        else:
            np.matmul(X - centre, self.weights, out=angles)
        return self._offset(centre).astype(angles.dtype)

    def _project_float32(self, near: Array, offset: Array, angles: Array) -> Array | None:
        if 4 * near.shape[1] > len(near):
            np.matmul(near.astype(np.float32), self._weights32, out=angles)
            return offset.astype(np.float32)
        # With few columns, one more of ones adds the offset for less than a sweep would cost.
        rows = np.ones((len(near), near.shape[1] + 1), dtype=np.float32)
        rows[:, :-1] = near
        np.matmul(rows, np.vstack([self._weights32, offset], dtype=np.float32), out=angles)
        return None

    def _offset(self, centre: Array) -> Array:
        """The angles of the point `centre`."""
        moved = centre if self.mean is None else centre - self.mean
        if self._is_far(moved):
            return self.exact_angles(centre)
        offset = _wrapped(moved @ self.weights) if moved.any() else np.zeros(self.source.shape[1])
        return offset if self.phases is None else offset + self.phases

    def _is_far(self, moved: Array) -> bool:
        return bool(np.square(moved) @ self._reach > _LARGEST_FLOAT64_ANGLE**2)


def _angles_are_small(centred: Array, reach: Array) -> bool:
    return bool((np.square(centred) @ reach).max() <= _LARGEST_FLOAT32_ANGLE**2)


def _centred(X: Array) -> tuple[Array, Array]:
    """X less its mean, in float64 so that timestamps and map coordinates keep their digits."""
    centred = X.astype(np.float64, order="C")
    centre = np.full(len(X), 1 / len(X)) @ centred
    centred -= centre
    return centred, centre


def _wrapped(angles: Array) -> Array:
    """The same angles in [-π, π], in place."""
    turns = np.rint(angles * (0.5 / np.pi))
    turns *= 2 * np.pi
    angles -= turns
    return angles


@saved_as("RandomFourierFeatures")
class RandomFourierFeatures(Features):
    """z(x) = sqrt(2/D) cos(xW + b), so that z(x)·z(x') approximates a kernel.

    The method of Rahimi and Recht (2007). A bandwidth rule or `standardize` costs one sampling
    read of 2,000 rows; otherwise fitting reads nothing. The map holds 8·p·D bytes.

    Parameters
    ----------
    n_components : int
        D. With one seed, a smaller map's frequencies and phases are the first of a larger one's.
    gamma : float, "median", "nearest" or "scale"
        The bandwidth, or a rule of `bandwidth`. It only scales the seed's frequencies.
    kernel : "rbf", "laplacian" or "matern"
        exp(-gamma ‖x - x'‖²); exp(-gamma ‖x - x'‖₁); or Matérn with the Euclidean length scale
        1/sqrt(2·gamma).
    nu : float
        The smoothness of the Matérn kernel.
    variant : "cos" or "cos_sin"
        "cos_sin" is sqrt(2/D) [cos(xW), sin(xW)] with D/2 frequencies, and needs an even D.
    orthogonal : bool
        Draw orthogonal blocks of p frequencies (Yu et al. 2016), which approximate the kernel
        more closely. Not for "laplacian".
    standardize : bool
        Centre and scale each column first, by its mean and deviation in the sample.
    frequencies : array of p×D (p×D/2 for "cos_sin"), optional
        W itself. `n_components`, the kernel's settings and the seed then play no part in it.
    phases : array of D, optional
        b, which goes with `frequencies` for the variant "cos".
    random_state : int
        Seeds the frequencies, the phases and the sample.

    Attributes
    ----------
    n_components_ : int
    gamma_ : float, or None for given frequencies
    frequencies_ : array of p×D, or p×D/2 for "cos_sin"
    phases_ : array of D, or None for "cos_sin"
    mean_, scale_ : arrays of p, or None without `standardize`

    Examples
    --------
    >>> from dask_rff import RandomFourierFeatures
    >>> Z = RandomFourierFeatures(20_000, gamma=0.5).fit_transform([[0.0], [1.0]])
    >>> round(float(Z[0] @ Z[1]), 1)  # exp(-0.5)
    0.6
    """

    _nests = True

    def __init__(
        self,
        n_components: int = 1024,
        *,
        gamma: float | str = "median",
        kernel: str = "rbf",
        nu: float = 1.5,
        variant: str = "cos",
        orthogonal: bool = False,
        standardize: bool = False,
        frequencies: Any = None,
        phases: Any = None,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.gamma = gamma
        self.kernel = kernel
        self.nu = nu
        self.variant = variant
        self.orthogonal = orthogonal
        self.standardize = standardize
        self.frequencies = frequencies
        self.phases = phases
        self.random_state = random_state

    def _spec(self, n_inputs: int) -> MapSpec:
        paired = arguments.choice("variant", self.variant, ("cos", "cos_sin")) == "cos_sin"
        seed = arguments.seed(self.random_state)
        if self.frequencies is not None:
            return self._given_spec(n_inputs, paired, seed)
        if self.phases is not None:
            raise ValueError("phases go with given frequencies. Pass both, or neither.")
        D = arguments.integer("n_components", self.n_components)
        if paired and D % 2:
            raise ValueError(f"variant='cos_sin' needs an even n_components, got {D}.")
        scaling = Scaling.checked(self.gamma, self.standardize, self.kernel)
        nu = arguments.number("nu", self.nu, positive=True)
        orthogonal = arguments.flag("orthogonal", self.orthogonal)
        if orthogonal and scaling.kernel == "laplacian":
            raise ValueError(
                "orthogonal=True needs a kernel that is the same in every direction, and "
                "'laplacian' is not. Use kernel='matern' with nu=0.5, its Euclidean form."
            )

        def build(sample: Matrix) -> FourierMap:
            gamma, mean, scale = scaling.fit(sample)
            draw = Draw(
                (n_inputs, D // 2 if paired else D), gamma, seed, scaling.kernel, nu, orthogonal
            )
            return FourierMap(draw, None if paired else draw_phases(D, seed), mean, scale, gamma)

        return MapSpec(D, build, scaling.sample_size, seed)

    def _given_spec(self, n_inputs: int, paired: bool, seed: int) -> MapSpec:
        W = arguments.finite_array(
            "frequencies (a row for each column of X)", self.frequencies, (n_inputs, None)
        )
        if paired != (self.phases is None):
            raise ValueError(
                "With given frequencies, variant='cos' needs phases too and variant='cos_sin' "
                f"takes none; got variant={self.variant!r}."
            )
        phases = None if paired else arguments.finite_array("phases", self.phases, W.shape[1:])
        scaling = Scaling.checked(1.0, self.standardize)
        return MapSpec(
            W.shape[1] * (2 if paired else 1),
            lambda sample: FourierMap(W, phases, *scaling.fit(sample)[1:]),
            scaling.sample_size,
            seed,
        )

    def _tunable(self) -> tuple[str, ...]:
        return ("gamma", "n_components") if self.frequencies is None else ()

    @property
    def gamma_(self) -> float | None:
        return map_of(self).gamma

    @property
    def frequencies_(self) -> Array:
        return map_of(self).frequencies

    @property
    def phases_(self) -> Array | None:
        return map_of(self).phases

    @property
    def mean_(self) -> Array | None:
        return map_of(self).mean

    @property
    def scale_(self) -> Array | None:
        return map_of(self).scale


def or_default(features: Any) -> Any:
    """Return the map that `features=None` stands for, and any other as it is."""
    return RandomFourierFeatures() if features is None else features
