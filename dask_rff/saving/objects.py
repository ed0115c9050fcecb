"""Objects as trees of plain values and arrays. Only the kinds listed here can be restored."""

from typing import Any

import numpy as np
import scipy.sparse
from sklearn.frozen import FrozenEstimator

from dask_rff.arrays import dense
from dask_rff.estimators.diffusion import DiffusionMap
from dask_rff.estimators.diffusion_classifier import DiffusionClassifier
from dask_rff.estimators.nmf import SignedNMF, SignedNMFClassifier
from dask_rff.estimators.ridge import KernelRidge, KernelRidgeClassifier
from dask_rff.estimators.ridge_solver import Posterior
from dask_rff.features.fourier import RandomFourierFeatures
from dask_rff.features.identity import IdentityFeatures
from dask_rff.features.nystrom import NystromFeatures
from dask_rff.saving.parts import PARTS
from dask_rff.search.estimator import GramSearchCV
from dask_rff.summary.result import Gram

_NAMES = "n_features_in_ feature_names_in_ _sklearn_output_config"
_SUMMARY = f"{_NAMES} gram_ precision_"
_NMF = f"{_SUMMARY} basis_ coef_ objective_ objective_history_ n_iter_ converged_"
_DIFFUSION = f"{_NAMES} _geometry landmark_indices_"
_SEARCH = "best_estimator_ best_params_ best_score_ best_index_ cv_results_ n_splits_ n_passes_"

# For each estimator, the fitted attributes that are saved where it has them.
_ESTIMATORS: dict[str, tuple[Any, str]] = {
    "RandomFourierFeatures": (RandomFourierFeatures, f"{_NAMES} _map"),
    "NystromFeatures": (NystromFeatures, f"{_NAMES} _map"),
    "IdentityFeatures": (IdentityFeatures, f"{_NAMES} _map"),
    "SignedNMF": (SignedNMF, _NMF),
    "SignedNMFClassifier": (SignedNMFClassifier, _NMF),
    "KernelRidge": (KernelRidge, f"{_SUMMARY} coef_ intercept_ _solved_by"),
    "KernelRidgeClassifier": (KernelRidgeClassifier, f"{_SUMMARY} coef_ intercept_"),
    "DiffusionMap": (DiffusionMap, _DIFFUSION),
    "DiffusionClassifier": (DiffusionClassifier, f"{_DIFFUSION} head_ classes_"),
    "GramSearchCV": (GramSearchCV, _SEARCH),
    "FrozenEstimator": (FrozenEstimator, ""),
}
_PARTS = PARTS | {"Gram": (Gram, "_moments features precision block_size _flat output_names")}
_KINDS = {cls: kind for kind, (cls, _) in (_ESTIMATORS | _PARTS).items()}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def describe(value: Any) -> Any:
    """Every dict of the result has a "kind"."""
    kind = _KINDS.get(type(value))
    if kind in _PARTS:
        return {"kind": kind, "fields": _attributes(value, _PARTS[kind][1].split())}
    if kind is not None:
        fitted = [name for name in _ESTIMATORS[kind][1].split() if name in vars(value)]
        params = {name: describe(item) for name, item in value.get_params(deep=False).items()}
        fields = _attributes(value, fitted)
        if "map" in fields and not value._is_current:
            fields["outdated"] = True
        return {"kind": kind, "params": params, "fields": fields}
    if isinstance(value, dict):
        # As pairs, since the order of a JSON object's keys is not to be relied on.
        return {"kind": "dict", "items": [[key, describe(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple | range):
        return (tuple if isinstance(value, tuple) else list)(map(describe, value))
    if isinstance(value, np.random.RandomState):
        return {"kind": "RandomState", "state": describe(value.get_state(legacy=False))}
    if isinstance(value, np.random.Generator):
        return {"kind": "Generator", "state": describe(value.bit_generator.state)}
    if hasattr(value, "shape") and not isinstance(value, np.generic):
        return _describe_array(dense(value) if scipy.sparse.issparse(value) else value)
    return value


def restore(tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        return type(tree)(map(restore, tree))
    if not isinstance(tree, dict):
        return tree
    kind = tree["kind"]
    if kind in _PARTS:
        cls, names = _PARTS[kind]
        stored = [name.lstrip("_") for name in names.split() if name.lstrip("_") in tree["fields"]]
        return cls(*(restore(tree["fields"][name]) for name in stored))
    if kind in _ESTIMATORS:
        return _restore_estimator(*_ESTIMATORS[kind], tree)
    if kind == "dict":
        return {key: restore(item) for key, item in tree["items"]}
    if kind == "masked":
        return np.ma.masked_array(restore(tree["data"]), tree["mask"])
    if kind in ("objects", "text"):
        return np.array(tree["items"], dtype=object if kind == "objects" else None)
    if kind in ("RandomState", "Generator"):
        return _restore_generator(kind, restore(tree["state"]))
    raise ValueError(f"The store holds a {kind!r}, which this release does not know. Upgrade it.")


def _attributes(value: Any, names: list[str]) -> dict[str, Any]:
    return {name.lstrip("_"): describe(getattr(value, name)) for name in names}


def _describe_array(value: Any) -> Any:
    if np.ma.isMaskedArray(value):
        data = value.filled(0) if value.dtype != object else value.data
        return {"kind": "masked", "data": describe(data), "mask": np.ma.getmaskarray(value)}
    array = np.asarray(value)
    if array.dtype.kind in "biuf":
        return array
    return {"kind": "text" if array.dtype.kind in "US" else "objects", "items": array.tolist()}


def _restore_estimator(cls: Any, names: str, tree: dict[str, Any]) -> Any:
    estimator, fields = cls(**{k: restore(v) for k, v in tree["params"].items()}), tree["fields"]
    for name in names.split():
        if name.lstrip("_") in fields:
            setattr(estimator, name, restore(fields[name.lstrip("_")]))
    if "map" in fields and "outdated" not in fields:
        estimator._fitted_params = estimator.get_params()
    if "solved_by" in fields:
        estimator._posterior = Posterior(estimator.gram_, estimator._solved_by)
    return estimator


def _restore_generator(kind: str, state: dict[str, Any]) -> Any:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise ValueError(f"The store names an unknown generator, {state['bit_generator']!r}.")
    bits = getattr(np.random, state["bit_generator"])()
    if kind == "Generator":
        bits.state = state
        return np.random.Generator(bits)
    legacy = np.random.RandomState(bits)
    legacy.set_state(state)
    return legacy
