"""Writing a tree of plain values and arrays as a Zarr group, with checksums. See docs/format.md."""

import json
import re
import zipfile
from collections.abc import Iterator
from functools import partial
from typing import Any

from dask_rff.storage import files
from dask_rff.storage.location import Location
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
from dask_rff.storage.tree import GENERATION, digest, encode
from dask_rff.utils.arrays import Array

FORMAT_VERSION = 4

_CHUNK_BYTES = 2**25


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


def write_archive(tree: dict[str, Any], location: Location, *, overwrite: bool) -> None:
    """Store the tree so that a reader, at any moment, finds the old or the new one whole."""
    if _is_one_file(location):
        _write_zip(tree, location, overwrite)
    else:
        _write_folder(tree, location, overwrite)


def _is_one_file(location: Location) -> bool:
    return location.name.lower().endswith(".zip")


def _write_zip(tree: dict[str, Any], location: Location, overwrite: bool) -> None:
    output = Output(location, partial(check_file_target, location, overwrite))
    header, arrays = _header_and_arrays(tree, output)
    with replacing([output]):
        system, path = output.draft.files()
        with (
            system.open(path, "wb") as file,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as zipped,
        ):
            for name, content in _members({OWN_KEY: header}, arrays):
                zipped.writestr(name, content)


def _write_folder(tree: dict[str, Any], location: Location, overwrite: bool) -> None:
    """New arrays go beside the old ones, and one write of the group's attributes switches over."""
    unfinished = {OWN_KEY: {"format": FORMAT_VERSION, "complete": False}}
    output = Output(location, partial(check_archive_target, location, overwrite), unfinished)
    header, arrays = _header_and_arrays(tree, output)
    with drafting([output]):
        attributes = (location.attributes() or {}) | {OWN_KEY: header}
        draft = output.draft
        for name, content in _members(attributes, arrays):
            system, path = (draft / name).files()
            with location.reaching():
                system.pipe_file(path, content)
        with committing([output]):
            try:
                files.move(draft, location, [n for n in files.contents(draft) if n != METADATA])
                files.move(draft, location, [METADATA])
            finally:
                if output.has_ticket():
                    _remove_unused_arrays(location)


def _header_and_arrays(
    tree: dict[str, Any], output: Output
) -> tuple[dict[str, Any], dict[str, Array]]:
    generation = f"arrays-{output.token}"
    arrays: dict[str, Array] = {}
    # Only the content has a checksum, so the version is repeated there.
    content = encode(tree | {"format": FORMAT_VERSION}, arrays, generation)
    header = {"format": FORMAT_VERSION, "complete": True, "arrays": generation}
    return header | {"sha256": digest(content), "content": content}, arrays


def _members(attributes: dict[str, Any], arrays: dict[str, Array]) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the bytes of each file of the Zarr group."""
    yield METADATA, _metadata("group", attributes=attributes)
    yield f"{attributes[OWN_KEY]['arrays']}/{METADATA}", _metadata("group")
    for path, flat in arrays.items():
        chunk_size = max(1, min(flat.size, _CHUNK_BYTES // flat.itemsize))
        metadata = _metadata(
            "array",
            shape=[flat.size],
            data_type=flat.dtype.name,
            chunk_grid={"name": "regular", "configuration": {"chunk_shape": [chunk_size]}},
            chunk_key_encoding={"name": "default"},
            fill_value=flat.dtype.type(0).item(),
            codecs=[{"name": "bytes", "configuration": {"endian": "little"}}],
        )
        yield f"{path}/{METADATA}", metadata
        for number, start in enumerate(range(0, flat.size, chunk_size)):
            chunk = flat[start : start + chunk_size].tobytes()
            # Zarr's last chunk is as long as the others.
            yield f"{path}/c/{number}", chunk.ljust(chunk_size * flat.itemsize, b"\0")


def _metadata(node_type: str, **entries: Any) -> bytes:
    return json.dumps({"zarr_format": 3, "node_type": node_type, **entries}).encode()


def _remove_unused_arrays(location: Location) -> None:
    # A write of the attributes that seemed to fail may have gone through, so they are read again.
    with location.open() as group:
        current = group.attrs[OWN_KEY].get("arrays")
    for name in files.children(location):
        if re.fullmatch(GENERATION, name) and name != current:
            files.discard(location / name)
