"""The facts that a command prints about an array, a summary or a model."""

import math
from typing import Any

import dask.array as da

import dask_rff as rff

Report = dict[str, Any]

_FITTED = (
    "n_features_in_ feature_names_in_ n_components_ gamma_ classes_ eigenvalues_ rank_ objective_ "
    "delta_ n_iter_ n_passes_ converged_ stability_"
)


def report(obj: Any) -> Report:
    if isinstance(obj, da.Array):
        shape = [None if math.isnan(size) else size for size in obj.shape]
        return {"type": "array", "shape": shape, "dtype": str(obj.dtype)}
    if isinstance(obj, rff.GramSearchCV):
        best = {"best_params": obj.best_params_, "best_score": obj.best_score_}
        return report(obj.best_estimator_) | best
    facts: Report = {"type": type(obj).__name__}
    if isinstance(obj, rff.AutoKernelRegressor | rff.AutoKernelClassifier):
        facts["model"] = type(obj.best_estimator_).__name__
        facts |= {"cut_short": obj.cut_short_} if getattr(obj, "cut_short_", None) else {}
        facts["grids"] = obj.grids_["columns"][:5].tolist() or "none"
        return report(obj.best_estimator_) | facts | {"validation": obj.validation_}
    if isinstance(obj, rff.Gram):
        return _of_map(obj.features, facts) | _of_summary(obj)
    if hasattr(obj, "gram_"):
        facts = report(obj.gram_) | facts | {"alpha": getattr(obj, "alpha_", obj.alpha)}
    elif hasattr(obj, "features_"):
        facts = _of_map(obj.features_, facts) | {"alpha": getattr(obj, "alpha_", obj.alpha)}
    if hasattr(obj, "loss"):
        facts["loss"] = obj.loss
    if hasattr(obj, "basis_"):
        facts["parts"] = {str(q): " ".join(map(str, own)) for q, own in obj.top_features(5).items()}
    if hasattr(obj, "head_"):
        facts |= {"head": obj.head_.kind, "reason": obj.head_.reason}
    for name in _FITTED.split():
        if (value := getattr(obj, name, None)) is not None:
            facts[name.rstrip("_")] = value.tolist() if hasattr(value, "tolist") else value
    if (encoder := getattr(obj, "encoder_", None)) is not None:
        columns = encoder.report_.itertuples()
        facts["encoding"] = {str(c.Index): f"{c.kind} ({c.detail})" for c in columns}
    return facts


def _of_map(features: Any, facts: Report) -> Report:
    return report(features) | facts | {"features": type(features).__name__}


def _of_summary(g: rff.Gram) -> Report:
    facts = {"n_samples": g.n_samples, "precision": g.precision, "method": g.method}
    return facts | (
        {"n_outputs": len(g.G0)} if g.classes is None else {"classes": g.classes.tolist()}
    )
