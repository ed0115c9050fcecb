"""Every kind of input gives the result of plain NumPy."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr

from dask_rff import (
    GramSearchCV,
    IdentityFeatures,
    KernelRidge,
    RandomFourierFeatures,
    SignedNMF,
    SignedNMFClassifier,
    gram,
)
from tests.support import assert_close, labelled, regression, unknown_lengths

X, Y = regression(120)
X[np.abs(X) < 0.5] = 0
_, LABELS = labelled(120)
WEIGHTS = np.arange(120.0) % 4
FEATURES = RandomFourierFeatures(16, standardize=True)


def frame(values):
    return pd.Series(values) if values.ndim == 1 else pd.DataFrame(values).add_prefix("c")


def chunked(values):
    return da.from_array(values, chunks=(35, 3)[: values.ndim])


IN_MEMORY = {
    "list": np.ndarray.tolist,
    "fortran": np.asfortranarray,
    "object": lambda a: a.astype(object),
    "pandas": frame,
    "nullable": lambda a: frame(a).convert_dtypes(),
    "arrow": lambda a: frame(a).convert_dtypes(dtype_backend="pyarrow"),
    "xarray": xr.DataArray,
}
LAZY = {
    "dask": chunked,
    "unknown": lambda a: unknown_lengths(a, 50),
    "zarr": lambda a: zarr.create_array({}, data=a.astype("T") if a.dtype.kind == "U" else a),
    "dask frame": lambda a: dd.from_pandas(frame(a), npartitions=3),
    "nullable dask frame": lambda a: dd.from_pandas(frame(a).convert_dtypes(), npartitions=3),
    "lazy xarray": lambda a: xr.DataArray(chunked(a)),
}
SPARSE = {
    "csr": scipy.sparse.csr_array,
    "coo": scipy.sparse.coo_matrix,
    "sparse frame": lambda a: frame(a).astype(pd.SparseDtype(float, 0)),
    "lazy csr": lambda a: chunked(a).map_blocks(scipy.sparse.csr_array),
    "lazy csc": lambda a: chunked(a).map_blocks(scipy.sparse.csc_matrix),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", IN_MEMORY | LAZY)
@pytest.mark.parametrize(("estimator", "y"), [(SignedNMF, Y), (SignedNMFClassifier, LABELS)])
def test_dense_kinds(kind, estimator, y):
    convert = (IN_MEMORY | LAZY)[kind]
    expected = estimator(FEATURES).fit(X, y, WEIGHTS)
    model = estimator(FEATURES, block_size=8).fit(convert(X), convert(y), convert(WEIGHTS))
    B = model.transform(convert(X))
    assert isinstance(B, da.Array if kind in LAZY else np.ndarray)
    assert_close(np.asarray(B), expected.transform(X))
    assert model.score(convert(X), convert(y)) == pytest.approx(expected.score(X, y))


@pytest.mark.parametrize("kind", SPARSE)
def test_sparse_kinds(kind):
    model = SignedNMF(FEATURES, block_size=8).fit(SPARSE[kind](X), SPARSE[kind](Y))
    assert_close(model.predict(SPARSE[kind](X)), SignedNMF(FEATURES).fit(X, Y).predict(X))


def test_a_filtered_parquet_table_with_categories(tmp_path):
    table = frame(X).assign(label=pd.Categorical(LABELS), flag=X[:, 0] > 0, count=np.arange(120))
    dd.from_pandas(table, npartitions=6).to_parquet(tmp_path / "table")
    lazy, columns = dd.read_parquet(tmp_path / "table"), ["c0", "c1", "flag", "count"]
    lazy, table = lazy[lazy["count"] > 45], table[table["count"] > 45]
    g = gram(lazy[columns], lazy["label"], FEATURES)
    assert_close(g.G0, gram(table[columns].to_numpy(float), LABELS[46:], FEATURES).G0)


@pytest.mark.parametrize("convert", [lambda f: f, lambda f: dd.from_pandas(f, 2), xr.DataArray])
def test_reordered_columns_are_refused(convert):
    named, swapped = convert(frame(X)), convert(frame(X).iloc[:, ::-1])
    model = SignedNMF(FEATURES).fit(named, Y)
    assert model.feature_names_in_.tolist() == ["c0", "c1", "c2", "c3"]
    with pytest.raises(ValueError, match="same order"):
        model.predict(swapped)
    fixed = RandomFourierFeatures(8, gamma=1.0)
    with pytest.raises(ValueError, match="different columns"):
        gram(named, Y, fixed) + gram(swapped, Y, fixed)


def shuffles(table):
    names = pd.DataFrame({"key": range(50), "name": range(50)})
    yield table.sort_values("key")
    yield table.set_index("key")
    yield table.shuffle("key")
    yield table.merge(dd.from_pandas(names, npartitions=3), on="key", broadcast=False)


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
def test_columns_of_a_shuffled_frame_stay_together(scheduler, request):
    if scheduler == "cluster":
        request.getfixturevalue("client")
    rows, _ = regression(4000, 2)
    table = frame(rows).assign(y=rows @ [2, -1], key=np.arange(4000) % 50, w=1.0 * (rows[:, 0] > 0))
    table["y"] += 9 * (1 - table["w"])
    for lazy in shuffles(dd.from_pandas(table.assign(fold=table["w"] - 1), npartitions=6)):
        inputs, model = (lazy[["c0", "c1"]], lazy["y"]), KernelRidge(IdentityFeatures(), alpha=0)
        assert_close(model.fit(*inputs, lazy["w"]).coef_, [2, -1])
        assert model.score(*inputs, lazy["w"]) == pytest.approx(1)
        assert GramSearchCV(model, {}).fit(
            *inputs, folds=lazy["fold"]
        ).best_score_ == pytest.approx(-81)


def test_columns_of_a_frame_share_its_reads():
    table, reads = frame(X).assign(y=Y[:, 0], w=WEIGHTS), []
    lazy = dd.from_map(lambda i: reads.append(i) or table[i : i + 40], [0, 40, 80], meta=table[:0])
    gram(lazy[["c0", "c1"]], lazy["y"], IdentityFeatures(), sample_weight=lazy["w"])
    assert sorted(reads) == [0, 40, 80]


@pytest.mark.parametrize("convert", [lambda y: y, lambda y: dd.from_pandas(y, npartitions=2)])
@pytest.mark.parametrize(
    ("labels", "dtype", "kind"),
    [
        ([2**60, 2**60 + 1], "Int64", "i"),
        ([3, 4], "int64[pyarrow]", "i"),
        ([False, True], "boolean", "b"),
        ([5, 2**63 + 5], "uint64", "u"),
        ([3, 4], "category", "i"),
    ],
)
def test_labels_keep_their_values(convert, labels, dtype, kind):
    y = convert(pd.Series(labels * 60, dtype=dtype))
    classes = SignedNMFClassifier(FEATURES).fit(X, y).classes_
    assert (classes.tolist(), classes.dtype.kind) == (labels, kind)
    assert gram(X, y, FEATURES).classes is None


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        xr.DataArray,
        lambda a: da.from_array(a, chunks=(35, 1, 1, 1)),
        lambda a: da.from_array(a, chunks=50)[da.ones(120, dtype=bool, chunks=50)],
        lambda a: zarr.create_array({}, data=a, chunks=(50, 1, 2, 1)),
    ],
)
def test_images_are_flattened(convert):
    images, expected = convert(X.reshape(120, 2, 2, 1)), KernelRidge(FEATURES).fit(X, Y)
    assert_close(
        np.asarray(KernelRidge(FEATURES).fit(images, Y).predict(images)), expected.predict(X)
    )


def test_results_can_be_assigned_to_a_parquet_table(tmp_path):
    wide = frame(np.c_[X, np.tile(Y, 8)]).set_axis(np.arange(120) * 3)
    dd.from_pandas(wide, npartitions=12).to_parquet(tmp_path)
    table, names = dd.read_parquet(tmp_path), ["c0", "c1", "c2", "c3"]
    model = KernelRidge(FEATURES).fit(wide[names], Y[:, 0])
    found = table.assign(fitted=model.predict(table[names]))[["c0", "fitted"]].compute()
    pd.testing.assert_frame_equal(found, wide[["c0"]].assign(fitted=model.predict(wide[names])))


@pytest.mark.parametrize("convert", [frame, LAZY["dask frame"]])
@pytest.mark.parametrize("features", [FEATURES, IdentityFeatures()])
def test_a_bad_value_is_placed_by_its_column_s_name(convert, features):
    bad, model = X.copy(), KernelRidge(features).fit(frame(X), Y)
    bad[57, 2] = np.nan
    calls = [
        lambda rows: gram(rows, Y, features),
        lambda rows: KernelRidge(features).fit(rows, Y),
        lambda rows: GramSearchCV(model, {"alpha": [1]}).fit(rows, Y, folds=np.arange(120) % 2),
        lambda rows: model.score(rows, Y),
        lambda rows: np.asarray(model.predict(rows)),
        lambda rows: np.asarray(model.features_.transform(rows)),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="NaN at column 'c2' in row"):
            call(convert(bad))


def test_the_path_of_a_table_that_is_not_there(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"table\.parquet"):
        KernelRidge().fit(tmp_path / "table.parquet", Y)
