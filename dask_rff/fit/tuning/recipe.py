"""The recipe: length scales by marginal likelihood, and then the penalty by held-out loss."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial, reduce

import numpy as np

from dask_rff.engine.threads import in_threads
from dask_rff.fit.tuning.sample import Examples
from dask_rff.maps.base import FeatureMap
from dask_rff.maps.nystrom import NystromFeatures
from dask_rff.maths.flaws import clipped
from dask_rff.maths.moments import absorb
from dask_rff.maths.precision import safe_penalty
from dask_rff.maths.targets import Targets
from dask_rff.predictor import Predictor
from dask_rff.routes.blas import BlasAccumulator
from dask_rff.solvers import losses
from dask_rff.solvers.by_passes import Minimum, Objective, Passes, Problem
from dask_rff.solvers.losses import loss_named
from dask_rff.solvers.pieces import Piece, Survey, with_features
from dask_rff.solvers.relevance import Relevance, learn_relevance
from dask_rff.solvers.ridge import RidgeSolver
from dask_rff.solvers.system import Solved, System
from dask_rff.solvers.tactics import Tactics
from dask_rff.utils.arrays import Array, default_block_size, row_slices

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
    held_out: Examples
    predicted: Array
    score: float
    constant_score: float


def kernel_map(sample: Examples, lengths: Array, n_components: int, seed: int) -> NystromFeatures:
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


def built(features: NystromFeatures, X: Array) -> FeatureMap:
    """Return the map for these rows, which are in random order."""
    return features._spec(X.shape[1]).build(X)


def tune(
    sample: Examples,
    loss: str,
    n_components: int,
    growth: float,
    seed: int,
    report: Callable[[str], None],
) -> Tuned:
    """Tune for a fit on `growth` times these rows. Held-out rows decide only the penalty."""
    folds, unit = sample.folds(), sample.weights.mean()
    report("length scales")
    relevances = in_threads(lambda fold: _relevance(fold, loss, seed), folds)
    maps = [
        built(kernel_map(training, relevance.lengths, n_components, seed), training.X)
        for (training, _), relevance in zip(folds, relevances, strict=True)
    ]
    lengths = np.exp(np.mean([np.log(relevance.lengths) for relevance in relevances], axis=0))
    ratio = math.exp(np.mean([math.log(relevance.penalty) for relevance in relevances]))
    # The ratio is one of variances, where the other losses take about a row's curvature.
    mean = np.average(sample.y, weights=sample.weights)
    first = float(unit * {"log": 0.1, "poisson": mean}.get(loss, ratio))
    held_out = joined([rows for _, rows in folds])

    def chosen(loss: str, delta: float, folds: list[tuple[Examples, Examples]]) -> Tuned:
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


def joined(parts: list[Examples]) -> Examples:
    X, y, weights = (
        np.concatenate([getattr(p, name) for p in parts]) for name in ("X", "y", "weights")
    )
    return replace(parts[0], X=X, y=y, weights=weights)


def score(loss: str, rows: Examples, predicted: Array) -> float:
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
        feature_map: FeatureMap,
        training: Examples,
        held_out: Examples,
        delta: float = 1.0,
        growth: float = 1.0,
    ) -> None:
        self.loss, self.held_out, self.least_penalty = loss, held_out, 0.0
        self._map, self._training, self._delta = feature_map, training, delta
        self._last: Minimum | None = None
        classes = tuple(range(training.y.max() + 1)) if loss == "log" else None
        y, step = training.y if classes else training.y[:, None], max(1024, len(training) // 8)
        self._targets, self._pieces = (
            Targets(loss == "log", classes),
            [
                Piece(rows.start, training.X[rows], y[rows], classes, training.weights[rows])
                for rows in row_slices(len(training), step)
            ],
        )
        if loss == "squared":
            block_size = default_block_size(feature_map.n_components)
            add = BlasAccumulator(feature_map.raw, self._targets, "float64", block_size)
            parts = in_threads(lambda piece: add(piece.X, piece.y, piece.weights), self._pieces)
            self._moments = reduce(absorb, parts).mixed(feature_map.mixing)
            # Rounding error grows with the rows, and the final fit must still outweigh it.
            self.least_penalty = 2 * growth * safe_penalty(self._moments, "float64")
        else:
            self._pieces = in_threads(
                partial(with_features, feature_map.raw, "float64"), self._pieces
            )

    def predict(self, penalty: float) -> Array:
        outputs = self.fitted(penalty).outputs(self.held_out.X)
        return outputs if self.loss == "log" else outputs[:, 0]

    def fitted(self, penalty: float) -> Predictor:
        loss, rows = loss_named(self.loss, self._delta), self._training
        found: Solved | Minimum
        if self.loss == "squared":
            system = System.of(self._moments, "float64", centred=True)
            found = RidgeSolver(penalty, centred=True, reports_residuals=False).solve(system)
        else:
            passes = Passes(self._pieces, in_threads)
            posed, responses = loss.posed(passes.run("survey", Survey.of, operator.add), True)
            sizes = len(rows), rows.X.shape[1], self._map.n_components, len(responses.mean)
            tactics = Tactics(*sizes, True, "float64", penalty, responses.weight)
            # A penalty that is too small to fit well scores badly, which is all that need be known.
            problem = Problem(posed, penalty, tol=1e-2, max_iter=50)
            found = self._last = Objective(passes, self._map, problem, responses, tactics).minimum(
                self._last
            )
        return Predictor.of(
            None, self._map, found.coef, found.intercept, loss.kept, self._targets, "float64"
        )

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


def _relevance(fold: tuple[Examples, Examples], loss: str, seed: int) -> Relevance:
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
