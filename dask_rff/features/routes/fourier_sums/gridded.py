"""The summary of some rows while it is still on a lattice, and its `Moments`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from dask_rff.features.fourier import FourierMap
from dask_rff.features.routes.fourier_sums.lattice import TOLERANCE, Box, Lattice
from dask_rff.numerics import packed
from dask_rff.numerics.moments import Moments, merge
from dask_rff.numerics.targets import Classes, mean_and_squares, positions_in
from dask_rff.utils.arrays import Array, Matrix, row_slices

_PAIRS_AT_ONCE = 2**18


def sums_noise(weight: float) -> float:
    """A bound on the norm of the error of S. Neighbouring entries err alike, so D does not help."""
    return 0.5 * TOLERANCE * weight


@dataclass(frozen=True, eq=False)
class Gridded:
    """The channels are w, and w (y - ȳ) for each response."""

    lattice: Lattice
    # What does not depend on the features, as the moments of one that is always zero.
    totals: Moments

    @classmethod
    def of(
        cls, box: Box, X: Array, Y: Matrix, weights: Array, classes: Classes | None
    ) -> "Gridded":
        n_rows, (y_mean, yy) = len(X), mean_and_squares(Y, weights)
        spread = _spread_labels if scipy.sparse.issparse(Y) else _spread_numbers
        counts: dict[str, Any] = dict.fromkeys(("n_rows", "n_weighted", "n_fourier_sums"), n_rows)
        totals = replace(
            Moments.zero(1, len(yy), classes),
            **counts,
            n_blocks=1,
            weight=weights.sum(),
            weight_squares=float(weights @ weights),
            y_mean=y_mean,
            yy=yy,
        )
        return cls(Lattice(box, spread(box, X, Y, weights, y_mean)), totals)

    def __add__(self, other: "Gridded") -> "Gridded":
        box, totals = self.lattice.box | other.lattice.box, merge(self.totals, other.totals)
        grids = self._grids_for(box, totals)
        grids += other._grids_for(box, totals)
        return Gridded(Lattice(box, grids), totals)

    def moments(self, feature_map: FourierMap, threads: int) -> Moments:
        """By cos a cos b = (cos(a - b) + cos(a + b)) / 2. Holds 12·D² bytes."""
        W, weight, D = feature_map.weights, self.totals.weight, feature_map.n_components
        turns = np.exp(1j * feature_map.exact_angles(self.lattice.box.centre))
        sums = self.lattice.sums(np.c_[W, np.zeros(len(W))])
        waves = feature_map.amplitude * turns * sums[:, :-1]
        linear = np.c_[waves.real, waves.imag] if feature_map.is_paired else waves.real
        z_mean = linear[0] / weight
        zz = packed.pack(self._products(feature_map, turns, threads))
        packed.add_products(zz, z_mean[None], -weight)
        # A mean with a large offset is rounded, so the centred responses do not quite sum to zero.
        yz = linear[1:] - np.outer(sums[1:, -1].real, z_mean)
        return replace(
            self.totals, z_mean=z_mean, zz=zz, yz=yz, noise=np.full(D, sums_noise(weight))
        )

    def _products(self, feature_map: FourierMap, turns: Array, threads: int) -> Array:
        """The lower triangle of S."""
        W, D, M = feature_map.weights, feature_map.n_components, len(turns)
        S = np.zeros((D, D))

        def fill(band: slice) -> None:
            left = slice(0, band.stop)
            apart, together = self.lattice.pair_sums(W[:, band], W[:, left])
            apart *= np.outer(turns[band] / D, turns[left].conj())
            together *= np.outer(turns[band] / D, turns[left])
            S[band, left] = apart.real + together.real
            if feature_map.is_paired:
                sines = S[M:]
                sines[:, M:][band, left] = apart.real - together.real
                sines[band, left] = together.imag + apart.imag
                sines[: band.start, band] = (together.imag - apart.imag).T[: band.start]

        # Each band pays for one FFT of the lattice.
        pairs = max(_PAIRS_AT_ONCE, int(self.lattice.box.cells))
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, row_slices(M, max(1, min(pairs // M, M // 8 + 64)))[::-1]))
        return S

    def _grids_for(self, box: Box, totals: Moments) -> Array:
        """A copy of the grids in a larger box, for the classes and the mean of `totals`."""
        grids, own = self.lattice.over(box).grids, self.totals
        if totals.classes is not None and own.classes is not None:
            widened = np.zeros((1 + len(totals.classes), *box.sizes))
            widened[np.r_[0, 1 + positions_in(totals.classes, own.classes)]] = grids
            grids, own = widened, own.over(totals.classes)
        grids[1:] += np.multiply.outer(own.y_mean - totals.y_mean, grids[0])
        return grids


def _spread_numbers(box: Box, X: Array, Y: Array, weights: Array, y_mean: Array) -> Array:
    """The kernel is real, so one complex grid carries two channels."""
    plan, channels = box.spreader(X), 1 + Y.shape[1]
    grids, pair = np.empty((channels + 1, *box.sizes)), np.zeros((len(X), 2))
    for channel in range(channels):
        own = weights * (Y[:, channel - 1] - y_mean[channel - 1]) if channel else weights
        pair[:, channel % 2] = own
        if channel % 2 or channel == channels - 1:
            grid, even = plan.execute(pair.view(complex)[:, 0]), channel - channel % 2
            grids[even], grids[even + 1] = grid.real, grid.imag
    return grids[:channels].copy()


def _spread_labels(box: Box, X: Array, Y: Matrix, weights: Array, y_mean: Array) -> Array:
    """Each row is spread once, however many classes there are."""
    grids, by_class = np.zeros((1 + Y.shape[1], *box.sizes)), Y.tocsc()
    for grid, rows in zip(
        grids[1:], np.split(by_class.indices, by_class.indptr[1:-1]), strict=True
    ):
        if len(rows):
            grid[...] = box.spreader(X[rows]).execute(weights[rows].astype(complex)).real
    grids[0] = grids[1:].sum(axis=0)
    grids[1:] -= np.multiply.outer(y_mean, grids[0])
    return grids
