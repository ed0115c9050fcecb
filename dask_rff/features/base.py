"""What the transformers share, and how a job takes one that may or may not be fitted."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from dask_rff.arrays import Data, Matrix, Precision, dense, finite_numbers
from dask_rff.engine.inputs import Input, is_lazy, open_inputs
from dask_rff.engine.mapping import map_rows
from dask_rff.engine.memory import require_driver_memory
from dask_rff.engine.rows import Rows
from dask_rff.engine.running import Runner
from dask_rff.engine.sampling import draw_sample
from dask_rff.engine.spans import Grain
from dask_rff.engine.table import Table
from dask_rff.features.output import output_kind
from dask_rff.maps.base import FeatureMap

SAMPLE_SIZE = 2000
# D×D float64 matrices on the driver while a mixing is found, or applied to a summary.
MIXING_MATRICES = 4.5


@dataclass(frozen=True)
class Recipe:
    """A map with checked settings, which `build` makes from `sample_size` rows drawn by `seed`.

    `n_components` is the width of its `raw` map, or a bound on that.
    """

    n_components: int
    build: Callable[[Matrix], FeatureMap]
    sample_size: int = 0
    seed: int = 0


class Features(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator, ABC):
    """A transformer around a frozen `FeatureMap`."""

    _map: FeatureMap
    # The settings from which the map was made, or None if a saved map's had been changed.
    _fitted_params: dict[str, Any] | None
    # Whether the map has a `mixing`, which amplifies rounding error and leaves D open until fitted.
    _mixes = False
    # Whether a map with fewer components is `leading` in one with more.
    _nests = False

    @abstractmethod
    def _recipe(self, n_inputs: int) -> Recipe: ...

    def _tunable(self) -> tuple[str, ...]:
        """The settings that have an effect, of those that a search can vary."""
        return ()

    def fit(self, X: Data, y: Data = None) -> Self:
        """Fix the map for X (N×p). Reads a sample of rows, and only if the settings need one."""
        inputs = open_inputs(X)
        pending = PendingFeatures(clone(self), inputs)
        table = Table({"X": inputs.values}, inputs.labels)
        if not is_lazy(inputs.values):
            finite_numbers(inputs.values, "X", inputs.labels)
        if pending.mixes:
            order = min(pending.n_components, table.n_rows or math.inf)
            require_driver_memory("n_components", order, MIXING_MATRICES)
        _, sample = draw_sample(table, pending.sample_size, pending.seed, Runner())
        self._map, self._fitted_params = map_of(pending.fit(sample)), self.get_params()
        validate_data(self, inputs.header, skip_check_array=True)
        return self

    def transform(self, X: Data) -> Any:
        """Z (N×D): float32 for float32 input, else float64; lazy for Dask or Zarr input."""
        check_is_fitted(self)
        inputs = open_inputs(X)
        validate_data(self, inputs.header, reset=False, skip_check_array=True)
        output_kind(self, inputs.values)
        precision: Precision = "float32" if inputs.values.dtype == np.float32 else "float64"
        function, D = partial(self._map.transform, precision=precision), self.n_components_
        return map_rows(
            inputs.values, function, (D,), precision, Grain.of(D), "features", inputs.labels
        )

    @property
    def n_components_(self) -> int:
        return map_of(self).n_components

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_map")

    @property
    def _is_current(self) -> bool:
        """Whether the map is fitted, and no setting has been changed since."""
        then, now = getattr(self, "_fitted_params", None), self.get_params()
        return then is not None and all(_same(then.get(name), now[name]) for name in now)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class PendingFeatures:
    """The map of a job, checked against X before any row is read.

    A fitted map is copied, so that refitting the user's object cannot change a model. If its
    settings have changed since its fit, it is fitted again, unless it is frozen.
    """

    def __init__(self, features: Any, inputs: Input) -> None:
        if frozen := isinstance(features, FrozenEstimator):
            features = features.estimator
            check_is_fitted(features)
        if not isinstance(features, Features):
            raise TypeError(
                f"features must be a feature map of dask_rff, such as RandomFourierFeatures(); "
                f"got {features!r}."
            )
        fitted = frozen or features._is_current
        self.features: Features = copy.copy(features) if fitted else clone(features)
        validate_data(self.features, inputs.header, reset=not fitted, skip_check_array=True)
        if fitted:
            known = map_of(features)
            self._recipe = Recipe(known.raw.n_components, lambda _: known)
        else:
            self._recipe = self.features._recipe(inputs.values.shape[1])
        self.n_components, self.mixes = self._recipe.n_components, features._mixes
        self.is_kernel = hasattr(features, "gamma")
        self.sample_size, self.seed = self._recipe.sample_size, self._recipe.seed

    @property
    def n_fitted(self) -> int | None:
        """D, unless only the fitted map will tell."""
        return None if self.mixes else self.n_components

    def fit(self, sample: Rows | None) -> Features:
        """The fitted map, given at least the first `sample_size` rows that its seed draws."""
        fitted = copy.copy(self.features)
        fitted._map = self._recipe.build(sample and sample.X[: self.sample_size])
        if not self.features.__sklearn_is_fitted__():
            fitted._fitted_params = fitted.get_params()
        return fitted


def _same(old: Any, new: Any) -> bool:
    return old is new or np.array_equal(dense(old), dense(new))


def map_of(features: Features) -> Any:
    check_is_fitted(features)
    return features._map
