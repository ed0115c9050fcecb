"""The inputs that a command's arguments name."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from dask.utils import natural_sort_key

from dask_rff.inputs.opening import open_stored
from dask_rff.inputs.parquet import is_parquet, open_parquet
from dask_rff.storage.location import Location
from dask_rff.storage.reading import OWN_KEY
from dask_rff.utils.arrays import Data
from dask_rff.utils.warning import warn


@dataclass(frozen=True, eq=False)
class Arguments:
    X: Data
    y: Data = None
    weights: Data = None
    ids: Data = None


def location_in(args: Namespace, path: str) -> Location:
    return Location.of(path, args.storage_options if "://" in path else None)


def is_saved(location: Location) -> bool:
    return not is_parquet(location) and "format" in (location.attributes() or {}).get(OWN_KEY, {})


def open_arguments(args: Namespace, known: Any = None) -> Arguments:
    """X, y and the weights. A model's `known` features choose the columns of a table."""
    location = location_in(args, args.X)
    if is_parquet(location):
        return Arguments(*_table_columns(args, location, known))
    if args.columns or args.drop or args.dropna or getattr(args, "ids", None):
        raise ValueError("--columns, --drop, --dropna and --ids are for Parquet input.")
    y, weights = getattr(args, "y", None), getattr(args, "weights", None)
    places = [path and location_in(args, path) for path in (args.X, y, weights)]
    return Arguments(*(place and open_stored(place, args.samples_in_columns) for place in places))


def _table_columns(args: Namespace, location: Location, known: Any) -> list[Data]:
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


def _require_plain_order(args: Namespace, location: Location) -> None:
    """Without ids, results can be matched to their rows only by position."""
    if args.dropna:
        raise ValueError("--dropna leaves rows out of the result, so it needs --ids.")
    if (names := list(location.listing())) != sorted(names, key=natural_sort_key):
        warn(
            f"Results follow Dask's order of the files in {location}, with 2 before 10; pandas and "
            "Arrow read 10 first. Match them to their rows with --ids."
        )
