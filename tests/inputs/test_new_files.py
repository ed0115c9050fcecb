"""A model reads new files as it read its own, in any process."""

import gzip
import multiprocessing
from itertools import product
from types import SimpleNamespace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dask_rff import (
    KernelRidge,
    KernelRidgeClassifier,
    RandomFourierFeatures,
    TableEncoder,
    load,
    open_table,
    save,
)
from dask_rff.inputs.delimited.content import _UnpackedCopy
from tests.inputs.files import written
from tests.platforms import needs_fork

_rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(_rng.integers(0, 300, 200), "D"),
        "km": _rng.integers(1000, 9000, 200) / 1000,
        "code": _rng.choice(["007", "12", "A1"], 200),
        "town": _rng.choice(["Ayr", "Ely", "NA"], 200),
    }
)
TABLE["y"] = TABLE["km"] + TABLE["day"].dt.month + (TABLE["code"] == "007")
GERMAN = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y", "index": False}


def fitted(X, **encoder):
    return KernelRidge(RandomFourierFeatures(64, encoder=TableEncoder(**encoder))).fit(X, "y")


def test_what_a_new_file_leaves_open_is_settled_as_in_the_fit():
    save(fitted(open_table(written(TABLE.to_csv(**GERMAN)), decimal=",")), "model")
    new = written("day;km;code;town\n01.02.2024;1,234;007;NA\n", "new.csv")
    clean = {"day": pd.Timestamp("2024-02-01"), "km": 1.234, "code": "007", "town": "NA"}
    expected = fitted(TABLE).predict(pd.DataFrame([clean]))
    np.testing.assert_allclose(load("model").predict(new).compute(), expected)


def test_the_keywords_of_the_fit_serve_for_new_files():
    text = TABLE.replace({"Ayr": "Köln"}).assign(km=TABLE["km"].mask(TABLE["km"] < 2, -999))
    path = written(text.to_csv(index=False).encode("cp1252"))
    table = open_table(path, encoding="cp1252", missing=["-999"])
    model = fitted(table)
    np.testing.assert_array_equal(model.predict(path).compute(), model.predict(table).compute())


def forms_of(table):
    table.to_csv("form.csv", index=False)
    table.to_parquet("form.parquet")
    return [table, "form.csv", "form.parquet", dd.from_pandas(table, 2), pa.table(table)]


def test_a_mark_for_gaps_holds_in_every_form_of_new_rows():
    is_gap = TABLE["km"] < 3
    marked = TABLE.assign(km=TABLE["km"].mask(is_gap, -999), town=TABLE["town"].mask(is_gap, "x"))
    forms = [*forms_of(marked), marked.to_dict("records"), open_table("form.csv")]
    model = fitted(open_table("form.csv", missing=["-999", "x"]))
    clean = TABLE.assign(**{name: TABLE[name].mask(is_gap) for name in ("km", "town")})
    for form in forms:
        np.testing.assert_allclose(model.predict(form), model.predict(clean))


@pytest.mark.parametrize("levels", [[1e-5, 1e-4, 1e-7, 1e21], pd.date_range("2024", periods=4)])
def test_categories_of_any_type_match_their_own_files(levels):
    table = pd.DataFrame({"v": pd.Categorical(np.tile(levels, 9)), "y": np.arange(36.0) % 4})
    for form, model in product(forms_of(table), (fitted(table), fitted(table, categorical=["v"]))):
        np.testing.assert_allclose(model.predict(form), model.predict(table))


@pytest.mark.parametrize("unit", "YW")
def test_periods_survive_parquet(unit):
    table = pd.DataFrame({"v": pd.period_range("2000", periods=20, freq=unit), "y": range(20)})
    table.to_parquet("t.parquet")
    np.testing.assert_allclose(fitted(table).predict("t.parquet"), fitted(table).predict(table))


def test_a_total_is_pointed_out_in_every_form():
    table = TABLE[["town", "km", "y"]].copy()
    table.loc[200] = ["All", *table[["km", "y"]].sum()]
    for form in forms_of(table):
        with pytest.warns(UserWarning, match="last row .* the others"):
            fitted(form)


def test_an_empty_label_is_a_gap_in_every_form():
    model = KernelRidgeClassifier(RandomFourierFeatures(16))
    for form in forms_of(pd.DataFrame({"x": np.arange(30.0), "y": ["yes", "no", ""] * 10})):
        with pytest.warns(UserWarning, match="10 of 30 rows have no target"):
            assert model.fit(form, "y").classes_.tolist() == ["no", "yes"]
    with pytest.raises(ValueError, match="empty label in row"):
        model.fit(np.c_[:30], ["yes", "no", ""] * 10)


@pytest.mark.parametrize(
    ("cells", "new", "message"),
    [
        (["1950-08-25", "1999-01-01"], "25-AUG-55", "in 1955 or in 2055"),
        (["25:30.5", "21:10.0"], "25:30", "'25:30'"),
    ],
)
def test_new_text_that_may_mean_something_else_is_refused(cells, new, message):
    with pytest.raises(ValueError, match=message):
        fitted(pd.DataFrame({"v": cells * 5, "y": range(10)})).predict({"v": new})


def test_shares_after_a_fit_on_percentages_are_pointed_out():
    model = fitted(pd.DataFrame({"v": [f"{i}.50%" for i in range(60)], "y": range(60)}))
    assert model.predict({"v": "0.5%"}) == pytest.approx(0, abs=2)
    with pytest.warns(UserWarning, match="the fit had percentages"):
        model.predict({"v": [0.2, 0.5, 0.3]})


def test_a_record_is_matched_by_loose_names_and_keeps_its_digits_beside_a_gap():
    ids = 10**17 + np.arange(4)
    model = fitted(pd.DataFrame({"Shop": ids.repeat(5), "y": range(20)}), categorical=["Shop"])
    records = [{"Shop": int(own)} for own in ids]
    np.testing.assert_allclose(
        model.predict([*records, {"Shop": None}])[:4], model.predict(records)
    )
    np.testing.assert_allclose(model.predict(pd.DataFrame({" shop": ids})), model.predict(records))


def test_a_part_in_which_a_column_is_empty_fits_the_others(tmp_path):
    (folder := tmp_path / "parts").mkdir()
    TABLE[:100].assign(day=np.nan, town=np.nan).to_parquet(folder / "0.parquet")
    TABLE[100:].to_parquet(folder / "1.parquet")
    found = open_table(folder).compute()
    for name in ("day", "town"):
        assert found[name][:100].isna().all()
        assert found[name][100:].tolist() == TABLE[name][100:].tolist()


def test_a_column_that_matches_no_level_is_pointed_out():
    model = fitted(TABLE)
    with pytest.warns(UserWarning, match="'town' of X matches no category"):
        model.predict(TABLE.assign(town="Looe"))


@pytest.mark.parametrize("means", [False, True])
def test_the_order_of_the_columns_does_not_change_a_fit(means):
    found = fitted(TABLE.iloc[:, ::-1], target_means=means).predict(TABLE)
    np.testing.assert_allclose(found, fitted(TABLE, target_means=means).predict(TABLE), rtol=1e-6)


def total(path):
    return open_table(path)["km"].sum().compute()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.usefixtures("small_blocks")
@needs_fork
def test_forked_processes_read_what_their_parent_has_read():
    path = written(gzip.compress(TABLE[:30].to_csv().encode()), "t.csv.gz")
    expected = total(path)
    with multiprocessing.get_context("fork").Pool(3) as pool:
        assert pool.map_async(total, [path] * 6).get(120) == [expected] * 6


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@needs_fork
def test_a_forked_child_that_drops_an_unpacked_file_leaves_its_parent_s_reads_right():
    data = np.random.default_rng(0).bytes(100_000)
    copies = [_UnpackedCopy(SimpleNamespace(unpack=lambda file: file.write(data)))]
    copies[0].read(20_000, 10)
    (child := multiprocessing.get_context("fork").Process(target=copies.clear)).start()
    child.join()
    assert copies[0].read(20_010, 30_000) == data[20_010:50_010]
