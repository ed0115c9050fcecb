"""What each subcommand does. Each takes the parsed arguments, and returns the report to print.

A *summary* is a `Gram`: the sums of products of a feature map's features and the targets, from
which a ridge or NMF model can be fitted without the rows.

`args.model` has two meanings. In `fit` it is --model, a kind of model such as "ridge". In the other
commands it is the argument MODEL, the path of a saved model.

In an AnnData (.h5ad) file, `obsm` holds further matrices with a row for each cell, such as spatial
coordinates. With --obsm KEY, that matrix is X, and the file's main matrix is y.

`parser.py` binds each function to its subcommand, and `main.py` runs it.
"""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

from sklearn.base import BaseEstimator

import dask_rff as rff
from dask_rff.cli import maps, models, results
from dask_rff.cli.flags import given_flags, reject_flags, resolve_path
from dask_rff.cli.reports import Report, describe
from dask_rff.cli.sources import batch_option, has_named_columns, is_saved_object, open_inputs
from dask_rff.cli.writing import check_distinct_names, write_results
from dask_rff.engine.checkpoints.folder import check_checkpoint_path
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import count_rows
from dask_rff.engine.runner import Runner
from dask_rff.inputs.frames import is_frame
from dask_rff.inputs.opening import Input, open_input
from dask_rff.inputs.selection import Selection
from dask_rff.inspection.importance import named_importance
from dask_rff.inspection.metrics import metrics
from dask_rff.storage.archive import check_archive_target
from dask_rff.storage.location import Location
from dask_rff.storage.tables import check_table_target, is_table_name
from dask_rff.storage.writing import check_array_target

# That of `predict_interval`.
_DEFAULT_COVERAGE = 0.9
# For some choices of --write, how to fit a model that offers it.
_REMEDY_FOR_RESULT = {
    "interval": "Fit a regression with --auto.",
    "quantiles": "Fit a regression with --auto.",
    "predict_proba": "Fit with --auto or --loss log, and add --labels if the classes are numbers.",
}


class _LoadedModel(NamedTuple):
    """What the argument MODEL holds."""

    # The object as it was saved.
    saved: BaseEstimator
    # The model that it chose, if it is a search or a self-tuning model. Otherwise the same object.
    model: BaseEstimator


def fit(args: Namespace) -> Report:
    """Fit and save a model: on rows, or on a saved summary that is given in place of X."""
    output = _checked_output(args, args.output, check_archive_target)
    location = resolve_path(args, args.X)
    if is_saved_object(location):
        model = models.fit_on_summary(args, partial(_load_summary, location))
        return _save(model, output, args)

    model_kind = args.model
    needs_y = not args.obsm and model_kind != "plain-nmf"
    if needs_y and args.y is None:
        hint = " To factorise X itself, pass --model plain-nmf." if "nmf" in model_kind else ""
        raise ValueError(f"Give y, what to predict, after X.{hint}")
    return _save(models.fit_on_rows(args), output, args)


def update(args: Namespace) -> Report:
    """Add rows to a saved model with `partial_fit`, and save the result."""
    output = _checked_output(args, args.output, check_archive_target)
    saved, model = _load_model(args)
    if not hasattr(saved, "partial_fit"):
        raise ValueError(f"The {type(saved).__name__} in {args.model} cannot take more rows.")
    data = open_inputs(args, model)
    updated = saved.partial_fit(data.X, data.y, sample_weight=data.weights)
    return _save(updated, output, args)


def gram(args: Namespace) -> Report:
    """Compute and save the summary of some rows."""
    output = _checked_output(args, args.output, check_archive_target)
    summary = rff.gram(**_gram_arguments(args), checkpoint=models.checkpoint_location(args))
    return _save(summary, output, args)


def merge(args: Namespace) -> Report:
    """Add up saved summaries that share a feature map, and save their sum."""
    output = _checked_output(args, args.output, check_archive_target)
    locations = [resolve_path(args, path) for path in args.summaries]
    if len({location.address for location in locations}) < len(locations):
        raise ValueError("A summary is listed twice, which would count its rows twice.")
    pooled = sum(_load_summary(location) for location in locations)
    return _save(pooled, output, args)


def predict(args: Namespace) -> Report:
    """Write a model's predictions, or whatever else --write chooses, for every row."""
    if args.write != "interval":
        reject_flags(args, "coverage", context="without --write interval")
    if args.write != "quantiles":
        reject_flags(args, "quantiles", context="without --write quantiles")
    return _apply_model(args, results.PREDICTIONS[args.write])


def transform(args: Namespace) -> Report:
    """Write a model's or a feature map's `transform`, or whatever else --write chooses."""
    return _apply_model(args, results.TRANSFORMS[args.write])


def score(args: Namespace) -> Report:
    """Report the metrics that suit the model on these rows, each beside a constant's."""
    saved, model = _load_model(args)
    if not hasattr(saved, "predict_interval"):
        reject_flags(args, "coverage", context="with a model that has no intervals")
    data = open_inputs(args, model)
    if isinstance(model, rff.NMF):
        explained = model.score(data.X, sample_weight=data.weights, batch=data.batch)
        return {"deviance explained" if model.loss_ == "poisson" else "R2": {"model": explained}}
    if data.y is None:
        raise ValueError("Give y, the true values, after X.")
    if not hasattr(model, "predict"):
        raise ValueError(f"The {type(saved).__name__} in {args.model} predicts no y.")
    if hasattr(model, "prior_counts_"):
        explained = model.score(data.X, data.y, data.weights, batch=data.batch)
        return {"deviance explained": {"model": explained}}
    coverage = _DEFAULT_COVERAGE if args.coverage is None else args.coverage
    if not 0 < coverage < 1:
        raise ValueError(f"--coverage must be between 0 and 1, such as 0.9; got {coverage}.")
    return dict(metrics(saved, data.X, data.y, data.weights, coverage))


def importance(args: Namespace) -> Report:
    """Report the permutation importance of each column, the most important first.

    It is the change in the model's scores (its outputs before any inverse link), and not a loss of
    accuracy, so no y is needed.
    """
    model = _load_model(args).model
    X = open_inputs(args, model).X
    max_rows = None if args.all_rows else args.max_rows
    importances, names = named_importance(model, X, max_rows, args.seed)

    columns = names or range(len(importances))
    ranked = sorted(zip(columns, importances, strict=True), key=lambda pair: -pair[1])
    return {str(column): float(value) for column, value in ranked}


def errors(args: Namespace) -> Report:
    """Report an NMF's coefficients, with their standard errors and confidence intervals.

    There is one for each feature and *part*: one of the non-negative patterns over the columns of
    y that the NMF adds up.
    """
    model = _load_model(args).model
    data = open_inputs(args, model)
    table = rff.coefficient_table(model, data.X, data.y, data.weights).dropna()
    return {f"part {part}, {name}": row.to_dict() for (part, name), row in table.iterrows()}


def info(args: Namespace) -> Report:
    """Describe a saved object, an array or a table. With y, report the plan of `gram` instead."""
    location = resolve_path(args, args.X)
    if is_saved_object(location):
        return describe(rff.load(location))
    if args.y is not None:
        return asdict(rff.plan(**_gram_arguments(args)))

    reject_flags(args, *maps.MAP_FLAGS, *models.COMPUTE_FLAGS, "map_from", context="without y")
    data = open_inputs(args)
    if not is_frame(data.X):
        return describe(data.X.values)
    column_types = {name: str(dtype) for name, dtype in data.X.dtypes.items()}
    n_rows = data.n_rows or len(data.X)
    return {"type": "table", "shape": [n_rows, len(column_types)], "columns": column_types}


def _gram_arguments(args: Namespace) -> dict[str, Any]:
    """Return the keyword arguments that the library's `gram` and `plan` have in common."""
    reject_flags(args, "batch", context="with a summary")
    features, data = models.open_map_and_inputs(args)
    return {
        "X": data.X,
        "y": data.y,
        "features": features,
        "classes": "auto" if models.has_class_labels(args, data) else None,
        "sample_weight": data.weights,
        **given_flags(args, *models.COMPUTE_FLAGS),
    }


def _apply_model(args: Namespace, result: results.Result) -> Report:
    """Compute a result for every row of X, write it, and describe what was written."""
    writes_table = is_table_name(resolve_path(args, args.output))
    if not writes_table:
        reject_flags(args, "keep", context="unless the output ends in .parquet, .csv or .tsv")
    check_target = check_table_target if writes_table else check_array_target
    output = _checked_output(args, args.output, check_target)
    loaded = _load_model(args)
    ids_output = _checked_ids_output(args, output)
    estimator = _estimator_that_offers(result, loaded, args)

    data = open_inputs(args, loaded.model)
    options = given_flags(args, "coverage", "quantiles") | batch_option(data)
    if args.obsm and args.write == "transform" and isinstance(estimator, rff.KernelNMF):
        # With --obsm the file's matrix is at hand, so the transform can use it as well as X.
        options["Y"] = data.y
    X = _open_and_count_rows(loaded.model, data)
    values = result.compute(estimator, X, options)

    result_names = result.column_names(loaded.model, X, values.shape, options)
    kept_names = list(dict.fromkeys(args.keep or ()))
    all_names = [*kept_names, *result_names]
    check_distinct_names(all_names)
    write_results(values, result_names, data, output, ids_output, overwrite=args.overwrite)

    if not writes_table:
        return {"output": str(output), **describe(rff.open_array(output))}
    shape = [values.shape[0], len(all_names)]
    return {"output": str(output), "type": "table", "shape": shape, "columns": all_names}


def _estimator_that_offers(
    result: results.Result, loaded: _LoadedModel, args: Namespace
) -> BaseEstimator:
    """Return the chosen model if it can compute the result, or else the saved object, or raise."""
    for estimator in (loaded.model, loaded.saved):
        if result.is_offered_by(estimator):
            return estimator
    message = f"The {describe(loaded.saved)['type']} in {args.model} has no {args.write}."
    if args.write in _REMEDY_FOR_RESULT:
        message += f" {_REMEDY_FOR_RESULT[args.write]}"
    raise ValueError(message)


def _open_and_count_rows(model: BaseEstimator, data: Selection) -> Input:
    """Open X for a model, with the length of every chunk known.

    The writer needs those lengths, and counting the rows of X costs far less than computing the
    results once more to count theirs.
    """
    # A model with a table encoder takes X raw: with its text, dates and missing values.
    takes_raw_table = hasattr(model, "_input_request") and model._input_request.raw
    X = open_input(data.X, raw=takes_raw_table)
    has_numbers_for_names = X.names == tuple(map(str, range(X.values.shape[1])))
    if has_numbers_for_names and not hasattr(model, "feature_names_in_"):
        # "0", "1" and so on are only positions, and the model was fitted without names.
        X = replace(X, columns=None)
    dataset = count_rows(Dataset.of(X), Runner(progress="auto"))
    return replace(X, values=dataset.X)


def _load_summary(location: Location) -> rff.Gram:
    """Load a summary, or raise if something else was saved there."""
    saved = rff.load(location)
    if not isinstance(saved, rff.Gram):
        raise ValueError(f"{location} holds a {type(saved).__name__}, not a summary from gram.")
    return saved


def _load_model(args: Namespace) -> _LoadedModel:
    """Load the argument MODEL, and set it to compute on --device and to return plain arrays."""
    model_path = resolve_path(args, args.model)
    saved = rff.load(model_path)
    model = getattr(saved, "best_estimator_", saved)
    if hasattr(model, "device"):
        model.set_params(device=args.device or "cpu")
    else:
        reject_flags(args, "device", context=f"with a {type(model).__name__}")
    if hasattr(model, "set_output"):
        model.set_output(transform="default")
    return _LoadedModel(saved, model)


def _checked_output(
    args: Namespace, path: str, check_target: Callable[[Location, bool], None]
) -> Location:
    """Return the location of an output, after checking that it and any checkpoint can be written.

    This comes first, so that a long job does not end by being refused its output. `check_target`
    takes the location and --overwrite, and raises if that kind of output cannot be written there.
    """
    output = resolve_path(args, path)
    path_arguments = ["X", "checkpoint"]
    y_is_column = hasattr(args, "X") and has_named_columns(resolve_path(args, args.X))
    if not y_is_column:
        path_arguments += ["y", "weights"]
    for input_path in given_flags(args, *path_arguments).values():
        if input_path and output.overlaps(resolve_path(args, input_path)):
            raise ValueError(f"The output {output} overlaps {input_path}. Write it somewhere else.")

    check_target(output, args.overwrite)
    check_checkpoint_path(models.checkpoint_location(args))
    return output


def _checked_ids_output(args: Namespace, output: Location) -> Location | None:
    """Return the location of the array that --ids writes, or None if that flag was not given."""
    if not args.ids:
        return None
    _, path = args.ids
    # An empty path would mean the current folder. It is taken as the output, and refused below.
    ids_output = _checked_output(args, path or args.output, check_array_target)
    if ids_output.overlaps(output):
        raise ValueError(f"--ids and --output both name {output}.")
    return ids_output


def _save(fitted: BaseEstimator | rff.Gram, output: Location, args: Namespace) -> Report:
    """Save a model or a summary, and describe it."""
    rff.save(fitted, output, overwrite=args.overwrite)
    return {"output": str(output), **describe(fitted)}
