"""The method of `GramSearchCV`: one pass over the rows, then every candidate on every fold.

A *method* supplies the steps that `fit/pipeline.py` takes in order. The pass keeps a *summary*
(Z'Z and Y'Z) for each fold and feature map, from which all fits and squared errors follow. The
candidates that share a map's summaries are a *family*, and each family has one `Job`.

There are further passes in three cases: the summaries do not fit in memory together
(`search/schedule.py`), precision="auto" proves too coarse (`gram/precision.py`), or the score is
not the squared error (`search/row_scoring.py`).
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from operator import add

import numpy as np

from dask_rff.engine.passes import count_rows
from dask_rff.engine.reduction import DaskReduction
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import RowDraw, Sample
from dask_rff.features.transformer import map_of
from dask_rff.fit.job import Job
from dask_rff.fit.predictor import Predictor
from dask_rff.linear.gram import precision
from dask_rff.linear.gram.precision import Attempt
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.gram.summing import GramPass
from dask_rff.linear.search.folds import FoldAccumulator, FoldMoments, Folds, Partials
from dask_rff.linear.search.grid import Candidate, narrow_moments, widen_coef
from dask_rff.linear.search.row_scoring import FoldScorer, RowMetric
from dask_rff.linear.search.schedule import Schedule
from dask_rff.linear.search.scoring import Scores, score_family
from dask_rff.numerics.targets import Targets
from dask_rff.utils.arrays import Array
from dask_rff.utils.warning import warn


@dataclass(frozen=True, eq=False)
class Winner:
    """The best candidate of a family or of the whole grid, with its summary of all rows."""

    candidate: Candidate
    summary: Gram


class SearchMethod:
    """Runs one search. Afterwards `scores` and `n_passes` describe it.

    `row_metric` scores a row, or is None for minus the squared error.
    """

    # These two are set by `fit_sample`.
    _schedule: Schedule
    _sample: Sample

    def __init__(
        self, candidates: list[Candidate], folds: Folds, row_metric: RowMetric | None
    ) -> None:
        self._candidates = candidates
        self._folds = folds
        self._row_metric = row_metric
        self.scores = Scores()
        self.n_passes = 0

    def plan(self, job: Job) -> None:
        """Refuse a search that cannot fit in memory, and warn of one that needs several passes."""
        schedule = self._build_schedule(job)
        for family_job in schedule.jobs:
            GramPass(family_job).budget(schedule.solve_matrices(family_job))
        n_passes = len(schedule.batches(schedule.jobs))
        if n_passes > 1:
            warn(
                f"The summaries of {len(schedule.jobs)} maps and {self._folds.n_summaries} folds "
                f"do not fit in memory together, so the search reads the data {n_passes} times."
            )

    def draws(self, job: Job) -> list[RowDraw]:
        """Return the rows that each family needs to fit its map and to choose its precision."""
        draws = []
        for family_job in self._build_schedule(job).jobs:
            draws += family_job.map_spec.draws
            draws += precision.pilot_draws(family_job)
        return draws

    def fit_sample(self, job: Job, sample: Sample) -> list[Job]:
        """Return each family's job, and keep the sample.

        The maps are fitted later, one batch at a time, since they might not all fit in memory.
        """
        if self._folds.splitter is not None:
            # Random folds follow from the rows' numbers, which needs the lengths of the chunks.
            job = replace(job, dataset=count_rows(job.dataset, job.runner))
        self._sample = sample
        self._schedule = self._build_schedule(job)
        return self._schedule.jobs

    def fit_all_rows(self, jobs: list[Job]) -> Winner:
        """Score every candidate, and return the best."""
        # This is lazy, so that the summary of a family that has lost can be freed.
        attempts: Iterable[Attempt[Scores]] = precision.repeat_if_inexact(jobs, self._run_batches)
        if self._row_metric is not None:
            attempts = list(attempts)
            self._score_rows(attempts, self._row_metric)
        winners = map(self._record_family, attempts)
        return max(winners, key=lambda winner: self._ranking_key(winner.candidate))

    def _build_schedule(self, job: Job) -> Schedule:
        keeps_fits = self._row_metric is not None
        return Schedule.build(self._candidates, job, self._folds, keeps_fits=keeps_fits)

    def _run_batches(self, jobs: list[Job]) -> Iterator[Attempt[Scores]]:
        """Read the rows once for each batch of jobs, and yield the scores of each job's family."""
        schedule = self._schedule
        for batch in schedule.batches(jobs):
            runner = Runner(batch[0].options.progress, schedule.budget(batch))
            gram_passes = [GramPass(self._fit_map_and_precision(job)) for job in batch]
            accumulators = [gram_pass.accumulator for gram_pass in gram_passes]
            task = FoldAccumulator(accumulators, self._folds)
            reduction = DaskReduction[Rows](batch[0].dataset, schedule.task_size, runner)
            partials = reduction.reduce("search", task, task.merge)
            self.n_passes += 1

            for map_index, (job, gram_pass) in enumerate(zip(batch, gram_passes, strict=True)):
                summary, scores = self._score_map(gram_pass, map_index, partials)
                # This is the job as it came, so that a repeat in float64 starts afresh.
                yield Attempt(job, summary, is_inexact=bool(scores.inexact), result=scores)

    def _fit_map_and_precision(self, job: Job) -> Job:
        """Fit a family's map on the sample, and choose its precision unless this is a repeat."""
        # The smallest penalty asks the most of the bandwidth and of the precision.
        solvers = [candidate.solver for candidate in self._schedule.family_of(job)]
        solver = min(solvers, key=lambda solver: solver.penalty)
        job = job.fit_feature_map(self._sample, solver.trial)
        if job.precision is not None:
            return job
        # A score is a residual sum of squares, so that must be accurate too.
        chosen = precision.choose_precision(job, self._sample, solver, needs_residuals=True)
        return replace(job, precision=chosen)

    def _score_map(
        self, gram_pass: GramPass, map_index: int, partials: Partials
    ) -> tuple[Gram, Scores]:
        """Return one map's summary of all rows, and its family's scores by the squared error.

        The map's entries are removed from `partials`, which frees them.
        """
        names = [name for index, name in partials if index == map_index]
        # Whether any fold met a negative or a missing value.
        flags: Array = np.any([partials[map_index, name].flags for name in names], axis=0)
        moments_by_fold = {
            name: gram_pass.to_moments(partials.pop((map_index, name))) for name in names
        }
        fold_moments = FoldMoments.collect(moments_by_fold, self._folds)
        summary = gram_pass.to_summary(fold_moments.total, flags)
        scores = score_family(
            self._schedule.family_of(gram_pass.job),
            map_of(summary.features),
            fold_moments,
            summary.precision,
            keep_fits=self._schedule.keeps_fits,
        )
        return summary, scores

    def _score_rows(self, attempts: list[Attempt[Scores]], metric: RowMetric) -> None:
        """Read the rows once more, and overwrite every candidate's scores with this metric's."""
        # All families have the same rows and targets.
        job = attempts[0].job
        summary = attempts[0].summary
        predictors = {
            name: [_stack_fits(attempt, fold_index) for attempt in attempts]
            for fold_index, name in enumerate(self._folds.names)
        }
        # Where each candidate's scores belong, in the order of the predictors' outputs.
        destinations = [
            (attempt.result, index) for attempt in attempts for index in attempt.result.fold_fits
        ]
        targets = replace(
            job.workload.targets, classes=summary._moments.classes, flat=summary._flat
        )
        scorer = FoldScorer(
            metric,
            self._folds,
            targets,
            predictors,
            n_outputs=len(summary._moments.y_mean),
            n_candidates=len(destinations),
        )
        reduction = DaskReduction[Rows](job.dataset, self._schedule.task_size, job.runner)
        sums = reduction.reduce("score", scorer, add)
        self.n_passes += 1

        fold_weights = sums[:, -1:]
        means_by_candidate = (sums[:, :-1] / fold_weights).T
        for (scores, index), fold_means in zip(destinations, means_by_candidate, strict=True):
            scores.fold_scores[index] = fold_means.tolist()

    def _record_family(self, attempt: Attempt[Scores]) -> Winner:
        """Add a family's scores to `scores`. Return its best candidate, with that one's summary."""
        self.scores.extend(attempt.result)
        best = max(self._schedule.family_of(attempt.job), key=self._ranking_key)
        summary = attempt.summary
        moments = narrow_moments(summary._moments, map_of(summary.features), best.n_components)
        if moments is not summary._moments:
            features = summary.features._narrowed(len(moments.z_mean))
            summary = replace(summary, _moments=moments, features=features)
        return Winner(best, summary)

    def _ranking_key(self, candidate: Candidate) -> tuple[float, int]:
        """Order candidates by their mean score. A tie goes to the earlier in the grid."""
        mean_score = float(np.mean(self.scores.fold_scores[candidate.index]))
        return mean_score, -candidate.index


def _stack_fits(attempt: Attempt[Scores], fold_index: int) -> Predictor:
    """Return a family's fits without one fold as a single predictor, their outputs side by side."""
    summary = attempt.summary
    widest_map = map_of(summary.features)
    fits = [fold_fits[fold_index] for fold_fits in attempt.result.fold_fits.values()]
    predictor = Predictor.of(
        # Tasks encode the rows as they read them.
        encoding=None,
        feature_map=widest_map,
        coef=np.vstack([widen_coef(fit.coef, widest_map) for fit in fits]),
        intercept=np.concatenate([fit.intercept for fit in fits]),
        link=None,
        targets=Targets(labels=False),
        precision=summary.precision,
    )
    # Predictions never use quantised features, even if the summaries did.
    route = replace(attempt.job.options, precision=None).route(summary.features)
    return replace(predictor, project=route.projector(predictor.feature_map, predictor.precision))
