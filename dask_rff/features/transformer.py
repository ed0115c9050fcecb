"""What the transformers share, and what a job needs to know of a map before it is fitted."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.utils.validation import check_is_fitted

from dask_rff.encoding.estimator import (
    EncoderSpec,
    TableEncoder,
    encoder_spec,
    fitted_rows,
    wanted_by,
)
from dask_rff.encoding.table import Encoding
from dask_rff.engine.dataset import Dataset
from dask_rff.engine.mapping import map_rows
from dask_rff.engine.memory import require_driver_memory
from dask_rff.engine.rows import Rows
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import RowDraw, Sample, draw_sample, placing_errors
from dask_rff.engine.spans import TaskSize
from dask_rff.engine.threads import driver_threads
from dask_rff.features.bandwidth_selection import (
    TRIAL_COMPONENTS,
    TRIAL_ROWS,
    Evidence,
    Way,
    chosen_scaling,
    ways_for,
)
from dask_rff.features.base import FeatureMap
from dask_rff.inputs.columns import Wanted, open_rows
from dask_rff.inputs.opening import Input, holds_text, is_lazy, open_targets
from dask_rff.inputs.schema import Reusable, reused
from dask_rff.numerics.targets import Targets
from dask_rff.numerics.trials import Trial, ridge_trial, trial_responses
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Data, Matrix, Precision, finite_numbers
from dask_rff.utils.atomic import atomic
from dask_rff.utils.saved import saved_as

# D×D float64 matrices on the driver while a mixing is found, or applied to a summary.
MIXING_MATRICES = 4.5


@dataclass(frozen=True)
class MapSpec:
    """A map with checked settings, which `build` makes from the rows of its `draw`, if any."""

    # The width of the `raw` map, or a bound on it.
    n_components: int
    build: Callable[[Matrix], FeatureMap]
    draw: RowDraw | None = None
    # The entries of the matrix that every row meets. Features that need none are cheap to redo.
    n_weights: int = 0
    # The order of the map's `mixing`, which amplifies rounding error and leaves D open.
    mixing_order: int = 0
    # These are as in `FeatureMap`.
    tries_float32: bool = False
    signed: bool = True

    @classmethod
    def of(cls, fitted: FeatureMap) -> Self:
        raw, order = fitted.raw, 0 if fitted.mixing is None else len(fitted.mixing)
        facts = raw.n_weights, order, fitted.tries_float32, fitted.signed
        return cls(raw.n_components, lambda _: fitted, None, *facts)

    @property
    def draws(self) -> list[RowDraw]:
        return [self.draw] if self.draw else []


@saved_as(None, map="_map", encoder="_encoder")
class Features(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Reusable, ABC):
    """A transformer around a frozen `FeatureMap`, which sees rows only once they are encoded."""

    encoder: Any = None
    _map: FeatureMap
    _encoder: TableEncoder | None = None

    @abstractmethod
    def _spec(self, n_inputs: int) -> MapSpec: ...

    def _tunable(self) -> tuple[str, ...]:
        """The settings that have an effect, of those that a search can vary."""
        return ()

    def _family(self) -> tuple[Any, ...]:
        """Return what two maps of a search must share for one summary to serve both."""
        return tuple(getattr(self, name) for name in self._tunable())

    def fit(self, X: Data, y: Data = None) -> Self:
        """Fix the map. Reads a sample of rows, and only if the settings need one.

        Parameters
        ----------
        X : table, path or array of N×p
        y : N or N×P, or the name of a column of X, optional
            It serves gamma="auto" and an encoder's target means. A column that is y is left out.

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

    @atomic
    def _fit(self, X: Data, y: Data) -> Input:
        """Return X with the encoding for the rows that were fitted."""
        opened, y, _ = open_rows(X, y, wanted_by(self.encoder))
        features = own_copy(_unfitted(self), opened)
        encoder = features._encoder_spec(opened)
        spec = features._spec_behind(encoder)
        dataset = encoder.dataset(opened, y, any("y" in draw.names for draw in spec.draws))
        if self.encoder is None and not is_lazy(opened.values):
            finite_numbers(opened.values, "X", opened.names)
        order = min(spec.mixing_order, dataset.n_rows or math.inf)
        require_driver_memory("n_components", order, MIXING_MATRICES)
        sample = draw_sample(dataset, [*encoder.draws, *spec.draws], Runner())
        fitted = features._built(*(learnt := encoder.learn(sample, None)), None)
        self._hold(fitted._map, fitted._encoder)
        self._check_schema(opened, record=True)
        return fitted_rows(opened, learnt[1].dataset, self._encoder)

    def _encoder_spec(self, X: Input) -> EncoderSpec:
        if not self.__sklearn_is_fitted__():
            return encoder_spec(self.encoder, X)
        return EncoderSpec(self._n_inputs or 0, self._encoder)

    def _spec_behind(self, encoder: EncoderSpec) -> MapSpec:
        """Return the spec of this map, fitted or not, for the columns that the encoder gives."""
        if self.__sklearn_is_fitted__():
            return MapSpec.of(self._map)
        return self._spec((encoder.settings and self._given_width()) or encoder.width)

    def _built(
        self,
        encoder: TableEncoder | None,
        sample: Sample,
        targets: Targets | None,
        trial: Trial | None = ridge_trial,
        *,
        threaded: bool = True,
    ) -> Self:
        """Return a fitted copy, given the job's fitted encoder and its sample.

        Unless it is `threaded`, its bits do not depend on the number of cores.
        """
        if (fitted := copy.copy(self)).__sklearn_is_fitted__():
            return fitted
        draw = self._spec(width := sample.dataset.width).draw
        rows, settled = draw and sample.rows(draw), self
        ranks = None if encoder is None else encoder._encoding.ranks
        if draw and rows and vars(self).get("gamma") == "auto" and "y" in draw.names:
            with placing_errors(sample.numbers_of(draw)):
                evidence = trial and _evidence(rows, sample.dataset, targets, trial)
            settled = self._with_bandwidth(rows.X[:TRIAL_ROWS], evidence, ranks)
        spec = settled._spec(width)
        with driver_threads(spec.mixing_order * threaded):
            built = spec.build(rows and rows.X)
        return fitted._hold(built.ranked(ranks), encoder)

    def _hold(self, feature_map: FeatureMap, encoder: TableEncoder | None) -> Self:
        self._map, self._encoder, self._is_current = feature_map, encoder, True
        return self

    def _with_bandwidth(self, X: Matrix, evidence: Evidence | None, ranks: Any) -> Self:
        """Return a copy of a kernel map in which gamma="auto" has become a number."""
        own: Any = self
        D = min(TRIAL_COMPONENTS, 2 * -(-own.n_components // 2))
        # An encoder or given lengths have put the columns on one scale already.
        lengths = None if own.length_scales is None else np.asarray(own.length_scales, float)
        is_scaled, standardize = ranks is not None or lengths is not None, bool(own.standardize)
        ways = [Way(standardize, lengths)] if is_scaled else ways_for(X, standardize)

        def variant(gamma: float, way: Way, **others: Any) -> Any:
            (varied := copy.copy(self)).__dict__.update(gamma=gamma, **way._asdict(), **others)
            return varied

        def small_map(gamma: float, way: Way) -> FeatureMap:
            return variant(gamma, way, n_components=D)._spec(X.shape[1]).build(X).ranked(ranks)

        return variant(*chosen_scaling(X, evidence, small_map, own.kernel, ways))

    def _narrowed(self, n_components: int) -> Self:
        """Return a fitted copy with only the `leading` components of this map."""
        narrow = copy.copy(self).set_params(n_components=n_components)
        narrow._map, narrow._is_current = self._map.narrowed(n_components), True
        return narrow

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


def _evidence(
    rows: Rows, dataset: Dataset, targets: Targets | None, trial: Trial
) -> Evidence | None:
    if rows.y is None:
        return None
    y, weights = rows.y[:TRIAL_ROWS], rows.weights_or_ones()[:TRIAL_ROWS]
    Y = trial_responses(y, targets or Targets(labels=holds_text(y)))
    return Evidence(Y, weights, len(Y) / dataset.X.shape[0], trial) if weights.any() else None


def own_copy(features: Any, X: Input) -> Features:
    """Return a job's own copy of a map, checked against the columns of X.

    Refitting the user's object then cannot change a model. A map whose settings have changed since
    its fit is fitted again, unless it is frozen.
    """
    features, is_fitted = reused(features)
    if not isinstance(features, Features):
        raise TypeError(
            f"features must be a feature map of dask_rff, such as RandomFourierFeatures(); "
            f"got {features!r}."
        )
    own = copy.copy(features) if is_fitted else _unfitted(features)
    own._check_schema(X, record=not is_fitted)
    own._reading = X.reading or own._reading
    if not is_fitted and hasattr(own, "random_state"):
        # The settings are read several times, and must give the same seed each time.
        own.random_state = arguments.seed(own.random_state)
    return own


def open_for(features: Any, X: Data, y: Data, weights: Data) -> tuple[Input, Input, Data]:
    """Open X as this map takes it, and y. That and the weights may name columns of X."""
    opened, y, weights = open_rows(X, y, wanted_for(features), weights)
    return opened, open_targets(y), weights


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
