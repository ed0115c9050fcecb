"""Decoding the conventions by which xarray and AnnData store data in Zarr. `reading.py` calls this.

xarray follows the CF conventions: attributes of an array give its scale, offset and missing value.
AnnData stores sparse matrices, categoricals and nullable columns as groups of arrays, and names
the kind of each in the attribute "encoding-type".
"""

from __future__ import annotations

import base64
import struct
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from dask_rff.storage.location import Location, ZarrArray, ZarrNode
from dask_rff.utils.arrays import Array, Matrix
from dask_rff.utils.imports import import_extra

if TYPE_CHECKING:
    import dask.array as da
    import zarr

# The CF attributes that change what a stored number means.
_CF_PACKING_KEYS = ("scale_factor", "add_offset", "missing_value", "_FillValue", "_Unsigned")
# The length of eight bytes in base64, which ends in one "=".
_BASE64_FLOAT_LENGTH = 12
# The starts of the encoding types of AnnData's groups that stand for one array. "cs" is CSR or CSC.
_ARRAY_LIKE_ENCODINGS = ("cs", "categorical", "nullable-")


def decode_cf(raw: da.Array, array: ZarrArray) -> da.Array:
    """Apply the scale, offset and missing values in the attributes of `array` to its values, `raw`.

    xarray does the decoding, and is imported only if there is something to decode.
    """
    if raw.dtype.kind not in "iuf":
        return raw
    if holds_times(array.attrs):
        raise ValueError(
            f"{array.store_path} holds times, in units ({array.attrs.get('units')}) that xarray "
            "chooses for each store. Open it with xarray, and convert them to numbers yourself."
        )
    attributes = _packing_attributes(array, raw.dtype)
    if not attributes:
        return raw
    xarray = import_extra("xarray", "xarray", f"An array stored with {' and '.join(attributes)}")
    dimensions = [f"axis{axis}" for axis in range(raw.ndim)]
    dataset = xarray.Dataset({"values": xarray.Variable(dimensions, raw, attributes)})
    return xarray.decode_cf(dataset)["values"].data


def _packing_attributes(array: ZarrArray, dtype: np.dtype[Any]) -> dict[str, Any]:
    """Return the CF attributes that need decoding, in the form that `xarray.decode_cf` takes."""
    attributes: dict[str, Any] = {
        key: array.attrs[key] for key in _CF_PACKING_KEYS if key in array.attrs
    }
    # In Zarr format 2, which has this attribute, xarray keeps _FillValue as Zarr's own fill value.
    if "_ARRAY_DIMENSIONS" in array.attrs and array.fill_value is not None:
        attributes["_FillValue"] = array.fill_value

    fill_value = attributes.get("_FillValue")
    if isinstance(fill_value, str):
        fill_value = _parse_fill_value(fill_value)
        attributes["_FillValue"] = dtype.type(fill_value)
    # NaN marks a missing value already.
    if fill_value is not None and np.isnan(fill_value):
        del attributes["_FillValue"]
    return attributes


def _parse_fill_value(text: str) -> float:
    """Parse a decimal, or the base64 of eight bytes, which is how xarray writes Zarr format 3."""
    if len(text) == _BASE64_FLOAT_LENGTH and text.endswith("="):
        [value] = struct.unpack("<d", base64.b64decode(text))
        return value
    return float(text)


def holds_times(attributes: Mapping[str, object]) -> bool:
    """Whether these are the attributes of xarray's dates ("days since ...") or durations."""
    is_duration = str(attributes.get("dtype")).startswith("timedelta")
    is_date = " since " in str(attributes.get("units"))
    return is_duration or is_date


def sparse_rows(group: object, index: slice | tuple[slice, ...]) -> Matrix:
    """Read a slice of an AnnData sparse matrix, from a Zarr or HDF5 group, as a CSR array."""
    anndata_io = import_extra("anndata.io", "anndata", "A sparse AnnData matrix")
    row_slice, *column_slices = index if isinstance(index, tuple) else (index,)
    dataset = anndata_io.sparse_dataset(group, should_cache_indptr=False)
    rows = scipy.sparse.csr_array(dataset[row_slice])
    all_columns = slice(0, rows.shape[1])
    if all(columns == all_columns for columns in column_slices):
        return rows
    return rows[:, *column_slices]


def decode_categorical(codes: da.Array, categories: Array) -> da.Array:
    """Return the labels of an AnnData categorical column, lazily. Missing ones are masked."""
    return codes.map_blocks(_look_up_labels, categories, meta=np.empty(0, categories.dtype))


def _look_up_labels(codes: Array, categories: Array) -> Array:
    labels = categories[codes]
    # AnnData gives a missing label the code -1.
    is_missing = codes < 0
    return np.ma.masked_array(labels, is_missing) if is_missing.any() else labels


def decode_nullable(values: da.Array, mask: da.Array) -> da.Array:
    """Return an AnnData nullable column as a lazy masked array."""
    import dask.array as da

    return da.ma.masked_array(values, mask.rechunk(values.chunks))


def is_nullable_mask(location: Location, array: ZarrArray) -> bool:
    """Whether this is the mask of a nullable column, which is usually all False, its fill value."""
    return location.name == "mask" and array.dtype == bool


def array_paths(group: zarr.Group, prefix: str = "") -> Iterator[str]:
    """Yield the relative path of everything below a group that `open_array` can open."""
    import zarr

    for name, member in group.members():
        encoding_type = str(member.attrs.get("encoding-type", ""))
        if isinstance(member, zarr.Array) or encoding_type.startswith(_ARRAY_LIKE_ENCODINGS):
            yield prefix + name
        else:
            yield from array_paths(member, f"{prefix}{name}/")


def locate_axis_names(location: Location, node: ZarrNode, axis: int) -> Location | None:
    """Return the array that names the rows (axis 0) or columns (axis 1) of a matrix, if any."""
    if "encoding-type" in node.attrs:
        return _locate_anndata_index(location, axis)
    return _locate_xarray_coordinate(location, node, axis)


def _locate_anndata_index(matrix: Location, axis: int) -> Location | None:
    """Return the index of the `obs` or `var` table that goes with "X" or "layers/<name>"."""
    if matrix.parent.name == "layers":
        root = matrix.parent.parent
    elif matrix.name == "X":
        root = matrix.parent
    else:
        return None
    table = root / ("obs", "var")[axis]
    table_attributes = table.attributes()
    return table / table_attributes["_index"] if table_attributes else None


def _locate_xarray_coordinate(matrix: Location, node: ZarrNode, axis: int) -> Location | None:
    """Return the sibling array that has the name of one of the matrix's two dimensions."""
    # Format 2 keeps the names of dimensions in an attribute, and format 3 in the metadata.
    dimensions: Any = node.attrs.get("_ARRAY_DIMENSIONS")
    if not dimensions:
        dimensions = getattr(node.metadata, "dimension_names", None) or ()
    if len(dimensions) != 2 or not dimensions[axis]:
        return None
    coordinate = matrix.parent / dimensions[axis]
    return coordinate if coordinate.attributes() is not None else None
