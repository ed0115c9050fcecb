"""Frequencies drawn from the spectrum of a shift-invariant kernel."""

import math
from dataclasses import dataclass

import numpy as np

from dask_rff.numerics.draws import Stream, generator
from dask_rff.utils.arrays import Array

KERNELS = ("rbf", "laplacian", "matern")


@dataclass(frozen=True)
class Draw:
    """A p×M matrix of frequencies, as the few numbers that give it.

    Frequencies are drawn one after another, so that a smaller draw is the start of a larger one.
    """

    shape: tuple[int, int]
    gamma: float
    seed: int
    kernel: str
    nu: float
    orthogonal: bool
    # Which row of the draw each input gets, if not its own.
    ranks: tuple[int, ...] | None = None

    def realise(self) -> Array:
        return self._drawn() if self.ranks is None else self._drawn()[list(self.ranks)]

    def _drawn(self) -> Array:
        rng = generator(self.seed, Stream.FREQUENCIES)
        if self.kernel == "laplacian":
            return np.multiply(rng.standard_cauchy(self.shape[::-1]).T, self.gamma, order="C")
        unit = rng.standard_normal(self.shape[::-1])
        if self.orthogonal:
            _orthogonalise(unit)
        if self.kernel == "matern":
            # Student's t with 2·nu degrees of freedom. For a tiny nu the divisor can underflow.
            squares = generator(self.seed, Stream.RADII).chisquare(2 * self.nu, len(unit))
            unit *= np.sqrt(2 * self.nu / np.maximum(squares, 1e-30))[:, None]
        return np.multiply(unit.T, math.sqrt(2 * self.gamma), order="C")


def draw_phases(n_frequencies: int, seed: int) -> Array:
    return generator(seed, Stream.PHASES).uniform(0, 2 * np.pi, n_frequencies)


def _orthogonalise(rows: Array) -> None:
    """In place, make each block of p rows orthogonal (Yu et al. 2016).

    A normal vector's length is independent of its direction, so each row keeps its own.
    """
    p = rows.shape[1]
    for start in range(0, len(rows), p):
        block = rows[start : start + p]
        Q, R = np.linalg.qr(block.T)
        block[...] = (Q * np.sign(R.diagonal()) * np.linalg.norm(block, axis=1)).T
