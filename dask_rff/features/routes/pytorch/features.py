"""The library's feature maps, evaluated in PyTorch, for the tasks of `products.py`.

A task uploads a block of n rows, and gets its features one *band* at a time: a slice of the D
features for all n rows. Bands are transposed, with a row for each feature. As in `FeatureMap.fill`,
the map's constant `amplitude` is left out.

To run another `FeatureMap` on a GPU, write an evaluator for it and add a case to `TensorMap`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np
import torch

from dask_rff.features.base import FeatureMap, IdentityMap
from dask_rff.features.fourier import FourierMap
from dask_rff.features.landmarks import MIN_LOG_KERNEL, MIN_NORMALISED_KERNEL, LandmarkKernel
from dask_rff.features.routes.pytorch.devices import Session
from dask_rff.features.routes.pytorch.sizes import (
    CPU_BAND_VALUES,
    GPU_BAND_VALUES,
    INPUTS_PER_BAND_FEATURE,
)
from dask_rff.numerics.simd.functions import MATERN_POLYNOMIALS
from dask_rff.utils.arrays import Matrix, dense, median_row, on_host, row_slices

# Takes a slice of the features to a new tensor (features × n), which the caller may overwrite.
_BandFunction: TypeAlias = Callable[[slice], torch.Tensor]
# Prepares a block of rows (n×p), and returns the function that evaluates its bands.
_Evaluator: TypeAlias = Callable[[torch.Tensor], _BandFunction]


class TensorMap:
    """A feature map whose constants are on a device, ready for blocks of the rows X.

    Features are float64. The exception is a Fourier map, which uses float32 if `dtype` is float32
    and the angles of X are small enough.
    """

    def __init__(
        self, feature_map: FeatureMap, X: Matrix, dtype: torch.dtype, session: Session
    ) -> None:
        self._n_components = feature_map.n_components
        self._band_values = GPU_BAND_VALUES if session.is_gpu else CPU_BAND_VALUES
        if isinstance(feature_map, FourierMap):
            self._evaluator = _fourier_evaluator(feature_map, X, dtype, session)
        elif isinstance(feature_map, LandmarkKernel):
            self._evaluator = _landmark_evaluator(feature_map, session)
            if feature_map.is_normalised:
                self._evaluator = partial(self._prepare_normalised, self._evaluator)
        elif isinstance(feature_map, IdentityMap):
            self._evaluator = _prepare_identity
        else:
            raise ValueError(f"{type(feature_map).__name__} has no GPU code. Use device='cpu'.")

    def bands(self, rows: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        """Prepare a block of rows, and return a lazy sequence of `(band, its feature values)`."""
        evaluate_band = self._evaluator(rows)
        return ((band, evaluate_band(band)) for band in self._band_slices(rows))

    def _band_slices(self, rows: torch.Tensor) -> list[slice]:
        """Cut the features into bands for this block."""
        n_rows, n_inputs = rows.shape
        # Each band reads all the rows once, so wide rows need wide bands.
        band_size = max(self._band_values // n_rows, n_inputs // INPUTS_PER_BAND_FEATURE, 1)
        return row_slices(self._n_components, band_size)

    def _prepare_normalised(self, evaluator: _Evaluator, rows: torch.Tensor) -> _BandFunction:
        """Evaluate as `evaluator` does, but with each row's features scaled to sum to 1.

        Only one band is held at a time, so each is computed twice: first for the sums.
        """
        evaluate_band = evaluator(rows)
        band_sums = [evaluate_band(band).sum(dim=0) for band in self._band_slices(rows)]
        row_sums = torch.stack(band_sums).sum(dim=0)
        return lambda band: evaluate_band(band).div_(row_sums).clamp_(min=MIN_NORMALISED_KERNEL)


def _fourier_evaluator(
    feature_map: FourierMap, X: Matrix, dtype: torch.dtype, session: Session
) -> _Evaluator:
    """Return the evaluator of cos((x - c)·w + the angles of c), for a centre c among the rows X."""
    centre = median_row(X)
    extremes = np.vstack([dense(on_host(X.min(axis=0))), dense(on_host(X.max(axis=0)))])
    max_deviations = np.abs(extremes - centre).max(axis=0)
    if not feature_map.angles_fit_float32(max_deviations[None]):
        dtype = torch.float64

    weights = feature_map.weights.T
    centre_angles = feature_map.exact_angles(centre)
    if feature_map.is_paired:
        # sin θ = cos(θ - π/2).
        weights = np.concatenate([weights, weights])
        centre_angles = np.concatenate([centre_angles, centre_angles - np.pi / 2])
    device_centre = session.to_tensor(centre)
    device_weights = session.to_tensor(weights, dtype)
    device_angles = session.to_tensor(centre_angles[:, None], dtype)

    def prepare(rows: torch.Tensor) -> _BandFunction:
        # The centre is float64, so a large offset is gone before any rounding to float32.
        centred = (rows - device_centre).to(dtype).T
        return lambda band: torch.addmm(device_angles[band], device_weights[band], centred).cos_()

    return prepare


def _landmark_evaluator(kernel: LandmarkKernel, session: Session) -> _Evaluator:
    """Return the evaluator of the kernel between rows and landmarks, without any normalisation."""
    if kernel.family == "matern" and kernel.nu not in MATERN_POLYNOMIALS:
        raise ValueError(
            f"On a GPU, a Matérn kernel of landmarks needs nu in {list(MATERN_POLYNOMIALS)}; got "
            f"{kernel.nu}. Use one of those, or device='cpu'."
        )
    centre = session.to_tensor(kernel.scaled.centre)
    multipliers = session.to_tensor(kernel.scaled.multipliers)
    points = session.to_tensor(kernel.scaled.points)
    landmark_norms = session.to_tensor(kernel.scaled.squared_norms)
    profile = partial(_matern, kernel.nu) if kernel.family == "matern" else _negative_exponential

    def prepare(rows: torch.Tensor) -> _BandFunction:
        scaled_rows = (rows - centre) * multipliers
        row_norms = scaled_rows.square().sum(dim=1)

        def distances(band: slice) -> torch.Tensor:
            """Return L1 distances for the Laplacian kernel, and else squared Euclidean ones."""
            if kernel.family == "laplacian":
                return torch.cdist(points[band], scaled_rows, p=1)
            if kernel.needs_differences:
                mode = "donot_use_mm_for_euclid_dist"
                return torch.cdist(points[band], scaled_rows, compute_mode=mode).square_()
            # ‖x‖² - 2 x·l + ‖l‖².
            squared = torch.addmm(row_norms, points[band], scaled_rows.T, alpha=-2)
            return squared.add_(landmark_norms[band, None])

        return lambda band: profile(distances(band))

    return prepare


def _negative_exponential(distances: torch.Tensor) -> torch.Tensor:
    """Return exp(-distances), in place, kept at most 1 and above the subnormal numbers."""
    return distances.neg_().clamp_(MIN_LOG_KERNEL, 0).exp_()


def _matern(nu: float, squared_distances: torch.Tensor) -> torch.Tensor:
    """Return the Matérn kernel, given gamma times the squared distances, which are overwritten.

    For a half-integer nu it is a polynomial in s times exp(-s), where s = sqrt(4·nu·gamma·d²).
    """
    s = squared_distances.mul_(4 * nu).clamp_(0, MIN_LOG_KERNEL**2).sqrt_()
    # Horner's rule.
    polynomial = torch.zeros_like(s)
    for coefficient in reversed(MATERN_POLYNOMIALS[nu]):
        polynomial.mul_(s).add_(coefficient)
    return polynomial.mul_(_negative_exponential(s))


def _prepare_identity(rows: torch.Tensor) -> _BandFunction:
    """The evaluator of z(x) = x. It copies, since the caller overwrites a band."""
    return lambda band: rows.T[band].to(torch.float64, copy=True)
