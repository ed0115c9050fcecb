"""All that a fit or a `partial_fit` of a self-tuning model produces, before an estimator has it."""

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
    # The passes that the latest call made over rows beyond the sample.
    n_passes: int = 0

    @property
    def alpha(self) -> float:
        """The kernel's ridge penalty, for the weights as the user gave them."""
        return self.state.penalty * self.state.mean_weight

    def as_fitted(self) -> Fitted:
        """Return the model as a `KernelRegressor` or `KernelClassifier` takes it."""
        attributes = {
            "coef_": self.coef,
            "intercept_": self.predictor.intercept[-len(self.coef) :],
            "alpha_": self.alpha,
            "precision_": "float64",
            "n_iter_": self.n_passes,
            "n_passes_": self.n_passes,
        }
        if self.huber_delta is not None:
            attributes["delta_"] = self.huber_delta
        return Fitted(self.predictor, self.features, attributes)
