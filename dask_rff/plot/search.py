"""The picture of a search."""

from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from dask_rff.plot import canvas
from dask_rff.utils import arguments

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# With more curves than colours, only the best are told apart.
_MOST_CURVES = 10
# By `scoring`: what is drawn, and the score of a model without error.
_MEASURES = {
    None: ("mean squared error", 0.0),
    "neg_mean_squared_error": ("mean squared error", 0.0),
    "neg_mean_absolute_error": ("mean absolute error", 0.0),
    "accuracy": ("error rate", 1.0),
}


def validation_curve(search: Any, param: str | None = None, *, ax: "Axes | None" = None) -> "Axes":
    """A fitted `GramSearchCV`'s error, by its `scoring`, against one parameter.

    There is a curve for each setting of the other parameters, with a band of one standard
    deviation over the folds, and a star on the best candidate. Accuracy is drawn as the share of
    wrong labels, so lower is always better.

    Parameters
    ----------
    search : fitted `GramSearchCV`
    param : str, optional
        By default the parameter with the most values.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    check_is_fitted(search)
    results = search.cv_results_
    names = sorted({name for params in results["params"] for name in params})
    if param is None and names:
        param = max(names, key=lambda name: len({params.get(name) for params in results["params"]}))
    param = arguments.choice("param", param, names)
    curves: dict[str, list[int]] = {}
    for index in np.argsort(results["rank_test_score"], kind="stable"):
        params = results["params"][index]
        if param in params:
            others = (f"{_short(name)}={_text(params[name])}" for name in params if name != param)
            curves.setdefault(", ".join(others), []).append(index)

    ax, values = canvas.axes(ax), results[f"param_{param}"]
    numeric = values.dtype != object
    x = values.data if numeric else np.array([_text(value) for value in values])
    measure, perfect_score = (
        ("loss", 0.0) if callable(search.scoring) else _MEASURES[search.scoring]
    )
    error, spread = perfect_score - results["mean_test_score"], results["std_test_score"]
    # A band that reaches zero would stretch a logarithmic axis without end.
    lowest = np.maximum(error - spread, error / 10 if error.min() >= 0 else -np.inf)
    for place, (label, members) in enumerate(curves.items()):
        points = sorted(members, key=x.__getitem__) if numeric else sorted(members)
        if place >= _MOST_CURVES:
            ax.plot(x[points], error[points], color="0.8", linewidth=0.8, zorder=1)
            continue
        (line,) = ax.plot(x[points], error[points], marker=".", label=label)
        band = x[points], lowest[points], (error + spread)[points]
        ax.fill_between(*band, color=line.get_color(), alpha=0.15, linewidth=0)
    if param in search.best_params_:
        best = [search.best_index_]
        ax.plot(x[best], error[best], "k*", markersize=12, label="best")
    ax.set(
        xlabel=_short(param),
        ylabel=f"cross-validated {measure}",
        yscale=canvas.scale(error),
    )
    if numeric:
        _numeric_axis(ax, np.unique(values.compressed()))
    if ax.get_legend_handles_labels()[0]:
        canvas.legend(ax, *ax.get_legend_handles_labels())
    return ax


def _numeric_axis(ax: "Axes", values: Any) -> None:
    if values[0] == 0 and len(values) > 2 and canvas.scale(values[1:]) == "log":
        ax.set_xscale("symlog", linthresh=values[1])
    else:
        ax.set_xscale(canvas.scale(values))
    if ax.get_xscale() == "linear" and values.dtype.kind in "iu":
        ax.locator_params(axis="x", integer=True)


def _short(name: str) -> str:
    return name.removeprefix("features__")


def _text(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
