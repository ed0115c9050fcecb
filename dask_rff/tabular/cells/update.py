"""Updating the grids' values with rows that they were not fitted on, by passes over those rows.

The earlier rows leave each cell a value v₀ and a posterior precision k. The update minimises

    Σ w ℓ(y, score) + Σ k (v - v₀)² / 2

over the new rows, which is a Laplace approximation to a fit on both. Grids also gain the cells
that only new rows fall in. Trees have large leaves, which are already well estimated, so they stay.

`regions/grids.py` calls it for a long table, and `grid_passes.py` for `partial_fit`.
`predictor.py` defines grids and cells.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from dask_rff.fit.losses import Loss
from dask_rff.linear.glm.lbfgs import Evaluation, InverseHessian, minimise_lbfgs
from dask_rff.numerics.reduction import NamedArrays, Reduction, add_named_arrays
from dask_rff.tabular.cells.lookup import Grid, add_cell_values, add_to_cells, cell_keys
from dask_rff.tabular.cells.predictor import ROWS_PER_BATCH, Cells
from dask_rff.utils.arrays import Array, row_slices
from dask_rff.utils.saved import saved_as

# The documented limit on gradient passes. They end sooner once the scores are within `_TOLERANCE`.
_MAX_PASSES = 7
_TOLERANCE = 1e-3
# L-BFGS keeps two arrays as large as the grids for each step that it remembers.
_LBFGS_MEMORY = 4
# Later rows may bring new categories and days, so each grid has room for this many extra cells.
_SPARE_CELLS = 2000
# The estimate of the unseen cells is a lower bound, so it is raised by this factor.
_CHAO_MARGIN = 1.5
# The prior precision of a cell that its rows are to decide alone: a tenth of one row's.
_WEAK_PRIOR = 0.1
# Only a value that must stay 0 has a larger precision.
_FIXED_PRECISION = 1e20

# For each grid, ascending keys of cells, and the number of rows in each, up to 2.
_CountsByGrid: TypeAlias = list[tuple[Array, Array]]


class BinnedBlock(NamedTuple):
    """The n new rows of one task, as every pass takes them."""

    # Axes × n.
    binned: Array
    # n×P: the scores of the kernel, the trees and any layers, which do not change.
    offsets: Array
    Y: Array
    weights: Array


@saved_as("firmness", "cells priors n_thin", n_thin="singletons_and_doubletons")
@dataclass(frozen=True, eq=False)
class PosteriorPrecision:
    """The inverse variances of the grids' values, given the rows so far."""

    # Cells × outputs.
    cells: Array
    # Grids × outputs: the prior precision, which a new cell starts with.
    priors: Array
    # Grids × 2: the numbers of cells that had exactly one row, and exactly two.
    singletons_and_doubletons: Array

    def expected_new_cells(self, growth: float) -> Array:
        """Return a generous bound on each grid's new cells, if the rows grow by this factor.

        It is the lesser of the Good-Turing rate and Chao's (1984) estimate of unseen species.
        """
        singletons, doubletons = self.singletons_and_doubletons.T.astype(float)
        chao = singletons + singletons**2 / (2 * doubletons + 2)
        unseen = np.minimum(growth * singletons, _CHAO_MARGIN * chao)
        return (unseen + _SPARE_CELLS).astype(int)


def add_empty_grid(
    grids: Cells, precision: PosteriorPrecision, grid: Grid
) -> tuple[Cells, PosteriorPrecision]:
    """Add a grid with no cells yet and a weak prior, unless it was added in this way before."""
    if (grid, 0.0) in zip(grids.grids, grids.gains, strict=True):
        return grids, precision
    grids = replace(
        grids, grids=(*grids.grids, grid), gains=(*grids.gains, 0.0), sizes=(*grids.sizes, 0)
    )
    one_more_row = (0, 1), (0, 0)
    priors = np.pad(precision.priors, one_more_row, constant_values=_WEAK_PRIOR)
    rare_cells = np.pad(precision.singletons_and_doubletons, one_more_row)
    return grids, PosteriorPrecision(precision.cells, priors, rare_cells)


def add_new_cells(
    grids: Cells,
    precision: PosteriorPrecision,
    growth: float,
    rows: Reduction[BinnedBlock],
    max_cells: int,
) -> tuple[Cells, PosteriorPrecision]:
    """In one pass, add the cells that several new rows share, each with the value 0.

    With the new rows the total grows by the factor `growth`. If there is not room for every cell,
    the grids with the most gain for each cell come first.
    """
    wanted = precision.expected_new_cells(growth)
    room = max(max_cells - len(grids.keys), 0)
    quotas = np.zeros_like(wanted)
    for grid in np.argsort(-np.array(grids.gains) / wanted):
        quotas[grid] = min(wanted[grid], room - quotas.sum())

    counter = _NewCellCounter(grids, quotas.tolist())
    new_keys = [keys[counts > 1] for keys, counts in rows.reduce("cells", counter, counter.merge)]
    n_new = [len(keys) for keys in new_keys]
    # Each grid's new cells go after its old ones.
    positions = np.repeat(1 + np.cumsum(grids.sizes), n_new)
    extended = replace(
        grids,
        sizes=tuple(np.add(grids.sizes, n_new).tolist()),
        keys=np.insert(grids.keys, positions, np.concatenate(new_keys)),
        values=np.insert(grids.values, positions, 0, axis=0),
    )
    new_precisions = precision.priors.repeat(n_new, axis=0)
    cell_precisions = np.insert(precision.cells, positions, new_precisions, axis=0)
    return extended, replace(precision, cells=cell_precisions)


@dataclass(frozen=True, eq=False)
class _NewCellCounter:
    """Counts the rows in the cells that each grid lacks, for up to its quota of those cells."""

    grids: Cells
    quotas: list[int]

    def __call__(self, block: BinnedBlock) -> _CountsByGrid:
        counts_by_grid = []
        old_keys_by_grid = np.split(self.grids.keys[1:], np.cumsum(self.grids.sizes)[:-1])
        for grid, old_keys, quota in zip(
            self.grids.grids, old_keys_by_grid, self.quotas, strict=True
        ):
            row_keys = cell_keys(block.binned, grid) if quota else np.empty(0, np.int64)
            keys, counts = np.unique(row_keys, return_counts=True)
            is_new = ~np.isin(keys, old_keys, assume_unique=True)
            counts_by_grid.append(_smallest(keys[is_new], counts[is_new], quota))
        return counts_by_grid

    def merge(self, first: _CountsByGrid, second: _CountsByGrid) -> _CountsByGrid:
        """Keep the smallest keys, which are the same in whichever order blocks are merged."""
        merged = []
        for (keys, counts), (more_keys, more_counts), quota in zip(
            first, second, self.quotas, strict=True
        ):
            distinct, positions = np.unique(np.append(keys, more_keys), return_inverse=True)
            totals = np.bincount(positions, np.append(counts, more_counts))
            merged.append(_smallest(distinct, totals, quota))
        return merged


def _smallest(keys: Array, counts: Array, quota: int) -> tuple[Array, Array]:
    """Return copies of the first keys and their counts, since views would keep all the others."""
    return keys[:quota].copy(), np.minimum(counts[:quota], 2).astype(np.int8)


def update_values(
    grids: Cells,
    precision: PosteriorPrecision,
    loss: Loss,
    rows: Reduction[BinnedBlock],
    overlap: float = 1.0,
) -> tuple[Cells, PosteriorPrecision]:
    """Minimise this module's objective by L-BFGS, and add the new rows to the precision.

    If m grids take the same step, an earlier row loses m² times as much as by one, where the
    objective counts m times. `overlap` is that m, and multiplies the rows' part of each precision.
    """
    from_rows = np.zeros_like(precision.cells)
    from_rows[1:] = np.maximum(precision.cells[1:] - precision.priors.repeat(grids.sizes, 0), 0)
    # Where an output has no value in a grid, the prior is so large that the rest is rounding error.
    from_rows[precision.cells > _FIXED_PRECISION] = 0
    objective = _UpdateObjective(grids, precision.cells + (overlap - 1) * from_rows, loss, rows)
    no_change = np.zeros_like(grids.values)
    change = minimise_lbfgs(objective, no_change, _TOLERANCE, _MAX_PASSES, _LBFGS_MEMORY).point
    cell_precisions = precision.cells + objective.cell_hessians
    return objective.grids_at(change), replace(precision, cells=cell_precisions)


@dataclass(eq=False)
class _UpdateObjective:
    """The objective of `minimise_lbfgs`, as a function of v - v₀ (cells × outputs)."""

    grids: Cells
    cell_precisions: Array
    loss: Loss
    rows: Reduction[BinnedBlock]
    # The sums of the new rows' Hessians in each cell, once the first pass has found them.
    cell_hessians: Array | float = 0.0
    # The preconditioner is never renewed.
    passes_per_inverse = math.inf

    @property
    def is_quadratic(self) -> bool:
        return self.loss.is_quadratic

    def grids_at(self, change: Array) -> Cells:
        values = (self.grids.values + change).astype(np.float32)
        # Cell 0 stands for the cells that a grid lacks.
        values[0] = 0
        return self.grids.with_values(values)

    def evaluate(self, point: Array, with_sample: bool) -> Evaluation:
        task = _CellDerivatives(self.grids_at(point), self.loss, with_hessians=with_sample)
        result = self.rows.reduce("gradient", task, add_named_arrays)
        total_loss, total_hessian = result["totals"]
        gradients, hessians = np.hsplit(result["sums"], [point.shape[1]])
        prior_gradients = self.cell_precisions * point
        return Evaluation(
            point,
            total_loss + float(np.vdot(prior_gradients, point)) / 2,
            gradients + prior_gradients,
            np.array([total_hessian + 1e-30]),
            hessians if with_sample else None,
        )

    def inverse(self, at: Evaluation) -> InverseHessian:
        """Return a diagonal preconditioner, damped since all of a row's cells fit its residual."""
        self.cell_hessians = at.sample
        diagonal = self.cell_precisions + math.sqrt(len(self.grids.grids)) * at.sample
        return lambda gradient: gradient / diagonal


@dataclass(frozen=True, eq=False)
class _CellDerivatives:
    """The task of a gradient pass.

    It returns "totals", the block's loss and Hessian, and "sums": for each cell, P gradients and
    then, if asked, P Hessians.
    """

    grids: Cells
    loss: Loss
    with_hessians: bool

    def __call__(self, block: BinnedBlock) -> NamedArrays:
        n_cells, n_outputs = self.grids.values.shape
        width = 2 * n_outputs if self.with_hessians else n_outputs
        sums = np.zeros((n_cells, width), np.float32)
        total_loss = 0.0
        total_hessian = 0.0
        for rows in row_slices(len(block.Y), ROWS_PER_BATCH):
            Y = block.Y[rows]
            weights = block.weights[rows]
            cell_batches = list(self.grids.find(np.ascontiguousarray(block.binned[:, rows])))
            scores = block.offsets[rows].copy()
            for cells in cell_batches:
                add_cell_values(scores, self.grids.values, cells)

            total_loss += float(weights @ self.loss.value(Y, scores).sum(axis=1))
            derivatives = weights[:, None] * np.hstack(self.loss.newton_derivatives(Y, scores))
            total_hessian += derivatives[:, n_outputs:].sum()
            entries = np.ascontiguousarray(derivatives[:, :width])
            all_rows = np.array([[0, len(Y)]], np.int64)
            for cells in cell_batches:
                add_to_cells(sums, entries, cells, all_rows)
        return {"totals": np.array([total_loss, total_hessian]), "sums": sums}
