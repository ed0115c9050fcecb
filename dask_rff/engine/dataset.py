"""X and the inputs that go with it, lined up row by row whatever their chunks."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, combinations, islice
from typing import Any, Self, TypeAlias

import dask.array as da
import scipy.sparse
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from dask_rff.engine.graph import Graph, Steps
from dask_rff.engine.rows import RowFunction, RowMapper, Rows, call_shared, of_each_row
from dask_rff.engine.spans import Span, TaskSize
from dask_rff.inputs.frames import FrameArray, stored_lengths, together
from dask_rff.inputs.opening import Input, Source, as_matrix, is_lazy, join, open_any, open_vector
from dask_rff.inputs.text_numbers import parse_numbers
from dask_rff.utils.arrays import Array, Data, Encode, Matrix, Names
from dask_rff.utils.caching import cached_property
from dask_rff.utils.keys import task_name
from dask_rff.utils.warning import warn

# A chunk's number, the start and stop of the rows taken from it, and its declared length.
_Window: TypeAlias = tuple[int, int, int | None, float]

# Dask does not know how full a sparse chunk is.
_ASSUMED_DENSITY = 0.1


@dataclass(frozen=True, eq=False)
class Dataset:
    """Inputs by the names that errors call them. The chunks of the largest decide the spans."""

    sources: Mapping[str, Source]
    # What errors call the columns of X, if not by their numbers.
    names: Names = None
    may_be_empty: bool = False
    # The names of the columns of y, if it has any.
    outputs: Names = None
    # These same rows before the lengths of their chunks were counted, if they had to be.
    uncounted: "Dataset | None" = None
    # What makes numbers of a raw X as it is read.
    encoding: Encode | None = None
    # Whether rows without a y are to be left out, and whether the sampling read found any.
    may_lack_y: bool = False
    lacks_y: bool = False

    @classmethod
    def of(cls, X: Input, sample_weight: Data = None, **others: Input) -> Self:
        """Line X up with its weights and with other inputs that are open, such as y."""
        inputs = {"X": X, **others}
        if sample_weight is not None:
            inputs["sample_weight"] = _open_weights(sample_weight)
        _check_indexes({name: one.index for name, one in inputs.items() if one.index is not None})
        sources = {name: one.values for name, one in inputs.items()}
        outputs = others["y"].names if "y" in others else None
        return cls(sources, X.names, outputs=outputs, encoding=X.encoding)

    def __post_init__(self) -> None:
        frames = {name: s for name, s in self.sources.items() if isinstance(s, FrameArray)}
        if len(frames) > 1:
            arrays = together([s.frame for s in frames.values()], [s.raw for s in frames.values()])
            joint = dict(zip(frames, arrays, strict=True))
            object.__setattr__(self, "sources", {**self.sources, **joint})
        known = {name: s.shape[0] for name, s in self.sources.items() if _has_lengths(s)}
        if len(set(known.values())) > 1:
            lengths = ", ".join(f"{name} has {length:,}" for name, length in known.items())
            raise ValueError(
                f"The inputs have inconsistent numbers of samples: {lengths}. They need the same "
                "length, with one row for each sample."
            )
        if 0 in known.values() and not self.may_be_empty:
            raise ValueError("X has no rows (0 samples); at least 1 is needed.")

    @property
    def X(self) -> Source:
        return self.sources["X"]

    @property
    def width(self) -> int:
        """The number of columns of the X that tasks get."""
        return self.X.shape[1] if self.encoding is None else self.encoding.width

    @property
    def n_rows(self) -> int | None:
        return next((s.shape[0] for s in self.sources.values() if _has_lengths(s)), None)

    @property
    def is_counted(self) -> bool:
        """Whether the length of every chunk is known."""
        return all(map(_has_lengths, self.sources.values()))

    @property
    def can_be_walked(self) -> bool:
        """Whether rows can be lined up without counting: by number, or chunk beside chunk.

        Raw rows need counting all the same, since a whole chunk may be too large once encoded.
        """
        layouts = {s.numblocks[0] if is_lazy(s) else None for s in self.sources.values()}
        return self.is_counted or (len(layouts) == 1 and self.encoding is None)

    @property
    def row_bytes(self) -> float:
        encoded = 0 if self.encoding is None else 8 * self.encoding.width
        return max(1, encoded + sum(map(row_bytes, self.sources.values())))

    @property
    def lengths(self) -> tuple[int, ...]:
        """The rows in each chunk of the first source, or of a lazy one whose rows are larger."""
        first, *others = self.sources.values()
        lead = max([first, *filter(is_lazy, others * self.is_counted)], key=row_bytes)
        return lead.chunks[0] if is_lazy(lead) else (lead.shape[0],)

    def with_lengths(self, lengths: Mapping[str, Sequence[int]]) -> "Dataset":
        """Return the same rows, in which the chunks of these sources have these lengths."""
        sources = dict(self.sources)
        for name, own in lengths.items():
            old = sources[name]
            sources[name] = da.Array(old.dask, old.name, (tuple(own), *old.chunks[1:]), meta=old)
        return replace(self, sources=sources, uncounted=self.uncounted or self)

    def with_stored_lengths(self) -> "Dataset":
        """Return the same rows, counted if their frames know their lengths, as from footers."""
        frames = {name: s for name, s in self.sources.items() if isinstance(s, FrameArray)}
        lengths = {name: stored_lengths(source) for name, source in frames.items()}
        return self.with_lengths(lengths) if lengths and all(lengths.values()) else self

    def spans(self, task_size: TaskSize) -> Sequence[Span]:
        if self.is_counted:
            return task_size.cut(self.lengths, self.row_bytes)
        return list(range(len(self.lengths)))

    def read(self, span: Span) -> Task:
        """A part of a task that gives each source's rows of the span."""
        parts, keys = [], []
        for name, source in self.sources.items():
            if (layout := self._layouts.get(name)) is None:
                parts.append(source[span])
                continue
            windows = layout.windows(span)
            parts.append((name, layout.row_shape, len(layout.across), windows))
            keys += [(layout.name, window[0], *j) for window in windows for j in layout.across]
        return Task(None, _assemble_all, parts, *map(TaskRef, keys))

    def leaves(
        self, function: Callable[[Rows], Any], size: TaskSize, step: str
    ) -> tuple[Graph, list[Task], Steps]:
        """Return a task that calls the function on each span, and the graph that these need."""
        name, spans = task_name(step), self.spans(size)
        checked = RowFunction(
            function,
            tuple(self.sources),
            self.names,
            size.on_gpu,
            self.encoding,
            self.may_lack_y,
            self.lacks_y,
        )
        shared = DataNode(task_name("map"), checked)
        tasks = [
            Task((name, index), call_shared, TaskRef(shared.key), span, self.read(span))
            for index, span in enumerate(spans)
        ]
        rows = [span.stop - span.start if isinstance(span, slice) else None for span in spans]
        return self.graph([shared]), tasks, {t.key: n for t, n in zip(tasks, rows, strict=True)}

    def mapper(self, function: Callable[[Matrix], Array], size: TaskSize) -> RowMapper:
        """Return what a task calls on its span of X, for a function with a result for each row."""
        apply = partial(of_each_row, function, self.encoding)
        return RowMapper(apply, ("X",), self.names, size.on_gpu, self.encoding)

    def graph(self, tasks: Sequence[Any]) -> Graph:
        """The tasks and all that they read."""
        lazy = [source.dask for source in self.sources.values() if is_lazy(source)]
        return Graph(tasks, HighLevelGraph.merge(*lazy))

    @cached_property
    def _layouts(self) -> dict[str, "_Layout"]:
        return {name: _Layout(source) for name, source in self.sources.items() if is_lazy(source)}


class _Layout:
    """Where the rows of a Dask array are."""

    def __init__(self, source: da.Array) -> None:
        self.name, self.row_shape, self._lengths = source.name, source.shape[1:], source.chunks[0]
        self.across = [(j,) for j in range(source.numblocks[1])] if source.ndim == 2 else [()]
        self._starts = [0, *accumulate(self._lengths)]

    def windows(self, span: Span) -> list[_Window]:
        starts, lengths = self._starts, self._lengths
        if isinstance(span, int):
            return [(span, 0, None, lengths[span])]
        touched = range(bisect_right(starts, span.start) - 1, bisect_left(starts, span.stop))
        return [
            (i, max(span.start - starts[i], 0), span.stop - starts[i], lengths[i]) for i in touched
        ]


def _open_weights(weights: Data) -> Input:
    name = "sample_weight"
    parsed = parse_numbers(open_any(weights, name), name, "but weights must be numbers.")
    return open_vector(parsed, name)


def _check_indexes(indexes: dict[str, Any]) -> None:
    """Rows are paired by position, which is doubtful if their labels differ."""
    for (first, index), (name, other) in combinations(indexes.items(), 2):
        if len(index) == len(other) and not index.equals(other):
            remedy = f"Reorder with {name}.loc[{first}.index], or pass {name}.to_numpy()"
            # Either of them may have been shuffled, or renumbered afterwards.
            if index.isin(other).all() and other.isin(index).all():
                raise ValueError(
                    f"The pandas indexes of {first} and {name} hold the same labels in another "
                    f"order. {remedy} to pair the rows by position."
                )
            warn(
                f"{first} and {name} have different pandas indexes, and their rows are paired by "
                f"position. {remedy}."
            )
            return


def row_bytes(source: Source) -> float:
    width = math.prod(source.shape[1:])
    if scipy.sparse.issparse(source):
        return 12 * source.nnz / source.shape[0] + 8
    if is_lazy(source) and scipy.sparse.issparse(da.utils.meta_from_array(source)):
        return 12 * width * _ASSUMED_DENSITY + 8
    return width * max(source.dtype.itemsize, 1)


def _has_lengths(source: Source) -> bool:
    return not math.isnan(source.shape[0])


def _assemble_all(parts: list[Any], *chunks: Any) -> list[Matrix]:
    remaining = iter(chunks)
    return [_assemble(remaining, *part) if isinstance(part, tuple) else part for part in parts]


def _assemble(
    chunks: Iterator[Any], name: str, row: tuple[int, ...], across: int, windows: list[_Window]
) -> Matrix:
    pieces = []
    for number, start, stop, length in windows:
        parts = [as_matrix(part) for part in islice(chunks, across)]
        piece = join([part[start:stop] for part in parts], axis=1)
        found = (parts[0].shape[0], *piece.shape[1:])
        if found[1:] != row or (found[0] != length and not math.isnan(length)):
            raise ValueError(
                f"Chunk {number} of {name} has shape {found}, but its Dask array declares "
                f"{(length, *row)}. Correct the chunks= given to map_blocks or from_delayed."
            )
        pieces.append(piece)
    # An empty chunk may have lost its type.
    return join([piece for piece in pieces if piece.shape[0]] or pieces[:1])
