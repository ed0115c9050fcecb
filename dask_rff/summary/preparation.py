"""The one small read before a pass, which serves its maps and its choice of precision."""

from collections.abc import Sequence
from dataclasses import replace

from dask_rff.accumulate.nufft.summariser import LatticeSummariser
from dask_rff.arrays import Precision
from dask_rff.engine.inputs import is_lazy
from dask_rff.engine.rows import Rows
from dask_rff.engine.running import Runner
from dask_rff.engine.sampling import draw_sample, take_rows
from dask_rff.features.base import Features, PendingFeatures, map_of
from dask_rff.maps.draws import draw_rows
from dask_rff.summary.job import Job
from dask_rff.summary.precision import FEWEST_PILOT_ROWS, pilot_passes

# Below this many operations a pass takes a fraction of a second in either type.
_LARGE_JOB = 2e10


class Preparation:
    """For jobs on one table with one seed. `with_y` has the pilot watch the residuals too."""

    def __init__(self, jobs: Sequence[Job], *, with_y: bool) -> None:
        first = jobs[0]
        names = ("X", "y") if with_y and not first.encoding.labels else ("X",)
        pilot_size, runner = max(map(_pilot_size, jobs)), Runner(first.options.progress)
        size, table = max(job.pending.sample_size for job in jobs), first.table
        seed = max(jobs, key=lambda job: job.pending.sample_size).pending.seed
        self._sample: Rows | None = None
        if size:
            table, self._sample = draw_sample(
                table, max(size, pilot_size), seed, runner, names if pilot_size else ("X",)
            )
        elif pilot_size and table.is_counted:
            # Rows from everywhere would cost a lazy input a whole extra read.
            if is_lazy(table.X):
                # Their order stays random, as the pilot holds some of them out.
                rows = draw_rows(table.X.shape[0], pilot_size, 0).argsort()
                self._sample = replace(take_rows(table, rows, runner, names), start=0)
            else:
                self._sample = draw_sample(table, pilot_size, 0, runner, names)[1]
        for job in jobs:
            job.table = table

    def fit_features(self, pending: PendingFeatures) -> Features:
        return pending.fit(self._sample)

    def precision(self, job: Job, features: Features, penalty: float) -> Precision:
        """What the user chose; else float32 if the job is large and the pilot shows it safe."""
        size, sample = _pilot_size(job), self._sample
        if size == 0 or sample is None:
            return job.options.precision or "float64"
        summariser = job.summariser(features, "float64")
        if isinstance(summariser, LatticeSummariser) and summariser.takes(
            sample.X, job.n_outputs or 2
        ):
            return "float64"
        pilot = replace(sample, X=sample.X[:size])
        safe = pilot_passes(map_of(features), pilot, job.total_weight, penalty)
        return "float32" if safe else "float64"


def expected_precision(job: Job) -> Precision:
    """The precision that a fit takes, unless its pilot objects to float32."""
    samples = job.samples or job.table.is_counted
    single = _pilot_size(job) > 0 and samples and not job.grids
    return job.options.precision or ("float32" if single else "float64")


def _pilot_size(job: Job) -> int:
    """The rows that a pilot needs, or 0 where there is no choice to make."""
    n_rows, D, p = job.table.n_rows, job.pending.n_components, job.table.X.shape[1]
    small = n_rows is not None and n_rows * D * (D + 2 * p + 1000) < _LARGE_JOB
    if job.options.precision or job.pending.mixes or small:
        return 0
    # With fewer rows than 2D, the pilot's smallest eigenvalue says nothing about that of S.
    return max(2 * D, FEWEST_PILOT_ROWS)
