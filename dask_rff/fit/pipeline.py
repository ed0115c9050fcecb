"""The six steps of every fit. Models differ only in the `Method` that they plug in.

open ─► sample ─► choose ─► pass ─► solve ─► predictor
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from dask_rff.engine.checkpoints.folder import check_place
from dask_rff.engine.rows import UncountedMissingTargets
from dask_rff.engine.sampling import RowDraw, Sample, draw_sample
from dask_rff.engine.threads import one_blas_thread
from dask_rff.features.transformer import Features
from dask_rff.fit.job import COUNTING_DRAW, Job
from dask_rff.fit.predictor import Predictor

Choice = TypeVar("Choice")
Result_co = TypeVar("Result_co", covariant=True)


class Method(Protocol[Choice, Result_co]):
    """A way to fit: in one pass, in many, by a search, by tuning on the sample, or by diffusion."""

    def plan(self, job: Job) -> Any:
        """Return what the fit will cost, or refuse one that cannot run. No row is read."""

    def draws(self, job: Job) -> list[RowDraw]:
        """Return the rows that `choose` needs."""

    def fit_sample(self, job: Job, sample: Sample) -> Choice:
        """Settle, from the sample alone, all that must be frozen before a pass."""

    def fit_all_rows(self, choice: Choice, /) -> Result_co:
        """Pass over the rows and solve, as often as the solver needs."""


@dataclass(frozen=True, eq=False)
class Fitted:
    """A predictor, with its fitted map and the attributes that its estimator shows to users."""

    predictor: Predictor
    features: Features
    attributes: dict[str, Any] = field(default_factory=dict)


def run(job: Job, method: Method[Choice, Result_co]) -> Result_co:
    """Fit a job that `Job.open` has opened."""
    method.plan(job)
    check_place(job.checkpoint)
    draws = [*job.draws, *method.draws(job)]
    # A job that needs no sample reads a lazy y twice only if some targets prove to be missing.
    with suppress(UncountedMissingTargets):
        return _run_steps(job, method, draws)
    return _run_steps(job, method, [*draws, COUNTING_DRAW])


def _run_steps(job: Job, method: Method[Choice, Result_co], draws: list[RowDraw]) -> Result_co:
    with one_blas_thread:
        sample = draw_sample(job.dataset, draws, job.runner)
        job, sample = job.encoded(sample)
        choice = method.fit_sample(job, sample)
        # The sample may be the largest thing in memory, and no pass needs it.
        del sample
        return method.fit_all_rows(choice)
