"""The metrics that suit a fitted model on rows with known targets, each beside a constant's.

`dask-rff score` prints them. The constant is the best one for these same rows: their mean, or their
shares of the classes. Every metric comes from sums over the rows, so none are gathered.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import numpy as np
import scipy.special
from sklearn.base import BaseEstimator, is_classifier

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.reduction import DaskReduction
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.fit.estimator import Model
from dask_rff.fit.losses import ClippedLink, Poisson
from dask_rff.fit.predictor import Predictor
from dask_rff.fit.scoring import choose_targets, sum_residuals
from dask_rff.inputs.columns import output_order
from dask_rff.inspection.model_view import fitted_model
from dask_rff.numerics.moments import require_weight
from dask_rff.numerics.reduction import NamedArrays, add_named_arrays
from dask_rff.numerics.targets import Targets
from dask_rff.tabular.intervals.predictor import IntervalModel
from dask_rff.utils.arrays import Array, Data, dense

# For each metric, its value for the "model" and, where one has a meaning, for the "constant".
# Several targets have a list.
Metrics: TypeAlias = dict[str, dict[str, float | list[float]]]

# For the AUC, scores are counted in bins of asinh(score / 0.001), whose relative width is 0.05%.
_SCORE_UNIT = 1e-3
_BINS_PER_UNIT = 2000
_BINS_PER_SIGN = 2**15
# Keeps the logarithm of a probability or of a mean finite.
_TINY = 1e-300


def metrics(model: BaseEstimator, X: Data, y: Data, weights: Data, coverage: float) -> Metrics:
    """Score a model, a search or a self-tuning model. Any intervals are those of `coverage`."""
    estimator = fitted_model(model)
    if not isinstance(estimator, Model):
        # A diffusion classifier has no `Predictor`.
        return {"accuracy": {"model": estimator.score(X, y, weights)}}
    scorer = _Scorer(estimator, estimator._open_for_scoring(X, y, weights))
    if is_classifier(estimator):
        return scorer.of_labels()
    return scorer.of_numbers(getattr(model, "_interval_models", ()), coverage)


@dataclass(frozen=True, eq=False)
class _Scorer:
    model: Model
    dataset: Dataset

    @property
    def runner(self) -> Runner:
        return Runner(self.model._options().progress)

    def of_labels(self) -> Metrics:
        predictor = self.model._routed()
        targets = choose_targets(self.dataset.sources["y"], predictor.targets.classes)
        sums = self._sum(_LabelSums(predictor), targets)
        total = sums["true"].sum()
        require_weight(total)
        shares = sums["true"] / total
        found: Metrics = {"accuracy": _pair(sums["correct"].sum() / total, shares.max())}
        if "log loss" in sums:
            found["log loss"] = _pair(sums["log loss"] / total, scipy.special.entr(shares).sum())
        is_binary = len(shares) == 2
        if is_binary and shares.all():
            found["AUC"] = _pair(_area_under_curve(*sums["histograms"]), 0.5)

        # Of two classes the second is the positive one. More are averaged, each counting alike.
        averaged = [1] if is_binary else np.flatnonzero(sums["true"] + sums["predicted"])
        is_majority = np.arange(len(shares)) == shares.argmax()
        precisions = sums["correct"] / np.maximum(sums["predicted"], _TINY)
        recalls = sums["correct"] / np.maximum(sums["true"], _TINY)
        constant_precisions = is_majority * shares
        found["precision"] = _pair(
            precisions[averaged].mean(), constant_precisions[averaged].mean()
        )
        found["recall"] = _pair(recalls[averaged].mean(), is_majority[averaged].mean())
        return found

    def of_numbers(self, intervals: tuple[IntervalModel, ...], coverage: float) -> Metrics:
        predictor = self.model._routed()
        residuals = sum_residuals(self.dataset, predictor, self.model._task_size(), self.runner)
        variance, _, error_variance = residuals.squares / residuals.weight
        mean, _, bias = residuals.means
        found: Metrics = {
            "RMSE": _pair(np.sqrt(error_variance + bias**2), np.sqrt(variance)),
            "R2": _pair(residuals.r2(), 0.0),
        }
        link = predictor.link.inner if isinstance(predictor.link, ClippedLink) else predictor.link
        deviance = link if isinstance(link, Poisson) else None
        if not (intervals or deviance):
            return found

        if intervals:
            intervals[0].check_coverage(coverage)
        order = output_order(predictor.targets.names, self.dataset.target_names)
        outputs = np.arange(len(mean)) if order is None else np.argsort(order)
        task = _NumberSums(predictor, outputs, mean, deviance, intervals, coverage)
        sums = self._sum(task, predictor.targets)
        if deviance:
            found[deviance.metric] = _pair(*(sums["deviances"] / residuals.weight))
        if intervals:
            covered, width = sums["intervals"] / residuals.weight
            found["coverage"] = {"model": _plain(covered), "nominal": coverage}
            found["interval width"] = {"model": _plain(width)}
        return found

    def _sum(
        self, of_batch: Callable[[Array, Array, Array], NamedArrays], targets: Targets
    ) -> NamedArrays:
        """Add up `of_batch(X, Y, weights)` over all rows, in one pass."""
        passes: DaskReduction[Rows]
        passes = DaskReduction(self.dataset, self.model._task_size(), self.runner.quieter())
        span_sums = _SpanSums(self.model._routed(), targets, of_batch)
        return passes.reduce("score", span_sums, add_named_arrays)


@dataclass(frozen=True, eq=False)
class _SpanSums:
    predictor: Predictor
    targets: Targets
    of_batch: Callable[[Array, Array, Array], NamedArrays]

    def __call__(self, rows: Rows) -> NamedArrays:
        Y, _ = self.targets.responses(rows.y)
        weights = rows.weights_or_ones()
        batches = (batch for batch in self.predictor.batches(rows.X) if batch.stop)
        sums = (self.of_batch(rows.X[batch], dense(Y[batch]), weights[batch]) for batch in batches)
        return reduce(add_named_arrays, sums, {})


@dataclass(frozen=True, eq=False)
class _LabelSums:
    """The weight of each class's true, predicted and correct rows, and more where it applies."""

    predictor: Predictor

    def __call__(self, X: Array, Y: Array, weights: Array) -> NamedArrays:
        scores = self.predictor.scores(X)
        n_classes = scores.shape[1]
        true = Y.argmax(axis=1)
        predicted = scores.argmax(axis=1)
        sums = {
            "true": np.bincount(true, weights, n_classes),
            "predicted": np.bincount(predicted, weights, n_classes),
            "correct": np.bincount(true, weights * (true == predicted), n_classes),
        }
        if self.predictor.link is not None:
            probabilities = self.predictor.link.mean(scores)[np.arange(len(true)), true]
            sums["log loss"] = -weights @ np.log(np.maximum(probabilities, _TINY))
        if n_classes == 2:
            positions = _BINS_PER_UNIT * np.arcsinh((scores[:, 1] - scores[:, 0]) / _SCORE_UNIT)
            bins = np.floor(positions).clip(-_BINS_PER_SIGN, _BINS_PER_SIGN - 1).astype(int)
            cells = (2 * true + 1) * _BINS_PER_SIGN + bins
            sums["histograms"] = np.bincount(cells, weights, 4 * _BINS_PER_SIGN).reshape(2, -1)
        return sums


@dataclass(frozen=True, eq=False)
class _NumberSums:
    """For each column of y: the model's and the constant's deviance, and the intervals' sums."""

    predictor: Predictor
    # The model's output for each column of y.
    outputs: Array
    constant: Array
    deviance: Poisson | None
    intervals: tuple[IntervalModel, ...]
    coverage: float

    def __call__(self, X: Array, Y: Array, weights: Array) -> NamedArrays:
        predictions = self.predictor.outputs(X)[:, self.outputs]
        sums = {}
        if self.deviance:
            means = predictions, np.broadcast_to(self.constant, Y.shape)
            losses = [self.deviance.value(Y, np.log(np.maximum(mean, _TINY))) for mean in means]
            sums["deviances"] = 2 * weights @ np.array(losses)
        if self.intervals:
            bounds = [
                self.intervals[output].predict_interval(X, column, self.coverage)
                for output, column in zip(self.outputs, predictions.T, strict=True)
            ]
            lower, upper = np.transpose(bounds)
            sums["intervals"] = weights @ np.array([(lower <= Y) & (upper >= Y), upper - lower])
        return sums


def _area_under_curve(negatives: Array, positives: Array) -> float:
    """Return the chance that a positive row has the higher bin, with half of it for a tie."""
    negatives_below = negatives.cumsum() - negatives / 2
    return float(positives @ negatives_below / (positives.sum() * negatives.sum()))


def _pair(model: Array | float, constant: Array | float) -> dict[str, float | list[float]]:
    return {"model": _plain(model), "constant": _plain(constant)}


def _plain(values: Array | float) -> float | list[float]:
    return np.squeeze(values).astype(float).tolist()
