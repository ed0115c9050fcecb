"""The pilot: a trial on a sample that predicts whether float32 or int16 will be accurate enough.

Summing S = Z'Z in a lower precision is faster, but perturbs S. The size of the perturbation is
modelled as a diagonal matrix, the *rounding noise*. It is harmless if it is small beside
S + penalty·I in every direction. `numerics/precision.py` checks that on the finished summary,
when a failure costs a second pass over the rows. The pilot makes the same checks beforehand, on
estimates from the sample. `gram/precision.py` calls it.

A feature map is its `raw` map times an optional `mixing` matrix, such as the whitening of Nyström
features. It is the raw features that are rounded, and the mixing can amplify their error.

A *summary* is the means and cross-products of some rows' features and targets (a `Gram`). There are
D features and P outputs.
"""

from dataclasses import dataclass

import numpy as np

from dask_rff.engine.rows import Rows
from dask_rff.features.base import FeatureMap
from dask_rff.numerics import lapack
from dask_rff.numerics.equations import Equations, exceeds
from dask_rff.numerics.precision import (
    QUANTISATION_MARGIN,
    REFINABLE_NOISE,
    TOLERATED_NOISE,
    perturbation_is_tolerable,
    random_perturbations,
    rounding_noise,
)
from dask_rff.numerics.products import N_DEFLATION_ROWS, principal_directions
from dask_rff.numerics.simd import integers
from dask_rff.utils.arrays import Array, Precision
from dask_rff.utils.caching import cached_property

# The relative error of predictions that precision="auto" promises not to exceed.
_PREDICTION_TOLERANCE = 1e-3

# The constants below are heuristics.

# The pilot overstates the noise by this factor, so that the final check rarely fails.
_NOISE_SAFETY_FACTOR = 1.1
# The rows from which the noise is estimated, and on which the validation fits are made.
_N_SUBSAMPLE_ROWS = 1024
# The rows of a cheap first test, which can rule out a map with a mixing before S is computed.
_N_SCREENING_ROWS = 256
# The rows on which the features' own rounding error is measured.
_N_ERROR_ROWS = 32
# The share of the subsample that trains a validation fit.
_TRAINING_FRACTION = 0.75
# A residual sum of squares is a difference of large sums. Below this share of the sum of squares
# of y, rounding may lose it.
_MIN_RELATIVE_RESIDUAL = 1e-4
# The penalty of a fit that nearly interpolates, relative to the mean diagonal of the kernel matrix.
_INTERPOLATING_PENALTY = 1e-6
# The same, for a fit that smooths out the noise of y.
_SMOOTHING_PENALTY = 0.3
# A validation fit that leaves this share of the variance of y unexplained has found no signal.
_NO_SIGNAL_ERROR_RATIO = 0.98
# Without signal, the fit on all rows is assumed to spend this many degrees of freedom on noise.
_NO_SIGNAL_DEGREES_OF_FREEDOM = 10


@dataclass(frozen=True, eq=False)
class Pilot:
    """Predicts from a sample which precisions suit the summary of all rows."""

    feature_map: FeatureMap
    # The sample, with a numeric y (n×P). It has a `start` if it is a run of consecutive rows.
    rows: Rows
    # The weight of all rows, to which sums over the sample are scaled up.
    total_weight: float
    # The smallest ridge penalty that will be solved for.
    penalty: float

    def allows_rounding(self, *, needs_residuals: bool) -> bool:
        """Whether the features can be computed in float32, as every lower precision requires.

        With `needs_residuals`, the residual sum of squares must also survive the rounding.
        """
        if not self.feature_map.raw.suits_float32(self.rows.X):
            return False
        return not (needs_residuals and self._fits_almost_exactly())

    def suits_float32(self) -> bool:
        """Whether the rounding noise of float32 products is negligible."""
        return self._is_within(self._estimate_noise("float32"), TOLERATED_NOISE)

    def suits_int16(self, n_rows: int, chooses_penalty: bool) -> bool:
        """Whether quantising the features of `n_rows` rows to int16 keeps predictions accurate.

        Besides perturbing S, quantisation errors correlate by chance with the residuals. That
        perturbs G0 = Y'Z, the more so for a noisy y.
        """
        noise = self._int16_noise
        if not self._is_within(noise, TOLERATED_NOISE):
            return False

        # A penalty that is estimated grows with the noise of y, and so makes up for it.
        noise_to_signal = 1.0 if chooses_penalty else self._noise_to_signal_ratio(n_rows)
        # Random perturbations of G0 of the expected size, and the squared change in the fitted
        # values that they may cause, both for fitted values of norm 1. The pilot allows half of
        # what the final check does.
        perturbations = random_perturbations(noise, noise_to_signal / n_rows)
        max_squared_change = (_PREDICTION_TOLERANCE / QUANTISATION_MARGIN) ** 2 / 2

        # Along an eigenvector of S with the eigenvalue s, a squared perturbation reaches the fitted
        # values times s / (s + penalty)². That is at most 1 / (4·penalty), which needs no S.
        if np.square(perturbations).sum() <= 4 * self.penalty * max_squared_change:
            return True
        equations = Equations(self._S, perturbations, perturbations, noise)
        if not self._is_consecutive:
            return perturbation_is_tolerable(
                equations, self.penalty, perturbations, max_squared_change
            )
        # The eigenvalues for all rows may be larger, and the factor above may rise with s. Its
        # upper bound 1 / (s + penalty) can only fall.
        whitened = equations.whiten(self.penalty).target
        return bool(np.square(whitened).sum() <= max_squared_change)

    def suits_refinement(self) -> bool:
        """Whether a summary in int16 is a good enough preconditioner for `refinement.py`."""
        return self._is_within(self._int16_noise, REFINABLE_NOISE)

    @cached_property
    def _int16_noise(self) -> Array:
        return self._estimate_noise("int16")

    @property
    def _is_consecutive(self) -> bool:
        """Whether the sample is a run of rows, which may vary far less than all rows do."""
        return self.rows.start is not None

    def _estimate_noise(self, precision: Precision) -> Array:
        """Return the rounding noise of each feature (D) that a summary of all rows would have."""
        feature_map = self.feature_map
        Z = self._raw_features
        uncentred_squares = self.total_weight * np.einsum("ij,ij->j", Z, Z, dtype=float) / len(Z)
        if self._is_consecutive and feature_map.is_rounded:
            # These rows may understate the variance, so its upper bound is used.
            centred_squares = uncentred_squares
        else:
            centred_squares = self._centred_squares(Z)
        feature_error = feature_map.raw.float32_error(self.rows.X[:_N_ERROR_ROWS])
        noise = rounding_noise(
            centred_squares, uncentred_squares, precision, feature_map.is_rounded, feature_error
        )

        if precision == "int16":
            quantised_squares = centred_squares
            if feature_map.raw.n_dominant_directions:
                # The dominant directions of such features are projected out before quantisation.
                directions = principal_directions(
                    Z[:N_DEFLATION_ROWS], feature_map.raw.n_dominant_directions
                )
                quantised_squares = self._centred_squares(Z - Z @ directions.T @ directions)
            noise = noise + integers.expected_noise(quantised_squares)

        noise = _NOISE_SAFETY_FACTOR * noise
        if feature_map.mixing is None:
            return noise
        # The noise becomes M' diag(noise) M for the mixing M. Twice its diagonal stands for that.
        return 2 * noise @ np.square(feature_map.mixing)

    def _centred_squares(self, Z: Array) -> Array:
        """Estimate each column's centred sum of squares over all rows, from these rows of it."""
        return self.total_weight * Z.var(axis=0).astype(float)

    def _is_within(self, noise: Array, share: float) -> bool:
        """Whether S + penalty·I - diag(noise) / share is positive definite."""
        required = noise / share
        if self.penalty > required.max():
            return True
        mixing = self.feature_map.mixing
        if mixing is not None:
            # A positive diagonal is necessary, and far cheaper to estimate than all of S.
            variances = (self._raw_features[:_N_SCREENING_ROWS] @ mixing).var(axis=0)
            if (self.total_weight * variances + self.penalty <= required).any():
                return False
        return exceeds(self._S, self.penalty, required)

    @cached_property
    def _raw_features(self) -> Array:
        """The raw features of the subsample, in float32."""
        return self.feature_map.raw.transform(self.rows.X[:_N_SUBSAMPLE_ROWS], "float32")

    @cached_property
    def _S(self) -> Array:
        """The centred Z'Z (D×D) of the whole sample, scaled up to the weight of all rows."""
        Z = self.feature_map.transform(self.rows.X, "float32")
        Z -= Z.mean(axis=0)
        return np.multiply(lapack.column_products(Z), self.total_weight / len(Z), dtype=np.float64)

    @cached_property
    def _kernel_matrix(self) -> Array:
        """The centred kernel (n × n_train) between the subsample and its training rows."""
        Z = self._raw_features.astype(np.float64)
        if self.feature_map.mixing is not None:
            Z = Z @ self.feature_map.mixing
        n_train = int(_TRAINING_FRACTION * len(Z))
        Z -= Z[:n_train].mean(axis=0)
        return lapack.column_products(Z.T)[:, :n_train]

    def _validation_errors(self, relative_penalty: float) -> tuple[Array, Array]:
        """Return the squared errors (rows × P) of the training mean and of kernel ridge regression.

        Both are fitted on the training rows of the subsample, and evaluated on the others.
        """
        K = self._kernel_matrix
        n_rows, n_train = K.shape
        Y = self.rows.y[:n_rows] - self.rows.y[:n_train].mean(axis=0)
        mean_diagonal = np.trace(K[:n_train]) / max(n_train, 1)
        if not 0 < mean_diagonal < np.inf:
            # The features are constant or overflow, so the fit does no better than the mean.
            return np.square(Y), np.square(Y)
        penalty = relative_penalty * mean_diagonal
        dual_coef = np.linalg.solve(K[:n_train] + penalty * np.eye(n_train), Y[:n_train])
        residuals = Y[n_train:] - K[n_train:] @ dual_coef
        return np.square(Y[n_train:]), np.square(residuals)

    def _fits_almost_exactly(self) -> bool:
        """Whether some output is predicted so well that rounding would swamp its residuals."""
        baseline_errors, errors = self._validation_errors(_INTERPOLATING_PENALTY)
        # A fit to the small subsample has large errors at the edges of the data, which a fit to
        # all rows will not have. The median error is robust to them.
        baseline_error = np.median(baseline_errors, axis=0)
        return bool((np.median(errors, axis=0) < _MIN_RELATIVE_RESIDUAL * baseline_error).any())

    def _noise_to_signal_ratio(self, n_rows: int) -> float:
        """Estimate the residual variance of y over its explained variance, for a fit on all rows.

        A subsample reveals less of the signal than all rows will, so the estimate errs high.
        """
        baseline_errors, errors = self._validation_errors(_SMOOTHING_PENALTY)
        total = float(baseline_errors.sum())
        unexplained = float(errors.sum())
        if unexplained < _NO_SIGNAL_ERROR_RATIO * total:
            return unexplained / (total - unexplained)
        return n_rows / _NO_SIGNAL_DEGREES_OF_FREEDOM
