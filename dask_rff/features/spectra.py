"""Random frequencies and phases for the Fourier features of `fourier.py`.

By Bochner's theorem, a shift-invariant kernel with k(0) = 1 is the characteristic function of a
distribution, its spectral density: k(x - x') = E[cos(w·(x - x'))]. The frequencies w are a sample
from that distribution.

    "rbf"        exp(-gamma ‖x - x'‖²)    normal, with variance 2·gamma
    "laplacian"  exp(-gamma ‖x - x'‖₁)    independent Cauchy entries, with scale gamma
    "matern"     smoothness nu            multivariate t, with 2·nu degrees of freedom and
                                          scale sqrt(2·gamma)

This serves `RandomFourierFeatures`.
"""

import math
from dataclasses import dataclass

import numpy as np

from dask_rff.numerics.draws import Stream, generator
from dask_rff.utils.arrays import Array

# For a tiny nu a chi-squared variate can underflow to 0. This floor keeps the frequency finite.
_MIN_CHI_SQUARED = 1e-30


@dataclass(frozen=True)
class FrequencyDraw:
    """The settings and seed that determine a matrix of M frequencies for p inputs.

    A map sends this to workers in place of the matrix, which can be large. The frequencies are
    drawn one after another, so a draw with a smaller M gives the first columns of a larger one.
    """

    # (p, M).
    shape: tuple[int, int]
    gamma: float
    seed: int
    # One of KERNELS.
    kernel: str
    # The smoothness, for the Matérn kernel only.
    nu: float
    # Whether each block of p frequencies is made orthogonal.
    orthogonal: bool
    # Input i gets row ranks[i] of the matrix as it is drawn, or row i if this is None.
    ranks: tuple[int, ...] | None = None

    def generate(self) -> Array:
        """Return the frequencies as the columns of a new, C-ordered p×M matrix."""
        frequencies = self._draw_from_spectrum()
        if self.ranks is None:
            return frequencies
        return frequencies[list(self.ranks)]

    def _draw_from_spectrum(self) -> Array:
        """Return the p×M frequencies, with the rows in the order in which they are drawn."""
        n_inputs, n_frequencies = self.shape
        rng = generator(self.seed, Stream.FREQUENCIES)
        # Each frequency is drawn as a row, and the result is transposed, so that draws are nested.
        if self.kernel == "laplacian":
            variates = rng.standard_cauchy((n_frequencies, n_inputs))
            return np.multiply(variates.T, self.gamma, order="C")

        variates = rng.standard_normal((n_frequencies, n_inputs))
        if self.orthogonal:
            _orthogonalise_blocks(variates)
        if self.kernel == "matern":
            # A t vector is a normal one divided by sqrt(chi-squared / degrees of freedom).
            degrees_of_freedom = 2 * self.nu
            radius_rng = generator(self.seed, Stream.RADII)
            chi_squared = radius_rng.chisquare(degrees_of_freedom, n_frequencies)
            chi_squared = np.maximum(chi_squared, _MIN_CHI_SQUARED)
            variates *= np.sqrt(degrees_of_freedom / chi_squared)[:, None]
        return np.multiply(variates.T, math.sqrt(2 * self.gamma), order="C")


def draw_phases(n_frequencies: int, seed: int) -> Array:
    """Return a phase for each frequency, uniform on [0, 2π)."""
    return generator(seed, Stream.PHASES).uniform(0, 2 * np.pi, n_frequencies)


def _orthogonalise_blocks(vectors: Array) -> None:
    """In place, make each block of p consecutive rows of a standard normal M×p matrix orthogonal.

    These are the orthogonal random features of Yu et al. (2016). A normal vector's length is
    independent of its direction, so each row keeps its length and is still standard normal.
    """
    n_inputs = vectors.shape[1]
    for start in range(0, len(vectors), n_inputs):
        block = vectors[start : start + n_inputs]
        Q, R = np.linalg.qr(block.T)
        # Q is uniformly distributed only with the signs that make the diagonal of R positive.
        signs = np.sign(R.diagonal())
        lengths = np.linalg.norm(block, axis=1)
        block[...] = (Q * signs * lengths).T
