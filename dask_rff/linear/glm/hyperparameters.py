"""alpha="auto" and delta="auto" for a fit by passes, by the held-out loss of a sample."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from dask_rff.features.base import FeatureMap, IdentityMap
from dask_rff.fit.losses import Huber, LogLoss, Loss, Squared
from dask_rff.fit.pieces import Piece, Survey
from dask_rff.linear.glm.objective import Minimum, Objective, Passes, Problem
from dask_rff.linear.glm.schedule import Tactics
from dask_rff.linear.ridge.solver import USUAL_PENALTY
from dask_rff.numerics.draws import Stream, generator
from dask_rff.numerics.flaws import clipped, originals
from dask_rff.utils.arrays import Array, default_block_size

SAMPLE_ROWS, _MOST_COMPONENTS, _N_FOLDS = 3000, 256, 4
# The penalty moves from the usual one by this factor, so many times at most. Classes that can be
# separated would take it ever lower, for a small gain and many more passes.
_STEP, _MOST_STEPS, _MOST_STEPS_DOWN = 4.0, 6, 4
# The Huber loss keeps 95% of the squared loss's efficiency at 1.345 deviations of normal noise,
# which is this many median absolute residuals.
_HUBER_MEDIANS = 2.0


def with_settings(problem: Problem, feature_map: FeatureMap, sample: Piece, n_rows: int) -> Problem:
    """Return the problem with a number for its penalty, and for any delta of its loss."""
    # A held-out copy of a fitted row would reward too small a penalty.
    sample = sample.rows(originals(sample.X, sample.y.reshape(len(sample.y), -1)))
    sample, loss = sample._replace(X=_sketch(feature_map, sample.X)), problem.loss
    if sample.classes is not None and isinstance(
        given := getattr(loss, "class_weight", 0), Mapping
    ):
        # The sample may lack a rare class. The fit checks the labels against all rows.
        loss = LogLoss(dict.fromkeys(sample.classes, 1.0) | dict(given))
    if isinstance(loss, Huber):
        # One wild value would outweigh the held-out loss of all other rows.
        sample = sample._replace(y=clipped(sample.y))
    if isinstance(loss, Huber) and loss.delta is None:
        rough = _Folds(sample, Squared(), problem.centred)
        typical = np.median(np.abs(rough.residuals(rough.best_penalty(_MOST_STEPS))), axis=0)
        spread = np.maximum(1e-6 * np.abs(sample.y - np.median(sample.y, axis=0)).mean(0), typical)
        problem = replace(
            problem, loss=(loss := Huber(_HUBER_MEDIANS * np.where(spread > 0, spread, 1)))
        )
    if not (problem.finds_penalty and _varies(sample, loss)):
        return problem
    # A signal that is too weak for the sample may well show in all the rows.
    most = _MOST_STEPS if n_rows <= SAMPLE_ROWS else _MOST_STEPS // 2
    penalty = _Folds(sample, loss, problem.centred).best_penalty(most)
    return replace(problem, penalty=penalty, finds_penalty=False)


def _varies(sample: Piece, loss: Loss) -> bool:
    """A sample that shows one class or no count says nothing, although all rows may."""
    if sample.classes is None:
        return bool(np.ptp(sample.y, axis=0).all())
    survey = Survey.of(sample)
    return len(loss.posed(survey, True)[1].weighted_classes(survey)) > 1


def _sketch(feature_map: FeatureMap, X: Array) -> Array:
    """Return the features, or fewer random mixtures of them that have about the same products."""
    if (D := feature_map.n_components) <= _MOST_COMPONENTS:
        return feature_map.transform(X)
    mixtures = generator(0, Stream.STARTS).standard_normal((_MOST_COMPONENTS, D))
    coef = feature_map.raw_coefficients(mixtures / np.sqrt(_MOST_COMPONENTS))
    return feature_map.raw.project(X, coef, "float64", default_block_size(D))


class _Folds:
    """Fits of one loss to a sample of features, each without a fold and from its last result."""

    def __init__(self, sample: Piece, loss: Loss, centred: bool) -> None:
        self._loss, self._responses = loss.posed(Survey.of(sample), centred)
        self._sample, self._centred, n_rows = sample, centred, len(sample.y)
        folds = np.arange(n_rows) % _N_FOLDS
        # Half of a full sample is enough to hold out.
        held_out = range(min(_N_FOLDS, n_rows, max(1, 2 * SAMPLE_ROWS // n_rows - 1)))
        self._pairs = [(sample.rows(folds != k), sample.rows(folds == k)) for k in held_out]
        self._last: list[Minimum | None] = [None] * len(self._pairs)

    def best_penalty(self, most_steps: int) -> float:
        """Walk from the usual penalty for as long as the held-out loss falls."""
        sample, start = self._sample, self._loss.link(self._responses.mean)[None]
        curvature = self._loss.hessian(self._responses.mean[None], start).mean()
        size = np.square(sample.X - sample.X.mean(axis=0)).sum(axis=1).mean() or 1.0
        # Log odds vary about as much however rare a class is.
        curvature = curvature if sample.classes is None else 0.25
        usual = USUAL_PENALTY * curvature * size * self._responses.whole(sample)[1].mean()
        if len(sample.y) < 2 * _N_FOLDS:
            return float(usual)
        loss_at = cache(lambda step: self._held_out_loss(usual * _STEP**step))
        step, direction = 0, -1 if loss_at(0) > loss_at(-1) else 1
        while -_MOST_STEPS_DOWN < step < most_steps and loss_at(step + direction) < 0.999 * loss_at(
            step
        ):
            step += direction
        return float(usual * _STEP**step)

    def residuals(self, penalty: float) -> Array:
        pairs = zip(self._pairs, self._fits(penalty), strict=True)
        return np.vstack([own.y - own.X @ fit.coef.T - fit.intercept for (_, own), fit in pairs])

    def _held_out_loss(self, penalty: float) -> float:
        total = 0.0
        for (_, own), fit in zip(self._pairs, self._fits(penalty), strict=True):
            point = fit.descent.point
            for rows, Y, weights in self._responses.batches(own):
                scores = own.X[rows] @ point[:, :-1].T + point[:, -1]
                total += float((weights @ self._loss.value(Y, scores)).sum())
        return total

    def _fits(self, penalty: float) -> list[Minimum]:
        (n_rows, D), responses = self._sample.X.shape, self._responses
        tactics = Tactics(n_rows, D, D, len(responses.mean), False, "float64", penalty, n_rows)
        # A penalty that is too small to fit well scores badly, which is all that need be known.
        problem = Problem(self._loss, penalty, self._centred, tol=1e-2, max_iter=30)
        fits = [
            Objective(Passes([training]), IdentityMap(D), problem, responses, tactics).minimum(last)
            for (training, _), last in zip(self._pairs, self._last, strict=True)
        ]
        self._last = [*fits]
        return fits
