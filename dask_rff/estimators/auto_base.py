"""What the self-tuning estimators share."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import DataConversionWarning
from sklearn.frozen import FrozenEstimator

from dask_rff.encoding.estimator import TableEncoder
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Progress
from dask_rff.estimators.best import BestEstimatorMixin
from dask_rff.estimators.by_passes import checked_class_weight
from dask_rff.estimators.importance import Swaps
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import run
from dask_rff.fit.scoring import numeric_targets
from dask_rff.fit.summary import Plan, as_html
from dask_rff.fit.tuning.method import SelfTuning
from dask_rff.fit.tuning.recipe import METRICS
from dask_rff.inputs.opening import Input
from dask_rff.maps.features import open_for
from dask_rff.maps.nystrom import NystromFeatures
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, dense
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn

# The sample has at most this many rows, and for a wide table at most this many cells.
_SAMPLE_ROWS, _SAMPLE_CELLS, _FEWEST_SAMPLE_ROWS = 40_000, 2**23, 4000
_IMPORTANCE_OPERATIONS = 3e10


@saved_as(None, "best_estimator_ feature_importances_ validation_", noise="_noise")
class AutoModel(BestEstimatorMixin, BaseEstimator, ABC):
    """Encodes, tunes on a sample, and fits an ordinary model on all rows."""

    n_components: Any
    categorical: Any
    progress: Progress
    random_state: Any
    _noise: Any

    @property
    @abstractmethod
    def _loss(self) -> str: ...

    def fit(self, X: Data, y: Data, sample_weight: Data = None, *, checkpoint: Any = None) -> Self:
        """Tune on a sample of up to 40,000 rows, and then fit all rows out of core.

        Parameters
        ----------
        X : table, path or array of N×p
        y : N, or the name of a column of X
        sample_weight : N, optional
        checkpoint : path or URL, optional
            A folder from which the final fit resumes. The tuning is repeated.

        Returns
        -------
        self
        """
        job, method = self._job(X, y, sample_weight, checkpoint)
        tuning, fitted = run(job, method)
        tuned, encoder = tuning.tuned, FrozenEstimator(fitted.features.encoder_)
        # The length scales belong to this encoding, so any refit must keep it.
        features = clone(fitted.features).set_params(encoder=encoder)
        self.best_estimator_ = best = self._final(features, tuned.penalty, tuned.delta)
        moves = _importances(best._assign(fitted), tuning.rows)
        self.feature_importances_, self._noise = moves / (moves.sum() or 1.0), tuning.noise
        self.validation_ = {
            "metric": METRICS[self._loss],
            "score": tuned.score,
            "constant": tuned.constant_score,
            "n_rows": len(tuned.held_out),
        }
        return self

    def plan(self, X: Data, y: Data, sample_weight: Data = None) -> Plan:
        """Return what the final fit will cost. Reads no rows."""
        job, method = self._job(X, y, sample_weight, None)
        return method.plan(job)

    def predict(self, X: Data) -> Any:
        """Return the best estimator's predictions; lazy for a lazy X."""
        return self._best.predict(X)

    def _job(self, X: Data, y: Data, weights: Data, checkpoint: Any) -> tuple[Job, SelfTuning]:
        D, seed = self.n_components, arguments.seed(self.random_state)
        D = None if D == "auto" else arguments.integer("n_components, unless 'auto',", D)
        encoder = TableEncoder(categorical=self.categorical, target_means=True, random_state=seed)
        features = NystromFeatures(gamma=1.0, kernel="matern", whiten="damped", encoder=encoder)
        features.set_params(random_state=seed)
        X, y = open_for(features, X, y)
        size = min(max(_SAMPLE_CELLS // X.values.shape[1], _FEWEST_SAMPLE_ROWS), _SAMPLE_ROWS)
        encoder.set_params(sample_size=size)
        if self._loss != "log":
            numeric_targets(y.values, type(self).__name__)
        y, final = _one_column(y, type(self).__name__), self._final(features, 1.0, 1.0)
        class_weight = checked_class_weight(getattr(self, "class_weight", None))
        job = final._job(X, y, weights, checkpoint=checkpoint)
        return job, SelfTuning(self._loss, D, class_weight, size, seed)

    @abstractmethod
    def _final(self, features: Any, penalty: float, delta: float) -> Any:
        """Return the ordinary estimator that stands for the chosen model."""

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def _repr_html_(self) -> str:
        if not hasattr(self, "best_estimator_"):
            return as_html(type(self).__name__, {"state": "not fitted"})
        best, held_out, shares = self.best_estimator_, self.validation_, self.feature_importances_
        report = best.features_.encoder_.report_
        leading = (f"{report.index[i]} ({shares[i]:.0%})" for i in np.argsort(-shares)[:8])
        score = f"{held_out['score']:.4g} on {held_out['n_rows']:,} held-out rows"
        facts = {
            "model": f"{type(best).__name__}, with alpha={best.alpha:.2g}",
            "features": f"{best.features_.n_components_:,} landmarks of a Matérn 3/2 kernel",
            "columns": f"{len(report):,}, encoded as {report['width'].sum():,}",
            "dropped": ", ".join(map(str, report.index[report["kind"] == "dropped"][:20]))
            or "none",
            "most important": ", ".join(leading),
            str(held_out["metric"]): f"{score}, beside {held_out['constant']:.4g} for a constant",
        }
        return as_html(type(self).__name__, facts)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags


def _importances(model: Any, X: Array) -> Array:
    """Return `importance` for encoded rows, of which a wide table can afford only a few."""
    inputs, scores = model.features_.encoder_.input_columns_, model._predictor
    each = len(np.unique(inputs)) * model.features_.n_components_ * (2 * X.shape[1] + 100)
    rows = X[: int(np.clip(_IMPORTANCE_OPERATIONS / each, 30, 2000))]
    return Swaps(scores.scores, rows, inputs, model.n_features_in_, 0)(Rows(rows))


def _one_column(y: Input, name: str) -> Input:
    if y.values.ndim == 1:
        return y
    if y.values.shape[1] > 1:
        raise ValueError(
            f"{name} takes one target, but y has shape {y.values.shape}. Fit a model for each."
        )
    warn(
        "A column-vector y was passed when a 1d array was expected. Pass y.ravel().",
        DataConversionWarning,
    )
    return replace(y, values=dense(y.values)[:, 0], columns=None)
