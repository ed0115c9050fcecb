"""Load-time checks of a self-tuning model's codes, bins, trees and grids."""

import numpy as np

from dask_rff.fit.predictor import Predictor
from dask_rff.saving.checks.base import (
    entry_check,
    layout_check,
    require,
    require_array,
    require_positions,
)
from dask_rff.saving.checks.tabular.forecasts import check_forecast
from dask_rff.tabular.cells.axes import Axes, Axis
from dask_rff.tabular.cells.compiled import BINS, BITS
from dask_rff.tabular.cells.predictor import Cells
from dask_rff.tabular.columns.codes import CodedEncoding, possible_parts
from dask_rff.tabular.predictor import TabularPredictor


@layout_check(CodedEncoding)
def _check_coded_encoding(encoding: CodedEncoding) -> None:
    """Each code is a distinct (input column, part) that suits the column."""
    positions = [position for position, _ in encoding.codes]
    require_positions("a coded column", positions, len(encoding.columns))
    for position, part in encoding.codes:
        require(part in possible_parts(encoding.columns[position]), f"a column has no {part!r}")
    require(len(set(encoding.codes)) == len(encoding.codes), "a code is listed twice")


@layout_check(Axis)
def _axis(axis: Axis) -> None:
    require(axis.kind in ("ranked", "ordered", "exact"), f"the axis {axis.kind!r} is unknown")
    n_bins = 0 if axis.kind == "exact" else len(axis.knots) + 1
    require(len(axis.bins) == n_bins, "the knots of an axis and its bins do not match")
    require(not axis.knots or axis.kind != "exact", "an exact axis has knots")
    require(axis.knots or axis.kind != "ordered", "an ordered axis has no knots")
    require_positions("a bin", axis.bins, BINS)


@layout_check(Axes)
def _axes(axes: Axes) -> None:
    require(axes.axes, "the trees and grids have no axes")


@layout_check(Cells)
def _cells(cells: Cells) -> None:
    require(len(cells.grids) == len(cells.sizes) == len(cells.gains), "the grids do not match")
    require(min(cells.sizes, default=0) >= 0, "a grid has a negative size")
    for grid in cells.grids:
        require(grid, "a grid has no axes")
        axes, shifts, dropped_bits = zip(*grid, strict=True)
        require_positions("the axis of a grid", axes, len(cells.axes.axes))
        require_positions("the shift of a grid", shifts, BINS)
        require_positions("the coarseness of a grid", dropped_bits, BITS + 1)
    n_leaves = 0
    for forest in cells.forests:
        n_trees, n_nodes, _ = require_array("a forest", forest, (None, None, 2), "iu")
        require(forest.dtype == np.int32, "a forest is not of int32")
        require(n_trees and n_nodes.bit_count() == 1, "a forest has incomplete trees")
        n_leaves += n_trees * n_nodes
    n_keys = 1 + sum(cells.sizes)
    require_array("the keys of the cells", cells.keys, (n_keys,), "iu")
    require(cells.keys.dtype == np.int64, "the keys of the cells are not of int64")
    require_array("the values of the cells", cells.values, (n_keys + n_leaves, None))
    require(cells.values.dtype in (np.float32, np.float64), "the cells have another precision")


@entry_check(Cells)
def _splits(cells: Cells) -> None:
    for array in (*cells.forests, cells.values):
        require(array.flags.c_contiguous, "the trees or their values are not in row order")
    for forest in cells.forests:
        axes = forest[..., 0]
        require_positions("the axis of a split", [axes.min(), axes.max()], len(cells.axes.axes))


@layout_check(Predictor)
def _check_use_of_codes(predictor: Predictor) -> None:
    has_codes = isinstance(predictor.encoding, CodedEncoding)
    require(has_codes == isinstance(predictor, TabularPredictor), "the encoding has the wrong type")


@layout_check(TabularPredictor)
def _check_tabular_predictor(predictor: TabularPredictor) -> None:
    encoding = predictor.encoding
    axes = predictor.cells.axes
    n_scores = len(predictor.coef)
    require(predictor.basis is None, "a self-tuned model has a basis")
    require(axes.n_kernel_columns == encoding.plain.width, "the axes are for another encoding")
    require_positions("the column of an axis", [axis.column for axis in axes.axes], encoding.width)
    # Of two classes, only the second has cells.
    n_outputs = 1 if predictor.targets.labels and n_scores == 2 else n_scores
    require(predictor.cells.n_outputs == n_outputs, "the cells have another number of outputs")
    if predictor.linear is not None:
        shape = require_array("the linear columns", predictor.linear.columns, (None,), "iu")
        require_array("the linear coefficients", predictor.linear.coef, (n_outputs, *shape))
    if predictor.forecast is not None:
        check_forecast(predictor.forecast, encoding.width, n_scores, n_outputs)


@entry_check(TabularPredictor)
def _linear_columns(predictor: TabularPredictor) -> None:
    if predictor.linear is not None:
        columns = predictor.linear.columns.tolist()
        require_positions("a linear column", columns, predictor.encoding.width)
