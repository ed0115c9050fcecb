"""Fourier sums φ(ω) = Σ c exp(i ω·x) over rows x, by way of a regular grid, the *lattice*.

This is a type-3 non-uniform FFT (Barnett, Magland and af Klinteberg 2019), cut into two halves:

1. *Spreading* adds each row's coefficient c to the grid points around x, weighted by a narrow,
   smooth spreading kernel. The grid then preserves φ for all ω within a band.
2. A type-2 transform evaluates the grid's Fourier sums at the wanted ω. Dividing by the spreading
   kernel's Fourier transform, the *attenuation*, undoes the smoothing.

The grid's spacing follows from the band alone, so the lattices of different rows can be added. The
second half, which costs O(D²) for Z'Z, is then paid once for all of them. `gridded.py` builds
moments on this, and `route.py` predictions. The transforms are finufft's, an optional dependency.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numpy as np

from dask_rff.utils.arrays import Array
from dask_rff.utils.imports import import_extra

# The relative accuracy that is asked of finufft, close to the best that float64 allows.
TOLERANCE = 1e-14
# Grid points beyond the rows on each side. At this tolerance the spreading kernel reaches 8.
_MARGIN_POINTS = 9
# The fewest grid points along an input. finufft needs room for two spreading kernels.
_MIN_POINTS = 32
# A spacing has this many significant bits, so that its whole multiples are exact in float64...
_SPACING_BITS = 4
# ...up to this index, beyond which a grid point's position is no longer sure to be.
_MAX_INDEX = 2.0**48
# The floor of the largest frequency along an input, which keeps the spacing finite if all are 0.
_MIN_FREQUENCY = 1e-200


class NufftPlan(Protocol):
    """The part of `finufft.Plan` that is used here."""

    def setpts(self, *coordinates: Array) -> None:
        """Set the non-uniform points, as one array of angles for each dimension."""

    def execute(self, values: Array) -> Array:
        """Transform complex values: from the points to the grid (type 1), or back (type 2)."""

    def execute_adjoint(self, values: Array) -> Array:
        """Apply the conjugate transpose of `execute`."""


def _make_plan(nufft_type: int, shape: tuple[int, ...], **options: int) -> NufftPlan:
    """Return a single-threaded plan for a grid of this shape, with a positive exponent."""
    finufft = import_extra("finufft", "nufft", "method='nufft'")
    return finufft.Plan(
        nufft_type,
        shape,
        eps=TOLERANCE,
        isign=1,
        upsampfac=2.0,
        nthreads=1,
        showwarn=0,
        # This admits large grids, whose rounding error is above the tolerance.
        allow_tol_too_small=1,
        **options,
    )


@dataclass(frozen=True, eq=False)
class Box:
    """The extent of a grid: along each input, the points (first + k)·spacing for 0 ≤ k < lengths.

    Each field has an entry for each input. They are all floats, since the box of rows with an
    outlier may be far too large to allocate, and is then only measured and rejected.
    """

    spacing: Array
    # The index of the first point, counted from the origin of X.
    first: Array
    # The number of points, which is even, or infinity if the rows are too far from the origin.
    lengths: Array

    @classmethod
    def for_rows(cls, X: Array, frequencies: Array) -> "Box":
        """Return the box around the rows X (n×p), fine enough for these frequencies (p×M)."""
        max_frequencies = np.maximum(np.abs(frequencies).max(axis=1), _MIN_FREQUENCY)
        # Four points to the shortest wavelength, with the spacing rounded down to a few bits.
        mantissa, exponent = np.frexp(np.pi / 2 / max_frequencies)
        short_mantissa = np.floor(2**_SPACING_BITS * mantissa) / 2**_SPACING_BITS
        spacing = np.ldexp(short_mantissa, exponent)
        # With at most three columns, one reduction for each is much faster than X.min(axis=0).
        low = np.array([column.min() for column in X.T], dtype=float)
        high = np.array([column.max() for column in X.T], dtype=float)
        return cls.covering(spacing, low, high)

    @classmethod
    def covering(cls, spacing: Array, low: Array, high: Array) -> "Box":
        """Return the box that holds the range from `low` to `high`, with a margin for spreading."""
        with np.errstate(over="ignore", invalid="ignore"):
            first = np.floor(low / spacing) - _MARGIN_POINTS
            last = np.ceil(high / spacing) + _MARGIN_POINTS
            lengths = np.maximum(_round_up_to_even(last - first), _MIN_POINTS)
        is_exact = np.maximum(-first, last) < _MAX_INDEX
        return cls(spacing, first, np.where(is_exact, lengths, np.inf))

    def union(self, other: "Box") -> "Box":
        """Return the smallest box that holds this one and another of the same spacing."""
        first = np.minimum(self.first, other.first)
        stop = np.maximum(self.first + self.lengths, other.first + other.lengths)
        return Box(self.spacing, first, _round_up_to_even(stop - first))

    @property
    def n_inputs(self) -> int:
        return len(self.spacing)

    @property
    def n_points(self) -> float:
        """The number of points in the whole grid, which may be infinite."""
        return math.prod(self.lengths.tolist())

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array that holds the grid."""
        return tuple(map(int, self.lengths))

    @property
    def centre(self) -> Array:
        """The middle grid point, in the units of X. All Fourier sums measure the rows from it."""
        return (self.first + self.lengths // 2) * self.spacing

    def spreading_plan(self, X: Array) -> NufftPlan:
        """Return a plan whose `execute` spreads a complex number for each row on this grid.

        Its `execute_adjoint` interpolates a grid at the rows.
        """
        plan = _make_plan(1, self.shape, spreadinterponly=1)
        # finufft takes positions as angles, with the whole grid as one turn.
        radians_per_unit = 2 * np.pi / (self.lengths * self.spacing)
        positions = []
        for column, centre, factor in zip(X.T, self.centre, radians_per_unit, strict=True):
            angles = np.subtract(column, centre, dtype=float)
            angles *= factor
            positions.append(angles)
        plan.setpts(*positions)
        return plan

    def frequency_plan(self, frequencies: Array) -> tuple[NufftPlan, Array]:
        """Return a plan from a grid to its Fourier sums at M frequencies, and their attenuation.

        `frequencies` is p×M. The plan's results must be divided by the attenuation (M).
        """
        plan = _make_plan(2, self.shape)
        radians_per_step = np.multiply(frequencies, self.spacing[:, None], order="C")
        plan.setpts(*radians_per_step)
        # The spreading kernel is even, and is a product of one factor for each input.
        offsets, heights = _spreading_kernel(self.n_inputs)
        attenuation_by_input = np.cos(radians_per_step[..., None] * offsets) @ heights
        return plan, attenuation_by_input.prod(axis=0)


def grid_too_large_error(box: Box, max_points: int) -> ValueError:
    """Return the error for rows that method="nufft" cannot put on a grid."""
    return ValueError(
        f"method='nufft' needs a grid of {box.n_points:.3g} points for these rows, and the limit "
        f"is {max_points:,}. The grid grows with the range of X times the largest frequency, so "
        "with outliers, a large gamma and heavy-tailed kernels. Use method='auto'."
    )


@dataclass(frozen=True, eq=False)
class Lattice:
    """Rows that have been spread on a box, once for each *channel*: a set of real coefficients."""

    box: Box
    # One grid for each channel, of shape (number of channels, *box.shape).
    grids: Array

    def grids_padded_to(self, box: Box) -> Array:
        """Return a copy of the grids, padded with zeros to a box that includes this lattice's."""
        n_before = (self.box.first - box.first).astype(int)
        n_after = (box.lengths - self.box.lengths).astype(int) - n_before
        return np.pad(self.grids, [(0, 0), *zip(n_before, n_after, strict=True)])

    def fourier_sums(self, frequencies: Array) -> Array:
        """Return each channel's φ at the columns of `frequencies` (p×M), as channels × M."""
        plan, attenuation = self.box.frequency_plan(frequencies)
        return np.array([plan.execute(grid.astype(complex)) for grid in self.grids]) / attenuation

    def pairwise_fourier_sums(self, U: Array, V: Array) -> tuple[Array, Array]:
        """Return the first channel's φ(u - v) and φ(u + v) for all columns u of U and v of V.

        U is p×J and V is p×K. Both results are J×K.
        """
        offsets, heights = _spreading_kernel(self.box.n_inputs)
        spacing = self.box.spacing[:, None]
        # Along the first axis, differences come first and sums second.
        attenuation = np.ones((2, U.shape[1], V.shape[1]))
        target_frequencies = []
        for u, v in zip(U * spacing, V * spacing, strict=True):
            # cos((u ∓ v) d) = cos(ud) cos(vd) ± sin(ud) sin(vd), so the spreading kernel's
            # transform at all pairs takes two matrix products, and no cosine for each pair.
            u_angles = np.outer(u, offsets)
            v_angles = np.outer(offsets, v)
            cosine_terms = (heights * np.cos(u_angles)) @ np.cos(v_angles)
            sine_terms = (heights * np.sin(u_angles)) @ np.sin(v_angles)
            attenuation[0] *= cosine_terms + sine_terms
            attenuation[1] *= cosine_terms - sine_terms
            signed_v = np.array([-v, v])
            target_frequencies.append((u[None, :, None] + signed_v[:, None, :]).ravel())

        plan = _make_plan(2, self.box.shape)
        plan.setpts(*target_frequencies)
        sums = plan.execute(self.grids[0].astype(complex)).reshape(attenuation.shape)
        sums /= attenuation
        return sums[0], sums[1]


def _round_up_to_even(values: Array) -> Array:
    return 2 * np.ceil(values / 2)


@cache
def _spreading_kernel(n_inputs: int) -> tuple[Array, Array]:
    """Return finufft's spreading kernel along one input, as offsets in grid steps and heights.

    Its Fourier transform at an angle θ per step is Σ height·cos(θ·offset). The kernel is measured
    by spreading a single row, once on a grid point and once halfway between two. In the average of
    the two, the leading aliases of the transform cancel.
    """
    origin = np.zeros(n_inputs)
    box = Box.covering(spacing=np.ones(n_inputs), low=origin, high=origin)
    other_axes = tuple(range(1, n_inputs))
    offsets = []
    heights = []
    for position in (0.0, 0.5):
        plan = box.spreading_plan(np.full((1, n_inputs), position))
        grid = plan.execute(np.ones(1, complex)).real
        # The grid is a product of p equal factors. Summing out p - 1 of them leaves one factor
        # times the (p - 1)/p power of the total.
        factor = grid.sum(axis=other_axes) / grid.sum() ** (1 - 1 / n_inputs)
        in_support = factor != 0
        offsets.append((box.first[0] + np.arange(len(factor)) - position)[in_support])
        heights.append(factor[in_support] / 2)
    return np.concatenate(offsets), np.concatenate(heights)
