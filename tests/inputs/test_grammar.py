"""Text has the same values in a file and in a frame, and they are those that it stands for."""

from datetime import datetime, timedelta
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_rff import IdentityFeatures, KernelRidge, TableEncoder, load, save
from tests.inputs.files import read, written
from tests.saving.stores import Store


def in_file(cells):
    return read("v|n\n" + "".join(f"{cell}|1\n" for cell in cells), header=True)["v"].tolist()


def encoded(values):
    return TableEncoder().fit_transform(pd.DataFrame({"v": values}))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,5", "-2,25", "3"], [1.5, -2.25, 3]),
        (["1.234.567", "12", "1.000"], [1234567, 12, 1000]),
        (["1'234.5", "7", "0.5"], [1234.5, 7, 0.5]),
        (["12,34,567", "1,000", "3"], [1234567, 1000, 3]),
        (["(5)", "6", "−7", "8-"], [-5, 6, -7, -8]),
        (["$1,200.50", "-$3", "$0.10"], [1200.5, -3, 0.1]),
        (["12,5 €", "3 €", "1.000,0 €"], [12.5, 3, 1000]),
        (["5%", "12.5%", "0%"], [5, 12.5, 0]),
        (["１２", "3", "+4"], [12, 3, 4]),
        (["1:30:00", "0:00:05", "26:00:00"], [timedelta(seconds=s) for s in (5400, 5, 93600)]),
        (["120:30:00", "-1:30:00"], [timedelta(hours=120.5), timedelta(hours=-1.5)]),
        (["25:30.5", "1:02:03.5"], [timedelta(seconds=s) for s in (1530.5, 3723.5)]),
        (["2024-03", "2023-12", "2024-01"], [datetime(2024, 3, 1), datetime(2023, 12, 1)]),
        (["2024-Q2", "2023-Q4", "2024-Q1"], [datetime(2024, 4, 1), datetime(2023, 10, 1)]),
    ],
    ids=str,
)
def test_a_column_with_one_reading(cells, values):
    found = in_file(cells)
    assert found[: len(values)] == values
    np.testing.assert_allclose(encoded(cells), encoded(found))


SIGNS = ["{}", "+{}", "-{}", "−{}", "({})", "{}-"]
FORMATS = [
    *("%Y/%m/%d %H:%M", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d-%b-%Y %H:%M:%S"),
    *("%B %d, %Y %H:%M", "%a, %d %b %Y %H:%M", "%Y-%m-%dT%H:%M", "%d/%m/%y %H:%M"),
]


@given(
    st.lists(st.datetimes(datetime(1970, 1, 1), datetime(2049, 12, 31)), min_size=1, max_size=6),
    st.sampled_from(FORMATS),
)
def test_dates_come_back_as_strftime_wrote_them(dates, form):
    dates = [date.replace(second=0, microsecond=0) for date in [datetime(1999, 8, 25), *dates]]
    assert in_file([date.strftime(form) for date in dates]) == dates


@given(st.lists(st.integers(-(10**11), 10**11), max_size=6), st.sampled_from([",.", ".,", " ,"]))
def test_amounts_come_back_with_any_marks(cents, marks):
    amounts = [amount / 100 for amount in [123456, *cents]]
    cells = [f"{amount:,.2f}".translate(str.maketrans(",.", marks)) for amount in amounts]
    assert in_file(cells) == amounts


@pytest.mark.parametrize("marks", [",.", ".,", " ,"])
@pytest.mark.parametrize("form", ["{}", "{}%", "{} %", "{}€", "${}", "{}$", "{}°", "{} kg", "{}‰"])
def test_any_digits_go_with_any_sign_and_unit(form, marks):
    cells, amounts = [], []
    for size, places, sign in product([0, 7, 12, 123, 1234, 1234567], range(5), SIGNS):
        digits = f"{size + 0.25:,.{places}f}"
        cells.append(sign.format(form.format(digits.translate(str.maketrans(",.", marks)))))
        amounts.append(float(digits.replace(",", "")) * (1 if sign in ("{}", "+{}") else -1))
    assert in_file(cells) == amounts


def test_a_doubtful_century_is_refused_unless_a_format_is_given():
    text = "born\n01/15/55\n06/30/99\n"
    with pytest.raises(ValueError, match=r"'01/15/55' in row 1 .* in 1955 or in 2055"):
        read(text)
    assert read(text, date_format="%m/%d/%y")["born"].dt.year.tolist() == [2055, 1999]
    assert read("due\n01/15/2055\n06/30/24\n")["due"].dt.year.tolist() == [2055, 2024]


@pytest.mark.parametrize(
    "cell",
    [
        "25-AUG-24 01.02.03.000000000 PM",
        "25.08.2024 13:02:03,000",
        "25/08/2024 1:02:03 p. m.",
        "Sun Aug 25 2024 18:32:03 GMT+0530 (India Standard Time)",
        "2024-08-25T18:32:03+05:30[Asia/Kolkata]",
        "2024-08-25 13:02:03 +0000 UTC",
        "2024/08/25 3:02:03 PM GMT+2",
    ],
)
def test_the_timestamps_that_programs_write_by_default(cell):
    assert in_file([cell])[0].tz_localize(None) == datetime(2024, 8, 25, 13, 2, 3)


@pytest.mark.parametrize("mark", [".", "#DIV/0!", "#VALUE!", "(null)"])
def test_the_gaps_of_statistical_programs_and_spreadsheets(mark):
    np.testing.assert_array_equal(in_file(["1.5", mark, "2"]), [1.5, np.nan, 2])


@pytest.mark.parametrize(
    ("form", "message"),
    [("≈({}.17)*", "look like numbers or dates"), ("2024{:04d}", "look like dates")],
)
def test_values_that_are_not_read_for_what_they_are_are_pointed_out(form, message):
    cells = [form.format(100 * (1 + i % 12) + 1 + i % 25) for i in range(40)]
    with pytest.warns(UserWarning, match=message):
        TableEncoder().fit(pd.DataFrame({"v": cells, "x": range(40)}))


def test_minutes_are_not_read_as_hours():
    with pytest.raises(ValueError, match="'26:10' in row 2"):
        in_file(["25:30.5", "26:10"])


def test_a_null_label_in_an_arrow_dictionary_is_a_gap():
    levels = pa.DictionaryArray.from_arrays([0, 1, 2, 0], ["a", None, "b"])
    found = TableEncoder().fit_transform(pa.table({"v": levels}))
    np.testing.assert_array_equal(found, encoded(["a", None, "b", "a"]))


def test_the_128_bit_integers_of_polars_are_numbers():
    values = [2**100, -3, 2**90]
    found = TableEncoder().fit_transform(pl.DataFrame({"v": pl.Series(values, dtype=pl.Int128)}))
    np.testing.assert_allclose(found, encoded(np.array(values, float)))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ([" 12.50 ", " -   ", " 3.00 "], [12.5, 0, 3]),
        ([" $1,200.50 ", " $-   ", " $(3.00)"], [1200.5, 0, -3]),
        (["$ -", "$5", "-"], [0, 5, 0]),
        (["12,5 €", "- €", "–"], [12.5, 0, 0]),
        (["-", "1,200.00", "7.25"], [0, 1200, 7.25]),
        (["(5)", "-", "6"], [-5, 0, 6]),
        (["12.5", "-", "3"], [12.5, np.nan, 3]),
        (["12.5", " - ", "—", "3"], [12.5, np.nan, np.nan, 3]),
        (['="1.5"', '="-2"', '=""', "=3"], [1.5, -2, np.nan, 3]),
        (['="12"', "7", '="30"'], [12, 7, 30]),
    ],
    ids=str,
)
def test_dashes_and_formulas(cells, values):
    np.testing.assert_array_equal(in_file(cells), values)
    np.testing.assert_allclose(encoded(cells), encoded(values))


def test_a_dash_that_is_declared_missing_is_a_gap():
    assert read("v\n$5\n-\n$6\n", missing=["-"])["v"].count() == 2


def linear_model(cells):
    path = written("v|y\n" + "".join(f"{cell}|{i % 3}\n" for i, cell in enumerate(cells * 5)))
    return KernelRidge(IdentityFeatures(encoder=TableEncoder()), alpha=1.0).fit(path, "y")


@pytest.mark.parametrize(("cells", "value"), [(["$5", "$7", "$9"], 0), (["5", "-", "9"], np.nan)])
def test_a_new_dash_means_what_it_did_in_the_fit(cells, value):
    save(linear_model(cells), "model.zip")
    model = load("model.zip")
    expected = model.predict(pd.DataFrame({"v": [value]}))
    for dash in ("-", " -   "):
        assert model.predict({"v": dash}) == expected
        assert model.predict(written(f"v|n\n{dash}|1\n", "new.csv")).compute() == expected


@pytest.mark.parametrize(
    ("cells", "cell", "value"),
    [
        (["5.25", "", "9.50"], " -   ", np.nan),
        (["2003-08", "2004-01", "2005-03"], "Aug-03", pd.Timestamp("2003-08")),
    ],
)
def test_a_model_of_format_3_reads_cells_as_it_did(cells, cell, value):
    save(model := linear_model(cells), "model.zip")
    store = Store("model.zip")
    store.header["format"] = 3
    del store.content["map"]["format"]
    store.fields("predictor").update(cells=None, forecast=None)
    old = load(store.write("old.zip"))
    assert old.predict({"v": cell}) == model.predict(pd.DataFrame({"v": [value]}))


ISO_DAYS = ["%Y-%m-%d", "%Y%m%d", "%Y-%j", "%Y%j", "%G-W%V-%u", "%GW%V%u"]
ISO_TIMES = ["T%H:%M:%S", "T%H%M%S", "T%H:%M:%S,000", "T%H%M%S.0"]


@given(
    st.lists(st.datetimes(datetime(1900, 1, 1), datetime(2100, 1, 1)), min_size=1, max_size=6),
    st.sampled_from(ISO_DAYS),
    st.sampled_from(ISO_TIMES),
    st.sampled_from([("", 0), ("Z", 0), ("+02", 120), ("-0330", -210), ("+05:45", 345)]),
)
def test_every_form_of_iso_8601(dates, day, time, zone):
    dates = [date.replace(microsecond=0) for date in dates]
    found = in_file([date.strftime(day + time) + zone[0] for date in dates])
    assert [date.tzinfo is not None for date in found] == [bool(zone[0])] * len(dates)
    utc = [date - timedelta(minutes=zone[1]) for date in dates]
    assert [date.tz_localize(None) for date in found] == utc


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2013M01", "2013-01-01"),
        ("2013M7", "2013-07-01"),
        ("2013-M12", "2013-12-01"),
        ("2013M02D28", "2013-02-28"),
        ("2024-366", "2024-12-31"),
        ("2020W53", "2020-12-28"),
        ("2024-W34-7", "2024-08-25"),
        ("20240825T18", "2024-08-25 18:00"),
        ("2024-08-25T18.5", "2024-08-25 18:30"),
        ("2024-08-25T18:30,25", "2024-08-25 18:30:15"),
        ("2024-08-25T24:00:00", "2024-08-26"),
        ("2016-12-31T23:59:60", "2017-01-01"),
        ('="2024-08-25"', "2024-08-25"),
    ],
)
def test_periods_and_the_rarer_forms_of_iso_8601(cell, expected):
    assert in_file([cell, "25 Aug 2024"]) == [pd.Timestamp(expected), pd.Timestamp("2024-08-25")]


@pytest.mark.parametrize("codes", [["2023-366", "2023-001"], ["4711-005"], ["2013M13", "2013M01"]])
def test_codes_that_are_no_dates_stay_text(codes):
    assert in_file(codes) == codes


def test_a_month_with_two_digits_has_two_readings():
    text = "when\nAug-03\nSep-04\n"
    with pytest.raises(ValueError, match=r"August 2003, or 3 August.*'%b-%y'.*'%b-%d'"):
        read(text)
    with pytest.raises(ValueError, match="August 2003, or 3 August"):
        encoded(["Aug-03", "Sep-04"])
    assert read(text, date_format="%b-%y")["when"].dt.year.tolist() == [2003, 2004]
    assert read(text, date_format="%b-%d")["when"].dt.day.tolist() == [3, 4]
    assert [date.year for date in in_file(["Aug-03", "Dec-99"])] == [2003, 1999]
    model = linear_model(["Aug-03", "Dec-99", "May-05"])
    assert model.predict({"v": "Sep-04"}) == model.predict({"v": "2004-09-01"})


@pytest.mark.parametrize(("month", "directive"), [("Aug.", "%b."), ("August", "%B"), ("AUG", "%b")])
def test_the_advised_date_format_reads_the_cell(month, directive):
    text = f"when\n{month}-03\n{month}-04\n"
    with pytest.raises(ValueError, match=f"date_format='{directive}-%y'"):
        read(text)
    assert read(text, date_format=f"{directive}-%y")["when"].dt.year.tolist() == [2003, 2004]


def test_a_month_that_no_date_format_reads_must_be_written_anew():
    with pytest.raises(ValueError, match="Write Sept as Sep, and say which"):
        read("when\nSept-03\nSept-04\n")


@pytest.mark.parametrize("form", ["%d-%b", "%b %d"])
def test_days_without_a_year_are_not_dropped_in_silence(form):
    days = pd.date_range("2013-06-01", periods=40).strftime(form)
    with pytest.warns(UserWarning, match="look like numbers or dates"):
        TableEncoder().fit(pd.DataFrame({"v": days, "x": range(40)}))
