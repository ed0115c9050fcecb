"""Starting points, from the summary alone."""

import numpy as np

from dask_rff.arrays import Array

# A zero never moves under multiplicative updates, so starts are lifted by this share.
_LIFT = 0.01


def leading_basis(responses: Array, rank: int) -> Array:
    """The identity at full rank; else the larger-signed half of each leading singular vector."""
    if rank == len(responses):
        return np.eye(rank)
    vectors = _leading_vectors(responses, rank)
    return np.maximum(vectors, 0) + _LIFT * np.abs(vectors).max(axis=0)


def spanning_basis(responses: Array, rank: int) -> Array:
    """A non-negative basis of the leading subspace if its first vector is positive; else near it.

    Enough of a positive vector makes any other non-negative, and leaves their span as it is.
    """
    vectors = _leading_vectors(responses, rank)
    first = np.maximum(vectors[:, :1], _LIFT * vectors[:, 0].max())
    others = vectors[:, 1:] + first * np.maximum(-vectors[:, 1:] / first, 0).max(axis=0)
    return np.maximum(np.hstack([first, others]), 0)


def random_basis(shape: tuple[int, int], rng: np.random.RandomState) -> Array:
    # Skewed entries keep the columns apart.
    return rng.exponential(size=shape) ** 2


def random_parts(S: Array, G0: Array, basis: Array, rng: np.random.RandomState) -> Array:
    """Cp and Cn (2×Q×D), of about the size that the summary suggests for C."""
    weight = np.trace(S) / len(S) * np.linalg.norm(basis, axis=0).mean()
    size = np.abs(G0).mean() / weight if weight > 0 else 0.0
    return size * rng.uniform(_LIFT, 1, (2, basis.shape[1], len(S)))


def split_signed(coef: Array) -> Array:
    """Positive Cp and Cn (2×Q×D) whose difference is `coef`."""
    lift = _LIFT * (np.abs(coef).mean() or 1.0)
    return np.maximum([coef, -coef], 0) + lift


def _leading_vectors(responses: Array, rank: int) -> Array:
    """Leading left singular vectors, each with its larger half positive."""
    if rank <= responses.shape[1] < len(responses):
        vectors = np.linalg.svd(responses, full_matrices=False)[0][:, :rank]
    else:
        vectors = np.linalg.eigh(responses @ responses.T)[1][:, ::-1][:, :rank]
    return vectors * np.where((vectors * np.abs(vectors)).sum(axis=0) < 0, -1, 1)
