"""Writing the results of `predict` and `transform`, as a Zarr array or as one table file.

A table may also hold *kept* columns, which --keep copies from the input. --ids writes one column of
the input to a second Zarr array. Each output is first written as a *draft*, and the drafts replace
their destinations together, only once all are complete.

`commands.py` calls this.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import zarr

from dask_rff.cli.results import Values
from dask_rff.engine.output import write_arrays
from dask_rff.inputs.selection import Selection
from dask_rff.storage.location import Location
from dask_rff.storage.staging import replacing
from dask_rff.storage.tables import is_table_name, is_text_name, table_output, write_draft
from dask_rff.storage.writing import array_output
from dask_rff.utils.arrays import Array, row_slices

# The number of result values that are copied into a table at a time, 32 MiB of float64.
# A heuristic.
_VALUES_PER_BATCH = 2**22
# A narrower result counts as having this many columns, which bounds a batch's rows. A heuristic.
_MIN_BATCH_WIDTH = 16


def check_distinct_names(column_names: Iterable[str]) -> None:
    """Raise if two columns of the output table would have the same name."""
    repeated = [name for name, count in Counter(column_names).items() if count > 1]
    if repeated:
        raise ValueError(f"{repeated} would name both a result and a kept column. Rename that one.")


def write_results(
    values: Values,
    column_names: list[str],
    data: Selection,
    output: Location,
    ids_output: Location | None,
    overwrite: bool,
) -> None:
    """Write the results and any ids, so that either both outputs are replaced or neither is."""
    if is_table_name(output):
        _write_table(values, column_names, data, output, ids_output, overwrite)
        return
    id_arrays = [(data.ids, ids_output)] if ids_output else []
    write_arrays([*id_arrays, (values, output)], overwrite)


def _write_table(
    values: Values,
    column_names: list[str],
    data: Selection,
    output: Location,
    ids_output: Location | None,
    overwrite: bool,
) -> None:
    """Write the results to a table file, by way of a temporary Zarr array beside it.

    One file must be written in order. So the workers first store the results in parallel, and this
    process then copies them into the file.
    """
    table = table_output(output, overwrite)
    id_outputs = [array_output(ids_output, overwrite)] if ids_output else []
    with replacing([table, *id_outputs]):
        staged_results = table.draft.parent / "results"
        id_arrays = [(data.ids, id_output.draft) for id_output in id_outputs]
        write_arrays([*id_arrays, (values, staged_results)], overwrite=False)

        kept_tables = (
            data.read_kept_columns(is_text_name(output)) if data.read_kept_columns else None
        )
        with staged_results.open() as results:
            assert isinstance(results, zarr.Array)
            write_draft(table, _table_batches(results, column_names, kept_tables))


def _table_batches(
    results: "zarr.Array[Any]", column_names: list[str], kept_tables: Iterable[pa.Table] | None
) -> Iterator[pa.Table]:
    """Yield the output table in batches of rows, with the kept columns before the results.

    `kept_tables` holds the kept columns of consecutive ranges of rows, or is None without --keep.
    """
    n_results = results.shape[0]
    rows_per_batch = max(1, _VALUES_PER_BATCH // max(len(column_names), _MIN_BATCH_WIDTH))
    offset = 0
    for kept_table in kept_tables or [_table_without_columns(n_results)]:
        # Even with no rows there is one batch, which gives the file its columns.
        for rows in row_slices(len(kept_table), rows_per_batch) or [slice(0, 0)]:
            stored_rows = slice(offset + rows.start, offset + rows.stop)
            values = np.reshape(results[stored_rows], (-1, len(column_names)))
            result_columns = [_to_arrow(column) for column in np.ascontiguousarray(values.T)]
            kept_rows = kept_table.slice(rows.start, len(values))
            yield pa.table(
                [*kept_rows.columns, *result_columns],
                names=[*kept_rows.column_names, *column_names],
            )
        offset += len(kept_table)
    if offset != n_results:
        raise ValueError(f"There are {n_results:,} results for {offset:,} rows that are kept.")


def _table_without_columns(n_rows: int) -> pa.Table:
    """Return a table that has a length, but no columns."""
    return pa.table({"": pa.nulls(n_rows)}).select([])


def _to_arrow(values: Array) -> pa.Array:
    """Convert a column. NumPy's variable-width strings (kind "T") go by way of Python's."""
    if values.dtype.kind == "T":
        return pa.array(values.tolist(), pa.string())
    return pa.array(values)
