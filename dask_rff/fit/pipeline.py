"""The steps of every fit. Estimators call `run`, and differ only in the `Method` that they pass.

    open ─► plan ─► sample ─► fit_sample ─► fit_all_rows

1. **Open.** The estimator lines up its inputs and its checked settings as a `Job`.
2. **Plan.** The method works out what the fit will cost, and refuses one that cannot run.
3. **Sample.** One read gathers, in the calling process, the random rows that the encoder, the
   feature map and the method ask for. Any encoder is fitted on them. If no rows are asked for,
   nothing is read.
4. **`fit_sample`.** The method does all that it can do in memory.
5. **`fit_all_rows`.** The method makes its *passes*, each of which reads every row once.

How the work divides between the last two steps depends on the model:

- Ridge, and NMF with covariates and the squared loss, only settle their feature map and their
  precision on the sample. One pass then sums the cross-products from which they are solved. A
  search does the same for each of its candidates.
- A model with another loss settles its feature map and its automatic settings on the sample, and
  then needs a pass for each gradient.
- A self-tuning model, an NMF of counts or an NMF without covariates is fitted wholly in
  `fit_sample`. If the sample holds every row, `fit_all_rows` reads nothing. Otherwise its passes
  refine that fit.
- A diffusion map is built on the sample. Only its classifier goes on to read all rows.

A *method* is the object that holds one model family's steps.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from dask_rff.engine.checkpoints.folder import check_checkpoint_path
from dask_rff.engine.rows import UncountedMissingTargets
from dask_rff.engine.sampling import RowDraw, Sample, draw_sample
from dask_rff.engine.threads import one_blas_thread
from dask_rff.features.transformer import Features
from dask_rff.fit.job import COUNTING_DRAW, Job
from dask_rff.fit.predictor import Predictor
from dask_rff.utils.imports import import_dask

# What a method's `fit_sample` hands to its `fit_all_rows`.
SampleFit = TypeVar("SampleFit")
# What the whole fit returns. For most models it is a `Fitted`.
Result_co = TypeVar("Result_co", covariant=True)


class Method(Protocol[SampleFit, Result_co]):
    """The steps of the pipeline that differ from one family of models to another."""

    def plan(self, job: Job) -> Any:
        """Return what the fit will cost, or refuse one that cannot run. No row is read.

        `run` ignores the result. A model's `plan` shows it to users, and needs it to be a `Plan`.
        """

    def draws(self, job: Job) -> list[RowDraw]:
        """Return requests for the rows that `fit_sample` needs, including the feature map's."""

    def fit_sample(self, job: Job, sample: Sample) -> SampleFit:
        """Fit what the sample can settle: anything from the feature map to the whole model."""

    def fit_all_rows(self, sample_fit: SampleFit, /) -> Result_co:
        """Finish the fit, with as many passes over the rows as it needs, which may be none."""


@dataclass(frozen=True, eq=False)
class Fitted:
    """The result of fitting a model on a feature map, which its estimator then keeps."""

    predictor: Predictor
    # The fitted transformer of the feature map.
    features: Features
    # What the estimator shows to users, by name, such as "coef_". Each model has its own.
    attributes: dict[str, Any] = field(default_factory=dict)


def run(job: Job, method: Method[SampleFit, Result_co]) -> Result_co:
    """Take an open job through the remaining steps, and return the method's result."""
    import_dask()
    method.plan(job)
    check_checkpoint_path(job.checkpoint)
    draws = [*job.draws, *method.draws(job)]
    try:
        return _sample_and_fit(job, method, draws)
    except UncountedMissingTargets:
        # Rows without a target are found by the sampling read. A job that needs no sample skips
        # that read, and starts again with it only if a pass meets such a row.
        pass
    return _sample_and_fit(job, method, [*draws, COUNTING_DRAW])


def _sample_and_fit(
    job: Job, method: Method[SampleFit, Result_co], draws: list[RowDraw]
) -> Result_co:
    with one_blas_thread:
        sample = draw_sample(job.dataset, draws, job.runner)
        job, sample = job.fit_encoder(sample)
        sample_fit = method.fit_sample(job, sample)
        # The sample may be the largest thing in memory, and no pass needs it.
        del sample
        return method.fit_all_rows(sample_fit)
