"""What the leading singular vectors of Y (n×P) tell: a starting basis, and an estimate of the rank.

`on_sample.py` takes its starts from here, and `selection.py` its first estimate of the rank. A
row's *profile* is the row divided by its total. All of the constants are heuristics.

This is part of `NMF` and of the Poisson `KernelNMF`. The *basis* W has a column for each of the Q
parts, and Q is the rank. There are D features and P columns of Y.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from dask_rff.factors.basis import TINY, normalise_columns
from dask_rff.factors.from_rows.observations import Observations
from dask_rff.utils.arrays import Array

# The largest rank that is ever chosen.
MAX_AUTO_RANK = 30

# The extra directions and the power iterations of the randomised SVD.
_N_OVERSAMPLES = 10
_N_POWER_ITERATIONS = 3

# Every row's and column's total is raised by this fraction of the mean before it standardises a
# residual. Otherwise a lone count in a rare column, or in a nearly empty row, would stand out.
_TOTAL_SMOOTHING = 0.1
# The least fraction of a row that is taken to be observed, where missing entries are allowed for.
_MIN_OBSERVED_FRACTION = 1e-9
# A starting part has at least this fraction of the mean profile in every column.
_MIN_PROFILE_FRACTION = 0.1
# Its entries are multiplied by random factors in this range, so that no two parts are equal.
_JITTER_RANGE = (0.95, 1.05)

# A squared singular value counts as signal if it is this many times the largest of pure noise.
_NOISE_EDGE_MARGIN = 1.5
# How often the rows and columns are rescaled to equal noise, and the rank is estimated again.
_N_RESCALINGS = 4
# A residual sum of squares below this fraction of the total is taken for rounding error.
_MIN_RESIDUAL_FRACTION = 1e-9
# The residuals that measure the noise remove at most one direction for this many columns.
_COLUMNS_PER_REMOVED_DIRECTION = 5
# Leverages are capped, since residuals are divided by 1 - leverage.
_MAX_LEVERAGE = 0.95
# This fraction of the mean variance is added to each, so that no row or column is scaled up hugely.
_VARIANCE_SMOOTHING = 0.05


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
    def of(
        cls, Y: Observations, Z: Array | None, scaled_like: "PearsonResiduals | None" = None
    ) -> Self:
        """Return the residuals of Y, standardised as those of `scaled_like` if that is given."""
        values = Y.values
        missing = Y.missing
        # For each column, the total of the rows in which it is observed.
        exposures = np.maximum(Y.row_totals.sum() - missing.T @ Y.row_totals, TINY)
        column_rates = values.T @ np.ones(len(Y)) / exposures
        mean_profile = normalise_columns(column_rates[:, None])[:, 0]
        # Each row's total, with what its missing entries would have added.
        depths = Y.row_totals / np.maximum(1 - missing @ mean_profile, _MIN_OBSERVED_FRACTION)

        if scaled_like is None:
            row_totals = depths if Z is None else depths @ Z
            row_totals = row_totals + _TOTAL_SMOOTHING * row_totals.mean() + TINY
            column_scales = np.sqrt(mean_profile + _TOTAL_SMOOTHING / len(mean_profile))
        else:
            row_totals = scaled_like.row_totals
            column_scales = scaled_like.column_scales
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


def rank_of_counts(
    training: Observations, validation: Observations, Z: Array | None, rng: np.random.RandomState
) -> int:
    """Return the rank at which the truncated SVD of one half of the counts best fits the other.

    The halves come from `Observations.split_counts`, and are compared as Pearson residuals.
    """
    training_residuals = PearsonResiduals.of(training, Z)
    U, singular_values, V = randomised_svd(training_residuals.matrix, MAX_AUTO_RANK - 1, rng)
    validation_residuals = PearsonResiduals.of(validation, Z, scaled_like=training_residuals)
    # Adding the term s u v' lowers the squared error of a matrix A by s (2 u'Av - s).
    projections = np.einsum("ij,ij->j", U, validation_residuals.matrix.matmat(V))
    error_decreases = singular_values * (2 * projections - singular_values)
    n_directions = int(np.r_[0, np.cumsum(error_decreases)].argmax())
    # Profiles sum to 1, so they differ in one direction fewer than they have parts.
    return min(n_directions + 1, training.n_columns)


def rank_above_noise(Y: Observations, rng: np.random.RandomState) -> int:
    """Count the singular values of Y that noise would not reach. Y must have no missing entry.

    Noise that is larger in some rows or columns would pass for signal. So the count alternates
    with rescaling the rows and the columns, until their residuals are of equal size.
    """
    n_rows, n_columns = Y.values.shape
    squares = Y.values**2
    row_scales = np.ones(n_rows)
    column_scales = 1 / _relative_deviations(row_scales @ squares)
    for _ in range(_N_RESCALINGS):
        scaled = (
            scipy.sparse.diags_array(row_scales)
            @ Y.values
            @ scipy.sparse.diags_array(column_scales)
        )
        U, singular_values, V = randomised_svd(aslinearoperator(scaled), MAX_AUTO_RANK + 1, rng)
        eigenvalues = singular_values**2
        row_squares = row_scales**2 * (squares @ column_scales**2)
        column_squares = column_scales**2 * (row_scales**2 @ squares)
        rank = _last_above_noise_edge(eigenvalues, row_squares.sum(), n_rows, n_columns)

        signal = slice(min(rank, n_columns // _COLUMNS_PER_REMOVED_DIRECTION))
        row_noise = _leave_one_out_squares(row_squares, U[:, signal], eigenvalues[signal])
        column_noise = _leave_one_out_squares(column_squares, V[:, signal], eigenvalues[signal])
        row_scales = row_scales / _relative_deviations(row_noise)
        column_scales = column_scales / _relative_deviations(column_noise)
    return rank


def _last_above_noise_edge(
    eigenvalues: Array, total_squares: float, n_rows: int, n_columns: int
) -> int:
    """Return the largest k whose squared singular value is well above the noise, or else 1.

    An n×P matrix of noise with variance σ² reaches about σ² (√n + √P)², the Marchenko-Pastur edge.
    For each k, σ² is estimated from what the first k directions leave unexplained.
    """
    ranks = np.arange(1, len(eigenvalues) + 1)
    residual_squares = total_squares - eigenvalues.cumsum()
    residual_squares = np.maximum(residual_squares, _MIN_RESIDUAL_FRACTION * total_squares)
    noise_variances = residual_squares / np.maximum((n_rows - ranks) * (n_columns - ranks), 1)
    thresholds = _NOISE_EDGE_MARGIN * noise_variances * (n_rows**0.5 + n_columns**0.5) ** 2
    is_signal = (eigenvalues > thresholds) & (ranks < min(n_rows, n_columns))
    return int(min(ranks[is_signal].max(initial=1), MAX_AUTO_RANK))


def _leave_one_out_squares(squares: Array, vectors: Array, eigenvalues: Array) -> Array:
    """Return each row's, or column's, residual sum of squares after removing these directions.

    Dividing by (1 - leverage)² makes up for its own part in finding them, as in PRESS.
    """
    leverages = np.minimum(np.square(vectors).sum(axis=1), _MAX_LEVERAGE)
    return (squares - np.square(vectors) @ eigenvalues) / (1 - leverages) ** 2


def _relative_deviations(squares: Array) -> Array:
    """Return smoothed standard deviations, in units of the typical one, from sums of squares."""
    relative_variances = np.maximum(squares, 0) / max(squares.mean(), TINY)
    return np.sqrt(relative_variances + _VARIANCE_SMOOTHING)
