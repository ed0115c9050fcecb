"""Pictures of how any fitted model depends on the columns of X."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from dask_rff.encoding import cells
from dask_rff.inputs.grammar.levels import tidied
from dask_rff.inputs.grammar.spelling import Spelling
from dask_rff.inputs.raw import RawRows
from dask_rff.inspection.contributions import named_contributions
from dask_rff.inspection.importance import View, named_importance
from dask_rff.plot import canvas
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Names, dense
from dask_rff.utils.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID_POINTS = 40
_MOST_LEVELS = _PERIODS = 20
_MOST_CURVES = 10


def importances(
    source: Any, X: Data = None, *, names: Any = None, top: int = 20, ax: "Axes | None" = None
) -> "Axes":
    """The most important columns as bars, with the largest at the top.

    Parameters
    ----------
    source : array or Series of p values, or a fitted model
        The result of `importance`; a model, whose importance on X is measured; or, without X, a
        model that has `feature_importances_`.
    X : table or array of N×p, optional
    names : list of p names, optional
        By default those of X, of the model or of the Series.
    top : int
        The most bars.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from dask_rff import plot
    >>> ax = plot.importances([0.1, 0.7], names=["age", "dose"], ax=Figure().subplots())
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['dose', 'age']
    """
    top = arguments.integer("top", top)
    values, own = _importances(source, X)
    names = list(next(n for n in (names, own, range(len(values))) if n is not None))
    if len(names) != len(values):
        raise ValueError(f"There are {len(names)} names for {len(values)} columns. Name each once.")
    order, ax = np.argsort(-values, kind="stable")[:top], canvas.axes(ax)
    ax.barh(np.arange(len(order)), values[order])
    canvas.name_ticks(ax.yaxis, [names[index] for index in order], most=top)
    ax.set(xlabel="importance: mean change of the scores", ylim=(len(order) - 0.4, -0.6))
    return ax


def _importances(source: Any, X: Data) -> tuple[Array, Any]:
    if not hasattr(source, "fit"):
        index = source.index if isinstance(source, pd.Series) else getattr(X, "columns", None)
        return arguments.finite_array("source", source, (None,)), index
    values = getattr(source, "feature_importances_", None)
    if X is not None:
        values, names = named_importance(source, X)
    elif values is None:
        raise TypeError(f"{type(source).__name__} has no feature_importances_. Pass the rows as X.")
    else:
        names = None
    return values, names or getattr(source, "feature_names_in_", None)


def effect(
    model: Any, X: Data, column: str | int, *, max_rows: int = 1000, ax: "Axes | None" = None
) -> "Axes":
    """The model's mean result when one column takes each of its values (partial dependence).

    The result is a regressor's prediction, a classifier's probabilities (or its scores, if it has
    none), or a diffusion map's coordinates. Of more than ten, those that vary most are drawn. A
    number takes up to 40 of its values from the 1st to the 99th percentile, and text its 20 most
    frequent. Many dates are grouped in 20 periods, over which weekdays and hours average out. The
    other columns keep their values, however unlikely the combination is.

    Parameters
    ----------
    model : fitted model or search of this library
    X : table or array of N×p
    column : str or int
        A name, or the position of a column among those that the model uses.
    max_rows : int
        The number of random rows over which the mean is taken.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import numpy as np
    >>> from matplotlib.figure import Figure
    >>> from dask_rff import IdentityFeatures, KernelRidge, plot
    >>> X = np.array([[0.0, 1.0], [1.0, 0.0], [2.0, 2.0]])
    >>> model = KernelRidge(IdentityFeatures(), alpha=0).fit(X, X @ [3, 1])
    >>> plot.effect(model, X, 0, ax=Figure().subplots()).lines[0].get_ydata().round(6)
    array([1., 4., 7.])
    """
    view = View.of(model, X)
    position = _position(column, view.rows.names, view.rows.values.shape[1])
    sample, draw = view.sample(arguments.integer("max_rows", max_rows), 0)
    # This names the row of any bad value.
    sample.rows(draw)
    frame = _as_frame(view, sample.values["X"])
    grid, donors = _grid(view, frame.iloc[:, position], position)
    (quantity, function, names), means = _result(view.model), []
    values = frame.iloc[:, position].array.copy()
    for donor in donors:
        frame.isetitem(position, values[np.resize(donor, len(frame))])
        means.append(np.atleast_1d(function(frame).mean(axis=0)))
    ax = canvas.axes(ax)
    _draw(ax, grid, np.array(means), quantity, names)
    name = view.rows.names[position] if view.rows.names else f"column {position}"
    ax.set_xlabel(canvas.shortened(name), parse_math=False)
    return ax


def _position(column: str | int, names: Names, width: int) -> int:
    if isinstance(column, str) and names and column in names:
        return names.index(column)
    if isinstance(column, int | np.integer) and 0 <= column < width:
        return int(column)
    named = f", or a name such as {list(names[:5])}" if names else ""
    raise ValueError(f"column must be a position below {width}{named}; got {column!r}.")


def _as_frame(view: View, rows: Any) -> pd.DataFrame:
    if view.rows.encoding is None:
        return pd.DataFrame(dense(rows).astype(float), columns=view.rows.names)
    columns = [column.to_pandas(integer_object_nulls=True) for column in RawRows.of(rows).columns]
    return pd.concat(columns, axis=1, keys=view.rows.names or range(len(columns)))


def _grid(view: View, values: pd.Series, position: int) -> tuple[Array, Any]:
    """Return the points to try, as numbers, dates or text, and the rows whose values make each."""
    [column], label = RawRows.of(values.to_frame()).columns, repr(values.name)
    learnt = view.model._encoding and view.model._encoding.columns[position]
    kind = learnt.kind if learnt else "number"
    if kind == "dropped":
        raise ValueError(f"Column {label} has no effect: it was dropped as {learnt.reason}.")
    if kind == "categories":
        texts, codes = cells.read_levels(column)
        levels = np.array([text or "(missing)" for text in tidied(texts).to_pylist()], object)
        found, rows, counts = np.unique(levels[codes], return_index=True, return_counts=True)
        kept = np.argsort(-counts, kind="stable")[:_MOST_LEVELS]
        return found[kept], rows[kept]
    is_date = kind == "date"
    spelling = learnt.spelling if learnt else Spelling("number")
    x = (
        cells.read_dates(column, label, spelling)[0]
        if is_date
        else cells.read_numbers(column, label, spelling)
    )
    if len(present := np.argsort(x)[: np.count_nonzero(~np.isnan(x))]) == 0:
        raise ValueError(f"Column {label} has no value in the sampled rows. Raise max_rows.")
    if is_date and len(np.unique(x[present])) > _GRID_POINTS:
        periods = np.array_split(present, _PERIODS)
        return _dates(np.array([x[rows].mean() for rows in periods])), periods
    rows = present[np.rint(np.linspace(0.01, 0.99, _GRID_POINTS) * (len(present) - 1)).astype(int)]
    grid, first = np.unique(x[rows], return_index=True)
    return (_dates(grid) if is_date else grid), rows[first]


def _dates(seconds: Array) -> Array:
    return (seconds * 1e3).astype("datetime64[ms]")


def _result(model: Any) -> tuple[str, Any, Any]:
    """Return what is averaged, the method that gives it, and the names of its columns if any."""
    if hasattr(model, "predict_proba"):
        return "probability", model.predict_proba, model.classes_
    if hasattr(model, "classes_"):
        return "score", model.decision_function, model.classes_
    if hasattr(model, "predict"):
        return "prediction", model.predict, model._predictor.targets.names
    return "coordinate", lambda frame: np.asarray(model.transform(frame)), None


def _draw(ax: "Axes", grid: Array, means: Array, quantity: str, names: Any) -> None:
    if quantity in ("probability", "score") and len(names) == 2:
        # The first of two classes only mirrors the second.
        means, names = means[:, -1:], names[-1:]
    shown = np.sort(np.argsort(-np.ptp(means, axis=0), kind="stable")[:_MOST_CURVES])
    if grid.dtype == object:
        lines = ax.plot(means[:, shown], "o")
        canvas.name_ticks(ax.xaxis, list(grid), rotation=45, ha="right", rotation_mode="anchor")
        ax.grid(axis="x", color="0.9")
    else:
        lines = ax.plot(grid, means[:, shown], marker=".")
    if grid.dtype.kind == "M":
        dates = import_extra("matplotlib.dates", "plot", "Plotting")
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ax.xaxis.get_major_locator()))
    if means.shape[1] > 1:
        canvas.legend(ax, lines, shown.tolist() if names is None else [names[i] for i in shown])
    subject = f" of {canvas.shortened(names[0])}" if names is not None and len(names) == 1 else ""
    ax.set_ylabel(f"mean {quantity}{subject}", parse_math=False)


def contributions(
    model: Any, X: Data, row: int = 0, *, output: int = 0, ax: "Axes | None" = None
) -> "Axes":
    """The largest of one row's `contributions`, as bars.

    Parameters
    ----------
    model : fitted model or search of this library
    X : table, path or array of N×p, or one row as a dict or a Series
    row : int
        The row's position in X.
    output : int
        Which output or class to explain, if there are several.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    shares, names = named_contributions(model, X, arguments.integer("row", row, minimum=0))
    values, ax = shares[0].reshape(shares.shape[1], -1)[:, output], canvas.axes(ax)
    shown = np.argsort(-np.abs(values), kind="stable")[:20][::-1]
    ax.barh(range(len(shown)), values[shown], color=np.where(values[shown] < 0, "C3", "C0"))
    canvas.name_ticks(ax.yaxis, [i if names is None else names[i] for i in shown])
    ax.axvline(0, color="0.3", linewidth=1)
    ax.set(xlabel="contribution to the score")
    return ax
