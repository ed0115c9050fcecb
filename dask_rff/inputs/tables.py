"""Parquet, CSV and TSV files as lazy tables."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol, Self

import dask
import pandas as pd
import pyarrow as pa

from dask_rff.inputs.delimited.cells import TEXT
from dask_rff.inputs.delimited.content import DECOMPRESSORS
from dask_rff.inputs.delimited.options import MISSING, TextOptions
from dask_rff.inputs.delimited.reader import open_text
from dask_rff.inputs.parquet import has_parquet_name, open_parquet, parquet_files
from dask_rff.storage.files import Snapshot
from dask_rff.storage.location import Location

_TEXT_NAME = re.compile(rf"\.(csv|tsv|tab|txt)({'|'.join(map(re.escape, DECOMPRESSORS))})?$", re.I)
# pandas and Dask store an index that has no name under these.
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


def open_table(
    path: Any,
    *,
    text: Iterable[str] = (),
    separator: str | None = None,
    decimal: str = ".",
    thousands: str | None = None,
    missing: Iterable[str] = (),
    date_format: str | None = None,
    skip_rows: int = 0,
    skip_footer: int | None = None,
    header: bool | None = None,
    encoding: str = "utf-8",
    samples_in_columns: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> Any:
    """Open a Parquet file or folder, or a CSV or TSV file, as a lazy table.

    Opening Parquet reads only the footers. Opening a text file reads it once, in flat memory, so
    that the type of each column is that of all its rows. A column that holds mostly numbers or
    dates, but not only those, raises an error when it is read, and never turns into text.

    Parameters
    ----------
    path : path or URL
        It is never taken for a pattern. A text file's name ends in .csv, .tsv, .tab or .txt, and
        then perhaps in .gz, .bz2, .xz, .zst, .lz4 or .zip.
    text : list of str
        Columns to read as text, exactly as they are written, such as ids and codes.
    separator : str, optional
        The character between fields. By default DuckDB finds it. This keyword and the following
        ones, up to `samples_in_columns`, are for text files.
    decimal, thousands : str
        The decimal mark, and the mark between groups of digits if there is one.
    missing : list of str
        What stands for a missing value, besides an empty cell and the usual marks: NA, N/A, n/a,
        #N/A, <NA>, NaN, nan, NULL, null and \\\\N.
    date_format : str, optional
        How dates are written, such as "%d/%m/%Y". Those in ISO 8601 need none.
    skip_rows, skip_footer : int
        The number of lines to pass over above the header, and at the end. Unless `skip_footer` is
        given, a last row that begins with "Total" is an error.
    header : bool, optional
        Whether the first line names the columns. If not, they are named "0", "1" and so on. By
        default it does, and a first line of numbers is an error.
    encoding : str
        The name of the text's encoding, such as "cp1252".
    samples_in_columns : bool
        Whether the file has a column for each sample. Its first column then names the features.
    storage_options : dict, optional
        For the URL's fsspec file system, such as credentials or an endpoint.

    Returns
    -------
    dask.dataframe.DataFrame
        Its column labels are text. Its index is the one that was stored with the table, or else
        the number of each row.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from dask_rff import open_table
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "rents.csv")
    ...     _ = path.write_text("postcode;rent\\n01067;7,5\\n80331;n/a\\n")
    ...     open_table(path, decimal=",").compute()
      postcode  rent
    0    01067   7.5
    1    80331   NaN
    """
    options = TextOptions(
        separator,
        decimal,
        thousands,
        (*MISSING, *_listed(missing)),
        date_format,
        skip_rows,
        skip_footer,
        header,
        encoding,
        samples_in_columns,
    )
    table = read_table(Location.of(path, storage_options), options)
    return table.with_text(_listed(text)).frame()


def _listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, names))


def _folded(name: str) -> str:
    """Return a name in lower case, without the single quotes that some headers put around it."""
    return re.sub(r"^'(.*)'$", r"\1", name.casefold())


def is_table(location: Location) -> bool:
    """Whether `open_table` is the way to open this place, as opposed to `open_array`."""
    if location.store is not None:
        return False
    is_named = is_text_file(location) or has_parquet_name(location.file_name)
    # A web server cannot be listed, and may answer any address that has a query.
    if location.is_on_web:
        return is_named
    files, path = location.files()
    if not (location.is_local and files.isfile(path)) and location.attributes() is not None:
        return False
    return is_named or any(parquet_files(location))


def is_text_file(location: Location) -> bool:
    return bool(_TEXT_NAME.search(location.file_name))


def read_table(location: Location, options: TextOptions | None = None) -> "Table":
    """Find the columns and the parts of the table at this place."""
    options = options or TextOptions()
    files, path = location.files()
    if is_text_file(location):
        if not location.is_on_web and files.isdir(path):
            raise ValueError(f"{location} is a folder. Join its files, or save it as Parquet.")
        return Table(location, *open_text(Snapshot.of(location), options))
    if given := [key for key, value in vars(options).items() if value != getattr(TextOptions, key)]:
        raise ValueError(f"{given} are for CSV and TSV files, and {location} is not named as one.")
    return Table(location, *open_parquet(location))


class Reader(Protocol):
    """What a format provides. A field of its schema is nullable if the column may have gaps."""

    @property
    def schema(self) -> pa.Schema: ...

    @property
    def index(self) -> tuple[str, ...]:
        """The columns that label the rows, which are no features unless they are asked for."""

    def read(self, part: Any, names: Sequence[str], text: frozenset[str]) -> list[pa.Array]: ...

    def exact(self, part: Any, names: Sequence[str], text: frozenset[str]) -> list[pa.Array]: ...


@dataclass(frozen=True, eq=False)
class Table:
    """A table that is open, and how it is to be read."""

    location: Location
    reader: Reader
    parts: Sequence[Any]
    # The columns that are read as text: with missing marks understood, or exactly as written.
    text: frozenset[str] = frozenset()
    verbatim: frozenset[str] = frozenset()
    # A row that lacks a value in one of these columns is left out.
    required: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        """The names of all the columns, including the levels of the index."""
        return self.reader.schema.names

    @property
    def columns(self) -> list[str]:
        return [name for name in self.names if name not in self.reader.index]

    @property
    def files(self) -> list[str]:
        """The addresses of the files, in the order of their rows."""
        places = (getattr(part, "file", self.location) for part in self.parts)
        return list(dict.fromkeys(place.address for place in places))

    def spelling(self, name: str) -> str:
        """Return the name of the one column that differs from `name` at most in case or quotes."""
        found = self._by_folded_name.get(_folded(name), [])
        return found[0] if len(found) == 1 else name

    def resolve(self, names: Iterable[str]) -> list[str]:
        """Return the table's own spelling of these names, all of which it must have."""
        found = list(map(self.spelling, names))
        if absent := sorted(set(found) - set(self.names)):
            raise ValueError(f"{self.location} has no column {absent[:50]}. {self.listing()}")
        return found

    def listing(self) -> str:
        """Return sentences for an error, which tell the columns that there are."""
        advice = (
            " If that is not its header, pass over the lines above the header, as with "
            "skip_rows=1, or name the separator, as with separator=';'."
        )
        return f"It has {self.names[:50]}." + advice * is_text_file(self.location)

    @cached_property
    def _by_folded_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.names:
            found.setdefault(_folded(name), []).append(name)
        return found

    def with_text(self, names: Iterable[str]) -> Self:
        """Return the table with these columns as text, exactly as they are written."""
        return replace(self, verbatim=self.verbatim.union(self.resolve(names)))

    def expecting_text(self, names: Iterable[str]) -> Self:
        """Return the table with any of these columns as text, though it may look like numbers.

        Only a text file leaves that open, so the columns of Parquet keep their types.
        """
        return (
            replace(self, text=frozenset(map(self.spelling, names)))
            if is_text_file(self.location)
            else self
        )

    def dropna(self, names: Iterable[str]) -> Self:
        return replace(self, required=tuple(names))

    def frame(self, names: Sequence[str] | None = None) -> Any:
        """Return these columns as a Dask DataFrame, or else all of them, with the stored index."""
        index = [n for n in self.reader.index if names is None and not _UNNAMED_INDEX.fullmatch(n)]
        columns = self.columns if names is None else list(names)
        read = _ReadFrame(replace(self, parts=()), tuple(index))
        starts = list(accumulate((part.n_rows for part in self.parts[:-1]), initial=0))
        # A process that opens no table is spared this import's memory.
        import dask.dataframe as dd

        # Dask would otherwise turn decimals and lists into text.
        with dask.config.set({"dataframe.convert-string": False}):
            meta = read(None, 0, columns)
            return dd.from_map(
                read, self.parts, starts, meta=meta, label="read-table", enforce_metadata=False
            )

    def exact(self, part: Any, names: Sequence[str], *, for_text: bool = False) -> pa.Table:
        """Return these columns of a part, with the values that the file holds.

        On their way from one text file to another, fractions keep their digits: 1.10 is not 1.1.
        """
        text = self.verbatim
        if for_text and is_text_file(self.location):
            text |= {name for name in names if self.reader.schema.field(name).type != pa.int64()}
        found = pa.table(self.reader.exact(part, names, text), names=list(names))
        if not self.required:
            return found
        return found.filter(self.values(part, self.required).notna().all(axis=1).to_numpy())

    def values(self, part: Any, names: Sequence[str]) -> pd.DataFrame:
        """Return these columns of every row of a part; of no rows, if the part is None."""
        schema, text = self.reader.schema, self.text | self.verbatim
        fields = {
            name: pa.field(name, TEXT) if name in text else schema.field(name) for name in names
        }
        if part is None:
            found = {name: pa.nulls(0, field.type) for name, field in fields.items()}
        else:
            found = {}
            for read, wanted in (
                (self.reader.read, [name for name in fields if name not in self.verbatim]),
                (self.reader.exact, [name for name in fields if name in self.verbatim]),
            ):
                found |= zip(wanted, read(part, wanted, text) if wanted else [], strict=True)
        columns = {name: _to_pandas(found[name], field) for name, field in fields.items()}
        return pd.DataFrame(columns, pd.RangeIndex(part.n_rows if part else 0), copy=False)


@dataclass(frozen=True)
class _ReadFrame:
    """The task that reads one partition. Dask passes it only the `columns` that are needed."""

    table: Table
    index: tuple[str, ...]

    def __call__(self, part: Any, first_row: int, columns: list[str]) -> pd.DataFrame:
        required = list(self.table.required)
        frame = self.table.values(part, [*self.index, *columns, *required])
        frame.index += first_row
        frame = frame.dropna(subset=required) if required else frame
        return (frame.set_index(list(self.index)) if self.index else frame)[columns]


def _to_pandas(values: pa.Array, field: pa.Field) -> Any:
    """Return a pandas array whose type depends on the field alone, and not on these rows."""
    kind, types = field.type, pa.types
    if types.is_null(kind):
        return values.cast(pa.float64()).to_pandas().array
    if types.is_integer(kind) or types.is_boolean(kind):
        plain = pd.Series(dtype=kind.to_pandas_dtype())
        dtype = plain.convert_dtypes().dtype if field.nullable else None
    elif kind == TEXT:
        dtype = pd.StringDtype("pyarrow")
    elif types.is_floating(kind) or (types.is_temporal(kind) and not types.is_time(kind)):
        dtype = None
    else:
        dtype = pd.ArrowDtype(kind)
    return values.to_pandas(date_as_object=False, types_mapper=lambda _: dtype).array
