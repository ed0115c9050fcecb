"""What precision="auto" resolves to, and the repeat in float64 if that proves far too coarse.

The precision is the type in which the pass for a summary computes its products. There are two
cases, and in both a precision that the user gave (`job.options.precision`) comes first:

- `gram` has no model to judge by, and follows the type of X: `precision_from_input`.
- A model that is solved from a summary runs a *pilot*, a trial on a sample that predicts whether
  int16 or float32 will do: `pilot_draws`, `choose_precision`, and then `repeat_if_inexact`. The
  pilot shares the one sampling read with which the feature map is fitted.

A *mixing* is the last linear step of a feature map, such as the whitening of Nyström features. It
amplifies rounding error. `job.map_spec.mixing_order` is its size, or 0 for a map without one.

`gram/method.py` and `search/method.py` call this, for ridge and NMF. A *summary* is the means and
cross-products of some rows' features and targets (a `Gram`). D is the number of features.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from scipy.linalg import LinAlgWarning

from dask_rff.engine.rows import Rows
from dask_rff.engine.sampling import RowDraw, Sample, locating_row_errors
from dask_rff.fit.job import Job
from dask_rff.inputs.opening import is_lazy
from dask_rff.linear.gram.pilot import Pilot
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.gram.system import Solver
from dask_rff.numerics.draws import draw_rows
from dask_rff.numerics.precision import ROUNDINGS
from dask_rff.numerics.trials import trial_responses
from dask_rff.utils.arrays import Precision
from dask_rff.utils.warning import warn

Result = TypeVar("Result")

# The name by which the pilot finds its rows in the sample.
_PILOT_PURPOSE = "pilot"

# The constants below are heuristics.

# Below this many operations, a summary takes a fraction of a second even in float64.
MIN_FLOPS_TO_ROUND_GRAM = 2e10
# What each entry of Z costs a summary, in operations, beside the two matrix products.
_GRAM_OVERHEAD_FLOPS = 1000
# The same for a pass of refinement, which neither quantises nor stores Z.
_REFINEMENT_OVERHEAD_FLOPS = 500
# How many times as fast as float64 int16 multiplies.
_INT16_SPEED_UP = 4
# The size of the pilot for a map with few features.
_MIN_PILOT_ROWS = 1024
# The pilot of a map with a mixing costs what float32 saves on about this many rows per feature.
_MIN_ROWS_PER_MIXED_FEATURE = 16


def precision_from_input(job: Job) -> Precision:
    """Return the precision of a summary that is made without a model: that of X, in general."""
    if job.options.precision:
        return job.options.precision
    dtype = job.dataset.X.dtype
    is_double = dtype.kind == "O" or (dtype.kind == "f" and dtype.itemsize >= 8)
    return "float64" if is_double or job.map_spec.mixing_order else "float32"


def expected_precision(job: Job) -> Precision:
    """Return the precision for `plan`: that which a summary takes if its pilot finds no fault."""
    if job.options.precision:
        return job.options.precision
    if not pilot_draws(job) or job.route.name != "blas":
        return "float64"
    return "int16" if job.route.favours_integers() else "float32"


def pilot_draws(job: Job) -> list[RowDraw]:
    """Return the request for the pilot's rows, or an empty list if there will be no pilot."""
    size = _pilot_size(job)
    if size == 0:
        return []
    dataset = job.dataset
    map_draw = job.map_spec.draw
    inputs = ("X", "y")

    is_sampled_anyway = map_draw is not None or job.encoder.encoder is not None
    if is_sampled_anyway or not is_lazy(dataset.X):
        # With one seed, a smaller draw is the start of a larger, so the map's rows are reused.
        seed = map_draw.seed if map_draw else 0
        return [RowDraw(size, seed, inputs, purpose=_PILOT_PURPOSE)]
    if not dataset.is_counted:
        return []
    # A random sample would cost a lazy input a whole extra read, so its first rows are taken.
    # They are shuffled, because the pilot validates on the last of them.
    shuffled_first_rows = draw_rows(dataset.X.shape[0], size, seed=0).argsort()
    return [RowDraw(size, seed=0, names=inputs, given=shuffled_first_rows, purpose=_PILOT_PURPOSE)]


def choose_precision(
    job: Job, sample: Sample, solver: Solver, *, needs_residuals: bool, may_refine: bool = False
) -> Precision:
    """Return the fastest precision that the pilot finds accurate enough for this solver.

    The job's feature map must be fitted. With `needs_residuals`, the residual sum of squares of a
    numeric y must be accurate too. With `may_refine`, further passes may supply the accuracy.
    """
    rows = _pilot_rows(job, sample)
    if job.options.precision:
        return job.options.precision
    if rows is None or _pilot_size(job) == 0 or rows.X.shape[0] == 0:
        return "float64"
    if job.route.has_free_float64_accuracy(job.feature_map, rows.X):
        # Fourier sums reach float64's accuracy at no extra cost.
        return "float64"

    pilot = Pilot(job.feature_map, rows, job.workload.total_weight, job.penalty)
    if not pilot.allows_rounding(needs_residuals=needs_residuals and not job.targets.labels):
        return "float64"
    n_rows = job.dataset.X.shape[0]
    favours_integers = job.route.favours_integers()
    if favours_integers and pilot.suits_int16(n_rows, solver.chooses_penalty):
        return "int16"
    if pilot.suits_float32():
        return "float32"
    if may_refine and favours_integers and _refinement_pays(job) and pilot.suits_refinement():
        return "int16"
    return "float64"


def _refinement_pays(job: Job) -> bool:
    """Whether a pass in int16 and one of refinement cost less than one pass in float64.

    Only a map with a mixing is worth it. For the others, a penalty that is too small for int16
    leaves many directions with hardly any variance, whose `return_std` no refinement would mend.
    """
    # The costs are for each entry of Z, in operations of float64.
    float64_cost = job.workload.n_components
    projection_cost = 2 * job.workload.n_inputs
    refined_cost = float64_cost / _INT16_SPEED_UP + projection_cost + _REFINEMENT_OVERHEAD_FLOPS
    return bool(job.map_spec.mixing_order) and refined_cost < float64_cost


@dataclass(frozen=True)
class Attempt(Generic[Result]):
    """One run of a job in one precision."""

    job: Job
    summary: Gram
    # Whether the rounding error of the summary may have spoilt the result.
    is_inexact: bool
    result: Result


def repeat_if_inexact(
    jobs: list[Job], run_jobs: Callable[[list[Job]], Iterable[Attempt[Result]]]
) -> Iterator[Attempt[Result]]:
    """Yield the final attempt at each job, running again in float64 any that "auto" got wrong.

    `run_jobs` takes a list so that the feature maps of a search can share a pass. Jobs that are
    repeated come last. A precision that the user gave is never overridden.
    """
    is_automatic = jobs[0].options.precision is None
    jobs_to_repeat = []
    for attempt in run_jobs(jobs):
        fallback = ROUNDINGS[attempt.summary.precision].fallback
        if attempt.is_inexact and is_automatic and fallback is not None:
            jobs_to_repeat.append(replace(attempt.job, precision=fallback))
        else:
            yield attempt
    if jobs_to_repeat:
        warn(
            "The rounded summary turned out too coarse for this fit, so the pass is repeated in "
            "float64. Pass precision='float64' to read the data once.",
            LinAlgWarning,
        )
        yield from run_jobs(jobs_to_repeat)


def _pilot_size(job: Job) -> int:
    """Return the number of rows to draw for the pilot, or 0 if a pilot would be of no use."""
    if job.options.precision:
        return 0
    # A number of rows that is not yet known is taken to be large.
    n_rows = math.inf if job.dataset.n_rows is None else job.dataset.n_rows
    D = job.workload.n_components
    p = job.workload.n_inputs
    # For each row, Z'Z costs D² operations and projecting X costs 2·p·D.
    flops = n_rows * D * (D + 2 * p + _GRAM_OVERHEAD_FLOPS)
    if flops < MIN_FLOPS_TO_ROUND_GRAM:
        return 0

    # With fewer than 2·D rows, the pilot's smallest eigenvalue says nothing about that of S.
    size = max(2 * D, _MIN_PILOT_ROWS)
    if not job.map_spec.mixing_order:
        return size
    if job.map_spec.tries_float32 and n_rows >= _MIN_ROWS_PER_MIXED_FEATURE * D:
        # `_pilot_rows` skips the first D.
        return D + size
    return 0


def _pilot_rows(job: Job, sample: Sample) -> Rows | None:
    """Return the pilot's rows with a few numeric columns as y, or None if none were drawn.

    They have a `start` if they are the first rows of the input, and not a random sample.
    """
    draw = sample.largest(_PILOT_PURPOSE)
    if draw is None:
        return None
    rows = sample.rows(draw)
    # The first rows may be the Nyström landmarks. Those reach the directions of least variance
    # far more than other rows do, and would make S look better conditioned than it is.
    after_landmarks = slice(job.map_spec.mixing_order, _pilot_size(job))
    with locating_row_errors(sample.row_numbers_of(draw)):
        Y = trial_responses(rows.y, job.targets)[after_landmarks]
    is_random = draw.given is None
    return Rows(rows.X[after_landmarks], Y, start=None if is_random else 0)
