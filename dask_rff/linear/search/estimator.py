"""The public estimator `GramSearchCV`: a grid search with scikit-learn's interface.

It validates its arguments, has `search/method.py` score the candidates, and refits the best. All
fits are solved from *summaries* of the rows (Z'Z and Y'Z, which users see as a `Gram`), so one read
of the rows serves every candidate, every fold and the refit.

There are N rows and P outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MetaEstimatorMixin, is_classifier
from sklearn.model_selection import ParameterGrid
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if

from dask_rff.features.transformer import open_inputs_for
from dask_rff.fit.best_estimator import BestEstimatorMixin
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import run
from dask_rff.inputs.opening import open_vector
from dask_rff.linear.gram.estimator import GramModel
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.search import results
from dask_rff.linear.search.folds import MAX_FOLDS, Folds
from dask_rff.linear.search.grid import ParamGrid, build_candidates
from dask_rff.linear.search.method import SearchMethod
from dask_rff.linear.search.row_scoring import RowMetric, parse_scoring
from dask_rff.linear.search.scoring import score_summaries
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data
from dask_rff.utils.atomic import atomic
from dask_rff.utils.saved import saved_as

# NumPy's codes for the types that may name a fold: booleans, numbers, objects and strings.
_FOLD_DTYPE_KINDS = "biufOUST"


def _estimator_has(method: str) -> Callable[["GramSearchCV"], bool]:
    """Return the test by which the search offers a method only if its estimator does."""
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
        estimator: GramModel,
        param_grid: ParamGrid,
        *,
        scoring: str | RowMetric | None = None,
        cv: int = 5,
        random_state: int | np.random.RandomState | np.random.Generator | None = 0,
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
        X, y, sample_weight = open_inputs_for(features, X, y, sample_weight)
        extra_inputs = {}
        if folds is not None:
            extra_inputs["folds"] = open_vector(folds, "folds", _FOLD_DTYPE_KINDS)
        self._check_estimator()
        job = self.estimator._job(X, y, sample_weight, **extra_inputs)

        candidates = build_candidates(self.estimator, self.param_grid, job, X)
        row_metric = parse_scoring(self.scoring, has_labels=job.targets.labels)
        cv_folds = self._make_folds(job)
        search = SearchMethod(candidates, cv_folds, row_metric)
        winner = run(job, search)

        grid = [candidate.params for candidate in candidates]
        self.cv_results_ = results.build_cv_results(grid, search.scores)
        self.n_splits_ = len(cv_folds.names)
        self.n_passes_ = search.n_passes
        self._refit(winner.candidate.index, winner.summary)
        results.warn_of_unreliable_scores(grid, search.scores, winner.summary)
        results.warn_if_rank_varies(grid)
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
        is_list = isinstance(summaries, Sequence) and all(isinstance(g, Gram) for g in summaries)
        if not is_list or len(summaries) < 2:
            raise TypeError("fit_gram takes a list of two or more results of gram().")
        self._check_estimator()
        estimator = self.estimator
        grid = list(ParameterGrid(self.param_grid))
        row_metric = parse_scoring(self.scoring, has_labels=is_classifier(estimator))
        has_other_keys = any(set(params) - set(estimator._tunable) for params in grid)
        if row_metric is not None or has_other_keys:
            raise ValueError(
                f"Summaries serve only the squared error, and only the keys {estimator._tunable}."
            )

        total = sum(summaries[1:], start=summaries[0])
        estimator._check_summary(total)
        solvers = [estimator._copy_with_params(params)._solver() for params in grid]
        scores = score_summaries(list(summaries), solvers, total.precision)

        self.cv_results_ = results.build_cv_results(grid, scores)
        self.n_splits_ = len(summaries)
        self.n_passes_ = 0
        best_index = int(self.cv_results_["mean_test_score"].argmax())
        self._refit(best_index, total)
        return self

    def predict(self, X: Data, **options: object) -> Any:
        """The best estimator's predictions; `KernelRidge` takes `return_std`."""
        return self._best.predict(X, **options)

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """The best estimator's own score: R², or accuracy."""
        return self._best.score(X, y, sample_weight)

    @available_if(_estimator_has("predict_proba"))
    def predict_proba(self, X: Data) -> Any:
        """The best estimator's class probabilities (N×P); lazy for Dask or Zarr input."""
        return self._best.predict_proba(X)

    @available_if(_estimator_has("decision_function"))
    def decision_function(self, X: Data) -> Any:
        """The best estimator's scores (N×P, or N for two classes); lazy if X is."""
        return self._best.decision_function(X)

    @property
    def classes_(self) -> Array:
        return self._best.classes_

    def __sklearn_tags__(self) -> Tags:
        tags = get_tags(self.estimator)
        # An NMF is also a transformer, but the search has no `transform`.
        tags.transformer_tags = None
        return tags

    def _check_estimator(self) -> None:
        """Refuse an estimator that cannot be solved from a summary."""
        if not isinstance(self.estimator, GramModel):
            raise TypeError(
                f"GramSearchCV needs a ridge or NMF estimator of dask_rff, got {self.estimator!r}. "
                "A model that is fitted by passes has no Gram: AutoKernelRegressor and "
                "AutoKernelClassifier tune one, and scikit-learn's GridSearchCV takes any "
                "estimator."
            )

    def _make_folds(self, job: Job) -> Folds:
        """Return the folds that were passed to `fit`, or else `cv` random ones."""
        if "folds" in job.dataset.sources:
            return Folds.from_array(job.dataset.sources["folds"], job.runner)
        cv = arguments.integer("cv (for other splits, pass folds= to fit)", self.cv, minimum=2)
        # If the rows have not been counted yet, an empty fold is refused after the pass.
        n_rows = job.dataset.n_rows or cv
        if cv > min(n_rows, MAX_FOLDS):
            raise ValueError(
                f"cv={cv} must be at most {MAX_FOLDS:,} and at most n_samples={n_rows}."
            )
        return Folds.random(cv, seed=arguments.seed(self.random_state))

    def _refit(self, best_index: int, summary: Gram) -> None:
        """Fit the best candidate on the summary of all rows, and set the `best_` attributes."""
        grid = self.cv_results_["params"]
        mean_scores = self.cv_results_["mean_test_score"]
        self.best_index_ = best_index
        self.best_params_ = grid[best_index]
        self.best_score_ = float(mean_scores[best_index])
        best_estimator = self.estimator._copy_with_params(self.best_params_)
        self.best_estimator_ = best_estimator.fit_gram(summary)
        results.warn_if_best_at_edge(grid, mean_scores, self.best_params_)
