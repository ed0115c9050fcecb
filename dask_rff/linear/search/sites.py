"""A search on summaries alone, each of which is held out in turn."""

from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.gram.system import Solver, System
from dask_rff.linear.search.folds import Folds, training_sets
from dask_rff.linear.search.scoring import Scores, fold_errors, split
from dask_rff.utils.arrays import Precision


def scores_between(summaries: list[Gram], solvers: list[Solver], precision: Precision) -> Scores:
    """Return minus each solver's mean squared error on each summary, by a fit to the others."""
    aligned = {number: summaries[0]._aligned(g) for number, g in enumerate(summaries)}
    parts, outside, _ = split(aligned, Folds(tuple(aligned)))
    scores = Scores()
    for held_out, training in zip(parts, training_sets(parts, outside), strict=True):
        system = System.of(training, precision, centred=solvers[0].centred, shared=len(solvers) > 8)
        fits = [solver.solve(system) for solver in solvers]
        for index, errors in enumerate(fold_errors(held_out, fits)):
            scores.values.setdefault(index, []).append(-float(errors.mean() / held_out.weight))
    return scores
