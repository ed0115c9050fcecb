"""The tutorials run as they are written, print what they show, and bear out what they say."""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import dask_rff
from dask_rff import open_array

ROOT = Path(__file__).parents[1]
NUMBER = r"-?\d[\d,]*(?:\.\d*)?(?:e[-+]?\d+)?"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def steps(name):
    """Return each block's language and code, and the output that the page shows after it."""
    text = (ROOT / "docs/tutorials" / name).read_text(encoding="utf-8")
    pattern = r"```(python|sh)\n(.*?)```\n(?:\n```text\n(.*?)```)?"
    return re.findall(pattern, text, re.DOTALL)


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def execute(language, code, names):
    if language == "sh":
        return run("bash", "-euo", "pipefail", "-c", code)
    if "__main__" in code:
        Path("script.py").write_text(code, encoding="utf-8")
        return run(sys.executable, "script.py")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, names)
    return printed.getvalue()


def words(text):
    return re.sub(f"{NUMBER}(?: [MG]B)?", " # ", text).split()


def numbers(text):
    return [float(number.replace(",", "")) for number in re.findall(NUMBER, text)]


def follow(name, *, varying=()):
    """Run a page, and return its variables and outputs.

    Each output must have the words that the page shows, and its numbers too, unless it begins with
    one of `varying`.
    """
    names, outputs = {}, []
    for language, code, shown in steps(name):
        printed = execute(language, code, names).replace(str(Path.cwd()), "/home/you/lets")
        outputs.append(printed)
        assert words(printed) == words(shown), printed
        if not shown.startswith(varying):
            assert numbers(printed) == pytest.approx(numbers(shown), rel=0.01, abs=0.011), printed
    return names, outputs


@pytest.mark.slow
def test_table():
    # Tuning may take another path on another processor, so its figures are held to the prose.
    _, outputs = follow("table.md", varying=("output:", "inside:", "area:"))
    error, constant, _ = numbers(outputs[1].partition("validation:")[2].splitlines()[0])
    assert error / constant == pytest.approx(0.25, abs=0.05)

    rents = pd.read_csv("rents.csv")
    assert len(rents) == 1000
    assert ((rents["prediction"] / rents["rent"] - 1).abs() < 0.1)[:3].tolist() == [1, 0, 1]
    assert rents["area"].isna()[:3].tolist() == [0, 1, 0]

    inside, _, small, _, large, _, unknown = numbers(outputs[4])
    assert inside == pytest.approx(0.9, abs=0.03)
    assert large / small == pytest.approx(2, abs=0.4)
    assert unknown > 2 * large

    area, town, listed, floor, label = numbers(outputs[5])
    assert area > town > listed > 10 > floor > label == 0


@pytest.mark.slow
def test_store():
    page, _ = follow("store.md", varying=("Plan", "http://127.0.0.1:"))
    model, communities = page["model"], page["communities"]
    assert model.rank_ == 3
    np.testing.assert_allclose(model.basis_.T, communities / communities.sum(1)[:, None], atol=0.03)
    assert hasattr(page["B"], "dask")
    B = open_array("B.zarr").compute()
    assert B.shape == (200_000, 3)
    assert B.min() >= 0 > page["signed"].transform("sites.zarr").min().compute()
    # An earlier test's cluster leaves a limit on BLAS threads, which the script's solve inherits.
    np.testing.assert_allclose(open_array("B-cluster.zarr"), B, rtol=0, atol=1e-10)

    basis = model.basis_
    with pytest.warns(UserWarning, match="Resuming"):
        model.fit("sites.zarr", "counts.zarr", checkpoint="checkpoint")
    np.testing.assert_array_equal(model.basis_, basis)


@pytest.mark.slow
def test_slide():
    page, outputs = follow("slide.md", varying=("part", "X_nmf"))
    plt.close("all")
    model, (with_place, alone) = page["model"], np.reshape(numbers(outputs[2]), (2, 3))
    leaders = [
        {name.rstrip("0123456789") for name in genes} for genes in model.top_features(3).T.values
    ]
    assert leaders == [{"layer"}, {"follicle"}, {"other"}]
    assert model.stability_.min() > 0.95
    assert with_place.min() > 0.9
    assert (with_place > alone + 0.03).all()
    assert "follicle" in Path("report.txt").read_text()
    assert pd.read_csv("shares.csv").shape == (3000, 4)


@pytest.mark.slow
def test_panel():
    page, _ = follow("panel.md")
    assert set(page["ranking"].index[:11]) == {f"miR-{number}" for number in range(12)} - {"miR-1"}
    assert page["train"]["miR-1"].median() < 12
    assert page["auc_panel"] == pytest.approx(page["auc_full"], abs=0.01)
    assert np.trace(page["confusion"]) / 300 == pytest.approx(0.9, abs=0.025)
    small, specimen = page["small"], page["specimen"]
    assert small.predict_proba(7 * specimen[::-1])[0, 1] == pytest.approx(page["probability"])


def test_the_reference_lists_every_public_name():
    page = (ROOT / "docs/site/api.rst").read_text(encoding="utf-8")
    public = {*dask_rff.__all__, *(f"plot.{name}" for name in dask_rff.plot.__all__)} - {"plot"}
    assert set(re.findall(r"(?m)^   ([\w.]+)$", page)) == public
