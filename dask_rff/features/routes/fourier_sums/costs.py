"""Cost models that say whether Fourier sums will be faster than BLAS, and their limit on memory.

The Fourier-sum route spreads rows on a regular grid, the *lattice*, and takes FFTs of that (see
`lattice.py`). Its cost grows with the number of grid points, and so with the range of the rows. The
route asks these models before a pass, and each task asks again once it has seen its own rows.

All times are nanoseconds that were measured on one core. They are constants, and not timings of the
machine at hand, so that the same fit always takes the same route.

A *route* is how a task computes. A *span* is the consecutive rows that one task processes. There
are N rows, D features and P outputs.
"""

from dataclasses import dataclass

from dask_rff.features.routes.fourier_sums.lattice import Box
from dask_rff.numerics import packed
from dask_rff.utils.arrays import Precision

# The most input dimensions that finufft supports.
MAX_INPUTS = 3

# BLAS, by precision: one floating-point operation of a matrix product.
_NS_PER_FLOP = {"float32": 0.012, "float64": 0.024}
# BLAS, by precision: one cosine, with the computation of its angle.
_NS_PER_COSINE = {"float32": 1.5, "float64": 14.0}
# BLAS: the overhead of one row, whatever D is.
_NS_PER_ROW = 60.0
# By the number of inputs: spreading one point on a grid, or interpolating a grid at it.
_NS_PER_POINT = {1: 70.0, 2: 160.0, 3: 1300.0}
# By the number of inputs: the entries of Z'Z for one pair of frequencies.
_NS_PER_FREQUENCY_PAIR = {1: 80.0, 2: 200.0, 3: 1300.0}
# Adding one grid point of a lattice to another's.
_NS_PER_ADDED_POINT = 5.0
# One point of an FFT, whose grid is oversampled by 2 along each input.
_NS_PER_FFT_POINT = 15.0
# Making a finufft plan.
_NS_PER_PLAN = 5e5
# The FFTs that turn a lattice into moments, besides one for each response: one for the means, and
# about eight for the bands of Z'Z.
_N_FIXED_FFTS = 9

# The most float64 values in one lattice under method="auto" (8 MB). A heuristic.
_MAX_LATTICE_VALUES = 2**20
# The same under method="nufft", which has no other route to fall back on (32 MB). A heuristic.
_MAX_FORCED_LATTICE_VALUES = 2**22


def max_lattice_values(n_components: int, *, forced: bool) -> int:
    """Return the most values that a lattice may hold, which is never fewer than Z'Z itself has."""
    limit = _MAX_FORCED_LATTICE_VALUES if forced else _MAX_LATTICE_VALUES
    return max(limit, packed.packed_size(n_components))


@dataclass(frozen=True)
class PassCostModel:
    """The sizes of a pass that sums one set of moments, from which both routes' times follow."""

    # N, or None if the number of rows is not known yet.
    n_rows: float | None
    # The number of tasks, each of which takes a span of consecutive rows.
    n_spans: int
    # D.
    n_components: int
    # M, which is D/2 for paired cosines and sines.
    n_frequencies: int
    # The precision in which BLAS would compute.
    precision: Precision

    def lattice_is_faster(
        self, box: Box, n_outputs: int, *, has_labels: bool, rows_in_span: int = 0
    ) -> bool:
        """Return whether the whole pass would be faster on lattices of this box than by BLAS.

        If the number of rows is unknown, every span is taken to have `rows_in_span`.
        """
        n_rows = self.n_rows or rows_in_span * self.n_spans
        lattice_time = self._lattice_time(n_rows, box, n_outputs, has_labels)
        return lattice_time < self._blas_time(n_rows, n_outputs)

    def _blas_time(self, n_rows: float, n_outputs: int) -> float:
        """Return the nanoseconds to evaluate Z, and to sum one triangle of Z'Z and all of Y'Z."""
        D = self.n_components
        flop_time = _NS_PER_FLOP[self.precision]
        time_per_feature = (D + 2 * n_outputs) * flop_time + _NS_PER_COSINE[self.precision]
        return n_rows * D * time_per_feature + n_rows * _NS_PER_ROW

    def _lattice_time(self, n_rows: float, box: Box, n_outputs: int, has_labels: bool) -> float:
        """Return the nanoseconds to spread the rows, add the lattices and compute the moments."""
        if has_labels:
            # A row is spread only on the grid of its class, and each class needs a plan.
            spreads_per_row = 1
            plans_per_span = n_outputs
        else:
            # One complex grid carries two of the 1 + P real ones.
            spreads_per_row = 1 + n_outputs // 2
            plans_per_span = 1
        p = box.n_inputs
        spreading = n_rows * spreads_per_row * _NS_PER_POINT[p]
        adding = (1 + n_outputs) * box.n_points * _NS_PER_ADDED_POINT
        spans = self.n_spans * (plans_per_span * _NS_PER_PLAN + adding)
        ffts = (_N_FIXED_FFTS + n_outputs) * (_NS_PER_PLAN + _fft_time(box))
        pairs = self.n_frequencies**2 * _NS_PER_FREQUENCY_PAIR[p]
        return spreading + spans + ffts + pairs


def lattice_predicts_faster(
    box: Box, *, n_rows: int, n_outputs: int, n_components: int, precision: Precision
) -> bool:
    """Return whether the scores Z coef' of these rows come faster from a lattice than from BLAS."""
    time_per_feature = 2 * n_outputs * _NS_PER_FLOP[precision] + _NS_PER_COSINE[precision]
    blas_time = n_rows * n_components * time_per_feature

    point_time = _NS_PER_POINT[box.n_inputs]
    # Each output's coefficients are spread and transformed into a grid.
    grid_time = 3 * _NS_PER_PLAN + n_outputs * (n_components * point_time + _fft_time(box))
    # The grids are interpolated at the rows, two at a time as one complex grid.
    interpolation_time = n_rows * ((n_outputs + 1) // 2) * point_time
    return interpolation_time + grid_time < blas_time


def _fft_time(box: Box) -> float:
    """Return the nanoseconds of one oversampled FFT of a grid."""
    return 2**box.n_inputs * box.n_points * _NS_PER_FFT_POINT
