"""Open a CSV file, a TSV file or a sheet: find its layout, its blocks and its column formats.

`read_table` calls `open_text`. That usually scans the file once. It scans again to leave out a row
of totals, to try another way of quoting, or to try the keywords with which a model was fitted.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from dask_rff.inputs.delimited.content import FileText, TransposedText
from dask_rff.inputs.delimited.inference import infer_columns
from dask_rff.inputs.delimited.layout import Layout, find_layout
from dask_rff.inputs.delimited.options import TableFormat, TextOptions
from dask_rff.inputs.delimited.reader import KEYWORDS_NOTE, TextReader
from dask_rff.inputs.delimited.records import Quoting
from dask_rff.inputs.delimited.scan import BadLineError, Block, scan
from dask_rff.inputs.delimited.total_rows import check_total_rows, count_rows_above_total
from dask_rff.inputs.delimited.workbook import SheetText, is_workbook
from dask_rff.inputs.names import match_names
from dask_rff.storage.files import Snapshot
from dask_rff.utils.warning import warn

# A new file gets these keywords of a fit only if it cannot be opened without them, one group after
# the other. `skip_footer` comes last, since it would drop rows from a file without a footer.
_FALLBACK_KEYWORDS = (
    ("separator", "skip_rows", "header", "encoding", "samples_in_columns", "quoted", "sheet"),
    ("skip_footer",),
)
# The number of cells that become Python strings at once, for transposing. A heuristic.
_CELLS_PER_BATCH = 100_000


def open_text(
    file: Snapshot, options: TextOptions, fitted_format: TableFormat, fitted_names: Collection[str]
) -> tuple[TextReader, list[Block]]:
    """Return the reader of a file, and the blocks that it can read.

    `fitted_format` is how a model's training file was read, and `fitted_names` are the columns that
    the model uses. Both are empty if there is no fitted model.
    """
    options = replace(options, missing=(*options.missing, *fitted_format.options.missing))
    fallbacks = _fallback_options(options, fitted_format.options)
    if fallbacks:
        for attempt in (options, *fallbacks):
            with suppress(ValueError):
                return _open_in_any_quoting(file, attempt, fitted_format, fitted_names)
    # If every attempt has failed, the error to report is that under the user's own keywords. The
    # model's columns are not required here, since the caller has a better message for their lack.
    try:
        return _open_in_any_quoting(file, options, fitted_format, fitted_names=())
    except ValueError as error:
        error.add_note(KEYWORDS_NOTE)
        raise


def _fallback_options(options: TextOptions, fitted_options: TextOptions) -> list[TextOptions]:
    """Return the user's options with more and more of the fit's keywords, in the order to try."""
    borrowable = set(fitted_options.given_keywords) - set(options.given_keywords)
    fallbacks = []
    for group in _FALLBACK_KEYWORDS:
        borrowed = {name: getattr(fitted_options, name) for name in group if name in borrowable}
        if borrowed:
            options = replace(options, **borrowed)
            fallbacks.append(options)
    return fallbacks


def _open_in_any_quoting(
    file: Snapshot, options: TextOptions, fitted_format: TableFormat, fitted_names: Collection[str]
) -> tuple[TextReader, list[Block]]:
    """Open the file with standard quoting, and start again if a bad line suggests another kind.

    Only the whole file shows how it quotes. If every kind fails, the one that got furthest is the
    likeliest, so its error is raised.
    """
    standard_quoting: Quoting = "none" if options.quoted is False else "doubled"
    try:
        return _open(file, options, standard_quoting, fitted_format, fitted_names)
    except BadLineError as error:
        errors = [error]
    for quoting in errors[0].other_quotings:
        try:
            return _open(file, options, quoting, fitted_format, fitted_names)
        except BadLineError as error:
            errors.append(error)
    raise max(errors, key=lambda error: error.line_number)


def _open(
    file: Snapshot,
    options: TextOptions,
    quoting: Quoting,
    fitted_format: TableFormat,
    fitted_names: Collection[str],
) -> tuple[TextReader, list[Block]]:
    """Open the file with exactly these keywords and this quoting."""
    stored_layout = _find_stored_layout(file, options, quoting)
    layout = _transpose(file, stored_layout) if options.samples_in_columns else stored_layout
    if fitted_names and not match_names(fitted_names, layout.header):
        raise ValueError(f"{file} has none of the model's columns.")

    # The separator is kept as evidence of the decimal mark, and a single column shows none.
    separator = stored_layout.dialect.separator if len(stored_layout.header) > 1 else None
    table_format = TableFormat(options, separator)
    table = infer_columns(layout, table_format, fitted_format)

    if options.skip_footer != 0:
        if check_total_rows(table.reader, table.blocks, may_drop=options.skip_footer is None):
            # The row may have changed the types of columns, so they are inferred again.
            n_rows = count_rows_above_total(table.reader, table.blocks)
            table = infer_columns(layout, table_format, fitted_format, max_rows=n_rows)
        if table.labelled_total_row is not None:
            warn(
                f"Row {table.labelled_total_row + 1:,} of {file} is named like a row of totals, "
                "and is read as a sample. If it is no sample, delete it. If it is one, pass "
                "skip_footer=0."
            )
    if stored_layout.units_line:
        warn(
            f"The line {stored_layout.units_line[:80]!r} below the header of {file} seems to give "
            "units, and is left out. If it is a row, pass header=True."
        )
    return table.reader, table.blocks


def _find_stored_layout(file: Snapshot, options: TextOptions, quoting: Quoting) -> Layout:
    """Find the table in a text file, or in the CSV text that is made of a workbook's sheet."""
    if is_workbook(file.location):
        sheet_options = replace(options, separator=",", quoted=True)
        return find_layout(SheetText(file, options.sheet), sheet_options, "doubled")
    if options.sheet is not None:
        raise ValueError(f"sheet is for workbooks, and {file} is not named as one.")
    return find_layout(FileText.of(file, options.encoding), options, quoting)


def _transpose(file: Snapshot, stored_layout: Layout) -> Layout:
    """Return the layout of a table's transpose, which is plain CSV with nothing to infer."""
    text = TransposedText(file, _StoredRecords(stored_layout))
    options = TextOptions(separator=",", skip_footer=0, header=True, quoted=True)
    return find_layout(text, options, "doubled")


@dataclass(frozen=True)
class _StoredRecords:
    """Yields the header and every row of a table, for `TransposedText`.

    This is a class and not a closure, so that it can be pickled and compared as a cache's key.
    """

    layout: Layout

    def __call__(self) -> Iterator[Sequence[str | None]]:
        # Without a name in the corner, the ids of the samples become the index of the transpose.
        yield ["", *self.layout.header[1:]]
        for _, cells in scan(self.layout):
            rows_per_batch = max(1, _CELLS_PER_BATCH // cells.num_columns)
            for batch in cells.to_batches(rows_per_batch):
                yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
