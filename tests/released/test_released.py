"""What the first release gave, and what it stored, holds in this one."""

import json
import shutil

import numpy as np
import pytest

from dask_rff import KernelRidge, open_array
from tests.released import programs
from tests.released.programs import ARRAYS, INTERRUPTED, PROGRAMS, RECORD, Y, summarise
from tests.saving import samples
from tests.support import assert_close

# Later releases may have more to say, but not other results.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def stores(tmp_path):
    shutil.unpack_archive(RECORD / "stores.zip", tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_released_program_gives_the_same_results(name):
    recorded = json.loads((RECORD / "results.json").read_text())[name]
    for found, expected in zip(PROGRAMS[name](), recorded, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)


def test_a_new_fit_of_each_saved_sample_gives_the_same_results():
    recorded = samples.recorded(samples.RELEASED / "format-1")
    objects = samples.build()
    for name, expected in recorded.items():
        for found, values in zip(samples.behaviour(objects[name]), expected, strict=True):
            np.testing.assert_allclose(found, values, rtol=1e-4, atol=1e-4, err_msg=name)


def test_every_released_argument_and_flag_remains():
    current = programs.interface()
    for name, released in json.loads((RECORD / "interface.json").read_text()).items():
        positional = [entry for entry in released if entry[1].startswith("POSITIONAL")]
        assert current[name][: len(positional)] == positional, name
        assert [entry for entry in released if entry not in current[name]] == [], name


@pytest.mark.parametrize("name", ARRAYS)
def test_a_released_array_opens(stores, name):
    expected = np.asarray(ARRAYS[name]())
    found = open_array(stores / "arrays" / name).compute()
    np.testing.assert_array_equal(found, expected, strict=name != "text")


def test_a_released_array_keeps_its_names(stores):
    model = KernelRidge().fit(stores / "arrays/named", Y[:20])
    assert model.feature_names_in_.tolist() == list("abcd")


@pytest.mark.parametrize("name", INTERRUPTED)
def test_a_half_finished_checkpoint_resumes(stores, name):
    folder, whole = stores / "checkpoints" / name, summarise(name)
    shutil.copytree(folder, stores / "marked")
    assert_close(summarise(name, folder).S, whole.S, 1e-6)
    assert_close(summarise(name, folder).G0, whole.G0, 1e-6)

    # A mark in a stored part shows that the part is used, and not computed again.
    part = min((stores / "marked").glob("*.npz"))
    arrays = dict(np.load(part))
    key = next(key for key in arrays if key.endswith("rest"))
    counts = json.loads(arrays[key].item())
    assert 0 < counts["n_rows"] < whole.n_samples
    counts["n_blocks"] += 1000
    np.savez(part, **arrays | {key: np.array(json.dumps(counts))})
    assert summarise(name, stores / "marked").n_blocks == whole.n_blocks + 1000


def test_a_checkpoint_of_a_store_resumes(stores):
    programs.freeze_times(stores / "X")
    resumed = summarise("labels", stores / "checkpoints/store", stores / "X")
    assert_close(resumed.G0, summarise("labels").G0)
