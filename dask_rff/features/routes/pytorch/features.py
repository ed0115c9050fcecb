"""The maps in PyTorch. They give Z transposed, a band of features at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np
import torch

from dask_rff.features.base import FeatureMap, IdentityMap
from dask_rff.features.fourier import FourierMap
from dask_rff.features.landmarks import SMALLEST_EXPONENT, SMALLEST_SHARE, LandmarkKernel
from dask_rff.features.routes.pytorch.devices import Session
from dask_rff.features.routes.pytorch.sizes import CPU_BAND, GPU_BAND
from dask_rff.numerics.simd.functions import MATERN_POLYNOMIALS
from dask_rff.utils.arrays import Matrix, dense, on_host, row_slices, typical_row

# From a block of rows to a function that gives a new tensor for any band of features.
_Evaluator: TypeAlias = Callable[[torch.Tensor], Callable[[slice], torch.Tensor]]


class TensorMap:
    """Evaluates z(x) / amplitude in float64, or in float32 if `dtype` and the rows of X allow."""

    def __init__(self, feature_map: FeatureMap, X: Matrix, dtype: torch.dtype, on: Session) -> None:
        self._width, self._band = feature_map.n_components, GPU_BAND if on.is_gpu else CPU_BAND
        if isinstance(feature_map, FourierMap):
            self._evaluator = _cosines(feature_map, X, dtype, on)
        elif isinstance(feature_map, LandmarkKernel):
            self._evaluator = _affinities(feature_map, on)
            if feature_map.is_normalised:
                self._evaluator = partial(self._shares, self._evaluator)
        elif isinstance(feature_map, IdentityMap):
            self._evaluator = _columns
        else:
            raise ValueError(f"{type(feature_map).__name__} has no GPU code. Use device='cpu'.")

    def bands(self, rows: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        evaluate = self._evaluator(rows)
        return ((band, evaluate(band)) for band in self._bands_for(rows))

    def _bands_for(self, rows: torch.Tensor) -> list[slice]:
        # Each band sweeps the rows once, so wide rows need wide bands.
        return row_slices(self._width, max(self._band // len(rows), rows.shape[1] // 4, 1))

    def _shares(
        self, affinities: _Evaluator, rows: torch.Tensor
    ) -> Callable[[slice], torch.Tensor]:
        """Scale each row's affinities to sum to 1. One band is held, so each is found twice."""
        evaluate = affinities(rows)
        totals = torch.stack([evaluate(band).sum(dim=0) for band in self._bands_for(rows)]).sum(0)
        return lambda band: evaluate(band).div_(totals).clamp_(min=SMALLEST_SHARE)


def _cosines(feature_map: FourierMap, X: Matrix, dtype: torch.dtype, on: Session) -> _Evaluator:
    middle = typical_row(X)
    ends = np.vstack([dense(on_host(end)) for end in (X.min(axis=0), X.max(axis=0))])
    farthest = np.abs(ends - middle).max(axis=0)
    dtype = dtype if feature_map.angles_are_small(farthest[None]) else torch.float64
    W, angles = feature_map.weights.T, feature_map.exact_angles(middle)
    if feature_map.is_paired:
        W, angles = np.r_[W, W], np.r_[angles, angles - np.pi / 2]
    centre, weights = on.constant(middle), on.constant(W, dtype)
    offsets = on.constant(angles[:, None], dtype)

    def evaluator(rows: torch.Tensor) -> Callable[[slice], torch.Tensor]:
        near = (rows - centre).to(dtype).T
        return lambda band: torch.addmm(offsets[band], weights[band], near).cos_()

    return evaluator


def _affinities(kernel: LandmarkKernel, on: Session) -> _Evaluator:
    if kernel.family == "matern" and kernel.nu not in MATERN_POLYNOMIALS:
        raise ValueError(
            f"On a GPU, a Matérn kernel of landmarks needs nu in {list(MATERN_POLYNOMIALS)}; got "
            f"{kernel.nu}. Use one of those, or device='cpu'."
        )
    centre, unit, points, norms = map(on.constant, kernel.frame)
    profile = partial(_matern, kernel.nu) if kernel.family == "matern" else _decay

    def evaluator(rows: torch.Tensor) -> Callable[[slice], torch.Tensor]:
        moved = (rows - centre) * unit
        own = moved.square().sum(dim=1)

        def distances(band: slice) -> torch.Tensor:
            """Return sums of absolute differences for the Laplacian, and otherwise of squares."""
            if kernel.family == "laplacian":
                return torch.cdist(points[band], moved, p=1)
            if kernel.needs_differences:
                mode = "donot_use_mm_for_euclid_dist"
                return torch.cdist(points[band], moved, compute_mode=mode).square_()
            return torch.addmm(own, points[band], moved.T, alpha=-2).add_(norms[band, None])

        return lambda band: profile(distances(band))

    return evaluator


def _decay(distances: torch.Tensor) -> torch.Tensor:
    """Return exp(-distances), in place."""
    return distances.neg_().clamp_(SMALLEST_EXPONENT, 0).exp_()


def _matern(nu: float, squared: torch.Tensor) -> torch.Tensor:
    """Return the Matérn kernel for gamma times the squared distances, which are overwritten."""
    scaled = squared.mul_(4 * nu).clamp_(0, SMALLEST_EXPONENT**2).sqrt_()
    total = torch.zeros_like(scaled)
    for coefficient in reversed(MATERN_POLYNOMIALS[nu]):
        total.mul_(scaled).add_(coefficient)
    return total.mul_(_decay(scaled))


def _columns(rows: torch.Tensor) -> Callable[[slice], torch.Tensor]:
    return lambda band: rows.T[band].to(torch.float64, copy=True)
