"""Load-time checks of the regional layers of a self-tuning model (`tabular/regions/`).

Compiled loops read these arrays without checking any index, so every shape, dtype and index is
checked here. `load` runs each check on every object of the class for which it is registered (see
`base.py`). A *layout* check sees only types and shapes, and an *entry* check sees the values.
"""

import numpy as np

from dask_rff.saving.checks.base import (
    ExpectedShape,
    entry_check,
    layout_check,
    require,
    require_array,
    require_positions,
)
from dask_rff.tabular.cells.compiled import BINS, BITS
from dask_rff.tabular.predictor import TabularPredictor
from dask_rff.tabular.regions.compiled import N_LANDMARKS
from dask_rff.tabular.regions.predictor import KernelLayer, Layers, Projection, TreeLayer
from dask_rff.utils.arrays import Array, Shape


def _require_exactly(name: str, array: Array, shape: ExpectedShape, dtype: str) -> Shape:
    found_shape = require_array(f"the {name} of a layer", array, shape, "fiu")
    require(array.dtype == np.dtype(dtype), f"the {name} of a layer are not of {dtype}")
    return found_shape


def _require_within(name: str, array: Array, length: int) -> None:
    require_positions(name, [array.min(), array.max()] if array.size else [], length)


@layout_check(Projection)
def _projection(projection: Projection) -> None:
    [n_columns] = require_array("the centre of a projection", projection.centre, (None,))
    require_array("the matrix of a projection", projection.matrix, (n_columns, None))


@layout_check(KernelLayer)
def _kernel_layer(layer: KernelLayer) -> None:
    [k] = _require_exactly("scaling factors", layer.scaling, (None,), "float32")
    n_regions, n_outputs = _require_exactly("intercepts", layer.intercepts, (None, None), "float32")
    require(n_regions.bit_count() == 1, "a layer has an incomplete tree of hyperplanes")
    _require_exactly("hyperplanes", layer.hyperplanes, (n_regions, k + 1), "float32")
    _require_exactly("landmarks", layer.landmarks, (n_regions, k, N_LANDMARKS), "float32")
    _require_exactly("gammas", layer.gammas, (n_regions,), "float32")
    _require_exactly("coefficients", layer.coef, (n_regions, n_outputs, N_LANDMARKS), "float32")
    _require_exactly("bounds", layer.bounds, (n_regions, 2, n_outputs), "float32")


@layout_check(TreeLayer)
def _tree_layer(layer: TreeLayer) -> None:
    n_cut_leaves, _ = _require_exactly("cuts", layer.cuts, (None, 2), "int32")
    _require_exactly("regions", layer.region_of_leaf, (n_cut_leaves,), "int32")
    forests_shape = _require_exactly("trees", layer.forests, (None, None, None, 2), "int32")
    n_regions, n_trees, n_leaves, _ = forests_shape
    require(n_regions and n_trees, "a layer has no trees")
    require(n_cut_leaves.bit_count() == n_leaves.bit_count() == 1, "a layer has incomplete trees")
    values_shape = (n_regions, n_trees * n_leaves, None)
    *_, n_outputs = _require_exactly("leaves", layer.leaf_values, values_shape, "float32")
    [n_grids] = _require_exactly("grids' regions", layer.grid_regions, (None,), "int32")
    _, n_terms, _ = _require_exactly("grids' terms", layer.grid_terms, (n_grids, None, 3), "int32")
    require(n_terms, "a grid has no axes")
    _require_exactly("grids' sizes", layer.grid_sizes, (n_grids,), "int32")
    [n_cells] = _require_exactly("cells' keys", layer.keys, (None,), "int64")
    _require_exactly("cells' values", layer.cell_values, (n_cells, n_outputs), "float32")


@entry_check(TreeLayer)
def _tree_layer_indices(layer: TreeLayer) -> None:
    if not layer.is_pooled:
        _require_within("the region of a leaf", layer.region_of_leaf, layer.n_regions)
    _require_within("the region of a grid", layer.grid_regions, layer.n_regions)
    require((np.diff(layer.grid_regions) >= 0).all(), "the grids of a layer are out of order")
    require((layer.grid_sizes >= 0).all(), "a grid has a negative size")
    require(layer.grid_sizes.sum(dtype=np.int64) == len(layer.keys), "the grids do not match")
    axes, shifts, dropped_bits = np.moveaxis(layer.grid_terms, 2, 0)
    require((axes[:, 0] >= 0).all(), "a grid has no axes")
    _require_within("the shift of a grid", shifts[axes >= 0], BINS)
    _require_within("the coarseness of a grid", dropped_bits[axes >= 0], BITS + 1)


@layout_check(Layers)
def _layers(layers: Layers) -> None:
    _, n_outputs = require_array(
        "the steps of the layers", layers.steps, (len(layers.layers), None)
    )
    for layer in layers.layers:
        if isinstance(layer, KernelLayer):
            n_coordinates = layers.projection.matrix.shape[1]
            require(len(layer.scaling) <= n_coordinates, "a layer has too many coordinates")
        values = layer.intercepts if isinstance(layer, KernelLayer) else layer.cell_values
        require(values.shape[1] == n_outputs, "a layer has another number of outputs")


@layout_check(TabularPredictor)
def _layers_of_predictor(predictor: TabularPredictor) -> None:
    layers = predictor.layers
    if layers is not None:
        n_columns = len(layers.projection.centre)
        require(n_columns == predictor.encoding.plain.width, "the layers are for another encoding")
        require(layers.steps.shape[1] == predictor.cells.n_outputs, "the layers have other outputs")


@entry_check(TabularPredictor)
def _axes_of_layers(predictor: TabularPredictor) -> None:
    n_axes = len(predictor.cells.axes.axes)
    for layer in () if predictor.layers is None else predictor.layers.layers:
        if isinstance(layer, TreeLayer):
            grid_axes = layer.grid_terms[..., 0]
            for axes in (layer.cuts[:, 0], layer.forests[..., 0], grid_axes[grid_axes >= 0]):
                _require_within("the axis of a split or a grid", axes, n_axes)
