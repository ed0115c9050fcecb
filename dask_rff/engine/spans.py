"""Which rows each task takes.

Spans follow from the chunks, D and the arguments alone, never from the workers, so that the
order of summation, and with it every bit of the result, is the same on any cluster.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self, TypeAlias

from dask_rff.utils.arrays import default_block_size

# The rows of one task, or where the lengths of the chunks are unknown, the number of its chunk.
Span: TypeAlias = slice | int

# Short inputs are cut into this many spans, to keep every core busy.
_FEWEST_SPANS = 16
# Long ones into no more than this many where their bytes allow, to keep the graph small.
_MOST_SPANS = 4096
# A span pays for a few sweeps of its D×D partial, which this many blocks outweigh.
_FEWEST_BLOCKS, _MOST_BLOCKS = 4, 64


@dataclass(frozen=True)
class TaskSize:
    """The block size, and the bounds on the rows of one span."""

    block_size: int
    shortest: int
    longest: int
    most_bytes: int = 2**25
    # Whether a task takes its X as it is, if that is on a GPU.
    on_gpu: bool = False

    @classmethod
    def of(cls, n_components: int, block_size: int | None = None, groups: int = 1) -> Self:
        """Return the sizes for D features, where a span is dealt among `groups` partials."""
        usual = default_block_size(n_components)
        block = block_size or usual
        return cls(
            block, _FEWEST_BLOCKS * min(block, usual) * groups, _MOST_BLOCKS * usual * groups
        )

    def cut(self, lengths: Sequence[int], row_bytes: float) -> list[slice]:
        """Return spans that join small chunks of these lengths and cut large ones evenly."""
        n_rows = sum(lengths)
        longest = max(self.longest, n_rows // _MOST_SPANS)
        wanted = min(-(-n_rows // _FEWEST_SPANS), longest, int(self.most_bytes / row_bytes))
        target = self._whole_blocks(max(wanted, self.shortest))
        bounds, start = [0], 0
        for length in lengths:
            stop = start + length
            if stop - bounds[-1] > target and start > bounds[-1]:
                bounds.append(start)
            if length > target:
                parts = -(-length // target)
                step = self._whole_blocks(-(-length // parts))
                bounds.extend(range(start + step, stop, step))
            start = stop
        return [slice(a, b) for a, b in pairwise([*bounds, start]) if b > a]

    def _whole_blocks(self, n_rows: int) -> int:
        return -(-n_rows // self.block_size) * self.block_size
