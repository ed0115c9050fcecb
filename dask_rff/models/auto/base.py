"""What the self-tuning models share: sample and encode, tune, and fit an ordinary model."""

import math
import warnings
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import DataConversionWarning
from sklearn.frozen import FrozenEstimator

from dask_rff.encoding.estimator import PendingEncoder, TableEncoder
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.memory import free_memory
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Progress, Runner, checked_progress, counter
from dask_rff.engine.sampling import checked_rows, placing_errors
from dask_rff.inputs.opening import Input
from dask_rff.maps.features import open_for
from dask_rff.maps.identity import IdentityFeatures
from dask_rff.maps.nystrom import NystromFeatures
from dask_rff.maths.moments import require_weight
from dask_rff.models.auto.sample import Sample
from dask_rff.models.auto.tuning import METRICS, Tuned, kernel_map, model_for, tune
from dask_rff.models.base import numeric_targets
from dask_rff.models.best import BestEstimatorMixin
from dask_rff.models.importance import Swaps
from dask_rff.models.iterative.passes import piece_of
from dask_rff.summary.result import Plan, as_html
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, dense
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn

# The sample has at most this many rows, and for a wide table at most this many cells.
_SAMPLE_ROWS, _SAMPLE_CELLS, _FEWEST_SAMPLE_ROWS = 40_000, 2**23, 4000
# D grows with the root of N, which keeps a Nyström model as accurate as the exact one (Rudi,
# Camoriano and Rosasco 2015), until the D² of time and memory gets in the way.
_COMPONENTS_PER_ROOT, _MOST_COMPONENTS = 14, 3072
# The D×D float64 matrices that tuning and fitting hold at their largest.
_MATRICES = 12
_IMPORTANCE_OPERATIONS = 3e10


@saved_as(None, "best_estimator_ feature_importances_ validation_")
class AutoModel(BestEstimatorMixin, BaseEstimator, ABC):
    """Encodes, tunes on a sample, and fits an ordinary model on all rows."""

    n_components: Any
    categorical: Any
    progress: Progress
    random_state: Any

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
        seed, progress = arguments.seed(self.random_state), checked_progress(self.progress)
        X, y, encoder = self._open(X, y, seed)
        self._plan(X, y, sample_weight, encoder)
        dataset, fitted, sample = self._sample(X, y, sample_weight, encoder, seed)
        n_rows = dataset.X.shape[0]
        D, growth = self._width(n_rows), max(1.0, n_rows / encoder.sample_size)
        with counter(progress, "Tuning") as report:
            # Beyond this width, the best penalty hardly moves.
            tuned = tune(sample, self._loss, min(D, _MOST_COMPONENTS), growth, seed, report)
        features = kernel_map(sample, tuned.lengths, D, seed).set_params(encoder=encoder)
        best = self._final(features, tuned.penalty, tuned.delta)
        # The dataset has counted the rows, which the final fit then need not do again.
        X, y = replace(X, values=dataset.X), replace(y, values=dataset.sources["y"])
        best.fit(X, y, dataset.sources.get("sample_weight"), checkpoint=checkpoint)
        self._keep(best, fitted, sample, tuned)
        return self

    def plan(self, X: Data, y: Data, sample_weight: Data = None) -> Plan:
        """Return what the final fit will cost, with the tuning's read added. Reads no rows."""
        X, y, encoder = self._open(X, y, 0)
        final = self._plan(X, y, sample_weight, encoder)
        return replace(final, n_passes=final.n_passes + 1)

    def predict(self, X: Data) -> Any:
        """Return the best estimator's predictions; lazy for a lazy X."""
        return self._best.predict(X)

    def _open(self, X: Data, y: Data, seed: int) -> tuple[Input, Input, TableEncoder]:
        if not isinstance(self.n_components, str) or self.n_components != "auto":
            arguments.integer("n_components, unless 'auto',", self.n_components)
        encoder = TableEncoder(categorical=self.categorical, target_means=True, random_state=seed)
        X, y = open_for(IdentityFeatures(encoder=encoder), X, y)
        wanted = max(_SAMPLE_CELLS // X.values.shape[1], _FEWEST_SAMPLE_ROWS)
        encoder.set_params(sample_size=min(wanted, _SAMPLE_ROWS))
        if self._loss != "log":
            numeric_targets(y.values, type(self).__name__)
        return X, _one_column(y, type(self).__name__), encoder

    def _width(self, n_rows: float) -> int:
        if self.n_components != "auto":
            return self.n_components
        # In steps, so that a little more or less free memory gives the same model.
        room = 256 * max(1, int(math.sqrt(max(free_memory(), 0) / (8 * _MATRICES)) / 256))
        return int(min(_COMPONENTS_PER_ROOT * math.sqrt(n_rows), _MOST_COMPONENTS, room))

    def _plan(self, X: Input, y: Input, weights: Data, encoder: TableEncoder) -> Plan:
        """Return the plan of a final fit, or raise if there could be none."""
        D = self._width(Dataset.of(X).n_rows or math.inf)
        features = NystromFeatures(D, kernel="matern", whiten="damped", encoder=encoder)
        with warnings.catch_warnings(action="ignore"):
            return self._final(features, 1.0, 1.0).plan(X, y, weights)

    def _final(self, features: Any, penalty: float, delta: float) -> Any:
        return model_for(self._loss, features, penalty, delta, progress=self.progress)

    def _sample(
        self, X: Input, y: Input, weights: Data, encoder: TableEncoder, seed: int
    ) -> tuple[Dataset, TableEncoder, Sample]:
        """Return the counted dataset, the fitted encoder and a sample, encoded out of fold."""
        dataset, runner = Dataset.of(X, weights, y=y), Runner(self.progress)
        size = encoder.sample_size
        targets = self._final(None, 1.0, 1.0)._read_targets(y.values, None)
        pending, names = PendingEncoder(encoder, X), tuple(dataset.sources)
        dataset, fitted, numbers, taken = pending.draw(dataset, size, seed, runner, names, targets)
        given = np.asarray(taken.get("sample_weight", np.ones(len(numbers))), float)
        rows = Rows(checked_rows(dataset, {"X": taken["X"]}, numbers).X, taken["y"], given)
        with placing_errors(numbers):
            piece = piece_of(targets, self._loss == "poisson", rows)
        require_weight(piece.weights.sum())
        sample = Sample(piece.X, piece.y.ravel(), piece.weights, targets.labels)
        return dataset, fitted, self._checked(sample, piece.classes).without_copies()

    @abstractmethod
    def _checked(self, sample: Sample, classes: Any) -> Sample: ...

    def _keep(self, best: Any, encoder: TableEncoder, sample: Sample, tuned: Tuned) -> None:
        fitted = best.features_.encoder_
        if fitted.get_feature_names_out().tolist() != encoder.get_feature_names_out().tolist():
            raise ValueError("X gave other rows when it was read again. Write it to Parquet first.")
        # The length scales belong to this encoding, so any refit must keep it.
        best.features = clone(best.features).set_params(encoder=FrozenEstimator(fitted))
        moves = _importances(best, sample.X)
        self.best_estimator_, self.feature_importances_ = best, moves / (moves.sum() or 1.0)
        self.validation_ = {
            "metric": METRICS[self._loss],
            "score": tuned.score,
            "constant": tuned.constant_score,
            "n_rows": len(tuned.held_out),
        }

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
    inputs, scores = model.features_.encoder_.input_columns_, model._scores()
    each = len(np.unique(inputs)) * model.features_.n_components_ * (2 * X.shape[1] + 100)
    rows = X[: int(np.clip(_IMPORTANCE_OPERATIONS / each, 30, 2000))]
    return Swaps(scores.outputs, rows, inputs, model.n_features_in_, 0)(Rows(rows))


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
