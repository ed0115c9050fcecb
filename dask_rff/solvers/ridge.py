"""Ridge regression from a summary, and the spread of its posterior."""

from dataclasses import dataclass

import numpy as np

from dask_rff.maps.base import FeatureMap
from dask_rff.maths.precision import coef_is_inexact, residuals_are_inexact
from dask_rff.maths.whitening import Whitening
from dask_rff.solvers.system import CHOLESKY_MATRICES, Solved, System
from dask_rff.utils.arrays import Array, Matrix, default_block_size, row_slices
from dask_rff.utils.saved import saved_as


@saved_as("ridge_settings", "penalty centred reports_residuals")
@dataclass(frozen=True)
class RidgeSolver:
    penalty: float
    centred: bool
    reports_residuals: bool

    def matrices(self, n_outputs: int | None, n_components: int | None) -> float:
        return CHOLESKY_MATRICES

    def solve(self, system: System) -> Solved:
        moments, equations = system.moments, system.equations
        whitening = equations.whiten(self.penalty)
        coef, errors = _coefficients_and_errors(system, whitening)
        intercept = moments.y_mean - coef @ moments.z_mean if self.centred else np.zeros(len(coef))
        inexact_residuals = residuals_are_inexact(errors, coef, moments, system.precision)
        return Solved(
            coef,
            intercept,
            inexact_coef=coef_is_inexact(
                moments, equations, self.penalty, system.precision, whitening.truncated
            ),
            inexact_residuals=self.reports_residuals and bool(inexact_residuals.any()),
        )

    def spread(self, system: System, feature_map: FeatureMap, *, flat: bool) -> "Spread":
        """Return the posterior deviation of the fitted function, which is a vector if `flat`."""
        moments, centred, penalty = system.moments, self.centred, self.penalty
        whitening = system.equations.whiten(penalty)
        E, (coef, errors) = whitening.matrix(), _coefficients_and_errors(system, whitening)
        used = E.shape[1] - penalty * np.einsum("ij,ij->", E, E) + centred
        if moments.n_weighted - used < 1e-6:
            raise ValueError(
                f"The fit spends {used:.1f} degrees of freedom on {moments.n_weighted} rows, "
                "which leaves none to estimate the noise for return_std. Raise alpha."
            )
        sigma = np.sqrt(errors / (moments.n_weighted - used))
        return Spread(
            feature_map.raw,
            feature_map.raw_coefficients(E.T).T,
            moments.z_mean @ E * centred,
            centred / moments.weight,
            sigma[0] if flat else sigma,
            bool(residuals_are_inexact(errors, coef, moments, system.precision).any()),
            feature_map.mixing,
            penalty,
        )


@dataclass(frozen=True, eq=False)
class Spread:
    """sigma · sqrt(‖z(x) E - centre‖² + floor + remainder), for each output's sigma.

    The remainder, (1 - ‖z(x)‖²) / penalty, is the prior variance that landmarks do not capture.
    """

    feature_map: FeatureMap
    E: Array
    centre: Array
    floor: float
    sigma: Array
    # Whether the residuals behind sigma are lost in rounding.
    inexact_residuals: bool
    # The matrix that whitens a Nyström map's raw features, where there is a remainder.
    mixing: Array | None
    penalty: float

    def __call__(self, X: Matrix) -> Array:
        squares = np.empty(X.shape[0])
        for rows in row_slices(len(squares), default_block_size(len(self.E))):
            raw = self.feature_map.transform(X[rows])
            whitened = raw @ self.E
            whitened -= self.centre
            squares[rows] = np.einsum("ij,ij->i", whitened, whitened)
            if self.mixing is not None and self.penalty > 0:
                Z = raw @ self.mixing
                squares[rows] += np.maximum(1 - np.vecdot(Z, Z), 0) / self.penalty
        return np.multiply.outer(np.sqrt(squares + self.floor), self.sigma)


def _coefficients_and_errors(system: System, whitening: Whitening) -> tuple[Array, Array]:
    """The ridge solution, and each output's residual sum of squares."""
    coef = whitening.restore(whitening.target)
    explained = np.square(whitening.target).sum(axis=1)
    shrunk = whitening.penalty * np.square(coef).sum(axis=1)
    return coef, np.maximum(system.equations.y_squares - explained - shrunk, 0)
