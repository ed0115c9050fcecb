"""The base of `KernelNMF` and `KernelNMFClassifier`, whose Z and C are at least 0.

Each row's amounts of the Q parts, B = Z C', are then at least 0 too, and give a soft clustering.
"""

from functools import partial
from typing import Any

import numpy as np

from dask_rff.factors.estimators.base import FactorModel, predict_shares
from dask_rff.features.nystrom import NystromFeatures
from dask_rff.features.transformer import Features
from dask_rff.fit.job import Job
from dask_rff.fit.predictor import Predictor
from dask_rff.inputs.opening import Input
from dask_rff.linear.gram.summary import Gram
from dask_rff.numerics.targets import NEGATIVE_Y_REMEDY
from dask_rff.utils.arrays import Array, Data, Matrix


class NonNegativeFactors(FactorModel):
    """What the regressor and the classifier share: clusters, and the check that Z ≥ 0."""

    _signed = False

    def memberships(self, X: Data) -> Any:
        """Return each row's share in each part: its row of `transform`, scaled to sum to 1.

        Parameters
        ----------
        X : table or array of N×p

        Returns
        -------
        array of N×Q
            Uniform for a row whose B is all zero. Lazy for Dask or Zarr input.
        """
        rows = self._open(X)
        return self._map_rows(
            rows, partial(predict_shares, self._amounts_predictor()), (self.rank_,)
        )

    def clusters(self, X: Data) -> Any:
        """Return the part in which each row has its largest membership.

        Parameters
        ----------
        X : table or array of N×p

        Returns
        -------
        array of N integers
            Numbers of columns of `basis_`; -1 for a row whose B is all zero. Lazy if X is.
        """
        rows = self._open(X)
        return self._map_rows(rows, partial(_largest_part, self._amounts_predictor()), (), int)

    def _features_or_default(self, features: Any) -> Any:
        return NystromFeatures(whiten=False) if features is None else features

    def _job(self, X: Input, y: Input, weights: Data, classes: Any = None, **others: Any) -> Job:
        job = super()._job(X, y, weights, classes, **others)
        if job.map_spec.signed:
            raise self._signed_features_error(job.features)
        return job

    def _check_summary(self, g: Gram) -> None:
        if g.signed:
            raise self._signed_features_error(g.features)
        if g._signed_targets:
            raise ValueError(f"The summary's y has negative values. {NEGATIVE_Y_REMEDY}")
        super()._check_summary(g)

    def _signed_features_error(self, features: Features) -> ValueError:
        name = type(self).__name__
        signed_name = name.replace("Kernel", "Signed")
        return ValueError(
            f"{name} needs non-negative features, but {features!r} gives signed ones, some of "
            "them negative. Use NystromFeatures(whiten=False), IdentityFeatures() on an X of at "
            f"least 0, or {signed_name}."
        )


def _largest_part(amounts_predictor: Predictor, X: Matrix) -> Array:
    amounts = amounts_predictor.outputs(X)
    return np.where(amounts.max(axis=1) > 0, amounts.argmax(axis=1), -1)
