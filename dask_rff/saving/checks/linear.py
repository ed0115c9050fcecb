"""Load-time checks of summaries (`Gram`), and of the models and searches that hold one."""

from typing import Any

import numpy as np

from dask_rff.features.transformer import Features
from dask_rff.linear.gram.estimator import GramModel
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.ridge.estimators import KernelRidge
from dask_rff.linear.ridge.solver import RidgeSolver
from dask_rff.linear.search.estimator import GramSearchCV
from dask_rff.saving.checks.base import (
    layout_check,
    require,
    require_positive,
    require_type,
)
from dask_rff.saving.checks.estimators import has_fitted_fields, require_fitted


@layout_check(Gram)
def _check_summary(gram: Gram) -> None:
    """Require that a summary's moments match its feature map and its description of y."""
    require_fitted("the map of a summary", gram.features, Features)
    require(
        gram.n_components == gram.features._map.n_components,
        "a summary and its map have different numbers of features",
    )
    require_positive("block_size", gram.block_size)
    n_outputs = len(gram._moments.y_mean)
    if gram._flat:
        require(n_outputs == 1, "a one-dimensional y has several outputs")
    if gram.output_names is not None and gram._moments.classes is None:
        require(len(gram.output_names) == n_outputs, "the outputs and their names do not match")


@layout_check(GramModel)
def _check_gram_model(model: GramModel) -> None:
    """Require that the summary which a model keeps for `partial_fit` has the model's dimensions."""
    if not has_fitted_fields(model):
        return
    # A factorisation of counts keeps no summary.
    if hasattr(model, "prior_counts_"):
        require_type("prior_counts_", model.prior_counts_, float)
        return
    summary = model.gram_
    require_type("gram_", summary, Gram)
    require(
        len(summary._moments.y_mean) == model._predictor.n_outputs,
        "gram_ has the wrong number of outputs",
    )
    require(summary.n_components == model.coef_.shape[-1], "gram_ has the wrong number of features")
    require(
        summary.features.n_features_in_ == model.n_features_in_,
        "gram_ has the wrong number of columns",
    )


@layout_check(KernelRidge)
def _check_ridge(model: KernelRidge) -> None:
    if has_fitted_fields(model):
        require_type("the settings of the solve", model._solved_by, RidgeSolver)
        require(0 <= model._solved_by.penalty < np.inf, "the penalty is out of range")


@layout_check(GramSearchCV)
def _check_search(search: GramSearchCV) -> None:
    """Require a fitted best estimator of the searched class, and results of the right types."""
    if not has_fitted_fields(search):
        return
    require_type("the estimator of a search", search.estimator, GramModel)
    require_fitted("best_estimator_", search.best_estimator_, type(search.estimator))
    require_type("cv_results_", search.cv_results_, dict[str, Any])
    require_type("best_params_", search.best_params_, dict[str, Any])
    require_type("best_score_", search.best_score_, float)
