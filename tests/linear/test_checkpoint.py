import re
import shutil
import warnings
from collections import Counter

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr

from dask_rff import NystromFeatures, RandomFourierFeatures, gram, open_array, write_array
from tests.support import CountingSource, labelled, regression, resuming, unknown_lengths

X, Y = regression(1000)
_, LABELS = labelled(1000)
FEATURES = RandomFourierFeatures(12, gamma=1.0)


def lazy(values, rows=50):
    return da.from_array(values, chunks=(rows, *values.shape[1:]))


@pytest.mark.parametrize("features", [FEATURES, NystromFeatures(12).fit(X)])
@pytest.mark.parametrize("y", [Y, LABELS, LABELS.astype("S"), LABELS == "bee"])
def test_a_finished_checkpoint_is_one_part_and_sums_no_row_again(tmp_path, features, y):
    options = {"block_size": 5, "classes": "auto" if y.ndim == 1 else None}
    expected, source = gram(lazy(X), y, features, **options), CountingSource(X)
    gram(lazy(X), y, features, **options, checkpoint=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "checkpoint.json",
        "float64-0-20.npz",
    ]
    with resuming("1,000 of 1,000 rows are done"):
        again = gram(source.lazy(50), y, features, **options, checkpoint=tmp_path)
    # An array that cannot be looked into is read once, to compare its rows.
    assert Counter(source.reads)[500] == 1
    assert repr(again) == repr(expected)
    np.testing.assert_array_equal(again.S, expected.S)
    np.testing.assert_array_equal(again.G0, expected.G0)


def test_a_cluster_resumes_after_a_bad_chunk_is_mended(tmp_path, client):
    bad, options = X.copy(), {"block_size": 5, "checkpoint": tmp_path}
    bad[500] = np.nan
    with pytest.raises(ValueError, match="row 500"):
        gram(unknown_lengths(bad, 50), Y, FEATURES, **options)
    # The cluster may reach the bad chunk before it has stored any part.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Resuming .* are done\.$")
        resumed = gram(unknown_lengths(X, 50), Y, FEATURES, **options)
    np.testing.assert_array_equal(resumed.S, gram(lazy(X), Y, FEATURES, block_size=5).S)


@pytest.mark.parametrize(
    ("changes", "what"),
    [
        ({"X": lazy(X + 1e-9)}, "data"),
        ({"y": np.where(np.arange(1000)[:, None] == 500, 0, Y)}, "data"),
        ({"sample_weight": np.ones(1000)}, "data"),
        ({"X": lazy(X, 40)}, "chunks"),
        ({"block_size": 7}, "chunks or block_size"),
        ({"features": RandomFourierFeatures(12, gamma=1.0, random_state=1)}, "features"),
    ],
)
def test_another_job_is_refused(tmp_path, changes, what):
    job = {"X": lazy(X), "y": Y, "features": FEATURES, "checkpoint": tmp_path}
    gram(**job)
    with pytest.raises(ValueError, match=f"another job, which differs in its {what}"):
        gram(**job | changes)


@pytest.mark.parametrize("kind", ["zarr", "zip", "parquet"])
def test_a_store_with_one_value_changed_is_refused(tmp_path, kind):
    def stored(values):
        if kind == "parquet":
            pd.DataFrame(values).add_prefix("c").to_parquet(tmp_path / "X")
            return lambda: dd.read_parquet(tmp_path / "X")
        zarr.create_array(tmp_path / "X", data=values, compressors=None, overwrite=True)
        path = tmp_path / "X"
        archive = shutil.make_archive(path, "zip", path) if kind == "zip" else path
        return lambda: archive

    source, job = stored(X), {"y": Y, "features": FEATURES, "checkpoint": tmp_path / "work"}
    with resuming(r"are done\.$"):
        np.testing.assert_array_equal(gram(source(), **job).S, gram(source(), **job).S)
    with pytest.raises(ValueError, match="differs in its data"):
        gram(stored(np.where(X[500, 1] == X, 0.1, X))(), **job)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-99], lambda b: b"", lambda b: b[:900] + b"?" + b[901:]]
)
def test_a_damaged_part_is_computed_again(tmp_path, damage):
    expected = gram(X, Y, FEATURES, checkpoint=tmp_path)
    (part,) = tmp_path.glob("*.npz")
    part.write_bytes(damage(part.read_bytes()))
    with pytest.warns(UserWarning, match="is damaged"):
        np.testing.assert_array_equal(gram(X, Y, FEATURES, checkpoint=tmp_path).S, expected.S)


def test_a_folder_of_other_things_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("keep")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(ValueError, match="not a checkpoint"):
            gram(X, Y, FEATURES, checkpoint=path)


def with_outlier():
    values = X.copy()
    values[500] = 50
    return values


@pytest.mark.parametrize("kind", ["memory", "store", "foreign"])
@pytest.mark.parametrize("clipped_first", [False, True])
def test_another_expression_with_the_same_ends_is_refused(tmp_path, kind, clipped_first):
    write_array(with_outlier(), tmp_path / "X")
    rows = {
        "memory": lazy(with_outlier()),
        "store": open_array(tmp_path / "X"),
        "foreign": CountingSource(with_outlier()).lazy(50) + 0,
    }[kind]
    first, second = (rows.clip(-5, 5), rows) if clipped_first else (rows, rows.clip(-5, 5))
    gram(first, Y, FEATURES, checkpoint=tmp_path / "work")
    with pytest.raises(ValueError, match="differs in its data"):
        gram(second, Y, FEATURES, checkpoint=tmp_path / "work")


def test_another_expression_with_the_same_rows_resumes(tmp_path):
    expected = gram(lazy(X) * 2, Y, FEATURES, checkpoint=tmp_path)
    with resuming(r"are done\.$"):
        resumed = gram(lazy(X) + lazy(X), Y, FEATURES, checkpoint=tmp_path)
    np.testing.assert_array_equal(resumed.S, expected.S)


def test_the_same_expression_of_a_store_is_not_read_again(tmp_path, monkeypatch):
    write_array(X, tmp_path / "X")
    job = {"y": Y, "features": FEATURES, "checkpoint": tmp_path / "work"}
    expected = gram(np.tanh(open_array(tmp_path / "X") / 3), **job)
    monkeypatch.delattr("dask_rff.engine.checkpoints.tree._recompute_digests")
    with resuming(r"are done\.$"):
        resumed = gram(np.tanh(open_array(tmp_path / "X") / 3), **job)
    np.testing.assert_array_equal(resumed.S, expected.S)


def test_a_function_that_may_read_anything_resumes_only_on_the_same_rows(tmp_path):
    np.save(path := tmp_path / "X.npy", X)
    rows = da.map_blocks(
        lambda block_id=None: np.load(path)[50 * block_id[0] :][:50],
        chunks=lazy(X).chunks,
        meta=X[:0],
    )
    gram(rows, Y, FEATURES, checkpoint=tmp_path / "work")
    with resuming():
        gram(rows, Y, FEATURES, checkpoint=tmp_path / "work")
    np.save(path, X + (np.arange(1000) == 500)[:, None])
    with pytest.raises(ValueError, match="differs in its data"):
        gram(rows, Y, FEATURES, checkpoint=tmp_path / "work")


@pytest.mark.parametrize("content", [b"", b'{"format": 1, "jo', b"[]", b'{"format": 2}', b"\xff"])
def test_a_damaged_description_is_a_plain_error(tmp_path, content):
    gram(X, Y, FEATURES, checkpoint=tmp_path)
    (tmp_path / "checkpoint.json").write_bytes(content)
    with pytest.raises(ValueError, match=re.escape(f"The checkpoint {tmp_path} is damaged")):
        gram(X, Y, FEATURES, checkpoint=tmp_path)


@pytest.mark.filterwarnings("ignore:Resuming", "ignore:.* is damaged, and is computed again")
def test_no_flipped_bit_in_a_part_changes_the_result(tmp_path):
    expected, rng = gram(X, Y, FEATURES, checkpoint=tmp_path), np.random.default_rng(0)
    (part,) = tmp_path.glob("*.npz")
    sound = part.read_bytes()
    for place in rng.integers(len(sound), size=60):
        damaged = bytearray(sound)
        damaged[place] ^= 1 << int(rng.integers(8))
        part.write_bytes(damaged)
        found = gram(X, Y, FEATURES, checkpoint=tmp_path)
        np.testing.assert_array_equal(found.S, expected.S)
        np.testing.assert_array_equal(found.G0, expected.G0)


def test_a_part_of_another_job_is_computed_again(tmp_path):
    expected = gram(X, Y, FEATURES, checkpoint=tmp_path / "ours")
    gram(X + 1, Y, FEATURES, checkpoint=tmp_path / "theirs")
    shutil.copy(*(tmp_path / "theirs").glob("*.npz"), tmp_path / "ours")
    with pytest.warns(UserWarning, match="is from another job, and is computed again"):
        found = gram(X, Y, FEATURES, checkpoint=tmp_path / "ours")
    np.testing.assert_array_equal(found.S, expected.S)


def test_rows_that_a_cluster_holds(tmp_path, client):
    rows = (lazy(with_outlier()) + 0).persist()
    expected = gram(rows, Y, FEATURES, checkpoint=tmp_path)
    with resuming():
        np.testing.assert_array_equal(gram(rows, Y, FEATURES, checkpoint=tmp_path).S, expected.S)
    with pytest.raises(ValueError, match="differs in its data"):
        gram(rows.clip(-5, 5).persist(), Y, FEATURES, checkpoint=tmp_path)
