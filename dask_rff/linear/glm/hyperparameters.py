"""Chooses alpha="auto" and Huber's delta="auto" by cross-validation on a sample of the rows.

Trying each penalty on all rows would cost many passes over them. So the candidates are fitted in
memory, on a few thousand rows and a random projection of their features. The loss is a sum over
rows, not a mean, so the penalty that suits the sample is used as it is for all rows.
`glm/method.py` and the self-tuning models call `choose_hyperparameters`.

P is the number of outputs.

This serves `KernelRegressor` and `KernelClassifier`, and the self-tuning models that build on them.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from dask_rff.features.base import FeatureMap, IdentityMap
from dask_rff.fit.losses import Huber, LogLoss, Loss, Squared
from dask_rff.fit.training_rows import TargetSummary, TrainingRows
from dask_rff.linear.glm.cost_model import CostModel
from dask_rff.linear.glm.objective import GLMFit, GLMObjective, GLMProblem
from dask_rff.linear.ridge.solver import TYPICAL_PENALTY
from dask_rff.numerics.cleaning import clip_outliers, deduplicated_rows
from dask_rff.numerics.draws import Stream, generator
from dask_rff.numerics.reduction import InMemoryReduction
from dask_rff.numerics.splitter import Splitter
from dask_rff.utils.arrays import Array, Matrix, default_block_size

# The Huber loss keeps 95% of the efficiency of least squares at a delta of 1.345 standard
# deviations of normal noise. That is 1.345 / 0.6745 median absolute residuals.
_DELTA_PER_MEDIAN_RESIDUAL = 2.0
# The second derivative of the logistic loss at a probability of one half.
_LOGISTIC_CURVATURE = 0.25

# The constants below are heuristics.

# The rows that are sampled for the choice.
N_SAMPLE_ROWS = 3000
# More features than this are projected down to this many.
_MAX_COMPONENTS = 256
_N_FOLDS = 4
# With fewer rows than two for each fold, the default penalty is kept.
_MIN_ROWS = 2 * _N_FOLDS

# The penalties that are tried are the default times a whole power of this.
_PENALTY_FACTOR = 4.0
_MAX_STEPS_UP = 6
# Separable classes would take the penalty ever lower, for a small gain and many more passes.
_MAX_STEPS_DOWN = 4
# A step is taken only if it lowers the validation loss to this share of what it was.
_MAX_LOSS_RATIO = 0.999

# The fits are rough. A penalty that is too small to converge in time scores badly, which is all
# that need be known of it.
_FIT_TOLERANCE = 1e-2
_FIT_MAX_ITER = 30
# For a y without noise, a floor on the typical residual, relative to the spread of y.
_MIN_RELATIVE_RESIDUAL = 1e-6


def choose_hyperparameters(
    problem: GLMProblem, feature_map: FeatureMap, sample: TrainingRows, n_rows: int
) -> GLMProblem:
    """Return the problem with its automatic penalty, and any automatic Huber delta, chosen.

    `sample` is a random sample of the `n_rows` rows that will be fitted. If its y is constant, the
    placeholder penalty is left as it is.
    """
    # A validation row that is a copy of a training row would reward too small a penalty.
    sample = sample.subset(deduplicated_rows(sample.X, sample.y.reshape(len(sample.y), -1)))
    sample = sample._replace(X=_sketch_features(feature_map, sample.X))

    if isinstance(problem.loss, Huber):
        # One outlier would outweigh the validation loss of all other rows.
        sample = sample._replace(y=clip_outliers(sample.y))
        if problem.loss.delta is None:
            problem = replace(problem, loss=Huber(_choose_delta(sample, problem.centred)))

    loss = _loss_for_sample(problem.loss, sample)
    if not (problem.chooses_penalty and _has_varying_targets(sample, loss)):
        return problem
    # A signal that is too weak to show in the sample may well show in all rows, so the penalty is
    # not raised as far if there are more.
    max_steps_up = _MAX_STEPS_UP if n_rows <= N_SAMPLE_ROWS else _MAX_STEPS_UP // 2
    penalty = _CrossValidation(sample, loss, problem.centred).choose_penalty(max_steps_up)
    return replace(problem, penalty=penalty, chooses_penalty=False)


def _sketch_features(feature_map: FeatureMap, X: Matrix) -> Array:
    """Return Z or, if that is wide, a Gaussian random projection with about the same Z Z'."""
    n_components = feature_map.n_components
    if n_components <= _MAX_COMPONENTS:
        return feature_map.transform(X)
    gaussian = generator(0, Stream.STARTS).standard_normal((_MAX_COMPONENTS, n_components))
    projection = feature_map.raw_coefficients(gaussian / np.sqrt(_MAX_COMPONENTS))
    return feature_map.raw.project(X, projection, "float64", default_block_size(n_components))


def _choose_delta(sample: TrainingRows, centred: bool) -> Array:
    """Return Huber's delta for each output, from the validation residuals of a ridge fit."""
    ridge = _CrossValidation(sample, Squared(), centred)
    residuals = ridge.validation_residuals(ridge.choose_penalty(_MAX_STEPS_UP))
    median_residual = np.median(np.abs(residuals), axis=0)
    y_spread = np.abs(sample.y - np.median(sample.y, axis=0)).mean(axis=0)
    scale = np.maximum(_MIN_RELATIVE_RESIDUAL * y_spread, median_residual)
    # For a constant output any delta will do.
    return _DELTA_PER_MEDIAN_RESIDUAL * np.where(scale > 0, scale, 1)


def _loss_for_sample(loss: Loss, sample: TrainingRows) -> Loss:
    """Return the loss with an explicit weight for each class of the sample, if some have one.

    The sample may lack a rare class that `class_weight` names, and the loss would take that label
    for a typing error. The fit itself checks the labels against all rows.
    """
    if sample.classes is None or not isinstance(loss, LogLoss):
        return loss
    if not isinstance(loss.class_weight, Mapping):
        return loss
    return LogLoss(dict.fromkeys(sample.classes, 1.0) | dict(loss.class_weight))


def _has_varying_targets(sample: TrainingRows, loss: Loss) -> bool:
    """Whether every output varies in the sample, or for labels, whether two classes have weight."""
    if sample.classes is None:
        return bool(np.ptp(sample.y, axis=0).all())
    target_summary = TargetSummary.of(sample)
    _, responses = loss.prepare(target_summary, True)
    return len(responses.classes_with_weight(target_summary)) > 1


class _Split(NamedTuple):
    training: TrainingRows
    validation: TrainingRows


def _split_sample(sample: TrainingRows) -> list[_Split]:
    """Return the splits to validate on: every fold of a small sample, and one of a full one."""
    n_rows = len(sample.y)
    folds = Splitter(_N_FOLDS).by_row(np.arange(n_rows))
    n_splits = max(1, 2 * N_SAMPLE_ROWS // n_rows - 1)
    return [
        _Split(training=sample.subset(folds != fold), validation=sample.subset(folds == fold))
        for fold in np.unique(folds)[:n_splits]
    ]


class _CrossValidation:
    """Fits of one loss, at any penalty, to the splits of a sample whose X is already features."""

    def __init__(self, sample: TrainingRows, loss: Loss, centred: bool) -> None:
        self._sample = sample
        self._centred = centred
        # The responses convert y to the Y of the loss: standardised numbers, or one-hot labels.
        self._loss, self._responses = loss.prepare(TargetSummary.of(sample), centred)
        self._splits = _split_sample(sample)
        # Each split's latest fit, from which its next one starts.
        self._warm_starts: list[GLMFit | None] = [None] * len(self._splits)

    def choose_penalty(self, max_steps_up: int) -> float:
        """Step up or down from the default penalty for as long as the validation loss falls."""
        default = self._default_penalty()
        if len(self._sample.y) < _MIN_ROWS:
            return default

        @cache
        def loss_at(step: int) -> float:
            return self._validation_loss(default * _PENALTY_FACTOR**step)

        direction = -1 if loss_at(0) > loss_at(-1) else 1
        step = 0
        while -_MAX_STEPS_DOWN < step < max_steps_up:
            improves = loss_at(step + direction) < _MAX_LOSS_RATIO * loss_at(step)
            if not improves:
                break
            step += direction
        return default * _PENALTY_FACTOR**step

    def validation_residuals(self, penalty: float) -> Array:
        """Return y less its prediction (rows × P), for the validation rows of all splits."""
        residuals = [
            split.validation.y - split.validation.X @ fit.coef.T - fit.intercept
            for split, fit in zip(self._splits, self._fit_splits(penalty), strict=True)
        ]
        return np.vstack(residuals)

    def _default_penalty(self) -> float:
        """Return ridge's typical penalty, scaled by the trace of a typical row's Hessian."""
        sample = self._sample
        if sample.classes is None:
            mean = self._responses.mean
            curvature = self._loss.hessian(mean[None], self._loss.link(mean)[None]).mean()
        else:
            # Log odds vary about as much however rare a class is, so its frequency is ignored.
            curvature = _LOGISTIC_CURVATURE
        squared_norm = np.square(sample.X - sample.X.mean(axis=0)).sum(axis=1).mean() or 1.0
        # These weights include any class weights.
        _, weights = self._responses.encode(sample)
        return float(TYPICAL_PENALTY * curvature * squared_norm * weights.mean())

    def _validation_loss(self, penalty: float) -> float:
        """Return the weighted loss, summed over the validation rows of all splits."""
        total = 0.0
        for split, fit in zip(self._splits, self._fit_splits(penalty), strict=True):
            # The solver's point predicts the Y of the loss, where `fit.coef` predicts y.
            coef = fit.lbfgs.point[:, :-1]
            intercept = fit.lbfgs.point[:, -1]
            for rows, Y, weights in self._responses.encode_batches(split.validation):
                scores = split.validation.X[rows] @ coef.T + intercept
                total += float((weights @ self._loss.value(Y, scores)).sum())
        return total

    def _fit_splits(self, penalty: float) -> list[GLMFit]:
        """Fit the training rows of each split, and keep the results as the next warm starts."""
        n_rows, n_components = self._sample.X.shape
        cost_model = CostModel(
            n_rows=n_rows,
            n_inputs=n_components,
            n_components=n_components,
            n_scores=len(self._responses.mean),
            has_mixing=False,
            precision="float64",
            penalty=penalty,
            total_weight=n_rows,
        )
        problem = GLMProblem(
            self._loss, penalty, self._centred, tol=_FIT_TOLERANCE, max_iter=_FIT_MAX_ITER
        )
        identity = IdentityMap(n_components)
        fits = []
        for split, warm_start in zip(self._splits, self._warm_starts, strict=True):
            rows = InMemoryReduction([split.training])
            objective = GLMObjective(rows, identity, problem, self._responses, cost_model)
            fits.append(objective.minimise(warm_start))
        self._warm_starts = list(fits)
        return fits
