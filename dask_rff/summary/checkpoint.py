"""A pass that keeps its moments as the parts of a checkpoint, and resumes from them."""

import json
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from dask.task_spec import List, Task

from dask_rff.accumulate.moments import Moments
from dask_rff.accumulate.nufft.gridded import Gridded
from dask_rff.accumulate.nufft.lattice import Box, Lattice
from dask_rff.accumulate.nufft.summariser import LatticeSummariser, Partial
from dask_rff.accumulate.products import Summariser
from dask_rff.arrays import Array
from dask_rff.engine.inputs import is_lazy
from dask_rff.engine.keys import task_name
from dask_rff.engine.reduction import leaf_tasks, reduce_rows
from dask_rff.engine.rows import Rows
from dask_rff.engine.running import Runner
from dask_rff.engine.sampling import gather
from dask_rff.engine.spans import Grain
from dask_rff.engine.table import Table
from dask_rff.storage.checkpoint import PartFolder, UnusablePart
from dask_rff.storage.location import Location
from dask_rff.summary.fingerprints import digest, identity, rows_digest
from dask_rff.summary.recipes import Recipe
from dask_rff.warning import warn

_PROBED_ROWS = 32
_NUMBERS = ("n_rows", "n_weighted", "n_gridded", "n_blocks", "weight", "weight_squares")
_ARRAYS = ("z_mean", "y_mean", "zz", "yz", "yy", "noise")

Run: TypeAlias = tuple[int, int]
# What was summed, and the sum of its spans' digests. The first release's parts have no digest.
Digested: TypeAlias = tuple[Moments | Partial, int | None]


@dataclass(frozen=True)
class Checkpoint:
    folder: PartFolder
    # The token of the lazy inputs' recipe, which new parts record.
    recipe: str | None
    # The parts that were accepted for this input, and the digest of each one's rows.
    accepted: dict[Run, int | None]

    @classmethod
    def open(
        cls,
        path: Any,
        given: Table,
        table: Table,
        summariser: Summariser | LatticeSummariser,
        grain: Grain,
        runner: Runner,
    ) -> "Checkpoint":
        """`table` is `given`, counted. Reads the first and the last chunk of each lazy input.

        The rows of a part that was made by another recipe are read again, and must be the same.
        """
        direct = summariser.direct if isinstance(summariser, LatticeSummariser) else summariser
        n_rows = table.X.shape[0]
        ends = np.unique(np.r_[:_PROBED_ROWS, n_rows - _PROBED_ROWS : n_rows].clip(0, n_rows - 1))
        probes = gather(table, ends, Runner())
        data = {
            name: identity(given.sources[name], source, probes[name])
            for name, source in table.sources.items()
        }
        spans = [span.stop for span in grain.cut(table.lengths, table.row_bytes)]
        encoding = direct.encoding
        job = {
            "data": data,
            "chunks or block_size": [
                grain.block_size,
                digest(np.array(table.lengths), np.array(spans)),
            ],
            "features": digest(*summariser.feature_map.definition()),
            "method": "blas" if direct is summariser else "nufft",
            "classes": [encoding.labels, encoding.classes and list(map(repr, encoding.classes))],
        }
        folder = PartFolder.claim(Location.of(path), direct.precision, job)
        recipe, (digests, recipes) = Recipe.of(given), _survey(folder)
        doubtful, unread = False, {}
        for run, rows in digests.items() if any(map(is_lazy, table.sources.values())) else ():
            if rows is None or recipe.token is None:
                doubtful = True
            elif recipes[run] == recipe.token:
                doubtful |= not recipe.decides_rows
            else:
                unread[run] = rows
        if unread and _digests_now(table, list(unread), grain, runner) != list(unread.values()):
            raise ValueError(
                f"The checkpoint {folder.location} is from another job, which differs in its data. "
                "Repeat the original call, or delete the checkpoint."
            )
        if digests:
            done = np.diff([0, *spans])[_spans_in(list(digests))].sum()
            doubt = (
                " It cannot be told whether the lazy input still gives the rows that were summed. "
                "If it has changed, delete the checkpoint."
            )
            warn(
                f"Resuming from the checkpoint {folder.location}, in which {done:,} of {n_rows:,} "
                f"rows are done.{doubt if doubtful else ''}"
            )
        return cls(folder, recipe.token, digests)

    def reduce(
        self,
        table: Table,
        summarise: Callable[[Rows], Any],
        merge: Callable[[Any, Any], Any],
        grain: Grain,
        runner: Runner,
    ) -> Any:
        """As `reduce_rows`, with a digest of the rows carried beside each result."""
        leaf, node = partial(_digested, summarise, _digester(table)), partial(_merged, merge)
        return reduce_rows(table, leaf, node, grain, runner, "gram", self)[0]

    def finished(self) -> set[Run]:
        return set(self.accepted)

    def write(self, start: int, stop: int, digested: Digested) -> None:
        result, rows = digested
        if isinstance(result, Moments):
            arrays = _stored(result, "")
        else:
            arrays = _stored(result.summed, "summed_") if result.summed else {}
            if result.gridded:
                lattice = result.gridded.lattice
                box = np.array(astuple(lattice.box))
                arrays |= _stored(result.gridded.totals, "totals_") | {
                    "box": box,
                    "grids": lattice.grids,
                }
        origin = json.dumps({"rows": rows, "recipe": self.recipe})
        self.folder.write(start, stop, arrays | {"origin": np.array(origin)})

    def read(self, start: int, stop: int) -> Digested:
        try:
            result, rows, _ = _load(self.folder, start, stop)
            if rows != self.accepted[start, stop]:
                raise self.folder.unusable(start, stop, "was replaced")
        except UnusablePart as error:
            raise ValueError(
                f"The checkpoint changed while it was being resumed: {error}. Make sure that no "
                "other job uses it, and repeat the call."
            ) from None
        return result, rows


def _survey(folder: PartFolder) -> tuple[dict[Run, int | None], dict[Run, str | None]]:
    """The digest of each sound part's rows, and the recipe that gave them."""
    digests, recipes = {}, {}
    for run in sorted(folder.runs()):
        try:
            digests[run], recipes[run] = _load(folder, *run)[1:]
        except UnusablePart as error:
            warn(f"{error}, and is computed again.")
    return digests, recipes


def _load(
    folder: PartFolder, start: int, stop: int
) -> tuple[Moments | Partial, int | None, str | None]:
    arrays, gridded = folder.read(start, stop), None
    try:
        if totals := _restored(arrays, "totals_"):
            gridded = Gridded(Lattice(Box(*arrays["box"]), arrays["grids"]), totals)
        whole, summed = _restored(arrays, ""), _restored(arrays, "summed_")
        if not (whole or gridded or summed or "origin" in arrays):
            raise KeyError("rest")
    except KeyError:
        raise folder.unusable(start, stop, "is damaged") from None
    origin = json.loads(arrays["origin"].item()) if "origin" in arrays else {}
    return whole or Partial(gridded, summed), origin.get("rows"), origin.get("recipe")


def _digests_now(table: Table, runs: list[Run], grain: Grain, runner: Runner) -> list[int]:
    """The digest of each run's rows as the input gives them now. No features are computed."""
    shared, leaves, steps = leaf_tasks(table, _digester(table), grain, "check")
    needed, name = [leaves[span] for span in _spans_in(runs)], task_name("checked")
    sums = [Task(None, sum, List(*(leaf.ref() for leaf in leaves[slice(*run)]))) for run in runs]
    graph = table.graph([shared, *needed, Task(name, list, List(*sums))])
    return runner.run(graph, name, "Checking rows", {leaf.key: steps[leaf.key] for leaf in needed})


def _spans_in(runs: list[Run]) -> list[int]:
    return sorted({span for run in runs for span in range(*run)})


def _digester(table: Table) -> Callable[[Rows], int]:
    return partial(rows_digest, [name for name, source in table.sources.items() if is_lazy(source)])


def _digested(
    summarise: Callable[[Rows], Any], digester: Callable[[Rows], int], rows: Rows
) -> Digested:
    return summarise(rows), digester(rows)


def _merged(merge: Callable[[Any, Any], Any], first: Digested, second: Digested) -> Digested:
    rows = None if first[1] is None or second[1] is None else first[1] + second[1]
    return merge(first[0], second[0]), rows


def _stored(moments: Moments, prefix: str) -> dict[str, Array]:
    classes = moments.classes and [
        {"bytes": c.hex()} if isinstance(c, bytes) else c for c in moments.classes
    ]
    rest = json.dumps({name: getattr(moments, name) for name in _NUMBERS} | {"classes": classes})
    return {prefix + name: getattr(moments, name) for name in _ARRAYS} | {
        f"{prefix}rest": np.array(rest)
    }


def _restored(arrays: dict[str, Array], prefix: str) -> Moments | None:
    if f"{prefix}rest" not in arrays:
        return None
    rest = json.loads(arrays[f"{prefix}rest"].item())
    rest["classes"] = rest["classes"] and tuple(
        bytes.fromhex(c["bytes"]) if isinstance(c, dict) else c for c in rest["classes"]
    )
    return Moments(**rest | {name: arrays[prefix + name] for name in _ARRAYS})
