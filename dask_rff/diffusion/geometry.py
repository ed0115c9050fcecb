"""The diffusion map of the landmarks (Coifman and Lafon 2006).

*Landmarks* are the m training rows that the model stores. Their affinities W = exp(-gamma d²), each
row scaled to sum to 1, form the Markov matrix of a random walk. A *mode* is a right eigenvector ψ
of that matrix, other than the constant one. With its eigenvalue λ and the diffusion time t, it
gives the landmarks the coordinate λ^t ψ.

`Geometry` is the fitted state of `DiffusionMap`. It hands out `Extension` objects, which compute
the coordinates Ψ of any row, from all the features or from a subset of them (a *panel*).

`method.py` builds it from the sample.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dask_rff.diffusion.abundances import (
    centre_detected,
    mask_features,
    rclr,
    well_counted_features,
)
from dask_rff.diffusion.extension import Extension
from dask_rff.diffusion.rarefaction import rarefy
from dask_rff.features.landmarks import LandmarkKernel
from dask_rff.numerics import lapack
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as

# Up to this squared norm, in length scales, the expansion ‖x‖² + ‖l‖² - 2x·l gives affinities to
# about 1e-9. Beyond it the kernel takes differences one by one.
_MAX_SQUARED_NORM = 1e6
# A panel's modes are mixtures of the original ones, so alignment regresses on this many times as
# many. A heuristic.
_ALIGNMENT_MODES_FACTOR = 2


@saved_as("diffusion_settings", "n_components diffusion_time eig_floor eps rclr presence")
@dataclass(frozen=True)
class DiffusionSettings:
    """The checked arguments of `DiffusionMap`, whose docstring describes them."""

    n_components: int
    diffusion_time: float
    eig_floor: float
    eps: float
    # Whether rows are abundances, to be taken through the robust centred log-ratio transform.
    rclr: bool
    # What that transform adds to each positive entry.
    presence: float = 0.0


@saved_as(
    "geometry",
    "settings landmarks positive gamma eigenvalues modes used reads",
    positive="is_detected",
    used="feature_mask",
    reads="target_reads",
)
@dataclass(frozen=True, eq=False)
class Geometry:
    """The preprocessed landmarks, their kernel and their k leading diffusion modes."""

    settings: DiffusionSettings
    # The landmarks after all preprocessing (m×p).
    landmarks: Array
    # Where their abundances were above zero (m×p), which the rCLR values no longer show.
    is_detected: Array
    gamma: float
    # λ (k), in descending order.
    eigenvalues: Array
    # ψ (m×k), scaled so that Σ degrees · ψ² = 1.
    modes: Array
    # Which features are used (p), or None for all.
    feature_mask: Array | None
    # Each feature's expected reads (p) at the depth to which rows are rarefied, if they are.
    target_reads: Array | None

    @classmethod
    def fit(
        cls,
        raw_landmarks: Array,
        settings: DiffusionSettings,
        *,
        gamma: float | None,
        filters_features: bool,
        target_reads: Array | None,
    ) -> Self:
        """Preprocess the landmarks (m×p), and find their modes in O(m³ + m²p) time.

        Without a `gamma`, the median heuristic chooses one. With `filters_features`, only the
        well-counted features of deep counts are used.
        """
        abundances = rarefy(raw_landmarks, target_reads)
        feature_mask = well_counted_features(abundances) if filters_features else None
        abundances = mask_features(abundances, feature_mask)
        landmarks = abundances.astype(np.float64)
        if settings.rclr:
            landmarks = rclr(abundances, settings.presence)
        if gamma is None:
            gamma = _median_heuristic(landmarks, settings.eps)
        if not gamma > 0:
            raise ValueError("The distances between rows of X overflow float64. Rescale X.")
        eigenvalues, modes = _leading_modes(landmarks, gamma, settings.n_components, settings)
        return cls(
            settings=settings,
            landmarks=landmarks,
            is_detected=abundances > 0,
            gamma=gamma,
            eigenvalues=eigenvalues,
            modes=modes,
            feature_mask=feature_mask,
            target_reads=target_reads,
        )

    @property
    def degrees(self) -> Array:
        """Each landmark's total affinity to the landmarks, itself included."""
        return np.exp(_log_affinities(self.landmarks, self.gamma)).sum(axis=1)

    def leading(self, n_modes: int) -> Self:
        """Return the geometry with no more than this many modes."""
        return replace(
            self,
            settings=replace(self.settings, n_components=n_modes),
            eigenvalues=self.eigenvalues[:n_modes],
            modes=self.modes[:, :n_modes].copy(),
        )

    def count_used(self, columns: Array) -> int:
        """Return how many of the features at these positions the model uses."""
        return len(columns) if self.feature_mask is None else int(self.feature_mask[columns].sum())

    def extension(self, columns: Array | None = None) -> Extension:
        """Return Ψ(x) = λ^(t-1) p(x)·ψ, for rows that have every feature.

        If their columns are in another order, `columns` gives each one's position in the fit.
        """
        landmarks = self.landmarks if columns is None else self.landmarks[:, columns]
        return Extension(
            kernel=_gaussian_kernel(landmarks, self.gamma),
            values=self.modes * self.eigenvalues ** (self.settings.diffusion_time - 1),
            uses_rclr=self.settings.rclr,
            presence=self.settings.presence,
            feature_mask=_select(self.feature_mask, columns),
            target_reads=_select(self.target_reads, columns),
        )

    def aligned_extension(self, columns: Array) -> Extension:
        """Return an estimate of Ψ for rows that have only the features at these positions.

        The panel gets a diffusion map of its own. Least squares on the landmarks then gives the
        affine function of its coordinates that is closest to the original ones.
        """
        landmarks = self.landmarks[:, columns]
        if self.settings.rclr:
            # New rows will be centred over the panel's features alone.
            centre_detected(landmarks, self.is_detected[:, columns], self.settings.presence)
        max_modes = _ALIGNMENT_MODES_FACTOR * self.settings.n_components
        panel = self._on_panel(landmarks, columns, max_modes)

        # The regressors are the panel's ψ, whose scales do not shrink with the diffusion time.
        ones = np.ones((len(landmarks), 1))
        original_coordinates = self.modes * self.eigenvalues**self.settings.diffusion_time
        affine_map = np.linalg.lstsq(np.hstack([ones, panel.modes]), original_coordinates)[0]
        # The values whose extension equals ψ at the landmarks are ψ/λ.
        values = np.hstack([ones, panel.modes / panel.eigenvalues]) @ affine_map
        return replace(panel.extension(), values=values)

    def rederived_extension(self, columns: Array, fallback: Array) -> Extension:
        """Return the coordinates of a panel's own diffusion map, as R's OmicSelector does.

        The landmarks are not centred again, and modes may swap or change sign. If the panel has
        fewer than k modes, the last coordinates are constant, at their entries of `fallback` (k).
        """
        panel = self._on_panel(self.landmarks[:, columns], columns, max_modes=len(fallback))
        extension = panel.extension()
        values = np.tile(fallback, (len(self.landmarks), 1))
        values[:, : len(panel.eigenvalues)] = extension.values
        return replace(extension, values=values)

    def constant_extension(self, columns: Array, coordinates: Array) -> Extension:
        """Return an extension that checks a panel's rows, and gives all the same coordinates."""
        values = np.tile(coordinates, (len(self.landmarks), 1))
        return replace(self.extension(columns), values=values)

    def _on_panel(self, panel_landmarks: Array, columns: Array, max_modes: int) -> Self:
        """Return the geometry of the landmarks on a subset of the features, with the same gamma."""
        eigenvalues, modes = _leading_modes(panel_landmarks, self.gamma, max_modes, self.settings)
        return replace(
            self,
            landmarks=panel_landmarks,
            eigenvalues=eigenvalues,
            modes=modes,
            feature_mask=_select(self.feature_mask, columns),
            target_reads=_select(self.target_reads, columns),
        )


def _select(per_feature: Array | None, columns: Array | None) -> Array | None:
    """Return the entries of these columns, where None stands for all columns or for no array."""
    if per_feature is None or columns is None:
        return per_feature
    return per_feature[columns]


def _gaussian_kernel(landmarks: Array, gamma: float) -> LandmarkKernel:
    return LandmarkKernel(landmarks, gamma, largest_norm=_MAX_SQUARED_NORM)


def _log_affinities(landmarks: Array, gamma: float) -> Array:
    """Return -gamma d² for each pair of landmarks (m×m)."""
    log_affinities = np.empty((len(landmarks), len(landmarks)))
    _gaussian_kernel(landmarks, gamma).exponents(landmarks, log_affinities)
    # Rounding can leave a squared distance on the diagonal above zero, or any other below it.
    np.fill_diagonal(log_affinities, 0)
    return np.minimum(log_affinities, 0)


def _median_heuristic(landmarks: Array, eps: float) -> float:
    """Return gamma = 1 / (2 · median d²), over pairs of landmarks. `eps` floors the median."""
    pairs = np.triu_indices(len(landmarks), 1)
    squared_distances = -_log_affinities(landmarks, gamma=1.0)[pairs]
    return 1 / (2 * max(float(np.median(squared_distances)), eps))


def _leading_modes(
    landmarks: Array, gamma: float, max_modes: int, settings: DiffusionSettings
) -> tuple[Array, Array]:
    """Return the leading nontrivial eigenvalues (k) above `eig_floor`, and their modes (m×k).

    With the degrees q, the Markov matrix W/q is similar to the symmetric q^(-1/2) W q^(-1/2). An
    eigenvector v of that gives the mode ψ = q^(-1/2) v.
    """
    affinities = np.exp(_log_affinities(landmarks, gamma))
    inverse_root_degrees = np.maximum(affinities.sum(axis=1), settings.eps) ** -0.5
    affinities *= np.outer(inverse_root_degrees, inverse_root_degrees)
    eigenvalues, eigenvectors = lapack.eigenpairs(np.asfortranarray(affinities))

    # The eigenvalues ascend, and the last is the trivial 1.
    leading = np.flatnonzero(eigenvalues[:-1] > settings.eig_floor)[::-1][:max_modes]
    eigenvectors = eigenvectors[:, leading]
    # An eigenvector's sign is arbitrary, so its entry of largest magnitude is made positive.
    peak_rows = np.abs(eigenvectors).argmax(axis=0)
    signs = np.sign(eigenvectors[peak_rows, np.arange(len(leading))])
    return eigenvalues[leading], inverse_root_degrees[:, None] * eigenvectors * signs
