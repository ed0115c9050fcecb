"""Load-time checks of transformers, summaries (`Gram`) and models.

Each check is registered for a class (see `base.py`), and raises ValueError unless an estimator's
fitted attributes have the right types and agree with one another. An estimator that is only a
parameter of another, such as a model's `features`, may be unfitted, and then passes.
"""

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
from dask_rff.factors.estimators.base import FactorClassifier, FactorModel
from dask_rff.factors.estimators.counts import CountsMixin
from dask_rff.factors.estimators.nmf import NMF
from dask_rff.factors.estimators.parts import LOSSES
from dask_rff.features.base import FeatureMap
from dask_rff.features.transformer import Features
from dask_rff.fit.estimator import Model
from dask_rff.fit.predictor import Predictor
from dask_rff.inputs.delimited.options import TableFormat
from dask_rff.inputs.schema import Estimator
from dask_rff.linear.gram.estimator import GramModel
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.ridge.estimators import KernelRidge
from dask_rff.linear.ridge.solver import RidgeSolver
from dask_rff.linear.search.estimator import GramSearchCV
from dask_rff.numerics.precision import ROUNDINGS
from dask_rff.saving.checks.base import (
    layout_check,
    require,
    require_array,
    require_optional_array,
    require_per_output,
    require_positive,
    require_type,
)
from dask_rff.saving.checks.maps import require_classes, require_input_width
from dask_rff.tabular.columns.codes import CodedEncoding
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


@layout_check(Gram)
def _check_summary(gram: Gram) -> None:
    """Require that a summary's moments match its feature map and its description of y."""
    require_fitted("the map of a summary", gram.features, Features)
    require(
        gram.n_components == gram.features._map.n_components,
        "a summary and its map have different numbers of features",
    )
    require_positive("block_size", gram.block_size)
    n_outputs = len(gram._moments.y_mean)
    if gram._flat:
        require(n_outputs == 1, "a one-dimensional y has several outputs")
    if gram.output_names is not None and gram._moments.classes is None:
        require(len(gram.output_names) == n_outputs, "the outputs and their names do not match")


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
    map_encoding = encoding.plain if isinstance(encoding, CodedEncoding) else encoding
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
    """Require that `coef_`, and `basis_` or `intercept_`, match the features and the outputs."""
    n_features = model.features_._map.n_components
    n_outputs = model._predictor.n_outputs
    is_matrix = np.ndim(model.coef_) == 2
    if is_matrix:
        n_coef_rows, _ = require_array("coef_", model.coef_, (None, n_features))
    else:
        require_array("coef_", model.coef_, (n_features,))
        n_coef_rows = 1

    if isinstance(model, FactorModel):
        # A factorisation has a row of coefficients for each part, and a basis of outputs × parts.
        require(is_matrix and n_coef_rows > 0, "a factorisation has no parts")
        require_array("basis_", model.basis_, (n_outputs, n_coef_rows))
        return
    # A binary classifier may have a single row for both its classes.
    is_binary = model._predictor.targets.labels and n_outputs == 2
    require(
        n_coef_rows == n_outputs or (is_binary and n_coef_rows == 1),
        "coef_ has the wrong number of outputs",
    )
    require_per_output("intercept_", model.intercept_, n_coef_rows)


@layout_check(GramModel)
def _check_gram_model(model: GramModel) -> None:
    """Require that the summary which a model keeps for `partial_fit` has the model's dimensions."""
    if not has_fitted_fields(model):
        return
    # A factorisation of counts keeps no summary.
    if hasattr(model, "prior_counts_"):
        require_type("prior_counts_", model.prior_counts_, float)
        return
    summary = model.gram_
    require_type("gram_", summary, Gram)
    require(
        len(summary._moments.y_mean) == model._predictor.n_outputs,
        "gram_ has the wrong number of outputs",
    )
    require(summary.n_components == model.coef_.shape[-1], "gram_ has the wrong number of features")
    require(
        summary.features.n_features_in_ == model.n_features_in_,
        "gram_ has the wrong number of columns",
    )


@layout_check(KernelRidge)
def _check_ridge(model: KernelRidge) -> None:
    if has_fitted_fields(model):
        require_type("the settings of the solve", model._solved_by, RidgeSolver)
        require(0 <= model._solved_by.penalty < np.inf, "the penalty is out of range")


@layout_check(FactorClassifier)
def _check_factor_classifier(model: FactorClassifier) -> None:
    if has_fitted_fields(model):
        # This validates the parameter that every prediction reads again.
        model._clips_probabilities()


@layout_check(CountsMixin)
def _check_counts(model: CountsMixin) -> None:
    """Check what only some fits have: dispersions, batches and the curve of the rank."""
    fields = vars(model)
    if not has_fitted_fields(model):
        return
    n_columns, rank = require_array("basis_", model.basis_, (None, None))
    require_optional_array("dispersion_", fields.get("dispersion_"), (n_columns,))
    require_optional_array("rank_errors_", fields.get("rank_errors_"), (None,))
    require_optional_array("explained_by_x_", fields.get("explained_by_x_"), (rank,))
    require_type("whole_counts_", fields.get("whole_counts_", False), bool)
    if fields.keys().isdisjoint(["batches_", "batch_effects_", "slide_coef_"]):
        return
    [n_batches] = require_array("batches_", model.batches_, (None,), kinds="O")
    require_type("batches_", model.batches_.tolist(), list[str | int | float | bool])
    require(len(set(model.batches_)) == n_batches, "a batch is listed twice")
    require_array("batch_effects_", model.batch_effects_, (n_batches, n_columns))
    if "slide_coef_" in fields:
        require_array("slide_coef_", fields["slide_coef_"], (n_batches, *fields["coef_"].shape))


@layout_check(NMF)
def _check_nmf(model: NMF) -> None:
    """Require a basis of columns × parts, with at least one part, and a known loss."""
    if has_fitted_fields(model):
        require_array("basis_", model.basis_, (model.n_features_in_, None))
        require(model.rank_ > 0, "a factorisation has no parts")
        require(model.loss_ in LOSSES, "loss_ is unknown")


@layout_check(DiffusionMap)
def _check_diffusion_map(model: DiffusionMap) -> None:
    """Require a geometry, with a row of the input's width for each landmark."""
    if not has_fitted_fields(model):
        return
    # Every transform reads this parameter again.
    checked_progress(model.progress)
    require_type("the geometry", model._geometry, Geometry)
    [n_landmarks] = require_array("landmark_indices_", model.landmark_indices_, (None,), kinds="iu")
    require_array("landmarks_", model.landmarks_, (n_landmarks, model.n_features_in_))


@layout_check(DiffusionClassifier)
def _check_diffusion_classifier(model: DiffusionClassifier) -> None:
    """Require two or more classes, and a head that maps the diffusion coordinates to them."""
    if not has_fitted_fields(model):
        return
    # This validates the parameters that every prediction reads again.
    model._checked_panel_settings()
    [n_classes] = require_array("classes_", model.classes_, (None,), kinds="biufOSU")
    require(n_classes >= 2, "a classifier has fewer than two classes")
    # Numeric labels are still placeholders here, so only the others can be compared.
    if model.classes_.dtype.kind in "OSU":
        require_classes(tuple(model.classes_.tolist()), n_classes)

    # The head is the linear classifier on top. For two classes it has a single score.
    head = model.head_
    require_type("head_", head, Head)
    n_coordinates = len(model.eigenvalues_)
    score_shape = () if n_classes == 2 else (n_classes,)
    require_array("the head's coef", head.coef, (*score_shape, n_coordinates))
    require(np.shape(head.intercept) == score_shape, "the head's intercept has the wrong shape")
    require_array("the head's centre", head.center, (n_coordinates,))
    require_array("the head's scale", head.scale, (n_coordinates,))


@layout_check(GramSearchCV)
def _check_search(search: GramSearchCV) -> None:
    """Require a fitted best estimator of the searched class, and results of the right types."""
    if not has_fitted_fields(search):
        return
    require_type("the estimator of a search", search.estimator, GramModel)
    require_fitted("best_estimator_", search.best_estimator_, type(search.estimator))
    require_type("cv_results_", search.cv_results_, dict[str, Any])
    require_type("best_params_", search.best_params_, dict[str, Any])
    require_type("best_score_", search.best_score_, float)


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
