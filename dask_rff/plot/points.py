"""Rows as points, in two diffusion coordinates or two components of an NMF."""

from typing import TYPE_CHECKING, Any

import numpy as np

from dask_rff.diffusion.transformer import DiffusionMap
from dask_rff.engine.sampling import placing_errors
from dask_rff.inputs.columns import split_columns
from dask_rff.inputs.opening import open_targets
from dask_rff.inspection.importance import View, fitted_model, table_for
from dask_rff.numerics.targets import encode
from dask_rff.plot import canvas
from dask_rff.plot.factors import factors
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, dense
from dask_rff.utils.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# More whole numbers than this are a quantity, such as age, unless they are the model's classes.
_MOST_NUMBERED_LABELS = 20
# A legend for more labels than this would fill the figure.
_MOST_LABELS = 60
_STYLE: dict[str, Any] = {"s": 12, "alpha": 0.7, "linewidths": 0}


def embedding(
    model: Any,
    X: Data,
    y: Data = None,
    *,
    components: tuple[int, int] = (0, 1),
    max_points: int = 5000,
    feature_names: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Random rows in two columns of the model's `transform`, coloured by y.

    Parameters
    ----------
    model : fitted diffusion model or NMF
    X : table or array of N×p
    y : N labels or numbers, or the name of a column of X, optional
        Labels get a legend. Fractions, or over 20 distinct numbers that are not the model's
        classes, get a colour bar, with grey for NaN.
    components : pair of int
    max_points : int
    feature_names : list of p names, optional
        For a diffusion model, the names of the columns of a bare array.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    X, y, _ = split_columns(table_for(model := fitted_model(model), X), y)
    view, (kind, label) = _view(model, X, feature_names)
    k = view.model._n_features_out
    if len(components) != 2 or not all(component in range(k) for component in components):
        raise ValueError(f"components must be two of the model's {k} {kind}, got {components}.")
    others = {} if y is None else {"y": open_targets(y)}
    sample, draw = view.sample(arguments.integer("max_points", max_points), 0, **others)
    rows, dataset = sample.rows(draw), sample.dataset
    with placing_errors(sample.numbers_of(draw)):
        points, ax = view.scores(rows.X)[:, list(components)], canvas.axes(ax)
        if y is None:
            ax.scatter(*points.T, **_STYLE)
        else:
            title = dataset.outputs[0] if dataset.outputs else _series_name(y)
            _scatter(ax, points, dense(rows.y), title, getattr(view.model, "classes_", ()))
    ax.set(xlabel=f"{label} {components[0]}", ylabel=f"{label} {components[1]}")
    ax.ticklabel_format(scilimits=(-2, 4))
    return ax


def _view(model: Any, X: Data, feature_names: Any) -> tuple[View, tuple[str, str]]:
    """Return the rows with `transform` as their scores, and what its columns are called."""
    if isinstance(model, DiffusionMap):
        rows, extension = model._match(X, feature_names)
        return View(model, rows, extension), ("modes", "coordinate")
    rows = View.of(factors(model, "DiffusionMap, "), X, feature_names).rows
    return View(model, rows, model._components().scores), ("components", "component")


def _series_name(y: Data) -> Any:
    # The name of a Dask array is a key, and means nothing to a reader.
    return None if hasattr(y, "numblocks") else getattr(y, "name", None)


def _scatter(ax: "Axes", points: Array, y: Array, title: Any, known: Any) -> None:
    if y.size != len(points):
        raise ValueError(f"y has {y.shape[1]} columns, but the colour needs one. Pass one of them.")
    if _is_quantity(y := y.ravel(), known):
        cmap = import_extra("matplotlib", "plot", "Plotting").colormaps["viridis"]
        grey = cmap.with_extremes(bad="0.7")
        cloud = ax.scatter(points[:, 0], points[:, 1], c=y, cmap=grey, plotnonfinite=True, **_STYLE)
        ax.figure.colorbar(cloud, ax=ax).set_label(str(title or ""), parse_math=False)
        return
    classes, codes = encode(y, None)
    clouds = [
        ax.scatter(*points[codes == code].T, color=colour, **_STYLE)
        for code, colour in enumerate(canvas.colours(len(classes)))
    ]
    if len(classes) <= _MOST_LABELS:
        canvas.legend(ax, clouds, classes, title)


def _is_quantity(y: Array, classes: Any) -> bool:
    if y.dtype.kind not in "iuf" or set(distinct := np.unique(y).tolist()) <= set(classes):
        return False
    return len(distinct) > _MOST_NUMBERED_LABELS or bool((y != np.round(y)).any())
