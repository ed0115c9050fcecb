"""What the transformers share, and how a job takes one that may or may not be fitted."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from dask_rff.engine.dataset import Dataset
from dask_rff.engine.mapping import map_rows
from dask_rff.engine.memory import require_driver_memory
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import draw_sample
from dask_rff.engine.spans import TaskSize
from dask_rff.engine.threads import driver_threads
from dask_rff.inputs.columns import open_with_targets
from dask_rff.inputs.opening import Input, is_lazy, open_input
from dask_rff.inputs.schema import Estimator
from dask_rff.maps.base import FeatureMap
from dask_rff.utils.arrays import Data, Matrix, Precision, dense, finite_numbers
from dask_rff.utils.saved import saved_as

SAMPLE_SIZE = 2000
# D×D float64 matrices on the driver while a mixing is found, or applied to a summary.
MIXING_MATRICES = 4.5


@dataclass(frozen=True)
class MapSpec:
    """A map with checked settings, which `build` makes from `sample_size` rows drawn by `seed`.

    `n_components` is the width of its `raw` map, or a bound on that.
    """

    n_components: int
    build: Callable[[Matrix], FeatureMap]
    sample_size: int = 0
    seed: int = 0


@saved_as(None, map="_map", current="_is_current")
class Features(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator, ABC):
    """A transformer around a frozen `FeatureMap`."""

    _map: FeatureMap
    # The settings from which the map was made, or None if a saved map's had been changed.
    _fitted_params: dict[str, Any] | None
    # Whether the map has a `mixing`, which amplifies rounding error and leaves D open until fitted.
    _mixes = False
    # Whether a map with fewer components is `leading` in one with more.
    _nests = False

    @abstractmethod
    def _spec(self, n_inputs: int) -> MapSpec: ...

    def _tunable(self) -> tuple[str, ...]:
        """The settings that have an effect, of those that a search can vary."""
        return ()

    def fit(self, X: Data, y: Data = None) -> Self:
        """Fix the map for X (N×p). Reads a sample of rows, and only if the settings need one."""
        pending = PendingFeatures(clone(self), opened := open_input(X))
        dataset, spec = Dataset.of(opened), pending.spec
        if not is_lazy(opened.values):
            finite_numbers(opened.values, "X", opened.names)
        if pending.mixes:
            order = min(spec.n_components, dataset.n_rows or math.inf)
            require_driver_memory("n_components", order, MIXING_MATRICES)
        _, sample = draw_sample(dataset, spec.sample_size, spec.seed, Runner())
        self._map, self._is_current = map_of(pending.fit(sample)), True
        self._check_schema(opened, record=True)
        return self

    def transform(self, X: Data) -> Any:
        """Z (N×D): float32 for float32 input, else float64; lazy for Dask or Zarr input."""
        self._output_kind(rows := self._open(X))
        precision: Precision = "float32" if rows.values.dtype == np.float32 else "float64"
        function, D = partial(self._map.transform, precision=precision), self.n_components_
        return map_rows(rows, function, (D,), precision, TaskSize.of(D), "features")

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

    @_is_current.setter
    def _is_current(self, current: bool) -> None:
        self._fitted_params = self.get_params() if current else None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class PendingFeatures:
    """The map of a job, checked against X before any row is read.

    A fitted map is copied, so that refitting the user's object cannot change a model. If its
    settings have changed since its fit, it is fitted again, unless it is frozen.
    """

    def __init__(self, features: Any, X: Input) -> None:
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
        self.features._check_schema(X, record=not fitted)
        if fitted:
            self.spec = MapSpec(map_of(features).raw.n_components, lambda _: features._map)
        else:
            self.spec = self.features._spec(X.values.shape[1])
        self.mixes = features._mixes

    @property
    def n_fitted(self) -> int | None:
        """D, unless only the fitted map will tell."""
        return None if self.mixes else self.spec.n_components

    def fit(self, sample: Rows | None) -> Features:
        """The fitted map, given at least the first `sample_size` rows that its seed draws."""
        fitted = copy.copy(self.features)
        if not fitted.__sklearn_is_fitted__():
            with driver_threads():
                fitted._map = self.spec.build(sample and sample.X[: self.spec.sample_size])
            fitted._is_current = True
        return fitted


def open_for(features: Any, X: Data, y: Data) -> tuple[Input, Input]:
    """Open X as this map takes it, and y, which may be the name of one of its columns."""
    return open_with_targets(X, y)


def _same(old: Any, new: Any) -> bool:
    return old is new or np.array_equal(dense(old), dense(new))


def map_of(features: Any) -> Any:
    check_is_fitted(features)
    return features._map
