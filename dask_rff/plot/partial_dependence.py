"""`plot.effect`: the partial dependence (Friedman 2001) of a model's result on one column of X.

For each point of a grid, the column is overwritten in a sample of rows, and the model's results
are averaged. The new values are copied from *donor* rows of the same sample. So they are always in
the form that the model expects, be that a number, a date or a text such as "$2,104.50".

N is the number of rows.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import BaseEstimator

from dask_rff.encoding import column_values as cells
from dask_rff.encoding.columns import DroppedColumn
from dask_rff.inputs.grammar.categories import normalize
from dask_rff.inputs.grammar.column_format import ColumnFormat
from dask_rff.inputs.raw import RawRows
from dask_rff.inspection.model_view import ModelView
from dask_rff.plot import canvas
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, Matrix, Names, dense

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The grid of a numeric column has up to this many quantiles, enough for a smooth curve.
_N_QUANTILES = 40
# This fraction of the values is left off each end of the grid, so that outliers do not stretch it.
_TAIL_FRACTION = 0.01
# The labels of this many categories fit along the axis.
_MAX_CATEGORIES = 20
# Many dates are grouped into this many periods, within which weekdays and hours average out.
_N_PERIODS = 20
# How many of the columns an error names.
_N_NAMES_IN_MESSAGE = 5


class _Grid(NamedTuple):
    """The values that a column is given."""

    # Where they are drawn: numbers, datetime64 or, for categories, text in an array of objects.
    points: Array
    # For each point, the position of the sampled row that has its value. For a period of dates,
    # it is the positions of all the rows in that period.
    donors: Array | list[Array]


class _Response(NamedTuple):
    """The result of the model that is averaged."""

    # Its name on the vertical axis.
    quantity: str
    predict: Callable[[pd.DataFrame], Array]
    # The names of its outputs or classes, if it has any.
    names: Sequence[object] | None


def effect(
    model: BaseEstimator,
    X: Data,
    column: str | int,
    *,
    max_rows: int = 1000,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the partial dependence: the model's mean result as one column takes each of its values.

    The result is a regressor's prediction, a classifier's probabilities (or its scores, if it has
    none), or a diffusion map's coordinates. Of more than ten curves, those that vary most are
    drawn.

    A numeric column takes up to 40 of its values, from the 1st to the 99th percentile, and a
    categorical one its 20 most frequent. Many dates are grouped in 20 periods, over which weekdays
    and hours average out. The other columns keep their values, however unlikely the combination.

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
    view = ModelView.of(model, X)
    names = view.rows.names
    position = _column_position(column, names, view.n_inputs)
    sample, draw = view.sample(arguments.integer("max_rows", max_rows), seed=0)
    # This checks the rows, so that an error gives the number in X of the row with a bad value.
    sample.rows(draw)
    frame = _as_frame(view, sample.values["X"])

    grid = _make_grid(view, frame.iloc[:, position], position)
    response = _choose_response(view.model)
    original_values = frame.iloc[:, position].array.copy()
    means = []
    for donors in grid.donors:
        # Several donors take turns down the rows.
        frame.isetitem(position, original_values[np.resize(donors, len(frame))])
        means.append(np.atleast_1d(response.predict(frame).mean(axis=0)))

    ax = canvas.axes_or_new(ax)
    _draw_curves(ax, grid.points, np.array(means), response)
    label = names[position] if names else f"column {position}"
    ax.set_xlabel(canvas.shorten(label), parse_math=False)
    return ax


def _column_position(column: str | int, names: Names, n_columns: int) -> int:
    """Return the position of a column that the user gave by name or by position."""
    if isinstance(column, str) and names and column in names:
        return names.index(column)
    if isinstance(column, int | np.integer) and 0 <= column < n_columns:
        return int(column)
    alternative = f", or a name such as {list(names[:_N_NAMES_IN_MESSAGE])}" if names else ""
    raise ValueError(f"column must be a position below {n_columns}{alternative}; got {column!r}.")


def _as_frame(view: ModelView, raw_rows: Matrix) -> pd.DataFrame:
    """Return sampled rows, before any encoding, as a frame that the model can predict from."""
    if view.encoding is None:
        return pd.DataFrame(dense(raw_rows).astype(float), columns=view.rows.names)
    # Integers with missing values must not become floats, which would be other categories.
    columns = [
        column.to_pandas(integer_object_nulls=True) for column in RawRows.of(raw_rows).columns
    ]
    return pd.concat(columns, axis=1, keys=view.rows.names or range(len(columns)))


def _make_grid(view: ModelView, values: pd.Series, position: int) -> _Grid:
    """Return the grid for a column's sampled values, read as the model's encoder reads them."""
    [raw_column] = RawRows.of(values.to_frame()).columns
    label = repr(values.name)
    encoding = view.encoding
    if encoding is None:
        return _number_grid(cells.read_numbers(raw_column, label, ColumnFormat("number")), label)

    column_encoder = encoding.columns[position]
    if isinstance(column_encoder, DroppedColumn):
        raise ValueError(
            f"Column {label} has no effect: it was dropped as {column_encoder.reason}."
        )
    if column_encoder.kind == "categories":
        return _category_grid(raw_column)
    if column_encoder.kind == "date":
        seconds, _ = cells.read_dates(raw_column, label, column_encoder.column_format)
        return _date_grid(seconds, label)
    return _number_grid(cells.read_numbers(raw_column, label, column_encoder.column_format), label)


def _category_grid(raw_column: pa.Array) -> _Grid:
    """Return the most frequent categories, in descending order of frequency."""
    texts, codes = cells.read_categories(raw_column)
    labels = np.array([text or "(missing)" for text in normalize(texts).to_pylist()], object)
    categories, first_rows, counts = np.unique(labels[codes], return_index=True, return_counts=True)
    most_frequent = np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]
    return _Grid(categories[most_frequent], first_rows[most_frequent])


def _number_grid(numbers: Array, label: str) -> _Grid:
    """Return distinct observed values at evenly spaced quantiles. NaN is a missing value."""
    sorted_rows = _rows_in_order(numbers, label)
    quantiles = np.linspace(_TAIL_FRACTION, 1 - _TAIL_FRACTION, _N_QUANTILES)
    ranks = np.rint(quantiles * (len(sorted_rows) - 1)).astype(int)
    donors = sorted_rows[ranks]
    points, first_occurrences = np.unique(numbers[donors], return_index=True)
    return _Grid(points, donors[first_occurrences])


def _date_grid(seconds: Array, label: str) -> _Grid:
    """Return a few dates as they are, or many in periods of equally many rows."""
    sorted_rows = _rows_in_order(seconds, label)
    if len(np.unique(seconds[sorted_rows])) <= _N_QUANTILES:
        points, donors = _number_grid(seconds, label)
    else:
        donors = np.array_split(sorted_rows, _N_PERIODS)
        points = np.array([seconds[period].mean() for period in donors])
    milliseconds = points * 1e3
    return _Grid(milliseconds.astype("datetime64[ms]"), donors)


def _rows_in_order(numbers: Array, label: str) -> Array:
    """Return the positions of the numbers that are not missing, from the smallest upwards."""
    n_present = np.count_nonzero(~np.isnan(numbers))
    if n_present == 0:
        raise ValueError(f"Column {label} has no value in the sampled rows. Raise max_rows.")
    # NaN sorts last.
    return np.argsort(numbers)[:n_present]


def _choose_response(model: BaseEstimator) -> _Response:
    """Return the most interpretable result that this kind of model has."""
    if hasattr(model, "predict_proba"):
        return _Response("probability", model.predict_proba, model.classes_)
    if hasattr(model, "classes_"):
        return _Response("score", model.decision_function, model.classes_)
    if hasattr(model, "predict"):
        return _Response("prediction", model.predict, model._predictor.targets.names)
    return _Response("coordinate", lambda frame: np.asarray(model.transform(frame)), None)


def _draw_curves(ax: "Axes", points: Array, means: Array, response: _Response) -> None:
    """Draw a curve for each column of `means` (grid points × outputs), or dots for categories."""
    names = response.names
    is_classifier = response.quantity in ("probability", "score")
    if is_classifier and names is not None and len(names) == 2:
        # The first of two classes only mirrors the second.
        means = means[:, -1:]
        names = names[-1:]
    widest_range_first = np.argsort(-np.ptp(means, axis=0), kind="stable")
    outputs = np.sort(widest_range_first[: canvas.N_DEFAULT_COLOURS])

    if points.dtype == object:
        lines = ax.plot(means[:, outputs], "o")
        canvas.label_ticks(ax.xaxis, list(points), slanted=True)
        ax.grid(axis="x", color="0.9")
    else:
        lines = ax.plot(points, means[:, outputs], marker=".")
    if np.issubdtype(points.dtype, np.datetime64):
        dates = canvas.import_matplotlib("matplotlib.dates")
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ax.xaxis.get_major_locator()))

    if means.shape[1] > 1:
        labels = outputs.tolist() if names is None else [names[output] for output in outputs]
        canvas.add_legend(ax, lines, labels)
    axis_label = f"mean {response.quantity}"
    if names is not None and len(names) == 1:
        axis_label += f" of {canvas.shorten(names[0])}"
    ax.set_ylabel(axis_label, parse_math=False)
