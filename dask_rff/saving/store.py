"""The public functions `save` and `load`. docs/format.md describes what they store.

Saving turns an object into a tree of plain values and arrays (`objects.py`), and writes that as a
Zarr group (`storage/archive.py`). Loading reverses this, upgrades the trees of earlier formats
(`storage/migrations.py`), and validates every object that it builds (`checks/`).
"""

from typing import Any

from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

import dask_rff
from dask_rff.saving.checks.base import check_entries, check_layout
from dask_rff.saving.checks.estimators import require_fitted
from dask_rff.saving.objects import from_tree, to_tree
from dask_rff.storage.archive import write_archive
from dask_rff.storage.archive_reader import open_archive
from dask_rff.storage.location import Location
from dask_rff.storage.migrations import up_to_date
from dask_rff.utils import arguments


def save(
    obj: "dask_rff.Gram | BaseEstimator",
    path: Any,
    *,
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Store a `Gram`, a fitted feature map or a fitted estimator as a Zarr group, without pickle.

    `overwrite` replaces an earlier save at `path`, which stays whole if this one fails. `path` may
    be a URL, with `storage_options` for its fsspec file system. Reads no rows. A ridge or NMF
    model is saved with its summary, of 4·D² bytes, so that `partial_fit` can continue. If another
    writer starts on the same path meanwhile, this one raises FileExistsError.

    The store holds no value of a single training row, except for class labels and for rows that
    are landmarks by your choice or in a diffusion model.

    Parameters
    ----------
    obj : Gram, fitted feature map or fitted estimator
    path : path or URL
        A folder, or if it ends in .zip, one file.
    overwrite : bool
        Whether to replace an earlier save at `path`.
    storage_options : dict, optional
        For the URL's fsspec file system.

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
    if not isinstance(obj, BaseEstimator | dask_rff.Gram):
        raise TypeError(
            f"save takes a Gram, a feature map or an estimator, got {type(obj).__name__}. "
            "Arrays need write_array()."
        )
    if isinstance(obj, BaseEstimator):
        check_is_fitted(obj)
    location = Location.of(path, storage_options)
    overwrite = arguments.flag("overwrite", overwrite)

    tree = to_tree(obj)
    if tree is obj:
        raise TypeError(f"A {type(obj).__name__} cannot be saved: it is not of this library.")
    # A trial load, so that a parameter that was made invalid after the fit fails now and not later.
    from_tree(tree, check_layout)
    write_archive(tree, location, overwrite=overwrite)


def load(path: Any, *, storage_options: dict[str, Any] | None = None) -> Any:
    """Return what `save` stored, after verifying its checksums. Loading never runs code.

    A store that is damaged, malformed, incomplete or from a newer release raises a ValueError that
    names it. The whole object is read into memory.

    Parameters
    ----------
    path : path or URL
    storage_options : dict, optional
        For the URL's fsspec file system.

    Returns
    -------
    Gram, feature map or estimator
        Of the class that was saved.

    Examples
    --------
    >>> import tempfile
    >>> from dask_rff import gram, load, save
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(gram([[0.0], [1.0]], ["a", "b"], None), f"{folder}/summary.zarr")
    ...     load(f"{folder}/summary.zarr").n_samples
    2
    """
    location = Location.of(path, storage_options)
    with open_archive(location) as archive:
        # The object is first built with placeholders for its arrays. Checking their shapes there
        # means that a malformed store is refused before it takes any memory.
        skeleton_tree = up_to_date(archive.read_skeleton(), archive.version)
        _require_saveable(from_tree(skeleton_tree, check_layout))

        tree = up_to_date(archive.read_tree(), archive.version)
        return from_tree(tree, check_entries)


def _require_saveable(obj: object) -> None:
    """Raise ValueError unless this is something that `save` takes: a summary or a fitted model."""
    if not isinstance(obj, BaseEstimator) and isinstance(obj, dask_rff.Gram):
        return
    estimator = obj.estimator if isinstance(obj, FrozenEstimator) else obj
    require_fitted("its content", estimator, BaseEstimator)
