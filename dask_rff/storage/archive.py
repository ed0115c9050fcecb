"""A tree of plain values and arrays as a Zarr group, with checksums. See docs/format.md."""

import hashlib
import json
import math
import re
import tempfile
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from dask_rff.storage import files
from dask_rff.storage.location import WORK_PREFIX, Location, refuse_pickle
from dask_rff.storage.reading import OWN_KEY
from dask_rff.storage.staging import (
    METADATA,
    Output,
    check_file_target,
    committing,
    drafting,
    is_free,
    replacing,
)
from dask_rff.utils.arrays import Array

FORMAT_VERSION = 3

_CHUNK_BYTES = 2**25
_GENERATION = re.compile("arrays-[0-9a-f]{32}")


def check_archive_target(location: Location, overwrite: bool) -> None:
    if _is_one_file(location):
        check_file_target(location, overwrite)
        return
    location.check_writable()
    if is_free(location):
        return
    if not overwrite:
        raise FileExistsError(f"{location} exists. Pass overwrite=True to replace it.")
    if "format" not in (location.attributes() or {}).get(OWN_KEY, {}):
        raise FileExistsError(
            f"{location} is not a saved model or summary, so it is not overwritten."
        )


def write_archive(tree: Any, location: Location, *, overwrite: bool) -> None:
    """New arrays go beside the old ones, and one write of the group's attributes switches over."""
    if _is_one_file(location):
        _write_zip(tree, location, overwrite)
        return
    unfinished = {OWN_KEY: {"format": FORMAT_VERSION, "complete": False}}
    output = Output(location, partial(check_archive_target, location, overwrite), unfinished)
    arrays: dict[str, Array] = {}
    generation = f"arrays-{output.token}"
    content = _encode(tree, arrays, generation)
    header = {"format": FORMAT_VERSION, "complete": True, "arrays": generation}
    header |= {"sha256": _digest(content), "content": content}
    with drafting([output]):
        attributes, draft = (location.attributes() or {}) | {OWN_KEY: header}, output.draft
        group = zarr.create_group(**draft.zarr_arguments(), zarr_format=3, attributes=attributes)
        for name, array in arrays.items():
            chunks = (max(1, min(array.size, _CHUNK_BYTES // array.itemsize)),)
            config: Any = {"write_empty_chunks": True}
            group.create_array(name, data=array, chunks=chunks, compressors=None, config=config)
        with committing([output]):
            try:
                files.move(draft, location, [n for n in files.contents(draft) if n != METADATA])
                files.move(draft, location, [METADATA])
            finally:
                if output.has_ticket():
                    _remove_unused_arrays(location)


def _is_one_file(location: Location) -> bool:
    return location.name.lower().endswith(".zip")


def _write_zip(tree: Any, location: Location, overwrite: bool) -> None:
    output = Output(location, partial(check_file_target, location, overwrite))
    with replacing([output]), tempfile.TemporaryDirectory(prefix="dask-rff-") as folder:
        write_archive(tree, Location.of(root := Path(folder, "group")), overwrite=False)
        system, path = output.draft.files()
        with (
            system.open(path, "wb") as file,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as zipped,
        ):
            for name in Location.of(root).listing():
                if not name.startswith(WORK_PREFIX):
                    zipped.write(root / name, name)


def read_archive(location: Location) -> tuple[int, Any]:
    """Return the format version and the tree that were stored."""
    with location.open() as group:
        header = group.attrs.get(OWN_KEY, {})
        if not isinstance(header.get("format"), int):
            raise ValueError(
                f"{location} is not a saved model or summary. Arrays need open_array()."
            )
        if header["format"] > FORMAT_VERSION:
            raise ValueError(
                f"{location} has format version {header['format']}, from a newer release; this one "
                f"reads up to {FORMAT_VERSION}. Upgrade dask-rff."
            )
        if not header.get("complete"):
            raise ValueError(f"{location} is incomplete: saving it was interrupted. Save it again.")
        if _digest(header.get("content")) != header.get("sha256"):
            raise _damaged(location, "its description does not match its checksum")
        try:
            return header["format"], _decode(header["content"], group, location)
        except ValueError:
            if (location.attributes() or {}).get(OWN_KEY) == header:
                raise
        raise ValueError(f"{location} was replaced while it was being loaded. Load it again.")


def _remove_unused_arrays(location: Location) -> None:
    # A write of the attributes that seemed to fail may have gone through, so they are read again.
    with location.open() as group:
        current = group.attrs[OWN_KEY].get("arrays")
    for name in files.children(location):
        if _GENERATION.fullmatch(name) and name != current:
            files.discard(location / name)


def _encode(value: Any, arrays: dict[str, Array], generation: str) -> Any:
    """JSON for a value. Whatever JSON lacks is an object with one key that names its type."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        # BLAS may round differently for another order in memory.
        order: Any = "F" if value.flags.f_contiguous and not value.flags.c_contiguous else "C"
        flat = value.ravel(order).astype(value.dtype.newbyteorder("<"), copy=False)
        arrays[name := f"{generation}/{len(arrays)}"] = flat
        layout = {"shape": list(value.shape), "order": order, "dtype": flat.dtype.str}
        return {"array": {"path": name, **layout, "sha256": hashlib.sha256(flat.data).hexdigest()}}
    if isinstance(value, list):
        return [_encode(item, arrays, generation) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value), arrays, generation)}
    if isinstance(value, dict):
        return {"map": {key: _encode(item, arrays, generation) for key, item in value.items()}}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"A value of type {type(value).__name__} cannot be saved: {value!r}.")


def _decode(value: Any, group: Any, location: Location) -> Any:
    if isinstance(value, list):
        return [_decode(item, group, location) for item in value]
    match value:
        case {"array": description}:
            return _read_array(description, group, location)
        case {"tuple": items}:
            return tuple(_decode(items, group, location))
        case {"map": entries}:
            return {key: _decode(item, group, location) for key, item in entries.items()}
        case {"bytes": text}:
            return bytes.fromhex(text)
        case {"float": text}:
            return float(text)
    return value


def _read_array(description: dict[str, Any], group: Any, location: Location) -> Array:
    name, shape = description["path"], description["shape"]
    try:
        stored = group[name]
        refuse_pickle(stored)
        fits = stored.shape == (math.prod(shape),) and stored.dtype == description["dtype"]
        flat = stored[:] if fits else None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(location, f"{name} cannot be read ({error})") from error
    if flat is None or hashlib.sha256(flat.data).hexdigest() != description["sha256"]:
        raise _damaged(location, f"{name} does not match its checksum")
    return flat.reshape(shape, order=description["order"])


def _digest(content: Any) -> str:
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _damaged(location: Location, problem: str) -> ValueError:
    return ValueError(f"{location} is damaged: {problem}. Copy it again, or restore a backup.")
