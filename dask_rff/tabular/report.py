"""What a fitted self-tuning model reports: importances, grids, layers and a notebook's table.

`base.py` calls these. `cells/predictor.py` defines grids and their cells, and `cells/axes.py` their
axes. A model from a file of format 2 has no trees or grids, and so has a plain `Predictor`.
"""

import numpy as np
import pandas as pd

from dask_rff.engine.rows import Rows
from dask_rff.fit.permutation import PermutationSums
from dask_rff.fit.predictor import Predictor
from dask_rff.tabular.predictor import TabularPredictor
from dask_rff.tabular.regions.predictor import KernelLayer, size_in_bytes
from dask_rff.tabular.target_transform import ValidationReport
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.utils.arrays import Array

# Importances get about a second of arithmetic, and less if under ten seconds of the limit are left.
_IMPORTANCE_OPERATIONS = 1e10
_SECONDS_FOR_FULL_IMPORTANCE = 10
_MIN_IMPORTANCE_ROWS = 30
# Rough costs of scoring one row, in operations: per landmark, excluding its distance, and per cell.
_OPERATIONS_PER_LANDMARK = 100
_OPERATIONS_PER_LOOKUP = 500


def importance_shares(
    predictor: TabularPredictor, X: Array, n_inputs: int, budget: TimeBudget
) -> Array:
    """Return each input column's share of the importance, on some of these encoded rows.

    A column's importance is the mean change in the scores when it is permuted. y is not used.
    """
    input_of_column = np.array([position for position, _ in predictor.encoding.sources])
    n_lookups = predictor.cells.n_trees + len(predictor.cells.grids)
    n_landmarks = predictor.coef.shape[1]
    for layer in () if predictor.layers is None else predictor.layers.layers:
        if isinstance(layer, KernelLayer):
            n_landmarks += layer.coef.shape[2]
        else:
            # A round has a tree, and at most one grid.
            n_lookups += 2 * layer.forests.shape[1] * (layer.n_regions if layer.is_pooled else 1)
    kernel_operations = n_landmarks * (2 * X.shape[1] + _OPERATIONS_PER_LANDMARK)
    operations_per_score = kernel_operations + _OPERATIONS_PER_LOOKUP * n_lookups
    allowed = _IMPORTANCE_OPERATIONS * min(budget.seconds_left / _SECONDS_FOR_FULL_IMPORTANCE, 1)
    # A row is scored once for each input, so a wide table can afford only a few rows.
    affordable_rows = allowed / operations_per_score / len(np.unique(input_of_column))
    X = X[: int(max(affordable_rows, _MIN_IMPORTANCE_ROWS))]
    sum_changes = PermutationSums(predictor.scores, X, input_of_column, n_inputs, seed=0)
    totals = sum_changes(Rows(X))
    return totals / (totals.sum() or 1.0)


def grid_table(predictor: Predictor, input_names: pd.Index) -> pd.DataFrame:
    """Return `grids_`: the cells and the share of the gain, for each set of crossed columns."""
    if not (isinstance(predictor, TabularPredictor) and predictor.cells.grids):
        return pd.DataFrame(columns=["columns", "cells", "share"])
    cells = predictor.cells
    axis_labels = []
    for axis in cells.axes.axes:
        position, suffix = predictor.encoding.sources[axis.column]
        suffix = "" if suffix in (":level", ":value") else suffix
        axis_labels.append(f"{input_names[position]}{suffix}")
    grid_labels = [
        " × ".join(dict.fromkeys(axis_labels[axis] for axis, _, _ in grid)) for grid in cells.grids
    ]
    shares = np.array(cells.gains) / (sum(cells.gains) or 1.0)
    table = pd.DataFrame({"columns": grid_labels, "cells": cells.sizes, "share": shares})
    table = table.groupby("columns", as_index=False).sum()
    return table.sort_values("share", ascending=False, ignore_index=True)


def layer_table(predictor: Predictor) -> pd.DataFrame:
    """Return `layers_`: the kind, the regions and the bytes of each layer."""
    layers = predictor.layers if isinstance(predictor, TabularPredictor) else None
    rows = [
        (layer.kind, layer.n_regions, size_in_bytes(layer))
        for layer in (() if layers is None else layers.layers)
    ]
    return pd.DataFrame(rows, columns=["kind", "regions", "bytes"])


def summary_facts(
    predictor: Predictor,
    encoder_report: pd.DataFrame,
    importances: Array,
    validation: ValidationReport,
) -> dict[str, str]:
    """Return the rows of the table that a notebook shows. Long lists are cut short."""
    names = encoder_report.index
    n_landmarks = predictor.feature_map.n_components
    trees_and_grids = "none"
    if isinstance(predictor, TabularPredictor):
        cells = predictor.cells
        trees_and_grids = f"{cells.n_trees:,} trees and {len(cells.grids):,} grids"
    layer_counts = layer_table(predictor)["kind"].value_counts().items()
    dropped = names[encoder_report["kind"] == "dropped"]
    leading = [f"{names[i]} ({importances[i]:.0%})" for i in np.argsort(-importances)[:8]]
    score = (
        f"{_listed(validation['score'])} on {validation['n_rows']:,} held-out rows, "
        f"beside {_listed(validation['constant'])} for a constant"
    )
    return {
        validation["metric"]: score,
        "smooth part": f"{n_landmarks:,} landmarks of a Matérn 3/2 kernel",
        "sparse part": trees_and_grids,
        "grids that matter": ", ".join(grid_table(predictor, names)["columns"][:5]) or "none",
        "regional layers": ", ".join(f"{n} of {kind}" for kind, n in layer_counts) or "none",
        "columns": f"{len(names):,}, encoded as {encoder_report['width'].sum():,}",
        "dropped": ", ".join(map(str, dropped[:20])) or "none",
        "most important": ", ".join(leading),
    }


def _listed(scores: float | list[float]) -> str:
    """Return the first targets' scores. They may have different units, so they have no mean."""
    values = np.atleast_1d(scores)
    text = ", ".join(f"{value:.4g}" for value in values[:8])
    return text if len(values) <= 8 else f"{text}, …"
