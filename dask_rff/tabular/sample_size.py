"""How many rows a self-tuning model fits in memory, and how much memory that takes.

The sample shrinks as the table gets wider or has more outputs, so that the memory has a bound in
every direction. `method.py` draws it. Any other rows are left to the layers of `regions/`.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from dask_rff.encoding.words import read_texts
from dask_rff.engine.threads import N_DRIVER_THREADS
from dask_rff.inputs.raw import TEXT, RawRows, decode_dictionary
from dask_rff.tabular.target_transform import MAX_CLASSES
from dask_rff.utils.arrays import Matrix

# The documented bounds on the sample. Between them it has 2²⁵ encoded numbers, or 270 MB.
MAX_SAMPLE_ROWS = 500_000
_MIN_SAMPLE_ROWS = 10_000
_SAMPLE_ENTRIES = 2**25
# The documented limit on its rows times outputs.
_MAX_SCORES = 2**23
# A longer table has a smaller sample, since its layers do the rest for less, and on every worker.
_LONG_TABLE_SAMPLE_ROWS = 100_000
# It is larger if it would have fewer rows than this without the most common target. Rare classes
# leave too few held-out rows to prove a layer, so the sample has to do more for them.
_MIN_MINORITY_ROWS = 5000
# Layers are chosen on rows that the sample lacks, so a table that has layers must have such rows.
_MAX_SAMPLED_SHARE = 0.9
# A column is taken to become this many. The encoder's own guess would vary with the file's types.
_ASSUMED_WIDTH_PER_COLUMN = 4
# Up to this many rows of every class are added, however rare it is, within a share of the scores.
MAX_ROWS_PER_CLASS = 20
_MIN_ROWS_PER_CLASS = 2
_CLASS_ROWS_SHARE = 0.25

# A rough model of the seconds that a row needs, which only `time_limit` uses. Encoding and binning
# then take under half of the time.
_SECONDS_PER_ROW = 1e-5
_SECONDS_PER_COLUMN = 2.5e-6
_SECONDS_PER_OUTPUT = 5e-6
_SECONDS_PER_CHARACTER = 1.5e-6
# A shorter cell is no free text, and its characters cost nothing.
_MIN_TEXT_BYTES = 20
_PROBED_ROWS = 200
_MIN_HURRIED_ROWS = 500

# Measured by benchmarks/budgets.py. The driver holds these bytes for each encoded number, each raw
# one and each score of the sample, and each thread that boosts holds more scores.
_BYTES_PER_ENTRY = 28
_BYTES_PER_RAW_ENTRY = 60
_BYTES_PER_SCORE = 160
_THREAD_BYTES_PER_SCORE = 70
# The kernel's features and matrices, by the row and at most.
_KERNEL_BYTES_PER_ROW = 3e4
_MAX_KERNEL_BYTES = 7e8
# The knots of a column's scale and bins.
_BYTES_PER_COLUMN = 1e5
# The trees and grids, for each score and at most.
_CELL_BYTES_PER_SCORE = 2000
_MAX_CELL_BYTES = 4e8


@dataclass(frozen=True)
class SampleSize:
    """The rules for a table with this many columns and outputs. Two classes count as two."""

    n_columns: int
    n_outputs: int
    time_limit: float
    # The result of `text_length`, once rows have been read.
    text_length: float = 0.0

    @property
    def max_rows(self) -> int:
        """The most rows that a table can have and be fitted wholly in memory."""
        by_width = _SAMPLE_ENTRIES // (_ASSUMED_WIDTH_PER_COLUMN * self.n_columns)
        by_outputs = _MAX_SCORES // self.n_outputs
        row_seconds = _SECONDS_PER_ROW + _SECONDS_PER_COLUMN * self.n_columns
        row_seconds += _SECONDS_PER_OUTPUT * self.n_outputs
        row_seconds += _SECONDS_PER_CHARACTER * self.text_length
        by_time = max(self.time_limit / row_seconds, _MIN_HURRIED_ROWS)
        return int(min(max(by_width, _MIN_SAMPLE_ROWS), by_outputs, by_time, MAX_SAMPLE_ROWS))

    @property
    def rows_per_class(self) -> int:
        affordable = _CLASS_ROWS_SHARE * self.max_rows / self.n_outputs
        return int(np.clip(affordable, _MIN_ROWS_PER_CLASS, MAX_ROWS_PER_CLASS))

    def n_sampled(self, n_rows: int, minority_share: float) -> int:
        """Return the number of random rows that the global model is fitted on."""
        max_rows = self.max_rows
        if n_rows <= max_rows:
            return n_rows
        if n_rows > MAX_SAMPLE_ROWS:
            for_minority = _MIN_MINORITY_ROWS / max(minority_share, 1 / n_rows)
            max_rows = min(max_rows, int(max(_LONG_TABLE_SAMPLE_ROWS, for_minority)))
        return min(max_rows, int(_MAX_SAMPLED_SHARE * n_rows))

    def driver_bytes(self, n_sampled: int, encoded_width: int) -> float:
        """Return the peak memory of fitting this many rows."""
        score_bytes = _BYTES_PER_SCORE + N_DRIVER_THREADS * _THREAD_BYTES_PER_SCORE
        row_bytes = _BYTES_PER_ENTRY * encoded_width + score_bytes * self.n_outputs
        column_bytes = _BYTES_PER_COLUMN + _BYTES_PER_RAW_ENTRY * n_sampled
        kernel_bytes = min(_KERNEL_BYTES_PER_ROW * n_sampled, _MAX_KERNEL_BYTES)
        cell_bytes = min(_CELL_BYTES_PER_SCORE * n_sampled * self.n_outputs, _MAX_CELL_BYTES)
        return n_sampled * row_bytes + self.n_columns * column_bytes + kernel_bytes + cell_bytes


def costliest_class_counts(n_rows: int | None) -> list[int]:
    """Return the numbers of classes among which is the one that needs the most memory."""
    # With more classes than this, the sample has to shrink.
    at_limit = _MAX_SCORES // min(n_rows or MAX_SAMPLE_ROWS, MAX_SAMPLE_ROWS)
    return [2, min(at_limit, MAX_CLASSES), MAX_CLASSES]


def is_lean(n_rows: int, n_sampled: int) -> bool:
    """Whether layers will do the fine work, as they do unless rare classes enlarged the sample."""
    return (
        n_rows > MAX_SAMPLE_ROWS and n_sampled <= (1 + _CLASS_ROWS_SHARE) * _LONG_TABLE_SAMPLE_ROWS
    )


def text_length(X: Matrix) -> float:
    """Return the mean bytes of free text in one of these raw rows."""
    columns = RawRows.of(X[:_PROBED_ROWS]).columns
    texts = [read_texts(column) for column in columns if decode_dictionary(column).type == TEXT]
    lengths = [pc.mean(pc.binary_length(text)).as_py() or 0 for text in texts]
    return float(sum(length for length in lengths if length > _MIN_TEXT_BYTES))


def label_counts(y: Matrix) -> Matrix:
    """Return the number of rows that have each distinct value of a vector."""
    codes, _ = pd.factorize(y, use_na_sentinel=False)
    return np.bincount(codes)


def minority_share(y: Matrix) -> float:
    """Return the share of the rows whose one target is not its most common value."""
    return 1.0 if y.ndim > 1 else float(1 - label_counts(y).max() / len(y))
