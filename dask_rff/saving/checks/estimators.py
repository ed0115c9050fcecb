"""Load-time checks that transformers and models of every family share.

Each check is registered for a class (see `base.py`), and raises ValueError unless an estimator's
fitted attributes have the right types and agree with one another. An estimator that is only a
parameter of another, such as a model's `features`, may be unfitted, and then passes.
"""

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from dask_rff.encoding.estimator import TableEncoder
from dask_rff.encoding.table import Encoding
from dask_rff.features.base import FeatureMap
from dask_rff.features.transformer import Features
from dask_rff.fit.estimator import Model
from dask_rff.fit.predictor import Predictor
from dask_rff.inputs.delimited.options import TableFormat
from dask_rff.inputs.schema import Estimator
from dask_rff.numerics.precision import ROUNDINGS
from dask_rff.saving.checks.base import (
    layout_check,
    require,
    require_array,
    require_per_output,
    require_positive,
    require_type,
)
from dask_rff.saving.checks.maps import require_input_width
from dask_rff.utils.saved import saved_fields

# Saved attributes that an unfitted estimator may have too.
_NOT_FITTED_ATTRIBUTES = {"_table_format", "_encoder", "_sklearn_output_config"}


def has_fitted_fields(estimator: object) -> bool:
    """Whether any fitted attribute was stored. The checks then require all the others too."""
    fitted_attributes = set(saved_fields(type(estimator)).values()) - _NOT_FITTED_ATTRIBUTES
    return not fitted_attributes.isdisjoint(vars(estimator))


def require_fitted(name: str, estimator: object, cls: object) -> None:
    """Require a fitted estimator of the class `cls`."""
    require_type(name, estimator, cls)
    require(has_fitted_fields(estimator), f"{name} is not fitted")
    check_is_fitted(estimator)


@layout_check(Estimator)
def _check_input_schema(estimator: Estimator) -> None:
    """Check what every estimator records of its input: the reading options and the columns."""
    require_type("how the table was read", estimator._table_format, TableFormat | None)
    output_config = getattr(estimator, "_sklearn_output_config", {})
    require_type("the choice of set_output", output_config, dict[str, str])
    if not has_fitted_fields(estimator):
        return
    require_type("n_features_in_", estimator.n_features_in_, int)
    require_positive("n_features_in_", estimator.n_features_in_)
    if hasattr(estimator, "feature_names_in_"):
        names = estimator.feature_names_in_
        require_array("feature_names_in_", names, (estimator.n_features_in_,), kinds="O")
        require_type("feature_names_in_", names.tolist(), list[str])


@layout_check(TableEncoder)
def _check_table_encoder(encoder: TableEncoder) -> None:
    if has_fitted_fields(encoder):
        require_type("the encoding", encoder._fitted_encoding, Encoding)
        _require_encoding_fits(encoder._fitted_encoding, encoder)


@layout_check(Features)
def _check_feature_transformer(features: Features) -> None:
    """Require a feature map that takes the transformer's columns, after any encoding."""
    if not has_fitted_fields(features):
        return
    require_type("the feature map", features._map, FeatureMap)
    if features._encoder is not None:
        require_fitted("the encoder", features._encoder, TableEncoder)
    _require_map_fits(features._map, features._encoding, features)


@layout_check(Model)
def _check_model(model: Model) -> None:
    """Check what all models on a feature map share.

    The predictor is the frozen function that makes the predictions. The public attributes, such as
    `features_` and `coef_`, describe the same model, and must agree with it.
    """
    if not has_fitted_fields(model):
        return
    # This validates the parameters that every prediction reads again.
    model._options()
    require_type("the predictor", model._predictor, Predictor)
    require_fitted("features_", model.features_, Features)
    require(model.precision_ in ROUNDINGS, "precision_ is unknown")
    if is_classifier(model):
        require(model._predictor.targets.labels, "a classifier has no classes")
    _check_model_inputs(model)
    _check_model_coefficients(model)


def _check_model_inputs(model: Model) -> None:
    """Require that the predictor's map and `features_` take the same columns, and are as wide."""
    predictor = model._predictor
    features = model.features_
    # A self-tuning model appends integer codes for its trees, which the feature map does not see.
    encoding = predictor.encoding
    map_encoding = getattr(encoding, "plain", encoding)
    assert isinstance(map_encoding, Encoding | None)

    _require_map_fits(predictor.feature_map, map_encoding, model)
    _require_map_fits(features._map, map_encoding, features)
    require(
        features.n_features_in_ == model.n_features_in_,
        "a model and its map have different numbers of columns",
    )
    # The predictor holds only the raw map. Any final linear step is folded into its coefficients.
    require(
        predictor.feature_map.n_components == features._map.raw.n_components,
        "the predictor and features_ have different numbers of features",
    )


def _check_model_coefficients(model: Model) -> None:
    """Require that `coef_`, and any `intercept_`, match the features and the outputs."""
    n_features = model.features_._map.n_components
    n_outputs = model._predictor.n_outputs
    is_matrix = np.ndim(model.coef_) == 2
    if is_matrix:
        n_coef_rows, _ = require_array("coef_", model.coef_, (None, n_features))
    else:
        require_array("coef_", model.coef_, (n_features,))
        n_coef_rows = 1

    # A factorisation has a row of coefficients for each part, and no intercept.
    if "basis_" in saved_fields(type(model)):
        return
    # A binary classifier may have a single row for both its classes.
    is_binary = model._predictor.targets.labels and n_outputs == 2
    require(
        n_coef_rows == n_outputs or (is_binary and n_coef_rows == 1),
        "coef_ has the wrong number of outputs",
    )
    require_per_output("intercept_", model.intercept_, n_coef_rows)


def _require_encoding_fits(encoding: Encoding, estimator: Estimator) -> None:
    """Require that the encoding takes as many columns as the estimator does."""
    require(
        len(encoding.columns) == estimator.n_features_in_,
        "an encoding has the wrong number of columns",
    )


def _require_map_fits(
    feature_map: FeatureMap, encoding: Encoding | None, estimator: Estimator
) -> None:
    """Require that the estimator's columns, after any encoding, are as many as the map takes."""
    if encoding is None:
        require_input_width(feature_map, estimator.n_features_in_)
    else:
        _require_encoding_fits(encoding, estimator)
        require_input_width(feature_map, encoding.width)
