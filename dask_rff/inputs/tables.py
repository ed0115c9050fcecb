"""Files in any of the formats of tables, as lazy tables."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any, Self

import dask
import pandas as pd
import pyarrow as pa

from dask_rff.inputs.delimited.content import DECOMPRESSORS
from dask_rff.inputs.delimited.options import Reading, TextOptions
from dask_rff.inputs.delimited.reader import TextReader, open_text
from dask_rff.inputs.delimited.workbook import is_workbook
from dask_rff.inputs.feather import open_feather
from dask_rff.inputs.folders import has_parquet_name, parquet_files
from dask_rff.inputs.grammar.spelling import Spelling
from dask_rff.inputs.json_lines import open_json_lines
from dask_rff.inputs.names import own_names
from dask_rff.inputs.parquet import open_parquet
from dask_rff.inputs.raw import TEXT, decoded
from dask_rff.inputs.typed import UNNAMED_INDEX, TypedReader
from dask_rff.storage.files import Snapshot
from dask_rff.storage.location import Location

_PACKED = f"({'|'.join(map(re.escape, DECOMPRESSORS))})?"
_TEXT_NAME = re.compile(rf"\.(csv|tsv|tab|txt){_PACKED}$", re.I)
_JSON_LINES_NAME = re.compile(rf"\.(jsonl|ndjson){_PACKED}$", re.I)
_FEATHER_NAME = re.compile(r"\.(feather|arrow|arrows|ipc)$", re.I)


def open_table(
    path: Any,
    *,
    text: Iterable[str] = (),
    separator: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    missing: Iterable[str] = (),
    date_format: str | None = None,
    skip_rows: int | None = None,
    skip_footer: int | None = None,
    header: bool | None = None,
    quoted: bool | None = None,
    encoding: str | None = None,
    samples_in_columns: bool = False,
    sheet: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Any:
    """Open Parquet, Delta, Feather, JSON Lines, CSV, TSV or a workbook as a lazy table.

    Opening Parquet reads only the footers. Opening any other file reads it once, so that the type
    of each column is that of all its rows. Only a workbook is held in memory for that. A file that
    can be read in only one way needs no keyword. Otherwise the error names the line or the cell,
    and the keyword that settles it. A model that is fitted on the result keeps how it was read.

    Parameters
    ----------
    path : path or URL
        It is never taken for a pattern. The name of a text file ends in .csv, .tsv, .tab, .txt,
        .jsonl or .ndjson, and then perhaps in .gz, .bz2, .xz, .zst, .lz4 or .zip. Others end in
        .feather or .arrow, or for a workbook (extra `excel`) in .xlsx, .xlsm, .xlsb, .xls or .ods.
    text : list of str
        Columns to read as text, exactly as they are written, such as ids and codes.
    separator : str, optional
        The character between fields, which is otherwise a comma, semicolon, tab or bar. This
        keyword and the following ones, up to `sheet`, are for CSV, TSV and workbooks.
    decimal, thousands : str, optional
        The decimal mark, and the mark between groups of digits.
    missing : list of str
        More marks for a missing value, in any column. A number also marks others of its value.
    date_format : str, optional
        How dates are written, such as "%d/%m/%Y".
    skip_rows, skip_footer : int, optional
        The number of lines to pass over above the header, and at the end. By default titles, notes
        and a last row of totals are found and left out, and so are empty rows at the end.
    header : bool, optional
        Whether the first line names the columns. If not, they are named "0", "1" and so on. By
        default it does, and a first line that looks like a row is an error.
    quoted : bool, optional
        Whether quotation marks enclose values. If not, they are characters like any others.
    encoding : str, optional
        Such as "cp1252". By default it is UTF-8, or what a byte-order mark says.
    samples_in_columns : bool
        Whether the file has a column for each sample. Its first column then names the features.
    sheet : str, optional
        The name of a workbook's sheet. It is needed if several are visible and hold values.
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
    ...     open_table(path).compute()
      postcode  rent
    0    01067   7.5
    1    80331   NaN
    """
    options = TextOptions(
        separator,
        decimal,
        thousands,
        tuple(_listed(missing)),
        date_format,
        skip_rows,
        skip_footer,
        header,
        encoding,
        samples_in_columns,
        quoted,
        sheet,
    )
    return read_table(Location.of(path, storage_options), options, text=_listed(text)).frame()


def _listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, names))


def is_table(location: Location) -> bool:
    """Whether `open_table` is the way to open this place, as opposed to `open_array`."""
    if location.store is not None:
        return False
    is_named = _is_named_as_one_file(location) or has_parquet_name(location.file_name)
    # A web server cannot be listed, and may answer any address that has a query.
    if location.is_on_web:
        return is_named
    files, path = location.files()
    if not (location.is_local and files.isfile(path)) and location.attributes() is not None:
        return False
    with location.reaching():
        return is_named or any(parquet_files(location))


def is_text_file(location: Location) -> bool:
    """Whether the cells are read as text, as those of CSV, TSV and workbooks are."""
    return bool(_TEXT_NAME.search(location.file_name)) or is_workbook(location)


def _typed_opener(location: Location) -> Callable[[Snapshot], tuple[TypedReader, Any]] | None:
    """Return what opens a file that is named as JSON Lines or as Feather."""
    if _JSON_LINES_NAME.search(location.file_name):
        return open_json_lines
    return open_feather if _FEATHER_NAME.search(location.file_name) else None


def _is_named_as_one_file(location: Location) -> bool:
    return is_text_file(location) or _typed_opener(location) is not None


def read_table(
    location: Location,
    options: TextOptions | None = None,
    known: Reading | None = None,
    names: Collection[str] = (),
    text: Iterable[str] = (),
) -> "Table":
    """Find the columns and the parts of the table at this place, with those in `text` verbatim.

    `known` is how a model's own table was read, and `names` are the columns that the model uses.
    """
    options, known, (files, path) = options or TextOptions(), known or Reading(), location.files()
    if options.given and not is_text_file(location):
        raise ValueError(
            f"{options.given} are for CSV and TSV files and workbooks, and {location} is named as "
            "none of those."
        )
    with location.reaching():
        if not _is_named_as_one_file(location):
            table = Table(location, *open_parquet(location, known, text))
        elif not location.is_on_web and files.isdir(path):
            raise ValueError(f"{location} is a folder. Join its files, or save it as Parquet.")
        elif open_typed := _typed_opener(location):
            table = Table(location, *open_typed(Snapshot.of(location)))
        else:
            table = Table(location, *open_text(Snapshot.of(location), options, known, names))
    return replace(table, verbatim=frozenset(table.resolve(text)))


def reading_of(frame: Any) -> Reading | None:
    """Return how the file was read from which a Dask frame was computed, if it was from one."""
    steps = frame.expr.walk() if dask.is_dask_collection(frame) else ()
    return next((table.reading for table in map(_table_read_by, steps) if table), None)


def lengths_of(step: Any) -> list[int]:
    """Return the length of each partition, if this step of a Dask frame reads a table's rows."""
    if (table := _table_read_by(step)) is None or table.required:
        return []
    return [step.operand("iterables")[0][i].n_rows for i in step._partitions]


def _table_read_by(step: Any) -> "Table | None":
    task = step.operand("func") if "func" in step._parameters else None
    return task.table if isinstance(task, _ReadFrame) else None


@dataclass(frozen=True, eq=False)
class Table:
    """A table that is open, and how it is to be read."""

    location: Location
    # A field of the reader's schema is nullable if the column may have gaps. Its `index` has the
    # columns that label the rows, which are no features unless they are asked for.
    reader: TextReader | TypedReader
    parts: Sequence[Any]
    # The columns that are read as text, exactly as they are written.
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

    @property
    def reading(self) -> Reading:
        own, verbatim = self.reader.reading, dict.fromkeys(self.verbatim, Spelling("verbatim"))
        return replace(own, spellings=own.spellings | verbatim)

    def resolve(self, names: Iterable[str]) -> list[str]:
        """Return the table's own spelling of these names, all of which it must have."""
        found = own_names(names := list(names), self.names) if names else {}
        if absent := sorted(set(names) - found.keys()):
            raise ValueError(f"{self.location} has no column {absent[:50]}. {self.listing()}")
        return [found[name] for name in names]

    def listing(self) -> str:
        """Return sentences for an error, which tell the columns that there are."""
        advice = (
            " If that is not its header, pass over the lines above the header, as with "
            "skip_rows=1, or name the separator, as with separator=';'."
        )
        return f"It has {self.names[:50]}." + advice * is_text_file(self.location)

    def dropna(self, names: Iterable[str]) -> Self:
        return replace(self, required=tuple(names))

    def frame(self, names: Sequence[str] | None = None) -> Any:
        """Return these columns as a Dask DataFrame, or else all of them, with the stored index."""
        index = [n for n in self.reader.index if names is None and not UNNAMED_INDEX.fullmatch(n)]
        columns = self.columns if names is None else list(names)
        read = _ReadFrame(replace(self, parts=()), tuple(index))
        starts = list(accumulate((part.n_rows for part in self.parts[:-1]), initial=0))
        # A process that opens no table is spared this import's memory.
        import dask.dataframe as dd

        meta = dd.utils.clear_known_categories(read(None, 0, columns))
        frame = dd.from_map(
            read, self.parts, starts, meta=meta, label="read-table", enforce_metadata=False
        )
        # Dask adds a step that would turn decimals and lists into text.
        return dd.dask_expr.new_collection(next(iter(frame.expr.dependencies()), frame.expr))

    def exact(self, part: Any, names: Sequence[str], *, as_text: bool = False) -> pa.Table:
        """Return these columns of a part as the file holds them, to be copied to another."""
        written = {name for name in names if self.reader.changed_by_reading(name, as_text=as_text)}
        columns = self.reader.read(part, names, self.verbatim | written)
        found = pa.table(list(map(decoded, columns)), names=list(names))
        if not self.required:
            return found
        return found.filter(self.values(part, self.required).notna().all(axis=1).to_numpy())

    def values(self, part: Any, names: Iterable[str]) -> pd.DataFrame:
        """Return these columns of every row of a part; of no rows, if the part is None."""
        names, schema = list(dict.fromkeys(names)), self.reader.schema
        fields = [pa.field(n, TEXT) if n in self.verbatim else schema.field(n) for n in names]
        if part is None or not names:
            found = [pa.nulls(0, field.type) for field in fields]
        else:
            found = self.reader.read(part, names, self.verbatim)
        columns = dict(zip(names, map(_to_pandas, found, fields), strict=True))
        return pd.DataFrame(columns, pd.RangeIndex(0 if part is None else part.n_rows))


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
    """Return an array whose pandas type depends on the field alone, and not on these rows."""
    kind, types = field.type, pa.types
    if types.is_null(kind):
        values, kind = values.cast(pa.float64()), pa.float64()
    is_whole = types.is_integer(kind) or types.is_boolean(kind)
    if types.is_floating(kind) or (is_whole and not field.nullable):
        return values.to_numpy(zero_copy_only=False)
    return values.to_pandas(date_as_object=False, types_mapper=_pandas_type).array


@cache
def _pandas_type(kind: pa.DataType) -> Any:
    """Return the pandas type for a column that may have gaps, or None for Arrow's own choice."""
    types = pa.types
    if types.is_integer(kind) or types.is_boolean(kind):
        return pd.Series(dtype=kind.to_pandas_dtype()).convert_dtypes().dtype
    if getattr(kind, "extension_name", "") == "pandas.period":
        return kind.to_pandas_dtype()
    if kind == TEXT:
        return pd.StringDtype("pyarrow")
    # Dask would take the unknown levels of any pandas categorical for text.
    is_categorical = types.is_dictionary(kind) and kind.value_type == TEXT
    is_date = types.is_temporal(kind) and not types.is_time(kind)
    return None if is_categorical or is_date else pd.ArrowDtype(kind)
