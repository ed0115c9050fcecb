"""The recipe: length scales by marginal likelihood, and then the penalty by held-out loss."""

import math
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.exceptions import ConvergenceWarning

from dask_rff.engine.threads import FEW_THREADS, one_blas_thread
from dask_rff.maps.features import open_for
from dask_rff.maps.nystrom import NystromFeatures
from dask_rff.maths import losses
from dask_rff.maths.flaws import clipped
from dask_rff.maths.relevance import Relevance, learn_relevance
from dask_rff.maths.rounding import safe_penalty
from dask_rff.models.auto.sample import Sample
from dask_rff.models.iterative.estimators import KernelClassifier, KernelRegressor
from dask_rff.models.ridge import KernelRidge
from dask_rff.summary.functions import gram
from dask_rff.utils.arrays import Array

# The rows, landmarks and steps with which the length scales are learnt.
_RELEVANCE_ROWS, _RELEVANCE_LANDMARKS, _RELEVANCE_STEPS = 8000, 300, 30
_EXACT_ROWS, _MOST_ONE_HOT = 500, 16
# So few landmarks prefer a smoother kernel than the final map's many do. This halves the lengths.
_GAMMA = 2.0
_PENALTY_STEP, _MOST_PENALTY_STEPS = math.sqrt(10), 10
# The Huber loss keeps 95% of the squared loss's efficiency at 1.345 deviations of normal noise,
# which is this many median absolute residuals.
_HUBER_MEDIANS = 2.0
METRICS = {
    "squared": "RMSE",
    "huber": "mean absolute error",
    "poisson": "Poisson deviance",
    "log": "log loss",
}


@dataclass(frozen=True, eq=False)
class Tuned:
    """What was chosen, with the rows that were held out and the predictions for them."""

    lengths: Array
    penalty: float
    delta: float
    held_out: Sample
    predicted: Array
    score: float
    constant_score: float


def kernel_map(sample: Sample, lengths: Array, n_components: int, seed: int) -> NystromFeatures:
    """Return the unfitted map whose landmarks are distinct rows of the sample."""
    rows = sample.favouring_rare(2 * n_components, seed)
    first = np.sort(np.unique(rows.X, axis=0, return_index=True)[1])
    landmarks = rows[first].favouring_rare(n_components, seed + 1).X
    return NystromFeatures(
        len(landmarks),
        gamma=_GAMMA,
        kernel="matern",
        landmarks=landmarks,
        whiten="damped",
        length_scales=lengths,
    )


def model_for(loss: str, features: Any, penalty: float, delta: float, **options: Any) -> Any:
    """Return the ordinary model that minimises this loss."""
    options |= {"alpha": penalty}
    if loss == "squared":
        return KernelRidge(features, precision="float64", **options)
    options.setdefault("tol", 1e-3)
    if loss == "log":
        return KernelClassifier(features, **options)
    return KernelRegressor(features, loss=loss, delta=delta, **options)


def tune(
    sample: Sample,
    loss: str,
    n_components: int,
    growth: float,
    seed: int,
    report: Callable[[str], None],
) -> Tuned:
    """Tune for a fit on `growth` times these rows. Held-out rows decide only the penalty."""
    folds, unit = sample.folds(), sample.weights.mean()
    report("length scales")
    # NumPy and SciPy each bring a BLAS, and on such small matrices their idle threads compete.
    with one_blas_thread, ThreadPoolExecutor(FEW_THREADS) as pool:
        relevances = list(pool.map(lambda fold: _relevance(fold, loss, seed), folds))
    maps = [
        kernel_map(training, relevance.lengths, n_components, seed).fit(training.X[:1])
        for (training, _), relevance in zip(folds, relevances, strict=True)
    ]
    lengths = np.exp(np.mean([np.log(relevance.lengths) for relevance in relevances], axis=0))
    ratio = math.exp(np.mean([math.log(relevance.penalty) for relevance in relevances]))
    # The ratio is one of variances, where the other losses take about a row's curvature.
    mean = np.average(sample.y, weights=sample.weights)
    first = float(unit * {"log": 0.1, "poisson": mean}.get(loss, ratio))
    held_out = joined([rows for _, rows in folds])

    def chosen(loss: str, delta: float, folds: list[tuple[Sample, Sample]]) -> Tuned:
        paths = [Path(loss, f, *fold, delta, growth) for f, fold in zip(maps, folds, strict=True)]
        penalty, predicted = best_penalty(paths, first, report)
        constant = np.concatenate([path.constant() for path in paths])
        scores = (score(loss, held_out, values) for values in (predicted, constant))
        return Tuned(lengths, penalty, delta, held_out, predicted, *scores)

    if loss != "huber":
        return chosen(loss, 1.0, folds)
    # A least-squares fit without the outliers shows how large the ordinary residuals are.
    tamed = [(replace(training, y=clipped(training.y)), rows) for training, rows in folds]
    rough = chosen("squared", 1.0, tamed)
    typical = float(np.median(np.abs(rough.predicted - held_out.y)))
    return chosen(loss, _HUBER_MEDIANS * typical or 1.0, folds)


def joined(parts: list[Sample]) -> Sample:
    X, y, weights = (
        np.concatenate([getattr(p, name) for p in parts]) for name in ("X", "y", "weights")
    )
    return replace(parts[0], X=X, y=y, weights=weights)


def score(loss: str, rows: Sample, predicted: Array) -> float:
    """Return the loss's entry of `METRICS`, for predictions or for labels' probabilities."""
    if loss == "log":
        terms = -np.log(np.maximum(predicted[np.arange(len(rows)), rows.y], 1e-15))
    elif loss == "poisson":
        terms = 2 * losses.Poisson().value(rows.y, np.log(np.maximum(predicted, 1e-300)))
    else:
        terms = np.abs(predicted - rows.y) ** (2 if loss == "squared" else 1)
    return float(np.average(terms, weights=rows.weights) ** (0.5 if loss == "squared" else 1))


class Path:
    """Fits one fold at any penalty: from one Gram, or else from the last fit's coefficients."""

    def __init__(
        self,
        loss: str,
        features: Any,
        training: Sample,
        held_out: Sample,
        delta: float = 1.0,
        growth: float = 1.0,
    ) -> None:
        self.loss, self.held_out, self.least_penalty = loss, held_out, 0.0
        self._features, self._training, self._delta = features, training, delta
        self._start: Array | None = None
        if loss == "squared":
            X, y, weights = training.X, training.y, training.weights
            self._gram = gram(
                X, y, features, sample_weight=weights, precision="float64", progress=False
            )
            # Rounding error grows with the rows, and the final fit must still outweigh it.
            self.least_penalty = 2 * growth * safe_penalty(self._gram._moments, "float64")

    def predict(self, penalty: float) -> Array:
        rows = self._training
        model = model_for(self.loss, self._features, penalty, self._delta, progress=False)
        if self.loss == "squared":
            return model.fit_gram(self._gram).predict(self.held_out.X)
        # A penalty that is too small to fit well scores badly, which is all that need be known.
        with warnings.catch_warnings():
            for category in (ConvergenceWarning, LinAlgWarning):
                warnings.simplefilter("ignore", category)
            model.set_params(tol=1e-2, max_iter=50)
            model._fit(*open_for(None, rows.X, rows.y), rows.weights, None, self._start)
        self._start = np.column_stack([np.atleast_2d(model.coef_), model.intercept_])
        return (model.predict_proba if self.loss == "log" else model.predict)(self.held_out.X)

    def constant(self) -> Array:
        """Return the best constant prediction for the held-out rows."""
        y, weights, n_rows = self._training.y, self._training.weights, len(self.held_out)
        if self.loss == "log":
            return np.tile(np.bincount(y, weights) / weights.sum(), (n_rows, 1))
        if self.loss == "huber":
            return np.full(n_rows, np.quantile(y, 0.5, weights=weights, method="inverted_cdf"))
        return np.full(n_rows, np.average(y, weights=weights))


def best_penalty(
    paths: list[Path], first: float, report: Callable[[str], None] = lambda _: None
) -> tuple[float, Array]:
    """Walk from the first penalty while the held-out loss falls. Return its predictions too."""
    held_out, least = joined([path.held_out for path in paths]), max(p.least_penalty for p in paths)

    @cache
    def tried(penalty: float) -> tuple[float, Array]:
        report(f"alpha {penalty:.2g}")
        predicted = np.concatenate([path.predict(penalty) for path in paths])
        return score(paths[0].loss, held_out, predicted), predicted

    def at(step: int) -> float:
        return max(max(first, least) * _PENALTY_STEP**step, least)

    def gains(old: int, new: int) -> bool:
        return (
            abs(new) <= _MOST_PENALTY_STEPS and (1 - 1e-4) * tried(at(old))[0] > tried(at(new))[0]
        )

    step, direction = 0, -1 if gains(0, -1) else 1
    while gains(step, step + direction):
        step += direction
    return at(step), tried(at(step))[1]


def _relevance(fold: tuple[Sample, Sample], loss: str, seed: int) -> Relevance:
    """Learn the length scales, with every row as a landmark or with other rows as landmarks.

    If only some of the rows were landmarks, tiny length scales would explain just those rows, and
    for a rare class or an outlier that would outweigh any true signal.
    """
    training, others = fold
    rows = training.favouring_rare(_RELEVANCE_ROWS, seed)
    if loss == "log":
        commonest = np.argsort(-np.bincount(rows.y), kind="stable")[:_MOST_ONE_HOT]
        Y = (rows.y[:, None] == commonest[int(len(commonest) == 2) :]).astype(float)
    elif loss == "poisson":
        # The root of a count has about the same noise at any mean.
        Y = np.sqrt(rows.y[:, None])
    else:
        Y = (clipped(rows.y) if loss == "huber" else rows.y)[:, None]
    landmarks = rows.X if len(rows) <= _EXACT_ROWS else others.X[:_RELEVANCE_LANDMARKS]
    return learn_relevance(rows.X, Y, rows.weights, landmarks, _RELEVANCE_STEPS)
