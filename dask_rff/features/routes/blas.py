"""The usual route: rows to moments by matrix products, one block of features at a time."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse

from dask_rff.engine.cluster import on_every_worker
from dask_rff.engine.memory import MemoryNeeds
from dask_rff.engine.spans import TaskSize
from dask_rff.features.base import FeatureMap
from dask_rff.features.routes.base import BackProjector, Projector, Workload
from dask_rff.features.transformer import Features
from dask_rff.numerics import packed
from dask_rff.numerics.moments import Moments, merge
from dask_rff.numerics.precision import ROUNDINGS, rounding_noise
from dask_rff.numerics.products import (
    COMMON_ROWS,
    WithoutCommonPart,
    common_directions,
    products_for,
    products_memory,
)
from dask_rff.numerics.simd import integers
from dask_rff.numerics.targets import Classes, Targets, mean_and_squares
from dask_rff.utils.arrays import Array, Matrix, Precision, dense, row_slices, spaced_rows

# Rows whose mean features are subtracted before the products.
_SHIFT_ROWS = 32
# With more columns, a sparse Y stays sparse, so that a block does not grow with their number.
_MOST_DENSE_CLASSES = 64
# Rows this many halvings below the largest root of a weight are all rounded together.
_MOST_HALVINGS = 16


@dataclass(frozen=True)
class BlasRoute:
    """The other routes override the parts of this one in which they differ."""

    block_size: int | None
    name = "blas"

    def precision_for(self, features: Features, asked: Precision | None) -> Precision | None:
        return asked

    def favours_integers(self) -> bool:
        return all(on_every_worker(integers.best_instruction))

    def task_size(self, n_components: int, n_folds: int = 1) -> TaskSize:
        return TaskSize.of(n_components, self.block_size, n_folds)

    def memory(self, work: Workload, n_outputs: int, precision: Precision) -> MemoryNeeds:
        D, size = work.n_components, np.dtype(ROUNDINGS[precision].real).itemsize
        block = self._block_rows(work) * self._blocks_at_once(D, precision)
        spare = products_memory(D, precision, block)
        return MemoryNeeds(
            buffers=size * block * D + 20 * min(block * work.n_inputs, 2**24) + spare
        )

    def is_exact(self, feature_map: FeatureMap, sample: Matrix) -> bool:
        return False

    def accumulator(self, feature_map: FeatureMap, targets: Targets, precision: Precision) -> Any:
        block_size = self.task_size(D := feature_map.n_components).block_size
        at_once = self._blocks_at_once(D, precision)
        return BlasAccumulator(feature_map, targets, precision, block_size, at_once)

    def projector(self, feature_map: FeatureMap, precision: Precision) -> Projector:
        block_size = self.task_size(feature_map.n_components).block_size
        return partial(feature_map.project, precision=precision, block_size=block_size)

    def back_projector(self, feature_map: FeatureMap, precision: Precision) -> BackProjector:
        return partial(feature_map.back_project, precision=precision)

    def _blocks_at_once(self, n_components: int, precision: Precision) -> int:
        """Integers are summed so fast that adding them to the totals needs more rows to hide it."""
        if self.block_size or not (bits := ROUNDINGS[precision].bits):
            return 1
        return max(1, integers.rows_at_once(bits) // self.task_size(n_components).block_size)

    def _block_rows(self, work: Workload) -> int:
        block_size = self.task_size(work.n_components).block_size
        return min(block_size, work.dataset.n_rows or block_size)


def weighted_rows(
    X: Matrix, Y: Matrix, weights: Array | None
) -> tuple[Matrix, Matrix, Array | None]:
    """Without the rows of weight zero."""
    if weights is None or weights.all():
        return X, Y, weights
    counted = np.flatnonzero(weights)
    return X[counted], Y[counted], weights[counted]


def require_finite(moments: Moments, precision: Precision) -> None:
    if not all(np.isfinite(part).all() for part in (moments.noise, moments.yz, moments.yy)):
        raise ValueError(
            f"The sums overflow {precision}. Rescale X, y or the weights"
            + ("." if precision == "float64" else ", or pass precision='float64'.")
        )


@dataclass(frozen=True, eq=False)
class Standardised:
    """[Y 1] with Y at unit size, which stays inside float32's range, times the weights' `roots`.

    Without a `mean`, Y is sparse and is used as it is.
    """

    Y: Matrix
    mean: Array | None
    unit: Array
    roots: Array | None

    @property
    def width(self) -> int:
        return self.Y.shape[1] + 1

    def block(self, rows: Any, dtype: Any) -> Matrix:
        if self.mean is None:
            labels = self.Y[rows]
            R = scipy.sparse.hstack([labels, np.ones((labels.shape[0], 1))], format="csr")
            return (R if self.roots is None else R * self.roots[rows, None]).astype(dtype)
        Y = dense(self.Y[rows])
        R = np.ones((len(Y), self.width), dtype=dtype)
        R[:, :-1] = (Y - self.mean) / self.unit
        return R if self.roots is None else np.multiply(R, self.roots[rows, None], out=R)


@dataclass(frozen=True)
class BlasAccumulator:
    """Turns rows into their `Moments`. Memory is O(D² + PD + D·block_size)."""

    feature_map: FeatureMap
    targets: Targets
    precision: Precision
    block_size: int
    blocks_at_once: int = 1

    merge = staticmethod(merge)
    restore = staticmethod(Moments.from_arrays)

    def __call__(self, X: Matrix, y: Matrix, weights: Array | None) -> Moments:
        Y, classes = self.targets.responses(y)
        return self.summed(*weighted_rows(X, Y, weights), classes, X.shape[0])

    def finish(self, partial: Moments) -> Moments:
        return partial

    def summed(
        self, X: Matrix, Y: Matrix, weights: Array | None, classes: Classes | None, n_rows: int
    ) -> Moments:
        """For those of `n_rows` rows that have a weight above zero."""
        if X.shape[0] == 0:
            moments = Moments.zero(self.feature_map.n_components, Y.shape[1], classes)
        else:
            with np.errstate(over="ignore", invalid="ignore"):
                moments = self._moments(X, Y, weights)
            require_finite(moments, self.precision)
        return replace(moments, n_rows=n_rows, classes=classes)

    def _moments(self, X: Matrix, Y: Matrix, weights: Array | None) -> Moments:
        n_rows, amplitude = X.shape[0], self.feature_map.amplitude
        if weights is not None and ROUNDINGS[self.precision].bits:
            order = np.argsort(weights, kind="stable")
            X, Y, weights = X[order], Y[order], weights[order]
        row_weights = np.ones(n_rows) if weights is None else weights
        weight = float(row_weights.sum())
        y_mean, yy = mean_and_squares(Y, row_weights)
        y_unit, w_unit = np.where(yy > 0, np.sqrt(yy / weight), 1), weight / n_rows
        roots = None if weights is None else np.sqrt(weights / w_unit)
        shift = self._shift(X)

        stays_sparse = scipy.sparse.issparse(Y) and Y.shape[1] > _MOST_DENSE_CLASSES
        given = Standardised(Y, None if stays_sparse else y_mean, y_unit, roots)
        zz, sums, steps = self._products(X, given, shift)
        if stays_sparse:
            sums[:-1] = (sums[:-1] - np.outer(y_mean, sums[-1])) / y_unit[:, None]

        zz *= w_unit * amplitude**2
        squares = packed.diagonal(zz, len(shift))
        drift = sums[-1] * (amplitude / n_rows)
        packed.add_products(zz, drift[None], -weight)
        z_mean = shift * amplitude + drift
        return Moments(
            n_rows=n_rows,
            n_weighted=n_rows,
            n_fourier_sums=0,
            n_blocks=-(-n_rows // self.block_size),
            weight=weight,
            z_mean=z_mean,
            y_mean=y_mean,
            zz=zz,
            yz=sums[:-1] * (y_unit * w_unit * amplitude)[:, None],
            yy=yy,
            noise=self._noise(squares, z_mean, weight) + steps * (w_unit * amplitude**2),
            classes=None,
            weight_squares=float(row_weights @ row_weights),
        )

    def _shift(self, X: Matrix) -> Array:
        """Rounding error grows with the size of what is multiplied, so centre it roughly first."""
        features = self.feature_map.transform(spaced_rows(X, _SHIFT_ROWS))
        return features.mean(axis=0) / self.feature_map.amplitude

    def _noise(self, squares: Array, z_mean: Array, weight: float) -> Array:
        raw = squares + weight * z_mean**2
        return rounding_noise(squares, raw, self.precision, self.feature_map.is_rounded)

    def _blocks(self, n_rows: int, roots: Array | None, size: int) -> list[slice]:
        """Rows that are rounded together have like weights, so a light one loses at most a bit."""
        if roots is None or not ROUNDINGS[self.precision].bits:
            return row_slices(n_rows, size)
        bounds = np.searchsorted(roots, roots[-1] * 0.5 ** np.arange(_MOST_HALVINGS, 0, -1))
        runs = pairwise(np.unique([0, *bounds, n_rows]).tolist())
        return [slice(i, min(i + size, b)) for a, b in runs for i in range(a, b, size)]

    def _products(self, X: Matrix, given: Standardised, shift: Array) -> tuple[Array, Array, Any]:
        """Z'Z (packed) and [Y 1]'Z in float64, for shifted Z times the weights' roots.

        The third result is what any rounding to integers has added to the diagonal.
        """
        n_rows, D, real = X.shape[0], len(shift), ROUNDINGS[self.precision].real
        features = np.empty((min(self.block_size * self.blocks_at_once, n_rows), D), dtype=real)
        zz, sums = np.zeros(packed.packed_size(D)), np.zeros((given.width, D))
        products = products_for(D, self.precision, len(features))
        if ROUNDINGS[self.precision].bits == 16 and (count := self.feature_map.n_common):
            few = self.feature_map.transform(spaced_rows(X, COMMON_ROWS), real)
            products = WithoutCommonPart(products, common_directions(few, count))
        for rows in self._blocks(n_rows, given.roots, len(features)):
            Z, R = features[: rows.stop - rows.start], given.block(rows, real)
            self.feature_map.fill(X[rows], Z, shift)
            if given.roots is not None:
                Z *= given.roots[rows, None].astype(Z.dtype)
            products.add(zz, Z, sums, R)
        products.flush(zz)
        return zz, sums, products.noise
