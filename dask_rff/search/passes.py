"""Running a search: as many families in each pass as memory allows."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dask_rff.accumulate.responses import Encoding
from dask_rff.arrays import Precision
from dask_rff.engine.inputs import Input
from dask_rff.engine.memory import Budget, Needs, budget
from dask_rff.engine.reduction import reduce_rows
from dask_rff.engine.running import Runner
from dask_rff.engine.table import Table
from dask_rff.estimators.base import warn_of_repeat
from dask_rff.estimators.solving import SPECTRAL_MATRICES
from dask_rff.features.base import Features, map_of
from dask_rff.search.folds import Folds, FoldSummariser, merge_summaries
from dask_rff.search.grid import Candidate, families
from dask_rff.search.scoring import Scores, folds_at_once, narrowed, score, shares_reduction, split
from dask_rff.summary.job import Job, finished, precision_of
from dask_rff.summary.preparation import Preparation
from dask_rff.summary.result import Gram
from dask_rff.summary.routes import Options
from dask_rff.warning import warn


@dataclass(frozen=True, eq=False)
class Family:
    """Candidates, and the job of their widest map. Without a precision, the pilot chooses."""

    members: list[Candidate]
    job: Job
    precision: Precision | None = None


@dataclass(frozen=True, eq=False)
class Best:
    """The leading candidate, and its summary of all rows."""

    # The score, and for a tie the earlier place in the grid.
    standing: tuple[float, int]
    candidate: Candidate
    g: Gram


class Search:
    """Building one checks every candidate and reads no rows."""

    def __init__(
        self,
        grid: list[Candidate],
        inputs: Input,
        table: Table,
        encoding: Encoding,
        options: Options,
    ) -> None:
        self._options = options
        self._families = [
            Family(some, Job(inputs, table, some[0].features, encoding, options, _penalty(some)))
            for some in families(grid)
        ]
        for family in self._families:
            family.job.budget(options.precision or "float32", _matrices(family))
        self.scores, self.n_passes = Scores(), 0
        self._best: Best | None = None

    def run(self, table: Table, folds: Folds) -> Best:
        """Score every candidate. For seeded folds, the table must be counted."""
        jobs = [family.job for family in self._families]
        for job in jobs:
            job.table, job.groups = table, folds.n_summaries
        widest = max(job.pending.n_components for job in jobs)
        # One grain for all, so that how the families share passes cannot change a bit.
        grids = any(job.grids for job in jobs)
        self._grain = self._options.grain(widest, folds.n_summaries, grids=grids)
        self._folds = folds
        batches = self._batches(self._families)
        if len(batches) > 1:
            warn(
                f"The summaries of {len(jobs)} maps and {folds.n_summaries} folds do not fit in "
                f"memory together, so the search reads the data {len(batches)} times."
            )
        self._preparation = Preparation(jobs, with_y=True)
        repeats = [family for batch in batches for family in self._read(batch)]
        if repeats:
            warn_of_repeat()
        for batch in self._batches(repeats):
            self._read(batch)
        assert self._best is not None
        return self._best

    def _batches(self, waiting: list[Family]) -> list[list[Family]]:
        """The largest first, each into the first pass that has room for it."""
        batches: list[list[Family]] = []
        for family in sorted(waiting, key=lambda family: -family.job.pending.n_components):
            if shortfall := self._budget([family]).shortfall:
                raise MemoryError(
                    f"A search with n_components={family.job.pending.n_components:,} and "
                    f"{self._folds.n_summaries} folds {shortfall}. Use fewer components or folds."
                )
            roomy = (batch for batch in batches if not self._budget([*batch, family]).shortfall)
            if (batch := next(roomy, None)) is None:
                batches.append([family])
            else:
                batch.append(family)
        return batches

    def _budget(self, batch: list[Family]) -> Budget:
        n, table = self._folds.n_summaries, batch[0].job.table
        each = [family.job.needs("float32", _matrices(family)) for family in batch]
        held, largest = n * sum(needs.partial for needs in each), max(e.partial for e in each)
        mixings = sum(8 * f.job.pending.n_components**2 for f in batch if f.job.pending.mixes)
        # Beside the folds: their total, the best total so far, and training sums under way.
        totals = (3 + np.log2(n)) * largest
        solves = max(
            needs.driver * folds_at_once(family.job.pending.n_components, len(self._folds.names))
            for needs, family in zip(each, batch, strict=True)
        )
        needs = Needs(
            partial=held,
            buffers=max(needs.buffers for needs in each),
            driver=held + mixings + totals + solves,
            shared=sum(needs.shared for needs in each),
            per_row=max(needs.per_row for needs in each) + table.row_bytes,
        )
        return budget(table, self._grain, needs)

    def _read(self, batch: list[Family]) -> list[Family]:
        """One pass for these families. Returns those that float32 did not serve."""
        fitted = [self._fit_features(family) for family in batch]
        summarisers = {i: family.job.summariser(*fitted[i]) for i, family in enumerate(batch)}
        runner = Runner(self._options.progress, self._budget(batch))
        summarise, table = FoldSummariser(summarisers, self._folds), batch[0].job.table
        merge = partial(merge_summaries, [summariser.merge for summariser in summarisers.values()])
        summaries = reduce_rows(table, summarise, merge, self._grain, runner, "search")
        self.n_passes += 1
        repeats = []
        for i, (family, (features, precision)) in enumerate(zip(batch, fitted, strict=True)):
            keys = [key for key in summaries if key[0] == i]
            own = {key[1]: finished(summarisers[i], summaries.pop(key), features) for key in keys}
            if not self._score(family, features, precision, own):
                repeats.append(replace(family, precision="float64"))
        return repeats

    def _fit_features(self, family: Family) -> tuple[Features, Precision]:
        features = self._preparation.fit_features(family.job.pending)
        penalty = _penalty(family.members)
        precision = family.precision or self._preparation.precision(family.job, features, penalty)
        return features, precision

    def _score(self, family: Family, features: Features, precision: Precision, own: Any) -> bool:
        """Record the family's scores, unless they should be taken again in float64."""
        parts, outside, total = split(own, self._folds)
        precision = precision_of(total, precision)
        scores = score(family.members, map_of(features), parts, outside, precision)
        if scores.coarse and precision == "float32" and not self._options.precision:
            return False
        self.scores.extend(scores)
        standing = {m: (float(np.mean(scores.values[m.index])), -m.index) for m in family.members}
        leader = max(standing, key=standing.__getitem__)
        if self._best is None or standing[leader] > self._best.standing:
            moments = narrowed(total, map_of(features), leader)
            if moments is not total:
                features = self._preparation.fit_features(leader.pending)
            g = family.job.result(moments, features, precision)
            self._best = Best(standing[leader], leader, g)
        return True


def _penalty(members: list[Candidate]) -> float:
    return min(member.solver.penalty for member in members)


def _matrices(family: Family) -> float:
    sizes = [
        member.solver.matrices(family.job.outputs_found, member.pending.n_fitted)
        for member in family.members
    ]
    return max(*sizes, SPECTRAL_MATRICES * shares_reduction(family.members))
