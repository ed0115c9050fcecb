"""A pass that keeps its partials as the parts of a checkpoint, and resumes from them."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from dask.task_spec import List, Task

from dask_rff.engine.checkpoints.folder import PartFolder, UnusablePart
from dask_rff.engine.checkpoints.provenance import Provenance, digest, identity, rows_digest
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

_PROBED_ROWS = 32

Run: TypeAlias = tuple[int, int]
# What was summed, and the sum of its spans' digests.
Digested: TypeAlias = tuple[Any, int]
# Takes the arrays of a part back to what was summed.
Restore: TypeAlias = Callable[[dict[str, Array]], Any]


@dataclass(frozen=True)
class Checkpoint:
    folder: PartFolder
    restore: Restore
    # The token of the lazy inputs' provenance, which new parts record.
    provenance: str | None
    # The parts that were accepted for this input, and the digest of each one's rows.
    accepted: dict[Run, int]

    @classmethod
    def open(
        cls, path: Any, plan: Pass[Any], restore: Restore, precision: str, summed: dict[str, Any]
    ) -> "Checkpoint":
        """Open the checkpoint of a pass over counted rows, reading their first and last chunks.

        `summed` describes what is made of the rows. Unless its tasks are certain to give the same
        rows as before, those of a part are read again and compared.
        """
        dataset, task_size, given = plan.rows, plan.size, plan.rows.uncounted or plan.rows
        n_rows = dataset.X.shape[0]
        ends = np.unique(np.r_[:_PROBED_ROWS, n_rows - _PROBED_ROWS : n_rows].clip(0, n_rows - 1))
        probes = gather(dataset, ends, Runner())
        data = {
            name: identity(given.sources[name], source, probes[name])
            for name, source in dataset.sources.items()
        }
        spans = [span.stop for span in task_size.cut(dataset.lengths, dataset.row_bytes)]
        job = {
            "data": data,
            "chunks or block_size": [
                task_size.block_size,
                digest(np.array(dataset.lengths), np.array(spans)),
            ],
            **summed,
        }
        folder = PartFolder.claim(Location.of(path), precision, job)
        provenance, (digests, provenances) = Provenance.of(given), _survey(folder, restore)
        is_lazy_job = any(map(is_lazy, dataset.sources.values()))
        certain = provenance.token if provenance.decides_rows else None
        unread = {
            run: rows
            for run, rows in digests.items()
            if is_lazy_job and (certain is None or provenances[run] != certain)
        }
        if unread and _digests_now(plan, list(unread)) != list(unread.values()):
            raise ValueError(
                f"The checkpoint {folder.location} is from another job, which differs in its data. "
                "Repeat the original call, or delete the checkpoint."
            )
        if digests:
            done = np.diff([0, *spans])[_spans_in(list(digests))].sum()
            warn(
                f"Resuming from the checkpoint {folder.location}, in which {done:,} of {n_rows:,} "
                f"rows are done."
            )
        return cls(folder, restore, provenance.token, digests)

    def run(self, plan: Pass[Any]) -> Any:
        """Run the pass, with a digest of the rows carried beside each result."""
        leaf = partial(_digested, plan.summarise, _digester(plan.rows))
        merge, absorb = partial(_merged, plan.merge), plan.absorb and partial(_merged, plan.absorb)
        return run_pass(replace(plan, summarise=leaf, merge=merge, absorb=absorb), self)[0]

    def finished(self) -> set[Run]:
        return set(self.accepted)

    def write(self, start: int, stop: int, digested: Digested) -> None:
        result, rows = digested
        origin = json.dumps({"rows": rows, "recipe": self.provenance})
        self.folder.write(start, stop, result.to_arrays() | {"origin": np.array(origin)})

    def read(self, start: int, stop: int) -> Digested:
        try:
            result, rows, _ = _load(self.folder, self.restore, start, stop)
            if rows != self.accepted[start, stop]:
                raise self.folder.unusable(start, stop, "was replaced")
        except UnusablePart as error:
            raise ValueError(
                f"The checkpoint changed while it was being resumed: {error}. Make sure that no "
                "other job uses it, and repeat the call."
            ) from None
        return result, rows


def _survey(folder: PartFolder, restore: Restore) -> tuple[dict[Run, int], dict[Run, str | None]]:
    """The digest of each sound part's rows, and the provenance that gave them."""
    digests, provenances = {}, {}
    for run in sorted(folder.runs()):
        try:
            digests[run], provenances[run] = _load(folder, restore, *run)[1:]
        except UnusablePart as error:
            warn(f"{error}, and is computed again.")
    return digests, provenances


def _load(
    folder: PartFolder, restore: Restore, start: int, stop: int
) -> tuple[Any, int, str | None]:
    arrays = folder.read(start, stop)
    try:
        origin = json.loads(arrays["origin"].item())
        return restore(arrays), origin["rows"], origin["recipe"]
    except KeyError:
        raise folder.unusable(start, stop, "is damaged") from None


def _digests_now(plan: Pass[Any], runs: list[Run]) -> list[int]:
    """The digest of each run's rows as the input gives them now. No features are computed."""
    graph, leaves, steps = plan.rows.leaves(_digester(plan.rows), plan.size, "check")
    needed, name = [leaves[span] for span in _spans_in(runs)], task_name("checked")
    sums = [Task(None, sum, List(*(leaf.ref() for leaf in leaves[slice(*run)]))) for run in runs]
    graph = graph.with_tasks([*needed, Task(name, list, List(*sums))])
    return plan.runner.run(graph, name, "Checking rows", {t.key: steps[t.key] for t in needed})


def _spans_in(runs: list[Run]) -> list[int]:
    return sorted({span for run in runs for span in range(*run)})


def _digester(dataset: Dataset) -> Callable[[Rows], int]:
    return partial(
        rows_digest, [name for name, source in dataset.sources.items() if is_lazy(source)]
    )


def _digested(
    summarise: Callable[[Rows], Any], digester: Callable[[Rows], int], rows: Rows
) -> Digested:
    return summarise(rows), digester(rows)


def _merged(merge: Callable[[Any, Any], Any], first: Digested, second: Digested) -> Digested:
    return merge(first[0], second[0]), first[1] + second[1]
