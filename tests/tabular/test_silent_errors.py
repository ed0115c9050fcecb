"""Inputs with which a model would mislead: running ids, changed units, and mostly zero targets."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import dask_rff as rff
from dask_rff import AutoKernelClassifier, AutoKernelRegressor


def leavers():
    """A file that lists those who stayed, and then those who left."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    table = pd.DataFrame({"x": x, "left": rng.logistic(size=600) < x - 2})
    return table.sort_values("left", kind="stable", ignore_index=True)


def kinds(model):
    return model.best_estimator_.features_.encoder_.report_["kind"].to_dict()


@pytest.mark.parametrize("name", ["customer_id", "CustomerID", "Unnamed: 0", "index", "kunde"])
def test_a_running_number_is_dropped(name, recwarn):
    table = leavers().assign(**{name: 500 + 3 * np.arange(600)})
    model = AutoKernelClassifier(10).fit(table, "left")
    assert [name in str(warning.message) for warning in recwarn] == [True] * (name == "kunde")
    assert kinds(model) == {"x": "number", name: "dropped"}
    risks = model.predict_proba(table.assign(**{name: 10**6}))[:, 1]
    assert risks.mean() == pytest.approx(table["left"].mean(), abs=0.03)


@pytest.mark.parametrize(
    ("name", "time"), [("day", None), ("cycle_no", "cycle_no"), ("dose", None)]
)
def test_a_count_of_days_or_doses_is_kept(name, time):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: np.arange(300), "x": rng.normal(size=300)})
    y = table[name] / 30 + rng.normal(0, 0.1, 300)
    assert AutoKernelRegressor(20).fit(table, y, time=time).score(table, y) > 0.99


@pytest.mark.parametrize("factor", [0.01, 100])
def test_changed_units_get_a_warning_and_the_rows_of_the_fit_do_not(factor):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"rate": rng.uniform(5, 30, 1000), "x": rng.lognormal(0, 2, 1000)})
    model = rff.KernelRidge(rff.IdentityFeatures(encoder=rff.TableEncoder()))
    model.fit(table, table["rate"])
    for column in table:
        model.predict(table.nlargest(20, column))
    with pytest.warns(
        UserWarning, match="'rate' of X is around .* from about [45].* Check its units"
    ):
        model.predict(table.assign(rate=factor * table["rate"]))


def test_no_known_category_is_called_unseen_even_after_saving(tmp_path):
    shops = [f"Shop {number}" for number in range(40)]
    table = pd.DataFrame({"shop": shops * 5})
    features = rff.IdentityFeatures(encoder=rff.TableEncoder(max_categories=12))
    rff.save(rff.KernelRidge(features).fit(table, np.arange(200.0)), tmp_path / "model.zip")
    model = rff.load(tmp_path / "model.zip")
    for shop in shops:
        model.predict(table.assign(shop=shop.upper()))
    model.predict(table[table["shop"] > "Shop 3"])
    with pytest.warns(UserWarning, match="matches no category"):
        model.predict(table.assign(shop="Shop 40"))


@pytest.mark.parametrize(("loss", "sign"), [("squared", 1), ("squared", -1), ("tweedie", 1)])
def test_quantiles_are_zero_where_most_of_the_target_is(loss, sign):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (5000, 1))
    y = sign * (rng.random(5000) < x[:, 0]) * rng.gamma(4, 100, 5000)
    model = AutoKernelRegressor(10, loss=loss).fit(x, y)
    grid = np.linspace(0.01, 0.99, 99)[:, None]
    for level in (0.3, 0.5, 0.8):
        [quantiles] = model.predict_quantiles(grid, level if sign > 0 else 1 - level).T
        chance_of_zero = 1 - grid[:, 0]
        assert not quantiles[chance_of_zero > level + 0.1].any()
        assert quantiles[chance_of_zero < level - 0.1].all()


def test_a_thirty_third_class_does_not_multiply_the_passes():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 5))
    utilities = X @ rng.normal(size=(5, 33)) + rng.gumbel(size=(3000, 33))
    model = rff.KernelClassifier(rff.RandomFourierFeatures(64), alpha=0.1)
    fewer, more = (model.fit(X, utilities[:, :n].argmax(axis=1)).n_iter_ for n in (32, 33))
    assert more < 1.4 * fewer


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [0, 2, 4])
def test_batches_that_are_sorted_by_y_do_not_ruin_a_model(n_classes):
    rng = np.random.default_rng(0)
    shop = rng.integers(0, 100, 10_000)
    table = pd.DataFrame({"a": rng.normal(size=10_000), "shop": [f"s{number}" for number in shop]})
    y = np.sin(2 * table["a"]) + rng.normal(size=100)[shop] + rng.normal(0, 0.6, 10_000)
    table["y"] = pd.qcut(y, n_classes, labels=False) if n_classes else y
    test = table[7000:]

    def loss(model):
        if n_classes:
            return log_loss(test["y"], model.predict_proba(test))
        return np.mean((model.predict(test) - test["y"]) ** 2)

    model = (AutoKernelClassifier if n_classes else AutoKernelRegressor)(100).fit(table[:2000], "y")
    before = loss(model)
    later = table[2000:7000].sort_values("y", kind="stable")
    for start in range(0, 5000, 500):
        model.partial_fit(later[start : start + 500], "y")
    assert loss(model) < 1.03 * before
