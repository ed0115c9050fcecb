"""A CSV or TSV file as typed columns, a block at a time."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.inputs.delimited.content import Content, Transposed
from dask_rff.inputs.delimited.layout import Layout, find_layout
from dask_rff.inputs.delimited.options import Reading, TextOptions
from dask_rff.inputs.delimited.records import Quoting
from dask_rff.inputs.delimited.scan import BadLine, Block, are_empty, scan, without_blank_lines
from dask_rff.inputs.delimited.workbook import Sheet, is_workbook
from dask_rff.inputs.grammar import dates
from dask_rff.inputs.grammar.spelling import Spelling
from dask_rff.inputs.grammar.survey import Survey, Unreadable
from dask_rff.inputs.names import own_names
from dask_rff.inputs.totals import TOTAL, ends_in_totals
from dask_rff.storage.files import Snapshot
from dask_rff.utils.warning import warn

_KEYWORDS_NOTE = "Keywords for a text file go to open_table, whose result serves as X."
# The keywords of a fit that a new file is given only if it cannot be opened without them.
_SECOND_TRIES = (
    ("separator", "skip_rows", "header", "encoding", "samples_in_columns", "quoted", "sheet"),
    ("skip_footer",),
)


@dataclass(frozen=True, eq=False)
class TextReader:
    """Reads the columns of any block."""

    layout: Layout
    reading: Reading
    schema: pa.Schema
    index: tuple[str, ...]
    positions: dict[str, int]
    # The columns that are an error to read as values, with the reasons.
    problems: dict[str, str]

    def read(self, block: Block, names: Sequence[str], verbatim: Collection[str]) -> list[pa.Array]:
        """Return the values of these columns, with those in `verbatim` as they are written."""
        for name in names:
            if name in self.problems and name not in verbatim:
                (error := ValueError(self.problems[name])).add_note(_KEYWORDS_NOTE)
                raise error
        layout, wanted = self.layout, [self.positions[name] for name in names]
        data, width = layout.text.read(block.start, block.size), len(layout.header)
        if block.has_blank_lines:
            cells = without_blank_lines(layout.dialect.cells(data, width), layout).select(wanted)
        else:
            cells = layout.dialect.cells(data, width, wanted)
        spellings, missing = self.reading.spellings, self.reading.options.missing
        return [
            column if name in verbatim else spellings[name].read(column, missing)
            for name, column in zip(names, _arrays(cells.slice(0, block.n_rows)), strict=False)
        ]

    def changed_by_reading(self, name: str, *, as_text: bool) -> bool:
        """Whether a copy of this column must be made from its text, and not from its values.

        Written `as_text` again, only plain integers would look as they did: 1.10 is not 1.1.
        """
        spelling = self.reading.spellings[name]
        kept = ("integer",) if as_text else ("integer", "whole", "number", "boolean")
        return name in self.problems or bool(spelling.unit) or spelling.kind not in kept


def open_text(
    file: Snapshot, options: TextOptions, known: Reading, names: Collection[str]
) -> tuple[TextReader, list[Block]]:
    """Read the file once, to find its blocks and the type of each column.

    `known` is how a model's own table was read, and `names` are the columns that it uses.
    """
    options = replace(options, missing=(*options.missing, *known.options.missing))
    tries = [options]
    for keywords in _SECOND_TRIES:
        learnt = {key for key in keywords if key in known.options.given} - set(options.given)
        if learnt:
            tries.append(replace(tries[-1], **{key: getattr(known.options, key) for key in learnt}))
    for keywords_to_try in tries if len(tries) > 1 else ():
        with suppress(ValueError):
            return _open_in_any_quoting(file, keywords_to_try, known, names)
    try:
        return _open_in_any_quoting(file, options, known, ())
    except ValueError as error:
        error.add_note(_KEYWORDS_NOTE)
        raise


def _open_in_any_quoting(
    file: Snapshot, options: TextOptions, known: Reading, names: Collection[str]
) -> tuple[TextReader, list[Block]]:
    """Only the whole file shows how it quotes, so start again if a line suggests another way."""
    try:
        return _open(file, options, known, names, "none" if options.quoted is False else "doubled")
    except BadLine as first:
        errors = [first]
    for quoting in errors[0].other_quotings:
        try:
            return _open(file, options, known, names, quoting)
        except BadLine as error:
            errors.append(error)
    raise max(errors, key=lambda error: error.number)


def _open(
    file: Snapshot, options: TextOptions, known: Reading, names: Collection[str], quoting: Quoting
) -> tuple[TextReader, list[Block]]:
    layout = source = _stored_layout(file, options, quoting)
    if options.samples_in_columns:
        ours = TextOptions(",", skip_footer=0, header=True, quoted=True)
        layout = find_layout(Transposed(file, _Records(source)), ours, "doubled")
    if names and not own_names(names, layout.header):
        raise ValueError(f"{file} has none of the model's columns.")
    # Decimal marks go with separators, and a single column shows no separator.
    reading = Reading(options, source.dialect.separator if len(source.header) > 1 else None)
    reader, blocks, total_row = _surveyed(layout, reading, known, None)
    if options.skip_footer != 0 and ends_in_totals(reader, blocks, options.skip_footer is None):
        n_rows = _n_rows_above_totals(reader, blocks)
        reader, blocks, total_row = _surveyed(layout, reading, known, n_rows)
    if total_row is not None and options.skip_footer != 0:
        warn(
            f"Row {total_row + 1:,} of {file} is named like a row of totals, and is read as a "
            "sample. If it is no sample, delete it. If it is one, pass skip_footer=0."
        )
    if source.units:
        warn(
            f"The line {source.units[:80]!r} below the header of {file} seems to give units, and "
            "is left out. If it is a row, pass header=True."
        )
    return reader, blocks


def _stored_layout(file: Snapshot, options: TextOptions, quoting: Quoting) -> Layout:
    """Find the table in a text file, or in the text that is made of a workbook's sheet."""
    if not is_workbook(file.location):
        if options.sheet is not None:
            raise ValueError(f"sheet is for workbooks, and {file} is not named as one.")
        return find_layout(Content.of(file, options.encoding), options, quoting)
    as_written = replace(options, separator=",", quoted=True)
    return find_layout(Sheet(file, options.sheet), as_written, "doubled")


def _n_rows_above_totals(reader: TextReader, blocks: list[Block]) -> int:
    """Return the number of rows without the last, and without empty ones that only set it off."""
    layout, last = reader.layout, blocks[-1]
    cells = layout.dialect.cells(layout.text.read(last.start, last.size), len(layout.header))
    is_filled = ~are_empty(without_blank_lines(cells, layout)[: len(last) - 1])
    n_last = int(np.flatnonzero(is_filled).max(initial=-1)) + 1
    return sum(map(len, blocks[:-1])) + n_last


def _surveyed(
    layout: Layout, reading: Reading, known: Reading, most_rows: int | None
) -> tuple[TextReader, list[Block], int | None]:
    """Return the reader and the blocks of some rows, and the first row that is named Total."""
    found = own_names(known.spellings, layout.header)
    expected = {own: known.spellings[name] for name, own in found.items()}
    surveys = [Survey(reading.options.grammar, expected.get(name)) for name in layout.header]
    blocks, n_rows, total_row = [], 0, None
    for block, cells in scan(layout):
        columns = _arrays(cells.slice(0, None if most_rows is None else most_rows - n_rows))
        for survey, column in zip(surveys, columns, strict=True):
            survey.add(column, n_rows)
        labels = (column for s, column in zip(surveys, columns, strict=True) if s.is_text)
        if total_row is None and (first := next(labels, None)) is not None:
            rows = pc.indices_nonzero(pc.match_substring_regex(first, TOTAL))
            total_row = n_rows + rows[0].as_py() if len(rows) else None
        blocks.append(replace(block, n_rows=len(columns[0])))
        n_rows += len(columns[0])
    return _reader(layout, reading, known, surveys), [*filter(len, blocks)] or blocks[:1], total_row


def _reader(layout: Layout, reading: Reading, known: Reading, surveys: list[Survey]) -> TextReader:
    positions = _positions(layout, surveys)
    named = {name: surveys[position] for name, position in positions.items()}
    # pandas and R write the labels of the rows in a first column without a name.
    index = tuple(name for name, i in positions.items() if i == 0 and not layout.header[0])
    spellings, problems = {}, {}
    for name, found in _spellings(named, reading, known):
        if isinstance(found, Spelling) or name in index:
            spellings[name] = found if isinstance(found, Spelling) else Spelling("text")
        else:
            spellings[name] = Spelling("date" if found.family == "date" else "number")
            problems[name] = _explained(found, name, layout)
    fields = [pa.field(name, spellings[name].type, s.has_gaps) for name, s in named.items()]
    reading = replace(reading, spellings=spellings)
    return TextReader(layout, reading, pa.schema(fields), index, positions, problems)


def _spellings(
    surveys: dict[str, Survey], reading: Reading, known: Reading
) -> Iterator[tuple[str, Spelling | Unreadable]]:
    """Settle what a column leaves open by the file's other columns, and by a model's table."""
    is_alike = None in (known.separator, reading.separator) or known.separator == reading.separator
    learnt = {
        name: s.expected.style
        for name, s in surveys.items()
        if s.expected and (is_alike or s.expected.family == "date")
    }
    shown = {name: survey.evident_style for name, survey in surveys.items()}
    # Between commas, one column such as "1,2" is too little to make thousands of 5.123.
    disputed = {","} & set(shown.values()) if reading.separator == "," else set()
    changed = _agreed({style for name, style in shown.items() if style != learnt.get(name)})
    usual = [*_agreed(set(shown.values())), dates.order_of(reading.options.date_format or "")]
    trusts_points = reading.separator != ";" and not disputed
    for name, survey in surveys.items():
        hints = [*(changed - disputed), learnt.get(name, ""), *(set(usual) - disputed)]
        try:
            yield name, survey.spelling(hints, trusts_points=trusts_points)
        except Unreadable as error:
            yield name, error


def _agreed(styles: set[str]) -> set[str]:
    """Return the decimal mark and the order of dates, of which these styles have only one each."""
    rivals = (styles & {".", ","}, styles & dates.ORDERS.keys())
    return {style for found in rivals if len(found) == 1 for style in found}


def _explained(error: Unreadable, name: str, layout: Layout) -> str:
    (row, value), remedy = error.cell, error.remedy
    if value == name:
        remedy = "It repeats the header, as joining files does. Delete such lines."
    elif row < 3 and not any(map(str.isdigit, value)):
        remedy += " If a title stands above the header, pass over it, as with skip_rows=1."
    return (
        f"In {layout.text}, the column {name!r} has {value[:80]!r} in row {row + 1:,} below the "
        f"header, which {error.fault}. {remedy} If the column is text, pass text={[name]}."
    )


def _positions(layout: Layout, surveys: list[Survey]) -> dict[str, int]:
    """Return where each column stands. One with neither a name nor a value is left out."""
    header = layout.header
    kept = [i for i, name in enumerate(header) if name or not surveys[i].is_empty]
    names = [header[i] or (f"column {i + 1}" if i or "index" in header else "index") for i in kept]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"{layout.text} has several columns named {repeated[:10]}. Rename them or, if the real "
            "header is further down, pass over the lines above it, as with skip_rows=1."
        )
    return dict(zip(names, kept, strict=True))


def _arrays(cells: pa.Table) -> list[pa.Array]:
    return [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in cells.columns]


@dataclass(frozen=True)
class _Records:
    """Yields every record of a table, for `Transposed`. The corner cell names the samples."""

    layout: Layout

    def __call__(self) -> Iterator[Sequence[str | None]]:
        yield ["", *self.layout.header[1:]]
        for _, cells in scan(self.layout):
            for batch in cells.to_batches(max(1, 100_000 // cells.num_columns)):
                yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
