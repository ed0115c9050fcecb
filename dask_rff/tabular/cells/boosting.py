"""Gradient boosting (Friedman 2001) of trees and grids, with early stopping on held-out rows.

Each round adds one tree and, if the search of `grid_search.py` finds a useful one, one grid. A run
keeps only their structure. `refit.py` then finds their values again on all rows. `schedule.py`, in
the folder above, sets the learning rate and the depths.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_rff.fit.losses import Loss
from dask_rff.numerics.simd.compiler import run
from dask_rff.tabular.cells import compiled
from dask_rff.tabular.cells.axes import Axes
from dask_rff.tabular.cells.grid_search import GridSearch, ScoredGrid
from dask_rff.tabular.cells.lookup import Grid, add_cell_values
from dask_rff.tabular.cells.trees import AxisSampler, grow_tree, leaf_values
from dask_rff.tabular.rows import every_nth
from dask_rff.tabular.split import ValidationRows
from dask_rff.utils.arrays import Array

# A grid's gain is a leave-one-out estimate, so it can take a longer step than a tree. Heuristics.
_GRID_RATE_FACTOR = 2.0
_MAX_GRID_RATE = 0.5
# Under a log or logit link the Hessian may be near 0, so a Newton step is clipped to this size.
MAX_NEWTON_STEP = 3.0
# A run stops after this many whole Newton steps without a gain, plus a share of its rounds so far.
_PATIENCE_STEPS = 2
_PATIENCE_SHARE = 0.1
# A smaller relative fall of the held-out loss counts as no gain.
_MIN_RELATIVE_GAIN = 1e-5
# The Hessians of this many rows decide which output a round works on.
_ROWS_TO_DRAW_OUTPUT = 2000


@dataclass(frozen=True, eq=False)
class BinnedRows:
    """What boosting is given: n binned rows in blocks, their targets, and the loss."""

    axes: Axes
    # Axes × n, as `axes` returns it.
    binned: Array
    Y: Array
    # These average 1.
    weights: Array
    loss: Loss
    # Blocks × 2: the start and stop of each run of rows that is held out or drawn as a whole.
    blocks: Array
    # Called in every round. It raises if the fit has been interrupted.
    check_interrupt: Callable[[], None] = lambda: None

    def derivatives(self, scores: Array) -> Array:
        """Return n×2×P: each row's weighted gradients, and then its weighted Hessians."""
        self.check_interrupt()
        gradients, hessians = self.loss.newton_derivatives(self.Y, scores)
        n_rows, n_outputs = scores.shape
        derivatives = np.empty((n_rows, 2, n_outputs))
        inputs = gradients, hessians, self.weights
        run(compiled.weigh_derivatives, (n_outputs,), derivatives, *inputs, n_rows)
        return derivatives

    def clip_steps(self, steps: Array) -> Array:
        """Return Newton steps that are safe to take. Those of the squared loss always are."""
        return steps if self.loss.is_quadratic else steps.clip(-MAX_NEWTON_STEP, MAX_NEWTON_STEP)


class BoostingParams(NamedTuple):
    """The settings of one run."""

    learning_rate: float
    max_rounds: int
    depth: int
    # The candidate grids of one round.
    max_proposals: int
    # The room for the grids' cells times outputs. With 0 there are only trees.
    max_cells: int
    is_out_of_time: Callable[[], bool] = lambda: False
    # Grids from which the search starts, as if they had won earlier rounds.
    known_grids: Sequence[Grid] = ()

    @property
    def grid_learning_rate(self) -> float:
        return min(_GRID_RATE_FACTOR * self.learning_rate, _MAX_GRID_RATE)


class GridStep(NamedTuple):
    """A grid that a round chose for one output, with the L2 penalty of its cells and its gain."""

    grid: Grid
    output: int
    penalty: float
    gain: float


class Round(NamedTuple):
    """The splits of a tree, and perhaps a grid that follows it."""

    splits: Array
    grid_step: GridStep | None


class BoostingStep(NamedTuple):
    """What a round has just added to the scores. It holds arrays of rows, so it is not kept."""

    splits: Array
    # Leaves × P.
    leaf_values: Array
    # The output that chose the splits, and any grid that was then fitted to it.
    output: int
    winner: ScoredGrid | None = None
    cell_values: Array | None = None

    @property
    def structure(self) -> Round:
        winner = self.winner
        if winner is None:
            return Round(self.splits, None)
        return Round(self.splits, GridStep(winner.grid, self.output, winner.penalty, winner.gain))


@dataclass(frozen=True, eq=False)
class BoostingRun:
    """The rounds up to the one with the least held-out loss, and that mean loss."""

    rounds: list[Round]
    params: BoostingParams
    validation_loss: float
    # The held-out scores (n×P) after the round that is best for all those rows, for their first
    # half, and for their second. `blending.py` says why.
    validation_scores: list[Array]


class Booster:
    """A run of boosting from some scores (n×P), on the blocks that are not held out.

    It can be paused, so that the members of an ensemble can be compared as they go.
    """

    def __init__(
        self,
        data: BinnedRows,
        initial_scores: Array,
        validation: ValidationRows,
        params: BoostingParams,
        seed: int,
    ) -> None:
        self._loss = data.loss
        self._params = params
        self._scores = initial_scores.copy()
        training_blocks = np.delete(data.blocks, validation.blocks, axis=0)
        rng = np.random.RandomState(seed)
        self._steps = boosting_steps(data, self._scores, training_blocks, params, rng)

        self._positions = validation.positions
        self._Y = data.Y[validation.positions]
        is_second = validation.is_second_half
        weights = data.weights[validation.positions]
        self._weights_by_chooser = np.array([weights, weights * ~is_second, weights * is_second])

        self._rounds: list[Round] = []
        self._best_round = 0
        self._best_scores = [self._scores[self._positions]] * len(self._weights_by_chooser)
        self._best_losses = self._validation_losses(self._best_scores[0])

    @property
    def is_finished(self) -> bool:
        last_round = _last_round(self._best_round, self._params)
        return len(self._rounds) >= last_round or self._params.is_out_of_time()

    def advance(self, until_round: float = math.inf) -> BoostingRun:
        """Boost until this round or until early stopping, and return the run as it then stands."""
        while len(self._rounds) < until_round and not self.is_finished:
            self._add_round()
        mean_loss = self._best_losses[0] / self._weights_by_chooser[0].sum()
        best_rounds = self._rounds[: self._best_round]
        return BoostingRun(best_rounds, self._params, mean_loss, list(self._best_scores))

    def _add_round(self) -> None:
        self._rounds.append(next(self._steps).structure)
        validation_scores = self._scores.take(self._positions, axis=0)
        losses = self._validation_losses(validation_scores)
        has_gained = losses < self._best_losses * (1 - _MIN_RELATIVE_GAIN)
        for chooser in np.flatnonzero(has_gained):
            self._best_scores[chooser] = validation_scores
            self._best_losses[chooser] = losses[chooser]
        if has_gained[0]:
            self._best_round = len(self._rounds)

    def _validation_losses(self, validation_scores: Array) -> Array:
        return self._weights_by_chooser @ self._loss.value(self._Y, validation_scores).sum(axis=1)


def boosting_steps(
    data: BinnedRows,
    scores: Array,
    blocks: Array,
    params: BoostingParams,
    rng: np.random.RandomState,
) -> Iterator[BoostingStep]:
    """Fit up to `max_rounds` rounds on these blocks, and yield each once it is in `scores`."""
    max_cells = params.max_cells // scores.shape[1]
    grid_search = GridSearch(
        data.axes, data.binned, max_cells, params.max_proposals, rng, params.known_grids
    )
    axis_sampler = AxisSampler(data.axes.n_tree_axes, rng)
    for _ in range(params.max_rounds):
        yield _add_round(data, scores, blocks, params, axis_sampler, grid_search, rng)


def _last_round(best_round: int, params: BoostingParams) -> int:
    """Return the round at which a run stops, unless the held-out loss falls again."""
    patience = math.ceil(_PATIENCE_STEPS / params.learning_rate) + int(_PATIENCE_SHARE * best_round)
    return min(best_round + patience, params.max_rounds)


def _add_round(
    data: BinnedRows,
    scores: Array,
    blocks: Array,
    params: BoostingParams,
    axis_sampler: AxisSampler,
    grid_search: GridSearch,
    rng: np.random.RandomState,
) -> BoostingStep:
    """Fit a tree and perhaps a grid on these blocks, and add them to the scores of all rows."""
    derivatives = data.derivatives(scores)
    # One output chooses the splits, and all of them get values in the leaves.
    output = _draw_output(derivatives[:, 1], rng)
    tried_axes = axis_sampler.draw(params.depth)
    tree = grow_tree(data.binned, tried_axes, derivatives[:, :, output], blocks, rng)
    axis_sampler.record(tree)
    newton_steps = leaf_values(derivatives, tree.leaf_of_row, blocks, len(tree.splits))
    values = params.learning_rate * data.clip_steps(newton_steps)
    add_cell_values(scores, values, tree.leaf_of_row)
    step = BoostingStep(tree.splits, values, output)
    if params.max_cells == 0:
        return step

    # The gradients follow the tree's step to first order, which saves computing them again.
    hessians = derivatives[:, 1, output].copy()
    gradients = derivatives[:, 0, output] + hessians * values[:, output].take(tree.leaf_of_row)
    winner = grid_search.best_grid(gradients, hessians, blocks, tree.top_axes)
    if winner is None:
        return step
    values = params.grid_learning_rate * data.clip_steps(winner.sums.newton_steps(winner.penalty))
    scores[:, output] += values.take(winner.cell_of_row)
    return step._replace(winner=winner, cell_values=values)


def _draw_output(hessians: Array, rng: np.random.RandomState) -> int:
    """Draw an output in proportion to the root of its total Hessian, so rare classes get turns."""
    if hessians.shape[1] == 1:
        return 0
    totals = hessians[every_nth(len(hessians), _ROWS_TO_DRAW_OUTPUT)].sum(axis=0)
    odds = np.sqrt(totals) + 1e-12
    return int(np.searchsorted(odds.cumsum(), rng.random_sample() * odds.sum()))
