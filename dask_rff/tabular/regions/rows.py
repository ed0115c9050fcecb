"""The one read of a long table, and what is cached of each span for the layers.

A *span* is the consecutive rows of one task. Its rows are encoded, binned and scored by the global
model. There are n rows, q coordinates and P outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from dask_rff.engine.rows import Rows
from dask_rff.tabular.predictor import TabularPredictor
from dask_rff.tabular.preparation import SplitRequest
from dask_rff.tabular.regions.holdout import HoldOut
from dask_rff.tabular.regions.predictor import LayerInputs, Projection
from dask_rff.tabular.rows import EncodedRows
from dask_rff.tabular.warm_start import WarmStartState
from dask_rff.utils.arrays import Array


class ScoredRows(NamedTuple):
    """Held-out rows, and their present scores (n×P) for the transformed targets."""

    rows: EncodedRows
    scores: Array


class CachedRows(NamedTuple):
    """The rows of one span that layers are fitted on, and those that it holds out."""

    held_out: ScoredRows
    row_numbers: Array
    # Axes × n, and n×q, as in `LayerInputs`.
    binned: Array
    coordinates: Array
    Y: Array
    weights: Array
    scores: Array

    @classmethod
    def of(cls, items: Sequence[Any]) -> Self:
        """Return the rows of an entry of the cache. Its last item always has the latest scores."""
        return cls._make([*items[: len(cls._fields) - 1], items[-1]])

    @property
    def inputs(self) -> LayerInputs:
        return LayerInputs(self.binned, self.coordinates)


@dataclass(frozen=True, eq=False)
class RowScorer:
    """The global model, as the layers start from it."""

    predictor: TabularPredictor
    state: WarmStartState
    projection: Projection

    def inputs(self, X: Array) -> LayerInputs:
        """Return what layers know of encoded rows."""
        return LayerInputs(self.predictor.cells.axes(X), self.projection(X))

    def scores(self, X: Array, binned: Array | None = None) -> Array:
        """Return the scores (n×P) for the transformed targets. Any bins are those of `inputs`."""
        if len(X) == 0:
            return np.empty((0, self.predictor.cells.n_outputs))
        return self.state.standardise(self.predictor.scores(X, binned))


@dataclass(frozen=True, eq=False)
class SpanReader:
    """The task that turns the encoded rows of one span into its entry of the cache."""

    scorer: RowScorer
    split: SplitRequest
    hold_out: HoldOut
    # Whether the sample's rows are left out, as they must be if their encoding saw their targets.
    skips_sample: bool

    def __call__(self, span: Rows) -> CachedRows:
        scorer = self.scorer
        has_weight = span.weights_or_ones() > 0
        keys = self.split.keys(span.raw_X, span.folds)
        rows = replace(
            scorer.state.transform_rows(scorer.predictor.targets, span),
            split_keys=None if keys is None else keys[has_weight],
            row_numbers=(span.start or 0) + np.flatnonzero(has_weight),
        )
        is_fitted, is_kept = self.hold_out(rows)
        if self.skips_sample:
            is_fitted &= ~self.hold_out.was_sampled(rows)
        # A class weight may be zero.
        held_out = rows[is_kept & (rows.weights > 0)]
        fitted = rows[is_fitted & (rows.weights > 0)]
        assert fitted.row_numbers is not None
        inputs = scorer.inputs(fitted.X)
        return CachedRows(
            ScoredRows(held_out, scorer.scores(held_out.X)),
            fitted.row_numbers,
            *inputs,
            fitted.Y,
            fitted.weights,
            scorer.scores(fitted.X, inputs.binned),
        )
