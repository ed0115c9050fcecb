"""AnnData, .h5ad files and 10x folders: a matrix, its columns' names and facts about its rows."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse

from dask_rff.inputs.matrix_market import is_10x_folder, read_10x_folder
from dask_rff.storage import conventions
from dask_rff.storage.files import Snapshot
from dask_rff.storage.location import Location
from dask_rff.utils.arrays import Matrix
from dask_rff.utils.extras import import_extra

_READ_BYTES = 2**25


@dataclass(frozen=True, eq=False)
class Annotated:
    """The matrix X, which is lazy unless it was in memory, with `var_names` and `obs`."""

    values: Any
    names: list[str]
    # Returns obs as a pandas DataFrame. It is read only if a column of it is asked for.
    obs: Callable[[], Any]

    def column(self, name: str) -> Any:
        """Return a column of obs, or its index, as a pandas Series."""
        obs = self.obs()
        if name in obs.columns:
            return obs[name]
        if name in (obs.index.name, "obs_names"):
            return obs.index.to_series(name=name)
        raise ValueError(f"obs has no column {name!r}. It has {list(obs.columns[:50])}.")


def is_annotated(data: Any) -> bool:
    """Whether this is an AnnData, or the path of an .h5ad file or of a 10x folder."""
    if isinstance(data, str | Path | Location):
        return _is_h5ad(data) or is_10x_folder(Location.of(data))
    anndata = sys.modules.get("anndata")
    return anndata is not None and isinstance(data, anndata.AnnData)


def open_annotated(data: Any) -> Annotated:
    """Open what `is_annotated` accepts. Of the matrices on a disk, only a 10x one is read now."""
    if isinstance(data, str | Path | Location):
        if not _is_h5ad(data):
            counts, names, barcodes = read_10x_folder(Location.of(data))
            rows = _rows_per_read(counts.shape[0], 12 * counts.nnz)
            lazy = da.from_array(counts, chunks=(rows, -1), name=False, asarray=False, fancy=False)
            return Annotated(lazy, names, lambda: barcodes)
        file = Snapshot.of(Location.of(data))
        obs = partial(_read_frame, file, "obs")
        return Annotated(_lazy_matrix(file), _read_frame(file, "var").index.tolist(), obs)
    if data.isbacked:
        values = _lazy_matrix(Snapshot.of(Location.of(data.filename)))
        if data.is_view:
            # AnnData has no public record of what a view selects, and its X would read it all.
            values = values[data._oidx][:, data._vidx]
    elif (values := data.X) is None:
        raise ValueError(f"This AnnData has no X. Pass one of its layers: {list(data.layers)}.")
    return Annotated(values, data.var_names.tolist(), lambda: data.obs)


def covariates_of(X: Any, y: Any) -> Any:
    """Return `obsm[X]` if X is text and y an AnnData with that key, and otherwise X as it is."""
    if isinstance(X, pd.DataFrame) and is_annotated(y):
        labels = open_annotated(y).obs().index
        if not X.index.equals(labels) and X.index.sort_values().equals(labels.sort_values()):
            raise ValueError(
                "The index of X holds the obs_names of y in another order. Reorder it with "
                "X.loc[y.obs_names], or pass X.to_numpy() to pair the rows by position."
            )
    if not (isinstance(X, str) and is_annotated(y)):
        return X
    is_file = isinstance(y, str | Path | Location)
    if is_file and not _is_h5ad(y):
        return X
    obsm = _read_frame(Snapshot.of(Location.of(y)), "obsm") if is_file else y.obsm
    if X not in obsm and "/" not in X and not Path(X).exists():
        raise ValueError(f"X={X!r} is neither a store nor a key of obsm: {list(obsm)}.")
    return obsm.get(X, X)


def _is_h5ad(path: str | Path | Location) -> bool:
    return Location.of(path).file_name.lower().endswith(".h5ad")


def _rows_per_read(n_rows: int, n_bytes: int) -> int:
    return max(1, _READ_BYTES * n_rows // max(n_bytes, _READ_BYTES))


@contextmanager
def _opened(file: Snapshot) -> Iterator[Any]:
    h5py = import_extra("h5py", "anndata", "An .h5ad file")
    with file.open() as stream:
        try:
            root = h5py.File(file.address if file.location.is_local else stream, "r")
        except OSError as error:
            raise ValueError(f"{file} cannot be read as an .h5ad file: {error}.") from None
        with root:
            yield root


def _read_frame(file: Snapshot, name: str) -> Any:
    with _opened(file) as root:
        return import_extra("anndata.io", "anndata", "An .h5ad file").read_elem(root[name])


@dataclass(frozen=True)
class _Reader:
    """What Dask slices. Each task opens the file anew, since an open one cannot be sent."""

    file: Snapshot
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    ndim = 2

    def __getitem__(self, index: Any) -> Matrix:
        with _opened(self.file) as root:
            X = root["X"]
            return X[index] if hasattr(X, "shape") else conventions.sparse_rows(X, index)


def _lazy_matrix(file: Snapshot) -> da.Array:
    with _opened(file) as root:
        if "X" not in root:
            raise ValueError(f"{file} has no X. Read it with anndata, and pass one of its layers.")
        X = root["X"]
        if hasattr(X, "shape"):
            shape, dtype, size = X.shape, X.dtype, X.nbytes
            meta = np.empty((0, 0), dtype)
        else:
            shape, dtype = tuple(map(int, X.attrs["shape"])), X["data"].dtype
            # Finding any rows of a CSC matrix means reading all of it.
            size = 12 * X["data"].size if X.attrs["encoding-type"] == "csr_matrix" else 0
            meta = scipy.sparse.csr_array((0, 0), dtype=dtype)
    chunks = (_rows_per_read(shape[0], size), shape[1])
    reader = _Reader(file, shape, dtype)
    return da.from_array(reader, chunks=chunks, name=False, meta=meta, asarray=False, fancy=False)
