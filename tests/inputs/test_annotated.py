import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from dask_rff.inputs import annotated
from dask_rff.inputs.annotated import is_annotated, open_annotated
from dask_rff.utils.arrays import dense

X = np.random.default_rng(0).poisson(1, (30, 4)).astype(np.float32)
OBS = pd.DataFrame({"kind": pd.Categorical(list("abc") * 10)}).rename(index="cell{}".format)


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_memory_files_and_views_agree(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(annotated, "_CHUNK_BYTES", 200)
    cells = anndata.AnnData(layout(X), OBS, pd.DataFrame(index=list("wxyz")))
    cells.write_h5ad(path := tmp_path / "cells.h5ad")
    backed = anndata.read_h5ad(path, backed="r")
    everything, some = (slice(None), slice(None)), (np.array([29, 3, 4, 17]), slice(1, 3))
    for data, (rows, columns) in [
        (cells, everything),
        (cells[some], some),
        (path, everything),
        (backed, everything),
        (backed[some], some),
    ]:
        assert is_annotated(data)
        found = open_annotated(data)
        is_lazy = hasattr(found.values, "compute")
        assert is_lazy == getattr(data, "isbacked", True)
        values = found.values.compute() if is_lazy else found.values
        np.testing.assert_array_equal(dense(values), X[rows][:, columns])
        assert found.names == list("wxyz")[columns]
        assert found.column("kind").tolist() == OBS["kind"].iloc[rows].tolist()
    backed.file.close()


def test_errors(tmp_path):
    assert not any(map(is_annotated, (X, "X.zarr", OBS)))
    with pytest.raises(ValueError, match=r"no column 'type'. It has \['kind'\]"):
        open_annotated(anndata.AnnData(X, OBS)).column("type")
    with pytest.raises(ValueError, match="has no X"):
        open_annotated(anndata.AnnData(obs=OBS))
    (path := tmp_path / "cells.h5ad").write_text("text")
    with pytest.raises(ValueError, match=r"cannot be read as an \.h5ad"):
        open_annotated(path)
