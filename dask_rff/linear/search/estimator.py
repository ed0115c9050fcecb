"""The scikit-learn face of the search."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Self

import numpy as np
import scipy.stats
from scipy.linalg import LinAlgWarning
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import ParameterGrid
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if

from dask_rff.features.transformer import open_for, own_copy
from dask_rff.fit.best_estimator import BestEstimatorMixin
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import run
from dask_rff.inputs.opening import Input, open_vector
from dask_rff.linear.gram.estimator import GramModel
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.search.folds import MOST_FOLDS, Folds
from dask_rff.linear.search.grid import Candidate
from dask_rff.linear.search.method import Search
from dask_rff.linear.search.rescoring import row_score
from dask_rff.linear.search.scoring import Scores
from dask_rff.linear.search.sites import scores_between
from dask_rff.numerics.precision import ROUNDINGS
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data
from dask_rff.utils.atomic import atomic
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn

# Scores that differ by less than this share count as level.
_FLAT = 1e-3
_PREFIX = "features__"


def _estimator_has(method: str) -> Callable[[Any], bool]:
    return lambda search: hasattr(search.estimator, method)


@saved_as(
    "GramSearchCV",
    "best_estimator_ best_params_ best_score_ best_index_ cv_results_ n_splits_ n_passes_",
)
class GramSearchCV(BestEstimatorMixin, MetaEstimatorMixin, BaseEstimator):
    """Exact cross-validation of a grid, and the refit, from one read of the rows.

    The pass keeps a summary for each fold and map. A candidate's score is averaged over the folds.
    The maps are fitted once, on a sample of all rows; only gamma="auto" uses its y. If the
    summaries (4·D² bytes each) do not fit in memory together, the maps are spread over more
    passes, with a warning.

    Parameters
    ----------
    estimator : KernelRidge, SignedNMF or KernelNMF, or one of their classifiers
        Its `block_size`, `precision`, `method`, `device` and `progress` govern the pass.
    param_grid : dict of lists, or a list of such
        Over "alpha", "l1", "features__gamma", "features__kernel" and "features__n_components".
        Each gamma and kernel costs a summary. So does each n_components of a Nyström map; smaller
        Fourier maps come free.
    scoring : None, "accuracy", "neg_mean_absolute_error" or a function
        None, like "neg_mean_squared_error", is minus the mean squared error over rows and outputs
        (one-hot for labels), which the summaries give. Any other costs one more pass for all
        candidates. A function `loss(y, predicted)` returns the loss of each row, and the score is
        minus its weighted mean. A search that holds a function cannot be saved, but its
        `best_estimator_` can.
    cv : int
        The number of folds, where `fit` is given none.
    random_state : int
        Seeds those folds, which depend on row numbers and not on chunks.

    Attributes
    ----------
    cv_results_ : dict
        `params`, `param_<name>`, `split<i>_test_score`, `mean_test_score`, `std_test_score` and
        `rank_test_score`, as in scikit-learn. Given folds are numbered in sorted order.
    best_estimator_, best_params_, best_score_, best_index_
    n_splits_ : int
    n_passes_ : int
        Passes over X and y, apart from a sampling read.

    Examples
    --------
    >>> import numpy as np
    >>> from dask_rff import GramSearchCV, KernelRidge, RandomFourierFeatures
    >>> X = np.linspace(0, 10, 500)[:, None]
    >>> grid = {"features__gamma": [1e-4, 1.0], "alpha": [0.01, 100]}
    >>> search = GramSearchCV(KernelRidge(RandomFourierFeatures(100)), grid)
    >>> search.fit(X, np.sin(X[:, 0])).best_params_
    {'alpha': 0.01, 'features__gamma': 1.0}
    """

    def __init__(
        self,
        estimator: Any,
        param_grid: Any,
        *,
        scoring: Any = None,
        cv: int = 5,
        random_state: Any = 0,
    ) -> None:
        self.estimator = estimator
        self.param_grid = param_grid
        self.scoring = scoring
        self.cv = cv
        self.random_state = random_state

    @atomic
    def fit(self, X: Data, y: Data, *, folds: Data = None, sample_weight: Data = None) -> Self:
        """Score every candidate on X (N×p) and y (N or N×P), and fit the best on all rows.

        `folds` gives each row's fold: a group, or -1 for a row that only trains, as the past does.
        A lazy one is read once more, by itself, to find its values. Weights count in the fits and
        in the scores.
        """
        features = getattr(self.estimator, "features", None)
        opened, target, weights = open_for(features, X, y, sample_weight)
        others = {} if folds is None else {"folds": open_vector(folds, "folds", "biufOUST")}
        job = _checked(self.estimator)._job(opened, target, weights, **others)
        grid = _candidates(self.estimator, self.param_grid, job, opened)
        scoring = row_score(self.scoring, job.targets.labels)
        search = Search(grid, dealt := self._folds(job), scoring)
        best = run(job, search)

        self.cv_results_ = _results([candidate.params for candidate in grid], search.scores)
        self.n_splits_, self.n_passes_ = len(dealt.names), search.n_passes
        self._refit(best.candidate.index, best.g)
        _warn_of_doubts(grid, search.scores, best.g)
        if len({c.params["rank"] for c in grid if "rank" in c.params}) > 1:
            warn(
                "Cross-validation favours the largest rank, since a copy of a basis column lowers "
                "the penalty. Set rank='auto', which counts the directions above the noise."
            )
        return self

    @atomic
    def fit_gram(self, summaries: Sequence[Gram]) -> Self:
        """Search on summaries alone, such as those of several sites. Each is held out in turn.

        Parameters
        ----------
        summaries : list of two or more summaries of one map
            The grid cannot vary that map, and the score is minus the mean squared error.

        Returns
        -------
        self
        """
        is_listed = isinstance(summaries, Sequence) and all(isinstance(g, Gram) for g in summaries)
        if not is_listed or len(summaries) < 2:
            raise TypeError("fit_gram takes a list of two or more results of gram().")
        estimator, grid = _checked(self.estimator), list(ParameterGrid(self.param_grid))
        if row_score(self.scoring, is_classifier(estimator)) or any(
            set(params) - set(estimator._tunable) for params in grid
        ):
            raise ValueError(
                f"Summaries serve only the squared error, and only the keys {estimator._tunable}."
            )
        estimator._check_summary(total := sum(summaries[1:], summaries[0]))
        solvers = [estimator._with(own)._solver() for own in grid]
        scores = scores_between(list(summaries), solvers, total.precision)
        self.cv_results_, self.n_splits_, self.n_passes_ = _results(grid, scores), len(summaries), 0
        return self._refit(int(self.cv_results_["mean_test_score"].argmax()), total)

    def _refit(self, best: int, g: Gram) -> Self:
        self.best_index_, self.best_params_ = best, self.cv_results_["params"][best]
        self.best_estimator_ = self.estimator._with(self.best_params_).fit_gram(g)
        self.best_score_ = float(self.cv_results_["mean_test_score"][best])
        _warn_of_edges(self.cv_results_, best)
        return self

    def predict(self, X: Data, **options: Any) -> Any:
        """The best estimator's predictions; `KernelRidge` takes `return_std`."""
        return self._best.predict(X, **options)

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """The best estimator's own score: R², or accuracy."""
        return self._best.score(X, y, sample_weight)

    @available_if(_estimator_has("predict_proba"))
    def predict_proba(self, X: Data) -> Any:
        """The best estimator's class shares (N×P); lazy for Dask or Zarr input."""
        return self._best.predict_proba(X)

    @available_if(_estimator_has("decision_function"))
    def decision_function(self, X: Data) -> Any:
        """The best estimator's scores (N×P, or N for two classes); lazy if X is."""
        return self._best.decision_function(X)

    @property
    def classes_(self) -> Array:
        return self._best.classes_

    def __sklearn_tags__(self) -> Any:
        tags = get_tags(self.estimator)
        tags.transformer_tags = None
        return tags

    def _folds(self, job: Job) -> Folds:
        if "folds" in job.dataset.sources:
            return Folds.given(job.dataset.sources["folds"], job.runner)
        cv = arguments.integer("cv (for other splits, pass folds= to fit)", self.cv, minimum=2)
        if cv > min(n_rows := job.dataset.n_rows or cv, MOST_FOLDS):
            raise ValueError(
                f"cv={cv} must be at most {MOST_FOLDS:,} and at most n_samples={n_rows}."
            )
        return Folds(tuple(range(cv)), arguments.seed(self.random_state))


def _checked(estimator: Any) -> GramModel:
    if not isinstance(estimator, GramModel):
        raise TypeError(
            f"GramSearchCV needs a ridge or NMF estimator of dask_rff, got {estimator!r}. "
            "A model that is fitted by passes has no Gram: AutoKernelRegressor and "
            "AutoKernelClassifier tune one, and scikit-learn's GridSearchCV takes any estimator."
        )
    return estimator


def _candidates(estimator: GramModel, param_grid: Any, job: Job, X: Input) -> list[Candidate]:
    """Return the candidates in scikit-learn's order."""
    if job.encoder.has_target_means:
        raise ValueError(
            "GramSearchCV cannot score an encoder with target_means=True, since the means would "
            "hold the targets of the held-out folds. Use scikit-learn's GridSearchCV."
        )
    served, result = list(estimator._tunable), list[Candidate]()
    if not isinstance(estimator.features, FrozenEstimator):
        served += [_PREFIX + name for name in job.features._tunable()]
    for index, params in enumerate(ParameterGrid(param_grid)):
        if unserved := sorted(set(params) - set(served)):
            raise ValueError(
                f"GramSearchCV cannot vary {unserved} for this estimator and map; it can vary "
                f"{served}. Set the others on the estimator, or use scikit-learn's GridSearchCV."
            )
        own = {key: value for key, value in params.items() if not key.startswith(_PREFIX)}
        changes = {key.removeprefix(_PREFIX): params[key] for key in params if key not in own}
        features = (
            own_copy(clone(job.features).set_params(**changes), X) if changes else job.features
        )
        result.append(
            Candidate(index, params, estimator._with(own)._solver(), job.with_map(features))
        )
    if not result:
        raise ValueError("param_grid has no candidates. Give each key a list of values.")
    return result


def _results(grid: list[dict[str, Any]], scores: Scores) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name in sorted({name for params in grid for name in params}):
        values = [params[name] for params in grid if name in params]
        numeric = np.array(values).dtype.kind in "iuf"
        column = np.ma.masked_all(len(grid), np.array(values).dtype if numeric else object)
        column[[name in params for params in grid]] = values
        results[f"param_{name}"] = column
    results["params"] = grid
    splits = np.array([scores.values[index] for index in range(len(grid))])
    results |= {f"split{number}_test_score": column for number, column in enumerate(splits.T)}
    means = splits.mean(axis=1)
    results |= {"mean_test_score": means, "std_test_score": splits.std(axis=1)}
    return results | {"rank_test_score": scipy.stats.rankdata(-means, "min").astype(np.int32)}


def _warn_of_edges(results: dict[str, Any], best: int) -> None:
    """Warn where the score is still improving at an end of three or more values of a scale."""
    winner, scores = results["params"][best], results["mean_test_score"]
    for name in ("alpha", "features__gamma"):
        line = {
            params[name]: score
            for params, score in zip(results["params"], scores, strict=True)
            if isinstance(params.get(name), Real) and params | {name: winner.get(name)} == winner
        }
        if len(line) < 3 or winner[name] == 0:
            continue
        values = sorted(line)
        for edge, neighbour, side in ((*values[:2], "smaller"), (*values[:-3:-1], "larger")):
            if winner[name] == edge and line[edge] - line[neighbour] > _FLAT * abs(line[edge]):
                warn(
                    f"The best {name}, {edge:.3g}, is at the edge of the grid, where the score is "
                    f"still improving. Add {side} values."
                )


def _warn_of_doubts(grid: list[Candidate], scores: Scores, g: Gram) -> None:
    finer = "precision='float64' if it was not" if g.method == "blas" else "method='blas'"
    doubts = {
        LinAlgWarning: (
            scores.inexact_coef,
            f"may be off by more than {ROUNDINGS[g.precision].tolerance}, as the summary is too "
            f"coarse for so small an alpha or error. Raise the smallest alpha, or pass "
            f"{finer}.",
        ),
        ConvergenceWarning: (
            scores.unconverged,
            "come from fits that had not converged. Raise max_iter or tol.",
        ),
    }
    for category, (indices, problem) in doubts.items():
        if indices:
            which = f"{len(indices)} candidates, such as {grid[max(indices)].params},"
            warn(f"The scores of {which} {problem}", category)
