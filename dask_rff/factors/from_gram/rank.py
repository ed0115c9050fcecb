"""rank="auto" from cross-products: the number of directions of a ridge fit that exceed its noise.

This is for NMF with covariates and the squared loss, which models P outputs Y by D features Z of N
rows. Its *basis* is a non-negative matrix of P×Q, whose Q columns are the parts. Q is the rank.

Ridge regression of Y on the features Z gives fitted values F (N×P). Each output is divided by its
residual standard deviation. If Y were pure noise and the fit had df degrees of freedom, F'F would
be about a Wishart matrix, whose largest eigenvalue is near the Marchenko-Pastur edge (√df + √P)².
The rank is the number of eigenvalues above that edge.

Cross-validation by rows cannot choose the rank. A copy of a basis column halves the penalty on its
coefficients, and so always scores better. `solver.py` calls this module.

This serves `SignedNMF`, `KernelNMF` and their classifiers, under the squared loss.
"""

from dataclasses import dataclass

import numpy as np

from dask_rff.numerics.equations import Equations
from dask_rff.utils.arrays import Array

# A residual sum of squares below this fraction of the output's ‖y‖² is taken for rounding error.
_MIN_RESIDUAL_FRACTION = 1e-9
# The size of the geometric grid of ridge penalties. A heuristic.
_N_PENALTIES = 60
# The least penalty, as a fraction of the least eigenvalue of Z'Z. It shrinks next to nothing.
_MIN_PENALTY_RATIO = 1e-6


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The P eigenvalues of F'F, descending, in units of the noise variance."""

    values: Array
    # The largest eigenvalue that a fit to pure noise is expected to give.
    edge: float

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self.values > self.edge))


def signal_spectrum(equations: Equations, n_rows: float) -> Spectrum:
    """Return the spectrum of a ridge fit whose penalty is chosen by generalised cross-validation.

    `equations` are uncentred, and `n_rows` is the effective number of rows behind them.
    """
    whitening = equations.whiten(0.0)
    # The coordinates of each output along the left singular vectors of Z, P×D.
    projections = whitening.rotate(whitening.target)
    n_outputs = len(projections)
    y_squares = equations.y_squares
    is_nonzero_output = y_squares > 0
    if projections.size == 0 or not is_nonzero_output.any():
        return Spectrum(np.zeros(n_outputs), float(n_outputs))

    # Each of these has a row for each penalty. Shrinking a projection by h leaves (1 - h)² of its
    # square in the residuals, and so explains h (2 - h) of it.
    shrinkage = _shrinkage_factors(whitening.inverse_eigenvalues, n_rows)
    explained_fractions = shrinkage * (2 - shrinkage)
    residual_squares = y_squares - explained_fractions @ np.square(projections).T
    residual_squares = np.maximum(residual_squares, _MIN_RESIDUAL_FRACTION * y_squares)

    # The criterion is averaged in logarithms, so that the units of the outputs do not matter.
    mean_log_residual = np.log(residual_squares[:, is_nonzero_output]).mean(axis=1)
    log_gcv = mean_log_residual - 2 * np.log(n_rows - shrinkage.sum(axis=1))
    best = log_gcv.argmin()

    residual_df = n_rows - explained_fractions[best].sum()
    noise_sd = np.sqrt(np.where(is_nonzero_output, residual_squares[best], 1) / residual_df)
    standardised_fit = projections * shrinkage[best] / noise_sd[:, None]
    eigenvalues = np.linalg.svd(standardised_fit, compute_uv=False) ** 2
    edge = (np.sqrt(shrinkage[best].sum()) + np.sqrt(n_outputs)) ** 2
    return Spectrum(np.pad(eigenvalues, (0, n_outputs - len(eigenvalues))), float(edge))


def _shrinkage_factors(inverse_eigenvalues: Array, n_rows: float) -> Array:
    """Return σ / (σ + λ), with a row for each penalty λ and a column for each eigenvalue σ of Z'Z.

    A row sums to the degrees of freedom of its fit. Penalties that use more than half of `n_rows`
    are left out, so that the rest can measure the noise.
    """
    rounding_error = np.finfo(float).eps * inverse_eigenvalues.max()
    inverse_eigenvalues = np.maximum(inverse_eigenvalues, rounding_error)
    min_penalty = _MIN_PENALTY_RATIO / inverse_eigenvalues.max()
    # This leaves under half a degree of freedom, so at least one penalty passes the test below.
    max_penalty = 2 * len(inverse_eigenvalues) / inverse_eigenvalues.min()
    penalties = np.geomspace(min_penalty, max_penalty, _N_PENALTIES)
    shrinkage = 1 / (1 + np.outer(penalties, inverse_eigenvalues))
    return shrinkage[shrinkage.sum(axis=1) <= n_rows / 2]
