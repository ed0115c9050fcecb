"""The one state of a table without series, which follows how all its rows have moved with time.

Each period gives one observation: the shift of the scores that best fits its rows, starting from
their scores at the reference dates. So it serves every loss, and labels too.
"""

import numpy as np

from dask_rff.tabular.cells.boosting import MAX_NEWTON_STEP
from dask_rff.tabular.forecasts.clock import Clock
from dask_rff.tabular.rows import EncodedRows
from dask_rff.tabular.warm_start import WarmStartState
from dask_rff.utils.arrays import Array

_N_NEWTON_STEPS = 6
# Under a link, a period of one class or of zeros has no finite shift. A prior that weighs as much
# as this many rows gives it one.
_PRIOR_ROWS = 1.0


def period_shifts(
    clock: Clock, times: Array, rows: EncodedRows, scores: Array, state: WarmStartState
) -> Array:
    """Return the best shift (n×P) of each row's period. It is in the unit of the given scores."""
    _, period_of_row = np.unique(clock.periods(times), return_inverse=True)
    scores = state.standardise(scores)
    loss = state.loss

    def sums(values: Array) -> Array:
        return np.transpose([np.bincount(period_of_row, rows.weights * v) for v in values.T])

    gradients, hessians = loss.newton_derivatives(rows.Y, scores)
    if loss.is_quadratic:
        return -(sums(gradients) / sums(hessians))[period_of_row] * state.scaling.unit

    precisions = _PRIOR_ROWS * rows.weights.mean() * hessians.mean(axis=0) + 1e-12
    shifts = np.zeros((period_of_row.max() + 1, scores.shape[1]))
    for _ in range(_N_NEWTON_STEPS):
        gradients, hessians = loss.newton_derivatives(rows.Y, scores + shifts[period_of_row])
        steps = (sums(gradients) + precisions * shifts) / (sums(hessians) + precisions)
        # Each output takes its step as if the others stood still, which may overshoot twofold.
        shifts -= steps.clip(-MAX_NEWTON_STEP, MAX_NEWTON_STEP) / min(scores.shape[1], 2)
    return shifts[period_of_row] * state.scaling.unit
