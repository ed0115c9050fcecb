"""The problem Y' ≈ X C Z' with X ≥ 0, stated through the summary alone.

f = ‖Y‖² - 2⟨X'G0, C⟩ + ⟨C, X'X C S⟩ + alpha ‖C‖² + l1 Σ|C|
    + (ortho/2) ‖offdiag(X'X)‖² + (smooth/2) Σ ‖X[i+1] - X[i]‖²
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dask_rff.utils.arrays import Array

CONSTRAINTS = ("l1", "l2", "total", "none", "fixed")


# A zero never moves under multiplicative updates, so starts are lifted by this share.
_LIFT = 0.01


@dataclass(frozen=True, eq=False)
class Settings:
    """What is minimised, and when to stop."""

    alpha: float
    constraint: str
    ortho: float
    smooth: float
    tol: float
    max_iter: int
    l1: float = 0.0
    # Whether C may be negative.
    signed: bool = True
    # Takes a remark on each step.
    report: Callable[[str], None] = lambda remark: None

    @property
    def is_sparse(self) -> bool:
        """Whether the best C has exact zeros, and so no closed form."""
        return self.l1 > 0 or not self.signed

    def column_sizes(self, X: Array) -> Array:
        """What each column of X is divided by to meet the constraint."""
        if self.constraint == "l1":
            sizes = X.sum(axis=0)
        elif self.constraint == "l2":
            sizes = np.linalg.norm(X, axis=0)
        else:
            sizes = np.full(X.shape[1], X.sum() if self.constraint == "total" else 1.0)
        return np.where(sizes > 0, sizes, 1.0)

    def basis_penalty(self, X: Array) -> float:
        overlap = np.square(_overlaps(X)).sum() if self.ortho else 0.0
        return float(self.ortho * overlap + self.smooth * np.square(np.diff(X, axis=0)).sum()) / 2

    def overlap_pull(self, X: Array) -> Array:
        """ortho · X offdiag(X'X): half the gradient of the `ortho` penalty."""
        return self.ortho * X @ _overlaps(X) if self.ortho else np.zeros_like(X)

    def smoothing_pulls(self, X: Array) -> tuple[Array, Array]:
        """smooth · degree∘X and smooth · neighbours; they differ by that penalty's gradient."""
        own, neighbours = np.zeros_like(X), np.zeros_like(X)
        own[1:] += X[1:]
        own[:-1] += X[:-1]
        neighbours[1:] += X[:-1]
        neighbours[:-1] += X[1:]
        return self.smooth * own, self.smooth * neighbours

    def has_settled(self, before: float, after: float) -> bool:
        return abs(before - after) < self.tol * abs(before) or (before == after and self.tol > 0)


@dataclass(frozen=True, eq=False)
class Solution:
    basis: Array  # X, P×Q
    coef: Array  # C, Q×D
    history: list[float]  # f after each step
    converged: bool
    # For each part, if there were random starts.
    stability: Array | None = None


def _overlaps(X: Array) -> Array:
    products = X.T @ X
    np.fill_diagonal(products, 0)
    return products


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
