import json
import shutil

import numpy as np
import pandas as pd
import pytest
import zarr
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

import dask_rff
from dask_rff import KernelRidge, RandomFourierFeatures, gram, load, open_array, save, write_array
from tests.saving.raw_tables import results
from tests.saving.samples import LABELS, RELEASED, X, Y, behaviour, build, recorded

pytestmark = pytest.mark.filterwarnings(
    "ignore:1 of the model's 4 features", "ignore:X has a specimen"
)
OBJECTS = build()


def test_every_public_class_has_a_sample():
    assert {name for name in dask_rff.__all__ if name[0].isupper()} == set(OBJECTS)


@pytest.mark.parametrize("name", OBJECTS)
def test_a_loaded_object_is_the_same_bit_for_bit(tmp_path, name):
    original = OBJECTS[name]
    save(original, tmp_path)
    loaded = load(tmp_path)
    assert type(loaded) is type(original)
    assert set(vars(loaded)) >= set(vars(original)) - {"S", "_held_out"}
    for found, expected in zip(behaviour(loaded), behaviour(original), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    if name != "Gram":
        assert loaded.get_params().keys() == original.get_params().keys()
        assert loaded.feature_names_in_.tolist() == list(X.columns)


def test_loaded_objects_carry_on(tmp_path):
    for name in ("Gram", "KernelRidge", "GramSearchCV", "DiffusionMap"):
        save(OBJECTS[name], tmp_path / name)
    more = gram(X[:10], LABELS[:10], OBJECTS["Gram"].features)
    assert (load(tmp_path / "Gram") + more).n_samples == 70
    model = load(tmp_path / "KernelRidge")
    twice = clone(model).fit(X, Y[:, 0], np.full(60, 2))
    np.testing.assert_allclose(model.partial_fit(X, Y[:, 0]).coef_, twice.coef_)
    tables = [
        pd.DataFrame(s.cv_results_)
        for s in (load(tmp_path / "GramSearchCV"), OBJECTS["GramSearchCV"])
    ]
    pd.testing.assert_frame_equal(*tables)
    assert (
        load(tmp_path / "DiffusionMap").random_state.rand()
        == OBJECTS["DiffusionMap"].random_state.rand()
    )


@pytest.mark.parametrize("folder", sorted(RELEASED.iterdir()), ids=lambda folder: folder.name)
def test_stores_of_every_released_format_open(folder, tmp_path):
    shutil.unpack_archive(folder / "stores.zip", tmp_path)
    for name, expected in recorded(folder).items():
        for found, values in zip(behaviour(load(tmp_path / name)), expected, strict=True):
            np.testing.assert_allclose(found, values, rtol=1e-4, atol=1e-5, err_msg=name)
    assert load(folder / "stores.zip/Gram").classes.tolist() == ["nö", "yes"]
    np.testing.assert_array_equal(open_array(tmp_path / "array").compute(), LABELS)


@pytest.mark.parametrize("archive", sorted(RELEASED.glob("*/raw-tables.zip")))
def test_released_models_of_raw_tables_predict_as_they_did(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    for name, expected in json.loads((tmp_path / "expected.json").read_text()).items():
        for new in (tmp_path / "new.csv", pd.read_csv(tmp_path / "new.csv")):
            for found, values in zip(results(load(tmp_path / name), new), expected, strict=True):
                np.testing.assert_allclose(found, values, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("archive", sorted(RELEASED.glob("*/structures.zip")))
def test_released_layers_and_forecasts_predict_as_they_did(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    assert load(tmp_path / "regressor with layers/model.zip").layers_.size
    for folder in tmp_path.iterdir():
        actual = results(load(folder / "model.zip"), pd.read_parquet(folder / "rows.parquet"))
        with np.load(folder / "expected.npz") as expected:
            for result, values in zip(actual, expected.values(), strict=True):
                np.testing.assert_allclose(result, values, 1e-4, 1e-5, err_msg=folder.name)


def test_damage_to_any_file_is_noticed(tmp_path):
    save(OBJECTS["RandomFourierFeatures"], tmp_path)
    files = [path for path in tmp_path.glob("*/*/**/*") if path.is_file()]
    assert len(files) == 8
    for path in files:
        sound = path.read_bytes()
        for content in (sound[:-1], sound[:-1] + bytes([sound[-1] ^ 1]), None):
            path.unlink() if content is None else path.write_bytes(content)
            with pytest.raises(ValueError, match="is damaged"):
                load(tmp_path)
        path.write_bytes(sound)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 4', '"format": 5', "format version 5, from a newer release"),
        ('"complete": true', '"complete": false', "incomplete"),
        ('"n_rows": 60', '"n_rows": 61', "does not match its checksum"),
        ("{", "", "not valid JSON"),
    ],
)
def test_a_changed_description(tmp_path, old, new, message):
    save(OBJECTS["Gram"], tmp_path)
    path = tmp_path / "zarr.json"
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_what_cannot_be_saved_or_overwritten(tmp_path):
    with pytest.raises(NotFittedError):
        save(KernelRidge(RandomFourierFeatures()), tmp_path)
    with pytest.raises(TypeError, match="Ridge cannot be saved"):
        save(Ridge().fit(X, Y), tmp_path)
    assert not list(tmp_path.iterdir())
    save(OBJECTS["Gram"], tmp_path / "g")
    write_array(Y, tmp_path / "Y")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(OBJECTS["Gram"], tmp_path / "g")
    for path in (tmp_path, tmp_path / "Y"):
        with pytest.raises(FileExistsError, match="not overwritten"):
            save(OBJECTS["Gram"], path, overwrite=True)
    with pytest.raises(ValueError, match="open_array"):
        load(tmp_path / "Y")
    with pytest.raises(ValueError, match="Use load"):
        open_array(tmp_path / "g")


@pytest.mark.filterwarnings("ignore:.*[cC]onsolidated metadata")
def test_saving_over_a_consolidated_store(tmp_path):
    save(OBJECTS["KernelRidge"], tmp_path)
    zarr.consolidate_metadata(tmp_path)
    save(OBJECTS["Gram"], tmp_path, overwrite=True)
    np.testing.assert_array_equal(load(tmp_path).S, OBJECTS["Gram"].S)
