"""Checks of loaded transformers, summaries and models. One that is only an argument is unfitted."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from dask_rff.diffusion.classifier import DiffusionClassifier
from dask_rff.diffusion.geometry import Geometry
from dask_rff.diffusion.head import Head
from dask_rff.diffusion.transformer import DiffusionMap
from dask_rff.encoding.estimator import TableEncoder
from dask_rff.encoding.table import Encoding
from dask_rff.engine.runner import checked_progress
from dask_rff.factors.estimators.base import FactorClassifier, Factors
from dask_rff.factors.estimators.nmf import NMF
from dask_rff.factors.estimators.parts import LOSSES
from dask_rff.features.base import FeatureMap
from dask_rff.features.transformer import Features
from dask_rff.fit.estimator import Model
from dask_rff.fit.predictor import Predictor
from dask_rff.inputs.delimited.options import Reading
from dask_rff.inputs.schema import Estimator
from dask_rff.linear.gram.estimator import GramModel
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.ridge.estimators import KernelRidge
from dask_rff.linear.ridge.solver import RidgeSolver
from dask_rff.linear.search.estimator import GramSearchCV
from dask_rff.numerics.precision import ROUNDINGS
from dask_rff.saving.checks.base import (
    layout_of,
    require,
    require_array,
    require_per_output,
    require_positive,
    require_type,
)
from dask_rff.saving.checks.maps import require_classes, require_input_width
from dask_rff.tabular.columns.codes import Coded
from dask_rff.utils.saved import saved_fields

# An unfitted estimator may have these saved attributes too.
_NOT_FITTED = {"_reading", "_encoder", "_sklearn_output_config"}


def has_fitted_fields(estimator: object) -> bool:
    """Whether any result of a fit was stored. All the others are then needed too."""
    attributes = set(saved_fields(type(estimator)).values()) - _NOT_FITTED
    return not attributes.isdisjoint(vars(estimator))


def require_fitted(name: str, estimator: object, cls: Any) -> None:
    require_type(name, estimator, cls)
    require(has_fitted_fields(estimator), f"{name} is not fitted")
    check_is_fitted(estimator)


@layout_of(Estimator)
def _schema(estimator: Estimator) -> None:
    require_type("how the table was read", estimator._reading, Reading | None)
    output = getattr(estimator, "_sklearn_output_config", {})
    require_type("the choice of set_output", output, dict[str, str])
    if not has_fitted_fields(estimator):
        return
    require_type("n_features_in_", estimator.n_features_in_, int)
    require_positive("n_features_in_", estimator.n_features_in_)
    if hasattr(estimator, "feature_names_in_"):
        names = estimator.feature_names_in_
        require_array("feature_names_in_", names, (estimator.n_features_in_,), "O")
        require_type("feature_names_in_", names.tolist(), list[str])


@layout_of(TableEncoder)
def _encoder(encoder: TableEncoder) -> None:
    if has_fitted_fields(encoder):
        require_type("the encoding", encoder._fitted_encoding, Encoding)
        _require_columns(encoder._fitted_encoding, encoder)


@layout_of(Features)
def _features(features: Features) -> None:
    if not has_fitted_fields(features):
        return
    require_type("the feature map", features._map, FeatureMap)
    if features._encoder is not None:
        require_fitted("the encoder", features._encoder, TableEncoder)
    _require_inputs(features._map, features._encoding, features)


@layout_of(Gram)
def _gram(gram: Gram) -> None:
    require_fitted("the map of a summary", gram.features, Features)
    require(gram.n_components == gram.features._map.n_components, "a summary has another map")
    require_positive("block_size", gram.block_size)
    n_outputs = len(gram._moments.y_mean)
    require(n_outputs == 1 or not gram._flat, "a vector y has several outputs")
    if gram.output_names is not None and gram._moments.classes is None:
        require(len(gram.output_names) == n_outputs, "an output lacks its name")


@layout_of(Model)
def _model(model: Model) -> None:
    if not has_fitted_fields(model):
        return
    # These settings are read again for every prediction.
    model._options()
    predictor, features = model._predictor, model.features_
    require_type("the predictor", predictor, Predictor)
    require_fitted("features_", features, Features)
    require(model.precision_ in ROUNDINGS, "precision_ is unknown")
    require(predictor.targets.labels or not is_classifier(model), "a classifier has no classes")

    encoding = predictor.encoding
    plain = encoding.plain if isinstance(encoding, Coded) else encoding
    assert isinstance(plain, Encoding | None)
    _require_inputs(predictor.feature_map, plain, model)
    _require_inputs(features._map, plain, features)
    require(features.n_features_in_ == model.n_features_in_, "the map has other columns")
    n_raw = features._map.raw.n_components
    require(predictor.feature_map.n_components == n_raw, "the predictor has another map")

    leading = (None,) if np.ndim(model.coef_) == 2 else ()
    shape = require_array("coef_", model.coef_, (*leading, features._map.n_components))
    n_rows = shape[0] if leading else 1
    if isinstance(model, Factors):
        require_array("basis_", model.basis_, (predictor.n_outputs, *shape[:-1]))
        require(leading and n_rows, "a factorisation has no parts")
    else:
        # Two classes may share one score.
        is_shared = predictor.targets.labels and (n_rows, predictor.n_outputs) == (1, 2)
        require(n_rows == predictor.n_outputs or is_shared, "coef_ has other outputs")
        require_per_output("intercept_", model.intercept_, n_rows)


@layout_of(GramModel)
def _gram_model(model: GramModel) -> None:
    if not has_fitted_fields(model):
        return
    # A factorisation of counts keeps no summary.
    if hasattr(model, "prior_counts_"):
        require_type("prior_counts_", model.prior_counts_, float)
        return
    require_type("gram_", model.gram_, Gram)
    shape = len(model.gram_._moments.y_mean), model.gram_.n_components
    expected = model._predictor.n_outputs, model.coef_.shape[-1]
    require(shape == expected, "gram_ is of another model")
    require(model.gram_.features.n_features_in_ == model.n_features_in_, "gram_ has other columns")


@layout_of(KernelRidge)
def _ridge(model: KernelRidge) -> None:
    if has_fitted_fields(model):
        require_type("the settings of the solve", model._solved_by, RidgeSolver)
        require(0 <= model._solved_by.penalty < np.inf, "the penalty is out of range")


@layout_of(FactorClassifier)
def _factor_classifier(model: FactorClassifier) -> None:
    if has_fitted_fields(model):
        model._clips()


@layout_of(NMF)
def _nmf(model: NMF) -> None:
    if has_fitted_fields(model):
        require_array("basis_", model.basis_, (model.n_features_in_, None))
        require(model.rank_, "a factorisation has no parts")
        require(model.loss_ in LOSSES, "loss_ is unknown")


@layout_of(DiffusionMap)
def _diffusion_map(model: DiffusionMap) -> None:
    if not has_fitted_fields(model):
        return
    checked_progress(model.progress)
    require_type("the geometry", model._geometry, Geometry)
    [n_landmarks] = require_array("landmark_indices_", model.landmark_indices_, (None,), "iu")
    require_array("landmarks_", model.landmarks_, (n_landmarks, model.n_features_in_))


@layout_of(DiffusionClassifier)
def _diffusion_classifier(model: DiffusionClassifier) -> None:
    if not has_fitted_fields(model):
        return
    model._panel_settings()
    [n_classes] = require_array("classes_", model.classes_, (None,), "biufOSU")
    require(n_classes >= 2, "a classifier has fewer than two classes")
    if model.classes_.dtype.kind in "OSU":
        require_classes(tuple(model.classes_.tolist()), n_classes)
    head, n_modes = model.head_, len(model.eigenvalues_)
    require_type("head_", head, Head)
    # Two classes share one score.
    scores = () if n_classes == 2 else (n_classes,)
    require_array("the head's coef", head.coef, (*scores, n_modes))
    require(np.shape(head.intercept) == scores, "the head's intercept has other classes")
    require_array("the head's centre", head.center, (n_modes,))
    require_array("the head's scale", head.scale, (n_modes,))


@layout_of(GramSearchCV)
def _search(search: GramSearchCV) -> None:
    if has_fitted_fields(search):
        require_type("the estimator of a search", search.estimator, GramModel)
        require_fitted("best_estimator_", search.best_estimator_, type(search.estimator))
        require_type("cv_results_", search.cv_results_, dict[str, Any])
        require_type("best_params_", search.best_params_, dict[str, Any])
        require_type("best_score_", search.best_score_, float)


def _require_columns(encoding: Encoding, estimator: Estimator) -> None:
    require(len(encoding.columns) == estimator.n_features_in_, "an encoding has other columns")


def _require_inputs(
    feature_map: FeatureMap, encoding: Encoding | None, estimator: Estimator
) -> None:
    """Require that the estimator's columns, once encoded, are what the map takes."""
    if encoding is not None:
        _require_columns(encoding, estimator)
    require_input_width(feature_map, encoding.width if encoding else estimator.n_features_in_)
