"""The fitted state of `AutoKernelRegressor` or `AutoKernelClassifier`, apart from the estimator.

It is a kernel of D features plus boosted trees and grids, for P outputs. `method.py` and
`partial_fit.py` build it, and `base.py` stores it in the estimator's `best_estimator_`.
"""

from dataclasses import dataclass

from dask_rff.features.nystrom import NystromFeatures
from dask_rff.fit.pipeline import Fitted
from dask_rff.tabular.intervals.predictor import IntervalModel
from dask_rff.tabular.predictor import TabularPredictor
from dask_rff.tabular.warm_start import WarmStartState
from dask_rff.utils.arrays import Array


@dataclass(frozen=True, eq=False)
class TabularModel:
    """A predictor, its intervals, and the state from which later rows update both."""

    predictor: TabularPredictor
    # The fitted map and its encoder, and the kernel's coefficients (P×D) on that map's features.
    features: NystromFeatures
    coef: Array
    state: WarmStartState
    # In the units of y, if the loss is Huber's.
    huber_delta: Array | float | None
    # One for each output of a regression.
    interval_models: tuple[IntervalModel, ...] = ()
    # The passes that the latest call made over rows beyond the sample that it held in memory.
    n_passes: int = 0

    @property
    def alpha(self) -> float:
        """The kernel's ridge penalty, for the weights as the user gave them."""
        return self.state.penalty * self.state.mean_weight

    def as_fitted(self) -> Fitted:
        """Return the model in the form that `base.py` assigns to `best_estimator_`."""
        attributes = {
            "coef_": self.coef,
            # For two classes the predictor has a zero score for the first, which users do not see.
            "intercept_": self.predictor.intercept[-len(self.coef) :],
            "alpha_": self.alpha,
            "precision_": "float64",
            "n_iter_": self.n_passes,
            "n_passes_": self.n_passes,
        }
        if self.huber_delta is not None:
            attributes["delta_"] = self.huber_delta
        return Fitted(self.predictor, self.features, attributes)
