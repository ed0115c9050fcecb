"""What a fit ends in: a frozen function from a row to its predictions.

A `Predictor` is what is saved and what workers are sent. It knows nothing of Dask, or of the
estimator that fitted it.

The linear, NMF and self-tuning models all end in one, which `fit/estimator.py` applies. There are D
features and P outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self, TypeAlias

import numpy as np

from dask_rff.features.base import FeatureMap
from dask_rff.fit.losses import Loss
from dask_rff.numerics.precision import ROUNDINGS
from dask_rff.numerics.targets import Targets
from dask_rff.utils.arrays import (
    Array,
    Matrix,
    Precision,
    RowEncoding,
    default_block_size,
    row_slices,
)
from dask_rff.utils.pickling import state_without_caches
from dask_rff.utils.saved import saved_as

# Takes encoded rows (n×p) and coefficients (P×D) to Z coef' (n×P).
Projector: TypeAlias = Callable[[Matrix, Array], Array]

# Labels are found for this many scores at a time, which is 8 MB however many classes there are.
_SCORES_PER_BATCH = 2**20


@saved_as(
    "predictor", "encoding map coef intercept link targets precision basis", map="feature_map"
)
@dataclass(frozen=True, eq=False)
class Predictor:
    """prediction = link.mean(z(u) coef' + intercept), for the encoded row u = encoding(x).

    Calling it takes raw rows. Its methods take encoded ones, since tasks encode as they read.
    There are D features z and P outputs.
    """

    encoding: RowEncoding | None
    # The map without its last linear step, such as a Nyström whitening, which is part of `coef`.
    feature_map: FeatureMap
    # P×D, and P.
    coef: Array
    intercept: Array
    # The loss whose `mean` is the inverse link, as for counts or probabilities. None is identity.
    link: Loss | None
    targets: Targets
    # The floating-point type in which the features are computed.
    precision: Precision
    # For a factorisation of rank Q, a last factor of the scores (P×Q). `coef` is then Q×D.
    basis: Array | None
    # Computes the features' products another way, such as on a GPU. It is never saved.
    project: Projector | None = field(default=None, kw_only=True)

    __getstate__ = state_without_caches

    @staticmethod
    def of(
        encoding: RowEncoding | None,
        feature_map: FeatureMap,
        coef: Array,
        intercept: Array,
        link: Loss | None,
        targets: Targets,
        precision: Precision,
    ) -> "Predictor":
        """Return the predictor for coefficients on the features of a whole map.

        Two classes may come with one row of coefficients, for the log odds of the second.
        """
        coef = feature_map.raw_coefficients(coef)
        if targets.labels and len(coef) == 1:
            coef = np.pad(coef, ((1, 0), (0, 0)))
            intercept = np.pad(intercept, (1, 0))
        float_type = ROUNDINGS[precision].real
        return Predictor(
            encoding, feature_map.raw, coef, intercept, link, targets, float_type, None
        )

    def with_projector(
        self, settings: object, make_projector: Callable[[], Projector | None]
    ) -> Self:
        """Return the predictor with this `project`, which is cached until the settings change."""
        cached_settings, predictor = self.__dict__.get("_routed", (None, None))
        if predictor is None or cached_settings != settings:
            predictor = replace(self, project=make_projector())
            self.__dict__["_routed"] = settings, predictor
        return predictor

    @property
    def n_outputs(self) -> int:
        return len(self.coef if self.basis is None else self.basis)

    def __call__(self, X: Matrix) -> Array:
        return self.outputs(X if self.encoding is None else self.encoding(X))

    def scores(self, X: Matrix) -> Array:
        """Return the linear predictor (n×P), which is the output before the inverse link."""
        if self.project is not None:
            scores = self.project(X, self.coef) + self.intercept
        else:
            block_size = default_block_size(self.feature_map.n_components)
            scores = self.feature_map.project(X, self.coef, self.precision, block_size)
            scores += self.intercept
        return scores if self.basis is None else scores @ self.basis.T

    def outputs(self, X: Matrix) -> Array:
        """Return the predicted means or probabilities (n×P)."""
        scores = self.scores(X)
        return scores if self.link is None else self.link.mean(scores)

    def single_output(self, X: Matrix) -> Array:
        """Return the predictions (n) of a model that has one output."""
        return self.outputs(X)[:, 0]

    def margin(self, X: Matrix) -> Array:
        """Return the second of two classes' scores less the first (n)."""
        return np.diff(self.scores(X))[:, 0]

    def class_positions(self, X: Matrix) -> Array:
        """Return the position of each row's highest score (n)."""
        return np.concatenate([self.scores(X[rows]).argmax(axis=1) for rows in self.batches(X)])

    def labels(self, classes: Array, X: Matrix) -> Array:
        """Return each row's most likely class (n)."""
        return classes[self.class_positions(X)]

    def reordered(self, order: Array) -> Self:
        """Return the predictor whose output i is this one's output order[i]."""
        return replace(self, coef=self.coef[order], intercept=self.intercept[order])

    def batches(self, X: Matrix) -> list[slice]:
        """Return batches of rows whose scores take little memory. There is always at least one."""
        rows_per_batch = max(1, _SCORES_PER_BATCH // self.n_outputs)
        return row_slices(X.shape[0], rows_per_batch) or [slice(0, 0)]
