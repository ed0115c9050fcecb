"""`feature_importances_` of a self-tuning model: permutation importance on a few sampled rows.

A column's importance is the mean change in the scores when it is permuted. y is not used.
`base.py` reports it, and `regions/start.py` cuts along the most important columns.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dask_rff.engine.rows import Rows
from dask_rff.fit.permutation import PermutationSums, Rescorer
from dask_rff.tabular.predictor import TabularPredictor
from dask_rff.tabular.regions.predictor import KernelLayer
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.utils.arrays import Array

# Importances get about a second of arithmetic, and less if under ten seconds of the limit are left.
_OPERATIONS = 1e10
_SECONDS_FOR_ALL_OPERATIONS = 10
_MIN_ROWS = 30
# Rough costs of scoring one row, in operations: per landmark, excluding its distance, and per cell.
_OPERATIONS_PER_LANDMARK = 100
_OPERATIONS_PER_LOOKUP = 500
# However late it is, this many columns are permuted.
_MIN_COLUMNS = 30


def importance_shares(
    predictor: TabularPredictor, length_scales: Array, X: Array, budget: TimeBudget
) -> Array:
    """Return each input column's share of the importance, on some of these encoded rows.

    The columns that the model seems to use most come first. Any that time leaves out get 0.
    """
    input_of_column = np.array([position for position, _ in predictor.encoding.sources])
    n_inputs = len(predictor.encoding.columns)
    usage = np.bincount(input_of_column, _usage(predictor, length_scales), n_inputs)
    turn_of_input = np.argsort(-usage, kind="stable").argsort()

    allowed = _OPERATIONS * min(budget.seconds_left / _SECONDS_FOR_ALL_OPERATIONS, 1)
    # A row is scored once for each input, so a wide table can afford only a few rows.
    affordable_rows = allowed / _operations_per_row(predictor) / len(np.unique(input_of_column))
    X = X[: int(max(affordable_rows, _MIN_ROWS))]
    sum_changes = _RebinningSums(
        predictor.scores,
        X,
        turn_of_input[input_of_column],
        n_inputs,
        seed=0,
        predictor=predictor,
        has_time=lambda: budget.allows(0, "the importances"),
    )
    totals = sum_changes(Rows(X))[turn_of_input]
    return totals / (totals.sum() or 1.0)


def _usage(predictor: TabularPredictor, length_scales: Array) -> Array:
    """Return each encoded column's share of the kernel's distance, plus its share of the splits."""
    usage = np.zeros(predictor.encoding.width)
    usage[: len(length_scales)] = length_scales**-2 / np.sum(length_scales**-2)
    cells = predictor.cells
    column_of_axis = np.array([axis.column for axis in cells.axes.axes])
    for forest in cells.forests:
        # The nodes of a tree's first two levels.
        columns = column_of_axis[forest[:, 1:4, 0].ravel()]
        usage += np.bincount(columns, minlength=len(usage)) / (3 * cells.n_trees)
    return usage


def _operations_per_row(predictor: TabularPredictor) -> float:
    n_lookups = predictor.cells.n_trees + len(predictor.cells.grids)
    n_landmarks = predictor.coef.shape[1]
    for layer in () if predictor.layers is None else predictor.layers.layers:
        if isinstance(layer, KernelLayer):
            n_landmarks += layer.coef.shape[2]
        else:
            # A round has a tree, and at most one grid.
            n_lookups += 2 * layer.forests.shape[1] * (layer.n_regions if layer.is_pooled else 1)
    kernel_operations = n_landmarks * (2 * predictor.encoding.width + _OPERATIONS_PER_LANDMARK)
    return kernel_operations + _OPERATIONS_PER_LOOKUP * n_lookups


@dataclass(frozen=True, eq=False)
class _RebinningSums(PermutationSums):
    """Bins only the permuted columns again, or the time would grow with the square of the width."""

    predictor: TabularPredictor
    has_time: Callable[[], bool]

    def is_wanted(self, position: int) -> bool:
        return position < _MIN_COLUMNS or self.has_time()

    def rescorer(self, X: Array) -> Rescorer:
        axes = self.predictor.cells.axes
        binned = axes(X)
        axes_of_column = defaultdict(list)
        for number, axis in enumerate(axes.axes):
            axes_of_column[axis.column].append(number)

        def rescore(rows: Array, columns: Array, old_values: Array, new_values: Array) -> Array:
            edited = X[rows]
            edited[:, columns] = new_values
            changed = [number for column in columns for number in axes_of_column[column]]
            edited_bins = axes.rebinned(edited, binned[:, rows], changed)
            return self.predictor.scores(edited, edited_bins)

        return rescore
