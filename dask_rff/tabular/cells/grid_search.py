"""A stochastic local search for the grid that best fits the residuals of a round of boosting.

A grid crosses the coarsened bins of up to eight axes, and gives each cell a value. Candidates are
mostly mutations of earlier winners. Each is scored by the leave-one-out fall in the loss, which has
a closed form, so no rows need be held out for it. See "Trees and grids" in docs/methods.md.

`boosting.py` calls it in each round of a self-tuning fit. An *axis* is a binned column (`axes.py`).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dask_rff.numerics.simd.compiler import run
from dask_rff.tabular.cells import compiled
from dask_rff.tabular.cells.axes import Axes
from dask_rff.tabular.cells.compiled import BINS
from dask_rff.tabular.cells.grid_proposals import GridProposer
from dask_rff.tabular.cells.lookup import CellSums, Grid, cell_keys, number_cells
from dask_rff.utils.arrays import Array

# The least `ScoredGrid.gain` of a winner. A run scores thousands of grids, so this is well above
# the 4 that a single test would ask of a chi-squared statistic.
_MIN_GAIN = 10.0
# The L2 penalties that are tried for the cells, in units of a row's mean Hessian.
_PENALTIES = 3.0 ** np.arange(8)
# A round proposes fewer grids, the fewer recent rounds have had a winner, but this many on average.
_MIN_MEAN_PROPOSALS = 0.3
# The weight of the latest round in the moving average of the success rate.
_SUCCESS_SMOOTHING = 0.05
# The rows' cells are cached for the latest winners, up to this many entries: 64 MB.
_MAX_CACHED_ENTRIES = 2**24
# An exact axis holds codes of 31 bits.
_N_CODES = 2**31


@dataclass(frozen=True, eq=False)
class ScoredGrid:
    """A grid, with its best penalty for the present residuals."""

    grid: Grid
    cell_of_row: Array
    # The hash of each cell.
    keys: Array
    sums: CellSums
    penalty: float
    # Twice the leave-one-out fall in the loss, over the dispersion: the scale of a chi-squared.
    gain: float

    @property
    def n_stored_cells(self) -> int:
        return int(self.sums.is_shared.sum())


class GridSearch:
    """The search of one run of boosting. Its winners hold at most `max_cells` cells together."""

    def __init__(
        self,
        axes: Axes,
        binned: Array,
        max_cells: int,
        max_proposals: int,
        rng: np.random.RandomState,
        known_grids: Sequence[Grid] = (),
    ) -> None:
        self._axes = axes
        self._binned = binned
        self._rng = rng
        self._proposer = GridProposer(axes, rng)
        self._proposer.winners += known_grids
        self._cells_left = max_cells
        self._max_proposals = max_proposals
        self._success_rate = 1.0
        self._distinct_winners: set[Grid] = set()
        # Each row's cell and each cell's key, for the winners from least to most recent.
        self._cache: dict[Grid, tuple[Array, Array]] = {}

    def best_grid(
        self, gradients: Array, hessians: Array, blocks: Array, tree_axes: Array
    ) -> ScoredGrid | None:
        """Score a few candidates on the rows of these blocks. Return the best, if it gains enough.

        `gradients` and `hessians` (n) are weighted. `tree_axes` have just been useful to a tree.
        """
        winner = None
        for grid in self._candidates(tree_axes):
            scored = self.score(grid, gradients, hessians, blocks)
            gain_to_beat = _MIN_GAIN if winner is None else winner.gain
            if scored.gain > gain_to_beat and self._has_room_for(scored):
                winner = scored
        self._success_rate += _SUCCESS_SMOOTHING * ((winner is not None) - self._success_rate)
        if winner is not None:
            self._record(winner)
        return winner

    def score(self, grid: Grid, gradients: Array, hessians: Array, blocks: Array) -> ScoredGrid:
        """Return the grid with the penalty at which its leave-one-out gain is largest."""
        cell_of_row, keys = self._cache.get(grid) or self._find_cells(grid)
        n_cells = len(keys)
        sums = CellSums.of(gradients, hessians, cell_of_row, n_cells, blocks)
        _, total_hessian, total_squared_gradient, n_rows = np.ones(n_cells) @ sums.table
        penalties = _PENALTIES * max(total_hessian / n_rows, 1e-12)
        gains = np.empty(len(penalties))
        run(compiled.left_out_gains, (len(gains),), gains, penalties, sums.table, n_cells)
        # The dispersion is Σg² / Σh.
        gains *= total_hessian / max(total_squared_gradient, 1e-300)
        best = gains.argmax()
        return ScoredGrid(grid, cell_of_row, keys, sums, penalties[best], gains[best])

    def _candidates(self, tree_axes: Array) -> list[Grid]:
        mean_proposals = self._max_proposals * self._success_rate + _MIN_MEAN_PROPOSALS
        n_proposals = int(mean_proposals + self._rng.random_sample())
        grids = [self._proposer.propose(tree_axes) for _ in range(n_proposals)]
        return list(dict.fromkeys(grids))

    def _find_cells(self, grid: Grid) -> tuple[Array, Array]:
        pieces_per_axis = (
            (BINS >> dropped_bits) + 1 if axis < self._axes.n_tree_axes else _N_CODES
            for axis, _, dropped_bits in grid
        )
        cell_of_row, keys = number_cells(cell_keys(self._binned, grid), math.prod(pieces_per_axis))
        # The keys are a view of room for every row, which the cache must not keep alive.
        return cell_of_row, keys.copy()

    def _has_room_for(self, scored: ScoredGrid) -> bool:
        return scored.grid in self._distinct_winners or scored.n_stored_cells <= self._cells_left

    def _record(self, winner: ScoredGrid) -> None:
        if winner.grid not in self._distinct_winners:
            self._distinct_winners.add(winner.grid)
            self._cells_left -= winner.n_stored_cells
        self._proposer.winners.append(winner.grid)
        self._cache.pop(winner.grid, None)
        self._cache[winner.grid] = winner.cell_of_row, winner.keys
        if len(self._cache) * len(winner.cell_of_row) > _MAX_CACHED_ENTRIES:
            del self._cache[next(iter(self._cache))]
