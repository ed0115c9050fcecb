"""Each flag of a model gives what the same argument gives in Python."""

import re

import anndata
import numpy as np
import pandas as pd
import pytest

import dask_rff as rff
from tests.factors.test_counts import X as PLACES
from tests.factors.test_counts import Y as COUNTS
from tests.support import assert_close

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(RNG.uniform(1, 5, (150, 4)), columns=list("abcd"))
TABLE = ROWS.assign(
    u=np.sin(ROWS["a"]) + 2,
    v=ROWS["b"] ** 2,
    count=RNG.poisson(ROWS["a"]),
    case=(ROWS["a"] + RNG.normal(size=150) > 3).astype(int),
    kind=np.array(["low", "mid", "top"])[np.digitize(ROWS["b"], [2, 4])],
    w=RNG.uniform(0.5, 2, 150),
)
RAW = pd.DataFrame(
    {
        "size": ROWS["a"].mask(np.arange(150) % 9 == 4),
        "gate": RNG.choice(["7", "12", "B", "C", "D"], 150),
        "zone": RNG.choice([10, 20, 30], 150),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(0, 9000, 150), "h"),
    }
)
FOURIER = rff.RandomFourierFeatures(16)
NON_NEGATIVE = rff.NystromFeatures(16, whiten=False)
FIT = "fit t.parquet {} --columns a,b,c,d -o m --n-components 16"


@pytest.fixture(autouse=True)
def tables(folder):
    TABLE.to_parquet("t.parquet")
    RAW.assign(u=TABLE["u"]).to_csv("raw.csv", index=False)


def written(run, command, write, source="t.parquet"):
    run(f"{command} m {source} -o out.parquet --write {write} --overwrite")
    return pd.read_parquet("out.parquet")


CASES = {
    "u --features nystrom --kernel matern --nu 2.5": lambda: rff.KernelRidge(
        rff.NystromFeatures(16, kernel="matern", nu=2.5)
    ),
    "u --kernel matern --nu 0.5": lambda: rff.KernelRidge(
        rff.RandomFourierFeatures(16, kernel="matern", nu=0.5)
    ),
    "u,v --model nmf --rank auto --l1 0.5": lambda: rff.SignedNMF(FOURIER, rank="auto", l1=0.5),
    "u,v --model kernel-nmf --tol 0.01": lambda: rff.KernelNMF(NON_NEGATIVE, tol=0.01),
    "kind --model kernel-nmf --probability simplex": lambda: rff.KernelNMFClassifier(
        NON_NEGATIVE, probability="simplex"
    ),
    "kind --model diffusion --head penalized --alpha 3": lambda: rff.DiffusionClassifier(
        16, head="penalized", alpha=3
    ),
    "case --model diffusion --positive-class 0": lambda: rff.DiffusionClassifier(
        16, positive_class=0
    ),
    "case --loss log --class-weight balanced": lambda: rff.KernelClassifier(
        FOURIER, class_weight="balanced"
    ),
    "kind --loss log --alpha 2": lambda: rff.KernelClassifier(FOURIER, alpha=2),
    "count --loss poisson": lambda: rff.KernelRegressor(FOURIER, loss="poisson"),
    "u,v --loss huber --delta 0.5": lambda: rff.KernelRegressor(FOURIER, loss="huber", delta=0.5),
}


@pytest.mark.parametrize("flags", CASES)
def test_a_model_as_in_python(run, flags):
    targets = flags.split()[0].split(",")
    y = TABLE[targets if len(targets) > 1 else targets[0]]
    expected = CASES[flags]().fit(ROWS, y, TABLE["w"])
    assert run(f"{FIT.format(flags)} --weights w")["type"] == type(expected).__name__
    method = "predict_proba" if hasattr(expected, "predict_proba") else "predict"
    found = written(run, "predict", method)
    assert_close(found.squeeze().to_numpy(), getattr(expected, method)(ROWS), 1e-6)
    if method == "predict_proba":
        assert list(found) == [f"probability_{label}" for label in expected.classes_]
    elif len(targets) > 1:
        assert list(found) == ["prediction_u", "prediction_v"]


def test_memberships_from_a_summary(run):
    flags = "--columns a,b,c,d --n-components 16 --features nystrom --no-whiten --gamma narrow"
    run(f"gram t.parquet u,v -o g {flags}")
    assert run("fit g -o m --model kernel-nmf")["rank"] == 2
    features = rff.NystromFeatures(16, gamma="narrow", whiten=False)
    expected = rff.KernelNMF(features).fit(ROWS, TABLE[["u", "v"]])
    shares = written(run, "transform", "memberships")
    assert_close(
        shares[["membership_0", "membership_1"]].to_numpy(), expected.memberships(ROWS), 1e-6
    )
    assert list(written(run, "transform", "clusters")["cluster"]) == list(expected.clusters(ROWS))


@pytest.mark.parametrize(
    ("flags", "settings"), [("--max-rows 50 --seed 3", (50, 3)), ("--all-rows", (None, 0))]
)
def test_importance(run, flags, settings):
    run(FIT.format("u"))
    expected = rff.importance(rff.load("m"), ROWS, max_rows=settings[0], random_state=settings[1])
    found = run(f"importance m t.parquet {flags}")
    assert next(iter(found)) == "a"
    assert_close(np.array([found[name] for name in "abcd"]), expected, 1e-8)


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("", {}),
        ("--categorical zone --max-categories 2", {"categorical": ["zone"], "max_categories": 2}),
        ("--text ZONE --target-means", {"categorical": ["zone"], "target_means": True}),
    ],
)
def test_a_raw_table(run, flags, settings):
    report = run(f"fit raw.csv u --encode -o m --n-components 16 {flags}")
    assert report["encoding"]["day"].startswith("date")
    features = rff.RandomFourierFeatures(16, encoder=rff.TableEncoder(**settings))
    expected = rff.KernelRidge(features).fit(RAW, TABLE["u"])
    # Alone, these rows look as if the gates were numbers.
    new = RAW[RAW["gate"].isin(["7", "12"])]
    new.iloc[:, ::-1].to_csv("new.csv", index=False)
    found = written(run, "predict", "predict", "new.csv")["prediction"]
    assert_close(found.to_numpy(), expected.predict(new), 1e-6)


def test_raw_summaries_pool_and_rows_without_y_are_left_out(run):
    table = RAW.assign(u=TABLE["u"].mask(np.arange(150) % 10 == 0))
    table[:90].to_csv("one.csv", index=False)
    table[90:].to_parquet("two.parquet")
    run("gram one.csv u --encode --dropna-y -o g1 --n-components 16")
    run("gram two.parquet u --dropna-y -o g2 --map-from g1")
    assert run("merge g1 g2 -o g")["n_samples"] == 135
    run("fit g -o m")
    expected = rff.KernelRidge(rff.load("g1").features).fit(table.dropna(subset="u"), "u")
    assert_close(rff.load("m").coef_, expected.coef_, 1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The best .* is at the edge")
def test_a_search_on_a_raw_table(run):
    fit = "fit raw.csv u --encode --n-components 40 --search --cv 3"
    plain = run(f"{fit} -o plain --alpha 0.1 --gamma median")
    assert run(f"{fit} -o m")["best_score"] > plain["best_score"]
    tried = sorted({params["features__gamma"] for params in rff.load("m").cv_results_["params"]})
    assert tried[3] == pytest.approx(plain["gamma"])
    assert set(run("importance m raw.csv")) == set(RAW)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit raw.csv u -o m", "not numbers.* --encode"),
        ("fit raw.csv u -o m --target-means", "without --encode"),
        (FIT.format("u --nu 2"), "without --kernel matern"),
        (FIT.format("u --l1 0"), "--l1 cannot be used with --model ridge"),
        (FIT.format("u --model nmf --probability clip"), "unless y holds classes"),
        (FIT.format("u --model nmf --rank many"), "neither a whole number nor auto"),
        (FIT.format("u --model nmf --loss huber"), "--loss cannot be used with --model nmf"),
        (FIT.format("u --model kernel-nmf --features fourier"), "negative"),
        (FIT.format("u --loss huber --search"), "--search cannot be used with --loss huber"),
        (FIT.format("kind --loss log --delta 1"), "--delta cannot be used with --loss log"),
        (FIT.format("kind --loss poisson"), "y is text"),
        (FIT.format("case --model diffusion --encode"), "--encode cannot be used"),
        (FIT.format("case --model diffusion --positive-class yes"), "--positive-class yes must be"),
    ],
)
def test_flags_that_do_not_fit(fail, line, message):
    assert re.search(message, fail(line))


@pytest.mark.slow
def test_auto_prints_its_held_out_score_and_writes_intervals(run, fail):
    facts = run("fit raw.csv u --auto -o m --n-components 40 --categorical zone")
    model = rff.AutoKernelRegressor(40, categorical=["zone"]).fit(RAW, TABLE["u"])
    assert (facts["type"], facts["model"]) == ("AutoKernelRegressor", "KernelRegressor")
    assert facts["validation"] == model.validation_ | {
        "score": pytest.approx(model.validation_["score"], 1e-4)
    }
    assert facts["validation"]["score"] < 0.6 * facts["validation"]["constant"]
    assert_close(
        written(run, "predict", "predict", "raw.csv")["prediction"], model.predict(RAW), 1e-4
    )
    bounds = written(run, "predict", "interval --coverage 0.8", "raw.csv")
    assert list(bounds) == ["prediction", "lower", "upper"]
    assert_close(bounds, np.c_[model.predict(RAW), model.predict_interval(RAW, 0.8)], 1e-3)
    assert next(iter(run("importance m raw.csv"))) == "size"
    assert "without --write interval" in fail("predict m raw.csv -o p.csv --coverage 0.5")
    assert "--alpha cannot be used with --auto" in fail("fit raw.csv u --auto --alpha 1 -o n")
    assert "--auto cannot be used with --model nmf" in fail("fit raw.csv u --auto --model nmf -o n")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["kind", "case --labels", "case --loss log"])
def test_auto_takes_labels(run, fail, target):
    facts = run(FIT.format(target) + " --auto")
    assert (facts["model"], facts["validation"]["metric"]) == ("KernelClassifier", "log loss")
    assert_close(written(run, "predict", "predict_proba").sum(axis=1), np.ones(150))
    assert "AutoKernelClassifier in m has no interval" in fail(
        "predict m t.parquet -o p.csv --write interval"
    )


def test_counts_from_an_h5ad_file(run, fail):
    genes = pd.DataFrame(index=[f"g{number}" for number in range(120)])
    anndata.AnnData(COUNTS, var=genes, obsm={"at": PLACES}).write_h5ad("s.h5ad")
    facts = run("fit s.h5ad --obsm at -o m --model kernel-nmf --loss poisson --n-components 60")
    model = rff.load("m")
    assert facts["parts"]["2"].split() == model.top_features(5)[2].tolist()
    run("transform m s.h5ad --obsm at -o b.csv")
    assert_close(pd.read_csv("b.csv").to_numpy(), model.transform(PLACES, COUNTS), 1e-6)
    facts = run("fit s.h5ad -o n --model plain-nmf --loss poisson --n-init 2")
    assert (facts["rank"], len(facts["stability"])) == (3, 3)
    assert run("transform n s.h5ad -o c.csv")["shape"] == [1500, 3]
    assert "key of obsm" in fail("transform m s.h5ad --obsm other -o d.csv")


def test_standard_errors_by_name(run):
    run("fit t.parquet u,v --columns a,b,c,d -o m --model nmf --features identity")
    expected = rff.standard_errors(rff.load("m"), TABLE[list("abcd")], TABLE[["u", "v"]])
    assert run("errors m t.parquet u,v")["part 1, c"]["error"] == pytest.approx(expected[1, 2])


@pytest.mark.slow
def test_quantiles_contributions_and_updates_of_one_file(run):
    run("fit raw.csv u --auto -o m.zip --n-components 20 --time-limit 100")
    model = rff.load("m.zip")
    run("predict m.zip raw.csv -o q.csv --write quantiles --quantiles 0.1,0.9")
    found = pd.read_csv("q.csv")
    assert list(found) == ["quantile_0.1", "quantile_0.9"]
    assert_close(found.to_numpy(), model.predict_quantiles(RAW, [0.1, 0.9]), 1e-5)
    run("predict m.zip raw.csv -o c.csv --write contributions")
    shares = pd.read_csv("c.csv")
    assert shares.abs().mean().idxmax() == "contribution_size"
    run("update m.zip raw.csv u -o m.zip --overwrite")
    assert_close(
        rff.load("m.zip").predict(RAW), model.partial_fit("raw.csv", "u").predict(RAW), 1e-5
    )
    facts = run("fit t.parquet u --columns a,b -o t --loss tweedie --power 1.3 --n-components 9")
    assert (facts["loss"], rff.load("t").power) == ("tweedie", 1.3)


@pytest.mark.parametrize("flags", ["--model plain-nmf", "--model kernel-nmf --obsm at"])
def test_counts_in_batches_from_a_layer(run, fail, flags):
    slide = anndata.AnnData(np.log1p(COUNTS[:300]), obsm={"at": PLACES[:300]})
    slide.layers["counts"] = COUNTS[:300]
    slide.uns["log1p"] = {"base": 2}
    slide.obs["donor"] = np.arange(300) % 2
    slide.write_h5ad("slide.h5ad")
    fit = f"fit slide.h5ad -o m.zarr {flags} --loss poisson --rank 3 --batch donor"
    assert "holds logarithms" in fail(fit)
    run(f"{fit} --layer counts")
    model = rff.load("m.zarr")
    inputs = ("at", slide) if "obsm" in flags else (slide,)
    reading = "--layer counts --batch donor" + (" --obsm at" if "obsm" in flags else "")
    run(f"transform m.zarr slide.h5ad -o b.zarr {reading}")
    assert_close(rff.open_array("b.zarr"), model.transform(*inputs, batch="donor", layer="counts"))
    expected = model.score(*inputs, batch="donor", layer="counts")
    found = run(f"score m.zarr slide.h5ad {reading}")["deviance explained"]["model"]
    assert found == pytest.approx(expected, rel=1e-3)
