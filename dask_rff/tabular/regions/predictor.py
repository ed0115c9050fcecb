"""The frozen layers of a self-tuned model, which are saved and sent to workers.

`tabular/predictor.py` adds their scores to those of the global model. A layer of trees sees the
global model's *bins* (`cells/axes.py`), and a layer of kernels sees q *coordinates*, which are a
linear map of the encoder's columns. There are n rows, R regions and P outputs.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from dask_rff.numerics.simd.compiler import run
from dask_rff.tabular.cells.axes import Axes
from dask_rff.tabular.cells.lookup import Grid, find_leaves
from dask_rff.tabular.cells.predictor import Cells
from dask_rff.tabular.regions import compiled
from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property
from dask_rff.utils.pickling import state_without_caches
from dask_rff.utils.saved import saved_as

# The documented limit on the arrays of all layers together: 256 MB.
MAX_BYTES = 256 * 10**6
# Coordinates are clipped here, where every kernel has long been zero, so that squares stay finite.
_MAX_COORDINATE = 1e15


class LayerInputs(NamedTuple):
    """What layers know of n rows."""

    # Axes × n, in int32.
    binned: Array
    # n×q, in float32.
    coordinates: Array


@saved_as("projection", "centre matrix")
@dataclass(frozen=True, eq=False)
class Projection:
    """coordinates = (u - centre) @ matrix, for the encoder's columns u of an encoded row."""

    centre: Array
    matrix: Array

    def __call__(self, X: Array) -> Array:
        coordinates = (X[:, : len(self.centre)] - self.centre) @ self.matrix
        return coordinates.clip(-_MAX_COORDINATE, _MAX_COORDINATE).astype(np.float32)


def scaled(coordinates: Array, scaling: Array) -> Array:
    """Return the leading coordinates, each times its entry of `scaling`."""
    return np.ascontiguousarray(coordinates[:, : len(scaling)] * scaling, np.float32)


def find_regions(points: Array, hyperplanes: Array) -> Array:
    """Return each point's leaf (n) in a tree of hyperplanes, as `KernelLayer` holds one."""
    regions = np.empty(len(points), np.int32)
    depth = len(hyperplanes).bit_length() - 1
    run(compiled.find_regions, (), regions, points, *points.shape, hyperplanes, depth)
    return regions


@saved_as("kernel_layer", "scaling hyperplanes landmarks gammas coef intercepts bounds")
@dataclass(frozen=True, eq=False)
class KernelLayer:
    """In region r, clip(intercept + Σ coef · exp(-√(2 gamma) ‖point - landmark‖), bounds).

    A *point* is a row's first k coordinates, times `scaling`. All arrays are of float32.
    """

    scaling: Array
    # R×(k + 1), a complete binary tree whose root is row 1. A point goes from row i to row 2i + 1
    # if its product with the first k entries exceeds the last, and otherwise to row 2i.
    hyperplanes: Array
    # R×k×m, R and R×P×m, for m landmarks.
    landmarks: Array
    gammas: Array
    coef: Array
    # R×P, and R×2×P for the least and the greatest score.
    intercepts: Array
    bounds: Array

    @property
    def kind(self) -> str:
        return "kernels"

    @property
    def n_regions(self) -> int:
        return len(self.gammas)

    def scores(self, inputs: LayerInputs) -> Array:
        points = scaled(inputs.coordinates, self.scaling)
        regions = find_regions(points, self.hyperplanes)
        # In this order a region's landmarks stay in the processor's cache.
        order = _stable_order(regions, self.n_regions)
        n_outputs = self.coef.shape[1]
        sums = np.empty((len(points), n_outputs), np.float32)
        rows = points, *points.shape, order, regions
        kernels = self.landmarks, self.gammas, self.coef, n_outputs
        workspace = np.empty(compiled.N_LANDMARKS, np.float32)
        run(compiled.kernel_sums, (), sums, *rows, *kernels, workspace)
        sums += self.intercepts[regions]
        return sums.clip(self.bounds[regions, 0], self.bounds[regions, 1])


@saved_as(
    "tree_layer",
    "cuts region_of_leaf forests leaf_values grid_regions grid_terms grid_sizes keys cell_values",
)
@dataclass(frozen=True, eq=False)
class TreeLayer:
    """Boosted trees and grids for each region, as the arrays of all regions' `Cells` joined."""

    # One tree, as in `Cells.forests`, and the region of each of its leaves. If that is -1, the
    # layer is *pooled*: every region was fitted to random rows, and all of them score every row.
    cuts: Array
    region_of_leaf: Array
    # R × trees × 2^depth × 2, and R × leaves × P.
    forests: Array
    leaf_values: Array
    # For each grid: its region, ascending; its terms, padded with -1; and its number of cells.
    grid_regions: Array
    grid_terms: Array
    grid_sizes: Array
    # For each cell of a grid, its hash and its P values.
    keys: Array
    cell_values: Array

    __getstate__ = state_without_caches

    @classmethod
    def of(cls, cuts: Array, region_of_leaf: Array, regions: list[Cells]) -> Self:
        """Join regions that each have one forest, of the same shape."""
        grids = [grid for cells in regions for grid in cells.grids]
        terms = np.full((len(grids), max(map(len, grids), default=1), 3), -1, np.int32)
        for padded, grid in zip(terms, grids, strict=True):
            padded[: len(grid)] = grid
        n_grids = [len(cells.grids) for cells in regions]
        return cls(
            cuts=cuts,
            region_of_leaf=region_of_leaf,
            forests=np.array([cells.forests[0] for cells in regions]),
            leaf_values=np.array([cells.values[len(cells.keys) :] for cells in regions]),
            grid_regions=np.repeat(np.arange(len(regions), dtype=np.int32), n_grids),
            grid_terms=terms,
            grid_sizes=np.array([size for cells in regions for size in cells.sizes], np.int32),
            keys=np.concatenate([cells.keys[1:] for cells in regions]),
            cell_values=np.vstack([cells.values[1 : len(cells.keys)] for cells in regions]),
        )

    @classmethod
    def pooled(cls, regions: list[Cells]) -> Self:
        return cls.of(np.zeros((1, 2), np.int32), np.array([-1], np.int32), regions)

    @property
    def kind(self) -> str:
        if self.forests.shape[2] == 1:
            return "grids"
        return "pooled trees" if self.is_pooled else "trees"

    @property
    def n_regions(self) -> int:
        return len(self.forests)

    @property
    def is_pooled(self) -> bool:
        return bool(self.region_of_leaf[0] < 0)

    @cached_property
    def grids(self) -> list[Grid]:
        return [
            tuple((axis, shift, bits) for axis, shift, bits in terms if axis >= 0)
            for terms in self.grid_terms.tolist()
        ]

    def scores(self, inputs: LayerInputs) -> Array:
        binned = inputs.binned
        scores = np.zeros((binned.shape[1], self.leaf_values.shape[2]))
        if self.is_pooled:
            for cells in self._regions:
                scores += cells.scores_of_bins(binned)
            return scores / self.n_regions

        regions = find_column_regions(binned, self.cuts, self.region_of_leaf)
        order = _stable_order(regions, self.n_regions)
        counts = np.bincount(regions, minlength=self.n_regions)
        stops = counts.cumsum()
        for region in np.flatnonzero(counts):
            rows = order[stops[region] - counts[region] : stops[region]]
            scores[rows] = self._regions[region].scores_of_bins(binned.take(rows, axis=1))
        return scores

    @cached_property
    def _regions(self) -> list[Cells]:
        """Each region's trees and grids. They take rows that are binned already."""
        first_grids = np.searchsorted(self.grid_regions, np.arange(self.n_regions + 1))
        first_cells = np.cumsum([0, *self.grid_sizes.tolist()])[first_grids]
        missing_cell = np.zeros((1, self.leaf_values.shape[2]), np.float32)
        regions = []
        for region, forest in enumerate(self.forests):
            grids = slice(first_grids[region], first_grids[region + 1])
            cells = slice(first_cells[region], first_cells[region + 1])
            sizes = tuple(self.grid_sizes[grids].tolist())
            values = [missing_cell, self.cell_values[cells], self.leaf_values[region]]
            regions.append(
                Cells(
                    axes=Axes((), 0),
                    forests=(forest,),
                    grids=tuple(self.grids[grids]),
                    gains=(0.0,) * len(sizes),
                    sizes=sizes,
                    keys=np.insert(self.keys[cells], 0, 0),
                    values=np.vstack(values),
                )
            )
        return regions


Layer: TypeAlias = KernelLayer | TreeLayer


def find_column_regions(binned: Array, cuts: Array, region_of_leaf: Array) -> Array:
    """Return the region (n) of binned rows, by a tree of cuts as `TreeLayer` holds one."""
    [leaves] = find_leaves(binned, cuts[None])
    return region_of_leaf[leaves]


def arrays_of(layer: Layer) -> dict[str, Array]:
    """Return the arguments that would construct this layer again."""
    return {field.name: getattr(layer, field.name) for field in fields(layer)}


def size_in_bytes(layer: Layer) -> int:
    return sum(array.nbytes for array in arrays_of(layer).values())


@saved_as("layers", "projection layers steps")
@dataclass(frozen=True, eq=False)
class Layers:
    """The sum of the layers' scores, each times its step."""

    projection: Projection
    layers: tuple[Layer, ...]
    # Layers × P. They also take the scores to the units of y.
    steps: Array

    def scores(self, X: Array, binned: Array) -> Array:
        """Return the scores (n×P) of encoded rows, whose bins are given too."""
        inputs = LayerInputs(binned, self.projection(X))
        scores = np.zeros((len(X), self.steps.shape[1]))
        for layer, step in zip(self.layers, self.steps, strict=True):
            scores += step * layer.scores(inputs)
        return scores


def _stable_order(regions: Array, n_regions: int) -> Array:
    # NumPy sorts integers of up to 16 bits in linear time.
    return np.argsort(regions.astype(np.min_scalar_type(n_regions)), kind="stable")
