"""Updating the grids by passes over the rows that the sample left out.

The sample has given each cell a value, and holds it there with some firmness. The other rows then
move it as far as their own evidence outweighs that. Grids also gain the cells that only those
rows are in. Trees have large leaves, which the sample has settled, so they stay as they are.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dask_rff.solvers.descent import Evaluation, Inverse, descend
from dask_rff.solvers.grids.cells import MOST_CELLS, Cells, gather, keys_of, scatter
from dask_rff.solvers.grids.replay import Replay
from dask_rff.solvers.losses import Loss
from dask_rff.utils.arrays import Array, row_slices

MOST_PASSES, _TOLERANCE, _REMEMBERED_STEPS = 7, 1e-3, 4
_BLOCK_ROWS = 4096


class Binned(NamedTuple):
    """A span's rows, as every pass takes them."""

    axes: Array
    # The scores of the kernel and the trees.
    fixed: Array
    Y: Array
    weights: Array


# Runs a function on the `Binned` of every span, and merges the results.
RunPass = Callable[[str, Callable[[Any], Any], Callable[[Any, Any], Any]], Any]
# For each grid, some keys in order and how many rows have each.
_Counts = list[tuple[Array, Array]]


@dataclass(frozen=True, eq=False)
class NewKeys:
    """Counts the rows in the cells that each grid lacks, for up to its `quota` of those."""

    cells: Cells
    quotas: list[int]

    def __call__(self, piece: Any) -> _Counts:
        axes, counts, first = Binned._make(piece).axes, [], 1
        for grid, size, quota in zip(self.cells.grids, self.cells.sizes, self.quotas, strict=True):
            keys, n_rows = np.unique(keys_of(axes, grid) if quota else [], return_counts=True)
            is_new = ~np.isin(keys, self.cells.keys[first : first + size], assume_unique=True)
            counts.append((keys[is_new][:quota].astype(np.int64), n_rows[is_new][:quota]))
            first += size
        return counts

    def merge(self, first: _Counts, second: _Counts) -> _Counts:
        """Keep the least keys, which are the same whichever way the spans are merged."""
        merged = []
        for one, other, quota in zip(first, second, self.quotas, strict=True):
            keys, places = np.unique(np.append(one[0], other[0]), return_inverse=True)
            merged.append((keys[:quota], np.bincount(places, np.append(one[1], other[1]))[:quota]))
        return merged


def with_new_cells(replay: Replay, growth: float, run: RunPass) -> tuple[Cells, Array]:
    """Return the grids, with the cells that several other rows are in, and each cell's firmness.

    There are `growth` times as many rows as in the sample.
    """
    grids, P = list(replay.grids.values()), replay.table.Y.shape[1]
    wanted = np.array([own.n_missing(growth) for own in grids], int)
    quotas, room = np.zeros_like(wanted), MOST_CELLS // P - sum(len(own.keys) for own in grids)
    for grid in np.argsort([-own.gain for own in grids] / (wanted + 1.0)):
        quotas[grid] = min(wanted[grid], room - quotas.sum())
    finder = NewKeys(replace(replay, splits=[], leaves=[]).frozen(), quotas.tolist())
    for own, (keys, counts) in zip(grids, run("cells", finder, finder.merge), strict=True):
        own.extend(keys[counts > 1])
    firmness = [np.full((1, P), np.inf), *(own.firmness for own in grids)]
    return replace(replay, splits=[], leaves=[]).frozen(), np.vstack(
        firmness, dtype=np.float32
    ).clip(max=1e30)


@dataclass(frozen=True, eq=False)
class CellGradient:
    """Takes a span to its loss and its slopes in each cell, with their curvatures if asked."""

    cells: Cells
    loss: Loss
    with_curvature: bool

    def __call__(self, piece: Any) -> dict[str, Array]:
        binned, (n_cells, P), value = Binned._make(piece), self.cells.values.shape, 0.0
        sums, curvature = np.zeros((n_cells, P * (1 + self.with_curvature)), np.float32), 0.0
        for rows in row_slices(len(binned.Y), _BLOCK_ROWS):
            scores, Y, weights = binned.fixed[rows].copy(), binned.Y[rows], binned.weights[rows]
            for cells in (found := list(self.cells.of(np.ascontiguousarray(binned.axes[:, rows])))):
                gather(scores, self.cells.values, cells)
            value += float(weights @ self.loss.value(Y, scores).sum(axis=1))
            terms = weights[:, None] * np.hstack(self.loss.newton_terms(Y, scores))
            curvature += terms[:, P:].sum()
            entries = np.ascontiguousarray(terms[:, : sums.shape[1]])
            for cells in found:
                scatter(sums, entries, cells, np.array([[0, len(Y)]], np.int64))
        return {"totals": np.array([value, curvature]), "sums": sums}


def _added(first: dict[str, Array], second: dict[str, Array]) -> dict[str, Array]:
    return {name: first[name] + second[name] for name in first}


@dataclass(frozen=True, eq=False)
class Update:
    """The objective, at points that are the changes to the values of the cells."""

    cells: Cells
    firmness: Array
    loss: Loss
    run: RunPass
    # The preconditioner is made once.
    passes_per_inverse = math.inf

    def solved(self) -> Cells:
        start = np.zeros_like(self.cells.values)
        return self._moved(descend(self, start, _TOLERANCE, MOST_PASSES, _REMEMBERED_STEPS).point)

    @property
    def is_quadratic(self) -> bool:
        return self.loss.is_quadratic

    def evaluate(self, point: Array, with_sample: bool) -> Evaluation:
        found = self.run(
            "gradient", CellGradient(self._moved(point), self.loss, with_sample), _added
        )
        (slopes, curvatures), pull = (
            np.hsplit(found["sums"], [point.shape[1]]),
            self.firmness * point,
        )
        value = found["totals"][0] + float(np.vdot(pull, point)) / 2
        sample = curvatures if with_sample else None
        return Evaluation(point, value, slopes + pull, found["totals"][1:] + 1e-30, sample)

    def inverse(self, at: Evaluation) -> Inverse:
        """A row's residual is shared by all its cells, so each cell takes a part of its step."""
        diagonal = self.firmness + math.sqrt(len(self.cells.grids)) * at.sample
        return lambda gradient: gradient / diagonal

    def _moved(self, point: Array) -> Cells:
        values = (self.cells.values + point).astype(np.float32)
        values[0] = 0
        return self.cells.with_values(values)
