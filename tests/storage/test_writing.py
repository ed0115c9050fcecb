import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

from dask_rff import KernelRidge, open_array, write_array
from tests.platforms import needs_symlinks
from tests.support import chunkings, labelled, regression, unknown_lengths

X, Y = regression(100)
_, LABELS = labelled(100)


@pytest.mark.slow
@given(chunkings(100), chunkings(4), st.booleans())
def test_any_chunks(tmp_path_factory, rows, columns, unknown):
    path = tmp_path_factory.mktemp("out")
    write_array(unknown_lengths(X, rows) if unknown else da.from_array(X, (rows, columns)), path)
    np.testing.assert_array_equal(zarr.open_array(path)[:], X)


@pytest.mark.parametrize(
    "values",
    [
        LABELS,
        LABELS.astype(object),
        np.zeros(100),
        X > 0,
        np.full((9, 2), np.nan),
        X[:0],
        X[:, :0],
        np.arange(10**5),
    ],
)
@pytest.mark.parametrize("convert", [np.asarray, lambda a: da.from_array(a, chunks=999)])
def test_any_values(tmp_path, values, convert):
    write_array(convert(values), tmp_path)
    np.testing.assert_array_equal(open_array(tmp_path).compute(), values)


def test_sparse_chunks_on_a_cluster(tmp_path, client):
    write_array(da.from_array(X, chunks=(1, 3)).map_blocks(scipy.sparse.csr_array), tmp_path)
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[:], X)


def test_only_an_array_is_overwritten_and_only_on_request(tmp_path):
    write_array(X, tmp_path / "out")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_array(Y, tmp_path / "out")
    write_array(Y, tmp_path / "out", overwrite=True)
    np.testing.assert_array_equal(open_array(tmp_path / "out"), Y)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    zarr.open_group(tmp_path / "group")
    (tmp_path / "notes.txt").write_text("keep")
    for path in (tmp_path, tmp_path / "group", tmp_path / "notes.txt"):
        with pytest.raises(FileExistsError, match="not a Zarr array"):
            write_array(Y, path, overwrite=True)


@pytest.mark.parametrize("opener", [open_array, da.from_zarr])
@pytest.mark.parametrize(
    "target", ["X", pytest.param("link", marks=needs_symlinks), "X/inside", "."]
)
def test_never_over_its_own_input(tmp_path, opener, target):
    write_array(X, tmp_path / "X")
    if target == "link":
        (tmp_path / "link").symlink_to(tmp_path / "X")
    prediction = KernelRidge().fit(X, Y).predict(opener(tmp_path / "X") + 1)
    with pytest.raises(ValueError, match="is computed from"):
        write_array(prediction, tmp_path / target, overwrite=True)
    np.testing.assert_array_equal(open_array(tmp_path / "X"), X)


def test_a_failed_write_is_never_accepted(tmp_path):
    bad = np.array([*LABELS, None], dtype=object)
    write_array(X, tmp_path / "old")
    for name in ("old", "new"):
        with pytest.raises(ValueError, match="Row 100 holds None"):
            write_array(bad, tmp_path / name, overwrite=True)
    np.testing.assert_array_equal(open_array(tmp_path / "old"), X)
    with pytest.raises(ValueError, match="incomplete"):
        open_array(tmp_path / "new")


def test_a_chunk_lost_later_is_an_error(tmp_path):
    write_array(X, tmp_path)
    (tmp_path / "c/0/0").unlink()
    (tmp_path / "c/0/._0").touch()
    with pytest.raises(ValueError, match="1 of its 1 chunks are gone"):
        open_array(tmp_path)


@pytest.mark.parametrize(
    "lazy",
    [
        dd.from_pandas(pd.Series([1, None], dtype="Int64")),
        dd.from_pandas(pd.Series([True, None], dtype="boolean")),
        da.from_array(np.array([1, 0.5])).map_blocks(np.copy, dtype=int),
        da.from_array(np.array(["a", 2], dtype=object), chunks=2),
    ],
)
def test_a_value_that_storing_would_change_is_refused(tmp_path, lazy):
    with pytest.raises(ValueError, match=r"Row 1 holds .* cannot store"):
        write_array(lazy, tmp_path)


@pytest.mark.filterwarnings("ignore:.*[cC]onsolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_members_of_an_xarray_store_are_left_alone(tmp_path, version):
    xr.Dataset({"v": ("row", [1, 2, 3])}).to_zarr(tmp_path, zarr_format=version)
    with pytest.raises(ValueError, match="a store of its own"):
        write_array([7.0, 8, 9], tmp_path / "v", overwrite=True)
    assert xr.open_zarr(tmp_path)["v"].to_numpy().tolist() == [1, 2, 3]


def test_column_names_are_kept(tmp_path):
    write_array(pd.DataFrame(X, columns=list("abcd")), tmp_path)
    assert KernelRidge().fit(tmp_path, Y).feature_names_in_.tolist() == list("abcd")
