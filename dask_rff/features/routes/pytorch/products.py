"""Z'Z on tiles of one triangle, since PyTorch has no symmetric product; and Z coef'."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dask_rff.features.base import FeatureMap, Slope
from dask_rff.features.routes.blas import BlasAccumulator, Standardised
from dask_rff.features.routes.pytorch.devices import integer_product, session
from dask_rff.features.routes.pytorch.features import TensorMap
from dask_rff.features.routes.pytorch.sizes import GPU_BAND, feature_bytes, padded, summary_bytes
from dask_rff.numerics import packed
from dask_rff.numerics.precision import ROUNDINGS
from dask_rff.utils.arrays import Array, Matrix, Precision, row_slices

_TILE = 512
# In int8 a cosine of 1 is this.
_INT8_UNIT = 127


@dataclass(frozen=True)
class TileAccumulator(BlasAccumulator):
    """Totals stay on the device until the task ends. There it holds 8·D² bytes and one block."""

    device: str = "cpu"

    def _shift(self, X: Matrix) -> Array:
        # Integer products are exact, and shifted features would not fit their range.
        return np.zeros(self.feature_map.n_components) if self._rounds else super()._shift(X)

    @property
    def _rounds(self) -> bool:
        return self.precision == "int8"

    def _products(self, X: Matrix, given: Standardised, shift: Array) -> tuple[Array, Array, Any]:
        D, dtype, roots = len(shift), _real(self.precision), given.roots
        block_rows = min(self.block_size, X.shape[0])
        need = summary_bytes(X.shape[1], D, given.width, block_rows, self.precision)
        with session(self.device, dtype, need) as on:
            features = TensorMap(self.feature_map, X, dtype, on)
            centre = on.constant(shift[:, None])
            zz = centre.new_zeros((padded(D), padded(D)))
            sums = centre.new_zeros((D, given.width))
            size = padded(D) * padded(block_rows)
            buffer = centre.new_empty(size, dtype=torch.int8 if self._rounds else dtype)
            steps = 0.0
            for rows in self._blocks(X.shape[0], roots, block_rows):
                # This is what 1 stands for in Z.
                unit = (
                    (1 if roots is None else roots[rows].max()) / _INT8_UNIT if self._rounds else 1
                )
                steps += self._rounds * (rows.stop - rows.start) * unit**2 / 12
                block, R = on.upload(X[rows], given.block(rows, ROUNDINGS[self.precision].real))
                n = len(block)
                Z = buffer[: padded(D) * padded(n)].view(padded(D), -1)
                Z[D:], Z[:, n:] = 0, 0
                factors = R[:, -1] / unit
                for band, values in features.bands(block):
                    if self._rounds:
                        values = values.mul_(factors).round_().to(dtype)
                    else:
                        values = values.sub_(centre[band]).to(dtype)
                        values = values if roots is None else values.mul_(factors)
                    sums[band].add_(values @ R, alpha=unit)
                    Z[band, :n] = values
                _add_lower_tiles(zz, Z, unit**2, on.is_gpu)
            return packed.pack(zz[:D, :D].cpu().numpy()), sums.T.cpu().numpy(), steps


def project_on_device(
    feature_map: FeatureMap,
    precision: Precision,
    block_size: int,
    device: str,
    X: Matrix,
    coef: Array,
) -> Array:
    """Return Z coef', as `FeatureMap.project` does, but computed on a device."""
    if X.shape[0] == 0:
        return np.empty((0, len(coef)))
    size = np.abs(coef).max(axis=1)
    size[size == 0] = 1
    (n_rows, p), (Q, D) = X.shape, coef.shape
    need = feature_bytes(p, D, Q, min(block_size, n_rows)) + 8 * n_rows * Q
    with session(device, dtype := _real(precision), need) as on:
        features, unit = TensorMap(feature_map, X, dtype, on), on.constant(coef.T / size)
        result = unit.new_zeros((n_rows, Q))
        for rows in row_slices(len(result), block_size):
            for band, values in features.bands(*on.upload(X[rows])):
                result[rows] += values.T @ unit[band].to(values.dtype)
        return result.cpu().numpy() * (size * feature_map.amplitude)


def back_project_on_device(
    feature_map: FeatureMap,
    precision: Precision,
    block_size: int,
    device: str,
    X: Matrix,
    coef: Array,
    slope: Slope,
) -> Array:
    """Return R'Z, as `FeatureMap.back_project` does. Only scores and slopes visit the host."""
    if X.shape[0] == 0:
        return np.zeros(coef.shape)
    (n_rows, p), (Q, D) = X.shape, coef.shape
    # A block's features are used twice, so all of them together must fit in one band.
    step = max(1, min(block_size, n_rows, GPU_BAND // D))
    with session(device, dtype := _real(precision), feature_bytes(p, D, Q, step)) as on:
        features = TensorMap(feature_map, X, dtype, on)
        scaled, total = on.constant(feature_map.amplitude * coef.T), on.constant(np.zeros((D, Q)))
        for rows in row_slices(n_rows, step):
            bands = list(features.bands(*on.upload(X[rows])))
            scores = torch.stack([Z.T @ scaled[band].to(Z.dtype) for band, Z in bands]).sum(dim=0)
            R = on.constant(slope(rows, scores.cpu().numpy()), scores.dtype)
            for band, Z in bands:
                total[band] += Z @ R
        return total.T.cpu().numpy() * feature_map.amplitude


def _add_lower_tiles(zz: torch.Tensor, Z: torch.Tensor, factor: float, whole_rows: bool) -> None:
    """Add factor · Z Z' to zz. A GPU takes a row of tiles in one product, to fill its cores."""
    for band in row_slices(len(Z), max(_TILE // 2, padded(len(Z) // 16)) if whole_rows else _TILE):
        for left in row_slices(band.stop, band.stop if whole_rows else _TILE):
            if Z.dtype == zz.dtype:
                zz[band, left].addmm_(Z[band], Z[left].T)
            elif Z.dtype == torch.int8:
                zz[band, left].add_(integer_product(Z[band], Z[left]), alpha=factor)
            else:
                zz[band, left].add_(Z[band] @ Z[left].T)


def _real(precision: Precision) -> torch.dtype:
    return getattr(torch, ROUNDINGS[precision].real)
