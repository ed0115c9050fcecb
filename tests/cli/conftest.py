import json
import shlex

import pytest

from dask_rff.cli.main import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    """Run a command that must succeed in silence, and return its report."""

    def run(line):
        main([*shlex.split(line), "--json"])
        output = capsys.readouterr()
        assert output.err == ""
        return json.loads(output.out)

    return run


@pytest.fixture
def fail(capsys):
    """Run a command that must fail, and return its one line of error."""

    def fail(line):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line))
        output = capsys.readouterr()
        assert (stop.value.code > 0, output.out, output.err.count("\n")) == (True, "", 1)
        return output.err

    return fail
