"""Real processes that are killed, interrupted or short of space."""

import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr

from dask_rff import KernelRidge, RandomFourierFeatures, gram, load, open_array, save, write_array
from dask_rff.cli.main import main
from tests.platforms import needs_rlimits, needs_signals
from tests.support import CountingSource, regression, resuming

X, Y = regression(4000)
SMALL = KernelRidge(RandomFourierFeatures(8)).fit(X, Y)
PRELUDE = """
import os, threading
import dask.array as da, numpy as np, zarr
from dask_rff import *
from tests.support import regression
X, Y = regression(4000)

def hang(*_):
    # One write, since several threads may hang at once.
    os.write(1, b"ready\\n")
    threading.Event().wait()

def hanging_after(n_chunks):
    reads = iter(range(99))
    read = lambda chunk: hang() if next(reads) == n_chunks else chunk
    return da.from_array(X, chunks=(100, 4)).map_blocks(read, meta=X[:0])
"""


@contextmanager
def child(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=Path(__file__).parents[2], **pipes, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def kill_when_ready(code):
    with child("-c", PRELUDE + textwrap.dedent(code)) as process:
        line = process.stdout.readline()
        process.kill()
        assert line == "ready\n", process.stderr.read()


def test_a_killed_fit_resumes_to_the_same_bits(tmp_path):
    kill_when_ready(f"""
        import dask
        dask.config.set(scheduler="synchronous")
        features = RandomFourierFeatures(16, gamma=1.0)
        KernelRidge(features, block_size=10).fit(hanging_after(32), Y, checkpoint={str(tmp_path)!r})
    """)
    model, source = (
        KernelRidge(RandomFourierFeatures(16, gamma=1.0), block_size=10),
        CountingSource(X),
    )
    # Of 40 spans, 30 were done and at most 8 of those lost.
    with resuming("(2,[2-9]|3,0)00 of 4,000"):
        model.fit(source.lazy(100), Y, checkpoint=tmp_path)
    assert len(set(source.reads)) == 4000
    whole = gram(da.from_array(X, chunks=(100, 4)), Y, model.features, block_size=10)
    np.testing.assert_array_equal(model.gram_.S, whole.S)
    np.testing.assert_array_equal(model.gram_.G0, whole.G0)


@pytest.mark.parametrize("replacing", [False, True])
def test_a_killed_save(tmp_path, replacing):
    if replacing:
        save(SMALL, tmp_path)
    kill_when_ready(f"""
        from fsspec.implementations.local import LocalFileSystem as Disk
        write, calls = Disk.pipe_file, iter(range(99))
        Disk.pipe_file = lambda *a, **k: hang() if next(calls) == 7 else write(*a, **k)
        save(KernelRidge().fit(X, Y), {str(tmp_path)!r}, overwrite=True)
    """)
    if replacing:
        np.testing.assert_array_equal(load(tmp_path).predict(X), SMALL.predict(X))
    else:
        with pytest.raises(ValueError, match="incomplete"):
            load(tmp_path)
    save(SMALL, tmp_path, overwrite=True)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("replacing", [False, True])
def test_a_killed_write(tmp_path, replacing):
    path = tmp_path / "out"
    if replacing:
        write_array(Y, path)
    kill_when_ready(f"write_array(hanging_after(20), {str(path)!r}, overwrite=True)")
    if replacing:
        np.testing.assert_array_equal(open_array(path), Y)
    else:
        with pytest.raises(ValueError, match="incomplete"):
            open_array(path)
    write_array(X, path, overwrite=True)
    np.testing.assert_array_equal(open_array(path), X)
    assert list(tmp_path.iterdir()) == [path]


def test_a_killed_fit_leaves_no_rows_on_disk(tmp_path):
    code = f"""
        import dask
        from dask_rff.engine import cache
        from dask_rff.storage.scratch import SpillFile
        dask.config.set({{"temporary-directory": {str(tmp_path)!r}}})
        cache.MAX_BYTES_IN_MEMORY, SpillFile.read = 1000, hang
        DiffusionClassifier(preprocess=None).fit(X, Y[:, 0] > 0)
    """
    kill_when_ready(code)
    assert not list(tmp_path.iterdir())


@needs_rlimits
def test_running_out_of_space_loses_nothing(tmp_path):
    save(SMALL, tmp_path / "model")
    write_array(Y, tmp_path / "array")
    before = sorted(tmp_path.rglob("*"))
    code = f"""
        import os
        import resource
        os.chdir({str(tmp_path)!r})
        model = KernelRidge(RandomFourierFeatures(200, gamma=1.0)).fit(X, Y)
        growing = da.from_array(np.vstack([0 * X, X]), chunks=(4000, 4))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        for call in (
            lambda: save(model, "model", overwrite=True),
            lambda: write_array(growing, "array", overwrite=True),
            lambda: save(model, "new/model"),
            lambda: write_array(growing, "new/array"),
            lambda: model.fit(X, Y, checkpoint="new/work"),
        ):
            try:
                call()
            except OSError as error:
                print(error.strerror)
    """
    with child("-c", PRELUDE + textwrap.dedent(code)) as process:
        output, errors = process.communicate()
    assert output.splitlines() == ["File too large"] * 5, errors
    assert [path for path in sorted(tmp_path.rglob("*")) if "new" not in path.parts] == before
    np.testing.assert_array_equal(load(tmp_path / "model").coef_, SMALL.coef_)
    np.testing.assert_array_equal(open_array(tmp_path / "array"), Y)
    for opener, name in ((load, "model"), (open_array, "array")):
        with pytest.raises(ValueError, match="incomplete"):
            opener(tmp_path / "new" / name)
    model = KernelRidge(RandomFourierFeatures(200, gamma=1.0))
    resumed = model.fit(X, Y, checkpoint=tmp_path / "new/work").coef_
    np.testing.assert_array_equal(resumed, model.fit(X, Y).coef_)


@needs_signals
def test_ctrl_c_leaves_the_checkpoint_good(tmp_path):
    for name, values in zip("XY", regression(100_000), strict=True):
        zarr.create_array(tmp_path / name, data=values)
    paths = [str(tmp_path / name) for name in ("X", "Y", "g", "work")]
    code = f"""
        from dask_rff.cli.main import main
        from dask_rff.engine.checkpoints.folder import PartFolder

        def write_and_hang(*arguments, write=PartFolder.write, first=threading.Lock()):
            write(*arguments)
            with first:
                hang()

        PartFolder.write = write_and_hang
        main({["gram", *paths[:2], "-o", paths[2], "--checkpoint", paths[3]]!r})
    """
    with child("-c", PRELUDE + textwrap.dedent(code)) as process:
        assert process.stdout.readline() == "ready\n", process.stderr.read()
        process.send_signal(signal.SIGINT)
        assert process.communicate() == ("", "dask-rff: stopped: interrupted\n")
        assert process.returncode == 130
    assert not (tmp_path / "g").exists()
    with resuming(r"are done\.$"):
        resumed, whole = (gram(*paths[:2], None, checkpoint=folder) for folder in (paths[3], None))
    np.testing.assert_array_equal(resumed.S, whole.S)


def test_another_process_resumes_a_fit_on_parquet(tmp_path):
    pd.DataFrame(X, columns=list("abcd")).to_parquet(tmp_path / "t.parquet")
    command = ["gram", str(tmp_path / "t.parquet"), "d", "--n-components", "8", "--overwrite"]
    command += ["-o", str(tmp_path / "g"), "--checkpoint", str(tmp_path / "work")]
    main(command)
    with child("-m", "dask_rff", *command) as process:
        notice = (
            f"dask-rff: warning: Resuming from the checkpoint {tmp_path / 'work'}, in which 4,000 "
            "of 4,000 rows are done.\n"
        )
        assert (process.communicate()[1], process.returncode) == (notice, 0)
