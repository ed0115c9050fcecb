"""A model reads new files as it read its own, in any process."""

import gzip
import multiprocessing
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from dask_rff import KernelRidge, RandomFourierFeatures, TableEncoder, load, open_table, save
from dask_rff.inputs.delimited.content import _Copy
from tests.inputs.files import written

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


def test_a_column_that_matches_no_level_is_pointed_out():
    model = fitted(TABLE)
    with pytest.warns(UserWarning, match="'town' of X matches no level"):
        model.predict(TABLE.assign(town="Looe"))


@pytest.mark.parametrize("means", [False, True])
def test_the_order_of_the_columns_does_not_change_a_fit(means):
    found = fitted(TABLE.iloc[:, ::-1], target_means=means).predict(TABLE)
    np.testing.assert_allclose(found, fitted(TABLE, target_means=means).predict(TABLE), rtol=1e-6)


def total(path):
    return open_table(path)["km"].sum().compute()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.usefixtures("small_blocks")
def test_forked_processes_read_what_their_parent_has_read():
    path = written(gzip.compress(TABLE[:30].to_csv().encode()), "t.csv.gz")
    expected = total(path)
    with multiprocessing.get_context("fork").Pool(3) as pool:
        assert pool.map_async(total, [path] * 6).get(120) == [expected] * 6


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_that_drops_an_unpacked_file_leaves_its_parent_s_reads_right():
    data = np.random.default_rng(0).bytes(100_000)
    copies = [_Copy(SimpleNamespace(unpack=lambda file: file.write(data)))]
    copies[0].read(20_000, 10)
    (child := multiprocessing.get_context("fork").Process(target=copies.clear)).start()
    child.join()
    assert copies[0].read(20_010, 30_000) == data[20_010:50_010]
