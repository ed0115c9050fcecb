import io
import re
import shlex
from decimal import Decimal
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr

import dask_rff as rff
from dask_rff.cli.main import main
from dask_rff.cli.parser import build_parser
from tests.support import assert_close, labelled, regression

X, Y = regression(400)
_, LABELS = labelled(400)
TABLE = pd.DataFrame(X, columns=list("abcd")).assign(
    u=Y[:, 0], v=Y[:, 1], kind=LABELS, w=np.arange(400) % 3
)
FEATURES = rff.RandomFourierFeatures(30)


@pytest.fixture(autouse=True)
def stores(folder):
    for name, values in {"X": X, "Y": Y, "Xt": X.T, "Yt": Y.T, "labels": LABELS}.items():
        rff.write_array(values, name)
    dd.from_pandas(TABLE, npartitions=3).to_parquet("table")


@pytest.mark.parametrize("inputs", ["X Y", "Xt Yt --samples-in-columns"])
def test_fit_and_predict(run, inputs):
    report = run(f"fit {inputs} -o 'my modèle' --n-components 30 --alpha 0 --checkpoint work")
    assert (report["type"], report["n_samples"], report["alpha"]) == ("KernelRidge", 400, 0)
    expected = rff.KernelRidge(FEATURES, alpha=0).fit(X, Y).predict(X, return_std=True)
    for method, values in zip(("predict", "std"), expected, strict=True):
        assert run(f"predict 'my modèle' X -o out --write {method} --overwrite")["shape"] == [
            400,
            3,
        ]
        assert_close(zarr.open_array("out")[:], values, 1e-8)


@pytest.mark.slow
def test_nmf_on_labels_with_worker_processes(run):
    run("fit X labels -o model --model nmf --rank 2 --n-components 30 --scheduler processes")
    expected = rff.SignedNMFClassifier(FEATURES, rank=2).fit(X, LABELS)
    run("transform model X -o B")
    run("predict model X -o classes")
    assert_close(zarr.open_array("B")[:], expected.transform(X), 1e-5)
    assert zarr.open_array("classes")[:].tolist() == expected.predict(X).tolist()
    assert run("info model")["classes"] == ["ant", "bee", "cat"]


def test_a_search_on_parquet_and_a_reordered_table(run, cluster):
    flags = "--drop kind --weights w --n-components 30 --search --alpha 0.01,1 --gamma 0.1,median"
    report = run(f"fit table u,v -o model {flags} --scheduler {cluster.scheduler_address}")
    grid = {"alpha": [0.01, 1], "features__gamma": [0.1, "median"]}
    expected = rff.GramSearchCV(rff.KernelRidge(FEATURES), grid).fit(
        X, Y[:, :2], sample_weight=TABLE["w"]
    )
    assert report["best_params"] == expected.best_params_
    TABLE.iloc[:, ::-1].to_parquet("other.parquet")
    run("predict model other.parquet -o out")
    assert_close(zarr.open_array("out")[:], expected.predict(X), 1e-8)


def test_the_default_search_beats_the_default_settings(run):
    plain = run("fit X Y -o plain --n-components 60 --search --alpha 0.1 --gamma median")
    assert run("fit X Y -o tuned --n-components 60 --search")["best_score"] > plain["best_score"]


def test_summaries_of_two_sites_pool(run):
    for site, rows in {"one": TABLE[:150], "two": TABLE[150:]}.items():
        rows.to_parquet(f"{site}.parquet")
    run("gram one.parquet kind --columns a,b,c,d -o g1 --features nystrom --n-components 20")
    run("gram two.parquet kind --columns a,b,c,d -o g2 --map-from g1")
    assert run("merge g1 g2 -o pooled")["n_samples"] == 400
    assert run("fit pooled -o model")["type"] == "KernelRidgeClassifier"
    expected = rff.KernelRidgeClassifier(rff.load("g1").features).fit(TABLE[list("abcd")], LABELS)
    assert_close(rff.load("model").coef_, expected.coef_, 1e-8)


@pytest.mark.filterwarnings("default:1 of the model's")
def test_diffusion_on_a_smaller_panel(run, capsys):
    counts = np.exp(TABLE[list("abcd")]).assign(case=Y[:, 0] + X[:, 0] > 0)
    counts.to_parquet("counts.parquet")
    counts[["d", "a", "b"]].assign(note="x").to_parquet("panel.parquet")
    assert (
        run("fit counts.parquet case -o model --model diffusion --head lda")["head"] == "diag_lda"
    )
    main(shlex.split("predict model panel.parquet -o out --write decision_function"))
    assert re.fullmatch(
        "dask-rff: warning: 1 of the model's 4 features .*\n", capsys.readouterr().err
    )
    model = rff.DiffusionClassifier(head="lda").fit(counts[list("abcd")], counts["case"])
    with pytest.warns(UserWarning, match="missing"):
        assert_close(zarr.open_array("out")[:], model.decision_function(counts[list("abd")]), 1e-8)


@pytest.mark.parametrize("indexed", [False, True])
def test_a_messy_table_to_predictions_with_ids(run, indexed):
    clean = TABLE[["a", "b", "u"]].round(3).assign(month=np.arange(400) // 34 + 1)
    clean = clean.assign(b=clean["b"].mask(TABLE["w"] == 0), id=[f"r{i}" for i in range(400)])
    saved = clean.assign(**{k: [Decimal(f"{v:.3f}") for v in clean[k]] for k in "au"})
    (saved.set_index("id") if indexed else saved).to_parquet(
        "messy", partition_cols=["month"], index=indexed
    )
    flags = f"--n-components 30 --gamma 0.1 --dropna {'' if indexed else '--drop id'}"
    assert run(f"fit messy u -o model {flags}")["type"] == "KernelRidge"
    run("predict model messy -o out --dropna --ids id ids")

    kept = clean.dropna().set_index("id")
    rows, features = kept[["a", "b", "month"]], rff.RandomFourierFeatures(30, gamma=0.1)
    found = pd.Series(zarr.open_array("out")[:], zarr.open_array("ids")[:].tolist())
    assert len(found) == len(kept)
    assert_close(
        found[kept.index].to_numpy(),
        rff.KernelRidge(features).fit(rows, kept["u"]).predict(rows),
        1e-8,
    )


@pytest.mark.filterwarnings("default:Results follow")
def test_results_by_position_alone(run, capsys):
    dd.from_pandas(TABLE, npartitions=12).to_parquet("many")
    run("fit many u --columns a,b -o model --n-components 30")
    main(shlex.split("predict model many -o out"))
    assert re.fullmatch("dask-rff: warning: .*2 before 10.*--ids.\n", capsys.readouterr().err)
    assert_close(zarr.open_array("out")[:], rff.load("model").predict(TABLE[["a", "b"]]), 1e-8)
    for flags, message in {"--dropna": "needs --ids", "--ids w new": "both name"}.items():
        with pytest.raises(SystemExit):
            main(shlex.split(f"predict model table -o new {flags}"))
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_routes(run):
    rff.write_array(X[:, :2], "plane")
    assert run("gram plane Y -o g --n-components 30 --method nufft")["method"] == "nufft"
    assert_close(rff.load("g").S, rff.gram(X[:, :2], Y, FEATURES, method="blas").S, 1e-10)
    flags = "--n-components 30 --precision int8 --alpha 10 --device cpu"
    assert run(f"fit X Y -o model {flags}")["precision"] == "int8"
    run("predict model X -o out")
    assert_close(
        zarr.open_array("out")[:], rff.KernelRidge(FEATURES, alpha=10).fit(X, Y).predict(X), 1e-2
    )


def test_info(run, capsys):
    assert run("info X") == {"type": "array", "shape": [400, 4], "dtype": "float64"}
    columns = {"a": "float64", "w": "int64"}
    assert run("info table --columns a,w") == {
        "type": "table",
        "shape": [400, 2],
        "columns": columns,
    }
    job = run("info X Y --n-components 64")
    assert (job["n_samples"], job["n_components"], job["n_passes"]) == (400, 64, 2)
    main(["info", "labels"])
    assert capsys.readouterr().out == "type: array\nshape: 400\ndtype: object\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit nowhere Y -o m", "no Zarr array or group at"),
        ("fit gone.parquet u -o m", "no Parquet file"),
        ("fit X Y -o m.npy", "Zarr folders"),
        ("fit X -o m", "Give y"),
        ("fit X Yt -o m", "inconsistent numbers of samples"),
        ("fit X Y -o labels", "exists. Pass --overwrite"),
        ("fit X Y -o X --overwrite", "overlaps"),
        ("fit X Y -o m --rank 2", "--rank cannot be used with --model ridge"),
        ("fit X Y -o m --alpha 1,2", "need fit --search"),
        ("fit X Y -o m --alpha much", "not a number"),
        ("fit X Y -o m --n-components 9999999", "Lower n_components"),
        ("fit X Y -o m --search --checkpoint work", "--checkpoint cannot be used with --search"),
        ("fit X Y -o m --method nufft", "1 to 3 input dimensions"),
        ("fit X Y -o m --device cuda:99", "not available"),
        ("fit table price -o m", r"no column \['price'\]"),
        ("fit table u -o m", "not numbers: {'kind'"),
        ("fit data.csv u -o m", "no file at"),
        ("predict X X -o m", "not a saved model"),
        ("merge X X -o m", "listed twice"),
        ("train", "invalid choice"),
    ],
)
def test_errors_are_one_line(capsys, tmp_path, line, message):
    with pytest.raises(SystemExit) as stop:
        main(shlex.split(line))
    output = capsys.readouterr()
    assert (stop.value.code > 0, output.out) == (True, "")
    assert re.fullmatch(f"dask-rff: error: .*{message}.*\n", output.err)
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize(
    "command", ["fit", "gram", "merge", "predict", "transform", "importance", "info"]
)
def test_the_examples_in_the_help_parse(capsys, command):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    examples = re.findall(r"^  dask-rff (.*)", capsys.readouterr().out, re.MULTILINE)
    assert {build_parser().parse_args(shlex.split(line)).command for line in examples} == {command}


COMMANDS = list(build_parser()._subparsers._group_actions[0].choices)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_every_help_is_printed(command, capsys):
    with pytest.raises(SystemExit) as stop:
        main([*command.split(), "--help"])
    text = capsys.readouterr().out
    assert (stop.value.code, text.isascii(), "%%" in text) == (0, True, False)
    assert all(f"dask-rff {name} " in text for name in command.split() or COMMANDS)


def test_a_report_survives_a_legacy_encoding(monkeypatch):
    Path("t.csv").write_text("Łódź,y\n1,2\n3,5\n", encoding="utf-8")
    monkeypatch.setattr(
        "sys.stdout", io.TextIOWrapper(pipe := io.BytesIO(), "cp1252", write_through=True)
    )
    main(["info", "t.csv"])
    assert "\\u0141ód\\u017a=int64" in pipe.getvalue().decode("cp1252")
