from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from nbclient import NotebookClient

from dask_rff import (
    DiffusionClassifier,
    GramSearchCV,
    KernelRidgeClassifier,
    RandomFourierFeatures,
    SignedNMFClassifier,
    gram,
    open_array,
    plan,
)

MARKUP = "<img src=x onerror=alert(1)>"
X = pd.DataFrame(np.random.default_rng(0).uniform(1, 9, (60, 3)), columns=[MARKUP, "b", "c"])
LABELS = np.where(np.arange(60) % 2, "<b>&", "$1 to $2")
FEATURES = RandomFourierFeatures(16)


@pytest.mark.parametrize(
    "model",
    [
        KernelRidgeClassifier(FEATURES),
        SignedNMFClassifier(FEATURES),
        DiffusionClassifier(2),
        GramSearchCV(KernelRidgeClassifier(FEATURES), {"alpha": [1.0]}),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_model_shows_its_labels_as_text(model):
    html = model.fit(X, LABELS)._repr_html_()
    assert "&lt;b&gt;&amp;" in html
    assert "<b>&" not in html
    assert MARKUP not in html


def test_a_summary_and_a_plan_have_tables():
    html = gram(X, LABELS, FEATURES)._repr_html_()
    assert "&lt;b&gt;&amp;" in html
    assert "&lt;img src=x" in html
    assert "<span>$</span>1 to <span>$</span>2" in html
    assert ">rows</th><td" in plan(X, LABELS, FEATURES)._repr_html_()


@pytest.mark.slow
def test_the_example_notebook_runs(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[1] / "examples/cluster.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    nbformat.write(notebook, tmp_path / "executed.ipynb")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = {"stdout": "", "stderr": ""}
    for output in outputs:
        if output.output_type == "stream":
            printed[output.name] += output.text
    assert printed["stderr"] == ""
    for expected in ("Dashboard: http://127.0.0.1:", "Search: 100%", "RMSE: 0.10"):
        assert expected in printed["stdout"]
    assert sum("text/html" in output.get("data", ()) for output in outputs) == 3
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 1
    assert open_array(tmp_path / "B.zarr").shape == (200_000, 3)
