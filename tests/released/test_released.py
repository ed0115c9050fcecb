"""The names that the last release showed remain, and the arrays that the first one wrote open.

`interface.json` changes only together with an upgrade step in the changelog.
"""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dask_rff as rff
from dask_rff.cli.parser import build_parser
from tests.support import labelled, regression

HERE = Path(__file__).parent
X, Y = regression(600)
ARRAYS = {
    "matrix": X[:50].astype(np.float32),
    "named": X[:20],
    "integers": np.arange(2**60, 2**60 + 20),
    "flags": X[:20, 0] > 0,
    "text": labelled(600)[1][:20],
}


@pytest.fixture
def stores(tmp_path):
    shutil.unpack_archive(HERE / "stores.zip", tmp_path)
    return tmp_path


def arguments(function):
    return [[p.name, p.kind.name] for p in inspect.signature(function).parameters.values()]


def interface():
    """The arguments of every public function and method, and the flags of every command."""
    found = {}
    for prefix, owner in (("", rff), ("plot.", rff.plot)):
        for name in set(owner.__all__) - {"plot", "Gram"}:
            found[prefix + name] = arguments(getattr(owner, name))
    for cls in filter(inspect.isclass, (getattr(rff, name) for name in rff.__all__)):
        # A fitted attribute need not exist on the class.
        for label, member in inspect.getmembers(cls, callable):
            if label[0] != "_" and not label.endswith("_request"):
                found[f"{cls.__name__}.{label}"] = arguments(member)
    for name, command in build_parser()._subparsers._group_actions[0].choices.items():
        found[f"dask-rff {name}"] = [[flag, "flag"] for flag in command._option_string_actions]
    return found


def test_every_released_argument_and_flag_remains():
    current = interface()
    for name, released in json.loads((HERE / "interface.json").read_text()).items():
        positional = [entry for entry in released if entry[1].startswith("POSITIONAL")]
        assert current.get(name, [])[: len(positional)] == positional, name
        assert [entry for entry in released if entry not in current[name]] == [], name


@pytest.mark.parametrize("name", ARRAYS)
def test_a_released_array_opens(stores, name):
    found = rff.open_array(stores / "arrays" / name).compute()
    np.testing.assert_array_equal(found, ARRAYS[name], strict=name != "text")


def test_a_released_array_keeps_its_names(stores):
    model = rff.KernelRidge().fit(stores / "arrays/named", Y[:20])
    assert model.feature_names_in_.tolist() == list("abcd")


def test_an_earlier_checkpoint_is_refused_and_left_as_it_is(stores):
    folder = stores / "checkpoints/labels"
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ValueError, match="from an earlier release"):
        rff.gram(X, Y, rff.IdentityFeatures(), checkpoint=folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
