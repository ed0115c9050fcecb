"""The choice of a job's precision, and the repeat in float64 if float32 proves too coarse.

Where a model's precision is "auto", a pilot on a few rows predicts whether float32 will do. The
pilot shares the one small read with which the feature map is fitted.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
from scipy.linalg import LinAlgWarning

from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import take_rows
from dask_rff.inputs.opening import is_lazy
from dask_rff.maps.base import FeatureMap
from dask_rff.maps.features import map_of
from dask_rff.maps.nystrom import tries_float32
from dask_rff.maths import lapack
from dask_rff.maths.draws import draw_rows
from dask_rff.maths.equations import exceeds
from dask_rff.maths.rounding import TOLERATED_NOISE
from dask_rff.routes.blas import rounding_noise
from dask_rff.summary.job import Job
from dask_rff.summary.result import Gram
from dask_rff.utils.arrays import Array, Precision, dense
from dask_rff.utils.warning import warn

T = TypeVar("T")

# Below this many operations a pass takes a fraction of a second in either type.
_LARGE_JOB = 2e10
# The pilot is a little stricter than the final check, so that a pass is rarely repeated.
_PILOT_MARGIN = 1.1
# A sum of squared errors is a difference of sums. Below this share of y's, float32 may lose it.
_SMALLEST_PILOT_ERROR = 1e-4
_FEWEST_PILOT_ROWS = 1024
# Rows enough to see that a mixed map is hopeless in float32, before much is spent on it.
_GLANCED_ROWS = 256
# The pilot of a mixed map costs what float32 saves on about this many rows for each feature.
_MIXED_PILOT_COST = 16


def sample_for(jobs: Sequence[Job], *, with_y: bool) -> tuple[list[Job], Rows | None]:
    """Read the one sample that these jobs need, and return them with their rows counted.

    The jobs share a dataset, a seed and any encoder, which is fitted in this read unless it was
    before. The sample is encoded, and so is X in any pass over the jobs that are returned.
    `with_y` lets the pilot watch the residuals too.
    """
    # A search may vary a map whose encoder is fitted, and its unfitted clones then use that one.
    pending = min((job.pending for job in jobs), key=lambda pending: pending.fits_encoder)
    dataset, runner = pending.encoded(jobs[0].dataset), Runner(jobs[0].options.progress)
    sample, needs_encoder = None, any(job.pending.fits_encoder for job in jobs)
    pilot_size = max(map(_pilot_size, jobs))
    names = ("X", "y") if pilot_size and with_y and not jobs[0].targets.labels else ("X",)
    spec = max((job.pending.spec for job in jobs), key=lambda spec: spec.sample_size)
    is_cheap = dataset.is_counted and not is_lazy(dataset.X)
    if spec.sample_size or needs_encoder or (pilot_size and is_cheap):
        draw = max(spec.sample_size, pilot_size, 1), spec.sample_size and spec.seed
        dataset, sample = pending.sample(dataset, runner, draw, names, jobs[0].targets)
    elif pilot_size and dataset.is_counted:
        # Rows from everywhere would cost a lazy input a whole extra read, so these are its first.
        # Their order stays random, as the pilot holds some of them out.
        rows = draw_rows(dataset.X.shape[0], pilot_size, 0).argsort()
        sample = replace(take_rows(dataset, rows, runner, names), start=0)
    return [replace(job, dataset=dataset) for job in jobs], sample


def prepared(job: Job, sample: Rows | None) -> Job:
    """Return the job with its map fitted on the sample and its precision chosen."""
    job = replace(job, features=job.pending.fit(sample))
    if job.precision is not None:
        return job
    precision = expected_precision(job)
    if sample is not None and (size := _pilot_size(job)):
        # The first rows may be the landmarks, which fill the weak modes as no other rows do.
        rows = slice(job.workload.n_components * job.pending.mixes, size)
        pilot = replace(sample, X=sample.X[rows], y=None if sample.y is None else sample.y[rows])
        feature_map = map_of(job.features)
        safe = not job.route.is_exact(feature_map, sample.X) and _pilot_passes(
            feature_map, pilot, job.workload.total_weight, job.penalty
        )
        precision = "float32" if safe else "float64"
    return replace(job, precision=precision)


def expected_precision(job: Job) -> Precision:
    """Return the precision that a job takes, unless its pilot decides otherwise."""
    samples = job.pending.samples or job.dataset.is_counted
    single = _pilot_size(job) and samples and job.route.name == "blas"
    return job.options.precision or ("float32" if single else "float64")


def input_precision(job: Job) -> Precision:
    """Return the precision of a summary with no model in view, which follows the type of X."""
    dtype = job.dataset.X.dtype
    double = job.pending.mixes or dtype.kind == "O" or (dtype.kind == "f" and dtype.itemsize >= 8)
    return job.options.precision or ("float64" if double else "float32")


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """What came of a job, and whether the rounding error of its summary `g` may have spoilt it."""

    job: Job
    g: Gram
    inexact: bool
    result: T


def repeat_if_inexact(
    jobs: list[Job], attempt: Callable[[list[Job]], Iterable[Outcome[T]]]
) -> Iterator[Outcome[T]]:
    """Yield each job's outcome, from a second attempt where "auto" took float32 in vain."""
    repeats = []
    for outcome in attempt(jobs):
        if outcome.inexact and outcome.g.precision == "float32" and not jobs[0].options.precision:
            repeats.append(replace(outcome.job, precision="float64"))
        else:
            yield outcome
    if repeats:
        warn(
            "The float32 summary turned out too coarse for this fit, so the pass is repeated in "
            "float64. Pass precision='float64' to read the data once.",
            LinAlgWarning,
        )
        yield from attempt(repeats)


def _pilot_size(job: Job) -> int:
    """Return the number of rows that a pilot needs, or 0 where there is no choice to make."""
    n_rows, D, p = job.dataset.n_rows, job.workload.n_components, job.workload.n_inputs
    small = n_rows is not None and n_rows * D * (D + 2 * p + 1000) < _LARGE_JOB
    if job.options.precision or small:
        return 0
    # With fewer rows than 2D, the pilot's smallest eigenvalue says nothing about that of S.
    size = max(2 * D, _FEWEST_PILOT_ROWS)
    if not job.pending.mixes:
        return size
    pays = n_rows is None or n_rows >= _MIXED_PILOT_COST * D
    return D + size if pays and tries_float32(job.pending.features) else 0


def _pilot_passes(feature_map: FeatureMap, pilot: Rows, weight: float, penalty: float) -> bool:
    """Whether rows like these, of this total weight, can be summed in float32.

    A pilot with a `start` is consecutive rows, whose spread may be far below that of all.
    If the pilot comes with its y, the residuals must survive too.
    """
    if pilot.X.shape[0] == 0 or not feature_map.raw.suits_float32(pilot.X):
        return False
    few = feature_map.raw.transform(pilot.X[:_FEWEST_PILOT_ROWS], "float32").astype(np.float64)
    raw = weight * np.square(few).mean(axis=0)
    bounded = pilot.start is not None and feature_map.is_rounded
    squares = raw if bounded else weight * few.var(axis=0)
    noise = _PILOT_MARGIN * rounding_noise(squares, raw, "float32", feature_map.is_rounded)
    if (mixing := feature_map.mixing) is not None:
        noise = 2 * np.einsum("i,ij,ij->j", noise, mixing, mixing)
        diagonal = weight * (few[:_GLANCED_ROWS] @ mixing).var(axis=0)
        if (diagonal + penalty <= noise / TOLERATED_NOISE).any():
            return False
        few = few @ mixing
    if penalty <= noise.max() / TOLERATED_NOISE:
        Z = feature_map.transform(pilot.X, "float32")
        Z -= Z.mean(axis=0)
        S = np.multiply(lapack.column_products(Z), weight / len(Z), dtype=np.float64)
        if not exceeds(S, penalty, noise / TOLERATED_NOISE):
            return False
    return pilot.y is None or not _fits_closely(few, dense(pilot.y[: len(few)]))


def _fits_closely(Z: Array, y: Array) -> bool:
    """Whether a barely penalised fit on three quarters of the rows all but gives the rest."""
    Y, split = y.reshape(len(Z), -1).astype(np.float64), 3 * len(Z) // 4
    Z, Y = Z - Z[:split].mean(axis=0), Y - Y[:split].mean(axis=0)
    K = Z @ Z[:split].T
    if not 0 < (size := np.trace(K[:split])) < np.inf:
        return False
    dual = np.linalg.solve(K[:split] + 1e-9 * size * np.eye(split), Y[:split])
    # So few rows leave gaps at the edges, which the median overlooks.
    errors = np.median(np.square(Y[split:] - K[split:] @ dual), axis=0)
    return bool((errors < _SMALLEST_PILOT_ERROR * np.median(np.square(Y), axis=0)).any())
