"""The two ways to read y and to predict it: as numbers, and as labels."""

import math
from functools import partial
from operator import add
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from dask_rff.accumulate.labels import check_classes
from dask_rff.accumulate.moments import Moments
from dask_rff.accumulate.residuals import Residuals
from dask_rff.accumulate.responses import Encoding
from dask_rff.arrays import Array, Data
from dask_rff.engine.inputs import Source, holds_text, is_lazy
from dask_rff.engine.reduction import reduce_rows
from dask_rff.engine.running import Runner
from dask_rff.engine.table import Table
from dask_rff.estimators.base import SummaryModel
from dask_rff.estimators.labelling import accuracy, label_encoding, require_two_classes
from dask_rff.summary.supervision import choose_encoding, open_table, output_order, require_weight


def residuals(model: SummaryModel, X: Data, y: Data, sample_weight: Data) -> Residuals:
    """The model's outputs against y, one-hot if it was fitted on labels, in one pass."""
    table = open_table(X, model._open(X), y, sample_weight, model._labels)
    y, scores, classes = table.sources["y"], model._scores(), model.gram_._moments.classes
    encoding = Encoding(labels=False) if classes is None else choose_encoding(y, classes)
    if classes is None and math.prod(y.shape[1:]) != len(scores.coef):
        raise ValueError(f"y has shape {y.shape}, but the model has {len(scores.coef)} outputs.")
    if classes is None:
        order = output_order(model.gram_.output_names, table.outputs)
        scores = scores if order is None else scores.reordered(np.argsort(order))
    runner = Runner(model._options().progress).quieter()
    sums = reduce_rows(
        table, partial(scores.residuals, encoding), add, model._grain(), runner, "score"
    )
    require_weight(sums.weight)
    return sums


class Regressor(RegressorMixin, SummaryModel):
    def partial_fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Add rows to the summary and solve again: exactly the fit on all rows so far.

        The first call fixes the map and the precision.
        """
        return self._add_rows(X, y, sample_weight, None)

    def predict(self, X: Data) -> Any:
        """Predictions, N or N×P as y was; lazy for Dask or Zarr input."""
        return self._predict_rows(self._open(X))

    def _predict_rows(self, rows: Source) -> Any:
        scores = self._scores()
        if self.gram_._flat:
            return self._map_rows(rows, scores.single_output, ())
        return self._map_rows(rows, scores.outputs, (len(scores.coef),))

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """R², averaged over the outputs, in one pass that gathers no rows."""
        return residuals(self, X, y, sample_weight).r2()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _encoding(self, table: Table, classes: Any) -> Encoding:
        y = table.sources["y"]
        # Only reading a lazy array of objects shows whether they are numbers.
        if holds_text(y) and not (is_lazy(y) and y.dtype == object):
            name = type(self).__name__
            raise ValueError(f"y holds text, but {name} needs numbers. Use {name}Classifier.")
        return Encoding(labels=False)


class Classifier(ClassifierMixin, SummaryModel):
    def partial_fit(
        self, X: Data, y: Data, classes: Any = None, sample_weight: Data = None
    ) -> Self:
        """Add rows to the summary and solve again: exactly the fit on all rows so far.

        The first call fixes the map and the precision. New labels become new classes, so
        `classes` is needed only if the first batch holds a single one.
        """
        listed = None if classes is None else sorted(check_classes(classes))
        return self._add_rows(X, y, sample_weight, listed)

    def predict(self, X: Data) -> Any:
        """The class with the largest output, for each row; lazy for Dask or Zarr input."""
        rows, classes = self._open(X), self.classes_
        return self._map_rows(rows, partial(self._scores().labels, classes), (), classes.dtype)

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Accuracy, in one pass that gathers no rows."""
        table = open_table(X, self._open(X), y, sample_weight, self._labels)
        runner = Runner(self._options().progress)
        return accuracy(table, self._scores().choices, self.classes_, self._grain(), runner)

    @property
    def classes_(self) -> Array:
        check_is_fitted(self)
        assert self.gram_.classes is not None
        return self.gram_.classes

    def _encoding(self, table: Table, classes: Any) -> Encoding:
        return label_encoding(table.sources["y"], classes)

    def _check_summary(self, moments: Moments) -> None:
        super()._check_summary(moments)
        if moments.classes is None:
            raise ValueError(
                "This summary took y as numbers, but a classifier needs labels. Make it with "
                "gram(..., classes='auto')."
            )
        require_two_classes(
            moments.classes, " For a first batch, list them in partial_fit(classes=...)."
        )
