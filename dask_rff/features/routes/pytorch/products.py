"""What a task computes on a GPU: cross-products Z'Z and Y'Z, scores Z coef', and gradients R'Z.

`route.py` hands these functions to the tasks of a pass or a prediction. Each uploads its rows one
*block* at a time, evaluates their features one *band* of columns of Z at a time (see
`features.py`), and keeps its totals on the device until it ends.

There are n rows, p inputs, D features and Q outputs. On the device, Z is held transposed.
"""

from dataclasses import dataclass

import numpy as np
import torch

from dask_rff.features.base import FeatureMap, ScoreGradient
from dask_rff.features.routes.blas import BlasAccumulator, CrossProducts, ScaledResponses
from dask_rff.features.routes.pytorch.devices import integer_product, open_session
from dask_rff.features.routes.pytorch.features import TensorMap
from dask_rff.features.routes.pytorch.sizes import (
    GPU_BAND_VALUES,
    cross_product_bytes,
    feature_bytes,
    gpu_tile_height,
    padded,
)
from dask_rff.numerics import packed
from dask_rff.numerics.precision import ROUNDINGS
from dask_rff.utils.arrays import Array, Matrix, Precision, row_slices

# The side of a square tile of Z'Z on the CPU. A heuristic.
_CPU_TILE_SIZE = 512
# The largest int8, to which a cosine of 1 in the heaviest row of a block is quantised.
_MAX_INT8 = 127


@dataclass(frozen=True)
class TorchAccumulator(BlasAccumulator):
    """A `BlasAccumulator` that takes its cross-products on a PyTorch device.

    The device holds a square float64 total of 8·D² bytes, and one block of features.
    """

    device: str = "cpu"

    @property
    def _is_int8(self) -> bool:
        return self.precision == "int8"

    def _estimate_shift(self, X: Matrix) -> Array:
        if self._is_int8:
            # Integer products are exact, and shifted features would not fit their range.
            return np.zeros(self.feature_map.n_components)
        return super()._estimate_shift(X)

    def _cross_products(self, X: Matrix, responses: ScaledResponses, shift: Array) -> CrossProducts:
        n_rows, n_inputs = X.shape
        D = len(shift)
        dtype = _floating_dtype(self.precision)
        root_weights = responses.root_weights
        max_rows = min(self.block_size, n_rows)
        task_bytes = cross_product_bytes(n_inputs, D, responses.n_columns, max_rows, self.precision)

        with open_session(self.device, dtype, task_bytes) as session:
            features = TensorMap(self.feature_map, X, dtype, session)
            device_shift = session.to_tensor(shift[:, None])
            # Like the shift, the totals are float64 and on the device. `zr` is R'Z transposed.
            zz = device_shift.new_zeros((padded(D), padded(D)))
            zr = device_shift.new_zeros((D, responses.n_columns))
            buffer_dtype = torch.int8 if self._is_int8 else dtype
            buffer = device_shift.new_empty(padded(D) * padded(max_rows), dtype=buffer_dtype)
            quantisation_noise = 0.0

            for rows in self._row_blocks(n_rows, root_weights, max_rows):
                n = rows.stop - rows.start
                # The value that 1 in the buffer stands for.
                step: float = 1
                if self._is_int8:
                    max_root_weight = 1 if root_weights is None else root_weights[rows].max()
                    step = max_root_weight / _MAX_INT8
                    # Rounding adds an error that is uniform over one step, of variance step² / 12.
                    quantisation_noise += n * step**2 / 12

                block, R = session.upload(
                    X[rows], responses.block(rows, ROUNDINGS[self.precision].real)
                )
                # A contiguous matrix even for a short block, with zeros in its padding.
                Zt = buffer[: padded(D) * padded(n)].view(padded(D), -1)
                Zt[D:] = 0
                Zt[:, n:] = 0
                # The last column of R holds the roots of the weights.
                row_factors = R[:, -1] / step
                for band, values in features.bands(block):
                    if self._is_int8:
                        values = values.mul_(row_factors).round_().to(dtype)
                    else:
                        values = values.sub_(device_shift[band]).to(dtype)
                        if root_weights is not None:
                            values.mul_(row_factors)
                    zr[band].add_(values @ R, alpha=step)
                    Zt[band, :n] = values
                _add_lower_tiles(zz, Zt, integer_unit=step**2, whole_rows=session.is_gpu)

            return CrossProducts(
                zz=packed.pack(zz[:D, :D].cpu().numpy()),
                rz=zr.T.cpu().numpy(),
                quantisation_noise=quantisation_noise,
            )


def _add_lower_tiles(
    zz: torch.Tensor, Zt: torch.Tensor, integer_unit: float, whole_rows: bool
) -> None:
    """In place, add Zt Zt' to the tiles of the float64 `zz` that cover its lower triangle.

    PyTorch has no symmetric product, and skipping the upper tiles saves nearly half the work. A
    product of int8 features is multiplied by `integer_unit`. With `whole_rows`, each row of tiles
    is one product, which a GPU needs to fill its cores.
    """
    order = len(Zt)
    tile_height = gpu_tile_height(order) if whole_rows else _CPU_TILE_SIZE
    for rows in row_slices(order, tile_height):
        tile_width = rows.stop if whole_rows else _CPU_TILE_SIZE
        for columns in row_slices(rows.stop, tile_width):
            tile = zz[rows, columns]
            if Zt.dtype == zz.dtype:
                tile.addmm_(Zt[rows], Zt[columns].T)
            elif Zt.dtype == torch.int8:
                tile.add_(integer_product(Zt[rows], Zt[columns]), alpha=integer_unit)
            else:
                tile.add_(Zt[rows] @ Zt[columns].T)


def project_on_device(
    feature_map: FeatureMap,
    precision: Precision,
    block_size: int,
    device: str,
    X: Matrix,
    coef: Array,
) -> Array:
    """Return the scores Z coef' (n×Q, float64), as `FeatureMap.project` does, from a device."""
    n_outputs, n_components = coef.shape
    n_rows, n_inputs = X.shape
    if n_rows == 0:
        return np.empty((0, n_outputs))
    # Scaling each output's coefficients to at most 1 keeps any y inside float32's range.
    output_scales = np.abs(coef).max(axis=1)
    output_scales[output_scales == 0] = 1
    dtype = _floating_dtype(precision)
    task_bytes = feature_bytes(n_inputs, n_components, n_outputs, min(block_size, n_rows))
    score_bytes = 8 * n_rows * n_outputs

    with open_session(device, dtype, task_bytes + score_bytes) as session:
        features = TensorMap(feature_map, X, dtype, session)
        scaled_coef = session.to_tensor(coef.T / output_scales)
        scores = scaled_coef.new_zeros((n_rows, n_outputs))
        for rows in row_slices(n_rows, block_size):
            # The block is not given a name, so that it can be freed once it has been prepared.
            for band, values in features.bands(session.upload(X[rows])[0]):
                scores[rows] += values.T @ scaled_coef[band].to(values.dtype)
        return scores.cpu().numpy() * (output_scales * feature_map.amplitude)


def back_project_on_device(
    feature_map: FeatureMap,
    precision: Precision,
    block_size: int,
    device: str,
    X: Matrix,
    coef: Array,
    score_gradient: ScoreGradient,
) -> Array:
    """Return the gradient R'Z (Q×D, float64), as `FeatureMap.back_project` does, from a device.

    The loss is NumPy code, so each block's scores go to the host, and their derivatives R come
    back. The features stay on the device.
    """
    n_outputs, n_components = coef.shape
    n_rows, n_inputs = X.shape
    if n_rows == 0:
        return np.zeros(coef.shape)
    # A block's features are used twice, so all of them together must fit in one band's memory.
    block_rows = max(1, min(block_size, n_rows, GPU_BAND_VALUES // n_components))
    dtype = _floating_dtype(precision)
    task_bytes = feature_bytes(n_inputs, n_components, n_outputs, block_rows)

    with open_session(device, dtype, task_bytes) as session:
        features = TensorMap(feature_map, X, dtype, session)
        scaled_coef = session.to_tensor(feature_map.amplitude * coef.T)
        gradient = session.to_tensor(np.zeros((n_components, n_outputs)))
        for rows in row_slices(n_rows, block_rows):
            bands = list(features.bands(session.upload(X[rows])[0]))
            scores = _sum_band_scores(bands, scaled_coef)
            R = session.to_tensor(score_gradient(rows, scores.cpu().numpy()), scores.dtype)
            for band, values in bands:
                gradient[band] += values @ R
        return gradient.T.cpu().numpy() * feature_map.amplitude


def _sum_band_scores(bands: list[tuple[slice, torch.Tensor]], coef: torch.Tensor) -> torch.Tensor:
    """Return a block's scores (n×Q), from all its bands of features and coefficients of D×Q."""
    band_scores = [values.T @ coef[band].to(values.dtype) for band, values in bands]
    return torch.stack(band_scores).sum(dim=0)


def _floating_dtype(precision: Precision) -> torch.dtype:
    """Return the type in which features are computed for this precision: float32 or float64."""
    return getattr(torch, ROUNDINGS[precision].real)
