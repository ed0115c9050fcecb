import pytest

from tests.inputs.files import use_blocks_of


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_blocks(monkeypatch):
    use_blocks_of(40, monkeypatch)
