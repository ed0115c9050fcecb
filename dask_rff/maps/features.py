"""What the transformers share, and how a job takes one that may or may not be fitted."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from dask_rff.encoding.estimator import PendingEncoder, TableEncoder, fitted_rows, wanted_by
from dask_rff.encoding.table import Encoding
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.mapping import map_rows
from dask_rff.engine.memory import require_driver_memory
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import draw_sample
from dask_rff.engine.spans import TaskSize
from dask_rff.engine.threads import driver_threads
from dask_rff.inputs.columns import Wanted, open_rows
from dask_rff.inputs.opening import Input, is_lazy, open_targets
from dask_rff.inputs.schema import Reusable, reused
from dask_rff.maps.base import FeatureMap
from dask_rff.maths.targets import Targets
from dask_rff.utils.arrays import Data, Matrix, Precision, finite_numbers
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


@saved_as(None, map="_map", encoder="_encoder")
class Features(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Reusable, ABC):
    """A transformer around a frozen `FeatureMap`, which sees rows only once they are encoded."""

    encoder: Any = None
    _map: FeatureMap
    _encoder: TableEncoder | None = None
    # Whether the map has a `mixing`, which amplifies rounding error and leaves D open until fitted.
    _mixes = False
    # Whether a map with fewer components is `leading` in one with more.
    _nests = False
    # Whether the features come from a p×D matrix, and so are worth keeping or taking in float32.
    _is_costly = False

    @abstractmethod
    def _spec(self, n_inputs: int) -> MapSpec: ...

    def _tunable(self) -> tuple[str, ...]:
        """The settings that have an effect, of those that a search can vary."""
        return ()

    def fit(self, X: Data, y: Data = None) -> Self:
        """Fix the map. Reads a sample of rows, and only if the settings need one.

        Parameters
        ----------
        X : table, path or array of N×p
        y : N or N×P, or the name of a column of X, optional
            It serves only an encoder's target means. A column that is y is left out.

        Returns
        -------
        self
        """
        self._fit(X, y)
        return self

    def transform(self, X: Data) -> Any:
        """Each row's features, Z.

        Parameters
        ----------
        X : table, path or array of N×p

        Returns
        -------
        array of N×D
            float32 for float32 input, else float64. Lazy for Dask or Zarr input.
        """
        return self._transform(self._open(X))

    def fit_transform(self, X: Data, y: Data = None, **fit_params: Any) -> Any:
        """Fit, and return the Z on which a model would be fitted."""
        if self.encoder is None and not isinstance(y, str):
            return self.fit(X, y, **fit_params).transform(X)
        return self._transform(self._fit(X, y, **fit_params))

    @property
    def n_components_(self) -> int:
        return map_of(self).n_components

    @property
    def encoder_(self) -> TableEncoder | None:
        """The fitted encoder, if the map was given one."""
        check_is_fitted(self)
        return self._encoder

    @property
    def _encoding(self) -> Encoding | None:
        return None if self._encoder is None else self._encoder._encoding

    @property
    def _n_inputs(self) -> int | None:
        """The number of columns that the map sees, unless an encoder has still to settle it."""
        if self._encoding is not None:
            return self._encoding.width
        return self.n_features_in_ if self.encoder is None else None

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def _fit(self, X: Data, y: Data) -> Input:
        """Return X with the encoding for the rows that were fitted."""
        opened, y = open_rows(X, y, wanted_by(self.encoder))
        pending = PendingFeatures(_unfitted(self), opened)
        dataset = pending.encoder.dataset(opened, y) if pending.encoder else Dataset.of(opened)
        if self.encoder is None and not is_lazy(opened.values):
            finite_numbers(opened.values, "X", opened.names)
        if pending.mixes:
            order = min(pending.spec.n_components, dataset.n_rows or math.inf)
            require_driver_memory("n_components", order, MIXING_MATRICES)
        dataset, sample = pending.sample(dataset, Runner())
        fitted = pending.fit(sample)
        self._map, self._encoder, self._is_current = fitted._map, fitted._encoder, True
        self._check_schema(opened, record=True)
        return fitted_rows(opened, dataset, self._encoder)

    def _transform(self, rows: Input) -> Any:
        self._output_kind(rows)
        precision: Precision = "float32" if rows.values.dtype == np.float32 else "float64"
        function, D = partial(self._map.transform, precision=precision), self.n_components_
        return map_rows(rows, function, (D,), precision, TaskSize.of(D), "features")

    def _given_width(self) -> int | None:
        """Return the number of inputs that the settings imply, if any has an entry for each."""
        for name, ndim, axis in (
            ("length_scales", 1, 0),
            ("frequencies", 2, 0),
            ("landmarks", 2, 1),
        ):
            if np.ndim(given := vars(self).get(name, 0)) == ndim:
                return np.shape(given)[axis]
        return None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_map")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.allow_nan = tags.input_tags.string = self.encoder is not None
        return tags


class PendingFeatures:
    """The map of a job, checked against X before any row is read.

    A fitted map is copied, so that refitting the user's object cannot change a model. If its
    settings have changed since its fit, it is fitted again, unless it is frozen. While an encoder
    has still to be fitted, `n_inputs` is a guess, and so is a `spec` that follows from it.
    """

    def __init__(self, features: Any, X: Input) -> None:
        features, fitted = reused(features)
        if not isinstance(features, Features):
            raise TypeError(
                f"features must be a feature map of dask_rff, such as RandomFourierFeatures(); "
                f"got {features!r}."
            )
        self.features: Features = copy.copy(features) if fitted else _unfitted(features)
        self.features._check_schema(X, record=not fitted)
        self.features._reading = X.reading or self.features._reading
        self.encoder: PendingEncoder | None = None
        if fitted and features._encoder is not None:
            self.encoder = PendingEncoder(FrozenEstimator(features._encoder), None)
        elif not fitted and features.encoder is not None:
            self.encoder = PendingEncoder(features.encoder, X)
        self.fits_encoder = self.encoder is not None and self.encoder.fitted is None
        self.n_inputs: int = self.encoder.width if self.encoder else X.values.shape[1]
        if self.fits_encoder:
            self.n_inputs = features._given_width() or self.n_inputs
        if fitted:
            self.spec = MapSpec(map_of(features).raw.n_components, lambda _: features._map)
        else:
            self.spec = self.features._spec(self.n_inputs)
        self.mixes = features._mixes

    @property
    def n_fitted(self) -> int | None:
        """D, unless only the fitted map will tell."""
        follows_width = self.fits_encoder and not self.features._nests
        return None if self.mixes or follows_width else self.spec.n_components

    @property
    def samples(self) -> bool:
        """Whether fitting needs a sampling read."""
        return self.fits_encoder or self.spec.sample_size > 0

    @property
    def has_target_means(self) -> bool:
        return self.encoder is not None and self.encoder.has_target_means

    def spec_for(self, n_inputs: int) -> MapSpec:
        """Return the spec for the number of columns that the encoder turned out to give."""
        return self.spec if n_inputs == self.n_inputs else self.features._spec(n_inputs)

    def encoded(self, dataset: Dataset) -> Dataset:
        """Return the dataset with the encoding for fitting, if the encoder is fitted already."""
        return self.encoder.encoded(dataset) if self.encoder else dataset

    def sample(
        self,
        dataset: Dataset,
        runner: Runner,
        draw: tuple[int, int] | None = None,
        names: tuple[str, ...] = ("X",),
        targets: Targets | None = None,
    ) -> tuple[Dataset, Rows | None]:
        """Make the one sampling read. Return the dataset, ready to be fitted, and rows for `fit`.

        `draw` is a size and a seed, by default those of the spec. Target means need `targets`.
        """
        size, seed = draw or (self.spec.sample_size, self.spec.seed)
        if self.encoder and self.fits_encoder:
            return self.encoder.sample(dataset, size, seed, runner, names, targets)
        dataset, sample = draw_sample(self.encoded(dataset), size, seed, runner, names)
        return dataset, sample and replace(sample, encoder=self.encoder and self.encoder.fitted)

    def fit(self, sample: Rows | None) -> Features:
        """The fitted map, given at least the first `sample_size` rows that its seed draws."""
        fitted, spec = copy.copy(self.features), self.spec
        if self.encoder:
            self.encoder.warn_of_reuse()
        if fitted.__sklearn_is_fitted__():
            return fitted
        if self.encoder:
            fitted._encoder = self.encoder.fitted or (sample.encoder if sample else None)
            assert fitted._encoding is not None
            spec = self.spec_for(fitted._encoding.width)
        with driver_threads():
            fitted._map = spec.build(sample and sample.X[: spec.sample_size])
        if fitted._encoding is not None:
            fitted._map = fitted._map.ranked(fitted._encoding.ranks)
        fitted._is_current = True
        return fitted


def open_for(features: Any, X: Data, y: Data) -> tuple[Input, Input]:
    """Open X as this map takes it, and y, which may be the name of one of its columns."""
    opened, y = open_rows(X, y, wanted_for(features))
    return opened, open_targets(y)


def wanted_for(features: Any) -> Wanted:
    """Return what a map, which may be frozen or fitted, asks of a table."""
    features, fitted = reused(features)
    if not isinstance(features, Features):
        return Wanted()
    return features._wanted if fitted else wanted_by(features.encoder)


def _unfitted(features: Features) -> Features:
    """Return a clone that keeps a fitted encoder, as a model keeps a fitted map."""
    unfitted = clone(features)
    if reused(features.encoder)[1]:
        unfitted.encoder = copy.copy(features.encoder)
    return unfitted


def map_of(features: Any) -> Any:
    # scikit-learn's check takes longer than one row's features, so it only words the error.
    if not hasattr(features, "_map"):
        check_is_fitted(features)
    return features._map
