"""A starting basis, from the leading singular vectors of Y (n×P).

A row's *profile* is the row divided by its total. The *basis* W has a column for each of the Q
parts, and there are D features. All of the constants are heuristics.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse.linalg import LinearOperator

from dask_rff.factors.basis import TINY, normalise_columns
from dask_rff.factors.from_rows.observations import Observations
from dask_rff.utils.arrays import Array

# The extra directions and the power iterations of the randomised SVD.
_N_OVERSAMPLES = 10
_N_POWER_ITERATIONS = 3

# Every row's and column's total is raised by this fraction of the mean before it standardises a
# residual. Otherwise a lone count in a rare column, or in a nearly empty row, would stand out.
TOTAL_SMOOTHING = 0.1
# A starting part has at least this fraction of the mean profile in every column.
_MIN_PROFILE_FRACTION = 0.1
# Its entries are multiplied by random factors in this range, so that no two parts are equal.
_JITTER_RANGE = (0.95, 1.05)


class TruncatedSVD(NamedTuple):
    """A ≈ U diag(singular_values) V'."""

    U: Array
    singular_values: Array
    V: Array


def randomised_svd(matrix: LinearOperator, rank: int, rng: np.random.RandomState) -> TruncatedSVD:
    """Return up to `rank` leading singular triplets (Halko, Martinsson and Tropp 2011)."""
    n_directions = min(rank + _N_OVERSAMPLES, *matrix.shape)
    left_basis = rng.standard_normal((matrix.shape[0], n_directions))
    for _ in range(_N_POWER_ITERATIONS):
        right_basis = np.linalg.qr(matrix.rmatmat(left_basis)).Q
        left_basis = np.linalg.qr(matrix.matmat(right_basis)).Q
    V, singular_values, rotation = np.linalg.svd(matrix.rmatmat(left_basis), full_matrices=False)
    U = left_basis @ rotation.T
    return TruncatedSVD(U[:, :rank], singular_values[:rank], V[:, :rank])


@dataclass(frozen=True, eq=False)
class PearsonResiduals:
    """(observed - expected) / √expected, where every row is expected to have the mean profile.

    This is the matrix of correspondence analysis. For counts, its noise is about the same in every
    entry. With features Z (n×D), the rows are first pooled into the D rows of Z'Y, one for the
    neighbourhood of each landmark. A missing entry has a residual of zero.
    """

    # n×P, or D×P. It is an operator, since it is dense where Y is sparse.
    matrix: LinearOperator
    # The smoothed total of each of its rows.
    row_totals: Array
    # Each column's share of all counts.
    mean_profile: Array
    # The square roots of those shares, after smoothing.
    column_scales: Array

    @classmethod
    def of(cls, Y: Observations, Z: Array | None) -> Self:
        values = Y.values
        missing = Y.missing
        mean_profile, depths = Y.mean_profile_and_depths()
        row_totals = depths if Z is None else depths @ Z
        row_totals = row_totals + TOTAL_SMOOTHING * row_totals.mean() + TINY
        column_scales = np.sqrt(mean_profile + TOTAL_SMOOTHING / len(mean_profile))
        row_scales = np.sqrt(row_totals)[:, None]

        def multiply(V: Array) -> Array:
            V = V / column_scales[:, None]
            expected = depths[:, None] * (mean_profile @ V - missing @ (mean_profile[:, None] * V))
            product = values @ V.astype(values.dtype) - expected
            if Z is not None:
                product = Z.T @ product.astype(Z.dtype)
            return product / row_scales

        def multiply_transposed(U: Array) -> Array:
            U = U / row_scales
            if Z is not None:
                U = Z @ U.astype(Z.dtype)
            expected = mean_profile[:, None] * (depths @ U - missing.T @ (depths[:, None] * U))
            return (values.T @ U.astype(values.dtype) - expected) / column_scales[:, None]

        matrix = LinearOperator(
            shape=(len(row_totals), len(mean_profile)),
            matvec=multiply,
            matmat=multiply,
            rmatmat=multiply_transposed,
            dtype=float,
        )
        return cls(matrix, row_totals, mean_profile, column_scales)

    def starting_basis(self, rank: int, rng: np.random.RandomState, *, at_random: bool) -> Array:
        """Return a P×rank basis: the most extreme profiles, denoised by a truncated SVD.

        `at_random` gives the rows random priorities, so that each start picks others.
        """
        # Profiles sum to 1, so mixtures of Q parts differ in Q - 1 directions.
        U, singular_values, V = randomised_svd(self.matrix, rank - 1, rng)
        coordinates = U * singular_values / np.sqrt(self.row_totals)[:, None]
        # A row with few counts has a low priority, since its coordinates are mostly noise.
        priorities = np.minimum(self.row_totals / np.median(self.row_totals), 1)
        if at_random:
            priorities *= rng.exponential(size=len(priorities))
        vertices = _simplex_vertices(coordinates, priorities, rank)

        mean_profile = self.mean_profile[:, None]
        profiles = mean_profile + self.column_scales[:, None] * (V @ coordinates[vertices].T)
        profiles = np.maximum(profiles, _MIN_PROFILE_FRACTION * mean_profile)
        return normalise_columns(profiles * rng.uniform(*_JITTER_RANGE, profiles.shape))


def _simplex_vertices(points: Array, priorities: Array, n_vertices: int) -> list[int]:
    """Return the numbers of the points nearest the corners, by the successive projection algorithm.

    It picks the point of largest norm, here times its priority, projects that direction out of all
    points, and repeats.
    """
    # A constant coordinate makes affinely independent points linearly independent.
    constant = points.std() if points.size else 1
    residuals = np.column_stack([points, np.full(len(points), constant)])
    vertices = []
    for _ in range(n_vertices):
        vertex = int((priorities * np.square(residuals).sum(axis=1)).argmax())
        vertices.append(vertex)
        direction = residuals[vertex]
        residuals -= np.outer(residuals @ direction, direction) / (direction @ direction + TINY)
    return vertices
