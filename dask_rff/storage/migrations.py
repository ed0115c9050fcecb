"""Bringing the tree of an older store up to date, one format version at a time.

A stored object is a *node*: a dict of its "kind" and its "fields". docs/format.md lists each step.
A step changes each stored object in place, after the objects inside it. An estimator's node has its
constructor's arguments as "params", so a step can also rename, convert or remove an argument.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from dask_rff.storage.archive import FORMAT_VERSION

_PENALISED = {"KernelRidge", "KernelRegressor", "KernelRidgeClassifier", "KernelClassifier"}
_MODELS = _PENALISED | {"SignedNMF", "SignedNMFClassifier", "KernelNMF", "KernelNMFClassifier"}


def up_to_date(tree: Any, version: int) -> Any:
    """Return a tree of this format version as the present release would have written it."""
    for older in range(version, FORMAT_VERSION):
        tree = _migrated(tree, _STEPS[older])
    return tree


def _to_format_2(node: dict[str, Any]) -> None:
    if node["kind"] == "moments":
        node["fields"] |= {"weight_squares": 0.0, "z_cancelled": 0.0, "y_cancelled": 0.0}
    if node["kind"] == "landmark_kernel":
        node["fields"] |= {"largest_norm": 1e3, "family": "rbf", "nu": 1.5}
    if node["kind"] == "Gram":
        node["fields"] |= {"output_names": None, "signed": True, "signed_targets": True}
    if "map" in node.get("fields", ()):
        node["fields"]["current"] = True


def _to_format_3(node: dict[str, Any]) -> None:
    fields = node["fields"]
    if node["kind"] in ("number_column", "date_column"):
        # A column of durations takes plain numbers as well as times, as every number column did.
        kind = "date" if node["kind"] == "date_column" else "duration"
        fields["spelling"] = _node("spelling", kind=kind, style="", unit="")
    if node["kind"] == "target_means":
        fields["salts"] = None
    if node["kind"] == "level_column":
        # The categories that were kept are the most frequent, so they cover at least this share.
        fields["coverage"] = len(fields["levels"]) / fields["n_seen"]
    if node["kind"] in _MODELS and "precision_" in fields:
        _add_predictor(node["kind"], fields)
    if node["kind"] in _PENALISED and "precision_" in fields:
        fields["alpha_"] = node["params"]["alpha"]
    if node["kind"] == "landmark_kernel":
        fields["is_normalised"] = False
    if node["kind"] == "AutoKernelRegressor":
        fields["noises"] = (fields.pop("noise"),)
    if node["kind"] == "dropped_column":
        fields["value"] = None
    if node["kind"] == "Gram":
        fields["parts"] = None
    if node["kind"] == "date_column":
        fields["looks_back"] = False
    if node["kind"] == "geometry":
        fields["used"] = fields["reads"] = None
    if node["kind"] == "DiffusionClassifier" and node["params"]["head"] == "auto":
        node["params"]["head"] = "unpenalized"
    if node["kind"] == "noise_model":
        fields["model"] = fields["model"]["fields"]["predictor"]
        ratios = fields.pop("ratios")
        multiples = _node("multiples", coverages=fields.pop("shares"), below=ratios, above=ratios)
        bounds = (0.0 if fields.pop("non_negative") else -np.inf, np.inf)
        fields |= {"multiples": multiples, "bounds": bounds, "strangers": ()}
        fields |= {"output": 0, "quantiles": None}


def _to_format_4(node: dict[str, Any]) -> None:
    fields = node["fields"]
    if node["kind"] == "level_column":
        fields["n_singletons"] = 0
        fields["other_hashes"] = None
    if node["kind"] == "noise_model":
        fields["masses"] = None
    if node["kind"] == "word_column":
        fields["terms"] = "words"
    if node["kind"] == "date_column":
        fields["zone"] = None
    if node["kind"] == "diffusion_settings":
        fields["presence"] = 0.0
    if node["kind"] == "text_options":
        fields["sheet"] = None
    if node["kind"] == "spelling":
        # The model was fitted on cells that were read in this way.
        fields["settled"] = "month-year" if fields["kind"] == "date" else "gap"
    if node["kind"] == "predictor" and fields["cells"] is not None:
        node["kind"] = "tabular_predictor"
        fields["layers"] = fields["linear"] = None
    if node["kind"] == "predictor":
        # Only a model with cells could have a forecast.
        del fields["cells"], fields["forecast"]
    if "held_out" in fields:
        y, predictions, weights = fields["held_out"]
        fields["held_out"] = _node("held_out_rows", y=y, predictions=predictions, weights=weights)


def _add_predictor(kind: str, fields: dict[str, Any]) -> None:
    """Assemble the predictor from the map, the coefficients and the loss, which were kept apart."""
    if "gram_" in fields:
        summary = fields["gram_"]["fields"]
        features = summary["features"]
        classes = summary["moments"]["fields"]["classes"]
        shape = {"flat": summary["flat"], "names": summary["output_names"], "nonnegative": False}
        targets = _node("targets", labels=classes is not None, classes=classes, **shape)
    else:
        features = fields.pop("map")
        targets = fields.pop("targets")
    coef = np.atleast_2d(fields["coef_"])
    intercept = np.atleast_1d(fields.get("intercept_", 0.0))
    if "basis_" in fields:
        coef = fields["basis_"] @ coef
        intercept = np.zeros(len(coef))
    if kind == "KernelClassifier" and len(coef) == 1:
        # Of two classes, the first has the score 0.
        coef = np.pad(coef, ((1, 0), (0, 0)))
        intercept = np.pad(intercept, (1, 0))
    raw = features["fields"]["map"]
    if raw["kind"] == "nystrom_map":
        coef = coef @ raw["fields"]["inverse_root"].T
        raw = raw["fields"]["kernel"]
    link = _node("poisson_loss") if fields.pop("solved_loss", None) == "poisson" else None
    encoder = features["fields"].get("encoder")
    fields["features"] = features
    fields["predictor"] = _node(
        "predictor",
        encoding=encoder and encoder["fields"]["encoding"],
        map=raw,
        coef=coef,
        intercept=intercept,
        link=_node("softmax_loss") if kind == "KernelClassifier" else link,
        targets=targets,
        precision="float64" if fields["precision_"] == "float64" else "float32",
        cells=None,
        basis=None,
        forecast=None,
    )


def _node(stored_kind: str, /, **fields: Any) -> dict[str, Any]:
    return {"kind": stored_kind, "fields": fields}


# For each older version, what turns one stored object into that of the next.
_STEPS = {1: _to_format_2, 2: _to_format_3, 3: _to_format_4}


def _migrated(tree: Any, migrate: Callable[[dict[str, Any]], None]) -> Any:
    if isinstance(tree, list | tuple):
        return type(tree)(_migrated(item, migrate) for item in tree)
    if isinstance(tree, dict):
        tree = {key: _migrated(item, migrate) for key, item in tree.items()}
        if "kind" in tree and "fields" in tree:
            migrate(tree)
    return tree
