"""Running a search: as many maps in each pass as memory allows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import add
from typing import Any

import numpy as np

from dask_rff.engine.memory import Budget, MemoryNeeds, budget
from dask_rff.engine.passes import Pass, counted, run_pass
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import RowDraw, Sample
from dask_rff.features.transformer import map_of
from dask_rff.fit.job import Job
from dask_rff.fit.predictor import Predictor
from dask_rff.linear.gram import precision
from dask_rff.linear.gram.precision import Outcome
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.gram.summing import Summing
from dask_rff.linear.gram.system import SPECTRAL_MATRICES
from dask_rff.linear.search.folds import FoldAccumulator, Folds
from dask_rff.linear.search.grid import Candidate, families
from dask_rff.linear.search.rescoring import FoldScorer, RowScore
from dask_rff.linear.search.scoring import (
    Scores,
    folds_at_once,
    narrowed,
    score,
    shares_reduction,
    split,
    widened,
)
from dask_rff.numerics.targets import Targets
from dask_rff.utils.warning import warn


@dataclass(frozen=True, eq=False)
class Best:
    """The leading candidate, and its summary of all rows."""

    # The score, and for a tie the earlier place in the grid.
    standing: tuple[float, int]
    candidate: Candidate
    g: Gram


class Search:
    """The method of `GramSearchCV`, which keeps the scores as it goes.

    Candidates that can share a summary are a family, and the job of a family is that of its
    widest map.
    """

    def __init__(self, grid: list[Candidate], folds: Folds, row_score: RowScore | None) -> None:
        self._grid, self._folds, self._row_score = grid, folds, row_score
        self.scores, self.n_passes = Scores(), 0

    def plan(self, job: Job) -> None:
        for own in (jobs := self._jobs_on(job)):
            Summing(own).budget(self._matrices(own))
        if (n_reads := len(self._batches(jobs))) > 1:
            warn(
                f"The summaries of {len(jobs)} maps and {self._folds.n_summaries} folds do not fit "
                f"in memory together, so the search reads the data {n_reads} times."
            )

    def draws(self, job: Job) -> list[RowDraw]:
        jobs = self._jobs_on(job)
        return [d for own in jobs for d in (*own.spec.draws, *precision.pilot_draws(own))]

    def fit_sample(self, job: Job, sample: Sample) -> list[Job]:
        # The maps are fitted a batch at a time, since all of them might not fit in memory.
        self._sample = sample
        if self._folds.seed is not None:
            job = replace(job, dataset=counted(job.dataset, job.runner))
        return self._jobs_on(job)

    def fit_all_rows(self, jobs: list[Job]) -> Best:
        outcomes = precision.repeat_if_inexact(jobs, self._attempt)
        if self._row_score is not None:
            outcomes = self._rescored(list(outcomes), self._row_score)
        return max(map(self._record, outcomes), key=lambda leader: leader.standing)

    def _jobs_on(self, job: Job) -> list[Job]:
        """Return each family's job, with the rows and the encoder of this one."""
        n = self._folds.n_summaries
        rows: dict[str, Any] = {"dataset": job.dataset, "encoder": job.encoder, "n_folds": n}
        grouped = families([replace(c, job=replace(c.job, **rows)) for c in self._grid])
        self._families = {members[0].job.features._family(): members for members in grouped}
        jobs = [replace(f[0].job, penalty=min(m.solver.penalty for m in f)) for f in grouped]
        # One task size for all, so that how the families share passes cannot change a bit.
        widest = max(own.spec.n_components for own in jobs)
        sizes = (own.route.task_size(widest, n) for own in jobs)
        self._size = max(sizes, key=lambda size: size.longest)
        return jobs

    def _members(self, job: Job) -> list[Candidate]:
        return self._families[job.features._family()]

    def _matrices(self, job: Job) -> float:
        members = self._members(job)
        sizes = [m.solver.matrices(job.n_outputs, m.job.n_fitted) for m in members]
        return max(*sizes, SPECTRAL_MATRICES * shares_reduction(members))

    def _prepared(self, job: Job) -> Summing:
        # The least penalty asks the most of the bandwidth and of the precision.
        solver = min((member.solver for member in self._members(job)), key=lambda own: own.penalty)
        job = job.mapped(self._sample, solver.trial)
        if job.precision is None:
            pilot = precision.pilot_rows(job, self._sample)
            job = precision.chosen(job, pilot, solver, watches_residuals=True)
        return Summing(job)

    def _batches(self, jobs: list[Job]) -> list[list[Job]]:
        """Put each job, the largest first, into the first pass that has room for it."""
        batches: list[list[Job]] = []
        for job in sorted(jobs, key=lambda job: -job.workload.n_components):
            if shortfall := self._budget([job]).shortfall:
                raise MemoryError(
                    f"A search with n_components={job.workload.n_components:,} and "
                    f"{self._folds.n_summaries} folds {shortfall}. Use fewer components or folds."
                )
            roomy = (batch for batch in batches if not self._budget([*batch, job]).shortfall)
            if (batch := next(roomy, None)) is None:
                batches.append([job])
            else:
                batch.append(job)
        return batches

    def _budget(self, batch: list[Job]) -> Budget:
        n, dataset = self._folds.n_summaries, batch[0].dataset
        each = [Summing(job).needs(self._matrices(job)) for job in batch]
        held, largest = n * sum(needs.partial for needs in each), max(e.partial for e in each)
        mixings = sum(8 * job.spec.mixing_order**2 for job in batch)
        # Beside the folds: their total, the best total so far, and training sums under way.
        totals = (3 + np.log2(n)) * largest
        solves = max(
            needs.driver * folds_at_once(job.workload.n_components, len(self._folds.names))
            for needs, job in zip(each, batch, strict=True)
        )
        needs = MemoryNeeds(
            partial=held,
            buffers=max(needs.buffers for needs in each),
            driver=held + mixings + totals + solves + self._kept_bytes(),
            shared=sum(needs.shared for needs in each),
            per_row=max(needs.per_row for needs in each) + dataset.row_bytes,
        )
        return budget(dataset, self._size, needs)

    def _kept_bytes(self) -> float:
        """Until another score has chosen, every family's summary and all its fits must be kept."""
        if self._row_score is None:
            return 0
        total = 0.0
        for members in self._families.values():
            job, n_fits, D = members[0].job, len(members), members[0].job.spec.n_components
            total += 4 * D**2 + 8 * job.spec.mixing_order**2
            total += 16 * n_fits * len(self._folds.names) * (job.n_outputs or 1) * D
        return total

    def _attempt(self, jobs: list[Job]) -> Iterator[Outcome[Scores]]:
        """Read the rows once for each batch of jobs, and score the family of each job."""
        for batch in self._batches(jobs):
            runner = Runner(batch[0].options.progress, self._budget(batch))
            ready = [self._prepared(job) for job in batch]
            each = FoldAccumulator(dict(enumerate(own.accumulator for own in ready)), self._folds)
            sums = run_pass(Pass("search", batch[0].dataset, each, each.merge, self._size, runner))
            self.n_passes += 1
            for number, summing in enumerate(ready):
                keys = [key for key in sums if key[0] == number]
                negative = np.any([sums[key].negative for key in keys], axis=0)
                own = {key[1]: summing.finish(sums.pop(key)) for key in keys}
                parts, outside, total = split(own, self._folds)
                g, members = summing.result(total, negative), self._members(summing.job)
                keeps_fits = self._row_score is not None
                scores = score(members, map_of(g.features), parts, outside, g.precision, keeps_fits)
                yield Outcome(batch[number], g, bool(scores.inexact_coef), scores)

    def _rescored(
        self, outcomes: list[Outcome[Scores]], row_score: RowScore
    ) -> Iterator[Outcome[Scores]]:
        """Read the rows once more, and replace the squared errors of all candidates."""
        job, g = outcomes[0].job, outcomes[0].g
        fits = {
            name: [_fits_without(fold, outcome) for outcome in outcomes]
            for fold, name in enumerate(self._folds.names)
        }
        places = [(o.result, index) for o in outcomes for index in o.result.fits]
        targets = replace(job.workload.targets, classes=g._moments.classes, flat=g._flat)
        scorer = FoldScorer(
            row_score, self._folds, targets, fits, len(g._moments.y_mean), len(places)
        )
        runner = Runner(job.options.progress)
        sums = run_pass(Pass("score", job.dataset, scorer, add, self._size, runner))
        self.n_passes += 1
        for (scores, index), means in zip(places, (sums[:, :-1] / sums[:, -1:]).T, strict=True):
            scores.values[index] = means.tolist()
        return iter(outcomes)

    def _record(self, outcome: Outcome[Scores]) -> Best:
        """Keep a family's scores, and return its best candidate."""
        self.scores.extend(outcome.result)
        g, values, members = outcome.g, outcome.result.values, self._members(outcome.job)
        standing = {m: (float(np.mean(values[m.index])), -m.index) for m in members}
        leader = max(standing, key=standing.__getitem__)
        if (moments := narrowed(g._moments, map_of(g.features), leader)) is not g._moments:
            g = replace(g, _moments=moments, features=g.features._narrowed(len(moments.z_mean)))
        return Best(standing[leader], leader, g)


def _fits_without(fold: int, outcome: Outcome[Scores]) -> Predictor:
    """Return the fits of a family's candidates for one fold, as one model of many outputs."""
    g, fits = outcome.g, [each[fold] for each in outcome.result.fits.values()]
    feature_map = map_of(g.features)
    route = replace(outcome.job.options, precision=None).route(g.features)
    coef = np.vstack([widened(fit.coef, feature_map) for fit in fits])
    intercept = np.concatenate([fit.intercept for fit in fits])
    joint = Predictor.of(None, feature_map, coef, intercept, None, Targets(False), g.precision)
    return replace(joint, project=route.projector(joint.feature_map, joint.precision))
