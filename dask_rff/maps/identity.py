"""The map whose features are the columns of X."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_rff.maps.base import FeatureMap
from dask_rff.maps.features import Features, MapSpec, map_of
from dask_rff.utils.arrays import Array, Matrix, Precision, dense
from dask_rff.utils.saved import saved_as


@saved_as("identity_map", "n_inputs")
@dataclass(frozen=True)
class IdentityMap(FeatureMap):
    n_inputs: int
    is_rounded = False

    @property
    def n_components(self) -> int:
        return self.n_inputs

    @property
    def signed(self) -> bool:
        # Only the rows can tell, so a pass watches them.
        return False

    def fill(self, X: Matrix, out: Array, shift: Array | None = None) -> None:
        if shift is None:
            out[...] = dense(X)
        else:
            # The shift is float64, so a large offset is gone before any rounding to float32.
            np.subtract(dense(X), shift, out=out)

    def project(self, X: Matrix, coef: Array, precision: Precision, block_size: int) -> Array:
        # Columns may have any offset, and float64 costs little beside reading them.
        return super().project(X, coef, "float64", block_size)

    def definition(self) -> tuple[Any, ...]:
        return (self.n_inputs,)


@saved_as("IdentityFeatures")
class IdentityFeatures(Features):
    """z(x) = x: the columns of X are the covariates, so D = p. Fitting reads no rows.

    The map holds nothing, and a summary of it 4·p² bytes.

    Parameters
    ----------
    encoder : TableEncoder, optional
        Makes numbers of a raw table. The features are then the encoded columns.

    Attributes
    ----------
    n_components_ : int
        The number of columns.
    encoder_ : the fitted TableEncoder, or None
    gamma_ : None
        There is no kernel.

    Examples
    --------
    >>> from dask_rff import IdentityFeatures, gram
    >>> gram([[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0], IdentityFeatures()).S
    array([[10., 14.],
           [14., 20.]])
    """

    def __init__(self, *, encoder: Any = None) -> None:
        self.encoder = encoder

    def _spec(self, n_inputs: int) -> MapSpec:
        return MapSpec(n_inputs, lambda _: IdentityMap(n_inputs), signed=False)

    @property
    def gamma_(self) -> None:
        map_of(self)
