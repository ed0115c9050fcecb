"""Convert the tables and columns of Arrow and Polars to pandas. Called by `opening.py`.

Polars is never imported. Its objects are recognised by their methods, and are read through Arrow's
C stream interface, so the tables of other libraries that export it work too.
"""

import pandas as pd
import pyarrow as pa

from dask_rff.inputs.raw import TEXT, decode_dictionary
from dask_rff.utils.arrays import Data

# The number of digits of 2**128, which holds any of Polars' 128-bit integers.
_INT128_DIGITS = 39
# pandas does not know the view types in which Polars holds text and bytes.
_TYPES_FOR_VIEWS = {pa.string_view(): TEXT, pa.binary_view(): pa.large_binary()}


def is_arrow_table(data: object) -> bool:
    """Whether this is a table that exports itself to Arrow. A Polars LazyFrame is an error."""
    if hasattr(type(data), "sink_parquet"):
        raise TypeError(
            "A Polars LazyFrame cannot be read a part at a time. Pass its collect(), or write it "
            "with sink_parquet(path) and pass that path."
        )
    return hasattr(type(data), "__arrow_c_stream__") and hasattr(type(data), "schema")


def is_arrow_column(data: object) -> bool:
    """Whether this is a column of Arrow or Polars, whose missing values NumPy would not keep."""
    is_polars_series = hasattr(type(data), "to_arrow") and hasattr(type(data), "to_frame")
    return is_polars_series or isinstance(data, pa.Array | pa.ChunkedArray)


def arrow_table_to_pandas(data: Data) -> pd.DataFrame:
    """Return a pandas frame that shares the table's memory and keeps its Arrow types."""
    table = _export_to_arrow(data)
    for position, field in enumerate(table.schema):
        if field.type in _TYPES_FOR_VIEWS:
            known_type = _TYPES_FOR_VIEWS[field.type]
        elif pa.types.is_dictionary(field.type) and field.type.value_type in _TYPES_FOR_VIEWS:
            known_type = pa.dictionary(pa.int32(), _TYPES_FOR_VIEWS[field.type.value_type])
        else:
            continue
        table = table.set_column(position, field.name, table[position].cast(known_type))
    return table.to_pandas(types_mapper=pd.ArrowDtype)


def arrow_column_to_pandas(data: Data) -> pd.Series:
    """Return a column as a pandas Series of plain values, without dictionary encoding."""
    table = data.to_frame() if hasattr(data, "to_frame") else pa.table({"": data})
    column = arrow_table_to_pandas(table).iloc[:, 0]
    return decode_dictionary(pa.array(column)).to_pandas()


def _export_to_arrow(data: Data) -> pa.Table:
    """Return a table in Arrow. It has no 128-bit integers, so those become decimals, via text."""
    is_polars = hasattr(type(data), "with_columns")
    dtypes = data.schema if is_polars else {}
    wide_names = [name for name, dtype in dtypes.items() if str(dtype) in ("Int128", "UInt128")]
    if not wide_names:
        return pa.table(data)
    table = pa.table(data.cast(dict.fromkeys(wide_names, str)))
    for name in wide_names:
        decimals = table[name].cast(TEXT).cast(pa.decimal256(_INT128_DIGITS))
        table = table.set_column(table.schema.get_field_index(name), name, decimals)
    return table
