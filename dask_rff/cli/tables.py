"""A Parquet table as the inputs that a command's arguments pick from it."""

import glob
from argparse import Namespace
from typing import Any

from dask.utils import natural_sort_key

from dask_rff.arrays import Data
from dask_rff.extras import import_extra
from dask_rff.storage.files import contents
from dask_rff.storage.location import Location
from dask_rff.warning import warn


def read_table(args: Namespace, location: Location, known: Any) -> list[Data]:
    """X, y, the weights and the ids. A model's `known` features choose the columns."""
    if args.samples_in_columns:
        raise ValueError(
            "--samples-in-columns is for Zarr input; Parquet has a row for each sample."
        )
    table, (y, weights, ids) = (
        open_parquet(location),
        (vars(args).get(k) for k in ("y", "weights", "ids")),
    )
    id_name = ids and ids[0]
    if id_name and id_name == table.index.name and id_name not in table.columns:
        table = table.reset_index()
    targets = [] if y is None else [y] if y in table.columns else y.split(",")
    used = [*targets, *filter(None, [weights])]
    others = [*used, *filter(None, [id_name]), *(set(args.drop or ()) - {table.index.name})]
    if absent := [name for name in [*others, *(args.columns or ())] if name not in table.columns]:
        raise ValueError(f"{location} has no column {absent}. It has {list(table.columns[:50])}.")
    if leaked := sorted(set(args.columns or ()) & set(targets)):
        raise ValueError(f"{leaked} cannot be both in --columns and predicted.")

    chosen = args.columns or [name for name in table.columns if name not in others]
    if known is not None:
        available = {*chosen, id_name}
        chosen = [name for name in known if name in available]
        if not chosen:
            raise ValueError(f"{location} has none of the model's columns, such as {known[0]!r}.")
    if "ids" in args and not ids:
        _require_plain_order(args, location)
    if args.dropna:
        table = table.dropna(subset=[*chosen, *used])
    response = (targets[0] if len(targets) == 1 else targets) or None
    return [None if key is None else table[key] for key in (chosen, response, weights, id_name)]


def open_parquet(location: Location) -> Any:
    """With decimals, and the numbers in the names of partitions' folders, as plain numbers."""
    if not contents(location):
        raise FileNotFoundError(f"There is no Parquet file at {location}.")
    frames, arrow, pandas = (
        import_extra(name, "parquet", "Parquet input")
        for name in ("dask.dataframe", "pyarrow", "pandas")
    )

    def own_type(kind: Any) -> Any:
        # Dask would take a decimal, which pandas holds as an object, for text.
        return pandas.ArrowDtype(kind) if arrow.types.is_decimal(kind) else None

    files, path = location.files()
    # Dask takes the path for a pattern, except where it looks for the optional _metadata file.
    table = frames.read_parquet(
        glob.escape(path),
        filesystem=files,
        ignore_metadata_file=glob.escape(path) != path,
        arrow_to_pandas={"types_mapper": own_type},
    )
    numbers = {}
    for name, kind in table.dtypes.items():
        if isinstance(kind, pandas.ArrowDtype) and arrow.types.is_decimal(kind.pyarrow_dtype):
            numbers[name] = "float64"
        elif isinstance(kind, pandas.CategoricalDtype) and kind.categories.dtype.kind in "iuf":
            numbers[name] = kind.categories.dtype
    return table.astype(numbers) if numbers else table


def _require_plain_order(args: Namespace, location: Location) -> None:
    """Without ids, results can be matched to their rows only by position."""
    if args.dropna:
        raise ValueError("--dropna leaves rows out of the result, so it needs --ids.")
    if (names := list(location.listing())) != sorted(names, key=natural_sort_key):
        warn(
            f"Results follow Dask's order of the files in {location}, with 2 before 10; pandas and "
            "Arrow read 10 first. Match them to their rows with --ids."
        )
