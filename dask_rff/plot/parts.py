"""`plot.parts`: a map of each part of a factorisation, over two coordinates such as a slide's.

A *part* is one component of a non-negative matrix factorisation (NMF) of Y, such as a cell type in
counts of genes. Its *amount* in a row is that row's entry in the model's `transform`.
"""

import math
from typing import TYPE_CHECKING

import numpy as np
from sklearn.base import BaseEstimator

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import RowDraw, draw_sample
from dask_rff.factors.estimators.base import FactorModel
from dask_rff.factors.estimators.inputs import split_batch
from dask_rff.factors.estimators.nmf import NMF
from dask_rff.factors.estimators.signed_nmf import SignedNMF
from dask_rff.inputs.annotated import covariates_of
from dask_rff.inputs.opening import Input, open_input, open_targets
from dask_rff.plot import canvas
from dask_rff.plot.factors import require_any_nmf
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, dense

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# More panels start a new row of the figure.
_MAX_PANELS_PER_ROW = 3
# The size of a panel with its colour bar, in inches.
_PANEL_WIDTH = 3.6
_PANEL_HEIGHT = 3
# The markers of a panel share this area, in square points, which is about that of the panel.
_TOTAL_MARKER_AREA = 4e4
# No marker is larger than Matplotlib's default, in square points.
_MAX_MARKER_AREA = 36
# How many of a part's top features its title names.
_N_FEATURES_IN_TITLE = 3


def parts(
    model: BaseEstimator, X: Data, Y: Data = None, *, batch: Data = None, max_points: int = 20_000
) -> "list[Axes]":
    """Draw a panel for each part: random rows at X's first two columns, coloured by its amount.

    Parameters
    ----------
    model : fitted `NMF`, `KernelNMF` or `SignedNMF`
    X : table or array of N×p, or a key of `obsm` if Y is an AnnData
    Y : array of N×P or AnnData, optional
        `NMF` needs it, and `KernelNMF` uses it as `transform(X, Y)` does.
    batch : N labels, or the name of a column of Y's obs, optional
        As for `transform`. Slides have coordinates of their own, so draw one at a time.
    max_points : int
        The maximum number of rows that are drawn.

    Returns
    -------
    list of matplotlib.axes.Axes
        Each is titled with its part's top features.
    """
    model = require_any_nmf(model)
    if Y is None and isinstance(model, NMF):
        raise TypeError("An NMF finds its amounts from Y, so pass that too.")
    points, amounts = _sample_amounts(model, X, Y, batch, max_points)
    top_features = model.top_features(_N_FEATURES_IN_TITLE)

    n_columns = min(model.rank_, _MAX_PANELS_PER_ROW)
    n_rows = math.ceil(model.rank_ / n_columns)
    figure = canvas.import_matplotlib("matplotlib.pyplot").figure(
        figsize=(_PANEL_WIDTH * n_columns, _PANEL_HEIGHT * n_rows), layout="constrained"
    )
    marker_area = min(_MAX_MARKER_AREA, _TOTAL_MARKER_AREA / len(points))
    panels = []
    for part, part_amounts in enumerate(amounts.T):
        ax = figure.add_subplot(n_rows, n_columns, part + 1, xticks=[], yticks=[])
        markers = ax.scatter(
            points[:, 0], points[:, 1], c=part_amounts, s=marker_area, linewidths=0
        )
        figure.colorbar(markers, ax=ax)
        feature_names = canvas.shorten(", ".join(map(str, top_features[part])))
        ax.set_title(f"{part}: {feature_names}", parse_math=False, fontsize="small")
        panels.append(ax)
    return panels


def _sample_amounts(
    model: NMF | FactorModel, X: Data, Y: Data, batch: Data, max_points: int
) -> tuple[Array, Array]:
    """Return the two coordinates (n×2) and the amounts (n×rank) of up to `max_points` rows."""
    covariates = open_input(covariates_of(X, Y))
    if covariates.values.shape[1] < 2:
        raise ValueError("X has one column, but the plot needs two coordinates.")
    # The amounts of a `SignedNMF` follow from X alone.
    uses_y = Y is not None and not isinstance(model, SignedNMF)
    targets = {"y": open_targets(Y)} if uses_y else {}
    draw = RowDraw(arguments.integer("max_points", max_points), seed=0, names=("X", "y"))
    sample = draw_sample(Dataset.of(covariates, None, **targets), [draw], Runner())
    rows = sample.rows(draw)
    options: dict[str, Data] = {}
    if batch is not None:
        _, labels = split_batch(Y, batch)
        options["batch"] = np.asarray(labels)[sample.row_numbers_of(draw)]

    sampled_x = Input(rows.X, covariates.columns)
    if not uses_y:
        amounts = model.transform(sampled_x, **options)
    elif isinstance(model, NMF):
        amounts = model.transform(Input(rows.y, targets["y"].columns), **options)
    else:
        amounts = model.transform(sampled_x, Input(rows.y, targets["y"].columns), **options)
    # Under `set_output`, the amounts are a frame.
    return dense(rows.X[:, :2]), np.asarray(amounts)
