"""What a user can say about a text file that the file itself leaves open."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Self

from dask_rff.inputs.grammar.spelling import Grammar, Spelling
from dask_rff.utils import arguments
from dask_rff.utils.saved import saved_as


@saved_as(
    "text_options",
    "separator decimal thousands missing date_format skip_rows skip_footer header encoding "
    "samples_in_columns quoted sheet",
)
@dataclass(frozen=True)
class TextOptions:
    """The keywords of `open_table` that are for CSV, TSV and workbooks alone."""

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
        for name in ("separator", "decimal", "thousands"):
            mark = getattr(self, name)
            if mark is not None and not _is_mark(mark, must_be_ascii=name == "separator"):
                raise ValueError(
                    f"{name}={mark!r} must be one character, and no letter, digit, quotation mark "
                    "or line end."
                )
        if self.decimal and self.decimal == self.thousands:
            raise ValueError(f"thousands={self.thousands!r} is the decimal mark too. Give another.")
        for name in ("skip_rows", "skip_footer"):
            arguments.integer(name, getattr(self, name) or 0, 0)
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"encoding={self.encoding!r} is not a known encoding.") from None

    @property
    def grammar(self) -> Grammar:
        return Grammar(self.decimal, self.thousands, self.missing, self.date_format)

    @property
    def given(self) -> list[str]:
        return [key.name for key in fields(self) if getattr(self, key.name) != key.default]


@saved_as("reading", "options separator spellings")
@dataclass(frozen=True, eq=False)
class Reading:
    """How a table was read. A model keeps this, to settle what a new file leaves open."""

    options: TextOptions = field(default_factory=TextOptions)
    # The separator that the file had, whether it was given or found.
    separator: str | None = None
    spellings: dict[str, Spelling] = field(default_factory=dict)

    def __dask_tokenize__(self) -> str:
        # Dask's own walk over the spellings of 20,000 columns would take seconds.
        return repr(self)

    @classmethod
    def with_text(cls, names: Iterable[object]) -> Self:
        """Return the reading in which these columns are text, even if they look like numbers."""
        return cls(spellings={str(name): Spelling("text") for name in names})


def _is_mark(mark: object, must_be_ascii: bool) -> bool:
    if not isinstance(mark, str) or len(mark) != 1 or mark.isalnum() or mark in '"\r\n':
        return False
    return mark.isascii() or not must_be_ascii
