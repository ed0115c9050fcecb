"""Strip what follows the last row of a CSV file: empty rows, notes, or `skip_footer` lines.

`scan.py` calls this on the raw bytes of the last block. With `skip_footer=0` every record is kept.
A row of totals is found later, from its values, by `total_rows.py`.
"""

import re

from dask_rff.inputs.delimited.layout import Layout

# The most text that a footer may hold, apart from empty rows. A heuristic.
MAX_FOOTER_BYTES = 2**16
# Ctrl-Z, with which DOS programs end a file.
_END_OF_FILE = b"\x1a"
# The start of a line that comments on the table.
_NOTE = re.compile(
    rb'"?('
    rb"```"  # the end of a Markdown block
    rb"|[#*]+\s*[a-z ]"  # a comment or a footnote
    rb"|\(\d+ rows?\b"  # a database client's count
    rb"|(sources?|notes?|exported|generated)\b[^:,;\t]{0,20}:"
    rb")",
    re.IGNORECASE,
)


def strip_footer(data: bytes, layout: Layout) -> bytes:
    """Return the last lines of a text without their footer, ending in one line break."""
    data = data.rstrip(b"\r\n" + _END_OF_FILE)
    n_skipped = layout.options.skip_footer
    if n_skipped is None:
        data = _strip_notes(strip_empty_rows(data, layout), layout)
    elif n_skipped > 0:
        lines = data.rstrip().splitlines(keepends=True)
        data = strip_empty_rows(b"".join(lines[:-n_skipped]), layout)
    return data + b"\n"


def strip_empty_rows(data: bytes, layout: Layout) -> bytes:
    """Return the text up to the end of its last line that holds more than separators and spaces."""
    content_end = len(data.rstrip(_bytes_of_empty_rows(layout)))
    if content_end == 0:
        return b""
    # The separators at the end of that line delimit empty fields, and must stay.
    line_break = re.compile(rb"[\r\n]").search(data, content_end)
    return data[: line_break.start()] if line_break else data


def only_footer_follows(layout: Layout, offset: int) -> bool:
    """Whether the table has no row after this offset.

    A spreadsheet may write a million empty rows below a table, so this reads on past any of those.
    """
    if layout.options.skip_footer == 0:
        return False
    while True:
        data = layout.text.read(offset, MAX_FOOTER_BYTES)
        content = data.lstrip(_bytes_of_empty_rows(layout))
        offset += len(data) - len(content)
        if content or len(data) < MAX_FOOTER_BYTES:
            break
    # This may begin within a line, so it serves only to see whether anything is left.
    tail = layout.text.read(offset, MAX_FOOTER_BYTES)
    return len(tail) < MAX_FOOTER_BYTES and not strip_footer(tail, layout).strip()


def _strip_notes(data: bytes, layout: Layout) -> bytes:
    """Remove last lines that are notes, and the empty rows between them."""
    if len(layout.header) <= 1:
        # In a table of one column, a note cannot be told from a value.
        return data
    separator = layout.dialect.separator.encode()
    single_cell = rb'"[^"]*"|[^"%s]*' % re.escape(separator)
    while data:
        last_line = data[1 + max(data.rfind(b"\n"), data.rfind(b"\r")) :]
        content = last_line.rstrip(b" " + separator)
        if not (re.fullmatch(single_cell, content) and _NOTE.match(content)):
            break
        data = strip_empty_rows(data[: -len(last_line)], layout)
    return data


def _bytes_of_empty_rows(layout: Layout) -> bytes:
    return b" \r\n" + _END_OF_FILE + layout.dialect.separator.encode()
