"""Writers that overlap, fail and die at seeded moments, on a disk and on S3."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import dask
import dask.array as da
import numpy as np
import pytest

from dask_rff import IdentityFeatures, gram, load, open_array, save
from dask_rff.engine.output import write_arrays
from dask_rff.storage import files, locking
from dask_rff.storage.location import WORK_PREFIX

pytestmark = pytest.mark.filterwarnings("ignore:Resuming", "ignore:.* is computed again")

OLD = 10


class Killed(BaseException):
    """The writer is dead, and can do nothing more to any file."""


class Fate(threading.local):
    """What befalls the writer in this thread, and after how many more changes to files."""

    error, steps, rng = None, 0, None

    def strikes(self):
        if self.rng is None:
            return False
        time.sleep(self.rng.exponential(0.002))
        self.steps -= 1
        return self.error and (self.steps == 0 or (self.steps < 0 and self.error is Killed))


@pytest.fixture
def race(monkeypatch):
    """Run `write(value)` for the values 1 to 3 at once, and return each one's error or None."""
    fate = Fate()

    def hindered(change):
        def run(*arguments):
            if not fate.strikes():
                return change(*arguments)
            if change.__name__ in ("move", "remove") and fate.steps == 0:
                change(*arguments[:-1], arguments[-1][: len(arguments[-1]) // 2])
            raise fate.error

        return run

    for name in ("put", "move", "remove", "discard"):
        monkeypatch.setattr(files, name, hindered(getattr(files, name)))
    monkeypatch.setattr(locking, "LEASE_SECONDS", 1.5)

    def race(write, seed, most_steps):
        def writer(value):
            rng = fate.rng = np.random.default_rng([seed, value])
            fate.error = [None, OSError, KeyboardInterrupt, Killed, Killed][rng.integers(5)]
            fate.steps = rng.integers(1, most_steps)
            time.sleep(rng.exponential(0.05))
            try:
                write(value)
            except (Killed, KeyboardInterrupt, OSError, ValueError) as error:
                return error

        with ThreadPoolExecutor(3) as pool:
            return dict(zip((1, 2, 3), pool.map(writer, (1, 2, 3)), strict=True))

    with dask.config.set(scheduler="synchronous"):
        yield race


def seeds(root):
    return range(12 if root.is_local else 2)


def require_a_fair_winner(value, errors):
    """A refused writer left nothing, and the old result stays only if no writer succeeded."""
    assert not any(isinstance(error, ValueError) for error in errors.values()), errors
    assert not isinstance(errors.get(value), FileExistsError)
    assert value in errors or (value == OLD and None not in errors.values())


def work_files(place):
    return [name for name in place.list_files() if WORK_PREFIX in name]


@pytest.mark.slow
def test_two_arrays_are_whole_and_from_one_writer(root, race):
    def write(value):
        values = da.full(20_000, float(value), chunks=10_000)
        write_arrays([(values, root / "a"), (values, root / "b")], overwrite=True)

    def stored():
        found = []
        for name in "ab":
            try:
                found.append(open_array(root / name).compute())
            except ValueError as error:
                if "writing it was interrupted" not in str(error):
                    raise
        return found

    write(OLD)
    for seed in seeds(root):
        errors = race(write, seed, 40)
        found = stored()
        assert len(found) == 2 or any(isinstance(e, Killed) for e in errors.values()), seed
        if found:
            (value,) = np.unique(found)
            require_a_fair_winner(value, errors)
        write(OLD)
        np.testing.assert_array_equal(stored(), np.full((2, 20_000), OLD))
        assert not work_files(root)


def rows(value):
    return np.full((32, 1), float(value))


@pytest.mark.slow
def test_a_model_is_always_whole(root, race):
    summaries = {v: gram(rows(v), rows(v), IdentityFeatures()) for v in (1, 2, 3, OLD)}

    def write(value):
        save(summaries[value], root / "model", overwrite=True)

    write(OLD)
    for seed in seeds(root):
        errors = race(write, seed, 16)
        require_a_fair_winner(np.sqrt(load(root / "model").S.item() / 32), errors)
        write(OLD)
        assert load(root / "model").S.item() == 32 * OLD**2
        assert len(files.children(root / "model")) == 2


@pytest.mark.slow
def test_a_checkpoint_serves_one_job_and_refuses_the_other(root, race):
    for seed in seeds(root):

        def fit(writer, work=root / f"work-{seed}"):
            X = da.from_array(rows(1 + writer % 2), chunks=8)
            found = gram(X, X, IdentityFeatures(), block_size=1, checkpoint=work)
            assert found.S.item() == 32 * (1 + writer % 2) ** 2

        race(fit, seed, 16)
        finished = []
        for writer in (1, 2):
            with suppress(ValueError):
                fit(writer)
                finished.append(writer)
        assert len(finished) == 1


def test_a_lock_admits_one_holder_at_a_time(root, monkeypatch):
    monkeypatch.setattr(locking, "LEASE_SECONDS", 3.0)
    holders = []

    def hold(number):
        with locking.locked(root / "lock"):
            holders.append(number)
            time.sleep(0.002)
            assert holders == [number]
            holders.clear()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(hold, range(100 if root.is_local else 12)))
    assert not root.list_files()
