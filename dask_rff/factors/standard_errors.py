"""Sandwich standard errors for the coefficients of a factorisation, given its basis.

The model's outputs are Z C' W', for features Z (N×D), coefficients C (Q×D) and a basis W (P×Q). Let
H be the Hessian of the loss in the free entries of C, and gᵢ the gradient of row i's loss. Then

    Cov(C) = (H + alpha I)⁻¹ (Σ gᵢ gᵢ') (H + alpha I)⁻¹.

For the squared loss, H and g are those of half the sum of squares. One pass sums both matrices.

Users call `standard_errors` or `coefficient_table` on a fitted NMF with covariates. The *basis* W
has a column for each of the Q parts, and Q is the rank. There are N rows, D features and P columns
of Y.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.stats
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from dask_rff.engine.memory import require_driver_memory
from dask_rff.engine.reduction import DaskReduction
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.factors.basis import TINY
from dask_rff.factors.estimators.base import FactorModel
from dask_rff.factors.estimators.inputs import ColumnMatch
from dask_rff.features.base import FeatureMap
from dask_rff.features.transformer import map_of
from dask_rff.numerics.targets import Targets, split_missing_values
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, dense, row_slices

# The largest order of H. At this size each matrix takes 0.5 GB.
_MAX_FREE_COEFFICIENTS = 8192
# An allowance for the matrices of that order which the driver holds at once. A heuristic.
_N_DRIVER_MATRICES = 8
# Multiplicative updates never reach zero, so a Poisson model's coefficient is taken to be zero if
# it is below this fraction of the largest. A heuristic.
_ZERO_TOLERANCE = 1e-6
# Stands in for a predicted share of zero. Its square is still far from underflow.
_MIN_SHARE = 1e-30
# Eigenvalues of the scaled Hessian below this fraction of the largest are rounding error.
_SINGULAR_TOLERANCE = 1e-13
# The rows of a sparse Y that are made dense at once. A heuristic.
_BLOCK_ROWS = 256


def standard_errors(model: BaseEstimator, X: Data, Y: Data, sample_weight: Data = None) -> Array:
    """Return the standard error of each entry of a fitted NMF's `coef_`, from one more pass.

    These are White's (1980) sandwich errors, known as HC0. They take the basis as known, so they
    leave out its uncertainty, and they take rows as independent. A coefficient that its bound or
    `l1` holds at zero gets NaN, and the others' errors are those of a model without it. At most
    8,192 coefficients may be free.

    Parameters
    ----------
    model : fitted `SignedNMF`, `KernelNMF` or classifier of either
    X, Y, sample_weight
        The rows of the fit.

    Returns
    -------
    array of Q×D

    Examples
    --------
    >>> import numpy as np
    >>> from dask_rff import IdentityFeatures, SignedNMF, standard_errors
    >>> X, noise = np.random.default_rng(0).normal(size=(2, 10_000, 2))
    >>> Y = X[:, :1] + noise[:, :1]
    >>> model = SignedNMF(IdentityFeatures(), alpha=0).fit(X, Y)
    >>> standard_errors(model, X, Y).round(2).tolist()
    [[0.01, 0.01]]
    """
    fitted = _fitted_factorisation(model)
    if len(getattr(fitted, "batches_", ())) > 1:
        raise ValueError("A model with batch effects has no standard errors.")
    dataset, columns = fitted._rows_and_columns(X, Y, sample_weight)
    dispersions = getattr(fitted, "dispersion_", np.ones(len(fitted.basis_)))
    # Only a fit to counts keeps the basis as a separate factor of its predictor.
    is_poisson = fitted._predictor.basis is not None
    is_free = _free_coefficients(fitted, is_poisson)
    n_free = int(is_free.sum())
    if n_free > _MAX_FREE_COEFFICIENTS:
        raise ValueError(
            f"The model has {n_free:,} free coefficients, of at most {_MAX_FREE_COEFFICIENTS:,}. "
            "Lower n_components or rank."
        )
    require_driver_memory("n_components", n_free, _N_DRIVER_MATRICES)

    free_parts, free_features = np.nonzero(is_free)
    summarise = _SandwichTask(
        feature_map=map_of(fitted.features_),
        coef=fitted.coef_,
        basis=fitted.basis_[columns.fitted],
        columns=columns,
        dispersions=dispersions[columns.fitted],
        free_parts=free_parts,
        free_features=free_features,
        targets=fitted._predictor.targets,
        is_poisson=is_poisson,
    )
    runner = Runner(fitted._options().progress)
    rows: DaskReduction[Rows] = DaskReduction(dataset, fitted._task_size(), runner)
    sums = rows.reduce("errors", summarise, _SandwichSums.plus)

    hessian = sums.hessian + fitted.alpha * np.eye(n_free)
    if is_poisson:
        # The common scale of a row's amounts is free. These scales hold their sum fixed.
        scales = np.sqrt(fitted.coef_[is_free])
    else:
        # With a unit diagonal, the features' units do not decide which directions are singular.
        scales = 1 / np.sqrt(np.maximum(hessian.diagonal(), TINY))
    inverse = _scaled_pseudo_inverse(hessian, scales)
    variances = np.vecdot(inverse @ sums.gradient_products, inverse)
    errors = np.full(fitted.coef_.shape, np.nan)
    errors[is_free] = np.sqrt(np.maximum(variances, 0))
    return errors


def coefficient_table(
    model: BaseEstimator, X: Data, Y: Data, sample_weight: Data = None, *, coverage: float = 0.95
) -> pd.DataFrame:
    """Return a fitted NMF's coefficients by name, with their `standard_errors` and intervals.

    Parameters
    ----------
    model, X, Y, sample_weight
        As for `standard_errors`.
    coverage : float
        That of the intervals, which are normal ones. For a `KernelNMF` they are cut off at zero.

    Returns
    -------
    pandas.DataFrame
        Indexed by `part` and `feature`, with the columns `coef`, `error`, `lower` and `upper`.

    Examples
    --------
    >>> import pandas as pd
    >>> from dask_rff import IdentityFeatures, SignedNMF, coefficient_table
    >>> X, y = pd.DataFrame({"dose": [1.0, 2, 3, 4]}), [2.1, 3.9, 6.2, 7.8]
    >>> table = coefficient_table(SignedNMF(IdentityFeatures(), alpha=0).fit(X, y), X, y)
    >>> table.loc[0, "dose"].round(2).to_dict()
    {'coef': 1.99, 'error': 0.03, 'lower': 1.93, 'upper': 2.05}
    """
    if not 0 < arguments.number("coverage", coverage) < 1:
        raise ValueError(f"coverage must be between 0 and 1, such as 0.95; got {coverage}.")
    fitted = _fitted_factorisation(model)
    errors = standard_errors(fitted, X, Y, sample_weight).ravel()
    coef = fitted.coef_.ravel()
    half_widths = scipy.stats.norm.ppf((1 + coverage) / 2) * errors
    lower = coef - half_widths
    if not fitted._signed:
        lower = np.maximum(lower, 0)
    index = pd.MultiIndex.from_product(
        [range(fitted.rank_), fitted._feature_labels], names=["part", "feature"]
    )
    columns = {"coef": coef, "error": errors, "lower": lower, "upper": coef + half_widths}
    return pd.DataFrame(columns, index)


def _fitted_factorisation(model: BaseEstimator) -> FactorModel:
    """Return the model, or the best estimator of a search. Refuse any other kind of model."""
    check_is_fitted(model)
    model = getattr(model, "best_estimator_", model)
    if not isinstance(model, FactorModel):
        raise TypeError(
            f"Standard errors need a SignedNMF or a KernelNMF; got {type(model).__name__}."
        )
    return model


def _free_coefficients(model: FactorModel, is_poisson: bool) -> Array:
    """Mark the entries of C (Q×D) that neither a bound nor `l1` holds at zero."""
    if model._signed and not model.l1:
        return np.ones(model.coef_.shape, dtype=bool)
    magnitudes = np.abs(model.coef_)
    threshold = _ZERO_TOLERANCE * magnitudes.max() if is_poisson else 0.0
    return magnitudes > threshold


def _scaled_pseudo_inverse(hessian: Array, scales: Array) -> Array:
    """Return the generalised inverse whose solutions have the least norm in these units."""
    scaled = hessian * np.outer(scales, scales)
    inverse = np.linalg.pinv(scaled, rtol=_SINGULAR_TOLERANCE, hermitian=True)
    inverse *= np.outer(scales, scales)
    return inverse


class _SandwichSums(NamedTuple):
    """H and Σ gᵢ gᵢ' of some rows, each with a row and a column for every free coefficient."""

    hessian: Array
    gradient_products: Array

    def plus(self, other: "_SandwichSums") -> "_SandwichSums":
        return _SandwichSums(
            self.hessian + other.hessian, self.gradient_products + other.gradient_products
        )


@dataclass(frozen=True, eq=False)
class _SandwichTask:
    """Computes the `_SandwichSums` of one task's rows."""

    feature_map: FeatureMap
    coef: Array
    basis: Array
    columns: ColumnMatch
    dispersions: Array
    # The row and the column in C of each free coefficient.
    free_parts: Array
    free_features: Array
    targets: Targets
    is_poisson: bool

    def __call__(self, rows: Rows) -> _SandwichSums:
        W = self.basis
        n_outputs, rank = W.shape
        parts = self.free_parts
        y = self.targets.responses(rows.y)[0] if self.targets.labels else self.columns.take(rows.y)
        Y, missing = split_missing_values(y, nonnegative=False)
        all_weights = rows.weights_or_ones()
        # Row j holds the outer product of W[j] with itself, flattened.
        basis_products = (W[:, :, None] * W[:, None]).reshape(n_outputs, -1)

        hessian = np.zeros((len(parts), len(parts)))
        gradient_products = np.zeros_like(hessian)
        for block in row_slices(len(all_weights), _BLOCK_ROWS):
            Z = self.feature_map.transform(rows.X[block])
            weights = all_weights[block, None]
            is_observed = 1 - dense(missing[block])
            outputs = Z @ self.coef.T @ W.T
            residuals, output_hessians = self._derivatives(dense(Y[block]), outputs, is_observed)

            # The chain rule leads from the outputs to the amounts Z C', and from those to C.
            free_Z = Z[:, self.free_features]
            gradients = (weights * residuals @ W)[:, parts] * free_Z
            gradient_products += gradients.T @ gradients
            amount_hessians = (weights * output_hessians @ basis_products).reshape(-1, rank, rank)
            if self.is_poisson:
                # Given its total, a row has no information about the common scale of its amounts.
                along_scale = (weights * output_hessians * outputs) @ W
                information = np.maximum(np.vecdot(along_scale, Z @ self.coef.T), TINY)
                directions = along_scale / np.sqrt(information)[:, None]
                amount_hessians -= directions[:, :, None] * directions[:, None]
                amount_hessians *= rank > 1
            for part in np.unique(parts):
                in_part = parts == part
                part_Z = Z[:, self.free_features[in_part]]
                hessian[in_part] += part_Z.T @ (amount_hessians[:, part, parts] * free_Z)
        return _SandwichSums(hessian, gradient_products)

    def _derivatives(self, Y: Array, outputs: Array, is_observed: Array) -> tuple[Array, Array]:
        """Return the negative gradient and the diagonal of the expected Hessian in the outputs.

        All arrays are n×P. Y is zero at its missing entries, and so are both results.
        """
        if not self.is_poisson:
            return (Y - outputs) * is_observed, is_observed
        shares = np.maximum(outputs, _MIN_SHARE)
        entry_weights = is_observed / self.dispersions
        # The factor that takes each row's outputs to the means of its counts.
        depths = np.vecdot(Y, entry_weights) / np.maximum(np.vecdot(shares, entry_weights), TINY)
        depths = depths[:, None]
        return (Y / shares - depths) * entry_weights, depths * entry_weights / shares
