"""Which layer to try next: a greedy choice among four kinds, by their gain for their cost.

The kinds are grids of categories, regional kernels, pooled trees and regional trees. The next layer
is of the kind whose last one gained most for its cost, until every kind has stopped gaining. Costs
are fixed numbers, so no clock affects the model.

A layer's *step* is the multiple of its scores that the held-out rows prefer. Near 1 it has fitted
little noise, so the next may be finer. Well below 1, the next is regularised more.

The constants here were chosen on the tables of benchmarks/long_tables.py.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from dask_rff.tabular.cells.lookup import Grid
from dask_rff.tabular.regions.grids import GridSettings
from dask_rff.tabular.regions.kernels import KernelSettings
from dask_rff.tabular.regions.predictor import Layer, TreeLayer
from dask_rff.tabular.regions.trees import TreeSettings
from dask_rff.utils.arrays import Array

Settings: TypeAlias = GridSettings | KernelSettings | TreeSettings

# The documented limit on the layers that are tried.
MAX_LAYERS = 20
# The rough time of a layer of trees, where that of a layer of kernels is 1.
_COST_OF_TREES = 4.0
# A layer has failed if, for each unit of its cost, it lowers the held-out loss by less than this
# share of that loss, or by less than this share of what the earlier layers did on average.
_MIN_GAIN_PER_COST = 5e-4
_MIN_SHARE_OF_MEAN_GAIN = 0.15
# A kind that has not been tried is expected to gain this much for its cost.
_UNTRIED_GAIN_PER_COST = 0.04
# Below the first step a layer has fitted mostly noise, and above the second hardly any.
_LOW_STEP = 0.5
_HIGH_STEP = 0.95

# The rows of a kernel's region, at first and at least. The last has four rows for each landmark.
_FIRST_REGION_ROWS = 2**16
_MIN_REGION_ROWS = 2**10
# The first layer has at least this many regions, and so more landmarks than the global kernel.
_MIN_FIRST_REGIONS = 16
# With up to this many coordinates, a finer layer soon fits all that a coarser one would have.
_FEW_COORDINATES = 3
_FIRST_PENALTY = 0.02
_PENALTY_FACTOR = 8.0

_REGIONAL_LEARNING_RATE = 0.15
_POOLED_LEARNING_RATE = 0.3
_MAX_LEARNING_RATE = 0.4
# Regional trees take turns to cut along this many of the most important columns.
_N_CUT_COLUMNS = 4
# A region's search for grids starts from at most this many known ones.
_N_KNOWN_GRIDS = 30


class Outcome(NamedTuple):
    """What the held-out rows made of a layer."""

    settings: Settings
    layer: Layer
    step: float
    # The relative fall of the held-out loss, or 0 if the layer was not kept.
    gain: float


@dataclass(eq=False)
class LayerKind(ABC):
    """One kind of layer, and how its latest ones have done."""

    name: str
    cost: float
    # The kind is given up after this many failures in a row.
    patience: int
    gain_per_cost: float = field(default=_UNTRIED_GAIN_PER_COST, init=False)
    n_tried: int = field(default=0, init=False)
    n_failures: int = field(default=0, init=False)

    @abstractmethod
    def candidates(self) -> list[Settings]:
        """Return the settings to try on the same residuals, of which the best may be kept."""

    @abstractmethod
    def adapt(self, outcome: Outcome) -> None:
        """Choose the next settings."""

    def give_up(self) -> None:
        self.n_failures = self.patience


@dataclass(eq=False)
class _Grids(LayerKind):
    settings: GridSettings | None
    # Where regions learn the categories as well, grids would leave them only overfitted residuals.
    # So the two first compete, and if the trees win, the grids get a later turn.
    rival: LayerKind

    def candidates(self) -> list[Settings]:
        if self.settings is None:
            return []
        return [self.settings, *(self.rival.candidates() if self.rival.n_tried == 0 else [])]

    def adapt(self, outcome: Outcome) -> None:
        self.give_up()


@dataclass(eq=False)
class _Kernels(LayerKind):
    rows_per_region: int
    # Several at first, and then the one that did best.
    scalings: list[Array]
    penalty: float = _FIRST_PENALTY

    def candidates(self) -> list[Settings]:
        return [KernelSettings(self.rows_per_region, self.penalty, s) for s in self.scalings]

    def adapt(self, outcome: Outcome) -> None:
        assert isinstance(outcome.settings, KernelSettings)
        self.scalings = [outcome.settings.scaling]
        if outcome.step < _LOW_STEP:
            self.penalty *= _PENALTY_FACTOR
            return
        is_bold = outcome.step > _HIGH_STEP and len(outcome.settings.scaling) <= _FEW_COORDINATES
        n_halvings = 2 if is_bold else 1
        self.rows_per_region = max(self.rows_per_region >> n_halvings, _MIN_REGION_ROWS)


@dataclass(eq=False)
class _Trees(LayerKind):
    learning_rate: float
    # The axes of each input column, from the most important one down. None for pooled layers.
    axes_by_column: list[list[int]] | None
    # Both kinds of trees share this list.
    known_grids: list[Grid]

    def candidates(self) -> list[Settings]:
        cut_axes = None
        if self.axes_by_column is not None:
            columns = self.axes_by_column
            first = columns[self.n_tried % min(_N_CUT_COLUMNS, len(columns))]
            cut_axes = [*first, *(axis for axes in columns for axis in axes if axis not in first)]
        return [TreeSettings(self.learning_rate, cut_axes, tuple(self.known_grids))]

    def adapt(self, outcome: Outcome) -> None:
        assert isinstance(outcome.layer, TreeLayer)
        rate = self.learning_rate * max(outcome.step, _LOW_STEP)
        self.learning_rate = min(rate, _MAX_LEARNING_RATE)
        grids = outcome.layer.grids
        if outcome.gain > 0 and grids:
            self.known_grids[:] = grids[:: math.ceil(len(grids) / _N_KNOWN_GRIDS)]


class LayerSearch:
    """The kinds of layer. Among equals, the first is tried first."""

    def __init__(
        self,
        n_rows: int,
        scalings: list[Array],
        axes_by_column: list[list[int]],
        known_grids: Sequence[Grid],
        category_grids: GridSettings | None,
    ) -> None:
        """`scalings` come from `metrics.py`, and `known_grids` ascend in their gain."""
        grids = list(known_grids[-_N_KNOWN_GRIDS:])
        first_rows = int(np.clip(n_rows / _MIN_FIRST_REGIONS, _MIN_REGION_ROWS, _FIRST_REGION_ROWS))
        self._kernels = _Kernels("kernels", 1.0, 2, first_rows, scalings)
        self._pooled = _Trees("pooled trees", _COST_OF_TREES, 1, _POOLED_LEARNING_RATE, None, grids)
        self._trees = _Trees(
            "trees", _COST_OF_TREES, 1, _REGIONAL_LEARNING_RATE, axes_by_column, grids
        )
        self._grids = _Grids("grids", _COST_OF_TREES, 1, category_grids, rival=self._trees)
        self._total_gain = 0.0
        self._total_cost = 0.0

    def next_kind(self) -> LayerKind | None:
        """Return the most promising kind, or None if all have been given up."""
        kinds = self._grids, self._kernels, self._pooled, self._trees
        remaining = [
            kind for kind in kinds if kind.n_failures < kind.patience and kind.candidates()
        ]
        return max(remaining, key=lambda kind: kind.gain_per_cost, default=None)

    def record(self, kind: LayerKind, outcome: Outcome) -> None:
        """Take note of how a layer of this kind did."""
        if kind is self._grids and isinstance(outcome.settings, TreeSettings):
            kind = self._trees
        mean_gain = self._total_gain / self._total_cost if self._total_cost else 0.0
        kind.gain_per_cost = outcome.gain / kind.cost
        min_gain = max(_MIN_GAIN_PER_COST, _MIN_SHARE_OF_MEAN_GAIN * mean_gain)
        kind.n_failures = kind.n_failures + 1 if kind.gain_per_cost < min_gain else 0
        is_first_of_kernels = kind is self._kernels and kind.n_tried == 0
        if is_first_of_kernels and outcome.gain > 0 and outcome.step > _HIGH_STEP:
            # Pooling pays where noise hides weak effects. Here one region alone has rows enough.
            self._pooled.give_up()
        self._total_gain += outcome.gain
        self._total_cost += kind.cost
        kind.n_tried += 1
        kind.adapt(outcome)
