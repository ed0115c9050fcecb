import dask
import dask.array as da
import pytest

from dask_rff import DiffusionClassifier, DiffusionMap, RandomFourierFeatures, gram, plan
from tests.support import CountingSource, regression, unknown_lengths

X, Y = regression(500)


@pytest.mark.parametrize("gamma", [1.0, "median"])
def test_the_plan_reads_nothing_and_foretells_the_run(gamma):
    source = CountingSource(X)
    arguments = source.lazy(70), Y, RandomFourierFeatures(16, gamma=gamma)
    expected = plan(*arguments, block_size=8)
    assert source.passes == 0
    g = gram(*arguments, block_size=8)
    assert (g.n_blocks, g.n_samples, source.passes) == (expected.n_blocks, 500, expected.n_passes)
    assert f"blocks         {g.n_blocks}, of up to 8 rows" in repr(expected)


def test_unknown_lengths():
    job = plan(unknown_lengths(X, 70), unknown_lengths(Y, 70), RandomFourierFeatures(16))
    assert (job.n_samples, job.n_blocks, job.n_passes) == (None, None, 2)


def test_fewer_threads_run_where_memory_is_short(monkeypatch):
    rows = da.zeros((10**6, 8), chunks=(10**4, 8))
    arguments = rows, rows[:, 0], RandomFourierFeatures(4096)
    with dask.config.set(num_workers=16):
        monkeypatch.setattr("distributed.system.MEMORY_LIMIT", 10**12)
        roomy = plan(*arguments)
        monkeypatch.setattr(
            "distributed.system.MEMORY_LIMIT", roomy.peak_memory - roomy.worker_memory // 2
        )
        tight = plan(*arguments)
    assert 1 < tight.n_threads < roomy.n_threads == 16
    assert tight.n_tasks == roomy.n_tasks


@pytest.mark.parametrize("model", [DiffusionMap(3), DiffusionClassifier(3)])
def test_the_plan_of_a_diffusion_model_foretells_its_reads(model):
    X, y = regression(2000)
    source, labels = CountingSource(abs(X)), y.reshape(2000, -1)[:, 0] > 0
    planned = model.plan(lazy := source.lazy(500), labels)
    assert (planned.n_samples, source.passes) == (2000, 0)
    model.fit(lazy, labels)
    assert source.passes == planned.n_passes
