"""Dividing the rows of a dataset into spans. `dataset.py` makes one task for each span.

A *span* is the consecutive rows that one task processes: several small chunks, or part of a large
one. Within its span, a task computes the D features of one *block* of rows at a time.

Spans depend only on the chunks, D and the user's arguments, never on the workers. So the order of
summation, and with it every bit of the result, is the same on any cluster.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self, TypeAlias

from dask_rff.utils.arrays import default_block_size

# A slice of rows or, where the lengths of the chunks are unknown, the index of one chunk.
Span: TypeAlias = slice | int

# A short input is divided into this many spans, to keep every core busy. A heuristic.
_MIN_SPANS = 16
# A long input is divided into at most this many, where the limit on bytes allows, to keep the graph
# small. A heuristic.
_MAX_SPANS = 4096
# Each span costs a few sweeps over its D×D partial result, which the work of this many blocks
# outweighs. A heuristic.
_MIN_BLOCKS_PER_SPAN = 4
# The usual upper limit on the blocks of a span. A heuristic.
_MAX_BLOCKS_PER_SPAN = 64
# The usual upper limit on the input bytes of a span, 32 MiB. A heuristic.
_MAX_SPAN_BYTES = 2**25


@dataclass(frozen=True)
class TaskSize:
    """The block size, and the bounds from which `cut` chooses the length of a span."""

    # The number of rows whose features are computed at once.
    block_size: int
    # The lower bound on the target length of a span, in rows. It overrides both upper bounds.
    min_rows: int
    # The upper bound in rows. It is exceeded if there would be more than `_MAX_SPANS` spans.
    max_rows: int
    # The upper bound in bytes of input.
    max_bytes: int = _MAX_SPAN_BYTES
    # Whether a task accepts an X that is on a GPU, so that it need not be copied to the host.
    on_gpu: bool = False

    @classmethod
    def of(cls, n_components: int, block_size: int | None = None, groups: int = 1) -> Self:
        """Return the sizes for computing `n_components` features of each row.

        `groups` is the number of partial results among which a task divides its rows, such as one
        for each fold. Spans are that many times longer, so that each result gets enough rows.
        """
        default_size = default_block_size(n_components)
        block_size = block_size or default_size
        min_rows = _MIN_BLOCKS_PER_SPAN * min(block_size, default_size) * groups
        max_rows = _MAX_BLOCKS_PER_SPAN * default_size * groups
        return cls(block_size, min_rows, max_rows)

    def cut(self, lengths: Sequence[int], row_bytes: float) -> list[slice]:
        """Return spans that cover chunks of these lengths, whose rows take `row_bytes` each.

        Consecutive small chunks are joined up to the target length. A larger chunk is split evenly.
        """
        target_length = self._target_length(sum(lengths), row_bytes)
        boundaries = [0]
        chunk_start = 0
        for length in lengths:
            chunk_stop = chunk_start + length
            span_start = boundaries[-1]
            if chunk_stop - span_start > target_length and chunk_start > span_start:
                # This chunk would make the current span too long, so it starts a new one.
                boundaries.append(chunk_start)
            if length > target_length:
                n_parts = _ceil_divide(length, target_length)
                part_length = self._round_up_to_blocks(_ceil_divide(length, n_parts))
                boundaries.extend(range(chunk_start + part_length, chunk_stop, part_length))
            chunk_start = chunk_stop
        boundaries.append(chunk_start)
        return [slice(start, stop) for start, stop in pairwise(boundaries) if stop > start]

    def _target_length(self, n_rows: int, row_bytes: float) -> int:
        """Return the number of rows to aim at in each span, which is a whole number of blocks."""
        limit_for_parallelism = _ceil_divide(n_rows, _MIN_SPANS)
        limit_from_rows = max(self.max_rows, n_rows // _MAX_SPANS)
        limit_from_bytes = int(self.max_bytes / row_bytes)
        length = min(limit_for_parallelism, limit_from_rows, limit_from_bytes)
        return self._round_up_to_blocks(max(length, self.min_rows))

    def _round_up_to_blocks(self, n_rows: int) -> int:
        return _ceil_divide(n_rows, self.block_size) * self.block_size


def span_length(span: Span) -> int | None:
    """Return the number of rows in a span, or None for a chunk of unknown length."""
    return span.stop - span.start if isinstance(span, slice) else None


def _ceil_divide(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
