"""Mutual exclusion between threads, processes and machines, for writers and checkpoints.

On a disk this is the operating system's file lock. An object store has no locks, so there it is a
lease: a key that its holder keeps rewriting. Neither outlives a holder that is killed.
"""

import random
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from dask_rff.storage import files
from dask_rff.storage.location import Location

# A lease that has not been renewed for this long is taken to belong to a dead process. A heuristic.
LEASE_SECONDS = 15.0
# The holder renews this often within that time, so that a few renewals may fail. A heuristic.
_N_RENEWALS_PER_LEASE = 5
# A waiter tries at least this often within that time. A heuristic.
_MIN_ATTEMPTS_PER_LEASE = 15


def locked(lock: Location) -> AbstractContextManager[None]:
    """Wait for the lock at this location, and hold it during the block. No file is left behind."""
    return _file_lock(lock) if lock.is_local else _lease(lock)


@contextmanager
def _file_lock(lock: Location) -> Iterator[None]:
    """Hold the operating system's lock on a local file, and delete the file on release."""
    from filelock import FileLock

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
    """Hold the only key in `folder`, which a background thread rewrites to show that it is live."""
    key = uuid4().hex
    released = threading.Event()

    def renew_until_released() -> None:
        while not released.wait(LEASE_SECONDS / _N_RENEWALS_PER_LEASE):
            with suppress(OSError):
                _write_key(folder, key)

    renewer = threading.Thread(target=renew_until_released, daemon=True)
    try:
        _acquire_lease(folder, key)
        renewer.start()
        yield
    finally:
        released.set()
        if renewer.is_alive():
            renewer.join()
        files.remove(folder, [key])


def _acquire_lease(folder: Location, key: str) -> None:
    """Return once `key` is the only one in the folder.

    Each contender writes its key and then lists the folder, so of any two at least one sees the
    other. One that sees a rival removes its key, and tries again after a random delay.
    """
    # When each version of each rival's key was first seen. Only this machine's clock is used, since
    # another's may be wrong.
    first_seen: dict[tuple[str, str], float] = {}
    while True:
        _write_key(folder, key)
        rivals = folder.list_files()
        rivals.pop(key, None)
        if not rivals:
            return
        files.remove(folder, [key])

        now = time.monotonic()
        expired_keys = []
        for rival_key, details in rivals.items():
            unchanged_since = first_seen.setdefault((rival_key, repr(details)), now)
            if now - unchanged_since > LEASE_SECONDS:
                expired_keys.append(rival_key)
        files.remove(folder, expired_keys)
        # SystemRandom, so that processes that share a seed do not retry in step.
        time.sleep(random.SystemRandom().uniform(0, LEASE_SECONDS / _MIN_ATTEMPTS_PER_LEASE))


def _write_key(folder: Location, key: str) -> None:
    # New content changes the key's ETag, which is how rivals see a renewal.
    files.put(folder / key, uuid4().bytes)
