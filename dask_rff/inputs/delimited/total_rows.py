"""Find rows of totals in a CSV file or a sheet. Called by `open_text`.

A last row that is clearly the sum of the others is left out, with a warning. Any other suspect row
is kept, and warned of or refused. The numerical tests are in `inputs/totals.py`.
"""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from dask_rff.inputs import totals
from dask_rff.inputs.delimited.reader import TextReader
from dask_rff.inputs.delimited.scan import Block, are_empty, drop_blank_lines
from dask_rff.utils.arrays import Array
from dask_rff.utils.warning import warn

_TOTAL = r"\s*(grand |sub-? ?)?totals?:?\s*"
# The label of a row of totals or subtotals, wherever it stands.
TOTAL_LABEL = rf"(?i)^{_TOTAL}$"
# The labels of a last row that leave no doubt that it is meant as a total.
_CERTAIN_LABEL = rf"(?i){_TOTAL}|sum:?"
# Any label of a last row that summarises the others, in several languages.
_SUMMARY_LABEL = (
    r"(?i)\s*(.{0,30}\b(total\w{0,2}|totaal|sum|summ?[ae]|somme|(ins)?gesamt\w*|итого)\b.{0,30}"
    rf"|[合总總]?[计計]|합계|all|average|avg|mean|median)\W*|{_TOTAL}"
)
# The label and the numeric columns are sought among this many first columns. A heuristic.
_MAX_SEARCHED_COLUMNS = 2 * totals.MAX_TESTED_COLUMNS


def check_total_rows(reader: TextReader, blocks: Sequence[Block], *, may_drop: bool) -> bool:
    """Warn of rows that look like totals, and return whether the last row is to be left out.

    `may_drop` is false if the user has given `skip_footer`. If it is true, a last row that is
    labelled "Total" but is not the sum of the others is an error.
    """
    file = reader.layout.text
    fields = list(reader.schema)[:_MAX_SEARCHED_COLUMNS]
    numeric_names = [
        field.name
        for field in fields
        if field.type in (pa.int64(), pa.float64()) and field.name not in reader.column_errors
    ][: totals.MAX_TESTED_COLUMNS]
    if sum(block.n_rows for block in blocks) < 2 or not numeric_names:
        return False

    def read_numbers(block: Block) -> Array:
        columns = reader.read(block, numeric_names, verbatim=())
        return np.column_stack([totals.to_floats(column) for column in columns])

    # This reads the whole file, so it is called only for a row that is already suspect.
    def column_sums() -> Array:
        return np.sum([np.nansum(read_numbers(block), axis=0) for block in blocks], axis=0)

    names = [field.name for field in fields]
    label = _label_of_last_row(reader.read(blocks[-1], names, verbatim=names))
    is_labelled = bool(re.fullmatch(_SUMMARY_LABEL, label))
    last_blocks = blocks[-2:] if blocks[-1].n_rows < totals.N_NEIGHBOURS else blocks[-1:]
    last_rows = np.vstack([read_numbers(block) for block in last_blocks])
    n_summed = totals.count_summed_columns(last_rows[::-1], column_sums, is_labelled=is_labelled)

    # One column could match by chance, so it needs the label as well.
    min_summed = 1 if is_labelled else 2
    if may_drop and n_summed >= min_summed:
        warn(
            f"The last row of {file} holds the totals of the others, and is left out. If it is a "
            "sample, pass skip_footer=0."
        )
        return True
    if is_labelled or n_summed:
        message = (
            f"The last row of {file} begins with {label!r}, and looks like a row of totals. Pass "
            "skip_footer=1 to leave it out, or skip_footer=0 if it is a sample."
        )
        if may_drop and re.fullmatch(_CERTAIN_LABEL, label):
            raise ValueError(message)
        warn(message)

    first_rows = last_rows if len(blocks) == 1 else read_numbers(blocks[0])
    if totals.count_summed_columns(first_rows, column_sums):
        warn(f"The first row of {file} is the sum of the others. If it is a total, delete it.")
        return False
    # The file's last row has been dealt with above.
    subtotal_row = totals.find_first_subtotal(first_rows[:-1] if len(blocks) == 1 else first_rows)
    if subtotal_row is not None:
        warn(f"Row {subtotal_row + 1:,} of {file} {totals.SUBTOTAL_WARNING}")
    return False


def count_rows_above_total(reader: TextReader, blocks: Sequence[Block]) -> int:
    """Return the number of rows without the last, and without any empty ones just above it."""
    layout = reader.layout
    last_block = blocks[-1]
    data = layout.text.read(last_block.start, last_block.size)
    cells = drop_blank_lines(layout.dialect.parse_cells(data, len(layout.header)), layout)
    filled_rows = np.flatnonzero(~are_empty(cells[: last_block.n_rows - 1]))
    n_rows_in_last_block = int(filled_rows.max(initial=-1)) + 1
    return sum(block.n_rows for block in blocks[:-1]) + n_rows_in_last_block


def _label_of_last_row(columns: list[pa.Array]) -> str:
    """Return the last row's first filled cell, or "" if that is just a category of its column."""
    for column in columns:
        *cells_above, last_cell = column[-totals.N_NEIGHBOURS :].to_pylist()
        if last_cell and last_cell.strip():
            return "" if last_cell in cells_above else last_cell.strip()
    return ""
