"""What a fitted self-tuning model reports: its grids, its layers and a notebook's table.

`base.py` calls these. `cells/predictor.py` defines grids and their cells, and `cells/axes.py` their
axes. A model from a file of format 2 has no trees or grids, and so has a plain `Predictor`.
"""

import numpy as np
import pandas as pd

from dask_rff.fit.predictor import Predictor
from dask_rff.tabular.predictor import TabularPredictor
from dask_rff.tabular.regions.predictor import size_in_bytes
from dask_rff.tabular.target_transform import ValidationReport
from dask_rff.utils.arrays import Array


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
