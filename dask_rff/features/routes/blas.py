"""The default route: moments of the features by matrix products on the CPU.

A *route* is how a task computes (see `base.py`). Here a task evaluates the features Z of one block
of its rows at a time, and adds Z'Z and Y'Z to float64 totals. The products themselves may be taken
in float32, or on features that are quantised to integers. The result is a `Moments`: the weighted
means and centred cross-products of the features and the responses.

There are n rows, D features and P responses. The other routes subclass `BlasRoute`, and the GPU's
accumulator subclasses `BlasAccumulator`.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import DTypeLike

from dask_rff.engine.cluster import on_every_worker
from dask_rff.engine.memory import MemoryNeeds
from dask_rff.engine.spans import TaskSize
from dask_rff.features.base import FeatureMap
from dask_rff.features.routes.base import Accumulator, BackProjector, Projector, Workload
from dask_rff.features.transformer import Features
from dask_rff.numerics import packed
from dask_rff.numerics.moments import Moments, merge
from dask_rff.numerics.precision import ROUNDINGS, rounding_noise
from dask_rff.numerics.products import (
    N_DEFLATION_ROWS,
    DeflatedProducts,
    accumulator_bytes,
    make_accumulator,
    principal_directions,
)
from dask_rff.numerics.simd import integers
from dask_rff.numerics.targets import Classes, Targets, mean_and_squares
from dask_rff.utils.arrays import Array, Matrix, Precision, dense, row_slices, spaced_rows

# About this many rows give the rough mean on which the features are centred. A heuristic.
_N_SHIFT_ROWS = 32
# With more columns a sparse Y stays sparse, so that a block does not grow with them. A heuristic.
_MAX_DENSE_RESPONSES = 64
# Rows whose root weight is more than this many halvings below the largest count for so little that
# they are all quantised together. A heuristic.
_MAX_WEIGHT_HALVINGS = 16
# The memory allowed for a map's centred and converted copies of one entry of X. An estimate.
_BYTES_PER_INPUT = 20
# The most entries of a block of X that are counted at that rate. A heuristic.
_MAX_COUNTED_INPUTS = 2**24


@dataclass(frozen=True)
class BlasRoute:
    """The `Route` of matrix products on the CPU. That protocol documents the methods."""

    # The user's number of rows in a block, or None for a default that suits D.
    block_size: int | None
    name = "blas"

    def precision_for(self, features: Features, asked: Precision | None) -> Precision | None:
        return asked

    def favours_integers(self) -> bool:
        return all(on_every_worker(integers.best_instruction))

    def task_size(self, n_components: int, n_folds: int = 1) -> TaskSize:
        return TaskSize.of(n_components, self.block_size, n_folds)

    def memory(self, work: Workload, n_outputs: int, precision: Precision) -> MemoryNeeds:
        D = work.n_components
        n_rows = self._rows_per_block(work) * self._blocks_at_once(D, precision)
        feature_bytes = np.dtype(ROUNDINGS[precision].real).itemsize * n_rows * D
        input_bytes = _BYTES_PER_INPUT * min(n_rows * work.n_inputs, _MAX_COUNTED_INPUTS)
        product_bytes = accumulator_bytes(D, precision, n_rows)
        return MemoryNeeds(buffers=feature_bytes + input_bytes + product_bytes)

    def has_free_float64_accuracy(self, feature_map: FeatureMap, sample: Matrix) -> bool:
        # Here that accuracy takes float64 products, which are slower than those of float32.
        return False

    def accumulator(
        self, feature_map: FeatureMap, targets: Targets, precision: Precision
    ) -> Accumulator:
        return self._blas_accumulator(feature_map, targets, precision)

    def projector(self, feature_map: FeatureMap, precision: Precision) -> Projector:
        block_size = self.task_size(feature_map.n_components).block_size
        return partial(feature_map.project, precision=precision, block_size=block_size)

    def back_projector(self, feature_map: FeatureMap, precision: Precision) -> BackProjector:
        return partial(feature_map.back_project, precision=precision)

    def _blas_accumulator(
        self, feature_map: FeatureMap, targets: Targets, precision: Precision
    ) -> "BlasAccumulator":
        """Return this route's accumulator, on which a subclass may fall back."""
        D = feature_map.n_components
        return BlasAccumulator(
            feature_map,
            targets,
            precision,
            block_size=self.task_size(D).block_size,
            blocks_at_once=self._blocks_at_once(D, precision),
        )

    def _blocks_at_once(self, n_components: int, precision: Precision) -> int:
        """Return how many blocks go into one product: 1, except for integers in default blocks.

        Integer products are so fast that it takes more rows to amortise adding them to the totals.
        """
        integer_bits = ROUNDINGS[precision].bits
        if self.block_size or not integer_bits:
            return 1
        block_size = self.task_size(n_components).block_size
        return max(1, integers.max_rows_per_step(integer_bits) // block_size)

    def _rows_per_block(self, work: Workload) -> int:
        """Return the block size, or the number of rows if that is known to be smaller."""
        block_size = self.task_size(work.n_components).block_size
        return min(block_size, work.dataset.n_rows or block_size)


def drop_zero_weight_rows(
    X: Matrix, Y: Matrix, weights: Array | None
) -> tuple[Matrix, Matrix, Array | None]:
    """Return X, Y and the weights without any rows of weight zero, copying only if needed."""
    if weights is None or weights.all():
        return X, Y, weights
    nonzero = np.flatnonzero(weights)
    return X[nonzero], Y[nonzero], weights[nonzero]


def require_finite(moments: Moments, precision: Precision) -> None:
    """Raise ValueError if a sum has overflowed.

    `noise` is checked in place of Z'Z. It follows from that diagonal, and has only D entries.
    """
    if all(np.isfinite(sums).all() for sums in (moments.noise, moments.yz, moments.yy)):
        return
    remedy = "Rescale X, y or the weights"
    if precision != "float64":
        remedy += ", or pass precision='float64'"
    raise ValueError(f"The sums overflow {precision}. {remedy}.")


@dataclass(frozen=True, eq=False)
class ScaledResponses:
    """The matrix R = √w · [(Y - mean) / scale, 1], of n×(P + 1), which is built a block at a time.

    Its product with the weighted features √w · Z gives Y'Z, and in the last row the sums of Z.
    Standardising keeps any y inside float32's range.
    """

    Y: Matrix
    # The P means, or None if Y is to stay sparse. It is then neither centred nor scaled.
    mean: Array | None
    # The P standard deviations.
    scale: Array
    # √w for each row, with the weights scaled to a mean of 1, or None if there are no weights.
    root_weights: Array | None

    @property
    def n_columns(self) -> int:
        return self.Y.shape[1] + 1

    def block(self, rows: slice, dtype: DTypeLike) -> Matrix:
        """Return these rows of R, which are sparse if Y stays sparse."""
        if self.mean is None:
            sparse_Y = self.Y[rows]
            ones = np.ones((sparse_Y.shape[0], 1))
            sparse_R = scipy.sparse.hstack([sparse_Y, ones], format="csr")
            if self.root_weights is not None:
                sparse_R = sparse_R * self.root_weights[rows, None]
            return sparse_R.astype(dtype)

        Y = dense(self.Y[rows])
        R = np.ones((len(Y), self.n_columns), dtype=dtype)
        np.divide(Y - self.mean, self.scale, out=R[:, :-1])
        if self.root_weights is not None:
            np.multiply(R, self.root_weights[rows, None], out=R)
        return R


class CrossProducts(NamedTuple):
    """Float64 products of U = √w · (Z / amplitude - shift) and the R of `ScaledResponses`."""

    # U'U, as a packed triangle.
    zz: Array
    # R'U, (P + 1)×D.
    rz: Array
    # What quantisation to integers is expected to have added to the diagonal of U'U, or 0.
    quantisation_noise: Array | float


@dataclass(frozen=True)
class BlasAccumulator:
    """The `Accumulator` whose partial results are `Moments` already.

    Its memory is O(D² + PD + D·block_size), whatever the number of rows.
    """

    feature_map: FeatureMap
    targets: Targets
    precision: Precision
    block_size: int
    # The number of blocks that go into one product.
    blocks_at_once: int = 1

    merge = staticmethod(merge)
    restore = staticmethod(Moments.from_arrays)

    def __call__(self, X: Matrix, y: Matrix, weights: Array | None) -> Moments:
        n_rows = X.shape[0]
        Y, classes = self.targets.responses(y)
        X, Y, weights = drop_zero_weight_rows(X, Y, weights)
        return self.summarise(X, Y, weights, classes, n_rows)

    def finish(self, moments: Moments, /) -> Moments:
        return moments

    def summarise(
        self, X: Matrix, Y: Matrix, weights: Array | None, classes: Classes | None, n_rows: int
    ) -> Moments:
        """Return the moments of rows with positive weights and numeric responses Y (n×P).

        `classes` are the labels that the columns of Y indicate, if any. `n_rows` is the count to
        record, which includes any rows of weight zero that were dropped.
        """
        if X.shape[0] == 0:
            moments = Moments.zero(self.feature_map.n_components, Y.shape[1], classes)
        else:
            with np.errstate(over="ignore", invalid="ignore"):
                moments = self._compute_moments(X, Y, weights)
            require_finite(moments, self.precision)
        return replace(moments, n_rows=n_rows, classes=classes)

    @property
    def _is_quantised(self) -> bool:
        """Whether the features are rounded to integers before they are multiplied."""
        return ROUNDINGS[self.precision].bits > 0

    def _compute_moments(self, X: Matrix, Y: Matrix, weights: Array | None) -> Moments:
        """Return the moments of at least one row.

        The products are taken of features that are roughly centred, of standardised responses and
        of weights with a mean of 1, which all suit a low precision. Those changes are then undone
        in float64.
        """
        n_rows = X.shape[0]
        if weights is not None and self._is_quantised:
            # Rows that are quantised together need similar weights. See `_row_blocks`.
            by_weight = np.argsort(weights, kind="stable")
            X = X[by_weight]
            Y = Y[by_weight]
            weights = weights[by_weight]
        row_weights = np.ones(n_rows) if weights is None else weights
        total_weight = float(row_weights.sum())
        mean_weight = total_weight / n_rows
        root_weights = None if weights is None else np.sqrt(weights / mean_weight)

        y_mean, yy = mean_and_squares(Y, row_weights)
        y_scale = np.where(yy > 0, np.sqrt(yy / total_weight), 1)
        stays_sparse = scipy.sparse.issparse(Y) and Y.shape[1] > _MAX_DENSE_RESPONSES
        responses = ScaledResponses(Y, None if stays_sparse else y_mean, y_scale, root_weights)

        shift = self._estimate_shift(X)
        zz, rz, quantisation_noise = self._cross_products(X, responses, shift)
        z_sums = rz[-1]
        yz = rz[:-1]
        if stays_sparse:
            # Y could not be standardised before the product, so the product is.
            yz[...] = (yz - np.outer(y_mean, z_sums)) / y_scale[:, None]

        # Restore the units of Z'Z, and move its centre from the shift to the exact mean.
        amplitude = self.feature_map.amplitude
        zz_unit = mean_weight * amplitude**2
        zz *= zz_unit
        shifted_squares = packed.diagonal(zz, len(shift))
        mean_minus_shift = z_sums * (amplitude / n_rows)
        packed.add_products(zz, mean_minus_shift[None], -total_weight)
        z_mean = shift * amplitude + mean_minus_shift

        uncentred_squares = shifted_squares + total_weight * z_mean**2
        floating_point_noise = rounding_noise(
            shifted_squares,
            uncentred_squares,
            self.precision,
            self.feature_map.is_rounded,
            self._feature_error(X),
        )
        return Moments(
            n_rows=n_rows,
            n_weighted=n_rows,
            n_fourier_sums=0,
            n_blocks=-(-n_rows // self.block_size),
            weight=total_weight,
            z_mean=z_mean,
            y_mean=y_mean,
            zz=zz,
            yz=yz * (y_scale * mean_weight * amplitude)[:, None],
            yy=yy,
            noise=floating_point_noise + quantisation_noise * zz_unit,
            classes=None,
            weight_squares=float(row_weights @ row_weights),
        )

    def _feature_error(self, X: Matrix) -> float:
        """Return the relative error of the float32 features that are quantised, from a few rows."""
        return (
            self.feature_map.float32_error(spaced_rows(X, _N_SHIFT_ROWS))
            if self._is_quantised
            else 0.0
        )

    def _estimate_shift(self, X: Matrix) -> Array:
        """Return a rough mean of Z / amplitude, from a few rows, to subtract before the products.

        The rounding error of a product grows with the size of its factors, which centring reduces.
        """
        Z = self.feature_map.transform(spaced_rows(X, _N_SHIFT_ROWS))
        return Z.mean(axis=0) / self.feature_map.amplitude

    def _row_blocks(self, n_rows: int, root_weights: Array | None, max_rows: int) -> list[slice]:
        """Cut the rows into consecutive blocks of at most `max_rows`.

        A quantised block has one step size for all its rows. Weighted rows, which must then be in
        ascending order of weight, are therefore also cut wherever the root weight doubles, so that
        the lightest row of a block loses at most one bit.
        """
        if root_weights is None or not self._is_quantised:
            return row_slices(n_rows, max_rows)
        thresholds = root_weights[-1] * 0.5 ** np.arange(_MAX_WEIGHT_HALVINGS, 0, -1)
        cuts = np.searchsorted(root_weights, thresholds)
        boundaries = np.unique([0, *cuts, n_rows]).tolist()
        return [
            slice(start, min(start + max_rows, group_stop))
            for group_start, group_stop in pairwise(boundaries)
            for start in range(group_start, group_stop, max_rows)
        ]

    def _cross_products(self, X: Matrix, responses: ScaledResponses, shift: Array) -> CrossProducts:
        """Evaluate the features a block at a time, and sum their products. A GPU overrides this."""
        n_rows = X.shape[0]
        D = len(shift)
        rounding = ROUNDINGS[self.precision]
        max_rows = min(self.block_size * self.blocks_at_once, n_rows)
        buffer = np.empty((max_rows, D), dtype=rounding.real)
        zz = np.zeros(packed.packed_size(D))
        rz = np.zeros((responses.n_columns, D))

        products = make_accumulator(D, self.precision, max_rows)
        n_dominant_directions = self.feature_map.n_dominant_directions
        if rounding.bits == 16 and n_dominant_directions:
            # The leading principal directions are summed apart, and only the rest is quantised.
            probe = self.feature_map.transform(spaced_rows(X, N_DEFLATION_ROWS), rounding.real)
            products = DeflatedProducts(
                products, principal_directions(probe, n_dominant_directions)
            )

        root_weights = responses.root_weights
        for rows in self._row_blocks(n_rows, root_weights, max_rows):
            R = responses.block(rows, rounding.real)
            Z = buffer[: rows.stop - rows.start]
            self.feature_map.fill(X[rows], Z, shift)
            if root_weights is not None:
                Z *= root_weights[rows, None].astype(Z.dtype)
            products.add(zz, Z, rz, R)
        products.flush(zz)
        return CrossProducts(zz, rz, products.noise)
