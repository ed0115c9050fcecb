"""Replacing results on a disk or an object store, all of them together or none.

Arrays, tables and saved models are all written in these steps:

1. Start, holding a lock. The writer creates a work folder with an empty file, its ticket. It
   removes the tickets and drafts of all earlier writers of the same location, dead or alive.
2. Write the result in that folder, as a draft. This may take long, and holds no lock.
3. Commit, holding the lock. If the writer still has its ticket, the old result is moved aside, and
   the draft takes its place. If that fails, the old result is moved back.

So of two writers, the one that started later wins. While a Zarr store is absent or half moved, a
placeholder group at its location tells readers that it is incomplete.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal
from uuid import uuid4

from dask_rff.storage import files
from dask_rff.storage.location import WORK_PREFIX, Location
from dask_rff.storage.locking import locked
from dask_rff.storage.reading import HEADER_KEY

# The metadata file of Zarr format 3. It tells readers whether a store is complete, so it is always
# moved in last.
ZARR_METADATA = "zarr.json"

_TICKET = "ticket"
# The relative name by which `files.move` takes a location itself, and not something inside it.
_ITSELF = ""


@dataclass(frozen=True, eq=False)
class Output:
    """One result of one writer: where it goes, and where its draft is written."""

    location: Location
    # Raises if the result may not be written to `location`.
    check: Callable[[], None]
    # For a Zarr store, the attributes of its placeholder group. None for any other file or folder.
    placeholder_attributes: dict[str, Any] | None = None
    # Tells this writer's work folders from those of others.
    token: str = field(default_factory=lambda: uuid4().hex)

    @property
    def draft(self) -> Location:
        """Where the result is to be written."""
        return self._draft_folder / "draft"

    def has_ticket(self) -> bool:
        """Whether this writer has started, and no other has started on its location since."""
        return _TICKET in files.children(self._draft_folder)

    @property
    def _is_zarr(self) -> bool:
        return self.placeholder_attributes is not None

    @property
    def _draft_folder(self) -> Location:
        return self._work_location(f"new-{self.token}")

    @property
    def _backup(self) -> Location:
        """Where the old result is kept during a commit."""
        return self._work_location(f"old-{self.token}") / "previous"

    def _work_location(self, name: str) -> Location:
        """Return the location of a work file: inside a Zarr store, and beside any other result."""
        if self._is_zarr:
            return self.location / f"{WORK_PREFIX}{name}"
        return self.location.parent / f"{WORK_PREFIX}{self.location.name}-{name}"

    def _list_work_folders(self, kind: Literal["new", "old"]) -> list[Location]:
        """Return every writer's folders of drafts ("new") or of backups ("old") for this result."""
        prefix = self._work_location(f"{kind}-")
        pattern = re.compile(re.escape(prefix.name) + "[0-9a-f]{32}")
        names = files.children(prefix.parent)
        return [prefix.parent / name for name in names if pattern.fullmatch(name)]

    def _start(self) -> None:
        """Cancel all earlier writers, and create this one's ticket. The caller holds the lock."""
        for folder in self._list_work_folders("new"):
            # The ticket is removed by itself, since `discard` ignores errors.
            files.remove(folder, [_TICKET])
            files.discard(folder)
        if is_vacant(self.location):
            self._write_placeholder()
        files.put(self._draft_folder / _TICKET, b"")
        if self._replaces_local_file():
            # The draft of a private file must not be readable by others either.
            files.restrict_folder_like(self.location, self._draft_folder)

    def _replaces_local_file(self) -> bool:
        return self.location.is_local and files.is_file(self.location)

    def _write_placeholder(self) -> None:
        """For a Zarr store, make readers refuse whatever is at its location as incomplete."""
        if self._is_zarr:
            attributes = self.placeholder_attributes
            metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
            files.put(self.location / ZARR_METADATA, json.dumps(metadata).encode())

    def _invalidate(self) -> list[str]:
        """Write any placeholder, and return the names of everything else at the location."""
        self._write_placeholder()
        names = self._names_to_move(self.location)
        if self._is_zarr:
            return [name for name in names if name != ZARR_METADATA]
        return names

    def _move_to_backup(self) -> None:
        """Move the old result aside."""
        # The metadata is copied and not moved, since the placeholder overwrites it.
        if self._is_zarr and ZARR_METADATA in files.children(self.location):
            metadata = files.get(self.location / ZARR_METADATA)
            files.put(self._backup / ZARR_METADATA, metadata)
        names = self._invalidate()
        files.move(self.location, self._backup, names)

    def _move_in(self, source: Location) -> None:
        """Move a draft or a backup to the result's location, with any Zarr metadata last."""
        names = self._names_to_move(source)
        files.move(source, self.location, [name for name in names if name != ZARR_METADATA])
        files.move(source, self.location, [name for name in names if name == ZARR_METADATA])

    def _names_to_move(self, source: Location) -> list[str]:
        """Return the relative names that make up the result at `source`."""
        names = files.contents(source)
        # A local folder that holds no work files can be renamed as a whole, in one step.
        if names and source.is_local and not self._is_zarr:
            return [_ITSELF]
        return names


def is_vacant(location: Location) -> bool:
    """Whether writing here replaces nothing: it is empty, or a first write never finished."""
    names = files.contents(location)
    if names != [ZARR_METADATA]:
        return not names
    header = (location.attributes() or {}).get(HEADER_KEY, {})
    if header.get("complete") is not False:
        return False
    # A placeholder with a backup beside it means that a commit was killed, and an old result waits.
    return not any(name.startswith(f"{WORK_PREFIX}old-") for name in files.children(location))


def check_file_target(location: Location, overwrite: bool) -> None:
    """Raise unless a single file may be written at this location."""
    filesystem, path = location.to_fsspec()
    if filesystem.isdir(path):
        raise FileExistsError(f"{location} is a folder, so it is not overwritten with a file.")
    if filesystem.exists(path) and not overwrite:
        raise FileExistsError(f"{location} exists. Pass overwrite=True to replace it.")
    if location.is_local:
        location.check_access()
    else:
        # The probe goes beside the file, since a key below it would make its name a folder.
        location.parent.check_access()


@contextmanager
def replacing(outputs: Sequence[Output]) -> Iterator[None]:
    """Run all three steps. The block writes each output's `draft`, and success commits them all."""
    with drafting(outputs):
        yield
        with committing(outputs):
            _install_drafts(outputs)


@contextmanager
def drafting(outputs: Sequence[Output]) -> Iterator[None]:
    """Check the outputs and take their tickets. Remove the drafts when the block ends."""
    # Checking before locking keeps even a lock file out of a location that is refused.
    for output in outputs:
        output.check()
    try:
        with _locking_all(outputs):
            for output in outputs:
                output.check()
            for output in outputs:
                output._start()
        try:
            yield
        except Exception:
            # If another writer removed the draft, that is the real cause of whatever failed.
            _require_tickets(outputs)
            raise
    finally:
        for output in outputs:
            files.discard(output._draft_folder)


@contextmanager
def committing(outputs: Sequence[Output]) -> Iterator[None]:
    """Hold the locks during the block. Raise FileExistsError if a later writer has started."""
    with _locking_all(outputs):
        _require_tickets(outputs)
        yield
        # On an object store, the lock can expire while its holder is suspended.
        _require_tickets(outputs)


def _install_drafts(outputs: Sequence[Output]) -> None:
    """Replace the old results by the drafts, and remove all backups, even a killed writer's."""
    for output in outputs:
        if output._replaces_local_file():
            files.copy_permissions(output.location, output.draft)

    if len(outputs) == 1 and files.is_file(outputs[0].draft):
        # Moving a single file is atomic, so it needs no backup.
        files.move(outputs[0].draft, outputs[0].location, [_ITSELF])
    else:
        _install_with_backups(outputs)

    for output in outputs:
        for folder in output._list_work_folders("old"):
            files.discard(folder)


def _install_with_backups(outputs: Sequence[Output]) -> None:
    """Move every old result aside before any draft moves in. On any error, move them back.

    In this order, a writer that is killed never leaves an old result next to a new one.
    """
    # An array of Zarr format 2 has no zarr.json. After a rollback the placeholder would hide it.
    without_metadata = [
        output
        for output in outputs
        if output._is_zarr and ZARR_METADATA not in files.children(output.location)
    ]
    partly_installed: list[Output] = []
    try:
        for output in outputs:
            output._move_to_backup()
        for output in outputs:
            partly_installed.append(output)
            output._move_in(output.draft)
    except BaseException:
        # If another writer has taken over, the locations are no longer this one's to restore.
        _require_tickets(outputs)
        for output in partly_installed:
            new_names = output._invalidate()
            files.remove(output.location, new_names)
        for output in outputs:
            output._move_in(output._backup)
            files.discard(output._backup.parent)
        for output in without_metadata:
            files.remove(output.location, [ZARR_METADATA])
        raise


@contextmanager
def _locking_all(outputs: Sequence[Output]) -> Iterator[None]:
    """Hold every output's lock. All writers take them in the same order, so none can deadlock."""
    with ExitStack() as stack:
        for output in sorted(outputs, key=lambda output: output.location.address):
            stack.enter_context(locked(output._work_location("lock")))
        yield


def _require_tickets(outputs: Sequence[Output]) -> None:
    for output in outputs:
        if not output.has_ticket():
            raise FileExistsError(
                f"Another writer started on {output.location} after this one, so this result is "
                "not stored. Give each writer a path of its own."
            ) from None
