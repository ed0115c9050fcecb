"""A Zarr array under construction, and the places where one may be put."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from dask_rff.storage.location import Location
from dask_rff.storage.reading import OWN_KEY
from dask_rff.storage.staging import Output, is_free
from dask_rff.utils.arrays import Array, Names, locate


@dataclass(frozen=True)
class ArrayWriter:
    """What tasks write through. Each must cover whole chunks."""

    location: Location

    def write(self, rows: slice, values: Array) -> None:
        with self.location.open("r+") as array:
            if not (kept := _survives(values, array.dtype)).all():
                value, row, _ = locate(values, ~kept)
                raise ValueError(
                    f"Row {rows.start + row} holds {value}, which the array's type "
                    f"({array.dtype}) cannot store. Convert it first, as with astype(float)."
                )
            # With every chunk stored, one that is absent later is known to be lost.
            array.with_config({"write_empty_chunks": True})[rows] = values


def check_array_target(location: Location, overwrite: bool) -> None:
    location.check_writable()
    vacant = is_free(location)
    _check_neighbours(location, vacant)
    if vacant:
        return
    if not overwrite:
        raise FileExistsError(f"{location} exists. Pass overwrite=True to replace it.")
    files, path = location.files()
    if not files.isdir(path) or not _is_array(location):
        raise FileExistsError(f"{location} is not a Zarr array, so it is not overwritten.")


def array_output(location: Location, overwrite: bool) -> Output:
    check = partial(check_array_target, location, overwrite)
    return Output(location, check, unfinished={OWN_KEY: {"complete": False}})


def new_array(
    output: Output,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    chunk_rows: int,
    names: Names,
) -> ArrayWriter:
    """An empty draft. Its attributes reach the output's path only after all of its chunks."""
    zarr.create_array(
        **output.draft.zarr_arguments(),
        shape=shape,
        chunks=(chunk_rows, *(max(1, size) for size in shape[1:])),
        dtype=str if dtype.kind in "OUT" else dtype,
        fill_value=np.nan if dtype.kind == "f" else None,
        compressors=[ZstdCodec(), Crc32cCodec()],
        zarr_format=3,
        attributes={
            OWN_KEY: {"complete": True, "columns": names and list(names), "id": output.token}
        },
    )
    return ArrayWriter(output.draft)


def _is_array(location: Location) -> bool:
    """Whether an array is here, or the mark that stands for an unfinished one."""
    with suppress(FileNotFoundError), location.open() as node:
        return isinstance(node, zarr.Array) or node.attrs.get(OWN_KEY) == {"complete": False}
    return False


def _survives(values: Array, dtype: np.dtype[Any]) -> Array:
    """Which values stay the same when stored. A chunk may not have its array's declared type."""
    if dtype.kind == "T":
        return np.array([isinstance(v, str) for v in values.flat], bool).reshape(values.shape)
    if values.dtype == dtype:
        return np.ones(values.shape, bool)
    with np.errstate(invalid="ignore", over="ignore"):
        stored = values.astype(dtype)
    return (stored == values) | ((stored != stored) & (values != values))


def _check_neighbours(location: Location, vacant: bool) -> None:
    """Refuse a place where other readers would go on using the description of what was there."""
    place = location
    while place.address != place.parent.address:
        place = place.parent
        if (attributes := place.attributes()) is None:
            return
        files, path = place.files()
        described = None if files.exists(f"{path}/.zgroup") else files.cat_file(f"{path}/zarr.json")
        listed = described is None or json.loads(described).get("consolidated_metadata")
        if described is None or "encoding-type" in attributes or (listed and not vacant):
            raise ValueError(
                f"{location} is inside {place}, which is AnnData, format 2 or consolidated, and "
                "whose readers would miss or misread the array. Write a store of its own."
            )
