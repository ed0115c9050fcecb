"""The method that fits `KernelRegressor` and `KernelClassifier` on all rows, by gradient passes.

A *method* supplies the steps that `fit/pipeline.py` takes in order. Here they are:

1. `plan` checks the memory, and `draws` asks for sample rows.
2. `fit_sample` fits the feature map, and chooses any automatic penalty or Huber delta.
3. `fit_all_rows` caches the rows or their features if they fit, summarises y in one pass, and runs
   L-BFGS with one more pass for each gradient.

A *pass* has a task for each *span* of consecutive rows, which it takes in the form of a
`TrainingRows`.

There are D features and P outputs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import add

import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.exceptions import ConvergenceWarning

from dask_rff.engine.cache import cached
from dask_rff.engine.checkpoints.provenance import additive_digest, digest
from dask_rff.engine.passes import count_rows
from dask_rff.engine.reduction import DaskReduction
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner, pass_counter
from dask_rff.engine.sampling import EVERY_INPUT, RowDraw, Sample, locating_row_errors
from dask_rff.engine.threads import driver_threads
from dask_rff.features.base import FeatureMap
from dask_rff.fit.job import Job
from dask_rff.fit.losses import Huber, Loss
from dask_rff.fit.pipeline import Fitted
from dask_rff.fit.plan import Plan
from dask_rff.fit.predictor import Predictor
from dask_rff.fit.scoring import check_class_labels
from dask_rff.fit.training_rows import (
    ResponseEncoder,
    TargetSummary,
    TrainingRows,
    with_cached_features,
)
from dask_rff.inputs.opening import is_lazy
from dask_rff.linear.glm.hyperparameters import N_SAMPLE_ROWS, choose_hyperparameters
from dask_rff.linear.glm.lbfgs import LBFGSResult
from dask_rff.linear.glm.objective import GLMFit, GLMObjective, GLMProblem
from dask_rff.linear.glm.resources import Resources, choose_gradient_precision
from dask_rff.linear.gram.method import OnePassMethod
from dask_rff.linear.ridge.solver import RidgeSolver
from dask_rff.numerics.moments import require_weight
from dask_rff.numerics.precision import ROUNDINGS
from dask_rff.numerics.targets import Targets
from dask_rff.utils.arrays import Precision, on_host
from dask_rff.utils.warning import warn

# The name by which the choice of hyperparameters finds its rows in the sample.
_HYPERPARAMETER_PURPOSE = "hyperparameters"
# Precisions in which a summary can be computed, but not a gradient.
_INTEGER_PRECISIONS = ("int16", "int8")
# A smaller `tol` needs float64, as in `float32_gradient_suffices`.
_MIN_TOL_FOR_ROUNDING = 1e-5


def choose_method(job: Job, problem: GLMProblem) -> tuple[Job, "OnePassMethod | GradientMethod"]:
    """Return the cheaper method for this problem, and the job as that method should run it.

    The squared loss is ridge regression, which one pass can solve through the summary Z'Z. That is
    chosen if it fits in memory, and either costs less or is what the job's options call for.
    """
    job = replace(job, penalty=problem.penalty)
    if not (problem.loss.is_quadratic and _prefers_summary(job)):
        return job, GradientMethod(problem)

    ridge_job = job
    if job.options.precision is None and problem.tol < _MIN_TOL_FOR_ROUNDING:
        ridge_job = replace(job, options=replace(job.options, precision="float64"))
    alpha = None if problem.chooses_penalty else problem.penalty
    ridge_method = OnePassMethod(RidgeSolver(alpha, problem.centred, reports_residuals=True))
    try:
        ridge_method.plan(ridge_job)
    except MemoryError:
        return job, GradientMethod(problem)
    return ridge_job, ridge_method


def _prefers_summary(job: Job) -> bool:
    """Whether a summary costs less than gradient passes, or is all that the job's options allow."""
    if job.route.name == "nufft" or job.options.precision in _INTEGER_PRECISIONS:
        return True
    cost_model = Resources(job, "float32").cost_model
    return cost_model.is_summary_cheaper(is_lazy=is_lazy(job.dataset.X))


@dataclass(frozen=True)
class GradientMethod:
    """Minimises any convex loss. No task holds a D×D matrix: only the preconditioner is one."""

    problem: GLMProblem

    def plan(self, job: Job) -> Plan:
        """Return the costs. Without a cache, the number of reads is an upper bound."""
        resources = self._resources(job)
        cache_plan = resources.cache_plan
        draws = self.draws(job)

        # One read fills the cache. Without one, the pass for y and each gradient read the input.
        n_reads = 1 if cache_plan.contents else 1 + self.problem.max_iter
        # The rows must be counted first. `Job.plan` includes that read if it samples them too, or
        # if no pass could do without it.
        is_sampled = bool(draws or job.encoder.draws)
        if not (job.dataset.is_counted or is_sampled) and job.dataset.can_skip_counting:
            n_reads += 1
        return resources.job.plan(
            resources.budget, resources.precision, draws, n_reads, cache_plan.n_bytes
        )

    def draws(self, job: Job) -> list[RowDraw]:
        """Return the rows that the feature map needs, and those for any automatic setting."""
        loss = self.problem.loss
        chooses_delta = isinstance(loss, Huber) and loss.delta is None
        if not (self.problem.chooses_penalty or chooses_delta):
            return job.map_spec.draws
        # With one seed, a smaller draw is the start of a larger, so the map's rows are reused.
        seed = job.map_spec.draw.seed if job.map_spec.draw else 0
        draw = RowDraw(N_SAMPLE_ROWS, seed, EVERY_INPUT, purpose=_HYPERPARAMETER_PURPOSE)
        return [*job.map_spec.draws, draw]

    def fit_sample(self, job: Job, sample: Sample) -> tuple[GLMProblem, Resources]:
        """Return the problem with its settings chosen, and the resources of the fitted job."""
        job = job.fit_feature_map(sample)
        # The preconditioner samples rows by their numbers, which needs the lengths of the chunks.
        job = replace(job, dataset=count_rows(job.dataset, job.runner))

        problem = self.problem
        draw = sample.largest(_HYPERPARAMETER_PURPOSE)
        if draw is not None:
            with locating_row_errors(sample.row_numbers_of(draw)):
                sample_rows = prepare_rows(job.targets, problem.loss, sample.rows(draw))
            require_weight(sample_rows.weights.sum())
            problem = choose_hyperparameters(
                problem, job.feature_map, sample_rows, n_rows=job.dataset.X.shape[0]
            )
        # The chosen penalty may allow another precision than its placeholder did.
        return problem, GradientMethod(problem)._resources(job)

    def fit_all_rows(self, choice: tuple[GLMProblem, Resources]) -> Fitted:
        """Run the passes, and return the predictor with its fitted attributes."""
        problem, resources = choice
        job = resources.job
        with (
            pass_counter(job.options.progress, "Passes") as report,
            _open_reduction(resources, problem.loss) as rows,
        ):
            standardised_problem, responses = _summarise_targets(rows, problem, resources)
            objective = GLMObjective(
                rows,
                job.feature_map,
                standardised_problem,
                responses,
                resources.cost_model,
                make_kernel=job.route.back_projector,
                factorisation_threads=driver_threads,
                on_evaluation=lambda mean_loss: report(f"loss {mean_loss:.6g}"),
            )
            solution = _minimise(objective, may_change_precision=job.options.precision is None)
        _warn_if_unconverged(problem, solution.fit.lbfgs, solution.precision)

        predictor = Predictor.of(
            job.features._encoding,
            job.feature_map,
            solution.fit.coef,
            solution.fit.intercept,
            link=problem.loss.predictor_link,
            targets=replace(job.fitted_targets, classes=responses.classes),
            precision=solution.precision,
        )
        attributes: dict[str, object] = {
            "coef_": solution.fit.coef,
            "intercept_": solution.fit.intercept,
            "precision_": solution.precision,
            "n_iter_": solution.n_evaluations,
            "n_passes_": rows.n_passes,
            "alpha_": problem.penalty,
        }
        if isinstance(problem.loss, Huber):
            # A scalar for a single output.
            attributes["delta_"] = np.squeeze(problem.loss.delta)[()]
        return Fitted(predictor, job.features, attributes)

    def _resources(self, job: Job) -> Resources:
        """Refuse options that cannot give a gradient, and choose the precision of the passes."""
        if job.options.precision in _INTEGER_PRECISIONS or job.options.method == "nufft":
            raise ValueError(
                "Integer precisions and method='nufft' only make a Gram, which serves the squared "
                "loss where it fits in memory. Use precision='auto' and method='auto'."
            )
        options = replace(job.options, method="blas")
        job = replace(job, options=options, penalty=self.problem.penalty)
        return Resources(job, choose_gradient_precision(job, self.problem.tol))


def prepare_rows(targets: Targets, loss: Loss, rows: Rows) -> TrainingRows:
    """Return these rows as a gradient pass takes them: checked, and without those of weight zero.

    A numeric y becomes n×P, and a label becomes the number of its class. Raises `RowError` for a
    y that the loss cannot take, such as a negative count.
    """
    Y, classes = targets.responses(rows.y)
    # For labels Y is a one-hot CSR matrix, so its column indices are the classes' numbers.
    y = Y if classes is None else Y.indices
    weights = rows.weights_or_ones()
    loss.check(y, weights)
    return TrainingRows(rows.start or 0, rows.X, y, classes, weights).without_zero_weights()


def _rows_with_features(
    targets: Targets, loss: Loss, raw_map: FeatureMap, precision: Precision, rows: Rows
) -> TrainingRows:
    """Return what `prepare_rows` does, with the rows' features attached for caching."""
    return with_cached_features(raw_map, precision, prepare_rows(targets, loss, rows))


@contextmanager
def _open_reduction(resources: Resources, loss: Loss) -> Iterator[DaskReduction[TrainingRows]]:
    """Yield the reduction over the job's rows. Any cache is filled first, and freed on leaving."""
    job = resources.job
    # The passes share one progress bar, so each shows its own only if it is long.
    runner = Runner(job.options.progress, resources.budget).quieter()
    cache_contents = resources.cache_plan.contents
    if cache_contents == "features":
        to_training_rows = partial(
            _rows_with_features, job.targets, loss, job.feature_map.raw, resources.precision
        )
    else:
        to_training_rows = partial(prepare_rows, job.targets, loss)

    if cache_contents is None:
        yield DaskReduction(job.dataset, job.task_size, runner, to_block=to_training_rows)
        return
    # The plan caches only what fits in memory. A row size of 0 keeps it from going to a file.
    row_bytes = 0
    with cached(job.dataset, to_training_rows, row_bytes, job.task_size, runner, "keep") as cache:
        # The cache hands each span back as a plain sequence of its fields.
        yield DaskReduction(cache, job.task_size, runner, to_block=TrainingRows._make)


def _summarise_targets(
    rows: DaskReduction[TrainingRows], problem: GLMProblem, resources: Resources
) -> tuple[GLMProblem, ResponseEncoder]:
    """Find the classes or the moments of y in one pass, and then open any checkpoint.

    Returns the problem with the loss that the solver minimises, and the conversion of y to the Y
    of that loss: standardised numbers, or one-hot labels.
    """
    job = resources.job
    has_checkpoint = job.checkpoint is not None
    target_summary = rows.reduce(
        "survey", partial(_summarise_span, with_digest=has_checkpoint), add
    )
    loss, responses = problem.loss.prepare(target_summary, problem.centred)
    if responses.classes is not None:
        check_class_labels(responses.classes_with_weight(target_summary))

    if has_checkpoint:
        loss_digest = digest(*vars(loss).values(), responses.class_weights)
        loss_settings = [type(loss).__name__, loss_digest, problem.centred, problem.penalty]
        # This is all that determines the passes, since `tol` and `max_iter` only end them. A key
        # appears in the error for a checkpoint that differs in it.
        description = {
            "data, chunks or block_size": target_summary.digest,
            "features": digest(*job.feature_map.definition()),
            "loss, alpha or class_weight": loss_settings,
            "precision": resources.precision,
        }
        rows.open_checkpoint(job.checkpoint, description)
    return replace(problem, loss=loss), responses


def _summarise_span(span_rows: TrainingRows, *, with_digest: bool) -> TargetSummary:
    """Summarise one span's y. `with_digest` adds a hash of its rows, which merging sums up."""
    if not with_digest:
        return TargetSummary.of(span_rows)
    span_digest = additive_digest(
        span_rows.start,
        on_host(span_rows.X),
        span_rows.y,
        repr(span_rows.classes),
        span_rows.weights,
    )
    return TargetSummary.of(span_rows, span_digest)


@dataclass(frozen=True, eq=False)
class _Solution:
    """The final fit, the precision in which it ended, and the gradients in all precisions."""

    fit: GLMFit
    precision: Precision
    n_evaluations: int


def _minimise(objective: GLMObjective, *, may_change_precision: bool) -> _Solution:
    """Run L-BFGS, and continue from its result in float64 if float32 proves too coarse."""
    precision = objective.cost_model.precision
    fit = objective.minimise()
    fallback = ROUNDINGS[precision].fallback if may_change_precision else None
    if fallback is None or not objective.is_inexact(fit.lbfgs):
        return _Solution(fit, precision, fit.lbfgs.n_evaluations)

    warn(
        f"{precision} turned out too coarse for this fit, so the passes go on in {fallback}. "
        "Pass precision='float64' to take it from the start.",
        LinAlgWarning,
    )
    refined = objective.with_precision(fallback).minimise(warm_start=fit)
    return _Solution(refined, fallback, fit.lbfgs.n_evaluations + refined.lbfgs.n_evaluations)


def _warn_if_unconverged(problem: GLMProblem, result: LBFGSResult, precision: Precision) -> None:
    """Warn if the solver stopped short of `tol`, with the cause and its remedy."""
    if result.error <= problem.tol:
        return
    if result.n_evaluations >= problem.max_iter:
        cause = f"in max_iter={problem.max_iter} passes"
        remedy = "Raise max_iter, or alpha, which makes the problem easier"
    else:
        cause = f"before the rounding error of {precision} stopped it"
        remedy = "Raise tol or alpha"
        if precision != "float64":
            remedy += ", or pass precision='float64'"
    warn(
        f"The fit did not converge {cause}: the scores may be off by about "
        f"{result.error:.1g}, and tol is {problem.tol:g}. {remedy}.",
        ConvergenceWarning,
    )
