"""What a user can say about a text file that the file itself leaves open."""

import codecs
from dataclasses import dataclass

from dask_rff.utils import arguments

MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N")


@dataclass(frozen=True)
class TextOptions:
    """The keywords of `open_table` that are for CSV and TSV alone."""

    separator: str | None = None
    decimal: str = "."
    thousands: str | None = None
    missing: tuple[str, ...] = MISSING
    date_format: str | None = None
    skip_rows: int = 0
    skip_footer: int | None = None
    header: bool | None = None
    encoding: str = "utf-8"
    samples_in_columns: bool = False

    def __post_init__(self) -> None:
        for name in ("separator", "decimal", "thousands"):
            mark = getattr(self, name)
            if mark is not None and not _is_mark(mark, must_be_ascii=name == "separator"):
                raise ValueError(
                    f"{name}={mark!r} must be one character, and no letter, digit, quotation mark "
                    "or line end."
                )
        if self.decimal == self.thousands:
            raise ValueError(
                f"thousands={self.thousands!r} is the decimal mark too. Give another, as with "
                f"decimal={'.' if self.decimal == ',' else ','!r}."
            )
        for name in ("skip_rows", "skip_footer"):
            arguments.integer(name, getattr(self, name) or 0, 0)
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(f"encoding={self.encoding!r} is not a known encoding.") from None

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.encoding).name in ("utf-8", "utf-8-sig")


def _is_mark(mark: object, must_be_ascii: bool) -> bool:
    if not isinstance(mark, str) or len(mark) != 1 or mark.isalnum() or mark in '"\r\n':
        return False
    return mark.isascii() or not must_be_ascii
