"""Random Fourier features (Rahimi and Recht 2007)."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from dask_rff.features.bandwidth import Scaling
from dask_rff.features.base import CompiledMap, Writer
from dask_rff.features.spectra import Draw, draw_phases
from dask_rff.features.transformer import Features, MapSpec, map_of
from dask_rff.numerics.simd import functions, kernels
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Matrix, typical_row
from dask_rff.utils.caching import cached_property
from dask_rff.utils.saved import saved_as

# float32 holds an angle of this many radians to about 1e-5.
_LARGEST_FLOAT32_ANGLE = 256.0
# Angles up to this size, like the phases, lose no more than the cosine itself does.
_NEAR_ANGLE = 16.0
# float64 holds one of this many to about 1e-12.
_LARGEST_FLOAT64_ANGLE = 1e4
_TURN = 8 * np.arctan(np.longdouble(1))


@saved_as("fourier_map", "frequencies phases mean scale gamma")
@dataclass(frozen=True, eq=False)
class FourierMap(CompiledMap):
    """sqrt(2/D) cos(uW + phases), or without phases sqrt(2/D) [cos(uW), sin(uW)].

    Here u = (x - mean) / scale, where either may be None.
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
    def n_weights(self) -> int:
        return math.prod(self.source.shape)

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
    def _panels32(self) -> kernels.Panels:
        return kernels.Panels.of(self.weights, np.float32)

    @cached_property
    def _panels64(self) -> kernels.Panels:
        return kernels.Panels.of(self.weights, np.float64)

    @cached_property
    def _reach(self) -> Array:
        """The largest squared frequency along each input."""
        return np.maximum(self.weights.max(axis=1), -self.weights.min(axis=1)) ** 2

    def definition(self) -> tuple[Any, ...]:
        return self.phases, self.mean, self.scale, self.frequencies

    def narrowed(self, n_components: int) -> "FourierMap":
        M, source = n_components // (1 + self.is_paired), self.source
        source = (
            replace(source, shape=(source.shape[0], M))
            if isinstance(source, Draw)
            else source[:, :M]
        )
        return replace(self, source=source, phases=None if self.phases is None else self.phases[:M])

    def ranked(self, ranks: tuple[int, ...] | None) -> "FourierMap":
        if not isinstance(self.source, Draw):
            return self
        return replace(self, source=replace(self.source, ranks=ranks))

    def leading(self, n_components: int) -> tuple[Array, float]:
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

    def writer(self, X: Matrix, dtype: Any) -> Writer:
        function = functions.cosine_and_sine if self.is_paired else functions.cosine
        if scipy.sparse.issparse(X):
            return self._exact_writer(function, X, np.zeros(X.shape[1]), dtype)
        if dtype == np.float32:
            near = self._less_mean(X, dtype)
            if _angles_are_small(near, self._reach, _NEAR_ANGLE):
                return self._fused_writer(function, near, None)
            near, centre = _centred(X)
            if self.angles_are_small(near):
                return self._fused_writer(function, near.astype(dtype), centre)
        near, middle = self._less_mean(X, np.float64), None
        # Not about the rows' own mean, where one outlier would cost the others their digits.
        if len(X) and self._is_far(near[0]):
            near = np.subtract(X, middle := typical_row(X), order="C")
        if dtype == np.float32:
            return self._exact_writer(function, near, middle, dtype)
        return self._fused_writer(function, near, middle)

    def _less_mean(self, X: Array, dtype: Any) -> Array:
        with np.errstate(over="ignore"):
            return np.require(X if self.mean is None else X - self.mean, dtype, ["C", "A"])

    def _fused_writer(
        self, function: functions.Function, near: Array, centre: Array | None
    ) -> Writer:
        """Take each angle to its cosine in registers. `near` is the rows less the centre."""
        weights = self._panels32 if near.dtype == np.float32 else self._panels64
        offset = self._offset(centre).astype(near.dtype, copy=False)
        return lambda rows, out, shift: kernels.fill_features(
            function, "product", near[rows], weights, offset, shift, out
        )

    def _exact_writer(
        self, function: functions.Function, near: Matrix, centre: Array | None, dtype: Any
    ) -> Writer:
        """Project in float64, and take whole turns off the angles before they are rounded."""
        offset = self._offset(centre).astype(dtype)

        def write(rows: slice, out: Array, shift: Array | None) -> None:
            angles = near[rows] @ self.weights
            out[:, : len(offset)] = _wrapped(angles) if dtype == np.float32 else angles
            kernels.finish_features(function, offset, shift, out)

        return write

    def _offset(self, centre: Array | None) -> Array:
        """Return the angles of the point `centre`, which by default is the map's own mean."""
        if centre is None:
            return np.zeros(self.source.shape[1]) if self.phases is None else self.phases
        moved = centre if self.mean is None else centre - self.mean
        if self._is_far(moved):
            return self.exact_angles(centre)
        offset = _wrapped(moved @ self.weights) if moved.any() else np.zeros(self.source.shape[1])
        return offset if self.phases is None else offset + self.phases

    def _is_far(self, moved: Array) -> bool:
        return bool(np.square(moved) @ self._reach > _LARGEST_FLOAT64_ANGLE**2)


def _angles_are_small(centred: Array, reach: Array, bound: float = _LARGEST_FLOAT32_ANGLE) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        return bool((np.square(centred) @ reach.astype(centred.dtype)).max() <= bound**2)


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

    The method of Rahimi and Recht (2007). Unless `gamma` is a number and `standardize` is False,
    fitting reads a sample of up to 3,000 rows. The map holds 8·p·D bytes.

    Parameters
    ----------
    n_components : int
        D. With one seed, a smaller map's frequencies and phases are the first of a larger one's.
    gamma : "auto", float, "median", "narrow", "nearest" or "scale"
        The bandwidth, or a rule of `bandwidth`. "auto" tries several on a sample with its targets,
        on standardised columns, and on their own units too if they look like pixels. With no
        targets it is "median" on standardised columns.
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
    length_scales : array with an entry for each column after any encoding, optional
        Divide each column by its entry, after `standardize` and before a rule chooses gamma.
    encoder : TableEncoder, optional
        Turns a raw table of text, dates and gaps into numbers first. It is fitted with the map.
    random_state : int
        Seeds the frequencies, the phases and the sample.

    Attributes
    ----------
    n_components_ : int
    gamma_ : float, or None for given frequencies
    frequencies_ : array of p×D, or p×D/2 for "cos_sin"
    phases_ : array of D, or None for "cos_sin"
    mean_ : array of p, or None if the columns are not standardised
    scale_ : array of p that divides the columns, or None if nothing does

    Examples
    --------
    >>> from dask_rff import RandomFourierFeatures
    >>> Z = RandomFourierFeatures(20_000, gamma=0.5).fit_transform([[0.0], [1.0]])
    >>> round(float(Z[0] @ Z[1]), 1)  # exp(-0.5)
    0.6
    """

    def __init__(
        self,
        n_components: int = 1024,
        *,
        gamma: float | str = "auto",
        kernel: str = "rbf",
        nu: float = 1.5,
        variant: str = "cos",
        orthogonal: bool = False,
        standardize: bool = False,
        frequencies: Any = None,
        phases: Any = None,
        length_scales: Any = None,
        encoder: Any = None,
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
        self.length_scales = length_scales
        self.encoder = encoder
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
        scaling = scaling.with_lengths(self.length_scales, n_inputs)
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

        return MapSpec(D, build, scaling.draw(seed), n_inputs * D, tries_float32=True)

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
        scaling = Scaling.checked(1.0, self.standardize).with_lengths(self.length_scales, n_inputs)
        return MapSpec(
            W.shape[1] * (2 if paired else 1),
            lambda sample: FourierMap(W, phases, *scaling.fit(sample)[1:]),
            scaling.draw(seed),
            W.size,
            tries_float32=True,
        )

    def _tunable(self) -> tuple[str, ...]:
        return ("gamma", "kernel", "n_components") if self.frequencies is None else ()

    def _family(self) -> tuple[Any, ...]:
        return self.gamma, self.kernel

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
