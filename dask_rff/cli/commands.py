"""What each command does. Each returns the facts to print."""

import math
from argparse import Namespace
from dataclasses import asdict, replace
from typing import Any

import dask.array as da

import dask_rff as rff
from dask_rff.cli import models, results
from dask_rff.cli.flags import location_in, refuse
from dask_rff.cli.sources import has_named_columns, is_saved, open_arguments
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import counted
from dask_rff.engine.runner import Runner
from dask_rff.inputs.frames import is_frame
from dask_rff.inputs.opening import holds_text, open_input, open_targets
from dask_rff.inputs.selection import Selection
from dask_rff.storage.archive import check_archive_target
from dask_rff.storage.checkpoint import check_place
from dask_rff.storage.location import Location
from dask_rff.storage.tables import check_table_target, is_table_name
from dask_rff.storage.writing import check_array_target

Report = dict[str, Any]


_FITTED = (
    "n_features_in_ feature_names_in_ n_components_ gamma_ classes_ eigenvalues_ objective_ "
    "n_iter_ converged_"
)


def fit(args: Namespace) -> Report:
    """Fit a model on rows, or on a saved summary given in place of X."""
    output = _checked_output(args, check_archive_target)
    if is_saved(location_in(args, args.X)):
        return _save(_fit_summary(args), output, args)
    if args.y is None:
        raise ValueError("Give y, what to predict, after X.")
    if args.model == "diffusion":
        data = open_arguments(args)
        return _save(models.diffusion(args).fit(data.X, data.y), output, args)
    features, data = _map_and_inputs(args)
    model = models.estimator(args, features, _has_labels(args, data))
    if args.search:
        model = models.search(args, model, data.X, data.weights)
        model.fit(data.X, data.y, sample_weight=data.weights)
    else:
        model.fit(data.X, data.y, data.weights, checkpoint=_checkpoint(args))
    return _save(model, output, args)


def gram(args: Namespace) -> Report:
    """Summarise rows, to merge or to fit later."""
    output = _checked_output(args, check_archive_target)
    return _save(rff.gram(**_job(args), checkpoint=_checkpoint(args)), output, args)


def merge(args: Namespace) -> Report:
    """Pool summaries that share a map (see gram --map-from)."""
    output, places = (
        _checked_output(args, check_archive_target),
        [location_in(args, p) for p in args.summaries],
    )
    if len({place.address for place in places}) < len(places):
        raise ValueError("A summary is listed twice, which would count its rows twice.")
    return _save(sum(_summary(place) for place in places), output, args)


def predict(args: Namespace) -> Report:
    """Write a model's predictions for every row."""
    return _apply(args, results.PREDICTIONS[args.write])


def transform(args: Namespace) -> Report:
    """Write B for an NMF, the coordinates for a diffusion model, or Z for a map."""
    return _apply(args, results.TRANSFORMS[args.write])


def info(args: Namespace) -> Report:
    """Describe an array or a saved object; with y, plan the job without reading rows."""
    if is_saved(location_in(args, args.X)):
        return report(rff.load(location_in(args, args.X)))
    if args.y is not None:
        return asdict(rff.plan(**_job(args)))
    refuse(args, f"{models.MAP_FLAGS} {models.ROUTE_FLAGS} map_from", "without y")
    data = open_arguments(args)
    if not is_frame(X := data.X):
        return report(X.values)
    types = {name: str(kind) for name, kind in X.dtypes.items()}
    return {"type": "table", "shape": [data.n_rows or len(X), len(types)], "columns": types}


def _map_and_inputs(args: Namespace) -> tuple[Any, Selection]:
    features = models.feature_map(args)
    return features, open_arguments(args, features)


def _job(args: Namespace) -> dict[str, Any]:
    features, data = _map_and_inputs(args)
    return {
        "X": data.X,
        "y": data.y,
        "features": features,
        "classes": "auto" if args.labels else None,
        "sample_weight": data.weights,
        **models.route(args),
    }


def _has_labels(args: Namespace, data: Selection) -> bool:
    return bool(args.labels) or holds_text(open_targets(data.y).values)


def _fit_summary(args: Namespace) -> Any:
    refuse(args, f"{models.PASS_FLAGS} search", "on a saved summary")
    if args.y is not None or args.model == "diffusion":
        raise ValueError("A saved summary already includes y, and serves only ridge and nmf.")
    g = _summary(location_in(args, args.X))
    return models.estimator(args, None, args.labels or g.classes is not None).fit_gram(g)


def _summary(location: Location) -> rff.Gram:
    saved = rff.load(location)
    if not isinstance(saved, rff.Gram):
        raise ValueError(f"{location} holds a {type(saved).__name__}, not a summary from gram.")
    return saved


def _apply(args: Namespace, result: results.Result) -> Report:
    as_table = is_table_name(location_in(args, args.output))
    if not as_table:
        refuse(args, "keep", "unless the output ends in .parquet, .csv or .tsv")
    output = _checked_output(args, check_table_target if as_table else check_array_target)
    model = _loaded_model(args)
    ids = _checked_output(args, check_array_target, args.ids[1]) if args.ids else None
    if ids and ids.overlaps(output):
        raise ValueError(f"--ids and --output both name {output}.")
    if not result.is_offered_by(model):
        raise ValueError(f"{args.model} holds a {type(model).__name__}, which has no {args.write}.")
    data = open_arguments(args, model)
    # Counting the rows of a table costs far less than counting those of its predictions.
    X = open_input(data.X, raw=is_frame(data.X) and models.encoder_of(model) is not None)
    values = result.compute(model, replace(X, values=counted(Dataset.of(X), Runner("auto")).X))
    names = result.names(model, values.shape)
    results.require_distinct([*set(args.keep or ()), *names])
    results.write(values, names, data, output, ids, args.overwrite)
    if not as_table:
        return {"output": str(output), **report(rff.open_array(output))}
    names = [*dict.fromkeys(args.keep or ()), *names]
    shape = [values.shape[0], len(names)]
    return {"output": str(output), "type": "table", "shape": shape, "columns": names}


def _loaded_model(args: Namespace) -> Any:
    model = rff.load(location_in(args, args.model))
    model = getattr(model, "best_estimator_", model)
    if hasattr(model, "device"):
        model.set_params(device=args.device or "cpu")
    else:
        refuse(args, "device", f"with a {type(model).__name__}")
    if hasattr(model, "set_output"):
        model.set_output(transform="default")
    return model


def _checked_output(args: Namespace, check: Any, given: str | None = None) -> Location:
    """The output, once it is known that a long job will not end by being refused it."""
    output = location_in(args, given or args.output)
    tabular = hasattr(args, "X") and has_named_columns(location_in(args, args.X))
    for name in ("X", "checkpoint") if tabular else ("X", "checkpoint", "y", "weights"):
        if (path := getattr(args, name, None)) and output.overlaps(location_in(args, path)):
            raise ValueError(f"The output {output} overlaps {path}. Write it somewhere else.")
    check(output, args.overwrite)
    check_place(_checkpoint(args))
    return output


def _checkpoint(args: Namespace) -> Location | None:
    return location_in(args, args.checkpoint) if getattr(args, "checkpoint", None) else None


def _save(obj: Any, output: Location, args: Namespace) -> Report:
    rff.save(obj, output, overwrite=args.overwrite)
    return {"output": str(output), **report(obj)}


def report(obj: Any) -> dict[str, Any]:
    if isinstance(obj, da.Array):
        shape = [None if math.isnan(size) else size for size in obj.shape]
        return {"type": "array", "shape": shape, "dtype": str(obj.dtype)}
    facts: dict[str, Any] = {"type": type(obj).__name__}
    if isinstance(obj, rff.GramSearchCV):
        best = {"best_params": obj.best_params_, "best_score": obj.best_score_}
        return report(obj.best_estimator_) | best
    if isinstance(obj, rff.Gram):
        own = {"n_samples": obj.n_samples, "precision": obj.precision, "method": obj.method}
        responses = (
            {"n_outputs": len(obj.G0)} if obj.classes is None else {"classes": obj.classes.tolist()}
        )
        return (
            report(obj.features)
            | facts
            | {"features": type(obj.features).__name__}
            | own
            | responses
        )
    if hasattr(obj, "gram_"):
        facts = report(obj.gram_) | facts | {"alpha": obj.alpha}
    if hasattr(obj, "head_"):
        facts |= {"head": obj.head_.kind, "reason": obj.head_.reason}
    for name in _FITTED.split():
        if (value := getattr(obj, name, None)) is not None:
            facts[name.rstrip("_")] = value.tolist() if hasattr(value, "tolist") else value
    return facts
