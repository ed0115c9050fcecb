"""Writing arrays to Zarr, with one task for each stored chunk.

An array is first written as a *draft* beside its destination, and is moved there only when it is
complete (see `storage/staging.py`). Users call `write_array`, and the command line `write_arrays`.
"""

import math
from collections.abc import Sequence
from operator import add
from typing import Any

from dask.task_spec import Task

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import count_rows, merge_tree
from dask_rff.engine.runner import Progress, Runner, checked_progress
from dask_rff.engine.spans import span_length
from dask_rff.inputs.opening import Input, is_lazy, open_any
from dask_rff.storage.location import Location
from dask_rff.storage.reading import locations_read_by
from dask_rff.storage.staging import Output, replacing
from dask_rff.storage.writing import ArrayWriter, array_output, new_array
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Data, Matrix, dense, on_host, row_slices
from dask_rff.utils.keys import task_name

# The largest stored chunk, 32 MiB, which is also what one task holds. A heuristic.
_MAX_CHUNK_BYTES = 2**25
# Smaller input chunks are joined up to this size, 64 KiB, to avoid many tiny files. A heuristic.
_MIN_CHUNK_BYTES = 2**16
# The most input chunks that are joined into one stored chunk. A heuristic.
_MAX_JOINED_CHUNKS = 16


def write_array(
    array: Data,
    path: Any,
    *,
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
    progress: Progress = "auto",
) -> None:
    """Compute a vector or matrix of numbers or labels and store it as a Zarr array, in parallel.

    This takes one pass over the rows, in which each task holds up to 32 MiB of the result. Any
    chunking works, but chunks of unknown length cost one more pass to count them. The array appears
    at `path` only once its last chunk is written. Column names are kept, and each chunk has a
    checksum. If another writer starts on the same path meanwhile, this one raises FileExistsError.

    Parameters
    ----------
    array : N or N×P
        Of any kind that `gram` takes.
    path : path or URL
        It must not be a store that `array` reads.
    overwrite : bool
        Replace a Zarr array at `path`. The old array stays intact until the new one is complete,
        so there must be room for both.
    storage_options : dict, optional
        For the URL's fsspec file system.
    progress : "auto" or bool
        As for `gram`.

    Examples
    --------
    >>> import tempfile
    >>> import dask.array as da
    >>> from dask_rff import open_array, write_array
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_array(da.arange(5, chunks=((2, 0, 3),)), f"{folder}/ids.zarr")
    ...     open_array(f"{folder}/ids.zarr").compute()
    array([0, 1, 2, 3, 4])
    """
    location = Location.of(path, storage_options)
    write_arrays([(array, location)], overwrite, progress)


def write_arrays(
    results: Sequence[tuple[Data, Location]], overwrite: bool, progress: Progress = "auto"
) -> None:
    """Write each array to its location, so that either all locations are replaced or none is."""
    runner = Runner(checked_progress(progress))
    overwrite = arguments.flag("overwrite", overwrite)
    outputs = [array_output(location, overwrite) for _, location in results]
    arrays = [_open_and_check(array, outputs) for array, _ in results]
    with replacing(outputs):
        for output, array in zip(outputs, arrays, strict=True):
            _write_draft(output, array, runner)


def _open_and_check(array: Data, outputs: list[Output]) -> Input:
    """Open an array, and raise unless it is a vector or matrix that reads none of the outputs."""
    opened = open_any(array, "array")
    values = opened.values
    if values.ndim not in (1, 2):
        raise ValueError(f"array must be a vector or a matrix, got shape {values.shape}.")
    if is_lazy(values):
        for source in locations_read_by(values):
            if any(source.overlaps(output.location) for output in outputs):
                raise ValueError(f"The array is computed from {source}. Write it somewhere else.")
    return opened


def _write_draft(output: Output, array: Input, runner: Runner) -> None:
    """Create the draft of a Zarr array, and fill its chunks in parallel."""
    dataset = count_rows(Dataset({"array": array.values}, may_be_empty=True), runner)
    shape = dataset.sources["array"].shape
    dtype = array.values.dtype
    rows_per_chunk = _rows_per_stored_chunk(
        n_rows=shape[0],
        row_bytes=max(1, dtype.itemsize * math.prod(shape[1:])),
        longest_input_chunk=max(dataset.lengths),
    )
    writer = new_array(output, shape, dtype, rows_per_chunk, array.names)
    spans = row_slices(shape[0], rows_per_chunk)
    if not spans:
        return

    name = task_name("write")
    writes = [
        Task((name, index), _write_chunk, writer, span, dataset.read(span))
        for index, span in enumerate(spans)
    ]
    steps = {task.key: span_length(span) for task, span in zip(writes, spans, strict=True)}
    # The sum of the rows written is not used. It gives the graph one key that needs every write.
    tasks = merge_tree(writes, add)
    runner.run(dataset.graph(tasks), tasks[-1].key, "Writing", steps)


def _rows_per_stored_chunk(n_rows: int, row_bytes: int, longest_input_chunk: int) -> int:
    """Return the length of the stored chunks, which is at least 1.

    It is that of the input's chunks if they are of a reasonable size, so that each task reads just
    one. Larger ones are split, and tiny ones are joined.
    """
    length = max(1, min(longest_input_chunk, _MAX_CHUNK_BYTES // row_bytes))
    n_joined = max(1, min(_MIN_CHUNK_BYTES // (length * row_bytes), _MAX_JOINED_CHUNKS))
    return max(1, min(length * n_joined, n_rows))


def _write_chunk(writer: ArrayWriter, rows: slice, inputs: list[Matrix]) -> int:
    """Store these rows of the dataset's only input, and return how many they are."""
    (values,) = inputs
    writer.write(rows, dense(on_host(values)))
    return rows.stop - rows.start
