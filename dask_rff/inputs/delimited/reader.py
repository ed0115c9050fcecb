"""A CSV or TSV file as typed columns, a block at a time."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from dask_rff.inputs.delimited import records
from dask_rff.inputs.delimited.cells import TEXT, Survey, convert, type_of, values_of
from dask_rff.inputs.delimited.content import Content, Transposed
from dask_rff.inputs.delimited.options import TextOptions
from dask_rff.inputs.delimited.records import Dialect, RaggedRecord
from dask_rff.storage.files import Snapshot

# Each column costs a few calls in each block, so the blocks of a very wide table are longer.
_BYTES_PER_COLUMN = 2**12
_TOTALS = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


@dataclass(frozen=True)
class Block:
    """A run of whole records in the text."""

    start: int
    size: int
    n_rows: int
    has_empty_rows: bool


@dataclass(frozen=True)
class _Layout:
    """Where the records of a table begin, and how they are written."""

    file: Snapshot
    text: Content | Transposed
    dialect: Dialect
    start: int
    header: tuple[str, ...]
    footer: int

    def blocks(self) -> Iterator[tuple[Block, pa.Table]]:
        size = max(records.BLOCK_BYTES, _BYTES_PER_COLUMN * len(self.header))
        for start, data in records.blocks(self.text, self.dialect, self.start, size, self.footer):
            _require_utf8(self.file, data)
            try:
                cells = self.dialect.cells(data, len(self.header))
            except RaggedRecord as record:
                raise self._explained(record, start == self.start, data) from None
            full = _without_empty_rows(cells)
            yield Block(start, len(data), len(full), len(full) < len(cells)), full

    def __call__(self) -> Iterator[list[str]]:
        """Yield every record, for `Transposed`. The corner cell names the column of samples."""
        yield ["", *self.header[1:]]
        for _, cells in self.blocks():
            for batch in cells.to_batches(max(1, 100_000 // len(self.header))):
                yield from map(list, zip(*(c.to_pylist() for c in batch.columns), strict=True))

    def _explained(self, record: RaggedRecord, is_first_block: bool, data: bytes) -> ValueError:
        remedy = "Put quotation marks around a value that holds the separator, or mend the line."
        before, _, after = data.partition(record.text.encode())
        if is_first_block and len(before.splitlines()) < 20 and record.n_fields > len(self.header):
            above = self.text.read(0, min(self.start + len(before), 2**20)).splitlines()
            remedy = f"If it is the header, pass skip_rows={len(above)}. If not: {remedy.lower()}"
        elif len(rest := after.rstrip().splitlines()) < 5:
            remedy += f" If the table ends above it, pass skip_footer={max(1, len(rest))}."
        return ValueError(
            f"In {self.file}, the line {record.text[:80]!r} has {record.n_fields:,} fields with "
            f"separator={self.dialect.separator!r}, but the header {list(self.header[:8])} has "
            f"{len(self.header):,}. {remedy}"
        )


@dataclass(frozen=True)
class TextReader:
    """Reads the columns of any block."""

    layout: _Layout
    options: TextOptions
    schema: pa.Schema
    index: tuple[str, ...]
    positions: dict[str, int]
    # The columns that are an error to read as values, with the reasons.
    problems: dict[str, str]

    def read(self, block: Block, names: Sequence[str], text: frozenset[str]) -> list[pa.Array]:
        """Return the values of these columns, reading those in `text` as text."""
        for name in names:
            if name in self.problems and name not in text:
                with _naming_open_table():
                    raise ValueError(f"{self.layout.file}: {self.problems[name]}")
        kinds = [TEXT if name in text else self.schema.field(name).type for name in names]
        return [
            convert(values_of(cells, self.options), kind, self.options)
            for cells, kind in zip(self._cells(block, names), kinds, strict=True)
        ]

    def exact(self, block: Block, names: Sequence[str], text: frozenset[str]) -> list[pa.Array]:
        """Return numbers and booleans as such, and all else and `text` just as it is written."""
        columns = []
        for name, cells in zip(names, self._cells(block, names), strict=True):
            kind = self.schema.field(name).type
            if name in text or kind == TEXT or pa.types.is_timestamp(kind):
                columns.append(pc.if_else(pc.equal(cells, ""), None, cells).cast(TEXT))
            else:
                columns.append(convert(values_of(cells, self.options), kind, self.options))
        return columns

    def _cells(self, block: Block, names: Sequence[str]) -> list[pa.Array]:
        if not names:
            return []
        layout, wanted = self.layout, [self.positions[name] for name in names]
        data, width = layout.text.read(block.start, block.size), len(layout.header)
        if block.has_empty_rows:
            cells = _without_empty_rows(layout.dialect.cells(data, width)).select(wanted)
        else:
            cells = layout.dialect.cells(data, width, wanted)
        return [column.combine_chunks() for column in cells.columns]


@contextmanager
def _naming_open_table() -> Iterator[None]:
    """Tell a user who passed a path as X where the keywords in an error belong."""
    try:
        yield
    except ValueError as error:
        error.add_note("Keywords for a text file go to open_table, whose result serves as X.")
        raise


@_naming_open_table()
def open_text(file: Snapshot, options: TextOptions) -> tuple[TextReader, list[Block]]:
    """Read the file once, to find its blocks and the type of each column."""
    layout = _layout(file, options)
    surveys, blocks, n_rows = [Survey(options) for _ in layout.header], [], 0
    last = None
    for block, cells in layout.blocks():
        for survey, column in zip(surveys, cells.columns, strict=True):
            survey.add(column.combine_chunks(), n_rows)
        blocks.append(block)
        n_rows, last = n_rows + block.n_rows, cells if block.n_rows else last
    if last is not None and options.skip_footer is None:
        _refuse_totals(file, last)
    positions = _positions(file, layout.header, surveys)
    named = {name: surveys[position] for name, position in positions.items()}
    schema = pa.schema([pa.field(name, s.kind, nullable=s.has_gaps) for name, s in named.items()])
    # pandas and R write the labels of the rows in a first column without a name.
    index = tuple(name for name, i in positions.items() if i == 0 and not layout.header[0])
    problems = {n: found for n, s in named.items() if n not in index and (found := s.problem(n))}
    reader = TextReader(layout, options, schema, index, positions, problems)
    return reader, [block for block in blocks if block.n_rows] or blocks[:1]


def _layout(file: Snapshot, options: TextOptions) -> _Layout:
    text = Content(file, None if options.is_utf8 else options.encoding)
    start = records.start_of_table(text, options.skip_rows)
    if not (head := text.read(start, 2**12)):
        raise ValueError(f"{file} is empty: it has no header and no rows.")
    _require_utf8(file, head.rstrip(bytes(range(128, 256))))
    plain = Dialect(
        options.separator or (";" if "," in (options.decimal, options.thousands) else ",")
    )
    dialect = records.sniff(text, start, options.separator) or plain
    record = records.first_record(text, dialect, start)
    _require_utf8(file, record)
    header, body = _names(dialect.fields(record)), start + len(record)
    if options.header is False:
        header, body = tuple(map(str, range(len(header)))), start
    elif _has_row_labels(dialect, record, records.first_record(text, dialect, body)):
        header = ("", *header)
    layout = _Layout(file, text, dialect, body, header, options.skip_footer or 0)
    if options.samples_in_columns:
        turned, dialect = Transposed(layout), Dialect()
        record = records.first_record(turned, dialect, 0)
        return _Layout(file, turned, dialect, len(record), _names(dialect.fields(record)), 0)
    if options.header is None:
        _require_names(file, header, options)
    return layout


def _names(fields: list[str]) -> tuple[str, ...]:
    return tuple(unicodedata.normalize("NFC", field.strip()) for field in fields)


def _has_row_labels(dialect: Dialect, header: bytes, row: bytes) -> bool:
    """Whether the first row begins with a label that has no name in the header, as from R."""
    if not row.strip():
        return False
    width, fields = (
        len(dialect.fields(header)),
        dialect.fields(row.decode(errors="replace").encode()),
    )
    is_label = width > 1 and (row[:1] == b'"' if header[:1] == b'"' else row[:1].isalpha())
    # Below a title, the longer line would be the header, which has no numbers.
    has_numbers = any(re.fullmatch(r"-?[\d.]+", field) for field in fields[1:])
    return len(fields) == width + 1 and is_label and has_numbers and bool(fields[-1].strip())


def _require_names(file: Snapshot, header: tuple[str, ...], options: TextOptions) -> None:
    """Refuse a first line of numbers, unless they count the columns as pandas does."""
    counts_up = header == tuple(map(str, range(len(header))))
    if not counts_up and type_of(pa.array(header), options) in (pa.int64(), pa.float64()):
        raise ValueError(
            f"The first line of {file} holds only numbers: {list(header[:8])}. Pass header=False "
            "if it is a row, or header=True if these are the names of the columns."
        )


def _positions(file: Snapshot, header: tuple[str, ...], surveys: list[Survey]) -> dict[str, int]:
    """Return where each column stands. One with neither a name nor a value is left out."""
    kept = [i for i, name in enumerate(header) if name or not surveys[i].is_empty]
    names = [header[i] or (f"column {i + 1}" if i or "index" in header else "index") for i in kept]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"{file} has several columns named {repeated[:10]}. Rename them or, if the real "
            "header is further down, pass over the lines above it, as with skip_rows=1."
        )
    return dict(zip(names, kept, strict=True))


def _without_empty_rows(cells: pa.Table) -> pa.Table:
    def narrowed(empty: pa.Array, column: pa.Array) -> pa.Array:
        if not pc.any(empty).as_py():
            return empty
        return pc.and_(empty, pc.equal(pc.utf8_trim_whitespace(column), ""))

    empty = reduce(narrowed, cells.columns, pa.repeat(True, len(cells)))
    return cells.filter(pc.invert(empty)) if pc.any(empty).as_py() else cells


def _require_utf8(file: Snapshot, data: bytes) -> None:
    try:
        data.decode()
    except UnicodeDecodeError as error:
        near = data[max(0, error.start - 20) : error.end + 20]
        raise ValueError(
            f"{file} is not UTF-8 text, near {near!r}. Name its encoding, as with "
            "encoding='cp1252' or encoding='utf-16'."
        ) from None


def _refuse_totals(file: Snapshot, cells: pa.Table) -> None:
    """Refuse a last row that a spreadsheet has summed up."""
    labels = ((column, column[-1].as_py().strip()) for column in cells.columns)
    column, label = next((column, label) for column, label in labels if label)
    if _TOTALS.fullmatch(label) and pc.index(column, column[-1]).as_py() == len(column) - 1:
        raise ValueError(
            f"The last row of {file} begins with {label!r}, like a row of totals. Pass "
            "skip_footer=1 to leave it out, or skip_footer=0 if it is a sample."
        )
