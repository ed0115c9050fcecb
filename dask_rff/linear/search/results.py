"""What `GramSearchCV` reports of a finished search: its `cv_results_`, and its warnings.

`search/estimator.py` calls this, once every candidate has been scored.
"""

from numbers import Real
from typing import Any

import numpy as np
import scipy.stats
from scipy.linalg import LinAlgWarning
from sklearn.exceptions import ConvergenceWarning

from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.search.grid import Params
from dask_rff.linear.search.scoring import Scores
from dask_rff.numerics.precision import ROUNDINGS
from dask_rff.utils.arrays import Array
from dask_rff.utils.warning import warn

# The parameters for which a grid can be too narrow.
_SCALE_PARAMS = ("alpha", "features__gamma")
# Of fewer values, every one is at an edge.
_MIN_VALUES_TO_WARN = 3
# A score counts as still improving if it beats its neighbour by this share. A heuristic.
_MIN_RELATIVE_GAIN = 1e-3


def build_cv_results(grid: list[Params], scores: Scores) -> dict[str, Any]:
    """Return scikit-learn's `cv_results_`: a table of columns, with a row for each candidate."""
    results: dict[str, Any] = {}
    for name in sorted({name for params in grid for name in params}):
        results[f"param_{name}"] = _param_column(grid, name)
    results["params"] = grid

    # Candidates × folds.
    fold_scores = np.array([scores.fold_scores[index] for index in range(len(grid))])
    for fold_index, column in enumerate(fold_scores.T):
        results[f"split{fold_index}_test_score"] = column
    mean_scores = fold_scores.mean(axis=1)
    results["mean_test_score"] = mean_scores
    results["std_test_score"] = fold_scores.std(axis=1)
    results["rank_test_score"] = scipy.stats.rankdata(-mean_scores, "min").astype(np.int32)
    return results


def _param_column(grid: list[Params], name: str) -> Array:
    """Return each candidate's value of a parameter, masked where a candidate does not set it."""
    is_set = [name in params for params in grid]
    values = [params[name] for params in grid if name in params]
    dtype = np.array(values).dtype
    is_numeric = dtype.kind in "iuf"
    column = np.ma.masked_all(len(grid), dtype if is_numeric else object)
    column[is_set] = values
    return column


def warn_if_best_at_edge(grid: list[Params], mean_scores: Array, best_params: Params) -> None:
    """Warn if the best alpha or gamma is the first or last tried, and the score still improves."""
    for name in _SCALE_PARAMS:
        profile = _score_profile(grid, mean_scores, best_params, name)
        if len(profile) < _MIN_VALUES_TO_WARN:
            continue
        best_value = best_params[name]
        values = sorted(profile)
        if best_value == 0:
            # Nothing smaller could be tried.
            continue
        if best_value == values[0]:
            neighbour = values[1]
            direction = "smaller"
        elif best_value == values[-1]:
            neighbour = values[-2]
            direction = "larger"
        else:
            continue
        gain = profile[best_value] - profile[neighbour]
        if gain > _MIN_RELATIVE_GAIN * abs(profile[best_value]):
            warn(
                f"The best {name}, {best_value:.3g}, is at the edge of the grid, where the score "
                f"is still improving. Add {direction} values."
            )


def _score_profile(
    grid: list[Params], mean_scores: Array, best_params: Params, name: str
) -> dict[float, float]:
    """Return the score at each numeric value of one parameter, with all others at their best."""
    profile = {}
    for params, score in zip(grid, mean_scores, strict=True):
        is_number = isinstance(params.get(name), Real)
        if is_number and params | {name: best_params.get(name)} == best_params:
            profile[params[name]] = score
    return profile


def warn_of_unreliable_scores(grid: list[Params], scores: Scores, summary: Gram) -> None:
    """Warn of candidates that rounding error may have spoilt, or whose fits did not converge."""
    if scores.inexact:
        tolerance = ROUNDINGS[summary.precision].tolerance
        uses_blas = summary.method == "blas"
        finer_option = "precision='float64' if it was not" if uses_blas else "method='blas'"
        warn(
            f"The scores of {_describe_candidates(grid, scores.inexact)}, may be off by more than "
            f"{tolerance}, as the summary is too coarse for so small an alpha or error. Raise the "
            f"smallest alpha, or pass {finer_option}.",
            LinAlgWarning,
        )
    if scores.unconverged:
        warn(
            f"The scores of {_describe_candidates(grid, scores.unconverged)}, come from fits that "
            "had not converged. Raise max_iter or tol.",
            ConvergenceWarning,
        )


def _describe_candidates(grid: list[Params], indices: set[int]) -> str:
    return f"{len(indices)} candidates, such as {grid[max(indices)]}"


def warn_if_rank_varies(grid: list[Params]) -> None:
    """Warn that cross-validation cannot choose the rank of an NMF."""
    ranks = {params["rank"] for params in grid if "rank" in params}
    if len(ranks) > 1:
        warn(
            "Cross-validation favours the largest rank, since a copy of a basis column lowers "
            "the penalty. Set rank='auto', which counts the directions above the noise."
        )
