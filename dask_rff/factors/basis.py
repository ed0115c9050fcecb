"""Operations on the basis W ≥ 0 (P×Q) of a factorisation Y ≈ B W', which all solvers share.

A *part* is one column of W. A factorisation fixes neither the scale nor the order of its parts, so
this module gives them both, and compares the parts that different starts reach.

This serves every NMF model, in `from_gram/` and `from_rows/`. B holds each row's amounts of the
parts. P is the number of columns of Y.
"""

import numpy as np
import scipy.optimize

from dask_rff.utils.arrays import Array

# The floor of the entries of a factor. A zero would never move under multiplicative updates, and
# products of much smaller numbers would be subnormal in float32, and slow.
MIN_ENTRY = 1e-12
# Stands in for zero in a denominator or a logarithm. It is near the smallest normal float64.
TINY = 1e-300


def normalise_columns(W: Array) -> Array:
    """Return W with columns that sum to 1, and no entry much below `MIN_ENTRY`."""
    column_sums = np.maximum(W.sum(axis=0), TINY)
    W = np.maximum(W / column_sums, MIN_ENTRY)
    return W / W.sum(axis=0)


def row_shares(B: Array) -> Array:
    """Return each row's positive entries as shares of their sum, or equal shares if it has none."""
    positive = np.maximum(B, 0, dtype=np.float64)
    positive[~positive.any(axis=1)] = 1
    return positive / positive.sum(axis=1, keepdims=True)


def part_order(W: Array) -> Array:
    """Return the order in which users see the parts: by ascending Σᵢ i·W[i, q], for i = 1..P."""
    return np.argsort(np.arange(1, len(W) + 1) @ W, kind="stable")


def part_stability(basis: Array, other_bases: list[Array]) -> Array:
    """Return each part's mean correlation (Q) with its match in the bases of other starts.

    Parts are compared by how they differ from the mean part, in chi-squared scaling, since large
    columns of Y would make all parts look alike. They are matched one to one, by the assignment
    with the largest total correlation.
    """
    mean_part = normalise_columns(basis).mean(axis=1, keepdims=True)
    # A single part is its own mean, so nothing would be left of it after centring.
    centre = mean_part if basis.shape[1] > 1 else 0.0

    def standardise(W: Array) -> Array:
        deviations = (normalise_columns(W) - centre) / np.sqrt(mean_part)
        return deviations / np.maximum(np.linalg.norm(deviations, axis=0), TINY)

    reference = standardise(basis)
    matched_correlations = []
    for other_basis in other_bases:
        correlations = reference.T @ standardise(other_basis)
        matching = scipy.optimize.linear_sum_assignment(-correlations)
        matched_correlations.append(correlations[matching])
    return np.mean(matched_correlations, axis=0)
