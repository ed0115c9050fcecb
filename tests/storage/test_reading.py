"""Stores as other tools write them give the values that were put in."""

import json
import shutil
import sys

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr

from dask_rff import DiffusionMap, IdentityFeatures, KernelRidge, gram, open_array
from dask_rff.storage import reading
from tests.support import assert_close, labelled, regression

X, Y = regression(100)
_, LABELS = labelled(100)
COUNTS = np.random.default_rng(0).poisson(0.8, size=(100, 4)).astype("f4")
GENES = ["TP53", "miR-21", "β-actin", "KRAS"]


def summary(source):
    return gram(source, Y, IdentityFeatures(), precision="float64").S


@pytest.mark.parametrize(
    "layout",
    [
        {"chunks": (7, 3)},
        {"chunks": (100, 1)},
        {"chunks": (5, 4), "shards": (30, 4)},
        {"zarr_format": 2, "order": "F", "chunks": (30, 3)},
    ],
)
@pytest.mark.parametrize("dtype", ["<f8", ">f8", "f2", ">i2"])
def test_layouts(tmp_path, layout, dtype):
    path, values = tmp_path / "données 1#%20.zarr", (100 * X).astype(dtype)
    array = zarr.create_array(path, data=values, **layout)
    for source in (path, f"{path}/", f"file://{path}", array):
        assert_close(summary(source), values.astype(float).T @ values)


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("dtype", ["T", "U3"])
def test_text_labels(tmp_path, version, dtype):
    zarr.create_array(tmp_path, data=LABELS.astype(dtype), chunks=(30,), zarr_format=version)
    assert_close(gram(X, tmp_path, IdentityFeatures()).G0, gram(X, LABELS, IdentityFeatures()).G0)


def test_a_zip_archive_is_read_and_left_whole(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "X.zip", mode="w") as store:
        array = zarr.create_array(store, data=X, chunks=(30, 4))
    before = (tmp_path / "X.zip").read_bytes()
    assert_close(summary(tmp_path / "X.zip"), X.T @ X)
    assert_close(summary(array), X.T @ X)
    assert (tmp_path / "X.zip").read_bytes() == before


@pytest.mark.parametrize(
    ("root", "base", "inner"),
    [("", "data", "/X"), ("", "data", "/data/X"), ("data", ".", "/X"), ("data", "X", "")],
)
def test_a_zipped_folder(tmp_path, root, base, inner):
    zarr.open_group(tmp_path / "data").create_array("X", data=X, chunks=(30, 4))
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path / root, base)
    assert_close(summary(archive + inner), X.T @ X)


def test_a_relative_path_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lazy = [open_array(source) for source in (zarr.create_array("X", data=X), "X")]
    monkeypatch.chdir("/")
    for result in lazy:
        assert_close(result.compute(), X)


def test_a_store_that_a_worker_cannot_reach_is_an_error(tmp_path, client):
    lazy = open_array(zarr.create_array(tmp_path / "X", data=X))
    shutil.rmtree(tmp_path / "X")
    with pytest.raises(FileNotFoundError, match="every worker must be able to reach"):
        summary(lazy)


def test_a_group_lists_its_arrays(tmp_path):
    zarr.open_group(tmp_path).create_array("train/images", data=X)
    with pytest.raises(ValueError, match=r"group.*\['train/images'\]"):
        summary(tmp_path)


@pytest.mark.filterwarnings("ignore:The Pickle codec is deprecated")
def test_a_codec_that_unpickles_is_refused(tmp_path):
    zarr.create_array(tmp_path, data=LABELS.astype("T"), zarr_format=2)
    described = json.loads((tmp_path / ".zarray").read_text())
    (tmp_path / ".zarray").write_text(json.dumps(described | {"compressor": {"id": "pickle"}}))
    with pytest.raises(ValueError, match="pickle"):
        open_array(tmp_path)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"dtype": "i4", "scale_factor": 1e-8, "add_offset": 2.0, "_FillValue": -1},
        {"_FillValue": -999.0},
        {"dtype": "f4", "_FillValue": 1e20},
    ],
)
def test_xarray_variables_are_decoded(tmp_path, version, encoding):
    values = np.where(np.arange(100)[:, None] == 57, np.nan, X)
    data = xr.Dataset({"X": (("row", "gene"), values)}, {"gene": np.array(GENES, dtype=object)})
    data.to_zarr(tmp_path, zarr_format=version, encoding={"X": encoding}, consolidated=False)
    np.testing.assert_allclose(open_array(tmp_path / "X"), values, atol=1e-6)
    assert reading.stored_names(tmp_path / "X") == GENES
    with pytest.raises(ValueError, match=f"NaN at column {GENES[0]!r} in row 57"):
        summary(tmp_path / "X")


def test_decoding_names_its_extra(tmp_path, monkeypatch):
    zarr.create_array(tmp_path, data=X, attributes={"scale_factor": 2})
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(ImportError, match=r"scale_factor needs the extra.*dask-rff\[xarray\]"):
        open_array(tmp_path)


@pytest.mark.filterwarnings("ignore:.*(zarr v[23]|shard|[cC]onsolidated metadata)")
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
@pytest.mark.filterwarnings("ignore:X has a specimen")
def test_anndata(tmp_path, monkeypatch, version, form):
    monkeypatch.setattr(reading, "_TARGET_READ_BYTES", 100)
    gaps = np.arange(100) == 57
    obs = pd.DataFrame({"kind": pd.Categorical(LABELS), "age": pd.array(range(100), "Int64")})
    obs = obs.assign(partial=obs["kind"].mask(gaps), gap=obs["age"].mask(gaps)).rename(index=str)
    cells = anndata.AnnData(
        form(COUNTS), obs, pd.DataFrame(index=GENES), layers={"twice": form(2 * COUNTS)}
    )
    with anndata.settings.override(allow_write_nullable_strings=True):
        anndata.io.write_elem(
            zarr.create_group(tmp_path / "cells", zarr_format=version), "/", cells
        )

    root, features = tmp_path / "cells", IdentityFeatures()
    g = gram(root / "X", root / "obs/kind", features, sample_weight=root / "obs/age")
    assert_close(g.G0, gram(COUNTS, LABELS, features, sample_weight=np.arange(100)).G0, 1e-6)
    assert g.features.feature_names_in_.tolist() == GENES
    model = DiffusionMap(2).fit(pd.DataFrame(COUNTS, columns=GENES).iloc[:, ::-1])
    assert_close(
        model.transform(root / "layers/twice").compute(), model.transform(COUNTS[:, ::-1]), 1e-8
    )
    with pytest.raises(ValueError, match=r"missing label.* in row 57"):
        gram(COUNTS, root / "obs/partial", features)
    with pytest.raises(ValueError, match="y contains NaN in row 57"):
        KernelRidge(features).fit(COUNTS, root / "obs/gap")
    with pytest.raises(ValueError, match=r"'X', 'layers/twice', .*'obs/kind'"):
        open_array(root)


@pytest.mark.parametrize(("stored", "names"), [([7, 9], [7, 9]), ([b"p", b"q"], ["p", "q"])])
def test_samples_in_columns_are_read_a_few_at_a_time(tmp_path, monkeypatch, stored, names):
    monkeypatch.setattr(reading, "_TARGET_READ_BYTES", 1)
    data = xr.Dataset({"X": (("gene", "sample"), X.T[:2])}, {"gene": stored})
    data.to_zarr(tmp_path, zarr_format=2, encoding={"X": {"chunks": (2, 40)}})
    lazy = reading.open_transposed(reading.Location.of(tmp_path / "X"))
    assert (lazy.chunks, reading.stored_names(tmp_path / "X", 0)) == (((40, 40, 20), (2,)), names)
    np.testing.assert_array_equal(lazy, X[:, :2])


@pytest.mark.parametrize("dtype", ["timedelta64[ns]", "datetime64[ns]"])
def test_times_are_never_taken_raw(tmp_path, dtype):
    xr.Dataset({"t": ("row", np.arange(1, 4).astype(dtype))}).to_zarr(tmp_path, consolidated=False)
    with pytest.raises(ValueError, match="holds times"):
        open_array(tmp_path / "t")
