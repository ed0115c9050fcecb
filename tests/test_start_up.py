"""What a new process imports in order to print the help, or to load a model and predict."""

import subprocess
import sys

import pytest

import dask_rff
from dask_rff.cli import models, options, results
from tests.saving import samples

HELP = """
import sys
from dask_rff.cli.main import main
try:
    main(["fit", "--help"])
except SystemExit:
    print(*sys.modules, file=sys.stderr)
"""
PREDICT = """
import sys
import pandas
import dask_rff

X = pandas.read_pickle("X.pickle")
for name in sys.argv[1:]:
    model = dask_rff.load(f"{name}.zip")
    for method in ("predict", "predict_proba", "predict_interval", "transform"):
        if hasattr(model, method):
            assert len(getattr(model, method)(X)) == len(X)
print(*sys.modules, file=sys.stderr)
"""


FROM_THREADS = """
import sys
from concurrent.futures import ThreadPoolExecutor
import dask_rff

sys.setswitchinterval(1e-5)
names = ["load", "KernelNMF", "AutoKernelRegressor", "DiffusionMap", "GramSearchCV", "TableEncoder"]
list(ThreadPoolExecutor(len(names)).map(dask_rff.__getattr__, names))
print(*sys.modules, file=sys.stderr)
"""


def modules_imported_by(script, *arguments, folder=None):
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return set(done.stderr.split())


def test_the_help_imports_no_numpy():
    modules = modules_imported_by(HELP)
    assert "dask_rff.cli.parser" in modules
    assert "numpy" not in modules


@pytest.mark.slow
def test_threads_may_be_the_first_to_use_the_library():
    assert "dask_rff.linear.search.estimator" in modules_imported_by(FROM_THREADS)


def test_the_help_lists_the_choices_that_the_commands_have():
    assert tuple(models.MODEL_KINDS) == options.MODEL_NAMES
    assert tuple(results.PREDICTIONS) == options.PREDICTION_NAMES
    assert tuple(results.TRANSFORMS) == options.TRANSFORM_NAMES


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    objects = samples.build()
    for name, obj in objects.items():
        dask_rff.save(obj, folder / f"{name}.zip")
    dask_rff.save(objects["AutoKernelRegressor"].best_estimator_, folder / "best.zip")
    # Enough rows for several spans.
    samples.X.sample(150_000, replace=True, random_state=0).to_pickle(folder / "X.pickle")
    return folder, list(objects)


@pytest.mark.slow
def test_no_model_needs_dask_or_zarr_to_predict(saved):
    folder, names = saved
    modules = modules_imported_by(PREDICT, "best", *names, folder=folder)
    assert "dask_rff.saving.checks.diffusion" in modules
    assert modules.isdisjoint(["dask", "distributed", "zarr"])


@pytest.mark.slow
def test_a_model_imports_its_checks_and_no_other_family(saved):
    modules = modules_imported_by(PREDICT, "AutoKernelClassifier", folder=saved[0])
    assert "dask_rff.saving.checks.tabular.layers" in modules
    assert modules.isdisjoint(["dask_rff.factors", "dask_rff.diffusion", "dask_rff.tabular.method"])
