"""What `TableEncoder` makes of each kind of column, against formulas and other libraries."""

import datetime
import pickle
import uuid
from decimal import Decimal

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import OneHotEncoder

from dask_rff import IdentityFeatures, TableEncoder
from dask_rff.inputs.raw import RawRows
from dask_rff.numerics.microaggregation import GROUP_SIZE
from tests.encoding.tables import mixed


def column(values, dtype=None):
    return pd.DataFrame({"c": pd.Series(values, dtype=dtype)})


def twice(table):
    """An encoder keeps no value of a single row. Doubling changes no rank and no standard score."""
    return pd.concat([table, table], ignore_index=True)


def encoded(values, dtype=None, **settings):
    encoder, table = TableEncoder(**settings).set_output(transform="pandas"), column(values, dtype)
    return encoder.fit(twice(table)).transform(table)


def by_formula(values):
    z, ranks = scipy.stats.zscore(values), scipy.stats.zscore(scipy.stats.rankdata(values))
    return (z / np.sqrt(1 + (z / 3) ** 2) + ranks) / 2


SKEWED = np.random.default_rng(0).lognormal(sigma=2, size=3000)
SMALL = np.array([3, 1, 4, 1, 5, 9, 2, 6])


def test_a_number_is_the_mean_of_its_softened_score_and_its_rank():
    tied = SKEWED[:400].round().clip(max=19)
    assert_allclose(encoded(tied)["c"], by_formula(tied), atol=1e-12)
    # Beyond 20 distinct values, ranks are interpolated, which is exact for evenly spaced ones.
    assert_allclose(encoded(SKEWED)["c"], by_formula(SKEWED), atol=0.01)
    assert_allclose(encoded(np.arange(48))["c"], by_formula(np.arange(48)), atol=1e-12)


@pytest.mark.parametrize("n_rows", [8, 50, 250])
def test_an_interpolated_rank_is_off_by_less_than_a_group(n_rows):
    values = SKEWED[:n_rows]
    found = TableEncoder().fit_transform(column(values))[:, 0]
    one_rank = 1 / np.arange(n_rows).std() / 2
    assert_allclose(found, by_formula(values), atol=GROUP_SIZE * one_rank)


@pytest.mark.parametrize("factor", [1e-300, 1e300])
def test_the_unit_of_a_number_does_not_matter(factor):
    assert_allclose(encoded(SMALL * factor)["c"], by_formula(SMALL), atol=1e-12)


def test_new_numbers_keep_their_order_and_stay_bounded():
    new = column([-1e308, -50, 1.5, 7, 50, 1e308])
    found = TableEncoder().fit(column(SMALL / 100)).transform(new / 100)[:, 0]
    assert (np.diff(found) > 0).all()
    assert np.abs(found).max() < 2.5


def test_a_gap_is_the_centre_and_is_marked_if_the_sample_had_any():
    found = encoded([*SMALL, None])
    assert_allclose(found, np.c_[[*by_formula(SMALL), 0], [0] * 8 + [1]], atol=1e-12)
    assert list(found) == ["c", "c:missing"]
    for gap in (column([np.nan]), column([None]), column([pd.NA], "Int8"), column(["n/a"])):
        with pytest.warns(UserWarning, match="'c' of X has only missing values"):
            assert TableEncoder().fit(column(SMALL)).transform(gap).tolist() == [[0]]
    assert list(encoded([7, None, 7])) == ["c:missing"]


@pytest.mark.parametrize(
    "values",
    [
        *(pd.Series(SMALL, dtype=t) for t in ("i1", "u8", "f2", "f4", "UInt16", "float[pyarrow]")),
        pd.Series(SMALL, dtype="Sparse[int]"),
        pd.Series(SMALL + 2**40),
        pd.Series([Decimal(int(value)) / 100 for value in SMALL]),
        pd.Series([int(value) * 10**30 for value in SMALL]),
        pd.Series([f" +{value}e-2 " for value in SMALL]),
        pd.Series([3, "1", 4.0, "1.0", 5, 9, 2, 6]),
        pd.Series(pd.to_timedelta(SMALL, "h")),
        pd.Series([datetime.time(value, 30) for value in SMALL]),
        pd.Series([f"{value}:30" for value in SMALL]),
    ],
    ids=lambda values: f"{values.dtype} {values[0]!r}",
)
def test_numbers_of_every_type(values):
    assert_allclose(encoded(values)["c"], by_formula(SMALL), atol=1e-4)


def test_arrow_s_nan_is_a_gap():
    table = pa.table({"c": [1.0, float("nan"), None, 2.0]})
    assert TableEncoder().fit_transform(table)[:, 1].tolist() == [0, 1, 1, 0]
    names = (
        TableEncoder(categorical=["c"]).fit(pa.concat_tables([table] * 2)).get_feature_names_out()
    )
    assert names.tolist() == ["c:missing", "c=1", "c=2"]


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("cell", "found"),
    [
        (np.inf, r"infinity \(inf\)"),
        *((c, f"'{c}', which is not a number like those above it,") for c in ("1,5", "2 kg")),
    ],
)
def test_the_first_bad_cell_is_named(cell, found, lazy):
    good = column(np.arange(90) / 4, object)
    bad = good.mask(good.index.isin([57, 80])[:, None], cell)
    bad = dd.from_pandas(bad, npartitions=3) if lazy else bad
    with pytest.raises(ValueError, match=f"{found} at column 'c' in row 57"):
        TableEncoder().fit(bad)
    with pytest.raises(ValueError, match=f"{found} at column 'c' in row (57|27 of chunk 1|20 of)"):
        np.asarray(TableEncoder().fit(good).transform(bad))


@pytest.mark.parametrize("spelling", ["{},5", "${}", "{} %", "{}.5 kg", "{}:30 AM"])
def test_text_that_has_one_reading_is_numbers(spelling):
    values = [spelling.format(number) for number in range(1, 12)] * 2
    assert_allclose(encoded(values), encoded(list(range(1, 12)) * 2), atol=1e-12)
    assert encoded(values, categorical=["c"]).shape == (22, 11)


@pytest.mark.parametrize("spelling", ["1,{:03}", "{:02}/02/2020"])
def test_text_that_has_two_readings_is_refused_with_both(spelling):
    with pytest.raises(ValueError, match=r"which may be .* or .* in row 0\..*categorical="):
        encoded([spelling.format(number) for number in range(1, 13)])


@pytest.mark.parametrize(
    "values", [["36 months", "60 months"], ["9E", "AA", "B6"], ["1", "a", "b"]]
)
def test_text_with_some_digits_is_levels(values):
    assert list(encoded(values)) == [f"c={value}" for value in values]


def test_a_frequent_word_does_not_hide_the_numbers_beside_it():
    with pytest.raises(ValueError, match="'unknown', which is not a number"):
        encoded(["unknown"] * 60 + [str(number / 8) for number in range(40)])


def test_levels_agree_with_scikit_learn():
    table = mixed()[0][["code"]]
    counts = table["code"].value_counts().sort_index().sort_values(ascending=False, kind="stable")
    oracle = OneHotEncoder(categories=[list(counts.index[:7])], handle_unknown="ignore")
    new = pd.concat([table, pd.DataFrame({"code": ["unseen", None]})])
    found = TableEncoder(max_categories=7).fit(table).transform(new)
    assert_array_equal(found, oracle.fit(table).transform(new).toarray())


def test_gaps_and_empty_text_are_one_level():
    found = encoded(["a", None, "", " ", "b", "a"])
    assert found.sum().to_dict() == {"c:missing": 3, "c=a": 2, "c=b": 1}


@pytest.mark.parametrize(
    "spellings",
    [
        [[1, 20], [1.0, 20.0], ["1", "20"], [" 1.0", "20.00"], ["01", "020"]],
        [[True, False], ["True", "False"], ["TRUE", "false"], [1, 0]],
        [[12345678901234, 5], [12345678901234.0, 5.0]],
        [["café", "Ely"], ["cafe\u0301 ", "ELY"], ["café".encode(), b"Ely"]],
    ],
)
def test_a_level_is_the_same_however_it_is_spelt(spellings):
    for fitted in spellings:
        encoder = TableEncoder(categorical=["c"]).fit(twice(column([fitted[0], *fitted])))
        for new in spellings:
            assert encoder.transform(column(new)).tolist() == [[1, 0], [0, 1]]
            assert encoder.transform(column(new, "category")).tolist() == [[1, 0], [0, 1]]


def test_levels_that_differ_only_in_case_stay_apart():
    with pytest.warns(UserWarning, match="has both 'ab' and 'AB'"):
        found = encoded(["ab", "AB", "ab"])
    assert found.to_numpy().tolist() == [[1, 0], [0, 1], [1, 0]]


@pytest.mark.parametrize(
    "values",
    [
        pd.cut([1, 9, 1], 2),
        pd.Categorical([10, 20, 10], [30, 20, 10]),
        [uuid.UUID(int=1), uuid.UUID(int=2), uuid.UUID(int=1)],
        [b"\xff", b"\xfe", b"\xff"],
    ],
)
def test_levels_of_other_types(values):
    assert encoded(values).to_numpy().tolist() == [[1, 0], [0, 1], [1, 0]]


TIMES = mixed(200)[0]["when"]


def test_a_date_gives_its_time_weekday_and_hour():
    times = TIMES[:20]
    angles = times.dt.hour * np.pi / 12
    seconds = (times - times[0]).dt.total_seconds()
    expected = [
        by_formula(seconds),
        by_formula(times.dt.day_of_week),
        np.cos(angles),
        np.sin(angles),
    ]
    assert_allclose(encoded(times), np.transpose(expected), atol=1e-9)
    assert list(encoded(TIMES.dt.date)) == ["c", "c:weekday"]
    assert list(encoded(pd.date_range("1950", periods=9, freq="W"))) == ["c"]
    assert encoded([*TIMES, None]).iloc[-1].tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    "times",
    [
        TIMES.astype("M8[s]"),
        TIMES.astype("M8[ns]"),
        TIMES.dt.to_period("h"),
        TIMES.dt.strftime("%Y-%m-%dT%H:%M:%S.000000000"),
        TIMES.dt.strftime("%Y/%m/%d %H:%M"),
        TIMES.dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
        TIMES.dt.strftime("%Y-%m-%d %H:%M:%S UTC"),
        TIMES.dt.tz_localize("Asia/Kolkata"),
        TIMES.dt.tz_localize("UTC").dt.tz_convert("America/New_York").astype(str),
    ],
    ids=lambda times: f"{times.dtype} {times[0]}",
)
def test_dates_of_every_type(times):
    pd.testing.assert_frame_equal(encoded(times), encoded(TIMES))


@pytest.mark.parametrize("convert", [lambda times: times, lambda times: times.astype(str)])
def test_dates_with_and_without_a_zone_do_not_mix(convert):
    zoned = TIMES.dt.tz_localize("UTC")
    for fitted, new in ((TIMES, zoned), (zoned, TIMES)):
        with pytest.raises(ValueError, match=r"column 'c'.* time zone"):
            TableEncoder().fit(column(fitted)).transform(column(convert(new)))


def test_date_objects_each_keep_their_own_hour_and_zone():
    objects = [datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 6)]
    assert_allclose(encoded(objects, object)["c:hour_sin"], [0, 1])
    with pytest.raises(ValueError, match=r"in row 2\..*without a time zone"):
        encoded([*objects, datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)], object)


def test_dates_and_numbers_do_not_stand_for_each_other():
    with pytest.raises(ValueError, match="'3', which is not a date"):
        TableEncoder().fit(column(TIMES)).transform(column(SMALL))
    with pytest.raises(ValueError, match="which is not a number"):
        TableEncoder().fit(column(SMALL)).transform(column(TIMES))


def test_the_report_and_the_source_of_each_column():
    table = mixed()[0].assign(empty=None)
    encoder = TableEncoder(max_categories=6).fit(table)
    assert list(encoder.report_.itertuples(name=None)) == [
        ("size", "number", 2, "scaled, gaps marked"),
        ("count", "number", 1, "scaled"),
        ("town", "categories", 5, "5 levels"),
        ("code", "categories", 6, "the 6 most frequent of 40 levels"),
        ("member", "categories", 2, "2 levels"),
        ("when", "date", 4, "time, weekday, hour"),
        ("id", "dropped", 0, "nearly all distinct"),
        ("year", "dropped", 0, "constant"),
        ("empty", "dropped", 0, "no values"),
    ]
    before = encoder.transform(table)
    for position, name in enumerate(table):
        moved = encoder.transform(table.assign(**{name: table[name][::-1].to_numpy()})) != before
        assert_array_equal(moved.any(axis=0), encoder.input_columns_ == position)


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.ndarray.tolist,
        np.ma.masked_invalid,
        scipy.sparse.csr_array,
        lambda X: X.astype(">f8"),
        lambda X: X.astype("T"),
        lambda X: da.from_array(X, chunks=(4, 1)),
    ],
)
def test_arrays_with_gaps(convert):
    X = np.c_[[*SMALL, np.nan], np.arange(9) % 3]
    found = TableEncoder(categorical=[1]).fit(convert(np.r_[X, X])).transform(convert(X))
    expected = np.c_[[*by_formula(SMALL), 0], [0] * 8 + [1], np.tile(np.eye(3), (3, 1))]
    assert_allclose(np.asarray(found), expected, atol=1e-12)


@pytest.mark.parametrize("fitted", [[0, 1], [1, 0]])
@pytest.mark.parametrize("new", [[0, 1], [1, 0], [0, 1, 2], [2, 1, 0]])
def test_numbered_columns_are_matched_by_their_numbers(fitted, new):
    table = pd.DataFrame(np.c_[SMALL, SMALL**2, -SMALL])
    found = TableEncoder().fit(twice(table[fitted])).transform(table[new])
    assert_allclose(found, np.transpose([by_formula(table[number]) for number in fitted]))


def test_no_rows_in_memory_are_an_error_as_they_are_for_arrays():
    with pytest.raises(ValueError, match="no rows"):
        TableEncoder().fit(column(SMALL)).transform(column(SMALL)[:0])


def test_a_list_of_mixed_rows():
    encoder = TableEncoder().fit([[1.5, "a"], [np.nan, "b"], [2.5, "a"]] * 2)
    assert encoder.get_feature_names_out().tolist() == ["x0", "x0:missing", "x1=a", "x1=b"]


@pytest.mark.parametrize(
    ("encoder", "table", "error", "message"),
    [
        (TableEncoder(categorical=["d"]), column(SMALL), ValueError, r"names 'd'.*\['c'\]"),
        (TableEncoder(categorical="c"), column(SMALL), TypeError, "must be a list"),
        (TableEncoder(max_categories=0), column(SMALL), ValueError, "at least 1"),
        (TableEncoder(target_means=True), column(SMALL), ValueError, "requires y"),
        (TableEncoder(), column([1, 1]), ValueError, "No column.*'c': constant"),
        (TableEncoder(), column([]), ValueError, "no rows"),
        (TableEncoder(), column([[1], [2]]), TypeError, "'c' of X holds list"),
        (TableEncoder(), column([1j, 2]), ValueError, "Complex"),
        (TableEncoder(), column(SMALL)[["c", "c"]], ValueError, "duplicate"),
        (FrozenEstimator(IdentityFeatures().fit([[1]])), [[1]], TypeError, "must be None or a"),
    ],
)
def test_refusals(encoder, table, error, message):
    with pytest.raises(error, match=message):
        IdentityFeatures(encoder=encoder).fit(table)


def test_a_few_rows_travel_without_the_rest_of_their_table():
    texts = pd.Series(np.arange(50_000)).astype(str)
    rows = RawRows.of(pd.DataFrame({"a": texts, "b": texts.astype("category"), "c": 1.0}))[900:903]
    assert len(pickle.dumps(rows)) < 2000
    assert pickle.loads(pickle.dumps(rows)).columns[1].to_pylist() == ["900", "901", "902"]


@pytest.mark.parametrize("other", ["ely", "Ely.", "\uff25\uff4c\uff59"])
def test_levels_that_look_alike_are_joined_with_a_warning(other):
    table = twice(pd.DataFrame({"town": ["Ely", "Ely", "Ayr", other, ".", None]}))
    with pytest.warns(UserWarning, match=f"'town' of X has both 'Ely' and '{other}'"):
        encoder = TableEncoder().fit(table)
    expected = TableEncoder().fit_transform(table.replace(other, "Ely"))
    np.testing.assert_array_equal(encoder.transform(table), expected)
    declared = TableEncoder(categorical=["town"]).fit(table)
    assert {"town=Ely", f"town={other}"} < set(declared.get_feature_names_out())


def test_codes_that_differ_in_case_stay_apart_with_a_warning():
    with pytest.warns(UserWarning, match="may be codes"):
        assert list(encoded(["AA", "Aa", "aa"])) == ["c=AA", "c=Aa", "c=aa"]


def test_an_unused_category_does_not_change_which_categories_are_merged():
    genotypes = pd.Categorical(["AA", "Aa", "aa"] * 10, ["AA", "Aa", "aa", "not typed"])
    with pytest.warns(UserWarning, match="may be codes"):
        encoder = TableEncoder().fit(pd.DataFrame({"gene": genotypes}))
    assert encoder.get_feature_names_out().tolist() == ["gene=AA", "gene=Aa", "gene=aa"]
