"""`Features`, the scikit-learn transformer that builds a feature map, and its `MapSpec`.

Users configure a `Features` subclass, and either fit it themselves or pass it to a model. Fitting
produces a frozen `FeatureMap` (see `base.py`), in three steps:

1. `_spec` validates the settings and returns a `MapSpec`, before any row is read.
2. The rows that the spec asks for are sampled, in one read that any encoder and model share.
3. The spec builds the map from those rows, after the encoder has converted them to numbers.

`Features.fit` takes these steps by itself. A *job*, which is one fit of a model (`fit/job.py`),
takes them through the private methods of `Features` and the functions at the end of this module.

A *mixing* is the last linear step of a feature map, such as the whitening of Nyström features. The
*driver* is the process that calls `fit`. There are N rows, D features and P outputs.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dask_rff.encoding.estimator import (
    EncoderSpec,
    TableEncoder,
    encoder_spec,
    table_request_of,
    with_training_encoding,
)
from dask_rff.encoding.table import Encoding
from dask_rff.engine.mapping import map_rows
from dask_rff.engine.memory import require_driver_memory
from dask_rff.engine.runner import Runner
from dask_rff.engine.sampling import RowDraw, Sample, draw_sample, locating_row_errors
from dask_rff.engine.spans import TaskSize
from dask_rff.engine.threads import driver_threads
from dask_rff.features.bandwidth_selection import (
    MAX_TRIAL_COMPONENTS,
    MAX_TRIAL_ROWS,
    Candidate,
    ColumnScaling,
    TrialTargets,
    candidate_scalings,
    select_bandwidth,
)
from dask_rff.features.base import FeatureMap
from dask_rff.inputs.columns import InputRequest, open_rows
from dask_rff.inputs.opening import Input, is_lazy, open_targets
from dask_rff.inputs.schema import Reusable, unwrap_fitted
from dask_rff.numerics.targets import Targets
from dask_rff.numerics.trials import Trial, ridge_trial
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Data, Matrix, Precision, finite_numbers
from dask_rff.utils.atomic import atomic
from dask_rff.utils.saved import saved_as

# The memory that the driver is allowed for computing a map's `mixing`, or for applying it to a
# cross-product matrix, as a number of D×D float64 matrices. An estimate.
MIXING_MATRICES = 4.5


@dataclass(frozen=True)
class MapSpec:
    """How to build a feature map, and what it will cost, as known before any row is read.

    `Features._spec` returns one. A model plans its memory and its precision from the spec, samples
    the rows of `draw`, and calls `build` on them. Only the first two fields are required.

    Parameters
    ----------
    n_components : int
        The number of features that tasks will compute for each row, or an upper bound on it. For a
        map with a `mixing`, this is the width of its `raw` map.
    build : callable
        Takes the sampled rows of X and returns the `FeatureMap`. The rows are encoded, in random
        order, and dense or sparse. There are fewer than `draw.size` if the data has fewer. Without
        a `draw`, the argument is None.
    draw : RowDraw, optional
        The rows that `build` needs: `RowDraw(500)` asks for 500 at random. None reads nothing.
    n_weights : int
        The `FeatureMap.n_weights` of the raw map: the size of the matrix that each row is
        multiplied by or compared with. With 0, the features are taken to be cheap to recompute.
    mixing_order : int
        The number of rows of the map's `mixing` matrix, or 0 if it has none. A mixing needs memory
        on the driver, amplifies rounding error, and may leave fewer than `n_components` features.
    tries_float32 : bool
        The map's `FeatureMap.tries_float32`: whether precision="auto" may consider float32.
    signed : bool
        The map's `FeatureMap.signed`: whether a feature can be negative.
    """

    n_components: int
    build: Callable[[Matrix], FeatureMap]
    draw: RowDraw | None = None
    n_weights: int = 0
    mixing_order: int = 0
    tries_float32: bool = False
    signed: bool = True

    @classmethod
    def of(cls, fitted: FeatureMap) -> Self:
        """Return the spec of a map that is already built, and so needs no rows."""
        return cls(
            n_components=fitted.raw.n_components,
            build=lambda sample: fitted,
            n_weights=fitted.raw.n_weights,
            mixing_order=0 if fitted.mixing is None else len(fitted.mixing),
            tries_float32=fitted.tries_float32,
            signed=fitted.signed,
        )

    @property
    def draws(self) -> list[RowDraw]:
        """`draw` as a list of one or none, to be joined with those of an encoder and a model."""
        return [self.draw] if self.draw else []


@saved_as(None, map="_map", encoder="_encoder")
class Features(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Reusable, ABC):
    """The base class of the transformers that build a `FeatureMap` and apply it.

    To add one, write a constructor that only stores its arguments, as scikit-learn requires, and
    define `_spec`. Define `_tunable` too if a search should be able to vary some of the settings.
    Fitting, lazy transformation, saving and use inside every model are inherited.

    Some constructor arguments have a meaning for this class:

    - `encoder`, a `TableEncoder` or None, is fitted first. The map sees only encoded rows.
    - `random_state` is replaced by an integer seed in the copy that is fitted.
    - `gamma="auto"` is replaced by a number that is chosen by validation, if the spec's draw
      includes y. The class must then have `n_components`, `kernel`, `standardize` and
      `length_scales` too.
    """

    # The user's argument: a `TableEncoder`, a `FrozenEstimator` around one, or None.
    encoder: Any = None
    # What fitting sets.
    _map: FeatureMap
    _encoder: TableEncoder | None = None

    @abstractmethod
    def _spec(self, n_inputs: int) -> MapSpec:
        """Validate the settings, and return how to build the map for rows of `n_inputs` columns.

        Raise ValueError or TypeError for a bad setting. This is called several times in one fit,
        first before any row is read, so it must be cheap and must not change `self`. Leave the real
        work to `MapSpec.build`. While an encoder is still to be fitted, `n_inputs` is an estimate;
        the spec whose `build` is called always has the true number.
        """

    def _tunable(self) -> tuple[str, ...]:
        """Return the names of the constructor arguments that `GramSearchCV` may vary.

        Leave out an argument that has no effect under the other settings, so that a search over it
        is refused.
        """
        return ()

    def _family(self) -> tuple[object, ...]:
        """Return a hashable key that is equal for candidates of a search that can share their sums.

        A search accumulates one cross-product matrix for each distinct key. By default, the key
        holds every tunable setting. A map that defines `FeatureMap.leading` and `narrowed` can
        leave `n_components` out, and the sums of the largest candidate then serve the smaller ones.
        """
        return tuple(getattr(self, name) for name in self._tunable())

    def fit(self, X: Data, y: Data = None) -> Self:
        """Build the map. This reads a sample of the rows, and only if the settings need one.

        Parameters
        ----------
        X : table, path or array of N×p
        y : N or N×P, or the name of a column of X, optional
            Used by gamma="auto" and by an encoder's target means. A column of X that is named as y
            is not an input.

        Returns
        -------
        self
        """
        self._fit(X, y)
        return self

    def transform(self, X: Data) -> Data:
        """Return the feature matrix Z, which has a row z(x) for each row x of X.

        Parameters
        ----------
        X : table, path or array of N×p

        Returns
        -------
        array of N×D
            float32 for float32 input, else float64. Lazy for Dask or Zarr input.
        """
        return self._transform(self._open(X))

    def fit_transform(self, X: Data, y: Data = None, **fit_params: object) -> Data:
        """Fit the map, and return the feature matrix Z on which a model would be trained.

        This differs from `fit(X, y).transform(X)` if an encoder takes target means, since the
        training rows get out-of-fold means.
        """
        if self.encoder is None and not isinstance(y, str):
            return self.fit(X, y, **fit_params).transform(X)
        return self._transform(self._fit(X, y, **fit_params))

    @property
    def n_components_(self) -> int:
        """D, the number of features of the fitted map."""
        return map_of(self).n_components

    @property
    def encoder_(self) -> TableEncoder | None:
        """The fitted encoder, if the map was given one."""
        check_is_fitted(self)
        return self._encoder

    @property
    def _encoding(self) -> Encoding | None:
        """The frozen function of the fitted encoder, if there is one."""
        return None if self._encoder is None else self._encoder._encoding

    @property
    def _n_inputs(self) -> int | None:
        """The number of columns that the map sees, or None until its encoder has been fitted."""
        if self._encoding is not None:
            return self._encoding.width
        return self.n_features_in_ if self.encoder is None else None

    @property
    def _n_features_out(self) -> int:
        # scikit-learn names the output columns from this.
        return self.n_components_

    @atomic
    def _fit(self, X: Data, y: Data) -> Input:
        """Fit any encoder and then the map. Return X, set to be encoded as training rows are."""
        opened_X, y, _ = open_rows(X, y, table_request_of(self.encoder))
        features = copy_features_for_job(_unfitted_clone(self), opened_X)
        encoder = features._encoder_spec(opened_X)
        spec = features._spec_after_encoder(encoder)
        map_needs_y = any("y" in draw.names for draw in spec.draws)
        dataset = encoder.dataset(opened_X, y, map_needs_y)

        if self.encoder is None and not is_lazy(opened_X.values):
            # Rows that are in memory are all checked, even if none of them is sampled.
            finite_numbers(opened_X.values, "X", opened_X.names)
        mixing_order = min(spec.mixing_order, dataset.n_rows or math.inf)
        require_driver_memory("n_components", mixing_order, MIXING_MATRICES)

        sample = draw_sample(dataset, [*encoder.draws, *spec.draws], Runner())
        fitted_encoder, encoded_sample = encoder.fit(sample, None)
        fitted = features._fitted_on_sample(fitted_encoder, encoded_sample, targets=None)
        self._store_fit(fitted._map, fitted._encoder)
        self._check_schema(opened_X, record=True)
        return with_training_encoding(opened_X, encoded_sample.dataset, self._encoder)

    def _encoder_spec(self, X: Input) -> EncoderSpec:
        """Return how X is to be encoded: not at all, by a fitted encoder, or by a new one."""
        if not self.__sklearn_is_fitted__():
            return encoder_spec(self.encoder, X)
        return EncoderSpec(self._n_inputs or 0, self._encoder)

    def _spec_after_encoder(self, encoder: EncoderSpec) -> MapSpec:
        """Return the spec of this map, fitted or not, for the columns that the encoder gives."""
        if self.__sklearn_is_fitted__():
            return MapSpec.of(self._map)
        n_inputs = encoder.width
        if encoder.settings:
            # The width of an unfitted encoder is a guess, by which given arrays must not be judged.
            n_inputs = self._n_inputs_from_settings() or n_inputs
        return self._spec(n_inputs)

    def _n_inputs_from_settings(self) -> int | None:
        """Return the number of inputs that a given array implies, or None if none is given."""
        settings = vars(self)
        if np.ndim(settings.get("length_scales", 0)) == 1:
            return np.shape(settings["length_scales"])[0]
        if np.ndim(settings.get("frequencies", 0)) == 2:
            return np.shape(settings["frequencies"])[0]
        if np.ndim(settings.get("landmarks", 0)) == 2:
            return np.shape(settings["landmarks"])[1]
        return None

    def _fitted_on_sample(
        self,
        encoder: TableEncoder | None,
        sample: Sample,
        targets: Targets | None,
        trial: Trial | None = ridge_trial,
        *,
        threaded: bool = True,
    ) -> Self:
        """Return a copy of this transformer that is fitted on a sample, unless it is already.

        `encoder` is fitted, and `sample` includes the rows of this map's draw. For gamma="auto",
        `targets` says whether y holds labels, and `trial` scores each candidate; with no trial, y
        is ignored. With `threaded=False`, the map's bits do not depend on the number of cores.
        """
        fitted = copy.copy(self)
        if fitted.__sklearn_is_fitted__():
            return fitted

        n_inputs = sample.dataset.width
        draw = self._spec(n_inputs).draw
        ranks = None if encoder is None else encoder._encoding.ranks
        sampled_X = None
        configured = self
        if draw is not None:
            rows = sample.rows(draw)
            sampled_X = rows.X
            if vars(self).get("gamma") == "auto" and "y" in draw.names:
                trial_targets = None
                if trial is not None:
                    n_rows = sample.dataset.X.shape[0]
                    with locating_row_errors(sample.row_numbers_of(draw)):
                        trial_targets = TrialTargets.from_rows(rows, n_rows, targets, trial)
                trial_X = sampled_X[:MAX_TRIAL_ROWS]
                configured = self._with_selected_bandwidth(trial_X, trial_targets, ranks)

        spec = configured._spec(n_inputs)
        # BLAS is given more than one thread only for a factorisation of a large order.
        with driver_threads(spec.mixing_order if threaded else 0):
            feature_map = spec.build(sampled_X)
        return fitted._store_fit(feature_map.ranked(ranks), encoder)

    def _store_fit(self, feature_map: FeatureMap, encoder: TableEncoder | None) -> Self:
        """Store a map and its encoder as the fit of the current settings, and return self."""
        self._map = feature_map
        self._encoder = encoder
        self._is_current = True
        return self

    def _with_selected_bandwidth(
        self, X: Matrix, targets: TrialTargets | None, ranks: tuple[int, ...] | None
    ) -> Self:
        """Return a copy of a kernel map in which gamma="auto" is replaced by a number.

        `standardize` and `length_scales` may change with it. X holds the sampled rows. `ranks` are
        those of the encoder's columns (see `FeatureMap.ranked`), or None if there is no encoder.
        """
        standardize = bool(self.standardize)
        if self.length_scales is not None:
            scalings = [ColumnScaling(standardize, np.asarray(self.length_scales, float))]
        elif ranks is not None:
            # Like given length scales, an encoder has put the columns on one scale already.
            scalings = [ColumnScaling(standardize, None)]
        else:
            scalings = candidate_scalings(X, standardize)
        # Rounded up to an even number, which paired cosines and sines need.
        n_trial_components = min(MAX_TRIAL_COMPONENTS, self.n_components + self.n_components % 2)

        def build_trial_map(candidate: Candidate) -> FeatureMap:
            features = self._with_candidate(candidate)
            features.n_components = n_trial_components
            return features._spec(X.shape[1]).build(X).ranked(ranks)

        best = select_bandwidth(X, targets, build_trial_map, self.kernel, scalings)
        return self._with_candidate(best)

    def _with_candidate(self, candidate: Candidate) -> Self:
        """Return a copy of a kernel map whose settings are this bandwidth and column scaling."""
        features = copy.copy(self)
        features.gamma = candidate.gamma
        features.standardize = candidate.scaling.standardize
        features.length_scales = candidate.scaling.length_scales
        return features

    def _narrowed(self, n_components: int) -> Self:
        """Return a fitted copy with fewer components. See `FeatureMap.narrowed`."""
        narrowed = copy.copy(self).set_params(n_components=n_components)
        return narrowed._store_fit(self._map.narrowed(n_components), self._encoder)

    def _transform(self, rows: Input) -> Data:
        """Apply the map to an opened input, lazily if the input is lazy."""
        # This raises if `set_output` asks for a container that these rows cannot be given.
        self._output_kind(rows)
        precision: Precision = "float32" if rows.values.dtype == np.float32 else "float64"
        transform = partial(self._map.transform, precision=precision)
        D = self.n_components_
        return map_rows(rows, transform, (D,), precision, TaskSize.of(D), "features")

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_map")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        has_encoder = self.encoder is not None
        tags.input_tags.allow_nan = has_encoder
        tags.input_tags.string = has_encoder
        return tags


def copy_features_for_job(features: object, X: Input) -> Features:
    """Return a private copy of a user's `features` argument, checked against the columns of X.

    Refitting the user's object then cannot change a model. The copy keeps an existing fit, unless
    the settings have changed since that fit and the map is not in a `FrozenEstimator`.
    """
    features, is_fitted = unwrap_fitted(features)
    if not isinstance(features, Features):
        raise TypeError(
            f"features must be a feature map of dask_rff, such as RandomFourierFeatures(); "
            f"got {features!r}."
        )
    copied = copy.copy(features) if is_fitted else _unfitted_clone(features)
    copied._check_schema(X, record=not is_fitted)
    copied._table_format = X.table_format or copied._table_format
    if not is_fitted and hasattr(copied, "random_state"):
        # `_spec` is called several times, and must see the same seed each time.
        copied.random_state = arguments.seed(copied.random_state)
    return copied


def open_inputs_for(features: object, X: Data, y: Data, weights: Data) -> tuple[Input, Input, Data]:
    """Open X in the form that this map needs, and return it with the opened y and the weights.

    y and the weights may be names of columns of X, which are then split off from it.
    """
    opened_X, y, weights = open_rows(X, y, input_request_of(features), weights)
    return opened_X, open_targets(y), weights


def input_request_of(features: object) -> InputRequest:
    """Return how a table should be read for a user's `features` argument.

    A fitted map wants the columns that it was fitted on, and a map with an encoder wants their raw
    values. An argument that is not a map gets the default here, and is refused later.
    """
    features, is_fitted = unwrap_fitted(features)
    if not isinstance(features, Features):
        return InputRequest()
    return features._input_request if is_fitted else table_request_of(features.encoder)


def _unfitted_clone(features: Features) -> Features:
    """Return an unfitted clone that keeps a fitted encoder, as a model keeps a fitted map."""
    unfitted = clone(features)
    _, encoder_is_fitted = unwrap_fitted(features.encoder)
    if encoder_is_fitted:
        unfitted.encoder = copy.copy(features.encoder)
    return unfitted


def map_of(features: Any) -> Any:
    """Return the `FeatureMap` of a fitted `Features`, or raise NotFittedError.

    Which subclass it is depends on the transformer, and callers rely on knowing that.
    """
    # scikit-learn's check takes longer than one row's features, so it only words the error.
    if not hasattr(features, "_map"):
        check_is_fitted(features)
    return features._map
