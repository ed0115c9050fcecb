"""Plots of fitted models and searches. Needs the extra `plot`.

Each function draws on `ax`, or on a new figure, and returns the axes. Those that take X read only
a sample of its rows.
"""

from dask_rff.plot.bars import contributions, importances
from dask_rff.plot.factors import basis, coefficients, convergence, rank_curve, spectrum
from dask_rff.plot.partial_dependence import effect
from dask_rff.plot.parts import parts
from dask_rff.plot.points import embedding
from dask_rff.plot.search import validation_curve

__all__ = [
    "basis",
    "coefficients",
    "contributions",
    "convergence",
    "effect",
    "embedding",
    "importances",
    "parts",
    "rank_curve",
    "spectrum",
    "validation_curve",
]
