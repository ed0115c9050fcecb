"""Saving and loading: objects as trees of plain values."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from dask_rff.fit.summary import Gram
from dask_rff.storage.archive import read_archive, write_archive
from dask_rff.storage.location import Location
from dask_rff.storage.migrations import up_to_date
from dask_rff.utils import arguments
from dask_rff.utils.arrays import dense
from dask_rff.utils.saved import CLASSES, saved_as, saved_fields

saved_as("FrozenEstimator")(FrozenEstimator)

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def save(
    obj: Any, path: Any, *, overwrite: bool = False, storage_options: dict[str, Any] | None = None
) -> None:
    """Store a `Gram`, a fitted feature map or a fitted estimator as a Zarr group, without pickle.

    `overwrite` replaces an earlier save at `path`, which stays whole if this one fails. `path` may
    be a URL, with `storage_options` for its fsspec file system. Reads no rows. A ridge or NMF
    model is saved with its summary, of 4·D² bytes, so that `partial_fit` can go on. If another
    writer starts on the same path meanwhile, this one raises FileExistsError.

    Parameters
    ----------
    obj : Gram, fitted feature map or fitted estimator
    path : path or URL
        A folder, or if it ends in .zip, one file.
    overwrite : bool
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
    if not isinstance(obj, Gram | BaseEstimator):
        raise TypeError(
            f"save takes a Gram, a feature map or an estimator, got {type(obj).__name__}. "
            "Arrays need write_array()."
        )
    if not isinstance(obj, Gram):
        check_is_fitted(obj)
    location, overwrite = Location.of(path, storage_options), arguments.flag("overwrite", overwrite)
    write_archive(describe(obj, {}), location, overwrite=overwrite)


def load(path: Any, *, storage_options: dict[str, Any] | None = None) -> Any:
    """What `save` stored, after its checksums are verified. Loading never runs code.

    A damaged or incomplete store, or one from a newer release, raises ValueError. The whole object
    is read into memory.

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
    version, tree = read_archive(Location.of(path, storage_options))
    return restore(up_to_date(tree, version))


def describe(value: Any, seen: dict[int, dict[str, Any]]) -> Any:
    """Return the value as a tree of plain values and arrays, in which every object has a "kind".

    An object that has been `seen` is described once, and then referred to by its "id".
    """
    each = partial(describe, seen=seen)
    if kind := next((kind for kind, cls in CLASSES.items() if cls is type(value)), None):
        if id(value) in seen:
            number = seen[id(value)]["node"].setdefault("id", seen[id(value)]["number"])
            return {"kind": "same", "as": number}
        node: dict[str, Any] = {"kind": kind}
        # The value is kept too, so that no other object takes its id.
        seen[id(value)] = {"node": node, "number": len(seen), "value": value}
        held = {k: v for k, v in saved_fields(type(value)).items() if hasattr(value, v)}
        node["fields"] = {name: each(getattr(value, own)) for name, own in held.items()}
        if isinstance(value, BaseEstimator):
            node["params"] = {k: each(v) for k, v in value.get_params(deep=False).items()}
        return node
    if isinstance(value, dict):
        # As pairs, since the order of a JSON object's keys is not to be relied on.
        return {"kind": "dict", "items": [[key, each(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple | range):
        return (tuple if isinstance(value, tuple) else list)(map(each, value))
    if isinstance(value, np.random.RandomState):
        return {"kind": "RandomState", "state": each(value.get_state(legacy=False))}
    if isinstance(value, np.random.Generator):
        return {"kind": "Generator", "state": each(value.bit_generator.state)}
    if hasattr(value, "shape") and not isinstance(value, np.generic):
        return _describe_array(dense(value) if scipy.sparse.issparse(value) else value)
    return value


def restore(tree: Any) -> Any:
    """Return the object of a tree. Nodes that are the same, or are referred to, become one."""
    numbered, built = {node["id"]: node for node in _nodes(tree) if "id" in node}, dict[int, Any]()

    def each(tree: Any) -> Any:
        if isinstance(tree, list | tuple):
            return type(tree)(map(each, tree))
        if not isinstance(tree, dict):
            return tree
        node = numbered[tree["as"]] if tree["kind"] == "same" else tree
        if id(node) not in built:
            built[id(node)] = _restore_node(node, each)
        return built[id(node)]

    return each(tree)


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict) and "fields" in tree:
        yield tree
    for item in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(item, dict | list | tuple):
            yield from _nodes(item)


def _restore_node(tree: dict[str, Any], restore: Callable[[Any], Any]) -> Any:
    kind = tree["kind"]
    if kind in CLASSES:
        return _restore_object(CLASSES[kind], tree, restore)
    if kind == "dict":
        return {key: restore(item) for key, item in tree["items"]}
    if kind == "masked":
        return np.ma.masked_array(restore(tree["data"]), tree["mask"])
    if kind in ("objects", "text"):
        return np.array(tree["items"], dtype=object if kind == "objects" else None)
    if kind in ("RandomState", "Generator"):
        return _restore_generator(kind, restore(tree["state"]))
    raise ValueError(f"The store holds a {kind!r}, which this release does not know. Upgrade it.")


def _describe_array(value: Any) -> Any:
    if np.ma.isMaskedArray(value):
        data = value.filled(0) if value.dtype != object else value.data
        return {"kind": "masked", "data": _describe_array(data), "mask": np.ma.getmaskarray(value)}
    array = np.asarray(value)
    if array.dtype.kind in "biuf":
        return array
    return {"kind": "text" if array.dtype.kind in "US" else "objects", "items": array.tolist()}


def _restore_object(cls: Any, tree: dict[str, Any], restore: Callable[[Any], Any]) -> Any:
    fields, stored = saved_fields(cls), tree["fields"]
    if not issubclass(cls, BaseEstimator):
        return cls(*(restore(stored[name]) for name in fields))
    estimator = cls(**{name: restore(value) for name, value in tree["params"].items()})
    for name, attribute in fields.items():
        if name in stored:
            setattr(estimator, attribute, restore(stored[name]))
    return estimator


def _restore_generator(kind: str, state: dict[str, Any]) -> Any:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise ValueError(f"The store names an unknown generator, {state['bit_generator']!r}.")
    bits = getattr(np.random, state["bit_generator"])()
    if kind == "Generator":
        bits.state = state
        return np.random.Generator(bits)
    legacy = np.random.RandomState(bits)
    legacy.set_state(state)
    return legacy
