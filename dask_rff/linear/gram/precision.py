"""The choice of a job's precision, and the repeat in float64 if that proves too coarse.

Where a model's precision is "auto", a pilot on a few rows predicts whether int16 or float32 will
do. The pilot shares the one small read with which the feature map is fitted.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
from scipy.linalg import LinAlgWarning

from dask_rff.engine.rows import Rows
from dask_rff.engine.sampling import RowDraw, Sample, placing_errors
from dask_rff.fit.job import Job
from dask_rff.inputs.opening import is_lazy
from dask_rff.linear.gram.pilot import Pilot
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.gram.system import Solver
from dask_rff.numerics.draws import draw_rows
from dask_rff.numerics.precision import (
    ROUNDINGS,
    float32_gradient_suffices,
)
from dask_rff.numerics.trials import trial_responses
from dask_rff.utils.arrays import Precision
from dask_rff.utils.warning import warn

T = TypeVar("T")

# Below this many operations a pass takes a fraction of a second in either type.
_LARGE_JOB = 2e10
# Below this many, a gradient pass takes milliseconds.
_LARGE_PASS = 1e9
_PILOT = "pilot"
_FEWEST_PILOT_ROWS = 1024
# The pilot of a mixed map costs what float32 saves on about this many rows for each feature.
_MIXED_PILOT_COST = 16


def pilot_draws(job: Job) -> list[RowDraw]:
    """Return the rows of the pilot, if there is a choice to make."""
    size, dataset, spec = _pilot_size(job), job.dataset, job.spec
    names = "X", "y"
    if size and (spec.draw or job.encoder.encoder is not None or not is_lazy(dataset.X)):
        return [RowDraw(size, spec.draw.seed if spec.draw else 0, names, purpose=_PILOT)]
    if not (size and dataset.is_counted):
        return []
    # Rows from everywhere would cost a lazy input a whole extra read, so these are its first.
    # Their order stays random, as the pilot holds some of them out.
    first = draw_rows(dataset.X.shape[0], size, 0).argsort()
    return [RowDraw(size, 0, names, first, _PILOT)]


def pilot_rows(job: Job, sample: Sample) -> Rows | None:
    """Return the pilot's rows, with a `start` if they are consecutive."""
    if (draw := sample.largest(_PILOT)) is None:
        return None
    # The first rows may be the landmarks, which fill the weak modes as no other rows do.
    rows, own = sample.rows(draw), slice(job.spec.mixing_order, _pilot_size(job))
    with placing_errors(sample.numbers_of(draw)):
        Y = trial_responses(rows.y, job.targets)[own]
    return Rows(rows.X[own], Y, start=None if draw.given is None else 0)


def chosen(job: Job, rows: Rows | None, solver: Solver, *, watches_residuals: bool) -> Job:
    """Return a job whose map is fitted, with the precision of its summary chosen."""
    if job.options.precision or rows is None or not (_pilot_size(job) and rows.X.shape[0]):
        return replace(job, precision=job.options.precision or "float64")
    if job.route.is_exact(job.feature_map, rows.X):
        return replace(job, precision="float64")
    pilot = Pilot(job.feature_map, rows, job.workload.total_weight, job.penalty)
    if not pilot.may_round(watches_residuals=watches_residuals and not job.targets.labels):
        return replace(job, precision="float64")
    n_rows = job.dataset.X.shape[0]
    if job.route.favours_integers() and pilot.suits_int16(n_rows, solver.chooses_penalty):
        return replace(job, precision="int16")
    return replace(job, precision="float32" if pilot.suits_float32() else "float64")


def expected(job: Job) -> Precision:
    """Return the precision that a summary takes, unless its pilot decides otherwise."""
    if job.options.precision or not (pilot_draws(job) and job.route.name == "blas"):
        return job.options.precision or "float64"
    return "int16" if job.route.favours_integers() else "float32"


def of_input(job: Job) -> Precision:
    """Return the precision of a summary with no model in view, which follows the type of X."""
    dtype = job.dataset.X.dtype
    is_double = dtype.kind == "O" or (dtype.kind == "f" and dtype.itemsize >= 8)
    return job.options.precision or ("float64" if is_double or job.spec.mixing_order else "float32")


def for_passes(job: Job, tol: float) -> Precision:
    """Return the precision of gradient passes. Once the map is fitted, its mixing counts too."""
    work, D = job.workload, job.spec.n_components
    is_large = (work.dataset.n_rows or math.inf) * D * (2 * work.n_inputs + 60) > _LARGE_PASS
    mixing = job.feature_map.mixing if job.features.__sklearn_is_fitted__() else None
    gain = 2.0 if mixing is None else max(2.0, float(np.vdot(mixing, mixing)))
    is_safe = float32_gradient_suffices(job.penalty, tol, gain, work.total_weight / D)
    is_single = is_large and is_safe and job.spec.tries_float32
    return job.options.precision or ("float32" if is_single else "float64")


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
    """Yield each job's outcome, from a second attempt where "auto" rounded in vain."""
    repeats = []
    for outcome in attempt(jobs):
        fallback = ROUNDINGS[outcome.g.precision].fallback
        if outcome.inexact and fallback and not jobs[0].options.precision:
            repeats.append(replace(outcome.job, precision=fallback))
        else:
            yield outcome
    if repeats:
        warn(
            "The rounded summary turned out too coarse for this fit, so the pass is repeated in "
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
    if not job.spec.mixing_order:
        return size
    pays = n_rows is None or n_rows >= _MIXED_PILOT_COST * D
    return D + size if pays and job.spec.tries_float32 else 0
