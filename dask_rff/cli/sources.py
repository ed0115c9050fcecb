"""Opening the inputs that a command's arguments name: X, y, the weights and any columns to copy.

X is one of three things. For a table file or an AnnData file, the other arguments name its columns.
For a Zarr array, they are the paths of further arrays.

`commands.py` and `models.py` call this.
"""

from argparse import Namespace
from dataclasses import fields, replace

from sklearn.base import BaseEstimator

from dask_rff.cli.flags import given_flags, reject_flags, resolve_path
from dask_rff.factors.estimators.counts import CountsMixin
from dask_rff.inputs.annotated import covariates_of, is_annotated, open_annotated, require_counts
from dask_rff.inputs.columns import InputRequest
from dask_rff.inputs.delimited.options import TableFormat, TextOptions
from dask_rff.inputs.lazy_table import Table
from dask_rff.inputs.opening import Input, open_input, open_stored
from dask_rff.inputs.selection import ColumnChoice, Selection, from_annotated, from_table
from dask_rff.inputs.tables import is_table, is_text_file, read_table
from dask_rff.storage.location import Location
from dask_rff.storage.reading import HEADER_KEY
from dask_rff.utils.warning import warn

# Each option for reading a text file has a flag of the same name.
_TEXT_OPTIONS = tuple(field.name for field in fields(TextOptions))
# The flags that only a text file takes. --samples-in-columns applies to Zarr arrays as well.
_TEXT_FLAGS = tuple(name for name in _TEXT_OPTIONS if name != "samples_in_columns")
# The flags that only a table takes.
_TABLE_FLAGS = ("columns", "drop", "dropna", "dropna_y", "text", *_TEXT_FLAGS)
# Every flag that says how to read X.
INPUT_FLAGS = (*_TABLE_FLAGS, "samples_in_columns")


def has_named_columns(location: Location) -> bool:
    """Whether y and the weights are columns of this input, rather than arrays of their own."""
    return is_annotated(location) or is_table(location)


def is_saved_object(location: Location) -> bool:
    """Whether this holds a model, a feature map or a summary that `save` wrote, and not data."""
    if has_named_columns(location):
        return False
    attributes = location.attributes() or {}
    return "format" in attributes.get(HEADER_KEY, {})


def open_inputs(args: Namespace, model: BaseEstimator | None = None) -> Selection:
    """Open X and everything that goes with it, and reject the flags that do not apply to it.

    A fitted `model` or feature map decides which columns of a table are used, and how it is parsed.
    """
    if model is not None and not isinstance(model, CountsMixin):
        reject_flags(args, "batch", context="with a model that is no NMF of counts")
    location = resolve_path(args, args.X)
    choice = _column_choice(args, model)
    if is_annotated(location):
        return _open_anndata(args, location, choice)
    reject_flags(args, "obsm", "layer", context="without an .h5ad file")
    if is_table(location):
        return _select_from_table(args, _open_table(args, location, model), choice)
    return _open_zarr_arrays(args, choice)


def batch_option(data: Selection) -> dict[str, object]:
    """Return the keyword argument for --batch, which only an NMF of counts takes."""
    return {} if data.batch is None else {"batch": data.batch}


def _column_choice(args: Namespace, model: BaseEstimator | None) -> ColumnChoice:
    """Return the role that the arguments, and any fitted model, give to each named column."""
    roles = given_flags(
        args, "y", "weights", "batch", "keep", "columns", "drop", "dropna", "dropna_y"
    )
    # --ids has two values: the column, and the array to write it to.
    ids = getattr(args, "ids", None)
    fitted_names = getattr(model, "feature_names_in_", None)
    return ColumnChoice(
        **roles,
        ids=ids[0] if ids else None,
        fitted_names=None if fitted_names is None else list(fitted_names),
    )


def _open_anndata(args: Namespace, location: Location, choice: ColumnChoice) -> Selection:
    """Open an AnnData. Its matrix is X or, with --obsm, y, and X is then that entry of `obsm`."""
    reject_flags(args, *INPUT_FLAGS, context="with an .h5ad file or a 10x folder")
    annotated = open_annotated(location, args.layer)
    if getattr(args, "loss", None) == "poisson" and not choice.y:
        require_counts(annotated)
    data = from_annotated(annotated, choice)
    if not args.obsm:
        return data
    if choice.y:
        raise ValueError("With --obsm, y is the matrix of the file. Give no other.")
    covariates = open_input(covariates_of(args.obsm, location))
    return replace(data, X=covariates, y=data.X)


def _open_zarr_arrays(args: Namespace, choice: ColumnChoice) -> Selection:
    """Open X, and any y and weights, as separate Zarr arrays."""
    reject_flags(args, *_TABLE_FLAGS, "ids", "keep", context="with Zarr input, which is no table")

    def open_if_given(path: str | None) -> Input | None:
        if path is None:
            return None
        return open_stored(resolve_path(args, path), args.samples_in_columns)

    X, y, weights, batch = map(open_if_given, (args.X, choice.y, choice.weights, choice.batch))
    return Selection(X, y, weights, batch=batch)


def _open_table(args: Namespace, location: Location, model: BaseEstimator | None) -> Table:
    """Open a table file. Where the flags leave its format open, a fitted model's own is used."""
    if not is_text_file(location):
        context = "with a table that records its own types"
        reject_flags(args, *_TEXT_FLAGS, "samples_in_columns", context=context)
    text_options = given_flags(args, *_TEXT_OPTIONS)
    text_options["missing"] = tuple(args.missing or ())

    # Without a model, the columns of --categorical are read as text, since they hold no quantities.
    default_format = TableFormat.with_text(getattr(args, "categorical", None) or ())
    request = getattr(model, "_input_request", InputRequest(table_format=default_format))
    fitted_names = request.names or ()
    text_columns = args.text or ()
    return read_table(
        location, TextOptions(**text_options), request.table_format, fitted_names, text_columns
    )


def _select_from_table(args: Namespace, table: Table, choice: ColumnChoice) -> Selection:
    """Select the columns of a table. A transposed table may take its y from a Zarr array."""
    # Only the commands that write a result for each row have --ids.
    writes_rows = "ids" in args
    if writes_rows and not (args.ids or args.keep):
        _check_rows_match_by_position(args, table)

    if args.samples_in_columns and choice.y and _is_zarr_array(args, table, choice.y):
        reject_flags(args, "dropna", "dropna_y", context="when y is an array of its own")
        y = open_stored(resolve_path(args, choice.y), samples_in_columns=True)
        data = from_table(table, replace(choice, y=None))
        return replace(data, y=y)
    return from_table(table, choice)


def _is_zarr_array(args: Namespace, table: Table, name: str) -> bool:
    """Whether this names a Zarr array and not a column, as for a matrix with no row of labels."""
    return name not in table.names and resolve_path(args, name).attributes() is not None


def _check_rows_match_by_position(args: Namespace, table: Table) -> None:
    """Raise or warn if results without --ids or --keep could be matched to the wrong input rows."""
    if args.dropna:
        raise ValueError("--dropna leaves rows out of the result, so it needs --ids or --keep.")
    if table.files != sorted(table.files):
        warn(
            f"Results follow Dask's order of the files in {table.location}, with 2 before 10; "
            "pandas and Arrow read 10 first. Match them to their rows with --keep or --ids."
        )
