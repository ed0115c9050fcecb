"""Read a folder of single-cell counts, as 10x Genomics' Cell Ranger writes it.

The folder has a sparse matrix of features × cells in Matrix Market format, a list of the features
(genes), and a list of the cells' barcodes. Any of them may be gzipped. Called by `annotated.py`.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

import fsspec
import pandas as pd
import scipy.sparse

from dask_rff.storage import files
from dask_rff.storage.location import Location

if TYPE_CHECKING:
    import scipy.io

# Archives such as GEO put the sample's name in front of each file's. Hidden files do not count.
_MATRIX_FILE = re.compile(r"(?![._]).*matrix\.mtx(\.gz)?")
_FEATURES_FILE = re.compile(r"(?![._]).*(features|genes)\.tsv(\.gz)?")
_BARCODES_FILE = re.compile(r"(?![._]).*barcodes\.tsv(\.gz)?")


class CellCounts(NamedTuple):
    """The contents of a 10x folder."""

    # Of shape (n_cells, n_features), which is the transpose of the stored matrix.
    counts: scipy.sparse.csr_array
    feature_names: list[str]
    barcodes: list[str]


def is_10x_folder(location: Location) -> bool:
    """Whether this is a folder with a matrix.mtx in it. A web server's cannot be listed."""
    if location.store is not None or location.is_on_web:
        return False
    file_system, path = location.to_fsspec()
    with location.explaining_errors():
        if not file_system.isdir(path):
            return False
        return any(_MATRIX_FILE.fullmatch(name) for name in files.children(location))


def read_10x_folder(folder: Location) -> CellCounts:
    """Read the whole folder into memory.

    A feature is named by its symbol, or by its id if several features share that symbol.
    """
    import scipy.io

    features = _read_tsv(_find_file(folder, _FEATURES_FILE, "features.tsv or genes.tsv"))
    barcodes = _read_tsv(_find_file(folder, _BARCODES_FILE, "barcodes.tsv"))
    matrix_file = _find_file(folder, _MATRIX_FILE, "matrix.mtx")
    try:
        with _open_decompressed(matrix_file) as stream:
            matrix = scipy.io.mmread(stream, spmatrix=False)
    except (EOFError, OSError, ValueError) as error:
        raise ValueError(f"{matrix_file} cannot be read as Matrix Market: {error}") from None
    if matrix.shape != (len(features), len(barcodes)):
        raise ValueError(
            f"{matrix_file} has the shape {matrix.shape}, but its 10x folder lists "
            f"{len(features):,} features, for its rows, and {len(barcodes):,} barcodes."
        )
    # The first column has the ids. The second, if there is one, has the symbols.
    ids = features[0]
    symbols = features.get(1, default=ids)
    names = symbols.mask(symbols.duplicated(keep=False), ids)
    return CellCounts(scipy.sparse.csr_array(matrix.T), names.tolist(), list(barcodes[0]))


def _find_file(folder: Location, pattern: re.Pattern[str], description: str) -> Location:
    """Return the one file in the folder whose name matches, or raise if there is not just one."""
    names = [name for name in files.children(folder) if pattern.fullmatch(name)]
    if len(names) != 1:
        raise ValueError(f"The 10x folder {folder} needs one {description}, and has {names[:10]}.")
    return folder / names[0]


def _read_tsv(file: Location) -> pd.DataFrame:
    """Read a file without a header as text. A name such as NA is not a missing value."""
    try:
        with _open_decompressed(file) as stream:
            return pd.read_csv(stream, sep="\t", header=None, dtype=str, keep_default_na=False)
    except (EOFError, OSError, ValueError) as error:
        raise ValueError(f"{file} cannot be read: {error}") from None


def _open_decompressed(file: Location) -> fsspec.core.OpenFile:
    file_system, path = file.to_fsspec()
    return fsspec.core.OpenFile(file_system, path, compression="infer")
