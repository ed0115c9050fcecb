"""An encoder inside a feature map: fits, summaries, searches and checkpoints on raw tables."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge

from dask_rff import (
    GramSearchCV,
    IdentityFeatures,
    KernelRidgeClassifier,
    SignedNMF,
    TableEncoder,
    gram,
    load,
    save,
)
from dask_rff.engine import rows
from tests.encoding.tables import FORMS, arrow, mixed
from tests.support import (
    CountingSource,
    FixedFourier,
    FixedNystrom,
    FixedRidge,
    assert_close,
    chunkings,
    regression,
    resuming,
)

TABLE, Y = mixed()
NEW = mixed(150, seed=1)[0]
NEW.loc[::7, "town"] = "Unseen"
NEW["count"] = NEW["count"].mask(NEW.index % 9 == 0)
ENCODERS = {
    "plain": TableEncoder(max_categories=8),
    "sampled, with means": TableEncoder(max_categories=8, target_means=True, sample_size=200),
}


def ranked(encoded, encoder):
    """The encoded columns in the order in which a map draws their frequencies."""
    return encoded[:, np.argsort(encoder._encoding.ranks)]


def ridge(encoder=ENCODERS["plain"], **options):
    return FixedRidge(FixedFourier(32, encoder=encoder), **options)


def linear(encoder=ENCODERS["plain"], **options):
    return FixedRidge(IdentityFeatures(encoder=encoder), **options)


def test_a_linear_model_is_scikit_learn_s_on_the_encoded_columns():
    encoder, weights = TableEncoder(max_categories=8).fit(TABLE), 1.0 + np.arange(300) % 3
    oracle = Ridge(0.1).fit(encoder.transform(TABLE), Y, weights)
    model = linear(block_size=8).fit(TABLE, Y, weights)
    assert_close(model.predict(NEW), oracle.predict(encoder.transform(NEW)))
    assert model.score(TABLE, Y) == pytest.approx(oracle.score(encoder.transform(TABLE), Y))
    assert model.n_features_in_ == 8
    assert model.feature_names_in_.tolist() == list(TABLE)


@pytest.mark.parametrize("encoder", ENCODERS.values(), ids=ENCODERS)
@pytest.mark.parametrize(
    "features",
    [
        FixedFourier(32, random_state=5),
        FixedFourier(32, gamma=0.1),
        FixedNystrom(20, standardize=True),
    ],
)
def test_a_map_with_an_encoder_is_the_two_in_turn(features, encoder):
    # An encoder alone takes no weights, while in a model its means follow them.
    weights = np.full(300, 2) if encoder.target_means else np.arange(300) % 4 + 1
    encoder = TableEncoder(**encoder.get_params())
    encoded = ranked(encoder.fit_transform(TABLE, Y), encoder)
    apart = FixedRidge(features).fit(encoded, Y, weights)
    inside = type(features)(
        **features.get_params() | {"encoder": TableEncoder(**encoder.get_params())}
    )
    model = FixedRidge(inside).fit(TABLE, Y, weights)
    expected = apart.predict(ranked(encoder.transform(NEW), encoder), return_std=True)
    assert_close(model.predict(NEW, return_std=True), np.array(expected), 1e-8)
    Z = apart.features_.transform(encoded)
    assert_close(gram(TABLE, Y, inside).feature_block([7, 2]), Z[[7, 2]])
    assert_close(inside.fit_transform(TABLE, Y), Z)


@pytest.mark.parametrize("encoder", ENCODERS.values(), ids=ENCODERS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.filterwarnings("ignore:Column .* (matches no category|has only missing values)")
def test_every_form_of_a_table_gives_the_same_predictions(form, encoder):
    convert, expected = FORMS[form], ridge(encoder).fit(TABLE, Y).predict(NEW)
    model = ridge(encoder, block_size=16).fit(convert(TABLE), Y)
    found = model.predict(convert(NEW))
    assert isinstance(found, da.Array if "dask" in form else np.ndarray)
    assert_close(np.asarray(found), expected)
    assert_close(model.predict(NEW), expected)


@pytest.mark.slow
@settings(max_examples=8, deadline=None, derandomize=True)
@given(chunkings(300))
def test_any_partitioning_gives_the_same_predictions(lengths):
    stops, encoder = np.cumsum(lengths), ENCODERS["sampled, with means"]
    whole, bounds = TABLE.assign(y=Y), list(zip(stops - lengths, stops, strict=True))
    lazy = dd.from_map(lambda part: whole[slice(*part)], bounds, meta=whole[:0])
    expected = ridge(encoder).fit(TABLE, Y).predict(TABLE)
    assert_close(ridge(encoder).fit(lazy, "y").predict(lazy).compute(), expected)


def test_partitions_may_disagree_about_a_column_s_type():
    parts = [[1, 2], [None, None], [2.5, None], ["3", "n/a"], [4, 5]]
    frames = [pd.DataFrame({"a": part, "b": [2**60, 1]}) for part in parts]
    lazy = dd.from_map(lambda i: frames[i], range(5), meta=frames[0][:0], enforce_metadata=False)
    clean = pd.DataFrame({"a": [1, 2, None, None, 2.5, None, 3, None, 4, 5], "b": [2**60, 1] * 5})
    expected = linear().fit(clean, Y[:10]).coef_
    assert_close(linear().fit(lazy, Y[:10]).coef_, expected)


@pytest.mark.parametrize("encoder", ENCODERS.values(), ids=ENCODERS)
@pytest.mark.filterwarnings("ignore:Column .* (matches no category|has only missing values)")
def test_a_row_predicts_the_same_alone(encoder, monkeypatch):
    model = ridge(encoder).fit(TABLE, Y)
    together = model.predict(NEW)
    alone = [model.predict(pd.DataFrame([row]))[0] for row in NEW[:20].to_dict("records")]
    assert_close(alone, together[:20])
    monkeypatch.setattr(rows, "_MAX_ENCODED_VALUES", 500)
    assert_close(model.predict(NEW), together)
    with pytest.raises(ValueError, match="column 'size' in row 140"):
        model.predict(NEW.assign(size=NEW["size"].mask(NEW.index == 140, np.inf)))


@pytest.mark.parametrize("form", ["objects", "arrow", "polars", "dask"])
def test_columns_are_matched_by_name(form):
    model, convert = ridge().fit(TABLE, Y), FORMS[form]
    shuffled = NEW[list(NEW)[::-1]].assign(note=[[1, 2]] * 150)
    assert_close(np.asarray(model.predict(convert(shuffled))), model.predict(NEW))
    with pytest.raises(ValueError, match=r"lacks the columns \['town'\]"):
        model.predict(convert(NEW.drop(columns="town")))


@pytest.mark.parametrize("convert", [arrow, pl.from_pandas])
def test_polars_and_arrow_names_are_checked_without_an_encoder(convert):
    X, y = regression(50, 2, 1)
    table = pd.DataFrame(X, columns=["a", "b"])
    model = FixedRidge(IdentityFeatures()).fit(convert(table), pd.Series(y[:, 0], range(50, 100)))
    assert_close(model.predict(convert(table)), Ridge(0.1).fit(X, y[:, 0]).predict(X))
    with pytest.raises(ValueError, match="same order"):
        model.predict(convert(table[["b", "a"]]))
    with pytest.raises(TypeError, match="collect"):
        model.predict(pl.from_pandas(table).lazy())


@pytest.mark.parametrize("form", ["objects", "polars", "dask"])
def test_y_may_name_a_column(form):
    labels = np.where(np.median(Y) < Y, "high", "low")
    table, features = FORMS[form](TABLE.assign(kind=labels)), ridge().features
    model, expected = (
        KernelRidgeClassifier(features).fit(*d) for d in [(table, "kind"), (TABLE, labels)]
    )
    assert_close(model.coef_, expected.coef_)
    assert model.score(table, "kind") == expected.score(TABLE, labels)
    assert "kind" not in TableEncoder().fit(table, "kind").feature_names_in_
    with pytest.raises(ValueError, match=r"'Kind' is neither a store nor a column.*'kind'"):
        model.fit(table, "Kind")


@pytest.mark.parametrize(
    "X",
    [
        TABLE[["town"]],
        TABLE[["when"]],
        TABLE[["size"]],
        arrow(TABLE[["code"]]),
        dd.from_pandas(TABLE[["code"]], npartitions=2),
        TABLE[["code"]].to_numpy(),
        TABLE[["code"]].to_numpy().tolist(),
        TABLE[["when"]].to_numpy(),
    ],
)
def test_without_an_encoder_the_error_names_it(X):
    with pytest.raises((TypeError, ValueError), match=r"encoder=TableEncoder\(\)"):
        FixedRidge(IdentityFeatures()).fit(X, Y)


def test_one_sampling_read_serves_the_encoder_and_the_map():
    source = CountingSource(TABLE[["size", "count"]].to_numpy())
    model = ridge(TableEncoder(target_means=True, sample_size=100, random_state=3))
    assert model.plan(source.lazy(50), Y).n_passes == 2
    assert source.passes == 0
    model.fit(source.lazy(50), Y)
    assert source.passes == 2


def test_the_plan_counts_the_reads_of_a_frame():
    whole, reads = TABLE.assign(y=Y), []
    lazy = dd.from_map(lambda i: reads.append(i) or whole[i : i + 150], [0, 150], meta=whole[:0])
    for model in (linear(), FixedRidge(linear().fit(TABLE, Y).features_)):
        reads.clear()
        planned = model.plan(lazy, "y").n_passes
        model.fit(lazy, "y")
        assert reads.count(0) == planned


def test_rows_of_weight_zero_teach_the_encoder_nothing():
    kept, encoder = np.arange(300) % 3 > 0, TableEncoder(sample_size=90)
    expected = ridge(encoder).fit(TABLE[kept], Y[kept]).predict(NEW)
    assert_close(ridge(encoder).fit(TABLE, Y, 1.0 * kept).predict(NEW), expected)


def test_summaries_merge_only_with_one_encoding():
    features = IdentityFeatures(encoder=TableEncoder())
    first = gram(TABLE[:200], Y[:200], features)
    both = first + gram(TABLE[200:][list(TABLE)[::-1]], Y[200:], first.features)
    assert_close(both.S, gram(TABLE, Y, first.features).S)
    batches = (
        FixedRidge(features).partial_fit(TABLE[:200], Y[:200]).partial_fit(TABLE[200:], Y[200:])
    )
    assert_close(batches.predict(NEW), FixedRidge().fit_gram(both).predict(NEW))
    numbers = TABLE[["count"]]
    for other in (gram(numbers + 1, Y, features), gram(numbers, Y, IdentityFeatures())):
        with pytest.raises(ValueError, match="different encodings"):
            gram(numbers, Y, features) + other


@pytest.mark.parametrize("wrap", [lambda encoder: encoder, FrozenEstimator])
def test_a_fitted_encoder_is_used_as_it_is(wrap):
    encoder = TableEncoder().fit(NEW[["when", "town"]])
    model = linear(wrap(encoder)).fit(TABLE, Y)
    expected = Ridge(0.1).fit(encoder.transform(TABLE), Y).predict(encoder.transform(NEW))
    encoder.fit(TABLE)
    assert_close(model.predict(NEW), expected)


@pytest.mark.parametrize(
    ("features", "grid"),
    [
        (IdentityFeatures(), {"alpha": [0.1, 100]}),
        (
            FixedFourier(),
            {"features__n_components": [8, 32], "features__gamma": [0.05, 1]},
        ),
    ],
)
def test_a_search_takes_a_raw_table(features, grid):
    encoded = ranked((encoder := TableEncoder()).fit_transform(TABLE), encoder)
    expected = GramSearchCV(FixedRidge(features), grid).fit(encoded, Y)
    model = FixedRidge(clone(features).set_params(encoder=TableEncoder()))
    search = GramSearchCV(model, grid).fit(FORMS["dask"](TABLE.assign(y=Y)), "y")
    assert_close(search.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])
    assert_close(search.predict(TABLE), expected.predict(encoded))


def test_a_search_keeps_the_encoder_of_a_fitted_map_for_its_variants():
    features = FixedFourier(32, gamma=50.0, encoder=TableEncoder()).fit(NEW)
    grid = [{"alpha": [0.1]}, {"features__gamma": [0.05]}]
    search = GramSearchCV(FixedRidge(features), grid).fit(TABLE, Y)
    expected = FixedRidge(FixedFourier(32, gamma=0.05, encoder=features.encoder_))
    assert_close(search.predict(NEW), expected.fit(TABLE, Y).predict(NEW))


def test_a_changed_encoder_is_fitted_again():
    features = IdentityFeatures(encoder=TableEncoder()).fit(TABLE[["code"]])
    features.set_params(encoder__max_categories=3)
    assert FixedRidge(features).fit(TABLE[["code"]], Y).coef_.shape == (3,)


def test_settings_for_each_column_count_the_encoded_ones():
    width, X = 7, TABLE[["size", "town"]]
    given = {"frequencies": np.ones((width, 4)), "phases": np.zeros(4), "encoder": TableEncoder()}
    expected = np.cos(TableEncoder().fit_transform(X).sum(axis=1)) / np.sqrt(2)
    assert_close(FixedFourier(**given).fit_transform(X)[:, 0], expected)
    with pytest.raises(ValueError, match=r"shape \(5, any\)"):
        FixedFourier(**given).fit(X[["town"]])


def test_fourier_sums_go_by_the_encoded_width():
    pytest.importorskip("finufft")
    narrow = TABLE[["count", "size", "id", "year"]]
    model = ridge(method="nufft").fit(narrow, Y)
    assert model.gram_.method == "nufft"
    assert_close(model.predict(NEW), ridge(method="blas").fit(narrow, Y).predict(NEW), 1e-7)
    with pytest.raises(ValueError, match="X has 5"):
        ridge(method="nufft").fit(TABLE[["town"]], Y)
    assert ridge().fit(TABLE[["town"]], Y).predict(NEW).shape == (150,)


@pytest.mark.parametrize("form", ["objects", "dask"])
def test_a_checkpoint_resumes_only_with_its_encoding(form, tmp_path):
    table = FORMS[form](TABLE[["size", "count", "id"]])
    first = linear(block_size=8).fit(table, Y, checkpoint=tmp_path)
    with resuming("300 of 300"):
        again = linear(block_size=8).fit(table, Y, checkpoint=tmp_path)
    assert_close(again.coef_, first.coef_, 0)
    with pytest.raises(ValueError, match="differs in its features"):
        linear(TableEncoder(sample_size=99), block_size=8).fit(table, Y, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="differs in its data"):
        FixedRidge(first.features_, block_size=8).fit(table.assign(count=1), Y, checkpoint=tmp_path)


@pytest.mark.parametrize("encoder", ENCODERS.values(), ids=ENCODERS)
def test_the_encoder_is_saved_with_the_model(encoder, tmp_path):
    model = SignedNMF(ridge(encoder).features, rank=1).fit(TABLE, Y - Y.min())
    save(model, tmp_path)
    loaded = load(tmp_path)
    assert_close(loaded.predict(NEW), model.predict(NEW), 0)
    pd.testing.assert_frame_equal(*(m.features_.encoder_.report_ for m in (loaded, model)))
    assert (loaded.gram_ - model.gram_).n_samples == 0


@pytest.mark.slow
def test_on_a_cluster(client):
    encoder, lazy = ENCODERS["sampled, with means"], FORMS["dask categorical"](TABLE.assign(y=Y))
    found = ridge(encoder).fit(lazy, "y").predict(lazy).compute()
    assert_close(found, ridge(encoder).fit(TABLE, Y).predict(TABLE))


@pytest.mark.filterwarnings("ignore:Column .* has only missing values")
def test_a_dict_a_list_of_dicts_and_a_series_are_rows():
    model = FixedRidge(FixedFourier(20, encoder=TableEncoder())).fit(TABLE, Y)
    expected, records = model.predict(TABLE[:6]), TABLE[:6].to_dict("records")
    assert_close(model.predict(records), expected)
    assert_close(model.predict(TABLE[:6].to_dict("list")), expected)
    for _ in range(2):
        assert_close(np.concatenate([model.predict(row) for row in records]), expected)
    assert_close(model.predict(TABLE.iloc[3]), expected[3:4])
