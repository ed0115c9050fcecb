"""`dask-rff score` gives scikit-learn's metrics, for the model and for a constant."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.dummy import DummyClassifier

import dask_rff as rff
from dask_rff.cli.main import main

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(600, 2)), columns=["a", "b"])
SIGNAL = X["a"] + RNG.normal(0, 0.7, 600)
TABLE = X.assign(
    two=np.where(SIGNAL > 0.8, "yes", "no"),
    three=np.array(["low", "mid", "top"])[np.digitize(SIGNAL, [-1, 0.5])],
    count=RNG.poisson(np.exp(X["a"])),
    size=1000 + SIGNAL,
    flag=(SIGNAL > 0.8).astype(int),
    w=RNG.uniform(0, 2, 600),
)
WEIGHTED = {"sample_weight": TABLE["w"]}


@pytest.fixture(autouse=True)
def _table(folder):
    TABLE.to_parquet("t.parquet", row_group_size=200)


@pytest.mark.parametrize("target", ["two", "three"])
def test_the_metrics_of_labels(run, target):
    y = TABLE[target]
    model = rff.KernelClassifier(rff.RandomFourierFeatures(20)).fit(X, y)
    rff.save(model, "m.zip")
    found = run(f"score m.zip t.parquet {target} --weights w")
    average = {"pos_label": "yes"} if target == "two" else {"average": "macro"}
    average |= WEIGHTED | {"zero_division": 0}
    for name, fitted in (("model", model), ("constant", DummyClassifier().fit(X, y, TABLE["w"]))):
        labels, probabilities = fitted.predict(X), fitted.predict_proba(X)
        expected = {
            "accuracy": metrics.accuracy_score(y, labels, **WEIGHTED),
            "log loss": metrics.log_loss(y, probabilities, **WEIGHTED),
            "precision": metrics.precision_score(y, labels, **average),
            "recall": metrics.recall_score(y, labels, **average),
        }
        if target == "two":
            expected["AUC"] = metrics.roc_auc_score(y, probabilities[:, 1], **WEIGHTED)
        assert {key: pair[name] for key, pair in found.items()} == pytest.approx(expected, 1e-4)


def test_the_deviance_and_the_coverage_of_counts(run, fail):
    y = TABLE["count"]
    model = rff.AutoKernelRegressor(10, loss="poisson").fit(X, y)
    rff.save(model, "m.zip")
    found = run("score m.zip t.parquet count --coverage 0.8")
    for name, predictions in (("model", model.predict(X)), ("constant", np.full(600, y.mean()))):
        assert found["RMSE"][name] == pytest.approx(metrics.root_mean_squared_error(y, predictions))
        deviance = metrics.mean_poisson_deviance(y, predictions)
        assert found["Poisson deviance"][name] == pytest.approx(deviance)
    low, high = model.predict_interval(X, 0.8).T
    assert found["coverage"] == {
        "model": pytest.approx(y.between(low, high).mean()),
        "nominal": 0.8,
    }
    assert found["interval width"]["model"] == pytest.approx(np.mean(high - low))
    assert "Give y" in fail("score m.zip t.parquet")
    assert "between 0 and 1" in fail("score m.zip t.parquet count --coverage 80")


def test_rows_without_a_target_can_be_left_out(run, fail):
    model = rff.KernelRidge().fit(X, TABLE["size"])
    rff.save(model, "m.zip")
    TABLE.assign(size=TABLE["size"].mask(TABLE.index < 5)).to_parquet("t.parquet")
    assert "--dropna-y" in fail("score m.zip t.parquet size")
    expected = metrics.root_mean_squared_error(TABLE["size"][5:], model.predict(X[5:]))
    assert run("score m.zip t.parquet size --dropna-y")["RMSE"]["model"] == pytest.approx(expected)


def test_several_targets_are_matched_by_name(run):
    rff.save(rff.AutoKernelRegressor(10).fit(X, TABLE[["count", "size"]]), "m.zip")
    forward, backward = (run(f"score m.zip t.parquet {y}") for y in ("count,size", "size,count"))
    for metric in ("RMSE", "coverage", "interval width"):
        assert backward[metric]["model"] == pytest.approx(forward[metric]["model"][::-1])


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("flags", ["", "--auto"])
def test_zeros_and_ones_are_no_regression_in_silence(flags, capsys):
    fit = f"fit t.parquet {{}} --columns a,b --n-components 10 -o m --overwrite {flags}"
    for y, is_warned in (("flag", True), ("flag --labels", False), ("count", False)):
        main(fit.format(y).split())
        assert ("add --labels" in capsys.readouterr().err) == is_warned
