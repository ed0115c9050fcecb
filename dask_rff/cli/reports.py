"""The facts that a command prints about an array, a summary (`Gram`), a feature map or a model.

A report on an object starts from the report on what it contains, such as its feature map, and then
adds or overrides entries. Scripts read these keys from --json, so they must not change.

`commands.py` builds the reports, and `main.py` prints them. A *summary* is the means and
cross-products of some rows' features and targets (a `Gram`).
"""

import math
from typing import Any, TypeAlias

import dask.array as da
from sklearn.base import BaseEstimator

import dask_rff as rff

# Values that JSON can hold, by name, in the order in which they are printed.
Report: TypeAlias = dict[str, Any]

# The fitted attributes that are reported if an estimator has them, without their last underscore.
_REPORTED_ATTRIBUTES = (
    "n_features_in_",
    "feature_names_in_",
    "n_components_",
    "gamma_",
    "classes_",
    "eigenvalues_",
    "rank_",
    "objective_",
    "delta_",
    "n_iter_",
    "n_passes_",
    "converged_",
    "stability_",
)
# How many of a self-tuning model's grids are listed. A heuristic.
_N_LISTED_GRIDS = 5
# How many top features are listed for each part of a factorisation. A heuristic.
_N_LISTED_FEATURES = 5


def describe(subject: da.Array | rff.Gram | BaseEstimator) -> Report:
    """Return the report on an array, or on anything that `save` can write."""
    if isinstance(subject, da.Array):
        shape = [None if math.isnan(size) else size for size in subject.shape]
        return {"type": "array", "shape": shape, "dtype": str(subject.dtype)}
    if isinstance(subject, rff.GramSearchCV):
        report = describe(subject.best_estimator_)
        report["best_params"] = subject.best_params_
        report["best_score"] = subject.best_score_
        return report
    if isinstance(subject, rff.AutoKernelRegressor | rff.AutoKernelClassifier):
        return _describe_self_tuning(subject)
    if isinstance(subject, rff.Gram):
        return _describe_summary(subject)
    return _describe_estimator(subject)


def _describe_self_tuning(model: rff.AutoKernelRegressor | rff.AutoKernelClassifier) -> Report:
    """Return the report on the model that was chosen, with its grids, layers and scores."""
    report = describe(model.best_estimator_)
    report["type"] = type(model).__name__
    report["model"] = type(model.best_estimator_).__name__
    if getattr(model, "cut_short_", None):
        report["cut_short"] = model.cut_short_
    report["grids"] = model.grids_["columns"][:_N_LISTED_GRIDS].tolist() or "none"
    report["layers"] = model.layers_["kind"].tolist() or "none"
    return {"validation": model.validation_} | report


def _describe_summary(summary: rff.Gram) -> Report:
    """Return the report on a summary's feature map, with what was summed and how."""
    report = _describe_feature_map(summary.features)
    report["type"] = type(summary).__name__
    report["n_samples"] = summary.n_samples
    report["precision"] = summary.precision
    report["method"] = summary.method
    if summary.classes is None:
        report["n_outputs"] = len(summary.G0)
    else:
        report["classes"] = summary.classes.tolist()
    return report


def _describe_feature_map(features: BaseEstimator) -> Report:
    return describe(features) | {"features": type(features).__name__}


def _describe_estimator(estimator: BaseEstimator) -> Report:
    """Return the report on any other model or feature map, from the attributes that it has."""
    report: Report = {}
    if hasattr(estimator, "gram_"):
        report = describe(estimator.gram_)
    elif hasattr(estimator, "features_"):
        report = _describe_feature_map(estimator.features_)
    report["type"] = type(estimator).__name__

    if hasattr(estimator, "gram_") or hasattr(estimator, "features_"):
        report["alpha"] = getattr(estimator, "alpha_", estimator.alpha)
    if hasattr(estimator, "loss"):
        report["loss"] = estimator.loss
    if hasattr(estimator, "basis_"):
        top_features = estimator.top_features(_N_LISTED_FEATURES)
        report["parts"] = {
            str(part): " ".join(map(str, names)) for part, names in top_features.items()
        }
    if hasattr(estimator, "head_"):
        report["head"] = estimator.head_.kind
        report["reason"] = estimator.head_.reason

    for attribute in _REPORTED_ATTRIBUTES:
        value = getattr(estimator, attribute, None)
        if value is not None:
            report[attribute.rstrip("_")] = value.tolist() if hasattr(value, "tolist") else value

    encoder = getattr(estimator, "encoder_", None)
    if encoder is not None:
        report["encoding"] = {
            str(column.Index): f"{column.kind} ({column.detail})"
            for column in encoder.report_.itertuples()
        }
    return report
