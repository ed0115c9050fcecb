"""Load-time checks of the diffusion map and its classifier."""

import math

import numpy as np

from dask_rff.diffusion.classifier import DiffusionClassifier
from dask_rff.diffusion.geometry import DiffusionSettings, Geometry
from dask_rff.diffusion.head import Head
from dask_rff.diffusion.transformer import DiffusionMap
from dask_rff.engine.runner import checked_progress
from dask_rff.saving.checks.base import (
    layout_check,
    require,
    require_array,
    require_optional_array,
    require_positive,
    require_type,
)
from dask_rff.saving.checks.estimators import has_fitted_fields
from dask_rff.saving.checks.maps import require_classes


@layout_check(DiffusionSettings)
def _check_diffusion_settings(settings: DiffusionSettings) -> None:
    require_positive("n_components", settings.n_components)
    require_positive("eps", settings.eps)
    require(0 <= settings.presence < math.inf, "presence is out of range")


@layout_check(Geometry)
def _check_geometry(geometry: Geometry) -> None:
    """Require consistent numbers of landmarks, input columns and eigenvectors."""
    n_landmarks, n_inputs = require_array("the landmarks", geometry.landmarks, (None, None))
    require(n_landmarks > 0 and n_inputs > 0, "a diffusion map has no landmarks")
    require_array(
        "the landmarks' presence", geometry.is_detected, (n_landmarks, n_inputs), kinds="b"
    )
    [n_eigenvalues] = require_array("the eigenvalues", geometry.eigenvalues, (None,))
    require_array("the eigenvectors", geometry.modes, (n_landmarks, n_eigenvalues))
    require_optional_array("the features in use", geometry.feature_mask, (n_inputs,), kinds="b")
    require_optional_array("the mean reads", geometry.target_reads, (n_inputs,))
    require_positive("gamma", geometry.gamma)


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
