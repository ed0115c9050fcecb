"""A file is replaced in one step and keeps its permissions, and rows on disk go with their fit."""

import errno
import gzip
import io
import os
import re
import stat
import tempfile
import threading
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest

import dask_rff as rff
from dask_rff.cli.main import main
from dask_rff.engine import cache
from dask_rff.storage import files
from dask_rff.storage.scratch import SpillFile, scratch_file
from tests.platforms import needs_modes
from tests.support import regression

X, Y = regression(100)
OLD, NEW = (rff.KernelRidge(rff.RandomFourierFeatures(size)).fit(X, Y) for size in (4, 8))
COUNTS = np.random.default_rng(0).poisson(9, (600, 5))


def test_a_whole_model_is_there_before_and_after_each_move(root, monkeypatch):
    def move(*arguments, move=files.move):
        sizes.append(rff.load(path).coef_.shape[1])
        move(*arguments)
        sizes.append(rff.load(path).coef_.shape[1])

    rff.save(OLD, path := root / "model.zip")
    sizes = []
    monkeypatch.setattr(files, "move", move)
    rff.save(NEW, path, overwrite=True)
    assert sizes == [4, 8]
    assert list(root.list_files()) == ["model.zip"]


def test_a_save_waits_for_a_reader_or_leaves_it_the_old_file(tmp_path):
    rff.save(OLD, path := tmp_path / "model.zip")
    old = path.read_bytes()
    with path.open("rb") as reader:
        saver = threading.Thread(target=lambda: rff.save(NEW, path, overwrite=True))
        saver.start()
        saver.join(0.5)
        assert reader.read() == old
    saver.join()
    assert rff.load(path).coef_.shape[1] == 8


@needs_modes
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666])
def test_a_file_keeps_its_permissions(mode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rff.write_array(X, "X")
    outputs = {
        "model.zip": lambda: rff.save(OLD, "model.zip", overwrite=True),
        "out.csv": lambda: main(["predict", "model.zip", "X", "-o", "out.csv", "--overwrite"]),
    }
    for name, write in outputs.items():
        write()
        Path(name).chmod(mode)
        write()
        assert stat.S_IMODE(Path(name).stat().st_mode) == mode


@needs_modes
def test_the_draft_of_a_private_file_is_private(tmp_path, monkeypatch):
    def copy_permissions(source, draft):
        modes.append(stat.S_IMODE(Path(draft.parent.address).stat().st_mode))

    rff.save(OLD, path := tmp_path / "model.zip")
    path.chmod(0o600)
    modes = []
    monkeypatch.setattr(files, "copy_permissions", copy_permissions)
    rff.save(NEW, path, overwrite=True)
    assert modes == [0o700]


def test_spilled_arrays_come_back_as_they_were():
    arrays = [X, np.asfortranarray(Y), X[::3, 1], np.arange(7, dtype="i1"), X > 0]
    with scratch_file() as file:
        spill_file = SpillFile(file)
        spilled = [spill_file.write(array) for array in arrays]
        for array, place in zip(arrays, spilled, strict=True):
            np.testing.assert_array_equal(place.read(), array, strict=True)
            assert np.isfortran(place.read()) == np.isfortran(array)


@pytest.mark.slow
def test_a_scheduler_of_processes_can_spill(monkeypatch):
    rows, labels = da.from_array(COUNTS, chunks=300), COUNTS[:, 0] > 9
    expected = rff.DiffusionClassifier(2).fit(rows, labels)
    monkeypatch.setattr(cache, "MAX_BYTES_IN_MEMORY", 1000)
    with dask.config.set(scheduler="processes", num_workers=1):
        found = rff.DiffusionClassifier(2).fit(rows, labels)
    np.testing.assert_array_equal(found.head_.coef, expected.head_.coef)


class FullDisk(io.BytesIO):
    def write(self, content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    writelines = write


@pytest.mark.parametrize("fault", ["full", "absent"])
@pytest.mark.parametrize("job", ["spill", "unpack"])
def test_an_unusable_temporary_folder_is_named_with_the_remedy(job, fault, tmp_path, monkeypatch):
    (packed := tmp_path / "t.csv.gz").write_bytes(gzip.compress(pd.DataFrame(X).to_csv().encode()))
    jobs = {
        "spill": lambda: rff.DiffusionClassifier(2).fit(COUNTS, COUNTS[:, 0] > 9),
        "unpack": lambda: rff.open_table(packed),
    }
    monkeypatch.setattr(cache, "MAX_BYTES_IN_MEMORY", 1000)
    if fault == "full":
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: FullDisk())
    folder = tmp_path / "scratch"
    message = f"{re.escape(str(folder))}.*temporary-directory"
    with dask.config.set({"temporary-directory": folder}), pytest.raises(OSError, match=message):
        jobs[job]()
