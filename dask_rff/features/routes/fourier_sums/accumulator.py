"""Reduce rows to moments on a lattice where that fits and is faster, and by BLAS otherwise.

This is the `Accumulator` (see `routes/base.py`) of the Fourier-sum route. A *lattice* is a regular
grid that preserves the Fourier sums of the rows that are spread on it (see `lattice.py`). Its size
grows with their range, which only the task that reads them knows. So each task decides for its own
span of rows: all on a lattice, all but the outliers on a lattice, or all through BLAS.

A *route* is how a task computes. A *span* is the consecutive rows that one task processes.
*Moments* are the means and centred cross-products of the features and the responses.
"""

from dataclasses import astuple, dataclass, replace

import numpy as np

from dask_rff.engine.threads import N_DRIVER_THREADS
from dask_rff.features.fourier import FourierMap
from dask_rff.features.routes.blas import BlasAccumulator, drop_zero_weight_rows, require_finite
from dask_rff.features.routes.fourier_sums.costs import PassCostModel, max_lattice_values
from dask_rff.features.routes.fourier_sums.gridded import GriddedRows
from dask_rff.features.routes.fourier_sums.lattice import Box, Lattice, grid_too_large_error
from dask_rff.numerics.moments import Moments, merge
from dask_rff.utils.arrays import Array, Matrix, dense

# At most this many evenly spaced rows give the quantiles that locate the bulk. A heuristic.
_MAX_PROBED_ROWS = 1000
# The bulk of a column is twice the range between these quantiles. A heuristic.
_BULK_QUANTILES = (0.01, 0.99)


@dataclass(frozen=True, eq=False)
class LatticePartial:
    """The result for some rows, in two parts, of which at least one is present."""

    # The rows that are still on a lattice.
    gridded: GriddedRows | None
    # The rows whose moments have been computed already.
    summed: Moments | None

    def to_arrays(self) -> dict[str, Array]:
        """Return the arrays that stand for this result in a checkpoint."""
        arrays: dict[str, Array] = {}
        if self.summed is not None:
            arrays |= self.summed.to_arrays("summed_")
        if self.gridded is not None:
            arrays |= self.gridded.totals.to_arrays("totals_")
            arrays["box"] = np.array(astuple(self.gridded.lattice.box))
            arrays["grids"] = self.gridded.lattice.grids
        return arrays

    def __sizeof__(self) -> int:
        # Dask schedules and spills by this size.
        grid_bytes = 0 if self.gridded is None else self.gridded.lattice.grids.nbytes
        moment_bytes = 0 if self.summed is None else self.summed.__sizeof__()
        return grid_bytes + moment_bytes


@dataclass(frozen=True)
class LatticeAccumulator:
    """The `Accumulator` whose partial results stay on a lattice for as long as they can."""

    feature_map: FourierMap
    # Sums the rows that do not go on a lattice.
    blas: BlasAccumulator
    # None under method="nufft". Rows that a lattice cannot take are then an error.
    cost_model: PassCostModel | None

    def __call__(self, X: Matrix, y: Matrix, weights: Array | None) -> LatticePartial:
        # This count includes the rows of weight zero.
        n_rows = X.shape[0]
        Y, classes = self.blas.targets.responses(y)
        if not classes:
            # From here on, a sparse Y means class indicators.
            Y = dense(Y)
        X, Y, weights = drop_zero_weight_rows(dense(X), Y, weights)

        box, is_inside = self._choose_box(X, n_outputs=Y.shape[1])
        if box is None:
            return LatticePartial(None, self.blas.summarise(X, Y, weights, classes, n_rows))

        if weights is None:
            weights = np.ones(len(X))
        outlier_moments = None
        if is_inside is not None:
            outliers = np.flatnonzero(~is_inside)
            outlier_moments = self.blas.summarise(
                X[outliers], Y[outliers], weights[outliers], classes, len(outliers)
            )
            n_rows -= len(outliers)
            X = X[is_inside]
            Y = Y[is_inside]
            weights = weights[is_inside]

        with np.errstate(over="ignore", invalid="ignore"):
            gridded = GriddedRows.spread(box, X, Y, weights, classes)
        require_finite(gridded.totals, "float64")
        gridded = replace(gridded, totals=replace(gridded.totals, n_rows=n_rows))
        return LatticePartial(gridded, outlier_moments)

    def merge(self, first: LatticePartial, second: LatticePartial) -> LatticePartial:
        """Add the two lattices if one box can hold both, or else reduce the first to moments."""
        summed = _merge_optional(first.summed, second.summed)
        if first.gridded is None or second.gridded is None:
            return LatticePartial(first.gridded or second.gridded, summed)

        common_box = first.gridded.lattice.box.union(second.gridded.lattice.box)
        n_outputs = _count_merged_outputs(first.gridded.totals, second.gridded.totals)
        if self._fits_in_memory(common_box, n_outputs):
            return LatticePartial(first.gridded.merged_with(second.gridded), summed)
        first_moments = first.gridded.to_moments(self.feature_map, n_threads=1)
        return LatticePartial(second.gridded, _merge_optional(summed, first_moments))

    def finish(self, partial: LatticePartial) -> Moments:
        lattice_moments = None
        if partial.gridded is not None:
            lattice_moments = partial.gridded.to_moments(self.feature_map, N_DRIVER_THREADS)
        moments = _merge_optional(partial.summed, lattice_moments)
        assert moments is not None
        return moments

    def restore(self, arrays: dict[str, Array]) -> LatticePartial:
        if "grids" not in arrays:
            return LatticePartial(None, Moments.from_arrays(arrays, "summed_"))
        lattice = Lattice(Box(*arrays["box"]), arrays["grids"])
        gridded = GriddedRows(lattice, Moments.from_arrays(arrays, "totals_"))
        # Stored moments always include an array named "rest".
        summed = Moments.from_arrays(arrays, "summed_") if "summed_rest" in arrays else None
        return LatticePartial(gridded, summed)

    def will_use_lattice(self, sample: Matrix, n_outputs: int) -> bool:
        """Predict, from a random sample, whether the bulk of the rows will go on a lattice."""
        low, high = _bulk_range(dense(sample))
        box = self._box_for(np.array([low, high]))
        return self._is_worthwhile(box, n_outputs, sample.shape[0])

    def _choose_box(self, X: Array, n_outputs: int) -> tuple[Box | None, Array | None]:
        """Return the box for these rows, and a mask of those that are inside it.

        The box is None if all rows are to go through BLAS. The mask is None if all are inside.
        """
        if len(X) == 0:
            return None, None
        box = self._box_for(X)
        if self._is_worthwhile(box, n_outputs, len(X)):
            return box, None
        if self.cost_model is None:
            raise grid_too_large_error(box, max_points=self._max_values // (1 + n_outputs))

        low, high = _bulk_range(X)
        is_inside = np.asarray(((low <= X) & (high >= X)).all(axis=1))
        box = self._box_for(X[is_inside])
        if self._is_worthwhile(box, n_outputs, len(X)):
            return box, is_inside
        return None, None

    def _box_for(self, X: Array) -> Box:
        """Return a box around the rows that resolves the sum of any two of the frequencies."""
        return Box.for_rows(X, 2 * self.feature_map.weights)

    def _is_worthwhile(self, box: Box, n_outputs: int, n_rows: int) -> bool:
        """Return whether a lattice of this box fits, and is either forced or faster than BLAS."""
        if not self._fits_in_memory(box, n_outputs):
            return False
        return self.cost_model is None or self.cost_model.lattice_is_faster(
            box, n_outputs, has_labels=self.blas.targets.labels, rows_in_span=n_rows
        )

    def _fits_in_memory(self, box: Box, n_outputs: int) -> bool:
        """Return whether a grid for the weights and one for each response are within the limit."""
        return box.n_points * (1 + n_outputs) <= self._max_values

    @property
    def _max_values(self) -> int:
        return max_lattice_values(self.feature_map.n_components, forced=self.cost_model is None)


def _bulk_range(X: Array) -> tuple[Array, Array]:
    """Return each column's lower and upper bound, beyond which a row counts as an outlier."""
    probed = X[:: 1 + len(X) // _MAX_PROBED_ROWS].astype(np.float64)
    low, high = np.quantile(probed, _BULK_QUANTILES, axis=0, method="nearest")
    margin = (high - low) / 2
    return low - margin, high + margin


def _count_merged_outputs(first: Moments, second: Moments) -> int:
    """Return the number of responses after a merge. Two sets of rows may have different classes."""
    classes = {*(first.classes or ()), *(second.classes or ())}
    return len(classes) if classes else len(first.yy)


def _merge_optional(first: Moments | None, second: Moments | None) -> Moments | None:
    """Merge two moments, either of which may be None for no rows."""
    if first is None or second is None:
        return first or second
    return merge(first, second)
