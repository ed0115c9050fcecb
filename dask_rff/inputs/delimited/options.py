"""The user's keywords for a text file, and the record of how a table was read.

`open_table` and the command line build the `TextOptions`. A fitted model saves the `TableFormat`
of its training file, so that new files are read in the same way.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Self

from dask_rff.inputs.grammar.column_format import CellOptions, ColumnFormat
from dask_rff.utils import arguments
from dask_rff.utils.saved import saved_as


@saved_as(
    "text_options",
    "separator decimal thousands missing date_format skip_rows skip_footer header encoding "
    "samples_in_columns quoted sheet",
)
@dataclass(frozen=True)
class TextOptions:
    """The keywords of `open_table` for CSV, TSV and workbooks. None means "infer it"."""

    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    missing: tuple[str, ...] = ()
    date_format: str | None = None
    skip_rows: int | None = None
    skip_footer: int | None = None
    header: bool | None = None
    encoding: str | None = None
    samples_in_columns: bool = False
    quoted: bool | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        # Arrow's parser takes a separator of one byte.
        _check_mark("separator", self.separator, must_be_ascii=True)
        _check_mark("decimal", self.decimal, must_be_ascii=False)
        _check_mark("thousands", self.thousands, must_be_ascii=False)
        if self.decimal and self.decimal == self.thousands:
            raise ValueError(f"thousands={self.thousands!r} is the decimal mark too. Give another.")
        arguments.integer("skip_rows", self.skip_rows or 0, 0)
        arguments.integer("skip_footer", self.skip_footer or 0, 0)
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"encoding={self.encoding!r} is not a known encoding.") from None

    @property
    def cell_options(self) -> CellOptions:
        """The keywords that concern single cells, as opposed to the layout of the file."""
        return CellOptions(self.decimal, self.thousands, self.missing, self.date_format)

    @property
    def given_keywords(self) -> list[str]:
        """The names of the keywords that differ from their defaults."""
        return [
            keyword.name
            for keyword in fields(self)
            if getattr(self, keyword.name) != keyword.default
        ]


@saved_as("reading", "options separator spellings", spellings="column_formats")
@dataclass(frozen=True, eq=False)
class TableFormat:
    """How a table was read. A model keeps this, to resolve what is ambiguous in a new file."""

    options: TextOptions = field(default_factory=TextOptions)
    # The separator that the file had, whether given or inferred. None if it had a single column,
    # or was not a text file.
    separator: str | None = None
    # The format in which each column is written, by the column's name.
    column_formats: dict[str, ColumnFormat] = field(default_factory=dict)

    def __dask_tokenize__(self) -> str:
        # Dask's own walk over the formats of 20,000 columns would take seconds.
        return repr(self)

    @classmethod
    def with_text(cls, names: Iterable[object]) -> Self:
        """Return the format in which these columns are text, even if they look like numbers."""
        return cls(column_formats={str(name): ColumnFormat("text") for name in names})


def _check_mark(keyword: str, mark: object, *, must_be_ascii: bool) -> None:
    """Raise unless a separator, decimal mark or thousands mark is None or a usable character."""
    if mark is None:
        return
    if isinstance(mark, str) and len(mark) == 1:
        is_reserved = mark.isalnum() or mark in '"\r\n'
        if not is_reserved and (mark.isascii() or not must_be_ascii):
            return
    raise ValueError(
        f"{keyword}={mark!r} must be one character, and no letter, digit, quotation mark or line "
        "end."
    )
