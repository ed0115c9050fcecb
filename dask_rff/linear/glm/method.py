"""The method that minimises any loss by passes: survey y, keep what fits in memory, and descend."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from operator import add
from typing import Any

import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.exceptions import ConvergenceWarning

from dask_rff.engine.cache import cached
from dask_rff.engine.checkpoints.journal import Journal
from dask_rff.engine.checkpoints.provenance import digest
from dask_rff.engine.passes import Pass, counted, run_pass
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner, counter
from dask_rff.engine.sampling import EVERY_INPUT, RowDraw, Sample, placing_errors
from dask_rff.engine.threads import driver_threads
from dask_rff.features.base import FeatureMap
from dask_rff.fit.job import Job
from dask_rff.fit.losses import Huber, Loss
from dask_rff.fit.pieces import Piece, Responses, Survey, with_features
from dask_rff.fit.pipeline import Fitted
from dask_rff.fit.plan import Plan
from dask_rff.fit.predictor import Predictor
from dask_rff.fit.scoring import check_class_labels
from dask_rff.inputs.opening import is_lazy
from dask_rff.linear.glm.costs import Costs
from dask_rff.linear.glm.gradient import Sums
from dask_rff.linear.glm.hyperparameters import SAMPLE_ROWS, with_settings
from dask_rff.linear.glm.objective import Minimum, Objective, Passes, Problem
from dask_rff.linear.gram import precision
from dask_rff.linear.gram.method import OnePass
from dask_rff.linear.ridge.solver import RidgeSolver
from dask_rff.numerics.moments import require_weight
from dask_rff.numerics.precision import ROUNDINGS
from dask_rff.numerics.targets import Targets
from dask_rff.utils.arrays import Array, Precision, on_host
from dask_rff.utils.warning import warn

# Reading a lazy row's number takes as long as this many operations.
_READING = 2000
_SETTINGS = "settings"


def cheapest_method(job: Job, problem: Problem) -> tuple[Job, "OnePass | ManyPasses"]:
    """Return passes, unless the loss is the squared one and a summary fits and costs less."""
    job = replace(job, penalty=problem.penalty)
    tactics = Costs(job, "float32").tactics
    reading = tactics.N * tactics.p * _READING * is_lazy(job.dataset.X)
    only_sums = job.route.name == "nufft" or job.options.precision in ("int16", "int8")
    if problem.loss.is_quadratic and (only_sums or tactics.favour_summary(reading)):
        exact = job.options.precision or ("float64" if problem.tol < 1e-5 else None)
        summed = replace(job, options=replace(job.options, precision=exact))
        method = OnePass(
            RidgeSolver(
                None if problem.finds_penalty else problem.penalty,
                problem.centred,
                reports_residuals=True,
            )
        )
        with suppress(MemoryError):
            method.plan(summed)
            return summed, method
    return job, ManyPasses(problem)


@dataclass(frozen=True)
class ManyPasses:
    """Only the driver holds a D×D matrix, which preconditions."""

    problem: Problem

    def plan(self, job: Job) -> Plan:
        costs = self._costs(job)
        kept, size = costs.kept
        reads = (1 if kept else 1 + self.problem.max_iter) + (
            not (job.dataset.is_counted or self.draws(job) or job.encoder.draws)
            and job.dataset.can_be_walked
        )
        return costs.job.plan(costs.budget, costs.precision, self.draws(job), reads, size)

    def draws(self, job: Job) -> list[RowDraw]:
        is_open = self.problem.finds_penalty or getattr(self.problem.loss, "delta", 0) is None
        own = RowDraw(
            SAMPLE_ROWS, job.spec.draw.seed if job.spec.draw else 0, EVERY_INPUT, purpose=_SETTINGS
        )
        return job.spec.draws + [own] * is_open

    def fit_sample(self, job: Job, sample: Sample) -> tuple[Problem, Costs]:
        job, problem = (
            replace(job.mapped(sample), dataset=counted(job.dataset, job.runner)),
            self.problem,
        )
        if draw := sample.largest(_SETTINGS):
            with placing_errors(sample.numbers_of(draw)):
                piece = piece_of(job.targets, problem.loss, sample.rows(draw))
            require_weight(piece.weights.sum())
            problem = with_settings(problem, job.feature_map, piece, job.dataset.X.shape[0])
        return problem, replace(self, problem=problem)._costs(job)

    def fit_all_rows(self, choice: tuple[Problem, Costs]) -> Fitted:
        (problem, costs), job = choice, choice[1].job
        with _passes_over(costs, problem.loss) as passes:
            loss, responses = passes.pose(problem)
            posed = replace(problem, loss=loss)
            objective = Objective(passes, job.feature_map, posed, responses, costs.tactics)
            found, used = objective.minimum(), costs.precision
            n_iter, fallback = found.descent.n_evaluations, ROUNDINGS[used].fallback
            if fallback and not job.options.precision and objective.is_inexact(found.descent):
                warn(
                    f"{used} turned out too coarse for this fit, so the passes go on in "
                    f"{fallback}. Pass precision='float64' to take it from the start.",
                    LinAlgWarning,
                )
                found, used = objective.in_precision(fallback).minimum(found), fallback
                n_iter += found.descent.n_evaluations
        self._warn_if_unconverged(found, used)
        targets = replace(job.fitted_targets, classes=responses.classes)
        parts = job.features._encoding, job.feature_map, found.coef, found.intercept
        shown: dict[str, Any] = {
            "coef_": found.coef,
            "intercept_": found.intercept,
            "precision_": used,
        }
        shown |= {"n_iter_": n_iter, "n_passes_": passes.count, "alpha_": problem.penalty}
        if isinstance(problem.loss, Huber):
            shown["delta_"] = np.squeeze(problem.loss.delta)[()]
        return Fitted(Predictor.of(*parts, problem.loss.kept, targets, used), job.features, shown)

    def _costs(self, job: Job) -> Costs:
        if job.options.precision in ("int16", "int8") or job.options.method == "nufft":
            raise ValueError(
                "Integer precisions and method='nufft' only make a Gram, which serves the squared "
                "loss where it fits in memory. Use precision='auto' and method='auto'."
            )
        job = replace(
            job, options=replace(job.options, method="blas"), penalty=self.problem.penalty
        )
        return Costs(job, precision.for_passes(job, self.problem.tol))

    def _warn_if_unconverged(self, found: Minimum, used: Precision) -> None:
        problem, descent = self.problem, found.descent
        if descent.error <= problem.tol:
            return
        if descent.n_evaluations >= problem.max_iter:
            cause = f"in max_iter={problem.max_iter} passes"
            remedy = "Raise max_iter, or alpha, which makes the problem easier"
        else:
            cause = f"before the rounding error of {used} stopped it"
            remedy = "Raise tol or alpha" + ", or pass precision='float64'" * (used != "float64")
        warn(
            f"The fit did not converge {cause}: the scores may be off by about "
            f"{descent.error:.1g}, and tol is {problem.tol:g}. {remedy}.",
            ConvergenceWarning,
        )


@dataclass(eq=False)
class _EnginePasses(Passes):
    """Runs a function on the piece of every span, be that kept or read again."""

    rows: Any
    to_piece: Callable[[Any], Piece]
    costs: Costs
    remark: Callable[[str], None]
    journal: Journal = field(default_factory=Journal)
    count: int = 0

    def pose(self, problem: Problem) -> tuple[Loss, Responses]:
        """Survey y in one pass, pose the loss for it, and open any checkpoint."""
        job = self.costs.job
        survey = self.run("survey", partial(_surveyed, job.checkpoint is not None), add)
        loss, responses = problem.loss.posed(survey, problem.centred)
        if responses.classes is not None:
            check_class_labels(responses.weighted_classes(survey))
        if job.checkpoint is not None:
            # This is all that decides the passes, since `tol` and `max_iter` only end them.
            own = [type(loss).__name__, digest(*vars(loss).values(), responses.class_weights)]
            description = {
                "data, chunks or block_size": survey.rows,
                "features": digest(*job.feature_map.definition()),
                "loss, alpha or class_weight": [*own, problem.centred, problem.penalty],
                "precision": self.costs.precision,
            }
            self.journal = Journal.open(job.checkpoint, description)
        return loss, responses

    def run(self, name: str, function: Callable[[Piece], Any], merge: Any) -> Any:
        self.count, job = self.count + 1, self.costs.job
        # The passes share one bar, so each shows its own only if it is long.
        runner = Runner(job.options.progress, self.costs.budget).quieter()
        task = partial(_chained, self.to_piece, function)
        return run_pass(Pass(name, self.rows, task, merge, job.task_size, runner))

    def back_projector(self, feature_map: FeatureMap, precision: Precision) -> Any:
        return self.costs.job.route.back_projector(feature_map, precision)

    def recorded(self, point: Array, run: Callable[[], Sums]) -> tuple[Array, Sums]:
        # A stored point differs from this one in its last bits, if other cores found it.
        stored = self.journal.recorded(lambda: {"point": point, **run().to_arrays()})
        return stored["point"], Sums.from_arrays(stored)

    def on_driver(self, order: int) -> AbstractContextManager[Any]:
        return driver_threads(order)

    def report(self, loss: float) -> None:
        self.remark(f"loss {loss:.6g}")


@contextmanager
def _passes_over(costs: Costs, loss: Loss) -> Iterator[_EnginePasses]:
    job, (kept, _) = costs.job, costs.kept
    to_piece: Any = partial(piece_of, job.targets, loss)
    with counter(job.options.progress, "Passes") as remark:
        if kept is None:
            yield _EnginePasses(job.dataset, to_piece, costs, remark)
            return
        if kept == "features":
            keep = partial(with_features, job.feature_map.raw, costs.precision)
            to_piece = partial(_chained, to_piece, keep)
        runner = Runner(job.options.progress, costs.budget).quieter()
        # Only what fits in memory is kept, so no bytes are declared that might send it to files.
        with cached(job.dataset, to_piece, 0, job.task_size, runner, "keep") as cache:
            yield _EnginePasses(cache, Piece._make, costs, remark)


def piece_of(targets: Targets, loss: Loss, rows: Rows) -> Piece:
    (Y, classes), weights = targets.responses(rows.y), rows.weights_or_ones()
    loss.check(y := Y if classes is None else Y.indices, weights)
    return Piece(rows.start or 0, rows.X, y, classes, weights).weighted()


def _surveyed(digests: bool, piece: Piece) -> Survey:
    parts = piece.start, on_host(piece.X), piece.y, repr(piece.classes), piece.weights
    return Survey.of(piece, int(digest(*parts)[:32], 16) if digests else 0)


def _chained(first: Callable[[Any], Any], second: Callable[[Any], Any], value: Any) -> Any:
    return second(first(value))
