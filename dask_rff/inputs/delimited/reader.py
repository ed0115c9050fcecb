"""Parse one block of a CSV file into typed columns.

`open_text` builds the `TextReader`, once it has scanned the whole file. A `Table` then sends it to
the workers, which call it for each block.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import pyarrow as pa

from dask_rff.inputs.delimited.layout import Layout
from dask_rff.inputs.delimited.options import TableFormat
from dask_rff.inputs.delimited.scan import Block, drop_blank_lines

# Added to errors that suggest a keyword, for users who passed a path straight to `fit`.
KEYWORDS_NOTE = "Keywords for a text file go to open_table, whose result serves as X."


@dataclass(frozen=True, eq=False)
class TextReader:
    """Reads the columns of any block, in the formats that were inferred for the whole file."""

    layout: Layout
    table_format: TableFormat
    # A field is nullable if its column has missing values.
    schema: pa.Schema
    # The name of the column of row labels, if there is one.
    index_names: tuple[str, ...]
    # The position of each column among the fields of a record.
    positions: dict[str, int]
    # The error message for each column that cannot be parsed. It is raised only if the column is
    # read, so that unused columns may hold anything.
    column_errors: dict[str, str]

    def read(self, block: Block, names: Sequence[str], verbatim: Collection[str]) -> list[pa.Array]:
        """Return these columns of a block. Those in `verbatim` stay text, exactly as written."""
        for name in names:
            if name in self.column_errors and name not in verbatim:
                error = ValueError(self.column_errors[name])
                error.add_note(KEYWORDS_NOTE)
                raise error
        cells = self._read_cells(block, [self.positions[name] for name in names])
        formats = self.table_format.column_formats
        markers = self.table_format.options.missing
        # Asked for no columns, Arrow returns all of them, so the lengths may differ.
        return [
            column if name in verbatim else formats[name].read(column, markers)
            for name, column in zip(names, contiguous_columns(cells), strict=False)
        ]

    def parsing_is_lossy(self, name: str, *, for_text_output: bool) -> bool:
        """Whether a faithful copy of this column must be made from its text, not from its values.

        If the copy is text again, only plain integers would look as they did: 1.10 is not 1.1.
        """
        column_format = self.table_format.column_formats[name]
        if name in self.column_errors or column_format.unit:
            return True
        if for_text_output:
            return column_format.kind != "integer"
        return column_format.kind not in ("integer", "whole", "number", "boolean")

    def _read_cells(self, block: Block, positions: list[int]) -> pa.Table:
        """Return the unparsed text of a block's rows, in the columns at these positions."""
        layout = self.layout
        data = layout.text.read(block.start, block.size)
        width = len(layout.header)
        if block.has_blank_lines:
            # Whether a line is blank depends on all its fields.
            cells = drop_blank_lines(layout.dialect.parse_cells(data, width), layout)
            cells = cells.select(positions)
        else:
            cells = layout.dialect.parse_cells(data, width, positions)
        return cells.slice(0, block.n_rows)


def contiguous_columns(cells: pa.Table) -> list[pa.Array]:
    """Return each column as one array, without a copy if it already has a single chunk."""
    return [
        column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        for column in cells.columns
    ]
