"""Rows and responses that have been spread on a lattice, and the `Moments` that follow from them.

A lattice (see `lattice.py`) preserves the Fourier sums φ(ω) = Σ c exp(i ω·x) of some rows, for
several *channels* of coefficients c. Here channel 0 has the weights w, and channel 1 + j has
w (y_j - ȳ_j) for response j. For Fourier features z_k = cos(ω_k·x + b_k), the sums of z_k and of
y_j z_k come from φ(ω_k), and those of z_k z_l from channel 0 at ω_k - ω_l and ω_k + ω_l.

The accumulator of the Fourier-sum route makes a `GriddedRows` in each task, merges them, and asks
for the moments once at the end. There are M frequencies, D features and P responses.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse

from dask_rff.features.fourier import FourierMap
from dask_rff.features.routes.fourier_sums.lattice import TOLERANCE, Box, Lattice
from dask_rff.numerics import packed
from dask_rff.numerics.moments import Moments, merge
from dask_rff.numerics.targets import Classes, mean_and_squares, positions_in
from dask_rff.utils.arrays import Array, Matrix, row_slices

# Z'Z is computed in bands of rows. A band has about this many pairs of frequencies, which bounds
# its temporary arrays. A heuristic.
_PAIRS_PER_BAND = 2**18
# A band also computes the unneeded upper half of its diagonal block. To limit that waste, it has at
# most M / _N_BANDS + _EXTRA_BAND_ROWS rows. Both are heuristics.
_N_BANDS = 8
_EXTRA_BAND_ROWS = 64


def fourier_sum_error(total_weight: float) -> float:
    """Return a bound on the norm of the error of Z'Z, for rows of this total weight.

    Neighbouring entries have correlated errors, so the bound does not fall as D grows.
    """
    return 0.5 * TOLERANCE * total_weight


@dataclass(frozen=True, eq=False)
class GriddedRows:
    """Some rows on a lattice of 1 + P channels, with their counts and the moments of y."""

    lattice: Lattice
    # All that does not depend on the features. It is held as the moments of a single feature that
    # is always zero, so that it can be merged and stored as any moments are.
    totals: Moments

    @classmethod
    def spread(
        cls, box: Box, X: Array, Y: Matrix, weights: Array, classes: Classes | None
    ) -> "GriddedRows":
        """Spread rows X (n×p) that lie in the box. Y (n×P) is dense, or sparse class indicators."""
        n_rows = len(X)
        y_mean, yy = mean_and_squares(Y, weights)
        totals = replace(
            Moments.zero(1, len(yy), classes),
            n_rows=n_rows,
            n_weighted=n_rows,
            n_fourier_sums=n_rows,
            n_blocks=1,
            weight=weights.sum(),
            weight_squares=float(weights @ weights),
            y_mean=y_mean,
            yy=yy,
        )
        if scipy.sparse.issparse(Y):
            grids = _spread_labels(box, X, Y, weights, y_mean)
        else:
            grids = _spread_numbers(box, X, Y, weights, y_mean)
        return cls(Lattice(box, grids), totals)

    def merged_with(self, other: "GriddedRows") -> "GriddedRows":
        """Return the rows of both on one new lattice, which covers both boxes."""
        box = self.lattice.box.union(other.lattice.box)
        totals = merge(self.totals, other.totals)
        grids = self._aligned_grids(box, totals)
        grids += other._aligned_grids(box, totals)
        return GriddedRows(Lattice(box, grids), totals)

    def _aligned_grids(self, box: Box, merged_totals: Moments) -> Array:
        """Return a copy of the grids in a larger box, for the merged classes and mean of y."""
        grids = self.lattice.grids_padded_to(box)
        totals = self.totals
        all_classes = merged_totals.classes
        if all_classes is not None and totals.classes is not None:
            class_channels = 1 + positions_in(all_classes, totals.classes)
            all_grids = np.zeros((1 + len(all_classes), *box.shape))
            all_grids[0] = grids[0]
            all_grids[class_channels] = grids[1:]
            grids = all_grids
            totals = totals.with_classes(all_classes)
        # w (y - new mean) = w (y - old mean) + (old mean - new mean) w.
        grids[1:] += np.multiply.outer(totals.y_mean - merged_totals.y_mean, grids[0])
        return grids

    def to_moments(self, feature_map: FourierMap, n_threads: int) -> Moments:
        """Return the moments of the map's features over these rows. This holds 12·D² bytes."""
        W = feature_map.weights
        total_weight = self.totals.weight
        # The lattice measures rows from its centre, whose angles these factors put back.
        phase_factors = np.exp(1j * feature_map.exact_angles(self.lattice.box.centre))

        # A last frequency of zero gives each channel's plain sum.
        fourier_sums = self.lattice.fourier_sums(np.column_stack([W, np.zeros(len(W))]))
        channel_totals = fourier_sums[:, -1].real
        complex_sums = feature_map.amplitude * phase_factors * fourier_sums[:, :-1]
        # Σ c z for each channel, (1 + P)×D.
        if feature_map.is_paired:
            feature_sums = np.hstack([complex_sums.real, complex_sums.imag])
        else:
            feature_sums = complex_sums.real
        z_mean = feature_sums[0] / total_weight
        # A mean with a large offset is rounded, so the centred responses do not quite sum to zero.
        yz = feature_sums[1:] - np.outer(channel_totals[1:], z_mean)

        zz = packed.pack(self._uncentred_products(feature_map, phase_factors, n_threads))
        packed.add_products(zz, z_mean[None], -total_weight)
        noise = np.full(feature_map.n_components, fourier_sum_error(total_weight))
        return replace(self.totals, z_mean=z_mean, zz=zz, yz=yz, noise=noise)

    def _uncentred_products(
        self, feature_map: FourierMap, phase_factors: Array, n_threads: int
    ) -> Array:
        """Return a D×D matrix whose lower triangle is that of S = Σ w z'z.

        For the angles a and b of two frequencies,

            2 cos a cos b = cos(a - b) + cos(a + b)
            2 sin a sin b = cos(a - b) - cos(a + b)
            2 sin a cos b = sin(a + b) + sin(a - b),

        and half the squared amplitude is 1/D. A paired map has its cosines first, then its sines.
        """
        W = feature_map.weights
        D = feature_map.n_components
        M = feature_map.n_frequencies
        S = np.zeros((D, D))

        def fill_band(band: slice) -> None:
            """Fill in the pairs of a band of frequencies with all those up to its end."""
            earlier = slice(0, band.stop)
            # Σ w exp(i(a - b)) / D and Σ w exp(i(a + b)) / D.
            at_difference, at_sum = self.lattice.pairwise_fourier_sums(W[:, band], W[:, earlier])
            at_difference *= np.outer(phase_factors[band] / D, phase_factors[earlier].conj())
            at_sum *= np.outer(phase_factors[band] / D, phase_factors[earlier])
            S[band, earlier] = at_difference.real + at_sum.real
            if feature_map.is_paired:
                sine_by_sine = S[M:, M:]
                sine_by_cosine = S[M:, :M]
                sine_by_sine[band, earlier] = at_difference.real - at_sum.real
                sine_by_cosine[band, earlier] = at_sum.imag + at_difference.imag
                # That block is not symmetric. Its upper part has a and b exchanged.
                exchanged = (at_sum.imag - at_difference.imag).T
                sine_by_cosine[: band.start, band] = exchanged[: band.start]

        # Each band pays for one FFT of the lattice, so a large lattice takes larger bands.
        pairs_per_band = max(_PAIRS_PER_BAND, int(self.lattice.box.n_points))
        band_rows = max(1, min(pairs_per_band // M, M // _N_BANDS + _EXTRA_BAND_ROWS))
        longest_first = row_slices(M, band_rows)[::-1]
        with ThreadPoolExecutor(n_threads) as pool:
            list(pool.map(fill_band, longest_first))
        return S


def _spread_numbers(box: Box, X: Array, Y: Array, weights: Array, y_mean: Array) -> Array:
    """Return the 1 + P grids for numeric responses.

    The spreading kernel is real, so the real and imaginary parts of one complex grid carry two
    channels, and each call spreads a pair.
    """
    plan = box.spreading_plan(X)
    n_channels = 1 + Y.shape[1]
    grids = np.empty((n_channels, *box.shape))
    coefficients = np.zeros(len(X), dtype=complex)

    def channel_coefficients(channel: int) -> Array:
        if channel == 0:
            return weights
        return weights * (Y[:, channel - 1] - y_mean[channel - 1])

    for channel in range(0, n_channels, 2):
        has_partner = channel + 1 < n_channels
        coefficients.real = channel_coefficients(channel)
        if has_partner:
            coefficients.imag = channel_coefficients(channel + 1)
        complex_grid = plan.execute(coefficients)
        grids[channel] = complex_grid.real
        if has_partner:
            grids[channel + 1] = complex_grid.imag
    return grids


def _spread_labels(
    box: Box, X: Array, Y: scipy.sparse.csr_array, weights: Array, y_mean: Array
) -> Array:
    """Return the 1 + P grids for class indicators, spreading each row only once.

    A row goes on the grid of its own class. The grid of the weights is the sum of those, and the
    centring is done on the grids.
    """
    grids = np.zeros((1 + Y.shape[1], *box.shape))
    by_column = Y.tocsc()
    rows_by_class = np.split(by_column.indices, by_column.indptr[1:-1])
    for class_grid, rows in zip(grids[1:], rows_by_class, strict=True):
        if len(rows):
            class_weights = weights[rows].astype(complex)
            class_grid[...] = box.spreading_plan(X[rows]).execute(class_weights).real
    grids[0] = grids[1:].sum(axis=0)
    grids[1:] -= np.multiply.outer(y_mean, grids[0])
    return grids
