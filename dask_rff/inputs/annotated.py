"""Open single-cell data: an AnnData object, an .h5ad file or a 10x folder.

In AnnData's terms, `X` is the matrix of cells × genes, `var_names` name its columns, `obs` is a
frame with a row for each cell, and `obsm` holds other matrices with a row for each cell. The
opening of inputs, the NMF estimators, their plots and the command line call it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import scipy.sparse

from dask_rff.inputs.matrix_market import is_10x_folder, read_10x_folder
from dask_rff.storage import conventions
from dask_rff.storage.files import Snapshot
from dask_rff.storage.location import Location
from dask_rff.utils.arrays import Data, Matrix, dense
from dask_rff.utils.imports import import_extra

if TYPE_CHECKING:
    import dask.array as da
    import h5py  # type: ignore[import-untyped]

# The approximate size of a chunk of rows. A heuristic.
_CHUNK_BYTES = 2**25
# A stored value of a sparse matrix takes about a float64 and an int32 index.
_BYTES_PER_NONZERO = 12
# The rows of a logged matrix that are searched for a fraction. A heuristic.
_N_INSPECTED_ROWS = 100


@dataclass(frozen=True, eq=False)
class AnnotatedMatrix:
    """The matrix `X` of an AnnData, with its `var_names` and its `obs`."""

    # Lazy, unless it was given in memory.
    values: Matrix | da.Array
    names: list[str]
    # Returns `obs`. This is a function so that a file's is read only if it is needed.
    obs: Callable[[], pd.DataFrame]
    # Whether scanpy has recorded that it took logarithms, as it does of X by default.
    is_logged: bool = False

    def column(self, name: str) -> pd.Series:
        """Return a column of `obs`. Its index counts too, by its own name or as "obs_names"."""
        obs = self.obs()
        if name in obs.columns:
            return obs[name]
        if name in (obs.index.name, "obs_names"):
            return obs.index.to_series(name=name)
        raise ValueError(f"obs has no column {name!r}. It has {list(obs.columns[:50])}.")


def is_annotated(data: object) -> bool:
    """Whether this is an AnnData or its `raw`, or the path of an .h5ad file or of a 10x folder."""
    if isinstance(data, str | Path | Location):
        location = Location.of(data)
        return _is_h5ad(location) or is_10x_folder(location)
    # Nobody has an AnnData unless the package is imported, so there is no need to import it.
    anndata = sys.modules.get("anndata")
    return anndata is not None and isinstance(data, anndata.AnnData | anndata.Raw)


def open_annotated(data: Data, layer: str | None = None) -> AnnotatedMatrix:
    """Open what `is_annotated` accepts. Of the matrices on a disk, only a 10x one is read now.

    `layer` names one of its layers to take in place of X. "raw" may also stand for its `raw`.
    """
    if not isinstance(data, str | Path | Location):
        return _open_anndata(data, layer)
    location = Location.of(data)
    if _is_h5ad(location):
        return _open_h5ad(location, layer)
    _require_layer(layer, layers=[], has_raw=False)
    return _open_10x_folder(location)


def require_counts(annotated: AnnotatedMatrix) -> None:
    """Refuse a matrix that scanpy has logged, unless its counts have been put back since."""
    import dask

    if not annotated.is_logged:
        return
    [head] = dask.compute(annotated.values[:_N_INSPECTED_ROWS])
    if (dense(head) % 1 > 0).any():
        raise ValueError(
            "The X of this AnnData holds logarithms, as uns['log1p'] records, and not counts. "
            "Pass the layer that has the counts, as in layer='counts'."
        )


def is_backed_matrix(data: object) -> bool:
    """Whether this is a sparse matrix in an .h5ad file, as the X of a backed AnnData is."""
    anndata = sys.modules.get("anndata")
    return anndata is not None and isinstance(data, anndata.abc.CSRDataset | anndata.abc.CSCDataset)


def open_backed_matrix(matrix: Data) -> da.Array:
    group = matrix.group
    return _lazy_matrix(Snapshot.of(Location.of(group.file.filename)), group.name)


def covariates_of(X: Data, y: Data) -> Data:
    """Return the X that goes with an AnnData as y. With any other y, return X unchanged.

    A string that is a key of `y.obsm` gives that matrix. A frame is returned as it is, but is
    refused if its index has the cells of y in another order.
    """
    if not isinstance(X, pd.DataFrame | str) or not is_annotated(y):
        return X
    if isinstance(X, pd.DataFrame):
        _require_same_order(X.index, open_annotated(y).obs().index)
        return X

    obsm: Mapping[str, Matrix]
    if not isinstance(y, str | Path | Location):
        obsm = y.obsm
    elif _is_h5ad(Location.of(y)):
        obsm = _read_element(Snapshot.of(Location.of(y)), "obsm")
    else:
        # A 10x folder has no obsm.
        return X
    if X not in obsm and "/" not in X and not Path(X).exists():
        raise ValueError(f"X={X!r} is neither an existing path nor a key of obsm: {list(obsm)}.")
    return obsm.get(X, X)


def _require_same_order(index: pd.Index, obs_names: pd.Index) -> None:
    """Raise if two indexes have the same labels in different orders. Rows pair by position."""
    if not index.equals(obs_names) and index.sort_values().equals(obs_names.sort_values()):
        raise ValueError(
            "The index of X holds the obs_names of y in another order. Reorder it with "
            "X.loc[y.obs_names], or pass X.to_numpy() to pair the rows by position."
        )


def _is_h5ad(location: Location) -> bool:
    return location.file_name.lower().endswith(".h5ad")


def _require_layer(layer: str | None, layers: list[str], *, has_raw: bool) -> None:
    choices = [*layers, "raw"] if has_raw else layers
    if layer is not None and layer not in choices:
        raise ValueError(f"layer={layer!r} is not among the layers of the data: {choices}.")


def _open_anndata(adata: Data, layer: str | None) -> AnnotatedMatrix:
    """Open an AnnData object or its `raw`, whose X is in memory or is backed by a file."""
    if not hasattr(adata, "layers"):
        _require_layer(layer, layers=[], has_raw=False)
        values = open_backed_matrix(adata.X) if is_backed_matrix(adata.X) else adata.X
        obs = pd.DataFrame(index=adata.obs_names)
        return AnnotatedMatrix(values, adata.var_names.tolist(), obs=lambda: obs)

    layers = [name for name in adata.layers if name is not None]
    _require_layer(layer, layers, has_raw=adata.raw is not None)
    if layer in layers:
        values = adata.layers[layer]
    elif layer is not None:
        return replace(_open_anndata(adata.raw, None), obs=lambda: adata.obs)
    elif adata.isbacked:
        values = _lazy_matrix(Snapshot.of(Location.of(adata.filename)), "X")
        if adata.is_view:
            # AnnData has no public record of what a view selects, and its X would read it all.
            values = values[adata._oidx][:, adata._vidx]
    else:
        values = adata.X
        if values is None:
            raise ValueError(f"This AnnData has no X. Pass one of its layers: {layers}.")
    is_logged = layer is None and "log1p" in adata.uns
    return AnnotatedMatrix(values, adata.var_names.tolist(), lambda: adata.obs, is_logged)


def _open_h5ad(location: Location, layer: str | None) -> AnnotatedMatrix:
    """Open an .h5ad file. Only the names of its columns are read now."""
    file = Snapshot.of(location)
    with _open_hdf5(file) as root:
        layers = list(root.get("layers", ()))
        _require_layer(layer, layers, has_raw="raw/X" in root)
        is_logged = layer is None and "uns/log1p" in root
    prefix = "" if layer is None or layer in layers else "raw/"
    values = _lazy_matrix(file, f"layers/{layer}" if layer in layers else f"{prefix}X")
    names = _read_element(file, f"{prefix}var").index.tolist()
    return AnnotatedMatrix(values, names, partial(_read_element, file, "obs"), is_logged)


def _open_10x_folder(location: Location) -> AnnotatedMatrix:
    """Read a 10x folder into memory. Its matrix is wrapped as a Dask array, as a file's is."""
    import dask.array as da

    counts, names, barcodes = read_10x_folder(location)
    chunk_rows = _rows_per_chunk(counts.shape[0], n_bytes=_BYTES_PER_NONZERO * counts.nnz)
    values = da.from_array(counts, chunks=(chunk_rows, -1), name=False, asarray=False, fancy=False)
    obs = pd.DataFrame(index=barcodes)
    return AnnotatedMatrix(values, names, obs=lambda: obs)


def _rows_per_chunk(n_rows: int, n_bytes: int) -> int:
    """Return the number of rows in about `_CHUNK_BYTES` of a matrix that takes `n_bytes` in all."""
    return max(1, _CHUNK_BYTES * n_rows // max(n_bytes, _CHUNK_BYTES))


@contextmanager
def _open_hdf5(file: Snapshot) -> Iterator[h5py.File]:
    """Open an .h5ad file as the HDF5 file that it is."""
    h5py = import_extra("h5py", "anndata", "An .h5ad file")
    with file.open() as stream:
        try:
            root = h5py.File(file.address if file.location.is_local else stream, "r")
        except OSError as error:
            raise ValueError(f"{file} cannot be read as an .h5ad file: {error}.") from None
        with root:
            yield root


def _read_element(file: Snapshot, name: str) -> Data:
    """Read "obs" or "var" as a frame, or "obsm" as a dictionary of matrices."""
    with _open_hdf5(file) as root:
        return import_extra("anndata.io", "anndata", "An .h5ad file").read_elem(root[name])


def _is_dense(node: h5py.Dataset | h5py.Group) -> bool:
    """A dense matrix is an HDF5 dataset. A sparse one is a group of three, and has no shape."""
    return hasattr(node, "shape")


@dataclass(frozen=True)
class _StoredMatrix:
    """A matrix of an .h5ad file, for Dask to slice.

    Each read opens the file anew, since an open file cannot be sent to a worker.
    """

    file: Snapshot
    # Its place in the file, such as "X".
    path: str
    shape: tuple[int, int]
    dtype: np.dtype[np.generic]
    ndim = 2

    def __getitem__(self, index: tuple[slice, slice]) -> Matrix:
        with _open_hdf5(self.file) as root:
            X = root[self.path]
            return X[index] if _is_dense(X) else conventions.sparse_rows(X, index)


def _lazy_matrix(file: Snapshot, path: str) -> da.Array:
    """Return a matrix of an .h5ad file as a Dask array of whole rows, dense or CSR."""
    import dask.array as da

    with _open_hdf5(file) as root:
        if path not in root:
            raise ValueError(f"{file} has no X. Read it with anndata, and pass one of its layers.")
        X = root[path]
        if _is_dense(X):
            n_rows, n_columns = X.shape
            meta = np.empty((0, 0), X.dtype)
            chunk_rows = _rows_per_chunk(n_rows, X.nbytes)
        else:
            n_rows, n_columns = map(int, X.attrs["shape"])
            meta = scipy.sparse.csr_array((0, 0), dtype=X["data"].dtype)
            if X.attrs["encoding-type"] == "csr_matrix":
                chunk_rows = _rows_per_chunk(n_rows, _BYTES_PER_NONZERO * X["data"].size)
            else:
                # Finding any rows of a CSC matrix means reading all of it, so it is one chunk.
                chunk_rows = max(1, n_rows)
        dtype = X.dtype if _is_dense(X) else X["data"].dtype
    stored = _StoredMatrix(file, path, (n_rows, n_columns), dtype)
    return da.from_array(
        stored, chunks=(chunk_rows, n_columns), name=False, meta=meta, asarray=False, fancy=False
    )
