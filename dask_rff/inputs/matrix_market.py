"""A folder of counts as 10x Genomics' Cell Ranger writes it: a Matrix Market file and its names."""

import re

import fsspec
import pandas as pd
import scipy.io
import scipy.sparse

from dask_rff.storage import files
from dask_rff.storage.location import Location

# Archives such as GEO put the sample's name in front of each file's.
_MATRIX = re.compile(r"(?![._]).*matrix\.mtx(\.gz)?")
_FEATURES = re.compile(r"(?![._]).*(features|genes)\.tsv(\.gz)?")
_BARCODES = re.compile(r"(?![._]).*barcodes\.tsv(\.gz)?")


def is_10x_folder(location: Location) -> bool:
    if location.store is not None or location.is_on_web:
        return False
    system, path = location.files()
    with location.reaching():
        return system.isdir(path) and any(map(_MATRIX.fullmatch, files.children(location)))


def read_10x_folder(folder: Location) -> tuple[scipy.sparse.csr_array, list[str], pd.DataFrame]:
    """Return the counts as cells × features, the features' names, and a frame of the barcodes.

    A feature is named by its symbol, or by its id where several features share the symbol.
    """
    features = _read_names(_only_file(folder, _FEATURES, "features.tsv or genes.tsv"))
    barcodes = _read_names(_only_file(folder, _BARCODES, "barcodes.tsv"))
    matrix_file = _only_file(folder, _MATRIX, "matrix.mtx")
    try:
        with _opened(matrix_file) as stream:
            matrix = scipy.io.mmread(stream, spmatrix=False)
    except (EOFError, OSError, ValueError) as error:
        raise ValueError(f"{matrix_file} cannot be read as Matrix Market: {error}") from None
    if matrix.shape != (len(features), len(barcodes)):
        raise ValueError(
            f"{matrix_file} has the shape {matrix.shape}, but its 10x folder lists "
            f"{len(features):,} features, for its rows, and {len(barcodes):,} barcodes."
        )
    ids = features[0]
    symbols = features.get(1, ids)
    names = symbols.mask(symbols.duplicated(keep=False), ids)
    return scipy.sparse.csr_array(matrix.T), names.tolist(), pd.DataFrame(index=list(barcodes[0]))


def _only_file(folder: Location, pattern: re.Pattern[str], description: str) -> Location:
    names = list(filter(pattern.fullmatch, files.children(folder)))
    if len(names) != 1:
        raise ValueError(f"The 10x folder {folder} needs one {description}, and has {names[:10]}.")
    return folder / names[0]


def _read_names(file: Location) -> pd.DataFrame:
    try:
        with _opened(file) as stream:
            return pd.read_csv(stream, sep="\t", header=None, dtype=str, keep_default_na=False)
    except (EOFError, OSError, ValueError) as error:
        raise ValueError(f"{file} cannot be read: {error}") from None


def _opened(file: Location) -> fsspec.core.OpenFile:
    return fsspec.core.OpenFile(*file.files(), compression="infer")
