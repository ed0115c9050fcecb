"""Pictures of searches, NMF fits and diffusion maps. Needs the extra `plot`.

Each function draws on `ax`, or on a new figure, and returns the axes. Only `embedding` reads rows.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import counted
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import gather
from dask_rff.inputs.opening import open_targets
from dask_rff.maths.draws import draw_rows
from dask_rff.maths.targets import encode
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Data, RowError, dense, finite_numbers
from dask_rff.utils.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["basis", "convergence", "embedding", "spectrum", "validation_curve"]

# With more curves than colours, only the best are told apart.
_MOST_CURVES = 10
_MOST_TICKS = 40


def validation_curve(search: Any, param: str | None = None, *, ax: "Axes | None" = None) -> "Axes":
    """A fitted `GramSearchCV`'s mean squared error against one parameter.

    There is a curve for each setting of the other parameters, with a band of one standard
    deviation over the folds, and a star on the best candidate. `param` is by default the
    parameter with the most values.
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

    ax, values = _axes(ax), results[f"param_{param}"]
    numeric = values.dtype != object
    x = values.data if numeric else np.array([_text(value) for value in values])
    error, spread = -results["mean_test_score"], results["std_test_score"]
    # A band that reaches zero would stretch a logarithmic axis without end.
    lowest = np.maximum(error - spread, error / 10)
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
    ax.set(xlabel=_short(param), ylabel="cross-validated mean squared error", yscale=_scale(error))
    if numeric:
        _numeric_axis(ax, np.unique(values.compressed()))
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small")
    return ax


def convergence(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """A fitted signed NMF's objective after each step."""
    history, ax = _fitted(model, "objective_history_", "SignedNMF"), _axes(ax)
    steps, marker = np.arange(1, len(history) + 1), "o" if len(history) < 30 else ""
    ax.plot(steps, history, marker=marker, label=model.solver)
    ax.set(xlabel="step", ylabel="objective", yscale=_scale(history))
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.legend()
    return ax


def basis(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """A fitted signed NMF's basis as a heat map: a row for each output or class."""
    values, ax = _fitted(model, "basis_", "SignedNMF"), _axes(ax)
    image = ax.imshow(values, aspect="auto", cmap="Blues", vmin=0, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="weight")
    classes = model.gram_.classes
    ax.set(xlabel="component", ylabel="output" if classes is None else "class")
    ax.locator_params(integer=True, min_n_ticks=1)
    if classes is not None:
        shown = np.arange(0, len(classes), -(-len(classes) // _MOST_TICKS))
        ax.set_yticks(shown, [str(label) for label in classes[shown]], parse_math=False)
    return ax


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
    """Two diffusion coordinates of up to `max_points` random rows, coloured by their labels y."""
    k = len(_fitted(model, "eigenvalues_", "DiffusionMap"))
    if len(components) != 2 or not all(component in range(k) for component in components):
        raise ValueError(f"components must be two of the model's {k} modes, got {components}.")
    opened, extension = model._match(X, feature_names)
    dataset = counted(
        Dataset.of(opened) if y is None else Dataset.of(opened, y=open_targets(y)), Runner()
    )
    rows = draw_rows(dataset.X.shape[0], arguments.integer("max_points", max_points), seed=0)
    taken, ax = gather(dataset, rows, Runner()), _axes(ax)
    try:
        points = extension(finite_numbers(taken["X"], "X", extension.names))[:, list(components)]
    except RowError as error:
        raise error.at(f"row {rows[error.row]}") from None
    style: dict[str, Any] = {"s": 12, "alpha": 0.7, "linewidths": 0}
    if y is None:
        ax.scatter(*points.T, **style)
    else:
        classes, codes = encode(dense(taken["y"]).ravel(), None)
        clouds = [ax.scatter(*points[codes == code].T, **style) for code in range(len(classes))]
        for text in ax.legend(clouds, map(str, classes), fontsize="small").get_texts():
            text.set_parse_math(False)
    ax.set(xlabel=f"coordinate {components[0]}", ylabel=f"coordinate {components[1]}")
    return ax


def spectrum(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """The eigenvalues of the modes that a diffusion map kept."""
    values, ax = _fitted(model, "eigenvalues_", "DiffusionMap"), _axes(ax)
    ax.plot(values, marker="o")
    ax.set(xlabel="mode", ylabel="eigenvalue", yscale=_scale(values) if len(values) else "linear")
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    return import_extra("matplotlib.pyplot", "plot", "Plotting").subplots(layout="constrained")[1]


def _fitted(model: Any, attribute: str, kind: str) -> Any:
    check_is_fitted(model)
    if not hasattr(model, attribute):
        raise TypeError(f"This plot needs a {kind} or its classifier, got {model!r}.")
    return getattr(model, attribute)


def _numeric_axis(ax: "Axes", values: Any) -> None:
    if values[0] == 0 and len(values) > 2 and _scale(values[1:]) == "log":
        ax.set_xscale("symlog", linthresh=values[1])
    else:
        ax.set_xscale(_scale(values))
    if ax.get_xscale() == "linear" and values.dtype.kind in "iu":
        ax.locator_params(axis="x", integer=True)


def _scale(values: Any) -> str:
    return "log" if 0 < 10 * values.min() < values.max() else "linear"


def _short(name: str) -> str:
    return name.removeprefix("features__")


def _text(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
