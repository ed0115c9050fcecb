"""Paths of tables, and AnnData, wherever X is taken."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from dask_rff import (
    DiffusionMap,
    IdentityFeatures,
    KernelRidge,
    KernelRidgeClassifier,
    RandomFourierFeatures,
    TableEncoder,
    bandwidth,
    open_table,
)
from dask_rff.inputs.opening import open_input
from tests.encoding.tables import mixed, uneven
from tests.support import assert_close, labelled

TABLE, Y = mixed()
WRITERS = {
    "t.parquet": lambda table, path: table.to_parquet(path, row_group_size=70),
    "folder": lambda table, path: uneven(table).to_parquet(path),
    "t.csv": lambda table, path: table.to_csv(path, index=False),
    "t.tsv.gz": lambda table, path: table.to_csv(path, index=False, sep="\t"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_gives_the_predictions_of_its_frame(name, tmp_path):
    WRITERS[name](TABLE.assign(y=Y), path := tmp_path / name)
    model = KernelRidge(RandomFourierFeatures(32, encoder=TableEncoder(target_means=True)))
    expected = model.fit(TABLE, Y).predict(TABLE)
    assert_close(model.predict(path).compute(), expected)
    assert_close(model.predict(open_input(open_table(path), raw=True)).compute(), expected)
    assert_close(model.fit(str(path), "y").predict(TABLE), expected)
    assert model.score(path, "y") == pytest.approx(model.score(TABLE, Y))


def test_codes_in_a_csv_file_stay_levels(tmp_path):
    codes = pd.DataFrame({"code": ["1.10", "1.1", "12", "12A"] * 5})
    codes.to_csv(tmp_path / "all.csv", index=False)
    codes[:3].to_csv(tmp_path / "numerals.csv", index=False)
    encoder = TableEncoder(categorical=["code"]).fit(tmp_path / "all.csv")
    assert_close(encoder.transform(tmp_path / "numerals.csv").compute(), np.eye(4)[[1, 0, 2]])


def test_a_table_of_numbers_needs_no_encoder(tmp_path):
    X = np.abs(labelled(60)[0])
    table = pd.DataFrame(X, columns=list("abcd"))
    table.to_parquet(path := tmp_path / "t.parquet")
    assert bandwidth(path).gamma == bandwidth(X).gamma
    assert_close(DiffusionMap(2).fit(path).transform(table), DiffusionMap(2).fit(X).transform(X))
    model = KernelRidge(IdentityFeatures())
    assert_close(model.fit(path, "d").coef_, model.fit(X[:, :3], X[:, 3]).coef_)


@pytest.mark.parametrize("matrix", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("form", ["memory", "backed", "path"])
def test_anndata(form, matrix, tmp_path):
    anndata = pytest.importorskip("anndata")
    X, labels = labelled(90)
    obs = pd.DataFrame({"type": pd.Categorical(labels)}, [f"cell{i}" for i in range(90)])
    cells = anndata.AnnData(matrix(X), obs, pd.DataFrame(index=list("abcd")))
    cells.write_h5ad(path := tmp_path / "cells.h5ad")
    given = {"memory": cells, "backed": anndata.read_h5ad(path, backed="r"), "path": path}[form]
    model = KernelRidgeClassifier(RandomFourierFeatures(16)).fit(given, "type")
    expected = KernelRidgeClassifier(RandomFourierFeatures(16)).fit(X, labels)
    assert_close(np.asarray(model.decision_function(given)), expected.decision_function(X))
    assert model.feature_names_in_.tolist() == list("abcd")
    with pytest.raises(ValueError, match="same order"):
        model.predict(cells[:, ::-1])
    with pytest.raises(ValueError, match=r"column of obs: \['type'\]"):
        model.fit(given, "kind")
    encoder = TableEncoder().fit(given)
    assert_close(encoder.transform(cells[:, ::-1]), TableEncoder().fit_transform(X))
