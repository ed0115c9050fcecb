"""Target means: their values, and that no row is fitted on its own target."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dask_rff import (
    GramSearchCV,
    IdentityFeatures,
    KernelRegressor,
    KernelRidge,
    KernelRidgeClassifier,
    TableEncoder,
    load,
    save,
)


def grouped(n_rows, n_levels, seed=0, *, alone=False):
    """Return a table, the effect of each row's level, and noise."""
    rng = np.random.default_rng(seed)
    codes, effects = (
        rng.integers(0, n_levels, n_rows),
        np.random.default_rng(9).normal(size=n_levels),
    )
    table = pd.DataFrame({"shop": [f"s{code}" for code in codes], "x": rng.normal(size=n_rows)})
    return table[["shop"]] if alone else table, effects[codes], rng.normal(size=n_rows)


def encoder(**settings):
    return TableEncoder(target_means=True, max_categories=2, **settings)


def by_formula(levels, y):
    rows = (y - y.mean()).groupby(levels)
    means = rows.transform("sum") / (rows.transform("count") + 10)
    z = means / np.sqrt(np.mean(means**2))
    return z / np.sqrt(1 + (z / 3) ** 2)


def test_predictions_take_the_smoothed_means_of_all_rows():
    table, effect, noise = grouped(600, 20)
    table["price"] = np.arange(600) % 7 * 9.99
    y = pd.DataFrame({"a": effect + noise, "b": noise})
    fitted = encoder().set_output(transform="pandas").fit(table, y)
    found = fitted.transform(table)
    assert list(found)[-4:] == ["shop:mean_a", "shop:mean_b", "price:mean_a", "price:mean_b"]
    assert fitted.input_columns_[-4:].tolist() == [0, 0, 2, 2]
    for name in list(found)[-4:]:
        assert_allclose(found[name], by_formula(table[name.split(":")[0]], y[name[-1]]))
    unseen = pd.DataFrame({"shop": ["new", None], "x": 0, "price": [5.0, np.nan]})
    with pytest.warns(UserWarning, match="'shop' of X matches no category"):
        assert not fitted.transform(unseen).iloc[:, -4:].any(axis=None)


@pytest.mark.parametrize(("n_classes", "kept"), [(2, [1]), (3, [0, 1, 2]), (10, range(2, 10))])
def test_labels_give_the_shares_of_the_commonest_classes(n_classes, kept):
    labels = pd.Series(np.repeat(np.arange(n_classes), 40 + np.arange(n_classes)))
    table = grouped(len(labels), 5)[0]
    model = KernelRidgeClassifier(IdentityFeatures(encoder=encoder())).fit(table, labels)
    expected = np.transpose([by_formula(table["shop"], 1.0 * (labels == k)) for k in kept])
    for fitted in (model.features_.encoder_, encoder().fit(table, labels.astype(str))):
        assert fitted.get_feature_names_out()[3:].tolist() == [f"shop:share_{k}" for k in kept]
        assert_allclose(fitted.transform(table)[:, 3:], expected, atol=1e-12)


@pytest.mark.filterwarnings("ignore:The encoder's target means were fitted earlier")
@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("sample_size", [40, 60])
def test_a_row_s_own_target_has_no_effect_on_what_is_fitted(alone, sample_size):
    table, effect, noise = grouped(60, 6, alone=alone)

    def fitted_rows(y):
        own = encoder(sample_size=sample_size)
        at_once = own.fit_transform(table, y)
        later = IdentityFeatures(encoder=own).fit_transform(table[::-1])[::-1]
        return np.c_[at_once, later]

    before, moved = fitted_rows(effect + noise), 0
    for row in range(0, 60, 6):
        after = fitted_rows(effect + noise + 50 * (np.arange(60) == row))
        assert_array_equal(after[row], before[row])
        moved += not np.array_equal(after, before)
    assert moved >= 4


@pytest.mark.parametrize("alone", [False, True])
def test_pure_noise_is_not_learnt(alone):
    table, _, noise = grouped(4000, 800, alone=alone)
    model = KernelRidge(IdentityFeatures(encoder=encoder())).fit(table, noise)
    new, _, new_noise = grouped(4000, 800, seed=1, alone=alone)
    assert abs(model.coef_[-1]) < 0.08
    assert model.score(new, new_noise) > -0.01
    # The means of all rows would have been believed.
    leaky = model.features_.transform(table)
    assert KernelRidge(IdentityFeatures()).fit(leaky, noise).coef_[-1] > 0.3


@pytest.mark.parametrize("alone", [False, True])
def test_the_effects_of_many_levels_are_learnt(alone):
    table, effect, noise = grouped(4000, 200, alone=alone)
    model = KernelRidge(IdentityFeatures(encoder=encoder())).fit(table, effect + noise)
    new, new_effect, _ = grouped(2000, 200, seed=1, alone=alone)
    assert model.score(new, new_effect) > 0.9


def test_an_encoder_that_was_fitted_on_rows_that_are_alike_says_what_it_withholds():
    table, _, y = grouped(200, 20, alone=True)
    with pytest.warns(UserWarning, match="unfitted encoder"):
        KernelRidge(IdentityFeatures(encoder=encoder().fit(table, y))).fit(table, y)


def test_means_that_no_fitted_row_could_be_given_are_not_used_in_predictions():
    # Every level's rows are copies of one another, so none of them may lend another its y.
    table, effect, _ = grouped(200, 20, alone=True)
    with pytest.warns(UserWarning, match="'shop' look like copies"):
        assert not (fitted := encoder()).fit_transform(table, effect)[:, -1].any()
    assert not fitted.transform(table)[:, -1].any()
    # A negative zero would show that a category's y is below the average.
    assert not np.signbit(fitted.transform(table)[:, -1]).any()


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_means_follow_the_weights_in_any_unit(unit):
    table, effect, noise = grouped(600, 20)
    y, weights = pd.Series(effect + noise), pd.Series(np.tile([1.5, 1.0, 0.5], 200))
    model = KernelRidge(IdentityFeatures(encoder=encoder())).fit(table, y, unit * weights)
    sums = (weights * (y - np.average(y, weights=weights))).groupby(table["shop"]).transform("sum")
    means = sums / (weights.groupby(table["shop"]).transform("sum") + 10)
    z = means / np.sqrt(np.average(means**2, weights=weights))
    assert_allclose(model.features_.transform(table)[:, -1], z / np.sqrt(1 + (z / 3) ** 2))


def test_dates_have_means_by_their_local_day(tmp_path):
    rng = np.random.default_rng(0)
    times = pd.Series(pd.to_datetime(rng.integers(-10 * 24, 10 * 24, 400), unit="h", utc=True))
    times = times.dt.tz_convert("Asia/Tokyo")
    table, y = pd.DataFrame({"t": times}), pd.Series(rng.random(400))
    save(encoder().fit(table, y), tmp_path)
    fitted = load(tmp_path)
    assert fitted.get_feature_names_out()[-1] == "t:mean"
    assert_allclose(fitted.transform(table)[:, -1], by_formula(times.dt.date, y))
    # A later day takes the mean of its weekday 52 weeks before, or else in the last week.
    last = table[times.dt.date == times.max().date()]
    for rows, days in ((table, 364), (last, 21)):
        assert_allclose(
            *(fitted.transform(r)[:, -1] for r in (rows + pd.Timedelta(days, "D"), rows))
        )
    assert "t:mean" not in encoder().fit(table[:100], y[:100]).get_feature_names_out()


def test_a_fit_by_several_passes_takes_the_same_means():
    table, effect, noise = grouped(400, 40, alone=True)
    features = IdentityFeatures(encoder=encoder())
    found = KernelRegressor(features).fit(table, effect + noise)
    assert_allclose(found.coef_, KernelRidge(features).fit(table, effect + noise).coef_, atol=1e-3)


def test_a_search_refuses_target_means():
    table, effect, _ = grouped(90, 5)
    features = IdentityFeatures(encoder=encoder())
    for given in (features, IdentityFeatures(encoder=encoder()).fit(table, effect)):
        with pytest.raises(ValueError, match="target_means"):
            GramSearchCV(KernelRidge(given), {"alpha": [1]}).fit(table, effect)


def test_a_constant_target_gives_zeros():
    assert not encoder().fit_transform(grouped(90, 5)[0], np.full(90, 0.1))[:, -1].any()


def test_a_bad_target_is_placed():
    table, effect, _ = grouped(90, 5)
    with pytest.raises(ValueError, match="y contains NaN in row 33"):
        encoder().fit(table, np.where(np.arange(90) == 33, np.nan, effect))


@pytest.mark.parametrize("n_edited", [0, 1, 60])
def test_a_copy_of_a_row_does_not_lend_it_its_own_target(n_edited):
    table, _, noise = grouped(300, 100)
    copies = np.tile(np.arange(300), 3)
    y = noise[copies] + 0.01 * (np.arange(900) < n_edited)
    means = encoder().fit_transform(table.iloc[copies], y)[:, -1]
    assert abs(np.corrcoef(means, y)[0, 1]) < 0.15


def test_a_few_outliers_do_not_set_the_means():
    table, effect, noise = grouped(1200, 100)
    y = effect + 0.1 * noise + 1e4 * (np.arange(1200) < 3)
    assert np.corrcoef(encoder().fit(table, y).transform(table)[:, -1], effect)[0, 1] > 0.97
