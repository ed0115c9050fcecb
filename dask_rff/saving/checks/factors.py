"""Load-time checks of the factorisations."""

from dask_rff.factors.estimators.base import FactorClassifier, FactorModel
from dask_rff.factors.estimators.counts import CountsMixin
from dask_rff.factors.estimators.nmf import NMF
from dask_rff.factors.estimators.parts import LOSSES
from dask_rff.saving.checks.base import (
    layout_check,
    require,
    require_array,
    require_optional_array,
    require_type,
)
from dask_rff.saving.checks.estimators import has_fitted_fields


@layout_check(FactorModel)
def _check_basis(model: FactorModel) -> None:
    """Require a row of coefficients for each part, and a basis of outputs × parts."""
    if has_fitted_fields(model):
        rank, _ = require_array("coef_", model.coef_, (None, None))
        require(rank > 0, "a factorisation has no parts")
        require_array("basis_", model.basis_, (model._predictor.n_outputs, rank))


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
