"""Random Fourier features (Rahimi and Recht 2007): cosines of random projections of x.

`RandomFourierFeatures` is the transformer that users configure. Fitting it gives a `FourierMap`,
the frozen function that tasks evaluate. `spectra.py` draws the frequencies.

Most of `FourierMap` is about accuracy. The error of a cosine is the *absolute* error of its angle,
so large angles need more digits. The map therefore measures rows from a centre near them, adds that
centre's angles modulo 2π (see `angles.py`), and uses float32 only for angles that are small.

D is the number of features.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike, DTypeLike

from dask_rff.encoding.estimator import TableEncoder
from dask_rff.features.angles import reduced_angles, wrap_angles
from dask_rff.features.bandwidth import KernelSettings
from dask_rff.features.base import CompiledMap, Writer
from dask_rff.features.spectra import FrequencyDraw, draw_phases
from dask_rff.features.transformer import Features, MapSpec, map_of
from dask_rff.numerics.simd import functions, kernels
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Matrix, median_row
from dask_rff.utils.caching import cached_property
from dask_rff.utils.saved import saved_as

# In float32, angles up to this many radians lose no more than the phases and the cosine itself do,
# so their rows need no centring.
_MAX_UNCENTRED_FLOAT32_ANGLE = 16.0
# float32 holds an angle of this many radians to about 1e-5.
_MAX_FLOAT32_ANGLE = 256.0
# float64 holds an angle of this many radians to about 1e-12.
_MAX_FLOAT64_ANGLE = 1e4
# The size of the bulk of the frequencies is judged from this many of them...
_N_PROBED_FREQUENCIES = 256
# ...by this quantile of their absolute values...
_BULK_QUANTILE = 0.9
# ...times this. For a normal draw that is 3.7 standard deviations, about its largest value.
_BULK_QUANTILE_FACTOR = 2.25


@saved_as("fourier_map", "frequencies phases mean scale gamma")
@dataclass(frozen=True, eq=False)
class FourierMap(CompiledMap):
    """z(x) = sqrt(2/D) cos(uW + phases), for u = (x - mean) / scale and frequencies W (p×M).

    With phases, D = M. Without them the map is *paired*: z(x) = sqrt(2/D) [cos(uW), sin(uW)], and
    D = 2M.
    """

    # W itself, or the seed and settings from which each process generates it.
    source: FrequencyDraw | Array
    phases: Array | None
    # Each has p entries, or is None if the columns are not centred, or not scaled.
    mean: Array | None = None
    scale: Array | None = None
    # The bandwidth for which W was drawn, or None if W was given. It is kept only to be reported.
    gamma: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if isinstance(self.source, FrequencyDraw) and self.source.orthogonal:
            # LAPACK's last bits vary by machine, so a worker could not regenerate these exactly.
            state["frequencies"] = self.frequencies
        return state

    @property
    def is_paired(self) -> bool:
        """Whether each frequency gives a cosine and a sine, and not one cosine with a phase."""
        return self.phases is None

    @property
    def n_frequencies(self) -> int:
        """M, the number of columns of W."""
        return self.source.shape[1]

    @property
    def n_components(self) -> int:
        return 2 * self.n_frequencies if self.is_paired else self.n_frequencies

    @property
    def n_weights(self) -> int:
        return math.prod(self.source.shape)

    @property
    def amplitude(self) -> float:
        return math.sqrt(2 / self.n_components)

    @cached_property
    def frequencies(self) -> Array:
        """W (p×M, read-only), which applies to the scaled rows u."""
        W = self.source.generate() if isinstance(self.source, FrequencyDraw) else self.source
        W.flags.writeable = False
        return W

    @cached_property
    def weights(self) -> Array:
        """W in the units of X (p×M), so that the angles are (x - mean) @ weights + phases."""
        return self.frequencies if self.scale is None else self.frequencies / self.scale[:, None]

    @cached_property
    def _packed_weights32(self) -> kernels.Panels:
        """`weights` in float32, in the memory layout of the compiled kernels."""
        return kernels.Panels.of(self.weights, np.float32)

    @cached_property
    def _packed_weights64(self) -> kernels.Panels:
        """`weights` in float64, in the memory layout of the compiled kernels."""
        return kernels.Panels.of(self.weights, np.float64)

    @cached_property
    def _max_squared_weights(self) -> Array:
        """For each of the p inputs, the largest square among its `weights`."""
        return np.maximum(self.weights.max(axis=1), -self.weights.min(axis=1)) ** 2

    def definition(self) -> tuple[Any, ...]:
        return self.phases, self.mean, self.scale, self.frequencies

    def leading(self, n_components: int) -> tuple[Array, float]:
        if self.is_paired:
            cosines = np.arange(self.n_frequencies)[: n_components // 2]
            columns = np.concatenate([cosines, cosines + self.n_frequencies])
        else:
            columns = np.arange(self.n_frequencies)[:n_components]
        amplitude_ratio = math.sqrt(self.n_components / n_components)
        return columns, amplitude_ratio

    def narrowed(self, n_components: int) -> "FourierMap":
        n_frequencies = n_components // 2 if self.is_paired else n_components
        phases = None if self.phases is None else self.phases[:n_frequencies]
        if isinstance(self.source, FrequencyDraw):
            smaller_draw = replace(self.source, shape=(self.source.shape[0], n_frequencies))
            return replace(self, source=smaller_draw, phases=phases)
        return replace(self, source=self.source[:, :n_frequencies], phases=phases)

    def ranked(self, ranks: tuple[int, ...] | None) -> "FourierMap":
        if not isinstance(self.source, FrequencyDraw):
            return self
        return replace(self, source=replace(self.source, ranks=ranks))

    def suits_float32(self, X: Matrix) -> bool:
        """Return whether the bulk of the angles of these rows, once centred, fit float32.

        The few huge frequencies of a heavy-tailed draw are ignored, since `writer` computes angles
        in float64 when it meets them. It always does so for sparse rows.
        """
        if scipy.sparse.issparse(X):
            return True
        probed_weights = np.abs(self.weights[:, :_N_PROBED_FREQUENCIES])
        bulk_weights = _BULK_QUANTILE_FACTOR * np.quantile(probed_weights, _BULK_QUANTILE, axis=1)
        centred, _ = _centre_on_row_mean(X)
        return _angles_are_within(_MAX_FLOAT32_ANGLE, centred, bulk_weights**2)

    def angles_fit_float32(self, centred: Array) -> bool:
        """Return whether float32 holds the angles of these centred rows to about 1e-5."""
        return _angles_are_within(_MAX_FLOAT32_ANGLE, centred, self._max_squared_weights)

    def exact_angles(self, point: Array) -> Array:
        """Return the M angles of one point, with its phases, and with whole turns removed.

        They keep float64's accuracy even if the point is a timestamp, far from the map's mean.
        """
        angles = reduced_angles(point, self.mean, self.weights)
        return angles if self.phases is None else angles + self.phases

    def writer(self, X: Matrix, dtype: DTypeLike) -> Writer:
        """Return the fastest writer that is accurate for these rows.

        The choices, from the cheapest: float32 about the map's mean; float32 about the mean of the
        rows; float64 about the map's mean; and float64 about a typical row.
        """
        if scipy.sparse.issparse(X):
            # Centring would make the rows dense, so they are measured from the origin.
            return self._two_step_writer(X, centre=np.zeros(X.shape[1]), dtype=dtype)

        if dtype == np.float32:
            centred = self._subtract_map_mean(X, dtype)
            if _angles_are_within(_MAX_UNCENTRED_FLOAT32_ANGLE, centred, self._max_squared_weights):
                return self._fused_writer(centred, centre=None)
            centred, row_mean = _centre_on_row_mean(X)
            if self.angles_fit_float32(centred):
                return self._fused_writer(centred.astype(dtype), centre=row_mean)

        centre = None
        centred = self._subtract_map_mean(X, np.float64)
        if len(X) and self._exceeds_float64(centred[0]):
            # Not the mean of the rows, with which one outlier would cost the others their digits.
            centre = median_row(X)
            centred = np.subtract(X, centre, order="C")
        if dtype == np.float32:
            return self._two_step_writer(centred, centre, dtype)
        return self._fused_writer(centred, centre)

    def _subtract_map_mean(self, X: Array, dtype: DTypeLike) -> Array:
        """Return X - mean as an aligned, C-ordered array of this type, which may be X itself."""
        # A value that overflows float32 fails the test of the angles, and goes on to float64.
        with np.errstate(over="ignore"):
            return np.require(X if self.mean is None else X - self.mean, dtype, ["C", "A"])

    def _fused_writer(self, centred: Array, centre: Array | None) -> Writer:
        """Return a writer that computes angles and cosines in one kernel, in the type of `centred`.

        `centred` is the rows minus `centre`, where None stands for the map's mean.
        """
        function = functions.cosine_and_sine if self.is_paired else functions.cosine
        weights = self._packed_weights32 if centred.dtype == np.float32 else self._packed_weights64
        centre_angles = self._centre_angles(centre).astype(centred.dtype, copy=False)

        def write(rows: slice, out: Array, shift: Array | None) -> None:
            kernels.fill_features(
                function, "product", centred[rows], weights, centre_angles, shift, out
            )

        return write

    def _two_step_writer(self, centred: Matrix, centre: Array | None, dtype: DTypeLike) -> Writer:
        """Return a writer that computes the angles in float64, and then their cosines in `dtype`.

        Whole turns are removed before any rounding to float32. `centred` is as in `_fused_writer`.
        """
        function = functions.cosine_and_sine if self.is_paired else functions.cosine
        centre_angles = self._centre_angles(centre).astype(dtype)

        def write(rows: slice, out: Array, shift: Array | None) -> None:
            angles = centred[rows] @ self.weights
            out[:, : len(centre_angles)] = wrap_angles(angles) if dtype == np.float32 else angles
            kernels.finish_features(function, centre_angles, shift, out)

        return write

    def _centre_angles(self, centre: Array | None) -> Array:
        """Return the M angles of a centre, with the phases. None stands for the map's mean."""
        if centre is None:
            return np.zeros(self.n_frequencies) if self.phases is None else self.phases
        displacement = centre if self.mean is None else centre - self.mean
        if self._exceeds_float64(displacement):
            return self.exact_angles(centre)
        if displacement.any():
            angles = wrap_angles(displacement @ self.weights)
        else:
            angles = np.zeros(self.n_frequencies)
        return angles if self.phases is None else angles + self.phases

    def _exceeds_float64(self, displacement: Array) -> bool:
        """Return whether a point this far from the map's mean has angles too large for float64."""
        return bool(np.square(displacement) @ self._max_squared_weights > _MAX_FLOAT64_ANGLE**2)


def _angles_are_within(max_angle: float, centred: Array, squared_weights: Array) -> bool:
    """Return whether every row x has sqrt(Σ x_i² w_i²) ≤ `max_angle`, for the p values w_i².

    That root is the typical size of an angle x·w, since the signs of its terms are random.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        squared_angles = np.square(centred) @ squared_weights.astype(centred.dtype)
        return bool(squared_angles.max() <= max_angle**2)


def _centre_on_row_mean(X: Array) -> tuple[Array, Array]:
    """Return X minus its mean row, and that mean. In float64, timestamps keep their digits."""
    centred = X.astype(np.float64, order="C")
    row_mean = np.full(len(X), 1 / len(X)) @ centred
    centred -= row_mean
    return centred, row_mean


@saved_as("RandomFourierFeatures")
class RandomFourierFeatures(Features):
    """z(x) = sqrt(2/D) cos(xW + b), so that z(x)·z(x') approximates a kernel.

    The method of Rahimi and Recht (2007). The frequencies W are drawn from the kernel's spectral
    density, and the phases b uniformly. Unless `gamma` is a number and `standardize` is False,
    fitting reads a sample of up to 3,000 rows. The map holds 8·p·D bytes.

    Parameters
    ----------
    n_components : int
        D. With one seed, a smaller map's frequencies and phases are the first of a larger one's.
    gamma : "auto", float, "median", "narrow", "nearest" or "scale"
        The bandwidth, or a rule of `bandwidth`. "auto" compares several values by their validation
        error on a sample. It uses standardised columns, and tries the original units too if the
        columns look like pixels. With no targets it is "median" on standardised columns.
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
        Centre and scale each column first, by its mean and standard deviation in the sample.
    frequencies : array of p×D (p×D/2 for "cos_sin"), optional
        W itself, in place of a random draw. `n_components` and the kernel's settings are ignored.
    phases : array of D, optional
        b, which goes with `frequencies` for the variant "cos".
    length_scales : array with an entry for each column after any encoding, optional
        Divide each column by its entry, after `standardize` and before a rule chooses gamma.
    encoder : TableEncoder, optional
        Converts text, dates and missing values to numbers first. It is fitted with the map.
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
        frequencies: ArrayLike | None = None,
        phases: ArrayLike | None = None,
        length_scales: ArrayLike | None = None,
        encoder: TableEncoder | None = None,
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
        is_paired = arguments.choice("variant", self.variant, ("cos", "cos_sin")) == "cos_sin"
        seed = arguments.seed(self.random_state)
        if self.frequencies is not None:
            return self._spec_for_given_frequencies(n_inputs, is_paired, seed)
        if self.phases is not None:
            raise ValueError("phases go with given frequencies. Pass both, or neither.")
        return self._spec_for_random_frequencies(n_inputs, is_paired, seed)

    def _spec_for_random_frequencies(self, n_inputs: int, is_paired: bool, seed: int) -> MapSpec:
        """Validate the kernel's settings, and return the spec of a map that is drawn for them."""
        n_components = arguments.integer("n_components", self.n_components)
        if is_paired and n_components % 2:
            raise ValueError(f"variant='cos_sin' needs an even n_components, got {n_components}.")
        n_frequencies = n_components // 2 if is_paired else n_components
        settings = KernelSettings.checked(self.gamma, self.standardize, self.kernel)
        settings = settings.with_length_scales(self.length_scales, n_inputs)
        nu = arguments.number("nu", self.nu, positive=True)
        orthogonal = arguments.flag("orthogonal", self.orthogonal)
        if orthogonal and settings.kernel == "laplacian":
            raise ValueError(
                "orthogonal=True needs an isotropic kernel (the same in every direction), and "
                "'laplacian' is not. Use kernel='matern' with nu=0.5, its Euclidean form."
            )

        def build(sample: Matrix) -> FourierMap:
            gamma, mean, scale = settings.estimate(sample)
            frequencies = FrequencyDraw(
                shape=(n_inputs, n_frequencies),
                gamma=gamma,
                seed=seed,
                kernel=settings.kernel,
                nu=nu,
                orthogonal=orthogonal,
            )
            phases = None if is_paired else draw_phases(n_frequencies, seed)
            return FourierMap(frequencies, phases, mean, scale, gamma)

        return MapSpec(
            n_components=n_components,
            build=build,
            draw=settings.row_draw(seed),
            n_weights=n_inputs * n_components,
            tries_float32=True,
        )

    def _spec_for_given_frequencies(self, n_inputs: int, is_paired: bool, seed: int) -> MapSpec:
        """Validate the user's frequencies and phases, and return the spec of a map of them."""
        frequencies = arguments.finite_array(
            "frequencies (a row for each column of X)", self.frequencies, (n_inputs, None)
        )
        n_frequencies = frequencies.shape[1]
        if is_paired != (self.phases is None):
            raise ValueError(
                "With given frequencies, variant='cos' needs phases too and variant='cos_sin' "
                f"takes none; got variant={self.variant!r}."
            )
        phases = None
        if not is_paired:
            phases = arguments.finite_array("phases", self.phases, (n_frequencies,))
        # Only the column scales are estimated. A numeric gamma keeps any rule from being applied.
        settings = KernelSettings.checked(gamma=1.0, standardize=self.standardize)
        settings = settings.with_length_scales(self.length_scales, n_inputs)

        def build(sample: Matrix) -> FourierMap:
            scaling = settings.estimate(sample)
            return FourierMap(frequencies, phases, scaling.mean, scaling.scale)

        return MapSpec(
            n_components=2 * n_frequencies if is_paired else n_frequencies,
            build=build,
            draw=settings.row_draw(seed),
            n_weights=frequencies.size,
            tries_float32=True,
        )

    def _tunable(self) -> tuple[str, ...]:
        return ("gamma", "kernel", "n_components") if self.frequencies is None else ()

    def _family(self) -> tuple[object, ...]:
        # Draws are nested, so one cross-product matrix serves every n_components.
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


def features_or_default(features: Any) -> Any:
    """Return a user's `features` argument, unchecked, with None replaced by the default map."""
    return RandomFourierFeatures() if features is None else features
