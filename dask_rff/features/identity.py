"""The map whose features are the columns of X."""

from typing import Any

from dask_rff.features.base import IdentityMap
from dask_rff.features.transformer import Features, MapSpec, map_of
from dask_rff.utils.saved import saved_as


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
