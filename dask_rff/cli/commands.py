"""What each command does. Each returns the facts to print."""

from argparse import Namespace
from dataclasses import asdict
from typing import Any

import dask_rff as rff
from dask_rff.cli import models
from dask_rff.cli.reports import describe
from dask_rff.cli.sources import Inputs, is_parquet, is_saved, locate, open_inputs
from dask_rff.engine.counting import counted
from dask_rff.engine.inputs import Named, column_labels, holds_text, open_any, open_targets
from dask_rff.engine.output import write_arrays
from dask_rff.engine.running import Runner
from dask_rff.engine.table import Table
from dask_rff.storage import archive, writing
from dask_rff.storage.checkpoint import check_place
from dask_rff.storage.location import Location

Report = dict[str, Any]


def fit(args: Namespace) -> Report:
    """Fit a model on rows, or on a saved summary given in place of X."""
    output = _checked_output(args, archive)
    if is_saved(locate(args, args.X)):
        return _save(_fit_summary(args), output, args)
    if args.y is None:
        raise ValueError("Give y, what to predict, after X.")
    if args.model == "diffusion":
        data = open_inputs(args)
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
    output = _checked_output(args, archive)
    return _save(rff.gram(**_job(args), checkpoint=_checkpoint(args)), output, args)


def merge(args: Namespace) -> Report:
    """Pool summaries that share a map (see gram --map-from)."""
    output, places = _checked_output(args, archive), [locate(args, p) for p in args.summaries]
    if len({place.address for place in places}) < len(places):
        raise ValueError("A summary is listed twice, which would count its rows twice.")
    return _save(sum(_summary(place) for place in places), output, args)


def predict(args: Namespace) -> Report:
    """Write a model's predictions for every row."""
    return _apply(args, args.write)


def transform(args: Namespace) -> Report:
    """Write B for an NMF, the coordinates for a diffusion model, or Z for a map."""
    return _apply(args, "transform")


def info(args: Namespace) -> Report:
    """Describe an array or a saved object; with y, plan the job without reading rows."""
    if is_saved(locate(args, args.X)):
        return describe(rff.load(locate(args, args.X)))
    if args.y is not None:
        return asdict(rff.plan(**_job(args)))
    models.refuse(args, f"{models.MAP_FLAGS} {models.ROUTE_FLAGS} map_from", "without y")
    X = open_inputs(args).X
    if not is_parquet(locate(args, args.X)):
        return describe(open_any(X, "X"))
    types = {name: str(kind) for name, kind in X.dtypes.items()}
    return {"type": "table", "shape": [len(X), len(types)], "columns": types}


def _map_and_inputs(args: Namespace) -> tuple[Any, Inputs]:
    features = models.feature_map(args)
    return features, open_inputs(args, getattr(features, "feature_names_in_", None))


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


def _has_labels(args: Namespace, data: Inputs) -> bool:
    return args.labels or holds_text(open_targets(data.y))


def _fit_summary(args: Namespace) -> Any:
    models.refuse(args, f"{models.PASS_FLAGS} search", "on a saved summary")
    if args.y is not None or args.model == "diffusion":
        raise ValueError("A saved summary already includes y, and serves only ridge and nmf.")
    g = _summary(locate(args, args.X))
    return models.estimator(args, None, args.labels or g.classes is not None).fit_gram(g)


def _summary(location: Location) -> rff.Gram:
    saved = rff.load(location)
    if not isinstance(saved, rff.Gram):
        raise ValueError(f"{location} holds a {type(saved).__name__}, not a summary from gram.")
    return saved


def _apply(args: Namespace, method: str) -> Report:
    output, model = _checked_output(args, writing), rff.load(locate(args, args.model))
    ids = _checked_output(args, writing, args.ids[1]) if args.ids else None
    if ids and ids.overlaps(output):
        raise ValueError(f"--ids and --output both name {output}.")
    model = getattr(model, "best_estimator_", model)
    if not (isinstance(model, rff.KernelRidge) if method == "std" else hasattr(model, method)):
        raise ValueError(f"{args.model} holds a {type(model).__name__}, which has no {method}.")
    if hasattr(model, "device"):
        model.set_params(device=args.device or "cpu")
    else:
        models.refuse(args, "device", f"with a {type(model).__name__}")
    if hasattr(model, "set_output"):
        model.set_output(transform="default")
    data = open_inputs(args, getattr(model, "feature_names_in_", None))
    # Counting the rows of a table costs far less than counting those of its predictions.
    table = counted(Table({"X": open_any(data.X, "X")}), Runner("auto"))
    X = Named(table.X, column_labels(data.X))
    result = model.predict(X, return_std=True)[1] if method == "std" else getattr(model, method)(X)
    write_arrays([*([(data.ids, ids)] if ids else []), (result, output)], args.overwrite)
    return {"output": str(output), **describe(rff.open_array(output))}


def _checked_output(args: Namespace, kind: Any, given: str | None = None) -> Location:
    """The output, once it is known that a long job will not end by being refused it."""
    output = locate(args, given or args.output)
    tabular = hasattr(args, "X") and is_parquet(locate(args, args.X))
    for name in ("X", "checkpoint") if tabular else ("X", "checkpoint", "y", "weights"):
        if (path := getattr(args, name, None)) and output.overlaps(locate(args, path)):
            raise ValueError(f"The output {output} overlaps {path}. Write it somewhere else.")
    kind.check_target(output, args.overwrite)
    check_place(_checkpoint(args))
    return output


def _checkpoint(args: Namespace) -> Location | None:
    return locate(args, args.checkpoint) if getattr(args, "checkpoint", None) else None


def _save(obj: Any, output: Location, args: Namespace) -> Report:
    rff.save(obj, output, overwrite=args.overwrite)
    return {"output": str(output), **describe(obj)}
