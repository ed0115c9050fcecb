"""Sandwich standard errors for the coefficients of a factorisation, given its basis."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats
from sklearn.utils.validation import check_is_fitted

from dask_rff.engine.memory import require_driver_memory
from dask_rff.engine.passes import Pass, run_pass
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.factors.estimators.base import Factors
from dask_rff.features.base import FeatureMap
from dask_rff.features.transformer import map_of
from dask_rff.numerics.targets import Targets, checked_entries
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data, dense, row_slices

_MOST_FREE = 8192
# Multiplicative steps never reach zero, so a coefficient below this share of the largest is there.
_AT_BOUND = 1e-6


def standard_errors(model: Any, X: Data, Y: Data, sample_weight: Data = None) -> Array:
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
    model = _factors(model)
    C, (dataset, W) = model.coef_, model._with_outputs(X, Y, sample_weight)
    targets, is_poisson = model._predictor.targets, model._predictor.basis is not None
    is_free = np.abs(C) > _AT_BOUND * is_poisson * np.abs(C).max()
    is_free |= model._signed and not model.l1
    if (count := int(is_free.sum())) > _MOST_FREE:
        raise ValueError(f"The model has {count:,} free coefficients, of at most {_MOST_FREE:,}.")
    require_driver_memory("n_components", count, 8)
    task = _Sandwich(map_of(model.features_), C, W, np.nonzero(is_free), targets, is_poisson)
    runner = Runner(model._options().progress)
    bread, meat = run_pass(Pass("errors", dataset, task, np.add, model._task_size(), runner))
    scales = 1 / np.sqrt(np.maximum(bread.diagonal() + model.alpha, 1e-300))
    inverse = np.linalg.pinv(
        (bread + model.alpha * np.eye(count)) * np.outer(scales, scales), hermitian=True
    )
    inverse *= np.outer(scales, scales)
    errors = np.full(C.shape, np.nan)
    errors[is_free] = np.sqrt(np.maximum(np.vecdot(inverse @ meat, inverse), 0))
    return errors


def coefficient_table(
    model: Any, X: Data, Y: Data, sample_weight: Data = None, *, coverage: float = 0.95
) -> pd.DataFrame:
    """Return a fitted NMF's coefficients by name, with their `standard_errors` and intervals.

    Parameters
    ----------
    model, X, Y, sample_weight
        As for `standard_errors`.
    coverage : float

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
    errors, model = standard_errors(model, X, Y, sample_weight).ravel(), _factors(model)
    coef, reach = model.coef_.ravel(), scipy.stats.norm.ppf((1 + coverage) / 2) * errors
    lower = coef - reach if model._signed else np.maximum(coef - reach, 0)
    labels = range(model.rank_), model._feature_labels
    index = pd.MultiIndex.from_product(labels, names=["part", "feature"])
    return pd.DataFrame(
        {"coef": coef, "error": errors, "lower": lower, "upper": coef + reach}, index
    )


def _factors(model: Any) -> Any:
    check_is_fitted(model)
    model = getattr(model, "best_estimator_", model)
    if not isinstance(model, Factors):
        raise TypeError(
            f"Standard errors need a SignedNMF or a KernelNMF; got {type(model).__name__}."
        )
    return model


@dataclass(frozen=True, eq=False)
class _Sandwich:
    """Sums the curvature of the free coefficients, and the products of each row's slopes."""

    feature_map: FeatureMap
    C: Array
    W: Array
    # The part and the feature of each free coefficient.
    free: tuple[Array, ...]
    targets: Targets
    is_poisson: bool

    def __call__(self, rows: Rows) -> Array:
        (q, d), W, weights = self.free, self.W, rows.weights_or_ones()
        y = self.targets.responses(rows.y)[0] if self.targets.labels else rows.y
        (Y, gaps), sums = checked_entries(y, nonnegative=False), np.zeros((2, len(q), len(q)))
        pairs = (W[:, :, None] * W[:, None]).reshape(len(W), -1)
        for own in row_slices(len(weights), 256):
            Z, present = self.feature_map.transform(rows.X[own]), 1 - dense(gaps[own])
            pulls, curvatures = self._terms(dense(Y[own]), Z @ self.C.T @ W.T, present)
            slopes = (weights[own, None] * pulls @ W)[:, q] * Z[:, d]
            between = (weights[own, None] * curvatures @ pairs).reshape(len(Z), len(self.C), -1)
            for part in np.unique(q):
                sums[0, q == part] += Z[:, d[q == part]].T @ (between[:, part, q] * Z[:, d])
            sums[1] += slopes.T @ slopes
        return sums

    def _terms(self, Y: Array, outputs: Array, present: Array) -> tuple[Array, Array]:
        """Return minus the slope of the loss in each output, and its curvature there."""
        if not self.is_poisson:
            return (Y - outputs) * present, present
        outputs = np.maximum(outputs, 1e-30)
        depths = (
            Y.sum(axis=1) * outputs.sum(axis=1) / np.maximum((outputs * present).sum(axis=1), 1e-30)
        )
        return (Y / outputs - depths[:, None]) * present, Y / outputs**2
