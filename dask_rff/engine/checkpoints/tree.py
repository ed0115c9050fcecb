"""The checkpoint of one long pass over the rows, such as the one that sums a `Gram`.

A pass summarises each *span* of consecutive rows in one task, and merges the results up a fixed
binary tree (see `passes.py`). The checkpoint stores finished nodes of that tree as *parts*. A
resumed pass reads them in place of their subtrees, so it adds the same numbers in the same order.

Each part also records a digest of the rows behind it, and the provenance of the inputs (see
`provenance.py`). On resuming, those rows are read again and compared with the digest, unless the
provenance proves that they are the same.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from dask_rff.engine.checkpoints.folder import PartFolder, PartRange, UnusablePart
from dask_rff.engine.checkpoints.provenance import (
    Provenance,
    digest,
    input_fingerprint,
    rows_digest,
)
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.passes import Pass, run_pass
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import gather
from dask_rff.inputs.opening import is_lazy
from dask_rff.storage.location import Location
from dask_rff.utils.arrays import Array
from dask_rff.utils.keys import task_name
from dask_rff.utils.warning import warn

# The rows at each end of an input that go into its fingerprint. A heuristic.
_N_END_ROWS = 32


class Storable(Protocol):
    """A result of a pass that can be written to a checkpoint."""

    def to_arrays(self) -> dict[str, Array]: ...


Result = TypeVar("Result", bound=Storable)
# The result of some spans, and the sum of the digests of their rows.
WithDigest: TypeAlias = tuple[Result, int]


class _Origin(NamedTuple):
    """What a part records of the rows behind it."""

    rows_digest: int
    provenance_token: str | None


@dataclass(frozen=True)
class Checkpoint(Generic[Result]):
    """An open checkpoint. It is the `PartStore` of its pass, and is sent to the workers."""

    folder: PartFolder
    # The inverse of the result's `to_arrays`.
    restore: Callable[[dict[str, Array]], Result]
    # The token of the current inputs' provenance, which new parts record.
    provenance_token: str | None
    # The parts that were accepted on opening, each with the digest of its rows.
    accepted_parts: dict[PartRange, int]

    @classmethod
    def open(
        cls,
        path: Any,
        plan: Pass[Result],
        restore: Callable[[dict[str, Array]], Result],
        precision: str,
        summed: dict[str, Any],
    ) -> "Checkpoint[Result]":
        """Start the checkpoint of a pass, or resume it with a warning. Raise if it is another's.

        The pass must be over a `Dataset` whose chunk lengths are known. `summed` is a JSON
        description of what is computed from the rows, such as the feature map. This reads the first
        and last chunks, and perhaps the rows of the finished parts.
        """
        dataset = _dataset_of(plan)
        spans = plan.size.cut(dataset.lengths, dataset.row_bytes)
        job = _describe_rows(dataset, spans, plan.size.block_size) | summed
        folder = PartFolder.claim(Location.of(path), precision, job)

        provenance = Provenance.of(dataset.uncounted or dataset)
        origins = _read_origins(folder, restore)
        if not _has_same_rows(plan, provenance, origins):
            raise ValueError(
                f"The checkpoint {folder.location} is from another job, which differs in its data. "
                "Repeat the original call, or delete the checkpoint."
            )

        if origins:
            finished_spans = [spans[index] for index in _span_indices(list(origins))]
            n_finished_rows = sum(span.stop - span.start for span in finished_spans)
            warn(
                f"Resuming from the checkpoint {folder.location}, in which {n_finished_rows:,} of "
                f"{dataset.X.shape[0]:,} rows are done."
            )
        accepted_parts = {part: origin.rows_digest for part, origin in origins.items()}
        return cls(folder, restore, provenance.token, accepted_parts)

    def run(self, plan: Pass[Result]) -> Result:
        """Run what is left of the pass, carrying a digest of the rows beside each result."""
        digest_rows = _digest_function(_dataset_of(plan))
        plan_with_digests: Pass[WithDigest[Result]] = Pass(
            plan.name,
            plan.rows,
            partial(_summarise_with_digest, plan.summarise, digest_rows),
            partial(_merge_with_digests, plan.merge),
            plan.size,
            plan.runner,
            None if plan.absorb is None else partial(_merge_with_digests, plan.absorb),
        )
        result, _ = run_pass(plan_with_digests, parts=self)
        return result

    def finished(self) -> set[PartRange]:
        return set(self.accepted_parts)

    def write(self, start: int, stop: int, result_with_digest: WithDigest[Result]) -> None:
        """Store the result of the spans in `range(start, stop)`, with the origin of their rows."""
        result, digest_sum = result_with_digest
        origin = json.dumps({"rows": digest_sum, "recipe": self.provenance_token})
        self.folder.write(start, stop, result.to_arrays() | {"origin": np.array(origin)})

    def read(self, start: int, stop: int) -> WithDigest[Result]:
        """Return an accepted part, or raise if it has changed since the checkpoint was opened."""
        try:
            result, origin = _read_part(self.folder, self.restore, start, stop)
            if origin.rows_digest != self.accepted_parts[start, stop]:
                raise self.folder.unusable(start, stop, "was replaced")
        except UnusablePart as error:
            raise ValueError(
                f"The checkpoint changed while it was being resumed: {error}. Make sure that no "
                "other job uses it, and repeat the call."
            ) from None
        return result, origin.rows_digest


def _dataset_of(plan: Pass[Result]) -> Dataset:
    """Return the rows of a pass. Only a pass over a dataset can be checkpointed, not a cache."""
    assert isinstance(plan.rows, Dataset)
    return plan.rows


def _describe_rows(dataset: Dataset, spans: list[slice], block_size: int) -> dict[str, Any]:
    """Return the job's description of the inputs, and of the order in which they are summed."""
    n_rows = dataset.X.shape[0]
    first_rows = np.arange(min(_N_END_ROWS, n_rows))
    last_rows = np.arange(max(n_rows - _N_END_ROWS, 0), n_rows)
    end_rows = gather(dataset, np.union1d(first_rows, last_rows), Runner())

    original = dataset.uncounted or dataset
    fingerprints = {
        name: input_fingerprint(original.sources[name], source, end_rows[name])
        for name, source in dataset.sources.items()
    }
    span_stops = np.array([span.stop for span in spans])
    layout_digest = digest(np.array(dataset.lengths), span_stops)
    # The keys are stored, and the error for another job quotes those that differ.
    return {"data": fingerprints, "chunks or block_size": [block_size, layout_digest]}


def _read_origins(
    folder: PartFolder, restore: Callable[[dict[str, Array]], Result]
) -> dict[PartRange, _Origin]:
    """Return the origin of every intact part, and warn of each that is unusable."""
    origins = {}
    for start, stop in sorted(folder.part_ranges()):
        try:
            # The result is not bound to a name, so that only one is in memory at a time.
            origins[start, stop] = _read_part(folder, restore, start, stop)[1]
        except UnusablePart as error:
            warn(f"{error}, and is computed again.")
    return origins


def _read_part(
    folder: PartFolder, restore: Callable[[dict[str, Array]], Result], start: int, stop: int
) -> tuple[Result, _Origin]:
    """Return a part's result and origin, or raise `UnusablePart`."""
    arrays = folder.read(start, stop)
    try:
        origin = json.loads(arrays["origin"].item())
        return restore(arrays), _Origin(origin["rows"], origin["recipe"])
    except KeyError:
        raise folder.unusable(start, stop, "is damaged") from None


def _has_same_rows(
    plan: Pass[Result], provenance: Provenance, origins: dict[PartRange, _Origin]
) -> bool:
    """Whether the inputs still give the rows behind these parts. It reads only those in doubt."""
    if not any(map(is_lazy, _dataset_of(plan).sources.values())):
        # The job's description already covers every value of an input in memory.
        return True

    trusted_token = provenance.token if provenance.is_deterministic else None
    digests_in_doubt = {
        part: origin.rows_digest
        for part, origin in origins.items()
        if trusted_token is None or origin.provenance_token != trusted_token
    }
    if not digests_in_doubt:
        return True
    return _recompute_digests(plan, list(digests_in_doubt)) == list(digests_in_doubt.values())


def _recompute_digests(plan: Pass[Result], parts: list[PartRange]) -> list[int]:
    """Read the rows of these parts, and return each part's digest. No features are computed."""
    from dask.task_spec import List, Task

    dataset = _dataset_of(plan)
    graph, leaves, steps = dataset.span_tasks(_digest_function(dataset), plan.size, "check")
    needed_leaves = [leaves[index] for index in _span_indices(parts)]

    digest_sums = []
    for start, stop in parts:
        span_digests = List(*(leaf.ref() for leaf in leaves[start:stop]))
        digest_sums.append(Task(None, sum, span_digests))
    collect = Task(task_name("checked"), list, List(*digest_sums))

    graph = graph.with_tasks([*needed_leaves, collect])
    needed_steps = {leaf.key: steps[leaf.key] for leaf in needed_leaves}
    return plan.runner.run(graph, collect.key, "Checking rows", needed_steps)


def _span_indices(parts: list[PartRange]) -> list[int]:
    """Return the index of every span that any of these parts covers, ascending."""
    return sorted({index for start, stop in parts for index in range(start, stop)})


def _digest_function(dataset: Dataset) -> Callable[[Rows], int]:
    """Return the function with which a task digests its rows of the dataset's Dask inputs."""
    lazy_names = [name for name, source in dataset.sources.items() if is_lazy(source)]
    return partial(rows_digest, lazy_names)


def _summarise_with_digest(
    summarise: Callable[[Rows], Result], digest_rows: Callable[[Rows], int], rows: Rows
) -> WithDigest[Result]:
    return summarise(rows), digest_rows(rows)


def _merge_with_digests(
    merge: Callable[[Result, Result], Result],
    earlier: WithDigest[Result],
    later: WithDigest[Result],
) -> WithDigest[Result]:
    """Merge two results, and add their digests."""
    earlier_result, earlier_digest = earlier
    later_result, later_digest = later
    return merge(earlier_result, later_result), earlier_digest + later_digest
