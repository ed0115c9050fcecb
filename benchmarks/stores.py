"""The command line on a store far larger than its memory: N = 1.5·10⁷, p = 128, D = 256."""

import contextlib
import io
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.tools import data, header, repeated_store, row, with_peak_memory
from dask_rff import RandomFourierFeatures, gram, open_array
from dask_rff.cli.main import main as command
from dask_rff.engine.checkpoints.tree import Checkpoint

N, P, CHUNK = 15_000_000, 128, 20_000


def timed(store, line):
    start = time.perf_counter()
    with contextlib.chdir(store), contextlib.redirect_stdout(io.StringIO()):
        if line:
            command(line.split())
        else:
            open_array("X").map_blocks(lambda chunk: chunk[:1].copy(), dtype="f4").compute()
    return time.perf_counter() - start


def checkpoint_cost(store):
    """The time inside the checkpoint itself, since two whole runs differ by more than that."""
    (X, Y), spent = data(1_500_000), {"open": [], "write": []}

    def clocked(name, function):
        def run(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            spent[name].append(time.perf_counter() - start)
            return result

        return mock.patch.object(Checkpoint, name, run)

    start = time.perf_counter()
    with clocked("open", Checkpoint.open), clocked("write", Checkpoint.write):
        gram(
            X, Y, RandomFourierFeatures(2048, gamma=0.01), checkpoint=store / "work", progress=False
        )
    whole = time.perf_counter() - start
    # A write is counted as if it held up every thread.
    cost = sum(spent["open"]) + sum(spent["write"])
    print(
        f"\nA checkpoint takes {cost:.1f} s, or {cost / whole:.1%}, of the {whole:.0f} s of a "
        f"summary at N = 1,500,000 and D = 2,048, in {len(spent['write'])} writes."
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder)
        size = repeated_store(store, N, *data(CHUNK, P, 1))
        print(f"The store takes {size / 1e9:.1f} GB on disk.\n")
        header("Step", "Seconds", "MB/s", "Time over reading", "Peak, MB", "Store over peak")
        steps = {
            "Read alone": "",
            "fit": "fit X Y -o model --n-components 256 --gamma 0.004",
            "predict": "predict model X -o predictions",
        }
        alone = None
        for name, line in steps.items():
            seconds, peak = with_peak_memory(timed, store, line)
            alone = alone or seconds
            speed = f"{seconds:.1f}", f"{size / 1e6 / seconds:.0f}", f"{seconds / alone:.1f}×"
            row(name, *speed, f"{peak / 1e6:.0f}", f"{size / peak:.0f}×")
        checkpoint_cost(store)
