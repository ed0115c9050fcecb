"""The method of the factorisations that need passes: for counts, and for rows without features.

The whole model is fitted on the sample. If that leaves rows out, passes over all of them go on from
there.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Any

import numpy as np
from scipy.special import xlogy

from dask_rff.engine.checkpoints.journal import Journal
from dask_rff.engine.checkpoints.provenance import digest
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.memory import MemoryNeeds, budget
from dask_rff.engine.passes import Pass, run_pass
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner, counter
from dask_rff.engine.sampling import EVERY_INPUT, RowDraw, Sample, placing_errors
from dask_rff.engine.spans import TaskSize
from dask_rff.factors.from_rows import updates as steps
from dask_rff.factors.from_rows.entries import Entries
from dask_rff.factors.from_rows.on_sample import Factored, Factoring
from dask_rff.factors.from_rows.starts import MOST_CHOSEN_RANK
from dask_rff.factors.from_rows.updates import Point, Sums
from dask_rff.features.base import FeatureMap
from dask_rff.features.distances import rule_lengths
from dask_rff.fit.job import Job
from dask_rff.fit.plan import Plan
from dask_rff.fit.predictor import Predictor
from dask_rff.numerics.moments import require_weight
from dask_rff.utils.arrays import Array, Matrix, RowError, locate

TASK_SIZE = TaskSize(block_size=256, shortest=1024, longest=8192)
# The sample has about so many entries, zeros included, within these bounds on its rows.
_SAMPLE_ENTRIES, _SAMPLE_ROWS = 5 * 10**7, (5000, 50_000)
# Without features each row's amounts are found anew in every pass, which makes passes dear.
_MOST_PASSES = {True: 30, False: 8}
# The first gamma is this many times that of the landmarks' spacing, and a move multiplies it so.
_NARROWING = 2.5


@dataclass(frozen=True, eq=False)
class Choice:
    job: Job
    factored: Factored
    # How many of a row's own counts its features are worth.
    prior: float
    is_whole: bool


@dataclass(frozen=True, eq=False)
class FactorPasses:
    factoring: Factoring
    has_features: bool

    def plan(self, job: Job) -> Plan:
        size, n_rows = self.draws(job)[0].size, job.dataset.n_rows
        reads = 0 if n_rows is not None and n_rows <= size else _MOST_PASSES[self.has_features]
        return job.plan(self._budget(job), "float32", self.draws(job), reads)

    def draws(self, job: Job) -> list[RowDraw]:
        size = int(np.clip(_SAMPLE_ENTRIES // (job.n_outputs or 1), *_SAMPLE_ROWS))
        return [RowDraw(size, self.factoring.seed, EVERY_INPUT, purpose="factors"), *job.spec.draws]

    def fit_sample(self, job: Job, sample: Sample) -> Choice:
        draw = sample.largest("factors")
        assert draw is not None
        rows, prior, Z = sample.rows(draw), 0.0, None
        with (
            placing_errors(sample.numbers_of(draw)),
            counter(job.options.progress, "Steps") as report,
        ):
            factoring = replace(self.factoring, report=report)
            Y = Entries.of(rows.y, as_counts=factoring.is_poisson)
            require_weight(rows.weights_or_ones().sum())
            if not Y.totals.any():
                raise ValueError("y has nothing to factorise: its entries are all zero or missing.")
            if self.has_features:
                job, rank, prior = _with_map(job, sample, rows.X, Y, factoring)
                Z = _features(job.feature_map, rows.X)
            else:
                rank = factoring.chosen_rank(Y)
            factored = factoring.fitted(factoring.weighted(Y, rows.weights_or_ones()), Z, rank)
        return Choice(job, factored, prior, len(Y) < draw.size or len(Y) == job.dataset.n_rows)

    def fit_all_rows(self, choice: Choice) -> Choice:
        if choice.is_whole:
            return choice
        job, (A, W) = choice.job, choice.factored.point
        runner = Runner(job.options.progress, self._budget(job)).quieter()

        def run(name: str, function: Any, merge: Any) -> Any:
            return run_pass(Pass(name, job.dataset, function, merge, TASK_SIZE, runner))

        journal, settings = Journal(), self.factoring
        if job.checkpoint is not None:
            description = {"data": run("digest", _digest, add), "model": digest(A, W)}
            journal = Journal.open(job.checkpoint, description)

        def step(point: Point) -> tuple[Point, float]:
            task = partial(_sums, settings, job.feature_map if self.has_features else None, point)
            sums = Sums(**journal.recorded(lambda: run("factors", task, Sums.plus)._asdict()))
            if settings.is_poisson:
                return steps.after_counts(point, sums)
            W = steps.unit_columns(steps.swept(point[1], sums.columns, sums.sizes, 20))
            return (point[0], W), float(sums.loss)

        with counter(job.options.progress, "Passes") as report:
            found = replace(settings, report=report).descended(
                step, (A if self.has_features else A[:0], W), _MOST_PASSES[self.has_features]
            )
        kept = replace(choice.factored, point=found.point, losses=found.losses)
        return replace(choice, factored=kept)

    def _budget(self, job: Job) -> Any:
        D, P = job.spec.n_components, job.n_outputs or 1
        sums = 8 * (D + P) * (self.factoring.rank or MOST_CHOSEN_RANK)
        n_held = min(self.draws(job)[0].size, job.dataset.n_rows or _SAMPLE_ROWS[1])
        driver = 20 * sums + n_held * (5 * job.dataset.row_bytes + 8 * D)
        needs = MemoryNeeds(
            sums, 4 * sums, driver, 3 * job.dataset.row_bytes + 4 * D, job.map_bytes
        )
        if (memory := budget(job.dataset, TASK_SIZE, needs)).shortfall:
            raise MemoryError(f"This factorisation {memory.shortfall}. Store y as a sparse matrix.")
        return memory


def _with_map(
    job: Job, sample: Sample, X: Matrix, Y: Entries, factoring: Factoring
) -> tuple[Job, int, float]:
    """Fit the map, with its bandwidth chosen if need be. Return the rank and the prior too."""
    given = job.features
    may_move = getattr(given, "gamma", None) == "auto" and not given.__sklearn_is_fitted__()
    job = job.mapped(sample, None)
    kernel: Any = job.feature_map
    if may_move:
        [length] = rule_lengths(kernel.landmarks[:2000], ["nearest"], kernel.family, kernel.scale)
        kernel = replace(kernel, gamma=_NARROWING / length if 0 < length < np.inf else 1.0)

    def moved(move: int) -> FeatureMap:
        return replace(kernel, gamma=kernel.gamma * _NARROWING**move) if move else kernel

    move, rank, prior = factoring.trials(Y, lambda m: _features(moved(m), X), may_move=may_move)
    job.features._hold(moved(move), job.encoder.encoder)
    return job, rank, prior


def _features(feature_map: FeatureMap, X: Matrix) -> Array:
    if (Z := feature_map.transform(X, "float32")).min(initial=0) < 0:
        value, row, column = locate(Z, Z < 0)
        remedy = "KernelNMF needs non-negative features."
        raise RowError(f"The feature {column} is negative ({value})", row, remedy)
    # Smaller numbers change nothing, and their products would be subnormal and slow.
    Z[Z < 1e-12] = 0
    return Z


def _sums(factoring: Factoring, feature_map: FeatureMap | None, point: Point, rows: Rows) -> Sums:
    Y = Entries.of(rows.y, as_counts=factoring.is_poisson)
    Y, W = factoring.weighted(Y, rows.weights_or_ones()), point[1]
    if feature_map is not None:
        return steps.count_sums(Y, _features(feature_map, rows.X), point)
    if factoring.is_poisson:
        return steps.count_sums(Y, None, (steps.own_counts(Y, W), W))._replace(gains=point[0])
    return steps.squares_sums(Y, (steps.own_squares(Y, W), W))


def _digest(rows: Rows) -> int:
    y = Entries.of(rows.y, as_counts=True).values
    return int(digest(rows.start, rows.X, y.data, y.indices, y.indptr, rows.weights)[:32], 16)


def own_amounts(components: Predictor, W: Array, prior: float | None, rows: Rows) -> Array:
    """Return amounts from both X and y. For counts, X is worth `prior` of them."""
    Y, B = Entries.of(rows.y, as_counts=prior is not None), components.scores(rows.X)
    return steps.shrunk_squares(Y, W, B) if prior is None else steps.shrunk_counts(Y, W, B, prior)


def explained_deviance(dataset: Dataset, components: Predictor, W: Array, runner: Runner) -> float:
    """Compare the deviance of the shares with that of the same shares for every row."""

    def summed(scores: Callable[[Matrix], Array], basis: Array) -> list[Array]:
        task = partial(_deviances, scores, basis)
        sums = run_pass(Pass("score", dataset, task, np.add, TASK_SIZE, runner))
        return np.split(sums, [1, 2, 3, 3 + len(W)])

    loss, entropy, n_gaps, totals, exposures = summed(components.scores, W)
    shares = steps.unit_columns((totals / np.maximum(exposures, 1e-300))[:, None])
    # Each row's gaps change the constant shares of its other entries, which takes another pass.
    constant = summed(_ones, shares)[0] if n_gaps else entropy - totals @ np.log(shares)
    return float(1 - loss[0] / constant[0]) if constant > 1e-9 * totals.sum() else 0.0


def _ones(X: Matrix) -> Array:
    return np.ones((X.shape[0], 1))


def _deviances(scores: Callable[[Matrix], Array], W: Array, rows: Rows) -> Array:
    """Return half the deviance, Σ y log(y / s), the number of gaps, and two sums for each column.

    Those are its counts, and the depths of the rows in which it is present.
    """
    Y = Entries.of(rows.y, as_counts=True).scaled(rows.weights_or_ones())
    B, totals = np.maximum(scores(rows.X), steps.FLOOR), xlogy(Y.totals, Y.totals).sum()
    B /= np.maximum((B * (1 - Y.gaps @ W)).sum(axis=1, keepdims=True), 1e-30)
    counts, depths = Y.values.astype(float), Y.totals * B.sum(axis=1)
    losses = Y.ratio_sums(B, W)[2] - totals, xlogy(counts.data, counts.data).sum() - totals
    return np.r_[*losses, Y.gaps.nnz, counts.sum(axis=0), depths.sum() - Y.gaps.T @ depths]
