"""Infer the format of every column of a CSV file, in one scan. Called by `open_text`.

Each column has its own `FormatInferrer`. Where a column is ambiguous by itself, as one of values
like 1,200 or 03/04/2024 is, its *style* (its decimal mark, or its order of day and month) is taken
from the file's other columns, or from the file on which a model was fitted.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.inputs.delimited.layout import Layout
from dask_rff.inputs.delimited.options import TableFormat
from dask_rff.inputs.delimited.reader import TextReader, contiguous_columns
from dask_rff.inputs.delimited.scan import Block, scan
from dask_rff.inputs.delimited.total_rows import TOTAL_LABEL
from dask_rff.inputs.grammar import dates
from dask_rff.inputs.grammar.column_format import ColumnFormat
from dask_rff.inputs.grammar.inference import CellParseError, FormatInferrer
from dask_rff.inputs.names import match_names

# A word in one of this many first rows of a numeric column may be the real header. A heuristic.
_MAX_TITLE_ROWS = 3


class ScannedTable(NamedTuple):
    """What one scan of a file has found."""

    reader: TextReader
    # The blocks that have rows, or else one that has none.
    blocks: list[Block]
    # The number of the first row that is labelled "Total" or the like, counted from 0.
    labelled_total_row: int | None


def infer_columns(
    layout: Layout,
    table_format: TableFormat,
    fitted_format: TableFormat,
    max_rows: int | None = None,
) -> ScannedTable:
    """Scan the text, and return a reader for its first `max_rows` rows, or for all of them.

    `table_format` has this file's keywords and separator, and the reader's copy of it gains the
    column formats. `fitted_format` is that of a model's training file, or empty.
    """
    matches = match_names(fitted_format.column_formats, layout.header)
    expected = {name: fitted_format.column_formats[fitted] for fitted, name in matches.items()}
    cell_options = table_format.options.cell_options
    inferrers = [FormatInferrer(cell_options, expected.get(name)) for name in layout.header]

    blocks = []
    n_rows = 0
    total_row = None
    for block, cells in scan(layout):
        if max_rows is not None:
            cells = cells.slice(0, max_rows - n_rows)
        columns = contiguous_columns(cells)
        for inferrer, column in zip(inferrers, columns, strict=True):
            inferrer.add(column, first_row=n_rows)
        if total_row is None:
            total_row = _find_total_label(inferrers, columns, first_row=n_rows)
        blocks.append(replace(block, n_rows=len(cells)))
        n_rows += len(cells)

    reader = _build_reader(layout, table_format, fitted_format, inferrers)
    filled_blocks = [block for block in blocks if block.n_rows]
    return ScannedTable(reader, filled_blocks or blocks[:1], total_row)


def _find_total_label(
    inferrers: list[FormatInferrer], columns: list[pa.Array], first_row: int
) -> int | None:
    """Return the first row of a block whose first text column says "Total" or the like."""
    for inferrer, column in zip(inferrers, columns, strict=True):
        if inferrer.is_text:
            rows = pc.indices_nonzero(pc.match_substring_regex(column, TOTAL_LABEL))
            return first_row + rows[0].as_py() if len(rows) else None
    return None


def _build_reader(
    layout: Layout,
    table_format: TableFormat,
    fitted_format: TableFormat,
    inferrers: list[FormatInferrer],
) -> TextReader:
    """Choose each column's format, once the inferrers have seen all the rows."""
    positions = _name_columns(layout, inferrers)
    inferrer_by_name = {name: inferrers[position] for name, position in positions.items()}
    # pandas and R write the labels of the rows in a first column without a name.
    index_names = tuple(
        name for name, position in positions.items() if position == 0 and not layout.header[0]
    )

    formats = {}
    column_errors = {}
    for name, outcome in _choose_formats(inferrer_by_name, table_format, fitted_format):
        if isinstance(outcome, ColumnFormat):
            formats[name] = outcome
        elif name in index_names:
            formats[name] = ColumnFormat("text")
        else:
            formats[name] = ColumnFormat("date" if outcome.family == "date" else "number")
            column_errors[name] = _describe_error(outcome, name, layout)

    schema = pa.schema(
        pa.field(name, formats[name].type, nullable=inferrer.has_missing)
        for name, inferrer in inferrer_by_name.items()
    )
    table_format = replace(table_format, column_formats=formats)
    return TextReader(layout, table_format, schema, index_names, positions, column_errors)


def _name_columns(layout: Layout, inferrers: list[FormatInferrer]) -> dict[str, int]:
    """Map each column's name to its position. One with neither a name nor a value is left out."""
    names = []
    positions = []
    for position, name in enumerate(layout.header):
        if not name and inferrers[position].is_empty:
            continue
        if not name:
            is_index = position == 0 and "index" not in layout.header
            name = "index" if is_index else f"column {position + 1}"
        names.append(name)
        positions.append(position)

    duplicates = [name for name, count in Counter(names).items() if count > 1]
    if duplicates:
        raise ValueError(
            f"{layout.text} has several columns named {duplicates[:10]}. Rename them or, if the "
            "real header is further down, skip the lines above it, as with skip_rows=1."
        )
    return dict(zip(names, positions, strict=True))


def _choose_formats(
    inferrers: dict[str, FormatInferrer], table_format: TableFormat, fitted_format: TableFormat
) -> Iterator[tuple[str, ColumnFormat | CellParseError]]:
    """Yield each column's name with its format, or with the error that it has none.

    An ambiguous column takes the first of these styles that its cells allow:

    1. One that other columns prove, and did not have in the fit. The new file then comes from
       another program or locale, so the fitted styles are no guide.
    2. The column's own style in the fit.
    3. The one that all columns with a proven style share, or the order of the user's `date_format`.
    """
    fitted_styles = _fitted_styles(inferrers, table_format.separator, fitted_format.separator)
    proven_styles = {name: inferrer.proven_style for name, inferrer in inferrers.items()}
    new_styles = _uncontested(
        {style for name, style in proven_styles.items() if style != fitted_styles.get(name)}
    )
    shared_styles = _uncontested(set(proven_styles.values()))
    shared_styles.add(dates.order_of(table_format.options.date_format or ""))

    # Files with decimal commas usually have semicolons between their fields.
    assume_decimal_point = table_format.separator != ";"
    if table_format.separator == "," and "," in proven_styles.values():
        # In a comma-separated file, one column such as "1,2" is too little evidence that 5.123 is
        # 5123. It is enough to put the decimal point in doubt.
        new_styles.discard(",")
        shared_styles.discard(",")
        assume_decimal_point = False

    for name, inferrer in inferrers.items():
        hints = [*new_styles, fitted_styles.get(name, ""), *shared_styles]
        try:
            yield name, inferrer.infer(hints, assume_decimal_point=assume_decimal_point)
        except CellParseError as error:
            yield name, error


def _fitted_styles(
    inferrers: dict[str, FormatInferrer], separator: str | None, fitted_separator: str | None
) -> dict[str, str]:
    """Return each column's style in the fit. Decimal marks count only if the separator is alike."""
    is_separator_alike = None in (separator, fitted_separator) or separator == fitted_separator
    return {
        name: inferrer.expected.style
        for name, inferrer in inferrers.items()
        if inferrer.expected and (is_separator_alike or inferrer.expected.family == "date")
    }


def _uncontested(styles: set[str]) -> set[str]:
    """Return the decimal mark if the styles have only one, and likewise the order of dates."""
    uncontested: set[str] = set()
    for rivals in (styles & {".", ","}, styles & dates.ORDERS.keys()):
        if len(rivals) == 1:
            uncontested |= rivals
    return uncontested


def _describe_error(error: CellParseError, name: str, layout: Layout) -> str:
    """Return the message for a column that cannot be parsed."""
    row, value = error.cell
    remedy = error.remedy
    if value == name:
        remedy = "It repeats the header, as joining files does. Delete such lines."
    elif row < _MAX_TITLE_ROWS and not any(map(str.isdigit, value)):
        remedy += " If a title stands above the header, skip it, as with skip_rows=1."
    return (
        f"In {layout.text}, the column {name!r} has {value[:80]!r} in row {row + 1:,} below the "
        f"header, which {error.fault}. {remedy} If the column is text, pass text={[name]}."
    )
