"""Training rows and their targets, in the form that the iterative solvers take.

A *span* is the run of consecutive rows that one task handles, and a *pass* is one visit to every
span. The fits in `linear/glm/` and `tabular/` use this module in three steps:

1. Each span becomes a `TrainingRows`.
2. A first pass adds up the `TargetSummary` of every span.
3. From that summary, `Loss.prepare` makes the `ResponseEncoder`, which in each later pass turns a
   span's targets y into the responses Y that the loss compares with the scores.

Within a span, rows are processed in *batches*, to bound the memory of their scores. The features
of a batch are computed in still smaller *strips* of rows.

P is the number of outputs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from dask_rff.features.base import FeatureMap
from dask_rff.numerics.microaggregation import central_mean
from dask_rff.numerics.residuals import Residuals
from dask_rff.numerics.targets import Classes, positions_in, union_of_classes
from dask_rff.utils.arrays import Array, Matrix, Precision, row_slices
from dask_rff.utils.saved import saved_as

# A batch has about this many scores (rows times outputs), which take 512 KiB. A heuristic.
_N_SCORES_PER_BATCH = 2**16
# With many outputs, fewer rows than this would make the matrix products slow. A heuristic.
_MIN_BATCH_ROWS = 64
# With few outputs, this bounds the arrays that grow with the rows of a batch. A heuristic.
_MAX_BATCH_ROWS = 4096

# The features of one batch: each strip's rows within the batch, and their features.
Strips: TypeAlias = list[tuple[slice, Array]]


class TrainingRows(NamedTuple):
    """The n rows of one span, with their targets and sample weights."""

    # The number of the span's first row in the whole input.
    start: int
    X: Matrix
    # Numeric targets (n×P), or each row's position in `classes` (n).
    y: Array
    # The labels that this span knows, or None for numeric targets. Other spans may know others.
    classes: Classes | None
    weights: Array
    # The features of each batch, if they are cached between passes.
    strips: list[Strips] | None = None

    def without_zero_weights(self) -> "TrainingRows":
        """Return the same span without its rows of weight zero."""
        if self.weights.all():
            return self
        return self.subset(np.flatnonzero(self.weights))

    def subset(self, selection: Array | slice) -> "TrainingRows":
        """Return a subset of the rows. Take it before any features are cached."""
        return self._replace(
            X=self.X[selection], y=self.y[selection], weights=self.weights[selection]
        )

    def cached_strips(self, batch: int, precision: Precision) -> Strips | None:
        """Return the cached features of this batch, or None if there are none in this precision."""
        if not self.strips or not self.strips[batch]:
            return None
        _, first_features = self.strips[batch][0]
        return self.strips[batch] if first_features.dtype == precision else None


def with_cached_features(
    feature_map: FeatureMap, precision: Precision, span: TrainingRows
) -> TrainingRows:
    """Return the rows with their features cached, so that later passes need not compute them."""
    cached = []
    for batch in _batch_slices(span):
        strips = feature_map.strips(span.X[batch], precision)
        # The map writes every strip into the same buffer.
        cached.append([(rows, features.copy()) for rows, features in strips])
    return span._replace(strips=cached)


def _batch_slices(span: TrainingRows) -> list[slice]:
    """Split the rows into batches, which are the same in every pass."""
    n_outputs = span.y.shape[1] if span.classes is None else len(span.classes)
    batch_rows = _N_SCORES_PER_BATCH // max(n_outputs, 1)
    batch_rows = min(max(batch_rows, _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)
    return row_slices(len(span.y), batch_rows)


@dataclass(frozen=True, eq=False)
class TargetSummary:
    """Summary statistics of the targets of some rows. Those of two sets of rows merge with `+`."""

    # For labels: the total weight of each class.
    class_totals: dict[Any, float] | None
    # For numeric targets: their total weight, and in row 0 their `means` and centred `squares`.
    moments: Residuals | None
    # The sum of the spans' hashes, by which a checkpoint recognises its data. Otherwise 0.
    digest: int
    # For numeric targets: a median (P) from each span that has rows. It is the mean of a few
    # central values, so that a saved model holds no target of a single row.
    medians: tuple[Array, ...] = ()

    @classmethod
    def of(cls, span: TrainingRows, digest: int = 0) -> Self:
        """Summarise the targets of one span. `digest` is the hash of its rows, if needed."""
        if span.classes is None:
            moments = Residuals.of(span.y, span.y, span.weights)
            medians = (central_mean(span.y),) if len(span.y) else ()
            return cls(class_totals=None, moments=moments, digest=digest, medians=medians)
        totals = np.bincount(span.y, span.weights, minlength=len(span.classes))
        class_totals = dict(zip(span.classes, totals.tolist(), strict=True))
        return cls(class_totals=class_totals, moments=None, digest=digest)

    def __add__(self, other: "TargetSummary") -> "TargetSummary":
        digest = self.digest + other.digest
        if self.class_totals is None or other.class_totals is None:
            assert self.moments is not None
            assert other.moments is not None
            moments = self.moments + other.moments
            medians = self.medians + other.medians
            return TargetSummary(class_totals=None, moments=moments, digest=digest, medians=medians)
        class_totals = {
            label: self.class_totals.get(label, 0.0) + other.class_totals.get(label, 0.0)
            for label in union_of_classes(tuple(self.class_totals), tuple(other.class_totals))
        }
        return TargetSummary(class_totals=class_totals, moments=None, digest=digest)


class ResponseBatch(NamedTuple):
    """A batch's rows within its span, their responses (n×P) and their weights (n)."""

    rows: slice
    Y: Array
    weights: Array


@saved_as("responses", "mean weight centre unit classes class_weights")
@dataclass(frozen=True, eq=False)
class ResponseEncoder:
    """Turns the user's targets y into the responses Y (n×P) on which a loss is evaluated.

    Numeric targets become (y - centre) / unit. Labels become one-hot rows; of two classes only the
    second has a column, so that P is 1.
    """

    # The weighted mean of Y (P), or for the Huber loss its median. A fit starts from its link.
    mean: Array
    # The total weight of the training rows, after any class weights.
    weight: float
    centre: Array | float = 0.0
    unit: Array | float = 1.0
    # For labels: all the classes, and the factor on the sample weights of each.
    classes: Classes | None = None
    class_weights: Array | None = None

    def classes_with_weight(self, summary: TargetSummary) -> Classes:
        """Return the classes whose total weight is above zero, once class weights are applied."""
        assert summary.class_totals is not None
        assert self.class_weights is not None
        pairs = zip(summary.class_totals.items(), self.class_weights, strict=True)
        return tuple(label for (label, total), factor in pairs if total * factor > 0)

    def encode(self, span: TrainingRows) -> tuple[Array, Array]:
        """Return the responses (n×P) and the weights (n) of all the rows of a span at once."""
        batches = list(self.encode_batches(span))
        if not batches:
            return np.empty((0, len(self.mean))), span.weights
        Y = np.vstack([batch.Y for batch in batches])
        weights = np.concatenate([batch.weights for batch in batches])
        return Y, weights

    def encode_batches(self, span: TrainingRows) -> Iterator[ResponseBatch]:
        """Yield the responses and the weights of a span, one batch at a time."""
        if self.classes is None or self.class_weights is None:
            for rows in _batch_slices(span):
                Y = (span.y[rows] - self.centre) / self.unit
                yield ResponseBatch(rows, Y, span.weights[rows])
            return
        # From positions among the span's classes to positions among all classes.
        class_codes = positions_in(self.classes, span.classes or ())[span.y]
        n_outputs = len(self.mean)
        scored_codes = np.arange(len(self.classes))[-n_outputs:]
        for rows in _batch_slices(span):
            Y = (class_codes[rows, None] == scored_codes).astype(float)
            weights = span.weights[rows] * self.class_weights[class_codes[rows]]
            yield ResponseBatch(rows, Y, weights)
