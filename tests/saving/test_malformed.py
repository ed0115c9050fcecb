"""A damaged or malformed store gets a ValueError that names it, without taking what it declares."""

import json
import re
import subprocess
import sys
import tracemalloc
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import zarr

import dask_rff as rff
from dask_rff.storage import archive
from tests.saving.stores import Store

ROWS = np.random.default_rng(0).integers(0, 8, (600, 3))
RIDGE = rff.KernelRidge(rff.RandomFourierFeatures(16)).fit(ROWS, ROWS[:, 0])
LARGE = 2**26


@pytest.fixture
def store(tmp_path):
    rff.save(RIDGE, tmp_path / "sound.zip")
    return Store(tmp_path / "sound.zip")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    path = tmp_path_factory.mktemp("tuned") / "sound.zip"
    rff.save(rff.AutoKernelRegressor(8).fit(ROWS, 7 * ROWS[:, 0] * ROWS[:, 1] % 5), path)
    return path


@contextmanager
def refused(path, reason=""):
    """The block must refuse this file, and allocate only a small part of `LARGE`."""
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{re.escape(str(path))} .*{reason}"):
            yield
        assert tracemalloc.get_traced_memory()[1] < LARGE / 3
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_a_fuzz_gives_only_working_models_and_value_errors():
    command = [sys.executable, "-m", "tests.saving.fuzz", "0", "400"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert all(outcome in run.stdout for outcome in ("refused", "unharmed", "worked"))


def test_a_store_that_is_put_together_again_loads(store, tmp_path):
    loaded = rff.load(store.write(tmp_path / "same.zip"))
    np.testing.assert_array_equal(loaded.predict(ROWS), RIDGE.predict(ROWS))


@pytest.mark.parametrize("name", ["model", "model.zip"])
def test_zarr_reads_a_store_of_several_chunks(name, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_CHUNK_BYTES", 56)
    rff.save(RIDGE.features_, path := tmp_path / name)
    np.testing.assert_array_equal(rff.load(path).frequencies_, RIDGE.features_.frequencies_)
    with zarr.storage.ZipStore(path) if path.is_file() else zarr.storage.LocalStore(path) as opened:
        group = zarr.open_group(opened, mode="r")
        first = group[group.attrs["dask_rff"]["arrays"]]["0"]
        assert (first.shape, first.chunks) == ((48,), (7,))
        np.testing.assert_array_equal(np.sort(first), np.sort(RIDGE.features_.frequencies_, None))


def test_a_zip_whose_members_have_the_path_of_a_temporary_folder(store, tmp_path):
    """Release 0.3.0 wrote these on Windows."""
    with zipfile.ZipFile(path := tmp_path / "windows.zip", "w") as zipped:
        for name, content in {"zarr.json": json.dumps(store.group), **store.members}.items():
            zipped.writestr(f"Users/me/Temp/dask-rff-x/group/{name}", content)
    np.testing.assert_array_equal(rff.load(path).predict(ROWS), RIDGE.predict(ROWS))


@pytest.mark.parametrize("content", [b"", b"PK", b"a,b\n1,2\n"])
@pytest.mark.parametrize("name", ["m.zip", "m.zarr"])
def test_a_file_that_is_no_archive(name, content, tmp_path):
    (path := tmp_path / name).write_bytes(content)
    with refused(path):
        rff.load(path)


def test_only_an_absent_path_is_not_found(store, tmp_path):
    for absent in ("none", "none.zip", "sound.zip/none"):
        with pytest.raises(FileNotFoundError, match="no saved model"):
            rff.load(tmp_path / absent)
    rff.save(RIDGE, folder := tmp_path / "folder")
    (folder / "zarr.json").unlink()
    with refused(folder, "damaged"):
        rff.load(folder)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_changed_version_is_noticed(version, store, tmp_path):
    store.header["format"] = version
    with refused(path := store.write(tmp_path / "odd.zip"), f"not of format version {version}"):
        rff.load(path)


def unconstrained_array(store):
    """Return the description of an array in an argument, whose shape no check can know."""
    description = store.arrays()[0] | {"path": store.arrays()[0]["path"] + "999"}
    store.members[f"{description['path']}/zarr.json"] = store.members[
        f"{store.arrays()[0]['path']}/zarr.json"
    ]
    store.content["map"]["params"]["map"]["alpha"] = {"array": description}
    return description


def misshapen_zeros(store):
    store.replace(store.arrays()[0], np.zeros(LARGE // 8))


def zeros_under_a_wrong_checksum(store):
    description = unconstrained_array(store)
    store.replace(description, np.zeros(LARGE // 8))
    description["sha256"] = "0" * 64


def absent_chunks(store):
    description = unconstrained_array(store)
    store.replace(description, np.zeros(10))
    name = f"{description['path']}/zarr.json"
    description["shape"] = [10**15]
    store.members[name] = json.dumps(json.loads(store.members[name]) | {"shape": [10**15]})


def a_long_chunk(store):
    store.members[f"{store.arrays()[0]['path']}/c/0"] += bytes(LARGE)


def a_long_description(store):
    store.group["attributes"]["padding"] = " " * LARGE


def one_array_many_times(store):
    store.content["map"]["params"]["map"]["alpha"] = [{"array": store.arrays()[0]}] * 3


def a_wide_array_of_text(store):
    items = ["x" * 10**4, *map(str, range(10**4))]
    store.content["map"]["params"]["map"]["alpha"] = {"map": {"kind": "text", "items": items}}


def an_object_inside_itself(store):
    store.content["map"]["id"] = 999
    store.content["map"]["params"]["map"]["alpha"] = {"map": {"kind": "same", "as": 999}}


def a_path_outside_the_store(store):
    store.arrays()[0]["path"] = "../other/0"


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (misshapen_zeros, "has the shape|no array of"),
        (zeros_under_a_wrong_checksum, "checksum"),
        (absent_chunks, "is gone"),
        (a_long_chunk, "too long"),
        (a_long_description, "would unpack to"),
        (one_array_many_times, "described twice"),
        (a_wide_array_of_text, "array of text"),
        (an_object_inside_itself, "Recursion"),
        (a_path_outside_the_store, "does not describe an array"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_small_archive_takes_little_memory(spoil, reason, store, tmp_path):
    spoil(store)
    path = store.write(tmp_path / "odd.zip", zipfile.ZIP_DEFLATED)
    assert path.stat().st_size < LARGE / 100
    with refused(path, f"({reason})"):
        rff.load(path)


def test_coefficients_of_half_precision_are_refused(store, tmp_path):
    description = store.fields("predictor")["coef"]["array"]
    store.replace(description, store.read(description).astype(np.float16))
    with refused(path := store.write(tmp_path / "odd.zip"), "float16"):
        rff.load(path)


def test_only_deflate_is_unpacked(store, tmp_path):
    with refused(path := store.write(tmp_path / "odd.zip", zipfile.ZIP_BZIP2), "deflate"):
        rff.load(path)


def test_a_summary_that_packs_very_well_loads(tmp_path):
    summary = rff.gram(np.zeros((2, 1000)), [1.0, 2.0], rff.IdentityFeatures())
    rff.save(summary, path := tmp_path / "zeros.zip")
    assert path.stat().st_size < summary.S.nbytes / 200
    np.testing.assert_array_equal(rff.load(path).S, summary.S)


@pytest.mark.parametrize("term", [[0], [0, 10**9], [99, 0, 0], [-1, 0, 0], [0, 0, 64], [0, 0.5, 0]])
def test_a_misshapen_grid(term, tuned, tmp_path):
    store = Store(tuned)
    store.fields("cells")["grids"]["tuple"][0]["tuple"][0]["tuple"] = term
    with refused(path := store.write(tmp_path / "odd.zip"), "grid"):
        rff.load(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda forest: forest + np.int32([99, 0]),
        lambda forest: forest - np.int32([99, 0]),
        lambda forest: forest[:, :-1],
        lambda forest: forest[:, :, :1],
        lambda forest: forest.astype("i1"),
    ],
)
def test_misshapen_trees(change, tuned, tmp_path):
    store = Store(tuned)
    forest = store.fields("cells")["forests"]["tuple"][0]["array"]
    store.replace(forest, change(store.read(forest)))
    with refused(path := store.write(tmp_path / "odd.zip"), "(forest|split)"):
        rff.load(path)


def test_a_generator_s_position_is_checked(tmp_path):
    features = rff.RandomFourierFeatures(4, random_state=np.random.RandomState(0)).fit(ROWS)
    rff.save(features, tmp_path / "sound.zip")
    store = Store(tmp_path / "sound.zip")
    [position] = [value for value in store.values() if isinstance(value, list) and "pos" in value]
    position[1] = -(10**6)
    with refused(path := store.write(tmp_path / "odd.zip"), "random generator"):
        rff.load(path)


def test_a_spoilt_setting_fails_when_it_is_saved(tmp_path):
    model = rff.KernelRidge(rff.IdentityFeatures()).fit(ROWS, ROWS[:, 0]).set_params(device="gpu")
    with pytest.raises(ValueError, match="device must be"):
        rff.save(model, tmp_path / "model.zip")
    assert not list(tmp_path.iterdir())
