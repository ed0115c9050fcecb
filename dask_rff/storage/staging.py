"""Results that are written out of sight and then put in place, all together or not at all.

A writer starts by taking a ticket, which cancels that of any earlier writer, dead or alive. It
writes in a folder of its own, and commits only if it still has the ticket. Both steps hold a lock.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from dask_rff.storage import files
from dask_rff.storage.location import WORK_PREFIX, Location
from dask_rff.storage.locking import locked
from dask_rff.storage.reading import OWN_KEY

# The file that tells readers whether a Zarr store is complete. It is always moved last.
METADATA = "zarr.json"

_TICKET = "ticket"


@dataclass(frozen=True, eq=False)
class Output:
    """One result of one writer.

    `check` raises if the result may not go to `location`. A Zarr store gives `unfinished`, the
    attributes that stand at `location` while no whole store does, and keeps its work files inside
    its own folder. Any other file or folder keeps them beside itself.
    """

    location: Location
    check: Callable[[], None]
    unfinished: dict[str, Any] | None = None
    token: str = field(default_factory=lambda: uuid4().hex)

    @property
    def draft(self) -> Location:
        """Where the result is to be written."""
        return self._work(f"new-{self.token}") / "draft"

    def has_ticket(self) -> bool:
        return _TICKET in files.children(self.draft.parent)

    @property
    def _previous(self) -> Location:
        return self._work(f"old-{self.token}") / "previous"

    def _work(self, name: str) -> Location:
        if self.unfinished is None:
            return self.location.parent / f"{WORK_PREFIX}{self.location.name}-{name}"
        return self.location / f"{WORK_PREFIX}{name}"

    def _folders(self, kind: str) -> list[Location]:
        """The work folders of every writer that hold "new" results, or else "old" ones."""
        stem = self._work(f"{kind}-")
        pattern = re.compile(re.escape(stem.name) + "[0-9a-f]{32}")
        return [stem.parent / n for n in files.children(stem.parent) if pattern.fullmatch(n)]

    def _start(self) -> None:
        for folder in self._folders("new"):
            files.remove(folder, [_TICKET])
            files.discard(folder)
        if is_free(self.location):
            self._mark_unfinished()
        files.put(self.draft.parent / _TICKET, b"")
        if self._replaces_local_file():
            files.hide_like(self.location, self.draft.parent)

    def _replaces_local_file(self) -> bool:
        return self.location.is_local and files.is_file(self.location)

    def _mark_unfinished(self) -> None:
        if self.unfinished is not None:
            group = {"zarr_format": 3, "node_type": "group", "attributes": self.unfinished}
            files.put(self.location / METADATA, json.dumps(group).encode())

    def _withdraw(self) -> list[str]:
        """Stop readers from accepting what is here, and return the names that remain to go."""
        self._mark_unfinished()
        return [n for n in self._names(self.location) if n != METADATA or not self.unfinished]

    def _set_aside(self) -> None:
        if self.unfinished and METADATA in files.children(self.location):
            files.put(self._previous / METADATA, files.get(self.location / METADATA))
        files.move(self.location, self._previous, self._withdraw())

    def _move_in(self, source: Location) -> None:
        names = self._names(source)
        files.move(source, self.location, [name for name in names if name != METADATA])
        files.move(source, self.location, [name for name in names if name == METADATA])

    def _names(self, place: Location) -> list[str]:
        names = files.contents(place)
        # With the work files outside it, a folder on a disk is renamed in one step.
        return [""] if names and place.is_local and not self.unfinished else names


def is_free(location: Location) -> bool:
    """Whether writing here replaces nothing, as after a first write that never finished."""
    if (names := files.contents(location)) != [METADATA]:
        return not names
    unfinished = (location.attributes() or {}).get(OWN_KEY, {}).get("complete") is False
    return unfinished and not any(
        name.startswith(f"{WORK_PREFIX}old-") for name in files.children(location)
    )


def check_file_target(location: Location, overwrite: bool) -> None:
    system, path = location.files()
    if system.isdir(path):
        raise FileExistsError(f"{location} is a folder, so it is not overwritten with a file.")
    if system.exists(path) and not overwrite:
        raise FileExistsError(f"{location} exists. Pass overwrite=True to replace it.")
    (location if location.is_local else location.parent).check_access()


@contextmanager
def replacing(outputs: Sequence[Output]) -> Iterator[None]:
    """The block writes each output's `draft`. If it succeeds, they replace what was there."""
    with drafting(outputs):
        yield
        with committing(outputs):
            _swap(outputs)


@contextmanager
def drafting(outputs: Sequence[Output]) -> Iterator[None]:
    """Take the tickets, and remove the drafts at the end."""
    # The first check keeps even a lock file out of a place that is refused.
    for output in outputs:
        output.check()
    try:
        with _locked(outputs):
            for output in outputs:
                output.check()
            for output in outputs:
                output._start()
        try:
            yield
        except Exception:
            # A writer whose draft was removed fails in many ways, and this is the reason for all.
            _require_tickets(outputs)
            raise
    finally:
        for output in outputs:
            files.discard(output.draft.parent)


@contextmanager
def committing(outputs: Sequence[Output]) -> Iterator[None]:
    """Keep all other writers out during the block. A writer that was overtaken is refused."""
    with _locked(outputs):
        _require_tickets(outputs)
        yield
        # A lease can run out while its holder is suspended.
        _require_tickets(outputs)


def _swap(outputs: Sequence[Output]) -> None:
    """Put the drafts in place.

    A lone file takes its place in one step. Otherwise every old result goes before any new one
    comes, so that a kill never leaves one of each.
    """
    for output in outputs:
        if output._replaces_local_file():
            files.copy_permissions(output.location, output.draft)
    if len(outputs) == 1 and files.is_file(outputs[0].draft):
        files.move(outputs[0].draft, outputs[0].location, [""])
    else:
        _swap_in_two_steps(outputs)
    for output in outputs:
        for folder in output._folders("old"):
            files.discard(folder)


def _swap_in_two_steps(outputs: Sequence[Output]) -> None:
    reached: list[Output] = []
    # The mark would hide an array of format 2, which has no such file, after it is put back.
    unmarked = [o for o in outputs if o.unfinished and METADATA not in files.children(o.location)]
    try:
        for output in outputs:
            output._set_aside()
        for output in outputs:
            reached.append(output)
            output._move_in(output.draft)
    except BaseException:
        _require_tickets(outputs)
        for output in reached:
            files.remove(output.location, output._withdraw())
        for output in outputs:
            output._move_in(output._previous)
            files.discard(output._previous.parent)
        for output in unmarked:
            files.remove(output.location, [METADATA])
        raise


@contextmanager
def _locked(outputs: Sequence[Output]) -> Iterator[None]:
    with ExitStack() as stack:
        # With one order for all writers, no two wait for each other.
        for output in sorted(outputs, key=lambda output: output.location.address):
            stack.enter_context(locked(output._work("lock")))
        yield


def _require_tickets(outputs: Sequence[Output]) -> None:
    for output in outputs:
        if not output.has_ticket():
            raise FileExistsError(
                f"Another writer started on {output.location} after this one, so this result is "
                "not stored. Give each writer a path of its own."
            ) from None
