"""How much work the fit of an ensemble does: its kernel's size, its members, folds and rounds.

It follows from the size of the table. Only a `time_limit` that is too short makes it less.

`ensemble.py` follows it, for `AutoKernelRegressor` and `AutoKernelClassifier`.
"""

import math
from typing import NamedTuple

import numpy as np

from dask_rff.fit.losses import Loss
from dask_rff.tabular.kernel.selection import default_n_components
from dask_rff.tabular.split import Split
from dask_rff.tabular.time_budget import TimeBudget
from dask_rff.utils.arrays import Array


class Pace(NamedTuple):
    """How finely boosting works."""

    learning_rate: float
    max_rounds: int
    # The candidate grids of one round.
    max_proposals: int


# These were chosen on the tables of benchmarks/real_tables.py. On a short table a round costs
# mostly overhead, so the usual pace would take about twice as long there, for a gain within the
# noise.
_USUAL_PACE = Pace(learning_rate=0.06, max_rounds=1200, max_proposals=8)
_SHORT_TABLE_PACE = Pace(learning_rate=0.1, max_rounds=300, max_proposals=4)
_SHORT_TABLE_ROWS = 6000
# Layers will refit whatever these trees learn, and every row of a long table has to pass them.
_LEAN_PACE = Pace(learning_rate=0.2, max_rounds=100, max_proposals=8)
_MAX_LEAN_DEPTH = 7
# A backtest needs only a rough model, in a small part of a full fit's time.
_BACKTEST_LEARNING_RATE = 0.25
_BACKTEST_ROUNDS = 100
_BACKTEST_COMPONENTS = 128
# The documented limit on the leaves times outputs of all trees, which is 130 MB. If it cuts the
# rounds short, their learning rates still add up to about the second number.
_MAX_LEAF_VALUES = 2**25
_MIN_TOTAL_RATE = 15
# A deep tree has a leaf for about every 2⁴ rows, within these bounds on its depth.
_ROWS_PER_LEAF_BITS = 4
_DEPTH_RANGE = (3, 10)
# The more of the kernel a member starts from, the less is left for its trees.
_MAX_DEPTH_ON_HALF_KERNEL = 6
_MAX_DEPTH_ON_KERNEL = 5

# A rough model of the time of a full fit on two cores, which only `time_limit` uses: a fixed part,
# and a part for each row and column. A row costs some columns more, and trees try at most 40.
_FIXED_SECONDS = 4.0
_SECONDS_PER_ENTRY = 1e-5
_OVERHEAD_COLUMNS = 15
_MAX_COSTLY_COLUMNS = 40
# In a hurry, N·D² may be this much for each second left, which takes about a tenth of the time.
_PRODUCTS_PER_SECOND = 2e9
_MIN_HURRIED_COMPONENTS = 20
_MAX_HURRIED_LEARNING_RATE = 0.3
_MIN_SECONDS_LEFT = 0.1


class Member(NamedTuple):
    """One boosted model of the blend."""

    # The share of the kernel's scores from which it starts.
    kernel_share: float
    depth: int
    has_grids: bool

    def initial_scores(self, constant: Array, kernel_scores: Array) -> Array:
        """Return the kernel's scores (n×P), shrunk towards the best constant (P)."""
        return constant + self.kernel_share * (kernel_scores - constant)


class Schedule(NamedTuple):
    """The work of one fit."""

    n_components: int
    members: list[Member]
    n_folds: int
    pace: Pace
    has_linear_member: bool = True
    is_hurried: bool = False


def plan_schedule(
    split: Split, n_columns: int, loss: Loss, budget: TimeBudget, is_lean: bool
) -> Schedule:
    """Return the full schedule, or if time is short a smaller kernel, one fold and longer steps."""
    n_rows, n_outputs = split.rows.Y.shape
    n_components = default_n_components(split.training.stop, n_outputs, loss)
    pace = _pace_for(n_rows)
    depth = int(np.clip(math.log2(n_rows) - _ROWS_PER_LEAF_BITS, *_DEPTH_RANGE))
    n_folds = len(split.folds)
    if is_lean:
        pace = _LEAN_PACE
        depth = min(depth, _MAX_LEAN_DEPTH)
        n_folds = 1
    without_kernel = Member(0.0, depth, has_grids=True)
    on_half_kernel = Member(0.5, min(depth, _MAX_DEPTH_ON_HALF_KERNEL), has_grids=False)
    on_kernel = Member(1.0, min(depth, _MAX_DEPTH_ON_KERNEL), has_grids=True)

    n_entries = n_rows * (min(n_columns, _MAX_COSTLY_COLUMNS) + _OVERHEAD_COLUMNS)
    seconds_needed = _FIXED_SECONDS + _SECONDS_PER_ENTRY * n_entries * math.sqrt(n_outputs)
    if budget.allows(seconds_needed, "the kernel's size and the folds"):
        members = [without_kernel, on_half_kernel, on_kernel]
        return Schedule(
            n_components, members, n_folds, _within_room(pace, members, n_folds * n_outputs)
        )

    seconds_left = max(budget.seconds_left, _MIN_SECONDS_LEFT)
    # Other losses than the squared one need about three Hessians for each output.
    n_hessians = 1 if loss.is_quadratic else 3 * n_outputs
    affordable = math.sqrt(_PRODUCTS_PER_SECOND * seconds_left / n_rows / n_hessians)
    learning_rate = pace.learning_rate * math.sqrt(seconds_needed / seconds_left)
    return Schedule(
        n_components=int(min(n_components, max(affordable, _MIN_HURRIED_COMPONENTS))),
        members=[without_kernel, on_kernel],
        n_folds=1,
        pace=pace._replace(learning_rate=min(learning_rate, _MAX_HURRIED_LEARNING_RATE)),
        is_hurried=True,
    )


def rough_schedule(
    n_rows: int, loss: Loss, kernel_share: float, has_linear_member: bool
) -> Schedule:
    """Return the schedule of a backtest's fit, which has one member and one fold."""
    return Schedule(
        n_components=min(default_n_components(n_rows, 1, loss), _BACKTEST_COMPONENTS),
        members=[Member(kernel_share, _MAX_DEPTH_ON_KERNEL, has_grids=True)],
        n_folds=1,
        pace=Pace(_BACKTEST_LEARNING_RATE, _BACKTEST_ROUNDS, _pace_for(n_rows).max_proposals),
        has_linear_member=has_linear_member,
    )


def _within_room(pace: Pace, members: list[Member], n_values_per_leaf: int) -> Pace:
    """Return the pace with fewer and longer steps, if the leaves of many outputs need that."""
    values_per_round = n_values_per_leaf * sum(2**member.depth for member in members)
    max_rounds = min(pace.max_rounds, max(_MAX_LEAF_VALUES // values_per_round, 1))
    learning_rate = min(_MIN_TOTAL_RATE / max_rounds, _MAX_HURRIED_LEARNING_RATE)
    return pace._replace(
        max_rounds=max_rounds, learning_rate=max(pace.learning_rate, learning_rate)
    )


def _pace_for(n_rows: int) -> Pace:
    return _SHORT_TABLE_PACE if n_rows < _SHORT_TABLE_ROWS else _USUAL_PACE
