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

from dask_rff.fit.losses import Loss
from dask_rff.linear.glm.lbfgs import Evaluation, Inverse, descend
from dask_rff.tabular.cells.predictor import MOST_CELLS, Cells, Grid, gather, keys_of, scatter
from dask_rff.utils.arrays import Array, row_slices
from dask_rff.utils.saved import saved_as

MOST_PASSES, _TOLERANCE, _REMEMBERED_STEPS = 7, 1e-3, 4
_BLOCK_ROWS, _SPARE_CELLS = 4096, 2000
# The firmness of a cell that its own rows are to decide.
_FREE = 0.1


class Binned(NamedTuple):
    """A span's rows, as every pass takes them."""

    axes: Array
    # The scores of the kernel and the trees.
    fixed: Array
    Y: Array
    weights: Array


@saved_as("firmness", "cells priors n_thin")
@dataclass(frozen=True, eq=False)
class Firmness:
    """How firmly the rows and the penalty hold the values of the grids."""

    # Cells × outputs, and for a new cell of each grid, grids × outputs.
    cells: Array
    priors: Array
    # For each grid, how many cells of the sample had one row, and how many two.
    n_thin: Array

    def n_missing(self, growth: float) -> Array:
        """Return a generous guess (Chao 1984) at the cells that so many times the rows add."""
        singles, doubles = self.n_thin.T.astype(float)
        unseen = np.minimum(growth * singles, 1.5 * (singles + singles**2 / (2 * doubles + 2)))
        # Later rows may well bring levels and days of their own.
        return (unseen + _SPARE_CELLS).astype(int)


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


def with_free_grid(cells: Cells, firmness: Firmness, grid: Grid) -> tuple[Cells, Firmness]:
    """Return both with this grid, which has no cells yet and hardly holds those that it gets."""
    if (grid, 0.0) in zip(cells.grids, cells.gains, strict=True):
        return cells, firmness
    grids, gains, sizes = (*cells.grids, grid), (*cells.gains, 0.0), (*cells.sizes, 0)
    priors = np.pad(firmness.priors, ((0, 1), (0, 0)), constant_values=_FREE)
    firmness = Firmness(firmness.cells, priors, np.pad(firmness.n_thin, ((0, 1), (0, 0))))
    return replace(cells, grids=grids, gains=gains, sizes=sizes), firmness


def with_new_cells(
    cells: Cells, firmness: Firmness, growth: float, run: RunPass
) -> tuple[Cells, Firmness]:
    """Return both with the cells that several other rows are in, which raise N by `growth`."""
    wanted, P = firmness.n_missing(growth), cells.n_outputs
    quotas, room = np.zeros_like(wanted), max(MOST_CELLS // P - len(cells.keys), 0)
    for grid in np.argsort(-np.array(cells.gains) / wanted):
        quotas[grid] = min(wanted[grid], room - quotas.sum())
    finder = NewKeys(cells, quotas.tolist())
    new = [keys[counts > 1] for keys, counts in run("cells", finder, finder.merge)]
    places = np.repeat(1 + np.cumsum(cells.sizes), n_new := list(map(len, new)))
    keys, values = (
        np.insert(cells.keys, places, np.concatenate(new)),
        np.insert(cells.values, places, 0, 0),
    )
    held = np.insert(firmness.cells, places, firmness.priors.repeat(n_new, axis=0), axis=0)
    sizes = tuple(np.add(cells.sizes, n_new).tolist())
    return replace(cells, sizes=sizes, keys=keys, values=values), replace(firmness, cells=held)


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


@dataclass(eq=False)
class Update:
    """The objective, at points that are the changes to the values of the cells."""

    cells: Cells
    firmness: Firmness
    loss: Loss
    run: RunPass
    # Those of the rows in each cell, once they are known.
    curvatures: Any = 0.0
    # The preconditioner is made once.
    passes_per_inverse = math.inf

    def solved(self, most_passes: int) -> tuple[Cells, Firmness]:
        start = np.zeros_like(self.cells.values)
        point = descend(self, start, _TOLERANCE, most_passes, _REMEMBERED_STEPS).point
        return self._moved(point), replace(
            self.firmness, cells=self.firmness.cells + self.curvatures
        )

    @property
    def is_quadratic(self) -> bool:
        return self.loss.is_quadratic

    def evaluate(self, point: Array, with_sample: bool) -> Evaluation:
        found = self.run(
            "gradient", CellGradient(self._moved(point), self.loss, with_sample), _added
        )
        (slopes, curvatures), pull = (
            np.hsplit(found["sums"], [point.shape[1]]),
            self.firmness.cells * point,
        )
        value = found["totals"][0] + float(np.vdot(pull, point)) / 2
        sample = curvatures if with_sample else None
        return Evaluation(point, value, slopes + pull, found["totals"][1:] + 1e-30, sample)

    def inverse(self, at: Evaluation) -> Inverse:
        """A row's residual is shared by all its cells, so each cell takes a part of its step."""
        self.curvatures = at.sample
        diagonal = self.firmness.cells + math.sqrt(len(self.cells.grids)) * at.sample
        return lambda gradient: gradient / diagonal

    def _moved(self, point: Array) -> Cells:
        values = (self.cells.values + point).astype(np.float32)
        values[0] = 0
        return self.cells.with_values(values)
