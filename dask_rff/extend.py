"""The public names for adding a feature map, a loss or a solver. See docs/extending.md."""

from dask_rff.engine.sampling import RowDraw
from dask_rff.features.base import FeatureMap
from dask_rff.features.transformer import Features, MapSpec
from dask_rff.fit.losses import Loss
from dask_rff.linear.gram.estimator import GramClassifier, GramRegressor
from dask_rff.linear.gram.system import Solved, Solver, System
from dask_rff.numerics.trials import ridge_trial
from dask_rff.utils.arrays import dense
from dask_rff.utils.saved import saved_as

__all__ = [
    "FeatureMap",
    "Features",
    "GramClassifier",
    "GramRegressor",
    "Loss",
    "MapSpec",
    "RowDraw",
    "Solved",
    "Solver",
    "System",
    "dense",
    "ridge_trial",
    "saved_as",
]
