"""Choosing trees and grids on the residuals, for as long as the loss of held-out rows falls."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_rff.fit.losses import Loss
from dask_rff.numerics.simd.compiler import run
from dask_rff.tabular.cells import compiled as kernels
from dask_rff.tabular.cells.axes import Axes
from dask_rff.tabular.cells.compiled import BINS, BITS
from dask_rff.tabular.cells.grid_search import GridSearch
from dask_rff.tabular.cells.predictor import Grid, gather, scatter
from dask_rff.utils.arrays import Array

_MOST_TRIED_AXES = 40
# A node is drawn towards its parent as if by so many rows, and needs the curvature of so many.
_PENALTY_ROWS, _FEWEST_ROWS = 5.0, 2.5
# A grid's gain is measured on rows left out, so it can take a longer step than a tree.
_GRID_RATES = 2.0
# Through a link, no cell moves its rows' scores by more than this in one Newton step.
_LONGEST_STEP = 3.0


@dataclass(frozen=True, eq=False)
class Table:
    """Binned rows with their responses, in blocks that are held out or drawn as wholes."""

    axes: Axes
    binned: Array
    Y: Array
    # These average 1.
    weights: Array
    loss: Loss
    # The start and stop of each block.
    blocks: Array
    # It is called in every round, and raises if the work is no longer wanted.
    poll: Callable[[], None] = lambda: None

    def rows_of(self, blocks: Sequence[int]) -> Array:
        return np.concatenate([np.arange(*self.blocks[block]) for block in blocks])

    def mean_loss(self, scores: Array, rows: Array) -> float:
        weights = self.weights[rows]
        return float(weights @ self.loss.value(self.Y[rows], scores).sum(axis=1) / weights.sum())

    def derivatives(self, scores: Array) -> Array:
        """Return the weighted slopes and then the curvatures, as rows × 2 × outputs."""
        self.poll()
        both = np.empty((len(scores), 2, scores.shape[1]))
        for side, values in enumerate(self.loss.newton_terms(self.Y, scores)):
            np.multiply(values, self.weights[:, None], out=both[:, side])
        return both

    def bounded(self, values: Array) -> Array:
        return values if self.loss.is_quadratic else values.clip(-_LONGEST_STEP, _LONGEST_STEP)


class Style(NamedTuple):
    # The share of its Newton step that a tree takes, and the depth of the trees.
    rate: float
    depth: int
    most_rounds: int
    most_cells: int
    is_late: Callable[[], bool] = lambda: False

    @property
    def grid_rate(self) -> float:
        return min(_GRID_RATES * self.rate, 0.5)


class Round(NamedTuple):
    """A tree, and then perhaps a grid for one output with the penalty of its cells."""

    splits: Array
    grid: Grid | None = None
    output: int = 0
    penalty: float = 0.0
    gain: float = 0.0


@dataclass(frozen=True, eq=False)
class Chosen:
    rounds: list[Round]
    style: Style
    # The rows that were held out, and their scores after the last round that is kept.
    rows: Array
    scores: Array


def choose(table: Table, start: Array, held_out: Sequence[int], style: Style, seed: int) -> Chosen:
    """Boost from these scores on the blocks that are not held out."""
    rng, scores, rounds = np.random.RandomState(seed), start.copy(), list[Round]()
    ranges, rows = np.delete(table.blocks, list(held_out), axis=0), table.rows_of(held_out)
    search = GridSearch(table.axes, table.binned, style.most_cells // scores.shape[1], rng)
    least, n_kept, best = table.mean_loss(start[rows], rows), 0, start[rows]
    patience = math.ceil(2 / style.rate)
    while (
        len(rounds) < min(n_kept + patience + n_kept // 10, style.most_rounds)
        and not style.is_late()
    ):
        both = table.derivatives(scores)
        # One output chooses the cuts, and all of them get values.
        shares = np.sqrt(both[:: 1 + len(both) // 2000, 1].sum(axis=0)) + 1e-12
        output = int(np.searchsorted(shares.cumsum(), rng.random_sample() * shares.sum()))
        slopes, curvatures = (both[:, side, output].copy() for side in (0, 1))
        splits, leaves, hints = _grown(table, slopes, curvatures, ranges, style.depth, rng)
        values = leaf_values(table, both, leaves, ranges, len(splits)) * style.rate
        gather(scores, values, leaves)
        # The slopes follow the step to first order, which saves working them out again.
        slopes += curvatures * values[:, output][leaves]
        won = search.best(slopes, curvatures, ranges, hints) if style.most_cells else None
        if won is None:
            rounds.append(Round(splits))
        else:
            scores[:, output] += (style.grid_rate * table.bounded(won.values()))[won.cells]
            rounds.append(Round(splits, won.grid, output, won.penalty, won.gain))
        if (loss := table.mean_loss(own := scores[rows], rows)) < least * (1 - 1e-5):
            least, n_kept, best = loss, len(rounds), own
    return Chosen(rounds[:n_kept], style, rows, best)


def _grown(
    table: Table,
    slopes: Array,
    curvatures: Array,
    ranges: Array,
    depth: int,
    rng: np.random.RandomState,
) -> tuple[Array, Array, Array]:
    """Return a tree that is grown on half of these blocks, each row's leaf, and its first axes."""
    drawn = ranges[rng.permutation(len(ranges))[: math.ceil(len(ranges) / 2)]]
    n_drawn, n_axes = int((drawn[:, 1] - drawn[:, 0]).sum()), table.axes.n_binned
    n_tried = min(n_axes, max(3, math.ceil(n_axes / 2)), _MOST_TRIED_AXES)
    tried = rng.random_sample((depth, n_axes)).argsort(axis=1)[:, :n_tried].copy()
    # A node of few rows gets few bins, so that scanning them costs no more than filling them.
    dropped = np.clip(BITS + 3 - n_drawn.bit_length() + np.arange(depth), 0, BITS - 3)
    sums = np.empty(2 * int((((BINS >> dropped) + 1) << np.arange(depth)).max()))
    unit = max(curvatures.mean(), 1e-12)
    limits = unit * np.array([_PENALTY_ROWS, _FEWEST_ROWS])
    splits, gains = np.zeros((2**depth, 2), np.int32), np.zeros(2**depth)
    splits[:, 1], nodes = BINS, np.empty(len(slopes), np.int32)
    rows = slopes, curvatures, table.binned, len(slopes), drawn, len(drawn)
    tries = tried, n_tried, rng.randint(BINS, size=tried.shape, dtype=np.int64), dropped
    run(kernels.grow, (), *rows, depth, *tries, limits, sums, gains, splits, nodes)
    nodes -= 2**depth
    return splits, nodes, splits[1:16, 0][gains[1:16] > 0]


def leaf_values(table: Table, both: Array, leaves: Array, ranges: Array, n_leaves: int) -> Array:
    """Return the Newton step of each leaf, drawn towards those of the nodes above it."""
    flat = both.reshape(len(both), -1)
    levels = [scatter(np.zeros((n_leaves, flat.shape[1])), flat, leaves, ranges)]
    while len(levels[-1]) > 1:
        levels.append(levels[-1][::2] + levels[-1][1::2])
    P, n_rows = both.shape[2], (ranges[:, 1] - ranges[:, 0]).sum()
    penalty = _PENALTY_ROWS * levels[-1][0, P:].mean() / n_rows + 1e-12
    values = np.zeros((1, P))
    for sums in reversed(levels):
        above = values.repeat(len(sums) // len(values), axis=0)
        values = (penalty * above - sums[:, :P]) / (sums[:, P:] + penalty)
    return table.bounded(values)
