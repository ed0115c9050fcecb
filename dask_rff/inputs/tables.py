"""Recognise a table file's format from its name, and open it with that format's reader.

`open_table` is the public entry, and returns a Dask DataFrame. `read_table` returns the `Table`
behind such a frame. It serves paths that are passed as X, and the command line.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING, Any

from dask_rff.inputs.delimited.content import DECOMPRESSORS
from dask_rff.inputs.delimited.opening import open_text
from dask_rff.inputs.delimited.options import TableFormat, TextOptions
from dask_rff.inputs.delimited.workbook import is_workbook
from dask_rff.inputs.feather import open_feather
from dask_rff.inputs.folders import find_parquet_files, has_parquet_name
from dask_rff.inputs.json_lines import open_json_lines
from dask_rff.inputs.lazy_table import Table
from dask_rff.inputs.parquet import open_parquet
from dask_rff.storage.files import Snapshot
from dask_rff.storage.location import Location

if TYPE_CHECKING:
    import dask.dataframe as dd

_COMPRESSION_SUFFIX = "|".join(map(re.escape, DECOMPRESSORS))
_TEXT_NAME = re.compile(rf"\.(csv|tsv|tab|txt)({_COMPRESSION_SUFFIX})?$", re.IGNORECASE)
_JSON_LINES_NAME = re.compile(rf"\.(jsonl|ndjson)({_COMPRESSION_SUFFIX})?$", re.IGNORECASE)
_FEATHER_NAME = re.compile(r"\.(feather|arrow|arrows|ipc)$", re.IGNORECASE)


def open_table(
    path: str | PathLike[str] | Location,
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
) -> "dd.DataFrame":
    """Open Parquet, Delta, Feather, JSON Lines, CSV, TSV or a workbook as a lazy table.

    Opening Parquet reads only the footers. Opening any other file reads it once, so that the type
    of each column is that of all its rows. Only a workbook is held in memory for that. A file that
    can be read in only one way needs no keyword. Otherwise the error names the line or the cell,
    and the keyword that resolves it. A model that is fitted on the result keeps how it was read.

    Parameters
    ----------
    path : path or URL
        It is literal, never a glob. The name of a text file ends in .csv, .tsv, .tab, .txt,
        .jsonl or .ndjson, and then perhaps in .gz, .bz2, .xz, .zst, .lz4 or .zip. Others end in
        .feather or .arrow, or for a workbook (extra `excel`) in .xlsx, .xlsm, .xlsb, .xls or .ods.
    text : list of str
        Columns to read as text, exactly as they are written, such as ids and codes.
    separator : str, optional
        The character between fields, which is otherwise a comma, semicolon, tab or pipe. This
        keyword and the following ones, up to `sheet`, are for CSV, TSV and workbooks.
    decimal, thousands : str, optional
        The decimal mark and the thousands separator.
    missing : list of str
        More markers of a missing value, in any column. A number also matches any other way of
        writing it, so "-999" matches -999.0.
    date_format : str, optional
        How dates are written, such as "%d/%m/%Y".
    skip_rows, skip_footer : int, optional
        The number of lines to skip above the header, and at the end. By default titles, notes
        and a last row of totals are found and left out, and so are empty rows at the end.
    header : bool, optional
        Whether the first line names the columns. If not, they are named "0", "1" and so on. By
        default it does, and a first line that looks like a row is an error.
    quoted : bool, optional
        Whether quotation marks enclose values. If not, they are characters like any others.
    encoding : str, optional
        Such as "cp1252". By default it is UTF-8, or what a byte-order mark says.
    samples_in_columns : bool
        Whether the file is transposed, with a column for each sample. Its first column then names
        the features.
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
        separator=separator,
        decimal=decimal,
        thousands=thousands,
        missing=_as_strings(missing),
        date_format=date_format,
        skip_rows=skip_rows,
        skip_footer=skip_footer,
        header=header,
        encoding=encoding,
        samples_in_columns=samples_in_columns,
        quoted=quoted,
        sheet=sheet,
    )
    location = Location.of(path, storage_options)
    return read_table(location, options, text=_as_strings(text)).to_dask()


def read_table(
    location: Location,
    options: TextOptions | None = None,
    fitted_format: TableFormat | None = None,
    fitted_names: Collection[str] = (),
    text: Iterable[str] = (),
) -> Table:
    """Find the columns and the parts of the table at a location.

    Parameters
    ----------
    location : Location
        Anything that is not named as another format is taken for Parquet.
    options : TextOptions, optional
        The user's keywords, which only text files and workbooks take.
    fitted_format : TableFormat, optional
        How a model's training file was read. It resolves what is ambiguous in this one.
    fitted_names : collection of str
        The columns that the model uses.
    text : iterable of str
        The columns to read as text, exactly as they are written.
    """
    options = options or TextOptions()
    fitted_format = fitted_format or TableFormat()
    file_system, path = location.to_fsspec()
    if options.given_keywords and not is_text_file(location):
        raise ValueError(
            f"{options.given_keywords} are for CSV and TSV files and workbooks, and {location} is "
            "named as none of those."
        )
    with location.explaining_errors():
        if not _has_single_file_format(location):
            table = Table(location, *open_parquet(location, fitted_format, text))
        elif not location.is_on_web and file_system.isdir(path):
            raise ValueError(f"{location} is a folder. Join its files, or save it as Parquet.")
        elif _JSON_LINES_NAME.search(location.file_name):
            table = Table(location, *open_json_lines(Snapshot.of(location)))
        elif _FEATHER_NAME.search(location.file_name):
            table = Table(location, *open_feather(Snapshot.of(location)))
        else:
            reader, blocks = open_text(Snapshot.of(location), options, fitted_format, fitted_names)
            table = Table(location, reader, blocks)
    return replace(table, verbatim=frozenset(table.resolve(text)))


def is_table(location: Location) -> bool:
    """Whether this location is opened by `open_table`, as opposed to `open_array`."""
    if location.store is not None:
        return False
    has_table_name = _has_single_file_format(location) or has_parquet_name(location.file_name)
    # A web server cannot be listed, and may answer any address that has a query.
    if location.is_on_web:
        return has_table_name
    file_system, path = location.to_fsspec()
    is_local_file = location.is_local and file_system.isfile(path)
    # Anything with Zarr's metadata is a store, whatever its name.
    if not is_local_file and location.attributes() is not None:
        return False
    with location.explaining_errors():
        return has_table_name or any(find_parquet_files(location))


def is_text_file(location: Location) -> bool:
    """Whether the cells are parsed from text, as those of CSV, TSV and workbooks are."""
    return bool(_TEXT_NAME.search(location.file_name)) or is_workbook(location)


def _has_single_file_format(location: Location) -> bool:
    """Whether the name is that of a format other than Parquet, which alone may be a folder."""
    name = location.file_name
    is_typed_file = _JSON_LINES_NAME.search(name) or _FEATHER_NAME.search(name)
    return is_text_file(location) or bool(is_typed_file)


def _as_strings(argument: Iterable[str]) -> tuple[str, ...]:
    """Return an argument that may be one string or several values as a tuple of strings."""
    return (argument,) if isinstance(argument, str) else tuple(map(str, argument))
