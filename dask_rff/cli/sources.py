"""The inputs that a command's arguments name."""

from argparse import Namespace
from dataclasses import fields, replace
from typing import Any

from dask_rff.cli.flags import given, location_in, refuse
from dask_rff.inputs.annotated import covariates_of, is_annotated, open_annotated
from dask_rff.inputs.columns import Wanted
from dask_rff.inputs.delimited.options import Reading, TextOptions
from dask_rff.inputs.opening import open_input, open_stored
from dask_rff.inputs.selection import Choice, Selection, from_annotated, from_table
from dask_rff.inputs.tables import Table, is_table, is_text_file, read_table
from dask_rff.storage.location import Location
from dask_rff.storage.reading import OWN_KEY
from dask_rff.utils.warning import warn

_TEXT_OPTIONS = [field.name for field in fields(TextOptions)]
_TEXT_FLAGS = " ".join(name for name in _TEXT_OPTIONS if name != "samples_in_columns")
_TABLE_FLAGS = f"columns drop dropna dropna_y text {_TEXT_FLAGS}"
INPUT_FLAGS = f"{_TABLE_FLAGS} samples_in_columns"


def has_named_columns(location: Location) -> bool:
    """Whether y and the weights are columns of this input, and not arrays of their own."""
    return is_annotated(location) or is_table(location)


def is_saved(location: Location) -> bool:
    if has_named_columns(location):
        return False
    return "format" in (location.attributes() or {}).get(OWN_KEY, {})


def open_arguments(args: Namespace, model: Any = None) -> Selection:
    """Open X and all that goes with it. A fitted model or map chooses the columns of a table."""
    location, choice = location_in(args, args.X), _choice(args, model)
    if is_annotated(location):
        refuse(args, INPUT_FLAGS, "with an .h5ad file or a 10x folder")
        data = from_annotated(open_annotated(location), choice)
        if args.obsm and choice.y:
            raise ValueError("With --obsm, y is the matrix of the file. Give no other.")
        return (
            replace(data, X=open_input(covariates_of(args.obsm, location)), y=data.X)
            if args.obsm
            else data
        )
    refuse(args, "obsm", "without an .h5ad file")
    if is_table(location):
        return _from_table(args, _table(args, location, model), choice)
    refuse(args, f"{_TABLE_FLAGS} ids keep", "with Zarr input, which is no table")
    places = [path and location_in(args, path) for path in (args.X, choice.y, choice.weights)]
    X, y, weights = (place and open_stored(place, args.samples_in_columns) for place in places)
    return Selection(X, y, weights)


def _choice(args: Namespace, model: Any) -> Choice:
    names = given(args, "y weights keep columns drop dropna dropna_y")
    ids, known = getattr(args, "ids", None), getattr(model, "feature_names_in_", None)
    return Choice(**names, ids=ids and ids[0], known=None if known is None else list(known))


def _table(args: Namespace, location: Location, model: Any) -> Table:
    if not is_text_file(location):
        refuse(args, f"{_TEXT_FLAGS} samples_in_columns", "with a table that records its own types")
    options = given(args, " ".join(_TEXT_OPTIONS))
    options["missing"] = tuple(args.missing or ())
    levels = Reading.with_text(getattr(args, "categorical", None) or ())
    wanted = getattr(model, "_wanted", Wanted(reading=levels))
    names, text = wanted.names or (), args.text or ()
    return read_table(location, TextOptions(**options), wanted.reading, names, text)


def _from_table(args: Namespace, table: Table, choice: Choice) -> Selection:
    if "ids" in args and not (args.ids or args.keep):
        _require_plain_order(args, table)
    if not (args.samples_in_columns and choice.y and _is_array(args, table, choice.y)):
        return from_table(table, choice)
    refuse(args, "dropna dropna_y", "when y is an array of its own")
    y = open_stored(location_in(args, choice.y), samples_in_columns=True)
    return replace(from_table(table, replace(choice, y=None)), y=y)


def _is_array(args: Namespace, table: Table, name: str) -> bool:
    """Whether this names a Zarr array, as it may for a matrix that has no row of labels."""
    return name not in table.names and location_in(args, name).attributes() is not None


def _require_plain_order(args: Namespace, table: Table) -> None:
    """Without ids, results can be matched to their rows only by position."""
    if args.dropna:
        raise ValueError("--dropna leaves rows out of the result, so it needs --ids or --keep.")
    if table.files != sorted(table.files):
        warn(
            f"Results follow Dask's order of the files in {table.location}, with 2 before 10; "
            "pandas and Arrow read 10 first. Match them to their rows with --keep or --ids."
        )
