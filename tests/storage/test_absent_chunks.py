"""Chunks that were never written are refused, and those that Zarr left out are read."""

import dask.array as da
import numpy as np
import pytest
import zarr

from dask_rff import IdentityFeatures, gram, open_array

RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=(400, 4))
ORDINARY = {
    "floats": NORMAL,
    "a vector": NORMAL[:, 0] + 5,
    "counting from zero": np.arange(400),
    "large counts": RNG.poisson(50, (400, 4)),
    "beside flags": np.column_stack([NORMAL[:, 0], NORMAL[:, 1:] > 1]),
    "images": RNG.normal(size=(400, 2, 2)),
}


def with_zeros(values, index):
    values = values.copy()
    values[index] = 0
    return values


SPARSE = {
    "rare events": with_zeros(NORMAL[:, 0] * (NORMAL[:, 1] > 1.5), slice(100, 300)),
    "empty rows": with_zeros(NORMAL * (NORMAL > 0.5), slice(200, None)),
    "a burst": with_zeros(with_zeros(NORMAL[:, 0], slice(130)), slice(180, None)),
    "sorted labels": np.arange(400) // 100,
    "a mask of weights": (np.arange(400) < 200).astype(float),
    "a column of zeros": with_zeros(NORMAL, (slice(None), slice(2, None))),
    "nothing else": np.zeros(400),
}


def empty_like(values, path, **layout):
    layout.setdefault("chunks", (100, *(min(size, 2) for size in values.shape[1:])))
    return zarr.create_array(path, shape=values.shape, dtype=values.dtype, **layout)


@pytest.mark.parametrize("written", [slice(200), slice(150), slice(100, None)], ids=str)
@pytest.mark.parametrize("name", ORDINARY)
def test_a_store_that_was_written_in_part_is_refused(name, written, tmp_path):
    values = ORDINARY[name]
    empty_like(values, tmp_path)[written] = values[written]
    with pytest.raises(ValueError, match=r"is incomplete: it lacks .* fill_absent_chunks=True"):
        open_array(tmp_path)
    expected = np.zeros_like(values)
    expected[written] = values[written]
    np.testing.assert_array_equal(open_array(tmp_path, fill_absent_chunks=True), expected)


@pytest.mark.parametrize(
    "layout",
    [{"zarr_format": 2}, {"fill_value": np.nan}, {"chunks": (10, 4), "shards": (100, 4)}],
    ids=str,
)
def test_any_layout_is_refused_however_it_is_passed(layout, tmp_path):
    (stored := empty_like(NORMAL, tmp_path, **layout))[:200] = NORMAL[:200]
    for X in (tmp_path, stored, da.from_zarr(stored)):
        with pytest.raises(ValueError, match="is incomplete"):
            gram(X, NORMAL, IdentityFeatures())


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_store_is_read_with_a_warning(name, tmp_path):
    empty_like(SPARSE[name], tmp_path)[:] = SPARSE[name]
    with pytest.warns(
        UserWarning, match=r"lacks \d of its \d chunks, which read as its fill value"
    ):
        lazy = open_array(tmp_path)
    np.testing.assert_array_equal(lazy, SPARSE[name])
