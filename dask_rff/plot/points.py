"""`plot.embedding`: a scatter plot of rows in two columns of a model's `transform`.

Those columns are the coordinates of a diffusion map, or the components of a non-negative matrix
factorisation (NMF). Only a random sample of the rows is read.

N is the number of rows.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from dask_rff.diffusion.transformer import DiffusionMap
from dask_rff.engine.sampling import locating_row_errors
from dask_rff.inputs.columns import split_columns
from dask_rff.inputs.opening import open_targets
from dask_rff.inspection.model_view import ModelView, fitted_model, open_table
from dask_rff.numerics.targets import encode
from dask_rff.plot import canvas
from dask_rff.plot.factors import require_nmf_with_features
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, dense

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import PathCollection

# More distinct integers than this are taken for a quantity, such as age, unless they are the
# model's classes. A heuristic.
_MAX_INTEGER_LABELS = 20
# A legend for more labels than this would fill the figure. A heuristic.
_MAX_LEGEND_LABELS = 60


def embedding(
    model: BaseEstimator,
    X: Data,
    y: Data = None,
    *,
    components: tuple[int, int] = (0, 1),
    max_points: int = 5000,
    feature_names: ArrayLike | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw random rows in two columns of the model's `transform`, coloured by y.

    Parameters
    ----------
    model : fitted diffusion model or NMF
    X : table or array of N×p
    y : N labels or numbers, or the name of a column of X, optional
        Labels get a legend. Fractions, or over 20 distinct numbers that are not the model's
        classes, get a colour bar, with grey for NaN.
    components : pair of int
        The columns of `transform` on the horizontal and the vertical axis.
    max_points : int
        The maximum number of rows that are drawn.
    feature_names : list of p names, optional
        For a diffusion model, the names of the columns of a bare array.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    model = fitted_model(model)
    X, y, _ = split_columns(open_table(model, X), y)
    view = _transform_view(model, X, feature_names)
    is_diffusion = isinstance(model, DiffusionMap)
    n_available = model._n_features_out
    if len(components) != 2 or not all(index in range(n_available) for index in components):
        noun = "modes" if is_diffusion else "components"
        raise ValueError(
            f"components must be two of the model's {n_available} {noun}, got {components}."
        )

    targets = None if y is None else open_targets(y)
    sample, draw = view.sample(arguments.integer("max_points", max_points), seed=0, y=targets)
    rows = sample.rows(draw)
    # An error about a sampled row, or about its label, must give its number in the whole input.
    with locating_row_errors(sample.row_numbers_of(draw)):
        points = view.scores(rows.X)[:, list(components)]
        ax = canvas.axes_or_new(ax)
        if y is None:
            _scatter(ax, points)
        else:
            y_names = sample.dataset.target_names
            title = y_names[0] if y_names else _series_name(y)
            _scatter_by_y(ax, points, dense(rows.y), title, getattr(model, "classes_", ()))

    axis_name = "coordinate" if is_diffusion else "component"
    ax.set(xlabel=f"{axis_name} {components[0]}", ylabel=f"{axis_name} {components[1]}")
    # Diffusion coordinates are tiny, and their leading zeros would crowd the tick labels.
    ax.ticklabel_format(scilimits=(-2, 4))
    return ax


def _transform_view(model: BaseEstimator, X: Data, feature_names: ArrayLike | None) -> ModelView:
    """Return a view of X whose scores are the model's `transform`, even for a classifier."""
    if isinstance(model, DiffusionMap):
        rows, extension = model._open_with_extension(X, feature_names)
        return ModelView(model, rows, extension)
    nmf = require_nmf_with_features(model, plot_takes_diffusion_map=True)
    rows = ModelView.of(nmf, X, feature_names).rows
    return ModelView(nmf, rows, nmf._amounts_predictor().scores)


def _series_name(y: Data) -> object:
    # The name of a Dask array is a key, and means nothing to a reader.
    is_dask_array = hasattr(y, "numblocks")
    return None if is_dask_array else getattr(y, "name", None)


def _scatter(ax: "Axes", points: Array, **colouring: Any) -> "PathCollection":
    """Draw small, translucent markers. `colouring` holds further keywords of `Axes.scatter`."""
    return ax.scatter(points[:, 0], points[:, 1], s=12, alpha=0.7, linewidths=0, **colouring)


def _scatter_by_y(
    ax: "Axes", points: Array, y: Array, title: object, model_classes: Collection[object]
) -> None:
    """Colour the points (n×2) by y: with a colour bar for a quantity, or a legend for labels."""
    if y.size != len(points):
        raise ValueError(f"y has {y.shape[1]} columns, but the colour needs one. Pass one of them.")
    y = y.ravel()
    if _is_quantity(y, model_classes):
        colormap = canvas.import_matplotlib().colormaps["viridis"].with_extremes(bad="0.7")
        markers = _scatter(ax, points, c=y, cmap=colormap, plotnonfinite=True)
        colour_bar = ax.figure.colorbar(markers, ax=ax)
        colour_bar.set_label(str(title or ""), parse_math=False)
        return

    labels, codes = encode(y, None)
    markers_by_label = [
        _scatter(ax, points[codes == code], color=colour)
        for code, colour in enumerate(canvas.distinct_colours(len(labels)))
    ]
    if len(labels) <= _MAX_LEGEND_LABELS:
        canvas.add_legend(ax, markers_by_label, labels, title)


def _is_quantity(y: Array, model_classes: Collection[object]) -> bool:
    """Whether y measures something, rather than labelling groups."""
    if y.dtype.kind not in "iuf":
        return False
    distinct_values = np.unique(y).tolist()
    if set(distinct_values) <= set(model_classes):
        return False
    has_fractions = bool((y != np.round(y)).any())
    return has_fractions or len(distinct_values) > _MAX_INTEGER_LABELS
