"""`IdentityFeatures`: the feature map z(x) = x, which turns a kernel model into a linear one.

This is the transformer that users pass to a model. The frozen function that tasks evaluate is
`IdentityMap`, in `base.py`.

D is the number of features.
"""

from dask_rff.encoding.estimator import TableEncoder
from dask_rff.features.base import IdentityMap
from dask_rff.features.transformer import Features, MapSpec, map_of
from dask_rff.utils.saved import saved_as


@saved_as("IdentityFeatures")
class IdentityFeatures(Features):
    """z(x) = x: the columns of X are the covariates, so D = p. Fitting reads no rows.

    The map holds no arrays. Its cross-product matrix, in a `Gram`, takes 4·p² bytes.

    Parameters
    ----------
    encoder : TableEncoder, optional
        Converts a raw table to numbers. The features are then the encoded columns.

    Attributes
    ----------
    n_components_ : int
        The number of columns.
    encoder_ : the fitted TableEncoder, or None
    gamma_ : None
        There is no kernel, and so no bandwidth.

    Examples
    --------
    >>> from dask_rff import IdentityFeatures, gram
    >>> gram([[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0], IdentityFeatures()).S
    array([[10., 14.],
           [14., 20.]])
    """

    def __init__(self, *, encoder: TableEncoder | None = None) -> None:
        self.encoder = encoder

    def _spec(self, n_inputs: int) -> MapSpec:
        return MapSpec(
            n_components=n_inputs, build=lambda sample: IdentityMap(n_inputs), signed=False
        )

    @property
    def gamma_(self) -> None:
        # Like every fitted attribute, this raises NotFittedError before `fit`.
        map_of(self)
