"""Parquet folders as Spark, Hive, pandas and Polars leave them."""

import datetime
from decimal import Decimal
from pathlib import Path

import deltalake
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dask_rff import TableEncoder, open_table, write_array
from dask_rff.inputs import parquet
from dask_rff.inputs.tables import is_table
from dask_rff.storage.location import Location
from tests.inputs.files import TEXT

TABLE = pd.DataFrame({"n": range(12), "x": np.arange(12) / 4, "s": pd.array(list("abc") * 4, TEXT)})


def put(table, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), path, **options)


def read(path="t", **options):
    assert is_table(Location.of(path))
    table = open_table(path, **options)
    for part in table.partitions:
        assert part.compute(scheduler="synchronous").dtypes.map(str).equals(table.dtypes.map(str))
    return table.compute()


@pytest.mark.parametrize(
    "key",
    [
        [1, 20, -3],
        [0.5, 1.0, 2.25],
        pd.array(["a b", "x/y=é", "NA"], TEXT),
        [True, False, True],
        pd.array([2**60 + 1, None, 3], "Int64"),
        pd.to_datetime(["2024-01-31", "2024-02-01", "2025-01-01"]).as_unit("us"),
    ],
    ids=["integers", "fractions", "text", "booleans", "null", "dates"],
)
@pytest.mark.parametrize("writer", ["arrow", "polars"])
def test_partition_keys_keep_their_values(key, writer):
    table = TABLE.assign(a=1, b=2, c=3, key=pd.Series(key).repeat(4).array)
    if writer == "arrow":
        pq.write_to_dataset(pa.table(table), "t", partition_cols=["a", "b", "c", "key"])
    else:
        # Polars stores the keys inside the files too.
        pl.from_pandas(table).write_parquet("t", partition_by=["a", "b", "c", "key"])
    pd.testing.assert_frame_equal(read().sort_values("n", ignore_index=True), table)


def test_only_finished_files_are_read_in_natural_order():
    for name, rows in {"000002_0": TABLE[:5], "000010_0": TABLE[5:9], "p.c000": TABLE[9:]}.items():
        put(rows.reset_index(drop=True), f"t/{name}")
    for name in ("_temporary/0/p.parquet", ".p.parquet", "p.parquet.tmp", "p.parquet._COPYING_"):
        put(TABLE, f"t/{name}")
    for name in ("_SUCCESS", "README.md", "k=1_$folder$"):
        Path("t", name).write_text("")
    pd.testing.assert_frame_equal(read(), TABLE)
    pd.testing.assert_frame_equal(read("t/000002_0"), TABLE[:5])


def test_the_keys_above_the_path_are_no_columns():
    put(TABLE, "year=2020/t/month=01/p.parquet")
    assert read("year=2020/t").iloc[0].to_dict() == {"n": 0, "x": 0, "s": "a", "month": 1}
    assert read("year=2020/t", text="month")["month"][0] == "01"


def test_files_whose_columns_differ():
    put({"a": [1], "b": pa.nulls(1), "c": pa.array(["x"]).dictionary_encode()}, "t/1.parquet")
    put({"c": ["y"], "b": ["z"], "a": [0.5], "d": [2**60 + 1]}, "t/2.parquet")
    put({"a": pa.array([], pa.int8())}, "t/3.parquet")
    found = read()
    assert (found["a"].tolist(), found.iloc[1].tolist()) == ([1, 0.5], [0.5, "z", "y", 2**60 + 1])
    assert found.iloc[0].isna().tolist() == [False, True, False, True]
    put({"a": ["text"]}, "t/4.parquet")
    with pytest.raises(ValueError, match=r"4\.parquet has the column 'a' as .*2\.parquet has"):
        open_table("t")


def test_types_are_exact():
    values = {
        "id": [2**60 + 1, None],
        "money": [Decimal("12345678901234567890.12"), None],
        "day": [datetime.date(2024, 1, 31), None],
        "tags": [["a", "b"], None],
    }
    put(values, "t.parquet", write_statistics=False)
    first = read("t.parquet").iloc[0].tolist()
    assert first == [2**60 + 1, values["money"][0], pd.Timestamp("2024-01-31"), ["a", "b"]]


@pytest.mark.parametrize("index", [["n"], ["s"], ["s", "n"]], ids=str)
def test_a_stored_index_is_the_index(index, monkeypatch):
    monkeypatch.setattr(parquet, "PART_BYTES", 1)
    table = TABLE.assign(n=3 * TABLE["n"] + 7).set_index(index)
    table.to_parquet("t.parquet", row_group_size=5)
    assert open_table("t.parquet").npartitions == 3
    pd.testing.assert_frame_equal(read("t.parquet"), table)


def test_an_index_stored_as_a_range_holds_only_for_all_its_rows():
    whole = pa.table(TABLE.set_index(pd.RangeIndex(5, 29, 2, name="id")))
    put(whole, "whole.parquet")
    put(whole.slice(3), "cut.parquet")
    assert read("whole.parquet").index.tolist() == list(range(5, 29, 2))
    assert read("cut.parquet").index.name is None


def test_keys_that_differ_only_as_text_stay_apart():
    for key in ("01", "1", "2"):
        put({"n": [int(key)]}, f"t/shop={key}/p.parquet")
    assert sorted(read()["shop"]) == ["01", "1", "2"]


def test_categoricals_stay_levels():
    table = pd.DataFrame({"zip": pd.Categorical([10, 20, 10, 30]), "x": [1.0, 2, 3, 5]})
    table = pd.concat([table, table], ignore_index=True)
    table.to_parquet("t.parquet")
    for form in (table, "t.parquet", open_table("t.parquet")):
        names = TableEncoder().fit(form).get_feature_names_out()
        assert names.tolist() == ["zip=10", "zip=20", "zip=30", "x"]


def test_int96_dates_do_not_wrap_round():
    days = [datetime.datetime(9999, 12, 31), datetime.datetime(1500, 1, 1)]
    put({"day": days}, "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert read("t.parquet")["day"].tolist() == days


def test_a_delta_table_gives_its_current_rows():
    deltalake.write_deltalake("t", pa.table(TABLE), partition_by=["s"])
    deltalake.DeltaTable("t").delete("n < 5")
    found = read().sort_values("n", ignore_index=True)
    pd.testing.assert_frame_equal(found, TABLE[5:].reset_index(drop=True))
    with pytest.raises(ValueError, match="lies in a Delta table"):
        open_table("t/s=a")


@pytest.mark.parametrize("log", [".hoodie/1.commit", "metadata/v1.metadata.json"])
def test_other_tables_with_a_log_are_refused(log):
    put(TABLE, "t/data/1.parquet")
    put(TABLE, f"t/{log}")
    with pytest.raises(ValueError, match="may hold deleted rows"):
        open_table("t")


def test_errors():
    Path("t").mkdir()
    with pytest.raises(FileNotFoundError, match="no Parquet file"):
        open_table("t")
    put(TABLE, "t/1.parquet")
    with pytest.raises(ValueError, match=r"\['decimal'\] are for CSV"):
        open_table("t", decimal=",")
    Path("t/2.parquet").write_bytes(Path("t/1.parquet").read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"2\.parquet cannot be read as Parquet"):
        open_table("t")


def test_zarr_is_no_table():
    write_array(np.ones((3, 2)), "X.txt")
    assert not any(is_table(Location.of(name)) for name in ("X.txt", "nowhere", "."))
