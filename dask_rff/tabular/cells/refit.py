"""Finding the values of the chosen trees and grids again on all rows, and averaging the models."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from dask_rff.numerics.simd.compiler import run
from dask_rff.tabular.cells import compiled as kernels
from dask_rff.tabular.cells.boosting import Chosen, Round, Table, leaf_values
from dask_rff.tabular.cells.predictor import Cells, Grid, gather, keys_of, leaves_of, numbered
from dask_rff.tabular.cells.update import Firmness
from dask_rff.utils.arrays import Array


@dataclass(eq=False)
class GridCells:
    """The cells of one grid that hold several rows, and what the rounds have given them."""

    keys: Array
    values: Array
    curvatures: Array
    # The sum of the rounds' rates over their penalties: the variance that they gave a cell.
    variance: Array
    # How many cells had one row, and how many two.
    n_thin: tuple[int, int]
    gain: float = 0.0

    def absorb(self, other: "GridCells") -> None:
        """Add what other rounds gave the same grid on the same rows."""
        self.values, self.variance = self.values + other.values, self.variance + other.variance
        self.curvatures, self.gain = (
            np.maximum(self.curvatures, other.curvatures),
            self.gain + other.gain,
        )


@dataclass(eq=False)
class Replay:
    """The average of several boosted models, whose values are found again on all the rows."""

    table: Table
    splits: list[Array] = field(default_factory=list)
    leaves: list[Array] = field(default_factory=list)
    grids: dict[Grid, GridCells] = field(default_factory=dict)

    @classmethod
    def of(cls, table: Table, parts: Sequence["Replay"]) -> "Replay":
        """Return the sum of several models of these rows."""
        whole = cls(table)
        for part in parts:
            whole.splits += part.splits
            whole.leaves += part.leaves
            for grid, cells in part.grids.items():
                whole._keep(grid, cells)
        return whole

    def add(self, chosen: Chosen, start: Array, share: float) -> None:
        table, scores, rate = self.table, start.copy(), chosen.style.rate
        for own in chosen.rounds:
            both, leaves = table.derivatives(scores), leaves_of(table.binned, own.splits[None])[0]
            values = leaf_values(table, both, leaves, table.blocks, len(own.splits))
            gather(scores, rate * values, leaves)
            self.splits.append(own.splits)
            self.leaves.append((share * rate * values).astype(np.float32))
            if own.grid is not None:
                slopes, curvatures = (both[:, side, own.output].copy() for side in (0, 1))
                slopes += curvatures * (rate * values[:, own.output])[leaves]
                self._add_grid(own, slopes, curvatures, scores, chosen.style.grid_rate, share)

    def _add_grid(
        self, own: Round, slopes: Array, curvatures: Array, scores: Array, rate: float, share: float
    ) -> None:
        assert own.grid is not None
        table, P = self.table, scores.shape[1]
        cells, keys = numbered(keys_of(table.binned, own.grid), len(scores))
        sums = np.zeros((len(keys), 4))
        run(kernels.tally, (), sums, slopes, curvatures, cells, table.blocks, len(table.blocks))
        is_shared = sums[:, 3] > 1
        values = rate * table.bounded(-sums[:, 0] / (sums[:, 1] + own.penalty)) * is_shared
        scores[:, own.output] += values[cells]
        step, held = np.zeros((2, is_shared.sum(), P), np.float32)
        step[:, own.output], held[:, own.output] = share * values[is_shared], sums[is_shared, 1]
        variance = share * rate / own.penalty * (np.arange(P) == own.output)
        n_thin = int(np.sum(sums[:, 3] == 1)), int(np.sum(sums[:, 3] == 2))
        self._keep(
            own.grid, GridCells(keys[is_shared], step, held, variance, n_thin, share * own.gain)
        )

    def _keep(self, grid: Grid, cells: GridCells) -> None:
        if self.grids.setdefault(grid, cells) is not cells:
            self.grids[grid].absorb(cells)

    def firmness(self) -> Firmness:
        grids, P = self.grids.values(), self.table.Y.shape[1]
        priors = 1 / np.maximum(np.reshape([own.variance for own in grids], (-1, P)), 1e-30)
        held = (own.curvatures + prior for own, prior in zip(grids, priors, strict=True))
        cells = np.vstack([np.full((1, P), 1e30), *held], dtype=np.float32)
        return Firmness(cells, priors, np.reshape([own.n_thin for own in grids], (-1, 2)))

    def frozen(self) -> Cells:
        grids, P = self.grids.values(), self.table.Y.shape[1]
        # Trees of one depth stand together, in the order of their leaves.
        runs = [np.array(list(own)) for _, own in groupby(self.splits, len)]
        return Cells(
            self.table.axes,
            tuple(runs),
            tuple(self.grids),
            tuple(float(own.gain) for own in grids),
            tuple(len(own.keys) for own in grids),
            np.concatenate([np.zeros(1, np.int64), *(own.keys for own in grids)]),
            np.vstack([np.zeros((1, P), np.float32), *(own.values for own in grids), *self.leaves]),
        )
