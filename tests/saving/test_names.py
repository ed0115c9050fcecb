"""The names in the saved format. New kinds and fields may come, but none of these may change."""

import dataclasses
import inspect

import pytest

import dask_rff
from dask_rff.saving.checks.base import import_all_checks
from dask_rff.utils.saved import CLASSES, saved_fields

# Classes are declared as they are imported.
import_all_checks()
for name in dask_rff.__all__:
    getattr(dask_rff, name)

SCHEMA = "n_features_in_ feature_names_in_ sklearn_output_config reading"
MAP = f"{SCHEMA} map current"
MODEL = f"{SCHEMA} precision_ predictor features gram_ coef_ intercept_"
NMF = f"{MODEL} basis_ objective_ objective_history_ n_iter_ converged_"
DIFFUSION = f"{SCHEMA} landmark_indices_ geometry"
FIELDS = {
    "DiffusionClassifier": f"{DIFFUSION} head_ classes_",
    "DiffusionMap": DIFFUSION,
    "FrozenEstimator": "",
    "Gram": "moments features precision block_size flat output_names",
    "GramSearchCV": "best_estimator_ best_params_ best_score_ best_index_ cv_results_ n_splits_ "
    "n_passes_",
    "IdentityFeatures": MAP,
    "KernelRidge": f"{MODEL} solved_by",
    "KernelRidgeClassifier": MODEL,
    "NystromFeatures": MAP,
    "RandomFourierFeatures": MAP,
    "SignedNMF": NMF,
    "SignedNMFClassifier": NMF,
    "diffusion_settings": "n_components diffusion_time eig_floor eps rclr",
    "fourier_map": "frequencies phases mean scale gamma",
    "geometry": "settings landmarks positive gamma eigenvalues modes",
    "head": "kind reason coef intercept center scale",
    "held_out_rows": "y predictions weights",
    "held_out_summary": "threshold n_rows weight prediction observed rmse",
    "identity_map": "n_inputs",
    "landmark_kernel": "landmarks gamma scale",
    "moments": "n_rows n_weighted n_gridded n_blocks weight z_mean y_mean zz yz yy noise classes "
    "weight_squares z_cancelled y_cancelled",
    "nystrom_map": "kernel inverse_root",
    "predictor": "encoding map coef intercept link targets precision",
    "tabular_predictor": "encoding map coef intercept link targets precision cells forecast layers "
    "linear",
    "linear_term": "columns coef",
    "series_forecast": "time_column last_time reference clock key_columns has_log_link keys "
    "fitted_until outputs",
    "output_forecast": "scaling common_unit rates prior effects errors states",
    "forecast_effects": "columns n_harmonics coef series_keys series_coef special_days cells",
    "forecast_errors": "growth levels quantiles",
    "series_prior": "drift season mean_error",
    "series_states": "table seasons",
    "smoothing_rates": "level trend season damping drift_share clip patience",
    "clock": "is_calendar in_months step origin",
    "reference_dates": "columns values",
    "layers": "projection layers steps",
    "point_masses": "predictions shares",
    "projection": "centre matrix",
    "kernel_layer": "scaling hyperplanes landmarks gammas coef intercepts bounds",
    "tree_layer": "cuts region_of_leaf forests leaf_values grid_regions grid_terms grid_sizes keys "
    "cell_values",
    "reading": "options separator spellings",
    "spelling": "kind style unit settled",
    "ridge_settings": "penalty centred reports_residuals",
}


@pytest.mark.parametrize("kind", FIELDS)
def test_a_stored_kind_keeps_its_name_and_its_fields(kind):
    assert set(FIELDS[kind].split()) <= saved_fields(CLASSES[kind]).keys()


def test_a_dataclass_declares_its_fields_in_the_order_of_its_constructor():
    """Loading passes them by position, so two that changed places would be swapped silently."""
    for kind, cls in CLASSES.items():
        if dataclasses.is_dataclass(cls):
            parameters = list(inspect.signature(cls).parameters)
            for place, attribute in enumerate(saved_fields(cls).values()):
                assert attribute == parameters[place] or attribute not in parameters, kind
