"""Bar charts with a bar for each column of X: its importance, or its contribution to one row.

`inspection/` computes the values, in the units of the model's *scores*: its outputs before any
inverse link.

N is the number of rows.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from dask_rff.inspection.contributions import explain_row
from dask_rff.inspection.importance import named_importance
from dask_rff.plot import canvas
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The labels of this many bars fit a figure of the default size.
_MAX_BARS = 20
# A longer value would crowd out the bars.
_MAX_VALUE_CHARACTERS = 20


def importances(
    source: BaseEstimator | ArrayLike,
    X: Data = None,
    *,
    names: Iterable[object] | None = None,
    top: int = _MAX_BARS,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the most important columns as bars, with the largest at the top.

    Parameters
    ----------
    source : array or Series of p values, or a fitted model
        The result of `importance`; a model, whose importance on X is measured; or, without X, a
        model that has `feature_importances_`.
    X : table or array of N×p, optional
    names : list of p names, optional
        By default those of X, of the model or of the Series.
    top : int
        The maximum number of bars.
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
    values, default_names = _importances_and_names(source, X)
    if names is None:
        names = range(len(values)) if default_names is None else default_names
    labels = list(names)
    if len(labels) != len(values):
        raise ValueError(
            f"There are {len(labels)} names for {len(values)} columns. Name each once."
        )
    largest_first = np.argsort(-values, kind="stable")[:top]
    n_bars = len(largest_first)

    ax = canvas.axes_or_new(ax)
    ax.barh(np.arange(n_bars), values[largest_first])
    canvas.label_ticks(ax.yaxis, [labels[column] for column in largest_first], max_ticks=top)
    # The limits are reversed to put the first bar on top, and leave a margin of 0.2 around them.
    ax.set(xlabel="importance: mean change of the scores", ylim=(n_bars - 0.4, -0.6))
    return ax


def _importances_and_names(
    source: BaseEstimator | ArrayLike, X: Data
) -> tuple[Array, Iterable[object] | None]:
    """Return the values to draw, and any names of the columns that `source` or X supplies."""
    is_model = hasattr(source, "fit")
    if not is_model:
        names = source.index if isinstance(source, pd.Series) else getattr(X, "columns", None)
        return arguments.finite_array("source", source, (None,)), names
    fitted_names = getattr(source, "feature_names_in_", None)
    if X is not None:
        values, names = named_importance(source, X)
        return values, names or fitted_names
    stored_values = getattr(source, "feature_importances_", None)
    if stored_values is None:
        raise TypeError(f"{type(source).__name__} has no feature_importances_. Pass the rows as X.")
    return stored_values, fitted_names


def contributions(
    model: BaseEstimator, X: Data, row: int = 0, *, output: int = 0, ax: "Axes | None" = None
) -> "Axes":
    """Draw the 20 largest of one row's `contributions` as bars, in red where they are negative.

    Each is labelled with the row's value. The title has the base, the score and the prediction.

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
    row = arguments.integer("row", row, minimum=0)
    explanation = explain_row(model, X, row, output)
    values = explanation.contributions
    largest_first = np.argsort(-np.abs(values), kind="stable")[:_MAX_BARS]
    # Horizontal bars are stacked from the bottom up.
    columns = largest_first[::-1]
    labels = [f"{explanation.names[j]} = {_short_text(explanation.values[j])}" for j in columns]
    title = f"from a base of {explanation.base:.4g} to {explanation.base + values.sum():.4g}"
    if explanation.prediction is not None:
        title += f", which predicts {explanation.prediction:.4g}"

    ax = canvas.axes_or_new(ax)
    colours = np.where(values[columns] < 0, "C3", "C0")
    ax.barh(range(len(columns)), values[columns], color=colours)
    canvas.label_ticks(ax.yaxis, labels)
    ax.axvline(0, color="0.3", linewidth=1)
    ax.set(xlabel="contribution to the score", title=title)
    return ax


def _short_text(value: object) -> str:
    if pd.isna(value):
        return "missing"
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _MAX_VALUE_CHARACTERS else f"{text[:_MAX_VALUE_CHARACTERS]}…"
