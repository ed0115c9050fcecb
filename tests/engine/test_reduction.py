"""A reduction gives the same result in memory and on Dask, and resumes from a checkpoint."""

from operator import add, attrgetter

import dask.array as da
import numpy as np
import pytest

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.reduction import DaskReduction
from dask_rff.engine.spans import TaskSize
from dask_rff.numerics.reduction import InMemoryReduction

X = np.arange(600.0).reshape(200, 3)


def on_dask():
    dataset = Dataset({"X": da.from_array(X, chunks=(37, 3))})
    return DaskReduction(dataset, TaskSize(8, 16, 32), to_block=attrgetter("X"))


def in_memory():
    return InMemoryReduction(np.array_split(X, 7))


@pytest.mark.parametrize("make", [in_memory, on_dask])
def test_blocks_are_merged_in_the_order_of_the_rows(make):
    assert make().reduce("rows", np.ndarray.tolist, add) == X.tolist()


def test_a_checkpoint_supplies_the_finished_passes(tmp_path):
    def sum_of_powers(reduction, power):
        return reduction.reduce_to_arrays(
            "powers", lambda block: (block**power).sum(axis=0), add, lambda sums: {"sums": sums}
        )["sums"]

    first, resumed = on_dask(), on_dask()
    first.open_checkpoint(tmp_path / "passes", {"data": 1})
    sum_of_powers(first, 1)
    with pytest.warns(UserWarning, match="after 1 passes"):
        resumed.open_checkpoint(tmp_path / "passes", {"data": 1})
    for power in (1, 2):
        np.testing.assert_array_equal(sum_of_powers(resumed, power), (X**power).sum(axis=0))
    assert resumed.n_passes == 1
