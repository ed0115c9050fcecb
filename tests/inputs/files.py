"""Writing a text to a file in the current folder, and opening it."""

from pathlib import Path

import pandas as pd

from dask_rff import open_table
from dask_rff.inputs.delimited import content, footer, layout, scan

TEXT = pd.StringDtype("pyarrow")


def use_blocks_of(size, patch):
    patch.setattr(scan, "BLOCK_BYTES", size)
    patch.setattr(scan, "_MIN_BYTES_PER_COLUMN", 1)
    patch.setattr(footer, "MAX_FOOTER_BYTES", 16)
    patch.setattr(layout, "_PREVIEW_BYTES", 64)
    patch.setattr(content, "_CELLS_PER_BAND", 50)


def written(text, name="t.csv"):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return name


def opened(text, name="t.csv", /, **options):
    return open_table(written(text, name), **options)


def read(text, name="t.csv", /, **options):
    return opened(text, name, **options).compute(scheduler="synchronous")
