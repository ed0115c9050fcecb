"""An iterative fit from a planned job to coefficients: survey y, keep what fits, and descend."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Any

import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.exceptions import ConvergenceWarning

from dask_rff.engine.cache import cached
from dask_rff.engine.passes import Pass, counted, run_pass
from dask_rff.engine.runner import Runner, counter
from dask_rff.engine.threads import driver_threads
from dask_rff.maps.base import FeatureMap
from dask_rff.maps.features import Features, map_of
from dask_rff.maps.nystrom import tries_float32
from dask_rff.maths.descent import Descent, Evaluation, Inverse, descend
from dask_rff.maths.losses import Loss
from dask_rff.maths.targets import Classes
from dask_rff.models.iterative.costs import Costs
from dask_rff.models.iterative.curvature import Preconditioner, float32_factor_suffices
from dask_rff.models.iterative.journal import Journal
from dask_rff.models.iterative.passes import (
    GradientTask,
    Piece,
    Responses,
    Sums,
    Survey,
    merge_sums,
    piece_of,
    with_features,
)
from dask_rff.summary.job import Job
from dask_rff.summary.provenance import digest
from dask_rff.utils.arrays import Array, Matrix, Precision
from dask_rff.utils.warning import warn

# Below this many operations a pass takes milliseconds in either type.
_LARGE_PASS = 1e9
_FLOAT32_ERROR = 4 * float(np.finfo(np.float32).eps)
_PROBED_ROWS = 128


@dataclass(frozen=True)
class Problem:
    """A model's checked settings. `pose` gives the loss and its responses, once y is surveyed."""

    penalty: float
    centred: bool
    tol: float
    max_iter: int
    pose: Callable[[Survey], tuple[Loss, Responses]]
    are_counts: bool = False


@dataclass(frozen=True, eq=False)
class Fitted:
    features: Features
    coef: Array
    intercept: Array
    classes: Classes | None
    precision: Precision
    n_passes: int
    n_iter: int


def planned_costs(job: Job, problem: Problem) -> Costs:
    """Return the costs in the precision that is expected before the map is fitted."""
    N, p, D, _ = Costs(job, "float64").sizes
    is_worth_it = N * D * (2 * p + 60) > _LARGE_PASS and tries_float32(job.pending.features)
    is_safe = _float32_suffices(problem, 2.0, job.workload.total_weight / D)
    return Costs(
        job, job.options.precision or ("float32" if is_worth_it and is_safe else "float64")
    )


def fit_by_passes(
    job: Job, problem: Problem, checkpoint: Any, start: Array | None = None
) -> Fitted:
    """Fit the map and then the coefficients, from `start` (P×(D + 1)) if that is given."""
    runner = Runner(job.options.progress)
    dataset, sample = job.pending.sample(job.dataset, runner, targets=job.targets)
    job = replace(job, dataset=counted(dataset, runner), features=job.pending.fit(sample))
    del sample
    costs, mixing = planned_costs(job, problem), map_of(job.features).mixing
    if not (job.options.precision or mixing is None):
        exact = not _float32_suffices(problem, float(np.vdot(mixing, mixing)), 0.0)
        costs = Costs(job, "float64") if exact else costs
    with _passes_over(costs, problem) as passes, counter(job.options.progress, "Passes") as report:
        survey = passes.run("survey", partial(Survey.of, checkpoint is not None), add)
        loss, responses = problem.pose(survey)
        journal = Journal()
        if checkpoint is not None:
            journal = Journal.open(checkpoint, _identity(costs, problem, loss, responses, survey))
        objective = _Objective(passes, costs, problem, loss, responses, journal, report)
        found = descend(objective, objective.start(start), problem.tol, problem.max_iter)
        n_iter = found.n_evaluations
        if not job.options.precision and objective.needs_float64(found):
            warn(
                "float32 turned out too coarse for this fit, so the passes go on in float64. Pass "
                "precision='float64' to take it from the start.",
                LinAlgWarning,
            )
            objective.costs = Costs(job, "float64")
            found = descend(objective, found.point, problem.tol, problem.max_iter)
            n_iter += found.n_evaluations
    _warn_if_unconverged(found, problem, objective.costs.precision)
    unit = np.broadcast_to(responses.unit, len(found.point))
    coef, intercept = found.point[:, :-1] * unit[:, None], found.point[:, -1] * unit
    intercept, precision = intercept + responses.centre, objective.costs.precision
    return Fitted(job.features, coef, intercept, responses.classes, precision, passes.count, n_iter)


def _identity(
    costs: Costs, problem: Problem, loss: Loss, responses: Responses, survey: Survey
) -> dict[str, Any]:
    """Return all that decides the passes of a fit. `tol` and `max_iter` only end them."""
    own = [type(loss).__name__, digest(*vars(loss).values()), problem.centred]
    return {
        "data, chunks or block_size": survey.rows,
        "features": digest(*map_of(costs.job.features).definition()),
        "loss, alpha or class_weight": [*own, problem.penalty, digest(responses.class_weights)],
        "precision": costs.precision,
    }


def _float32_suffices(problem: Problem, gain: float, diagonal: float) -> bool:
    """Whether the penalty outweighs the rounding of the gradient, and that of the factor.

    `gain` is what the map makes of a unit error in each raw feature, as a sum of squares.
    `diagonal` is the curvature of one feature.
    """
    noise = gain * (_FLOAT32_ERROR / max(problem.tol, 1e-100)) ** 2
    return problem.tol >= 1e-5 and problem.penalty >= max(noise, _FLOAT32_ERROR * diagonal)


def _warn_if_unconverged(found: Descent, problem: Problem, precision: Precision) -> None:
    if found.error <= problem.tol:
        return
    if found.n_evaluations >= problem.max_iter:
        cause = f"in max_iter={problem.max_iter} passes"
        remedy = "Raise max_iter, or alpha, which makes the problem easier"
    else:
        cause = f"before the rounding error of {precision} stopped it"
        remedy = "Raise tol or alpha" + ", or pass precision='float64'" * (precision != "float64")
    warn(
        f"The fit did not converge {cause}: the scores may be off by about {found.error:.1g}, "
        f"and tol is {problem.tol:g}. {remedy}.",
        ConvergenceWarning,
    )


@dataclass(eq=False)
class _Passes:
    """Runs a function on the piece of every span, be that kept or read again."""

    rows: Any
    to_piece: Callable[[Any], Piece]
    costs: Costs
    count: int = 0

    def run(self, name: str, function: Callable[[Piece], Any], merge: Any) -> Any:
        self.count += 1
        # The passes share one bar, so each shows its own only if it is long.
        runner = Runner(self.costs.job.options.progress, self.costs.budget).quieter()
        task = partial(_chained, self.to_piece, function)
        return run_pass(Pass(name, self.rows, task, merge, self.costs.task_size, runner))


@contextmanager
def _passes_over(costs: Costs, problem: Problem) -> Iterator[_Passes]:
    job, (kept, _) = costs.job, costs.kept
    to_piece: Any = partial(piece_of, job.targets, problem.are_counts)
    if kept is None:
        yield _Passes(job.dataset, to_piece, costs)
        return
    if kept == "features":
        keep = partial(with_features, map_of(job.features).raw, costs.precision)
        to_piece = partial(_chained, to_piece, keep)
    runner = Runner(job.options.progress, costs.budget).quieter()
    # Only what fits in memory is kept, so no bytes are declared that might send it to files.
    with cached(job.dataset, to_piece, 0, costs.task_size, runner, "keep") as cache:
        yield _Passes(cache, Piece._make, costs)


def _chained(first: Callable[[Any], Any], second: Callable[[Any], Any], value: Any) -> Any:
    return second(first(value))


@dataclass(eq=False)
class _Objective:
    """The penalised loss of all rows, at points of P×(D + 1) whose last column is the intercept."""

    passes: _Passes
    costs: Costs
    problem: Problem
    loss: Loss
    responses: Responses
    journal: Journal
    report: Callable[[str], None]
    # A few rows on which to compare the precisions.
    probe: Matrix = None

    @property
    def feature_map(self) -> FeatureMap:
        return map_of(self.costs.job.features)

    @property
    def is_quadratic(self) -> bool:
        return self.loss.is_quadratic

    @property
    def passes_per_inverse(self) -> float:
        return self.costs.passes_per_inverse

    def _shares_factor(self, point: Array) -> bool:
        """Whether one factor serves all outputs, as it does while they have the same rows."""
        is_constant = self.is_quadratic or not point[:, :-1].any()
        return is_constant or not self.costs.has_room_for(len(point))

    def start(self, given: Array | None) -> Array:
        responses = self.responses
        point = np.zeros((len(responses.mean), self.feature_map.n_components + 1))
        point[:, -1] = self.loss.link(responses.mean) if self.problem.centred else 0.0
        if given is not None:
            point[:] = given
            point[:, -1] -= responses.centre
            point /= np.reshape(responses.unit, (-1, 1))
        return point

    def evaluate(self, point: Array, with_sample: bool) -> Evaluation:
        point, sums = self.journal.recorded(point, partial(self._sums, with_sample=with_sample))
        coef, mixing, penalty = point[:, :-1], self.feature_map.mixing, self.problem.penalty
        with np.errstate(over="ignore", invalid="ignore"):
            own = sums.gradient[:, :-1] if mixing is None else sums.gradient[:, :-1] @ mixing
            intercepts = sums.gradient[:, -1] if self.problem.centred else np.zeros(len(own))
            gradient = np.column_stack([own + penalty * coef, intercepts])
        value = sums.value + penalty / 2 * float(np.vdot(coef, coef))
        self.report(f"loss {value / self.responses.weight:.6g}")
        curvature = np.maximum(sums.curvature, 1e-30 * self.responses.weight)
        return Evaluation(point, value, gradient, curvature, sums.sample)

    def inverse(self, at: Evaluation) -> Inverse:
        if self.probe is None:
            self.probe = at.sample.X[:: max(1, at.sample.X.shape[0] // _PROBED_ROWS)].copy()
        # Counts can have far more curvature than the weights let the plan foresee.
        diagonal, penalty = at.curvature.mean() / at.point.shape[1], self.problem.penalty
        dtype = self.costs.factor_type if float32_factor_suffices(penalty, diagonal) else "float64"
        settings = penalty, self.problem.centred, dtype
        with driver_threads():
            divide = Preconditioner.of(self.feature_map, at.sample, at.curvature, *settings)
        return lambda gradient: self.loss.normalised(divide(gradient))

    def needs_float64(self, found: Descent) -> bool:
        """Whether float32 stopped the descent, or gives other scores than float64 at its end."""
        if self.costs.precision == "float64" or found.n_evaluations >= self.problem.max_iter:
            return False
        raw, coef = self.feature_map.raw, self.feature_map.raw_coefficients(found.point[:, :-1])
        single, double = (raw.project(self.probe, coef, t, _PROBED_ROWS) for t in _TYPES)
        return found.error > self.problem.tol or bool(np.abs(single - double).max() > 3e-4)

    def _sums(self, point: Array, with_sample: bool) -> Sums:
        costs, raw = self.costs, self.feature_map.raw
        task = GradientTask(
            self.loss,
            self.responses,
            costs.route.back_projector(raw, costs.precision),
            raw.amplitude,
            takes_kept=costs is self.passes.costs,
            coef=self.feature_map.raw_coefficients(point[:, :-1]),
            intercept=point[:, -1],
            sample_size=costs.sample_size * with_sample,
            is_shared=self._shares_factor(point),
        )
        return self.passes.run("gradient", task, partial(merge_sums, task.sample_size))


_TYPES: tuple[Precision, ...] = ("float32", "float64")
