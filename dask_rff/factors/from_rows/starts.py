"""The leading directions of Y, which give a factorisation by passes its rank and its start."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.optimize
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from dask_rff.factors.from_rows.entries import Entries
from dask_rff.factors.from_rows.updates import unit_columns
from dask_rff.utils.arrays import Array

MOST_CHOSEN_RANK = 30
_SPARE_DIRECTIONS, _POWER_STEPS = 10, 3
# A direction must pass the largest of noise by this factor, after so many scalings of that noise.
_MARGIN, _SCALINGS = 1.5, 4


@dataclass(frozen=True, eq=False)
class Contrasts:
    """How the shares of each row, or of the rows around each landmark, differ from those of all.

    These are Pearson's residuals, whose noise is about the same in every entry.
    """

    matrix: LinearOperator
    # The total of each row, the share of each column, and the scale of each column.
    totals: Array
    shares: Array
    scales: Array

    @classmethod
    def of(cls, Y: Entries, Z: Array | None, like: "Contrasts | None" = None) -> Self:
        values, gaps = Y.values, Y.gaps
        seen = np.maximum(Y.totals.sum() - gaps.T @ Y.totals, 1e-300)
        shares = unit_columns((values.T @ np.ones(len(Y)) / seen)[:, None])[:, 0]
        depths = Y.totals / np.maximum(1 - gaps @ shares, 1e-9)
        totals = depths if Z is None else depths @ Z
        # The floors keep a lone count in a rare column, or in an empty row, from standing out.
        scales = np.sqrt(shares + 0.1 / len(shares)) if like is None else like.scales
        totals = totals + 0.1 * totals.mean() + 1e-300 if like is None else like.totals
        roots = np.sqrt(totals)[:, None]

        def times(V: Array) -> Array:
            V = V / scales[:, None]
            expected = depths[:, None] * (shares @ V - gaps @ (shares[:, None] * V))
            rows = values @ V.astype(values.dtype) - expected
            return (rows if Z is None else Z.T @ rows.astype(Z.dtype)) / roots

        def transposed_times(U: Array) -> Array:
            U = U / roots if Z is None else Z @ (U / roots).astype(Z.dtype)
            expected = shares[:, None] * (depths @ U - gaps.T @ (depths[:, None] * U))
            return (values.T @ U.astype(values.dtype) - expected) / scales[:, None]

        shape = len(totals), len(shares)
        return cls(
            LinearOperator(shape, times, None, times, float, transposed_times),
            totals,
            shares,
            scales,
        )

    def start(self, rank: int, rng: np.random.RandomState, *, at_random: bool) -> Array:
        """Return a basis of the most unlike rows, as the leading directions give them."""
        U, sizes, V = leading_directions(self.matrix, rank - 1, rng)
        places = U * sizes / np.sqrt(self.totals)[:, None]
        # A row with few counts is drawn towards the centre, as its place is mostly noise.
        trust = np.minimum(self.totals / np.median(self.totals), 1)
        trust *= rng.exponential(size=len(trust)) if at_random else 1
        rest = np.column_stack([places, np.full(len(places), places.std() if places.size else 1)])
        picked = []
        for _ in range(rank):
            picked.append(row := int((trust * np.square(rest).sum(axis=1)).argmax()))
            rest -= np.outer(rest @ rest[row], rest[row]) / (rest[row] @ rest[row] + 1e-300)
        profiles = self.shares[:, None] + self.scales[:, None] * (V @ places[picked].T)
        jitter = rng.uniform(0.95, 1.05, profiles.shape)
        return unit_columns(np.maximum(profiles, 0.1 * self.shares[:, None]) * jitter)


def leading_directions(
    matrix: LinearOperator, count: int, rng: np.random.RandomState
) -> list[Array]:
    """Return U, the singular values and V, by a randomised range finder (Halko et al. 2011)."""
    U = rng.standard_normal((matrix.shape[0], min(count + _SPARE_DIRECTIONS, *matrix.shape)))
    for _ in range(_POWER_STEPS):
        U = np.linalg.qr(matrix.matmat(np.linalg.qr(matrix.rmatmat(U))[0]))[0]
    V, sizes, turn = np.linalg.svd(matrix.rmatmat(U), full_matrices=False)
    return [(U @ turn.T)[:, :count], sizes[:count], V[:, :count]]


def rank_of_counts(
    first: Entries, second: Entries, Z: Array | None, rng: np.random.RandomState
) -> int:
    """Count the directions of one half of the counts that lower the error of the other half."""
    fitted = Contrasts.of(first, Z)
    U, sizes, V = leading_directions(fitted.matrix, MOST_CHOSEN_RANK - 1, rng)
    again = np.einsum("ij,ij->j", U, Contrasts.of(second, Z, fitted).matrix.matmat(V))
    # Shares that sum to 1 differ in one direction fewer than they have parts.
    return min(1 + int(np.r_[0, np.cumsum(sizes * (2 * again - sizes))].argmax()), first.n_columns)


def rank_of_squares(Y: Entries, rng: np.random.RandomState) -> int:
    """Count the singular values above those of noise as large as what each leaves unexplained."""
    n_rows, P = Y.values.shape
    means = np.ones(n_rows) @ Y.values / np.maximum(n_rows - np.ones(n_rows) @ Y.gaps, 1)
    filled = Y.values + Y.gaps.multiply(means) if Y.gaps.nnz else Y.values
    squares, rows = filled**2, np.ones(n_rows)
    columns = 1 / _deviations(rows @ squares)
    for _ in range(_SCALINGS):
        scaled = scipy.sparse.diags_array(rows) @ filled @ scipy.sparse.diags_array(columns)
        U, sizes, V = leading_directions(aslinearoperator(scaled), MOST_CHOSEN_RANK + 1, rng)
        by_row, by_column = rows**2 * (squares @ columns**2), columns**2 * (rows**2 @ squares)
        sizes, taken = sizes**2, np.arange(1, len(sizes) + 1)
        left = np.maximum(by_row.sum() - sizes.cumsum(), 1e-9 * by_row.sum())
        noise = left / np.maximum((n_rows - taken) * (P - taken), 1)
        is_above = (sizes > _MARGIN * noise * (n_rows**0.5 + P**0.5) ** 2) & (
            taken < min(n_rows, P)
        )
        rank = int(min(taken[is_above].max(initial=1), MOST_CHOSEN_RANK))
        # Noise that is larger in some rows or columns would pass for directions, so even it out.
        kept = slice(min(rank, P // 5))
        rows = rows / _deviations(_left_out(by_row, U[:, kept], sizes[kept]))
        columns = columns / _deviations(_left_out(by_column, V[:, kept], sizes[kept]))
    return rank


def _left_out(squares: Array, directions: Array, sizes: Array) -> Array:
    """Return what is left of these squares by directions that each had no part in finding."""
    leverages = np.minimum(np.square(directions).sum(axis=1), 0.95)
    return (squares - np.square(directions) @ sizes) / (1 - leverages) ** 2


def _deviations(squares: Array) -> Array:
    squares = np.maximum(squares, 0) / max(squares.mean(), 1e-300)
    return np.sqrt(squares + 0.05)


def stability(basis: Array, others: list[Array]) -> Array:
    """Return each part's mean correlation with its match among the parts of other starts."""
    centre = (own := unit_columns(basis)).mean(axis=1, keepdims=True)

    def contrasts(W: Array) -> Array:
        differences = (unit_columns(W) - centre * (own.shape[1] > 1)) / np.sqrt(centre)
        return differences / np.maximum(np.linalg.norm(differences, axis=0), 1e-300)

    likeness = (contrasts(basis).T @ contrasts(W) for W in others)
    return np.mean([M[scipy.optimize.linear_sum_assignment(-M)] for M in likeness], axis=0)
