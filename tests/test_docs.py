"""The manual's code and the examples that need no download run, and its links resolve."""

import inspect
import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import dask_rff

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {"__name__": "__main__"})
    for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("name", ["architecture.md", "extending.md", "format.md"])
def test_the_files_that_a_page_names_exist(name):
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / name).read_text(encoding="utf-8"))
    assert paths
    assert [p for p in paths if not ((ROOT / p).exists() or (ROOT / "dask_rff" / p).exists())] == []


@pytest.mark.parametrize("name", sorted(set(dask_rff.__all__) - {"plot"}))
def test_public_names_are_documented(name):
    public = getattr(dask_rff, name)
    assert ">>>" in public.__doc__
    for label, method in inspect.getmembers(public, inspect.isfunction):
        if not label.startswith("_") and method.__module__.startswith("dask_rff"):
            assert method.__doc__, label


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:50 of the model's 150 features")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("iris", r"Gram +156 +22\.3091901\d +0\.78\nexplicit +156 +22\.3091901\d +0\.78"),
        ("uncertainty", r"error: 0\.[78]\d"),
        ("calibration", r"Log loss: log loss 0\.0\d+, calibration error 0\.0[0-3]"),
        ("factors", r"Rank 3; adjusted Rand index against the habitats 0\.9"),
        ("surface_fit", r"error 0\.0[12]"),
        ("diffusion", r"reduced panel: 0\.9"),
    ],
)
def test_example(name, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name, str(tmp_path / "figure.png")])
    runpy.run_path(str(ROOT / f"examples/{name}.py"))
    plt.close("all")
    assert re.search(expected, capsys.readouterr().out)
