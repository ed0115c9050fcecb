"""X, y and any other per-row inputs of a job, aligned by position whatever their chunks.

Every pass, sample and prediction starts from a `Dataset`, which divides the rows into *spans* (the
consecutive rows that one task processes) and creates the tasks that read them.

A *source* is the values of one input, in memory or as a Dask array. A dataset is *counted* if the
length of every chunk is known, which is not so for most Dask dataframes until they have been read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import TYPE_CHECKING, Self

import pandas as pd
import scipy.sparse

from dask_rff.engine.chunks import ChunkedRead, ChunkLayout, assemble_span
from dask_rff.engine.graph import Graph, Node, SpanTasks
from dask_rff.engine.rows import RowFunction, RowMapper, Rows, call_shared, encode_and_apply
from dask_rff.engine.spans import Span, TaskSize, span_length
from dask_rff.inputs.frames import is_frame_array
from dask_rff.inputs.opening import Input, Source, is_lazy, open_any, open_vector
from dask_rff.inputs.text_numbers import parse_numbers
from dask_rff.utils.arrays import FLOAT64_BYTES, Array, Data, Matrix, Names, RowEncoding
from dask_rff.utils.caching import cached_property
from dask_rff.utils.keys import task_name
from dask_rff.utils.warning import warn

if TYPE_CHECKING:
    from dask.task_spec import Task
    from dask.typing import Key

# The fraction of non-zero entries assumed for a sparse Dask array, as Dask does not know it.
# A heuristic.
_ASSUMED_DENSITY = 0.1
# A stored entry of a CSR matrix has a float64 value and an int32 column index.
_CSR_ENTRY_BYTES = 12
# A row of a CSR matrix has one offset, of at most 64 bits.
_CSR_ROW_BYTES = 8


@dataclass(frozen=True, eq=False)
class Dataset:
    """The inputs of a job, which have one row for each sample. No row is read on construction."""

    # Each input by the name that errors call it: "X", "y", "sample_weight" or "folds".
    sources: Mapping[str, Source]
    # The names of the columns of X. Without them, errors give column numbers.
    names: Names = None
    # Whether a dataset with no rows is allowed.
    may_be_empty: bool = False
    # The names of the columns of y, if it has any.
    target_names: Names = None
    # If the chunks had to be counted, the dataset as it was before that.
    uncounted: Dataset | None = None
    # If X is a raw table, the function that turns its rows into numbers as they are read.
    encoding: RowEncoding | None = None
    # Whether rows with a missing target are to be left out, rather than refused.
    allows_missing_y: bool = False
    # Whether the sampling read found any such rows.
    has_missing_y: bool = False

    @classmethod
    def of(cls, X: Input, sample_weight: Data = None, **others: Input) -> Self:
        """Align X with the user's `sample_weight`, and with other opened inputs such as `y`."""
        inputs = {"X": X, **others}
        if sample_weight is not None:
            inputs["sample_weight"] = _open_weights(sample_weight)
        indexes = {name: item.index for name, item in inputs.items() if item.index is not None}
        _check_indexes(indexes)
        sources = {name: item.values for name, item in inputs.items()}
        target_names = others["y"].names if "y" in others else None
        return cls(sources, X.names, target_names=target_names, encoding=X.encoding)

    def __post_init__(self) -> None:
        self._convert_frames_jointly()
        self._check_row_counts()

    @property
    def X(self) -> Source:
        return self.sources["X"]

    @property
    def width(self) -> int:
        """The number of columns of X as tasks get it, which is after any encoding."""
        return self.X.shape[1] if self.encoding is None else self.encoding.width

    @property
    def n_rows(self) -> int | None:
        """The number of rows, or None if no source knows its length."""
        for source in self.sources.values():
            if has_known_length(source):
                return source.shape[0]
        return None

    @property
    def is_counted(self) -> bool:
        """Whether the length of every chunk of every source is known."""
        return all(map(has_known_length, self.sources.values()))

    @property
    def can_skip_counting(self) -> bool:
        """Whether a pass can start without first reading the rows to count them.

        It can if the lengths are known already. It can also try if every source has the same number
        of chunks, by pairing them chunk by chunk. But a raw X always needs counting, as a whole
        chunk may be too large once it is encoded.
        """
        if self.is_counted:
            return True
        chunk_counts = {
            source.numblocks[0] if is_lazy(source) else None for source in self.sources.values()
        }
        return len(chunk_counts) == 1 and self.encoding is None

    @property
    def row_bytes(self) -> float:
        """The bytes of one row of all sources, including the encoded copy of a raw X."""
        encoded_bytes = 0 if self.encoding is None else FLOAT64_BYTES * self.encoding.width
        return max(1, encoded_bytes + sum(map(row_bytes, self.sources.values())))

    @property
    def lengths(self) -> tuple[int, ...]:
        """The chunk lengths that the spans follow. They are NaN where they are unknown.

        They are those of the first source, unless the dataset is counted and a Dask array among the
        others has larger rows. A source in memory counts as one chunk.
        """
        first, *others = self.sources.values()
        candidates = [first]
        if self.is_counted:
            candidates.extend(filter(is_lazy, others))
        largest = max(candidates, key=row_bytes)
        return largest.chunks[0] if is_lazy(largest) else (largest.shape[0],)

    def with_lengths(self, lengths: Mapping[str, Sequence[int]]) -> Dataset:
        """Return the same dataset, with these chunk lengths declared for the named sources."""
        import dask.array as da

        sources = dict(self.sources)
        for name, chunk_lengths in lengths.items():
            array = sources[name]
            chunks = (tuple(chunk_lengths), *array.chunks[1:])
            sources[name] = da.Array(array.dask, array.name, chunks, meta=array)
        return replace(self, sources=sources, uncounted=self.uncounted or self)

    def with_stored_lengths(self) -> Dataset:
        """Return the dataset with the chunk lengths that its dataframes know without reading rows.

        Parquet footers hold them, for example. Unless every dataframe knows its own, the dataset is
        returned as it is.
        """
        frame_sources = self._frame_sources()
        lengths = {name: source.stored_lengths() for name, source in frame_sources.items()}
        if lengths and all(lengths.values()):
            return self.with_lengths(lengths)
        return self

    def spans(self, task_size: TaskSize) -> Sequence[Span]:
        """Return the span of each task: slices of rows if counted, and otherwise chunk indices."""
        if self.is_counted:
            return task_size.cut(self.lengths, self.row_bytes)
        return list(range(len(self.lengths)))

    def read(self, span: Span) -> Task:
        """Return a keyless task, to nest in another, that lists each source's rows of the span."""
        from dask.task_spec import Task, TaskRef

        reads: list[ChunkedRead | Matrix] = []
        chunk_keys: list[Key] = []
        for name, source in self.sources.items():
            if name in self._layouts:
                chunked_read, keys = self._layouts[name].plan_read(span)
                reads.append(chunked_read)
                chunk_keys.extend(keys)
            else:
                reads.append(source[span])
        return Task(None, assemble_span, reads, *map(TaskRef, chunk_keys))

    def span_tasks(
        self, function: Callable[[Rows], object], task_size: TaskSize, step: str
    ) -> SpanTasks:
        """Return a task for each span, which calls the function on its encoded and checked rows.

        The dashboard shows these tasks as `rff-<step>`.
        """
        from dask.task_spec import DataNode, Task, TaskRef

        row_function = RowFunction(
            function,
            input_names=tuple(self.sources),
            column_names=self.names,
            on_gpu=task_size.on_gpu,
            encoding=self.encoding,
            expects_complete_y=self.allows_missing_y and not self.has_missing_y,
            has_missing_y=self.has_missing_y,
        )
        shared_function = DataNode(task_name("map"), row_function)
        name = task_name(step)
        spans = self.spans(task_size)
        tasks = [
            Task((name, index), call_shared, TaskRef(shared_function.key), span, self.read(span))
            for index, span in enumerate(spans)
        ]
        steps = {task.key: span_length(span) for task, span in zip(tasks, spans, strict=True)}
        return SpanTasks(self.graph([shared_function]), tasks, steps)

    def row_mapper(self, function: Callable[[Matrix], Array], task_size: TaskSize) -> RowMapper:
        """Return what a task calls on its span of X, for a function with a result for each row."""
        return RowMapper(
            partial(encode_and_apply, function, self.encoding),
            input_names=("X",),
            column_names=self.names,
            on_gpu=task_size.on_gpu,
            encoding=self.encoding,
        )

    def graph(self, tasks: Sequence[Node]) -> Graph:
        """Return the graph of these tasks, with this dataset's Dask arrays as its inputs."""
        from dask.highlevelgraph import HighLevelGraph

        input_graphs = [source.dask for source in self.sources.values() if is_lazy(source)]
        return Graph(tasks, HighLevelGraph.merge(*input_graphs))

    @cached_property
    def _layouts(self) -> dict[str, ChunkLayout]:
        """The chunk layout of each source that is a Dask array."""
        return {
            name: ChunkLayout(name, source)
            for name, source in self.sources.items()
            if is_lazy(source)
        }

    def _frame_sources(self) -> dict[str, Source]:
        """Return the sources that are Dask dataframes seen as arrays."""
        return {name: source for name, source in self.sources.items() if is_frame_array(source)}

    def _convert_frames_jointly(self) -> None:
        """Convert all Dask dataframes among the sources to arrays on one graph.

        Converted separately, each would run its own copy of any shuffle, and could end up with its
        rows in a different order.
        """
        frame_sources = self._frame_sources()
        if len(frame_sources) < 2:
            return
        from dask_rff.inputs.lazy_frames import frames_to_arrays

        frames = [source.frame for source in frame_sources.values()]
        is_raw = [source.raw for source in frame_sources.values()]
        converted = dict(zip(frame_sources, frames_to_arrays(frames, is_raw), strict=True))
        # The dataclass is frozen, so plain assignment would raise.
        object.__setattr__(self, "sources", {**self.sources, **converted})

    def _check_row_counts(self) -> None:
        """Raise if the sources of known length differ in it, or have no rows."""
        row_counts = {
            name: source.shape[0]
            for name, source in self.sources.items()
            if has_known_length(source)
        }
        if len(set(row_counts.values())) > 1:
            listed = ", ".join(f"{name} has {n_rows:,}" for name, n_rows in row_counts.items())
            raise ValueError(
                f"The inputs have inconsistent numbers of samples: {listed}. They need the same "
                "length, with one row for each sample."
            )
        if 0 in row_counts.values() and not self.may_be_empty:
            raise ValueError("X has no rows (0 samples); at least 1 is needed.")


def row_bytes(source: Source) -> float:
    """Return the mean size of one row in bytes. For a sparse Dask array it is only an estimate."""
    n_columns = math.prod(source.shape[1:])
    if scipy.sparse.issparse(source):
        return _CSR_ENTRY_BYTES * source.nnz / source.shape[0] + _CSR_ROW_BYTES
    if is_sparse(source):
        return _CSR_ENTRY_BYTES * n_columns * _ASSUMED_DENSITY + _CSR_ROW_BYTES
    return n_columns * max(source.dtype.itemsize, 1)


def is_sparse(source: Source) -> bool:
    """Whether a source is a sparse matrix, or has such chunks."""
    if not is_lazy(source):
        return scipy.sparse.issparse(source)
    from dask.array.utils import meta_from_array

    return scipy.sparse.issparse(meta_from_array(source))


def has_known_length(source: Source) -> bool:
    """Whether a source knows its number of rows. Dask gives NaN for an unknown one."""
    return not math.isnan(source.shape[0])


def _open_weights(weights: Data) -> Input:
    """Open the user's `sample_weight` as a vector, parsing any numbers that are written as text."""
    name = "sample_weight"
    parsed = parse_numbers(open_any(weights, name), name, "but weights must be numbers.")
    return open_vector(parsed, name)


def _check_indexes(indexes: dict[str, pd.Index]) -> None:
    """Raise or warn if two inputs have different pandas indexes, since rows pair by position."""
    for (first_name, first), (second_name, second) in combinations(indexes.items(), 2):
        if len(first) != len(second) or first.equals(second):
            continue
        remedy = (
            f"Reorder with {second_name}.loc[{first_name}.index], or pass {second_name}.to_numpy()"
        )
        if first.isin(second).all() and second.isin(first).all():
            # One input may have been shuffled, or renumbered after a shuffle of both. The two cases
            # need opposite treatments, and cannot be told apart.
            raise ValueError(
                f"The pandas indexes of {first_name} and {second_name} hold the same labels in "
                f"another order. {remedy} to pair the rows by position."
            )
        warn(
            f"{first_name} and {second_name} have different pandas indexes, and their rows are "
            f"paired by position. {remedy}."
        )
        return
