"""A saved model holds no value of a single row. Distinctive values are planted and sought."""

import shutil
from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import dask_rff as rff
from dask_rff.numerics.microaggregation import central_mean, point_between, quantile_knots
from dask_rff.tabular.cells.axes import Axes, ColumnRoles
from dask_rff.tabular.columns.coders import hash_codes
from tests.saving.samples import RELEASED
from tests.saving.stores import Store

N_ROWS = 241
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "income": RNG.lognormal(10, 0.5, N_ROWS),
        "claim": np.where(np.arange(N_ROWS) % 100 == 7, RNG.uniform(1e3, 1e4, N_ROWS), 0),
        "seen": pd.to_datetime(1.6e9 + np.sort(RNG.integers(0, 10**7, N_ROWS)), unit="s"),
        "town": RNG.choice(["Ayr", "Ely", "Rye"], N_ROWS),
        "code": RNG.integers(1, 4, N_ROWS),
        "name": [f"Person{number}" for number in range(N_ROWS)],
        "weight": RNG.uniform(1000, 2000, N_ROWS),
    }
)
TABLE.loc[5, ["income", "town", "code"]] = 7_654_321.99, "Zzyzx", 987_654_321
Y = pd.Series(
    5e4 + 1e4 * np.log(TABLE["income"]) + 30 * TABLE.index + RNG.normal(0, 3000, N_ROWS), name="y"
)
LABELS = Y.median() < Y
NUMBERS = TABLE[["income", "claim", "weight"]]
OUTPUTS = np.column_stack([Y, RNG.uniform(1e4, 2e4, N_ROWS)])
SECONDS = TABLE["seen"].astype("M8[s]").astype("int64")
PLANTED = np.r_[TABLE["income"], TABLE["claim"][7::100], SECONDS, TABLE["weight"], OUTPUTS.ravel()]
PLANTED_TEXT = ["zzyzx", "987654321", "person"]
ENCODER = rff.TableEncoder(categorical=["code"], target_means=True)


def auto(**settings):
    return rff.AutoKernelRegressor(30, categorical=["code"], **settings)


def with_each_row_later():
    model = auto().fit(TABLE[:-2], Y[:-2], "weight")
    for row in (N_ROWS - 2, N_ROWS - 1):
        model.partial_fit(TABLE[row : row + 1], Y[row : row + 1], "weight")
    return model


def fourier(**settings):
    return rff.RandomFourierFeatures(20, **settings)


MODELS = {
    "AutoKernelRegressor": lambda: auto().fit(TABLE, Y, "weight"),
    "Huber loss": lambda: auto(loss="huber").fit(TABLE, Y, "weight"),
    "Poisson loss": lambda: auto(loss="poisson").fit(TABLE, Y),
    "several targets by time": lambda: auto().fit(TABLE, OUTPUTS, time="seen"),
    "rows that are added alone": with_each_row_later,
    "AutoKernelClassifier": lambda: rff.AutoKernelClassifier(30, categorical=["code"]).fit(
        TABLE, LABELS, "weight"
    ),
    "TableEncoder": lambda: rff.TableEncoder(categorical=["code", "name"]).fit(TABLE),
    "RandomFourierFeatures": lambda: fourier(standardize=True).fit(NUMBERS),
    "NystromFeatures": lambda: rff.NystromFeatures().fit(NUMBERS),
    "k-means landmarks": lambda: rff.NystromFeatures(landmarks="kmeans").fit(NUMBERS),
    "IdentityFeatures": lambda: rff.IdentityFeatures(encoder=ENCODER).fit(TABLE, Y),
    "Gram": lambda: rff.gram(NUMBERS, Y, rff.IdentityFeatures(), sample_weight="weight"),
    "KernelRidge": lambda: rff.KernelRidge(fourier(encoder=ENCODER)).fit(TABLE, Y),
    "KernelRidgeClassifier": lambda: rff.KernelRidgeClassifier(fourier()).fit(NUMBERS, LABELS),
    "KernelRegressor": lambda: rff.KernelRegressor(fourier(), loss="huber").fit(NUMBERS, Y),
    "KernelClassifier": lambda: rff.KernelClassifier(fourier()).fit(NUMBERS, LABELS),
    "GramSearchCV": lambda: rff.GramSearchCV(rff.KernelRidge(fourier()), {"alpha": [1, 2]}).fit(
        NUMBERS, Y
    ),
    "SignedNMF": lambda: rff.SignedNMF(fourier()).fit(NUMBERS, OUTPUTS),
    "SignedNMFClassifier": lambda: rff.SignedNMFClassifier(fourier()).fit(NUMBERS, LABELS),
    "KernelNMF": lambda: rff.KernelNMF().fit(NUMBERS, OUTPUTS),
    "KernelNMFClassifier": lambda: rff.KernelNMFClassifier().fit(NUMBERS, LABELS),
    "NMF": lambda: rff.NMF(2).fit(NUMBERS),
}


def contents(obj, folder):
    """Return every number of a saved object, ascending, and all of its text in lower case."""
    rff.save(obj, folder / "model.zip")
    store = Store(folder / "model.zip")
    values = store.values()
    numbers = [[value for value in values if type(value) in (int, float)]]
    numbers += [store.read(description).ravel() for description in store.arrays()]
    numbers = np.sort(np.concatenate(numbers, dtype=float))
    text = " ".join(value for value in values if isinstance(value, str))
    return numbers[np.isfinite(numbers)], text.lower()


def found_among(numbers, wanted):
    """Return the wanted values that are there, to within the rounding of a change of units."""
    places = numbers.searchsorted(wanted).clip(1, len(numbers) - 1)
    distances = np.minimum(np.abs(numbers[places] - wanted), np.abs(numbers[places - 1] - wanted))
    return wanted[distances <= 1e-12 * np.abs(wanted)].tolist()


def test_every_class_is_searched_but_those_that_are_defined_on_rows():
    classes = {name for name in rff.__all__ if name[0].isupper()}
    assert classes - set(MODELS) == {"DiffusionMap", "DiffusionClassifier"}


@pytest.mark.parametrize("name", MODELS)
def test_no_planted_value_is_in_the_file(name, tmp_path):
    model = MODELS[name]()
    numbers, text = contents(model, tmp_path)
    assert found_among(numbers, PLANTED) == []
    assert [word for word in PLANTED_TEXT if word in text] == []
    if hasattr(model, "best_estimator_") and name != "GramSearchCV":
        encoder = model.best_estimator_.features_.encoder_
        columns = list(encoder.get_feature_names_out())
        encoded = encoder.transform(TABLE)[:, [columns.index("income"), columns.index("seen")]]
        codes = hash_codes(np.array(["Zzyzx", "987654321", *TABLE["name"]], object))
        assert found_among(numbers, np.r_[encoded.ravel(), codes]) == []


def test_the_search_finds_rows_that_are_landmarks(tmp_path):
    numbers, _ = contents(rff.NystromFeatures(10, landmarks="random").fit(NUMBERS), tmp_path)
    assert len(found_among(numbers, TABLE["income"].to_numpy())) == 10


@pytest.mark.filterwarnings("ignore:The rows of each category")
@pytest.mark.parametrize("repeats", [2, 8])
def test_the_numbers_of_subjects_with_several_rows_are_no_knots(repeats, tmp_path):
    numbers, _ = contents(rff.TableEncoder().fit(pd.concat([NUMBERS] * repeats)), tmp_path)
    assert found_among(numbers, TABLE["income"].to_numpy()) == []


@pytest.mark.parametrize(("n_rare", "names"), [(1, ["c=a", "c=b"]), (2, ["c=a", "c=b", "c=z"])])
def test_a_level_beyond_the_sample_is_named_only_if_two_rows_have_it(n_rare, names):
    table = pd.DataFrame({"c": ["a"] * 3000 + ["z"] * n_rare + ["b"] * 2000})
    assert rff.TableEncoder(sample_size=50).fit(table).get_feature_names_out().tolist() == names


def test_a_summary_takes_the_rows_of_its_encoder_but_no_new_level_of_several_rows():
    features = rff.IdentityFeatures(encoder=rff.TableEncoder()).fit(towns := TABLE[["town"]])
    assert rff.gram(towns, Y, features).n_samples == N_ROWS
    with pytest.raises(ValueError, match="'Looe', which its fitted encoder has no place for"):
        rff.gram(towns.replace("Rye", "Looe"), Y, features)


@given(st.lists(st.integers(-(10**6), 10**6), min_size=2, max_size=300), st.integers(1, 30))
def test_a_knot_is_a_shared_value_or_the_mean_of_several(integers, max_knots):
    # No mean of several of these numbers is another of them.
    values = np.exp(np.array(integers) / 1e5)
    distinct, counts = np.unique(values, return_counts=True)
    knots = quantile_knots(values, max_knots)
    assert (np.diff(knots) > 0).all()
    assert values.min() <= knots[0] <= knots[-1] <= values.max()
    assert not np.isin(distinct[counts == 1], knots).any()
    assert np.sum(~np.isin(knots, distinct)) <= max_knots


@given(st.floats(-1e12, 1e12), st.floats(1e-3, 1e12))
def test_a_point_between_lies_in_the_middle_half(low, width):
    high = low + width
    slack = (high - low) / 4 - 2 * np.spacing(abs(low) + width)
    assert low + slack <= point_between(low, high) <= high - slack


@pytest.mark.parametrize("n_rows", [3, 4, 5, 100, 101])
def test_a_central_mean_is_that_of_the_middle_values(n_rows):
    Y = RNG.normal(size=(n_rows, 2))
    cut = (n_rows - 3) // 2
    np.testing.assert_allclose(central_mean(Y), np.sort(Y, axis=0)[cut : n_rows - cut].mean(axis=0))


def test_no_bin_of_an_axis_has_fewer_than_three_rows():
    X = np.column_stack([TABLE["income"], TABLE["claim"], RNG.poisson(1.5, N_ROWS) ** 2])
    binned = Axes.learn(X, X, ColumnRoles(range(3), [], [], 3))(X)
    counts = [np.unique(bins, return_counts=True)[1] for bins in binned]
    assert [(len(own) > 1, own.min() >= 3) for own in counts] == [(True, True)] * 3


@cache
def classifier():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(1000, 2))
    y = np.where(X[:, 0] + rng.logistic(size=1000) > 1, "bad", "good")
    return rff.AutoKernelClassifier(10).fit(X, y, rng.uniform(1, 2, 1000)), y


@pytest.mark.parametrize("split", [{}, {"time": "seen"}, {"groups": "town"}])
def test_held_out_rows_have_their_numbers(split):
    weights = TABLE["weight"].mask(TABLE.index % 7 == 0, 0)
    held_out = auto().fit(TABLE, Y, weights, **split).held_out_
    assert held_out.index.is_unique
    np.testing.assert_allclose(held_out["y"], Y[held_out.index])
    np.testing.assert_allclose(held_out["weight"], weights[held_out.index])


def test_given_rows_have_their_numbers_in_the_validation_set():
    held_out = auto().fit(TABLE[:200], Y[:200], validation=(TABLE[200:], Y[200:])).held_out_
    np.testing.assert_allclose(held_out["y"], Y[200:])
    assert held_out.index.tolist() == list(range(41))


def test_a_loaded_model_has_the_counts_behind_a_roc_curve(tmp_path):
    model, y = classifier()
    rows = model.held_out_
    assert rows["y"].tolist() == y[rows.index].tolist()
    rff.save(model, tmp_path)
    loaded = rff.load(tmp_path)
    with pytest.raises(AttributeError, match="held_out_summary_"):
        _ = loaded.held_out_
    pd.testing.assert_frame_equal(loaded.held_out_summary_, model.held_out_summary_)

    bins = loaded.held_out_summary_.query("output == 'bad'")
    assert bins["n_rows"].min() >= 10
    is_bad, probability = rows["y"] == "bad", rows["probability_bad"]
    for first, threshold in enumerate(bins["threshold"]):
        flagged = rows["weight"][probability >= threshold]
        assert bins["weight"][first:].sum() == pytest.approx(flagged.sum())
        assert bins["weight"][first:] @ bins["observed"][first:] == pytest.approx(
            flagged[is_bad].sum()
        )
    weights = np.r_[bins["observed"], 1 - bins["observed"]] * np.tile(bins["weight"], 2)
    labels, scores = np.repeat([1, 0], len(bins)), np.tile(bins["prediction"], 2)
    expected = roc_auc_score(is_bad, probability, sample_weight=rows["weight"])
    assert roc_auc_score(labels, scores, sample_weight=weights) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("name", ["auto", "auto counts", "auto labels"])
def test_format_3_keeps_its_held_out_rows_until_it_is_saved_again(name, tmp_path):
    shutil.unpack_archive(RELEASED / "format-3/raw-tables.zip", tmp_path)
    old = rff.load(tmp_path / name)
    column = {"auto": "y", "auto counts": "count", "auto labels": "member"}[name]
    targets = pd.read_csv(tmp_path / "fitted.csv")[column].to_numpy(float)
    np.testing.assert_allclose(np.sort(old.held_out_["y"].to_numpy(float)), np.sort(targets))
    rff.save(old, tmp_path / "again.zip")
    again = rff.load(tmp_path / "again.zip")
    assert not hasattr(again, "held_out_")
    pd.testing.assert_frame_equal(again.held_out_summary_, old.held_out_summary_)
    np.testing.assert_array_equal(*(model.predict(tmp_path / "new.csv") for model in (again, old)))
