"""Opening Zarr arrays as lazy Dask arrays whose chunks hold whole rows.

`open_array` is the public function, and every argument that takes the path of an array goes through
it. It also reads what xarray and AnnData store (see `conventions.py`). The other functions find the
stores behind a lazy array, for checkpoints and for writers that must not overwrite their input.
"""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from dask_rff.storage import conventions, files
from dask_rff.storage.absent_chunks import check_chunks
from dask_rff.storage.location import (
    READABLE_FORMATS,
    Location,
    ZarrArray,
    ZarrNode,
    is_zarr_node,
    refuse_pickle,
)
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Matrix, Shape

if TYPE_CHECKING:
    import dask.array as da
    import zarr

# The Zarr attribute in which this library keeps its header on whatever it writes.
HEADER_KEY = "dask_rff"

# One task reads several small stored chunks, up to about this many bytes. A heuristic.
_TARGET_READ_BYTES = 2**22
# One task reads only a part of a shard that has more bytes than this. A heuristic.
_MAX_READ_BYTES = 2**28
# A read of a sparse matrix aims at this multiple of `_TARGET_READ_BYTES`. A heuristic.
_SPARSE_READ_FACTOR = 8
# A float64 value and its int32 column index.
_BYTES_PER_NONZERO = 12
# The number of a group's arrays that an error message lists, to keep it readable.
_MAX_PATHS_LISTED = 50


def open_array(
    path: Any, *, storage_options: dict[str, Any] | None = None, fill_absent_chunks: bool = False
) -> da.Array:
    """Open a stored array as a lazy Dask array of its decoded values.

    Every argument that takes a path opens it this way. No rows are read, unless chunks are absent.
    Those are an error if a few written chunks show that the fill value is not an ordinary value,
    and otherwise give a warning. An unfinished `write_array` is an error.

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
        can_be_listed = location.store is None and not location.is_on_web
        if not (can_be_listed and files.contents(location)):
            raise
    # Something is there, so the problem is its format and not its path.
    raise ValueError(f"There is no Zarr array or group at {location}. {READABLE_FORMATS}")


def open_transposed(location: Location) -> da.Array:
    """Open the transpose of an array that is stored with one column for each sample."""
    return _open(location, by_columns=True).T


def is_stored(data: object) -> bool:
    """Whether this argument refers to stored data: a path, a URL or an open Zarr node."""
    return isinstance(data, str | os.PathLike | Location) or is_zarr_node(data)


def stored_names(path: Any, axis: int = 1) -> list[Any] | None:
    """Return the names that `write_array`, AnnData or xarray stored for an axis of a matrix."""
    location = Location.of(path)
    with location.open() as node:
        if HEADER_KEY in node.attrs:
            return _header_of(node).get("columns") if axis == 1 else None
        names_location = conventions.locate_axis_names(location, node, axis)
    if names_location is None or conventions.holds_times(names_location.attributes() or {}):
        return None
    names = _open(names_location).compute(scheduler="synchronous").tolist()
    return [name.decode() if isinstance(name, bytes) else name for name in names]


# Finding the stores behind a lazy array.


def locations_read_by(array: da.Array) -> list[Location]:
    """Return the stores that a lazy array reads through `open_array` or `da.from_zarr`."""
    locations = map(location_of, _graph_sources(array))
    return [location for location in locations if location is not None]


def location_of(value: object) -> Location | None:
    """Return the location of a value in a Dask graph if it is a stored array, or else None."""
    import zarr

    if isinstance(value, _Reader):
        return value.location
    if isinstance(value, zarr.Array):
        return Location.of(value)
    return None


def check_chunks_behind(array: da.Array) -> None:
    """Check for absent chunks behind an array from `da.from_zarr`, as `open_array` would have."""
    import zarr

    for source in _graph_sources(array):
        if isinstance(source, zarr.Array):
            check_chunks(Location.of(source), source, all_were_written=HEADER_KEY in source.attrs)


def _graph_sources(array: da.Array) -> list[object]:
    """Return the values of the one-key layers of a graph, where `da.from_array` puts its source."""
    from dask.highlevelgraph import MaterializedLayer

    sources = []
    for layer in array.dask.layers.values():
        if isinstance(layer, MaterializedLayer) and len(layer) == 1:
            [entry] = layer.values()
            # Dask may wrap the source in a DataNode, which holds it as `value`.
            sources.append(getattr(entry, "value", entry))
    return sources


# Opening.


def _header_of(node: ZarrNode) -> dict[str, Any]:
    """Return this library's attribute of a node, which is empty if another program wrote it."""
    header: Any = node.attrs.get(HEADER_KEY, {})
    return header


def _open(location: Location, *, by_columns: bool = False, fill_absent: bool = False) -> da.Array:
    """Open an array, or a group that stands for one. `by_columns` makes chunks of whole columns."""
    import zarr

    with location.open() as node:
        header = _header_of(node)
        if header.get("complete") is False:
            raise ValueError(
                f"{location} is incomplete: writing it was interrupted or is still under way. "
                "Write it again, with overwrite=True."
            )
        if isinstance(node, zarr.Group):
            return _open_group(location, node, fill_absent=fill_absent)
        # `write_array` stores every chunk, so in its arrays an absent one is always an error.
        if header or not fill_absent:
            check_chunks(location, node, all_were_written=bool(header))
        raw = _open_dense(location, node, by_columns=by_columns)
        return conventions.decode_cf(raw, node)


def _open_group(location: Location, group: zarr.Group, *, fill_absent: bool) -> da.Array:
    """Open AnnData's sparse matrix, categorical column or nullable column. Refuse other groups."""
    encoding_type = str(group.attrs.get("encoding-type", ""))
    if encoding_type in ("csr_matrix", "csc_matrix"):
        return _open_sparse(location, group, fill_absent=fill_absent)
    if encoding_type == "categorical":
        lazy_categories = _open(location / "categories", fill_absent=fill_absent)
        categories = lazy_categories.compute(scheduler="synchronous")
        codes = _open(location / "codes", fill_absent=fill_absent)
        return conventions.decode_categorical(codes, categories)
    if encoding_type.startswith("nullable-"):
        values = _open(location / "values", fill_absent=fill_absent)
        mask = _open(location / "mask", fill_absent=fill_absent)
        return conventions.decode_nullable(values, mask)

    if _header_of(group):
        raise ValueError(f"{location} is a saved model or summary, not an array. Use load().")
    paths = sorted(conventions.array_paths(group))[:_MAX_PATHS_LISTED]
    raise ValueError(f"{location} is a Zarr group, not an array. Pass one of those in it: {paths}.")


def _open_dense(location: Location, array: ZarrArray, *, by_columns: bool) -> da.Array:
    """Return the stored values, in chunks of whole rows or, `by_columns`, of whole columns."""
    # Variable-length strings are read as objects, and numbers in this machine's byte order.
    dtype = np.dtype(object) if array.dtype.kind == "T" else array.dtype.newbyteorder("=")

    chunks: Shape = ()
    if array.ndim > 0:
        # Whole columns are the whole rows of the array with its axes reversed.
        axes = slice(None, None, -1) if by_columns else slice(None)
        shape = array.shape[axes]
        n_rows = _rows_per_read(
            shape,
            shard_shape=(array.shards or array.chunks)[axes],
            chunk_shape=array.chunks[axes],
            itemsize=dtype.itemsize,
        )
        chunks = (n_rows, *shape[1:])[axes]

    reader = _Reader(location, array.shape, dtype, header=_header_of(array))
    return _to_dask(reader, chunks, meta=np.empty((0,) * array.ndim, dtype))


def _rows_per_read(shape: Shape, *, shard_shape: Shape, chunk_shape: Shape, itemsize: int) -> int:
    """Return the number of rows in a Dask chunk: whole shards if they fit, or else whole chunks."""
    row_bytes = max(1, itemsize * math.prod(shape[1:]))
    for stored_height in (shard_shape[0], chunk_shape[0]):
        stored_bytes = stored_height * row_bytes
        if 0 < stored_bytes <= _MAX_READ_BYTES:
            return stored_height * max(1, _TARGET_READ_BYTES // stored_bytes)
    if chunk_shape[1:] >= shape[1:]:
        # One chunk spans all columns. It must be decoded whole, so a smaller read saves nothing.
        return max(1, chunk_shape[0])
    # Tall, narrow chunks are decoded more than once, rather than all held together.
    return max(1, _MAX_READ_BYTES // row_bytes)


def _open_sparse(location: Location, group: zarr.Group, *, fill_absent: bool) -> da.Array:
    """Return an AnnData CSR or CSC matrix as a Dask array of CSR chunks of whole rows."""
    import zarr

    members = {}
    for name in ("data", "indices", "indptr"):
        member = group[name]
        if not isinstance(member, zarr.Array):
            raise ValueError(f"{location} is damaged: its {name} is a group, not an array.")
        refuse_pickle(member)
        if not fill_absent:
            check_chunks(location / name, member, all_were_written=False)
        members[name] = member

    attributes: dict[str, Any] = dict(group.attrs)
    n_rows, n_columns = attributes["shape"]
    nonzeros = members["data"]
    if attributes["encoding-type"] == "csr_matrix":
        read_bytes = _SPARSE_READ_FACTOR * _TARGET_READ_BYTES
        rows_per_read = read_bytes * n_rows // (_BYTES_PER_NONZERO * nonzeros.size + 1)
    else:
        # Finding any rows of a CSC matrix means reading all of it.
        rows_per_read = n_rows

    reader = _Reader(location, (n_rows, n_columns), nonzeros.dtype, header={}, is_sparse=True)
    meta = scipy.sparse.csr_array((0, 0), dtype=nonzeros.dtype)
    return _to_dask(reader, (max(1, rows_per_read), n_columns), meta=meta)


def _to_dask(reader: _Reader, chunks: Shape, *, meta: Matrix) -> da.Array:
    import dask.array as da

    # name=False gives a random name. A name from the path would make a cluster serve the old chunks
    # of a store that has been rewritten.
    return da.from_array(reader, chunks=chunks, name=False, meta=meta, asarray=False, fancy=False)


@dataclass(frozen=True)
class _Reader:
    """The array-like object that Dask slices. Each slice reopens the store, and checks it."""

    location: Location
    shape: Shape
    dtype: np.dtype[Any]
    # The header that `write_array` gave the array, with an id that is new for every write. It is
    # empty if another program wrote the array.
    header: dict[str, Any]
    is_sparse: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Matrix:
        decoding_error = None
        with self.location.open() as node:
            self._require_unchanged(node)
            try:
                values = self._read(node, index)
            except (ImportError, MemoryError, OSError):
                raise
            except Exception as error:
                # Only the text is kept. Each codec has error types of its own, and a worker cannot
                # pickle them all.
                decoding_error = str(error) or repr(error)

        if self.header:
            # A writer changes the header before it changes any chunk. So an unchanged header after
            # the read shows that no chunk came from another write.
            with self.location.open() as node:
                self._require_unchanged(node)
        if decoding_error is not None:
            raise ValueError(
                f"{self.location} is damaged: a chunk cannot be read ({decoding_error})."
            )
        return values

    def _read(self, node: ZarrNode, index: slice | tuple[slice, ...]) -> Matrix:
        """Read and decode one slice. In an array from `write_array`, every chunk must exist."""
        import zarr
        from zarr.storage import StorePath

        if self.is_sparse:
            return conventions.sparse_rows(node, index)
        assert isinstance(node, zarr.Array)
        if self.header:
            from dask_rff.storage.strict_store import StoreRequiringChunks

            store_path = StorePath(StoreRequiringChunks(node.store), node.path)
            node = zarr.Array(zarr.AsyncArray(node.metadata, store_path))
        return np.asarray(node[index], dtype=self.dtype)

    def _require_unchanged(self, node: ZarrNode) -> None:
        """Raise if a dense array's shape or header differs from when it was first opened."""
        import zarr

        if self.is_sparse:
            return
        if isinstance(node, zarr.Array) and node.shape != self.shape:
            raise ValueError(f"{self.location} has changed shape since it was opened.")
        if not isinstance(node, zarr.Array) or _header_of(node) != self.header:
            raise ValueError(f"{self.location} has been replaced since it was opened.")
