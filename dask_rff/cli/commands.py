"""What each command does. Each returns the facts to print."""

from argparse import Namespace
from dataclasses import asdict, replace
from typing import Any

import dask_rff as rff
from dask_rff.cli import maps, models, results
from dask_rff.cli.flags import given, location_in, refuse
from dask_rff.cli.reports import Report, report
from dask_rff.cli.sources import has_named_columns, is_saved, open_arguments
from dask_rff.engine.checkpoints.folder import check_place
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import counted
from dask_rff.engine.runner import Runner
from dask_rff.inputs.frames import is_frame
from dask_rff.inputs.opening import Input, open_input
from dask_rff.inputs.selection import Selection
from dask_rff.inspection.importance import named_importance
from dask_rff.storage.archive import check_archive_target
from dask_rff.storage.location import Location
from dask_rff.storage.tables import check_table_target, is_table_name
from dask_rff.storage.writing import check_array_target

_REMEDIES = {
    "interval": " Fit numbers with --auto.",
    "quantiles": " Fit numbers with --auto.",
    "predict_proba": " Fit with --auto or --loss log, and add --labels if the classes are numbers.",
}


def fit(args: Namespace) -> Report:
    """Fit a model on rows, or on a saved summary given in place of X."""
    output = _checked_output(args, check_archive_target)
    if is_saved(location := location_in(args, args.X)):
        return _save(models.fit_summary(args, lambda: _summary(location)), output, args)
    if args.y is None and not args.obsm and args.model != "plain-nmf":
        raise ValueError("Give y, what to predict, after X.")
    return _save(models.fit_rows(args), output, args)


def update(args: Namespace) -> Report:
    """Add rows to a self-tuned, ridge or NMF model, which keeps its settings."""
    output, (saved, model) = _checked_output(args, check_archive_target), _loaded_model(args)
    if not hasattr(saved, "partial_fit"):
        raise ValueError(f"The {type(saved).__name__} in {args.model} cannot take more rows.")
    data = open_arguments(args, model)
    return _save(saved.partial_fit(data.X, data.y, sample_weight=data.weights), output, args)


def gram(args: Namespace) -> Report:
    """Summarise rows, to merge or to fit later."""
    output = _checked_output(args, check_archive_target)
    return _save(rff.gram(**_job(args), checkpoint=models.checkpoint(args)), output, args)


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
    if args.write != "interval":
        refuse(args, "coverage", "without --write interval")
    if args.write != "quantiles":
        refuse(args, "quantiles", "without --write quantiles")
    return _apply(args, results.PREDICTIONS[args.write])


def transform(args: Namespace) -> Report:
    """Write B for an NMF, the coordinates for a diffusion model, or Z for a map."""
    return _apply(args, results.TRANSFORMS[args.write])


def importance(args: Namespace) -> Report:
    """Print how far a model's scores move with each column, the most important first."""
    _, model = _loaded_model(args)
    X, rows = open_arguments(args, model).X, None if args.all_rows else args.max_rows
    values, names = named_importance(model, X, rows, args.seed)
    ranked = sorted(zip(names or range(len(values)), values, strict=True), key=lambda p: -p[1])
    return {str(name): float(value) for name, value in ranked}


def errors(args: Namespace) -> Report:
    """Print an NMF's coefficients, with their standard errors and 95% intervals."""
    data = open_arguments(args, model := _loaded_model(args)[1])
    table = rff.coefficient_table(model, data.X, data.y, data.weights).dropna()
    return {f"part {part}, {name}": row.to_dict() for (part, name), row in table.iterrows()}


def info(args: Namespace) -> Report:
    """Describe an array or a saved object; with y, plan the job without reading rows."""
    if is_saved(location_in(args, args.X)):
        return report(rff.load(location_in(args, args.X)))
    if args.y is not None:
        return asdict(rff.plan(**_job(args)))
    refuse(args, f"{maps.MAP_FLAGS} {models.ROUTE_FLAGS} map_from", "without y")
    data = open_arguments(args)
    if not is_frame(X := data.X):
        return report(X.values)
    types = {name: str(kind) for name, kind in X.dtypes.items()}
    return {"type": "table", "shape": [data.n_rows or len(X), len(types)], "columns": types}


def _job(args: Namespace) -> dict[str, Any]:
    features, data = models.map_and_rows(args)
    return {
        "X": data.X,
        "y": data.y,
        "features": features,
        "classes": "auto" if models.has_labels(args, data) else None,
        "sample_weight": data.weights,
        **given(args, models.ROUTE_FLAGS),
    }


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
    saved, model = _loaded_model(args)
    ids = _checked_output(args, check_array_target, args.ids[1]) if args.ids else None
    if ids and ids.overlaps(output):
        raise ValueError(f"--ids and --output both name {output}.")
    if (owner := next(filter(result.is_offered_by, (model, saved)), None)) is None:
        name, remedy = report(saved)["type"], _REMEDIES.get(args.write, "")
        raise ValueError(f"The {name} in {args.model} has no {args.write}.{remedy}")
    data = open_arguments(args, model)
    options = given(args, "coverage quantiles")
    if args.obsm and args.write == "transform" and isinstance(owner, rff.KernelNMF):
        options["Y"] = data.y
    values = result.compute(owner, X := _counted_rows(model, data), **options)
    names = result.names(model, values.shape, **options, columns=X.names)
    results.require_distinct([*set(args.keep or ()), *names])
    results.write(values, names, data, output, ids, args.overwrite)
    if not as_table:
        return {"output": str(output), **report(rff.open_array(output))}
    names = [*dict.fromkeys(args.keep or ()), *names]
    shape = [values.shape[0], len(names)]
    return {"output": str(output), "type": "table", "shape": shape, "columns": names}


def _counted_rows(model: Any, data: Selection) -> Input:
    """Counting the rows of a table costs far less than counting those of its predictions."""
    X = open_input(data.X, raw=hasattr(model, "_wanted") and model._wanted.raw)
    is_numbered = X.names == tuple(map(str, range(X.values.shape[1])))
    if is_numbered and not hasattr(model, "feature_names_in_"):
        X = replace(X, columns=None)
    return replace(X, values=counted(Dataset.of(X), Runner("auto")).X)


def _loaded_model(args: Namespace) -> tuple[Any, Any]:
    """Return what was saved, and the model that it chose if it was a search or tuned itself."""
    saved = rff.load(location_in(args, args.model))
    model = getattr(saved, "best_estimator_", saved)
    if hasattr(model, "device"):
        model.set_params(device=args.device or "cpu")
    else:
        refuse(args, "device", f"with a {type(model).__name__}")
    if hasattr(model, "set_output"):
        model.set_output(transform="default")
    return saved, model


def _checked_output(args: Namespace, check: Any, path: str | None = None) -> Location:
    """The output, once it is known that a long job will not end by being refused it."""
    output = location_in(args, path or args.output)
    tabular = hasattr(args, "X") and has_named_columns(location_in(args, args.X))
    for name in ("X", "checkpoint") if tabular else ("X", "checkpoint", "y", "weights"):
        if (read := getattr(args, name, None)) and output.overlaps(location_in(args, read)):
            raise ValueError(f"The output {output} overlaps {read}. Write it somewhere else.")
    check(output, args.overwrite)
    check_place(models.checkpoint(args))
    return output


def _save(obj: Any, output: Location, args: Namespace) -> Report:
    rff.save(obj, output, overwrite=args.overwrite)
    return {"output": str(output), **report(obj)}
