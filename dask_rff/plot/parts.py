"""Each part of a factorisation over two coordinates, such as those of a tissue slide."""

import math
from typing import Any

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import RowDraw, draw_sample
from dask_rff.factors.estimators.nmf import NMF
from dask_rff.factors.estimators.signed_nmf import SignedNMF
from dask_rff.inputs.annotated import covariates_of
from dask_rff.inputs.opening import Input, open_input, open_targets
from dask_rff.plot import canvas
from dask_rff.plot.factors import factors
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Data, dense
from dask_rff.utils.extras import import_extra


def parts(model: Any, X: Data, Y: Data = None, *, max_points: int = 20_000) -> Any:
    """A panel for each part, with its amount in random rows over the first two columns of X.

    Parameters
    ----------
    model : fitted `NMF`, `KernelNMF` or `SignedNMF`
    X : table or array of N×p, or a key of `obsm` if Y is an AnnData
    Y : array of N×P or AnnData, optional
        `NMF` needs it, and `KernelNMF` uses it as `transform(X, Y)` does.
    max_points : int

    Returns
    -------
    list of matplotlib.axes.Axes
        Each is titled with its part's top features.
    """
    model = model if isinstance(model, NMF) else factors(model)
    if Y is None and isinstance(model, NMF):
        raise TypeError("An NMF finds its amounts from Y, so pass that too.")
    if (rows := open_input(covariates_of(X, Y))).values.shape[1] < 2:
        raise ValueError("X has one column, but the plot needs two coordinates.")
    others = {} if Y is None or isinstance(model, SignedNMF) else {"y": open_targets(Y)}
    draw = RowDraw(arguments.integer("max_points", max_points), 0, ("X", "y"))
    drawn = draw_sample(Dataset.of(rows, None, **others), [draw], Runner()).rows(draw)
    given = [Input(drawn.X, rows.columns), *(Input(drawn.y, y.columns) for y in others.values())]
    amounts = model.transform(*given[isinstance(model, NMF) :])
    amounts, points, top = (
        getattr(amounts, "values", amounts),
        dense(drawn.X[:, :2]),
        model.top_features(3),
    )
    pyplot, across = import_extra("matplotlib.pyplot", "plot", "Plotting"), min(model.rank_, 3)
    down = math.ceil(model.rank_ / across)
    size, style = (3.6 * across, 3 * down), {"s": min(36, 4e4 / len(points)), "linewidths": 0}
    figure = pyplot.figure(figsize=size, layout="constrained")
    for part, values in enumerate(amounts.T):
        ax = figure.add_subplot(down, across, part + 1, xticks=[], yticks=[])
        figure.colorbar(ax.scatter(*points.T, c=values, **style), ax=ax)
        names = canvas.shortened(", ".join(map(str, top[part])))
        ax.set_title(f"{part}: {names}", parse_math=False, fontsize="small")
    return figure.axes[::2]
