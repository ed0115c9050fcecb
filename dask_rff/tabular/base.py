"""The base class of the two self-tuning estimators.

It checks the arguments, runs `SelfTuning` or `PartialFit` through the pipeline, and keeps the
result in an ordinary `KernelRegressor` or `KernelClassifier`, to which predictions are delegated.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags

from dask_rff.encoding.estimator import TableEncoder
from dask_rff.engine.runner import Progress
from dask_rff.features.nystrom import NystromFeatures
from dask_rff.features.transformer import input_request_of
from dask_rff.fit.best_estimator import BestEstimatorMixin
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import run
from dask_rff.fit.plan import Plan, html_table
from dask_rff.fit.scoring import numeric_targets, parsed_numeric_targets
from dask_rff.inputs.columns import open_rows
from dask_rff.inputs.opening import open_targets
from dask_rff.linear.glm.estimators import KernelClassifier, KernelRegressor
from dask_rff.tabular.held_out import HeldOutRows, HeldOutSummary
from dask_rff.tabular.intervals.predictor import IntervalModel
from dask_rff.tabular.model import TabularModel
from dask_rff.tabular.warm_start import WarmStartState
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Data
from dask_rff.utils.atomic import atomic
from dask_rff.utils.caching import cached_property
from dask_rff.utils.saved import never_written, saved_as

if TYPE_CHECKING:
    from dask_rff.tabular.arguments import SplitArguments
    from dask_rff.tabular.method import SelfTuning


@never_written("held_out")
@saved_as(
    None,
    "best_estimator_ feature_importances_ validation_ cut_short_",
    noises="_interval_models",
    evidence="_warm_start",
    held_out="_held_out",
    held_out_summary="_held_out_summary",
)
class AutoModel(BestEstimatorMixin, BaseEstimator, ABC):
    """Encodes a raw table, fits a kernel with trees and grids to it, and tunes both."""

    n_components: int | str
    categorical: Sequence[str | int] | None
    time_limit: float | None
    progress: Progress
    random_state: object
    _interval_models: tuple[IntervalModel, ...]
    _warm_start: WarmStartState
    _held_out: HeldOutRows

    @atomic
    def fit(
        self,
        X: Data,
        y: Data,
        sample_weight: Data = None,
        *,
        groups: Data = None,
        time: Data = None,
        validation: tuple[Data, Data] | None = None,
        checkpoint: object = None,
    ) -> Self:
        """Fit a table of up to 500,000 rows in memory, and a longer one region by region.

        Parameters
        ----------
        X : table, path or array of N×p
        y : N, or the name of a column of X; for the regressor, N×P too
        sample_weight : N, or the name of a column of X, optional
        groups, time : N, or the name of a column of X, optional
            Choose by holding out whole groups, or whole periods. A column stays a feature. Given
            together they are names, and `groups`, which may be a list, names the series.
        validation : pair of X and y, optional
            Choose on these rows, which are not fitted. It excludes the other two.
        checkpoint : path or URL, optional
            A folder from which the layers resume. The fit of the sample is repeated.

        Returns
        -------
        self
        """
        from dask_rff.tabular.arguments import SplitArguments

        split = SplitArguments(groups, time, validation)
        job, method = self._open_job(X, y, sample_weight, split, checkpoint)
        result = run(job, method)
        self._keep(result.model)
        self.feature_importances_ = result.importances
        self.validation_ = result.validation
        self.cut_short_ = list(method.budget.steps_cut_short)
        self._held_out = result.held_out
        self._held_out_summary = result.held_out.summary()
        return self

    def plan(self, X: Data, y: Data, sample_weight: Data = None) -> Plan:
        """Return what the fit will cost. Reads no rows."""
        from dask_rff.tabular.arguments import SplitArguments

        job, method = self._open_job(X, y, sample_weight, SplitArguments(), None)
        return method.plan(job)

    def predict(self, X: Data) -> Data:
        """Return the best estimator's predictions; lazy for a lazy X."""
        return self._best.predict(X)

    @property
    def held_out_(self) -> pd.DataFrame:
        targets = self._best._predictor.targets
        if not hasattr(self, "_held_out"):
            raise AttributeError(
                "held_out_ holds training targets, so it is not saved. Use held_out_summary_, or "
                "keep held_out_ of the fitted model yourself."
            )
        return self._held_out.frame(targets)

    @property
    def held_out_summary_(self) -> pd.DataFrame:
        return self._held_out_summary.frame(self._best._predictor.targets)

    @cached_property
    def _held_out_summary(self) -> HeldOutSummary:
        """A fit and a new store set this. A store of format 3 has the rows in its place."""
        return self._held_out.summary()

    @property
    def grids_(self) -> pd.DataFrame:
        from dask_rff.tabular.report import grid_table

        return grid_table(self._best._predictor, self._best.features_.encoder_.report_.index)

    @property
    def layers_(self) -> pd.DataFrame:
        from dask_rff.tabular.report import layer_table

        return layer_table(self._best._predictor)

    @abstractmethod
    def _make_best_estimator(
        self,
        features: NystromFeatures,
        alpha: float | Literal["auto"] = "auto",
        delta: float | Literal["auto"] = "auto",
    ) -> KernelRegressor | KernelClassifier:
        """Return the ordinary estimator that will hold the model. It is not fitted yet."""

    def _open_job(
        self, X: Data, y: Data, weights: Data, split: SplitArguments, checkpoint: object
    ) -> tuple[Job, SelfTuning]:
        """Check the settings and open the inputs. No row is read."""
        from dask_rff.tabular.arguments import flatten_column_vector, start_time_budget
        from dask_rff.tabular.columns.identifiers import MAX_ONE_HOT_CATEGORIES
        from dask_rff.tabular.method import SelfTuning

        budget = start_time_budget(self.time_limit)
        seed = arguments.seed(self.random_state)
        n_components = None
        if self.n_components != "auto":
            n_components = arguments.integer("n_components, unless 'auto',", self.n_components)
        encoder = TableEncoder(
            categorical=self.categorical, max_categories=MAX_ONE_HOT_CATEGORIES, random_state=seed
        )
        # The fit replaces this map's bandwidth and landmarks. It serves to open and check X.
        features = NystromFeatures(
            gamma=1.0, kernel="matern", whiten="damped", encoder=encoder, random_state=seed
        )
        estimator = self._make_best_estimator(features)

        input_request = replace(input_request_of(features), takes_date_index=True)
        X, y, weights = open_rows(X, y, input_request, weights)
        y = open_targets(y)
        if not is_classifier(self):
            y = parsed_numeric_targets(y, type(self).__name__)
            # This refuses a y that is not numeric, under this estimator's name.
            numeric_targets(y.values, type(self).__name__)
        request, other_inputs = split.open(X, estimator)
        y = flatten_column_vector(y)
        job = estimator._job(X, y, weights, checkpoint=checkpoint, **other_inputs)
        # A table of nothing but free text is usable, once the text models have been fitted.
        assert job.encoder.settings is not None
        settings = replace(job.encoder.settings, allows_no_features=True)
        job = replace(job, encoder=replace(job.encoder, settings=settings))
        return job, SelfTuning(estimator._loss(), n_components, seed, budget, request)

    @atomic
    def _partial_fit(self, X: Data, y: Data, weights: Data) -> Self:
        from dask_rff.tabular.arguments import match_fitted_targets
        from dask_rff.tabular.partial_fit import PartialFit

        if not hasattr(self, "best_estimator_"):
            return self.fit(X, y, weights)
        if not hasattr(self, "_warm_start"):
            raise ValueError(
                "This model is of format 2, which keeps too little to go on from. Fit it again."
            )
        best = self._best
        model = TabularModel(
            predictor=best._predictor,
            features=best.features_,
            coef=np.atleast_2d(best.coef_),
            state=self._warm_start,
            huber_delta=getattr(best, "delta_", None),
            interval_models=self._interval_models,
        )
        targets = model.predictor.targets
        X, y, weights = best._open_with_targets(X, y, weights)
        y = match_fitted_targets(y, targets, model.predictor.n_outputs)
        frozen_map = FrozenEstimator(model.features)
        job = Job.open(X, y, weights, lambda _: targets, frozen_map, best._options())
        self._keep(run(job, PartialFit(model)))
        return self

    def _keep(self, model: TabularModel) -> None:
        """Set the attributes that predict."""
        # The length scales belong to this encoding, so a refit of `best_estimator_` must keep it.
        frozen_encoder = FrozenEstimator(model.features.encoder_)
        features = clone(model.features).set_params(encoder=frozen_encoder)
        # The constructor takes only one delta for all targets.
        delta = model.huber_delta
        estimator = self._make_best_estimator(
            features, model.alpha, delta if isinstance(delta, float) else "auto"
        )
        self.best_estimator_ = estimator._assign(model.as_fitted())
        self._warm_start = model.state
        self._interval_models = model.interval_models

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def _repr_html_(self) -> str:
        from dask_rff.tabular.report import summary_facts

        if not hasattr(self, "best_estimator_"):
            return html_table(type(self).__name__, {"state": "not fitted"})
        best = self._best
        report = best.features_.encoder_.report_
        facts = summary_facts(best._predictor, report, self.feature_importances_, self.validation_)
        return html_table(type(self).__name__, facts)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.input_tags.sparse = True
        return tags
