"""How xarray and AnnData lay their data out in Zarr."""

import base64
import struct
from collections.abc import Iterator
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
import zarr

from dask_rff.storage.location import Location
from dask_rff.utils.arrays import Array, Matrix
from dask_rff.utils.extras import import_extra

_PACKING = ("scale_factor", "add_offset", "missing_value", "_FillValue", "_Unsigned")


def unpacked(raw: da.Array, array: Any) -> da.Array:
    """The values that scale factors and fill values stand for."""
    if raw.dtype.kind not in "iuf":
        return raw
    if holds_times(array.attrs):
        raise ValueError(
            f"{array.store_path} holds times, in units ({array.attrs.get('units')}) that xarray "
            "chooses for each store. Open it with xarray, and convert them to numbers yourself."
        )
    attributes = {key: array.attrs[key] for key in _PACKING if key in array.attrs}
    if "_ARRAY_DIMENSIONS" in array.attrs and array.fill_value is not None:
        attributes["_FillValue"] = array.fill_value
    fill = attributes.get("_FillValue")
    if isinstance(fill, str):
        # In format 3, xarray writes a float as the base64 of its eight bytes.
        packed = len(fill) == 12 and fill.endswith("=")
        fill = struct.unpack("<d", base64.b64decode(fill))[0] if packed else float(fill)
        attributes["_FillValue"] = raw.dtype.type(fill)
    if fill is not None and np.isnan(fill):
        del attributes["_FillValue"]
    if not attributes:
        return raw
    xarray = import_extra("xarray", "xarray", f"An array stored with {' and '.join(attributes)}")
    variable = xarray.Variable([f"axis{axis}" for axis in range(raw.ndim)], raw, attributes)
    return xarray.decode_cf(xarray.Dataset({"values": variable}))["values"].data


def holds_times(attributes: Any) -> bool:
    is_duration = str(attributes.get("dtype")).startswith("timedelta")
    return is_duration or " since " in str(attributes.get("units"))


def sparse_rows(group: Any, index: Any) -> Matrix:
    io = import_extra("anndata.io", "anndata", "A sparse AnnData matrix")
    rows, *rest = index if isinstance(index, tuple) else (index,)
    matrix = scipy.sparse.csr_array(io.sparse_dataset(group, should_cache_indptr=False)[rows])
    return matrix if all(part == slice(0, matrix.shape[1]) for part in rest) else matrix[:, *rest]


def categorical(codes: da.Array, categories: Array) -> da.Array:
    return codes.map_blocks(_decode, categories, meta=np.empty(0, categories.dtype))


def nullable(values: da.Array, mask: da.Array) -> da.Array:
    return da.ma.masked_array(values, mask.rechunk(values.chunks))


def is_often_empty(location: Location, array: Any) -> bool:
    """Whether this is the mask of a nullable column, which as a rule holds only its fill value."""
    return location.name == "mask" and array.dtype == bool


def arrays_in(group: Any, prefix: str = "") -> Iterator[str]:
    for name, member in group.members():
        kind = member.attrs.get("encoding-type", "")
        if isinstance(member, zarr.Array) or kind.startswith(("cs", "categorical", "nullable-")):
            yield prefix + name
        else:
            yield from arrays_in(member, f"{prefix}{name}/")


def place_of_names(location: Location, node: Any, axis: int) -> Location | None:
    """Where the names along one axis of a matrix are kept, if they are."""
    if "encoding-type" in node.attrs:
        frame, is_layer = ("obs", "var")[axis], location.parent.name == "layers"
        owner = location.parent.parent if is_layer else location.parent
        table = (owner / frame).attributes() if is_layer or location.name == "X" else None
        return owner / frame / table["_index"] if table else None
    dimensions = node.attrs.get("_ARRAY_DIMENSIONS") or getattr(
        node.metadata, "dimension_names", ()
    )
    if len(dimensions or ()) != 2 or not dimensions[axis]:
        return None
    place = location.parent / dimensions[axis]
    return place if place.attributes() is not None else None


def _decode(codes: Array, categories: Array) -> Array:
    labels = categories[codes]
    # AnnData marks a missing label with -1.
    return np.ma.masked_array(labels, codes < 0) if (codes < 0).any() else labels
