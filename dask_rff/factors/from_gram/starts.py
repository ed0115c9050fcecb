"""Starting values of the basis W (P×Q) and the coefficients C (Q×D), for `factoriser.py`.

`responses` is any matrix with a row for each of the P outputs, such as the cross-product matrix
G0 = Y'Z. Its leading left singular vectors span roughly what a good basis must span.

This is part of NMF with covariates and the squared loss: `SignedNMF`, `KernelNMF` and their
classifiers. The *basis* W has a column for each of the Q parts, and Q is the rank. D is the number
of features.
"""

import numpy as np

from dask_rff.utils.arrays import Array

# A zero never moves under multiplicative updates, so starts are kept above zero by this fraction
# of a typical entry. A heuristic.
_OFFSET = 0.01


def clipped_svd_basis(responses: Array, rank: int) -> Array:
    """Return the positive entries of the leading singular vectors, or the identity at full rank.

    This resembles NNDSVD (Boutsidis and Gallopoulos 2008).
    """
    if rank == len(responses):
        return np.eye(rank)
    vectors = _leading_singular_vectors(responses, rank)
    return np.maximum(vectors, 0) + _OFFSET * np.abs(vectors).max(axis=0)


def spanning_svd_basis(responses: Array, rank: int) -> Array:
    """Return a non-negative basis with the same span as the leading singular vectors.

    Adding enough of a positive vector makes any other non-negative, and leaves their span as it
    is. If the first vector is not positive it is clipped, and the span is only approximate.
    """
    vectors = _leading_singular_vectors(responses, rank)
    first = np.maximum(vectors[:, :1], _OFFSET * vectors[:, 0].max())
    multiples_needed = np.maximum(-vectors[:, 1:] / first, 0).max(axis=0)
    shifted = vectors[:, 1:] + first * multiples_needed
    return np.maximum(np.hstack([first, shifted]), 0)


def random_basis(shape: tuple[int, int], rng: np.random.RandomState) -> Array:
    """Return a random P×Q basis. Its entries are very skewed, which keeps the columns apart."""
    return rng.exponential(size=shape) ** 2


def random_coef_pair(S: Array, G0: Array, basis: Array, rng: np.random.RandomState) -> Array:
    """Return random positive Cp and Cn (2×Q×D), of about the size at which W C S matches G0."""
    operator_scale = np.trace(S) / len(S) * np.linalg.norm(basis, axis=0).mean()
    coef_scale = np.abs(G0).mean() / operator_scale if operator_scale > 0 else 0.0
    return coef_scale * rng.uniform(_OFFSET, 1, (2, basis.shape[1], len(S)))


def split_into_coef_pair(coef: Array) -> Array:
    """Return strictly positive Cp and Cn (2×Q×D) with Cp - Cn = coef."""
    offset = _OFFSET * (np.abs(coef).mean() or 1.0)
    return np.maximum([coef, -coef], 0) + offset


def _leading_singular_vectors(responses: Array, rank: int) -> Array:
    """Return P×rank left singular vectors, each signed so that most of its norm is positive."""
    n_outputs, n_columns = responses.shape
    if rank <= n_columns < n_outputs:
        vectors = np.linalg.svd(responses, full_matrices=False).U[:, :rank]
    else:
        ascending = np.linalg.eigh(responses @ responses.T).eigenvectors
        vectors = ascending[:, ::-1][:, :rank]
    signed_squares = (vectors * np.abs(vectors)).sum(axis=0)
    return vectors * np.where(signed_squares < 0, -1, 1)
