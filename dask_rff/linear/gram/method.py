"""The two fitting methods that summarise the rows in one pass.

A *method* supplies the steps that `fit/pipeline.py` takes in order: `plan` checks the memory,
`draws` asks for sample rows, `fit_sample` fits the feature map and chooses the precision, and
`fit_all_rows` reads every row. `SummaryMethod` ends with the summary, a `Gram`, and `OnePassMethod`
goes on to solve a model from it.

They serve `gram`, the ridge models, and NMF with covariates and the squared loss. D is the number
of features.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from scipy.linalg import LinAlgWarning
from sklearn.exceptions import ConvergenceWarning

from dask_rff.engine.runner import Progress, pass_counter
from dask_rff.engine.sampling import RowDraw, Sample
from dask_rff.engine.threads import driver_threads
from dask_rff.features.transformer import map_of
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import Fitted
from dask_rff.fit.plan import Plan
from dask_rff.fit.predictor import Predictor
from dask_rff.linear.gram import missing_targets, precision, refinement
from dask_rff.linear.gram.precision import Attempt
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.gram.summing import GramPass
from dask_rff.linear.gram.system import CHOLESKY_MATRICES, Solved, Solver, System
from dask_rff.numerics.moments import require_weight
from dask_rff.numerics.precision import ROUNDINGS, safe_penalty, warn_if_cancelled
from dask_rff.utils.warning import warn


class SummaryMethod:
    """The method of `gram`, and of the later batches of `partial_fit`.

    There is no model by which to judge a precision, so the job's options must give one.
    """

    def plan(self, job: Job, n_matrices: float = CHOLESKY_MATRICES) -> Plan:
        """Return the cost of the pass, and of a solve that holds `n_matrices` of D×D."""
        expected = precision.expected_precision(job)
        budget = GramPass(replace(job, precision=expected)).budget(n_matrices)
        return job.plan(budget, expected, job.map_spec.draws, reads=1)

    def draws(self, job: Job) -> list[RowDraw]:
        return job.map_spec.draws

    def fit_sample(self, job: Job, sample: Sample) -> Job:
        """Return the job with its feature map fitted."""
        encoding = job.dataset.encoding
        # Fitting an encoder takes a census of the rows, so without one it was fitted on others.
        was_fitted_here = any(draw.census for draw in sample.draws)
        if encoding is not None and not was_fitted_here:
            # Refuse a new category, say, whose information the encoder would silently lose.
            job = replace(job, dataset=replace(job.dataset, encoding=encoding.strict()))
        return replace(job.fit_feature_map(sample), precision=job.options.precision)

    def fit_all_rows(self, job: Job) -> Gram:
        summary, _ = GramPass(job).run()
        return summary


@dataclass(frozen=True)
class OnePassMethod:
    """The method of the ridge and NMF models: summarise the rows, and solve from the summary.

    It takes further passes only if y has missing values, or if precision="auto" proves too coarse.
    """

    solver: Solver
    # Raises ValueError for a summary that does not suit the model.
    check_summary: Callable[[Gram], None] = lambda summary: None
    # Whether a slow solve shows a progress bar.
    progress: Progress = False
    # False if more rows will be added to the summary, which must then be accurate by itself.
    may_refine: bool = True

    def plan(self, job: Job) -> Plan:
        n_matrices = self.solver.matrices(job.n_outputs, job.n_components_if_known)
        return SummaryMethod().plan(replace(job, penalty=self.solver.penalty), n_matrices)

    def draws(self, job: Job) -> list[RowDraw]:
        return [*job.map_spec.draws, *precision.pilot_draws(job)]

    def fit_sample(self, job: Job, sample: Sample) -> Job:
        """Return the job with its feature map fitted and its precision chosen."""
        job = job.fit_feature_map(sample, self.solver.trial)
        job = replace(job, penalty=self.solver.penalty)
        chosen = precision.choose_precision(
            job,
            sample,
            self.solver,
            needs_residuals=self.solver.reports_residuals,
            may_refine=self._may_refine(job),
        )
        return replace(job, precision=chosen)

    def fit_all_rows(self, job: Job) -> Fitted:
        [attempt] = precision.repeat_if_inexact([job], self._attempt_fits)
        return self._build_fitted(attempt.summary, attempt.result)

    def fit_summary(self, summary: Gram) -> Fitted:
        """Fit on rows that have been summarised already."""
        return self._build_fitted(summary, self._solve(summary))

    def _attempt_fits(self, jobs: list[Job]) -> Iterator[Attempt[Solved]]:
        """Summarise and solve each job, in the precision that it has."""
        for job in jobs:
            summary, has_missing_targets = GramPass(job).run()
            if has_missing_targets and not summary._moments.response_squares().any():
                raise ValueError("y has nothing to fit: its entries are all NaN or zero.")
            solved = self._solve(summary)
            if has_missing_targets:
                summary, solved = self._refine_by_em(job, summary, solved)
            elif self._needs_refinement(job, summary, solved):
                summary, solved = self._refine_rounded(job, summary, solved)
            is_inexact = solved.inexact_coef or solved.inexact_residuals
            yield Attempt(job, summary, is_inexact, solved)

    def _may_refine(self, job: Job) -> bool:
        # A chosen penalty is kept above the rounding error, which refinement would not undo.
        # Missing targets have passes of their own.
        if self.solver.chooses_penalty or job.targets.allows_missing:
            return False
        return self.may_refine and job.options.precision is None

    def _needs_refinement(self, job: Job, summary: Gram, solved: Solved) -> bool:
        """Whether the summary was too coarse for the coefficients, and refinement can mend them."""
        if not solved.inexact_coef or solved.inexact_residuals or summary.precision == "float64":
            return False
        with driver_threads(summary.n_components):
            return self._may_refine(job) and refinement.can_refine(summary, self.solver.penalty)

    def _refine_rounded(self, job: Job, summary: Gram, solved: Solved) -> tuple[Gram, Solved]:
        """Correct the summary by an exact gradient and solve again, until the fit settles."""
        for _ in range(refinement.MAX_PASSES):
            previous_coef = solved.coef
            summary = refinement.corrected(job, summary, previous_coef)
            solved = self._solve(summary, warm_start=solved)
            if refinement.has_converged(summary, previous_coef, solved.coef):
                return summary, replace(solved, inexact_coef=False)
        return summary, solved

    def _refine_by_em(self, job: Job, summary: Gram, solved: Solved) -> tuple[Gram, Solved]:
        """Impute the missing values of y and solve again, until the fit stops changing."""
        for _ in range(missing_targets.MAX_EM_PASSES):
            previous_coef = solved.coef
            summary = missing_targets.impute(job, summary, previous_coef)
            solved = self._solve(summary, warm_start=solved)
            if missing_targets.has_converged(summary, previous_coef, solved.coef):
                break
        return summary, solved

    def _solve(self, summary: Gram, warm_start: Solved | None = None) -> Solved:
        """Check the summary, and run the solver on its normal equations."""
        warn_if_cancelled(summary._moments, summary.precision, self.solver.penalty)
        require_weight(summary.total_weight)
        self.check_summary(summary)
        system = System.of(summary._moments, summary.precision, centred=self.solver.centred)
        # Most solves are quick, so even progress=True shows a bar only after a delay.
        progress: Progress = "auto" if self.progress else False
        with driver_threads(summary.n_components), pass_counter(progress, "Solving") as report:
            return self.solver.solve(replace(system, start=warm_start, report=report))

    def _build_fitted(self, summary: Gram, solved: Solved) -> Fitted:
        """Warn of any problem with the final solve. Return its predictor and fitted attributes."""
        if solved.inexact_coef:
            self._warn_of_rounding(summary)
        if solved.unconverged:
            warn(solved.unconverged, ConvergenceWarning)

        # The model must not change if the user refits the summary's map, nor keep X alive.
        features = copy.copy(summary.features)
        summary = replace(summary, features=features, _source=None)
        feature_map = map_of(features)
        predictor = Predictor.of(
            features._encoding,
            feature_map,
            solved.coef,
            solved.intercept,
            link=None,
            targets=summary._targets,
            # A mixing makes large raw coefficients, whose terms cancel too much for float32.
            precision=summary.precision if feature_map.mixing is None else "float64",
        )
        attributes = {
            "coef_": solved.coef,
            "intercept_": solved.intercept,
            "precision_": summary.precision,
            "gram_": summary,
            **solved.attributes,
        }
        return Fitted(predictor, features, attributes)

    def _warn_of_rounding(self, summary: Gram) -> None:
        """Warn that the summary is too coarse for the penalty, with the remedy that applies."""
        if summary.precision != "float64":
            remedy = "Pass precision='float64'"
        elif summary.method != "blas":
            remedy = "Pass method='blas'"
        else:
            remedy = "Rescale X"
        safe_alpha = safe_penalty(summary._moments, summary.precision)
        how_far = f" to {safe_alpha:.1g} or more" if safe_alpha > self.solver.penalty else ""
        tolerance = ROUNDINGS[summary.precision].tolerance
        warn(
            f"The {summary.precision} summary is too coarse for so small an alpha: rounding error "
            f"may change predictions by more than {tolerance}. {remedy}, or raise alpha{how_far}.",
            LinAlgWarning,
        )
