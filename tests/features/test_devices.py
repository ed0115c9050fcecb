"""A GPU's streams, memory and float64 speed, with PyTorch's CUDA calls replaced by small fakes."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dask_rff as rff
from dask_rff.features.routes.pytorch import devices, features, products, sizes
from dask_rff.features.transformer import map_of
from dask_rff.numerics.targets import Targets
from tests.support import CountingSource, regression

CUDA = torch.device("cuda:0")


@pytest.fixture
def card(monkeypatch):
    """A card with 700 MB free and 300 MB that PyTorch has reserved, so tasks may use 900 MB."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (7e8, 2e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 3e8)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: object())
    monkeypatch.setattr(devices, "_shared_gpus", {})


def visits(need, together):
    """Return the streams that twelve tasks got, and the most tasks that were inside at once."""
    barrier, inside, counts = threading.Barrier(together), [], []

    def visit(number):
        with devices._shared_gpu(torch.device("cuda" if number % 2 else "cuda:0")).borrow_streams(
            need
        ) as pair:
            inside.append(pair)
            barrier.wait(30)
            threading.Event().wait(0.002)
            counts.append(len(inside))
            assert inside.count(pair) == 1
            inside.remove(pair)
        return pair

    with ThreadPoolExecutor(12) as pool:
        return {stream for pair in pool.map(visit, range(12)) for stream in pair}, max(counts)


@pytest.mark.parametrize(("need", "together"), [(10**6, 2), (44 * 10**7, 2), (46 * 10**7, 1)])
def test_tasks_reuse_streams_and_share_a_gpu_only_if_both_fit(card, need, together):
    streams, most = visits(need, together)
    assert (len(streams), most) == (2 * together, together)
    assert visits(need, together)[0] == streams


def test_a_failed_task_gives_its_streams_back(card):
    for _ in range(3):
        with pytest.raises(ZeroDivisionError), devices._shared_gpu(CUDA).borrow_streams(8 * 10**8):
            raise ZeroDivisionError
    assert visits(10**6, 2)[1] == 2


def test_a_job_too_large_for_the_gpu_is_refused_before_any_read(card, monkeypatch):
    monkeypatch.setattr(devices, "has_fast_float64", lambda name: True)
    X, y = regression(100)
    source, wide = CountingSource(X), rff.RandomFourierFeatures(11_008)
    assert rff.plan(source.lazy(50), y, rff.RandomFourierFeatures(4096), device="cuda").n_samples
    with pytest.raises(MemoryError, match=r"needs 1\.1 GB on device='cuda', which has 900 MB"):
        rff.gram(source.lazy(50), y, wide, device="cuda")
    assert source.passes == 0


@pytest.mark.parametrize(("slowdown", "expected"), [(1, True), (2, True), (16, False), (44, False)])
def test_float64_is_judged_by_its_time(card, monkeypatch, slowdown, expected):
    seconds = {torch.float32: 1e-3, torch.float64: slowdown * 1e-3}
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(devices, "_time_product", lambda device, dtype: seconds[dtype])
    assert devices.has_fast_float64("cuda") is expected


def test_auto_is_float64_where_float32_is_reduced(card):
    torch.set_float32_matmul_precision("high")
    try:
        assert devices.has_fast_float64("cuda")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_products_are_timed_by_their_best_run(monkeypatch):
    clock = iter([0, 9, 10, 13, 20, 22, 30, 34, 40, 45])
    monkeypatch.setattr(devices, "_TIMED_ORDER", 8)
    monkeypatch.setattr(devices, "time", type("Clock", (), {"perf_counter": clock.__next__}))
    assert devices._time_product.__wrapped__(torch.device("cpu"), torch.float64) == 2


class PeakBytes(TorchDispatchMode):
    """Records the most bytes that tensors held at any one time."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            if (place := storage.data_ptr()) not in self.live:
                self.live[place] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, place)
            self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.slow
@pytest.mark.parametrize(("p", "D", "block"), [(4, 600, 64), (300, 40, 200), (8, 250, 500)])
@pytest.mark.parametrize(
    ("kind", "precision"),
    [(rff.RandomFourierFeatures, name) for name in ("int8", "float32", "float64")]
    + [(partial(rff.NystromFeatures, kernel=name), "float64") for name in ("rbf", "matern")],
)
def test_the_budget_bounds_what_tensors_hold(monkeypatch, p, D, block, kind, precision):
    monkeypatch.setattr(features, "CPU_BAND_VALUES", sizes.GPU_BAND_VALUES)
    X, Y = regression(1000, p)
    feature_map = map_of(kind(D).fit(X)).raw
    with PeakBytes() as summing:
        products.TorchAccumulator(feature_map, Targets(labels=False), precision, block)(X, Y, None)
    assert summing.peak <= sizes.cross_product_bytes(p, D, 4, block, precision) <= 4 * summing.peak
    with PeakBytes() as predicting:
        products.project_on_device(feature_map, precision, block, "cpu", X, np.ones((3, D)))
    assert 0 < predicting.peak <= sizes.feature_bytes(p, D, 3, block) + Y.nbytes
    with PeakBytes() as descending:
        settings = feature_map, precision, block, "cpu"
        products.back_project_on_device(*settings, X, np.ones((3, D)), lambda _, scores: scores)
    assert 0 < descending.peak <= sizes.feature_bytes(p, D, 3, block)
