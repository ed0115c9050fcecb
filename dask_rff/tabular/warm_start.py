"""What a self-tuned model keeps of its training rows, so that it can weigh others against them.

`regions/` and `partial_fit.py` go on from it, for `AutoKernelRegressor` and its classifier.
"""

from dataclasses import dataclass, replace

import numpy as np

from dask_rff.engine.rows import Rows
from dask_rff.fit.losses import Loss
from dask_rff.fit.training_rows import ResponseEncoder
from dask_rff.numerics.targets import Targets
from dask_rff.tabular.cells.update import PosteriorPrecision
from dask_rff.tabular.rows import EncodedRows
from dask_rff.utils.arrays import Array
from dask_rff.utils.saved import saved_as


@saved_as(
    "tuning_evidence",
    "loss responses unit weight penalty firmness",
    responses="scaling",
    unit="mean_weight",
    weight="total_weight",
    firmness="precision",
)
@dataclass(frozen=True, eq=False)
class WarmStartState:
    """The aggregates from which the layers, and `partial_fit`, go on."""

    # The loss of the transformed targets, and that transform.
    loss: Loss
    scaling: ResponseEncoder
    # The mean weight in the sample. All other weights here are in this unit.
    mean_weight: float
    # The weight of all the rows that the kernel has been fitted on, and its ridge penalty.
    total_weight: float
    penalty: float
    precision: PosteriorPrecision

    def with_more_rows(self, growth: float) -> "WarmStartState":
        """Return the state once layers have fitted `growth` times as many rows as it stands for.

        New rows must then outweigh all of those, and not only the sample, to move the model.
        """
        precision = replace(self.precision, cells=self.precision.cells * np.float32(growth))
        return replace(self, total_weight=growth * self.total_weight, precision=precision)

    def transform_rows(self, targets: Targets, rows: Rows) -> EncodedRows:
        """Return those encoded rows whose weight is above zero, with their targets transformed."""
        from dask_rff.linear.glm.method import prepare_rows

        block = prepare_rows(replace(targets, classes=self.scaling.classes), self.loss, rows)
        Y, weights = self.scaling.encode(block)
        return EncodedRows(block.X, Y, weights / self.mean_weight, targets.labels)

    def standardise(self, scores: Array) -> Array:
        """Return a predictor's scores as the loss takes them. Two classes have just the last."""
        n_outputs = len(self.scaling.mean)
        return (scores[:, -n_outputs:] - self.scaling.centre) / self.scaling.unit
