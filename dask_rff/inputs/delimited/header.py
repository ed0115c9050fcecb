"""Heuristics that tell a header from the titles above it, and from the rows below it.

`find_layout` builds a `Preview` of a text's first lines under each possible separator, and keeps
the one with the best score. The main evidence is the *family* of each cell: "number", "date" or
"text". A *typed* column is one whose rows mostly hold numbers or dates, and a header is a record
that has words in the typed columns.
"""

import re
from collections import Counter
from itertools import pairwise, takewhile

from dask_rff.inputs.delimited.options import TextOptions
from dask_rff.inputs.delimited.records import Dialect, Record
from dask_rff.inputs.grammar.shapes import families_of
from dask_rff.utils.caching import cached_property

# A unit below a column's name: anything in brackets, or a short word such as kg or m2.
_UNIT = r"[(\[].*[)\]]|\D{1,5}[23]?"
# Numbers in this range may be years that name columns. A heuristic.
_YEARS = range(1900, 2100)
# This many numbers in strict order, such as wavelengths, are taken for names. A heuristic.
_MIN_MONOTONIC_NAMES = 5


class Preview:
    """The first records of a text, parsed in one dialect.

    `is_whole_text` says that `lines` reach the end of the text.

    Attributes
    ----------
    records : list of Record
        The records that have a value.
    width : int
        The table's likely number of fields.
    """

    def __init__(
        self, lines: list[bytes], dialect: Dialect, options: TextOptions, *, is_whole_text: bool
    ) -> None:
        self.dialect = dialect
        self._options = options
        records = [record for record in dialect.parse_ragged_records(lines) if any(record.fields)]
        if not is_whole_text and len(records) > 1:
            # The lines may end inside the last record.
            records.pop()
        self.records = records
        self.width = _likeliest_width(records)

        cells = [cell for record in records for cell in record.fields]
        # Missing values are not keys of this.
        self._family_of_cell = families_of(cells, options.cell_options)
        # Every record that could be a row. The first cannot be told from a header.
        self._rows = [record for record in records[1:] if record.width == self.width]
        # These two are by position. A column without values is in neither.
        self._column_families = self._commonest_families()
        self._typed_columns = {
            position: family
            for position, family in self._column_families.items()
            if family != "text"
        }

    @property
    def score(self) -> tuple[float, ...]:
        """How well the separator explains the lines. Of two tuples, the greater is the better."""
        header, *body = self.records[self.n_records_above_header :]
        if self.width == 1 or self.align_names(tuple(header.fields), header) is None:
            # Either this is one column, perhaps with decimal commas, or some line is at fault.
            is_plausible = header.width > 1 or (self.width == 1 and bool(self._typed_columns))
            return 0, is_plausible, self.width
        n_regular = sum(record.width == self.width for record in body)
        regular_fraction = n_regular / len(body) if body else 1
        typed_fraction = len(self._typed_columns) / len(header.fields)
        # The rounding lets the later criteria decide between nearly equal fractions.
        return 1, round(regular_fraction, 1), -self.n_records_above_header, typed_fraction

    @cached_property
    def n_records_above_header(self) -> int:
        """The header's position in `records`. It is 0 if the user has placed the header."""
        if self._options.skip_rows is not None or self._options.header is not None:
            return 0
        position = self._find_header_above_typed_columns()
        return self._count_one_cell_titles() if position is None else position

    @property
    def units_record(self) -> Record | None:
        """The record below the header, if it only gives units for two or more typed columns."""
        if self.n_records_above_header + 1 >= len(self.records):
            return None
        record = self.records[self.n_records_above_header + 1]
        filled = {position: cell for position, cell in enumerate(record.fields) if cell}
        fills_typed_columns = len(filled) > 1 and filled.keys() <= self._typed_columns.keys()
        return record if fills_typed_columns and all(map(self._is_unit, filled.values())) else None

    def align_names(self, names: tuple[str, ...], header: Record) -> tuple[str, ...] | None:
        """Return a name for each field of a row, or None if the header does not fit the rows.

        A header may have one field more or fewer than the rows. An added name is "".
        """
        if header.width == self.width:
            return names
        if header.width == self.width + 1:
            return names[:-1] if self._ends_with_separator(header) else None
        rows = [row for row in self._rows if row.start_line > header.start_line]
        if header.width != self.width - 1 or not rows:
            return None
        if all(map(self._ends_with_separator, rows)):
            return (*names, "")
        return ("", *names) if self._has_unnamed_row_labels(header, rows[0]) else None

    def looks_like_row(self, record: Record) -> bool:
        """Whether a record seems to hold values, and not the names of the columns."""
        filled = [cell for cell in record.fields if cell]
        if all(self._family_of_cell.get(cell) == "number" for cell in filled):
            # pandas names columns 0, 1, 2 and so on by default.
            return filled != [str(position) for position in range(len(filled))]

        typed_cells = self._cells_in_typed_columns(record)
        if record.width != self.width or not typed_cells:
            return False
        for position, cell in typed_cells.items():
            if self._family_of_cell[cell] != self._typed_columns[position]:
                return False

        # Every typed column has a value of its family. Only plain numbers may yet be names.
        if not all(re.fullmatch(r"\d+\.?\d*", cell) for cell in typed_cells.values()):
            return True
        numbers = [float(cell) for cell in typed_cells.values()]
        if numbers[0] < _YEARS.start and self._shares_a_word_with_a_row(record):
            return True
        return not _may_be_names(numbers)

    def _commonest_families(self) -> dict[int, str]:
        """Return each column's commonest family in the lower half of the rows, below any titles."""
        lower_rows = self._rows[len(self._rows) // 2 :]
        columns = zip(*(row.fields for row in lower_rows), strict=True)
        families: dict[int, str] = {}
        for position, column in enumerate(columns):
            counts = Counter(
                self._family_of_cell[cell] for cell in column if cell in self._family_of_cell
            )
            if counts:
                families[position], _ = counts.most_common(1)[0]
        return families

    def _find_header_above_typed_columns(self) -> int | None:
        """Return the position of the first record that names all the columns, if one does."""
        if not self._typed_columns:
            return None
        are_typed_columns_filled_above = False
        for position, record in enumerate(self.records):
            is_full_width = record.width == self.width
            fills_typed_columns = bool(self._cells_in_typed_columns(record))
            has_typed_value = self._has_typed_value(record)
            # Below a line that names the typed columns, one with missing values there is a row.
            may_be_header = fills_typed_columns or not are_typed_columns_filled_above
            if may_be_header and not has_typed_value and self._names_every_column(record):
                return position
            if is_full_width and has_typed_value and _n_filled(record) > 2:
                # This is a row, so no header can follow.
                return None
            are_typed_columns_filled_above |= is_full_width and fills_typed_columns
        return None

    def _count_one_cell_titles(self) -> int:
        """Count the titles without the help of typed columns: lines that fill only a first cell."""
        titles = list(takewhile(_fills_only_first_cell, self.records[:-1]))
        if not titles:
            return 0
        header = self.records[len(titles)]
        # In a narrow table, such a line could be the header or a row, unless a blank line follows.
        is_set_apart = self.width > 2 or header.start_line > titles[-1].stop_line
        return len(titles) if is_set_apart and not self.looks_like_row(header) else 0

    def _has_unnamed_row_labels(self, header: Record, first_row: Record) -> bool:
        """Whether a header that is one field short lacks only a name for a column of row labels.

        R's `write.table` writes such files. It quotes the labels if it quotes the names.
        """
        if header.width < 2 or not self._typed_columns:
            return False
        is_quoted = header.text.startswith('"')
        if first_row.text.startswith('"') != is_quoted:
            return False
        has_labels = is_quoted or 0 not in self._typed_columns
        return has_labels and not self._has_typed_value(header, first_position=1)

    def _shares_a_word_with_a_row(self, record: Record) -> bool:
        """Whether one of the record's text cells recurs in its column, as a name would not."""
        other_rows = [row for row in self._rows if row.fields != record.fields]
        for position, cell in enumerate(record.fields):
            is_word = self._family_of_cell.get(cell) == "text"
            if is_word and any(row.fields[position] == cell for row in other_rows):
                return True
        return False

    def _cells_in_typed_columns(self, record: Record) -> dict[int, str]:
        """Return, by position, the record's cells in typed columns, without the missing ones."""
        return {
            position: cell
            for position, cell in enumerate(record.fields)
            if position in self._typed_columns and cell in self._family_of_cell
        }

    def _has_typed_value(self, record: Record, first_position: int = 0) -> bool:
        """Whether the record has a number or a date in a column of that family."""
        return any(
            self._family_of_cell.get(cell) == self._typed_columns[position]
            for position, cell in enumerate(record.fields, first_position)
            if position in self._typed_columns
        )

    def _names_every_column(self, record: Record) -> bool:
        """Whether the record has a name for each column with values, except perhaps the first."""
        names = self.align_names(tuple(record.fields), record)
        if names is None:
            return False
        return all(
            name
            for position, name in enumerate(names)
            if position > 0 and position in self._column_families
        )

    def _is_unit(self, cell: str) -> bool:
        """Whether a cell could give a column's unit. A dash says that the column has none."""
        is_text = self._family_of_cell.get(cell) == "text"
        return cell == "-" or (is_text and bool(re.fullmatch(_UNIT, cell)))

    def _ends_with_separator(self, record: Record) -> bool:
        return record.text.rstrip(" ").endswith(self.dialect.separator)


def _likeliest_width(records: list[Record]) -> int:
    """Return the width whose records hold the most separators.

    A title adds little to that count, and a line without the separator adds nothing.
    """
    n_separators: Counter[int] = Counter()
    for record in records:
        n_separators[record.width] += record.width - 1
    return max(n_separators, key=n_separators.__getitem__, default=1)


def _may_be_names(numbers: list[float]) -> bool:
    """Whether these could name columns: even steps from 0, 1 or a year, or a long monotonic run."""
    steps = {later - earlier for earlier, later in pairwise(numbers)}
    has_usual_start = numbers[0] in (0, 1, *_YEARS)
    if has_usual_start and len(steps) <= 1 and 0 not in steps:
        return True
    return len(numbers) >= _MIN_MONOTONIC_NAMES and (min(steps) > 0 or max(steps) < 0)


def _n_filled(record: Record) -> int:
    return sum(map(bool, record.fields))


def _fills_only_first_cell(record: Record) -> bool:
    return bool(record.fields[0]) and _n_filled(record) == 1
