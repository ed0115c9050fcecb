"""Creating a Zarr array for tasks to fill, and checking where one may be written.

`engine/output.py` uses these for `write_array`. The array is created as a draft, which `staging.py`
moves into place once all its chunks are written.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from dask_rff.storage.location import Location
from dask_rff.storage.reading import HEADER_KEY
from dask_rff.storage.staging import ZARR_METADATA, Output, is_vacant
from dask_rff.utils.arrays import Array, Names, Shape, first_marked_entry

# This library's header on the placeholder group that stands for an array until it is complete.
_PLACEHOLDER_HEADER = {"complete": False}


@dataclass(frozen=True)
class ArrayWriter:
    """A picklable handle through which tasks write rows of an array."""

    location: Location

    def write(self, rows: slice, values: Array) -> None:
        """Store rows, which must cover whole chunks. Raise if the array's type would alter one."""
        with self.location.open("r+") as array:
            assert isinstance(array, zarr.Array)
            is_exact = _is_stored_exactly(values, array.dtype)
            if not is_exact.all():
                value, row, _ = first_marked_entry(values, ~is_exact)
                raise ValueError(
                    f"Row {rows.start + row} holds {value}, which the array's type "
                    f"({array.dtype}) cannot store. Convert it first, as with astype(float)."
                )
            # With every chunk stored, a reader knows that an absent one has been lost.
            array.with_config({"write_empty_chunks": True})[rows] = values


def _is_stored_exactly(values: Array, dtype: np.dtype[Any]) -> Array:
    """Return which values keep their value as `dtype`. A Dask chunk may not have its array's."""
    if dtype.kind == "T":
        is_text = [isinstance(value, str) for value in values.flat]
        return np.array(is_text, bool).reshape(values.shape)
    if values.dtype == dtype:
        return np.ones(values.shape, bool)
    with np.errstate(invalid="ignore", over="ignore"):
        stored = values.astype(dtype)
    # Unlike np.isnan, this test works for every type.
    both_are_nan = (stored != stored) & (values != values)
    return (stored == values) | both_are_nan


def array_output(location: Location, overwrite: bool) -> Output:
    """Return the `Output` through which an array is written to this location."""
    check = partial(check_array_target, location, overwrite)
    return Output(location, check, placeholder_attributes={HEADER_KEY: _PLACEHOLDER_HEADER})


def new_array(
    output: Output, shape: Shape, dtype: np.dtype[Any], chunk_rows: int, names: Names
) -> ArrayWriter:
    """Create an empty array as the output's draft, with checksummed chunks of whole rows.

    `names` are the names of its columns. Its header can say "complete" from the start, since the
    metadata reaches the output's location only after all the chunks.
    """
    header = {
        "complete": True,
        "columns": None if names is None else list(names),
        # Readers compare this to notice that the array was replaced after they opened it.
        "id": output.token,
    }
    # Zarr refuses a chunk of length zero, even along an empty axis.
    row_shape = [max(1, length) for length in shape[1:]]
    is_text = dtype.kind in "OUT"
    zarr.create_array(
        **output.draft.zarr_arguments(),
        shape=shape,
        chunks=(chunk_rows, *row_shape),
        dtype=str if is_text else dtype,
        fill_value=np.nan if dtype.kind == "f" else None,
        compressors=[ZstdCodec(), Crc32cCodec()],
        zarr_format=3,
        attributes={HEADER_KEY: header},
    )
    return ArrayWriter(output.draft)


def check_array_target(location: Location, overwrite: bool) -> None:
    """Raise unless an array may be written here. `overwrite` replaces only another Zarr array."""
    location.check_zarr_target()
    replaces_something = not is_vacant(location)
    _check_enclosing_groups(location, replaces_something=replaces_something)
    if not replaces_something:
        return
    if not overwrite:
        raise FileExistsError(f"{location} exists. Pass overwrite=True to replace it.")
    filesystem, path = location.to_fsspec()
    if not filesystem.isdir(path) or not _is_array_or_placeholder(location):
        raise FileExistsError(f"{location} is not a Zarr array, so it is not overwritten.")


def _is_array_or_placeholder(location: Location) -> bool:
    with suppress(FileNotFoundError), location.open() as node:
        return isinstance(node, zarr.Array) or node.attrs.get(HEADER_KEY) == _PLACEHOLDER_HEADER
    return False


def _check_enclosing_groups(location: Location, *, replaces_something: bool) -> None:
    """Raise if the location lies in a Zarr group whose readers would miss or misread the array."""
    ancestor = location
    while ancestor.address != ancestor.parent.address:
        ancestor = ancestor.parent
        attributes = ancestor.attributes()
        if attributes is None:
            return
        if _would_misread(ancestor, attributes, replaces_something=replaces_something):
            raise ValueError(
                f"{location} is inside {ancestor}, which is AnnData, format 2 or consolidated, and "
                "whose readers would miss or misread the array. Write a store of its own."
            )


def _would_misread(
    group: Location, attributes: dict[str, Any], *, replaces_something: bool
) -> bool:
    """Whether the readers of this group could not take a new array of format 3 inside it.

    A group of format 2 does not see one, and AnnData expects its own attributes on every member.
    Consolidated metadata would go on describing the array that was replaced.
    """
    filesystem, path = group.to_fsspec()
    is_format_2 = filesystem.exists(f"{path}/.zgroup")
    is_anndata = "encoding-type" in attributes
    if is_format_2 or is_anndata:
        return True
    metadata = json.loads(filesystem.cat_file(f"{path}/{ZARR_METADATA}"))
    return replaces_something and bool(metadata.get("consolidated_metadata"))
