"""One row as a dict gets the answer, the warnings and the errors of the same row in a frame."""

import datetime
import pickle
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_rff import AutoKernelRegressor, KernelRidge, RandomFourierFeatures, TableEncoder
from dask_rff.inputs import record
from dask_rff.inputs.grammar.categories import loose_keys, normalize, plain_keys
from dask_rff.inputs.raw import as_text, column_of

NUMBERS = [0, 3, -0.0, 2.5, 1e300, -1e308, 2**60, 10**30, np.float32(0.1), np.int8(3), True]
NUMBERS += [np.timedelta64(1, "s"), pd.Timestamp("1960-01-05 01:02:03.000000999")]
MISSING = [None, np.nan, pd.NA, pd.NaT, "", "NA"]
TEXTS = ["1,200.5", "7", "007", "shop 3", " SHOP3 ", "shop 150", "shop 9999", "Côte", "True", "x"]
DATES = ["2020-03-01", "2031-02-03T04:05:06", "2020-02-30", "2020-03-01T10:00Z", "03/04/2020"]
DATES += [datetime.date(2020, 3, 1), datetime.datetime(1969, 5, 6, 7, 8, 9, 10)]
DATES += [pd.Timestamp("2020-03-01 10:30"), pd.Timestamp("2020-03-01", tz="UTC")]


def table(n_rows=1500):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "size": rng.lognormal(size=n_rows),
            "rooms": rng.integers(0, 6, n_rows),
            "age": np.where(rng.random(n_rows) < 0.1, np.nan, rng.normal(size=n_rows)),
            "share": [f"{value}%" for value in rng.integers(20, 90, n_rows)],
            "shop": [f"shop {number}" for number in rng.integers(0, 200, n_rows)],
            "kind": rng.choice(["7", "Côte", "x", None], n_rows),
            "is_new": rng.random(n_rows) < 0.5,
            "day": pd.to_datetime(rng.integers(18_300, 18_360, n_rows), unit="D"),
            "time": pd.to_datetime(rng.integers(1.58e9, 1.59e9, n_rows), unit="s"),
            "constant": 1,
        }
    )
    return X, np.log(X["size"]) * X["is_new"] + X["rooms"] % 2 + rng.normal(0, 0.1, n_rows)


@pytest.fixture(scope="module", params=["self-tuning", "ridge"])
def model(request):
    if request.param == "self-tuning":
        return AutoKernelRegressor(20).fit(*table())
    encoder = TableEncoder(target_means=True)
    return KernelRidge(RandomFourierFeatures(20, encoder=encoder)).fit(*table())


def outcome(model, X):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return model.predict(X), {str(warning.message) for warning in caught}
        except ValueError as error:
            return np.zeros(1), str(error)


@pytest.mark.parametrize("column", table(5)[0].columns)
def test_any_value_is_read_as_in_a_frame(model, column):
    usual = table()[0].iloc[0].to_dict() | {"share": 50}
    for value in [*NUMBERS, np.inf, *MISSING, *TEXTS, *DATES]:
        row = usual | {column: value}
        prediction, messages = outcome(model, row)
        expected, expected_messages = outcome(model, pd.DataFrame([row]))
        assert messages == expected_messages, value
        np.testing.assert_allclose(prediction, expected, rtol=1e-9, err_msg=repr(value))


def test_plain_values_need_no_table(model, monkeypatch):
    X = table()[0][:50].assign(share=50, kind="x")
    expected = model.predict(X)
    for module in ("inputs.record", "encoding.table", "encoding.column_values"):
        monkeypatch.setattr(f"dask_rff.{module}.column_of", None)
    rows = X.assign(time=X["time"].astype(str)).to_dict("records")
    predictions = np.concatenate([model.predict(row) for row in rows])
    np.testing.assert_allclose(predictions, expected, rtol=1e-9)


def test_a_record_serves_as_raw_rows():
    copied = pickle.loads(pickle.dumps(record.Record([1.5, "a"])))
    assert [column.to_pylist() for column in copied.columns] == [[1.5], ["a"]]


@settings(max_examples=300)
@given(st.text("01ETetruflsnaN_-/ .", max_size=6) | st.integers() | st.booleans())
def test_plain_keys_are_those_of_the_general_rules(value):
    keys = plain_keys(value)
    if keys is not None:
        names = normalize(as_text(column_of(value)))
        assert list(keys) == pa.concat_arrays([names, loose_keys(names)]).to_pylist()
