"""Stored arrays as lazy Dask arrays whose chunks hold whole rows."""

import math
import os
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
import zarr
from dask.highlevelgraph import MaterializedLayer
from zarr.storage import StorePath, WrapperStore

from dask_rff.storage import conventions, files
from dask_rff.storage.absent_chunks import check_chunks
from dask_rff.storage.location import READABLE_FORMATS, Location, refuse_pickle
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Matrix, Shape

# The attribute under which this library describes what it has written.
OWN_KEY = "dask_rff"

# One task reads several small stored chunks, and only a part of a very large shard.
_SMALLEST_READ = 2**22
_LARGEST_READ = 2**28


@dataclass(frozen=True)
class _Reader:
    """What Dask slices."""

    location: Location
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    sparse: bool = False
    # What `write_array` noted on the array, which includes an id that is new with every write.
    own: dict[str, Any] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Any) -> Matrix:
        with self.location.open() as node:
            self._require_unchanged(node)
            try:
                values, problem = self._read(node, index), None
            except (ImportError, MemoryError, OSError):
                raise
            except Exception as error:
                # Each codec has errors of its own, and not all of them can be sent by a worker.
                values, problem = None, str(error) or repr(error)
        if self.own:
            # A writer changes the attributes before it changes any chunk.
            with self.location.open() as node:
                self._require_unchanged(node)
        if problem:
            raise ValueError(f"{self.location} is damaged: a chunk cannot be read ({problem}).")
        return values

    def _read(self, node: Any, index: Any) -> Matrix:
        if self.sparse:
            return conventions.sparse_rows(node, index)
        if self.own:
            place = StorePath(_WithEveryChunk(node.store), node.path)
            node = zarr.Array(zarr.AsyncArray(node.metadata, place))
        return np.asarray(node[index], dtype=self.dtype)

    def _require_unchanged(self, node: Any) -> None:
        if self.sparse:
            return
        if isinstance(node, zarr.Array) and node.shape != self.shape:
            raise ValueError(f"{self.location} has changed shape since it was opened.")
        if not isinstance(node, zarr.Array) or node.attrs.get(OWN_KEY) != self.own:
            raise ValueError(f"{self.location} has been replaced since it was opened.")


class _WithEveryChunk(WrapperStore[Any]):
    """A store in which an absent chunk is an error. Zarr would give the fill value for it."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if (chunk := await super().get(key, prototype, byte_range)) is None:
            raise ValueError(f"{key} is gone")
        return chunk


def is_stored(data: Any) -> bool:
    return isinstance(data, str | os.PathLike | Location | zarr.Array | zarr.Group)


def open_array(
    path: Any, *, storage_options: dict[str, Any] | None = None, fill_absent_chunks: bool = False
) -> da.Array:
    """A stored array as a lazy Dask array of its decoded values.

    Every argument that takes a path opens it this way. No rows are read, unless chunks are absent.
    Those are an error if a few written chunks show that the fill value is no ordinary value, and
    otherwise give a warning. An unfinished `write_array` is an error.

    Parameters
    ----------
    path : path, URL, or an open Zarr array
        Zarr format 2 or 3, perhaps zipped, as in "data.zip/X". Also a variable that xarray wrote
        (extra `xarray` if it is packed), or an AnnData store's "X", "layers/<name>" or
        "obs/<column>" (extra `anndata` if it is sparse).
    storage_options : dict, optional
        For the URL's fsspec file system, such as credentials or an endpoint.
    fill_absent_chunks : bool
        Take absent chunks to hold the fill value, without a check or a warning.

    Returns
    -------
    Dask array

    Examples
    --------
    >>> import tempfile
    >>> from dask_rff import open_array, write_array
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_array(["cat", "dog"], f"{folder}/labels.zarr")
    ...     open_array(f"{folder}/labels.zarr").compute().tolist()
    ['cat', 'dog']
    """
    location = Location.of(path, storage_options)
    if location.name.lower().endswith((".parquet", ".csv")):
        raise ValueError(f"{location} is a table, not a Zarr array. Open it with open_table.")
    fill_absent = arguments.flag("fill_absent_chunks", fill_absent_chunks)
    try:
        return _open(location, fill_absent=fill_absent)
    except FileNotFoundError:
        if location.store is not None or location.is_on_web or not files.contents(location):
            raise
    raise ValueError(f"There is no Zarr array or group at {location}. {READABLE_FORMATS}")


def locations_read_by(array: da.Array) -> list[Location]:
    """The stores behind a lazy array, of those opened by `open_array` or `da.from_zarr`."""
    return [place for place in map(location_of, _held_by(array)) if place is not None]


def check_chunks_behind(array: da.Array) -> None:
    """Check the stores behind an array from `da.from_zarr` as `open_array` checks its own."""
    for stored in _held_by(array):
        if isinstance(stored, zarr.Array):
            check_chunks(Location.of(stored), stored, all_were_written=OWN_KEY in stored.attrs)


def _held_by(array: da.Array) -> list[Any]:
    layers = (layer for layer in array.dask.layers.values() if isinstance(layer, MaterializedLayer))
    held = (value for layer in layers if len(layer) == 1 for value in layer.values())
    return [getattr(value, "value", value) for value in held]


def location_of(value: Any) -> Location | None:
    """The store, if this value in a Dask graph is one that tasks slice."""
    if isinstance(value, _Reader):
        return value.location
    return Location.of(value) if isinstance(value, zarr.Array) else None


def open_transposed(location: Location) -> da.Array:
    """An array that is stored with a column for each sample, read a few columns at a time."""
    return _open(location, by_columns=True).T


def stored_names(path: Any, axis: int = 1) -> list[Any] | None:
    """The names that `write_array`, AnnData or xarray keeps for this axis of a matrix."""
    location = Location.of(path)
    with location.open() as node:
        if OWN_KEY in node.attrs:
            return node.attrs[OWN_KEY].get("columns") if axis == 1 else None
        place = conventions.place_of_names(location, node, axis)
    if place is None or conventions.holds_times(place.attributes() or {}):
        return None
    names = _open(place).compute(scheduler="synchronous").tolist()
    return [name.decode() if isinstance(name, bytes) else name for name in names]


def _open(location: Location, *, by_columns: bool = False, fill_absent: bool = False) -> da.Array:
    open_member = partial(_open, fill_absent=fill_absent)
    with location.open() as node:
        own = node.attrs.get(OWN_KEY, {})
        if own.get("complete") is False:
            raise ValueError(
                f"{location} is incomplete: writing it was interrupted or is still under way. "
                "Write it again, with overwrite=True."
            )
        if isinstance(node, zarr.Array):
            if own or not fill_absent:
                check_chunks(location, node, all_were_written=bool(own))
            return conventions.unpacked(_dense(location, node, by_columns), node)
        kind = node.attrs.get("encoding-type", "")
        if kind in ("csr_matrix", "csc_matrix"):
            return _sparse(location, node, fill_absent)
        if kind == "categorical":
            categories = open_member(location / "categories").compute(scheduler="synchronous")
            return conventions.categorical(open_member(location / "codes"), categories)
        if kind.startswith("nullable-"):
            values, mask = open_member(location / "values"), open_member(location / "mask")
            return conventions.nullable(values, mask)
        if own:
            raise ValueError(f"{location} is a saved model or summary, not an array. Use load().")
        raise ValueError(
            f"{location} is a Zarr group, not an array. Pass one of those in it: "
            f"{sorted(conventions.arrays_in(node))[:50]}."
        )


def _dense(location: Location, array: Any, by_columns: bool) -> da.Array:
    dtype = np.dtype(object) if array.dtype.kind == "T" else array.dtype.newbyteorder("=")
    order = slice(None, None, -1 if by_columns else 1)
    shape, shards = array.shape[order], (array.shards or array.chunks)[order]
    rows = _rows_per_read(shape, shards, array.chunks[order], dtype.itemsize) if shape else 0
    chunks = (rows, *shape[1:])[order] if shape else ()
    reader = _Reader(location, array.shape, dtype, own=array.attrs.get(OWN_KEY))
    return _lazy(reader, chunks, np.empty((0,) * array.ndim, dtype))


def _sparse(location: Location, group: Any, fill_absent: bool) -> da.Array:
    for name in ("data", "indices", "indptr"):
        refuse_pickle(group[name])
        if not fill_absent:
            check_chunks(location / name, group[name], all_were_written=False)
    shape, data = tuple(group.attrs["shape"]), group["data"]
    # Finding any rows of a CSC matrix means reading all of it.
    by_rows = group.attrs["encoding-type"] == "csr_matrix"
    rows = 8 * _SMALLEST_READ * shape[0] // (12 * data.size + 1) if by_rows else shape[0]
    reader = _Reader(location, shape, data.dtype, sparse=True)
    return _lazy(reader, (max(1, rows), shape[1]), scipy.sparse.csr_array((0, 0), dtype=data.dtype))


def _lazy(reader: _Reader, chunks: tuple[int, ...], meta: Matrix) -> da.Array:
    # Dask would otherwise name the array by its path, and serve old chunks of a rewritten store.
    return da.from_array(reader, chunks=chunks, name=False, meta=meta, asarray=False, fancy=False)


def _rows_per_read(shape: Shape, shards: Shape, chunks: Shape, itemsize: int) -> int:
    row_bytes = max(1, itemsize * math.prod(shape[1:]))
    for stored in (shards, chunks):
        if 0 < stored[0] * row_bytes <= _LARGEST_READ:
            return stored[0] * max(1, _SMALLEST_READ // (stored[0] * row_bytes))
    if chunks[1:] >= shape[1:]:
        return max(1, chunks[0])
    # Tall, narrow chunks are decoded more than once, rather than all held together.
    return max(1, _LARGEST_READ // row_bytes)
