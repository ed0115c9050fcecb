"""`plot.validation_curve`: a search's cross-validated error against one of its parameters.

It reads only `cv_results_`, which has an entry for each *candidate*: one combination of the
parameters' values. As in scikit-learn, higher scores are better, so errors are stored negated.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from sklearn.utils.validation import check_is_fitted

from dask_rff.linear.search.estimator import GramSearchCV
from dask_rff.plot import canvas
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The values of one candidate's parameters, by name.
_Candidate: TypeAlias = Mapping[str, object]


class _ErrorMeasure(NamedTuple):
    """What is drawn for one `scoring`: the error is `perfect_score` less the score."""

    name: str
    perfect_score: float


_MEASURE_OF_SCORING = {
    None: _ErrorMeasure("mean squared error", perfect_score=0.0),
    "neg_mean_squared_error": _ErrorMeasure("mean squared error", perfect_score=0.0),
    "neg_mean_absolute_error": _ErrorMeasure("mean absolute error", perfect_score=0.0),
    "accuracy": _ErrorMeasure("error rate", perfect_score=1.0),
}
_MEASURE_OF_CALLABLE = _ErrorMeasure("loss", perfect_score=0.0)
# A band ends at most this factor below its curve. At zero it would stretch a log axis without end.
_MAX_BAND_RATIO = 10


def validation_curve(
    search: GramSearchCV, param: str | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Draw a fitted `GramSearchCV`'s error, by its `scoring`, against one parameter.

    There is a curve for each setting of the other parameters, with a band of one standard
    deviation over the folds, and a star on the best candidate. Accuracy is drawn as the error rate,
    so lower is always better. Of more than ten curves, all but the best ten are grey.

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
    param = _choose_parameter(param, results["params"])
    curves = _group_into_curves(results["params"], results["rank_test_score"], param)

    # A masked array, with a mask on the candidates that lack this parameter.
    values = results[f"param_{param}"]
    is_numeric = values.dtype != object
    x = values.data if is_numeric else np.array([_format_value(value) for value in values])
    scoring = search.scoring
    measure = _MEASURE_OF_CALLABLE if callable(scoring) else _MEASURE_OF_SCORING[scoring]
    errors = measure.perfect_score - results["mean_test_score"]
    band_bottoms, band_tops = _band(errors, results["std_test_score"])

    ax = canvas.axes_or_new(ax)
    for curve_rank, (label, candidates) in enumerate(curves.items()):
        # Numbers go in ascending order, and other values in the order of the grid.
        order = sorted(candidates, key=x.__getitem__) if is_numeric else sorted(candidates)
        if curve_rank >= canvas.N_DEFAULT_COLOURS:
            ax.plot(x[order], errors[order], color="0.8", linewidth=0.8, zorder=1)
            continue
        [line] = ax.plot(x[order], errors[order], marker=".", label=label)
        ax.fill_between(
            x[order],
            band_bottoms[order],
            band_tops[order],
            color=line.get_color(),
            alpha=0.15,
            linewidth=0,
        )
    if param in search.best_params_:
        best = [search.best_index_]
        ax.plot(x[best], errors[best], "k*", markersize=12, label="best")

    ax.set(
        xlabel=_short_name(param),
        ylabel=f"cross-validated {measure.name}",
        yscale=canvas.choose_scale(errors),
    )
    if is_numeric:
        _scale_numeric_axis(ax, np.unique(values.compressed()))
    handles, labels = ax.get_legend_handles_labels()
    if handles:
        canvas.add_legend(ax, handles, labels)
    return ax


def _choose_parameter(param: str | None, candidates: Sequence[_Candidate]) -> str:
    """Check the user's parameter, or return the one that has the most distinct values."""
    names = sorted({name for candidate in candidates for name in candidate})

    def count_values(name: str) -> int:
        return len({candidate.get(name) for candidate in candidates})

    if param is None and names:
        param = max(names, key=count_values)
    return arguments.choice("param", param, names)


def _group_into_curves(
    candidates: Sequence[_Candidate], ranks: Array, param: str
) -> dict[str, list[int]]:
    """Return the positions of the candidates that differ only in `param`, by their legend label.

    The curves come in the order of their best candidates. Candidates without `param` are left out.
    """
    curves: dict[str, list[int]] = {}
    for position in np.argsort(ranks, kind="stable"):
        candidate = candidates[position]
        if param not in candidate:
            continue
        label = ", ".join(
            f"{_short_name(name)}={_format_value(value)}"
            for name, value in candidate.items()
            if name != param
        )
        curves.setdefault(label, []).append(position)
    return curves


def _band(errors: Array, deviations: Array) -> tuple[Array, Array]:
    """Return the bottom and the top of a band of one standard deviation around the errors."""
    bottoms = errors - deviations
    # A custom loss may be negative, and its axis is then linear.
    if errors.min() >= 0:
        bottoms = np.maximum(bottoms, errors / _MAX_BAND_RATIO)
    return bottoms, errors + deviations


def _scale_numeric_axis(ax: "Axes", sorted_values: Array) -> None:
    """Choose the scale of the horizontal axis for a parameter's distinct values."""
    is_log_grid_with_zero = (
        sorted_values[0] == 0
        and len(sorted_values) > 2
        and canvas.choose_scale(sorted_values[1:]) == "log"
    )
    if is_log_grid_with_zero:
        ax.set_xscale("symlog", linthresh=sorted_values[1])
    else:
        ax.set_xscale(canvas.choose_scale(sorted_values))
    if ax.get_xscale() == "linear" and sorted_values.dtype.kind in "iu":
        ax.locator_params(axis="x", integer=True)


def _short_name(name: str) -> str:
    return name.removeprefix("features__")


def _format_value(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
