"""What a fit ends in: a frozen function from a row to its outputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dask_rff.features.base import FeatureMap
from dask_rff.fit.losses import Loss
from dask_rff.numerics.precision import ROUNDINGS
from dask_rff.numerics.targets import Targets
from dask_rff.tabular.cells.predictor import Cells
from dask_rff.tabular.forecasts.predictor import Forecast
from dask_rff.utils.arrays import Array, Encode, Matrix, Precision, default_block_size, row_slices
from dask_rff.utils.pickling import fields_alone
from dask_rff.utils.saved import saved_as


@saved_as(
    "predictor",
    "encoding map coef intercept link targets precision cells basis forecast",
    map="feature_map",
)
@dataclass(frozen=True, eq=False)
class Predictor:
    """link(z(u) coef' + intercept + cells(u)) for u = encoding(x).

    It is what is saved and what workers are sent.
    Calling it takes raw rows. Its methods take encoded ones, since tasks encode as they read.
    """

    encoding: Encode | None
    # The map has no `mixing`, which is part of `coef` (P×D).
    feature_map: FeatureMap
    coef: Array
    intercept: Array
    # The loss whose `mean` turns scores into outputs, such as counts or probabilities.
    link: Loss | None
    targets: Targets
    precision: Precision
    # The sparse part of a self-tuned model. Its rows end in codes, which the map does not see.
    cells: Cells | None = None
    # A last factor of the scores (P×Q), where `coef` (Q×D) times it would be far larger.
    basis: Array | None = None
    # What gives the scores of rows after a self-tuned model's last date.
    forecast: Forecast | None = None
    # What takes rows and coefficients to Z coef' on another route than the map's own.
    project: Callable[[Matrix, Array], Array] | None = None

    @classmethod
    def of(
        cls,
        encoding: Encode | None,
        feature_map: FeatureMap,
        coef: Array,
        intercept: Array,
        link: Loss | None,
        targets: Targets,
        precision: Precision,
    ) -> Self:
        """Return the predictor for coefficients on a whole map. Two classes may share one score."""
        coef = feature_map.raw_coefficients(coef)
        if targets.labels and len(coef) == 1:
            coef, intercept = np.pad(coef, ((1, 0), (0, 0))), np.pad(intercept, (1, 0))
        real = ROUNDINGS[precision].real
        return cls(encoding, feature_map.raw, coef, intercept, link, targets, real)

    __getstate__ = fields_alone

    def routed(self, settings: Any, projector: Callable[[], Any]) -> Self:
        """Return the predictor with this `project`, which is kept until the settings change."""
        if self.__dict__.get("_routed", (None,))[0] != settings:
            self.__dict__["_routed"] = settings, replace(self, project=projector())
        return self.__dict__["_routed"][1]

    @property
    def n_outputs(self) -> int:
        return len(self.coef if self.basis is None else self.basis)

    def __call__(self, X: Matrix) -> Array:
        return self.outputs(X if self.encoding is None else self.encoding(X))

    def scores(self, X: Matrix) -> Array:
        """Return the outputs before the link."""
        scores = self._scores_as_fitted(X)
        if self.forecast is not None and (is_later := self.forecast.is_later(X)).any():
            scores[is_later] = self.forecast(self._scores_as_fitted, X[is_later])
        return scores

    def taken_back(self, X: Array) -> tuple[Array, Array | float]:
        """Return rows within the fit's dates that stand for these, and what a forecast adds."""
        if self.forecast is None or not self.forecast.is_later(X).any():
            return X, 0.0
        moved = self.forecast.taken_back(X)
        return moved, self.scores(X) - self._scores_as_fitted(moved)

    def _scores_as_fitted(self, X: Matrix) -> Array:
        own = X if self.cells is None else X[:, : self.cells.axes.n_plain]
        if self.project is not None:
            scores = self.project(own, self.coef) + self.intercept
        else:
            block_size = default_block_size(self.feature_map.n_components)
            scores = self.feature_map.project(own, self.coef, self.precision, block_size)
            scores += self.intercept
        if self.cells is not None:
            # Of two classes, only the second has cells.
            scores[:, -self.cells.n_outputs :] += self.cells(X)
        return scores if self.basis is None else scores @ self.basis.T

    def outputs(self, X: Matrix) -> Array:
        return self.scores(X) if self.link is None else self.link.mean(self.scores(X))

    def single_output(self, X: Matrix) -> Array:
        return self.outputs(X)[:, 0]

    def margin(self, X: Matrix) -> Array:
        """Return the second of two scores less the first."""
        return np.diff(self.scores(X))[:, 0]

    def choices(self, X: Matrix) -> Array:
        return np.concatenate([self.scores(X[rows]).argmax(axis=1) for rows in self.steps(X)])

    def labels(self, classes: Array, X: Matrix) -> Array:
        return classes[self.choices(X)]

    def reordered(self, order: Array) -> Self:
        return replace(self, coef=self.coef[order], intercept=self.intercept[order])

    def steps(self, X: Matrix) -> list[slice]:
        """Return runs of so few rows that their outputs stay small, however many there are."""
        return row_slices(X.shape[0], max(1, 2**20 // self.n_outputs)) or [slice(0, 0)]
