"""Parquet files and folders as Dask DataFrames."""

import glob
from typing import Any

from dask_rff.storage.files import contents
from dask_rff.storage.location import Location
from dask_rff.utils.extras import import_extra

_PARQUET = (".parquet", ".parq", ".pq")


def is_parquet(location: Location) -> bool:
    if location.address.lower().endswith(_PARQUET):
        return True
    if location.address.lower().endswith((".csv", ".csv.gz", ".tsv")):
        raise ValueError(f"{location} is text. Convert it to Zarr or Parquet, as the manual shows.")
    files, path = location.files()
    if location.attributes() is not None or not files.isdir(path):
        return False
    return any(name.endswith(_PARQUET) for name in files.find(path, maxdepth=3))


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
