"""The candidates of the search for grids: earlier winners, mutations of them, and random grids.

While a grid is being drawn it is a dict from each of its axes to a *resolution* r, which cuts that
axis into about 2^r pieces. The probabilities here are heuristics. They affect only how soon a good
grid is found, since every candidate is scored before it is used.

`grid_search.py` scores them for the self-tuning models. An *axis* is a binned column (`axes.py`).
"""

from typing import TypeAlias

import numpy as np

from dask_rff.tabular.cells.axes import Axes
from dask_rff.tabular.cells.compiled import BITS
from dask_rff.tabular.cells.lookup import Grid, GridTerm
from dask_rff.utils.arrays import Array

_Resolutions: TypeAlias = dict[int, int]

# A proposal repeats a winner, or mutates one of the latest, or else is a new random grid.
_REPEAT_PROBABILITY = 0.2
_MUTATE_PROBABILITY = 0.6
_N_RECENT_WINNERS = 30
# All are equally likely. Each also draws new shifts, which is all that "reshift" does.
_MUTATIONS = ("drop", "replace", "coarsen", "refine", "add", "reshift")
# An exact axis has no resolution to change, so the whole grid gets coarser or finer instead.
_MUTATIONS_OF_EXACT_AXIS = {"coarsen": "drop", "refine": "add", "reshift": "add"}
# An added axis is drawn up to this many times, until it is of a column that the grid lacks.
_MAX_DRAWS = 5
# An added axis is an exact one, or one that the round's tree split, or else any axis of trees.
_EXACT_AXIS_PROBABILITY = 0.35
_TREE_AXIS_PROBABILITY = 0.5
MAX_AXES = 8
_MAX_AXES_OF_NEW_GRID = 4
# An added axis has a resolution of up to its share of 8, but may always reach 3.
_TOTAL_RESOLUTION = 8
_MIN_TOP_RESOLUTION = 3


class GridProposer:
    """Draws candidate grids. The search appends each round's winner to `winners`."""

    def __init__(self, axes: Axes, rng: np.random.RandomState) -> None:
        self._axes = axes
        self._rng = rng
        self._exact_axes = range(axes.n_tree_axes, len(axes.axes))
        exact_axis_of_column = {axes.axes[axis].column: axis for axis in self._exact_axes}
        # A category has both kinds of axis, of which the exact one is the finer.
        self._exact_twins = {
            number: exact_axis_of_column[axis.column]
            for number, axis in enumerate(axes.axes)
            if axis.kind == "ordered" and axis.column in exact_axis_of_column
        }
        self.winners: list[Grid] = []

    def propose(self, tree_axes: Array) -> Grid:
        """Return one candidate. `tree_axes` are those of the top splits of the round's tree."""
        rng = self._rng
        draw = rng.random_sample()
        if self.winners and draw < _REPEAT_PROBABILITY:
            return self.winners[rng.randint(len(self.winners))]
        if self.winners and draw < _REPEAT_PROBABILITY + _MUTATE_PROBABILITY:
            age = rng.randint(min(len(self.winners), _N_RECENT_WINNERS))
            resolutions = self._mutate(self.winners[-1 - age], tree_axes)
        else:
            resolutions = {}
            self._add_axes(resolutions, rng.randint(1, _MAX_AXES_OF_NEW_GRID + 1), tree_axes)
        return tuple(self._term(axis, resolutions[axis]) for axis in sorted(resolutions))

    def _mutate(self, parent: Grid, tree_axes: Array) -> _Resolutions:
        rng = self._rng
        resolutions = {axis: BITS - dropped_bits for axis, _, dropped_bits in parent}
        mutation = _MUTATIONS[rng.randint(len(_MUTATIONS))]
        axis, _, _ = parent[rng.randint(len(parent))]
        if axis in self._exact_axes:
            mutation = _MUTATIONS_OF_EXACT_AXIS.get(mutation, mutation)
        if mutation in ("drop", "replace") and len(resolutions) > 1:
            del resolutions[axis]
        elif mutation == "coarsen":
            resolutions[axis] -= rng.randint(1, 3)
        elif mutation == "refine" and axis in self._exact_twins:
            resolutions[self._exact_twins[axis]] = resolutions.pop(axis)
        elif mutation == "refine":
            resolutions[axis] += rng.randint(1, 3)
        if mutation in ("replace", "add") and len(resolutions) < MAX_AXES:
            self._add_axes(resolutions, 1, tree_axes)
        return resolutions

    def _add_axes(self, resolutions: _Resolutions, n_new: int, tree_axes: Array) -> None:
        for _ in range(n_new):
            axis = self._draw_new_axis(resolutions, tree_axes)
            share = _TOTAL_RESOLUTION // (len(resolutions) + n_new)
            resolutions[axis] = self._rng.randint(1, max(_MIN_TOP_RESOLUTION, share) + 1)

    def _draw_new_axis(self, resolutions: _Resolutions, tree_axes: Array) -> int:
        """Draw an axis for a grid. The more of its axes are exact, the likelier a category's is."""
        columns = {self._axes.axes[axis].column for axis in resolutions}
        for _ in range(_MAX_DRAWS):
            axis = self._draw_axis(tree_axes)
            if self._axes.axes[axis].column not in columns:
                break
        n_exact = sum(member in self._exact_axes for member in resolutions)
        if axis in self._exact_twins and self._rng.random_sample() * len(resolutions) < n_exact:
            return self._exact_twins[axis]
        return axis

    def _draw_axis(self, tree_axes: Array) -> int:
        rng = self._rng
        draw = rng.random_sample()
        if draw < _EXACT_AXIS_PROBABILITY and self._exact_axes:
            return self._exact_axes[rng.randint(len(self._exact_axes))]
        if draw < _EXACT_AXIS_PROBABILITY + _TREE_AXIS_PROBABILITY and len(tree_axes):
            return int(tree_axes[rng.randint(len(tree_axes))])
        return rng.randint(self._axes.n_tree_axes)

    def _term(self, axis: int, resolution: int) -> GridTerm:
        """Return the axis at this resolution and a random shift, or whole if it has few bins."""
        n_bins = len(self._axes.axes[axis].bins)
        if axis in self._exact_axes or 2**resolution >= 2 * n_bins or resolution >= BITS:
            return axis, 0, 0
        dropped_bits = BITS - max(resolution, 1)
        return axis, self._rng.randint(2**dropped_bits), dropped_bits
