"""Which feature maps of a search share a pass over the rows, given the memory at hand.

A *family* is the candidates that share the summaries (Z'Z and Y'Z, for each fold) of one feature
map. Each family has one `Job`, that of its widest map. A *batch* is the jobs of one pass. One batch
usually holds them all, but its summaries must fit in memory together. `search/method.py` runs them.

D is the number of features.

This is part of `GramSearchCV`.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from dask_rff.engine.memory import Budget, MemoryNeeds, plan_budget
from dask_rff.engine.spans import TaskSize
from dask_rff.fit.job import Job
from dask_rff.linear.gram.summing import GramPass
from dask_rff.linear.gram.system import SPECTRAL_MATRICES
from dask_rff.linear.search.folds import Folds
from dask_rff.linear.search.grid import Candidate, family_key, group_into_families
from dask_rff.linear.search.scoring import n_parallel_folds, shares_factorisation

_FLOAT64_BYTES = 8
# The summaries that the driver holds beside those of the folds: their total, the total of the best
# family so far, and a training sum. Building the training sums takes log2(folds) more.
_N_EXTRA_SUMMARIES = 3


@dataclass(frozen=True, eq=False)
class Schedule:
    """The families of a search and their jobs, from which it forms the batches."""

    families: dict[Hashable, list[Candidate]]
    # One for each family. Its `penalty` is the smallest of any member.
    jobs: list[Job]
    folds: Folds
    # One size for all passes, so that how the families are batched cannot change a bit.
    task_size: TaskSize
    # Whether every fit is kept for a last pass that scores the rows.
    keeps_fits: bool

    @classmethod
    def build(
        cls, candidates: list[Candidate], job: Job, folds: Folds, *, keeps_fits: bool
    ) -> "Schedule":
        """Group the candidates, giving each the rows and the encoder that `job` has by now."""
        updated_candidates = []
        for candidate in candidates:
            updated_job = replace(
                candidate.job, dataset=job.dataset, encoder=job.encoder, n_folds=folds.n_summaries
            )
            updated_candidates.append(replace(candidate, job=updated_job))
        families = group_into_families(updated_candidates)

        jobs = []
        for family in families.values():
            min_penalty = min(candidate.solver.penalty for candidate in family)
            jobs.append(replace(family[0].job, penalty=min_penalty))

        max_components = max(family_job.map_spec.n_components for family_job in jobs)
        task_sizes = [
            family_job.route.task_size(max_components, folds.n_summaries) for family_job in jobs
        ]
        task_size = max(task_sizes, key=lambda size: size.max_rows)
        return cls(families, jobs, folds, task_size, keeps_fits)

    def family_of(self, job: Job) -> list[Candidate]:
        """Return the candidates that this job serves."""
        return self.families[family_key(job)]

    def solve_matrices(self, job: Job) -> float:
        """Return the peak memory of solving this job's family on one fold, in D×D matrices."""
        family = self.family_of(job)
        n_matrices = max(
            candidate.solver.matrices(job.n_outputs, candidate.job.n_components_if_known)
            for candidate in family
        )
        return max(n_matrices, SPECTRAL_MATRICES) if shares_factorisation(family) else n_matrices

    def batches(self, jobs: list[Job]) -> list[list[Job]]:
        """Pack these jobs into passes by first-fit decreasing, or raise MemoryError.

        That is, each job, from the widest down, joins the first batch that has room for it.
        """
        batches: list[list[Job]] = []
        for job in sorted(jobs, key=lambda job: -job.workload.n_components):
            shortfall = self.budget([job]).shortfall
            if shortfall:
                raise MemoryError(
                    f"A search with n_components={job.workload.n_components:,} and "
                    f"{self.folds.n_summaries} folds {shortfall}. Use fewer components or folds."
                )
            for batch in batches:
                if not self.budget([*batch, job]).shortfall:
                    batch.append(job)
                    break
            else:
                batches.append([job])
        return batches

    def budget(self, batch: list[Job]) -> Budget:
        """Return the memory of one pass that serves these jobs, and of the solves that follow."""
        dataset = batch[0].dataset
        n_summaries = self.folds.n_summaries
        needs_by_job = [GramPass(job).memory_needs(self.solve_matrices(job)) for job in batch]
        summary_bytes = [needs.partial for needs in needs_by_job]

        folds_bytes = n_summaries * sum(summary_bytes)
        mixing_bytes = sum(_mixing_bytes(job) for job in batch)
        extra_summary_bytes = (_N_EXTRA_SUMMARIES + np.log2(n_summaries)) * max(summary_bytes)
        # The families are solved one after another, each on several folds at once.
        solve_bytes = max(
            needs.driver * n_parallel_folds(job.workload.n_components, len(self.folds.names))
            for needs, job in zip(needs_by_job, batch, strict=True)
        )
        driver_bytes = (
            folds_bytes + mixing_bytes + extra_summary_bytes + solve_bytes + self._retained_bytes()
        )

        # A task works on one map at a time, and on a copy of one fold's rows.
        batch_needs = MemoryNeeds(
            partial=folds_bytes,
            buffers=max(needs.buffers for needs in needs_by_job),
            driver=driver_bytes,
            shared=sum(needs.shared for needs in needs_by_job),
            per_row=max(needs.per_row for needs in needs_by_job) + dataset.row_bytes,
        )
        return plan_budget(dataset, self.task_size, batch_needs)

    def _retained_bytes(self) -> float:
        """Return the size of what waits for the scoring pass: each family's summary and fits."""
        if not self.keeps_fits:
            return 0
        total = 0.0
        for family in self.families.values():
            widest = family[0]
            D = widest.n_components
            P = widest.job.n_outputs or 1
            n_fits = len(family) * len(self.folds.names)
            # A summary is one triangle of Z'Z.
            total += _FLOAT64_BYTES * D**2 / 2 + _mixing_bytes(widest.job)
            # Coefficients are held twice: as they were solved, and in the scoring pass's predictor.
            total += 2 * n_fits * _FLOAT64_BYTES * P * D
        return total


def _mixing_bytes(job: Job) -> int:
    """Return the size of the last linear step of the job's map, which only a Nyström map has."""
    return _FLOAT64_BYTES * job.map_spec.mixing_order**2
