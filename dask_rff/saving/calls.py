"""`save` and `load`."""

from typing import Any

from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from dask_rff import arguments
from dask_rff.saving.objects import describe, restore
from dask_rff.storage.archive import read_archive, write_archive
from dask_rff.storage.location import Location
from dask_rff.summary.result import Gram


def save(
    obj: Any, path: Any, *, overwrite: bool = False, storage_options: dict[str, Any] | None = None
) -> None:
    """Store a `Gram`, a fitted feature map or a fitted estimator as a Zarr group, without pickle.

    `overwrite` replaces an earlier save at `path`, which stays whole if this one fails. `path` may
    be a URL, with `storage_options` for its fsspec file system. Reads no rows. A ridge or NMF
    model is saved with its summary, of 4·D² bytes, so that `partial_fit` can go on. If another
    writer starts on the same path meanwhile, this one raises FileExistsError.

    Examples
    --------
    >>> import tempfile
    >>> from dask_rff import KernelRidge, load, save
    >>> model = KernelRidge().fit([[0.0], [1.0], [2.0]], [0.0, 1.0, 4.0])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(model, f"{folder}/model.zarr")
    ...     load(f"{folder}/model.zarr").predict([[1.5]]) == model.predict([[1.5]])
    array([ True])
    """
    if not isinstance(obj, Gram | BaseEstimator):
        raise TypeError(
            f"save takes a Gram, a feature map or an estimator, got {type(obj).__name__}. "
            "Arrays need write_array()."
        )
    if not isinstance(obj, Gram):
        check_is_fitted(obj)
    location, overwrite = Location.of(path, storage_options), arguments.flag("overwrite", overwrite)
    write_archive(describe(obj), location, overwrite=overwrite)


def load(path: Any, *, storage_options: dict[str, Any] | None = None) -> Any:
    """What `save` stored, after its checksums are verified. Loading never runs code.

    A damaged or incomplete store, or one from a newer release, raises ValueError. The whole object
    is read into memory.

    Examples
    --------
    >>> import tempfile
    >>> from dask_rff import gram, load, save
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(gram([[0.0], [1.0]], ["a", "b"], None), f"{folder}/summary.zarr")
    ...     load(f"{folder}/summary.zarr").n_samples
    2
    """
    return restore(read_archive(Location.of(path, storage_options)))
