"""Writing a saved model or summary, called an archive. `save` calls this; see docs/format.md.

An archive is a Zarr group of format 3, in a folder or in one zip file:

    zarr.json               its header, with the object's tree as JSON (see `tree.py`)
    arrays-<token>/0, 1...  one flat, uncompressed Zarr array for each array in the tree

The tree and each array have a checksum. The files are written directly, and not through Zarr.
"""

import json
import re
import zipfile
from collections.abc import Iterator
from functools import partial
from typing import Any

from dask_rff.storage import files
from dask_rff.storage.location import Location
from dask_rff.storage.reading import HEADER_KEY
from dask_rff.storage.staging import (
    ZARR_METADATA,
    Output,
    check_file_target,
    committing,
    drafting,
    is_vacant,
    replacing,
)
from dask_rff.storage.tree import ARRAY_GROUP_PATTERN, json_checksum, tree_to_json
from dask_rff.utils.arrays import Array

# The version of the saved format that is written. `migrations.py` upgrades the earlier ones.
FORMAT_VERSION = 4

# The largest chunk of an array, which bounds the memory that writing it takes. A heuristic.
_CHUNK_BYTES = 2**25


def check_archive_target(location: Location, overwrite: bool) -> None:
    """Raise unless an archive may be written here. A folder is replaced only if it is one too."""
    if _is_zip_name(location):
        check_file_target(location, overwrite)
        return
    location.check_zarr_target()
    if is_vacant(location):
        return
    if not overwrite:
        raise FileExistsError(f"{location} exists. Pass overwrite=True to replace it.")
    header = (location.attributes() or {}).get(HEADER_KEY, {})
    if "format" not in header:
        raise FileExistsError(
            f"{location} is not a saved model or summary, so it is not overwritten."
        )


def write_archive(tree: dict[str, Any], location: Location, *, overwrite: bool) -> None:
    """Store the tree atomically: at any moment, a reader finds the old or the new one whole."""
    if _is_zip_name(location):
        _write_zip(tree, location, overwrite)
    else:
        _write_folder(tree, location, overwrite)


def _is_zip_name(location: Location) -> bool:
    return location.name.lower().endswith(".zip")


def _write_zip(tree: dict[str, Any], location: Location, overwrite: bool) -> None:
    """Write the zip file as a draft, which one rename then puts in place."""
    output = Output(location, partial(check_file_target, location, overwrite))
    header, arrays = _serialise(tree, output.token)
    with replacing([output]):
        filesystem, path = output.draft.to_fsspec()
        with (
            filesystem.open(path, "wb") as file,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as zip_file,
        ):
            for name, content in _group_files({HEADER_KEY: header}, arrays):
                zip_file.writestr(name, content)


def _write_folder(tree: dict[str, Any], location: Location, overwrite: bool) -> None:
    """Put the new arrays beside the old ones, and switch over by replacing the group's metadata."""
    output = Output(
        location,
        partial(check_archive_target, location, overwrite),
        placeholder_attributes={HEADER_KEY: {"format": FORMAT_VERSION, "complete": False}},
    )
    header, arrays = _serialise(tree, output.token)
    with drafting([output]):
        # Attributes that the user has added to the group are kept.
        attributes = (location.attributes() or {}) | {HEADER_KEY: header}
        draft = output.draft
        for name, content in _group_files(attributes, arrays):
            filesystem, path = (draft / name).to_fsspec()
            with location.explaining_errors():
                filesystem.pipe_file(path, content)

        with committing([output]):
            try:
                array_names = [name for name in files.contents(draft) if name != ZARR_METADATA]
                files.move(draft, location, array_names)
                files.move(draft, location, [ZARR_METADATA])
            finally:
                if output.has_ticket():
                    _remove_unused_arrays(location)


def _remove_unused_arrays(location: Location) -> None:
    """Remove every subgroup of arrays but the one that the header names."""
    # A write of the header that seemed to fail may have gone through, so it is read again.
    with location.open() as group:
        attributes: dict[str, Any] = dict(group.attrs)
    group_in_use = attributes[HEADER_KEY].get("arrays")
    for name in files.children(location):
        if re.fullmatch(ARRAY_GROUP_PATTERN, name) and name != group_in_use:
            files.discard(location / name)


def _serialise(tree: dict[str, Any], token: str) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the archive's header, and its flat arrays by path. `token` is unique to this save."""
    array_group = f"arrays-{token}"
    arrays: dict[str, Array] = {}
    # Only the content has a checksum, so the version is repeated there.
    content = tree_to_json(tree | {"format": FORMAT_VERSION}, arrays, array_group)
    header = {
        "format": FORMAT_VERSION,
        "complete": True,
        "arrays": array_group,
        "sha256": json_checksum(content),
        "content": content,
    }
    return header, arrays


def _group_files(
    attributes: dict[str, Any], arrays: dict[str, Array]
) -> Iterator[tuple[str, bytes]]:
    """Yield the relative name and the bytes of each file of the archive."""
    yield ZARR_METADATA, _zarr_metadata("group", attributes=attributes)
    array_group = attributes[HEADER_KEY]["arrays"]
    yield f"{array_group}/{ZARR_METADATA}", _zarr_metadata("group")
    for path, flat in arrays.items():
        yield from _array_files(path, flat)


def _array_files(path: str, flat: Array) -> Iterator[tuple[str, bytes]]:
    """Yield the metadata and then the chunks of a one-dimensional, uncompressed Zarr array."""
    chunk_length = max(1, min(flat.size, _CHUNK_BYTES // flat.itemsize))
    metadata = _zarr_metadata(
        "array",
        shape=[flat.size],
        data_type=flat.dtype.name,
        chunk_grid={"name": "regular", "configuration": {"chunk_shape": [chunk_length]}},
        chunk_key_encoding={"name": "default"},
        fill_value=flat.dtype.type(0).item(),
        codecs=[{"name": "bytes", "configuration": {"endian": "little"}}],
    )
    yield f"{path}/{ZARR_METADATA}", metadata
    for number, start in enumerate(range(0, flat.size, chunk_length)):
        chunk = flat[start : start + chunk_length].tobytes()
        # In Zarr, the last chunk is padded to the length of the others.
        yield f"{path}/c/{number}", chunk.ljust(chunk_length * flat.itemsize, b"\0")


def _zarr_metadata(node_type: str, **entries: object) -> bytes:
    return json.dumps({"zarr_format": 3, "node_type": node_type, **entries}).encode()
