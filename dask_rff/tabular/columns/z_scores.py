"""Giving the linear member the numbers as they were measured, where that matters.

The encoder mixes each number with its rank, which suits a kernel. But it spoils a linear relation
that rests on small differences between columns, as in spectra. Z-scores keep such a relation. They
double the size of an encoded row, so they are added only if they help a ridge regression.

`preparation.py` calls this for the self-tuning models.
"""

import numpy as np

from dask_rff.numerics.paired_test import is_improvement
from dask_rff.numerics.trials import leave_one_out_errors
from dask_rff.tabular.columns.codes import CodedEncoding
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.utils.arrays import Array, Matrix

# The test takes the cube of this many rows in time, if there are as many columns.
_MAX_ROWS = 600
# A leave-one-out error needs rows to leave.
_MIN_ROWS = 10
# A rough time of the test and of the wider rows, which only `time_limit` uses.
_SECONDS_PER_COLUMN = 1e-3


def with_z_scores_if_useful(
    encoding: CodedEncoding, X: Matrix, Y: Array, weights: Array, budget: TimeBudget
) -> CodedEncoding:
    """Return the encoding with z-scores if they predict Y (n×P) better. X holds raw rows."""
    extended = encoding.with_z_scores()
    rows = np.flatnonzero(weights[:_MAX_ROWS])
    if extended.width == encoding.width or len(rows) < _MIN_ROWS:
        return encoding
    if not budget.allows(_SECONDS_PER_COLUMN * extended.width, "the linear model"):
        return encoding
    encoded = extended(X[:_MAX_ROWS])[rows]

    def errors(candidate: CodedEncoding) -> Array:
        columns = encoded[:, candidate.linear_columns()]
        return leave_one_out_errors(columns / np.sqrt(columns.shape[1]), Y[rows], weights[rows])[0]

    return extended if is_improvement(errors(encoding), errors(extended)) else encoding
