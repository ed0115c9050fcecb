"""One read counts and samples a lazy table, and gives the rows that a table in memory would."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_rff import KernelRidge, RandomFourierFeatures, TableEncoder, open_table
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import RowDraw, draw_sample
from dask_rff.numerics.draws import draw_rows
from tests.support import chunkings, unknown_lengths

ROWS = np.arange(60.0)[:, None]
TABLE = pd.DataFrame({"x": np.sin(ROWS[:, 0]), "town": ["Ayr", "Ely"] * 30, "y": ROWS[:, 0]})


@given(chunkings(60), st.integers(1, 70), st.lists(st.booleans(), min_size=59, max_size=59))
def test_chunks_of_unknown_length_give_the_draw_among_the_weighted_rows(lengths, size, used):
    weights, draw = np.array([True, *used], float), RowDraw(size, seed=5)
    sources = {"X": ROWS, "sample_weight": weights}
    lazy = Dataset({name: unknown_lengths(values, lengths) for name, values in sources.items()})
    expected = np.flatnonzero(weights)[draw_rows(int(weights.sum()), size, 5)]
    for dataset in (lazy, Dataset(sources)):
        sample = draw_sample(dataset, [draw, RowDraw(3, seed=6)], Runner())
        assert sample.rows(draw).X[:, 0].tolist() == expected.tolist()
        assert sample.dataset.n_rows == 60


def model():
    return KernelRidge(RandomFourierFeatures(8, encoder=TableEncoder(target_means=True)))


def test_a_one_pass_fit_reads_a_lazy_table_twice():
    reads = []

    def read(start):
        reads.append(start)
        return TABLE[start : start + 20]

    lazy = dd.from_map(read, [0, 20, 40], meta=TABLE[:0])
    assert model().plan(lazy[["x", "town"]], lazy["y"], lazy["y"]).n_passes == 2
    model().fit(lazy[["x", "town"]], lazy["y"], lazy["y"])
    assert sorted(reads) == [0, 0, 20, 20, 40, 40]


@pytest.mark.parametrize("opener", [str, open_table, dd.read_parquet])
def test_the_rows_of_parquet_files_are_counted_from_their_footers(opener, tmp_path):
    for number, part in enumerate([TABLE[:7], TABLE[7:]]):
        part.to_parquet(tmp_path / f"{number}.parquet", index=False)
    assert model().plan(opener(tmp_path), "y").n_samples == 60
    table = open_table(tmp_path)
    assert model().fit(table[table["y"] > 9], "y").gram_.n_samples == 50
    assert model().fit(table.partitions[1], "y").gram_.n_samples == 53


def test_a_wide_y_is_read_by_its_own_chunks_beside_one_long_chunk_of_x():
    X, y = da.zeros((1000, 2), chunks=-1), da.zeros((1000, 500), chunks=(100, -1))
    assert Dataset({"X": X, "y": y}).lengths == (100,) * 10
