"""The objective of NMF with covariates and the squared loss, for every solver in this folder.

The model is Y' ≈ W C Z', for outputs Y (N×P), features Z (N×D), a basis W ≥ 0 (P×Q) and
coefficients C (Q×D). R's nmfkc calls the basis X. The rows enter only through the cross-product
matrices S = Z'Z (D×D) and G0 = Y'Z (P×D), and through ‖Y‖²:

    f = ‖Y‖² - 2⟨W'G0, C⟩ + ⟨C, W'W C S⟩                       (the residual sum of squares)
        + alpha ‖C‖² + l1 Σ|C|                                  (the penalties on C)
        + (ortho/2) ‖offdiag(W'W)‖² + (smooth/2) Σ ‖W[i+1] - W[i]‖²       (the penalties on W)

The *basis* W has a column for each of the Q parts, and Q is the rank. There are N rows, D features
and P columns of Y.

This serves `SignedNMF`, `KernelNMF` and their classifiers, under the squared loss.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dask_rff.utils.arrays import Array

# The scale of W: columns that sum to 1; columns of unit length; entries that sum to 1; any scale;
# or W is held at its start.
CONSTRAINTS = ("l1", "l2", "total", "none", "fixed")


@dataclass(frozen=True, eq=False)
class Problem:
    """The penalties and constraints that define f, and the rule for stopping."""

    alpha: float
    # One of `CONSTRAINTS`.
    constraint: str
    ortho: float
    smooth: float
    tol: float
    max_iter: int
    l1: float = 0.0
    # Whether C may be negative.
    signed: bool = True
    # Takes a line of text for the progress bar.
    report: Callable[[str], None] = lambda text: None

    @property
    def is_sparse(self) -> bool:
        """Whether the optimal C for a given W has exact zeros, and so no closed form."""
        return self.l1 > 0 or not self.signed

    def column_scales(self, W: Array) -> Array:
        """Return the Q divisors that make the columns of W meet the constraint."""
        rank = W.shape[1]
        if self.constraint == "l1":
            scales = W.sum(axis=0)
        elif self.constraint == "l2":
            scales = np.linalg.norm(W, axis=0)
        elif self.constraint == "total":
            scales = np.full(rank, W.sum())
        else:
            scales = np.ones(rank)
        return np.where(scales > 0, scales, 1.0)

    def basis_penalty(self, W: Array) -> float:
        """Return the sum of the `ortho` and `smooth` terms of f."""
        overlap = np.square(_off_diagonal_products(W)).sum() if self.ortho else 0.0
        roughness = np.square(np.diff(W, axis=0)).sum()
        return float(self.ortho * overlap + self.smooth * roughness) / 2

    def ortho_half_gradient(self, W: Array) -> Array:
        """Return ortho · W offdiag(W'W), which is half the gradient of the `ortho` term (P×Q)."""
        if not self.ortho:
            return np.zeros_like(W)
        return self.ortho * W @ _off_diagonal_products(W)

    def smooth_gradient_terms(self, W: Array) -> tuple[Array, Array]:
        """Return two non-negative P×Q arrays whose difference is the gradient of the `smooth` term.

        The gradient is smooth · L W, where L = degree - adjacency is the Laplacian of the path
        through the rows of W. Multiplicative updates need its two terms apart.
        """
        degree_term = np.zeros_like(W)
        degree_term[1:] += W[1:]
        degree_term[:-1] += W[:-1]
        adjacency_term = np.zeros_like(W)
        adjacency_term[1:] += W[:-1]
        adjacency_term[:-1] += W[1:]
        return self.smooth * degree_term, self.smooth * adjacency_term

    def has_converged(self, before: float, after: float) -> bool:
        """Whether a step changed f by less than `tol` of its size. It never has with tol=0."""
        if before == after:
            return self.tol > 0
        return abs(before - after) < self.tol * abs(before)


@dataclass(frozen=True, eq=False)
class Solution:
    """What a solver reached from one start."""

    # W, P×Q.
    basis: Array
    # C, Q×D.
    coef: Array
    # f after each step.
    history: list[float]
    converged: bool
    # Each part's `part_stability`, if there were random starts.
    stability: Array | None = None


def _off_diagonal_products(W: Array) -> Array:
    products = W.T @ W
    np.fill_diagonal(products, 0)
    return products
