"""The rank of the signal in Y: how many directions of a ridge fit stand out from its noise.

Cross-validation cannot tell, since a copy of a basis column halves the penalty on its
coefficients, and so always scores better.
"""

from dataclasses import dataclass

import numpy as np

from dask_rff.numerics.equations import Equations
from dask_rff.utils.arrays import Array

# Residuals below this share of an output's ‖y‖² are rounding error.
_LEAST_RESIDUAL = 1e-9
_PENALTIES = 60


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The eigenvalues of the fitted values' products, descending, in units of the noise."""

    values: Array
    # The largest eigenvalue that fitting noise alone is expected to give.
    edge: float

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self.values > self.edge))


def signal_spectrum(equations: Equations, n_rows: float) -> Spectrum:
    """Return the eigenvalues of A'SA for a ridge fit A to outputs of unit residual variance."""
    whitening = equations.whiten(0.0)
    target, y_squares = whitening.rotate(whitening.target), equations.y_squares
    live = y_squares > 0
    if not (target.size and live.any()):
        return Spectrum(np.zeros(len(target)), float(len(target)))
    shares = _shrinkages(whitening.lengths, n_rows)
    spent = shares * (2 - shares)
    errors = np.maximum(y_squares - spent @ np.square(target).T, _LEAST_RESIDUAL * y_squares)
    # Generalised cross-validation, in logarithms so that the outputs' units do not matter.
    criterion = np.log(errors[:, live]).mean(axis=1) - 2 * np.log(n_rows - shares.sum(axis=1))
    best = criterion.argmin()
    deviations = np.sqrt(np.where(live, errors[best], 1) / (n_rows - spent[best].sum()))
    found = np.linalg.svd(target * shares[best] / deviations[:, None], compute_uv=False) ** 2
    edge = (np.sqrt(shares[best].sum()) + np.sqrt(len(target))) ** 2
    return Spectrum(np.pad(found, (0, len(target) - len(found))), float(edge))


def _shrinkages(lengths: Array, n_rows: float) -> Array:
    """Return the share of each direction that is fitted, with a row for each penalty to try.

    `lengths` are the inverse eigenvalues of S. Half of the rows are left to measure the noise.
    """
    lengths = np.maximum(lengths, np.finfo(float).eps * lengths.max())
    penalties = np.geomspace(1e-6 / lengths.max(), 2 * len(lengths) / lengths.min(), _PENALTIES)
    shares = 1 / (1 + np.outer(penalties, lengths))
    return shares[shares.sum(axis=1) <= n_rows / 2]
