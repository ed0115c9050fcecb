"""The methods that read the rows once: for a summary alone, and for a model solved from one."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from scipy.linalg import LinAlgWarning
from sklearn.exceptions import ConvergenceWarning

from dask_rff.engine.runner import Progress, counter
from dask_rff.engine.sampling import RowDraw, Sample
from dask_rff.engine.threads import driver_threads
from dask_rff.features.transformer import map_of
from dask_rff.fit.job import Job
from dask_rff.fit.pipeline import Fitted
from dask_rff.fit.plan import Plan
from dask_rff.fit.predictor import Predictor
from dask_rff.linear.gram import missing_targets as gaps
from dask_rff.linear.gram import precision
from dask_rff.linear.gram.precision import Outcome
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.gram.summing import Summing
from dask_rff.linear.gram.system import CHOLESKY_MATRICES, Solved, Solver, System
from dask_rff.numerics.moments import require_weight
from dask_rff.numerics.precision import ROUNDINGS, safe_penalty, warn_if_cancelled
from dask_rff.utils.warning import warn


class Summarise:
    """The method of `gram`. With no model in view, its job comes with a precision."""

    def plan(self, job: Job, matrices: float = CHOLESKY_MATRICES) -> Plan:
        expected = precision.expected(job)
        memory = Summing(replace(job, precision=expected)).budget(matrices)
        return job.plan(memory, expected, job.spec.draws, reads=1)

    def draws(self, job: Job) -> list[RowDraw]:
        return job.spec.draws

    def fit_sample(self, job: Job, sample: Sample) -> Job:
        if job.dataset.encoding is not None and not any(draw.census for draw in sample.draws):
            # Rows that are added to others must not lose what those others did not have.
            job = replace(job, dataset=replace(job.dataset, encoding=job.dataset.encoding.strict()))
        return replace(job.mapped(sample), precision=job.options.precision)

    def fit_all_rows(self, job: Job) -> Gram:
        return Summing(job).run()[0]


@dataclass(frozen=True)
class OnePass:
    """The method of the ridge and NMF models."""

    solver: Solver
    # Refuses a summary that does not suit the model.
    check: Callable[[Gram], None] = lambda g: None
    progress: Progress = False

    def plan(self, job: Job) -> Plan:
        matrices = self.solver.matrices(job.n_outputs, job.n_fitted)
        return Summarise().plan(replace(job, penalty=self.solver.penalty), matrices)

    def draws(self, job: Job) -> list[RowDraw]:
        return [*job.spec.draws, *precision.pilot_draws(job)]

    def fit_sample(self, job: Job, sample: Sample) -> Job:
        job = replace(job.mapped(sample, self.solver.trial), penalty=self.solver.penalty)
        pilot, watches = precision.pilot_rows(job, sample), self.solver.reports_residuals
        return precision.chosen(job, pilot, self.solver, watches_residuals=watches)

    def fit_all_rows(self, job: Job) -> Fitted:
        [outcome] = precision.repeat_if_inexact([job], self._attempt)
        return self._fitted(outcome.g, outcome.result)

    def solve_summary(self, g: Gram) -> Fitted:
        """Take the last two steps alone, for rows that have been summed already."""
        return self._fitted(g, self._solved(g))

    def _attempt(self, jobs: list[Job]) -> Iterator[Outcome[Solved]]:
        g, has_gaps = Summing(jobs[0]).run()
        if has_gaps and not g._moments.response_squares().any():
            raise ValueError("y has nothing to fit: its entries are all NaN or zero.")
        solved = self._solved(g)
        for _ in range(gaps.MOST_PASSES * has_gaps):
            own = Predictor.of(
                None,
                jobs[0].feature_map,
                solved.coef,
                solved.intercept,
                None,
                g._targets,
                "float64",
            )
            g = gaps.refilled(jobs[0], g, own)
            last, solved = solved, self._solved(g, solved)
            if gaps.has_settled(g, last.coef, solved.coef):
                break
        yield Outcome(jobs[0], g, solved.inexact_coef or solved.inexact_residuals, solved)

    def _solved(self, g: Gram, start: Solved | None = None) -> Solved:
        warn_if_cancelled(g._moments, g.precision, self.solver.penalty)
        require_weight(g.total_weight)
        self.check(g)
        system = System.of(g._moments, g.precision, centred=self.solver.centred)
        with driver_threads(g.n_components), counter(self.progress and "auto", "Solving") as report:
            return self.solver.solve(replace(system, start=start, report=report))

    def _fitted(self, g: Gram, solved: Solved) -> Fitted:
        if solved.inexact_coef:
            self._warn_of_rounding(g)
        if solved.unconverged:
            warn(solved.unconverged, ConvergenceWarning)
        g = replace(g, features=copy.copy(g.features), _source=None)
        parts = g.features._encoding, map_of(g.features), solved.coef, solved.intercept
        shown = {"coef_": solved.coef, "intercept_": solved.intercept, "precision_": g.precision}
        predictor = Predictor.of(*parts, None, g._targets, g.precision)
        return Fitted(predictor, g.features, shown | {"gram_": g} | solved.attributes)

    def _warn_of_rounding(self, g: Gram) -> None:
        exact = "Rescale X" if g.method == "blas" else "Pass method='blas'"
        remedy = exact if g.precision == "float64" else "Pass precision='float64'"
        safe = safe_penalty(g._moments, g.precision)
        enough = f" to {safe:.1g} or more" if safe > self.solver.penalty else ""
        warn(
            f"The {g.precision} summary is too coarse for so small an alpha: rounding error may "
            f"change predictions by more than {ROUNDINGS[g.precision].tolerance}. {remedy}, or "
            f"raise alpha{enough}.",
            LinAlgWarning,
        )
