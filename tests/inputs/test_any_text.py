"""Random tables come back whole, and random bytes give a table or a ValueError.

`FUZZ_SECONDS=600 pytest tests/inputs/test_any_text.py` fuzzes for longer.
"""

import csv
import io
import os
import random
import signal
import subprocess
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.inputs.files import read, use_blocks_of
from tests.platforms import needs_rlimits

SEPARATORS = st.sampled_from(",;\t|")
ENDS = st.sampled_from(["\n", "\r\n", "\r"])
CELLS = st.lists(st.text('ab,;|\t"\n\r\\é ', max_size=10), min_size=2, max_size=25)
BLOCKS = st.integers(8, 200)


def read_in_blocks(text, size, **options):
    with pytest.MonkeyPatch.context() as patch:
        use_blocks_of(size, patch)
        return list(read(text, **options).itertuples(index=False))


@settings(max_examples=150)
@given(CELLS, SEPARATORS, ENDS, BLOCKS, st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_a_well_quoted_table_comes_back_whole(cells, separator, end, size, quoting):
    rows = [(i, f"x{cell}x", i / 4) for i, cell in enumerate(cells)]
    lines = []
    for row in [("n", "s", "q"), *rows]:
        csv.writer(line := io.StringIO(), delimiter=separator, quoting=quoting).writerow(row)
        lines.append(line.getvalue().removesuffix("\r\n"))
    assert read_in_blocks(end.join(lines), size) == rows


@settings(max_examples=150)
@given(st.lists(st.text('a" ', max_size=3), min_size=2, max_size=25), SEPARATORS, ENDS, BLOCKS)
def test_stray_quotation_marks_lose_no_row_in_silence(cells, separator, end, size):
    lines = [separator.join(map(str, row)) for row in [("n", "s"), *enumerate(cells)]]
    try:
        found = read_in_blocks(end.join(lines), size)
    except ValueError as error:
        found = str(error)
    if isinstance(found, str):
        assert found.startswith("Line ")
    else:
        assert [row.n for row in found] == list(range(len(cells)))


PIECES = [
    *(bytes([byte]) for byte in b',,,;;\t|\n\n\n\r"""\\ .-+/:()%$e\x00\x1a\xff'),
    *b"0 1 12 007 1.5 1,234 1e400 99999999999999999999 2024-02-30 31/01/2024 25:61".split(),
    *"a b NA true Total sep=; # é １２ \ufeff \u2028 Jan Q3 PM Z days kg inf".encode().split(),
]


def fuzz(seconds):
    """Read random and damaged tables under caps on time and memory. Return how many there were."""
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
    warnings.simplefilter("ignore", UserWarning)
    end, seed = time.monotonic() + seconds, 0
    while seed < 200 or time.monotonic() < end:
        rng = random.Random(seed := seed + 1)
        cell = [b"".join(rng.choices(PIECES, k=rng.randint(0, 4))) for _ in range(1 + seed % 5)]
        plain = [piece for piece in PIECES if len(piece) > 1]
        text = [
            b"".join(rng.choices(PIECES, k=rng.randint(0, 80))),
            b"a,b\n" + b"".join(b"%s,%s\n" % tuple(rng.choices(cell, k=2)) for _ in range(6)),
            b"a;b\n" + b"".join(b"%s;%s\n" % (rng.choice(plain), cell[0]) for _ in range(3)),
            b"a,b\n1,2\n" + cell[0] * rng.choice([10, 3000]) + cell[-1],
        ][seed % 4]
        Path("seed").write_text(str(seed))
        signal.alarm(30)
        with suppress(ValueError):
            read_in_blocks(text, rng.choice([16, 2**20]) if len(text) < 999 else 2**20)
    return seed


@pytest.mark.slow
@needs_rlimits
def test_fuzzed_bytes_give_a_table_or_a_value_error():
    seconds = os.environ.get("FUZZ_SECONDS", 0)
    code = f"from tests.inputs.test_any_text import fuzz; print(fuzz({seconds}))"
    root = {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | root, capture_output=True, text=True
    )
    assert done.returncode == 0, (Path("seed").read_text(), done.stderr[-3000:])
    assert int(done.stdout) >= 200
