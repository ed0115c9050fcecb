"""A grid of candidates, grouped by the summary that serves them."""

from dataclasses import dataclass
from typing import Any

from dask_rff.fit.job import Job
from dask_rff.linear.gram.system import Solver


@dataclass(frozen=True, eq=False)
class Candidate:
    """One point of the grid, checked."""

    index: int
    params: dict[str, Any]
    solver: Solver
    job: Job


def families(grid: list[Candidate]) -> list[list[Candidate]]:
    """Candidates that share a summary, each family with its widest map first."""
    grouped: dict[Any, list[Candidate]] = {}
    for candidate in grid:
        grouped.setdefault(candidate.job.features._family(), []).append(candidate)
    return [sorted(family, key=lambda c: -c.job.spec.n_components) for family in grouped.values()]
