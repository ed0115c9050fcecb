"""A lock between threads, processes and machines, which does not outlive its holder."""

import random
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock

from dask_rff.storage import files
from dask_rff.storage.location import Location

# A lease that has not been renewed for this many seconds belongs to a process that has died.
LEASE_SECONDS = 15.0


def locked(lock: Location) -> AbstractContextManager[None]:
    """Wait for the lock of this name and hold it. It leaves no file behind."""
    return _file_lock(lock) if lock.is_local else _lease(lock)


@contextmanager
def _file_lock(lock: Location) -> Iterator[None]:
    with FileLock(lock.address):
        try:
            yield
        finally:
            # A waiter that then locks the deleted file notices, and starts again. Windows refuses
            # to delete an open file, and there filelock does it.
            with suppress(OSError):
                Path(lock.address).unlink()


@contextmanager
def _lease(folder: Location) -> Iterator[None]:
    """An object store has no locks, so the holder keeps rewriting a key of its own."""
    name, released = uuid4().hex, threading.Event()

    def renew() -> None:
        while not released.wait(LEASE_SECONDS / 5):
            with suppress(OSError):
                files.put(folder / name, uuid4().bytes)

    renewer = threading.Thread(target=renew, daemon=True)
    try:
        _wait_until_alone(folder, name)
        renewer.start()
        yield
    finally:
        released.set()
        if renewer.is_alive():
            renewer.join()
        files.remove(folder, [name])


def _wait_until_alone(folder: Location, name: str) -> None:
    """Each contender writes its key and then lists, so of any two at least one sees the other."""
    first_seen: dict[str, float] = {}
    while True:
        files.put(folder / name, uuid4().bytes)
        rivals = {key: repr(info) for key, info in folder.listing().items() if key != name}
        if not rivals:
            return
        files.remove(folder, [name])
        # Only this machine's clock is used, since another's may be wrong.
        now = time.monotonic()
        ages = {key: now - first_seen.setdefault(key + info, now) for key, info in rivals.items()}
        files.remove(folder, [key for key, age in ages.items() if age > LEASE_SECONDS])
        time.sleep(random.SystemRandom().uniform(0, LEASE_SECONDS / 15))
