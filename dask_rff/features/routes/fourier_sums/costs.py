"""Whether the lattice beats BLAS, from nanoseconds that were measured on one core.

They are constants, not timings of the machine at hand, so that a job always takes the same route.
"""

from dataclasses import dataclass

from dask_rff.features.routes.fourier_sums.lattice import Box
from dask_rff.numerics import packed
from dask_rff.utils.arrays import Precision

# By precision: one floating-point operation of a product, and one cosine with its projection.
_FLOP = {"float32": 0.012, "float64": 0.024}
_COSINE = {"float32": 1.5, "float64": 14.0}
# A row's way through the blocks of BLAS, whatever D is.
_ROW = 60.0
# By the number of inputs: one point through the kernel, and one frequency pair of S.
_POINT = {1: 70.0, 2: 160.0, 3: 1300.0}
_PAIR = {1: 80.0, 2: 200.0, 3: 1300.0}
# A cell of a lattice that is added, a cell of an FFT, and the making of a plan.
_CELL, _FFT_CELL, _PLAN = 5.0, 15.0, 5e5

MOST_INPUTS = 3
# The most numbers in one lattice, unless it is forced; then, or if S is larger, a little more.
_USUAL_NUMBERS, _FORCED_NUMBERS = 2**20, 2**22


def most_numbers(n_components: int, *, forced: bool) -> int:
    return max(_FORCED_NUMBERS if forced else _USUAL_NUMBERS, packed.packed_size(n_components))


@dataclass(frozen=True)
class Estimate:
    """For a pass that ends in one summary. Without `n_rows`, a span stands for all the others."""

    n_rows: float | None
    n_spans: int
    n_components: int
    n_frequencies: int
    # What BLAS would use.
    precision: Precision

    def wins(self, box: Box, n_outputs: int, labels: bool, own_rows: int = 0) -> bool:
        N, D, p = self.n_rows or own_rows * self.n_spans, self.n_components, len(box.step)
        direct = N * D * ((D + 2 * n_outputs) * _FLOP[self.precision] + _COSINE[self.precision])
        direct += N * _ROW
        spreads, plans = (1, n_outputs) if labels else (1 + n_outputs // 2, 1)
        spans = self.n_spans * (plans * _PLAN + (1 + n_outputs) * box.cells * _CELL)
        ffts = (9 + n_outputs) * (_PLAN + 2**p * box.cells * _FFT_CELL)
        return N * spreads * _POINT[p] + spans + ffts + self.n_frequencies**2 * _PAIR[p] < direct


def projection_wins(box: Box, n_rows: int, shape: tuple[int, ...], precision: Precision) -> bool:
    """For the outputs of coefficients of this shape, Q×D."""
    (Q, D), p = shape, len(box.step)
    direct = n_rows * D * (2 * Q * _FLOP[precision] + _COSINE[precision])
    grids = 3 * _PLAN + Q * (D * _POINT[p] + 2**p * box.cells * _FFT_CELL)
    return n_rows * ((Q + 1) // 2) * _POINT[p] + grids < direct
