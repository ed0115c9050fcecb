"""Writing an array to Zarr, a task for each stored chunk."""

import math
from collections.abc import Sequence
from operator import add
from typing import Any

from dask.task_spec import Task

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import counted, merge_tree
from dask_rff.engine.runner import Progress, Runner, checked_progress
from dask_rff.inputs.opening import Input, Source, is_lazy, open_any
from dask_rff.storage.location import Location
from dask_rff.storage.reading import locations_read_by
from dask_rff.storage.staging import Output, replacing
from dask_rff.storage.writing import ArrayWriter, array_output, new_array
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Data, Matrix, Names, dense, on_host, row_slices
from dask_rff.utils.keys import task_name

_LARGEST_CHUNK_BYTES = 2**25
_SMALLEST_CHUNK_BYTES = 2**16


def write_array(
    array: Data,
    path: Any,
    *,
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
    progress: Progress = "auto",
) -> None:
    """Compute a vector or matrix of numbers or labels and store it as a Zarr array, in parallel.

    One pass, in which a task holds up to 32 MiB of the result. Any chunks will do; those of unknown
    length cost one more pass to count them. The array appears at `path` once its last chunk is
    in. Column names are kept, and each chunk has a checksum. If another writer starts on the same
    path meanwhile, this one raises FileExistsError.

    Parameters
    ----------
    array : N or N×P
        Of any kind that `gram` takes.
    path : path or URL
        It must not be a store that `array` reads.
    overwrite : bool
        Replace a Zarr array at `path`. That one stays whole until the new one is written, so
        there must be room for both.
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
    write_arrays([(array, Location.of(path, storage_options))], overwrite, progress)


def write_arrays(
    results: Sequence[tuple[Data, Location]], overwrite: bool, progress: Progress = "auto"
) -> None:
    """Write each array to its location, so that either all are replaced or none is."""
    runner, overwrite = Runner(checked_progress(progress)), arguments.flag("overwrite", overwrite)
    outputs = [array_output(location, overwrite) for _, location in results]
    opened = [_opened(array, outputs) for array, _ in results]
    with replacing(outputs):
        for output, array in zip(outputs, opened, strict=True):
            _write_draft(output, array.values, array.names, runner)


def _opened(array: Data, outputs: list[Output]) -> Input:
    values = (opened := open_any(array, "array")).values
    if values.ndim not in (1, 2):
        raise ValueError(f"array must be a vector or a matrix, got shape {values.shape}.")
    for source in locations_read_by(values) if is_lazy(values) else ():
        if any(source.overlaps(output.location) for output in outputs):
            raise ValueError(f"The array is computed from {source}. Write it somewhere else.")
    return opened


def _write_draft(output: Output, values: Source, names: Names, runner: Runner) -> None:
    dataset = counted(Dataset({"array": values}, may_be_empty=True), runner)
    shape = dataset.sources["array"].shape
    row_bytes = max(1, values.dtype.itemsize * math.prod(shape[1:]))
    # The chunks of the input where they are of a fair size, so that each task reads just one.
    step = min(max(dataset.lengths), _LARGEST_CHUNK_BYTES // row_bytes) or 1
    step = min(step * max(1, min(_SMALLEST_CHUNK_BYTES // (step * row_bytes), 16)), shape[0]) or 1
    writer = new_array(output, shape, values.dtype, step, names)
    name, spans = task_name("write"), row_slices(shape[0], step)
    tasks = [Task((name, i), _write, writer, s, dataset.read(s)) for i, s in enumerate(spans)]
    steps = {task.key: span.stop - span.start for task, span in zip(tasks, spans, strict=True)}
    if tasks:
        tree = merge_tree(tasks, add)
        runner.run(dataset.graph(tree), tree[-1].key, "Writing", steps)


def _write(writer: ArrayWriter, rows: slice, values: list[Matrix]) -> int:
    writer.write(rows, dense(on_host(values[0])))
    return rows.stop - rows.start
