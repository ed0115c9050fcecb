"""Proposing grids, mostly by changing those that have won, and scoring them on the residuals."""

import math
from dataclasses import dataclass

import numpy as np

from dask_rff.numerics.simd.compiler import run
from dask_rff.tabular.cells import compiled as kernels
from dask_rff.tabular.cells.axes import Axes
from dask_rff.tabular.cells.compiled import BINS, BITS
from dask_rff.tabular.cells.predictor import Grid, keys_of, numbered
from dask_rff.utils.arrays import Array

_MOST_AXES, _RECENT = 8, 30
# A grid must gain this many times what one row does by chance.
_LEAST_GAIN = 10.0
# The penalties that are tried, in mean curvatures of a row.
_PENALTIES = 3.0 ** np.arange(8)
# The cells of the rows are kept for the latest winners, up to so many entries.
_KEPT_ENTRIES = 2**24


@dataclass(frozen=True, eq=False)
class Scored:
    """A grid, with the cell of each row and the sums of `tally` in each cell."""

    grid: Grid
    cells: Array
    sums: Array
    penalty: float
    gain: float

    def values(self) -> Array:
        """Return the Newton step of each cell. That of a single row stays 0, and so is not kept."""
        slopes, curvatures, _, counts = self.sums.T
        return -slopes / (curvatures + self.penalty) * (counts > 1)


class GridSearch:
    """Finds grids for the rows whose bins are `binned`, and holds at most `most_cells` of them."""

    def __init__(
        self, axes: Axes, binned: Array, most_cells: int, rng: np.random.RandomState
    ) -> None:
        self._axes, self._binned, self._rng, self._room = axes.axes, binned, rng, most_cells
        self._n_binned, self._most_tries = axes.n_binned, 4 if binned.shape[1] < 6000 else 8
        self._exact = list(range(axes.n_binned, len(axes.axes)))
        self._waiting: list[Grid] = [((axis, 0, 0),) for axis in self._exact]
        self._winners: list[Grid] = []
        self._known: set[Grid] = set()
        self._kept: dict[Grid, tuple[Array, int]] = {}
        # The share of recent rounds that had a winner.
        self._success = 1.0

    def best(self, slopes: Array, curvatures: Array, ranges: Array, hints: Array) -> Scored | None:
        """Return the best of a few grids, if it gains more than chance would.

        `hints` are axes that a tree has just found useful.
        """
        n_tries = int(self._most_tries * self._success + 0.3 + self._rng.random_sample())
        grids, self._waiting = self._waiting[:8], self._waiting[8:]
        grids += [self._proposed(hints) for _ in range(n_tries)]
        scored = (self.scored(grid, slopes, curvatures, ranges) for grid in dict.fromkeys(grids))
        best = max(filter(self._is_worth_keeping, scored), key=lambda own: own.gain, default=None)
        self._success += 0.05 * ((best is not None) - self._success)
        if best is not None:
            self._note(best)
        return best

    def scored(self, grid: Grid, slopes: Array, curvatures: Array, ranges: Array) -> Scored:
        cells, n_cells = self._kept.get(grid) or self._cells_of(grid)
        sums, gains = np.zeros((n_cells, 4)), np.empty(len(_PENALTIES))
        run(kernels.tally, (), sums, slopes, curvatures, cells, ranges, len(ranges))
        _, curvature, squares, n_rows = np.ones(n_cells) @ sums
        penalties = _PENALTIES * max(curvature / n_rows, 1e-12)
        run(kernels.left_out_gains, (len(gains),), gains, penalties, sums, n_cells)
        # In units of what one row gains by chance.
        gains *= curvature / max(squares, 1e-300)
        return Scored(grid, cells, sums, penalties[best := gains.argmax()], gains[best])

    def _cells_of(self, grid: Grid) -> tuple[Array, int]:
        sizes = (2**31 if axis >= self._n_binned else (BINS >> bits) + 1 for axis, _, bits in grid)
        cells, keys = numbered(keys_of(self._binned, grid), math.prod(sizes))
        return cells, len(keys)

    def _is_worth_keeping(self, scored: Scored) -> bool:
        if scored.gain <= _LEAST_GAIN:
            return False
        return scored.grid in self._known or int(np.sum(scored.sums[:, 3] > 1)) <= self._room

    def _note(self, winner: Scored) -> None:
        if winner.grid not in self._known:
            self._known.add(winner.grid)
            self._room -= int(np.sum(winner.sums[:, 3] > 1))
        self._winners.append(winner.grid)
        self._kept.pop(winner.grid, None)
        self._kept[winner.grid] = winner.cells, len(winner.sums)
        if len(self._kept) * len(winner.cells) > _KEPT_ENTRIES:
            del self._kept[next(iter(self._kept))]

    def _proposed(self, hints: Array) -> Grid:
        rng, chance = self._rng, self._rng.random_sample()
        # Once the room is nearly used up, only the grids that there are can gain.
        if self._winners and chance < (0.2 if self._room > len(self._binned[0]) / 20 else 0.9):
            return self._winners[rng.randint(len(self._winners))]
        levels: dict[int, int] = {}
        if self._winners and chance < 0.8:
            parent = self._winners[-1 - rng.randint(min(len(self._winners), _RECENT))]
            levels, move = {axis: BITS - bits for axis, _, bits in parent}, rng.randint(6)
            axis = parent[rng.randint(len(parent))][0]
            if move in (0, 1) and len(levels) > 1:
                del levels[axis]
            elif move in (2, 3):
                levels[axis] += (-1, 1)[move - 2] * rng.randint(1, 3)
            n_new = int(move in (1, 4) and len(levels) < _MOST_AXES)
        else:
            n_new = rng.randint(1, 5)
        for _ in range(n_new):
            chance = rng.random_sample()
            pool = self._exact if chance < 0.35 and self._exact else hints if chance < 0.85 else ()
            axis = pool[rng.randint(len(pool))] if len(pool) else rng.randint(self._n_binned)
            levels[int(axis)] = rng.randint(1, 1 + max(3, 8 // (len(levels) + n_new)))
        return tuple(self._term(axis, level) for axis, level in sorted(levels.items()))

    def _term(self, axis: int, level: int) -> tuple[int, int, int]:
        """Return an axis that is cut into about 2^level pieces, at a random shift."""
        if axis >= self._n_binned or 2**level >= 2 * self._axes[axis].n_values or level >= BITS:
            return axis, 0, 0
        bits = BITS - max(level, 1)
        return axis, self._rng.randint(2**bits), bits
